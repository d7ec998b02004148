//! A link, runner, Codex or controller dies during a turn. `soak` does the same at random points.

use testbed::{
    Dialect, FleetBuilder, InstalledToybox, Signal, TestFleet, TransportKind, eventually,
};

use crate::common::*;

fn relayed(toybox: InstalledToybox) -> TestFleet {
    FleetBuilder::new(TransportKind::Ssh, toybox).relays().start()
}

#[test]
fn a_waited_turn_reattaches_with_no_event_missed_or_repeated() {
    let fleet = relayed(InstalledToybox::Builtin);
    let link = fleet.link("host1");
    let prompt =
        "stream: 20\ngate: cut\nstream: 21\ngate: frozen\nstream: 22\ngate: killed\nstream: 23";
    let mut running =
        fleet.spawn(["turn", "run", prompt, "--wait", "--jsonl", "--connect-timeout", "5s"]);

    running.event(|event| event["text"] == "20 ");
    link.cut();
    running.event(|event| event["phase"] == "reconnecting");
    fleet.model.release("cut");
    fleet.model.wait_at("frozen", 1);
    link.restore();

    running.event(|event| event["text"] == "21 ");
    link.freeze();
    fleet.model.release("frozen");
    running.event(|event| event["phase"] == "reconnecting");
    link.restore();

    running.event(|event| event["text"] == "22 ");
    processes(&fleet, "toybox serve").iter().for_each(|toybox| toybox.signal(Signal::KILL));
    fleet.model.release("killed");

    let text: String =
        running.finish().ok().jsonl().iter().filter_map(|event| event["text"].as_str()).collect();
    let expected: String = (20..=23).flat_map(|count| 1..=count).map(|n| format!("{n} ")).collect();
    assert_eq!((text, fleet.model.turns().len()), (expected, 1));
}

#[test]
fn a_turn_is_unknown_while_its_host_is_out_of_reach() {
    let fleet = relayed(InstalledToybox::Builtin);
    fleet.run(["turn", "run", "gate: end\nsay: kept"]).ok();
    fleet.link("host1").cut();
    for verb in ["wait", "cancel"] {
        assert_eq!(
            job(&fleet, verb, &["--connect-timeout", "1s"]).exits(1).statuses(),
            ["unknown"]
        );
    }
    job(&fleet, "retry", &["--connect-timeout", "1s"]).exits(2);
    fleet.model.release("end");
    fleet.link("host1").restore();
    assert_eq!(answers(&job(&fleet, "wait", &[]).ok()), ["kept"]);

    fleet.link("host1").cut();
    assert_eq!(answers(&job(&fleet, "show", &[]).ok()), ["kept"]);
}

#[test]
fn a_turn_that_a_rerun_has_replaced_is_not_forgotten() {
    let fleet = relayed(InstalledToybox::Builtin);
    fleet.run(["turn", "run", "gate: never"]).ok();
    fleet.model.wait_at("never", 1);
    fleet.link("host1").cut();
    job(&fleet, "retry", &["--rerun", "--connect-timeout", "1s"]).exits(3);
    fleet.link("host1").restore();
    job(&fleet, "prune", &[]).exits(1).prints("kept: a turn is running");
    assert_eq!(job(&fleet, "show", &["--history"]).statuses(), ["running", "unreachable"]);
    assert_eq!(job(&fleet, "cancel", &[]).ok().statuses(), ["canceled", "unreachable"]);
    fleet.wait_until_idle();
}

#[test]
fn a_link_lost_during_setup_leaves_it_unknown_until_it_is_stopped() {
    let fleet = relayed(InstalledToybox::None);
    let mut running = spawn_turn(&fleet, "hi", &["--setup", "touch began; sleep 9876"]);
    eventually("it runs", || fleet.hosts[0].workspace().join("began").exists());
    fleet.link("host1").cut();
    assert_eq!(running.finish().statuses(), ["unknown"]);
    fleet.link("host1").restore();
    assert_eq!(codes(&job(&fleet, "wait", &[])), ["turn_lost"]);
    assert_eq!((processes(&fleet, "sleep 9876"), fleet.model.turns()), (Vec::new(), Vec::new()));
}

#[test]
fn a_dead_runner_or_codex_fails_the_turn_and_leaves_nothing() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    for (victim, code) in [("toybox run", "runner_lost"), ("app-server", "process_ended")] {
        let prompt = format!("run: {DETACH}\ngate: {code}");
        fleet.run(["turn", "run", &prompt, "--sandbox", "danger-full-access"]).ok();
        fleet.model.wait_at(code, 1);
        eventually("it has detached", || !processes(&fleet, "sleep 9876").is_empty());
        processes(&fleet, victim)[0].signal(Signal::KILL);
        assert_eq!(codes(&job(&fleet, "wait", &[]).exits(1)), [code]);
        fleet.wait_until_idle();
        assert_eq!(fleet.model.count(&prompt), 1);
    }
}

#[test]
fn a_runner_reaps_even_a_process_that_has_cleared_its_environment() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let prompt = format!("run: env -i TESTBED_HOME=$TESTBED_HOME {DETACH}\ngate: look");
    let mut running = spawn_turn(&fleet, &prompt, &["--sandbox", "danger-full-access"]);
    eventually("it has detached", || {
        fleet.processes().iter().any(|process| process.command == "sleep 9876")
    });
    fleet.model.release("look");
    running.finish().ok();
    assert_eq!(processes(&fleet, "sleep 9876"), []);
}

#[test]
fn a_supervised_turn_that_loses_its_link_is_unknown_and_then_read_from_its_thread() {
    for toybox in [InstalledToybox::None, InstalledToybox::Toys(Dialect::V139)] {
        let fleet = relayed(toybox);
        let mut running = spawn_turn(&fleet, "write: a.txt kept\ngate: never", &WRITE);
        fleet.model.wait_at("never", 1);
        fleet.link("host1").cut();
        assert_eq!(running.finish().exits(1).statuses(), ["unknown"]);
        fleet.link("host1").restore();
        fleet.wait_until_idle();

        let recovered = job(&fleet, "wait", &[]).exits(1);
        assert_eq!(codes(&recovered), ["turn_lost"]);
        assert_eq!(result(&recovered)["changes"]["files"][0]["path"], "a.txt");
        assert_eq!(answers(&job(&fleet, "reply", &["say: on we go", "--wait"]).ok()), ["on we go"]);
    }
}

#[test]
fn a_supervised_turn_that_ends_unseen_is_recovered_whole() {
    let fleet = relayed(InstalledToybox::None);
    let mut running = spawn_turn(&fleet, "gate: end\nsay: found again", &[]);
    fleet.model.wait_at("end", 1);
    // A stopped controller keeps its connection open, like a laptop that is asleep.
    running.signal(Signal::STOP);
    fleet.model.release("end");
    let is_recorded = "grep -rq task_complete .codex/sessions && echo yes || true";
    eventually("Codex has recorded the end", || fleet.hosts[0].sh(is_recorded) == "yes");
    running.signal(Signal::KILL);
    running.finish();
    assert_eq!(answers(&job(&fleet, "wait", &[]).ok()), ["found again"]);
    assert_eq!(fleet.model.turns().len(), 1);
}

#[test]
fn what_a_killed_controller_had_not_sent_is_skipped() {
    let fleet = TestFleet::start(2, InstalledToybox::Builtin);
    let mut running = spawn_turn(&fleet, "gate: end", &["--parallel", "1"]);
    fleet.model.wait_at("end", 1);
    running.signal(Signal::KILL);
    running.finish();
    fleet.model.release("end");
    assert_eq!(job(&fleet, "wait", &[]).exits(1).statuses(), ["ok", "skipped"]);
    assert_eq!(each(&job(&fleet, "retry", &[]).ok(), "/host"), ["host2"]);
    assert_eq!(fleet.model.turns().len(), 2);
}

#[test]
fn a_second_interrupt_exits_at_once() {
    let fleet = relayed(InstalledToybox::Builtin);
    let mut terminal =
        fleet.terminal(["turn", "run", "gate: never", "--wait", "--connect-timeout", "1h"]);
    fleet.model.wait_at("never", 1);
    fleet.link("host1").freeze();
    terminal.send("\x03").expect("Ctrl-C again");
    let left = terminal.send("\x03").finish().exits(130);
    assert!(!left.stdout.contains("unknown"), "{left:?}");
}
