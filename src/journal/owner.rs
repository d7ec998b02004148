//! Tells whether the command that planned a turn is still there to start it.

use std::fs::{File, TryLockError};

use tempfile::NamedTempFile;

use super::Journal;
use crate::protocol::Fault;

/// A locked file, which goes when this is dropped and is unlocked if the process dies.
#[derive(Debug)]
pub struct Owner(NamedTempFile);

impl Owner {
    pub fn name(&self) -> String {
        self.0.path().file_name().unwrap_or_default().to_string_lossy().into_owned()
    }
}

impl Journal {
    pub fn new_owner(&self) -> Result<Owner, Fault> {
        let make = || {
            let file = tempfile::Builder::new()
                .prefix("owner-")
                .rand_bytes(12)
                .tempfile_in(self.folder())?;
            file.as_file().lock().map(|()| Owner(file))
        };
        make().map_err(|error| Fault::storage(self.folder(), error))
    }

    pub fn is_alive(&self, owner: &str) -> bool {
        let path = self.folder().join(owner);
        let Ok(file) = File::open(&path) else { return false };
        let alive = matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock));
        if !alive {
            let _ = std::fs::remove_file(&path);
        }
        alive
    }
}
