//! Builds the shell text that opens Codex's own terminal UI on a stored thread.

use serde_json::json;

use crate::protocol::{LaunchSettings, TurnOptions};
use crate::session::app_server_args;
use crate::text::{quote_all, quote_path};

/// The thread opens in the shell's folder, and with `options` in place of the host's settings.
pub fn resume_command(launch: &LaunchSettings, thread_id: &str, options: &TurnOptions) -> String {
    let settings = [
        ("model", json!(options.model)),
        ("model_reasoning_effort", json!(options.effort)),
        ("approval_policy", json!(options.approval_policy)),
        ("default_permissions", json!(options.permissions)),
    ];
    let mut words = app_server_args(&launch.codex_args);
    for (key, value) in settings.into_iter().filter(|(_, value)| !value.is_null()) {
        words.extend(["-c".to_owned(), format!("{key}={value}")]);
    }
    words.extend(["resume", "--cd", "."].map(str::to_owned));
    words.extend(options.sandbox.map(|mode| format!("--sandbox={mode}")));
    let codex = quote_path(launch.codex_command.as_deref().unwrap_or("codex"));
    // Later releases have a daemon, which would hold the thread for a minute after the UI has closed.
    let no_daemon = format!("$({codex} resume --help | grep -o -m 1 -e --no-daemon)");
    format!("exec {codex} {} {no_daemon} -- {}", quote_all(words), quote_all([thread_id]))
}
