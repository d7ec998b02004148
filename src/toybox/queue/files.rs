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

/// The folder of one kind of record. It stays open and can be deleted, so make one per operation.
pub(super) struct QueueFolder {
    workspace: PathBuf,
    mode: QueueMode,
    kind: &'static str,
    opened: OnceCell<NoFollowFolder>,
}

impl QueueFolder {
    pub fn new(workspace: &str, mode: QueueMode, kind: &'static str) -> Self {
        Self { workspace: workspace.into(), mode, kind, opened: OnceCell::new() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder().join(file(name))
    }

    pub fn names(&self) -> Result<Vec<String>, Fault> {
        let files = self.open(IfMissing::Fail).and_then(NoFollowFolder::names);
        let files = none_if_missing(&self.folder(), files)?.unwrap_or_default();
        Ok(files.iter().filter_map(|file| file.strip_suffix(".json")).map(str::to_owned).collect())
    }

    /// Reads no further than the first record's name.
    pub fn is_empty(&self) -> Result<bool, Fault> {
        let found = self.open(IfMissing::Fail).and_then(|folder| folder.has_name_ending(".json"));
        Ok(none_if_missing(&self.folder(), found)? != Some(true))
    }

    pub fn read<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Fault> {
        let read = self.open(IfMissing::Fail).and_then(|folder| folder.read(&file(name)));
        read.map(Some).or_else(|error| none_if_missing(&self.path(name), Err(error)))
    }

    pub fn replace(&self, name: &str, record: &impl Serialize) -> Result<(), Fault> {
        let written =
            self.open(IfMissing::Create).and_then(|folder| folder.replace(&file(name), record));
        written.map_err(|error| storage_fault(&self.path(name), &error))
    }

    /// Returns false if the record already exists.
    pub fn create(&self, name: &str, record: &impl Serialize) -> Result<bool, Fault> {
        match self.open(IfMissing::Create).and_then(|folder| folder.create(&file(name), record)) {
            Ok(()) => Ok(true),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            Err(error) => Err(storage_fault(&self.path(name), &error)),
        }
    }

    pub fn remove(&self, name: &str) -> Result<(), Fault> {
        let removed = self.open(IfMissing::Fail).and_then(|folder| folder.remove(&file(name)));
        none_if_missing(&self.path(name), removed).map(drop)
    }

    fn folder(&self) -> PathBuf {
        self.workspace.join(format!(".codex/workspace/{}/deferred/{}", self.mode, self.kind))
    }

    fn open(&self, missing: IfMissing) -> io::Result<&NoFollowFolder> {
        if let Some(folder) = self.opened.get() {
            return Ok(folder);
        }
        let below = ["deferred", self.kind];
        let folder = NoFollowFolder::open(&self.workspace, self.mode, &below, missing)?;
        Ok(self.opened.get_or_init(|| folder))
    }
}

fn file(name: &str) -> String {
    format!("{name}.json")
}
