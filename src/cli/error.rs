//! An error that ends a whole command. The failure of one host is an entry in the report instead.

use serde_json::json;

use super::CommandExit;
use super::output::{self, OutputFormat};
use crate::inventory;
use crate::protocol::{Fault, FaultCode, Hint, HintContext};

#[derive(Debug)]
pub struct CommandError(Fault);

impl CommandError {
    pub fn usage(message: impl Into<String>) -> Self {
        Self(Fault::new(FaultCode::BadRequest, message))
    }

    #[must_use]
    pub fn hint(self, hint: impl Into<Hint>) -> Self {
        Self(self.0.hint(hint))
    }

    /// Prints the error on stderr, and on stdout too if the format is JSON.
    pub(super) fn report(self, format: OutputFormat, hint_context: &HintContext) -> CommandExit {
        output::print_error(&self.0, hint_context);
        match format {
            OutputFormat::Text => {}
            OutputFormat::Json => {
                output::print_json(&json!({"ok": false, "error": self.0, "results": []}))
            }
            OutputFormat::Jsonl => {
                output::print_json_line(&json!({"type": "end", "ok": false, "error": self.0}))
            }
        }
        match self.0.code {
            FaultCode::BadRequest
            | FaultCode::NotFound
            | FaultCode::TooLarge
            | FaultCode::RequestConflict => CommandExit::Usage,
            _ => CommandExit::Failed,
        }
    }
}

impl From<Fault> for CommandError {
    fn from(fault: Fault) -> Self {
        Self(fault)
    }
}

impl From<inventory::InventoryError> for CommandError {
    fn from(error: inventory::InventoryError) -> Self {
        Self(error.into())
    }
}
