//! The contents of `record.json`, in which a host keeps a task's work between commands. No I/O.

use serde::{Deserialize, Serialize};

use super::change::{ChangeSet, ObjectId};
use super::history::OwnCommits;
use super::path::{self, PathSet};
use crate::protocol::{Fault, FaultCode, LeftOutPaths, TaskChanges, hint};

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
    /// The task's work up to `start`; all of its work if there is no `start`.
    pub work: TaskWork,
    /// Changes since this snapshot are the task's too. A shared checkout has one only during a turn.
    /// A worktree, where nobody else works, has one between turns as well.
    pub start: Option<StartSnapshot>,
    /// The changes as the last turn reported them.
    pub summary: Option<TaskChanges>,
    /// Set if a writing turn ran without a snapshot. The task's changes can then never be known.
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
    /// Paths that were too large or unreadable for the last snapshot. The next one tries them again.
    pub too_large: PathSet,
    /// Others' untracked files that the task wrote or deleted, and of which no snapshot had a copy.
    pub unrecorded: PathSet,
    /// Submodules and nested repositories in which the task has left work.
    pub nested: PathSet,
    pub ignored: IgnoredWork,
    /// Paths that the user had ignored and that git has stopped ignoring. They are never changes.
    pub protected: PathSet,
}

/// The ignored files and folders that a task has written.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct IgnoredWork {
    /// The paths that the task created. They become changes if it stops ignoring them.
    pub made: PathSet,
    /// The files that the task wrote at or below paths that were ignored before it began.
    pub written: PathSet,
}

/// The state of a checkout from which a task's changes are measured.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct StartSnapshot {
    /// The folder with the snapshot's objects and lists. A snapshot from release 0.1.0 has none.
    pub folder: Option<String>,
    pub tree: ObjectId,
    pub head: Option<ObjectId>,
    /// The ignored paths that the task had made.
    pub own_ignored: PathSet,
    /// The untracked folders that have too many entries to scan.
    pub skipped: PathSet,
    /// The untracked files that were copied into `tree`: the task's own, and those of others.
    pub stored_own: PathSet,
    pub stored_others: PathSet,
}

impl TaskRecord {
    pub fn serialize_current(&mut self) -> Vec<u8> {
        self.format = FORMAT;
        serde_json::to_vec(self).expect("a record's keys are strings")
    }

    pub fn parse(json: &[u8]) -> Result<Self, Fault> {
        #[derive(Deserialize)]
        struct RecordHeader {
            format: u64,
        }
        if let Ok(RecordHeader { format }) = serde_json::from_slice(json)
            && format > FORMAT
        {
            let message = format!("the task's record has format {format}; we read {FORMAT}");
            return Err(Fault::new(FaultCode::NewerFormat, message));
        }
        serde_json::from_slice(json).map_err(|error| {
            let message = format!("the host's record of the task is damaged: {error}");
            Fault::new(FaultCode::Storage, message)
        })
    }

    /// Fails if a turn has written to the checkout without a snapshot.
    pub fn require_complete(&self) -> Result<(), Fault> {
        let Some(reason) = &self.unwatched_reason else { return Ok(()) };
        let message = "one of the task's turns was not watched, so its changes are not known";
        let hint = hint!["they are still in the checkout: ", GitStatusInJob];
        Err(Fault::new(FaultCode::GitFailed, message).quoting(reason).hint(hint))
    }
}

impl TaskWork {
    pub fn left_out(&self) -> LeftOutPaths {
        let ignored = self.ignored.made.iter().chain(&self.ignored.written);
        LeftOutPaths {
            unwatched: path::summarize(self.too_large.iter().chain(&self.unrecorded)),
            nested: path::summarize(&self.nested),
            ignored: path::summarize(ignored.filter(|path| !path.is_cache())),
        }
    }
}
