//! An error that ends a whole command. The failure of one host is an entry in the report instead.

use serde_json::json;

use super::Exit;
use super::output::{self, Format};
use crate::inventory;
use crate::protocol::{Code, Fault, Hint, HintContext};

#[derive(Debug)]
pub struct Error(Fault);

impl Error {
    pub fn usage(message: impl Into<String>) -> Self {
        Self(Fault::new(Code::BadRequest, message))
    }

    #[must_use]
    pub fn hint(self, hint: impl Into<Hint>) -> Self {
        Self(self.0.hint(hint))
    }

    /// Prints the error on stderr, and on stdout too if the format is JSON.
    pub(super) fn report(self, format: Format, hint_context: &HintContext) -> Exit {
        output::complain(&self.0, hint_context);
        match format {
            Format::Text => {}
            Format::Json => output::json(&json!({"ok": false, "error": self.0, "results": []})),
            Format::Jsonl => {
                output::json_line(&json!({"type": "end", "ok": false, "error": self.0}))
            }
        }
        match self.0.code {
            Code::BadRequest | Code::NotFound | Code::TooLarge | Code::RequestConflict => {
                Exit::Usage
            }
            _ => Exit::Failed,
        }
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        Self(fault)
    }
}

impl From<inventory::Error> for Error {
    fn from(error: inventory::Error) -> Self {
        Self(error.into())
    }
}
