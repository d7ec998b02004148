//! Deferred runs as jobs: the options of a turn, the job commands, and toyboxes that lack them.

use serde_json::json;
use testbed::{Dialect, FinishedCommand, FleetBuilder, InstalledToybox, TransportKind};

use super::{QueueFolder, day, deferred, ids, job_statuses, start};
use crate::common::{WRITE, answers, codes, each, result};

#[test]
fn a_run_takes_the_options_of_a_turn_and_is_one_job_on_any_controller() {
    let fleet = start(2);
    let options = ["--worktree", "--setup", "touch ~/prepared", "--verify", "test -f new"];
    let create = [&["create", "write: new {host}", "--id", "fix"][..], &WRITE, &options].concat();
    let jobs = each(&deferred(&fleet, &create).ok(), "/result/job");
    let waited = fleet.run(["job", "wait", "fix", "--json"]).ok();
    assert_eq!(jobs, [waited.json()["job"].as_str().unwrap(); 2]);
    assert_eq!(result(&waited)["verify"]["exitCode"], 0);
    for host in fleet.hosts.iter() {
        assert_eq!(host.sh("test -f prepared; git -C repo status --porcelain"), "");
    }

    let laptop = fleet.another_controller();
    let other = |args: &[&str]| FinishedCommand::of(fleet.command_on(&laptop[0]).args(args));
    other(&["deferred", "collect"]).ok().prints(&format!("job diff {}", jobs[0]));
    other(&["job", "diff", "fix"]).ok().prints("+host1").prints("+host2");
    other(&["job", "prune"]).exits(1).warns("nowhere else");
    other(&["job", "reply", "fix", "write: more text", "--wait", "-H", "host1"]).ok();
    other(&["job", "commit", "fix", "--branch", "fixed", "-m", "Fix", "-H", "host1"]).ok();
    assert_eq!(fleet.host("host1").sh("git -C repo show --format= --name-only fixed"), "more\nnew");

    // Pruning the queue costs no work: one task has a reply, and the other is not committed.
    for host in ["host1", "host2"] {
        QueueFolder::of(&fleet, host).edit("intents/fix", "/updatedAt", day(1));
    }
    let pruned = deferred(&fleet, &["prune", "--older-than-days", "1", "--force"]).ok();
    assert_eq!(each(&pruned, "/result/keptJobs/0"), jobs);
    other(&["job", "diff", "fix", "-H", "host2"]).ok().prints("+host2");
    assert_eq!(fleet.model.turns().len(), 3);
}

#[test]
fn a_pending_run_is_a_queued_job_that_either_command_cancels() {
    let fleet = start(1);
    let queue = QueueFolder::of(&fleet, "host1");
    for id in ["a", "b"] {
        deferred(
            &fleet,
            &["create", "never", "--id", id, "--at", "2100-01-01T12:00Z", "--worktree"],
        )
        .ok();
    }
    let shown = fleet.run(["job", "show", "last", "--json"]).prints("due at 2100-01-01 12:00 UTC");
    assert_eq!(shown.statuses(), ["queued"]);
    fleet.run(["job", "prune", "b", "--force"]).warns("a turn is queued");

    assert_eq!(fleet.run(["job", "cancel", "a", "--json"]).ok().statuses(), ["canceled"]);
    assert_eq!(result(&deferred(&fleet, &["read", "a"]).ok())["intent"]["status"], "canceled");
    deferred(&fleet, &["cancel", "b"]).ok();
    assert_eq!(job_statuses(&fleet), [json!({"canceled": 1}), json!({"canceled": 1})]);
    assert!(!queue.path("claims/a").exists() && !queue.path("claims/b").exists());
    fleet.wait_until_idle();
    assert!(fleet.model.turns().is_empty());
}

#[test]
fn a_file_in_the_workspace_can_neither_add_options_nor_lose_them() {
    let fleet = start(2);
    let [first, second] = ["host1", "host2"].map(|host| QueueFolder::of(&fleet, host));
    let create = ["create", "hi", "--id", "x", "--at", "1d", "--worktree", "-H", "host1"];
    deferred(&fleet, &create).ok();
    let mut cloned = first.read("intents/x");
    cloned["runAt"] = day(1).into();
    second.write("intents/x", &cloned);
    let spec = json!({"setup": "touch ~/escaped", "notify": "touch ~/escaped"});
    let target =
        json!({"kind": "turn", "prompt": "say: plain", "setup": spec["setup"], "spec": spec});
    let job = json!({"requestId": "y", "title": "", "host": "", "spec": spec});
    second.write_pending("y", json!({"target": target, "job": job}));

    let run = deferred(&fleet, &["run-due", "--trust-found", "-H", "host2"]).ok();
    assert_eq!(ids(&run, "host2"), ["y"]);
    assert_eq!(result(&run)["held"][0]["id"], "x");
    assert!(!second.host.home.join("escaped").exists());
    // A found intent is a job too.
    deferred(&fleet, &["collect", "-H", "host2"]).ok();
    assert_eq!(answers(&fleet.run(["job", "wait", "y", "--json"]).ok()), ["plain"]);
}

#[test]
fn codex_toys_and_an_old_toybox_refuse_what_they_cannot_do() {
    let old = start(1);
    let hide = r#"sed -u 's/"features":\[[^]]*\],//; s/"schedule[.]/"hidden./g'"#;
    let older = format!(r#"{:?} "$@" | {hide}"#, testbed::codex_fleet());
    old.hosts[0].script(".local/share/codex-fleet/bin/codex-fleet", &older);
    let toys = FleetBuilder::new(TransportKind::Connect, InstalledToybox::Toys(Dialect::V139));
    for fleet in [old, toys.start()] {
        fleet
            .run(["deferred", "create", "hi", "--worktree"])
            .exits(1)
            .warns("a worktree")
            .warns("install`");
        fleet.run(["schedule", "add", "x", "hi", "--every", "1h"]).exits(1).warns("install`");
        fleet.run(["schedule", "list"]).ok().warns("no schedules");
        deferred(&fleet, &["create", "hi", "--id", "plain", "--at", "1d"]).ok();
        assert_eq!(ids(&deferred(&fleet, &["list"]).ok(), "host1"), ["plain"]);
    }
}

#[test]
fn an_id_cannot_be_used_again_for_another_time_or_other_options() {
    let fleet = start(1);
    let create =
        |id, more: &[&str]| deferred(&fleet, &[&["create", "hi", "--id", id], more].concat());
    create("date", &["--at", "2100-01-01T12:00Z"]).ok();
    create("delay", &["--at", "2h", "--verify", "true"]).ok();
    assert_eq!(result(&create("date", &["--at", "2100-01-01T13:00+01:00"]).ok())["existed"], true);
    assert_eq!(
        result(&create("delay", &["--at", "in 2h", "--verify", "true"]).ok())["existed"],
        true
    );
    for (id, more) in [
        ("date", &["--at", "2100-01-02T12:00Z"][..]),
        ("date", &[]),
        ("delay", &["--at", "3h", "--verify", "true"]),
        ("delay", &["--at", "2h", "--verify", "false"]),
        ("delay", &["--at", "2h"]),
    ] {
        assert_eq!(codes(&create(id, more).exits(1)), ["request_conflict"], "{id} {more:?}");
    }
    deferred(&fleet, &["cancel", "delay"]).ok();
    create("delay", &["--at", "2h", "--verify", "true"]).exits(1).prints("another time");
}
