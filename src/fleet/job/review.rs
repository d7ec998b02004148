//! Runs diff, apply or any other operation in the working folders of a job's tasks. Each
//! method receives a selection of tasks, and returns a report with an entry for each.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::Serialize;

use super::task::ActiveTask;
use super::{FollowUntil, JobManager, JobSelection};
use crate::fleet::run::WorkList;
use crate::fleet::{CALL_TIMEOUT, FleetReport, HostResult, ReportSubject, WorkContext, WorkFuture};
use crate::inventory::fold_names;
use crate::protocol::{
    CheckoutId, Fault, FaultCode, LaunchSettings, LeftOutPaths, Outcome, Status, TurnResult, hint,
};
use crate::session::{HostConnection, LaunchFolder};
use crate::text::mask_secrets;
use crate::workspace::{self, ChangeOrigin, ChangePackage, PatchForm, TaskAddress, TaskDiff};

/// The largest patch that is shown, and the largest that is fetched, in bytes.
pub const DISPLAY_LIMIT: usize = 1 << 20;
pub(super) const PATCH_LIMIT: usize = 256 << 20;

/// How many tasks of one host are read at once. Each may need one of the ten sessions that sshd allows.
const DIFFS_AT_ONCE: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PatchDetail {
    /// Only the files.
    None,
    /// With secrets masked, and only those up to this many bytes.
    ForDisplay(usize),
    Exact,
}

#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DiffResult {
    /// The turn's status, unless it is `ok`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub turn_status: Option<Status>,
    /// Whether the turn ended `ok` and passed `--verify`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub verified: bool,
    /// Whether the task has won under `--first`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub won: bool,
    pub base_commit: Option<String>,
    pub files: Vec<String>,
    #[serde(flatten)]
    pub left_out: LeftOutPaths,
    /// Equal for two tasks that have made the same changes.
    pub fingerprint: String,
    pub added: u64,
    pub removed: u64,
    pub patch_bytes: usize,
    /// `None` if it is too large to show.
    pub patch: Option<String>,
    /// The exact patch, if it is not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub patch_base64: Option<String>,
}

impl DiffResult {
    /// Fills in everything except the patch.
    pub(super) fn of(diff: &TaskDiff, folder: &TaskFolder) -> Self {
        let turn_status = Some(folder.status).filter(|status| *status != Status::Ok);
        Self {
            turn_status,
            verified: turn_status.is_none() && folder.result.verify.is_some(),
            base_commit: diff.base_commit.clone(),
            files: diff.files.iter().map(|file| file.path.clone()).collect(),
            left_out: diff.left_out.clone(),
            fingerprint: diff.fingerprint.clone(),
            added: diff.files.iter().filter_map(|file| file.added).fold(0, u64::saturating_add),
            removed: diff.files.iter().filter_map(|file| file.removed).fold(0, u64::saturating_add),
            patch_bytes: diff.size,
            ..Self::default()
        }
    }

    pub fn into_bytes(self) -> Option<Vec<u8>> {
        match self.patch_base64 {
            Some(text) => data_encoding::BASE64.decode(text.as_bytes()).ok(),
            None => self.patch.map(String::into_bytes),
        }
    }

    /// Each file, with its part of the patch if the patch is present. Parts are matched to files by
    /// order, since git quotes some names.
    pub fn patches_by_file(&self) -> impl Iterator<Item = (&String, Option<&str>)> {
        let patch = self.patch.as_deref().unwrap_or_default();
        let starts = patch.match_indices("\ndiff --git ").map(|(newline, _)| newline + 1);
        let bounds: Vec<_> = [0].into_iter().chain(starts).chain([patch.len()]).collect();
        let is_whole = self.patch.is_some() && bounds.len() == self.files.len() + 1;
        let part = move |index: usize| is_whole.then(|| &patch[bounds[index]..bounds[index + 1]]);
        self.files.iter().enumerate().map(move |(index, file)| (file, part(index)))
    }
}

impl HostResult for DiffResult {}

pub struct TaskFolder {
    pub folder: LaunchFolder,
    checkout_id: CheckoutId,
    pub(super) result: TurnResult,
    pub(super) status: Status,
}

impl TaskFolder {
    pub(super) fn address<'a>(&'a self, context: &'a WorkContext) -> TaskAddress<'a> {
        let folder = self.result.cwd.as_deref();
        TaskAddress { connection: &context.connection, checkout_id: &self.checkout_id, folder }
    }

    /// Whether the turn's result says that the task has changed nothing.
    pub(super) fn is_unchanged(&self) -> bool {
        let changes = self.result.changes.as_ref();
        changes.is_some_and(|changes| changes.files.is_empty() && changes.left_out.is_empty())
    }

    /// A turn that cannot write leaves no record on its host, and its result says that it changed
    /// nothing. For any other task, a missing record is a fault.
    pub(super) fn or_unchanged<T: Default>(&self, found: Result<T, Fault>) -> Result<T, Fault> {
        match found {
            Err(fault) if fault.code == FaultCode::NotFound && self.is_unchanged() => {
                Ok(T::default())
            }
            found => found,
        }
    }

    /// Fails unless the turn ended `ok`. `verb` is what is then not done, as in "not pushed".
    pub(super) fn require_ok(&self, verb: &str) -> Result<(), Fault> {
        let refusal =
            |reason: &str| Fault::new(FaultCode::NotStarted, format!("not {verb}: {reason}"));
        match self.status {
            Status::Ok => Ok(()),
            status if status.is_final() => Err(refusal(&format!("the turn ended as {status}"))),
            _ => Err(refusal("the turn is not known to have ended").hint(hint![JobWait, " first"])),
        }
    }
}

impl JobManager {
    /// Runs `operation` in each task's worktree or folder. A task that has none yet is skipped.
    pub async fn in_each_folder<T: HostResult, F: WorkFuture<T>>(
        &self,
        selection: &JobSelection,
        default_timeout: Option<Duration>,
        operation: impl Fn(WorkContext, TaskFolder) -> F + Send + Sync + 'static,
    ) -> Result<FleetReport<T>, Fault> {
        self.in_folders_of(selection, selection.work_list(), default_timeout, operation).await
    }

    async fn in_folders_of<T: HostResult, F: WorkFuture<T>>(
        &self,
        selection: &JobSelection,
        work_list: WorkList,
        default_timeout: Option<Duration>,
        operation: impl Fn(WorkContext, TaskFolder) -> F + Send + Sync + 'static,
    ) -> Result<FleetReport<T>, Fault> {
        // A reply that never started has no folder, so use the result of the turn before it.
        let mut earlier = HashMap::new();
        for turn in self.journal.history(&selection.job.id).await? {
            let result = TurnResult { final_message: None, output: None, ..turn.result() };
            if result.cwd.is_some() {
                earlier.insert(turn.plan.spec.workspace.checkout_id, result);
            }
        }
        let command = self.command_state(selection, FollowUntil::FirstStatus);
        let operation = Arc::new(operation);
        let work = |context: WorkContext| {
            let turn = selection.turns[context.index].clone();
            let operation = operation.clone();
            let is_reply = turn.plan.request_id != selection.job.request_id;
            let checkout_id = &turn.plan.spec.workspace.checkout_id;
            let earlier = earlier.get(checkout_id).filter(|_| is_reply).cloned();
            let mut task = ActiveTask::new(command.clone(), turn, context);
            async move {
                Box::pin(task.connect_and_refresh()).await?;
                let status = task.turn.outcome.status;
                let own = Some(task.turn.result()).filter(|result| result.cwd.is_some());
                let result = own.or(earlier).unwrap_or_default();
                let Some(cwd) = result.cwd.clone() else {
                    let message = format!("the task has no working folder yet ({status})");
                    let fault = Fault::new(FaultCode::NotStarted, message);
                    let hint = status.is_live().then(|| hint![JobWait, " first"]);
                    return Err(Fault { hint, ..fault });
                };
                let checkout_id = task.turn.plan.spec.workspace.checkout_id;
                let folder =
                    TaskFolder { folder: LaunchFolder::Path(cwd), checkout_id, result, status };
                operation(task.context, folder).await
            }
        };
        Ok(self.fleet.each_item(work_list, default_timeout, work).await)
    }

    pub async fn diff(
        &self,
        selection: &JobSelection,
        detail: PatchDetail,
    ) -> Result<FleetReport<DiffResult>, Fault> {
        let selection = &selection.clone().without_unstarted_losers();
        let work_list = WorkList { items_at_once: |_| DIFFS_AT_ONCE, ..selection.work_list() };
        self.in_folders_of(selection, work_list, CALL_TIMEOUT, move |context, folder| async move {
            let address = folder.address(&context);
            let diff = match detail {
                PatchDetail::None => workspace::diff_for_display(address, None).await,
                PatchDetail::ForDisplay(limit) => {
                    workspace::diff_for_display(address, Some(limit)).await
                }
                PatchDetail::Exact => {
                    Box::pin(workspace::diff(address, PatchForm::Complete(PATCH_LIMIT))).await
                }
            };
            let diff = folder.or_unchanged(diff)?;
            let mut result = DiffResult::of(&diff, &folder);
            result.base_commit = result.base_commit.or_else(|| folder.result.changes?.base_commit);
            match (diff.patch.or(diff.files.is_empty().then(Default::default)), detail) {
                (_, PatchDetail::None) | (None, PatchDetail::ForDisplay(_)) => {}
                (None, PatchDetail::Exact) => return Err(workspace::too_large(PATCH_LIMIT)),
                (Some(patch), PatchDetail::ForDisplay(_)) => {
                    result.patch = Some(mask_secrets(&String::from_utf8_lossy(&patch)));
                }
                (Some(patch), PatchDetail::Exact) => match String::from_utf8(patch.into()) {
                    Ok(text) => result.patch = Some(text),
                    Err(error) => {
                        result.patch = Some(String::from_utf8_lossy(error.as_bytes()).into_owned());
                        result.patch_base64 = Some(data_encoding::BASE64.encode(error.as_bytes()));
                    }
                },
            }
            Ok(Outcome::ok(result))
        })
        .await
    }

    /// As [`Self::diff`], but among attempts the winners come first, and then the verified ones.
    pub async fn ranked_diff(
        &self,
        mut selection: JobSelection,
        detail: PatchDetail,
    ) -> Result<FleetReport<DiffResult>, Fault> {
        if selection.turns.iter().all(|turn| turn.plan.contest.is_none()) {
            return self.diff(&selection, detail).await;
        }
        self.refresh(&mut selection).await?;
        let selection = selection.without_unstarted_losers();
        let winners = self.find_winners(&selection).await?;
        let mut report = self.without_reporting().diff(&selection, detail).await?;
        for (entry, turn) in report.entries.iter_mut().zip(&selection.turns) {
            if let Some(diff) = &mut Arc::make_mut(entry).outcome.result {
                diff.won = winners.contains(&turn.position);
            }
        }
        report.entries.sort_by_key(|entry| {
            Reverse(
                entry.result().map(|diff| (diff.won, diff.verified, diff.turn_status.is_none())),
            )
        });
        Ok(self.fleet.replay(report).await)
    }

    /// The exact patch of the selected tasks. It fails unless one has won, or all made the same changes.
    pub async fn single_patch(&self, selection: JobSelection) -> Result<DiffResult, Fault> {
        let selection = self.narrow_to_one_task(selection).await?;
        Ok(self.read_diffs(&selection, PatchDetail::Exact).await?.swap_remove(0))
    }

    /// Keeps only the attempt that has won, or else the first of tasks that all made the same changes.
    async fn narrow_to_one_task(&self, mut selection: JobSelection) -> Result<JobSelection, Fault> {
        self.narrow_to_successes(&mut selection).await?;
        if selection.turns.len() <= 1 {
            return Ok(selection);
        }
        let choose_one = |fault: Fault| {
            fault.hint(hint!["choose one with -H or --task; ", JobDiff, " shows them all"])
        };
        let diffs = self.read_diffs(&selection, PatchDetail::None).await.map_err(choose_one)?;
        // A task that could not write has no fingerprint, and equals any other without changes.
        let fingerprints = diffs.iter().map(|diff| diff.files.first().map(|_| &diff.fingerprint));
        if fingerprints.collect::<HashSet<_>>().len() > 1 {
            let subjects = selection.turns.iter().map(ReportSubject::of);
            let names: Vec<_> = subjects.map(|subject| subject.to_string()).collect();
            let names = fold_names(names.iter().map(String::as_str));
            let message = format!("the changes of {names} differ");
            return Err(choose_one(Fault::new(FaultCode::BadRequest, message)));
        }
        selection.turns.truncate(1);
        Ok(selection)
    }

    /// Each task's diff, with no events for the front end. It fails if any of them cannot be read.
    async fn read_diffs(
        &self,
        selection: &JobSelection,
        detail: PatchDetail,
    ) -> Result<Vec<DiffResult>, Fault> {
        let report = self.without_reporting().diff(selection, detail).await?;
        let entries = report.entries.into_iter().map(Arc::unwrap_or_clone);
        let diffs = entries.map(|entry| match entry.outcome.error {
            None => Ok(entry.outcome.result.unwrap_or_default()),
            Some(fault) => Err(Fault { message: format!("{}: {fault}", entry.subject), ..fault }),
        });
        diffs.collect()
    }

    /// Merges the changes of the selected tasks into the checkout that this process is in. It fails
    /// unless one has won, or all made the same changes.
    pub async fn apply(&self, selection: JobSelection) -> Result<FleetReport<DiffResult>, Fault> {
        let selection = &self.narrow_to_one_task(selection).await?;
        let fetched = Arc::new(Mutex::new(None));
        let slot = fetched.clone();
        let fetch = move |context: WorkContext, folder: TaskFolder| {
            let slot = slot.clone();
            async move {
                let package = Box::pin(ChangePackage::fetch(folder.address(&context), PATCH_LIMIT));
                let package = folder.or_unchanged(package.await)?;
                let result = DiffResult::of(&package.diff, &folder);
                *slot.lock().expect("no holder panics") = Some((folder.checkout_id, package));
                Ok(Outcome::ok(result))
            }
        };
        let quiet = self.without_reporting();
        let mut report = quiet.in_each_folder(selection, CALL_TIMEOUT, fetch).await?;

        // No time limit interrupts the write to the user's checkout.
        let fetched = fetched.lock().expect("no holder panics").take();
        if let (Some((checkout_id, package)), [entry]) = (fetched, &mut report.entries[..])
            && entry.outcome.status == Status::Ok
        {
            let origin = ChangeOrigin { job: &selection.job.id, checkout_id: &checkout_id };
            let local = HostConnection::on_this_machine(LaunchSettings::default());
            if let Err(fault) = Box::pin(workspace::apply(&local, origin, &package)).await {
                let outcome = Outcome { result: entry.outcome.result.clone(), ..fault.into() };
                Arc::make_mut(entry).outcome = outcome;
            }
        }
        Ok(self.fleet.replay(report).await)
    }
}

impl FleetReport<DiffResult> {
    /// Each file that several tasks changed differently from one commit, with their entries' indexes.
    pub fn overlaps(&self) -> Vec<(String, Vec<usize>)> {
        let mut touched = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
        for (index, entry) in self.entries.iter().enumerate() {
            let Some(diff) = entry.result() else { continue };
            for (file, part) in diff.patches_by_file() {
                let tasks = touched.entry((file, &diff.base_commit)).or_default();
                tasks.entry(index).or_default().push(part);
            }
        }
        let differ = |tasks: &BTreeMap<usize, Vec<Option<&str>>>| {
            let mut pairs = tasks.values().zip(tasks.values().skip(1));
            pairs.any(|(one, next)| one != next || one.contains(&None))
        };
        let overlapping = touched.into_iter().filter(|(_, tasks)| differ(tasks));
        overlapping.map(|((file, _), tasks)| (file.clone(), tasks.into_keys().collect())).collect()
    }
}
