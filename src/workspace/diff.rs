//! `job diff` on one host: receives a task's address, and returns its changed files and its patch.

use bytes::Bytes;
use futures::future::try_join_all;

use super::change::{ChangeSet, GitFilter};
use super::git_shell::{GitShell, GitStep, with_context};
use super::parse;
use super::summary::{TaskDiff, describe, set_side};
use super::task::{OpenTask, TaskAddress};
use crate::protocol::Fault;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PatchForm {
    None,
    /// With the files as git stores them. The number is the limit in bytes.
    Stored(usize),
    /// With the content of the files that are in LFS, so that `git apply` needs nothing else.
    Complete(usize),
}

/// Reads a worktree's changes as they are now, and a shared checkout's as the last turn left them.
pub async fn diff(address: TaskAddress<'_>, form: PatchForm) -> Result<TaskDiff, Fault> {
    let mut task = OpenTask::open(address).await?;
    let diff = async {
        let work = task.complete_work().await?;
        // `describe` is polled first and sets the sides before it waits, so the patch can use them.
        let described = describe(&task.shell, &task.stored.record, &work);
        let printed = print_patch(&task.shell, &work.changes, form);
        let (diff, (size, patch)) = tokio::try_join!(biased; described, printed)?;
        Ok(TaskDiff { size, patch, ..diff })
    };
    let diff = diff.await.map_err(with_context("cannot read the task's changes"));
    task.close().await;
    diff
}

/// The patch's size, and the patch if it is wanted and within the limit.
async fn print_patch(
    shell: &GitShell,
    changes: &ChangeSet,
    form: PatchForm,
) -> Result<(usize, Option<Bytes>), Fault> {
    let limit = match form {
        PatchForm::None => return Ok((0, None)),
        _ if changes.is_empty() => return Ok((0, Some(Bytes::new()))),
        PatchForm::Stored(limit) | PatchForm::Complete(limit) => limit,
    };
    if form == PatchForm::Complete(limit) {
        set_lfs_content(shell, changes).await?;
    }
    let step = GitStep::new("print_patch").arg(limit.to_string()).allow(limit);
    read_sized(shell.run(step).await?, limit)
}

/// Reads the output of `print_sized`: a size, and the bytes if they are within the limit.
pub(super) fn read_sized(output: Bytes, limit: usize) -> Result<(usize, Option<Bytes>), Fault> {
    let [size, bytes] = parse::split(&output);
    let size = parse::text(size).parse().map_err(|_| parse::bad_reply())?;
    Ok((size, (size <= limit).then(|| output.slice_ref(bytes))))
}

/// `git apply` compares an LFS file by its pointer, and writes anything that is no pointer as it is.
/// So a patch from the old pointer to the new content applies without access to the LFS store.
async fn set_lfs_content(shell: &GitShell, changes: &ChangeSet) -> Result<(), Fault> {
    let mut complete = changes.clone();
    let in_lfs = complete.iter_mut().filter(|(_, change)| change.filter == Some(GitFilter::Lfs));
    let smudged = try_join_all(in_lfs.map(|(path, change)| async move {
        if let Some(after) = &mut change.after {
            *after = shell.smudge(path, after, GitFilter::Lfs).await?;
        }
        Ok::<_, Fault>(())
    }));
    if !smudged.await?.is_empty() {
        set_side(shell, "after", &complete, |change| &change.after);
    }
    Ok(())
}
