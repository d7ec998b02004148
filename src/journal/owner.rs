//! Tells whether the command that planned a turn is still there to start it.

use std::fs::{File, TryLockError};

use tempfile::NamedTempFile;

use super::{Journal, Turn};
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

    /// Whether the command that was to start the turn still runs.
    pub fn has_live_owner(&self, turn: &Turn) -> bool {
        let Some(owner) = &turn.plan.owner else { return false };
        let path = self.folder().join(owner);
        let Ok(file) = File::open(&path) else { return false };
        let alive = matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock));
        if !alive {
            let _ = std::fs::remove_file(&path);
        }
        alive
    }
}
