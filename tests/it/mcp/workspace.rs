//! Delegations, the queue and overlap, through the tools.

use serde_json::json;
use testbed::{Dialect, Fleet, Toybox};

use super::{Agent, column};

#[test]
fn delegations_are_started_listed_and_read_on_either_toybox() {
    let fleet = Fleet::start(2, Toybox::Toys(Dialect::V139));
    fleet.host("host1").install(Toybox::Builtin);
    fleet.hosts.iter().for_each(|host| drop(host.sh("mkdir repo/api")));
    let mut agent = Agent::start(&fleet, &[]);
    let start = json!({"hosts": "all", "cwd": "@/api", "prompt": "say: {host}", "title": "Review"});
    let started = agent.call("delegate_start", start);
    let ended = agent.finish(started);
    assert_eq!(ended["statuses"], json!({"ok": "host[1-2]"}));

    let listed = agent.call("delegate_list", json!({}));
    assert_eq!(column(&listed, "/result/delegations/0/title"), ["Review"; 2]);
    assert_eq!(column(&listed, "/result/delegations/0/cwd"), ["@/api"; 2]);
    let read = agent.call("delegate_read", json!({"id": ended["job"]}));
    assert_eq!(column(&read, "/result/finalMessage"), ["host1", "host2"]);
    fleet.run(["delegate", "list"]).ok().prints("Review");
}

#[test]
fn overlap_names_who_is_changing_a_file() {
    let fleet = Fleet::start(2, Toybox::None);
    fleet.host("host2").write("repo/README.md", "changed");
    let mut agent = Agent::start(&fleet, &[]);
    let named = agent.call("fleet_overlap", json!({"files": ["README.md"]}));
    assert_eq!(column(&named, "/result/changes/0/path"), [json!(null), json!("README.md")]);
    assert_eq!(
        column(&agent.call("fleet_overlap", json!({})), "/result/changes"),
        [json!([]), json!([])]
    );
}
