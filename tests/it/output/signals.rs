//! What SIGTERM and SIGHUP do to a command and to its work.

use testbed::{InstalledToybox, RunningCommand, Signal, TestFleet};

use crate::common::*;

#[test]
fn a_terminated_command_stops_its_supervised_turns() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    for (signal, status) in [(Signal::TERM, 143), (Signal::HUP, 129)] {
        let prompt = format!("run: {DETACH}\ngate: {status}");
        let mut running = spawn_turn(&fleet, &prompt, &["--sandbox", "danger-full-access"]);
        fleet.model.wait_at(&status.to_string(), 1);
        running.signal(signal);
        assert_eq!(running.finish().exits(status).statuses(), ["canceled"]);
        fleet.wait_until_idle();
    }
}

#[test]
fn a_terminated_command_leaves_its_runners_running() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let mut running = spawn_turn(&fleet, "gate: held\nsay: finished", &[]);
    fleet.model.wait_at("held", 1);
    running.signal(Signal::TERM);
    running.finish().exits(143);
    fleet.model.release("held");
    assert_eq!(answers(&job(&fleet, "wait", &[]).ok()), ["finished"]);
}

#[test]
fn a_command_under_nohup_outlives_a_hangup() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let mut nohup = fleet.controller.command("nohup");
    nohup.arg(testbed::codex_fleet()).arg("-i").arg(&fleet.inventory);
    let mut running = RunningCommand::start(nohup.args(["exec", "cat"]));
    assert_eq!(running.send("before\n").line(), "before");
    running.signal(Signal::HUP);
    running.send("after\n").close_stdin().finish().ok().prints("after");
}
