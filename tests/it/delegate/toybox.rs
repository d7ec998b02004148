//! The built-in toybox's `delegation.*`, called as codex-toys' client calls them.

use serde_json::{Value, json};
use testbed::{
    FleetBuilder, InstalledToybox, RpcClient, TestFleet, TransportKind, codex_fleet, eventually,
};

use super::{FILE, assert_untrusted, serve, start};

fn fleet() -> TestFleet {
    start(FleetBuilder::new(TransportKind::Connect, InstalledToybox::Builtin))
}

pub(super) fn ending(rpc: &mut RpcClient, id: &Value) -> Value {
    let mut reading = Value::Null;
    eventually("the turn ends", || {
        reading = rpc.call("delegation.read", json!({"delegationId": id}));
        reading["delegation"]["status"] != "active"
    });
    reading
}

#[test]
fn every_method_is_served_and_a_turn_outlives_its_connection() {
    let fleet = fleet();
    let host = &fleet.hosts[0];
    let mut rpc = serve(host, codex_fleet());
    let params = json!({
        "cwd": "@/repos/api", "prompt": "gate: g\nsay: one", "groupId": "g",
        "sandbox": "workspace-write", "metadata": {"ticket": 7},
    });
    let started = rpc.call("delegation.start", params);
    let id = &started["delegation"]["id"];
    let thread = &started["delegation"]["codexThreadId"];
    rpc.process.close_stdin().finish().ok();
    fleet.model.wait_at("g", 1);
    let turn = &fleet.model.turns()[0];
    assert_eq!(json!([thread, started["turnId"]]), json!([turn.thread_id, turn.turn_id]));

    let mut rpc = serve(host, codex_fleet());
    assert_eq!(
        rpc.call("delegation.listGroups", json!({}))["groups"],
        json!([{"groupId": "g", "total": 1, "active": 1, "terminal": 0, "pendingWake": false}])
    );
    assert_eq!(rpc.call("delegation.flushResults", json!({}))["flushed"], json!([]));
    let resumed = rpc.call("delegation.resume", json!({"threadId": thread, "title": "Renamed"}));
    assert_eq!(resumed["delegation"]["status"], "active");
    fleet.model.release("g");
    // The runner stores the turn's end without being asked.
    eventually("the file has the answer", || host.read(FILE).contains(r#""lastFinal": "one""#));

    let sent = rpc.call("delegation.send", json!({"threadId": thread, "prompt": "fail: 429"}));
    let reading = ending(&mut rpc, id);
    assert_eq!(reading["terminalTurnIds"], json!([started["turnId"], sent["turnId"]]));
    assert_eq!(json!([reading["latestStatus"], reading["lastFinal"]]), json!(["failed", null]));
    rpc.call("delegation.setPolicy", json!({"groupId": "g", "returnPolicy": "immediate"}));
    let record = &rpc.call("delegation.flushResults", json!({"groupId": "g"}))["flushed"][0];
    assert_eq!(
        json!([record["title"], record["returnMode"], record["metadata"]["ticket"]]),
        json!(["Renamed", "wake_on_done", 7])
    );
    assert_eq!(record["metadata"]["codexFleet"]["error"]["code"], "rate_limited");

    let idle = rpc.call("delegation.start", json!({"cwd": "@", "sandbox": "workspace-write"}));
    assert_eq!(json!([idle["delegation"]["status"], idle["turnId"]]), json!(["idle", null]));
    let id = &idle["delegation"]["id"];
    rpc.call("delegation.send", json!({"id": id, "prompt": "run: touch made\nsay: two"}));
    assert_eq!(ending(&mut rpc, id)["lastFinal"]["text"], "two");
    assert!(host.workspace().join("made").exists());
    let targets = rpc.call("delegation.list", json!({}))["targets"].take();
    let kinds = [0, 1].map(|at| [&targets[at]["id"], &targets[at]["kind"]]);
    assert_eq!(json!(kinds), json!([["@", "recent"], ["@/repos/api", "repo"]]));

    for (method, params, why) in [
        ("start", json!({"cwd": "@/../x", "prompt": "hi"}), "leads out of the workspace"),
        ("start", json!({"prompt": "hi"}), "names no folder"),
        ("start", json!({"cwd": "@", "sandbox": "read-only", "permissions": "p"}), "not both"),
        ("send", json!({"id": "nothing", "prompt": "hi"}), "no delegation"),
        ("send", json!({"id": id}), "prompt is missing"),
        ("setPolicy", json!({"id": id, "returnMode": "soon"}), "unknown variant `soon`"),
    ] {
        let error = rpc.try_call(&format!("delegation.{method}"), params).unwrap_err();
        assert!(error["message"].as_str().unwrap().contains(why), "{error}");
    }
    assert_eq!(fleet.model.turns().len(), 3);
    assert_untrusted(host);
}

#[test]
fn toyboxes_at_once_lose_no_record_and_start_one_turn_in_a_thread() {
    let fleet = fleet();
    let mut sessions: Vec<_> = (0..6).map(|_| serve(&fleet.hosts[0], codex_fleet())).collect();
    let mut at_once = |method: &str, params: Value| -> Vec<_> {
        let ids: Vec<_> =
            sessions.iter_mut().map(|rpc| rpc.request(method, params.clone())).collect();
        sessions.iter_mut().zip(ids).filter_map(|(rpc, id)| rpc.reply(id).ok()).collect()
    };
    // Two of the six wait for a slot.
    let started = at_once("delegation.start", json!({"cwd": "@", "prompt": "gate: g"}));
    assert_eq!(started.iter().filter(|reply| reply["turnId"].is_string()).count(), 6);
    assert_eq!(at_once("delegation.listGroups", json!({})).len(), 6);
    fleet.model.release("g");
    eventually("all have ended", || {
        fleet.hosts[0].read(FILE).matches(r#""complete""#).count() == 6
    });

    let send = json!({"id": started[0]["delegation"]["id"], "prompt": "gate: h"});
    assert_eq!(at_once("delegation.send", send).len(), 1);
}

#[test]
fn unknown_fields_are_kept_and_a_damaged_file_is_reported_untouched() {
    let fleet = fleet();
    let host = &fleet.hosts[0];
    let record = json!({"id": "d", "status": "reported", "reportedAt": "then", "later": [1]});
    host.write(FILE, json!({"delegations": [record], "pendingWakes": [{"id": "w"}]}).to_string());
    let mut rpc = serve(host, codex_fleet());
    rpc.call("delegation.setPolicy", json!({"id": "d", "returnMode": "manual"}));
    let stored: Value = serde_json::from_str(&host.read(FILE)).unwrap();
    let record = &stored["delegations"][0];
    assert_eq!(
        json!([
            record["returnMode"],
            record["reportedAt"],
            record["later"],
            stored["pendingWakes"]
        ]),
        json!(["manual", "then", [1], [{"id": "w"}]])
    );

    let unreadable = json!({"id": "e", "status": "active", "codexThreadId": "no id of Codex's"});
    host.write(FILE, json!({"delegations": [unreadable, record]}).to_string());
    assert_eq!(super::list(&fleet)[1]["id"], "d");
    fleet.run(["delegate", "read", "e"]).exits(1);

    host.write(FILE, r#"{"delegations": [{"id": "#);
    fleet.run(["delegate", "list"]).exits(1).warns("delegations.json: the file is damaged");
    fleet.run(super::delegate("hi", &[])).exits(1).prints("delegations.json: the file is damaged");
    assert_eq!(host.read(FILE), r#"{"delegations": [{"id": "#);
    assert_eq!(fleet.model.turns().len(), 0);
}

#[test]
fn a_link_among_the_files_is_not_written_through() {
    let fleet = fleet();
    let host = &fleet.hosts[0];
    host.write("other/file", "{}");
    for (link, target) in [
        ("local/delegations.lock", "other/file"),
        ("local/delegations.json", "other/file"),
        ("local/.gitignore", "other/new"),
        ("local", "other"),
    ] {
        let link = format!("repo/.codex/workspace/{link}");
        host.sh(&format!(
            "rm -rf repo/.codex; mkdir -p $(dirname {link}); ln -s ~/{target} {link}"
        ));
        let run = fleet.run(super::delegate("hi", &["--wait"]));
        if !link.ends_with(".gitignore") {
            run.exits(1).prints("has a link, which is not followed");
        }
        assert_eq!([host.sh("ls -A other"), host.read("other/file")], ["file", "{}"]);
    }
}

#[test]
fn every_advertised_method_is_dispatched_and_scripts_are_not() {
    let fleet = fleet();
    let mut rpc = serve(&fleet.hosts[0], codex_fleet());
    let advertised = rpc.call("toybox.initialize", json!({}))["capabilities"].take();
    let mut is_served = |method: &str| {
        rpc.try_call(method, json!({})).err().is_none_or(|error| error["code"] != -32601)
    };
    for method in advertised["toyboxMethodMetadata"].as_array().unwrap() {
        assert!(is_served(method["name"].as_str().unwrap()), "{method}");
        assert!(method["description"].as_str().unwrap().ends_with('.'), "{method}");
    }
    assert!(is_served("dispatch.list") && !is_served("functions.nothing"));
}
