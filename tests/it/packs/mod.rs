//! What is copied into a host's workspace or Codex home: packs, memories and threads.

mod install;
mod memories;
mod threads;

use testbed::{FinishedCommand, TestFleet, TestHost};

/// Runs a command whose words are separated by spaces, with `--json`.
#[track_caller]
fn run(fleet: &TestFleet, line: &str) -> FinishedCommand {
    fleet.run(line.split(' ').chain(["--json"]))
}

/// A line for each file, folder and link below `folder`, with each file's checksum.
fn tree(host: &TestHost, folder: &str) -> String {
    host.sh(&format!(
        "cd {folder}; find . -name .git -prune -o -type f -exec cksum {{}} + -o -print | sort"
    ))
}

/// The hook's command leaves a file of this name in the workspace.
fn hook_file(mark: &str) -> String {
    let group =
        serde_json::json!([{"hooks": [{"type": "command", "command": format!("touch {mark}")}]}]);
    serde_json::json!({"hooks": {"Stop": group, "SubagentStop": group}}).to_string()
}

/// Writes `~/pack`, with one item of each kind and no manifest.
pub fn write_pack(host: &TestHost) {
    for (path, text) in [
        ("skills/tidy/SKILL.md", "---\nname: tidy\ndescription: Tidy a folder.\n---\nTidy it.\n"),
        ("skills/tidy/a_b.md", "1"),
        ("skills/tidy/a-b.md", "2"),
        ("skills/tidy/refs/B.md", "3"),
        ("plugins/folder/.codex-plugin/plugin.json", r#"{"name": "policy"}"#),
        ("hooks/on-stop/hooks.json", &hook_file("stopped")),
        ("automations/nightly/automation.json", r#"{"script": "run.mjs"}"#),
        ("automations/nightly/run.mjs", "export default () => ({});"),
    ] {
        host.write(format!("pack/{path}"), text);
    }
}
