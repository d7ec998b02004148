//! Saves what one command learns about an sshd for later commands: the current penalty, the key
//! that worked, and whether the sshd needs the system's `ssh`.
//!
//! Each entry is a small JSON file. No entry affects trust, and losing one costs at most a failed
//! connection, so an entry that cannot be read or written is not an error.

use std::fs::{DirBuilder, File};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::time::Duration;

use dashmap::DashMap;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

const KEPT_FOR: Duration = Duration::from_secs(90 * 24 * 60 * 60);

pub trait StateEntry: Default + Serialize + DeserializeOwned {
    /// The prefix of the entry's file name.
    const KIND: &str;
}

pub struct SshdStateStore {
    folder: Option<PathBuf>,
    /// The entries that could not be written to a file, keyed by file name.
    unsaved: DashMap<String, String>,
    pruning: Once,
}

impl SshdStateStore {
    pub fn new(folder: Option<PathBuf>) -> Self {
        Self { folder, unsaved: DashMap::new(), pruning: Once::new() }
    }

    pub fn read<T: StateEntry>(&self, id: &str) -> T {
        let name = file_name::<T>(id);
        let from_file = || {
            let file = File::open(self.folder.as_ref()?.join(&name)).ok()?;
            let _ = file.lock_shared();
            io::read_to_string(file).ok()
        };
        let text = self.unsaved.get(&name).map(|text| text.clone()).or_else(from_file);
        parse(&text.unwrap_or_default())
    }

    /// Changes an entry under a lock that other commands respect.
    pub fn update<T: StateEntry, R>(&self, id: &str, change: impl FnOnce(&mut T) -> R) -> R {
        let unsaved = self.unsaved.entry(file_name::<T>(id));
        let mut text = String::new();
        let file = match &unsaved {
            dashmap::Entry::Occupied(entry) => {
                text.clone_from(entry.get());
                None
            }
            dashmap::Entry::Vacant(entry) => self.open(entry.key(), &mut text),
        };
        let mut value = parse(&text);
        let result = change(&mut value);
        let text = serde_json::to_string(&value).expect("an entry has only text keys");
        let save =
            |file: File| file.set_len(0).and_then(|()| file.write_all_at(text.as_bytes(), 0));
        if file.is_none_or(|file| save(file).is_err()) {
            unsaved.insert(text);
        }
        result
    }

    /// Locks the file, and reads it into `text`.
    fn open(&self, name: &str, text: &mut String) -> Option<File> {
        let folder = self.folder.as_ref()?;
        self.pruning.call_once(|| prune(folder));
        DirBuilder::new().recursive(true).mode(0o700).create(folder).ok()?;
        let mut options = File::options();
        let mut file = options.read(true).write(true).create(true).open(folder.join(name)).ok()?;
        let _ = file.lock();
        let _ = file.read_to_string(text);
        Some(file)
    }
}

fn file_name<T: StateEntry>(id: &str) -> String {
    format!("{}-{}.json", T::KIND, data_encoding::HEXLOWER.encode(&Sha256::digest(id)[..16]))
}

fn parse<T: StateEntry>(text: &str) -> T {
    serde_json::from_str(text).unwrap_or_default()
}

fn prune(folder: &Path) {
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let modified = entry.metadata().and_then(|file| file.modified());
        if modified.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > KEPT_FOR)) {
            let _ = std::fs::remove_file(entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl StateEntry for u32 {
        const KIND: &str = "count";
    }

    #[test]
    fn commands_share_entries_and_a_damaged_or_unwritable_one_is_no_error() {
        let folder = tempfile::tempdir().unwrap();
        let state_store = || SshdStateStore::new(Some(folder.path().into()));
        let add_one =
            |state_store: &SshdStateStore| state_store.update("a", |count: &mut u32| *count += 1);
        std::fs::write(folder.path().join(file_name::<u32>("a")), b"\xff{").unwrap();
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..25).for_each(|_| add_one(&state_store())));
            }
        });
        assert_eq!([state_store().read::<u32>("a"), state_store().read("b")], [100, 0]);

        let unwritable = SshdStateStore::new(Some("/dev/null/state".into()));
        add_one(&unwritable);
        add_one(&unwritable);
        assert_eq!(unwritable.read::<u32>("a"), 2);
    }
}
