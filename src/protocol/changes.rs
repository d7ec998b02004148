//! What a task has changed in its checkout.

use serde::{Deserialize, Serialize};

/// The difference between two snapshots of a checkout.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Changes {
    /// HEAD when the task began; `None` before a repository's first commit.
    pub base_commit: Option<String>,
    pub files: Vec<FileChange>,
    /// Changed files beyond those listed.
    #[serde(skip_serializing_if = "is_zero")]
    pub more_files: usize,
    /// Untracked files and folders that were too large to snapshot; `.` if none could be taken.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unwatched: Vec<String>,
}

impl Changes {
    /// Of a checkout that has not been looked at since the turn began.
    pub fn unseen(base_commit: Option<String>) -> Self {
        Self { base_commit, unwatched: vec![".".to_owned()], ..Self::default() }
    }

    pub fn is_unseen(&self) -> bool {
        self.unwatched == ["."]
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct FileChange {
    /// From the top of the checkout.
    pub path: String,
    /// `added`, `modified`, `deleted` or `renamed`.
    pub status: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub renamed_from: Option<String>,
    /// Lines; `None` in a binary file.
    pub added: Option<u64>,
    pub removed: Option<u64>,
}

fn is_zero(n: &usize) -> bool {
    *n == 0
}
