//! Describes a task's work as a list of changed files with their line counts.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::change::{ChangeSet, FileVersion, PathChange};
use super::git_shell::{GitShell, GitStep};
use super::parse;
use super::record::{TaskRecord, TaskWork};
use crate::protocol::{Fault, FileChange, LeftOutPaths, TaskChanges, digest};

/// How many files a turn's result lists.
const FILE_LIMIT: usize = 1000;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TaskDiff {
    pub base_commit: Option<String>,
    pub files: Vec<FileChange>,
    pub left_out: LeftOutPaths,
    /// Equal for two tasks that have made the same changes.
    pub fingerprint: String,
    /// The size of the patch in bytes.
    pub size: usize,
    /// `None` if it is over the limit, or was not asked for.
    #[serde(skip)]
    pub patch: Option<Bytes>,
}

/// The work in the form that a turn's result reports.
pub(super) async fn summarize(
    shell: &GitShell,
    record: &TaskRecord,
    work: &TaskWork,
) -> Result<TaskChanges, Fault> {
    let TaskDiff { base_commit, mut files, left_out, .. } = describe(shell, record, work).await?;
    let more_files = files.len().saturating_sub(FILE_LIMIT);
    files.truncate(FILE_LIMIT);
    Ok(TaskChanges { base_commit, files, more_files, left_out })
}

/// The diff without its patch. It sets both sides in the shell, so `print_patch` can follow.
pub(super) async fn describe(
    shell: &GitShell,
    record: &TaskRecord,
    work: &TaskWork,
) -> Result<TaskDiff, Fault> {
    let mut files = Vec::new();
    if !work.changes.is_empty() {
        set_side(shell, "before", &work.changes, |change| &change.before);
        set_side(shell, "after", &work.changes, |change| &change.after);
        let step = GitStep::new("diff_sides").args(["-z", "--raw", "--numstat"]);
        files = parse::file_changes(&shell.run(step).await?);
    }
    Ok(TaskDiff {
        base_commit: record.base_commit.as_ref().map(ToString::to_string),
        files,
        left_out: work.left_out(),
        fingerprint: fingerprint(&work.changes),
        ..TaskDiff::default()
    })
}

pub(super) fn fingerprint(changes: &ChangeSet) -> String {
    let sides: Vec<_> =
        changes.iter().map(|(path, change)| (path, &change.before, &change.after)).collect();
    digest(&[&serde_json::json!(sides).to_string()])
}

/// Makes the versions that `side` picks the side `name` of the next diff: `before` or `after`.
pub(super) fn set_side(
    shell: &GitShell,
    name: &str,
    changes: &ChangeSet,
    side: fn(&PathChange) -> &Option<FileVersion>,
) {
    let entries =
        changes.iter().filter_map(|(path, change)| Some(side(change).as_ref()?.index_entry(path)));
    shell.start_step(GitStep::new("set_side").arg(name).input(entries));
}
