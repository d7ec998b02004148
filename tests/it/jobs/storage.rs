//! State files that are damaged, too new, from an earlier release, or on a full disk.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use testbed::{FinishedCommand, FleetBuilder, InstalledToybox, TestFleet, TestHost, TransportKind};

use crate::common::*;

const STATE: &str = ".local/state/codex-fleet";

fn journal(fleet: &TestFleet) -> rusqlite::Connection {
    rusqlite::Connection::open(fleet.controller.home.join(STATE).join("journal.sqlite")).unwrap()
}

/// The record of the runner whose prompt contains `words`, as a path from the host's home.
fn record(host: &TestHost, words: &str) -> String {
    host.sh(&format!("dirname $(grep -l '{words}' {STATE}/runners/*/prompt.json)"))
}

#[test]
fn state_is_private_on_both_sides() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    turn(&fleet, "hi", &["--worktree"]).ok();
    let mode = |host: &TestHost, path: &str| {
        host.home.join(STATE).join(path).metadata().unwrap().permissions().mode() & 0o777
    };
    assert_eq!(
        [mode(&fleet.controller, ""), mode(&fleet.controller, "journal.sqlite")],
        [0o700, 0o600]
    );
    assert_eq!(
        ["runners", "tasks", "worktrees"].map(|folder| mode(&fleet.hosts[0], folder)),
        [0o700; 3]
    );
}

#[test]
fn a_damaged_or_newer_record_is_named_and_harms_no_other() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let host = &fleet.hosts[0];
    for name in ["damaged", "newer", "whole"] {
        fleet.run(["turn", "run", &format!("say: {name}"), "--request-id", name]).ok();
    }
    fleet.wait_until_idle();
    let result = record(host, "damaged") + "/result.json";
    let marker = record(host, "newer") + "/marker.json";
    host.write(&result, &host.read(&result)[..20]);
    let newer = host.read(&marker).replace("\"format\":1", "\"format\":2");
    host.write(&marker, &newer);

    for (name, code, file) in [("damaged", "storage", &result), ("newer", "newer_format", &marker)]
    {
        let run = fleet.run(["job", "wait", name, "--json"]).exits(1).prints(file);
        assert_eq!((run.statuses(), codes(&run)), (vec!["unknown".into()], vec![code.into()]));
    }
    fleet.run(["job", "prune", "newer", "--force"]).exits(1);
    assert_eq!(host.read(&marker), newer);
    fleet.run(["job", "list"]).ok().warns(&marker);
    fleet.run(["job", "wait", "whole"]).ok().prints("whole");
    assert_eq!(fleet.model.turns().len(), 3);
}

#[test]
fn a_damaged_or_newer_journal_is_refused_and_left_alone() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    turn(&fleet, "say: on the host", &[]).ok();
    let path = fleet.controller.home.join(STATE).join("journal.sqlite");
    journal(&fleet).pragma_update(None, "user_version", 2).unwrap();
    let newer = std::fs::read(&path).unwrap();
    for (bytes, words) in
        [(newer, "has format 2"), (b"not a database".repeat(999), "move the file away")]
    {
        std::fs::write(&path, &bytes).unwrap();
        turn(&fleet, "hi", &[]).exits(1).warns("journal.sqlite").warns(words);
        assert!(std::fs::read(&path).unwrap() == bytes);
    }
    std::fs::remove_file(&path).unwrap();
    fleet.run(["job", "list"]).ok();
    assert_eq!(answers(&job(&fleet, "show", &[])), ["on the host"]);
    assert_eq!(fleet.model.turns().len(), 1);
}

/// The fixture has a job that was seen to end, with a reply; one whose runner ended unseen; and one
/// whose runner died. Its host is this machine.
#[test]
fn a_journal_and_records_of_format_1_can_be_read() {
    let fleet = FleetBuilder::new(TransportKind::Local, InstalledToybox::Builtin).start();
    let host = &fleet.controller;
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/format-1");
    host.sh(&format!("mkdir -p {STATE}; cp -R '{}/runners' {STATE}; sed -i s/MACHINE/$(uname -n)/ {STATE}/runners/*/marker.json", fixture.display()));
    let dump = std::fs::read_to_string(fixture.join("journal.sql")).unwrap();
    journal(&fleet).execute_batch(&dump.replace("/home/dev", host.home.to_str().unwrap())).unwrap();

    let show = |name: &str| fleet.run(["job", "show", name, "--history", "--json"]).ok();
    assert_eq!(answers(&show("seen")), ["the first answer", "the reply's answer"]);
    assert_eq!(result(&show("seen"))["changes"]["files"][0]["path"], "a.txt");
    fleet
        .run(["job", "watch", "unseen"])
        .ok()
        .prints("local: $ ")
        .prints("local: found on the host");
    assert_eq!(result(&show("unseen"))["usage"]["totalTokens"], 220);
    assert_eq!(codes(&show("died")), ["runner_lost"]);
    assert_eq!(
        answers(&fleet.run(["job", "retry", "died", "--rerun", "--wait", "--json"]).ok()),
        ["the stored prompt"]
    );
}

/// Runs `script` in a mount namespace where `folder` is a disk of 1 MiB. There, `fill` fills it and
/// `fleet` runs this program on the whole fleet.
fn on_a_small_disk(fleet: &TestFleet, folder: &Path, script: &str) -> FinishedCommand {
    std::fs::create_dir_all(folder).unwrap();
    let prelude = r#"disk=$1 program=$2 inventory=$3; mount -t tmpfs -o size=1m none "$disk" || exit
        fill() { cat /dev/zero >"$disk/filler" 2>/dev/null; }
        fleet() { "$program" -i "$inventory" "$@"; }
    "#;
    let mut command = fleet.controller.command("unshare");
    command.args(["--map-root-user", "--mount", "sh", "-c", &format!("{prelude}{script}"), "sh"]);
    FinishedCommand::of(command.args([folder, &testbed::codex_fleet(), &fleet.inventory]))
}

#[test]
fn a_full_disk_on_a_host_is_reported() {
    let fleet = FleetBuilder::new(TransportKind::Connect, InstalledToybox::Builtin).start();
    let disk = fleet.hosts[0].home.join(STATE).join("runners");
    let script = r#"fleet turn run 'say: before' --wait --request-id before
        fleet turn run 'huge: 2000000' --wait
        fill; fleet turn run 'say: never' --wait
        rm -r "$HOME/.local/state"; fleet job list >/dev/null; fleet job show before"#;
    let run = on_a_small_disk(&fleet, &disk, script).ok();
    assert_eq!(run.stdout, "before\nbefore\n");
    run.warns("the turn ended as ok, but").warns("result.json: No space left");
    assert_eq!(fleet.model.count("say: never"), 0);
}

#[test]
fn a_full_disk_under_the_journal_loses_no_result() {
    let fleet = FleetBuilder::new(TransportKind::Connect, InstalledToybox::Builtin).start();
    let script = r#"fleet job list; fill; fleet turn run 'say: never' --wait
        rm "$disk/filler"; fleet turn run 'huge: 1500000' --wait | wc -c
        fleet job wait last | wc -c"#;
    let run = on_a_small_disk(&fleet, &fleet.controller.home.join(STATE), script).ok();
    assert_eq!(run.stdout, "1500001\n1500001\n");
    run.warns("warning: host1: ").warns("error: ").warns("journal.sqlite");
    assert_eq!(fleet.model.count("say: never"), 0);
}
