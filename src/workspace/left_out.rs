//! Finds the task's work that no patch can carry: in nested repositories, and in ignored files.

use futures::future::try_join_all;

use super::git_shell::{GitShell, Step};
use super::parse::{self, Sizes};
use super::path::{PathSet, RepoPath};
use super::record::Snapshot;
use crate::protocol::Fault;

/// In a shared checkout, how many files of each ignored folder are checked for the task's writes.
/// A worktree is checked whole, since it will be deleted.
const IGNORED_FOLDER_FILES: u32 = 20_000;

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

pub(super) struct IgnoredSearch<'a> {
    pub start: &'a Snapshot,
    /// The files and folders that are ignored now.
    pub now: &'a PathSet,
    /// The files that the user had ignored, and that git no longer ignores.
    pub unignored: PathSet,
    /// The untracked files of others that are no longer untracked.
    pub vanished: &'a PathSet,
}

impl IgnoredSearch<'_> {
    /// The ignored paths that the task has written. `known` are those of its earlier turns.
    pub async fn find_written(
        &self,
        shell: &GitShell,
        known: &PathSet,
        protected: &PathSet,
        is_worktree: bool,
    ) -> Result<PathSet, Fault> {
        let (mut made, mut older): (PathSet, PathSet) =
            self.now.iter().cloned().partition(|path| self.is_new(path));
        let is_still_left_out = |path: &&RepoPath| {
            path.is_within(self.now) || path.holds_any(self.now) || path.is_within(protected)
        };
        made.extend(known.iter().filter(is_still_left_out).cloned());
        older.extend(self.unignored.iter().cloned());
        older.retain(|path| !path.is_cache() && !path.is_within(&made));
        let (mut found, made): (PathSet, PathSet) = made.into_iter().partition(RepoPath::is_cache);
        if made.is_empty() && older.is_empty() {
            return Ok(found);
        }
        let limit = if is_worktree { i32::MAX.cast_unsigned() } else { IGNORED_FOLDER_FILES };
        let (made, written) = tokio::try_join!(
            shell.run(Step::new("list_holding_files").input(&made)),
            shell.run(Step::new("list_written").arg(limit.to_string()).input(&older)),
        )?;
        found.extend(parse::paths(&made));
        found.extend(parse::paths(&written));
        Ok(found)
    }

    /// Whether nothing at or below this ignored path was there at the start.
    fn is_new(&self, path: &RepoPath) -> bool {
        self.start.ignored.as_ref().is_some_and(|before| {
            !path.is_within(before) && !path.holds_any(before) && !path.holds_any(self.vanished)
        })
    }
}
