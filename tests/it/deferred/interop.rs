//! codex-toys and the built-in toybox on one queue. The other modules run our controller against
//! real releases too, when `CODEX_TOYS` names them.

use serde_json::{Value, json};
use testbed::{Dialect, FinishedCommand, InstalledToybox, Signal, TestFleet, eventually};

use super::{QueueFolder, collect, deferred, ids};
use crate::common::result;

#[test]
fn either_takes_over_the_files_of_the_other() {
    let fleet = TestFleet::start(1, InstalledToybox::Toys(Dialect::V139));
    let queue = QueueFolder::of(&fleet, "host1");
    queue.host.install(InstalledToybox::Builtin);
    let switch = |toybox: &str| fleet.configure(&format!("[defaults]\ntoybox = {toybox:?}"));
    let answer = |id: &str| {
        let run = result(&deferred(&fleet, &["pull", id]).ok());
        run["outputs"][0]["output"]["turn"]["outputText"].clone()
    };

    switch("codex-toys");
    deferred(&fleet, &["create", "say: by toys", "--id", "a"]).ok();
    deferred(&fleet, &["run-due"]).ok();
    assert_eq!(collect(&fleet, &[]), ["a"]);
    deferred(&fleet, &["create", "gate: g\nsay: by us", "--id", "b"]).ok();

    switch("builtin");
    assert_eq!(answer("a"), "by toys");
    let mut running = fleet.spawn(["deferred", "run-due"]);
    fleet.model.wait_at("g", 1);
    deferred(&fleet, &["create", "say: early", "--id", "c", "--at", "2h"]).ok();

    switch("codex-toys");
    assert!(ids(&deferred(&fleet, &["run-due", "--rerun"]).ok(), "host1").is_empty());
    fleet.model.release("g");
    running.finish().ok();
    assert_eq!(answer("b"), "by us");

    switch("builtin");
    let laptop = fleet.another_controller();
    let collect = || {
        ids(
            &FinishedCommand::of(
                fleet.command_on(&laptop[0]).args(["deferred", "collect", "--json"]),
            )
            .ok(),
            "host1",
        )
    };
    assert_eq!(collect(), ["b"]);
    switch("codex-toys");
    queue.edit("intents/c", "/runAt", super::LONG_AGO);
    assert_eq!(ids(&deferred(&fleet, &["run-due"]).ok(), "host1"), ["c"]);
    assert_eq!(collect(), ["c"]);
    switch("builtin");
    assert!(collect().is_empty());
    fleet.wait_until_idle();
    assert_eq!(fleet.model.turns().len(), 3);
}

#[test]
#[ignore = "needs CODEX_TOYS"]
fn real_toys_client_works_against_the_builtin_queue() {
    for (dialect, program) in Dialect::real_releases() {
        use_queue_with_real_client(*dialect, program);
    }
}

fn use_queue_with_real_client(dialect: Dialect, program: &std::path::Path) {
    let fleet = TestFleet::start(1, InstalledToybox::Toys(dialect));
    let host = fleet.host("host1");
    host.install(InstalledToybox::Builtin);
    let client = |args: &[&str]| -> Value {
        let mut command = fleet.controller.command(program);
        command
            .args(["--ssh", "host1", "--cwd"])
            .arg(host.workspace())
            .arg(format!("--{}-command", dialect.subcommand()));
        command.arg(host.home.join(".local/share/codex-fleet/bin/codex-fleet"));
        command.args([dialect.name("workspace"), dialect.name("deferred")]);
        FinishedCommand::of(command.args(args).arg("--json")).ok().json()
    };
    let create = |id: &str, at: &str| {
        let params =
            json!({"id": id, "runAt": at, "target": {"kind": "turn", "prompt": "say: hi"}});
        client(&["create", "--params-json", &params.to_string()])
    };
    assert_eq!(create("now", "2020-01-01")["intent"]["runAt"], super::LONG_AGO);
    create("far", "2099-01-01T00:00:00Z");
    let queue = QueueFolder { host: host.clone(), folder: Dialect::V139.queue(&host.workspace()) };
    queue.wait_for("now", "completed");
    queue.write_pending("found", json!({}));
    assert_eq!(
        client(&["run-due"])["executions"][0]["output"]["turn"]["outputText"],
        "echo: found"
    );
    assert_eq!(client(&["cancel", "far"])["intent"]["status"], "canceled");
    assert_eq!(
        client(&["read", "now", "--include-output"])["outputs"][0]["output"]["turn"]["outputText"],
        "hi"
    );
    assert_eq!(client(&["list"])["intents"].as_array().unwrap().len(), 3);
    assert_eq!(client(&["collect"])["intents"].as_array().unwrap().len(), 3);
    assert_eq!(client(&["collect"])["intents"], json!([]));
    assert_eq!(client(&["prune", "--older-than-days", "1"])["inspected"], 3);
    fleet.wait_until_idle();
}

#[test]
fn a_client_that_sends_no_acknowledgement_moves_the_cursor_by_collecting() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    QueueFolder::of(&fleet, "host1").write_finished("a", &super::day(1), "");
    let call = |method: &str| fleet.run(["workspace", method, "--json"]).ok();
    assert_eq!(ids(&call("deferred.collect"), "host1"), ["a"]);
    let again = call("deferred.collect");
    assert!(ids(&again, "host1").is_empty());
    assert_eq!(result(&again)["previousCursor"]["lastIntentId"], "a");
}

#[test]
fn a_collect_lost_under_another_host_name_is_recovered_once() {
    let fleet = TestFleet::start(1, InstalledToybox::Toys(Dialect::V139));
    fleet.configure("[hosts.twin]\nssh = 'host1'");
    let queue = QueueFolder::of(&fleet, "host1");
    queue.write_finished("a", &super::day(1), "");
    queue.host.script("bin/lossy", r#"codex-toys "$@" | sed -u /collectedAt/d"#);
    let mut lost = fleet.spawn(["deferred", "collect", "-H", "twin", "--toybox-command", "lossy"]);
    eventually("the cursor moves", || queue.path("collect-cursors/default").exists());
    lost.signal(Signal::KILL);
    lost.finish();
    fleet.wait_until_idle();

    queue.host.install(InstalledToybox::Builtin);
    assert_eq!(collect(&fleet, &["-H", "host1"]), ["a"]);
    assert!(collect(&fleet, &["-H", "host1"]).is_empty());
}
