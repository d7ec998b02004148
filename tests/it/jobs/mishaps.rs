//! Ordinary mishaps: a new hostname, a wrong clock, a stopped controller, a broken inventory and a
//! full disk.

use std::time::Duration;

use testbed::{FinishedCommand, InstalledToybox, IsolatedHost, Signal, TestFleet, eventually};

use crate::common::*;

const RUNNERS: &str = ".local/state/codex-fleet/runners";

#[test]
fn a_renamed_host_still_knows_its_turns() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let mut machine = IsolatedHost::of(&fleet.hosts[0]);
    turn(&fleet, "say: as 0.1.0 left it", &[]).ok();
    fleet.hosts[0].sh(&format!(r#"sed -i 's/"identity":{{[^}}]*}},//' {RUNNERS}/*/marker.json"#));
    fleet.run(["turn", "run", "gate: g"]).ok();
    fleet.model.wait_at("g", 1);
    machine.reboot();
    machine.rename("recreated");

    assert_eq!(codes(&job(&fleet, "wait", &[]).exits(1)), ["runner_lost"]);
    let laptop = fleet.another_controller();
    let found = FinishedCommand::of(fleet.command_on(&laptop[0]).args(["job", "list"])).ok();
    found.prints("gate: g").prints("as 0.1.0 left it");
}

#[test]
fn a_free_lock_on_a_network_home_does_not_prove_that_another_machines_runner_died() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let machine = IsolatedHost::of(&fleet.hosts[0]);
    fleet.run(["turn", "run", "gate: g"]).ok();
    fleet.model.wait_at("g", 1);
    machine.reboot();
    let other = r#""machine":"node2","identity":{"id":"other","onLocalDisk":false}"#;
    let edit = format!(r#"s/"machine":"[^"]*","identity":{{[^}}]*}}/{other}/"#);
    fleet.hosts[0].sh(&format!("sed -i '{edit}' {RUNNERS}/*/marker.json"));
    assert_eq!(job(&fleet, "show", &[]).prints("node2").statuses(), ["unknown"]);
}

#[test]
fn last_is_the_job_last_started_or_attached_to_whatever_the_clocks_say() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let last = || answers(&job(&fleet, "wait", &[]).ok()).concat();
    turn(&fleet, "say: first", &["--request-id", "first"]).ok();
    // The controller's clock has been set back since.
    let journal = fleet.controller.home.join(".local/state/codex-fleet/journal.sqlite");
    let journal = rusqlite::Connection::open(journal).unwrap();
    journal.execute("UPDATE jobs SET created_ms = created_ms * 2", []).unwrap();
    turn(&fleet, "say: second", &[]).ok();
    assert_eq!(last(), "second");

    let laptop = fleet.another_controller();
    FinishedCommand::of(fleet.command_on(&laptop[0]).args([
        "turn",
        "run",
        "say: theirs",
        "--wait",
    ]))
    .ok();
    let ahead = r#"s/"createdAt":"20/"createdAt":"29/"#;
    fleet.hosts[0].sh(&format!("sed -i '{ahead}' {RUNNERS}/*/marker.json"));
    let listed = fleet.run(["job", "list", "--json"]).ok().prints("theirs");
    assert!(!listed.stdout.contains(r#""createdAt": "29"#), "{listed:?}");
    assert_eq!(last(), "second");

    turn(&fleet, "say: first", &["--request-id", "first"]).ok();
    assert_eq!(last(), "first");
}

#[test]
fn time_in_which_the_controller_is_stopped_does_not_count() {
    let fleet = TestFleet::start(3, InstalledToybox::None);
    let script = "touch began; until [ -e go ]; do sleep 0.1; done";
    let mut running = fleet.spawn(["exec", "--json", "--timeout", "5s", "--", script]);
    eventually("all run", || {
        fleet.hosts.iter().all(|host| host.workspace().join("began").exists())
    });
    running.signal(Signal::STOP);
    // This sleep is the test itself: the controller must stay stopped for longer than the timeout.
    std::thread::sleep(Duration::from_secs(5));
    running.signal(Signal::CONT);
    fleet.hosts.iter().for_each(|host| drop(host.write("repo/go", "")));
    assert_eq!(running.finish().ok().statuses(), ["ok"; 3]);
}

#[test]
fn only_an_inventory_that_enables_a_host_lifts_its_revocation() {
    let fleet = TestFleet::start(2, InstalledToybox::Builtin);
    turn(&fleet, "hi", &[]).ok();
    let enabled = std::fs::read_to_string(&fleet.inventory).unwrap();
    fleet.run(["hosts", "revoke", "host1"]).ok();
    let revoked = std::fs::read_to_string(&fleet.inventory).unwrap();
    let reply = || job(&fleet, "reply", &["again", "--wait"]);

    std::fs::write(&fleet.inventory, revoked + "[hosts.oops\n").unwrap();
    assert_eq!(codes(&reply().prints("cannot be read")), ["host_disabled"; 2]);
    std::fs::write(&fleet.inventory, "").unwrap();
    assert_eq!(reply().statuses(), ["skipped", "ok"]);
    std::fs::remove_file(&fleet.inventory).unwrap();
    assert_eq!(reply().statuses(), ["skipped", "ok"]);
    assert_eq!(fleet.model.prompts("host1"), ["hi"]);

    std::fs::write(&fleet.inventory, enabled).unwrap();
    assert_eq!(job(&fleet, "retry", &[]).ok().statuses(), ["ok"]);
}

#[test]
fn a_job_is_canceled_though_the_controllers_disk_is_full() {
    let fleet = TestFleet::start(2, InstalledToybox::Builtin);
    fleet.configure("[hosts.host2]\ntoybox = 'none'");
    let mut laptop = IsolatedHost::of(&fleet.controller);
    fleet.run(["turn", "run", "gate: detached", "-H", "host1"]).ok();
    fleet.model.wait_at("detached", 1);
    laptop.fill_disk();
    assert_eq!(job(&fleet, "cancel", &["--status", "running"]).ok().statuses(), ["canceled"]);
    turn(&fleet, "say: never", &[]).exits(1).warns("free some space");
    laptop.free_disk();

    // Two of the tasks wait for a slot, and only the journal knows of them.
    fleet.configure("[defaults]\nslots = 1");
    fleet.controller.write("tasks.txt", "gate: waited\n".repeat(4));
    let mut waiting = fleet.spawn(["turn", "run", "--tasks", "tasks.txt", "--wait"]);
    fleet.model.wait_at("waited", 2);
    laptop.fill_disk();
    assert_eq!(job(&fleet, "cancel", &[]).ok().statuses(), ["canceled"; 4]);
    waiting.finish().exits(1);
    assert_eq!(fleet.model.count("gate: waited"), 2);
    fleet.wait_until_idle();
    assert_eq!(fleet.model.count("say: never"), 0);
}

#[test]
fn a_status_narrows_a_job_by_the_current_status_of_its_tasks() {
    let fleet = TestFleet::start(3, InstalledToybox::Builtin);
    fleet.run(["turn", "run", "@host1 fail: 400\n@host2 gate: g\nsay: hi"]).ok();
    fleet.model.wait_at("g", 1);
    let hosts = |verb, status| each(&job(&fleet, verb, &["--status", status]), "/host");
    eventually("two have ended", || hosts("show", "failed,ok") == ["host1", "host3"]);
    assert_eq!(hosts("cancel", "running"), ["host2"]);
    job(&fleet, "wait", &["--status", "running"]).exits(2).warns("1 canceled task (host2)");
    job(&fleet, "wait", &["--status", "done"]).exits(2).warns("needs_input");
    let listed =
        |status| fleet.run(["job", "list", "--json", "--status", status]).json()["jobs"].clone();
    assert_eq!(
        [listed("failed"), listed("blocked")].map(|jobs| jobs.as_array().unwrap().len()),
        [1, 0]
    );

    assert_eq!(hosts("prune", "failed"), ["host1"]);
    assert_eq!(
        each(&fleet.run(["job", "prune", "--json", "--status", "canceled"]), "/host"),
        ["host2"]
    );
    assert_eq!(answers(&job(&fleet, "show", &["--status", "ok"])), ["hi"]);
}
