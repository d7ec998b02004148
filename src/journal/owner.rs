//! Tells whether the command that planned a turn is still there to start it, and forbids it to.

use std::fs::{File, TryLockError};
use std::path::PathBuf;

use tempfile::NamedTempFile;

use super::{Journal, Turn};
use crate::protocol::{Code, Fault};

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

    /// Keeps the turn's owner from sending it, for when the journal cannot be written. An empty
    /// file can still be made on a full disk. A send that came first is in the journal on return.
    pub async fn forbid_sending(&self, turn: &Turn) -> Result<(), Fault> {
        if !self.has_live_owner(turn) {
            return Ok(());
        }
        let path = self.veto_path(turn);
        File::create(&path).map_err(|error| Fault::storage(&path, error))?;
        // This waits for a send that has looked for the file already.
        let _ = self.write(|_| Ok(())).await;
        Ok(())
    }

    /// Fails if the turn must not be sent. Call it inside the transaction that marks it as sent.
    pub(super) fn check_may_send(&self, turn: &Turn) -> Result<(), Fault> {
        match std::fs::remove_file(self.veto_path(turn)) {
            Ok(()) => Err(Fault::new(Code::Canceled, "canceled before it started")),
            Err(_) => Ok(()),
        }
    }

    fn veto_path(&self, turn: &Turn) -> PathBuf {
        let owner = turn.plan.owner.as_deref().unwrap_or_default();
        self.folder().join(format!("{owner}-canceled-{}", turn.seq))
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
