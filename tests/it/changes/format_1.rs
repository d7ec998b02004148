//! Tasks as release 0.1.0 stores them on a host. The fixture is that release's own script, which an
//! older toybox still runs.

use serde_json::json;
use testbed::{InstalledToybox, TestFleet, TestHost};

use super::{COMMIT, WORKTREE, clone, diff_files};
use crate::common::*;

/// Runs shell text with the functions of that script, for the host's one task.
fn as_old_release(host: &TestHost, folder: &str, script: &str) {
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1/checkout");
    host.sh(&format!(
        "set +e; place=$(echo ~/.local/state/codex-fleet/tasks/*) large=$(cat '{fixture}/large.awk')
        . '{fixture}/git.sh'; cd {folder} && {script}"
    ));
}

fn old_turn(host: &TestHost, folder: &str, edits: &str) {
    as_old_release(host, folder, &format!("(op_begin) && ({edits}) && (op_changes end)"));
}

#[test]
fn an_old_task_in_a_shared_checkout_can_be_continued() {
    continue_old_task(&WRITE);
}

#[test]
fn an_old_task_in_a_worktree_can_be_continued() {
    continue_old_task(&WORKTREE);
}

fn continue_old_task(options: &[&str]) {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let host = &fleet.hosts[0];
    let laptop = &fleet.controller;
    host.sh("cd repo; seq 9 >n; seq 50 >old; git add .; git commit -qm n; echo wip >untracked; sed -i s/9/wip/ n");
    let here = clone(&fleet);
    let first = result(&turn(&fleet, "say: hi", options).ok());
    let folder = first["cwd"].as_str().unwrap();
    // That turn left a journal entry and a worktree. Replace the rest with what the old release
    // writes.
    host.sh("cd .local/state/codex-fleet/tasks/*; rm -r record.json snapshot.* 2>/dev/null || :
        [ ! -e worktree ] || sed -i 1q worktree");
    old_turn(host, folder, r"sed -i s/1/first/ n; mv old 'new name'; printf '\0' >binary");
    assert_eq!(diff_files(&fleet), json!(["binary", "n", "new name"]));
    here(&["job", "apply", "last"]).ok();
    as_old_release(host, folder, "(op_commit result Old switch)");

    // The old toybox runs more turns of the task, between commands of this release.
    for word in ["second", "third"] {
        old_turn(host, folder, &format!("sed -i '1s/.*/{word}/' n; rm -f binary"));
        assert_eq!(diff_files(&fleet), json!(["n", "new name"]));
        job(&fleet, "commit", &COMMIT).ok();
    }
    // Then a turn of this release runs, as after an upgrade of the toybox.
    job(&fleet, "reply", &["write: last x", "--wait"]).ok();
    assert_eq!(diff_files(&fleet), json!(["last", "n", "new name"]));
    here(&["job", "apply", "last"]).ok();
    assert_eq!(
        laptop.sh("cd repo; echo $(ls; cat n)"),
        "README.md last n new name third 2 3 4 5 6 7 8 9"
    );
    job(&fleet, "commit", &COMMIT).ok();
    assert_eq!(
        host.sh("cd repo; echo $(git ls-tree --name-only result; git show result:n; git rev-list --count main..result)"),
        "README.md last n new name third 2 3 4 5 6 7 8 9 4"
    );
    job(&fleet, "prune", &[]).ok();
    assert_eq!(
        host.sh("ls .local/state/codex-fleet/tasks; git -C repo worktree list | wc -l"),
        "1"
    );
}

#[test]
fn a_worktree_is_pruned_only_once_its_work_is_committed() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let host = &fleet.hosts[0];
    let first = result(&turn(&fleet, "say: hi", &WORKTREE).ok());
    let folder = first["cwd"].as_str().unwrap();
    host.sh(
        "cd .local/state/codex-fleet/tasks/*; rm -r record.json snapshot.*; sed -i 1q worktree",
    );
    old_turn(host, folder, "echo x >a");
    assert_eq!(codes(&job(&fleet, "prune", &[]).exits(1)), ["unsaved_changes"]);
    as_old_release(host, folder, "(op_commit result Old switch)");
    job(&fleet, "prune", &[]).ok();
    assert_eq!(
        host.sh("ls .local/state/codex-fleet/tasks; git -C repo worktree list | wc -l"),
        "1"
    );
}
