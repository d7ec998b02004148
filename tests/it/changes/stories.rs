//! The two main ways to use a fleet, from the first command to the last, on hosts that have no clone,
//! no git settings and no access to the remotes.

use testbed::GitHub;

use super::*;

/// Makes the laptop's checkout and empties the hosts. Returns a function that runs a line in that checkout.
fn prepare(fleet: &TestFleet) -> impl Fn(&str) -> FinishedCommand {
    let laptop = &fleet.controller;
    let _ = clone(fleet);
    laptop.sh("git config --global user.name Me; git config --global user.email me@example.com");
    for host in fleet.hosts.iter() {
        host.sh("rm -rf repo .gitconfig; mkdir repo");
    }
    fleet.configure("[defaults]\nsandbox = 'workspace-write'");
    laptop.write(".config/codex-fleet/fleet.toml", std::fs::read(&fleet.inventory).unwrap());
    std::os::unix::fs::symlink(testbed::codex_fleet(), laptop.home.join("bin/codex-fleet"))
        .unwrap();
    |line| {
        FinishedCommand::of(laptop.command("sh").current_dir(laptop.workspace()).args(["-c", line]))
            .ok()
    }
}

#[test]
fn five_attempts_from_my_checkout_give_one_fix() {
    let fleet = TestFleet::start(3, InstalledToybox::None);
    let run = prepare(&fleet);
    let github = GitHub::start(&fleet);
    let laptop = &fleet.controller;
    laptop.write(
        "repo/Makefile",
        "test:\n\tgrep -q fixed n && test -f unpushed && test -f untracked\n",
    );
    laptop.sh("cd repo; seq 20 >n; git add .; git commit -qm Tests; git remote set-url origin gh:acme/app.git");
    github.import("acme/app", &laptop.workspace());
    // Only the checkout's own settings say how to push and how to sign.
    laptop.sh(r#"git config --global url.git@github.com:.insteadOf gh:
        ssh-keygen -q -t ed25519 -N '' -f key; echo "* $(cat key.pub)" >signers
        cd repo; git config "url.host1:$HOME/github/.pushInsteadOf" gh:; git config user.name Work
        git config gpg.format ssh; git config user.signingKey "$HOME/key"; git config commit.gpgSign true"#);
    laptop.sh("cd repo; touch unpushed untracked; echo private >draft; git add unpushed; git commit -qm 'Not ready'; sed -i 1s/.*/mine/ n");
    // Attempts 1 and 4 are on host1, 2 and 5 on host2, and 3 on host3.
    fleet.model.script(
        "Fix the flaky test",
        "@host1 gate: never\n@host2 run: sed -i 10s/.*/fixed/ n\nrun: pwd >where",
    );

    run("codex-fleet -H all turn run \"Fix the flaky test\" --from . --attempts 5 --spread --first --verify 'make test' --wait")
        .warns("has won");
    run("codex-fleet job apply last").prints("2 files changed");
    assert_eq!(
        laptop.sh("cd repo; grep '[a-z]' n; git status --short"),
        "mine\nfixed\n M n\n?? draft\n?? untracked\n?? where"
    );
    assert!(laptop.read("repo/where").contains("/host2/"));

    // The winner can become a pull request too, which has none of the user's own work.
    run("codex-fleet job commit last --branch flaky -m Fix");
    run("codex-fleet job pr last").warns("the remote lacks: Not ready").prints("acme/app/pull/1");
    run("codex-fleet job push last").prints("flaky is up to date");
    let signers = "-c gpg.ssh.allowedSignersFile=$HOME/signers";
    assert_eq!(
        github.git("acme/app", &format!("{signers} log -1 --format='%G? %cn' flaky")),
        "G Work"
    );
    assert_eq!(
        github.git("acme/app", "log --format='%an %s' --name-only main..flaky"),
        "Work Fix\n\nn\nwhere"
    );
    assert_eq!(github.git("acme/app", "show flaky:n | grep '[a-z]'"), "fixed");

    // The diff of a renamed file shows none of its content, so an untracked one must not be published.
    run("codex-fleet job reply last 'run: mv draft moved' --wait");
    run("codex-fleet job commit last --branch flaky -m Move");
    job(&fleet, "push", &[]).exits(1).prints("renamed files that the remote lacks");
    assert_eq!(github.git("acme/app", "log --format=%s main..flaky"), "Fix");
    fleet.wait_until_idle();
}

#[test]
fn a_migration_of_three_repositories_gives_three_pull_requests() {
    let fleet = TestFleet::start(2, InstalledToybox::Builtin);
    let run = prepare(&fleet);
    let github = GitHub::start(&fleet);
    let laptop = &fleet.controller;
    let names = ["acme/api", "acme/cli", "acme/web"];
    for name in names {
        laptop.sh(&format!(
            "cd repo; echo '{name} serde 1' >Cargo.toml; git add .; git commit -qm {name}"
        ));
        github.import(name, &laptop.workspace());
    }
    laptop.write(
        "repo/repos.txt",
        "acme/api\ngit@github.com:acme/cli.git\nhttps://github.com/acme/web\n",
    );
    fleet.hosts.iter().for_each(|host| drop(host.script("bin/cargo", "grep 'serde 2' Cargo.toml")));
    fleet.model.script("Upgrade to serde 2", "run: sed -i s/1/2/ Cargo.toml\nsay: Upgraded.");

    run(
        "codex-fleet -H all turn run \"Upgrade to serde 2\" --repos repos.txt --verify 'cargo test'",
    );
    fleet.wait_until_idle();
    run("codex-fleet job commit last --branch serde-2 -m \"Upgrade to serde 2\"");
    run("codex-fleet job pr last --draft");
    let table = run("codex-fleet job prs last").stdout;

    let opened = github.pull_requests();
    assert_eq!(opened.len(), 3);
    for name in names {
        let found = opened.iter().find(|found| found["repositoryName"] == name).unwrap();
        let fields =
            json!([found["title"], found["headRefName"], found["baseRefName"], found["isDraft"]]);
        assert_eq!(fields, json!(["Upgrade to serde 2", "serde-2", "main", true]));
        assert!(found["body"].as_str().unwrap().contains(&format!("$ cargo test\n{name} serde 2")));
        assert_eq!(
            github.git(name, "log --format='%an %s' main..serde-2"),
            "Me Upgrade to serde 2"
        );
        assert_eq!(github.git(name, "show serde-2:Cargo.toml"), format!("{name} serde 2"));
        let url = found["url"].as_str().unwrap();
        assert!(table.lines().any(|row| row.contains("draft") && row.ends_with(url)), "{table}");
    }
    // What has been pushed is saved, so nothing needs force.
    run("codex-fleet job prune last");
}
