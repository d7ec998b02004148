//! Reads and writes the queue's JSON records, with one folder for each kind. A record is always
//! found by its kind and name, never by a path that another record holds.

use std::cell::OnceCell;
use std::io::{self, ErrorKind};
use std::path::PathBuf;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::protocol::Fault;
use crate::protocol::deferred::QueueMode;
use crate::toybox::workspace_files::{IfMissing, NoFollowFolder, none_if_missing, storage_fault};

#[derive(Clone, Copy, strum::EnumCount, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub(super) enum RecordKind {
    Intents,
    Attempts,
    Outputs,
    Claims,
    #[strum(serialize = "collect-cursors")]
    Cursors,
    /// Marker files of our own, which codex-toys ignores.
    #[strum(serialize = ".fleet")]
    Markers,
}

/// Caches open folders, which can be deleted at any time, so create a new one for each operation.
pub(super) struct QueueFiles {
    workspace: PathBuf,
    mode: QueueMode,
    folders: [OnceCell<NoFollowFolder>; <RecordKind as strum::EnumCount>::COUNT],
}

impl QueueFiles {
    pub fn new(workspace: &str, mode: QueueMode) -> Self {
        Self { workspace: workspace.into(), mode, folders: Default::default() }
    }

    pub fn path(&self, kind: RecordKind, name: &str) -> PathBuf {
        self.folder(kind).join(file(name))
    }

    pub fn names(&self, kind: RecordKind) -> Result<Vec<String>, Fault> {
        let files = self.open(kind, IfMissing::Fail).and_then(NoFollowFolder::names);
        let files = none_if_missing(&self.folder(kind), files)?.unwrap_or_default();
        Ok(files.iter().filter_map(|file| file.strip_suffix(".json")).map(str::to_owned).collect())
    }

    pub fn read<T: DeserializeOwned>(
        &self,
        kind: RecordKind,
        name: &str,
    ) -> Result<Option<T>, Fault> {
        let read = self.open(kind, IfMissing::Fail).and_then(|folder| folder.read(&file(name)));
        read.map(Some).or_else(|error| none_if_missing(&self.path(kind, name), Err(error)))
    }

    pub fn replace(
        &self,
        kind: RecordKind,
        name: &str,
        record: &impl Serialize,
    ) -> Result<(), Fault> {
        let written = self
            .open(kind, IfMissing::Create)
            .and_then(|folder| folder.replace(&file(name), record));
        written.map_err(|error| storage_fault(&self.path(kind, name), &error))
    }

    /// Returns false if the record already exists.
    pub fn create(
        &self,
        kind: RecordKind,
        name: &str,
        record: &impl Serialize,
    ) -> Result<bool, Fault> {
        match self
            .open(kind, IfMissing::Create)
            .and_then(|folder| folder.create(&file(name), record))
        {
            Ok(()) => Ok(true),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            Err(error) => Err(storage_fault(&self.path(kind, name), &error)),
        }
    }

    pub fn remove(&self, kind: RecordKind, name: &str) -> Result<(), Fault> {
        let removed =
            self.open(kind, IfMissing::Fail).and_then(|folder| folder.remove(&file(name)));
        none_if_missing(&self.path(kind, name), removed).map(drop)
    }

    fn folder(&self, kind: RecordKind) -> PathBuf {
        self.workspace
            .join(format!(".codex/workspace/{}/deferred", self.mode))
            .join(<&str>::from(kind))
    }

    fn open(&self, kind: RecordKind, missing: IfMissing) -> io::Result<&NoFollowFolder> {
        let slot = &self.folders[kind as usize];
        if let Some(folder) = slot.get() {
            return Ok(folder);
        }
        let folder =
            NoFollowFolder::open(&self.workspace, self.mode, &["deferred", kind.into()], missing)?;
        Ok(slot.get_or_init(|| folder))
    }
}

fn file(name: &str) -> String {
    format!("{name}.json")
}
