//! Sends a planned turn to its host, and then follows it for as long as the command stays.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use jiff::Timestamp;

use super::follow::follow_task;
use super::record_client::RecordClient;
use super::stop::stop;
use super::{ActiveTask, CommandRole};
use crate::fleet::job::{FollowUntil, plan_limit};
use crate::fleet::run::FinishedWork;
use crate::journal::{ExecutorKind, JournalTurn, TaskEvent, TaskPlacement, TaskState};
use crate::protocol::runner::{RunnerStart, RunnerTarget};
use crate::protocol::{Fault, FaultCode, LimitAction, Outcome, ToyboxMethod};
use crate::session::toybox_changed;
use crate::turn::LONGEST_PAUSE;
use crate::workspace::CacheHolder;

/// Sends the turn if this command has planned it, and otherwise only follows it.
pub(super) async fn send_and_follow(task: &mut ActiveTask) -> FinishedWork {
    let command = task.command.clone();
    let host = &task.context.host.name;
    let host_cancel =
        command.server.as_ref().and_then(|server| server.host_cancellations.get(host));
    let cancel = host_cancel.unwrap_or(&task.context.fleet.cancel).clone();
    let waits = command.until != FollowUntil::FirstStatus;
    let is_to_send = task.is_ours_to_send();
    if is_to_send {
        let host = &task.context.host;
        let refusal = task.context.refusal.take().or_else(|| command.host_refusal(host));
        if let Some(refusal) = refusal {
            fail_unsent(task, refusal).await;
            return task.finish();
        }
        let reset =
            command.plan_limits.reset_time(&command.journal, &command.job.id, &task.context);
        // A turn that waits for limits is sent, and does its waiting on the host.
        if task.turn.plan.spec.limits.on_limit == LimitAction::Fail
            && let Some(Some(reset)) = cancel.run_until_cancelled(reset).await
        {
            let outcome = plan_limit::held_back(reset);
            // The scheduler would wait for a reset that is near, so only a command that waits may tell it.
            if waits || reset > Timestamp::now() + LONGEST_PAUSE {
                return outcome.into();
            }
            fail_unsent(task, outcome.error.expect("a task that is held back has a fault")).await;
            return task.finish();
        }
    }
    let work = async {
        if is_to_send {
            Box::pin(start(task)).await;
        }
        let is_worth_following = match task.turn.state() {
            // Another controller has claimed the turn, and Codex can say how it ended.
            TaskState::Unknown(ExecutorKind::Supervised) => true,
            _ => !is_to_send || (waits && task.turn.outcome.status.is_live()),
        };
        if is_worth_following {
            follow_task(task, command.until).await;
        }
    };
    if cancel.run_until_cancelled(Box::pin(work)).await.is_none() {
        Box::pin(handle_interruption(task, is_to_send)).await;
    }
    task.finish()
}

/// Whether the command is ending without a wish to cancel anything. It then stops only the turns that
/// cannot go on without it.
fn is_leaving(task: &ActiveTask) -> bool {
    let fleet = &task.context.fleet;
    let is_shutting_down =
        task.command.server.is_some() || fleet.is_shutting_down.load(Ordering::Relaxed);
    fleet.cancel.is_cancelled() && (is_shutting_down || task.is_follower())
}

/// An interrupted command stops only a turn that it started and was waiting for.
async fn handle_interruption(task: &mut ActiveTask, was_to_send: bool) {
    let must_stop = task.was_started_here()
        && task.command.until != FollowUntil::FirstStatus
        && (!is_leaving(task) || task.turn.is_supervised());
    match task.turn.state() {
        TaskState::Planned if was_to_send => {
            fail_unsent(task, Fault::new(FaultCode::NotStarted, "not started: interrupted")).await;
        }
        _ if must_stop => Box::pin(stop(task)).await,
        TaskState::Starting if was_to_send => {
            let fault = Fault::new(FaultCode::LinkLost, "interrupted before the host had answered");
            task.update(TaskEvent::ContactLost(fault)).await;
        }
        _ => {}
    }
}

async fn start(task: &mut ActiveTask) {
    let mut started = try_start(task).await;
    if started.as_ref().is_err_and(|fault| *fault == toybox_changed()) {
        task.turn.apply(TaskEvent::Withdrawn { is_id_spent: false });
        task.role = CommandRole::Observer;
        started = try_start(task).await;
    }
    let Err(fault) = started else { return };
    let event = match fault.code {
        _ if !task.turn.was_sent() => return fail_unsent(task, fault).await,
        FaultCode::LinkLost => TaskEvent::ContactLost(fault),
        code if code.is_unfit_host() => TaskEvent::Inferred(Outcome::unsent(fault)),
        _ => TaskEvent::Inferred(fault.into()),
    };
    task.update(event).await;
}

async fn try_start(task: &mut ActiveTask) -> Result<(), Fault> {
    move_to_this_host(task).await?;
    task.context.connection.launch().check_codex_args()?;
    let stage = async {
        if !task.is_ours_to_send() {
            return Ok(());
        }
        let holder = CacheHolder::Job(task.command.job.id.clone());
        Box::pin(task.command.stager.stage(&task.context, &task.turn.plan.spec, &holder)).await
    };
    // The toybox may still have to start, and the inputs travel meanwhile.
    let (executor, ()) = tokio::try_join!(biased; RecordClient::choose_executor(task), stage)?;
    if task.turn.plan.spec.prompt.is_empty() {
        task.turn.plan.spec.prompt = fetch_prompt(task).await?;
    }
    // This repeats only if the turn's id turns out to be spent.
    while task.is_ours_to_send() && mark_sent(task, executor).await? {
        RecordClient::start(task, executor).await?;
    }
    Ok(())
}

/// Reads the prompt of a task that was found on its host, from the runner of an earlier try.
async fn fetch_prompt(task: &ActiveTask) -> Result<Arc<str>, Fault> {
    let JournalTurn { position, plan, .. } = &task.turn;
    let turns = task.command.journal.history_on(&task.command.job.id, &plan.host).await?;
    let earlier = turns.into_iter().rfind(|turn| {
        turn.position == *position && turn.plan.request_id == plan.request_id && turn.has_runner()
    });
    let id = RunnerTarget { id: earlier.ok_or_else(Fault::pruned)?.plan.spec.id };
    let session = task.context.connection.shared_session().await?;
    Ok(session.call::<RunnerStart>(ToyboxMethod::RunnerRead, id).await?.spec.prompt)
}

/// Ends the turn as unsent. If the journal cannot store that, this command still reports it.
pub(super) async fn fail_unsent(task: &mut ActiveTask, fault: Fault) {
    if is_leaving(task) && task.turn.is_of_list() {
        // The turn stays planned in the journal, for the next command that follows the list.
        task.turn.apply(TaskEvent::Dropped(fault));
        return;
    }
    let stored = async {
        move_to_this_host(task).await?;
        task.drop_unsent(fault.clone()).await
    };
    if Box::pin(stored).await.is_err() {
        task.turn.apply(TaskEvent::Dropped(fault));
    }
}

/// Plans the turn for the host that the scheduler has chosen. If another host has failed the task
/// before its prompt was sent, the task gets a new try.
async fn move_to_this_host(task: &mut ActiveTask) -> Result<(), Fault> {
    let journal = &task.command.journal;
    let job = &task.command.job.id;
    let host = &task.context.host.name;
    if task.turn.plan.placement != TaskPlacement::Pinned {
        let owner = task.turn.plan.owner.clone();
        let latest = journal.latest_turn(job, &task.turn).await?;
        task.turn = latest.clone();
        if latest.plan.owner == owner && latest.outcome.never_started() {
            task.turn.apply(TaskEvent::Replanned { owner });
            task.turn.plan.host = host.clone();
            if latest.was_sent() {
                // The failed try keeps its row, so that `job prune` finds what it left on its host.
                journal.append_turns(job, &mut [(&latest, task.turn.clone())], None).await?;
                task.turn = journal.latest_turn(job, &latest).await?;
            }
        }
    }
    if task.turn.is_planned() {
        task.turn.plan.host = host.clone();
    }
    Ok(())
}

/// Gives the turn its id and journals that it may start. Returns `false` if another command has
/// changed the turn first.
async fn mark_sent(task: &mut ActiveTask, executor: ExecutorKind) -> Result<bool, Fault> {
    // A template that cannot be filled in must fail while the turn still counts as unsent.
    task.spec()?;
    let job = &task.command.job;
    let mut turn = task.turn.clone();
    let plan = &mut turn.plan;
    // A reply, and a rerun in a shared checkout, keep the checkout id of an earlier turn.
    let checkout_id = &plan.spec.workspace.checkout_id;
    let has_own_checkout = checkout_id.is_empty() || **checkout_id == *plan.spec.id;
    plan.assign_id(&job.request_id);
    if has_own_checkout {
        plan.spec.workspace.checkout_id = plan.spec.id.to_string().into();
    }
    turn.apply(TaskEvent::Sent(executor));
    let host = task.context.resolved_host();
    let marked = task.command.journal.mark_sent(&job.id, &mut turn, &host).await;
    if marked.is_err()
        && task.command.journal.reload(&mut turn).await.is_ok()
        && turn.was_sent()
        && turn.plan.owner == task.turn.plan.owner
    {
        // The mark was stored but not synced. Nothing is sent, so the turn's end must replace it.
        task.turn = turn.clone();
        task.turn.apply(TaskEvent::Withdrawn { is_id_spent: false });
    }
    let is_marked = marked?;
    match is_marked {
        true => task.turn = turn,
        false => task.reload().await?,
    }
    if let Some(server) = task.confining_server().filter(|_| is_marked) {
        server.confined_turns.insert(task.id().clone());
    }
    Ok(is_marked)
}
