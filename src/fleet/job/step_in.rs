//! Lets a person look into a task's thread, or work in it: `job log` and `job attach`.

use std::sync::Mutex;

use serde::Serialize;

use super::task::ActiveTask;
use super::{FollowUntil, JobManager, JobSelection, spec_for};
use crate::codex::{LogEntry, read_log};
use crate::fleet::{CALL_TIMEOUT, FleetReport, HostResult, WorkContext};
use crate::protocol::{Fault, FaultCode, Outcome, Status, VerifyResult, hint};
use crate::session::UserTerminal;

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TaskLog {
    pub thread_id: String,
    /// How the task's current turn stands.
    pub turn_status: Status,
    pub entries: Vec<LogEntry>,
    /// The last run of `--verify`, which is no part of the thread.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verify: Option<VerifyResult>,
}

impl HostResult for TaskLog {}

impl JobManager {
    /// What has been said and run in each task's thread so far.
    pub async fn log(&self, selection: &JobSelection) -> FleetReport<TaskLog> {
        let command = self.command_state(selection, FollowUntil::FirstStatus);
        let work = |context: WorkContext| {
            let turn = selection.turns[context.index].clone();
            let mut task = ActiveTask::new(command.clone(), turn, context);
            async move {
                Box::pin(task.connect_and_refresh()).await?;
                let turn_status = task.turn.outcome.status;
                let result = task.turn.result();
                let resumed = task.turn.plan.spec.thread.id().map(str::to_owned);
                let Some(thread_id) = result.thread_id.or(resumed) else {
                    let message = format!("the task has no thread ({turn_status})");
                    return Err(Fault::new(FaultCode::NotStarted, message));
                };
                let session = task.context.connection.shared_session().await?;
                let entries = read_log(&session, &thread_id).await?;
                Ok(Outcome::ok(TaskLog { thread_id, turn_status, entries, verify: result.verify }))
            }
        };
        self.fleet.each_item(selection.work_list(), CALL_TIMEOUT, work).await
    }

    /// Opens Codex's terminal UI on the thread of the selection's one task, whose turn must have ended.
    /// The entry has the task's changes once the user has left the UI.
    pub async fn attach(
        &self,
        mut selection: JobSelection,
        terminal: UserTerminal,
    ) -> Result<FleetReport, Fault> {
        selection.require_one_task()?;
        self.refresh(&mut selection).await?;
        selection.require_one_task()?;
        let job = &selection.job.id;
        let turn = &selection.turns[0];
        if !turn.has_ended() {
            let status = turn.outcome.status;
            let message = format!(
                "the turn has not ended ({status}), and Codex lets one program have a thread"
            );
            return Err(Fault::new(FaultCode::BadRequest, message).hint(format!(
                "`codex-fleet job steer {job} TEXT` redirects it; to take over, \
                 `codex-fleet job cancel {job}` stops it and keeps its edits"
            )));
        }
        let terminal = Mutex::new(Some(terminal));
        let work = |mut task: ActiveTask| {
            let terminal = terminal.lock().expect("no holder panics").take();
            let terminal = terminal.expect("there is one task");
            async move { Outcome::from(Box::pin(attach_task(&mut task, terminal)).await).into() }
        };
        Ok(self.each_task(selection, FollowUntil::End, work).await)
    }
}

impl JobSelection {
    pub fn require_one_task(&self) -> Result<(), Fault> {
        let count = self.turns.len();
        if count == 1 {
            return Ok(());
        }
        let message =
            format!("this takes one task of job {}, and {count} are selected", self.job.id);
        Err(Fault::new(FaultCode::BadRequest, message).hint(hint![
            "choose one with -H, --task or --status; ",
            JobShow,
            " lists them"
        ]))
    }
}

async fn attach_task(task: &mut ActiveTask, terminal: UserTerminal) -> Result<Outcome, Fault> {
    let WorkContext { host, connection, fleet, .. } = &task.context;
    task.command.host_refusal(host).map_or(Ok(()), Err)?;
    let spec = spec_for(&task.turn.plan, host)?;
    let mut known = task.turn.result();
    let (outcome, may_have_changed) =
        crate::turn::attach(connection, &spec, &known, terminal, &fleet.cancel).await?;
    if may_have_changed {
        known.changes = outcome.result.as_ref().and_then(|result| result.changes.clone());
        // A failure is out of date too, so a reply must not pass it on to the agent.
        if known.verify.take().is_some_and(|verify| verify.exit_code == 0) {
            known.warn("files were changed in `job attach` after --verify had passed");
        }
        task.command.journal.reload(&mut task.turn).await?;
        task.turn.outcome.result = Some(known);
        task.command.journal.compare_and_swap(std::slice::from_mut(&mut task.turn)).await?;
    }
    Ok(outcome)
}
