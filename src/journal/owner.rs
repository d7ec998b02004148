//! Tells whether the command that planned a turn is still running, and can forbid it to send the turn.

use std::fs::{File, TryLockError};
use std::path::PathBuf;

use tempfile::NamedTempFile;

use super::{Journal, JournalTurn};
use crate::protocol::{Fault, FaultCode};

/// Starts the name of an owner whose unsent turns another command may send once it has ended.
const LIST_PREFIX: &str = "owner-list-";

impl JournalTurn {
    /// Whether the turn is a task of a list, which any follower may send in place of its owner.
    pub fn is_of_list(&self) -> bool {
        self.plan.owner.as_ref().is_some_and(|owner| owner.starts_with(LIST_PREFIX))
    }
}

/// Identifies a command that has planned turns. It is a locked file, which is removed when this is
/// dropped and unlocked when the process dies.
#[derive(Debug)]
pub struct TurnOwner(NamedTempFile);

impl TurnOwner {
    pub fn name(&self) -> String {
        self.0.path().file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub fn is_to_send(&self, turn: &JournalTurn) -> bool {
        turn.is_planned() && turn.plan.owner == Some(self.name())
    }
}

impl Journal {
    pub fn new_owner(&self) -> Result<TurnOwner, Fault> {
        self.new_owner_named("owner-")
    }

    pub fn new_list_owner(&self) -> Result<TurnOwner, Fault> {
        self.new_owner_named(LIST_PREFIX)
    }

    fn new_owner_named(&self, prefix: &str) -> Result<TurnOwner, Fault> {
        let make = || {
            let mut builder = tempfile::Builder::new();
            let file = builder.prefix(prefix).rand_bytes(12).tempfile_in(self.folder())?;
            file.as_file().lock().map(|()| TurnOwner(file))
        };
        make().map_err(|error| Fault::storage(self.folder(), error))
    }

    /// Keeps the owner from sending the turn, by means of an empty file, which even a full disk can
    /// take. If the owner has sent the turn first, the journal shows that when this returns.
    pub async fn forbid_sending(&self, turn: &JournalTurn) -> Result<(), Fault> {
        if !self.has_live_owner(turn) {
            return Ok(());
        }
        let path = self.veto_path(turn);
        File::create(&path).map_err(|error| Fault::storage(&path, error))?;
        // An empty write waits for any transaction that checked for the file before it existed.
        let _ = self.write(|_| Ok(())).await;
        Ok(())
    }

    /// Fails if the turn must not be sent. Call it inside the transaction that marks it as sent.
    pub(super) fn check_may_send(&self, turn: &JournalTurn) -> Result<(), Fault> {
        match std::fs::remove_file(self.veto_path(turn)) {
            Ok(()) => Err(Fault::new(FaultCode::Canceled, "canceled before it started")),
            Err(_) => Ok(()),
        }
    }

    fn veto_path(&self, turn: &JournalTurn) -> PathBuf {
        let owner = turn.plan.owner.as_deref().unwrap_or_default();
        self.folder().join(format!("{owner}-canceled-{}", turn.seq))
    }

    /// Whether the command that was to send the turn is still running.
    pub fn has_live_owner(&self, turn: &JournalTurn) -> bool {
        turn.plan.owner.as_ref().is_some_and(|owner| self.is_alive(owner))
    }

    pub(super) fn is_alive(&self, owner: &str) -> bool {
        let path = self.folder().join(owner);
        let Ok(file) = File::open(&path) else { return false };
        let alive = matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock));
        if !alive {
            let _ = std::fs::remove_file(&path);
        }
        alive
    }
}
