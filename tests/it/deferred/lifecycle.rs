//! What holds for every kind of queue, from `create` to `prune`.

use serde_json::json;
use testbed::{Dialect, FinishedCommand, FleetBuilder, InstalledToybox, TestFleet, TransportKind};

use super::{QueueFolder, collect, day, deferred, ids, with_every_queue};
use crate::common::{codes, each, result};

with_every_queue!(
    an_intent_runs_once_on_each_host_and_is_collected_once,
    a_run_outlives_its_link,
    a_lapsed_intent_runs_again_only_when_told,
    prune_spares_what_a_cursor_has_not_collected,
);

fn an_intent_runs_once_on_each_host_and_is_collected_once(setup: FleetBuilder) {
    let fleet = setup.hosts(2).start();
    let created = deferred(&fleet, &["create", "say: from {host}"]).ok();
    let id = &each(&created, "/result/intent/id")[0];
    assert_eq!(each(&created, "/result/intent/id"), [id.as_str(); 2]);
    assert_eq!(created.stdout.contains("run-due"), fleet.toybox != InstalledToybox::Builtin);
    // As text, this sorts before now.
    let soon = jiff::Timestamp::now() + jiff::SignedDuration::from_hours(1);
    let west = soon.display_with_offset(jiff::tz::offset(-8)).to_string();
    let later = deferred(&fleet, &["create", "later", "--id", "Later On", "--at", &west]).ok();
    assert_eq!(result(&later)["intent"]["runAt"], format!("{soon:.3}"));

    deferred(&fleet, &["run-due"]).ok();
    let pulled = fleet.run(["workspace", "deferred", "pull", id]).ok();
    pulled.prints("host1: from host1\n").prints("host2: from host2\n");
    let listed = deferred(&fleet, &["list", "--status", "pending"]).ok();
    assert_eq!(ids(&listed, "host2"), ["Later On"]);
    deferred(&fleet, &["cancel", "Later On"]).ok();
    assert_eq!(collect(&fleet, &[]), [id, "Later On"]);
    assert!(collect(&fleet, &[]).is_empty());

    assert_eq!(fleet.model.turns().len(), 2);
    assert_eq!(fleet.host("host1").sh("git -C repo status --porcelain"), "");
    fleet.wait_until_idle();
}

fn a_run_outlives_its_link(setup: FleetBuilder) {
    let fleet = setup.relays().start();
    let queue = QueueFolder::of(&fleet, "host1");
    queue.write_pending("first", json!({"target": {"kind": "turn", "prompt": "gate: g"}}));
    queue.write_pending("second", json!({"runAt": day(1)}));
    let mut running = fleet.spawn(["deferred", "run-due", "--json"]);
    fleet.model.wait_at("g", 1);
    fleet.link("host1").cut();
    fleet.model.release("g");
    queue.wait_for("first", "completed");
    fleet.link("host1").restore();
    assert_eq!(ids(&running.finish().ok(), "host1"), ["first", "second"]);
    assert_eq!(fleet.model.turns().len(), 2);
    fleet.wait_until_idle();
}

fn a_lapsed_intent_runs_again_only_when_told(setup: FleetBuilder) {
    let fleet = setup.start();
    let queue = QueueFolder::of(&fleet, "host1");
    queue.write_lapsed("cut");
    queue.write_pending("next", json!({"runAt": day(1)}));
    let run = deferred(&fleet, &["run-due"]).ok();
    assert_eq!(result(&run)["held"][0]["id"], "cut");
    assert_eq!(fleet.model.prompts("host1"), ["next"]);
    assert_eq!(ids(&deferred(&fleet, &["run-due", "--rerun"]).ok(), "host1"), ["cut"]);
    assert_eq!(fleet.model.prompts("host1"), ["next", "cut"]);
}

fn prune_spares_what_a_cursor_has_not_collected(setup: FleetBuilder) {
    let fleet = setup.start();
    let queue = QueueFolder::of(&fleet, "host1");
    let prune = |more: &[&str]| {
        let run = deferred(&fleet, &[&["prune", "--older-than-days", "1"], more].concat()).ok();
        (ids(&run, "host1").join(" "), result(&run)["spared"].as_array().unwrap().len())
    };
    queue.write_finished("a", &day(1), "");
    assert_eq!(prune(&[]), (String::new(), 1));
    collect(&fleet, &["--cursor", "slow"]);
    queue.write_finished("b", &day(10), "");
    collect(&fleet, &[]);
    queue.write_finished("c", &day(20), "");
    assert_eq!(prune(&["--dry-run"]), ("a".to_owned(), 2));
    assert_eq!(prune(&["--cursor", "default"]), ("a b".to_owned(), 1));
    assert!(!queue.path("outputs/a").exists() && queue.path("outputs/c").exists());
    assert_eq!(prune(&["--force"]), ("c".to_owned(), 0));
}

#[test]
fn an_intent_runs_once_and_is_collected_once_in_the_dialect_between_the_two() {
    let toybox = InstalledToybox::Toys(Dialect::V140_13);
    an_intent_runs_once_on_each_host_and_is_collected_once(FleetBuilder::new(
        TransportKind::Ssh,
        toybox,
    ));
}

testbed::matrix!(toys: the_same_id_again_fills_in_only_what_is_missing);

#[test]
fn the_same_id_again_fills_in_only_what_is_missing_on_the_builtin_toybox() {
    the_same_id_again_fills_in_only_what_is_missing(FleetBuilder::new(
        TransportKind::Connect,
        InstalledToybox::Builtin,
    ));
}

fn the_same_id_again_fills_in_only_what_is_missing(setup: FleetBuilder) {
    let fleet = setup.hosts(2).start();
    let create = ["create", "hi", "--id", "x", "--at", "2h"];
    deferred(&fleet, &[&create[..], &["-H", "host1"]].concat()).ok();
    assert_eq!(codes(&deferred(&fleet, &["read", "x"]).exits(1)), ["", "not_found"]);
    let again = deferred(&fleet, &create).ok();
    assert_eq!(again.host("host1")["result"]["existed"], true);
    assert!(again.host("host2")["result"]["existed"].is_null());
    let other = deferred(&fleet, &["create", "bye", "--id", "x"]).exits(1);
    assert_eq!(codes(&other), ["request_conflict"; 2]);

    let queue = QueueFolder::of(&fleet, "host1");
    queue.write_pending("theirs", json!({}));
    fleet.run(["hosts", "revoke", "host1"]).ok().prints("canceled 1 intent");
    assert_eq!(queue.read("intents/x")["status"], "canceled");
    assert_eq!(queue.read("intents/theirs")["status"], "pending");
    assert_eq!(QueueFolder::of(&fleet, "host2").read("intents/x")["status"], "pending");
}

#[test]
fn create_says_what_it_understood_and_refuses_what_it_does_not() {
    let fleet = FleetBuilder::new(TransportKind::Local, InstalledToybox::Builtin).start();
    let create = ["deferred", "create", "hi", "--id", "x", "--at", "2099-03-02 09:00"];
    let run =
        FinishedCommand::of(fleet.command().env("TZ", "EST5").args(create).arg("--dry-run")).ok();
    run.prints("would queue, due Mon 2099-03-02");
    fleet.controller.set_env("TZ", "EST5");
    fleet.run(create).ok().warns("Mon 2099-03-02 09:00:00 EST (2099-03-02T14:00:00Z)");
    fleet.run(create).ok().prints("was there already").warns("due 2099-03-02");
    fleet.run([&create[..6], &["2098-01-01"]].concat()).exits(1).warns("2099-03-02 14:00 UTC");
    fleet.run(["deferred", "list"]).ok().prints("pending  2099-03-02 09:00 EST  hi");
    for (args, words) in [
        (&["hi", "--at", "soon"][..], "is not a time"),
        (&["hi", "--id", ""], "--id is empty"),
        (&["--params-json", "[]"], "need a `target`"),
        (&["--params-json", r#"{"target": {"kind": "turn"}}"#], "prompt"),
        (&["--params-json", r#"{"target": {"kind": "x"}, "runAt": 5}"#], "runAt"),
    ] {
        fleet.run([&["deferred", "create"], args].concat()).exits(2).warns(words);
    }
    assert_eq!(ids(&deferred(&fleet, &["list"]).ok(), "local"), ["x"]);
}

#[test]
fn a_host_without_a_toybox_is_told_how_to_get_a_queue() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    fleet.run(["deferred", "create", "hi"]).exits(1).warns("fleet.toml install`");
    assert!(!fleet.host("host1").workspace().join(".codex").exists());
}
