//! Rollouts, task lists and attempts.

use std::collections::HashSet;

use testbed::{InstalledToybox, TestFleet};

use crate::common::*;

fn list(fleet: &TestFleet, lines: impl IntoIterator<Item = String>) -> String {
    fleet
        .controller
        .write("tasks", lines.into_iter().collect::<Vec<_>>().join("\n"))
        .to_str()
        .unwrap()
        .to_owned()
}

#[test]
fn a_failed_canary_stops_the_rest_which_can_be_retried() {
    let fleet = TestFleet::start(4, InstalledToybox::None);
    let rollout = ["--batch", "1,50%", "--max-failures", "2", "--request-id", "r"];
    for _ in 0..2 {
        assert_eq!(
            turn(&fleet, "@host1 fail: 400", &rollout).exits(1).statuses(),
            ["failed", "skipped", "skipped", "skipped"]
        );
    }
    assert_eq!(fleet.model.turns().len(), 1);
    assert_eq!(job(&fleet, "retry", &[]).ok().statuses(), ["ok"; 3]);

    fleet.configure("[hosts.host2]\nssh = '127.0.0.1:1'");
    assert_eq!(
        fleet.run(["--json", "--batch", "2", "exec", "true"]).exits(1).statuses(),
        ["ok", "unreachable", "skipped", "skipped"]
    );
}

#[test]
fn each_task_goes_to_the_next_free_slot_and_none_stays_on_a_dead_host() {
    let fleet = TestFleet::start(3, InstalledToybox::None);
    fleet.host("host2").install(InstalledToybox::Builtin);
    fleet.host("host3").script("bin/codex", "exit 1");
    fleet.configure("[defaults]\nslots = 1\n[hosts.dead]\nssh = '127.0.0.1:1'");
    let tasks = list(
        &fleet,
        ["gate: slow".to_owned()].into_iter().chain((2..=7).map(|n| format!("say: {n}"))),
    );

    let mut running = fleet.spawn(["turn", "run", "--tasks", &tasks, "--wait", "--json"]);
    fleet.model.wait_for_turns(7);
    fleet.model.release("slow");
    let run = running.finish().ok().warns("dead: ").warns("host3: ");
    assert_eq!(each(&run, "/task"), ["1", "2", "3", "4", "5", "6", "7"]);
    assert_eq!(answers(&run), ["done", "2", "3", "4", "5", "6", "7"]);
    assert_eq!(each(&run, "/result/worktree"), [""; 7]);
    assert_eq!((job(&fleet, "show", &[]).results(), fleet.model.turns().len()), (run.results(), 7));
}

#[test]
fn a_host_that_is_revoked_midway_gets_no_more_of_the_backlog() {
    let fleet = TestFleet::start(2, InstalledToybox::Builtin);
    fleet.configure("[defaults]\nslots = 1");
    let tasks = list(&fleet, (0..5).map(|_| "gate: end".to_owned()));
    let mut running = fleet.spawn(["turn", "run", "--tasks", &tasks, "--wait", "--json"]);
    fleet.model.wait_at("end", 2);
    fleet.run(["hosts", "revoke", "host2"]).ok();
    fleet.model.release("end");
    let mut statuses = running.finish().exits(1).statuses();
    statuses.sort();
    assert_eq!(statuses, ["canceled", "ok", "ok", "ok", "ok"]);
    assert_eq!(fleet.model.prompts("host2").len(), 1);
}

#[test]
fn without_wait_tasks_are_assigned_at_once_and_queue_on_the_hosts() {
    let fleet = TestFleet::start(2, InstalledToybox::Builtin);
    fleet.configure(
        "[defaults]\nslots = 2\nsandbox = 'workspace-write'\n[hosts.dead]\nssh = '127.0.0.1:1'",
    );
    let task = |n| format!(r#"{{"id": "t{n}", "prompt": "gate: lid\nwrite: mine {n}"}}"#);
    fleet
        .run(["turn", "run", "--tasks", &list(&fleet, (0..8).map(task))])
        .ok()
        .warns("safe to disconnect");
    fleet.model.wait_at("lid", 4);
    let mut statuses = job(&fleet, "show", &[]).statuses();
    statuses.sort();
    assert_eq!(statuses, [["queued"; 4], ["running"; 4]].concat());

    fleet.model.release("lid");
    let worktrees = each(&job(&fleet, "wait", &[]).ok(), "/result/worktree");
    for (n, worktree) in worktrees.iter().enumerate() {
        assert_eq!(std::fs::read_to_string(format!("{worktree}/mine")).unwrap(), format!("{n}\n"));
    }
    assert_eq!((worktrees.iter().collect::<HashSet<_>>().len(), fleet.model.turns().len()), (8, 8));
    assert_eq!(each(&job(&fleet, "show", &["--task", "t3"]), "/task"), ["t3"]);
}

#[test]
fn only_tasks_that_could_share_a_checkout_get_worktrees() {
    let fleet = TestFleet::start(2, InstalledToybox::None);
    fleet
        .host("host1")
        .sh("cd repo; git clone -q . own; mkdir sub; touch sub/f; git add sub; git commit -qm sub");
    let saved = "\u{feff}{\"id\": 1, \"prompt\": \"a\", \"host\": \"host1\", \"cwd\": \"own\"}\r\n\r\n\
        {\"id\": \"é\", \"prompt\": \"b\", \"host\": \"host1\", \"cwd\": \"./sub\"}\r\n\
        {\"prompt\": \"c\", \"host\": \"host1\", \"cwd\": \"missing\"}\r\n{\"prompt\": \"d\", \"host\": \"host2\"}\r\n";
    let run = fleet
        .run(["turn", "run", "--tasks", &list(&fleet, [saved.to_owned()]), "--wait", "--json"])
        .exits(1);
    assert_eq!(each(&run, "/task"), ["1", "é", "3", "4"]);
    assert_eq!(codes(&run), ["", "", "folder_missing", ""]);
    let folders = each(&run, "/result/cwd");
    let worktrees = each(&run, "/result/worktree");
    assert!(
        folders[0].ends_with("host1/repo/own") && folders[3].ends_with("host2/repo"),
        "{run:?}"
    );
    assert_eq!(folders[1], format!("{}/sub", worktrees[1]));
}

#[test]
fn a_failed_login_skips_the_hosts_remaining_tasks() {
    let fleet = TestFleet::start(2, InstalledToybox::Builtin);
    fleet.configure("[defaults]\nslots = 1");
    let tasks = list(
        &fleet,
        (0..6).map(|n| format!(r#"{{"prompt": "gate: assigned\n@host1 fail: 401 1\nsay: {n}"}}"#)),
    );
    fleet.run(["turn", "run", "--tasks", &tasks]).ok();
    fleet.model.release("assigned");
    let mut on_host1 = job(&fleet, "wait", &["-H", "host1"]).exits(1).statuses();
    on_host1.sort();
    assert_eq!(
        (on_host1, fleet.model.prompts("host1").len()),
        (vec!["failed".into(), "skipped".into(), "skipped".into()], 1)
    );
    job(&fleet, "wait", &[]);

    // A retry moves the skipped tasks to the host that has had no trouble.
    assert_eq!(each(&job(&fleet, "retry", &["--wait"]).ok(), "/host"), ["host2"; 2]);
}

#[test]
fn runners_share_their_rate_limits_when_no_controller_waits() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    fleet.configure("[defaults]\nslots = 1");
    let tasks = list(&fleet, ["fail: 429".to_owned(), "fail: 429".to_owned()]);
    fleet.run(["turn", "run", "--tasks", &tasks]).ok();
    assert_eq!(codes(&job(&fleet, "wait", &[]).exits(1)), ["rate_limited"; 2]);
    fleet.wait_until_idle();
    // The back-off's unit tests cover the pauses. This checks that both runners use one back-off.
    let stored = fleet.hosts[0].sh("cat .local/state/codex-fleet/slots/*/backoff-*");
    let backoff: serde_json::Value = serde_json::from_str(&stored).unwrap();
    assert_eq!(backoff["strikes"], 2, "{backoff}");
    assert!(backoff["pausedUntil"].as_str() > backoff["struckAt"].as_str(), "{backoff}");
}
