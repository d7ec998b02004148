//! Changes as git objects: for each path, its version before and after. No I/O.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString};

use super::path::RepoPath;
use crate::protocol::{Fault, FaultCode};

/// The id of a git object. It is hexadecimal, so it can never be taken for an option.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct ObjectId(String);

/// It is displayed and parsed as git's octal mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumString)]
#[serde(rename_all = "kebab-case")]
pub(super) enum FileMode {
    #[strum(serialize = "100644")]
    File,
    #[strum(serialize = "100755")]
    Executable,
    #[strum(serialize = "120000")]
    Link,
    #[strum(serialize = "160000")]
    Submodule,
}

/// What git stores for one path.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct FileVersion {
    pub mode: FileMode,
    pub id: ObjectId,
}

/// The clean and smudge filter that makes a file's content differ from its blob.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum GitFilter {
    Lfs,
    Other,
}

/// The change to one path. `None` means that the path does not exist on that side.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct PathChange {
    pub before: Option<FileVersion>,
    pub after: Option<FileVersion>,
    /// The versions that the task's earlier turns left. The user may have committed any of them.
    #[serde(default, rename = "earlier", skip_serializing_if = "Vec::is_empty")]
    pub intermediate: Vec<FileVersion>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub filter: Option<GitFilter>,
}

pub(super) type ChangeSet = BTreeMap<RepoPath, PathChange>;

/// The versions of some paths in a tree, an index or a working folder.
pub(super) type VersionMap = BTreeMap<RepoPath, FileVersion>;

impl ObjectId {
    pub fn parse(bytes: &[u8]) -> Result<Self, Fault> {
        Self::try_from(String::from_utf8_lossy(bytes.trim_ascii()).into_owned())
    }

    /// `None` if the text is blank.
    pub fn parse_optional(bytes: &[u8]) -> Result<Option<Self>, Fault> {
        (!bytes.trim_ascii().is_empty()).then(|| Self::parse(bytes)).transpose()
    }

    /// Reads ids that spaces or newlines separate.
    pub fn parse_all(bytes: &[u8]) -> Result<Vec<Self>, Fault> {
        let words = bytes.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
        words.map(Self::parse).collect()
    }

    /// The id as a step's argument, or the empty string for `None`.
    pub fn or_empty(id: Option<&Self>) -> &str {
        id.map_or("", |id| &id.0)
    }
}

impl TryFrom<String> for ObjectId {
    type Error = Fault;

    fn try_from(text: String) -> Result<Self, Fault> {
        let is_id =
            matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        let invalid = || Fault::new(FaultCode::BadReply, "the host gave an invalid git object id");
        is_id.then_some(Self(text)).ok_or_else(invalid)
    }
}

impl AsRef<[u8]> for ObjectId {
    fn as_ref(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

impl std::fmt::Display for ObjectId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl FileMode {
    pub fn is_file(self) -> bool {
        matches!(self, Self::File | Self::Executable)
    }
}

impl FileVersion {
    /// A record for `git update-index --index-info` that sets the path to this version.
    pub fn index_entry(&self, path: &RepoPath) -> Vec<u8> {
        [format!("{} {}\t", self.mode, self.id).as_bytes(), path.as_ref()].concat()
    }
}

impl PathChange {
    pub fn new(before: Option<FileVersion>, after: Option<FileVersion>) -> Self {
        Self { before, after, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.before == self.after
    }

    pub fn reversed(&self) -> Self {
        Self::new(self.after.clone(), self.before.clone())
    }

    pub fn versions(&self) -> impl Iterator<Item = &FileVersion> {
        self.before.iter().chain(&self.after)
    }

    pub fn is_of_submodule(&self) -> bool {
        self.versions().any(|version| version.mode == FileMode::Submodule)
    }
}

/// Records for `git update-index --index-info` that make these changes. Removals come first, so that
/// a file can take the place of a folder.
pub(super) fn index_entries(changes: &ChangeSet) -> Vec<Vec<u8>> {
    let removed = changes.iter().filter(|(_, change)| change.after.is_none());
    let removals = removed.filter_map(|(path, change)| {
        Some([format!("0 {}\t", change.before.as_ref()?.id).as_bytes(), path.as_ref()].concat())
    });
    let additions =
        changes.iter().filter_map(|(path, change)| Some(change.after.as_ref()?.index_entry(path)));
    removals.chain(additions).collect()
}

/// The blobs that the changes name. A submodule's commit is in another repository.
pub(super) fn blobs(changes: &ChangeSet) -> impl Iterator<Item = &ObjectId> {
    let versions = changes.values().flat_map(PathChange::versions);
    versions.filter(|version| version.mode != FileMode::Submodule).map(|version| &version.id)
}
