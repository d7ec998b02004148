//! What is left of a turn when its runner dies, or its disk fills, in each step.

use testbed::{InstalledToybox, IsolatedHost, Signal, TestFleet, eventually};

use crate::common::*;

#[test]
fn after_a_reboot_a_plain_retry_starts_what_was_never_sent() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let machine = IsolatedHost::of(&fleet.hosts[0]);
    fleet.configure("[defaults]\nslots = 1");
    fleet.run(["turn", "run", "gate: reboot", "--attempts", "3"]).ok();
    fleet.model.wait_at("reboot", 1);
    machine.reboot();
    assert_eq!(codes(&job(&fleet, "wait", &[]).exits(1)), ["runner_lost"; 3]);

    fleet.model.release("reboot");
    assert_eq!(job(&fleet, "retry", &["--wait"]).ok().statuses(), ["ok"; 2]);
    assert_eq!(fleet.model.turns().len(), 3);
    job(&fleet, "retry", &[]).exits(2);
}

#[test]
fn a_reboot_during_verify_keeps_the_answer_and_the_changes() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let machine = IsolatedHost::of(&fleet.hosts[0]);
    fleet
        .run([
            "turn",
            "run",
            "write: a.txt one\nsay: the answer",
            WRITE[0],
            WRITE[1],
            "--verify",
            "sleep 9876",
        ])
        .ok();
    eventually("--verify runs", || {
        fleet.processes().iter().any(|process| process.command.starts_with("sleep 9876"))
    });
    machine.reboot();
    let lost = job(&fleet, "wait", &[]).exits(1).prints("after Codex had answered");
    assert_eq!(answers(&lost), ["the answer"]);
    assert_eq!(each(&lost, "/result/changes/files/0/path"), ["a.txt"]);
}

#[test]
fn a_result_waits_for_room_on_a_full_disk() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let mut machine = IsolatedHost::of(&fleet.hosts[0]);
    fleet.run(["turn", "run", "gate: full\nhuge: 300000"]).ok();
    fleet.model.wait_at("full", 1);
    machine.fill_disk();
    fleet.model.release("full");
    eventually("the runner says why it waits", || {
        job(&fleet, "show", &[]).stdout.contains("waits for room")
    });
    machine.free_disk();
    assert_eq!(answers(&job(&fleet, "wait", &[]).ok())[0].len(), 300_000);
}

/// No input is known to make a runner panic, so the test writes to the runner's stderr itself.
#[test]
fn a_runner_that_crashes_leaves_its_stderr_in_the_error() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    fleet.run(["turn", "run", "gate: never"]).ok();
    fleet.model.wait_at("never", 1);
    let runner = processes(&fleet, "toybox run").remove(0);
    std::fs::write(format!("/proc/{}/fd/2", runner.pid), "thread 'main' panicked at src/x.rs:1")
        .unwrap();
    runner.signal(Signal::KILL);
    assert_eq!(
        codes(&job(&fleet, "wait", &[]).exits(1).prints("panicked at src/x.rs:1")),
        ["runner_lost"]
    );
    fleet.wait_until_idle();
}

/// The test hides the features that the current toybox advertises, so that it looks like release 0.1.0.
#[test]
fn a_toybox_that_lacks_a_feature_refuses_turns_that_need_it_and_still_gives_results() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    fleet.run(["turn", "run", "gate: upgrade\nsay: from before"]).ok();
    fleet.model.wait_at("upgrade", 1);
    fleet.hosts[0]
        .sh(r#"sed -i 's/,"readsSteering":true//' .local/state/codex-fleet/runners/*/marker.json"#);
    let unheard = fleet.run(["job", "steer", "last", "more"]).exits(1).warns("cannot be steered");
    assert!(!unheard.stderr.contains("The agent reads it"), "{unheard:?}");

    let older = format!(
        r#"{:?} "$@" | sed -u 's/"features":\[[^]]*\],//; s/"runner.steer",//'"#,
        testbed::codex_fleet()
    );
    fleet.hosts[0].script(".local/share/codex-fleet/bin/codex-fleet", &older);
    job(&fleet, "steer", &["more"]).exits(1).prints("codex-fleet install");
    fleet.model.release("upgrade");
    assert_eq!(answers(&job(&fleet, "wait", &[]).ok()), ["from before"]);

    let refused =
        turn(&fleet, "checked", &["--verify", "true"]).exits(1).prints("too old for --verify");
    assert_eq!((codes(&refused), fleet.model.count("checked")), (vec!["unsupported".into()], 0));
    turn(&fleet, "plain", &[]).ok().warns("from an earlier release");
}
