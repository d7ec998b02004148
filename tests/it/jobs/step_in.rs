//! Finding old work, reading what a turn did, and taking over from it at a terminal.

use testbed::{
    FleetBuilder, InstalledToybox, RunningCommand, TestFleet, TransportKind, eventually,
};

use crate::common::*;

fn start_fleet(transport: TransportKind, toybox: InstalledToybox) -> TestFleet {
    let fleet = FleetBuilder::new(transport, toybox).start();
    // The UI redraws only the cells that change, so its answers have letters that nothing else has.
    fleet.model.script("begin", "say: QQQQ");
    // The UI would ask about a folder that is not trusted.
    let host = &fleet.hosts[0];
    let trust = format!("[projects.{:?}]\ntrust_level = 'trusted'", host.workspace());
    configure_codex(host, "check_for_update_on_startup = false", &trust);
    fleet
}

/// Opens the UI, and has the model play `script` in it.
fn attach_and_prompt(fleet: &TestFleet, script: &str) -> RunningCommand {
    fleet.model.script("by hand", script);
    let mut terminal = fleet.terminal(["job", "attach", "last"]);
    terminal.expect("QQQQ");
    terminal.send("\x1b[200~by hand\x1b[201~");
    terminal.expect("hand");
    // The UI ignores Enter until it has opened the thread, and with nothing typed.
    eventually("the prompt has arrived", || {
        terminal.send("\r");
        fleet.model.count("by hand") == 1
    });
    terminal
}

fn quit(mut terminal: RunningCommand) -> testbed::FinishedCommand {
    terminal.send("\x1b[200~/quit\x1b[201~");
    terminal.expect("/quit");
    terminal.send("\r").finish()
}

#[test]
fn later_commands_see_what_was_done_in_the_terminal_ui() {
    let fleet = start_fleet(TransportKind::Ssh, InstalledToybox::Builtin);
    let script = "write: a one\nrun: echo out$((6*7)); exit 3\ngate: go\nsay: QQQQ";
    fleet.model.script("begin", script);
    fleet.run([&["turn", "run", "begin", "--verify", "true"][..], &WRITE].concat()).ok();
    fleet.model.wait_at("go", 1);
    fleet.terminal(["job", "attach", "last"]).finish().exits(2).prints("job steer");
    job(&fleet, "attach", &[]).exits(2).warns("needs a terminal");
    fleet.run(["job", "log", "last"]).ok().prints("> begin").warns("the turn is running");
    fleet.model.release("go");
    job(&fleet, "wait", &[]).ok();

    // The checkout is shared, and this edit between the turn and the UI is the user's own.
    fleet.hosts[0].write("repo/mine", "mine");
    let mut terminal = attach_and_prompt(&fleet, "write: b two\nsay: ZZZZ");
    terminal.expect("ZZZZ");
    quit(terminal).ok().prints("2 files changed");
    fleet.wait_until_idle();

    assert_eq!(result(&job(&fleet, "diff", &[]).ok())["files"], serde_json::json!(["a", "b"]));
    job(&fleet, "show", &[]).ok().prints("after --verify had passed");
    job(&fleet, "reply", &["say: third answer", "--wait"]).ok();
    let log = fleet.run(["job", "log", "last"]).ok().prints("  out42\n  (exit status 3)\n");
    let said = ["\nQQQQ", "> by hand", "repo/b\n", "\nZZZZ", "\nthird answer"];
    let places = said.map(|text| log.stdout.find(text));
    assert!(places[0].is_some() && places.is_sorted(), "{log:?}");
    job(&fleet, "commit", &["--branch", "work", "-m", "All of it"]).ok();
    assert_eq!(fleet.hosts[0].sh("git -C repo show --format= --name-only work"), "a\nb");
}

#[test]
fn the_terminal_ui_keeps_the_tasks_sandbox_on_this_machine_too() {
    let fleet = start_fleet(TransportKind::Local, InstalledToybox::Builtin);
    turn(&fleet, "begin", &["--sandbox", "read-only"]).ok();
    let mut terminal = attach_and_prompt(&fleet, "run: touch made; true\nsay: ZZZZ");
    terminal.expect("ZZZZ");
    quit(terminal).ok();
    assert!(!fleet.hosts[0].workspace().join("made").exists());
    fleet.run(["job", "log", "last"]).ok().prints("Read-only file system");
}

#[test]
fn a_lost_link_closes_the_terminal_ui_and_keeps_its_edits() {
    let fleet = start_fleet(TransportKind::Connect, InstalledToybox::None);
    turn(&fleet, "begin", &WRITE).ok();
    let _terminal = attach_and_prompt(&fleet, "write: b two\ngate: never");
    fleet.model.wait_at("never", 1);
    let is_attach = |process: &&testbed::LiveProcess| process.command.ends_with("job attach last");
    let controller = fleet.controller.processes();
    controller.iter().filter(is_attach).for_each(|process| process.signal(testbed::Signal::KILL));
    fleet.wait_until_idle();
    assert_eq!(result(&job(&fleet, "diff", &[]).ok())["files"], serde_json::json!(["b"]));
}

#[test]
fn job_wait_asks_about_approvals_on_a_terminal_and_ctrl_c_answers_none() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    fleet.run(["turn", "run", "escalate: touch made\nsay: finished"]).ok();
    let mut leaving = fleet.terminal(["job", "wait", "last"]);
    leaving.expect("Allow? [y/N]");
    leaving.send("\x03").finish().exits(130);

    let mut waiting = fleet.terminal(["job", "wait", "last"]);
    waiting.expect("Allow? [y/N]");
    waiting.send("y\n").finish().ok().prints("finished");
    assert!(fleet.hosts[0].workspace().join("made").exists());
}

#[test]
fn old_work_is_found_by_its_title_prompt_or_answer() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    fleet.model.script("Count the 100% cases", "say: Zebras");
    let titled = turn(&fleet, "Count the 100% cases", &["--title", "Ärger\nim Büro"]).ok().json();
    let other = turn(&fleet, "say: hi", &[]).ok().json();
    let found = |text| {
        let listed = fleet.run(["job", "list", "--json", "--limit", "1", "--search", text]).ok();
        listed.json()["jobs"][0]["id"].clone()
    };
    for text in ["ärger im", "100%", "zEBRA"] {
        assert_eq!(found(text), titled["job"], "{text}");
    }
    assert!(found("c%s").is_null());
    fleet.run(["job", "list"]).ok().prints("Ärger im Büro");

    let id = other["job"].as_str().unwrap();
    job(&fleet, "diff", &[]).ok().warns(&format!("job {id}, started"));
    assert_eq!(fleet.run(["job", "diff", id, "--json"]).ok().stderr, "");
}

#[test]
fn job_attach_takes_the_attempt_that_has_won() {
    let fleet = TestFleet::start(2, InstalledToybox::None);
    turn(&fleet, "@host1 gate: never\nsay: hi", &["--first"]).ok();
    assert_eq!(each(&job(&fleet, "attach", &["--dry-run"]).ok(), "/host"), ["host2"]);
}
