//! Every kind of queue reports what a turn really did, and a limit does not use up its intents.

use serde_json::json;
use testbed::{Dialect, FleetBuilder, InstalledToybox, Signal, TestFleet, TransportKind};

use super::{QueueFolder, deferred, ids, with_every_queue};
use crate::common::{codes, result};

with_every_queue!(
    questions_and_alerts_are_shown_with_the_answer,
    a_turn_whose_edits_all_failed_is_failed,
    a_used_up_plan_costs_one_intent,
    an_account_without_quota_costs_one_intent_for_each_run_due,
    an_option_that_codex_would_reject_is_refused_before_it_is_queued,
);

testbed::matrix!(toys: a_turn_that_nobody_watched_is_judged_when_it_is_collected);

fn statuses(fleet: &TestFleet) -> Vec<String> {
    let intents = result(&deferred(fleet, &["list"]))["intents"].take();
    let status = |intent: &serde_json::Value| intent["status"].as_str().unwrap().to_owned();
    intents.as_array().unwrap().iter().map(status).collect()
}

/// A host with one slot and an intent for each prompt, none of which starts before `run-due`.
fn with_due_intents(setup: FleetBuilder, prompts: &[&str]) -> TestFleet {
    let fleet = setup.start();
    fleet.configure("[defaults]\nslots = 1");
    for (number, prompt) in (1..).zip(prompts) {
        let target = json!({"kind": "turn", "prompt": prompt, "approvalPolicy": "never"});
        let changes = json!({"target": target, "runAt": super::day(number)});
        QueueFolder::of(&fleet, "host1").write_pending(&number.to_string(), changes);
    }
    fleet
}

fn questions_and_alerts_are_shown_with_the_answer(setup: FleetBuilder) {
    let prompt = "question: Which branch?\nalert: The disk is full\npartial: first\nsay: second";
    let fleet = with_due_intents(setup, &[prompt]);
    for command in [&["run-due"][..], &["pull", "1"], &["collect", "--out", "out"]] {
        let run = fleet.run([&["deferred"], command].concat()).ok();
        // `pull` keeps stdout for the answer.
        let remarks = if command[0] == "pull" { &run.stderr } else { &run.stdout };
        assert!(remarks.contains("Codex asks: Which branch?"), "{run:?}");
        assert!(remarks.contains("Codex alerts you: The disk is full"), "{run:?}");
        assert_eq!(run.stdout.matches("first\n").count(), 1, "{run:?}");
    }
    assert!(fleet.controller.read("out/host1/1.md").contains("Codex asks: Which branch?"));
}

#[test]
fn warnings_are_shown_with_the_answer() {
    for toybox in [InstalledToybox::Builtin, InstalledToybox::Toys(Dialect::V139)] {
        let fleet = FleetBuilder::new(TransportKind::Connect, toybox).start();
        deferred(&fleet, &["create", "hi", "--id", "x", "--model", "no-such-model"]).ok();
        deferred(&fleet, &["run-due"]).ok();
        fleet.run(["deferred", "pull", "x"]).ok().warns("warning: Model metadata for");
    }
}

fn a_turn_whose_edits_all_failed_is_failed(setup: FleetBuilder) {
    let fleet = with_due_intents(setup, &["write: a.txt one", "run: cat README.md"]);
    fleet.run(["deferred", "run-due"]).exits(1).prints("1 failed").prints("read-only sandbox");
    assert_eq!(statuses(&fleet), ["failed", "completed"]);
    fleet.run(["deferred", "pull", "1"]).ok().prints("every edit failed");
}

fn a_turn_that_nobody_watched_is_judged_when_it_is_collected(setup: FleetBuilder) {
    let fleet = with_due_intents(setup, &["gate: g\nwrite: a.txt one"]);
    let mut running = fleet.spawn(["deferred", "run-due"]);
    fleet.model.wait_at("g", 1);
    running.signal(Signal::INT);
    running.finish().exits(130);
    fleet.model.release("g");
    fleet.wait_until_idle();
    fleet.run(["deferred", "collect"]).ok().prints("1 failed").prints("every edit failed");
    assert_eq!(statuses(&fleet), ["failed"]);
    assert!(ids(&deferred(&fleet, &["collect"]).ok(), "host1").is_empty());
}

fn a_used_up_plan_costs_one_intent(setup: FleetBuilder) {
    let fleet = with_due_intents(setup, &["fail: plan=2145916800"; 3]);
    let run = fleet.run(["deferred", "run-due"]).exits(1).warns("2038-01-01 00:00 UTC");
    assert!(!run.prints("usage limit").stdout.contains("codexErrorInfo"));
    assert_eq!(statuses(&fleet), ["failed", "pending", "pending"]);
}

fn an_account_without_quota_costs_one_intent_for_each_run_due(setup: FleetBuilder) {
    let fleet = with_due_intents(setup, &["fail: quota", "second", "third"]);
    assert_eq!(codes(&deferred(&fleet, &["run-due"]).exits(1)), ["no_quota"]);
    assert_eq!(statuses(&fleet), ["failed", "pending", "pending"]);
    assert_eq!(ids(&deferred(&fleet, &["run-due"]).ok(), "host1"), ["2", "3"]);
}

#[test]
fn codex_toys_runs_no_intent_on_a_codex_that_lacks_its_companion_programs() {
    let fleet = with_due_intents(
        FleetBuilder::new(TransportKind::Connect, InstalledToybox::None),
        &["run: true"],
    );
    let host = fleet.host("host1");
    // Through a symbolic link, Codex would find its package.
    let program = testbed::codex(testbed::CODEX);
    host.sh(&format!("rm bin/codex; ln {program:?} bin/codex || cp {program:?} bin/codex"));
    host.install(InstalledToybox::Toys(Dialect::V139));
    assert_eq!(codes(&deferred(&fleet, &["run-due"]).exits(1)), ["codex_incomplete"]);
    assert_eq!(statuses(&fleet), ["pending"]);
}

fn an_option_that_codex_would_reject_is_refused_before_it_is_queued(setup: FleetBuilder) {
    let fleet = setup.start();
    let create = |options: &[&str]| fleet.run([&["deferred", "create", "hi"], options].concat());
    create(&["--approval-policy", "on-failure"]).exits(1).warns("choose on-request");
    let refused = create(&["--codex-arg=--profile", "--codex-arg=work"]).warns("remove it");
    assert_ne!(refused.code, Some(0));
    assert!(statuses(&fleet).is_empty());
}
