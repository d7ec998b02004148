//! What a task has changed in its checkout.

use serde::{Deserialize, Serialize};

/// The difference between two snapshots of a checkout.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct TaskChanges {
    /// HEAD when the task began; `None` before a repository's first commit.
    pub base_commit: Option<String>,
    pub files: Vec<FileChange>,
    /// Changed files beyond those listed.
    #[serde(skip_serializing_if = "super::is_default")]
    pub more_files: usize,
    #[serde(flatten)]
    pub left_out: LeftOutPaths,
}

/// The paths where a task has work, or may have, that is not among its changed files.
#[serde_with::apply(Vec => #[serde(skip_serializing_if = "Vec::is_empty")])]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct LeftOutPaths {
    /// Untracked files and folders that were too large to snapshot; `.` if none could be taken.
    pub unwatched: Vec<String>,
    /// Submodules and other repositories with work inside.
    pub nested: Vec<String>,
    /// Ignored files and folders that the task has written, other than dependencies and caches.
    pub ignored: Vec<String>,
}

impl TaskChanges {
    /// The changes of a checkout that has not been measured since the turn began.
    pub fn unmeasured(base_commit: Option<String>) -> Self {
        let left_out = LeftOutPaths { unwatched: vec![".".to_owned()], ..LeftOutPaths::default() };
        Self { base_commit, left_out, ..Self::default() }
    }

    pub fn is_unmeasured(&self) -> bool {
        self.left_out.unwatched == ["."]
    }
}

impl LeftOutPaths {
    pub fn is_empty(&self) -> bool {
        self.kinds().next().is_none()
    }

    /// Each list that has paths, with the reason why they are left out.
    pub fn kinds(&self) -> impl Iterator<Item = (&'static str, &[String])> {
        let kinds = [
            ("too large to watch", &self.unwatched[..]),
            ("work inside a nested repository", &self.nested[..]),
            ("ignored files written", &self.ignored[..]),
        ];
        kinds.into_iter().filter(|(_, paths)| !paths.is_empty())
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
    /// The number of lines, or `None` for a binary file.
    pub added: Option<u64>,
    pub removed: Option<u64>,
}
