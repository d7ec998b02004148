//! Each error that a new user meets suggests a command, and that command works as it is printed.

use testbed::{FinishedCommand, InstalledToybox, TestFleet};

/// Finds the first line of stderr that suggests a command, and runs that line's last command with
/// the arguments `more` added.
#[track_caller]
fn follow(fleet: &TestFleet, run: FinishedCommand, more: &str) -> FinishedCommand {
    let hinted = run.stderr.lines().find_map(|line| line.rsplit_once("`codex-fleet "));
    let (_, hinted) = hinted.unwrap_or_else(|| panic!("{run:?}"));
    let line = format!(r#"exec "$0" {} {more}"#, hinted.split('`').next().unwrap());
    FinishedCommand::of(
        fleet.controller.command("sh").args(["-c", &line]).arg(testbed::codex_fleet()),
    )
}

#[test]
fn following_the_hints_leads_from_no_inventory_to_a_finished_turn() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    std::fs::write(&fleet.sshd().known_hosts, "").unwrap();
    let send = |verb: &[&str]| {
        FinishedCommand::of(
            fleet.bare_command().args(["-H", "all", "--cwd", "~/repo"]).args(verb).arg("say: hi"),
        )
    };
    let turn = || send(&["turn", "run"]);
    follow(&fleet, turn().exits(2).warns("there is no inventory"), "").ok().prints("host1");
    follow(&fleet, turn().exits(3), "--yes").ok();
    follow(&fleet, turn().exits(1).warns("no built-in toybox"), "").ok().prints("installed");
    follow(&fleet, turn().ok(), "").ok().prints("hi");
    follow(&fleet, send(&["deferred", "create"]).ok(), "").ok();

    let keep = ["turn", "run", "write: a x", "--wait", "--worktree", "--sandbox=workspace-write"];
    let other_job = crate::common::result(&fleet.run([&keep[..], &["--json"]].concat()).ok());
    fleet.run(keep).ok();
    follow(&fleet, fleet.run(["job", "prune", "last"]).exits(1), "").ok().warns("at 1 job.");
    assert!(std::path::Path::new(other_job["worktree"].as_str().unwrap()).join("a").exists());
}
