//! Controls a job's live turns: cancels them, answers their approvals, and steers them.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use super::current_inventory::CurrentInventory;
use super::task::{ActiveTask, RecordClient, deliver_answer, follow, stop};
use super::{FollowUntil, JobManager, JobSelection};
use crate::fleet::FleetReport;
use crate::fleet::deferred::FleetQueues;
use crate::inventory::Host;
use crate::journal::TaskPlacement;
use crate::protocol::{ApprovalAnswer, Fault, FaultCode, JobId, Outcome, Status};

/// How many turns were stopped on a revoked host, and how many intents were canceled.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct ClearedHost {
    pub stopped: usize,
    pub canceled: usize,
}

impl crate::fleet::HostResult for ClearedHost {}

/// The positions of the tasks that have not ended, by their jobs.
pub type LiveTasks = HashMap<JobId, HashSet<u32>>;

impl JobManager {
    /// Stops every task that is still alive. Each entry is how the task stands afterwards.
    pub async fn cancel(&self, mut selection: JobSelection) -> FleetReport {
        // If the journal cannot be read, the current turns can still be stopped.
        let _ = self.add_superseded(&mut selection).await;
        let work = async |mut task: ActiveTask| {
            let cancel = task.context.fleet.cancel.clone();
            cancel.run_until_cancelled(Box::pin(stop(&mut task))).await;
            task.finish()
        };
        self.show_each_task(selection, FollowUntil::End, work).await
    }

    /// The tasks on the host that the journal has not seen end.
    pub async fn live_tasks(&self, host: &Host) -> Result<LiveTasks, Fault> {
        let mut live = LiveTasks::new();
        for summary in self.journal.jobs(usize::MAX).await? {
            if summary.hosts.iter().any(|name| name == host.name.as_str())
                && summary.statuses.keys().any(|status| !status.is_final())
            {
                let mut turns = self.journal.turns(&summary.job.id).await?;
                turns.retain(|turn| turn.plan.host == host.name && !turn.has_ended());
                live.insert(summary.job.id, turns.iter().map(|turn| turn.position).collect());
            }
        }
        Ok(live)
    }

    /// Stops every turn on the host that this journal or the host's runners know of, and cancels
    /// the intents that we have queued there. The tasks that were `live` before the host was disabled
    /// count too, since a server stops its own as soon as it reads the inventory.
    pub async fn clear_host(
        &self,
        host: Host,
        inventory: Option<PathBuf>,
        mut live: LiveTasks,
    ) -> Result<FleetReport<ClearedHost>, Fault> {
        let quiet = self.without_reporting();
        if let Some(inventory) = &inventory {
            CurrentInventory::new(inventory, &self.home, &self.journal).remember_revocation(&host);
        }
        let hosts = std::slice::from_ref(&host);
        let queued = FleetQueues::new(quiet.fleet.clone()).cancel_ours(hosts).await;
        let queued = &queued.entries[0].outcome;
        let found = quiet.adopt(hosts, inventory).await;
        for (job, positions) in self.live_tasks(&host).await? {
            live.entry(job).or_default().extend(positions);
        }
        let mut cancels = Vec::new();
        for (job, positions) in live {
            let mut selection = self.open(&job).await?;
            // A task that still waits in the pool can go to another host.
            selection.turns.retain(|turn| {
                let is_pooled = turn.is_planned() && turn.plan.placement == TaskPlacement::Pooled;
                let has_ended_otherwise =
                    turn.has_ended() && turn.outcome.status != Status::Canceled;
                turn.plan.host == host.name
                    && positions.contains(&turn.position)
                    && !(is_pooled || has_ended_otherwise)
            });
            cancels.push(quiet.cancel(selection));
        }
        let reports = futures::future::join_all(cancels).await;
        let turns =
            || reports.iter().flat_map(|report| &report.entries).map(|entry| &entry.outcome);
        let stopped = turns().filter(|turn| turn.status == Status::Canceled).count();
        let cleared = Some(ClearedHost { stopped, canceled: queued.result.unwrap_or(0) });
        let report = found.map(|listed| match turns().find(|turn| !turn.status.is_final()) {
            Some(unstopped) => unstopped.replace_result(cleared),
            None if listed.error.is_some() => listed.replace_result(cleared),
            None => queued.replace_result(cleared),
        });
        Ok(self.fleet.replay(report).await)
    }

    /// Answers the approval of each task that has one. Only an approval that a person has been shown
    /// is granted. A newer one is reported as `needs_input`, so that the user reads it first.
    pub async fn answer(
        &self,
        mut selection: JobSelection,
        answer: ApprovalAnswer,
    ) -> Result<FleetReport, Fault> {
        selection.turns.retain(|turn| !turn.has_ended());
        if selection.turns.is_empty() {
            let message = format!("job {} has ended, and waits for nothing", selection.job.id);
            return Err(Fault::new(FaultCode::BadRequest, message));
        }
        let work = |mut task: ActiveTask| {
            let answer = answer.clone();
            async move {
                let shown = task.turn.result().approval;
                follow(&mut task, FollowUntil::FirstStatus).await;
                let may_answer = |approval: &_| match &shown {
                    Some(shown) => shown == approval,
                    None => answer == ApprovalAnswer::Deny,
                };
                match task.turn.result().approval.filter(may_answer) {
                    Some(approval) => deliver_answer(&mut task, approval.number, answer).await,
                    None => task.finish(),
                }
            }
        };
        Ok(self.each_task(selection, FollowUntil::FirstStatus, work).await)
    }

    /// Sends the text to each live turn. Each entry has the turn's status at that time.
    pub async fn steer(
        &self,
        mut selection: JobSelection,
        text: Arc<str>,
    ) -> Result<FleetReport, Fault> {
        self.refresh(&mut selection).await?;
        selection.turns.retain(|turn| !turn.has_ended());
        if selection.turns.is_empty() {
            let job = &selection.job.id;
            return Err(Fault::new(FaultCode::BadRequest, format!("job {job} has ended"))
                .hint(format!("`codex-fleet job reply {job} TEXT` goes on in its threads")));
        }
        let work = |task: ActiveTask| {
            let text = text.to_string();
            async move { Outcome::from(steer_task(&task, text).await).into() }
        };
        Ok(self.each_task(selection, FollowUntil::FirstStatus, work).await)
    }
}

async fn steer_task(task: &ActiveTask, text: String) -> Result<Outcome, Fault> {
    if task.turn.is_planned() {
        let message = "not steered: the task has not been sent yet";
        return Err(Fault::new(FaultCode::NotStarted, message));
    }
    RecordClient::of(task)?.steer(task, text).await?;
    // A turn that was `unknown` a moment ago has just taken the text, so it is running.
    let status = task.turn.outcome.status;
    Ok(if status.is_live() { status } else { Status::Running }.into())
}
