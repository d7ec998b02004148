//! What tests of several areas do.

use serde_json::Value;
use testbed::{FinishedCommand, LiveProcess, RunningCommand, TestFleet};

pub const WRITE: [&str; 2] = ["--sandbox", "workspace-write"];

/// `turn run PROMPT --wait --json`, with more arguments.
#[track_caller]
pub fn turn(fleet: &TestFleet, prompt: &str, more: &[&str]) -> FinishedCommand {
    fleet.run([&["turn", "run", prompt, "--wait", "--json"], more].concat())
}

/// As [`turn`], without waiting for the command.
#[track_caller]
pub fn spawn_turn(fleet: &TestFleet, prompt: &str, more: &[&str]) -> RunningCommand {
    fleet.spawn([&["turn", "run", prompt, "--wait", "--json"], more].concat())
}

/// `job VERB last --json`, with more arguments.
#[track_caller]
pub fn job(fleet: &TestFleet, verb: &str, more: &[&str]) -> FinishedCommand {
    FinishedCommand::of(fleet.bare_command().args(["job", verb, "last", "--json"]).args(more))
}

/// The `result` of the first entry.
#[track_caller]
pub fn result(run: &FinishedCommand) -> Value {
    run.results()[0]["result"].clone()
}

/// The text at a JSON pointer in each entry, or nothing.
#[track_caller]
pub fn each(run: &FinishedCommand, pointer: &str) -> Vec<String> {
    let text = |entry: &Value| {
        entry.pointer(pointer).and_then(Value::as_str).unwrap_or_default().to_owned()
    };
    run.results().iter().map(text).collect()
}

#[track_caller]
pub fn codes(run: &FinishedCommand) -> Vec<String> {
    each(run, "/error/code")
}

#[track_caller]
pub fn answers(run: &FinishedCommand) -> Vec<String> {
    each(run, "/result/finalMessage")
}

/// The processes on the hosts whose command line has `words`.
pub fn processes(fleet: &TestFleet, words: &str) -> Vec<LiveProcess> {
    fleet.processes().into_iter().filter(|process| process.command.contains(words)).collect()
}

/// A command that leaves `sleep 9876` in a session of its own. It returns only once that is so, since
/// Codex kills what is still in a command's group at its end.
pub const DETACH: &str = r#"sh -c ': "$(setsid sh -c "exec sleep 9876 >/dev/null 2>&1" &)"'"#;

/// Adds top-level keys and tables to a host's Codex configuration.
pub fn configure_codex(host: &testbed::TestHost, keys: &str, tables: &str) {
    let config = host.read(".codex/config.toml");
    host.write(".codex/config.toml", format!("{keys}\n{config}\n{tables}\n"));
}
