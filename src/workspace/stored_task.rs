//! Reads and writes a task's folder on its host, whose files `sh/task.sh` lists.

use std::collections::BTreeSet;

use super::change::{self, ObjectId};
use super::git_shell::{GitShell, GitStep};
use super::legacy::LegacyTask;
use super::parse;
use super::record::TaskRecord;
use crate::protocol::{CheckoutId, Fault, digest};

/// A commit that `job commit` made.
#[derive(Clone, Debug)]
pub(super) struct TaskCommit {
    pub id: ObjectId,
    /// The latest commits of others among its ancestors.
    pub bases: Vec<ObjectId>,
}

/// The contents of a task's folder, in memory.
#[derive(Clone)]
pub(super) struct StoredTask {
    pub record: TaskRecord,
    /// Whether any turn has begun to watch the checkout.
    pub has_begun: bool,
    pub worktree: Option<String>,
    /// The checkout that the worktree was made from.
    pub source: Option<String>,
    /// The oldest first.
    pub commits: Vec<TaskCommit>,
    /// The files of release 0.1.0, until they are imported into `record`.
    pub legacy: Option<LegacyTask>,
    /// The blobs that are already stored in the task's folder.
    kept_blobs: BTreeSet<ObjectId>,
}

/// The name of a task's folder on its host.
pub(super) fn task_name(checkout_id: &CheckoutId) -> String {
    digest(&[checkout_id])
}

impl GitShell {
    /// Points later steps at the folder of the task with this name.
    pub fn use_task(&self, name: &str) {
        self.set("task", name);
        self.load("task=$state/tasks/$task");
    }
}

impl StoredTask {
    pub async fn read(shell: &GitShell) -> Result<Self, Fault> {
        let files = shell.run("read_task").await?;
        let [json, worktree, commits, legacy_commit, legacy] = parse::split(&files);
        let record = (!json.is_empty()).then(|| TaskRecord::parse(json)).transpose()?;
        let legacy = LegacyTask::parse(legacy, record.is_some())?;
        let worktree = parse::text(worktree);
        let mut worktree = worktree.lines().map(str::to_owned);
        let commits = [legacy_commit, commits].concat();
        let commits = commits.split(|byte| *byte == b'\n').filter_map(TaskCommit::parse).collect();
        let has_begun = record.is_some() || legacy.is_some();
        let mut record = record.unwrap_or_default();
        if legacy.is_some() {
            record.start = None;
            record.summary = None;
        }
        Ok(Self {
            has_begun,
            worktree: worktree.next(),
            source: worktree.next(),
            commits,
            legacy,
            kept_blobs: change::blobs(&record.work.changes).cloned().collect(),
            record,
        })
    }

    /// The top of the task's checkout, if the host has recorded it.
    pub fn top(&self) -> Option<&str> {
        self.worktree.as_deref().or(self.record.top.as_deref())
    }

    /// Replaces the record atomically. The scratch folder must have the blobs of any new changes.
    pub async fn save(&mut self, shell: &GitShell) -> Result<(), Fault> {
        let json = self.record.serialize_current();
        let blobs: BTreeSet<_> = change::blobs(&self.record.work.changes).cloned().collect();
        let step = GitStep::new("save_record").arg(json).input(blobs.difference(&self.kept_blobs));
        shell.run(step).await?;
        self.kept_blobs.extend(blobs);
        self.has_begun = true;
        Ok(())
    }
}

impl TaskCommit {
    /// Skips words that are not ids. Release 0.1.0 wrote some, such as `--empty` for no base.
    fn parse(line: &[u8]) -> Option<Self> {
        let mut ids = line.split(|byte| *byte == b' ').map(|word| ObjectId::parse(word).ok());
        Some(Self { id: ids.next()??, bases: ids.flatten().collect() })
    }
}
