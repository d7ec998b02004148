//! The queue's records, each kind on its shelf. No path that a record holds is believed.

use std::cell::OnceCell;
use std::io::{self, ErrorKind};
use std::path::PathBuf;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::protocol::Fault;
use crate::protocol::deferred::Mode;
use crate::toybox::local::{Folder, Missing, explain, found};

#[derive(Clone, Copy, strum::EnumCount, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub(super) enum Shelf {
    Intents,
    Attempts,
    Outputs,
    Claims,
    #[strum(serialize = "collect-cursors")]
    Cursors,
    /// Our own, which codex-toys does not know.
    #[strum(serialize = ".fleet")]
    Markers,
}

/// Keeps the folders that it has opened, so make a new one for each piece of work.
pub(super) struct Files {
    workspace: PathBuf,
    mode: Mode,
    shelves: [OnceCell<Folder>; <Shelf as strum::EnumCount>::COUNT],
}

impl Files {
    pub fn new(workspace: &str, mode: Mode) -> Self {
        Self { workspace: workspace.into(), mode, shelves: Default::default() }
    }

    pub fn path(&self, shelf: Shelf, name: &str) -> PathBuf {
        self.folder(shelf).join(file(name))
    }

    /// The names of the records on a shelf.
    pub fn names(&self, shelf: Shelf) -> Result<Vec<String>, Fault> {
        let files =
            found(&self.folder(shelf), self.open(shelf, Missing::Fail).and_then(Folder::names))?;
        Ok(files
            .iter()
            .flatten()
            .filter_map(|file| file.strip_suffix(".json"))
            .map(str::to_owned)
            .collect())
    }

    pub fn read<T: DeserializeOwned>(&self, shelf: Shelf, name: &str) -> Result<Option<T>, Fault> {
        let read = self.open(shelf, Missing::Fail).and_then(|folder| folder.read(&file(name)));
        read.map(Some).or_else(|error| found(&self.path(shelf, name), Err(error)))
    }

    pub fn replace(&self, shelf: Shelf, name: &str, record: &impl Serialize) -> Result<(), Fault> {
        let written =
            self.open(shelf, Missing::Make).and_then(|folder| folder.replace(&file(name), record));
        written.map_err(|error| explain(&self.path(shelf, name), &error))
    }

    /// False if the record exists.
    pub fn create(&self, shelf: Shelf, name: &str, record: &impl Serialize) -> Result<bool, Fault> {
        match self.open(shelf, Missing::Make).and_then(|folder| folder.create(&file(name), record))
        {
            Ok(()) => Ok(true),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            Err(error) => Err(explain(&self.path(shelf, name), &error)),
        }
    }

    pub fn remove(&self, shelf: Shelf, name: &str) -> Result<(), Fault> {
        let removed = self.open(shelf, Missing::Fail).and_then(|folder| folder.remove(&file(name)));
        found(&self.path(shelf, name), removed).map(drop)
    }

    fn folder(&self, shelf: Shelf) -> PathBuf {
        self.workspace
            .join(format!(".codex/workspace/{}/deferred", self.mode))
            .join(<&str>::from(shelf))
    }

    fn open(&self, shelf: Shelf, missing: Missing) -> io::Result<&Folder> {
        let slot = &self.shelves[shelf as usize];
        if let Some(folder) = slot.get() {
            return Ok(folder);
        }
        let folder =
            Folder::open(&self.workspace, self.mode, &["deferred", shelf.into()], missing)?;
        Ok(slot.get_or_init(|| folder))
    }
}

fn file(name: &str) -> String {
    format!("{name}.json")
}
