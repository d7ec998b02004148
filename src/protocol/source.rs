//! Where a task's code comes from, when it is not the host's own workspace. The host keeps the code in
//! a cache, and the task works in a worktree of that cache.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{RepositoryUrl, digest};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "camelCase")]
pub enum CodeSource {
    /// `--from`.
    Checkout(CheckoutSource),
    /// `--repo`, `--repos`, or a task line's `repo`.
    Repository(RepositorySource),
}

/// A checkout on the controller, as it was when the task was planned.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CheckoutSource {
    /// The top of the checkout.
    pub path: String,
    /// The folder that the user named, below `path`: empty, or with a leading `/`.
    pub prefix: String,
    /// The commit that records the checkout's files and index. It is on no branch.
    pub snapshot: String,
    /// The checkout's HEAD, which is the worktree's too. `None` before the first commit.
    pub head: Option<String>,
    /// The branch on the remote that the checkout's branch tracks, or else that branch itself.
    pub branch: Option<String>,
    /// Where the checkout pushes to.
    pub url: Option<RepositoryUrl>,
    /// The name of the hosts' cache.
    pub cache: String,
    /// The snapshots of the submodules and nested repositories.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nested: Vec<String>,
    /// The remote's default branch and the latest tag, which builds and reviews refer to.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub refs: BTreeMap<String, String>,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RepositorySource {
    pub url: RepositoryUrl,
    /// A branch, a tag or a commit. The default branch, if `None`.
    #[serde(rename = "ref")]
    pub reference: Option<String>,
    #[serde(default, skip_serializing_if = "super::is_default")]
    pub refetch: Refetch,
}

/// Whether the host fetches again as the turn starts, for a spec that is stored until later.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Refetch {
    /// The turn starts from what was fetched when it was sent.
    #[default]
    Never,
    /// If the host cannot fetch, the turn starts from what it was sent, with a warning.
    IfPossible,
    /// A host that cannot fetch is refused the spec, and a later failure fails the turn.
    Always,
}

impl CodeSource {
    /// The name of the cache on a host. Tasks with the same name share their branches there.
    pub fn cache_name(&self) -> String {
        match self {
            Self::Checkout(checkout) => checkout.cache.clone(),
            Self::Repository(repository) => digest(&[&repository.url.identity()]),
        }
    }

    /// Where the task's commits are pushed. `None` for a checkout that has no remote.
    pub fn push_url(&self) -> Option<&RepositoryUrl> {
        match self {
            Self::Checkout(checkout) => checkout.url.as_ref(),
            Self::Repository(repository) => Some(&repository.url),
        }
    }

    /// What the task started from. It is not a branch if the user named a tag or a commit, and it is
    /// `None` for the default branch and for a detached HEAD.
    pub fn base(&self) -> Option<&str> {
        match self {
            Self::Checkout(checkout) => checkout.branch.as_deref(),
            Self::Repository(repository) => repository.reference.as_deref(),
        }
    }
}

impl std::fmt::Display for CodeSource {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (self, self.base()) {
            (Self::Checkout(checkout), _) => write!(f, "{}{}", checkout.path, checkout.prefix),
            (Self::Repository(repository), None) => repository.url.fmt(f),
            (Self::Repository(repository), Some(base)) => write!(f, "{}#{base}", repository.url),
        }
    }
}
