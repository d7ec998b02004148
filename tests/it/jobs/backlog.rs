//! A host that is broken, or whose account is refused, must not use up a list of tasks.

use testbed::{
    FinishedCommand, FleetBuilder, InstalledToybox, IsolatedHost, OLD_CODEX, TestFleet,
    TransportKind, eventually,
};

use crate::common::*;

/// A limit that resets at the start of 2038.
const USED_UP: &str = "fail: plan=2145916800";
const RESET: &str = "2038-01-01 00:00 UTC";

/// Runs `count` tasks that each play `script`.
fn backlog(fleet: &TestFleet, count: usize, script: &str, more: &[&str]) -> FinishedCommand {
    let line = |number| {
        serde_json::json!({"prompt": format!("{script}\ntask {number}")}).to_string() + "\n"
    };
    let file = fleet.controller.write("tasks.jsonl", (0..count).map(line).collect::<String>());
    fleet.run([&["turn", "run", "--json", "--tasks", file.to_str().unwrap()], more].concat())
}

fn with_one_slot(hosts: usize, toybox: InstalledToybox) -> TestFleet {
    let fleet = TestFleet::start(hosts, toybox);
    fleet.configure("[defaults]\nslots = 1");
    fleet
}

fn count_of(run: &FinishedCommand, status: &str) -> usize {
    run.statuses().iter().filter(|found| *found == status).count()
}

#[test]
fn each_refusal_of_the_provider_has_its_own_code() {
    let prompt =
        format!("@host1 {USED_UP}\n@host2 fail: quota\n@host3 fail: model\n@host4 fail: capacity");
    let run = turn(&TestFleet::start(4, InstalledToybox::None), &prompt, &[]).prints(RESET);
    assert_eq!(codes(&run), ["rate_limited", "no_quota", "model_not_found", "model_at_capacity"]);
    assert_eq!(each(&run, "/result/usageLimit/resetsAt")[0], "2038-01-01T00:00:00Z");

    // The older Codex reports only the HTTP status, so an empty quota reads as a rate limit.
    let older = FleetBuilder::new(TransportKind::Ssh, InstalledToybox::None)
        .codex(OLD_CODEX)
        .hosts(4)
        .start();
    let run = turn(&older, &prompt, &[]).prints(RESET);
    assert_eq!(
        codes(&run),
        ["rate_limited", "rate_limited", "model_not_found", "model_at_capacity"]
    );
}

#[test]
fn an_account_that_cannot_work_costs_one_task_and_the_rest_go_elsewhere() {
    let fleet = with_one_slot(4, InstalledToybox::None);
    fleet.host("host1").install(InstalledToybox::Builtin);
    let script = format!("@host1 {USED_UP}\n@host2 fail: quota\n@host3 fail: model");
    let run = backlog(&fleet, 8, &script, &["--wait"]).exits(1);
    assert_eq!((count_of(&run, "failed"), count_of(&run, "ok")), (3, 5), "{run:?}");
}

#[test]
fn with_no_other_host_the_unsent_tasks_are_kept_for_a_retry() {
    let fleet = with_one_slot(1, InstalledToybox::Builtin);
    let run = backlog(&fleet, 3, &format!("{USED_UP} 1"), &["--wait"]).exits(1);
    assert_eq!(run.statuses(), ["failed", "skipped", "skipped"]);
    assert!(each(&run, "/error/message").iter().all(|message| message.contains(RESET)), "{run:?}");
    assert_eq!(fleet.model.turns().len(), 1);

    assert_eq!(job(&fleet, "retry", &[]).prints(RESET).statuses(), ["skipped"; 2]);
    let reply = job(&fleet, "reply", &["more", "--task", "1"]);
    assert_eq!(reply.prints(RESET).statuses(), ["skipped"]);
    assert_eq!(fleet.model.turns().len(), 1);
    assert_eq!(job(&fleet, "retry", &["--rerun", "--task", "2"]).statuses(), ["failed"]);
}

#[test]
fn a_retry_asks_the_account_whether_a_known_limit_has_been_lifted() {
    let fleet = with_one_slot(1, InstalledToybox::Builtin);
    fleet.model.log_in(&fleet.hosts[0], 86_400);
    fleet.controller.write("tasks", format!("{USED_UP}\nsay: second\n"));
    let run = fleet.run(["turn", "run", "--json", "--wait", "--tasks", "tasks"]);
    assert_eq!(run.statuses(), ["failed", "skipped"]);

    fleet.model.set_limit(100, 2_145_916_800);
    assert_eq!(job(&fleet, "retry", &[]).statuses(), ["skipped"]);
    fleet.model.set_limit(10, 2_145_916_800);
    assert_eq!(answers(&job(&fleet, "retry", &[]).ok()), ["second"]);
}

#[test]
fn detached_tasks_wait_for_the_reset_and_say_so() {
    let fleet = with_one_slot(1, InstalledToybox::Builtin);
    backlog(&fleet, 3, USED_UP, &[]).ok();
    eventually("two tasks wait for the reset", || {
        let warnings = each(&job(&fleet, "show", &[]), "/result/warnings/0");
        warnings.iter().filter(|warning| warning.ends_with(RESET)).count() == 2
    });
    assert_eq!(count_of(&job(&fleet, "show", &[]), "queued"), 2);
    assert_eq!(count_of(&job(&fleet, "cancel", &[]).ok(), "canceled"), 2);
    assert_eq!(fleet.model.turns().len(), 1);
}

#[test]
fn deferred_turns_stay_pending_until_the_account_works_again() {
    let fleet = with_one_slot(1, InstalledToybox::Builtin);
    fleet.run(["deferred", "create", USED_UP, "--id", "first"]).ok();
    eventually("the first intent has failed", || {
        fleet.run(["deferred", "list"]).stdout.contains("failed")
    });
    fleet.run(["deferred", "create", "later", "--id", "second"]).ok();
    fleet.run(["deferred", "run-due"]).exits(1).warns(RESET);
    fleet.run(["deferred", "list"]).prints("pending");
    assert_eq!(fleet.model.count("later"), 0);

    turn(&fleet, "the account works", &[]).ok();
    eventually("the second intent runs", || fleet.model.count("later") == 1);
}

#[test]
fn tasks_that_a_host_fails_before_their_prompt_move_to_another() {
    let fleet = with_one_slot(4, InstalledToybox::Builtin);
    let mut full = IsolatedHost::of(fleet.host("host1"));
    full.fill_disk();
    fleet.host("host2").write("unprepared", "");
    for host in ["host1", "host2", "host4"] {
        fleet.host(host).sh("mkdir repo/app");
    }
    let lines: String = (0..6)
        .map(|number| format!("{{\"prompt\": \"task {number}\", \"cwd\": \"app\"}}\n"))
        .collect();
    let file = fleet.controller.write("tasks.jsonl", lines);
    let run = fleet.run([
        "turn",
        "run",
        "--json",
        "--wait",
        "--tasks",
        file.to_str().unwrap(),
        "--setup",
        "[ ! -e ~/unprepared ]",
    ]);
    assert_eq!(each(&run.ok(), "/host"), ["host4"; 6]);
    assert_eq!(fleet.model.turns().len(), 6);
    assert_eq!(job(&fleet, "show", &[]).statuses(), ["ok"; 6]);
}

#[test]
fn a_provider_that_refuses_one_host_costs_two_tasks() {
    let fleet = with_one_slot(2, InstalledToybox::None);
    let lines: String = (0..8).map(|number| format!("task {number}\n")).collect();
    (0..8).for_each(|number| {
        fleet.model.script(&format!("task {number}"), "@host1 fail: 400\n@host2 gate: slow")
    });
    let file = fleet.controller.write("tasks", lines);
    let mut running =
        fleet.spawn(["turn", "run", "--jsonl", "--wait", "--tasks", file.to_str().unwrap()]);
    for _ in 0..2 {
        assert_eq!(running.event(|event| event["type"] == "result")["status"], "failed");
    }
    fleet.model.release("slow");
    running.finish().exits(1);
    assert_eq!(["host1", "host2"].map(|host| fleet.model.prompts(host).len()), [2, 6]);
}

#[test]
fn a_plain_retry_moves_the_unsent_tasks_of_a_bad_host() {
    let fleet = with_one_slot(3, InstalledToybox::Builtin);
    fleet.host("host1").write("unprepared", "");
    backlog(&fleet, 15, "@host2 fail: 400", &["--setup", "[ ! -e ~/unprepared ]"]).ok();
    // A follower would move the queued tasks.
    fleet.wait_until_idle();
    let first = job(&fleet, "wait", &[]);
    assert_eq!(
        ["failed", "skipped", "ok"].map(|status| count_of(&first, status)),
        [8, 2, 5],
        "{first:?}"
    );

    assert_eq!(each(&job(&fleet, "retry", &[]).ok(), "/host"), ["host3"; 7]);
    fleet.wait_until_idle();
    assert_eq!(count_of(&job(&fleet, "wait", &[]), "ok"), 12);
    assert_eq!(fleet.model.turns().len(), 15);
}

#[test]
fn turns_that_start_together_spend_the_refresh_token_once() {
    let fleet = TestFleet::start(2, InstalledToybox::None);
    fleet.host("host2").install(InstalledToybox::Builtin);
    fleet.hosts.iter().for_each(|host| fleet.model.log_in(host, -60));
    let mut running = spawn_turn(&fleet, "hi", &["--attempts", "3", "--sandbox", "read-only"]);
    fleet.model.wait_at("refresh", 2);
    let has_three_starting = |host: &testbed::TestHost| {
        let is_starting =
            |command: &str| command.starts_with("sleep 0.1") || command.contains("app-server");
        host.processes().iter().filter(|process| is_starting(&process.command)).count() >= 3
    };
    eventually("every turn has come to the start of Codex", || {
        fleet.hosts.iter().all(has_three_starting)
    });
    fleet.model.release("refresh");
    running.finish().ok();
    let mut refreshes = fleet.model.refreshes();
    refreshes.sort();
    assert_eq!(refreshes, ["first of host1", "first of host2"]);
}

#[test]
fn a_first_wave_that_finds_the_limit_used_up_moves_to_another_host() {
    let fleet = TestFleet::start(2, InstalledToybox::Builtin);
    fleet.configure("[hosts.host1]\nslots = 4\n[hosts.host2]\nslots = 1");
    fleet.model.log_in(fleet.host("host1"), 86_400);
    fleet.model.set_limit(100, 2_145_916_800);
    let run = backlog(&fleet, 5, "say: hi", &["--wait", "--sandbox", "read-only"]).ok();
    assert_eq!(each(&run, "/host"), ["host2"; 5]);
    assert_eq!(fleet.model.turns().len(), 5);
}
