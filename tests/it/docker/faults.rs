//! Tests faults in the middle of a turn. Each hits `devbox2`, which has the built-in toybox, and
//! `devbox4`, which has none. The other two hosts must be unaffected.

use serde_json::Value;
use testbed::{FinishedCommand, RunningCommand, eventually};

use super::fleet::{ComposeFleet, DEVBOXES, endings, held};

const ALL_OK: [&str; 4] = ["ok devbox1", "ok devbox2", "ok devbox3", "ok devbox4"];
const UNKNOWN: &str = "unknown link_lost";
const UNREACHABLE: &str = "unreachable connect_failed";

#[test]
#[ignore = "needs Docker: make docker-test"]
fn a_partition_loses_no_result() {
    let fleet = ComposeFleet::up();
    // A silent link is otherwise given up after a minute.
    let impatient = "echo 'ServerAliveInterval 3' >>~/.ssh/config";
    FinishedCommand::of(&mut fleet.exec("laptop", &["sh", "-c", impatient])).ok();

    let mut turn = fleet.hold_turns("cut");
    fleet.partition("devbox2");
    fleet.partition("devbox4");
    fleet.release("cut");
    wait_until_both_links_are_lost(&mut turn);
    let preflight = fleet.run("all", &["preflight"]).exits(3);
    assert_eq!(preflight.statuses(), ["ok", "unreachable", "ok", "unreachable"]);

    fleet.heal("devbox2");
    assert_eq!(endings(&turn.finish().exits(1)), [ALL_OK[0], ALL_OK[1], ALL_OK[2], UNKNOWN]);
    assert_eq!(endings(&wait(&fleet).exits(1)), [ALL_OK[0], ALL_OK[1], ALL_OK[2], UNKNOWN]);
    // Its sshd never noticed the partition, so Codex finished the turn and saved it.
    fleet.heal("devbox4");
    assert_eq!(endings(&wait(&fleet).ok()), ALL_OK);
    assert_eq!(fleet.prompted(&held("cut")), DEVBOXES);
}

#[test]
#[ignore = "needs Docker: make docker-test"]
fn stops_and_restarts_leave_every_status_true() {
    let fleet = ComposeFleet::up();
    hosts_lose_power(&fleet);
    stopped_hosts_get_the_prompt_on_a_retry(&fleet);
    the_bastion_restarts(&fleet);
    the_laptop_dies(&fleet);
}

fn hosts_lose_power(fleet: &ComposeFleet) {
    let mut turn = fleet.hold_turns("power");
    fleet.stop(&["devbox2", "devbox4"]);
    fleet.release("power");
    wait_until_both_links_are_lost(&mut turn);
    // If both started now, devbox4 could get the address that the command is trying, and be refused for its key.
    fleet.start(&["devbox2"]);
    let lost = "failed runner_lost";
    assert_eq!(endings(&turn.finish().exits(1)), [ALL_OK[0], lost, ALL_OK[2], UNKNOWN]);

    fleet.start(&["devbox4"]);
    fleet.wait_until_reachable();
    assert_eq!(endings(&wait(fleet).exits(1)), [ALL_OK[0], lost, ALL_OK[2], "failed turn_lost"]);
    fleet.run("all", &["job", "retry", "last"]).exits(2);
    assert_eq!(fleet.prompted(&held("power")), DEVBOXES);
}

fn stopped_hosts_get_the_prompt_on_a_retry(fleet: &ComposeFleet) {
    fleet.stop(&["devbox2", "devbox4"]);
    let prompt = "say: {host}";
    let run = fleet.run("all", &["turn", "run", prompt, "--wait"]).exits(3);
    assert_eq!(endings(&run), [ALL_OK[0], UNREACHABLE, ALL_OK[2], UNREACHABLE]);
    assert_eq!(fleet.prompted(prompt), ["devbox1", "devbox3"]);

    fleet.start(&["devbox2", "devbox4"]);
    fleet.wait_until_reachable();
    fleet.run("all", &["job", "retry", "last"]).ok();
    assert_eq!(endings(&wait(fleet).ok()), ALL_OK);
    assert_eq!(fleet.prompted(prompt), DEVBOXES);
}

fn the_bastion_restarts(fleet: &ComposeFleet) {
    let mut turn = fleet.hold_turns("bastion");
    fleet.stop(&["bastion"]);
    wait_until_both_links_are_lost(&mut turn);
    assert_eq!(endings(&fleet.run("all", &["preflight"]).exits(3)), [UNREACHABLE; 4]);
    wait_until_bare_turns_die(fleet);
    fleet.start(&["bastion"]);
    fleet.release("bastion");
    assert_eq!(endings(&turn.finish().exits(1)), [ALL_OK[0], ALL_OK[1], UNKNOWN, UNKNOWN]);

    let lost = "failed turn_lost";
    assert_eq!(endings(&wait(fleet).exits(1)), [ALL_OK[0], ALL_OK[1], lost, lost]);
    assert_eq!(fleet.prompted(&held("bastion")), DEVBOXES);
}

fn the_laptop_dies(fleet: &ComposeFleet) {
    let _turn = fleet.hold_turns("laptop");
    fleet.stop(&["laptop"]);
    wait_until_bare_turns_die(fleet);
    fleet.release("laptop");
    fleet.start(&["laptop"]);

    let lost = "failed turn_lost";
    assert_eq!(endings(&wait(fleet).exits(1)), [ALL_OK[0], ALL_OK[1], lost, lost]);
    assert_eq!(fleet.prompted(&held("laptop")), DEVBOXES);
}

fn wait(fleet: &ComposeFleet) -> FinishedCommand {
    fleet.run("all", &["job", "wait", "last"])
}

/// Waits until the command is reconnecting to `devbox2` and has given up on `devbox4`.
fn wait_until_both_links_are_lost(turn: &mut RunningCommand) {
    let mut retrying = false;
    let mut given_up = false;
    turn.event(|event: &Value| {
        retrying |= event["host"] == "devbox2" && event["phase"] == "reconnecting";
        given_up |= event["host"] == "devbox4" && event["type"] == "result";
        retrying && given_up
    });
}

/// Without a toybox, Codex ends a moment after its connection.
fn wait_until_bare_turns_die(fleet: &ComposeFleet) {
    for name in ["devbox3", "devbox4"] {
        let mut programs = fleet.exec(name, &["sh", "-c", "cat /proc/[0-9]*/comm"]);
        eventually("Codex ends", || {
            !FinishedCommand::of(&mut programs).prints("sshd").stdout.contains("codex")
        });
    }
}
