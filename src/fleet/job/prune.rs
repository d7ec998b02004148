//! Removes finished jobs from their hosts and from the journal. It receives selections of tasks, and
//! returns a report with an entry for each task on each host.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use indexmap::IndexMap;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use super::task::ActiveTask;
use super::{CommandState, FollowUntil, JobManager, JobSelection};
use crate::fleet::run::WorkList;
use crate::fleet::scheduler::WorkItem;
use crate::fleet::{CALL_TIMEOUT, FleetReport, WorkContext};
use crate::inventory::Host;
use crate::journal::{JournalTurn, TaskPlacement};
use crate::protocol::runner::{
    RunnerEvents, RunnerListing, RunnerPoll, RunnerSummary, RunnerTarget,
};
use crate::protocol::{
    Fault, FaultCode, JobId, LaunchSettings, Outcome, RecordId, Status, ToyboxMethod, hint,
};
use crate::session::{HostConnection, RpcSession};
use crate::workspace::{self, PruneMode, TaskAddress};

/// A task's turns on one host.
#[derive(Clone)]
struct HostTask {
    command: Arc<CommandState>,
    turns: Vec<JournalTurn>,
    /// The host's list of runner turns. It is fetched once, and shared by all of the host's tasks.
    listing: Arc<OnceCell<RunnerListing>>,
}

#[derive(Clone, Debug, serde::Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PrunedTask {
    pub job: JobId,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    dry_run: bool,
}

impl crate::fleet::HostResult for PrunedTask {}

impl JobManager {
    /// Removes the worktrees, snapshots and runner records of each task that has ended. A job leaves
    /// the journal once none of its tasks is left. When forced, tasks with an unknown end or an
    /// unreachable host do not keep it there. A dry run gives the same verdicts and removes nothing.
    pub async fn prune(
        &self,
        selections: Vec<JobSelection>,
        removal: PruneMode,
        is_dry_run: bool,
    ) -> Result<FleetReport<PrunedTask>, Fault> {
        // One work list for all the jobs, so that a dead host is waited for only once.
        let mut hosts = IndexMap::new();
        let mut listings = HashMap::<_, Arc<OnceCell<RunnerListing>>>::new();
        let mut items = Vec::new();
        let mut host_tasks = Vec::new();
        let mut removable = HashSet::new();
        for selection in selections {
            let history = self.journal.history(&selection.job.id).await?;
            let by_name: HashMap<_, _> =
                selection.hosts.iter().map(|host| (&host.name, host)).collect();
            let positions: HashSet<_> = selection.turns.iter().map(|turn| turn.position).collect();
            let is_chosen = |turn: &JournalTurn| {
                positions.contains(&turn.position) && by_name.contains_key(&turn.plan.host)
            };
            removable.extend(history.iter().all(is_chosen).then(|| selection.job.id.clone()));

            // A task that was run again may have been on several hosts.
            let mut tasks = IndexMap::<_, Vec<_>>::new();
            for turn in history.into_iter().filter(is_chosen) {
                tasks.entry((turn.position, turn.plan.host.clone())).or_default().push(turn);
            }
            let command = self.command_state(&selection, FollowUntil::FirstStatus);
            for ((_, name), turns) in tasks {
                let host = by_name[&name];
                let entry = hosts.entry(json!([host.name, host.route, host.launch]).to_string());
                let index = entry.index();
                entry.or_insert_with(|| Arc::new(Host::clone(host)));
                let was_sent = turns.iter().any(JournalTurn::was_sent);
                let placement = was_sent.then_some(TaskPlacement::Pinned);
                items.push(WorkItem { host: index, task: turns[0].plan.task.clone(), placement });
                let listing = listings.entry(index).or_default().clone();
                host_tasks.push(HostTask { command: command.clone(), turns, listing });
            }
        }

        let work = |context: WorkContext| {
            let task = host_tasks[context.index].clone();
            async move {
                let job = task.command.job.id.clone();
                match Box::pin(task.prune(context, removal, is_dry_run)).await {
                    Ok(()) => Ok(Outcome::ok(PrunedTask { job, dry_run: is_dry_run })),
                    Err(fault) if fault.code.is_unfit_host() => Err(fault),
                    Err(fault) => Err(explain_why_kept(&job, fault)),
                }
            }
        };
        let work_list = WorkList::new(hosts.into_values().collect(), items);
        let report = self.fleet.each_item(work_list, CALL_TIMEOUT, work).await;

        if is_dry_run {
            return Ok(report);
        }
        for (entry, HostTask { command, .. }) in report.entries.iter().zip(&host_tasks) {
            let is_abandoned =
                removal == PruneMode::Forced && entry.outcome.status == Status::Unreachable;
            if entry.outcome.status != Status::Ok && !is_abandoned {
                removable.remove(&command.job.id);
            }
        }
        self.journal.remove_jobs(&removable).await?;
        if !removable.is_empty() {
            let local = HostConnection::on_this_machine(LaunchSettings::default());
            workspace::forget_applied(&local, removable.iter().map(|job| &**job)).await?;
        }
        Ok(report)
    }
}

fn explain_why_kept(job: &JobId, fault: Fault) -> Fault {
    let fault = Fault { message: format!("job {job}: {fault}"), ..fault };
    match fault.code {
        FaultCode::UnsavedChanges => fault.hint(format!(
            "`codex-fleet job commit {job} --branch NAME -m TEXT` keeps changes, and \
             `codex-fleet exec --job {job}` reaches other files; or drop them all with \
             `codex-fleet job prune {job} --force`"
        )),
        FaultCode::GitFailed => fault
            .hint(format!("`codex-fleet job prune {job} --force` removes it without this check")),
        _ => fault,
    }
}

impl HostTask {
    async fn prune(
        self,
        mut context: WorkContext,
        removal: PruneMode,
        is_dry_run: bool,
    ) -> Result<(), Fault> {
        let mut sent = Vec::new();
        let mut folders = BTreeMap::<_, Option<String>>::new();
        for turn in self.turns {
            let mut task = ActiveTask::new(self.command.clone(), turn, context);
            Box::pin(task.connect_and_refresh()).await?;
            let status = task.turn.outcome.status;
            if status.is_live() || (status == Status::Unknown && removal != PruneMode::Forced) {
                return Err(Fault::new(FaultCode::NotStarted, format!("kept: a turn is {status}")));
            }
            if task.turn.was_sent() {
                let checkout_id = task.turn.plan.spec.workspace.checkout_id.clone();
                let folder = folders.entry(checkout_id).or_default();
                *folder = folder.take().or(task.turn.result().cwd);
                sent.push(task.turn);
            }
            context = task.context;
        }

        let with_runners: Vec<_> = sent.iter().filter(|turn| !turn.is_supervised()).collect();
        let session =
            if with_runners.is_empty() { None } else { open_toybox(&context.connection).await? };
        if let Some(session) = &session {
            let listing =
                self.listing.get_or_try_init(|| session.call(ToyboxMethod::RunnerList, json!({})));
            for RunnerSummary { spec, .. } in &listing.await?.turns {
                let is_ours = sent.iter().any(|turn| turn.plan.spec.id == spec.id);
                if !is_ours && folders.contains_key(&spec.workspace.checkout_id) {
                    refuse_if_live(session, &spec.id).await?;
                }
            }
        }

        for (checkout_id, folder) in &folders {
            let connection = &context.connection;
            let address = TaskAddress { connection, checkout_id, folder: folder.as_deref() };
            let permit = Box::pin(workspace::check_prune(address, removal)).await?;
            match is_dry_run {
                true => permit.release().await,
                false => permit.remove().await?,
            }
        }
        if let Some(session) = session.filter(|_| !is_dry_run) {
            for turn in with_runners {
                let target = RunnerTarget { id: turn.plan.spec.id.clone() };
                session.call::<Value>(ToyboxMethod::RunnerPrune, target).await?;
            }
        }
        Ok(())
    }
}

/// `None` if the host's toybox has been uninstalled.
async fn open_toybox(connection: &HostConnection) -> Result<Option<RpcSession>, Fault> {
    match connection.shared_session().await {
        Err(fault) if fault.code == FaultCode::ToyboxMissing => Ok(None),
        session => session.map(Some),
    }
}

/// Fails if a reply that another machine sent is still live. The checkout's lock does not show such a
/// turn while it waits for a slot.
async fn refuse_if_live(session: &RpcSession, id: &RecordId) -> Result<(), Fault> {
    let poll = RunnerPoll { id: id.to_owned(), from: None, wait_ms: 0 };
    let RunnerEvents { outcome, .. } = session.call(ToyboxMethod::RunnerEvents, poll).await?;
    if outcome.status.is_live() {
        let message = format!("kept: a turn that another machine has sent is {}", outcome.status);
        let hint = hint![JobList, " on these hosts finds it"];
        return Err(Fault::new(FaultCode::NotStarted, message).hint(hint));
    }
    Ok(())
}
