//! How codex-fleet works around the faults of codex-toys' own queue.

use serde_json::json;
use testbed::{FleetBuilder, Race, Signal, eventually};

use super::{QueueFolder, collect, day, deferred, ids};
use crate::common::{codes, result};

testbed::matrix!(toys:
    results_in_a_lost_reply_are_found_again,
    a_turn_lost_to_the_race_is_explained_and_not_retried,
    no_turn_hangs_on_approval_runs_early_or_misses_its_thread,
    a_turn_outlives_the_controller,
);

fn results_in_a_lost_reply_are_found_again(setup: FleetBuilder) {
    let fleet = setup.start();
    let queue = QueueFolder::of(&fleet, "host1");
    queue.write_finished("a", &day(1), "");
    assert_eq!(collect(&fleet, &[]), ["a"]);
    queue.write_finished("b", &day(2), "");
    queue.host.script("bin/lossy", r#"codex-toys "$@" | sed -u /collectedAt/d"#);
    let mut lost = fleet.spawn(["deferred", "collect", "--toybox-command", "lossy"]);
    eventually("the cursor moves", || queue.read("collect-cursors/default")["lastIntentId"] == "b");
    lost.signal(Signal::KILL);
    assert_eq!(lost.finish().stdout, "");

    let pruned = deferred(&fleet, &["prune", "--older-than-days", "1"]).ok();
    assert!(result(&pruned)["spared"].as_array().unwrap().contains(&json!("b")));
    queue.write_finished("c", &day(3), "");
    assert_eq!(collect(&fleet, &[]), ["b", "c"]);
    assert!(collect(&fleet, &[]).is_empty());
}

fn a_turn_lost_to_the_race_is_explained_and_not_retried(setup: FleetBuilder) {
    let fleet = setup.start();
    let queue = QueueFolder::of(&fleet, "host1");
    queue.host.set_race(Some(Race::MissingTurn));
    queue.write_pending("x", json!({}));
    let run = deferred(&fleet, &["run-due"]).exits(1);
    assert_eq!(codes(&run), ["turn_failed"]);
    run.prints("codex-fleet install");
    assert!(ids(&deferred(&fleet, &["run-due", "--rerun"]).ok(), "host1").is_empty());
    fleet.run(["deferred", "collect"]).ok().prints("x failed").prints("codex-fleet install");
}

fn no_turn_hangs_on_approval_runs_early_or_misses_its_thread(setup: FleetBuilder) {
    let fleet = setup.start();
    let queue = QueueFolder::of(&fleet, "host1");
    let soon = jiff::Timestamp::now() + jiff::SignedDuration::from_hours(1);
    let west = soon.display_with_offset(jiff::tz::offset(-8)).to_string();
    queue.write_pending("early", json!({"runAt": west}));
    deferred(&fleet, &["create", "escalate: touch made", "--id", "asks"]).ok();
    let run = deferred(&fleet, &["run-due"]).ok();
    assert_eq!(ids(&run, "host1"), ["asks"]);
    assert!(!queue.host.workspace().join("made").exists());

    let thread = &result(&run)["executions"][0]["output"]["turn"]["threadId"];
    queue.write_pending(
        "more",
        json!({"target": {"kind": "turn", "prompt": "more", "threadId": thread}}),
    );
    assert_eq!(ids(&deferred(&fleet, &["run-due"]).ok(), "host1"), ["more"]);
    assert_eq!(queue.read("intents/early")["status"], "pending");
}

fn a_turn_outlives_the_controller(setup: FleetBuilder) {
    let fleet = setup.start();
    let queue = QueueFolder::of(&fleet, "host1");
    queue.write_pending("first", json!({"target": {"kind": "turn", "prompt": "gate: g"}}));
    queue.write_pending("second", json!({"runAt": day(1)}));
    let mut running = fleet.spawn(["deferred", "run-due", "--json"]);
    fleet.model.wait_at("g", 1);
    running.signal(Signal::INT);
    assert_eq!(running.finish().exits(130).statuses(), ["running"]);
    fleet.model.release("g");
    fleet.wait_until_idle();
    assert_eq!(collect(&fleet, &[]), ["first"]);
    assert_eq!(fleet.model.turns().len(), 1);
}
