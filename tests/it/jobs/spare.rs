//! The Codex that a host starts ahead of its next turn.

use testbed::{
    FinishedCommand, FleetBuilder, InstalledToybox, LiveProcess, Signal, TestFleet, TestHost,
    TransportKind, eventually,
};

use crate::common::*;

/// No connection is kept for a `connect` command, so a spare is all that stays on the host.
fn fleet_with_spares() -> TestFleet {
    FleetBuilder::new(TransportKind::Connect, InstalledToybox::Builtin).warm().start()
}

fn has_spare(host: &TestHost) -> bool {
    let files = host.home.join(".local/state/codex-fleet/spares").read_dir().unwrap();
    files.flatten().any(|file| file.path().extension().is_some())
}

/// Waits until the host runs nothing but a spare that is ready. Returns it and its Codex.
fn ready_spare(fleet: &TestFleet) -> (LiveProcess, LiveProcess) {
    let mut found = None;
    eventually("only a spare is left", || {
        let is_ready = has_spare(&fleet.hosts[0]);
        let mut all = fleet.processes();
        all.sort_by_key(|process| process.command.ends_with("app-server"));
        found = <[_; 2]>::try_from(all).ok().filter(|[spare, codex]| {
            is_ready && spare.command.contains("toybox spare") && codex.command.contains("-c ")
        });
        found.is_some()
    });
    found.unwrap().into()
}

/// Runs a turn, and says whether `codex` was the one that called the model.
fn runs_on(fleet: &TestFleet, codex: &LiveProcess, gate: &str) -> (bool, FinishedCommand) {
    let mut running = spawn_turn(fleet, &format!("gate: {gate}"), &[]);
    fleet.model.wait_at(gate, 1);
    let files = std::fs::read_dir(format!("/proc/{}/fd", codex.pid)).into_iter().flatten();
    let mut files = files.flatten().filter_map(|file| file.path().read_link().ok());
    let has_thread = files.any(|file| file.to_string_lossy().contains("/thread-writer-locks/"));
    fleet.model.release(gate);
    (has_thread, running.finish().ok())
}

#[test]
fn a_spare_takes_the_next_turn_unless_a_new_codex_would_differ() {
    let fleet = fleet_with_spares();
    let host = &fleet.hosts[0];
    turn(&fleet, "first", &[]).ok();

    let (_, codex) = ready_spare(&fleet);
    host.write("repo/AGENTS.md", "written while the spare waited");
    assert!(runs_on(&fleet, &codex, "same").0);
    // The result comes before that Codex has exited, and yet the thread is free.
    assert_eq!(answers(&job(&fleet, "reply", &["say: again", "--wait"]).ok()), ["again"]);
    host.sh("grep -rq 'written while the spare waited' .codex/sessions");

    let (_, codex) = ready_spare(&fleet);
    host.write("repo/.codex/config.toml", "model = 'gpt-5.5'");
    let (is_used, run) = runs_on(&fleet, &codex, "project");
    assert!(!is_used && result(&run)["warnings"].to_string().contains("Project-local"), "{run:?}");

    let (_, codex) = ready_spare(&fleet);
    host.set_env("NEW_VARIABLE", "1");
    assert!(!runs_on(&fleet, &codex, "environment").0);

    let (spare, codex) = ready_spare(&fleet);
    spare.signal(Signal::STOP);
    assert!(!runs_on(&fleet, &codex, "frozen").0);
    spare.signal(Signal::KILL);
    fleet.wait_until_idle();

    // The dead spare's socket is still there.
    turn(&fleet, "last", &[]).ok();
    ready_spare(&fleet);
    fleet.run(["uninstall"]).ok();
    eventually("the spare has gone", || fleet.processes().is_empty());
    assert_eq!(fleet.model.turns().len(), 7);
    assert_eq!(host.sh("find .codex/sessions -type f | wc -l"), "6");
}

#[test]
fn a_turn_on_a_spare_has_its_own_agent_and_leaves_no_process_when_it_dies() {
    let fleet = fleet_with_spares();
    let host = &fleet.hosts[0];
    let connect_as = |name| ["SSH_CONNECTION", "SSH_AUTH_SOCK"].map(|key| host.set_env(key, name));
    connect_as("/first");
    turn(&fleet, "first", &[]).ok();
    let (spare, _) = ready_spare(&fleet);
    connect_as("/second");
    let prompt = format!("run: readlink $SSH_AUTH_SOCK >agent\nrun: {DETACH}\ngate: never");
    fleet.run(["turn", "run", &prompt, "--sandbox", "danger-full-access"]).ok();
    fleet.model.wait_at("never", 1);
    assert_eq!(host.read("repo/agent"), "/second\n");
    std::fs::write(format!("/proc/{}/fd/2", spare.pid), "its last words").unwrap();
    spare.signal(Signal::KILL);
    assert_eq!(codes(&job(&fleet, "wait", &[]).exits(1).prints("its last words")), ["runner_lost"]);
    eventually("the turn's processes have gone", || fleet.processes().is_empty());
}

#[test]
fn a_spare_ends_with_its_login_and_its_time() {
    let fleet = fleet_with_spares();
    let host = &fleet.hosts[0];
    // A list of processes can miss a spare that its runner is just starting, but its claim is there.
    let claims = || host.home.join(".local/state/codex-fleet/spares").read_dir().unwrap().count();
    let is_idle =
        || eventually("no spare is kept", || claims() == 0 && fleet.processes().is_empty());
    fleet.model.log_in(host, 86_400);
    turn(&fleet, "first", &[]).ok();
    let (_, codex) = ready_spare(&fleet);

    // This login is not due yet, but would be while a spare waited.
    fleet.model.log_in(host, 590);
    assert!(!runs_on(&fleet, &codex, "second").0);
    is_idle();

    fleet.model.log_in(host, 86_400);
    fleet.configure("[defaults]\npersist = '1s'");
    turn(&fleet, "third", &[]).ok();
    is_idle();

    // A runner stays for a moment after its result, but no longer holds the record.
    turn(&fleet, "fourth", &[]).ok();
    job(&fleet, "prune", &[]).ok();
    assert!(fleet.model.refreshes().is_empty());
}
