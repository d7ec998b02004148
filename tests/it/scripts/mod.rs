//! The workspaces of codex-toys on the built-in toybox: functions, automations, tasks and Actions.

mod actions;
mod automation;
mod differential;
mod differential_files;
mod functions;
mod tasks;

use serde_json::{Value, json};
use testbed::{FinishedCommand, FleetBuilder, InstalledToybox, TestFleet, TestHost, TransportKind};

/// One host that has Node, and the built-in toybox.
fn with_node(transport: TransportKind) -> TestFleet {
    let fleet = FleetBuilder::new(transport, InstalledToybox::Builtin).start();
    fleet.hosts[0].add_node();
    fleet
}

#[track_caller]
fn run(fleet: &TestFleet, args: &[&str]) -> FinishedCommand {
    fleet.run([args, &["--json"]].concat())
}

/// Asserts that the first host has failed with this code, and with each of `words` in its message.
#[track_caller]
fn assert_fails(run: FinishedCommand, code: &str, words: &[&str]) {
    let error = run.clone().exits(1).results()[0]["error"].take();
    let message = error["message"].as_str().unwrap();
    assert!(error["code"] == code && words.iter().all(|it| message.contains(it)), "{run:?}");
}

/// Adds an automation whose script is `run.ts`, with more members in its manifest.
fn add_automation(host: &TestHost, name: &str, mut manifest: Value, script: &str) {
    manifest["script"] = json!("run.ts");
    host.write(format!("repo/.codex/automations/{name}/automation.json"), manifest.to_string());
    host.write(format!("repo/.codex/automations/{name}/run.ts"), script);
}

fn add_skill(host: &TestHost, folder: &str, name: &str, body: &str) {
    let text = format!("---\nname: {name}\ndescription: For a test.\n---\n\n{body}\n");
    host.write(format!("{folder}/{name}/SKILL.md"), text);
}

/// The text at `key` in each element of a list.
#[track_caller]
fn column(list: &Value, key: &str) -> Vec<String> {
    let rows = list.as_array().unwrap_or_else(|| panic!("not a list: {list}"));
    rows.iter().map(|row| row[key].as_str().unwrap().to_owned()).collect()
}

/// Text as Windows saves it: UTF-16 with a byte-order mark, and CRLF.
fn as_on_windows(text: &str) -> Vec<u8> {
    let text = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}
