//! An error that ends a whole command. The failure of one host is an entry in the report instead.

use serde_json::json;

use super::CommandExit;
use super::output::{self, OutputFormat, print_event, print_json};
use crate::protocol::{Fault, FaultCode, HintContext};

pub type CommandResult<T = CommandExit> = Result<T, Fault>;

pub fn usage_error(message: impl Into<String>) -> Fault {
    Fault::new(FaultCode::BadRequest, message)
}

/// Prints the error on stderr, and on stdout too if the format is JSON.
pub fn report(error: &Fault, format: OutputFormat, hint_context: &HintContext) -> CommandExit {
    output::print_error(error, hint_context);
    match format {
        OutputFormat::Text => {}
        OutputFormat::Json => print_json(&json!({"ok": false, "error": error, "results": []})),
        OutputFormat::Jsonl => print_event("end", json!({"ok": false, "error": error})),
    }
    match error.code {
        FaultCode::BadRequest
        | FaultCode::NotFound
        | FaultCode::TooLarge
        | FaultCode::RequestConflict => CommandExit::Usage,
        _ => CommandExit::Failed,
    }
}
