//! `--notify` and the inventory's `notify`.

use serde_json::{Value, json};
use testbed::{FinishedCommand, InstalledToybox, TestFleet, TestHost, eventually};

use super::{kill_runners, pluck};
use crate::common::*;

/// Each notice becomes a whole line of `~/notices` at once.
const RECORD: &str = "cat >next; cat notices next >all; mv all notices";

fn wait_for_notices(host: &TestHost, count: usize) -> Value {
    let read = || std::fs::read_to_string(host.home.join("notices")).unwrap_or_default();
    eventually("the notices have come", || read().lines().count() >= count);
    read().lines().map(|line| serde_json::from_str::<Value>(line).unwrap()).collect()
}

#[test]
fn a_runner_tells_of_each_question_approval_and_end_with_nobody_connected() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let host = &fleet.hosts[0];
    fleet.configure(&format!("[defaults]\nslots = 1\nnotify = {RECORD:?}"));
    let prompt = "question: $(touch pwned)?\ngate: asked\nescalate: touch a\nsay: `touch pwned`";
    let verify = "test -f b || { echo 'escalate: touch b'; false; }";
    let started = fleet.run(["turn", "run", prompt, "--verify", verify, "--repair", "1", "--json"]);
    let id = started.ok().json()["job"].as_str().unwrap().to_owned();
    wait_for_notices(host, 1);

    // A task that ends in the queue has a notice too, by the option in place of the inventory.
    for notify in ["true", RECORD] {
        fleet.run(["turn", "run", "queued", "--notify", notify]).ok();
        job(&fleet, "cancel", &[]).ok();
    }
    fleet.model.release("asked");
    // The answer to the first round's approval must not answer the repair's.
    for count in [3, 4] {
        wait_for_notices(host, count);
        fleet.run(["job", "show", &id]);
        fleet.run(["job", "approve", &id]).ok();
    }
    fleet.wait_until_idle();
    let notices = wait_for_notices(host, 5);
    assert_eq!(
        pluck(&notices, "/event"),
        json!(["message", "ended", "needs_input", "needs_input", "ended"])
    );
    assert_eq!(
        pluck(&notices, "/status"),
        json!(["running", "canceled", "needs_input", "needs_input", "ok"])
    );
    assert_eq!(notices[0]["result"]["messages"][0]["kind"], "question");
    assert_eq!(notices[1]["result"]["unsent"], true);
    assert!(notices[4]["text"].as_str().unwrap().starts_with(&format!("host1: ok · job {id} · ")));
    assert_eq!(notices[4]["result"], result(&fleet.run(["job", "show", &id, "--json"]).ok()));
    assert_eq!(host.sh("find . -name pwned"), "");
}

#[test]
fn a_command_that_fails_floods_or_hangs_changes_no_status() {
    let fleet = TestFleet::start(4, InstalledToybox::None);
    for name in ["host2", "host3"] {
        fleet.host(name).install(InstalledToybox::Builtin);
    }
    fleet.configure(
        "hosts.host1.notify = 'grep -q host1 && echo refused >&2; exit 22'
         hosts.host2.notify = 'cat /dev/zero >&2'
         hosts.host3.notify = 'trap \"\" TERM; sleep 9871'
         hosts.host4.notify = 'sleep 9871'",
    );
    // The notice is larger than a pipe, and three of the commands never read it.
    let warnings = each(&turn(&fleet, "huge: 200000", &[]).ok(), "/result/warnings/0");
    for (warning, cause) in
        warnings.iter().zip(["status 22\nrefused", "1 MiB", "after 20s", "after 20s"])
    {
        assert!(warning.starts_with("a notice failed") && warning.contains(cause), "{warning}");
    }
    fleet.wait_until_idle();
}

#[test]
fn a_dead_runner_gets_one_notice_from_whoever_finds_it() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let host = &fleet.hosts[0];
    fleet.configure(&format!("[defaults]\nnotify = {RECORD:?}"));
    fleet.run(["turn", "run", "gate: job"]).ok();
    fleet.model.wait_at("job", 1);
    kill_runners(&fleet);
    job(&fleet, "wait", &[]).exits(1);
    wait_for_notices(host, 1);
    let laptop = fleet.another_controller();
    let mut find = fleet.command_on(&laptop[0]);
    FinishedCommand::of(find.args(["job", "list", "-H", "all"])).ok().prints("1 failed");
    fleet.wait_until_idle();

    // The timer finds this one, with nobody connected.
    fleet.run(["deferred", "create", "gate: deferred"]).ok();
    fleet.model.wait_at("deferred", 1);
    kill_runners(&fleet);
    wait_for_notices(host, 2);
    fleet.wait_until_idle();
    let notices = wait_for_notices(host, 2);
    assert_eq!(pluck(&notices, "/error/code"), json!(["runner_lost", "runner_lost"]));
}

#[test]
fn a_runner_that_dies_in_its_last_notice_keeps_its_result_and_has_freed_its_slot() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let host = &fleet.hosts[0];
    fleet.configure("[defaults]\nslots = 1");
    let notify = format!("{RECORD}; until [ -e seen ]; do sleep 0.05; done");
    let started =
        fleet.run(["turn", "run", "say: kept", "--notify", &notify, "--json"]).ok().json();
    wait_for_notices(host, 1);
    turn(&fleet, "next", &[]).ok();
    kill_runners(&fleet);
    let ended = fleet.run(["job", "wait", started["job"].as_str().unwrap(), "--json"]).ok();
    assert_eq!(answers(&ended), ["kept"]);
    host.write("seen", "");
    fleet.wait_until_idle();
    assert_eq!(pluck(&wait_for_notices(host, 1), "/event"), json!(["ended"]));
}
