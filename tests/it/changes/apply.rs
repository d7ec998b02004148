//! `job apply` in real repositories, and when it fails half way.

use testbed::{InstalledToybox, TestFleet};

use super::{ADD_SUBMODULE, COMMIT, UNSANDBOXED, WORKTREE, clone};
use crate::common::*;

#[test]
fn the_content_of_a_file_in_lfs_travels_and_is_committed_as_a_pointer() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let host = &fleet.hosts[0];
    let laptop = &fleet.controller;
    host.sh("git lfs install --skip-repo; cd repo; git lfs track '*.bin'; echo old >a.bin; git add .; git commit -qm lfs");
    laptop.sh("git lfs install --skip-repo");
    let here = clone(&fleet);
    laptop.sh("cd repo; git remote remove origin; echo mine >>README.md");
    turn(&fleet, "run: cat a.bin >b.bin; echo new >a.bin", &WORKTREE).ok();

    here(&["job", "apply", "last"]).ok();
    assert_eq!(laptop.sh("cd repo; echo $(cat a.bin b.bin README.md)"), "new old # Example mine");
    job(&fleet, "commit", &COMMIT).ok();
    assert!(host.sh("git -C repo show result:a.bin").starts_with("version https://git-lfs"));
    assert_eq!(host.sh("git -C repo cat-file --filters result:a.bin"), "new");

    // An LFS file is never merged. If its content is unavailable, nothing is applied.
    job(&fleet, "reply", &["run: echo newer >a.bin", "--wait"]).ok();
    laptop.sh("echo mine >repo/a.bin");
    here(&["job", "apply", "last"]).exits(1).warns("kept your version:\n  a.bin");
    assert_eq!(laptop.read("repo/a.bin"), "mine\n");
    turn(&fleet, "run: echo lost >c.bin; echo x >plain", &WRITE).ok();
    host.sh("rm -r repo/.git/lfs/objects");
    here(&["job", "apply", "last"]).exits(1).warns("nothing was changed").warns("content of c.bin");
    here(&["job", "diff", "last", "--raw"]).exits(1).warns("content of c.bin");
    assert_eq!(laptop.sh("cd repo; echo $(ls -A)"), ".git .gitattributes README.md a.bin b.bin");
}

#[test]
fn a_failure_half_way_puts_every_file_back() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let laptop = &fleet.controller;
    fleet.hosts[0].sh(
        "cd repo; mkdir old z; seq 9 >n; echo x >old/x; echo x >z/x; git add .; git commit -qm n",
    );
    let here = clone(&fleet);
    turn(
        &fleet,
        "run: sed -i s/1/task/ n; rm -r old z; mkdir new; echo x >new/x; echo x >z",
        &WRITE,
    )
    .ok();

    // The last file to be installed, `z`, is blocked by a folder that holds one of the user's files.
    laptop.sh("cd repo; sed -i s/9/mine/ n; chmod 600 n; echo mine >z/mine");
    let state =
        || laptop.sh("cd repo; find . -name .git -prune -o -printf '%p %m\\n' | sort; cat n");
    let before = state();
    here(&["job", "apply", "last"])
        .exits(1)
        .warns("nothing was changed")
        .warns("z/mine is in the way");
    assert_eq!(state(), before);

    // The index is only read, so its lock is no obstacle.
    laptop.sh("cd repo; rm z/mine; touch .git/index.lock");
    here(&["job", "apply", "last"]).ok();
    assert_eq!(
        laptop.sh("cd repo; echo $(ls; stat -c %a n; cat n)"),
        "README.md n new z 600 task 2 3 4 5 6 7 8 mine"
    );
}

#[test]
fn a_failure_to_stage_one_of_many_filtered_files_leaves_no_staging_folder() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let laptop = &fleet.controller;
    fleet.hosts[0]
        .sh("cd repo; git config filter.same.clean cat; git config filter.same.smudge cat
        echo '*.dat filter=same' >.gitattributes; git add .; git commit -qm filter");
    let here = clone(&fleet);
    turn(&fleet, "run: for n in $(seq 50); do echo $n >$n.dat; done", &WRITE).ok();

    let git = r#"case $* in *"cat-file blob"*) exit 128 ;; esac; exec /usr/bin/git "$@""#;
    laptop.script("bin/git", git);
    here(&["job", "apply", "last"]).exits(1).warns("nothing was changed");
    assert_eq!(laptop.sh("cd repo; echo $(ls -A)"), ".git .gitattributes README.md");
}

#[test]
fn a_second_apply_brings_what_a_reply_has_changed_and_keeps_the_users_edits() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let laptop = &fleet.controller;
    let here = clone(&fleet);
    turn(&fleet, "run: seq 9 >new; echo x >dropped; echo first >README.md", &WORKTREE).ok();
    here(&["job", "apply", "last"]).ok();
    laptop.sh("sed -i s/9/mine/ repo/new");

    let reply = "run: sed -i s/1/task/ new; rm dropped; echo second >README.md";
    job(&fleet, "reply", &[reply, "--wait"]).ok();
    for _ in 0..2 {
        here(&["job", "apply", "last"]).ok();
        assert_eq!(
            laptop.sh("cd repo; echo $(ls; cat *)"),
            "README.md new second task 2 3 4 5 6 7 8 mine"
        );
    }
    job(&fleet, "prune", &["--force"]).ok();
    assert_eq!(laptop.sh("ls .local/state/codex-fleet/applied"), "");
}

#[test]
fn a_submodule_is_moved_where_it_is_filled_and_named_where_it_is_not() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let laptop = &fleet.controller;
    fleet.hosts[0].sh(ADD_SUBMODULE);
    let here = clone(&fleet);
    let bumped = turn(&fleet, "run: git -C lib checkout -q main; echo x >new", &UNSANDBOXED).ok();
    assert_eq!(result(&bumped)["changes"]["nested"], serde_json::Value::Null);

    here(&["job", "apply", "last"]).exits(1).warns("kept your version:\n  lib");
    laptop.sh("cd repo; git -c protocol.file.allow=always submodule -q update --init");
    here(&["job", "apply", "last"]).ok();
    assert_eq!(laptop.sh("cd repo; echo $(cat lib/code new)"), "2 x");
}

#[test]
fn a_deletion_outside_a_sparse_checkout_is_not_reported_as_applied() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let laptop = &fleet.controller;
    fleet.hosts[0].sh("cd repo; mkdir a b; touch a/x b/x; git add .; git commit -qm folders");
    let here = clone(&fleet);
    laptop.sh("git -C repo sparse-checkout set a");
    turn(&fleet, "run: rm b/x; echo x >new", &WRITE).ok();
    here(&["job", "apply", "last"])
        .exits(1)
        .warns("nothing was changed")
        .warns("leaves out:\n  b/x");

    laptop.sh("git -C repo sparse-checkout add b");
    here(&["job", "apply", "last"]).ok();
    assert_eq!(laptop.sh("cd repo; echo $(git status --short)"), "D b/x ?? new");
}
