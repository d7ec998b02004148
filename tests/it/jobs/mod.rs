//! Jobs: starting, following, answering, canceling, retrying and pruning them from later commands.

mod backlog;
mod install;
mod lost;
mod mishaps;
mod rebalance;
mod replies;
mod requests;
mod runners;
mod soak;
mod spare;
mod step_in;
mod storage;

use serde_json::json;
use testbed::{FinishedCommand, FleetBuilder, InstalledToybox, Signal, TestFleet, TransportKind};

use crate::common::*;

testbed::matrix!(builtin: a_job_goes_on_with_nobody_connected);
testbed::matrix!(ssh: a_reply_goes_on_in_each_thread_and_sandbox);

fn a_job_goes_on_with_nobody_connected(setup: FleetBuilder) {
    let fleet = setup.hosts(2).start();
    let count = fleet.hosts.len();
    fleet
        .run(["turn", "run", "say: one\ngate: lid\nsay: from {host}"])
        .ok()
        .warns("safe to disconnect");
    fleet.model.wait_at("lid", count);
    assert_eq!(job(&fleet, "show", &[]).ok().statuses(), vec!["running"; count]);

    let mut watching = fleet.spawn(["job", "watch", "last"]);
    watching.expect(": one\n");
    watching.signal(Signal::INT);
    watching.finish().exits(130);
    assert_eq!(
        job(&fleet, "wait", &["--timeout", "100ms"]).exits(1).statuses(),
        vec!["running"; count]
    );

    fleet.model.release("lid");
    fleet.wait_until_idle();
    let names: Vec<_> = fleet.hosts.iter().map(|host| format!("from {}", host.name)).collect();
    assert_eq!(answers(&job(&fleet, "wait", &[]).ok()), names);
    assert_eq!(fleet.model.turns().len(), count);
    let listed =
        FinishedCommand::of(fleet.bare_command().args(["job", "list", "--json"])).ok().json();
    assert_eq!(listed["jobs"][0]["statuses"], json!({"ok": count}));
}

fn a_reply_goes_on_in_each_thread_and_sandbox(setup: FleetBuilder) {
    let fleet = setup.hosts(2).start();
    let first = turn(&fleet, "write: a one", &WRITE).ok();
    // The job keeps the folder and sandbox that it started with.
    fleet.configure("[defaults]\ncwd = '/nowhere'\nsandbox = 'read-only'");
    let reply = ["write: b two", "--wait", "--request-id", "again"];
    let second = job(&fleet, "reply", &reply).ok();
    assert_eq!(each(&second, "/result/threadId"), each(&first, "/result/threadId"));
    assert_eq!(each(&second, "/result/changes/files/1/path"), ["b", "b"]);

    assert_eq!(job(&fleet, "reply", &reply).ok().results(), second.results());
    job(&fleet, "reply", &["other", "--wait", "--request-id", "again"]).exits(2);
    assert_eq!(fleet.model.turns().len(), 4);
    assert_eq!(job(&fleet, "show", &["--history", "-H", "host2"]).ok().results().len(), 2);
}

#[test]
fn a_host_without_runners_refuses_before_anything_starts() {
    let fleet = TestFleet::start(2, InstalledToybox::None);
    fleet.host("host2").install(InstalledToybox::Toys(testbed::Dialect::V139));
    assert_eq!(
        codes(&fleet.run(["turn", "run", "hi", "--json"]).exits(1).prints("codex-fleet install")),
        ["unsupported"; 2]
    );
    assert_eq!(fleet.model.turns(), []);
}

#[test]
fn an_approval_is_held_until_a_person_answers_it() {
    let fleet = TestFleet::start(2, InstalledToybox::Builtin);
    fleet.run(["turn", "run", "gate: go\nescalate: touch made\nask: Which?\noutput:"]).ok();
    fleet.model.release("go");
    assert_eq!(job(&fleet, "wait", &["-H", "host1"]).exits(4).statuses(), ["needs_input"]);
    assert_eq!(codes(&job(&fleet, "reply", &["yes", "-H", "host1"]).exits(1)), ["bad_request"]);

    // Nobody has been shown host2's approval, whether or not it has come yet.
    job(&fleet, "diff", &[]).ok();
    job(&fleet, "reply", &["yes", "-H", "host2"]).exits(1);
    job(&fleet, "approve", &[]);
    let waiting = job(&fleet, "wait", &[]).exits(4);
    assert_eq!(each(&waiting, "/result/request/kind"), ["question", "command"]);
    job(&fleet, "deny", &["-H", "host2"]).ok();
    job(&fleet, "wait", &[]).exits(4);
    assert_eq!(codes(&job(&fleet, "approve", &[]).exits(1)), ["bad_request"; 2]);

    let ended = job(&fleet, "reply", &["teal", "--wait"]).ok();
    assert!(answers(&ended).iter().all(|answer| answer.contains("teal")), "{ended:?}");
    assert_eq!(
        fleet.hosts.iter().map(|host| host.workspace().join("made").exists()).collect::<Vec<_>>(),
        [true, false]
    );
    assert_eq!(fleet.model.turns().len(), 2);
}

#[test]
fn cancel_reaches_running_queued_and_supervised_turns() {
    let fleet = TestFleet::start(3, InstalledToybox::None);
    fleet.host("host1").install(InstalledToybox::Builtin);
    fleet.configure("[defaults]\nslots = 1");
    fleet.run(["-H", "host1", "turn", "run", "gate: never", "--attempts", "2"]).ok();
    fleet.model.wait_at("never", 1);
    assert_eq!(codes(&job(&fleet, "reply", &["more"]).exits(1)), ["bad_request"; 2]);
    assert_eq!(job(&fleet, "cancel", &[]).ok().statuses(), ["canceled"; 2]);
    fleet.wait_until_idle();

    let before = fleet.model.turns().len();
    let mut running = spawn_turn(&fleet, "gate: other", &["-H", "host[2-3]", "--parallel", "1"]);
    fleet.model.wait_at("other", 1);
    assert_eq!(job(&fleet, "show", &[]).statuses(), ["running", "queued"]);
    assert_eq!(job(&fleet, "cancel", &["-H", "host3"]).ok().statuses(), ["canceled"]);
    assert_eq!(job(&fleet, "cancel", &[]).ok().statuses(), ["canceled"; 2]);
    assert_eq!(running.finish().exits(1).statuses(), ["canceled"; 2]);
    assert_eq!(fleet.model.turns().len(), before + 1);
}

#[test]
fn retry_takes_what_never_started_and_the_rest_only_with_rerun() {
    let fleet =
        FleetBuilder::new(TransportKind::Ssh, InstalledToybox::Builtin).hosts(3).relays().start();
    fleet.link("host2").cut();
    let run = turn(&fleet, "@host3 fail: 400 1\nsay: hi", &["--connect-timeout", "3s"]).exits(1);
    assert_eq!(run.statuses(), ["ok", "unreachable", "failed"]);
    fleet.link("host2").restore();

    assert_eq!(each(&job(&fleet, "retry", &[]).ok(), "/host"), ["host2"]);
    job(&fleet, "retry", &[]).exits(2).warns("--rerun");
    job(&fleet, "retry", &["--dry-run"]).ok().warns("Nothing would be retried");
    assert_eq!(each(&job(&fleet, "retry", &["--rerun"]).ok(), "/host"), ["host3"]);
    assert_eq!(job(&fleet, "retry", &["--rerun"]).ok().results().len(), 0);
    assert_eq!(["host1", "host2", "host3"].map(|host| fleet.model.prompts(host).len()), [1, 1, 2]);
    job(&fleet, "wait", &[]).ok();
}

#[test]
fn a_job_is_named_by_a_prefix_and_pruned_only_once_it_has_ended() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let start = ["turn", "run", "gate: end\nsay: private words", "--request-id", "mine", "--json"];
    let id = fleet.run(start).ok().json()["job"].as_str().unwrap().to_owned();
    fleet.run(["job", "prune", &id[..2]]).exits(1).warns("kept");
    fleet.model.release("end");
    fleet.wait_until_idle();
    // Nobody has seen its result yet.
    fleet.run(["job", "list"]).ok().prints("1 ok");
    fleet.run(["job", "prune"]).ok().warns("Kept 1 job");
    fleet.run(["job", "wait", &id[..2]]).ok().prints("private words");
    fleet.run(["job", "prune", "--older-than-days", "1"]).ok().warns("0 jobs");
    fleet.run(["job", "prune"]).ok().prints(&id);

    fleet.run(["job", "show", &id]).exits(2);
    assert_eq!(fleet.controller.sh("grep -rl 'private words' .local/state || true"), "");
    assert_eq!(
        fleet.hosts[0]
            .sh("cd .local/state/codex-fleet; find . -path './tasks/*'; grep -rl 'private words' . || true"),
        ""
    );
    assert_eq!(codes(&fleet.run(start).exits(1)), ["pruned"]);
    assert_eq!(fleet.model.turns().len(), 1);
}

#[test]
fn a_revoked_host_is_stopped_and_gets_no_reply() {
    let fleet = TestFleet::start(2, InstalledToybox::Builtin);
    fleet.run(["turn", "run", "gate: end"]).ok();
    fleet.model.wait_at("end", 2);
    fleet.run(["hosts", "revoke", "host2"]).ok().prints("stopped 1 turn");
    fleet.model.release("end");
    assert_eq!(job(&fleet, "wait", &[]).statuses(), ["ok", "canceled"]);
    assert_eq!(job(&fleet, "reply", &["more", "--wait"]).statuses(), ["ok", "skipped"]);
    assert_eq!(fleet.model.prompts("host2").len(), 1);
}
