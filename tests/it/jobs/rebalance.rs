//! The tasks of a list move to idle hosts, and a follower sends those that a killed command left.

use serde_json::{Value, json};
use testbed::{
    FinishedCommand, InstalledToybox, RpcClient, RunningCommand, Signal, TestFleet, eventually,
};

use crate::common::*;

fn two_hosts_with_one_slot() -> TestFleet {
    let fleet = TestFleet::start(2, InstalledToybox::Builtin);
    fleet.configure("[defaults]\nslots = 1");
    fleet
}

/// Writes a list of tasks, `task 0` and so on, that each play `script`.
fn write_list(fleet: &TestFleet, count: usize, script: &str) -> Vec<String> {
    let prompts: Vec<_> = (0..count).map(|number| format!("task {number}")).collect();
    prompts.iter().for_each(|prompt| fleet.model.script(prompt, script));
    fleet.controller.write("tasks", prompts.join("\n"));
    prompts
}

fn listed(fleet: &TestFleet) -> Value {
    FinishedCommand::of(fleet.bare_command().args(["job", "list", "--json"])).json()["jobs"][0]
        ["statuses"]
        .clone()
}

fn follow(fleet: &TestFleet) -> RunningCommand {
    RunningCommand::start(fleet.bare_command().args(["job", "wait", "last", "--json"]))
}

#[test]
fn queued_tasks_leave_a_slow_host_once_however_many_follow() {
    let fleet = two_hosts_with_one_slot();
    // This host looks idle, and must get nothing.
    fleet.configure("[hosts.dead]\nssh = '127.0.0.1:1'");
    let prompts = write_list(&fleet, 6, "@host1 gate: slow\nsay: {host}");
    fleet.run(["turn", "run", "--tasks", "tasks"]).ok();
    fleet.model.wait_at("slow", 1);
    let laptop = fleet.another_controller();
    let on_laptop = |args: &[&str]| RunningCommand::start(fleet.command_on(&laptop[0]).args(args));
    let find = ["job", "list", "-H", "all"];
    on_laptop(&find).finish().ok();
    let from_laptop = ["job", "wait", "last", "--json", "--connect-timeout", "5m"];
    let followers = [on_laptop(&from_laptop), follow(&fleet), follow(&fleet)];

    eventually("host2 has had all but one", || fleet.model.prompts("host2").len() == 5);
    fleet.model.release("slow");
    for mut follower in followers {
        let run = follower.finish().ok();
        assert_eq!(answers(&run), each(&run, "/host"));
        assert_eq!(answers(&run).iter().filter(|host| *host == "host2").count(), 5, "{run:?}");
    }
    assert!(prompts.iter().all(|prompt| fleet.model.count(prompt) == 1));
    on_laptop(&find).finish().ok().prints("6 ok");
    job(&fleet, "show", &["--history"]).prints("moved to host2 before it started");
    fleet.wait_until_idle();
    job(&fleet, "prune", &[]).ok();
    assert_eq!(listed(&fleet), Value::Null);
}

#[test]
fn a_queued_task_stays_if_its_attachment_can_no_longer_be_sent() {
    let fleet = two_hosts_with_one_slot();
    fleet.controller.write("tasks", "gate: slow\nsay: fast\n@host1 gate: slow\n");
    fleet.controller.write("notes", "as attached");
    fleet.run(["turn", "run", "--tasks", "tasks", "--attach", "notes"]).ok();
    fleet.model.wait_at("slow", 1);
    fleet.controller.write("notes", "edited since");

    let mut follower = follow(&fleet);
    follower.expect_stderr("it has changed since it was attached");
    fleet.model.release("slow");
    assert_eq!(each(&follower.finish().ok(), "/host"), ["host1", "host2", "host1"]);
}

#[test]
fn a_move_that_died_after_its_tombstone_is_finished_or_canceled_by_the_next_command() {
    let fleet = two_hosts_with_one_slot();
    write_list(&fleet, 6, "@host1 gate: slow\nsay: {host}");
    fleet.run(["turn", "run", "--tasks", "tasks"]).ok();
    fleet.model.wait_at("slow", 1);
    let laptop = fleet.another_controller();
    let on_laptop = |args: &[&str]| FinishedCommand::of(fleet.command_on(&laptop[0]).args(args));
    on_laptop(&["job", "list", "-H", "all"]).ok();

    // This is all that a controller has done if it dies between the two steps.
    let mut serve = fleet.hosts[0].command(testbed::codex_fleet());
    let mut toybox = RpcClient::start(serve.args(["toybox", "serve", "--cwd", "repo"]));
    let turns = toybox.call("runner.list", json!({}))["turns"].take();
    for turn in turns.as_array().unwrap() {
        toybox.call("runner.withdraw", json!({"id": turn["request"]["id"], "to": "host2"}));
    }
    drop(toybox);
    let moved = each(&job(&fleet, "show", &["-H", "host1", "--status", "skipped"]), "/task");
    let [wanted, unwanted] = &moved[..] else { panic!("the running turn must stay: {moved:?}") };
    on_laptop(&["job", "retry", "last", "--task", wanted]).exits(2).warns("--rerun");

    assert_eq!(job(&fleet, "cancel", &["--task", unwanted]).ok().statuses(), ["canceled"]);
    assert_eq!(answers(&job(&fleet, "wait", &["--task", wanted]).ok()), ["host2"]);
    fleet.model.release("slow");
    let mut statuses = job(&fleet, "wait", &[]).statuses();
    statuses.sort();
    assert_eq!(statuses, ["canceled", "ok", "ok", "ok", "ok", "ok"]);
    assert_eq!(fleet.model.turns().len(), 5);
    on_laptop(&["job", "list", "-H", "all"]).ok();
    assert_eq!(
        answers(&on_laptop(&["job", "wait", "last", "--json", "--task", wanted])),
        ["host2"]
    );
}

#[test]
fn a_follower_sends_what_a_killed_list_had_not_sent() {
    let fleet = two_hosts_with_one_slot();
    let prompts = write_list(&fleet, 7, "gate: {host}");
    let mut first = fleet.spawn(["turn", "run", "--tasks", "tasks", "--wait"]);
    ["host1", "host2"].iter().for_each(|gate| fleet.model.wait_at(gate, 1));
    eventually("the journal has both turns", || listed(&fleet)["running"] == 2);
    first.signal(Signal::KILL);
    first.finish();
    assert_eq!(listed(&fleet), json!({"running": 2, "skipped": 5}));
    job(&fleet, "show", &["--task", "3", "--task", "4"]).prints("job wait");
    assert_eq!(job(&fleet, "cancel", &["--task", "4"]).ok().statuses(), ["canceled"]);

    // Ctrl-C only leaves, also in a follower that has taken tasks over.
    let mut second = follow(&fleet);
    let taken_over = json!({"running": 2, "queued": 4, "canceled": 1});
    eventually("the follower has the tasks", || listed(&fleet) == taken_over);
    second.signal(Signal::INT);
    second.finish().exits(130);
    assert_eq!(listed(&fleet), json!({"running": 2, "skipped": 4, "canceled": 1}));

    let followers = [follow(&fleet), follow(&fleet)];
    ["host1", "host2"].iter().for_each(|gate| fleet.model.release(gate));
    for mut follower in followers {
        assert_eq!(follower.finish().statuses(), ["ok", "ok", "ok", "canceled", "ok", "ok", "ok"]);
    }
    let counts: Vec<_> = prompts.iter().map(|prompt| fleet.model.count(prompt)).collect();
    assert_eq!(counts, [1, 1, 1, 0, 1, 1, 1]);
}

#[test]
fn a_follower_does_not_go_on_with_a_killed_rollout() {
    let fleet = two_hosts_with_one_slot();
    write_list(&fleet, 3, "gate: canary");
    let mut rollout = fleet.spawn(["turn", "run", "--tasks", "tasks", "--wait", "--batch", "1,2"]);
    fleet.model.wait_at("canary", 1);
    rollout.signal(Signal::KILL);
    rollout.finish();
    fleet.model.release("canary");
    assert_eq!(job(&fleet, "wait", &[]).statuses(), ["ok", "skipped", "skipped"]);
    assert_eq!(fleet.model.turns().len(), 1);
}
