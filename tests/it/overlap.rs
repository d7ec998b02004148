//! `overlap`, over real clones.

use testbed::{FinishedCommand, FleetBuilder, InstalledToybox, TestFleet, TransportKind};

fn start(hosts: usize) -> TestFleet {
    FleetBuilder::new(TransportKind::Connect, InstalledToybox::None).hosts(hosts).start()
}

fn sh(fleet: &TestFleet, host: &str, script: &str) -> String {
    let commit = r#"commit() { echo "$HOME" >>"$1"; git add "$1"; git commit -qm "$HOME"; }"#;
    fleet.host(host).sh(&format!("{commit}\ncd repo\n{script}"))
}

/// The table's rows, with single spaces.
fn rows(run: FinishedCommand) -> Vec<String> {
    let row = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
    run.stdout.lines().skip(1).map(row).collect()
}

#[test]
fn uncommitted_and_unpushed_work_overlaps_across_clones_of_one_repository() {
    let fleet = start(5);
    crate::usage::use_busybox(fleet.host("host2"));
    sh(&fleet, "host1", "commit pushed; git clone -q --bare . ../../origin");
    for (host, flags, url) in [
        ("host1", "", "git@example.com:team/app.git"),
        ("host2", "", "work-alias:team/app"),
        ("host3", "--depth 1", "https://me:hunter2@example.com/team/app"),
    ] {
        let clone = format!("cd; rm -rf repo; git clone -q {flags} file://$PWD/../origin repo");
        sh(&fleet, host, &format!("{clone}; git -C repo remote set-url origin {url}"));
    }
    fleet.run(["overlap"]).ok().warns("0 files being changed in more than one place on 5 hosts");

    sh(
        &fleet,
        "host1",
        "mkdir src; touch src/new src/alone; commit pushed; git mv README.md moved",
    );
    sh(&fleet, "host2", "mkdir src; touch src/new; echo 2 >pushed");
    sh(&fleet, "host3", "commit README.md");
    // host4 has no remote and is behind the others; host5 holds another project.
    sh(&fleet, "host4", "rm README.md");
    sh(&fleet, "host5", "git commit -q --amend -m other; echo 5 >README.md");
    let wanted = [
        "README.md host[1,4] uncommitted",
        "README.md host3 unpushed",
        "pushed host1 unpushed",
        "pushed host2 uncommitted",
        "src/new host[1-2] uncommitted",
    ];
    assert_eq!(rows(fleet.run(["overlap"]).ok()), wanted);
    let named = ["src/alone host1 uncommitted", "src/new host[1-2] uncommitted"];
    assert_eq!(rows(fleet.run(["overlap", "./src/", "push"]).ok()), named);
    assert_eq!(
        rows(fleet.run(["overlap", "alone", "--cwd", "~/repo/src", "-H", "host1"]).ok()),
        named[..1]
    );
    let run = fleet.run(["overlap", "README.md"]).ok().prints("example.com/team/app  README.md");
    assert_eq!(rows(run)[2], "repo README.md host5 uncommitted");
    assert!(!fleet.run(["overlap", ".", "--json", "-H", "host3"]).ok().stdout.contains("hunter2"));
    fleet.run(["overlap", "../x"]).exits(2).warns("is not a path in a repository");
}

#[test]
fn without_a_remote_only_diverging_commits_overlap() {
    let fleet = start(3);
    sh(&fleet, "host1", "commit a; commit b");
    sh(&fleet, "host2", "git pull -q ../../host1/repo; commit a");
    sh(&fleet, "host1", "echo more >b");
    assert_eq!(rows(fleet.run(["overlap"]).ok()), [""; 0]);
    sh(&fleet, "host1", "commit a");
    assert_eq!(rows(fleet.run(["overlap"]).ok()), ["a host[1-2] unpushed"]);
    assert_eq!(rows(fleet.run(["overlap", "README.md"]).ok()), [""; 0]);
}

#[test]
fn hosts_that_share_a_checkout_are_one_place() {
    let fleet = start(4);
    fleet.host("host2").sh("rm -rf repo; ln -s ../host1/repo repo");
    fleet.host("host4").sh("rm -rf repo/.git");
    let odd = "-it's \"東京\"\n\x1b[31m";
    fleet.host("host1").write(format!("repo/{odd}"), "1");
    sh(&fleet, "host1", "echo 1 >README.md");
    let run = fleet.run(["overlap"]).exits(1).warns("is not in a git repository");
    assert_eq!(run.stdout, "");

    fleet.host("host3").write(format!("repo/{odd}"), "1");
    let run = fleet.run(["overlap", "-H", "!host4", "--json"]).ok();
    for (host, place) in [("host1", 1), ("host2", 1), ("host3", 2)] {
        let change = serde_json::json!({"repository": "repo", "path": odd, "place": place, "state": "uncommitted"});
        assert_eq!(run.host(host)["result"]["changes"], serde_json::json!([change]));
    }
    assert!(!fleet.run(["overlap"]).prints("東京").stdout.contains('\x1b'));
}

#[test]
fn worktrees_count_and_the_checkout_is_only_read() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    sh(&fleet, "host1", "git update-ref refs/remotes/origin/main HEAD; commit before");
    let prompt = "run: touch both; echo more >>before";
    let turn =
        ["turn", "run", prompt, "--worktree", "--wait", "--json", "--sandbox", "workspace-write"];
    let worktree = fleet.run(turn).ok().host("host1")["result"]["worktree"].take();
    let worktree = worktree.as_str().unwrap();
    assert_eq!(rows(fleet.run(["overlap"]).ok()), [""; 0]);

    let spy = fleet.host("host1").script("repo/.git/hooks/post-index-change", "touch ~/ran");
    sh(
        &fleet,
        "host1",
        &format!("git config core.fsmonitor {spy:?}; touch both; touch -d 2020-01-01 README.md"),
    );
    let state = || sh(&fleet, "host1", "find .git -type f -exec cksum {} +; ls ~");
    let before = state();
    let run = fleet.run(["overlap", "--json"]).ok();
    assert_eq!(state(), before);
    let changes = &run.host("host1")["result"]["changes"];
    assert_eq!(changes.as_array().unwrap().len(), 2);
    assert_eq!((&changes[1]["path"], &changes[1]["worktree"]), (&"both".into(), &worktree.into()));

    sh(&fleet, "host1", "git config --unset core.fsmonitor");
    fleet.run(["job", "commit", "last", "--branch", "fix", "-m", "Fix"]).ok();
    let rows = rows(fleet.run(["overlap"]).ok());
    assert!(rows.len() == 2 && rows[1].starts_with("both host1 unpushed /"), "{rows:?}");
}
