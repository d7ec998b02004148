//! `--first` within one command: an attempt that succeeds tells the other attempts of its contest,
//! and each of those then stops its own turn.

use std::collections::HashMap;
use std::sync::Mutex;

use tokio::sync::{OnceCell, watch};

use super::ActiveTask;
use super::start::{fail_unsent, send_and_follow};
use super::stop::stop;
use crate::fleet::run::FinishedWork;
use crate::protocol::{Fault, FaultCode, RequestId, Status};

/// The request id under which a contest was won. Later replies to its attempts do not compete.
type WinningRequest = watch::Sender<Option<RequestId>>;

/// The contests by their numbers. They start out as the journal has them.
#[derive(Default)]
pub(in crate::fleet::job) struct RaceSignals(OnceCell<Mutex<HashMap<u32, WinningRequest>>>);

/// Sends the turn if this command has planned it, and follows it until another attempt wins.
pub(in crate::fleet::job) async fn start_or_follow(task: &mut ActiveTask) -> FinishedWork {
    match task.turn.plan.race() {
        Some(race) => Box::pin(compete(task, race)).await,
        None => send_and_follow(task).await,
    }
}

async fn compete(task: &mut ActiveTask, race: u32) -> FinishedWork {
    let signal = find_signal(task, race).await;
    let own_request = Some(task.turn.plan.request_id.clone());
    let mut winning = signal.subscribe();
    let can_lose = !task.turn.has_ended();
    let finished = tokio::select! {
        biased;
        _ = winning.wait_for(|request| *request == own_request), if can_lose => None,
        finished = Box::pin(send_and_follow(task)) => Some(finished),
    };
    let lost = Fault::new(FaultCode::Canceled, "another attempt has succeeded");
    let mut finished = match finished {
        Some(finished) => finished,
        None => {
            match task.is_ours_to_send() {
                true => fail_unsent(task, lost.clone()).await,
                false => Box::pin(stop(task)).await,
            }
            task.finish()
        }
    };
    let outcome = &mut finished.outcome;
    if outcome.status == Status::Ok {
        signal.send_modify(|request| *request = request.take().or(own_request));
    } else if outcome.status == Status::Canceled && *signal.borrow() == own_request {
        outcome.error = Some(lost);
        outcome.result.get_or_insert_default().won = Some(false);
    }
    finished
}

async fn find_signal(task: &ActiveTask, race: u32) -> WinningRequest {
    let command = &task.command;
    let load = async || {
        // If the journal fails, the attempts that this command sees succeed still stop the others.
        let winners = command.journal.decide_contests(&command.job.id).await.unwrap_or_default();
        let signals = winners.into_iter();
        let signals = signals.map(|(race, won)| (race, WinningRequest::new(Some(won.request_id))));
        Mutex::new(signals.collect())
    };
    let signals = command.races.0.get_or_init(load).await;
    signals.lock().expect("no holder panics").entry(race).or_default().clone()
}
