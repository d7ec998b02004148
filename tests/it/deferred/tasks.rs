//! Deferred runs and schedules that are divided into tasks: repositories, attempts and templates.

use serde_json::json;
use testbed::{TestFleet, eventually};

use super::schedules::{add_nightly, set_down_since};
use super::{deferred, ids, job_statuses, kill, start};
use crate::common::{answers, codes, each};

/// Makes a repository for each name, whose one file has that name in it, and returns their list.
fn repositories(fleet: &TestFleet, names: &str) -> String {
    fleet.controller.sh(&format!(
        "for name in {names}; do git init -q $name; echo $name >$name/name; git -C $name add .; \
         git -C $name -c user.name=A -c user.email=a@example.com commit -qm One; \
         echo \"$PWD/$name\"; done >list"
    ));
    fleet.controller.home.join("list").to_str().unwrap().to_owned()
}

#[test]
fn attempts_are_spread_once_even_over_hosts_that_share_a_queue() {
    let fleet = start(2);
    fleet.configure(&format!("[hosts.host2]\ncwd = {:?}", fleet.host("host1").workspace()));
    let create = |more: &[&str]| {
        let prompt = "say: on {{ host }}";
        let options = ["--id", "x", "--template", "--spread", "--sandbox", "read-only"];
        fleet.run([&["deferred", "create", prompt][..], &options, more].concat())
    };
    create(&["--attempts", "3", "--dry-run"]).ok().prints("due now: say: on host2");
    create(&["--attempts", "3"]).ok().prints("created x.3").warns("job wait x");
    let mut said = answers(&fleet.run(["job", "wait", "x", "--json"]).ok());
    said.sort();
    assert_eq!(said, ["on host1", "on host1", "on host2"]);

    create(&["--attempts", "3"]).ok().prints("x.2 was there already");
    create(&["--attempts", "3", "-H", "host2"]).warns("first used with the hosts");
    assert_eq!(codes(&create(&["--attempts", "4", "--json"]).exits(1)), ["request_conflict"; 2]);
    let other_tasks = ["create", "hi", "--id", "x", "--repo", "/srv/a", "--repo", "/srv/b"];
    assert_eq!(codes(&deferred(&fleet, &other_tasks).exits(1)), ["request_conflict"; 2]);
    assert_eq!(job_statuses(&fleet), [json!({"ok": 3})]);
    assert_eq!(fleet.model.turns().len(), 3);
}

#[test]
fn tasks_that_are_sent_together_are_due_in_their_order_and_can_be_followed() {
    let fleet = start(1);
    fleet.configure("[defaults]\nslots = 1");
    let create = ["create", "gate: never", "--id", "x", "--attempts", "40", "--sandbox=read-only"];
    deferred(&fleet, &create).ok();
    let in_order: Vec<_> = (1..=40).map(|number| format!("x.{number}")).collect();
    assert_eq!(ids(&deferred(&fleet, &["list"]).ok(), "host1"), in_order);
    fleet.model.wait_at("never", 1);
    let statuses = fleet.run(["job", "show", "x", "--json"]).statuses();
    assert_eq!(statuses, [&["running"][..], &["queued"; 39]].concat());
}

#[test]
fn the_first_attempt_to_succeed_cancels_the_others() {
    let fleet = start(2);
    let prompt = "@host2 gate: never\nsay: done";
    deferred(&fleet, &["create", prompt, "--id", "race", "--first"]).ok();
    let mut statuses = fleet.run(["job", "wait", "race", "--json"]).ok().statuses();
    statuses.sort();
    assert_eq!(statuses, ["canceled", "ok"]);
}

#[test]
fn a_schedule_deals_repositories_and_one_time_is_one_job() {
    let fleet = start(2);
    fleet.configure("[defaults]\nslots = 1");
    let first = fleet.host("host1");
    let list = repositories(&fleet, "api cli web");
    let prompt = "gate: g\nrun: cat name\noutput:";
    let add = |more: &[&str]| add_nightly(&fleet, "x", prompt, more);
    let missing = fleet.controller.home.join("missing");
    let api = list.replace("/list", "/api");
    add(&["--repo", &api, "--repo", missing.to_str().unwrap(), "-H", "host1"])
        .exits(1)
        .warns("task missing: ");
    assert_eq!(first.sh("find .local/state -name refs -prune -o -name 'stored-*' -print"), "");

    add(&["--repos", &list]).ok().prints("tasks: api, web").prints("tasks: cli");
    add(&["--repos", &list]).ok().prints("kept x");
    add(&["--repos", &list, "-H", "host2"]).exits(1).warns("other tasks");
    kill(&fleet, "toybox wait");
    fleet.hosts.iter().for_each(|host| set_down_since(host, "2020-12-30T12:00:00Z"));
    fleet.run(["schedule", "list"]).ok().prints("2 tasks: ");
    fleet.model.wait_at("g", 2);

    // The task that waits for a slot is in the job too.
    fleet.run(["job", "list", "-H", "all"]).ok();
    assert_eq!(job_statuses(&fleet), [json!({"queued": 1, "running": 2})]);
    fleet.model.release("g");
    let has_run = || {
        let listed = fleet.run(["schedule", "list", "--json"]).ok();
        each(&listed, "/result/schedules/0/lastRun/status") == ["completed"; 2]
    };
    eventually("every task has run", has_run);
    assert_eq!(ids(&deferred(&fleet, &["collect"]).ok(), "host2"), ["x-20201231-013000.cli"]);
    assert_eq!(job_statuses(&fleet), [json!({"ok": 3})]);

    // A host that is left with no task gives up the one that it had.
    add(&["--repo", &api, "--replace"]).ok().prints("tasks: none");
    fleet.run(["schedule", "remove", "x"]).ok();
    fleet.wait_until_idle();
    // Collecting has shown every task, so nothing keeps the job or the caches.
    fleet.run(["job", "prune"]).ok();
    assert!(job_statuses(&fleet).is_empty());
    for host in fleet.hosts.iter() {
        assert_eq!(host.sh("ls -A .local/state/codex-fleet/repos"), "");
    }
    assert_eq!(fleet.model.turns().len(), 3);
}
