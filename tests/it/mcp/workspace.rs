//! Delegations, the queue and overlap, through the tools.

use serde_json::json;
use testbed::{
    Dialect, FinishedCommand, FleetBuilder, InstalledToybox, TestFleet, TransportKind, eventually,
};

use super::{SdkClient, column, make_connect_blockable, raw_client};

#[test]
fn delegations_are_started_listed_and_read_on_either_toybox() {
    let fleet = TestFleet::start(2, InstalledToybox::Toys(Dialect::V139));
    fleet.host("host1").install(InstalledToybox::Builtin);
    fleet.hosts.iter().for_each(|host| drop(host.sh("mkdir repo/api")));
    let mut agent = SdkClient::start(&fleet, &[]);
    let prompt = "alert: The disk is full\nsay: {host}";
    let start = json!({"hosts": "all", "cwd": "@/api", "prompt": prompt, "title": "Review",
        "wait": true, "model": "gpt-6.2-sol", "returnMode": "record_only"});
    let ended = agent.call("delegate_start", start);
    assert_eq!(ended["statuses"], json!({"ok": "host[1-2]"}));

    let listed = agent.call("delegate_list", json!({}));
    assert_eq!(column(&listed, "/result/delegations/0/title"), ["Review"; 2]);
    assert_eq!(column(&listed, "/result/delegations/0/cwd"), ["@/api"; 2]);
    assert_eq!(column(&listed, "/result/delegations/0/returnMode"), ["record_only"; 2]);
    let read = agent.call("delegate_read", json!({"id": ended["job"]}));
    assert_eq!(column(&read, "/result/finalMessage"), ["host1", "host2"]);
    assert_eq!(column(&read, "/result/remarks/0"), ["Codex alerts you: The disk is full"; 2]);
    fleet.run(["delegate", "list"]).ok().prints("Review");
}

#[test]
fn collect_works_through_a_backlog_without_asking_the_hosts_for_it_again() {
    let fleet = TestFleet::start(2, InstalledToybox::Builtin);
    let mut expected = Vec::new();
    for host in fleet.hosts.iter() {
        for number in 0..200 {
            let (id, time) = (format!("{}-{number:03}", host.name), "2021-01-01T00:00:00.000Z");
            let intent = json!({
                "id": id, "status": "canceled", "mode": "local", "target": {"kind": "turn"},
                "runAt": time, "createdAt": time, "updatedAt": time,
            });
            let path = format!("repo/.codex/workspace/local/deferred/intents/{id}.json");
            host.write(path, intent.to_string());
            expected.push(id);
        }
    }
    fleet.configure("[hosts.dead]\nconnect = ['false']");
    let logins = || fleet.sshd().log().matches("Accepted publickey").count();
    let mut agent = SdkClient::start(&fleet, &[]);
    let mut got = Vec::new();
    for call in 1.. {
        let answer = agent.call("fleet_collect", json!({}));
        assert!(call > 2 || logins() == 2, "the second page comes from the journal");
        let ok = answer["statuses"]["ok"].as_str().unwrap();
        assert!(!ok.contains("dead"), "call {call} says that a host is ok without asking it");
        let runs = column(&answer, "/result/intents");
        let runs = runs.iter().filter_map(|runs| runs.as_array()).flatten();
        got.extend(runs.map(|run| run["id"].as_str().unwrap().to_owned()));
        if answer["next"].is_null() {
            break;
        }
    }
    got.sort();
    assert_eq!(got, expected);
    let other = fleet.another_controller();
    let left = FinishedCommand::of(fleet.command_on(&other[0]).args([
        "deferred",
        "collect",
        "--cursor=mcp",
        "--hosts=host[1-2]",
    ]));
    assert_eq!(left.ok().stdout, "", "the hosts' cursors have passed every result");
}

#[test]
fn collect_pages_large_results_and_leaves_the_users_cursor_alone() {
    let fleet = TestFleet::start(2, InstalledToybox::Toys(Dialect::V139));
    fleet.host("host1").install(InstalledToybox::Builtin);
    for (id, prompt) in [("a", "huge: 8000"), ("b", "huge: 50000"), ("c", "say: short")] {
        fleet.run(["deferred", "create", prompt, "--id", id]).ok();
    }
    fleet.run(["deferred", "run-due"]).ok();
    eventually("all have ended", || {
        let listed = fleet.run(["deferred", "list", "--json"]).ok().stdout;
        listed.matches(r#""status": "completed""#).count() == 6
    });

    let mut agent = SdkClient::start(&fleet, &[]);
    let mut got = Vec::new();
    loop {
        let answer = agent.call("fleet_collect", json!({}));
        assert!(answer.to_string().len() < 19_000);
        for row in answer["results"].as_array().unwrap() {
            for run in row["result"]["intents"].as_array().unwrap() {
                let length = match row["clipped"] == true {
                    true => agent.read_whole(row, "result/intents/0/finalMessage").len(),
                    false => run["finalMessage"].as_str().unwrap().len(),
                };
                got.push(format!("{} {} {length}", row["host"], run["id"]).replace('"', ""));
            }
        }
        if answer["next"].is_null() {
            break;
        }
    }
    got.sort();
    let each = |host| ["a 8000", "b 50000", "c 5"].map(|suffix| format!("{host} {suffix}"));
    assert_eq!(got, [each("host1"), each("host2")].concat());
    let again = agent.call("fleet_collect", json!({}));
    assert_eq!(column(&again, "/result/intents"), [json!([]), json!([])]);
    let theirs = fleet.run(["deferred", "collect", "--json"]).ok().json();
    assert!(column(&theirs, "/result/intents/2").iter().all(|third| !third.is_null()));
}

#[test]
fn collect_loses_no_result_to_a_canceled_call_or_to_dead_hosts() {
    let fleet = FleetBuilder::new(TransportKind::Connect, InstalledToybox::Builtin).start();
    let host = fleet.host("host1");
    make_connect_blockable(&fleet);
    fleet.run(["deferred", "create", "alert: The disk is full\nhuge: 9000"]).ok();
    eventually("the run has ended", || {
        fleet.run(["deferred", "list", "--json"]).ok().stdout.contains(r#""status": "completed""#)
    });
    fleet.configure("[hosts.'dead[001-120]']\nconnect = ['false']");
    let mut server = raw_client(&fleet);
    let collect = |hosts| json!({"name": "fleet_collect", "arguments": {"hosts": hosts}});

    host.write("blocked", "");
    let id = server.request("tools/call", collect("host1"));
    eventually("the collect is connecting", || host.home.join("waiting").exists());
    let params = json!({"requestId": id});
    server.send(json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": params}));
    server.call("ping", json!({}));
    host.sh("rm blocked");

    let answer = server.call("tools/call", collect("all"))["structuredContent"].take();
    assert_eq!(answer["results"][0]["result"]["intents"][0]["finalMessage"], "x".repeat(9000));
    assert_eq!(
        column(&answer, "/result/intents/0/remarks/0")[0],
        "Codex alerts you: The disk is full"
    );
    assert!(answer["next"].is_null() && answer.to_string().len() < 19_000);
    let again = server.call("tools/call", collect("host1"))["structuredContent"].take();
    assert_eq!(column(&again, "/result/intents"), [json!([])]);
}

#[test]
fn overlap_names_who_is_changing_a_file() {
    let fleet = TestFleet::start(2, InstalledToybox::None);
    fleet.host("host2").write("repo/README.md", "changed");
    let mut agent = SdkClient::start(&fleet, &[]);
    let named = agent.call("fleet_overlap", json!({"files": ["README.md"]}));
    assert_eq!(column(&named, "/result/changes/0/path"), [json!(null), json!("README.md")]);
    assert_eq!(
        column(&agent.call("fleet_overlap", json!({})), "/result/changes"),
        [json!([]), json!([])]
    );
}
