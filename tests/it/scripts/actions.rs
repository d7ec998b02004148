//! `workspace init actions`, the workflow that it writes, and `actions`.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::json;
use testbed::{
    FinishedCommand, FleetBuilder, InstalledToybox, TestFleet, TestHost, TransportKind,
    codex_fleet, tool,
};

use super::{add_skill, assert_fails, column, run};
use crate::common::result;

const WORKFLOW: &str = ".github/workflows/codex-toys-actions.yml";

const TASKS: &str = r#"
[[workspace.tasks]]
id = "tidy"
kind = "skill"
skill = "tidy"
schedule = "* * * * *"

[[workspace.tasks]]
id = "check"
kind = "command"
command = ["sh", "-c", "grep -q sk-test $CODEX_HOME/auth.json && git -C ../repo push -q origin moved:main; exit 3"]
schedule = "* * * * *"
"#;

fn local() -> TestFleet {
    FleetBuilder::new(TransportKind::Local, InstalledToybox::None).start()
}

/// Runs the workflow's `run` steps in `~/job` as a self-hosted runner would. Returns the names of
/// those that fail.
fn run_job(host: &TestHost, contexts: &[(&str, &str)]) -> Vec<String> {
    let workflow = host.read(format!("job/{WORKFLOW}"));
    let added_path = host.write("added-path", "");
    let mut failed = Vec::new();
    for step in workflow.split("\n      - ").skip(1) {
        let Some((keys, script)) = step.split_once("\n        run: ") else { continue };
        let condition = keys.lines().find_map(|line| line.trim().strip_prefix("if: "));
        if condition.map_or(!failed.is_empty(), |condition| condition != "always()") {
            continue;
        }
        let mut command = host.command("env");
        command.arg("GITHUB_ACTIONS=true").arg(format!("GITHUB_PATH={}", added_path.display()));
        for (name, expression) in keys.lines().filter_map(|line| line.trim().split_once(": ${{ ")) {
            let given = contexts.iter().find(|(key, _)| expression == format!("{key} }}}}"));
            command.arg(format!("{name}={}", given.map_or("", |(_, value)| value)));
        }
        let folders = host.read("added-path").replace('\n', ":");
        let script = format!("PATH={folders}$PATH\n{}", script.trim_start_matches('|'));
        command.args(["bash", "-eo", "pipefail", "-c", &script]).current_dir(host.home.join("job"));
        let run = FinishedCommand::of(&mut command);
        if run.code != Some(0) {
            eprintln!("{run:?}");
            failed.push(keys.lines().next().unwrap().replace("name: ", ""));
        }
    }
    failed
}

#[test]
fn the_workflow_passes_actionlint_and_its_steps_keep_the_state() {
    let fleet = local();
    let host = &fleet.hosts[0];
    run(&fleet, &["workspace", "init", "actions"]).ok();
    let mut lint = Command::new(tool("actionlint/bin/actionlint"));
    FinishedCommand::of(lint.arg(WORKFLOW).current_dir(host.workspace())).ok();

    host.write("repo/.codex/workspace.toml", host.read("repo/.codex/workspace.toml") + TASKS);
    host.write("repo/.codex/config.toml", fleet.model.codex_config("runner"));
    add_skill(host, "repo/.agents/skills", "tidy", "Sweep.");
    host.sh("git init -q --bare -b main origin; cd repo; git add .; git commit -qm Tasks
        git remote add origin ~/origin; git tag tasks; git push -q origin main tasks; git clone -q ~/origin ~/job
        git checkout -qb moved; touch moved; git add moved; git commit -qm Moved; rm ~/.gitconfig");
    host.write("job/.codex/memories/MEMORY.md", "Remember.");
    host.script("release/codex-fleet", &format!("exec '{}' \"$@\"", codex_fleet().display()));
    host.sh("git init -q job/.codex/memories; tar -czf release.tar.gz release");

    let archive = format!("file://{}/release.tar.gz", host.home.display());
    let contexts = [("vars.CODEX_FLEET_ARCHIVE", &*archive), ("secrets.OPENAI_API_KEY", "sk-test")];
    assert_eq!(run_job(host, &contexts), ["Run what is due"]);
    assert_eq!(fleet.model.prompts("runner").len(), 1);
    assert!(!host.home.join("job/.codex/auth.json").exists());
    let pushed = host.sh("git -C origin diff --name-only tasks main");
    let kept =
        ["moved", ".codex/memories/MEMORY.md", ".codex/sessions/", ".codex/workspace/actions/"];
    assert!(
        kept.iter().all(|start| pushed.lines().any(|path| path.starts_with(start))),
        "{pushed}"
    );
    assert!(
        pushed.lines().all(|path| kept.iter().any(|start| path.starts_with(start))),
        "{pushed}"
    );
    let health = host.sh("git -C origin show main:.codex/workspace/actions/health/summary.json");
    let health: serde_json::Value = serde_json::from_str(&health).unwrap();
    assert_eq!(health["failingTasks"], json!({"check": 1}));
    fleet.wait_until_idle();
}

#[test]
fn init_and_cleanup_keep_what_is_the_users() {
    let fleet = local();
    let host = &fleet.hosts[0];
    host.sh("rm bin/codex");
    host.write("repo/.gitignore", "target\r\n\r\n.codex/sessions/\r\n.codex/tmp/\r\n*.log");
    host.write("repo/.codex/workspace.toml", TASKS);
    host.write(format!("repo/{WORKFLOW}"), "# Mine.\n");
    let init = |flags: &[&str]| {
        result(&run(&fleet, &[&["workspace", "init", "actions"], flags].concat()).ok())
    };

    assert_eq!(
        column(&init(&[])["files"], "action"),
        ["unchanged", "created", "unchanged", "updated"]
    );
    let ignored = host.read("repo/.gitignore");
    assert!(
        ignored.starts_with("target\r\n\r\n.codex/tmp/\r\n*.log\r\n.codex/auth.json\r\n"),
        "{ignored}"
    );
    let files = init(&["--github", "--forgejo", "--overwrite"])["files"].take();
    assert_eq!(
        column(&files, "action"),
        ["unchanged", "unchanged", "created", "updated", "unchanged"]
    );
    assert_eq!(host.read(files[3]["backupPath"].as_str().unwrap()), "# Mine.\n");
    assert_eq!(host.read("repo/.codex/workspace.toml"), TASKS);

    let prepare = || run(&fleet, &["actions", "prepare-auth"]);
    assert_eq!(result(&prepare().ok())["source"], "none");
    host.set_env("CODEX_AUTH_JSON", "hunter2");
    assert!(!prepare().stdout.contains("hunter2"));
    assert_fails(prepare(), "bad_request", &["CODEX_AUTH_JSON must hold"]);
    host.set_env("CODEX_AUTH_JSON_B64", "eyJhIj\nogMX0=\n");
    assert_eq!(result(&prepare().ok())["source"], "CODEX_AUTH_JSON_B64");
    assert_eq!(host.read("repo/.codex/auth.json"), "{\n  \"a\": 1\n}\n");
    let login = host.workspace().join(".codex/auth.json").metadata().unwrap();
    assert_eq!(login.permissions().mode() & 0o777, 0o600);

    for name in
        ["state_5.sqlite", "state_5.sqlite-wal", "tmp/x", "notes.sqlite", "automations/a/data.db"]
    {
        host.write(format!("repo/.codex/{name}"), "");
    }
    assert_eq!(
        result(&run(&fleet, &["actions", "cleanup"]).ok())["removed"],
        json!(["auth.json", "state_5.sqlite", "state_5.sqlite-wal", "tmp"])
    );
    host.sh("cd repo/.codex; test -f notes.sqlite; test -f automations/a/data.db");
}
