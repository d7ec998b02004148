//! A folder of JSON files in the account's state, where no sandboxed turn can write.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::owner::entries;
use crate::protocol::{Fault, rpc};
use crate::toybox::workspace_files::none_if_missing;

/// The folder is created when its first file is written.
pub(super) struct StateFolder(pub PathBuf);

impl StateFolder {
    pub fn names(&self) -> Result<Vec<String>, Fault> {
        let name =
            |path: &Path| Some(path.file_name()?.to_str()?.strip_suffix(".json")?.to_owned());
        Ok(entries(&self.0)?.iter().filter_map(|path| name(path)).collect())
    }

    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Fault> {
        let path = self.path(name);
        let Some(bytes) = none_if_missing(&path, fs::read(&path))? else { return Ok(None) };
        serde_json::from_slice(&bytes)
            .map_err(|error| Fault::storage(&path, format!("the file is damaged: {error}")))
    }

    pub fn put(&self, name: &str, record: &impl Serialize) -> Result<(), Fault> {
        let path = self.path(name);
        crate::atomic::replace(&path, &rpc::line(record))
            .map_err(|error| Fault::storage(&path, error))
    }

    pub fn remove(&self, name: &str) -> Result<(), Fault> {
        let path = self.path(name);
        match fs::remove_file(&path) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(Fault::storage(&path, error)),
            _ => Ok(()),
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.join(format!("{name}.json"))
    }
}
