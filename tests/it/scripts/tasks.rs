//! `workspace doctor`, `tick` and `run`.

use serde_json::{Value, json};
use testbed::{
    FinishedCommand, FleetBuilder, InstalledToybox, Signal, TestFleet, TestHost, TransportKind,
    eventually,
};

use super::{add_automation, add_skill, as_on_windows, assert_fails, column, run, with_node};
use crate::common::{processes, result};

/// It comes once a year, so no test sees it come by itself.
const RARELY: &str = "*/59 3 29-29 JUN *";

/// A `[[workspace.tasks]]` that runs a shell command, with more keys.
fn command_task(id: &str, command: &str, keys: &str) -> String {
    format!(
        "[[workspace.tasks]]\nid = {id:?}\nkind = \"command\"\ncommand = [\"sh\", \"-c\", {command:?}]\n{keys}\n"
    )
}

/// Makes it so that the last tick was years ago.
fn miss_times(host: &TestHost, year: u32, tasks: &[&str]) {
    let mark = json!({"schedule": RARELY, "servedUntil": format!("{year}-01-01T00:00:00Z")});
    let tasks: Value = tasks.iter().map(|id| (id.to_string(), mark.clone())).collect();
    host.write(
        "repo/.codex/workspace/local/state/triggers.json",
        json!({"tasks": tasks}).to_string(),
    );
}

fn read_json(host: &TestHost, path: &Value) -> Value {
    serde_json::from_str(&host.read(path.as_str().unwrap())).unwrap()
}

fn failing_tasks(host: &TestHost) -> Value {
    read_json(host, &json!("repo/.codex/workspace/local/health/summary.json"))["failingTasks"]
        .take()
}

#[test]
fn a_tick_catches_up_once_in_order_and_a_rule_fires_once() {
    let fleet = with_node(TransportKind::Ssh);
    let host = &fleet.hosts[0];
    let rarely = format!("schedule = {RARELY:?}");
    let file = [
        command_task("build", "cat; echo one >>log", &rarely),
        command_task("Build", "echo two >>log; echo $CODEX_WORKSPACE_MODE", &rarely),
        command_task("broken", "echo out; echo no >&2; exit 3", &rarely),
        command_task("off", "echo off >>log", &format!("{rarely}\nenabled = false")),
        command_task("new", "echo new >>log", &rarely),
        "[[workspace.reactive]]\nid = \"mend\"\ntask = \"*\"\nconsecutive_failures_gte = 2\nkind = \"skill\"\nskill = \"mend\"\n".to_owned(),
    ];
    host.write("repo/.codex/workspace.toml", as_on_windows(&file.concat()));
    add_skill(host, "repo/.agents/skills", "mend", "Use glue.");
    miss_times(host, 2001, &["build", "Build", "broken", "off"]);
    let doctor = || result(&run(&fleet, &["workspace", "doctor"]).ok());
    assert_eq!([&doctor()["taskCount"], &doctor()["dueCount"]], [5, 3]);

    let ticked = run(&fleet, &["workspace", "tick"]);
    let reply = result(&ticked);
    assert_fails(ticked, "command_failed", &["broken: Command failed (3): no"]);
    assert_eq!(reply["due"], json!(["build", "Build", "broken"]));
    assert_eq!(column(&reply["runs"], "status"), ["completed", "completed", "failed"]);
    let output = |index: usize| read_json(host, &reply["runs"][index]["outputPath"]);
    assert_eq!(output(1), json!({"exitCode": 0, "stdout": "local\n", "stderr": ""}));
    assert_eq!([&output(2)["stdout"], &output(2)["error"]], ["out\n", "Command failed (3): no\n"]);
    assert_eq!(failing_tasks(host), json!({"broken": 1}));

    // The same times are not served again, even if their marks are lost.
    miss_times(host, 2002, &["build", "Build", "broken"]);
    assert_eq!(result(&run(&fleet, &["workspace", "tick"]).ok())["runs"], json!([]));
    assert_eq!(host.read("repo/log"), "one\ntwo\n");

    run(&fleet, &["workspace", "run", "broken"]).exits(1);
    let runs = result(&run(&fleet, &["workspace", "tick"]).ok())["runs"].take();
    assert_eq!([column(&runs, "taskId"), column(&runs, "kind")], [["mend"], ["reactive"]]);
    let thread = host.sh("cat .codex/sessions/*/*/*/rollout-*");
    assert!(thread.contains("Use glue.") && thread.contains("The task broken failed."), "{thread}");
    assert_eq!(result(&run(&fleet, &["workspace", "tick"]).ok())["runs"], json!([]));
    assert_eq!(fleet.model.turns().len(), 1);
    assert_eq!(
        (failing_tasks(host), doctor()["failingCount"].take()),
        (json!({"broken": 2}), json!(1))
    );
    assert_eq!(host.sh("git -C repo status --short .codex/workspace"), "");
    fleet.wait_until_idle();
}

#[test]
fn a_bad_task_is_reported_and_harms_no_other() {
    let fleet = with_node(TransportKind::Local);
    let host = &fleet.hosts[0];
    let file = [
        command_task("garbage", "true", "schedule = \"every day\""),
        command_task("good", "true", "schedule = \"* * * * *\""),
        command_task("good", "false", ""),
        command_task("slow", "sleep 9876 & wait", "timeout_ms = 200"),
        "[[workspace.tasks]]\nid = \"tidy\"\nkind = \"skill\"\nskill = \"absent\"\n".to_owned(),
        "[[workspace.tasks]]\nid = \"report\"\nkind = \"automation\"\nautomation = \"show\"\n\
         event = { payload = { depth = 2 } }\n"
            .to_owned(),
    ];
    host.write(
        "repo/.codex/workspace.toml",
        format!("[workspace]\nname = \"demo\"\n{}", file.concat()),
    );
    add_automation(host, "show", json!({}), "export default ({ event }) => event;");
    host.write("repo/src/keep", "");
    let task = |id| run(&fleet, &["--cwd", "src", "workspace", "run", id]);

    let doctor = result(&run(&fleet, &["workspace", "doctor"]).exits(1));
    assert!(
        doctor["errors"][1].as_str().unwrap().ends_with("\"good\": an earlier entry has this id")
    );
    assert!(doctor["warnings"][0].as_str().unwrap().starts_with("tidy: Skill not found"));
    let ticked = run(&fleet, &["workspace", "tick"]);
    assert_eq!(column(&result(&ticked)["runs"], "status"), ["completed"]);
    assert_fails(ticked, "bad_request", &["workspace.toml", "\"garbage\"", "every day"]);
    assert_fails(task("garbage"), "bad_request", &["every day"]);
    assert_fails(task("absent"), "not_found", &["Unknown workspace task: absent"]);
    assert_fails(task("tidy"), "not_found", &["Skill not found", ".agents/skills"]);
    assert_fails(task("slow"), "timed_out", &["200ms"]);

    let report = result(&task("report").ok())["run"].take();
    let event = read_json(host, &report["outputPath"]);
    assert_eq!(event["id"], format!("workspace:demo:report:{}", report["id"].as_str().unwrap()));
    assert_eq!([&event["type"], &event["source"]], ["show", "demo"]);
    assert_eq!(event["payload"], json!({"depth": 2, "taskId": "report"}));

    host.write("repo/.codex/workspace.toml", "[workspace]\nname = demo\n");
    assert_fails(run(&fleet, &["workspace", "tick"]), "bad_request", &["workspace.toml", "line 2"]);
    fleet.wait_until_idle();
}

#[test]
fn ctrl_c_stops_a_task_and_a_lost_link_does_not() {
    let fleet = FleetBuilder::new(TransportKind::Ssh, InstalledToybox::Builtin).relays().start();
    let host = &fleet.hosts[0];
    let rarely = format!("schedule = {RARELY:?}");
    let file = [
        command_task("long", "sleep 9876 & wait", &rarely),
        command_task("next", "touch next", &rarely),
        command_task("held", "touch began; cat pipe", ""),
    ];
    host.write("repo/.codex/workspace.toml", file.concat());
    miss_times(host, 2001, &["long", "next"]);

    let mut ticking = fleet.spawn(["workspace", "tick", "--json"]);
    eventually("it runs", || processes(&fleet, "sleep 9876").len() == 2);
    ticking.signal(Signal::INT);
    let stopped = ticking.finish().exits(130);
    assert_eq!(stopped.statuses(), ["canceled"]);
    fleet.wait_until_idle();
    assert_eq!(failing_tasks(host), json!({"long": 1}));
    assert!(!host.workspace().join("next").exists());

    host.sh("mkfifo repo/pipe");
    let mut running = fleet.spawn(["workspace", "run", "held", "--json"]);
    eventually("it runs", || host.workspace().join("began").exists());
    fleet.link("host1").cut();
    assert_eq!(running.finish().exits(1).statuses(), ["unknown"]);
    fleet.link("host1").restore();
    host.sh("echo survived >repo/pipe");
    fleet.wait_until_idle();
    let latest = result(&run(&fleet, &["workspace", "doctor"]).ok())["latestRun"].take();
    assert_eq!(read_json(host, &latest["outputPath"])["stdout"], "survived\n");
}

#[test]
fn the_timer_keeps_a_workspaces_schedules() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let host = &fleet.hosts[0];
    assert_fails(run(&fleet, &["workspace", "tick", "--keep"]), "not_found", &["workspace.toml"]);
    let task = command_task("beat", "touch beaten", "schedule = \"* * * * *\"");
    host.write("repo/.codex/workspace.toml", task);

    run(&fleet, &["workspace", "tick", "--keep"]).ok();
    eventually("the task has run", || host.workspace().join("beaten").exists());
    fleet.run(["schedule", "remove", "workspace"]).ok();
    fleet.wait_until_idle();
    let intents = result(&run(&fleet, &["deferred", "list"]).ok())["intents"].take();
    assert!(column(&intents, "id")[0].starts_with("scheduled-beat-"), "{intents}");
}

#[test]
fn the_home_is_never_a_workspace() {
    let fleet = FleetBuilder::new(TransportKind::Local, InstalledToybox::Builtin).start();
    let host = &fleet.hosts[0];
    host.write(".codex/auth.json", "{}");
    host.write(".codex/workspace.toml", command_task("x", "true", ""));
    host.write(".codex/memories/.git/HEAD", "");
    host.sh("mkdir plain linked && ln -s ~/.codex linked/.codex");
    host.set_env("OPENAI_API_KEY", "sk-test");
    let before = host.sh("find .codex -type f -exec cksum {} + | sort");
    let in_folder = |folder: &str, args: &[&str]| {
        FinishedCommand::of(
            fleet.command().current_dir(host.home.join(folder)).args(args).arg("--json"),
        )
    };

    let commands: [&[&str]; 5] = [
        &["workspace", "tick"],
        &["workspace", "run", "x"],
        &["workspace", "init", "actions"],
        &["actions", "prepare-auth"],
        &["actions", "cleanup"],
    ];
    for command in commands {
        for folder in ["", "linked"] {
            assert_fails(in_folder(folder, command), "bad_request", &["is no workspace"]);
        }
    }
    let named = in_folder("repo", &["actions", "cleanup", "--workspace-root", "~"]);
    assert_fails(named, "bad_request", &["is no workspace"]);
    for folder in ["repo", "plain"] {
        let doctor = result(&in_folder(folder, &["workspace", "doctor"]).ok());
        assert_eq!(
            [&doctor["repoRoot"], &doctor["configExists"]],
            [&json!(host.home.join(folder)), &json!(false)]
        );
    }
    host.sh("mkdir repo/.codex && ln -s ~/.codex/auth.json ~/.codex/memories repo/.codex");
    in_folder("repo", &["actions", "prepare-auth"]).ok();
    assert_eq!(
        result(&in_folder("repo", &["actions", "cleanup"]).ok())["removed"],
        json!(["auth.json"])
    );
    assert_eq!(host.sh("find .codex -type f -exec cksum {} + | sort"), before);
}
