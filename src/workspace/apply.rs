//! `job apply`: merges a [`ChangePackage`] into a checkout on this machine, with the user's
//! uncommitted edits as one side. All merging and filtering happens in a scratch folder before any of
//! the user's files is touched, and the user's index is only read.

use std::collections::BTreeMap;
use std::path::Path;

use futures::future::try_join_all;
use serde::{Deserialize, Serialize};

use super::change::{
    self, ChangeSet, FileMode, FileVersion, GitFilter, ObjectId, PathChange, VersionMap,
};
use super::git_shell::{GitShell, GitStep, git_fault};
use super::install::FileInstaller;
use super::lock::{self, LockOutcome, LockWriter};
use super::merge::{self, MergeResult};
use super::package::ChangePackage;
use super::path::{self, PathSet, RepoPath};
use super::task::lock_checkout;
use super::{checkout, parse};
use crate::protocol::{CheckoutId, Fault, FaultCode, JobId, digest, hint};
use crate::session::{HostConnection, LaunchFolder};

/// The task whose changes are applied.
#[derive(Clone, Copy)]
pub struct ChangeOrigin<'a> {
    pub job: &'a JobId,
    pub checkout_id: &'a CheckoutId,
}

/// What a checkout has received from a task, so that the next `job apply` brings only what is new.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct ApplyReceipt {
    fingerprint: String,
    changes: ChangeSet,
    /// Each file that was written, as it was before and after.
    written: ChangeSet,
    /// The files that got conflict markers.
    marked: PathSet,
}

#[derive(Default)]
struct ApplyPlan {
    /// What happens to each of the user's files.
    edits: ChangeSet,
    marked: PathSet,
    /// The files and submodules that stay as the user has them, though the task changed them.
    kept: PathSet,
}

/// Either no file changes, or all of the changes are applied, with markers around conflicts. `local`
/// must be this machine, with its workspace in the checkout.
pub async fn apply(
    local: &HostConnection,
    origin: ChangeOrigin<'_>,
    package: &ChangePackage,
) -> Result<(), Fault> {
    let shell = GitShell::start(local, &LaunchFolder::Workspace).await?;
    let applied = lock_and_apply(&shell, origin, package).await;
    shell.close().await;
    let plan = applied.map_err(|fault| match fault.code {
        FaultCode::NotARepository | FaultCode::Conflict => fault,
        _ => Fault { message: format!("not applied, and nothing was changed: {fault}"), ..fault },
    })?;
    let mut report = Vec::new();
    if !plan.marked.is_empty() {
        report.push(format!("with conflicts in:\n{}", path::list(&plan.marked)));
    }
    if !plan.kept.is_empty() {
        let kept = path::list(&plan.kept);
        report.push(format!("except for these, which have kept your version:\n{kept}"));
    }
    if report.is_empty() {
        return Ok(());
    }
    Err(Fault::new(FaultCode::Conflict, format!("applied, {}", report.join("\n"))).hint(
        hint!["a conflict has both versions between markers. A binary file is not merged, and a submodule \
         moves only if it is filled here and can get the commit; ", JobDiff, " shows the task's version"],
    ))
}

/// Removes what this machine keeps for these jobs: the receipts of [`apply`], and copies of remotes.
pub async fn forget_applied(
    local: &HostConnection,
    jobs: impl Iterator<Item = &str>,
) -> Result<(), Fault> {
    let step = GitStep::new("forget_applied").input(jobs.map(|job| digest(&[job])));
    let shell = GitShell::start(local, &LaunchFolder::Any).await?;
    shell.load(include_str!("sh/apply.sh"));
    shell.run(step).await.map(drop)
}

async fn lock_and_apply(
    shell: &GitShell,
    origin: ChangeOrigin<'_>,
    package: &ChangePackage,
) -> Result<ApplyPlan, Fault> {
    let location = checkout::enter(shell, ".").await?;
    let top = &location.require(&format!("{}, on this machine,", shell.cwd()))?.top;
    let name = digest(&[origin.checkout_id, top]);
    let locked = lock_checkout(shell, &location, &name, LockWriter::Command).await?;
    if let LockOutcome::HeldByTurn(_) = locked {
        return Err(Fault::new(FaultCode::NotStarted, "a turn is writing to this checkout")
            .hint(hint!["wait for it with ", JobWait, ", or stop it with ", JobCancel]));
    }
    shell.load(include_str!("sh/apply.sh"));
    shell.load(&format!("task=$state/applied/{}/{name}", digest(&[origin.job])));
    let applied = apply_locked(shell, Path::new(top), package).await;
    lock::release(shell);
    applied
}

async fn apply_locked(
    shell: &GitShell,
    top: &Path,
    package: &ChangePackage,
) -> Result<ApplyPlan, Fault> {
    let receipt = receive(shell, package).await?;
    let paths = merge::delivery_paths(&package.changes, &receipt.changes);
    let mut installer = FileInstaller::inspect(top, Path::new(shell.cwd()), &paths)?;
    check_sparse_checkout(shell, &(&paths - &installer.existing())).await?;
    let filter_of =
        |path: &RepoPath| package.changes.get(path).or(receipt.changes.get(path))?.filter;
    let filters: BTreeMap<_, _> =
        paths.iter().filter_map(|path| Some((path.clone(), filter_of(path)?))).collect();
    let ours = read_ours(shell, &installer.existing(), &filters, package).await?;

    let delivered = receipt.still_delivered(package, &ours);
    let merged = merge::deliver(shell, &package.changes, &delivered, &ours).await?;
    let mut plan = ApplyPlan::new(merged, &ours, &package.changes, &receipt)?;
    let (submodules, files): (ChangeSet, ChangeSet) =
        plan.edits.clone().into_iter().partition(|(_, edit)| edit.is_of_submodule());
    tracing::debug!(files = files.len(), ?plan.marked, ?plan.kept, "applying");

    if !files.is_empty() {
        let staged = stage(shell, &installer.make_staging()?, &files, &filters).await;
        // Steps queued behind a failed one would make the staging folder again once it is removed.
        staged.and(shell.check_started().await)?;
    }
    let mut switched = Vec::new();
    for (path, edit) in &submodules {
        let commit = ObjectId::or_empty(edit.after.as_ref().map(|version| &version.id));
        match shell.run(GitStep::new("switch_submodule").arg(path).arg(commit)).await {
            Ok(previous) => switched.push((path, previous)),
            Err(fault) => {
                tracing::info!(%path, %fault, "a submodule stays where it is");
                plan.edits.remove(path);
                plan.kept.insert(path.clone());
            }
        }
    }
    let installed = async {
        // Save the receipt first, so that nothing can fail once the files are in place. A receipt for
        // files that were never written is harmless: they look as if the user had reverted them.
        receipt.updated(package, &plan).save(shell).await?;
        installer.install(&files)
    };
    if let Err(fault) = installed.await {
        // The files are unchanged, so restore the previous receipt.
        let _ = receipt.save(shell).await;
        for (path, previous) in switched {
            let restored = shell.run(GitStep::new("switch_submodule").arg(path).arg(previous));
            let message = format!("only the submodule {path} was changed: {fault}");
            restored.await.map_err(|_| Fault::new(FaultCode::Conflict, message))?;
        }
        return Err(fault);
    }
    Ok(plan)
}

/// Puts the package's blobs into a scratch folder, and reads the checkout's receipt for the task.
async fn receive(shell: &GitShell, package: &ChangePackage) -> Result<ApplyReceipt, Fault> {
    let written = || package.changes.iter().filter(|(_, change)| change.after.is_some());
    let files_as_folders = written().map(|(path, _)| path.to_folder()).collect();
    let behind_files =
        written().map(|(path, _)| path).filter(|path| path.is_within(&files_as_folders));
    let outside = package.changes.keys().filter(|path| !path.is_safe_to_write());
    let unsafe_paths: Vec<_> = outside.chain(behind_files).collect();
    if !unsafe_paths.is_empty() {
        let message = "the task's changes lie outside the checkout, behind a link or in .git:";
        return Err(git_fault(message).quoting(&path::list(unsafe_paths)));
    }
    shell.use_scratch(None);
    let written = package.changes.values().filter_map(|change| change.after.as_ref());
    let written = written.filter(|version| version.mode != FileMode::Submodule);
    package.pack.import(shell, written.map(|version| &version.id)).await?;
    let found = shell.run(GitStep::new("print_file").arg("record.json")).await?;
    let [receipt, _] = parse::split(&found);
    // Without a readable receipt, an earlier apply is merged like any edit by the user.
    Ok(serde_json::from_slice(receipt).unwrap_or_default())
}

/// A file that a sparse checkout leaves out exists only in the index, which `job apply` does not write.
async fn check_sparse_checkout(shell: &GitShell, absent: &PathSet) -> Result<(), Fault> {
    let listed = shell.run(GitStep::new("list_index").input(absent)).await?;
    let mut entries = parse::entries(parse::fields(&listed))?;
    entries.retain(|entry| matches!(entry.tag, Some(b'S' | b's')) && absent.contains(&entry.path));
    if entries.is_empty() {
        return Ok(());
    }
    Err(git_fault("the task changed files that this sparse checkout leaves out:")
        .quoting(&path::list(entries.iter().map(|entry| &entry.path)))
        .hint("add their folders with `git sparse-checkout add`, and apply again"))
}

/// The user's versions of the paths. As in the package, a filtered file's blob is its content.
async fn read_ours(
    shell: &GitShell,
    paths: &PathSet,
    filters: &BTreeMap<RepoPath, GitFilter>,
    package: &ChangePackage,
) -> Result<VersionMap, Fault> {
    let mut ours = shell.working_versions(paths).await?;
    let files = ours.iter_mut().filter(|(_, version)| version.mode.is_file());
    let filtered = files.filter(|(path, _)| filters.contains_key(path));
    try_join_all(filtered.map(|(path, version)| async move {
        let content =
            ObjectId::parse(&shell.run(GitStep::new("store_unfiltered").arg(path)).await?)?;
        let before = |changes: &ChangeSet| Some(changes.get(path)?.before.as_ref()?.id.clone());
        // If the filter is not set up here, the file on disk is the blob as git stores it.
        let compared = if filters[path] == GitFilter::Lfs { &version.id } else { &content };
        let is_unchanged =
            before(&package.stored).is_some_and(|id| id == *compared || id == content);
        version.id = before(&package.changes).filter(|_| is_unchanged).unwrap_or(content);
        Ok::<_, Fault>(())
    }))
    .await?;
    Ok(ours)
}

/// Writes the new version of each file below `folder`.
async fn stage(
    shell: &GitShell,
    folder: &str,
    edits: &ChangeSet,
    filters: &BTreeMap<RepoPath, GitFilter>,
) -> Result<(), Fault> {
    let new_versions = edits.iter().filter_map(|(path, edit)| Some((path, edit.after.as_ref()?)));
    let (filtered, plain): (Vec<_>, Vec<_>) = new_versions
        .partition(|(path, version)| version.mode.is_file() && filters.contains_key(path));
    // Filtered files are staged before any link, so that none can be written through a link.
    try_join_all(filtered.into_iter().map(|(path, version)| async move {
        let version = match filters[path] {
            GitFilter::Lfs => shell.smudge(path, version, GitFilter::Lfs).await?,
            GitFilter::Other => version.clone(),
        };
        let target = [folder.as_bytes(), b"/", path.as_ref()].concat();
        let mode = if version.mode == FileMode::Executable { "+x" } else { "-x" };
        shell.run(GitStep::new("stage_unfiltered").arg(&version.id).arg(target).arg(mode)).await
    }))
    .await?;
    let entries = plain.into_iter().map(|(path, version)| version.index_entry(path));
    shell.run(GitStep::new("stage_files").arg(folder).input(entries)).await.map(drop)
}

impl ApplyPlan {
    fn new(
        merged: BTreeMap<RepoPath, MergeResult>,
        ours: &VersionMap,
        changes: &ChangeSet,
        receipt: &ApplyReceipt,
    ) -> Result<Self, Fault> {
        let mut plan = Self::default();
        let mut incompatible = PathSet::new();
        for (path, merged) in merged {
            let ours = ours.get(&path).cloned();
            let written = receipt.written.get(&path).filter(|_| receipt.marked.contains(&path));
            let is_still_marked = written.is_some_and(|edit| edit.after == ours);
            if is_still_marked || matches!(merged, MergeResult::Marked(_)) {
                plan.marked.insert(path.clone());
            }
            let is_of_submodule = changes.get(&path).is_some_and(PathChange::is_of_submodule);
            let edit = match merged {
                MergeResult::Clean(version) => PathChange::new(ours, version),
                MergeResult::Marked(version) => PathChange::new(ours, Some(version)),
                MergeResult::Incompatible if !is_of_submodule => {
                    incompatible.insert(path);
                    continue;
                }
                MergeResult::Binary | MergeResult::Incompatible => {
                    plan.kept.insert(path);
                    continue;
                }
            };
            let is_submodule = |version: &&FileVersion| version.mode == FileMode::Submodule;
            match edit.versions().filter(is_submodule).count() {
                _ if edit.is_empty() => {}
                // Only the index can add or remove a submodule.
                1 => drop(plan.kept.insert(path)),
                _ => drop(plan.edits.insert(path, edit)),
            }
        }
        let kept_folders = plan.kept.iter().map(RepoPath::to_folder).collect();
        incompatible
            .extend(plan.edits.keys().filter(|path| path.is_within(&kept_folders)).cloned());
        if !incompatible.is_empty() {
            let message =
                "the task and this checkout have added, deleted or replaced the same files:";
            let advice = "move your versions aside, or get the task's base commit; ";
            let hint = hint![advice, JobDiff, " shows the task's versions"];
            return Err(git_fault(message).quoting(&path::list(&incompatible)).hint(hint));
        }
        Ok(plan)
    }
}

impl ApplyReceipt {
    /// The changes from the last apply that the user's files are assumed to contain.
    fn still_delivered(&self, package: &ChangePackage, ours: &VersionMap) -> ChangeSet {
        // If the changes are identical to last time, merge them again, even over later edits.
        let is_repeated = self.fingerprint == package.diff.fingerprint;
        let mut delivered = self.changes.clone();
        delivered.retain(|path, _| match self.written.get(path) {
            Some(edit) if edit.before.as_ref() == ours.get(path) => false,
            Some(edit) if edit.after.as_ref() == ours.get(path) => true,
            _ => !is_repeated,
        });
        delivered
    }

    fn updated(&self, package: &ChangePackage, plan: &ApplyPlan) -> Self {
        let mut changes = package.changes.clone();
        for path in &plan.kept {
            changes.remove(path);
            changes.extend(self.changes.get(path).map(|earlier| (path.clone(), earlier.clone())));
        }
        let mut written = self.written.clone();
        written.extend(plan.edits.clone());
        let fingerprint = package.diff.fingerprint.clone();
        Self { fingerprint, changes, written, marked: plan.marked.clone() }
    }

    async fn save(&self, shell: &GitShell) -> Result<(), Fault> {
        let mut merged_by_line = self.changes.clone();
        merged_by_line.retain(|_, change| change.filter != Some(GitFilter::Lfs));
        let json = serde_json::to_vec(self).expect("a receipt's keys are strings");
        let step = GitStep::new("save_record").arg(json).input(change::blobs(&merged_by_line));
        shell.run(step).await.map(drop)
    }
}
