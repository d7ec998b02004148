//! What stops a new user names the next command, and that command works as it is printed.

use testbed::{Fleet, Run, Toybox};

/// Runs the last command of the first line of `run` that has any, with `more` after it.
#[track_caller]
fn follow(fleet: &Fleet, run: Run, more: &str) -> Run {
    let hinted = run.stderr.lines().find_map(|line| line.rsplit_once("`codex-fleet "));
    let (_, hinted) = hinted.unwrap_or_else(|| panic!("{run:?}"));
    let line = format!(r#"exec "$0" {} {more}"#, hinted.split('`').next().unwrap());
    Run::of(fleet.controller.command("sh").args(["-c", &line]).arg(testbed::codex_fleet()))
}

#[test]
fn each_hint_leads_a_step_further() {
    let fleet = Fleet::start(1, Toybox::None);
    std::fs::write(&fleet.sshd().known_hosts, "").unwrap();
    let work = |verb: &[&str]| {
        Run::of(
            fleet.bare_command().args(["-H", "all", "--cwd", "~/repo"]).args(verb).arg("say: hi"),
        )
    };
    let turn = || work(&["turn", "run"]);
    follow(&fleet, turn().exits(2).warns("there is no inventory"), "").ok().prints("host1");
    follow(&fleet, turn().exits(3), "--yes").ok();
    follow(&fleet, turn().exits(1).warns("no built-in toybox"), "").ok().prints("installed");
    follow(&fleet, turn().ok(), "").ok().prints("hi");
    follow(&fleet, work(&["deferred", "create"]).ok(), "").ok();

    let keep = ["turn", "run", "write: a x", "--wait", "--worktree", "--sandbox=workspace-write"];
    let precious = crate::common::result(&fleet.run([&keep[..], &["--json"]].concat()).ok());
    fleet.run(keep).ok();
    follow(&fleet, fleet.run(["job", "prune", "last"]).exits(1), "").ok().warns("at 1 job.");
    assert!(std::path::Path::new(precious["worktree"].as_str().unwrap()).join("a").exists());
}
