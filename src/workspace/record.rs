//! The contents of `record.json`, in which a host keeps a task's work between commands. No I/O.

use serde::{Deserialize, Serialize};

use super::change::{ChangeSet, ObjectId};
use super::history::OwnCommits;
use super::path::{self, PathSet};
use crate::protocol::{Changes, Code, Fault, LeftOut};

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

/// The ignored files and folders that a task has written.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct IgnoredWork {
    /// Those that it has made. They become changes if it stops ignoring them.
    pub made: PathSet,
    /// The files that it has written in what was ignored before it.
    pub written: PathSet,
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

impl TaskRecord {
    pub fn serialize_current(&mut self) -> Vec<u8> {
        self.format = FORMAT;
        serde_json::to_vec(self).expect("a record's keys are strings")
    }

    pub fn parse(json: &[u8]) -> Result<Self, Fault> {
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
