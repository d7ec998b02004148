//! Three-way merges of single files, and two operations built on them: [`append`] adds a turn's
//! changes to a task's, and [`deliver`] applies a task's changes to other versions of the files. They
//! receive and return blob ids, and write only to the scratch folder.

use std::collections::BTreeMap;

use futures::future::try_join_all;

use self::MergeResult::{Binary, Clean, Incompatible, Marked};
use super::change::{ChangeSet, FileVersion, GitFilter, ObjectId, PathChange, VersionMap};
use super::git_shell::{GitShell, GitStep};
use super::objects::BuiltTree;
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

impl MergeResult {
    /// The merged version if the merge was clean, or else `fallback`.
    pub fn clean_or(self, fallback: &Option<FileVersion>) -> Option<FileVersion> {
        if let Clean(version) = self { version } else { fallback.clone() }
    }
}

/// Applies the change to `ours`, three-way.
pub(super) async fn merge(
    shell: &GitShell,
    ours: Option<&FileVersion>,
    change: &PathChange,
) -> Result<MergeResult, Fault> {
    merge_with(shell, ours, change, &[]).await
}

/// `options` are those of `git merge-file`.
async fn merge_with(
    shell: &GitShell,
    ours: Option<&FileVersion>,
    change: &PathChange,
    options: &[&str],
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

/// Undoes the change in `version`, and returns the change from that result back to `version`. It is
/// empty if `version` lacks the change, and `None` if other edits in the same lines prevent the undo.
async fn find_in(
    shell: &GitShell,
    version: Option<&FileVersion>,
    change: &PathChange,
) -> Result<Option<PathChange>, Fault> {
    if version == change.after.as_ref() {
        return Ok(Some(change.clone()));
    }
    let Clean(without) = merge(shell, version, &change.reversed()).await? else { return Ok(None) };
    Ok(Some(PathChange { filter: change.filter, ..PathChange::new(without, version.cloned()) }))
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

/// One path's changes by two turns, as a single change.
async fn join(
    shell: &GitShell,
    earlier: &PathChange,
    later: &PathChange,
) -> Result<PathChange, Fault> {
    // The file as the later turn found it, with whatever others did to it since the earlier turn.
    let between = later.before.as_ref();
    if between == earlier.after.as_ref() {
        let mut joined = PathChange { after: later.after.clone(), ..earlier.clone() };
        joined.intermediate.extend(earlier.after.clone());
        return Ok(joined);
    }
    if change_state(shell, between, earlier).await? == ChangeState::Present
        && let Some(found) = find_in(shell, between, earlier).await?
    {
        return Ok(PathChange::new(found.before, later.after.clone()));
    }
    // Others have undone or edited lines that the earlier turn changed. Replay the later turn on the
    // earlier turn's result, which leaves their edits out. In a conflict, the later turn's lines win.
    let merged = merge_with(shell, earlier.after.as_ref(), later, &["--theirs"]).await?;
    Ok(PathChange::new(earlier.before.clone(), merged.clean_or(&later.after)))
}

/// Removes what `others`, such as a merged branch, brought into the files that this turn changed
/// (`delta`).
pub(super) async fn subtract(
    shell: &GitShell,
    changes: &mut ChangeSet,
    delta: &ChangeSet,
    others: &ChangeSet,
) -> Result<(), Fault> {
    let touched = changes.iter_mut().filter(|(path, _)| delta.contains_key(path));
    try_join_all(touched.map(|(path, change)| async move {
        if let Some(others) = others.get(path)
            && change_state(shell, change.after.as_ref(), others).await? != ChangeState::Absent
        {
            let before = merge(shell, change.before.as_ref(), others).await?;
            *change = PathChange::new(before.clean_or(&others.after), change.after.clone());
        }
        Ok::<_, Fault>(())
    }))
    .await?;
    changes.retain(|_, change| !change.is_empty());
    Ok(())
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

/// As [`deliver`], for the files of the commit or tree `base`. It returns the new tree, or the paths
/// that conflict.
pub(super) async fn deliver_to_tree(
    shell: &GitShell,
    base: Option<&ObjectId>,
    changes: &ChangeSet,
    delivered: &ChangeSet,
) -> Result<Result<BuiltTree, PathSet>, Fault> {
    let ours = shell.versions_in(base, &delivery_paths(changes, delivered)).await?;
    let merged = deliver(shell, changes, delivered, &ours).await?;
    let (edits, mut conflicting) = split_clean(merged, &ours);
    let tree = shell.build_tree(base, &edits).await?;
    // git silently drops a file or folder that is in the way of a new one. Count that as a conflict.
    let actual = &tree.changes;
    conflicting.extend(actual.keys().filter(|path| !edits.contains_key(path)).cloned());
    conflicting.extend(edits.into_keys().filter(|path| !actual.contains_key(path)));
    Ok(if conflicting.is_empty() { Ok(tree) } else { Err(conflicting) })
}

async fn deliver_file(
    shell: &GitShell,
    change: Option<&PathChange>,
    delivered: Option<&PathChange>,
    ours: Option<&FileVersion>,
) -> Result<MergeResult, Fault> {
    // A file that the task has since reverted has no change. Treat it as one from its original
    // version to the same, so that the delivered change is undone below.
    let original = delivered.and_then(|delivered| delivered.before.clone());
    let mut change = change.cloned().unwrap_or_else(|| PathChange::new(original.clone(), original));
    // The file is exactly as an earlier turn left it, so it has no edits of others to keep.
    if ours.is_some_and(|ours| change.intermediate.contains(ours)) {
        return Ok(Clean(change.after));
    }
    // If `ours` still has the delivered change, add that to the merge's base. Only the task's work
    // since then is merged, and does not conflict with what was delivered.
    if let Some(delivered) = delivered
        && ours != change.before.as_ref()
        && change_state(shell, ours, delivered).await? != ChangeState::Absent
        && let Clean(base) = merge(shell, change.before.as_ref(), delivered).await?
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
        let before = ours.get(&path).cloned();
        match merged {
            Clean(after) if after == before => {}
            Clean(after) => drop(edits.insert(path, PathChange::new(before, after))),
            Marked(_) | Binary | Incompatible => drop(conflicting.insert(path)),
        }
    }
    (edits, conflicting)
}
