//! `job diff`, `job apply`, `job commit` and `exec --job`.

use testbed::{InstalledToybox, TestFleet};

use super::clone;
use crate::common::*;

#[test]
fn a_task_that_failed_is_marked_and_is_committed_only_by_force() {
    let fleet = TestFleet::start(2, InstalledToybox::None);
    let prompt = "write: same x\nwrite: own {host}\n@host1 write: proof y";
    turn(&fleet, prompt, &[WRITE[0], WRITE[1], "--worktree", "--verify", "test -f proof"]).exits(1);
    let diff = fleet.run(["job", "diff", "last"]).ok().warns("host2: its turn's status is failed");
    let overlaps: Vec<_> = diff.stderr.lines().filter(|line| line.starts_with("overlap")).collect();
    assert_eq!(overlaps, ["overlap: own is changed differently by host[1-2]"]);

    let branches =
        || fleet.hosts.iter().map(|host| host.sh("git -C repo branch --list b")).collect();
    let commit = ["--branch", "b", "-m", "m"];
    assert_eq!(job(&fleet, "commit", &commit).exits(1).statuses(), ["ok", "skipped"]);
    let before: Vec<String> = branches();
    assert_eq!(before, ["+ b", ""]);
    job(&fleet, "commit", &[&commit[..], &["--force"]].concat()).ok();
    assert_eq!(branches(), ["+ b"; 2]);
}

#[test]
fn equal_patches_fold_and_secrets_show_only_when_raw() {
    let fleet = TestFleet::start(3, InstalledToybox::Builtin);
    let prompt = "write: key sk-abcdefghijklmnopqrstuvwxyz\n@host3 write: README.md other\n@host3 run: printf 'caf\\351\\n' >key";
    turn(&fleet, prompt, &WRITE).ok();
    let shown = fleet
        .run(["job", "diff", "last"])
        .ok()
        .prints("+[masked]")
        .prints("host3: 2 files changed, +2 -1");
    assert!(
        !shown.warns("overlap: key is changed differently by host[1-3]").stdout.contains("sk-abc")
    );

    fleet
        .run(["job", "diff", "last", "--raw", "-H", "host[1-2]"])
        .ok()
        .prints("\n+sk-abcdefghijklmnopqrstuvwxyz\n");
    fleet.run(["job", "diff", "last", "--raw"]).exits(2).warns("-H or --task");
    let exact =
        fleet.command().args(["job", "diff", "last", "--raw", "-H", "host3"]).output().unwrap();
    assert!(exact.stdout.ends_with(b"+caf\xe9\n"));
}

#[test]
fn a_large_patch_is_not_shown_and_can_still_be_applied() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let here = clone(&fleet);
    turn(
        &fleet,
        "run: seq 400000 >numbers; head -c 9M /dev/urandom >binary; chmod +x README.md",
        &[WRITE[0], WRITE[1], "--worktree"],
    )
    .ok();
    assert!(
        here(&["job", "diff", "last"])
            .ok()
            .prints("  numbers\n")
            .prints("--raw fetches it")
            .stdout
            .len()
            < 1000
    );
    here(&["job", "apply", "last"]).ok().prints("3 files changed");
    let sums = "cksum numbers binary; test -x README.md";
    assert_eq!(
        here(&["exec", "--job", "last", "--", sums]).ok().stdout.trim(),
        fleet.controller.sh(&format!("cd repo; {sums}"))
    );
}

#[test]
fn apply_merges_with_local_edits_and_a_conflict_loses_nothing() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    fleet.hosts[0].sh("cd repo; seq 9 >n; git add n; git commit -qm n");
    let here = clone(&fleet);
    let laptop = &fleet.controller;
    turn(&fleet, "run: sed -i s/3/theirs/ n; echo theirs >new", &WRITE).ok();

    laptop.sh("cd repo; sed -i s/5/mine/ n");
    let index = laptop.sh("cksum repo/.git/index");
    here(&["job", "apply", "last"]).ok();
    assert_eq!(laptop.sh("cd repo; echo $(cat n new)"), "1 2 theirs 4 mine 6 7 8 9 theirs");
    assert_eq!(laptop.sh("cksum repo/.git/index"), index);

    laptop.sh("cd repo; git checkout -q n; echo mine >new");
    here(&["job", "apply", "last"]).exits(1).warns("nothing was changed");
    assert_eq!(laptop.sh("cd repo; git status --short; cat new"), "?? new\nmine");

    laptop.sh("cd repo; rm new; sed -i s/3/mine/ n");
    here(&["job", "apply", "last"]).exits(1).warns("with conflicts in:\n  n");
    assert!(laptop.read("repo/n").contains("<<<<<<< ours\nmine\n=======\ntheirs\n"));
    fleet.run(["job", "apply", "last"]).exits(1).warns("not in a git repository");
}

#[test]
fn a_patch_from_a_host_stays_inside_the_checkout() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let here = clone(&fleet);
    let laptop = &fleet.controller;
    turn(&fleet, "run: echo x >zz; ln -s .. up", &WRITE).ok();
    let host = &fleet.hosts[0];
    let saved = host.sh("ls .local/state/codex-fleet/tasks/*/record.json");
    let record = host.read(&saved);
    for path in ["../escaped", ".git/hooks/escaped", "a/../.GIT/escaped", "up/escaped"] {
        host.write(&saved, record.replace("\"zz\"", &format!("{path:?}")));
        here(&["job", "apply", "last"]).exits(1).warns("nothing was changed").warns(path);
    }
    // Nor does a change pass through a link of the user's.
    host.write(&saved, record.replace("\"zz\"", "\"mine/escaped\""));
    laptop.sh("ln -s .. repo/mine");
    here(&["job", "apply", "last"]).exits(1).warns("nothing was changed").warns("a link");
    assert_eq!(laptop.sh("find . -name escaped -o -name up"), "");
}

#[test]
fn a_commit_holds_the_tasks_changes_and_no_work_in_progress() {
    let fleet = TestFleet::start(2, InstalledToybox::Builtin);
    let host = &fleet.hosts[0];
    host.sh("cd repo; seq 20 >n; git add n; git commit -qm n; sed -i s/^20/wip/ n; echo staged >staged; git add staged");
    turn(&fleet, "@host1 run: sed -i s/^2$/task/ n; echo task >new", &WRITE).ok();
    let committed =
        job(&fleet, "commit", &["--branch", "fix/it", "-m", "Say \"it's\" $(done)"]).ok();
    assert_eq!(each(&committed, "/result/branch"), ["fix/it", ""]);
    assert_eq!(
        host.sh("cd repo; git show --format=%s -U0 | grep '^[S+][^+]'"),
        "Say \"it's\" $(done)\n+task\n+task"
    );
    assert_eq!(host.sh("cd repo; git status --short --branch"), "## fix/it\n M n\nA  staged");

    // After a reply, a second commit has only what is new.
    job(&fleet, "reply", &["run: echo again >new", "--wait", "-H", "host1"]).ok();
    for _ in 0..2 {
        job(&fleet, "commit", &["--branch", "fix/it", "-m", "Again", "-H", "host1"]).ok();
    }
    assert_eq!(
        host.sh(
            "cd repo; git show --format=%s -U0 | grep '^[A+][^+]'; git rev-list --count main.."
        ),
        "Again\n+again\n2"
    );
    job(&fleet, "commit", &["--branch", "main", "-m", "m", "-H", "host1"])
        .exits(1)
        .prints("exists already");
    job(&fleet, "commit", &["--branch", "a b", "-m", "m", "-H", "host1"])
        .exits(1)
        .prints("cannot name a branch");
}

#[test]
fn tasks_that_share_a_checkout_get_a_branch_each() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    fleet.configure("[defaults]\nslots = 1\nsandbox = 'workspace-write'");
    let tasks = fleet.controller.write("tasks", "write: a 1\nwrite: b 2");
    fleet.run(["turn", "run", "--tasks", tasks.to_str().unwrap(), "--wait"]).ok();
    for _ in 0..2 {
        job(&fleet, "commit", &["--branch", "t", "-m", "m"]).ok();
    }
    let branches = "cd repo; git branch --show-current; for n in 1 2; do git log --format= --name-only main..t-$n; done";
    assert_eq!(fleet.hosts[0].sh(branches), "main\na\nb");
}
