//! Tests of `job merge`.

use super::*;

#[test]
fn a_backlog_becomes_one_branch_without_the_tasks_that_conflict() {
    let fleet = TestFleet::start(2, InstalledToybox::None);
    let laptop = &fleet.controller;
    for machine in fleet.hosts.iter().chain([laptop]) {
        machine.sh("git lfs install --skip-repo; git config --global user.name Me; git config --global user.email me@example.com");
    }
    for host in fleet.hosts.iter() {
        host.sh("cd repo; seq 20 >n; echo '*.bin filter=lfs -text' >.gitattributes; git add .; git commit -qm n");
    }
    let run = clone(&fleet);
    let tasks = [
        ("top", "run: sed -i 1s/.*/top/ n; echo x >extra"),
        ("end", "run: sed -i 20s/.*/end/ n; seq 500 >data.bin"),
        ("clash", "run: sed -i 1s/.*/clash/ n; echo x >lost"),
        ("broken", "write: broken x\nfail: 400"),
        ("idle", "say: Nothing to do."),
    ];
    let lines = tasks.map(|(id, prompt)| json!({"id": id, "prompt": prompt}).to_string());
    let file = laptop.write("tasks.jsonl", lines.join("\n"));
    fleet
        .run([&["turn", "run", "--wait", "--tasks", file.to_str().unwrap()], &WRITE[..]].concat())
        .exits(1);
    laptop.sh("cd repo; git branch other $(git commit-tree -p HEAD -m Other HEAD:); echo wip >>n; echo staged >staged; git add staged");
    let state = || {
        laptop.sh("cd repo; cksum .git/index n; git --no-optional-locks status --short --branch")
    };
    let before = state();
    let merge = |branch, more: &[&str]| {
        run(&[&["job", "merge", "last", "--branch", branch], more].concat())
    };
    merge("main", &[]).exits(2).warns("is checked out");
    merge("other", &[]).exits(2).warns("has other work");

    let merged = merge("backlog", &["--json"]).exits(1);
    assert_eq!(codes(&merged), ["", "", "conflict", "not_started", ""]);
    let subjects = || laptop.sh("git -C repo log --reverse --format=%s main..backlog");
    assert_eq!(subjects(), [tasks[0].1, tasks[1].1].join("\n"));
    let again = merge("backlog", &[]).exits(1).warns("left out over conflicts: host");
    assert!(again.stderr.trim_end().ends_with("/clash"), "{again:?}");
    assert_eq!(subjects().lines().count(), 2);

    // After a reply, only what is new is added.
    job(&fleet, "reply", &["run: sed -i 1s/.*/better/ n; rm extra", "--wait", "--task", "top"])
        .ok();
    merge("backlog", &["--task", "top"]).ok();
    assert_eq!((subjects().lines().count(), state()), (3, before));
    let look = "git -C repo worktree add -q ../look backlog; cd look; ls; sed -n '1p;$p' n; tail -n 1 data.bin";
    assert_eq!(laptop.sh(look), "README.md\ndata.bin\nn\nbetter\nend\n500");
}
