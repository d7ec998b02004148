//! `preflight` and `fetch`.

use serde_json::Value;
use testbed::{
    CODEX, Dialect, FleetBuilder, InstalledToybox, IsolatedHost, TestFleet, TransportKind,
};

use crate::common::*;

testbed::matrix!(all: a_ready_host_passes_and_nothing_changes);

fn a_ready_host_passes_and_nothing_changes(setup: FleetBuilder) {
    let fleet = setup.start();
    let config = fleet.hosts[0].read(".codex/config.toml");
    let found = result(&fleet.run(["remote", "preflight", "--json"]).ok());
    let kind = match fleet.toybox {
        InstalledToybox::None => "none",
        InstalledToybox::Builtin => "builtin",
        InstalledToybox::Toys(_) => "codex-toys",
    };
    assert_eq!(found["toybox"], kind);
    for name in ["ssh", "cwd", "codex", "toybox", "app-server", "login", "provider", "sandbox"] {
        assert_eq!(check(&found, name)["status"], "ok", "{found}");
    }
    assert_eq!(check(&found, "node").is_null(), kind != "codex-toys");
    assert!(
        check(&found, "codex")["detail"].as_str().unwrap().starts_with(&format!("{CODEX} at /"))
    );

    let facts = result(&fleet.run(["fetch", "--json"]).ok());
    assert_eq!(
        [&facts["codexVersion"], &facts["toybox"]["kind"], &facts["branch"]],
        [CODEX, kind, "main"]
    );
    assert_eq!(
        (fleet.model.turns(), fleet.hosts[0].read(".codex/config.toml")),
        (Vec::new(), config)
    );
    fleet.wait_until_idle();
}

fn check(result: &Value, name: &str) -> Value {
    result["checks"]
        .as_array()
        .unwrap()
        .iter()
        .find(|check| check["name"] == name)
        .cloned()
        .unwrap_or_default()
}

#[test]
fn each_failure_names_its_check_and_has_a_hint() {
    let fleet = TestFleet::start(8, InstalledToybox::None);
    let config = |host: &str, more: &str| {
        fleet.host(host).write(".codex/config.toml", fleet.model.codex_config(host) + more);
    };
    fleet.host("host2").sh("rm -r repo");
    fleet.host("host3").sh("rm bin/codex");
    config("host4", "requires_openai_auth = true\n");
    config("host5", "env_key = 'MODEL_KEY'\n");
    config("host6", "env_key = 'MODEL_KEY'\n");
    fleet.host("host7").script("bin/node", "echo v18.1.0");
    fleet
        .host("host7")
        .script("bin/codex-toys", "echo 'SyntaxError: Unexpected token' >&2; exit 1");
    fleet.host("host8").script("bin/codex", "echo 'Error: unknown option' >&2; exit 2");
    fleet.configure(
        "[hosts.host6]\nenv = { MODEL_KEY = 'x' }\n[hosts.refused]\nssh = '127.0.0.1:1'",
    );

    let run = fleet.run(["preflight", "--json"]).exits(1);
    for (host, name, words, cure) in [
        ("host2", "cwd", "repo", "`cwd`"),
        ("host3", "codex", "not found", "install --codex"),
        ("host4", "login", "not logged in", "codex-fleet login"),
        ("host5", "login", "MODEL_KEY", "inherit_env"),
        ("host7", "node", "v18.1.0", "Node 24"),
        ("host7", "toybox", "SyntaxError", "codex"),
        ("host8", "app-server", "unknown option", "codex_args"),
        ("refused", "ssh", "refused", ""),
    ] {
        let check = check(&run.host(host)["result"], name);
        assert_eq!(check["status"], "failed", "{host} {name}: {run:?}");
        assert!(check["detail"].as_str().unwrap().contains(words), "{check}");
        assert!(check["hint"].as_str().unwrap().contains(cure), "{check}");
    }
    assert_eq!(
        ["host1", "host6", "refused"].map(|host| run.host(host)["status"].clone()),
        ["ok", "ok", "unreachable"]
    );

    let text = fleet.run(["preflight", "-H", "host[1-3],host6"]).exits(1).warns("install --codex");
    let rows: Vec<Vec<_>> =
        text.stdout.lines().map(|line| line.split_whitespace().collect()).collect();
    let cells = |name: &str| {
        let column = rows[0].iter().position(|heading| *heading == name).unwrap();
        [1, 2, 3].map(|row| rows[row][column])
    };
    assert_eq!(cells("HOST"), ["host[1,6]", "host2", "host3"]);
    assert_eq!(cells("CWD"), ["ok", "FAILED", "ok"]);
    assert_eq!(cells("CODEX"), [CODEX, "-", "FAILED"]);
    assert_eq!(cells("TOYBOX"), ["none", "-", "-"]);
}

/// The hosts seem to run systemd, and a script gives logind's answers.
#[test]
fn a_logind_that_would_end_the_runners_is_warned_of() {
    const ME: &str = r#"as 1 \"$(id -un)\""#;
    const OTHER: &str = r#"as 1 \"someone\""#;
    let cases = [
        ("b false", "as 0", OTHER, "ok"),
        ("b true", "as 0", OTHER, "warning"),
        ("b true", "as 0", ME, "ok"),
        ("b true", OTHER, OTHER, "ok"),
        ("b false", ME, OTHER, "warning"),
        ("", "", "", "warning"),
    ];
    let fleet = FleetBuilder::new(TransportKind::Connect, InstalledToybox::Builtin)
        .hosts(cases.len())
        .start();
    let systemd = "bwrap --dev-bind / / --tmpfs /run --dir /run/systemd/system";
    for (host, (kills, only, spared, _)) in fleet.hosts.iter().zip(cases) {
        let answers = format!(
            r#"case $5 in KillUserProcesses) echo "{kills}" ;; KillOnlyUsers) echo "{only}" ;;
            KillExcludeUsers) echo "{spared}" ;; esac"#
        );
        host.script("bin/busctl", &answers);
        let connect: Vec<_> = systemd.split(' ').map(String::from).chain(host.connect()).collect();
        fleet.configure(&format!("[hosts.{}]\nconnect = {connect:?}", host.name));
    }
    let found = fleet.run(["preflight", "--json"]).results();
    let verdicts = found.iter().map(|entry| check(&entry["result"], "detach")["status"].take());
    assert_eq!(verdicts.collect::<Vec<_>>(), cases.map(|case| case.3));
}

#[test]
fn a_queue_that_the_toybox_does_not_read_is_warned_of() {
    let fleet = TestFleet::start(1, InstalledToybox::Toys(Dialect::V140_13));
    let params = r#"{"target": {"kind": "turn", "prompt": "later"}}"#;
    fleet.run(["workspace", "deferred.create", params]).ok();
    assert_eq!(check(&result(&fleet.run(["preflight", "--json"]).ok()), "queue"), Value::Null);

    fleet.run(["install"]).exits(1).warns("passed over").warns(".codex/workbench/local");
    fleet.configure("[defaults]\ntoybox = 'builtin'");
    fleet.run(["install"]).ok();
    assert_eq!(
        check(&result(&fleet.run(["preflight", "--json"]).ok()), "queue")["status"],
        "warning"
    );
}

#[test]
fn a_provider_that_cannot_be_reached_fails_preflight() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let host = &fleet.hosts[0];
    let config = host.read(".codex/config.toml");
    host.write(
        ".codex/config.toml",
        config.replace(&fleet.model.address.to_string(), "127.0.0.1:1"),
    );
    let run = fleet.run(["preflight", "--json"]).exits(1).prints("127.0.0.1:1/");
    assert_eq!(codes(&run), ["provider_unreachable"]);
}

#[test]
fn the_remaining_share_of_a_plan_is_shown_and_a_limit_that_is_used_up_fails() {
    for codex in [CODEX, testbed::OLD_CODEX] {
        let fleet =
            FleetBuilder::new(TransportKind::Ssh, InstalledToybox::None).codex(codex).start();
        fleet.model.log_in(&fleet.hosts[0], 86_400);
        for (used, status, left) in [(63, "ok", "37% left"), (100, "failed", "0% left")] {
            fleet.model.set_limit(used, 2_145_916_800);
            let limit = check(&result(&fleet.run(["preflight", "--json"])), "limit");
            assert_eq!(limit["status"], status, "{limit}");
            let detail = format!("{left} of 5h, resets at 2038-01-01 00:00 UTC");
            assert!(limit["detail"].as_str().unwrap().ends_with(&detail), "{limit}");
        }
    }
}

/// A folder that the program has made outside the test's own. It is removed when dropped.
struct RemovedFolder(String);

impl Drop for RemovedFolder {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }
}

/// A script stands in for `mount`, since a test cannot mount a network file system.
#[test]
fn sqlite_is_kept_off_a_network_home() {
    let fleet = TestFleet::start(4, InstalledToybox::None);
    let nfs = "type nfs4 (rw,vers=4.2)";
    let lines = [nfs, "(smbfs, nodev)", nfs, "type ext4 (rw)"];
    for (host, line) in fleet.hosts.iter().zip(lines) {
        // The home alone seems mounted, though it may share its real file system with /var/tmp.
        let df = r#"case "$* $PWD" in *"$HOME"*) /bin/df "$@" | sed "2s|% .*|% $HOME|" ;; *) exec /bin/df "$@" ;; esac"#;
        host.script("bin/df", df);
        host.script("bin/mount", &format!("echo \"server:/home on $HOME {line}\""));
    }
    fleet.hosts.iter().for_each(|host| drop(host.sh("rm .codex/*.sqlite")));
    let [moved, _, configured, _] = &fleet.hosts[..] else { panic!("four hosts") };
    moved.install(InstalledToybox::Builtin);
    configure_codex(configured, &format!("sqlite_home = {:?}", configured.home.join(".codex")), "");

    let found = fleet.run(["preflight", "--json"]).ok().prints("CODEX_SQLITE_HOME").results();
    let verdicts = found.iter().map(|entry| check(&entry["result"], "database")["status"].take());
    assert_eq!(Value::from_iter(verdicts), serde_json::json!(["ok", "ok", "warning", null]));
    let folders = [0, 1].map(|index| {
        let detail = check(&found[index]["result"], "database")["detail"].take();
        let (_, name) = detail.as_str().unwrap().split_once(" /var/tmp/codex-fleet-").unwrap();
        RemovedFolder(format!("/var/tmp/codex-fleet-{name}"))
    });

    turn(&fleet, "first", &["-H", "host[1-2]"]).ok();
    fleet.wait_until_idle();
    for (host, RemovedFolder(folder)) in fleet.hosts.iter().zip(&folders) {
        assert_eq!(host.sh("find .codex -name '*.sqlite*'"), "");
        assert_eq!(host.sh(&format!("cd {folder}; ls state*.sqlite >&2; stat -c %a .")), "700");
    }
    // A thread goes on where the databases are new, as on another node.
    std::fs::remove_dir_all(&folders[0].0).unwrap();
    assert_eq!(answers(&job(&fleet, "reply", &["second", "--wait"]).ok()), ["echo: second"; 2]);
    fleet.wait_until_idle();
}

#[test]
fn disks_and_git_are_checked() {
    let fleet = TestFleet::start(4, InstalledToybox::None);
    let mut full = IsolatedHost::of(fleet.host("host1"));
    full.fill_disk();
    let mut noexec = IsolatedHost::of(fleet.host("host2"));
    noexec.run("mkdir .local/share && mount -t tmpfs -o noexec none .local/share");
    fleet.host("host3").write(".local", "a file in place of the folder");
    fleet.host("host3").script("bin/git", "echo git version 2.31.8");
    let bare = fleet.host("host4");
    bare.sh("ln -s /usr/bin/* bin 2>/dev/null || :; rm bin/git bin/tar");
    bare.set_env("PATH", bare.home.join("bin"));

    let run = fleet.run(["preflight", "--json"]).exits(1);
    for (host, name, status, words) in [
        ("host1", "state", "failed", "cannot be written"),
        ("host1", "disk", "failed", "only 0 MiB is free on /"),
        ("host1", "programs", "ok", "can run"),
        ("host2", "state", "ok", "can be written"),
        ("host2", "disk", "warning", "MiB is free"),
        ("host2", "programs", "warning", "Permission denied"),
        ("host3", "state", "failed", "cannot be written"),
        ("host3", "git", "warning", "git 2.31.8 is too old"),
        ("host4", "programs", "warning", "has no tar,"),
        ("host4", "git", "warning", "git is not installed"),
    ] {
        let check = check(&run.host(host)["result"], name);
        assert_eq!(check["status"], status, "{host}: {check}");
        assert!(check["detail"].as_str().unwrap().contains(words), "{host}: {check}");
    }
    assert_eq!(codes(&run), ["state_unwritable", "", "state_unwritable", ""]);
    for host in fleet.hosts.iter() {
        assert_eq!(host.sh("find . -name '.codex-fleet*' -o -name codex-fleet"), "");
    }
}

#[test]
fn hosts_that_differ_from_most_are_warned_of() {
    let fleet = TestFleet::start(5, InstalledToybox::None);
    let own = "model = 'gpt-5.5'\nsandbox_mode = 'workspace-write'";
    configure_codex(fleet.host("host1"), own, "");
    configure_codex(fleet.host("host4"), own, "");
    fleet.configure("[hosts.host4]\nmodel = 'gpt-5.5'\nsandbox = 'workspace-write'");
    let old = testbed::codex(testbed::OLD_CODEX);
    fleet.configure(&format!("[hosts.host5]\ncodex_command = {old:?}\nmodel = 'gpt-5.5'"));

    let run = fleet.run(["preflight"]).ok().prints("host1: fleet: model is gpt-5.5, and gpt-");
    let run = run.prints("  sandbox is workspace-write, and read-only on host[2-3,5]\n");
    let versions = format!("codex is {}, and {CODEX} on host[1-4]", testbed::OLD_CODEX);
    let run = run.prints(&format!("host5: fleet: {versions}\n"));
    assert_eq!(run.stdout.matches(": fleet: ").count(), 2, "{run:?}");

    let events = fleet.run(["preflight", "--jsonl", "-H", "host[1-3]"]).ok().jsonl();
    let warnings = events.iter().filter(|event| event["type"] == "warning");
    assert_eq!(warnings.map(|event| &event["host"]).collect::<Vec<_>>(), ["host1"]);
}
