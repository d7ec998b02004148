//! The toybox's JSON files, and the folders of the queue.

use std::io::Write;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::value::{Reply, hex};

/// One queue's folder.
pub(super) struct QueueStore(pub PathBuf);

impl QueueStore {
    pub fn file(&self, kind: &str, id: &str) -> PathBuf {
        self.0.join(kind).join(file_name(id) + ".json")
    }

    pub fn make_folders(&self) -> Reply<()> {
        let kinds = ["intents", "attempts", "outputs", "claims", "collect-cursors"];
        kinds.iter().try_for_each(|kind| make_folder(&self.0.join(kind)))
    }
}

/// The file name for an id. Different ids can have the same name.
pub(super) fn file_name(id: &str) -> String {
    let id = id.to_lowercase();
    let parts = id.split(|c: char| !c.is_ascii_alphanumeric() && !"._-".contains(c));
    let name = parts.filter(|part| !part.is_empty()).collect::<Vec<_>>().join("-");
    name.trim_matches('-').chars().take(120).collect()
}

/// A folder's entries in order; none if it cannot be read.
pub(super) fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = folder.read_dir().into_iter().flatten().flatten().collect();
    paths.sort_by_key(std::fs::DirEntry::file_name);
    paths.iter().map(std::fs::DirEntry::path).collect()
}

/// `None` if there is no such file.
pub(super) fn read(file: &Path) -> Reply<Option<Value>> {
    match std::fs::read(file) {
        Ok(bytes) => serde_json::from_slice(&bytes).map_err(|error| failure(file, error)),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(failure(file, error)),
    }
}

/// Fails if the file exists.
pub(super) fn create(file: &Path, value: &Value) -> Reply<()> {
    make_folder(file.parent().unwrap())?;
    let written = std::fs::File::create_new(file)
        .and_then(|mut file| file.write_all(format!("{value:#}\n").as_bytes()));
    written.map_err(|error| match error.kind() {
        std::io::ErrorKind::AlreadyExists => {
            format!("EEXIST: file already exists, open '{}'", file.display())
        }
        _ => failure(file, error),
    })
}

pub(super) fn replace(file: &Path, value: &Value) -> Reply<()> {
    let draft = file.with_added_extension(format!("{}.tmp", hex(8)));
    create(&draft, value)?;
    std::fs::rename(draft, file).map_err(|error| failure(file, error))
}

pub(super) fn remove(file: impl AsRef<Path>) {
    let _ = std::fs::remove_file(file);
}

fn make_folder(folder: &Path) -> Reply<()> {
    std::fs::create_dir_all(folder).map_err(|error| failure(folder, error))
}

fn failure(path: &Path, error: impl std::fmt::Display) -> String {
    format!("{}: {error}", path.display())
}
