//! `job prune` on one host: checks that all of a task's work is kept elsewhere, and then removes its
//! worktree and snapshots.

use serde::{Deserialize, Serialize};

use super::change::{ChangeSet, ObjectId};
use super::checkout::FolderKind;
use super::git_shell::{GitShell, GitStep, with_context};
use super::merge::{self, ChangeState};
use super::record::TaskWork;
use super::stored_task::task_name;
use super::task::{OpenTask, TaskAddress};
use super::worktree::is_from_cache;
use super::{parse, path, snapshot};
use crate::protocol::{CheckoutId, Fault, FaultCode};
use crate::session::{HostConnection, LaunchFolder};
use crate::text::one_line;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum PruneMode {
    UnlessUnsaved,
    /// Removes unsaved work too. Only a running turn prevents the removal.
    Forced,
}

/// Also the params of `runner.removeTask`, by which a built-in toybox does this in one round trip.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PruneRequest {
    pub checkout_id: CheckoutId,
    pub folder: Option<String>,
    pub mode: PruneMode,
    /// Gives the same verdict, and removes nothing.
    pub dry_run: bool,
}

/// Permission to remove a task. It holds the checkout's lock, so that no turn can start meanwhile.
struct PrunePermit {
    task: Option<OpenTask>,
    connection: HostConnection,
    name: String,
}

impl PruneRequest {
    /// Fails, with the reason, if the task must be kept.
    pub async fn run(&self, connection: &HostConnection) -> Result<(), Fault> {
        let folder = self.folder.as_deref();
        let address = TaskAddress { connection, checkout_id: &self.checkout_id, folder };
        let permit = Box::pin(check_prune(address, self.mode)).await?;
        if self.dry_run {
            permit.release().await;
            return Ok(());
        }
        Box::pin(permit.remove()).await
    }
}

async fn check_prune(address: TaskAddress<'_>, mode: PruneMode) -> Result<PrunePermit, Fault> {
    let name = task_name(address.checkout_id);
    let mut permit = PrunePermit { task: None, connection: address.connection.clone(), name };
    let task = match OpenTask::open(address).await {
        Ok(task) => permit.task.insert(task),
        Err(fault) if mode == PruneMode::Forced && fault.code == FaultCode::Storage => {
            return Ok(permit);
        }
        Err(fault) => return Err(fault),
    };
    match check(task, mode).await {
        Ok(()) => Ok(permit),
        Err(fault) => {
            permit.release().await;
            Err(with_context("kept, since we cannot tell whether its work is saved")(fault))
        }
    }
}

impl PrunePermit {
    async fn remove(self) -> Result<(), Fault> {
        let step = GitStep::new("remove_task");
        let removed = match self.task {
            Some(task) => {
                task.shell.load(include_str!("sh/prune.sh"));
                task.close_after(step).await
            }
            None => {
                let shell = GitShell::start(&self.connection, &LaunchFolder::Any).await?;
                shell.load(include_str!("sh/prune.sh"));
                shell.use_task(&self.name);
                shell.run(step).await
            }
        };
        removed.map(drop).map_err(with_context("cannot remove the task's files"))
    }

    /// Releases the lock and removes nothing.
    async fn release(self) {
        if let Some(task) = self.task {
            task.close().await;
        }
    }
}

async fn check(task: &mut OpenTask, mode: PruneMode) -> Result<(), Fault> {
    if !task.stored.has_begun && !task.is_worktree() {
        return Ok(());
    }
    if matches!(task.location, FolderKind::Found(_) | FolderKind::Refused(_)) {
        match task.lock_for_command().await {
            // On a full disk the lock cannot be written, and pruning is how the user frees space.
            Err(fault) if mode == PruneMode::Forced && fault.code == FaultCode::GitFailed => {}
            locked => drop(locked?),
        }
    }
    if mode == PruneMode::Forced {
        return Ok(());
    }
    task.shell.load(include_str!("sh/prune.sh"));
    let (holder, unsaved) = match task.stored.worktree.clone() {
        Some(top) => (format!("the worktree {top}"), find_unsaved_in_worktree(task).await?),
        None => ("the task's record".to_owned(), find_unsaved_in_record(task).await?),
    };
    tracing::debug!(?unsaved, "checked a task for pruning");
    if unsaved.is_empty() {
        return Ok(());
    }
    let message = format!("{holder} has work that is nowhere else:");
    Err(Fault::new(FaultCode::UnsavedChanges, message).quoting(&unsaved.join("\n")))
}

/// Describes each kind of work that only the worktree has.
async fn find_unsaved_in_worktree(task: &mut OpenTask) -> Result<Vec<String>, Fault> {
    // No prompt is sent before the first snapshot, so until then only `--setup` has written here.
    if matches!(task.location, FolderKind::MissingFolder) || !task.stored.has_begun {
        return Ok(Vec::new());
    }
    let head = head_of(task)?;
    let work = task.complete_work().await?;
    let shell = &task.shell;
    let base = ObjectId::or_empty(task.stored.record.base_commit.as_ref());
    let (unheld, uncommitted) = tokio::try_join!(
        shell.run(GitStep::new("find_unheld_commit").arg(base)),
        find_uncommitted(task, &work, head),
    )?;

    let mut unsaved = Vec::new();
    let branch = if is_from_cache(&task.stored) { "pushed branch" } else { "branch" };
    if let Some(commit) = ObjectId::parse_optional(&unheld)? {
        unsaved.push(format!("the commit {commit}, which is on no {branch}"));
    }
    let uncommitted = path::summarize(uncommitted.keys());
    unsaved.extend(describe(&format!("changes that are on no {branch}"), &uncommitted));
    // A turn that was lost during --verify has left no snapshot that would show later edits.
    if unsaved.is_empty() && task.stored.record.start.is_none() {
        let status = shell.run("list_uncommitted").await?;
        let paths: Vec<_> = parse::status(&status).map(|(_, path)| path).collect();
        unsaved.extend(describe("uncommitted files", &path::summarize(&paths)));
    }
    unsaved.extend(work.left_out().kinds().filter_map(|(kind, paths)| describe(kind, paths)));
    Ok(unsaved)
}

/// Describes the changes that were discarded from a shared checkout and survive only in the record.
async fn find_unsaved_in_record(task: &mut OpenTask) -> Result<Vec<String>, Fault> {
    let stored = &task.stored;
    let is_legacy_patch_empty = stored.legacy.as_ref().and_then(|legacy| legacy.is_patch_empty);
    if stored.record.work.changes.is_empty() && is_legacy_patch_empty != Some(false) {
        return Ok(Vec::new());
    }
    let head = head_of(task)?;
    let work = snapshot::measure(&task.shell, &mut task.stored).await?;
    let shell = &task.shell;
    let mut changes = find_uncommitted(task, &work, head).await?;
    // A deletion cannot be lost, and a change that the user has edited further counts as accepted.
    changes.retain(|_, change| change.after.is_some() && !change.is_of_submodule());
    let versions = shell.working_versions(&changes.keys().cloned().collect()).await?;
    let found = merge::change_states(shell, &changes, &versions).await?;
    changes.retain(|path, _| found[path] == ChangeState::Absent || !versions.contains_key(path));

    // The repository has the file's blob if it was stashed or committed to any branch.
    let new_blobs = || changes.values().filter_map(|change| Some(&change.after.as_ref()?.id));
    let answers = parse::text(&shell.run(GitStep::new("check_objects").input(new_blobs())).await?);
    let missing =
        changes.keys().zip(answers.lines()).filter(|(_, answer)| answer.ends_with("missing"));
    let missing = path::summarize(missing.map(|(path, _)| path));
    Ok(Vec::from_iter(describe("changes that are no longer in the checkout", &missing)))
}

/// The changes that are in neither `head` nor a commit of `job commit`. A commit counts only if a
/// branch or tag contains it.
async fn find_uncommitted(
    task: &OpenTask,
    work: &TaskWork,
    head: Option<ObjectId>,
) -> Result<ChangeSet, Fault> {
    let mut changes = work.changes.clone();
    if changes.is_empty() {
        return Ok(changes);
    }
    let shell = &task.shell;
    let commits = head.iter().chain(task.stored.commits.iter().rev().map(|commit| &commit.id));
    let held =
        ObjectId::parse_all(&shell.run(GitStep::new("list_held_commits").args(commits)).await?)?;
    for commit in &held {
        let versions = shell.versions_in(Some(commit), &changes.keys().cloned().collect()).await?;
        let found = merge::change_states(shell, &changes, &versions).await?;
        changes.retain(|path, _| found[path] != ChangeState::Present);
    }
    Ok(changes)
}

fn head_of(task: &OpenTask) -> Result<Option<ObjectId>, Fault> {
    let checkout =
        task.checkout().map_err(|fault| Fault { code: FaultCode::GitFailed, ..fault })?;
    Ok(checkout.head.clone())
}

fn describe(kind: &str, paths: &[String]) -> Option<String> {
    (!paths.is_empty()).then(|| format!("{kind}: {}", one_line(&paths.join(", "), 300)))
}
