//! Three-way merges of single files, and two operations built on them: [`append`] adds a turn's
//! changes to a task's, and [`deliver`] applies a task's changes to other versions of the files. They
//! receive and return blob ids, and write only to the scratch folder.

use std::collections::BTreeMap;

use futures::future::try_join_all;

use self::MergeResult::{Binary, Clean, Incompatible, Marked};
use super::change::{ChangeSet, FileVersion, GitFilter, ObjectId, PathChange, VersionMap};
use super::git_shell::{GitShell, GitStep};
use super::parse;
use super::path::{PathSet, RepoPath};
use crate::protocol::Fault;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum MergeResult {
    /// The merged version, or `None` if the file is deleted.
    Clean(Option<FileVersion>),
    /// A version with both sides between conflict markers.
    Marked(FileVersion),
    /// Both sides changed a file that has no lines to merge.
    Binary,
    /// One side added or deleted the file, or changed its kind, and the other did something else.
    Incompatible,
}

/// Whether a version of a file contains a change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ChangeState {
    Present,
    Absent,
    /// The version has different edits in the same lines.
    Overwritten,
}

#[derive(Clone, Copy, PartialEq)]
enum OnConflict {
    Marked,
    TakeTheirs,
}

impl MergeResult {
    pub fn clean(self) -> Option<Option<FileVersion>> {
        match self {
            Self::Clean(version) => Some(version),
            Self::Marked(_) | Self::Binary | Self::Incompatible => None,
        }
    }
}

/// Applies the change to `ours`, three-way.
pub(super) async fn merge(
    shell: &GitShell,
    ours: Option<&FileVersion>,
    change: &PathChange,
) -> Result<MergeResult, Fault> {
    merge_with(shell, ours, change, OnConflict::Marked).await
}

async fn merge_with(
    shell: &GitShell,
    ours: Option<&FileVersion>,
    change: &PathChange,
    on_conflict: OnConflict,
) -> Result<MergeResult, Fault> {
    if let Some(version) = pick(change.before.as_ref(), ours, change.after.as_ref()) {
        return Ok(Clean(version.cloned()));
    }
    let (Some(base), Some(ours), Some(theirs)) = (&change.before, ours, &change.after) else {
        return Ok(Incompatible);
    };
    let Some(mode) = pick(base.mode, ours.mode, theirs.mode) else {
        return Ok(Incompatible);
    };
    if ![base, ours, theirs].iter().all(|version| version.mode.is_file()) {
        let is_one_kind = base.mode == ours.mode && base.mode == theirs.mode;
        return Ok(if is_one_kind { Binary } else { Incompatible });
    }
    if let Some(id) = pick(&base.id, &ours.id, &theirs.id) {
        return Ok(Clean(Some(FileVersion { mode, id: id.clone() })));
    }
    if change.filter == Some(GitFilter::Lfs) {
        return Ok(Binary);
    }
    let options = (on_conflict == OnConflict::TakeTheirs).then_some("--theirs");
    let step = GitStep::new("merge_blobs").args([&base.id, &ours.id, &theirs.id]).args(options);
    match parse::split(&shell.run(step).await?) {
        [b"clean", id] => Ok(Clean(Some(FileVersion { mode, id: ObjectId::parse(id)? }))),
        [b"conflict", id] => Ok(Marked(FileVersion { mode, id: ObjectId::parse(id)? })),
        [b"binary", _] => Ok(Binary),
        _ => Err(parse::bad_reply()),
    }
}

/// The merged value, unless the two sides have changed it in different ways.
fn pick<T: PartialEq>(base: T, ours: T, theirs: T) -> Option<T> {
    if ours == base { Some(theirs) } else { (theirs == base || theirs == ours).then_some(ours) }
}

async fn change_state(
    shell: &GitShell,
    version: Option<&FileVersion>,
    change: &PathChange,
) -> Result<ChangeState, Fault> {
    Ok(match merge(shell, version, change).await? {
        Clean(merged) if merged.as_ref() == version => ChangeState::Present,
        Clean(_) => ChangeState::Absent,
        Marked(_) | Binary | Incompatible => ChangeState::Overwritten,
    })
}

pub(super) async fn change_states(
    shell: &GitShell,
    changes: &ChangeSet,
    versions: &VersionMap,
) -> Result<BTreeMap<RepoPath, ChangeState>, Fault> {
    let states = changes.iter().map(|(path, edit)| change_state(shell, versions.get(path), edit));
    Ok(changes.keys().cloned().zip(try_join_all(states).await?).collect())
}

/// The part of the change that `version` contains, as a change that ends in `version`. `None` if it
/// cannot be separated from other edits in the same lines.
async fn find_in(
    shell: &GitShell,
    version: Option<&FileVersion>,
    change: &PathChange,
) -> Result<Option<PathChange>, Fault> {
    if version == change.after.as_ref() {
        return Ok(Some(change.clone()));
    }
    let without = merge(shell, version, &change.reversed()).await?.clean();
    let found = without.map(|without| PathChange::new(without, version.cloned()));
    Ok(found.map(|found| PathChange { filter: change.filter, ..found }))
}

/// The changes that the `current` versions still contain, without those that others have undone.
pub(super) async fn keep_present(
    shell: &GitShell,
    changes: &ChangeSet,
    current: &VersionMap,
) -> Result<ChangeSet, Fault> {
    let kept = try_join_all(changes.iter().map(|(path, change)| async move {
        let found = find_in(shell, current.get(path), change).await?;
        Ok::<_, Fault>((path.clone(), found.unwrap_or_else(|| change.clone())))
    }));
    Ok(kept.await?.into_iter().filter(|(_, change)| !change.is_empty()).collect())
}

/// Adds a later turn's changes to a task's. What others did between the two is left out.
pub(super) async fn append(
    shell: &GitShell,
    changes: &mut ChangeSet,
    later: &ChangeSet,
) -> Result<(), Fault> {
    let earlier = &*changes;
    let joined = try_join_all(later.iter().map(|(path, later)| async move {
        let joined = match earlier.get(path) {
            Some(earlier) => join(shell, earlier, later).await?,
            None => later.clone(),
        };
        Ok::<_, Fault>((path.clone(), joined))
    }));
    let joined = joined.await?;
    changes.extend(joined);
    changes.retain(|_, change| !change.is_empty());
    Ok(())
}

async fn join(
    shell: &GitShell,
    earlier: &PathChange,
    later: &PathChange,
) -> Result<PathChange, Fault> {
    let between = later.before.as_ref();
    if between == earlier.after.as_ref() {
        let mut joined = PathChange { after: later.after.clone(), ..earlier.clone() };
        joined.earlier.extend(earlier.after.clone());
        return Ok(joined);
    }
    if change_state(shell, between, earlier).await? == ChangeState::Present
        && let Some(found) = find_in(shell, between, earlier).await?
    {
        return Ok(PathChange::new(found.before, later.after.clone()));
    }
    // Others have edited lines that the task changed. Their edits become part of the task's change
    // only where the later turn rewrote those lines again.
    let merged = merge_with(shell, earlier.after.as_ref(), later, OnConflict::TakeTheirs).await?;
    let after = merged.clean().unwrap_or_else(|| later.after.clone());
    Ok(PathChange::new(earlier.before.clone(), after))
}

/// Removes from a change the part that came from `others`, such as a merged branch.
pub(super) async fn subtract(
    shell: &GitShell,
    change: &PathChange,
    others: &PathChange,
) -> Result<PathChange, Fault> {
    if change_state(shell, change.after.as_ref(), others).await? == ChangeState::Absent {
        return Ok(change.clone());
    }
    let before = merge(shell, change.before.as_ref(), others).await?.clean();
    Ok(PathChange::new(before.unwrap_or_else(|| others.after.clone()), change.after.clone()))
}

/// The paths that [`deliver`] needs the versions of.
pub(super) fn delivery_paths(changes: &ChangeSet, delivered: &ChangeSet) -> PathSet {
    changes.keys().chain(delivered.keys()).cloned().collect()
}

/// Merges the task's changes into each file of `ours`. `delivered` has the task's changes as they
/// were when these files last received them; whatever the task has since reverted is reverted here
/// too.
pub(super) async fn deliver(
    shell: &GitShell,
    changes: &ChangeSet,
    delivered: &ChangeSet,
    ours: &VersionMap,
) -> Result<BTreeMap<RepoPath, MergeResult>, Fault> {
    let paths = delivery_paths(changes, delivered);
    let merges = paths
        .iter()
        .map(|path| deliver_file(shell, changes.get(path), delivered.get(path), ours.get(path)));
    Ok(paths.iter().cloned().zip(try_join_all(merges).await?).collect())
}

async fn deliver_file(
    shell: &GitShell,
    change: Option<&PathChange>,
    delivered: Option<&PathChange>,
    ours: Option<&FileVersion>,
) -> Result<MergeResult, Fault> {
    let original = delivered.and_then(|delivered| delivered.before.clone());
    let mut change = change.cloned().unwrap_or_else(|| PathChange::new(original.clone(), original));
    if ours.is_some_and(|ours| change.earlier.contains(ours)) {
        return Ok(Clean(change.after));
    }
    if let Some(delivered) = delivered
        && ours != change.before.as_ref()
        && change_state(shell, ours, delivered).await? != ChangeState::Absent
        && let Some(base) = merge(shell, change.before.as_ref(), delivered).await?.clean()
    {
        change.before = base;
    }
    merge(shell, ours, &change).await
}

/// The edits that turn `ours` into the merged versions, and the paths that did not merge.
pub(super) fn split_clean(
    merged: BTreeMap<RepoPath, MergeResult>,
    ours: &VersionMap,
) -> (ChangeSet, PathSet) {
    let mut edits = ChangeSet::new();
    let mut conflicting = PathSet::new();
    for (path, merged) in merged {
        match merged.clean().map(|version| PathChange::new(ours.get(&path).cloned(), version)) {
            Some(edit) if edit.is_empty() => {}
            Some(edit) => drop(edits.insert(path, edit)),
            None => drop(conflicting.insert(path)),
        }
    }
    (edits, conflicting)
}
