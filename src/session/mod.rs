//! Starts processes on a host and talks to them, in the same way over every transport and toybox.
//!
//! A `HostConnection` receives a host's route and launch settings. It runs a `ShellScript`, keeps a
//! `CommandShell` open, or opens an `RpcSession` for typed calls to a toybox or Codex. Only this
//! module knows how the releases of codex-toys differ.

mod assumed;
mod command_shell;
mod connection;
mod detach;
mod dialect;
mod launch;
mod login;
mod meter;
mod peer;
mod process;
mod queue_visit;
mod ready_shells;
mod recall;
mod report;
mod rpc_session;
mod script;
mod startup;
mod terminal;

pub use self::assumed::toybox_changed;
pub use self::command_shell::{CommandShell, ShellCommandOutput};
pub use self::connection::{ConnectOptions, HostConnection};
pub use self::detach::{require_detach, try_detach};
pub use self::dialect::{
    STATE_FOLDERS, STATE_FUNCTIONS, StateFiles, builtin_method_name, builtin_queue_folder,
    is_unknown_run,
};
pub use self::launch::{
    LaunchFolder, TURN_VARIABLE, app_server_args, clear_turn_mark, mark_functions, minify_shell,
    sqlite_home_functions, turn_mark,
};
pub use self::login::login_expiry;
pub use self::meter::TransferMeter;
pub use self::peer::{parse_raw_reply, parse_reply};
pub use self::process::output_too_large;
pub use self::queue_visit::visit_queue;
pub use self::report::LaunchFacts;
pub use self::rpc_session::{CodexListener, RpcSession};
pub use self::script::{
    InputStream, OUTPUT_LIMIT, OutputChunk, OutputStream, ScriptOutput, ShellScript,
};
pub use self::terminal::{UserTerminal, WindowSize};
