//! A job while it runs: long waits, steering, the log, tasks that move, and contests.

use serde_json::json;
use testbed::{InstalledToybox, RpcClient, TestFleet, eventually};

use super::{SdkClient, column, raw_client};

#[test]
fn a_look_moves_a_persons_queued_task_as_it_was_asked_for_and_settles_a_contest() {
    let fleet = TestFleet::start(2, InstalledToybox::Builtin);
    fleet.configure("[defaults]\nslots = 1");
    fleet.controller.write("tasks", "gate: slow\nsay: fast\n@host1 gate: slow\n");
    fleet.run(["turn", "run", "--tasks", "tasks", "--sandbox", "workspace-write"]).ok();
    fleet.model.wait_at("slow", 1);
    let mut agent = SdkClient::start(&fleet, &[]);
    let looked = agent.call("codex_job_status", json!({"job": "last"}));
    eventually("host2 has had two tasks", || fleet.model.prompts("host2").len() == 2);
    let steer = json!({"job": "last", "prompt": "run: touch made"});
    assert!(agent.refusal("codex_job_steer", steer).contains("wider rights"));
    fleet.model.release("slow");
    let ended = agent.finish(looked);
    assert_eq!(column(&ended, "/result/sandbox"), ["workspace-write"; 3], "{ended}");
    assert_eq!(fleet.model.turns().len(), 3);

    fleet.run(["turn", "run", "@host1 gate: never\n@host2 gate: go", "--first"]).ok();
    // The agent asks only about the winner, and the loser is still stopped.
    agent.call("codex_job_status", json!({"job": "last", "hosts": "host2"}));
    fleet.model.wait_at("never", 1);
    fleet.model.release("go");
    fleet.model.wait_until_empty("never");
    let looked = agent.call("codex_job_status", json!({"job": "last"}));
    let ended = agent.finish(looked);
    assert_eq!(column(&ended, "/status"), ["canceled", "ok"]);
    assert_eq!(column(&ended, "/result/won"), [false, true]);
}

#[test]
fn one_wait_outlasts_the_default_with_progress_while_the_turn_is_read_and_steered() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let mut server = raw_client(&fleet);
    let call = |server: &mut RpcClient, name: &str, arguments| {
        let mut result = server.call("tools/call", json!({"name": name, "arguments": arguments}));
        result["structuredContent"].take()
    };
    let prompt = "run: echo out$((6*7))\ngate: go";
    call(
        &mut server,
        "codex_job_start",
        json!({"hosts": "all", "prompt": prompt, "requestId": "1"}),
    );
    let arguments = json!({"job": "1", "waitSeconds": 600});
    let wait =
        json!({"name": "codex_job_wait", "arguments": arguments, "_meta": {"progressToken": 7}});
    let waiting = server.request("tools/call", wait);
    fleet.model.wait_at("go", 1);
    eventually("the log has the command", || {
        let log = call(&mut server, "codex_job_log", json!({"job": "1"}));
        column(&log, "/result/entries/0/output") == ["out42\n"]
    });
    let steered =
        call(&mut server, "codex_job_steer", json!({"job": "1", "prompt": "say: turned"}));
    assert_eq!(column(&steered, "/status"), ["running"], "{steered}");
    let mut progress =
        std::iter::repeat_with(|| server.next("notifications/progress")["params"].take());
    let late = progress.find(|params| params["progress"].as_f64().unwrap() > 8.0).unwrap();
    assert_eq!((&late["progressToken"], &late["message"]), (&json!(7), &json!("1 running")));

    fleet.model.release("go");
    let ended = server.reply(waiting).unwrap()["structuredContent"].take();
    assert_eq!(ended["done"], true, "{ended}");
    assert_eq!(column(&ended, "/result/finalMessage"), ["turned"]);
}

#[test]
fn the_version_that_requires_batches_is_not_agreed_to() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    for (asked, agreed) in [("2025-03-26", "2025-11-25"), ("2024-11-05", "2024-11-05")] {
        let mut server = RpcClient::start(fleet.command().args(["mcp", "serve"]));
        let client = json!({"name": "test", "version": "0"});
        let hello = json!({"protocolVersion": asked, "capabilities": {}, "clientInfo": client});
        assert_eq!(server.call("initialize", hello)["protocolVersion"], agreed);
    }
}
