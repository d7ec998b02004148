//! Schedules: their times, their runs as jobs, and what is left after downtime.

use serde_json::{Value, json};
use testbed::{TestFleet, TestHost, eventually};

use super::{QueueFolder, collect, day, deferred, ids, job_statuses, kill, start};
use crate::common::{WRITE, codes, each, result};

/// Every night at 02:30, in years that are far from any clock that a test runs by.
const NIGHTLY: [&str; 4] = ["--cron", "0 30 2 * * * 2020,2100", "--time-zone", "Europe/Berlin"];

pub fn add_nightly(
    fleet: &TestFleet,
    name: &str,
    prompt: &str,
    more: &[&str],
) -> testbed::FinishedCommand {
    fleet.run([&["schedule", "add", name, prompt][..], &NIGHTLY, more].concat())
}

/// Makes it look as if the host had been down since `time`, which is in 2020.
pub fn set_down_since(host: &TestHost, time: &str) {
    let edit = format!(r#"s/"doneUntil":"[^"]*"/"doneUntil":"{time}"/"#);
    host.sh(&format!("sed -i '{edit}' .local/state/codex-fleet/queues/*/*/schedules/*.json"));
}

fn schedules(fleet: &TestFleet) -> Value {
    result(&fleet.run(["schedule", "list", "--json"]).ok())["schedules"].take()
}

#[test]
fn hosts_catch_up_once_in_worktrees_and_one_time_is_one_job() {
    let fleet = start(2);
    let added = add_nightly(&fleet, "deps", "write: new {host}", &WRITE).ok();
    added.prints("next: Fri 2100-01-01 02:30 CET, Sat 2100-01-02").warns("install --service`");
    kill(&fleet, "toybox wait");
    set_down_since(fleet.host("host1"), "2020-03-01T00:00:00Z");
    set_down_since(fleet.host("host2"), "2020-12-30T12:00:00Z");

    let id = "deps-20201231-013000";
    let has_run = || {
        each(&fleet.run(["schedule", "list", "--json"]).ok(), "/result/schedules/0/lastRun/status")
            == ["completed"; 2]
    };
    eventually("both hosts have run it", has_run);
    let collected = deferred(&fleet, &["collect"]).ok();
    for host in fleet.hosts.iter() {
        assert_eq!(ids(&collected, &host.name), [id]);
        assert_eq!(host.sh("git -C repo status --porcelain"), "");
    }
    assert_eq!(job_statuses(&fleet), [json!({"ok": 2})]);
    fleet.run(["job", "diff", "deps"]).ok().prints("+host1").prints("+host2");

    // The same time comes again, as after a crash or when the clock is set back.
    kill(&fleet, "toybox wait");
    set_down_since(fleet.host("host1"), "2020-12-30T12:00:00Z");
    eventually("the timer has seen it", || {
        schedules(&fleet)[0]["next"][0] == "2100-01-01T01:30:00Z"
    });
    fleet.run(["uninstall"]).exits(1);
    fleet.run(["schedule", "remove", "deps"]).ok();
    fleet.wait_until_idle();
    assert!(collect(&fleet, &[]).is_empty());
    assert_eq!(fleet.model.turns().len(), 2);
}

#[test]
fn runs_recur_and_never_overlap() {
    let fleet = start(1);
    fleet
        .run(["schedule", "add", "beat", "gate: g", "--every", "1s", "--sandbox", "read-only"])
        .ok();
    fleet.model.wait_at("g", 1);
    let time = |value: &Value| value.as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    let first = time(&result(&deferred(&fleet, &["list"]).ok())["intents"][0]["runAt"]);
    eventually("more times have passed", || {
        time(&schedules(&fleet)[0]["next"][0]).as_second() > first.as_second() + 1
    });
    // A new timer looks at the schedule before it starts this intent.
    deferred(&fleet, &["create", "hi", "--id", "other"]).ok();
    QueueFolder::of(&fleet, "host1").wait_for("other", "completed");
    assert_eq!(ids(&deferred(&fleet, &["list"]).ok(), "host1").len(), 2);

    fleet.model.release("g");
    eventually("it has run again", || fleet.model.count("gate: g") > 1);
    fleet.run(["hosts", "revoke", "host1"]).ok();
    fleet.wait_until_idle();
    assert_eq!(fleet.host("host1").sh("git -C repo worktree list | wc -l"), "1");
}

#[test]
fn the_timer_prunes_old_runs_that_are_collected_and_saved() {
    let fleet = start(1);
    let queue = QueueFolder::of(&fleet, "host1");
    let run_once = |name: &str, prompt| {
        add_nightly(&fleet, name, prompt, &[&["--now"][..], &WRITE].concat()).ok();
        fleet.run(["job", "wait", name]).ok();
        let listed = ids(&deferred(&fleet, &["list"]).ok(), "host1");
        let id = listed.into_iter().find(|id| id.starts_with(name)).unwrap();
        queue.edit(&format!("intents/{id}"), "/updatedAt", day(1));
        id
    };
    run_once("idle", "say: nothing to do");
    run_once("busy", "write: new text");
    assert_eq!(collect(&fleet, &[]).len(), 2);
    let unseen = run_once("unseen", "say: news");

    let worktrees = || queue.host.sh("git -C repo worktree list | wc -l");
    eventually("one worktree of three is gone", || worktrees() == "3");
    assert_eq!(ids(&deferred(&fleet, &["list"]).ok(), "host1"), [unseen]);
    fleet.run(["job", "diff", "busy"]).ok().prints("+text");
}

#[test]
fn a_name_is_replaced_only_when_told_and_bad_input_reaches_no_host() {
    let fleet = start(1);
    add_nightly(&fleet, "x", "one", &[]).ok().prints("added x");
    add_nightly(&fleet, "x", "one", &[]).ok().prints("kept x");
    add_nightly(&fleet, "x", "two", &[]).exits(1).warns("--replace");
    add_nightly(&fleet, "x", "two", &["--replace"]).ok().prints("replaced x");
    for (args, words) in [
        (&["y", "hi"][..], "--cron"),
        (&["y", "hi", "--cron", "0 25 * * *"], "is not a cron expression"),
        (&["y", "hi", "--cron", "0 0 31 2 *"], "no future time"),
        (&["y", "hi", "--every", "0"], "whole number of seconds"),
        (&["y", "hi", "--every", "1h", "--time-zone", "Mars/Olympus"], "Mars/Olympus"),
        (&["../y", "hi", "--every", "1h"], "cannot name a schedule"),
    ] {
        fleet.run([&["schedule", "add"], args].concat()).exits(2).warns(words);
    }
    fleet.controller.set_env("TZ", "EST5");
    let add = ["schedule", "add", "y", "hi", "--cron", "0 0 9 1 1 * 2100"];
    fleet.run([&add[..], &["--dry-run"]].concat()).ok().prints("Fri 2100-01-01 09:00 EST");
    assert_eq!(schedules(&fleet).as_array().unwrap().len(), 1);
    fleet.run(add).ok();
    assert_eq!(schedules(&fleet)[1]["next"], json!(["2100-01-01T14:00:00Z"]));
    fleet.run(["schedule"]).ok().prints("Fri 2100-01-01 02:30 CET  two");

    fleet.host("host1").sh("truncate -s 9 .local/state/codex-fleet/queues/*/*/schedules/x.json");
    fleet.run(["schedule", "list"]).exits(1).prints("09:00 EST").warns("x.json");
    fleet.run(["schedule", "remove", "x"]).ok();
    assert_eq!(codes(&fleet.run(["schedule", "remove", "x", "--json"]).exits(1)), ["not_found"]);
}

#[test]
fn a_schedule_keeps_the_code_that_it_was_sent_until_it_is_removed() {
    let fleet = start(1);
    let host = fleet.host("host1");
    fleet.controller.sh("git init -q code; cd code; echo sent >file; git add .; git -c user.name=A -c user.email=a@example.com commit -qm One");
    let code = fleet.controller.home.join("code");
    let from = ["--from", code.to_str().unwrap(), "--title", "Read it", "--now"];
    add_nightly(&fleet, "x", "run: cat file\noutput:", &from).ok();
    add_nightly(&fleet, "x", "refused", &from).exits(1);
    fleet.run(["job", "wait", "x"]).ok().prints("sent");
    fleet.run(["job", "list"]).ok().prints("x: Read it");
    assert_eq!(collect(&fleet, &[]).len(), 1);
    fleet.run(["job", "prune", "x", "--force"]).ok();
    fleet.controller.sh("rm -rf code");

    kill(&fleet, "toybox wait");
    set_down_since(host, "2020-12-30T12:00:00Z");
    eventually("it has run again", || !collect(&fleet, &[]).is_empty());
    fleet.run(["job", "wait", "x"]).ok().prints("sent");
    fleet.run(["schedule", "remove", "x"]).ok();
    fleet.run(["job", "prune"]).ok();
    assert_eq!(host.sh("ls -A .local/state/codex-fleet/repos"), "");
}
