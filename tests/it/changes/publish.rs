//! Tests of `job push`, `job pr` and `job prs`.

use testbed::GitHub;

use super::*;

/// Makes the host's repository a clone of `acme/NAME`, to which the host has no access.
fn on_github(github: &GitHub, host: &TestHost, name: &str) {
    github.import(&format!("acme/{name}"), &host.workspace());
    host.sh(&format!("git -C repo remote add origin git@github.com:acme/{name}.git"));
}

fn text(fleet: &TestFleet, verb: &str, more: &[&str]) -> FinishedCommand {
    FinishedCommand::of(fleet.bare_command().args(["job", verb, "last"]).args(more))
}

#[test]
fn a_push_holds_the_diff_and_nothing_that_lay_beneath_it() {
    let fleet = TestFleet::start(2, InstalledToybox::None);
    let github = GitHub::start(&fleet);
    for (host, name) in fleet.hosts.iter().zip(["clean", "messy"]) {
        host.sh("cd repo; seq 20 >n; git add n; git commit -qm n");
        on_github(&github, host, name);
    }
    let [clean, messy] = &fleet.hosts[..] else { unreachable!() };
    messy.sh("cd repo; sed -i 1s/.*/secret/ n; echo secret >key; git add .; git commit -qm 'My notes'; sed -i 20s/.*/secret/ n; git config --global --remove-section user");
    fleet
        .controller
        .sh("git config --global user.name Laptop; git config --global user.email me@example.com");
    turn(&fleet, "run: sed -i 10s/.*/task/ n; echo x >extra", &WRITE).ok();
    text(&fleet, "push", &[]).exits(1).warns("not committed");
    job(&fleet, "commit", &["--branch", "fix", "-m", "Fix\n\nCo-authored-by: A <a@example.com>"])
        .ok();
    text(&fleet, "push", &["--dry-run"])
        .ok()
        .prints("would push fix to git@github.com:acme/messy.git");
    assert_eq!(github.git("acme/messy", "branch --list fix"), "");

    let pushed = job(&fleet, "push", &[]).ok();
    assert_eq!(pushed.host("host2")["result"]["unpublished"], json!(["My notes"]));
    assert_eq!(github.git("acme/clean", "rev-parse fix"), clean.sh("git -C repo rev-parse fix"));
    let log = "log --format='%an %s %(trailers:key=Co-authored-by,valueonly,separator=)' main..fix";
    assert_eq!(github.git("acme/messy", log), "Laptop Fix A <a@example.com>");
    let again = job(&fleet, "push", &[]).ok();
    assert_eq!(each(&again, "/result/commit"), each(&pushed, "/result/commit"));
    assert!(again.results().iter().all(|entry| entry["result"]["pushed"] == false));

    // A reviewer adds a commit, and a reply then edits one of the task's files and takes back the other.
    fleet.controller.sh("git clone -qb fix github/acme/messy.git review; cd review; echo x >review; git add .; git commit -qm Review; git push -q");
    job(&fleet, "reply", &["run: sed -i 10s/.*/again/ n; rm extra", "--wait"]).ok();
    text(&fleet, "push", &[]).exits(1).warns("changes since its last commit");
    job(&fleet, "commit", &["--branch", "fix", "-m", "Again"]).ok();
    text(&fleet, "push", &[])
        .ok()
        .warns("left out, 1 commit that the task began on and the remote lacks: My notes");
    assert_eq!(github.git("acme/clean", "rev-parse fix"), clean.sh("git -C repo rev-parse fix"));
    assert_eq!(github.git("acme/messy", "log --format=%s main..fix"), "Again\nReview\nFix");
    assert_eq!(github.git("acme/messy", "diff --name-only main fix"), "n\nreview");
    assert_eq!(github.git("acme/messy", "show fix:n"), github.git("acme/clean", "show fix:n"));
    assert!(
        !github
            .git("acme/messy", "cat-file --batch-all-objects --batch | tr -cd a-z")
            .contains("secret")
    );

    job(&fleet, "prune", &[]).ok();
    assert_eq!(fleet.controller.sh("ls .local/state/codex-fleet/remotes"), "");
}

#[test]
fn a_push_refuses_whatever_could_do_harm_and_leaves_the_remote_as_it_was() {
    let fleet = TestFleet::start(5, InstalledToybox::None);
    let github = GitHub::start(&fleet);
    for host in fleet.hosts.iter() {
        on_github(&github, host, &host.name);
    }
    github.git("acme/host1", "branch -m main work");
    fleet.controller.sh("git -C github/acme/host2.git -c user.name=A -c user.email=a@example.com commit-tree -p main -m Theirs main: >theirs");
    github.git("acme/host2", "branch work $(cat theirs)");
    fleet.host("host3").sh("cd repo; echo private >README.md; git commit -qam Private");
    fleet.host("host4").sh("git -C repo remote set-url origin 'ext::touch ran'");
    fleet.host("host5").sh("git -C repo remote remove origin");
    let refs = || {
        fleet
            .hosts
            .iter()
            .map(|host| github.git(&format!("acme/{}", host.name), "show-ref"))
            .collect::<Vec<_>>()
    };
    let before = refs();

    turn(&fleet, "run: sed -i s/^/task/ README.md", &WRITE).ok();
    job(&fleet, "commit", &["--branch", "work", "-m", "Work"]).ok();
    let messages = each(&job(&fleet, "push", &[]).exits(1), "/error/message");
    let reasons = [
        "default branch",
        "other work on its branch work",
        "lacks, or conflict",
        "neither a server's URL",
        "has no remote",
    ];
    for (message, reason) in messages.iter().zip(reasons) {
        assert!(message.contains(reason), "{message}");
    }
    let elsewhere = ["-H", "host5", "--remote", "https://github.com/acme/host5.git"];
    text(&fleet, "push", &[&elsewhere[..], &["--base", "gone"]].concat())
        .exits(1)
        .warns("has no branch gone");
    assert_eq!(refs(), before);

    text(&fleet, "push", &elsewhere).ok();
    text(&fleet, "push", &elsewhere[..2]).ok().prints("work is up to date");
}

#[test]
fn hosts_with_one_remote_share_a_branch_if_their_changes_are_equal_and_lfs_content_travels() {
    let fleet = TestFleet::start(3, InstalledToybox::None);
    let origin = fleet.controller.home.join("origin.git");
    fleet.hosts[0].sh("cd repo; echo '*.bin filter=lfs -text' >.gitattributes; git add .; git commit -qm LFS; git branch -m release");
    fleet.controller.sh(&format!("git lfs install --skip-repo; git clone -q --bare {:?} origin.git; git -C origin.git branch main release~; git -C origin.git symbolic-ref HEAD refs/heads/main", fleet.hosts[0].workspace()));
    for host in fleet.hosts.iter() {
        host.sh(&format!("git lfs install --skip-repo; rm -rf repo; git clone -q {origin:?} repo"));
    }
    let options = [&WRITE[..], &["--base", "origin/release"]].concat();
    turn(&fleet, "run: seq 1000 >data.bin\n@host3 run: seq 7 >data.bin", &options).ok();
    job(&fleet, "commit", &COMMIT).ok();
    let pushed = job(&fleet, "push", &[]).ok();
    assert_eq!(each(&pushed, "/result/branch"), ["result-host1", "", "result-host3"]);
    assert_eq!(each(&pushed, "/result/base"), ["release", "", "release"]);
    assert_eq!(each(&pushed, "/result/sameAs/host"), ["", "host1", ""]);
    for (branch, lines) in [("result-host1", "1000"), ("result-host3", "7")] {
        let count = format!(
            "git clone -qb {branch} file://$HOME/origin.git {branch}; tail -n 1 {branch}/data.bin"
        );
        assert_eq!(fleet.controller.sh(&count), lines);
    }
    text(&fleet, "pr", &["-H", "host1"]).exits(1).warns("is not on a GitHub");
}

#[test]
fn pull_requests_are_opened_once_through_rate_limits_and_are_then_kept_up_to_date() {
    let fleet = TestFleet::start(3, InstalledToybox::None);
    let github = GitHub::start(&fleet);
    for host in fleet.hosts.iter() {
        on_github(&github, host, &host.name);
    }
    let options = [&WRITE[..], &["--verify", "echo 3 tests pass"]].concat();
    turn(&fleet, "write: a x\nsay: Done, @everyone. Fixes #1", &options).ok();
    job(&fleet, "commit", &["--branch", "fix", "-m", "Fix it\n\nBecause."]).ok();

    github.limit_after(1, 3600);
    let stopped = job(&fleet, "pr", &["--draft"]).exits(1);
    let mut found = codes(&stopped);
    found.sort();
    assert_eq!(
        (found, github.refusals()),
        (vec!["".into(), "rate_limited".into(), "rate_limited".into()], 1)
    );
    github.limit_after(1, 2);
    text(&fleet, "pr", &["--draft"]).ok().prints("pull/1 is up to date").warns("asks us to wait");
    let opened = github.pull_requests();
    assert_eq!((opened.len(), github.refusals()), (3, 2));
    let first = &opened[0];
    assert_eq!(
        json!([first["title"], first["isDraft"], first["baseRefName"]]),
        json!(["Fix it", true, "main"])
    );
    let body = first["body"].as_str().unwrap();
    for part in [
        "\nBecause.\n",
        "````text\nDone, @everyone. Fixes #1\n````",
        "$ echo 3 tests pass\n3 tests pass",
    ] {
        assert!(body.contains(part), "{body}");
    }

    let checks = json!([{"__typename": "CheckRun", "status": "COMPLETED", "conclusion": "FAILURE"},
        {"__typename": "CheckRun", "status": "QUEUED"}, {"__typename": "StatusContext", "state": "SUCCESS"}]);
    github.set(
        1,
        "statusCheckRollup",
        json!({"nodes": [{"commit": {"statusCheckRollup": {"contexts": {"nodes": checks}}}}]}),
    );
    github.set(1, "reviewDecision", "CHANGES_REQUESTED");
    github.set(1, "body", format!("My note.\n{body}"));
    github.set(2, "state", "MERGED");
    let merged = opened[1]["repositoryName"].as_str().unwrap();
    github.git(merged, "branch -D fix");
    job(&fleet, "reply", &["write: b x\nsay: Added b.", "--wait"]).ok();
    job(&fleet, "commit", &["--branch", "fix", "-m", "Add b"]).ok();
    text(&fleet, "pr", &[]).ok().prints("pull/2 is merged, so nothing was pushed");
    let updated = github.pull_requests();
    let body = updated[0]["body"].as_str().unwrap();
    assert!(
        updated.len() == 3 && body.starts_with("My note.\n") && body.contains("Added b."),
        "{body}"
    );
    assert_eq!(
        github.git(first["repositoryName"].as_str().unwrap(), "log --format=%s main..fix"),
        "Add b\nFix it"
    );
    assert_eq!(github.git(merged, "branch --list fix"), "");

    let table = text(&fleet, "prs", &[]).ok().prints("STATE").prints("merged");
    table.prints(
        "draft   1 failed, 1 pending, 1 passed  changes requested  https://github.com/acme/",
    );
}
