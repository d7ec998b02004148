//! Where a task's code comes from, when it is not the host's own workspace. The host keeps the code in
//! a cache, and the task works in a worktree of that cache.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::digest;
use super::repository_url::RepositoryUrl;

const URL_FORMS: &str = "a repository is a git URL, an absolute path, or owner/name on GitHub";

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "camelCase")]
#[expect(clippy::large_enum_variant, reason = "the tasks of a job share one behind an `Arc`")]
pub enum CodeSource {
    /// `--from`.
    Checkout(CheckoutSource),
    /// `--repo`, `--repos`, or a task line's `repo`.
    Repository(RepositorySource),
}

/// A checkout on the controller, as it was when the task was planned.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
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
    /// The commits whose parents are not sent, in a shallow or partial clone.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shallow: Vec<String>,
    /// A few commits of the history, by which a host recognizes its own clone of the repository.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub landmarks: Vec<String>,
    /// The folders on the controller that have the content of LFS files.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lfs_folders: Vec<String>,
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
            Self::Repository(repository) => repository.cache_name(),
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
        match self {
            Self::Checkout(checkout) => write!(f, "{}{}", checkout.path, checkout.prefix),
            Self::Repository(repository) => repository.fmt(f),
        }
    }
}

impl RepositorySource {
    /// Parses `URL[#REF]`, where `owner/name` stands for a repository on GitHub. The error never
    /// repeats the text, which may have a password.
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let (url, reference) = text.trim().split_once('#').unwrap_or((text.trim(), ""));
        let is_name = |name: &str| {
            !name.is_empty()
                && name
                    .chars()
                    .all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
        };
        let url = match url.split('/').collect::<Vec<_>>()[..] {
            _ if url.starts_with(['.', '~']) => {
                return Err("a relative path names no repository; --from sends a local checkout");
            }
            _ if url.starts_with('-') || url.contains(char::is_control) => return Err(URL_FORMS),
            ["", _, ..] => url.to_owned(),
            _ if url.contains(char::is_whitespace) || url.contains('?') => return Err(URL_FORMS),
            // The `#` was in a password.
            [_, "", server] if !reference.is_empty() && server.contains(':') => {
                return Err("write a # in a password as %23");
            }
            [first, ..] if first.contains(':') => url.to_owned(),
            [owner, name] if is_name(owner) && is_name(name) => {
                format!("https://github.com/{owner}/{}.git", name.trim_end_matches(".git"))
            }
            [server, _, _, ..] if server.contains('.') => format!("https://{url}"),
            _ => return Err(URL_FORMS),
        };
        let source =
            Self { url: RepositoryUrl::new(&url), reference: None, refetch: Refetch::Never };
        if reference.is_empty() { Ok(source) } else { source.at(reference) }
    }

    /// The same repository at a branch, a tag or a commit.
    fn at(self, reference: &str) -> Result<Self, &'static str> {
        let is_odd = |letter: char| letter.is_whitespace() || "~^:?*[\\".contains(letter);
        if reference.is_empty() || reference.starts_with(['-', '+']) || reference.contains(is_odd) {
            return Err("a repository's base is the name of a branch or a tag, or a commit's id");
        }
        Ok(Self { reference: Some(reference.to_owned()), ..self })
    }

    /// The same repository, at the value of `--base` if it names no ref of its own.
    pub fn or_at(self, base: Option<&str>) -> Result<Self, &'static str> {
        match base.filter(|_| self.reference.is_none()) {
            Some(base) => self.at(base.strip_prefix("origin/").unwrap_or(base)),
            None => Ok(self),
        }
    }

    pub fn cache_name(&self) -> String {
        digest(&[&self.url.identity()])
    }
}

impl std::fmt::Display for RepositorySource {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.reference {
            Some(reference) => write!(f, "{}#{reference}", self.url),
            None => self.url.fmt(f),
        }
    }
}
