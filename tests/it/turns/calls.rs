//! `exec`, `app`, `workspace`, `functions` and `automation`.

use serde_json::json;
use testbed::{FinishedCommand, FleetBuilder, InstalledToybox, Signal, TestFleet, eventually};

use crate::common::*;

testbed::matrix!(all: calls_reach_codex_and_the_toybox);
testbed::matrix!(toys: workspace_scripts_run_under_either_name);

fn calls_reach_codex_and_the_toybox(setup: FleetBuilder) {
    let fleet = setup.start();
    let reply = result(&fleet.run(["--json", "app", "config/read", "{}"]).ok());
    assert_eq!(reply["config"]["model_provider"], "scripted");
    assert_eq!(codes(&fleet.run(["--json", "app", "call", "no/such"]).exits(1)), ["call_failed"]);

    let status = fleet.run(["--json", "workspace", "toybox.status"]);
    if fleet.toybox == InstalledToybox::None {
        assert_eq!(codes(&status.prints("codex-fleet install")), ["unsupported"]);
    } else {
        assert_eq!(result(&status.ok())["cwd"], json!(fleet.hosts[0].workspace()));
        fleet.run(["workspace", "methods"]).ok().prints(".status");
    }
    fleet.wait_until_idle();
}

fn workspace_scripts_run_under_either_name(setup: FleetBuilder) {
    let fleet = setup.start();
    fleet.hosts[0].add_toys_scripts();
    fleet.run(["functions", "list"]).ok().prints("\"echo\"");
    fleet.run(["functions", "describe", "echo"]).ok().prints("\"echo\"");
    fleet
        .run(["functions", "call", "echo", "--params-json", r#"{"word": "it's me"}"#])
        .ok()
        .prints("it's me");
    fleet.run(["automation", "list"]).ok().prints("\"echo\"");
    let event = fleet.controller.write("event.json", "\u{feff}{\"type\": \"ping\"}\r\n");
    fleet
        .run(["automation", "run", "echo", "--event", event.to_str().unwrap()])
        .ok()
        .prints("ping");
    assert_eq!(
        codes(&fleet.run(["--json", "functions", "call", "missing"]).exits(1)),
        ["call_failed"]
    );
}

#[test]
fn the_other_spellings_of_codex_toys_work() {
    let fleet = FleetBuilder::new(testbed::TransportKind::Local, InstalledToybox::Builtin).start();
    fleet.run(["app", "actions"]).ok().prints("thread/list\nthread/read\n");
    let facts = result(&fleet.run(["neofetch", "--json"]).ok());
    assert_eq!([&facts["toyboxUrl"], &facts["toybox"]["transport"]], ["toybox://local", "local"]);

    fleet.hosts[0].write("repo/sub/keep", "");
    let start = ["workspace", "delegate", "start", "--cwd", "@/sub", "--prompt", "hi", "--wait"];
    let turn = result(&fleet.run(start.into_iter().chain(["--json"])).ok());
    assert_eq!(turn["cwd"], json!(fleet.hosts[0].workspace().join("sub")));
}

#[test]
fn exec_joins_its_words_and_keeps_the_streams_apart() {
    let fleet = TestFleet::start(2, InstalledToybox::None);
    let run = fleet
        .run([
            "--json",
            "exec",
            "--",
            "basename",
            "$PWD;",
            "cat;",
            "echo",
            "oops",
            ">&2;",
            "[ ${HOME##*/} = host1 ]",
        ])
        .exits(1);
    assert_eq!(result(&run), json!({"exitCode": 0, "stdout": "repo\n", "stderr": "oops\n"}));
    assert_eq!(
        (run.statuses(), &run.host("host2")["result"]["exitCode"]),
        (vec!["ok".into(), "failed".into()], &json!(1))
    );
    assert_eq!(result(&fleet.run(["--json", "exec", "--", "exit 255"]).exits(1))["exitCode"], 255);
}

#[test]
fn a_stopped_command_leaves_no_child_process() {
    let fleet = TestFleet::start(2, InstalledToybox::None);
    let mut running =
        fleet.spawn(["--json", "--parallel", "1", "exec", "--", "trap '' TERM; sleep 9876 & wait"]);
    eventually("it runs", || {
        fleet.processes().iter().any(|process| process.command == "sleep 9876")
    });
    running.signal(Signal::INT);
    assert_eq!(running.finish().exits(130).statuses(), ["canceled", "skipped"]);
    fleet.wait_until_idle();
}

#[test]
fn a_command_whose_link_is_cut_is_unknown() {
    let fleet =
        FleetBuilder::new(testbed::TransportKind::Ssh, InstalledToybox::None).relays().start();
    let mut running = fleet.spawn(["--json", "exec", "--", "touch began; sleep 9876"]);
    eventually("it runs", || fleet.hosts[0].workspace().join("began").exists());
    fleet.link("host1").cut();
    assert_eq!(running.finish().exits(1).statuses(), ["unknown"]);
}

#[test]
fn codex_toys_variables_and_flags_choose_the_host() {
    let fleet = TestFleet::start(2, InstalledToybox::None);
    fleet.host("host2").sh("mkdir tools && mv bin/codex tools/other");
    let mut command = fleet.bare_command();
    for (name, value) in [
        ("SSH_TARGET", "host2"),
        ("CWD", "/nowhere"),
        ("PATH_PREPEND", "/a:~/tools"),
        ("CODEX_COMMAND", "other"),
        ("CODEX_ARGS", r#"["-s", "workspace-write"]"#),
    ] {
        command.env(format!("CODEX_TOYS_REMOTE_{name}"), value);
    }
    let run = FinishedCommand::of(command.args([
        "--cwd",
        "~/repo",
        "--timeout-ms",
        "100000",
        "turn",
        "run",
        "hi",
        "--wait",
        "--json",
    ]))
    .ok();
    assert_eq!(run.host("host2")["result"]["sandbox"], "workspace-write");
}
