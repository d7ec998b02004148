//! How a command ends.

use serde_json::json;

use super::Context;
use super::output::{self, Format};
use crate::inventory;
use crate::protocol::{Code, Fault};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Ok = 0,
    Failed = 1,
    /// Nothing ran.
    Usage = 2,
    /// That was the only trouble.
    Unreachable = 3,
    NeedsInput = 4,
    HungUp = 129,
    Interrupted = 130,
    Terminated = 143,
}

/// What keeps a command from getting as far as its hosts.
#[derive(Debug)]
pub struct Error(Fault);

impl Error {
    pub fn usage(message: impl Into<String>) -> Self {
        Self(Fault::new(Code::BadRequest, message))
    }

    #[must_use]
    pub fn hint(self, hint: impl Into<crate::protocol::Hint>) -> Self {
        Self(self.0.hint(hint))
    }

    pub(super) fn report(self, context: &Context) -> Exit {
        output::complain(&self.0, &context.aim());
        match context.global.format() {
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
