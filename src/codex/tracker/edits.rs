//! Tracks a turn's patches and commands, to tell whether every attempt to edit has failed.

use std::collections::HashMap;

use crate::codex::messages::{CommandAction, ItemStatus};
use crate::protocol::{Fault, FaultCode};

/// A command with one of these words may delete a file.
const DELETING_WORDS: [&str; 7] = ["rm", "rmdir", "rmtree", "unlink", "delete", "remove", "clean"];

#[derive(Default)]
pub struct EditHistory {
    /// The files of each unfinished patch, by thread and item. An approval names only the item.
    pub unfinished: HashMap<(String, String), Vec<String>>,
    pub has_applied_patch: bool,
    /// Why the latest failed patch failed. It is empty if Codex gave no reason.
    pub patch_error: Option<String>,
    pub ran_writing_tool: bool,
    pub may_have_deleted: bool,
    /// A search of the folder has found nothing new except caches.
    pub wrote_only_by_products: bool,
}

impl EditHistory {
    pub fn patch_completed(&mut self, thread_id: &str, item_id: String, status: ItemStatus) {
        self.unfinished.remove(&(thread_id.to_owned(), item_id));
        self.has_applied_patch |= status == ItemStatus::Completed;
        if status == ItemStatus::Failed {
            self.patch_error.get_or_insert_default();
        }
    }

    /// Returns whether the command may have written.
    pub fn command_completed(
        &mut self,
        line: &str,
        actions: &[CommandAction],
        status: ItemStatus,
    ) -> bool {
        let only_reads = !actions.is_empty() && !actions.contains(&CommandAction::Unknown);
        let may_have_written = status != ItemStatus::Declined && !only_reads;
        self.ran_writing_tool |= may_have_written;
        let mut words = line.split(|letter: char| !letter.is_alphabetic());
        self.may_have_deleted |= words.any(|word| DELETING_WORDS.contains(&word));
        may_have_written
    }

    /// Fails if every patch failed and no command can have done the same work. `has_changed` is
    /// whether the checkout changed, if that is known.
    pub fn check(&self, has_changed: Option<bool>) -> Result<(), Fault> {
        let may_have_written =
            has_changed.unwrap_or(self.ran_writing_tool) && !self.wrote_only_by_products;
        match &self.patch_error {
            Some(cause) if !self.has_applied_patch && !may_have_written => {
                let message = "Codex tried to edit files, and every edit failed";
                Err(Fault::new(FaultCode::EditsFailed, message).quoting(cause))
            }
            _ => Ok(()),
        }
    }
}
