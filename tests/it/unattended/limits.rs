//! `--on-limit wait` and `--max-tokens`.

use jiff::Timestamp;
use serde_json::{Value, json};
use testbed::{Dialect, FleetBuilder, InstalledToybox, TestFleet, TransportKind, eventually};

use super::{changed_paths, kill_runners, pluck};
use crate::common::*;

const WAIT: [&str; 2] = ["--on-limit", "wait"];

fn in_hours(hours: u64) -> u64 {
    Timestamp::now().as_second().cast_unsigned() + hours * 3600
}

/// Waits until a task of the last job sleeps until `reset`, and returns the task's result.
fn wait_until_asleep(fleet: &TestFleet, reset: u64) -> Value {
    let until = json!(Timestamp::from_second(reset.cast_signed()).unwrap());
    let mut sleeper = None;
    eventually("a task waits for the limit", || {
        let results = job(fleet, "show", &[]).results().into_iter();
        let mut results = results.map(|entry| entry["result"].clone());
        sleeper = results.find(|result| result["waitingUntil"] == until);
        sleeper.is_some()
    });
    sleeper.unwrap()
}

#[test]
fn a_limit_in_the_prompt_or_in_a_repair_is_waited_for_and_neither_is_sent_again() {
    let fleet = TestFleet::start(3, InstalledToybox::None);
    fleet.host("host2").install(InstalledToybox::Builtin);
    fleet.host("host3").install(InstalledToybox::Toys(Dialect::V139));
    // The reset has passed by the host's clock, and the second refusal names none.
    let prompt = "write: a x\nfail: plan=1000";
    let verify = "test -f b || { printf 'write: b x\\nfail: 429\\n'; false; }";
    let options = [&WRITE[..], &WAIT, &["--verify", verify, "--repair", "1"]].concat();
    for entry in turn(&fleet, prompt, &options).ok().results() {
        let result = &entry["result"];
        assert_eq!(
            pluck(&result["rounds"], "/kind"),
            json!(["prompt", "resume", "repair", "resume"])
        );
        assert_eq!(pluck(&result["rounds"], "/usage/totalTokens"), json!([110, 110, 110, 110]));
        assert_eq!(changed_paths(result), json!(["a", "b"]));
        assert_eq!([&result["usageLimit"], &result["waitingUntil"]], [&Value::Null; 2]);
    }
    assert_eq!((fleet.model.count(prompt), fleet.model.turns().len()), (3, 12));

    // A goal that the limit stopped is taken up again.
    let finish = "fail: plan=1000 1\ncall: update_goal {\"status\": \"complete\"}\nsay: finished";
    fleet.model.script("goal", finish);
    let set_goal = "call: create_goal {\"objective\": \"finish it\"}";
    assert_eq!(
        answers(&turn(&fleet, set_goal, &[WAIT[0], WAIT[1], "-H", "host2"]).ok()),
        ["finished"]
    );

    let too_late = format!("fail: plan={}", in_hours(9 * 24));
    let refused = turn(&fleet, &too_late, &WAIT).exits(1).prints("8 days at most");
    assert_eq!(codes(&refused), ["rate_limited"; 3]);
}

#[test]
fn a_backlog_waits_for_a_known_limit_whose_reset_moves_and_then_runs() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let host = &fleet.hosts[0];
    fleet.configure("[defaults]\nslots = 1\nsandbox = 'workspace-write'");
    fleet.model.log_in(host, 86_400);
    let [sooner, later] = [1, 2].map(in_hours);
    fleet.model.set_limit(100, later);
    let tasks = fleet.controller.write("tasks.txt", "write: 1 x\nwrite: 2 x\nwrite: 3 x\n");
    fleet.run([&["turn", "run", "--tasks", tasks.to_str().unwrap()], &WAIT[..]].concat()).ok();
    wait_until_asleep(&fleet, later);
    fleet.run(["job", "show", "last"]).ok().warns("waits for the account's limit until");
    host.write("repo/by-the-user", "");

    // To cancel the task that waits must not make the others fail.
    let shown = job(&fleet, "show", &[]).results();
    let sleeper = shown.iter().find(|entry| entry["status"] == "running").unwrap();
    job(&fleet, "cancel", &["--task", sleeper["task"].as_str().unwrap()])
        .ok()
        .prints("while it waited");
    wait_until_asleep(&fleet, later);
    fleet.model.set_limit(100, sooner);
    wait_until_asleep(&fleet, sooner);
    assert_eq!(fleet.model.turns(), []);
    fleet.model.set_limit(0, sooner);

    for entry in job(&fleet, "wait", &[]).results() {
        let own_file = json!([entry["task"]]);
        match entry["task"] == sleeper["task"] {
            true => assert_eq!(entry["result"]["unsent"], true),
            false => assert_eq!(
                (&entry["status"], changed_paths(&entry["result"])),
                (&json!("ok"), own_file)
            ),
        }
    }
    assert_eq!(fleet.model.turns().len(), 2);
}

#[test]
fn a_supervised_turn_outlasts_a_cut_link_in_its_wait_and_sets_up_once() {
    let fleet = FleetBuilder::new(TransportKind::Ssh, InstalledToybox::None).relays().start();
    let host = &fleet.hosts[0];
    fleet.model.log_in(host, 86_400);
    let reset = in_hours(1);
    fleet.model.set_limit(100, reset);
    let options =
        [&WRITE[..], &WAIT, &["--worktree", "--setup", "echo once | tee -a ~/setup >made"]];
    let mut running = spawn_turn(&fleet, "write: a x", &options.concat());
    running.expect_stderr("waits for the account's limit until");
    fleet.link("host1").cut();
    fleet.link("host1").restore();
    fleet.model.set_limit(0, reset);
    assert_eq!(changed_paths(&result(&running.finish().ok())), json!(["a"]));
    assert_eq!((host.read("setup"), fleet.model.turns().len()), ("once\n".to_owned(), 1));
}

#[test]
fn a_sleeping_turn_frees_its_checkout_and_a_crash_keeps_its_work() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let reset = in_hours(1);
    let prompt = format!("write: a x\nfail: plan={reset}");
    let started = fleet.run([&["turn", "run", &prompt, "--json"], &WRITE[..], &WAIT].concat()).ok();
    assert_eq!(changed_paths(&wait_until_asleep(&fleet, reset)), json!(["a"]));
    turn(&fleet, "write: other x", &WRITE).ok();

    kill_runners(&fleet);
    let id = started.json()["job"].as_str().unwrap().to_owned();
    let lost = fleet.run(["job", "wait", &id, "--json"]).exits(1).prints("died while it waited");
    assert_eq!(result(&lost)["waitingUntil"], Value::Null);
    let reply = fleet.run(["job", "reply", &id, "write: b x", "--wait", "--json"]).ok();
    assert_eq!(changed_paths(&result(&reply)), json!(["a", "b"]));
}

#[test]
fn a_budget_counts_sub_agents_repairs_and_replies() {
    let fleet = TestFleet::start(2, InstalledToybox::None);
    fleet.host("host2").install(InstalledToybox::Builtin);
    let run = |prompt: &str, budget: &str, more: &[&str]| {
        turn(&fleet, prompt, &[&WRITE[..], &["--worktree", "--max-tokens", budget], more].concat())
    };
    // Each response costs 110 tokens. The agent alone stays within the budget.
    let sub_agent = json!("write: a x\nrun: true\ngate: never");
    let stopped = run(&format!("spawn: {sub_agent}\ngate: never"), "300", &[]).exits(1);
    assert_eq!(codes(&stopped), ["budget_spent"; 2]);
    assert_eq!(result(&stopped)["usage"]["totalTokens"], 330);
    assert_eq!(changed_paths(&result(&stopped)), json!(["a"]));

    let repairs = ["--verify", "echo 'run: echo x >>b'; false", "--repair", "9"];
    let repaired = run("hi", "300", &repairs).exits(1);
    assert_eq!(codes(&repaired), ["budget_spent"; 2]);
    assert_eq!(pluck(&result(&repaired)["rounds"], "/verify/exitCode"), json!([1, 1]));

    // The answer that spends the budget is kept, and nothing more is sent.
    run("hi", "200", &[]).ok();
    job(&fleet, "reply", &["second", "--wait"]).ok();
    assert_eq!(codes(&job(&fleet, "reply", &["third", "--wait"]).exits(1)), ["budget_spent"; 2]);
    assert_eq!(fleet.model.count("third"), 0);
    job(&fleet, "reply", &["third", "--wait", "--max-tokens", "200"]).ok();
    fleet.wait_until_idle();
}
