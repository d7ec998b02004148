//! `job steer` while a turn runs, and `job reply` after it.

use serde_json::{Value, json};
use testbed::{FleetBuilder, InstalledToybox, RpcClient, TestFleet};

use crate::common::*;

#[test]
fn a_running_turn_is_steered_and_its_question_answered() {
    let fleet = TestFleet::start(2, InstalledToybox::None);
    fleet.host("host2").install(InstalledToybox::Builtin);
    let mut running = spawn_turn(&fleet, "question: Which colour?\ngate: thinking\nrun: true", &[]);
    fleet.model.wait_at("thinking", 2);
    testbed::eventually("both questions are on record", || {
        each(&job(&fleet, "show", &[]), "/result/messages/0/text") == ["Which colour?"; 2]
    });
    assert_eq!(job(&fleet, "steer", &["say: teal it is"]).ok().statuses(), ["running"; 2]);
    let is_answered = |entry: &Value| entry["result"]["messages"][0]["answered"] == true;
    testbed::eventually("both turns have been steered", || {
        job(&fleet, "show", &[]).results().iter().all(is_answered)
    });
    fleet.model.release("thinking");
    assert_eq!(answers(&running.finish().ok()), ["teal it is"; 2]);
    assert_eq!(fleet.model.count("say: teal it is"), 2);
    job(&fleet, "steer", &["too late"]).exits(2).prints("job reply");
}

testbed::matrix!(ssh: a_reply_that_never_started_leaves_its_task_ok);

fn a_reply_that_never_started_leaves_its_task_ok(setup: FleetBuilder) {
    let fleet = setup.start();
    let host = &fleet.hosts[0];
    let thread =
        result(&turn(&fleet, "write: a.txt one\nsay: first", &WRITE).ok())["threadId"].clone();
    let mut other_codex = RpcClient::app_server(host, host.workspace());
    other_codex.call("thread/resume", json!({"threadId": thread}));
    let refused =
        job(&fleet, "reply", &["say: second", "--wait"]).exits(1).prints("close it there");
    assert_eq!(codes(&refused), ["thread_unavailable"]);
    other_codex.call("thread/archive", json!({"threadId": thread}));
    drop(other_codex);
    job(&fleet, "reply", &["say: third", "--wait"]).exits(1).prints("codex unarchive");

    assert_eq!(answers(&job(&fleet, "wait", &[]).ok()), ["first"]);
    assert_eq!(
        testbed::FinishedCommand::of(fleet.bare_command().args(["job", "list", "--json"])).json()["jobs"]
            [0]["statuses"],
        json!({"ok": 1})
    );
    job(&fleet, "commit", &["--branch", "kept", "-m", "Keep it"]).ok();

    host.sh(&format!("codex unarchive {}", thread.as_str().unwrap()));
    assert_eq!(answers(&job(&fleet, "retry", &[]).ok()), ["third"]);
    assert_eq!(fleet.model.count("say: second"), 0);
}

#[test]
fn a_reply_has_the_timeout_of_its_start_unless_it_gives_its_own() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    turn(&fleet, "hi", &["--timeout", "777s"]).ok();
    let timeouts = [
        ("first", &[][..], 777_000),
        ("second", &["--timeout", "888s"], 888_000),
        ("third", &[], 777_000),
    ];
    for (prompt, option, timeout_ms) in timeouts {
        job(&fleet, "reply", &[&[prompt, "--wait"], option].concat()).ok();
        let record = fleet.hosts[0].sh(&format!(
            r#"cat "$(dirname "$(grep -l {prompt} .local/state/codex-fleet/runners/*/prompt.json)")"/*.json"#
        ));
        assert!(record.contains(&format!(r#""timeoutMs":{timeout_ms}"#)), "{prompt}: {record}");
    }
}
