//! Tells who is changing which files. It traces the changes that `fleet::overlap` finds to their
//! tasks, and adds what live tasks have said that they mean to edit.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::PathBuf;

use super::adopt::JobAdopter;
use super::{JobManager, JobSelection};
use crate::fleet::overlap::{
    FleetChanges, HostOverlap, OverlapChange, OverlapState, OverlapTask, repository_path,
};
use crate::fleet::{CALL_TIMEOUT, FleetEvent, FleetReport, WorkContext};
use crate::inventory::{Host, HostName};
use crate::journal::WorkingTurn;
use crate::ops::overlap::list_changes;
use crate::protocol::{Fault, FaultCode};
use crate::text::{one_line, pluralize};

/// How many files one warning names.
const FILES_IN_WARNING: usize = 5;

impl JobManager {
    /// Reports the files that overlap or, if paths are `named`, every change under those paths.
    /// [`files_in_report`](crate::fleet::overlap::files_in_report) regroups the report by file.
    pub async fn overlap(
        &self,
        hosts: &[Host],
        named: &[String],
        inventory: Option<PathBuf>,
    ) -> Result<FleetReport<HostOverlap>, Fault> {
        let named =
            named.iter().map(|path| repository_path(path)).collect::<Result<Vec<_>, _>>()?;
        let adopter = JobAdopter::new(self.journal.clone(), hosts, inventory);
        let list = |context: WorkContext| {
            let adopter = adopter.clone();
            async move {
                let (changes, adopted) = tokio::join!(
                    list_changes(&context.connection),
                    Box::pin(adopter.adopt(&context, Default::default()))
                );
                Ok((changes?, adopted.err()))
            }
        };
        let (report, found) = self.fleet.gather(hosts, CALL_TIMEOUT, list).await;
        let (checkouts, faults): (Vec<_>, Vec<_>) =
            found.into_iter().map(Option::unwrap_or_default).unzip();
        for (host, fault) in hosts.iter().zip(faults) {
            if let Some(fault) = fault {
                let message = format!("the tasks of other controllers are not known: {fault}");
                self.warn(&host.name, Fault { message, ..fault }).await;
            }
        }
        let mut changes = FleetChanges::compare(&checkouts, named);
        add_tasks(&mut changes, hosts, &self.journal.working_turns().await?);
        Ok(self.fleet.report_combined(report, changes.by_host(hosts.len())).await)
    }

    /// Says who else, on the job's hosts, is changing the files that the job means to edit.
    pub async fn others_changing(
        &self,
        selection: &JobSelection,
    ) -> Result<Vec<(HostName, Fault)>, Fault> {
        let specs = selection.turns.iter().map(|turn| &turn.plan.spec);
        let files =
            BTreeSet::from_iter(specs.flat_map(|spec| spec.workspace.expected_files.clone()));
        if files.is_empty() {
            return Ok(Vec::new());
        }
        let JobSelection { job, hosts, .. } = selection;
        let files = Vec::from_iter(files);
        let report = self.without_reporting().overlap(hosts, &files, job.inventory.clone()).await?;
        let mut warnings = Vec::new();
        for entry in &report.entries {
            let host = &entry.subject.host;
            let fault = entry.outcome.error.as_ref();
            // A host that needs no checkout of its own has nothing to overlap with.
            if let Some(fault) = fault.filter(|fault| fault.code != FaultCode::NotARepository) {
                let message = format!("cannot tell who else is changing the files: {fault}");
                warnings.push((host.clone(), Fault::new(fault.code, message)));
            }
            let mut by_author = BTreeMap::<_, Vec<_>>::new();
            for change in entry.result().iter().flat_map(|result| &result.changes) {
                if change.task.as_ref().is_none_or(|task| task.job != job.id) {
                    by_author.entry(describe_author(change)).or_default().push(&*change.path);
                }
            }
            for (author, paths) in by_author {
                let (shown, more) = paths.split_at(paths.len().min(FILES_IN_WARNING));
                let mut message = format!("{author} {}", one_line(&shown.join(", "), 400));
                if !more.is_empty() {
                    message += &format!(" and {}", pluralize(more.len(), "other file"));
                }
                warnings.push((host.clone(), Fault::new(FaultCode::Conflict, message)));
            }
        }
        Ok(warnings)
    }

    /// Sends [`Self::others_changing`] as warnings. Run it beside the job, which it need not hold up.
    pub async fn warn_of_overlap(&self, selection: &JobSelection) -> Result<(), Fault> {
        for (host, fault) in self.others_changing(selection).await? {
            self.warn(&host, fault).await;
        }
        Ok(())
    }

    async fn warn(&self, host: &HostName, fault: Fault) {
        self.fleet.emit(FleetEvent::Warning { host: host.clone(), fault }).await;
    }
}

fn describe_author(change: &OverlapChange) -> String {
    match (&change.task, change.state) {
        (Some(task), OverlapState::Planned) => format!("job {task} also means to edit"),
        (Some(task), _) => format!("job {task} has changed"),
        (None, state) => {
            format!(
                "{} has {state} changes to",
                change.worktree.as_deref().unwrap_or("the checkout")
            )
        }
    }
}

/// `turns` has the latest first, and the latest to have changed a file of a shared checkout gets it.
fn add_tasks(changes: &mut FleetChanges, hosts: &[Host], turns: &[WorkingTurn]) {
    let indexes: HashMap<_, _> = hosts.iter().map(|host| &host.name).zip(0..).collect();
    let turns: Vec<_> =
        turns.iter().filter_map(|turn| Some((*indexes.get(&turn.host)?, turn))).collect();
    let mut by_worktree = HashMap::new();
    let mut by_file = HashMap::new();
    for &(host, turn) in turns.iter().rev() {
        match turn.worktree.as_deref() {
            Some(path) => by_worktree.extend([((host, path), turn)]),
            None => by_file.extend(turn.changed_files.iter().map(|path| ((host, &**path), turn))),
        }
    }
    let task_of = |turn: &WorkingTurn| OverlapTask {
        job: turn.job.id.clone(),
        task: turn.task.clone(),
        title: turn.job.title.clone(),
    };
    for (host, change) in changes.iter_mut() {
        let turn = match change.worktree.as_deref() {
            Some(path) => by_worktree.get(&(host, path)).copied(),
            None => by_file.get(&(host, &*change.path)).copied(),
        };
        change.task = turn.map(task_of);
    }
    for (host, turn) in turns.into_iter().filter(|(_, turn)| turn.is_live) {
        let source = turn.spec.workspace.source.as_ref().map(ToString::to_string);
        for path in &turn.spec.workspace.expected_files {
            changes.add_plan(host, task_of(turn), source.as_deref(), path);
        }
    }
}
