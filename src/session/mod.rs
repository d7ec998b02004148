//! Starts processes on a host and talks to them, in the same way over every transport and toybox.
//!
//! A `HostConnection` receives a host's route and launch settings. It runs a `ShellScript`, keeps a
//! `CommandShell` open, or opens an `RpcSession` for typed calls to a toybox or Codex. Only this
//! module knows how the releases of codex-toys differ.

mod command_shell;
mod connection;
mod dialect;
mod launch;
mod peer;
mod process;
mod report;
mod rpc_session;
mod script;
mod startup;

pub use self::command_shell::{CommandOutput, CommandShell};
pub use self::connection::{Dialer, Site};
pub use self::dialect::is_unknown_run;
pub use self::launch::{
    Folder, TURN_VARIABLE, codex_args, leave_turn, mark_functions, minify, turn_mark,
};
pub use self::peer::{read_result, typed};
pub use self::process::output_too_large;
pub use self::report::Facts;
pub use self::rpc_session::{Listener, Session};
pub use self::script::{InputStream, OUTPUT_LIMIT, Output, OutputChunk, OutputStream, Script};
