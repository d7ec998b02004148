//! Turns that have a runner: a detached process on the host, reached by calls to the built-in toybox.

use std::sync::atomic::Ordering;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use futures::FutureExt;
use futures::future::BoxFuture;
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::{ActiveTask, CommandRole};
use crate::clock;
use crate::fleet::job::FollowUntil;
use crate::journal::TaskEvent;
use crate::protocol::runner::{
    RunnerEvents, RunnerPoll, RunnerStart, RunnerStartReply, RunnerTarget, RunnerWait,
    ToyboxFeature, TurnOrigin,
};
use crate::protocol::{Fault, FaultCode, ToyboxMethod, TurnEvent, TurnPhase, hint};
use crate::session::RpcSession;

/// How long a poll waits for news. Its reply shows that the link is alive.
pub(super) const HEARTBEAT: Duration = Duration::from_secs(5);

/// The most ids that one command tries for a task when each already has a tombstone.
const MAX_SPENT_IDS: u32 = 100;

/// For how many times `--connect-timeout` a lost link is made again. Time asleep does not count.
#[derive(Clone, Copy)]
pub(super) enum ReconnectWindow {
    None = 0,
    Short = 1,
    Long = 8,
}

/// Refuses a turn that the host would not run as asked, and warns of a toybox that could misjudge it.
pub(super) async fn check_toybox(task: &ActiveTask, toybox: &RpcSession) -> Result<(), Fault> {
    toybox.require_features(&task.spec()?)?;
    if !toybox.has_feature(ToyboxFeature::ScriptedTools)
        && !task.command.has_warned_of_old_toybox.swap(true, Ordering::Relaxed)
    {
        let message = "the host's toybox is from an earlier release, and can report a turn as ok though its edits failed";
        let hint = hint!["run ", Install, " on these hosts, since others may have it too"];
        task.context.warn(Fault::new(FaultCode::NotReady, message).hint(hint)).await;
    }
    // The runner would find a refused option only after the command has returned.
    crate::codex::check_options(&task.context.connection, &task.turn.plan.spec.options).await
}

/// Starts the runner, or attaches to the one that has the turn's id. If an earlier try has spent that
/// id, the turn is planned again, and the caller sends it under the next id.
pub(super) async fn start(task: &mut ActiveTask) -> Result<(), Fault> {
    let RunnerStartReply { existed, outcome } = call_start(task).await?;
    let is_repeatable = task.command.job.repeatable;
    // Unless the request is repeatable, a record that has failed is this command's own, which a second
    // call has found after a lost link.
    let is_earlier_try =
        outcome.status.is_unstarted() || (is_repeatable && outcome.never_started());
    if existed && is_earlier_try && task.spent_ids < MAX_SPENT_IDS {
        task.spent_ids += 1;
        task.turn.apply(TaskEvent::Withdrawn { is_id_spent: true });
        return Ok(());
    }
    if existed && is_repeatable {
        tracing::debug!("another command has started this turn, so this one only follows it");
        task.role = CommandRole::Observer;
    }
    task.update(TaskEvent::Reported { outcome, duration_ms: None }).await;
    Ok(())
}

async fn call_start(task: &mut ActiveTask) -> Result<RunnerStartReply, Fault> {
    let job = &task.command.job;
    let plan = &task.turn.plan;
    let waits = task.command.until != FollowUntil::FirstStatus;
    let origin = TurnOrigin {
        job: job.id.clone(),
        request_id: job.request_id.clone(),
        title: job.title.clone(),
        host: plan.host.to_string(),
        task: plan.task.clone(),
        turn_request_id: plan.request_id.clone(),
        retry: plan.try_number,
        batch: plan.owner.clone().filter(|_| !waits),
        contest: plan.contest,
    };
    let start = RunnerStart {
        spec: task.spec()?,
        slots: task.context.host.slots,
        origin: Some(origin),
        spare_ms: task.context.connection.launch().persist().as_millis() as u64,
    };
    task.role = CommandRole::Starter;
    match call(task, ToyboxMethod::RunnerStart, &start, ReconnectWindow::None).await {
        Err(fault) if fault.code == FaultCode::LinkLost => {}
        started => return started,
    }
    // The first call may still be on its way, so from here on a refusal does not prove that nothing starts.
    let reconnect = if waits { ReconnectWindow::Long } else { ReconnectWindow::Short };
    match call(task, ToyboxMethod::RunnerStart, &start, reconnect).await {
        Err(fault) if fault.code == FaultCode::StateUnwritable => {
            Err(Fault { code: FaultCode::LinkLost, ..fault })
        }
        started => started,
    }
}

/// Asks for the end of a turn that has just started, with all its events. A poll returns at the first
/// event, so the end of a short turn would otherwise wait for the round trips of its progress.
/// `None` if the turn is not short, and on any failure, which the polls then meet too.
pub(super) fn watch_for_early_end(task: &ActiveTask) -> BoxFuture<'static, Option<RunnerEvents>> {
    let is_new = matches!(task.role, CommandRole::Starter) && task.next_event == 0;
    let session = is_new.then(|| task.context.connection.shared_session().now_or_never());
    let wait_ms = HEARTBEAT.as_millis() as u64;
    let poll = RunnerPoll { id: task.id().to_owned(), from: Some(0), wait_ms };
    let watch = async move {
        let session = session??.ok()?;
        let wait = RunnerWait { poll, until_end: true };
        let ended: RunnerEvents = session.call(ToyboxMethod::RunnerEvents, wait).await.ok()?;
        (!ended.outcome.status.is_live()).then_some(ended)
    };
    watch.boxed()
}

/// Handles a record that the host does not have. If the command that sent the turn is gone, a
/// tombstone makes sure that a start which is still on its way does nothing. Returns whether to poll again.
pub(super) async fn resolve_missing(
    task: &mut ActiveTask,
    fault: Fault,
    has_live_owner: bool,
) -> Result<bool, Fault> {
    if task.turn.has_runner() {
        let message = format!("the host took the turn, and now {fault}");
        return Err(Fault::new(FaultCode::NotFound, message));
    }
    if !has_live_owner {
        let id = RunnerTarget { id: task.id().to_owned() };
        let outcome = call(task, ToyboxMethod::RunnerSeal, &id, ReconnectWindow::Short).await?;
        task.update(TaskEvent::Inferred(outcome)).await;
    }
    Ok(true)
}

/// As [`call`], for a method whose reply says nothing.
pub(super) async fn send(
    task: &ActiveTask,
    method: ToyboxMethod,
    params: &impl Serialize,
) -> Result<(), Fault> {
    call::<IgnoredAny>(task, method, params, ReconnectWindow::Short).await.map(drop)
}

/// Calls a method that is safe to repeat, and reconnects as needed. If the host stays out of reach,
/// the fault's code is `link_lost`.
pub(super) async fn call<T: DeserializeOwned>(
    task: &ActiveTask,
    method: ToyboxMethod,
    params: &impl Serialize,
    reconnect: ReconnectWindow,
) -> Result<T, Fault> {
    let connection = &task.context.connection;
    let connect_timeout = connection.options().connect_timeout;
    let window = connect_timeout * reconnect as u32;
    let mut reply_limit = HEARTBEAT + connect_timeout;
    let mut pauses = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(70))
        .with_max_delay(Duration::from_secs(2))
        .with_jitter()
        .without_max_times()
        .build();
    let is_lost =
        |fault: &Fault| matches!(fault.code, FaultCode::LinkLost | FaultCode::ProcessEnded);
    let mut lost_at = None;
    loop {
        let fault = match connection.shared_session().await {
            Err(fault) => fault,
            Ok(session) => match clock::timeout(reply_limit, session.call(method, params)).await {
                Ok(Err(fault)) if is_lost(&fault) => fault,
                Ok(reply) => return reply,
                Err(_) => {
                    connection.abandon_session(&session);
                    // The link may only be slow, and the reply large.
                    reply_limit *= 2;
                    Fault::new(FaultCode::LinkLost, "the host stopped answering")
                }
            },
        };
        let is_transient = is_lost(&fault)
            || matches!(fault.code, FaultCode::ConnectFailed | FaultCode::ConnectTimeout)
            || matches!(fault.code, FaultCode::StartFailed | FaultCode::LaunchFailed);
        let is_first_failure = lost_at.is_none();
        if !is_transient || clock::now() - *lost_at.get_or_insert_with(clock::now) >= window {
            let hint = hint!["the turn goes on if the host does; ", JobWait, " gets its result"];
            return Err(Fault::new(FaultCode::LinkLost, fault.message)
                .hint(fault.hint.filter(|_| !is_transient).unwrap_or(hint)));
        }
        tracing::info!(why = fault.message, "reconnecting");
        if is_first_failure {
            task.context.progress(TurnEvent::Phase { phase: TurnPhase::Reconnecting }).await;
        }
        tokio::time::sleep(pauses.next().unwrap_or_default()).await;
    }
}
