//! Fetches a task's changes from its host with all of their content, as input for `job apply`.

use futures::future::try_join_all;

use super::change::{self, ChangeSet, GitFilter, PathChange};
use super::git_shell::{GitShell, with_context};
use super::pack::BlobPack;
use super::path::RepoPath;
use super::summary::{self, TaskDiff};
use super::task::{OpenTask, TaskAddress};
use crate::protocol::Fault;

#[derive(Default)]
pub struct ChangePackage {
    pub diff: TaskDiff,
    /// The changes as git stores them.
    pub(super) stored: ChangeSet,
    /// Like `stored`, but a filtered file has its content, which the filter on this machine may be
    /// unable to produce. An LFS file keeps its old pointer as `before`, since it is never merged.
    pub(super) changes: ChangeSet,
    /// The blobs of `changes`.
    pub(super) pack: BlobPack,
}

impl ChangePackage {
    /// The package needs no commit in common with the checkout that it is applied to.
    pub async fn fetch(address: TaskAddress<'_>, limit: usize) -> Result<Self, Fault> {
        let mut task = OpenTask::open(address).await?;
        let package = Self::make(&mut task, limit).await;
        task.close().await;
        package.map_err(with_context("cannot read the task's changes"))
    }

    async fn make(task: &mut OpenTask, limit: usize) -> Result<Self, Fault> {
        let work = task.complete_work().await?;
        let shell = &task.shell;
        let mut changes = work.changes.clone();
        let fetch = async {
            let contents =
                changes.iter_mut().map(|(path, change)| use_content(shell, path, change));
            try_join_all(contents).await?;
            BlobPack::fetch(shell, change::blobs(&changes), limit).await
        };
        let (diff, pack) =
            tokio::try_join!(summary::describe(shell, &task.stored.record, &work), fetch)?;
        let diff = TaskDiff { size: pack.size(), ..diff };
        Ok(Self { diff, stored: work.changes, changes, pack })
    }
}

/// Replaces the blobs of a filtered file with its content.
async fn use_content(
    shell: &GitShell,
    path: &RepoPath,
    change: &mut PathChange,
) -> Result<(), Fault> {
    let Some(filter) = change.filter else { return Ok(()) };
    change.intermediate.clear();
    if let Some(after) = &mut change.after {
        match shell.smudge(path, after, filter).await {
            Ok(content) => *after = content,
            // The receiving checkout tries to get the content itself, and fails if it cannot.
            Err(fault) if filter == GitFilter::Lfs => tracing::info!(%fault, "sending a pointer"),
            Err(fault) => return Err(fault),
        }
    }
    if let (Some(before), GitFilter::Other) = (&mut change.before, filter) {
        *before = shell.smudge(path, before, filter).await?;
    }
    Ok(())
}
