//! Follows one turn: polls its record, journals its status, and relays its events and approvals.

use std::time::{Duration, Instant};

use futures::FutureExt;
use tokio::sync::oneshot;

use super::rebalance::{self, QueuePlace};
use super::record_client::{PollResult, RecordClient};
use super::runner::{HEARTBEAT, ReconnectWindow, watch_for_early_end};
use super::{ActiveTask, supervised};
use crate::fleet::job::FollowUntil;
use crate::fleet::run::FinishedWork;
use crate::fleet::{FleetEvent, ResultAudience};
use crate::journal::TaskEvent;
use crate::protocol::runner::{RunnerEvents, RunnerPoll};
use crate::protocol::{ApprovalAnswer, Fault, FaultCode, Outcome, Status, TurnResult};

/// How long past its timeout a turn is waited for. A turn needs less than this to stop and clean up.
const GRACE_PERIOD: Duration = Duration::from_secs(12 * 60);

/// Follows the turn from whatever state it is in. If that fails, the turn becomes `unknown`.
pub(in crate::fleet::job) async fn follow(task: &mut ActiveTask, until: FollowUntil) {
    if let Err(fault) = try_follow(task, until).await {
        task.update(TaskEvent::ContactLost(fault)).await;
    }
}

/// As [`follow`], but also through each new try that the task gets because it has moved or was left
/// unsent. It returns early if the task needs another host or a slot.
pub(super) async fn follow_task(task: &mut ActiveTask, until: FollowUntil) {
    loop {
        follow(task, until).await;
        match Box::pin(rebalance::find_next_try(task)).await {
            Ok(true) if task.handover().is_none() => {}
            Ok(_) => return,
            Err(fault) => return task.context.warn(fault).await,
        }
    }
}

/// Asks once how the turn stands. Nothing that is found counts as shown to the user.
pub(in crate::fleet::job) async fn refresh_status(task: &mut ActiveTask) {
    let audience = std::mem::replace(&mut task.context.fleet.audience, ResultAudience::Nobody);
    follow(task, FollowUntil::FirstStatus).await;
    task.context.fleet.audience = audience;
}

/// Answers one of the turn's approvals. The result names the approval that was answered.
pub(in crate::fleet::job) async fn deliver_answer(
    task: &mut ActiveTask,
    approval_number: u64,
    answer: ApprovalAnswer,
) -> FinishedWork {
    let delivered = async { RecordClient::of(task)?.answer(task, approval_number, answer).await };
    if let Err(fault) = delivered.await {
        return Outcome::from(fault).into();
    }
    task.answered_approval = Some(approval_number);
    let mut result = task.turn.result();
    let answered = result.approval.take();
    let running = |result| Outcome::from(Status::Running).with_result(result);
    task.update(TaskEvent::Inferred(running(result.clone()))).await;
    running(TurnResult { answered, ..result }).into()
}

pub(super) async fn try_follow(task: &mut ActiveTask, until: FollowUntil) -> Result<(), Fault> {
    let mut reconnect =
        if task.was_started_here() { ReconnectWindow::Long } else { ReconnectWindow::None };
    let mut wait = Duration::ZERO;
    let mut deadline = FollowDeadline::new(task.turn.plan.spec.limits.longest_run_ms());
    let mut asked = None;
    let waits = until != FollowUntil::FirstStatus;
    let mut place = QueuePlace::new();
    let first_id = task.id().clone();
    let mut early_end = watch_for_early_end(task).fuse();
    let mut events_taken = 0;
    while !task.turn.has_ended() {
        if task.turn.plan.host != task.context.host.name {
            return follow_in_journal(task).await;
        }
        place.report(task);
        let client = RecordClient::of(task)?;
        let from = waits.then_some(task.next_event);
        let poll = RunnerPoll { id: task.id().to_owned(), from, wait_ms: wait.as_millis() as u64 };
        let polled = match task.turn.is_planned() {
            true => PollResult::Missing(Fault::new(FaultCode::NotFound, "it has not been sent")),
            false => tokio::select! {
                polled = client.poll(task, poll, reconnect) => polled?,
                Some(mut ended) = &mut early_end, if waits && *task.id() == first_id => {
                    ended.events.drain(..ended.events.len().min(events_taken));
                    PollResult::Events(Box::new(ended))
                }
                destination = place.destination() => {
                    if let Some(host) = destination {
                        Box::pin(place.withdraw(task, host)).await;
                    }
                    wait = Duration::ZERO;
                    continue;
                }
                (number, answer) = next_answer(task, &mut asked) => {
                    task.answered_approval = Some(number);
                    match client.answer(task, number, answer).await {
                        Err(fault) if fault.code != FaultCode::NotFound => return Err(fault),
                        _ => continue,
                    }
                }
            },
        };
        match polled {
            PollResult::Events(polled) => {
                events_taken += polled.events.len();
                Box::pin(take_events(task, *polled)).await;
            }
            PollResult::Missing(_) if waits && place.awaits_another_machine(task) => {
                tokio::time::sleep(Duration::from_millis(250)).await;
                continue;
            }
            PollResult::Missing(fault) => {
                if !Box::pin(resolve_missing(task, &client, fault)).await? {
                    return Ok(());
                }
                if waits && !task.turn.has_ended() {
                    // Every task of a large job may be polling the journal like this.
                    let pause_ms = 250.max(task.command.task_count as u64);
                    tokio::time::sleep(Duration::from_millis(pause_ms)).await;
                }
            }
            PollResult::Abandoned(last) => {
                // A record also reads as abandoned while it is removed, after the journal has its result.
                task.reload().await?;
                if !task.turn.has_ended() {
                    Box::pin(supervised::recover(task, last.outcome.result)).await?;
                }
                return Ok(());
            }
        }
        deadline.check(task.turn.outcome.status, Instant::now())?;
        if let Some(server) = task.command.server.as_ref().filter(|_| waits) {
            let _ = server.status_reads.send(task.context.index);
        }
        if should_leave(task, until) {
            break;
        }
        if until == FollowUntil::EndAsking {
            asked = ask_front_end(task, asked).await;
        }
        reconnect = ReconnectWindow::Long;
        wait = HEARTBEAT;
    }
    Ok(())
}

async fn take_events(task: &mut ActiveTask, polled: RunnerEvents) {
    let RunnerEvents { events, next, mut outcome, duration_ms } = polled;
    if let (Status::NeedsInput, Some(result)) = (outcome.status, &mut outcome.result)
        && result.approval.as_ref().map(|approval| approval.number) == task.answered_approval
    {
        result.approval = None;
        outcome.status = Status::Running;
    }
    rebalance::explain_move(task, &mut outcome);
    let has_turn_id =
        |outcome: &Outcome| outcome.result.as_ref().is_some_and(|result| result.turn_id.is_some());
    let is_turn_id_new = has_turn_id(&outcome) && !has_turn_id(&task.turn.outcome);
    task.update(TaskEvent::Reported { outcome, duration_ms }).await;
    if is_turn_id_new {
        supervised::add_thread_to_claim(task).await;
    }
    task.next_event = next;
    for event in events {
        task.context.progress(event).await;
    }
}

/// Handles a turn with no record, which its owner may yet make. Returns whether to poll again.
async fn resolve_missing(
    task: &mut ActiveTask,
    client: &RecordClient,
    fault: Fault,
) -> Result<bool, Fault> {
    // Check the owner before reloading: if the owner is gone, the journal then has all that it did.
    let has_live_owner = task.command.journal.has_live_owner(&task.turn);
    let before = task.turn.clone();
    task.reload().await?;
    if task.turn.plan.host != task.context.host.name {
        return follow_in_journal(task).await.map(|()| false);
    }
    if task.turn.has_ended() || !task.turn.has_same_plan_and_stage(&before) {
        return Ok(true);
    }
    if !task.turn.is_planned() {
        return client.resolve_missing(task, fault, has_live_owner).await;
    }
    if !has_live_owner {
        rebalance::end_orphan(task).await?;
    }
    Ok(true)
}

/// Follows a turn that has gone to a host which this command has not selected.
async fn follow_in_journal(task: &mut ActiveTask) -> Result<(), Fault> {
    while task.command.until != FollowUntil::FirstStatus
        && task.handover().is_none()
        && task.turn.outcome.status.is_live()
        && task.command.journal.has_live_owner(&task.turn)
    {
        tokio::time::sleep(Duration::from_millis(500)).await;
        task.reload().await?;
    }
    task.reload().await
}

fn should_leave(task: &ActiveTask, until: FollowUntil) -> bool {
    let mut blocked_slots = task.command.blocked_slots.lock().expect("no holder panics");
    let blocked = blocked_slots.entry(task.context.host.name.clone()).or_default();
    match (until, task.turn.outcome.status) {
        (FollowUntil::Input, Status::NeedsInput) => {
            *blocked += 1;
            true
        }
        // A queued turn cannot start while every slot is held by a turn that needs input.
        (FollowUntil::Input, Status::Queued) => *blocked >= task.context.host.slots,
        (_, status) => until == FollowUntil::FirstStatus || !status.is_live(),
    }
}

/// An approval that the front end has been given and has not answered. Dropping this withdraws it.
struct AskedApproval {
    number: u64,
    answer: oneshot::Receiver<ApprovalAnswer>,
}

/// Gives the front end the approval that the turn waits on, unless that is the one already `asked`.
async fn ask_front_end(task: &ActiveTask, asked: Option<AskedApproval>) -> Option<AskedApproval> {
    let approval = task.turn.result().approval?;
    let number = approval.number;
    if let Some(asked) = asked.filter(|asked| asked.number == number) {
        return Some(asked);
    }
    let (reply, answer) = oneshot::channel();
    let subject = task.context.subject.clone();
    task.context.fleet.emit(FleetEvent::ApprovalNeeded { subject, approval, reply }).await;
    Some(AskedApproval { number, answer })
}

/// Waits for the front end's answer. If the front end has gone, the answer is a denial, unless the
/// user has interrupted the command.
async fn next_answer(
    task: &ActiveTask,
    asked: &mut Option<AskedApproval>,
) -> (u64, ApprovalAnswer) {
    let Some(AskedApproval { number, answer }) = asked else { return std::future::pending().await };
    let answered = (*number, answer.await.unwrap_or(ApprovalAnswer::Deny));
    *asked = None;
    if task.context.fleet.cancel.is_cancelled() {
        return std::future::pending().await;
    }
    answered
}

/// Ends the wait for a host that keeps saying that its turn is running.
struct FollowDeadline {
    limit: Duration,
    /// When the turn was first seen to have a slot.
    since: Option<Instant>,
}

impl FollowDeadline {
    fn new(timeout_ms: Option<u64>) -> Self {
        let timeout = timeout_ms.map_or(Duration::MAX, Duration::from_millis);
        Self { limit: timeout.saturating_add(GRACE_PERIOD), since: None }
    }

    fn check(&mut self, status: Status, now: Instant) -> Result<(), Fault> {
        let has_slot = matches!(status, Status::Running | Status::NeedsInput);
        if has_slot && now - *self.since.get_or_insert(now) > self.limit {
            let message = "the turn is long past its timeout, and has not stopped";
            return Err(Fault::new(FaultCode::StopUnconfirmed, message));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_deadline_counts_from_the_slot_and_adds_a_grace_period() {
        let start = Instant::now();
        let check = |deadline: &mut FollowDeadline, status, minutes: u64| {
            deadline.check(status, start + Duration::from_mins(minutes)).map_err(|fault| fault.code)
        };
        let mut minute = FollowDeadline::new(Some(60_000));
        let mut none = FollowDeadline::new(None);
        for (status, minutes, verdict) in [
            (Status::Queued, 0, Ok(())),
            (Status::Running, 100, Ok(())),
            (Status::NeedsInput, 113, Ok(())),
            (Status::Running, 114, Err(FaultCode::StopUnconfirmed)),
            (Status::Ok, 114, Ok(())),
        ] {
            assert_eq!(check(&mut minute, status, minutes), verdict, "{status} at {minutes}");
            assert_eq!(check(&mut none, status, minutes), Ok(()));
        }
    }
}
