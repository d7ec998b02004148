//! Removes finished jobs from their hosts and from the journal. It receives selections of tasks, and
//! returns a report with an entry for each task on each host.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use futures::future::try_join_all;
use indexmap::IndexMap;
use serde_json::{Value, json};
use tokio::sync::{Mutex, OnceCell};

use super::task::ActiveTask;
use super::{CommandState, FollowUntil, JobManager, JobSelection};
use crate::fleet::run::WorkList;
use crate::fleet::scheduler::WorkItem;
use crate::fleet::{CALL_TIMEOUT, FleetEvent, FleetReport, WorkContext};
use crate::inventory::{Host, HostName};
use crate::journal::{JournalTurn, TaskPlacement};
use crate::protocol::runner::{
    RunnerEvents, RunnerListing, RunnerPoll, RunnerSummary, RunnerTarget,
};
use crate::protocol::{
    CheckoutId, Fault, FaultCode, JobId, LaunchSettings, Outcome, RecordId, Status, ToyboxChoice,
    ToyboxKind, ToyboxMethod, hint,
};
use crate::session::{HostConnection, RpcSession};
use crate::workspace::{self, CacheHolder, PruneMode, PruneRequest};

/// How many tasks are sent to a built-in toybox without waiting for a reply.
const TASKS_AT_ONCE: usize = 4;

/// A task's turns on one host.
#[derive(Clone)]
struct HostTask {
    command: Arc<CommandState>,
    turns: Vec<JournalTurn>,
    host: Arc<PrunedHost>,
}

/// What the tasks of one host share.
#[derive(Default)]
struct PrunedHost {
    /// The ids of the turns that its runners have had in each checkout.
    turns: OnceCell<HashMap<CheckoutId, Vec<RecordId>>>,
    /// Held while a task is removed from here. A toybox takes the tasks one at a time by itself.
    removal: Mutex<()>,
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
    ///
    /// Then the caches that nothing holds are removed: from this machine, from the hosts that these jobs
    /// may have sent code to, and from `other_hosts`.
    pub async fn prune(
        &self,
        selections: Vec<JobSelection>,
        other_hosts: Vec<Host>,
        removal: PruneMode,
        is_dry_run: bool,
    ) -> Result<FleetReport<PrunedTask>, Fault> {
        // One work list for all the jobs, so that a dead host is waited for only once.
        let mut hosts = IndexMap::new();
        let mut shared = HashMap::<_, Arc<PrunedHost>>::new();
        let mut items = Vec::new();
        let mut host_tasks = Vec::new();
        let mut removable = HashSet::new();
        let mut cache_hosts: IndexMap<_, _> =
            other_hosts.into_iter().map(|host| (host_key(&host), host)).collect();
        for selection in selections {
            let history = self.journal.history(&selection.job.id).await?;
            let by_name: HashMap<_, _> =
                selection.hosts.iter().map(|host| (&host.name, host)).collect();
            let positions: HashSet<_> = selection.turns.iter().map(|turn| turn.position).collect();
            let is_chosen = |turn: &JournalTurn| {
                positions.contains(&turn.position) && by_name.contains_key(&turn.plan.host)
            };
            removable.extend(history.iter().all(is_chosen).then(|| selection.job.id.clone()));
            let mut specs = history.iter().map(|turn| &turn.plan.spec);
            if specs.any(|spec| spec.workspace.source.is_some() || !spec.attachments.is_empty()) {
                // A host can have the code of a task that has moved on.
                cache_hosts
                    .extend(selection.hosts.iter().map(|host| (host_key(host), host.clone())));
            }

            // A task that was run again may have been on several hosts.
            let mut tasks = IndexMap::<_, Vec<_>>::new();
            for turn in history.into_iter().filter(is_chosen) {
                tasks.entry((turn.position, turn.plan.host.clone())).or_default().push(turn);
            }
            let command = self.command_state(&selection, FollowUntil::FirstStatus);
            for ((_, name), turns) in tasks {
                let host = by_name[&name];
                let entry = hosts.entry(host_key(host));
                let index = entry.index();
                entry.or_insert_with(|| Arc::new(Host::clone(host)));
                let was_sent = turns.iter().any(JournalTurn::was_sent);
                let placement = was_sent.then_some(TaskPlacement::Pinned);
                items.push(WorkItem { host: index, task: turns[0].plan.task.clone(), placement });
                let host = shared.entry(index).or_default().clone();
                host_tasks.push(HostTask { command: command.clone(), turns, host });
            }
        }

        let work = |context: WorkContext| {
            let task = host_tasks[context.index].clone();
            async move {
                let job = task.command.job.id.clone();
                let has_source = task.turns[0].plan.spec.workspace.source.is_some();
                match Box::pin(task.prune(context, removal, is_dry_run)).await {
                    Ok(()) => Ok(Outcome::ok(PrunedTask { job, dry_run: is_dry_run })),
                    Err(fault) if fault.code.is_unfit_host() => Err(fault),
                    Err(fault) => Err(explain_why_kept(&job, has_source, fault)),
                }
            }
        };
        let items_at_once = |host: &Host| match host.launch.toybox {
            ToyboxChoice::Only(ToyboxKind::Builtin) => TASKS_AT_ONCE,
            _ => 1,
        };
        let work_list =
            WorkList { items_at_once, ..WorkList::new(hosts.into_values().collect(), items) };
        let limit = CALL_TIMEOUT.map(|limit| limit * TASKS_AT_ONCE as u32);
        let report = self.fleet.each_item(work_list, limit, work).await;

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
        let entries = report.entries.iter();
        let lost = entries.filter(|entry| entry.outcome.status == Status::Unreachable);
        let lost: HashSet<_> = lost.map(|entry| &entry.subject.host).collect();
        let reachable = cache_hosts.into_values().filter(|host| !lost.contains(&host.name));
        self.prune_caches(&reachable.collect::<Vec<_>>(), removable).await;
        Ok(report)
    }

    /// A cache that stays costs only space, so a failure is a warning.
    async fn prune_caches(&self, hosts: &[Host], pruned_jobs: HashSet<JobId>) {
        pruned_jobs.iter().for_each(|job| self.remove_uploads(job));
        let released: Arc<[_]> = pruned_jobs.into_iter().map(CacheHolder::Job).collect();
        let prune = |context: WorkContext| {
            let released = released.clone();
            async move {
                let attachments = crate::ops::attachments::release(&context.connection, &released);
                let caches = workspace::prune_caches(&context.connection, &released);
                let (attachments, caches) = tokio::join!(attachments, caches);
                attachments.and(caches)
            }
        };
        let (report, _) = self.fleet.without_reporting().gather(hosts, CALL_TIMEOUT, prune).await;
        let local = HostConnection::on_this_machine(LaunchSettings::default());
        let here = workspace::prune_caches(&local, &released).await.err();
        let local_name: HostName = "local".parse().expect("the name is valid");
        let on_hosts = (report.entries.iter())
            .filter_map(|entry| Some((entry.subject.host.clone(), entry.outcome.error.clone()?)));
        let faults: Vec<_> = on_hosts.chain(here.map(|fault| (local_name, fault))).collect();
        for (host, fault) in faults {
            self.fleet.emit(FleetEvent::Warning { host, fault }).await;
        }
    }
}

fn host_key(host: &Host) -> String {
    json!([host.name, host.route, host.launch]).to_string()
}

fn explain_why_kept(job: &JobId, has_source: bool, fault: Fault) -> Fault {
    let fault = Fault { message: format!("job {job}: {fault}"), ..fault };
    match fault.code {
        FaultCode::UnsavedChanges if has_source => fault.hint(format!(
            "`codex-fleet job commit {job} --branch NAME -m TEXT` and `codex-fleet job push {job}` \
             keep changes; once you have applied them or do not want them, use \
             `codex-fleet job prune {job} --force`"
        )),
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
            let turns = self.host.turns.get_or_try_init(|| turns_by_checkout(session)).await?;
            let ids = folders.keys().filter_map(|checkout_id| turns.get(checkout_id)).flatten();
            let others: Vec<_> =
                ids.filter(|id| !sent.iter().any(|turn| turn.plan.spec.id == **id)).collect();
            for id in others {
                refuse_if_live(session, id).await?;
            }
        }

        let remover =
            session.as_ref().filter(|toybox| toybox.offers(ToyboxMethod::RunnerRemoveTask));
        for (checkout_id, folder) in folders {
            let request = PruneRequest { checkout_id, folder, mode: removal, dry_run: is_dry_run };
            if let Some(toybox) = remover {
                toybox.call::<Value>(ToyboxMethod::RunnerRemoveTask, request).await?;
            } else {
                let _one_at_a_time = self.host.removal.lock().await;
                request.run(&context.connection).await?;
            }
        }
        if let Some(session) = session.filter(|_| !is_dry_run) {
            let mut calls = Vec::new();
            for turn in with_runners {
                let id = turn.plan.spec.id.clone();
                calls.push(session.call::<Value>(ToyboxMethod::RunnerPrune, RunnerTarget { id }));
            }
            try_join_all(calls).await?;
        }
        Ok(())
    }
}

async fn turns_by_checkout(
    session: &RpcSession,
) -> Result<HashMap<CheckoutId, Vec<RecordId>>, Fault> {
    let listing: RunnerListing = session.call(ToyboxMethod::RunnerList, json!({})).await?;
    let mut turns = HashMap::<_, Vec<_>>::new();
    for RunnerSummary { spec, .. } in listing.turns {
        turns.entry(spec.workspace.checkout_id).or_default().push(spec.id);
    }
    Ok(turns)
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
