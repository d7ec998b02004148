//! `--attach`.

use testbed::{InstalledToybox, TestFleet};

use crate::common::*;

/// A PNG of one pixel.
const IMAGE: &str =
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC";

const STORED: &str = ".local/state/codex-fleet/attachments";

#[test]
fn attachments_reach_the_agent_outside_its_changes_and_go_with_the_last_job_that_has_them() {
    let fleet = TestFleet::start(2, InstalledToybox::None);
    fleet.hosts[0].install(InstalledToybox::Builtin);
    let laptop = &fleet.controller;
    laptop.write("it's a.log", "the log\n");
    laptop.write("more/spec", "the spec\n");
    laptop.write("shot", data_encoding::BASE64.decode(IMAGE.as_bytes()).unwrap());
    let stored = || {
        fleet.hosts.iter().map(|host| host.sh(&format!("ls {STORED} | wc -l"))).collect::<Vec<_>>()
    };

    let attach = ["--attach", "it's a.log", "--attach", "shot"];
    let first = turn(&fleet, "run: echo work >new", &[&WRITE[..], &attach].concat()).ok();
    for entry in first.results() {
        assert_eq!(entry["result"]["changes"]["files"].as_array().unwrap().len(), 1);
    }
    for turn in fleet.model.turns() {
        let listed = turn.prompt.lines().find_map(|line| line.strip_prefix("- ")).unwrap();
        assert_eq!(std::fs::read_to_string(listed).unwrap(), "the log\n");
        assert!(listed.starts_with(fleet.host(&turn.host).home.to_str().unwrap()), "{listed}");
        assert_eq!(turn.images, 1);
    }

    let read = format!("run: cat ~/{STORED}/*/file/spec\noutput:");
    let reply = [&*read, "--wait", "--request-id", "r", "--attach"];
    let replied = job(&fleet, "reply", &[&reply[..], &["more/spec"]].concat()).ok();
    assert!(answers(&replied).iter().all(|answer| answer.contains("the spec")), "{replied:?}");
    assert!(fleet.model.turns()[2..].iter().all(|turn| turn.images == 0));
    job(&fleet, "reply", &[&reply[..], &["shot"]].concat()).exits(2).prints("request_conflict");

    turn(&fleet, "hi", &["-H", "host1", "--attach", "shot"]).ok();
    assert_eq!(stored(), ["3", "3"]);
    fleet.run(["job", "prune", first.json()["job"].as_str().unwrap()]).ok();
    assert_eq!(stored(), ["1", "0"]);
    job(&fleet, "prune", &[]).ok();
    assert_eq!(stored(), ["0", "0"]);

    turn(&fleet, "hi", &["--attach", "missing"]).exits(2).warns("cannot attach missing");
    turn(&fleet, "hi", &["--attach", "more"]).exits(2).warns("not a regular file");
}

#[test]
fn a_retry_sends_what_was_attached_though_the_log_has_grown_and_never_other_contents() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let host = &fleet.hosts[0];
    fleet.controller.write("log", "first\n");
    host.script("bin/tar", "echo 'No space left on device' >&2; exit 2");
    let run = turn(&fleet, "hi", &["--attach", "log"]).exits(1).prints("No space left");
    assert_eq!(codes(&run), ["transfer_failed"]);
    host.sh("rm bin/tar");

    fleet.controller.write("log", "other\n");
    job(&fleet, "retry", &[]).exits(1).prints("has changed since it was attached");
    assert!(fleet.model.turns().is_empty());
    fleet.controller.write("log", "first\nsecond\n");
    job(&fleet, "retry", &[]).ok();
    assert_eq!(host.sh(&format!("cat {STORED}/*/file/log")), "first");
}
