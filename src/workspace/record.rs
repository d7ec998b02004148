//! What a host keeps of a task between commands. `sh/task.sh` lists the files.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::change::{self, ChangeSet, ObjectId};
use super::git_shell::{GitShell, GitStep};
use super::history::OwnCommits;
use super::left_out::IgnoredWork;
use super::legacy::LegacyTask;
use super::parse;
use super::path::{self, PathSet};
use crate::protocol::{Changes, Code, Fault, LeftOut, digest};

/// The version of `record.json`. Release 0.1.0, which had no such file, counts as 1.
const FORMAT: u64 = 2;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct TaskRecord {
    format: u64,
    /// The top of the task's checkout.
    pub top: Option<String>,
    /// HEAD when the task began.
    pub base_commit: Option<ObjectId>,
    /// What the task had done when `start` was taken, or else all that it has done.
    pub work: TaskWork,
    /// What has changed since this snapshot is the task's too. A shared checkout has one only during
    /// a turn. A worktree, where nobody else works, has one between turns as well.
    pub start: Option<StartSnapshot>,
    /// The changes as the last turn reported them.
    pub summary: Option<Changes>,
    /// Why a turn that could write was not watched. The task's changes can then never be known.
    #[serde(rename = "gap")]
    pub unwatched_reason: Option<String>,
}

/// All that a task has done to its checkout.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct TaskWork {
    pub changes: ChangeSet,
    /// The commits that were made in the checkout while it was the task's.
    pub commits: OwnCommits,
    /// The untracked files that the task has made.
    pub untracked: PathSet,
    /// What the last snapshot could not hold. It counts as a change once it is small enough.
    pub too_large: PathSet,
    /// Others' untracked files that the task has written or deleted, of which we had no copy.
    pub unrecorded: PathSet,
    /// Submodules and other repositories that have work of the task's inside.
    pub nested: PathSet,
    pub ignored: IgnoredWork,
    /// What the user had ignored and git no longer does. It never becomes a change.
    pub protected: PathSet,
}

/// A checkout at one moment.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct StartSnapshot {
    /// The folder with its objects and lists. One of release 0.1.0 has none.
    pub folder: Option<String>,
    pub tree: ObjectId,
    pub head: Option<ObjectId>,
    /// The ignored paths that the task had made.
    pub own_ignored: PathSet,
    /// The untracked folders that are not looked into.
    pub skipped: PathSet,
    /// The untracked files that are in the tree, by who made them.
    pub stored_own: PathSet,
    pub stored_others: PathSet,
}

/// A commit that `job commit` made.
#[derive(Clone, Debug)]
pub(super) struct TaskCommit {
    pub id: ObjectId,
    /// The commits of others that it rests on.
    pub bases: Vec<ObjectId>,
}

/// A task's folder on the host, as it was read.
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
    /// What release 0.1.0 has written, until it is taken into `record`.
    pub legacy: Option<LegacyTask>,
    /// The blobs that the task's folder holds.
    kept: BTreeSet<ObjectId>,
}

/// The name of a task's folder on its host.
pub(super) fn task_name(checkout_id: &str) -> String {
    digest(&[checkout_id])
}

impl GitShell {
    /// Makes the later steps concern the task with this name.
    pub fn use_task(&self, name: &str) {
        self.set("task", name);
        self.load("task=$state/tasks/$task");
    }
}

impl StoredTask {
    pub async fn read(shell: &GitShell) -> Result<Self, Fault> {
        let files = shell.run(GitStep::new("read_task")).await?;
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
            kept: change::blobs(&record.work.changes).cloned().collect(),
            record,
        })
    }

    /// The task's checkout, if the host has it on record.
    pub fn top(&self) -> Option<&str> {
        self.worktree.as_deref().or(self.record.top.as_deref())
    }

    /// Replaces the record whole. The scratch folder must have the blobs of any new changes.
    pub async fn save(&mut self, shell: &GitShell) -> Result<(), Fault> {
        self.record.format = FORMAT;
        let json = serde_json::to_vec(&self.record).expect("a record's keys are strings");
        let blobs: BTreeSet<_> = change::blobs(&self.record.work.changes).cloned().collect();
        let step = GitStep::new("save_record").arg(json).input(blobs.difference(&self.kept));
        shell.run(step).await?;
        self.kept.extend(blobs);
        self.has_begun = true;
        Ok(())
    }
}

impl TaskRecord {
    fn parse(json: &[u8]) -> Result<Self, Fault> {
        #[derive(Deserialize)]
        struct Header {
            format: u64,
        }
        if let Ok(Header { format }) = serde_json::from_slice(json)
            && format > FORMAT
        {
            let message = format!("the task's record has format {format}; we read {FORMAT}");
            return Err(Fault::new(Code::NewerFormat, message));
        }
        serde_json::from_slice(json).map_err(|error| {
            Fault::new(Code::Storage, format!("the host's record of the task is damaged: {error}"))
        })
    }

    /// Fails if a turn has written to the checkout unwatched.
    pub fn require_complete(&self) -> Result<(), Fault> {
        let Some(unwatched_reason) = &self.unwatched_reason else { return Ok(()) };
        let message = "one of the task's turns was not watched, so its changes are not known";
        Err(Fault::new(Code::GitFailed, message)
            .quoting(unwatched_reason)
            .hint("they are still in the checkout: `codex-fleet exec --job JOB -- git status`"))
    }
}

impl TaskWork {
    pub fn left_out(&self) -> LeftOut {
        let ignored = self.ignored.made.iter().chain(&self.ignored.written);
        LeftOut {
            unwatched: path::summarize(self.too_large.iter().chain(&self.unrecorded)),
            nested: path::summarize(&self.nested),
            ignored: path::summarize(ignored.filter(|path| !path.is_cache())),
        }
    }
}

impl TaskCommit {
    /// Release 0.1.0 wrote `--empty` for no base, and more words after it.
    fn parse(line: &[u8]) -> Option<Self> {
        let mut ids = line.split(|byte| *byte == b' ').map(|word| ObjectId::parse(word).ok());
        Some(Self { id: ids.next()??, bases: ids.flatten().collect() })
    }
}
