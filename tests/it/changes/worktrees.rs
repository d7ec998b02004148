//! What a new worktree holds.

use serde_json::json;
use testbed::{InstalledToybox, TestFleet};

use super::{ADD_SUBMODULE, WORKTREE, files};
use crate::common::*;

#[test]
fn a_worktree_gets_the_ignored_files_that_it_needs_and_names_those_that_it_lacks() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let host = &fleet.hosts[0];
    host.sh("cd repo; printf '%s\\n' '*.env' AGENTS.override.md .codex data >.gitignore
        printf '%s\\n' app.env notes >.worktreeinclude; git add .; git commit -qm ignore
        mkdir -p .codex/workspace .codex/skills config data
        touch AGENTS.override.md .codex/skills/s .codex/auth.json .codex/workspace/queue config/app.env db.env data/x notes");
    let run = result(&turn(&fleet, "write: a x", &WORKTREE).ok());
    assert_eq!((files(&run), &run["changes"]["ignored"]), (vec!["added a".into()], &json!(null)));
    assert_eq!(
        host.sh(&format!("cd {}; echo $(git ls-files --others)", run["worktree"])),
        ".codex/skills/s AGENTS.override.md a config/app.env"
    );
    for option in ["--setup", "--verify"] {
        let failed = turn(&fleet, "write: a x", &[&WORKTREE[..], &[option, "cat db.env"]].concat());
        failed
            .exits(1)
            .prints("lacks these ignored files of the checkout: data/, db.env")
            .prints(".worktreeinclude");
    }
}

#[test]
fn submodules_are_filled_without_their_remote_and_work_in_them_is_named_and_kept() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let host = &fleet.hosts[0];
    host.sh(ADD_SUBMODULE);
    host.sh("mv lib gone");
    let settings = host.read("repo/.git/config");
    let script = "run: cat lib/code; mkdir lib/__pycache__; touch lib/__pycache__/x\noutput:";
    let read = result(&turn(&fleet, script, &WORKTREE).ok());
    assert!(read["finalMessage"].as_str().unwrap().trim_end().ends_with('1'), "{read}");
    let origin = format!("git -C {}/lib remote get-url origin", read["worktree"]);
    assert_eq!(host.sh(&origin), host.sh("echo ~/lib"));
    job(&fleet, "prune", &[]).ok();
    assert_eq!(host.read("repo/.git/config"), settings);

    let script = "run: echo edit >>lib/code";
    assert_eq!(result(&turn(&fleet, script, &WRITE).ok())["changes"]["nested"], json!(["lib/"]));
    assert_eq!(result(&turn(&fleet, "write: a x", &WRITE).ok())["changes"]["nested"], json!(null));
    turn(&fleet, script, &[&WORKTREE[..], &["--require-changes"]].concat()).ok();
    fleet.run(["job", "diff", "last"]).ok().warns("work inside a nested repository: lib/");
    assert_eq!(codes(&job(&fleet, "prune", &[]).exits(1)), ["unsaved_changes"]);
}

#[test]
fn a_base_on_a_remote_is_fetched_first() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let host = &fleet.hosts[0];
    host.sh(
        "git clone -q repo origin; git -C repo remote add origin ~/origin; git -C repo fetch -q
        git -C origin commit -q --allow-empty -m later",
    );
    let options = ["--base", "origin/main", "--attempts", "2"];
    let run = turn(&fleet, "hi", &options).ok();
    let latest = host.sh("git -C origin rev-parse HEAD");
    assert_eq!(each(&run, "/result/changes/baseCommit"), [latest.clone(), latest]);

    host.sh("rm -rf origin");
    turn(&fleet, "never", &options).exits(1).prints("cannot fetch origin/main");
    assert_eq!(fleet.model.count("never"), 0);
}

#[test]
fn a_copied_file_stays_out_of_the_changes_where_the_base_commit_does_not_ignore_it() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    fleet.hosts[0].sh(
        "cd repo; echo '*.env' | tee .gitignore >.worktreeinclude; echo secret | tee a.env >b.env",
    );
    let script = "run: echo more >>a.env; mv b.env moved; echo x >new";
    let run = result(&turn(&fleet, script, &WORKTREE).ok());
    assert_eq!(files(&run), ["added new"]);
    assert_eq!(run["changes"]["ignored"], json!(["a.env", "moved"]));
}
