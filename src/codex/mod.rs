//! A typed client for Codex's app-server. No other module knows its messages.
//!
//! It receives a [`RpcSession`](crate::session::RpcSession) and a turn's spec, and returns events,
//! approvals and faults in our own types. It knows nothing of records, jobs or git.

pub mod account;
mod active_turn;
mod approvals;
mod calls;
mod copied_thread;
mod failure;
pub mod login;
pub mod messages;
mod opening;
pub mod readiness;
mod sandbox;
mod spare;
mod start_inputs;
mod terminal_ui;
mod thread_log;
pub mod threads;
mod tool_path;
mod tracker;
pub mod turn_files;
mod untrusted;

pub use self::active_turn::ActiveTurn;
pub use self::copied_thread::{delete_thread, reopen_thread};
pub use self::failure::{ErrorKind, classify};
pub use self::opening::{
    OpenThread, ThreadOpening, certain_limit_reset, check_options, fork_would_drop,
};
pub use self::sandbox::{SandboxTrial, ThreadSandbox};
pub use self::spare::SpareCodex;
pub use self::start_inputs::ProcessVariables;
pub use self::terminal_ui::resume_command;
pub use self::thread_log::{LogEntry, read_log};
pub use self::tool_path::agent_path_entries;
pub use self::tracker::{CodexEvent, TurnTracker};

/// The hint for a thread that another Codex has open.
pub const CLOSE_ADVICE: &str = "close it there and try again; Codex's terminal UI holds a thread for \
                                up to a minute after it closes";

/// How much of a command or a message goes into an event, a warning or an error, in bytes.
const QUOTE_LIMIT: usize = 2000;

/// The start of a text from Codex, with secrets masked.
fn quoted(words: &str) -> String {
    use crate::text::{mask_secrets, truncate};
    truncate(&mask_secrets(truncate(words, 4 * QUOTE_LIMIT)), QUOTE_LIMIT).to_owned()
}
