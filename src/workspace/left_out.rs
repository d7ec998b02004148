//! Finds the task's work that no patch can carry: in nested repositories, and in ignored files. It
//! receives the lists of a snapshot, and returns the paths to report.

use std::collections::BTreeSet;

use futures::future::try_join_all;

use super::git_shell::{GitShell, GitStep};
use super::parse::{self, SizeMap};
use super::path::{PathSet, RepoPath};
use super::record::{IgnoredWork, StartSnapshot};
use crate::protocol::Fault;

/// In a shared checkout, how many ignored folders are searched for the task's writes, and how many
/// files in each. A worktree is searched without limits, since `job prune` will delete it.
const SHARED_SEARCH_LIMITS: [i32; 2] = [100, 20_000];

/// The nested `repositories` that the task has made or has left work in. `own` has the task's
/// untracked paths, and `known` has the repositories in which earlier turns worked.
pub(super) async fn find_nested_work(
    shell: &GitShell,
    repositories: PathSet,
    own: &SizeMap,
    known: &PathSet,
    is_worktree: bool,
) -> Result<PathSet, Fault> {
    let with_work = try_join_all(repositories.into_iter().map(|repository| async move {
        if own.contains_key(&repository) {
            return Ok(Some(repository));
        }
        let condition = if known.contains(&repository) { "always" } else { "written" };
        // A commit in a worktree's submodule would be deleted with the worktree.
        let scope = if is_worktree { "commits" } else { "files" };
        let step = GitStep::new("list_nested_work").arg(&repository).args([condition, scope]);
        let work = shell.run(step).await?;
        let is_cache =
            |(state, path): (&[u8], RepoPath)| matches!(state, b"??" | b"!!") && path.is_cache();
        let has_work = !parse::status(&work).all(is_cache);
        Ok::<_, Fault>(has_work.then_some(repository))
    }));
    Ok(with_work.await?.into_iter().flatten().collect())
}

/// Finds the user's ignored paths that have been moved to one of the `arrivals`, or to a folder that
/// holds one. A pattern such as `/app/.env` stops matching once `app` is renamed, and `sed -i.bak`
/// moves `.env` to `.env.bak`. `displaced` is the output of the step `list_displaced`.
pub(super) async fn find_moved(
    shell: &GitShell,
    displaced: &[u8],
    start: &StartSnapshot,
    arrivals: impl Iterator<Item = &RepoPath>,
) -> Result<PathSet, Fault> {
    // `stat` names a folder without its last slash.
    let is_own = |path: &RepoPath| {
        path.is_within(&start.own_ignored) || start.own_ignored.contains(&path.to_folder())
    };
    let users = parse::inodes(displaced).filter(|(_, path)| !is_own(path));
    let users: BTreeSet<_> = users.map(|(identity, _)| identity).collect();
    let candidates: PathSet =
        arrivals.flat_map(|path| path.folders().chain([path.clone()])).collect();
    if users.is_empty() || candidates.is_empty() {
        return Ok(PathSet::new());
    }
    let identities = shell.run(GitStep::new("identify_unmodified").input(&candidates)).await?;
    let moved = parse::inodes(&identities).filter(|(identity, _)| users.contains(identity));
    let as_candidate =
        |path: RepoPath| candidates.get(&path).or(candidates.get(&path.to_folder())).cloned();
    Ok(moved.filter_map(|(_, path)| as_candidate(path)).collect())
}

/// The facts that decide whether an ignored path is the task's or the user's.
pub(super) struct IgnoredSearch<'a> {
    pub start: &'a StartSnapshot,
    /// How the list of ignored paths has changed since the snapshot. The whole list can be very long,
    /// so it stays on the host.
    pub added: &'a PathSet,
    pub gone: &'a PathSet,
    /// The files that the user had ignored, and that git has stopped ignoring.
    pub unignored: &'a PathSet,
    /// Others' untracked files that were deleted, ignored or added to the index.
    pub vanished: &'a PathSet,
    /// The task's files that git does not ignore.
    pub visible: &'a PathSet,
    pub is_worktree: bool,
}

impl IgnoredSearch<'_> {
    /// `known` is the work of the task's earlier turns.
    pub async fn find(&self, shell: &GitShell, known: &IgnoredWork) -> Result<IgnoredWork, Fault> {
        let (mut made, mut older): (PathSet, PathSet) =
            self.added.iter().cloned().partition(|path| self.is_made(path));
        made.extend(known.made.iter().filter(|path| !path.holds_any(self.visible)).cloned());
        older.extend(self.unignored.iter().cloned());
        let (caches, made): (PathSet, PathSet) = made.into_iter().partition(RepoPath::is_cache);

        let limits = if self.is_worktree { [i32::MAX; 2] } else { SHARED_SEARCH_LIMITS };
        let search = GitStep::new("list_written").args(limits.map(|limit| limit.to_string()));
        let (made, earlier, written) = tokio::try_join!(
            shell.run(GitStep::new("list_holding_files").input(&made)),
            shell.run(GitStep::new("list_holding_files").input(&known.written)),
            shell.run(search.input(&older)),
        )?;
        let made = &parse::paths(&made) | &caches;
        let mut written = &parse::paths(&written) | &parse::paths(&earlier);
        written.retain(|path| !path.is_within(&made) && !self.visible.contains(path));
        Ok(IgnoredWork { made, written })
    }

    /// Whether the task created this newly ignored path: others had nothing at or below it before.
    fn is_made(&self, path: &RepoPath) -> bool {
        let was_there =
            path.is_within(self.gone) || path.holds_any(self.gone) || path.holds_any(self.vanished);
        // A snapshot of release 0.1.0 does not say what was ignored.
        self.start.folder.is_some() && (!was_there || path.is_within(&self.start.own_ignored))
    }
}
