//! What `job prune` keeps.

use serde_json::json;
use testbed::{FinishedCommand, InstalledToybox, TestFleet};

use super::{COMMIT, UNSANDBOXED, WORKTREE};
use crate::common::*;

#[test]
fn a_dry_run_gives_the_same_verdicts_as_the_real_prune() {
    let fleet = TestFleet::start(4, InstalledToybox::None);
    for host in fleet.hosts.iter() {
        host.sh("printf '%s\\n' out node_modules env '*.pyc' >repo/.git/info/exclude");
    }
    let prompt = "@host1 run: mkdir -p node_modules/x env/bin; touch node_modules/x/y env/pyvenv.cfg env/bin/z a.pyc\n\
        @host2 run: echo x >out/report\n\
        @host3 run: echo x >b; git add b; git commit -qm b; git checkout -q HEAD~\n\
        write: a x";
    let options =
        [UNSANDBOXED[0], UNSANDBOXED[1], "--worktree", "--setup", "mkdir out; touch out/built"];
    let run = turn(&fleet, prompt, &options).ok();
    assert_eq!(run.host("host1")["result"]["changes"]["ignored"], json!(null));
    assert_eq!(run.host("host2")["result"]["changes"]["ignored"], json!(["out/report"]));
    job(&fleet, "commit", &COMMIT).ok();
    // The commit is no longer kept anywhere once its branch is gone.
    fleet
        .run([
            "exec",
            "--job",
            "last",
            "-H",
            "host4",
            "--",
            "git checkout -q --detach; git branch -qD result",
        ])
        .ok();

    let worktrees = each(&run, "/result/worktree");
    let existing =
        || worktrees.iter().map(|top| std::path::Path::new(top).exists()).collect::<Vec<_>>();
    let dry = job(&fleet, "prune", &["--dry-run"]).exits(1);
    assert_eq!(codes(&dry), ["", "unsaved_changes", "unsaved_changes", "unsaved_changes"]);
    assert_eq!(existing(), [true; 4]);
    let real = job(&fleet, "prune", &[]).exits(1).prints("ignored files written: out/report");
    assert_eq!(each(&real, "/error/message"), each(&dry, "/error/message"));
    assert_eq!(existing(), [false, true, true, true]);
}

#[test]
fn a_toybox_prunes_tasks_of_one_checkout_that_are_sent_together() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let host = &fleet.hosts[0];
    for name in ["a", "b", "c"] {
        turn(&fleet, &format!("write: {name} text of {name}"), &WRITE).ok();
    }
    host.sh("rm repo/b");
    let prune = |more: &[&str]| {
        let mut codes = codes(&fleet.run([&["job", "prune", "--json"], more].concat()).exits(1));
        codes.sort();
        codes
    };
    assert_eq!(prune(&["--dry-run"]), ["", "", "unsaved_changes"]);
    assert_eq!(prune(&[]), ["", "", "unsaved_changes"]);
    assert_eq!(prune(&[]), ["unsaved_changes"]);
}

#[test]
fn changes_that_have_left_a_shared_checkout_are_kept_unless_git_has_them() {
    let fleet = TestFleet::start(3, InstalledToybox::None);
    turn(&fleet, "write: README.md task", &WRITE).ok();
    fleet.host("host2").sh("git -C repo stash -q");
    fleet.host("host3").sh("git -C repo checkout -q .");
    assert_eq!(codes(&job(&fleet, "prune", &[]).exits(1)), ["", "", "unsaved_changes"]);

    // They can still be committed, and the checkout, which no longer has them, stays on its branch.
    job(&fleet, "commit", &[&COMMIT[..], &["-H", "host3"]].concat()).ok();
    assert_eq!(fleet.host("host3").sh("git -C repo status --short --branch"), "## main");
    job(&fleet, "prune", &[]).ok();
}

#[test]
fn prune_respects_turns_that_another_controller_sent() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let desktop = fleet.another_controller();
    let there = |args: &[&str]| FinishedCommand::of(fleet.command_on(&desktop[0]).args(args));
    turn(&fleet, "say: hi", &WORKTREE).ok();
    there(&["job", "list"]).ok();
    there(&["job", "reply", "last", "gate: end\nwrite: a x"]).ok();
    fleet.model.wait_at("end", 1);
    job(&fleet, "prune", &["--force"]).exits(1).prints("is running");
    job(&fleet, "commit", &COMMIT).exits(1).prints("is running");

    fleet.model.release("end");
    fleet.wait_until_idle();
    assert_eq!(codes(&job(&fleet, "prune", &[]).exits(1)), ["unsaved_changes"]);

    fleet.run(["turn", "run", "say: unread"]).ok();
    fleet.wait_until_idle();
    there(&["job", "list"]).ok();
    there(&["job", "prune", "last"]).ok();
    job(&fleet, "wait", &[]).ok().prints("has been pruned");
}

#[test]
fn settings_sources_and_unreadable_folders_are_not_taken_for_caches() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let host = &fleet.hosts[0];
    host.sh("cd repo; printf '%s\\n' .codex '*.local' /target >.gitignore; mkdir -p src/target
        touch src/target/code; git add .; git commit -qm sources");
    // root can read any folder, so its git runs without that right.
    let git = r#"[ "$(id -u)" = 0 ] || exec /usr/bin/git "$@"
        exec setpriv --bounding-set -dac_override,-dac_read_search /usr/bin/git "$@""#;
    host.script("bin/git", git);
    let script = "run: mkdir -p .codex/skills target closed; \
        touch .codex/skills/new src/target/notes.local target/program closed/work; chmod 0 closed";
    let run = turn(&fleet, script, &[UNSANDBOXED[0], UNSANDBOXED[1], "--worktree"]).ok();
    let changes = &result(&run)["changes"];
    assert_eq!(changes["ignored"], json!([".codex/", "src/target/notes.local"]));
    assert_eq!(changes["unwatched"], json!(["closed/"]));
    assert_eq!(codes(&job(&fleet, "prune", &[]).exits(1)), ["unsaved_changes"]);
    job(&fleet, "prune", &["--force"]).ok();
}
