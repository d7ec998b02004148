//! The branches that hold a task's changes, on its host and on a remote, as the journal notes them.

use serde::{Deserialize, Serialize};

use crate::protocol::RepositoryUrl;

/// What the last `job commit` has made on the task's host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CommittedBranch {
    pub name: String,
    pub commit: String,
    /// Equal for two tasks that have committed the same changes.
    pub fingerprint: String,
    /// The remote of the host's checkout. It is the host's word, and so is not trusted.
    pub remote: Option<RepositoryUrl>,
    /// The names that the remote may have for the branch on which the task began.
    pub bases: Vec<String>,
}

/// Where `job push` has put the task's branch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PushedBranch {
    pub remote: RepositoryUrl,
    pub name: String,
    /// The remote's branch on which it rests.
    pub base: String,
    pub pull_request: Option<u64>,
}
