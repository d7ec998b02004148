//! Finds the task's work that no patch can carry: in nested repositories, and in ignored files.

use std::collections::BTreeSet;

use futures::future::try_join_all;
use serde::{Deserialize, Serialize};

use super::git_shell::{GitShell, Step};
use super::parse::{self, Sizes};
use super::path::{PathSet, RepoPath};
use super::record::Snapshot;
use crate::protocol::Fault;

/// In a shared checkout, how many ignored folders are checked for the task's writes, and how many
/// files of each. A worktree is checked whole, since it will be deleted.
const SHARED_SEARCH_LIMITS: [i32; 2] = [100, 20_000];

/// Those of the nested `repositories` that the task has made or has left work in. `own` are the
/// task's untracked paths, and `known` the repositories in which earlier turns have worked.
pub(super) async fn find_nested_work(
    shell: &GitShell,
    repositories: PathSet,
    own: &Sizes,
    known: &PathSet,
    is_worktree: bool,
) -> Result<PathSet, Fault> {
    let with_work = try_join_all(repositories.into_iter().map(|repository| async move {
        if own.contains_key(&repository) {
            return Ok(Some(repository));
        }
        let when = if known.contains(&repository) { "always" } else { "written" };
        // A commit in a worktree's submodule would be deleted with the worktree.
        let what = if is_worktree { "commits" } else { "files" };
        let work =
            shell.run(Step::new("list_nested_work").arg(&repository).args([when, what])).await?;
        let is_cache =
            |(state, path): (&[u8], RepoPath)| matches!(state, b"??" | b"!!") && path.is_cache();
        let has_work = !parse::status(&work).all(is_cache);
        Ok::<_, Fault>(has_work.then_some(repository))
    }));
    Ok(with_work.await?.into_iter().flatten().collect())
}

/// Where the ignored paths in `gone` are now, if they have been moved to one of the `arrivals` or to
/// a folder that holds one. A pattern such as `/app/.env` no longer fits once `app` is renamed.
pub(super) async fn find_moved(
    shell: &GitShell,
    gone: &PathSet,
    arrivals: impl Iterator<Item = &RepoPath>,
) -> Result<PathSet, Fault> {
    if gone.is_empty() {
        return Ok(PathSet::new());
    }
    let places: PathSet = arrivals.flat_map(|path| path.folders().chain([path.clone()])).collect();
    let inodes = shell.run(Step::new("compare_inodes").input(&places)).await?;
    let [before, now] = parse::leading(&inodes);
    // `ls` names a folder without its last slash.
    let find =
        |set: &PathSet, path: &RepoPath| set.get(path).or(set.get(&path.to_folder())).cloned();
    let moved = parse::inodes(before).filter(|(_, path)| find(gone, path).is_some());
    let moved: BTreeSet<_> = moved.map(|(inode, _)| inode).collect();
    let found = parse::inodes(now).filter(|(inode, _)| moved.contains(inode));
    Ok(found.filter_map(|(_, path)| find(&places, &path)).collect())
}

/// The ignored files and folders that a task has written.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct IgnoredWork {
    /// Those that it has made. They become changes if it stops ignoring them.
    pub made: PathSet,
    /// The files that it has written in what was ignored before it.
    pub written: PathSet,
}

/// How the list of ignored paths differs from that at the start. The whole list can be as long as
/// the user's data, so it stays on the host.
pub(super) struct IgnoredDifference {
    pub fresh: PathSet,
    pub gone: PathSet,
}

/// What else is known of the checkout, for telling whose an ignored path is.
pub(super) struct IgnoredSearch<'a> {
    pub start: &'a Snapshot,
    pub difference: &'a IgnoredDifference,
    /// The files that the user had ignored, and that git no longer ignores.
    pub unignored: &'a PathSet,
    /// The untracked files of others that are no longer untracked.
    pub vanished: &'a PathSet,
    /// The task's files that git does not ignore.
    pub visible: &'a PathSet,
    pub is_worktree: bool,
}

impl IgnoredSearch<'_> {
    /// `known` is the work of the task's earlier turns.
    pub async fn find(&self, shell: &GitShell, known: &IgnoredWork) -> Result<IgnoredWork, Fault> {
        let fresh = &self.difference.fresh;
        let (mut made, mut older): (PathSet, PathSet) =
            fresh.iter().cloned().partition(|path| self.is_made(path));
        made.extend(known.made.iter().filter(|path| !path.holds_any(self.visible)).cloned());
        older.extend(self.unignored.iter().cloned());
        let (caches, made): (PathSet, PathSet) = made.into_iter().partition(RepoPath::is_cache);

        let limits = if self.is_worktree { [i32::MAX; 2] } else { SHARED_SEARCH_LIMITS };
        let search = Step::new("list_written").args(limits.map(|limit| limit.to_string()));
        let (made, earlier, written) = tokio::try_join!(
            shell.run(Step::new("list_holding_files").input(&made)),
            shell.run(Step::new("list_holding_files").input(&known.written)),
            shell.run(search.input(&older)),
        )?;
        let made = &parse::paths(&made) | &caches;
        let mut written = &parse::paths(&written) | &parse::paths(&earlier);
        written.retain(|path| !path.is_within(&made) && !self.visible.contains(path));
        Ok(IgnoredWork { made, written })
    }

    /// Whether nothing of others' was at or below this newly ignored path at the start.
    fn is_made(&self, path: &RepoPath) -> bool {
        let gone = &self.difference.gone;
        let was_there =
            path.is_within(gone) || path.holds_any(gone) || path.holds_any(self.vanished);
        // A snapshot of release 0.1.0 does not say what was ignored.
        self.start.folder.is_some() && (!was_there || path.is_within(&self.start.own_ignored))
    }
}
