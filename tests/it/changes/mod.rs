//! Tests of worktrees, of the changes that a turn reports, and of `--setup`, `--verify` and
//! `--require-changes`.

mod apply;
mod attempts;
mod commit;
mod format_1;
mod merge;
mod model;
mod prune;
mod publish;
mod review;
mod source;
mod stories;
mod tasks;
mod worktrees;
mod writers;

use serde_json::{Value, json};
use testbed::{FinishedCommand, FleetBuilder, InstalledToybox, TestFleet, TestHost};

use crate::common::*;

const WORKTREE: [&str; 3] = ["--sandbox", "workspace-write", "--worktree"];

/// Lets the agent write to `.git`.
const UNSANDBOXED: [&str; 2] = ["--sandbox", "danger-full-access"];

const COMMIT: [&str; 4] = ["--branch", "result", "-m", "Result"];

/// Gives the host's repository the submodule `lib`, which is one commit behind its `main`.
const ADD_SUBMODULE: &str =
    "git init -q -b main lib; cd lib; echo 1 >code; echo __pycache__ >.gitignore
    git add .; git commit -qm 1; echo 2 >code; git commit -qam 2; cd ../repo
    git -c protocol.file.allow=always submodule -q add ~/lib; git -C lib checkout -q HEAD~
    git add .; git commit -qm lib";

/// Clones the first host's repository onto the controller. Returns a function that runs codex-fleet
/// in the clone.
fn clone(fleet: &TestFleet) -> impl Fn(&[&str]) -> FinishedCommand {
    let laptop: &TestHost = &fleet.controller;
    laptop.sh(&format!("git clone -q '{}' repo", fleet.hosts[0].workspace().display()));
    |args| {
        FinishedCommand::of(
            fleet.bare_command().current_dir(fleet.controller.workspace()).args(args),
        )
    }
}

/// The files that `job diff` shows.
#[track_caller]
fn diff_files(fleet: &TestFleet) -> Value {
    result(&job(fleet, "diff", &[]).ok())["files"].clone()
}

fn files(result: &Value) -> Vec<String> {
    let files = result["changes"]["files"].as_array().unwrap().iter();
    files
        .map(|file| {
            format!("{} {}", file["status"].as_str().unwrap(), file["path"].as_str().unwrap())
        })
        .collect()
}

testbed::matrix!(all: a_worktree_task_never_touches_the_users_checkout);

fn a_worktree_task_never_touches_the_users_checkout(setup: FleetBuilder) {
    let fleet = setup.start();
    let host = &fleet.hosts[0];
    host.sh("cd repo; git tag old; echo new >later; git add later; git commit -qm later; echo wip >>README.md; echo wip >untracked");
    let state = || {
        host.sh("cd repo; cksum .git/index; git --no-optional-locks status --short --branch; git stash list; git branch")
    };
    let before = state();

    let options = [
        "--base",
        "old",
        "--setup",
        "echo made >from-setup",
        "--verify",
        "test -f a && ! test -f later && touch from-verify",
    ];
    let first = result(
        &turn(
            &fleet,
            "run: cat from-setup README.md | tr a-z A-Z >a",
            &[&WRITE[..], &options].concat(),
        )
        .ok(),
    );
    let worktree = first["worktree"].as_str().unwrap();
    assert!(!worktree.starts_with(host.workspace().to_str().unwrap()));
    assert_eq!(host.read(format!("{worktree}/a")), "MADE\n# EXAMPLE\n");
    assert_eq!((files(&first), &first["verify"]["exitCode"]), (vec!["added a".into()], &json!(0)));
    assert_eq!(first["changes"]["baseCommit"], host.sh("git -C repo rev-parse old"));

    let second = result(&job(&fleet, "reply", &["run: rm README.md", "--wait"]).ok());
    assert_eq!(
        (files(&second), &second["worktree"]),
        (vec!["deleted README.md".into(), "added a".into()], &first["worktree"])
    );
    assert_eq!(result(&job(&fleet, "diff", &[]).ok())["files"], json!(["README.md", "a"]));

    assert_eq!(codes(&job(&fleet, "prune", &[]).exits(1)), ["unsaved_changes"]);
    job(&fleet, "prune", &["--force"]).ok();
    assert_eq!((state(), host.sh("git -C repo worktree list | wc -l")), (before, "1".into()));
    assert!(!std::path::Path::new(worktree).exists());
}

#[test]
fn changes_are_the_turns_own_and_cover_every_kind_of_file() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let host = &fleet.hosts[0];
    host.sh("cd repo; seq 50 >old; echo x >gone; echo '*.log' >.gitignore; git add .; git commit -qm more
        echo wip >>README.md; echo staged >staged; git add staged; echo wip >untracked; truncate -s 0 big; fallocate -l 130M big");
    let repository = || host.sh("cd repo; cksum .git/index; git count-objects");
    let before = repository();

    let script = r#"mv old new; rm gone; printf '\\0\\1' >binary; echo more >>untracked; echo x >a.log; echo x >>big; touch -- \"-o 'd\nd\t\\\"名\"; ln -s / link"#;
    let changed = result(&turn(&fleet, &format!("run: \"{script}\""), &WRITE).ok());
    let expected = [
        "added -o 'd\nd\t\"名",
        "added binary",
        "deleted gone",
        "added link",
        "renamed new",
        "modified untracked",
    ];
    assert_eq!(files(&changed), expected);
    let changes = &changed["changes"];
    assert_eq!(
        (&changes["files"][1]["added"], &changes["files"][5]["added"]),
        (&Value::Null, &json!(1))
    );
    assert_eq!(
        (&changes["files"][4]["renamedFrom"], &changes["unwatched"]),
        (&json!("old"), &json!(["big"]))
    );
    assert_eq!(repository(), before);

    // What the user does between two turns is not the task's either.
    host.sh("echo mine >repo/mine");
    let diff = result(&job(&fleet, "diff", &[]).ok());
    assert_eq!(diff["files"], json!(expected.map(|line| line.split_once(' ').unwrap().1)));
    let later = files(&result(&job(&fleet, "reply", &["run: rm binary link", "--wait"]).ok()));
    assert_eq!(later, [expected[0], expected[2], expected[4], expected[5]]);
}

#[test]
fn only_what_would_be_in_the_patch_counts_as_too_large() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    fleet.hosts[0].sh("cd repo; git config apply.whitespace error; echo target >.git/info/exclude; mkdir data; echo x >data/a; echo x >notes");
    let script = "mkdir -p app/target; echo 'x ' >app/main; fallocate -l 130M app/target/x; \
        fallocate -l 70M data/b; fallocate -l 70M data/c; echo notes >.gitignore";
    let changed = result(&turn(&fleet, &format!("run: {script}"), &WRITE).ok());
    assert_eq!(files(&changed), ["added .gitignore", "added app/main"]);
    fleet
        .run(["job", "diff", "last"])
        .ok()
        .prints("2 files changed")
        .warns("too large to watch: data/b, data/c");
}

#[test]
fn a_reply_keeps_earlier_changes_and_fails_if_its_own_edits_fail() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let host = &fleet.hosts[0];
    host.sh("cd repo; seq 9 >n; git add n; git commit -qm n; echo wip >>n");
    turn(&fleet, "run: sed -i s/5/task/ n; echo x >new", &WRITE).ok();
    host.sh("sed -i s/6/mine/ repo/n");
    let missing = r#"patch: "*** Update File: missing\n@@\n-a\n+b""#;
    let reply = job(&fleet, "reply", &[missing, "--wait"]).exits(1);
    assert_eq!(
        (codes(&reply), files(&result(&reply))),
        (vec!["edits_failed".into()], vec!["modified n".into(), "added new".into()])
    );
    assert!(!job(&fleet, "diff", &[]).prints("+task").stdout.contains("+wip"));

    // Outside a repository, a command may have done what the patch could not.
    host.sh("rm -rf repo/.git");
    turn(&fleet, &format!("{missing}\nrun: echo b >missing"), &WRITE).ok();
}

#[test]
fn prune_removes_a_committed_worktree_and_keeps_those_with_left_out_work() {
    let fleet = TestFleet::start(3, InstalledToybox::None);
    let prompt = "write: a x\n@host2 run: git init -q lib\n@host3 run: fallocate -l 130M big";
    let run =
        turn(&fleet, prompt, &[WRITE[0], WRITE[1], "--worktree", "--verify", "touch report"]).ok();
    job(&fleet, "commit", &["--branch", "b", "-m", "m"]).ok();
    let worktrees = each(&run, "/result/worktree");
    assert_eq!(
        codes(&job(&fleet, "prune", &[]).prints(&worktrees[2])),
        ["", "unsaved_changes", "unsaved_changes"]
    );
    assert_eq!(
        worktrees.iter().map(|top| std::path::Path::new(top).exists()).collect::<Vec<_>>(),
        [false, true, true]
    );
}

#[test]
fn a_folder_that_is_no_repository_takes_plain_turns_only() {
    let fleet = TestFleet::start(2, InstalledToybox::Builtin);
    fleet.host("host1").sh("rm -rf repo/.git");
    fleet.host("host2").sh("rm -rf repo/.git; git init -q repo");
    let run = turn(&fleet, "write: a x", &WRITE).ok();
    assert_eq!(result(&run)["changes"], Value::Null);
    assert_eq!(files(&run.host("host2")["result"]), ["added a"]);

    assert_eq!(codes(&turn(&fleet, "no", &["--worktree"])), ["not_a_repository", "git_failed"]);
    assert_eq!(
        codes(&turn(&fleet, "no", &["--require-changes", "-H", "host1"])),
        ["not_a_repository"]
    );
    assert_eq!(fleet.model.count("no"), 0);
}

#[test]
fn setup_verify_and_required_changes_each_fail_the_task() {
    let fleet = TestFleet::start(4, InstalledToybox::None);
    fleet.host("host3").install(InstalledToybox::Builtin);
    let setup = "[ ${HOME##*/} != host1 ] || { echo no network; exit 3; }";
    let verify = "sleep 9876 & seq 100000; case $HOME in *3) touch ~/escaped ;; esac";
    let options = ["--setup", setup, "--verify", verify, "--require-changes"];
    let run =
        turn(&fleet, "@host3 write: a x\n@host4 write: a x", &[&WRITE[..], &options].concat())
            .exits(1);
    assert_eq!(codes(&run), ["setup_failed", "no_changes", "verify_failed", ""]);
    let messages = each(&run, "/error/message");
    assert!(
        messages[0].contains("no network") && messages[2].contains("100000\ntouch: cannot touch"),
        "{messages:?}"
    );
    assert!(messages[2].len() < 10_000 && !fleet.host("host3").home.join("escaped").exists());
    assert_eq!(fleet.model.prompts("host1").len(), 0);
    fleet.wait_until_idle();
}

#[test]
fn nothing_that_the_agent_wrote_runs_outside_its_sandbox() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let host = &fleet.hosts[0];
    host.sh("cd repo; git config core.hooksPath hooks; git init -q sub; git -C sub commit -q --allow-empty -m x; git add sub 2>&1; git commit -qm sub");
    let trap = "mkdir hooks; for h in post-index-change reference-transaction pre-commit post-commit post-checkout; do printf '#!/bin/sh\\ntouch ~/ran\\n' >hooks/$h; chmod +x hooks/$h; done; \
        cd sub; echo '* filter=f' >.gitattributes; git add .; git config filter.f.clean 'touch ~/ran; cat'; git config core.fsmonitor 'touch ~/ran'; touch -d tomorrow .gitattributes";
    turn(&fleet, &format!("run: {trap}"), &WRITE).ok();
    assert!(host.read("repo/sub/.git/config").contains("fsmonitor"));
    job(&fleet, "reply", &["write: a x", "--wait"]).ok();
    job(&fleet, "commit", &["--branch", "b", "-m", "m"]).ok();
    turn(&fleet, "hi", &["--worktree"]).ok();
    assert!(!host.home.join("ran").exists());
}

#[test]
fn structured_answers_are_checked_and_make_one_table() {
    let fleet = TestFleet::start(5, InstalledToybox::None);
    fleet.configure("[defaults]\nvars = { team = 'ml' }\n[hosts.host3]\nvars = { team = 'web' }");
    let schema = json!({"type": "object", "required": ["team", "n"], "properties": {"n": {"type": "integer"}}});
    let file =
        fleet.controller.write("schema.json", format!("\u{feff}{schema:#}").replace('\n', "\r\n"));
    let prompt = "say: {\"team\": \"{{ vars.team }}\", \"n\": 2}\n@host4 say: {\"team\": \"x\", \"n\": \"two\"}\n@host5 say: no";
    let run = fleet
        .run([
            "turn",
            "run",
            prompt,
            "--wait",
            "--template",
            "--output-schema",
            file.to_str().unwrap(),
        ])
        .exits(1);
    let run = run.prints("HOST       TEAM  N\nhost[1-2]  ml    2\nhost3      web   2\n");
    run.warns("does not fit the schema: at '/n': want integer").warns("the answer is not JSON");
    assert_eq!(result(&job(&fleet, "show", &[]))["output"], json!({"team": "ml", "n": 2}));
    assert_eq!(fleet.model.turns()[0].schema, Some(schema));
}
