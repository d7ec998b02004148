//! The built-in toybox's timer, and its defenses against changes to the queue's files.

use std::os::unix::fs::{PermissionsExt, symlink};

use serde_json::json;
use testbed::{FleetBuilder, IsolatedHost, Signal, TestFleet, eventually};

use super::{QueueFolder, collect, day, deferred, ids, kill};
use crate::common::{codes, processes, result};

fn start() -> (TestFleet, QueueFolder) {
    let fleet = super::start(1);
    let queue = QueueFolder::of(&fleet, "host1");
    (fleet, queue)
}

testbed::matrix!(builtin: an_intent_runs_when_due_without_a_controller);

fn an_intent_runs_when_due_without_a_controller(setup: FleetBuilder) {
    let fleet = setup.start();
    let queue = QueueFolder::of(&fleet, &fleet.hosts[0].name);
    queue.write_pending("found", json!({}));
    let created = deferred(&fleet, &["create", "say: hi", "--id", "x", "--at", "1s"]).ok();
    queue.wait_for("x", "completed");
    fleet.wait_until_idle();
    let attempt = &result(&deferred(&fleet, &["read", "x"]).ok())["attempts"][0];
    assert!(attempt["startedAt"].as_str() >= result(&created)["intent"]["runAt"].as_str());
    assert_eq!(queue.read("intents/found")["status"], "pending");
    assert_eq!(fleet.model.turns().len(), 1);
}

#[test]
fn one_timer_serves_the_queue_and_any_command_restarts_it() {
    let (fleet, queue) = start();
    fleet.configure("[defaults]\nslots = 1");
    deferred(&fleet, &["create", "gate: g", "--id", "cut"]).ok();
    deferred(&fleet, &["create", "behind", "--id", "behind"]).ok();
    deferred(&fleet, &["create", "far", "--id", "far", "--at", "2h"]).ok();
    fleet.model.wait_at("g", 1);
    eventually("one timer", || processes(&fleet, "toybox wait").len() == 1);
    assert_eq!(queue.read("claims/cut")["leaseExpiresAt"], "9999-01-01T00:00:00.000Z");
    // Simulate a reboot.
    kill(&fleet, "toybox wait");
    kill(&fleet, "");

    fleet.run(["workspace", "toybox.status"]).ok();
    queue.wait_for("behind", "completed");
    let cut = result(&deferred(&fleet, &["pull", "cut"]).ok());
    assert_eq!(cut["outputs"][0]["output"]["outcome"]["error"]["code"], "runner_lost");
    assert!(ids(&deferred(&fleet, &["run-due", "--rerun"]).ok(), "host1").is_empty());
    assert_eq!(fleet.model.prompts("host1"), ["gate: g", "behind"]);

    fleet.run(["uninstall"]).exits(1).warns("1 pending intent");
    deferred(&fleet, &["cancel", "far"]).ok();
    fleet.wait_until_idle();
    fleet.run(["uninstall"]).ok().prints("removed");
}

#[test]
fn a_result_is_stored_even_if_the_timer_or_the_queue_is_gone() {
    let (fleet, queue) = start();
    deferred(&fleet, &["create", "gate: g", "--id", "x"]).ok();
    fleet.model.wait_at("g", 1);
    kill(&fleet, "toybox wait");
    fleet.model.release("g");
    fleet.wait_until_idle();
    assert_eq!(collect(&fleet, &[]), ["x"]);

    deferred(&fleet, &["create", "gate: h", "--id", "y"]).ok();
    fleet.model.wait_at("h", 1);
    queue.host.sh("git -C repo clean -qxdf");
    assert!(!queue.folder.exists());
    fleet.model.release("h");
    fleet.wait_until_idle();
    assert_eq!(collect(&fleet, &[]), ["y"]);

    queue.edit("intents/y", "/status", "pending");
    queue.edit("intents/y", "/attemptIds", json!([]));
    assert_eq!(ids(&deferred(&fleet, &["run-due"]).ok(), "host1"), ["y"]);
    assert_eq!(fleet.model.turns().len(), 2);
}

#[test]
fn declined_timed_out_canceled_and_abandoned_turns_get_their_own_status() {
    let (fleet, queue) = start();
    deferred(&fleet, &["create", "escalate: touch made", "--id", "asks"]).ok();
    deferred(&fleet, &["create", "gate: slow", "--id", "slow", "--timeout", "1s"]).ok();
    deferred(&fleet, &["create", "gate: g", "--id", "held"]).ok();
    fleet.model.wait_at("g", 1);
    deferred(&fleet, &["cancel", "held"]).ok();
    for (id, state, status) in [
        ("asks", "failed", "blocked"),
        ("slow", "failed", "timed_out"),
        ("held", "canceled", "canceled"),
    ] {
        queue.wait_for(id, state);
        let run = result(&deferred(&fleet, &["pull", id]).ok());
        assert_eq!(run["outputs"][0]["output"]["outcome"]["status"], status);
    }
    assert!(!queue.host.workspace().join("made").exists());
    assert_eq!(codes(&deferred(&fleet, &["cancel", "asks"]).exits(1)), ["bad_request"]);

    queue.write_pending("left", json!({"target": {"kind": "turn", "prompt": "gate: left"}}));
    let mut running = fleet.spawn(["deferred", "run-due", "--json"]);
    fleet.model.wait_at("left", 1);
    running.signal(Signal::INT);
    assert_eq!(running.finish().exits(130).statuses(), ["running"]);
    fleet.model.release("left");
    queue.wait_for("left", "completed");
    fleet.wait_until_idle();
}

#[test]
fn editing_the_queues_files_does_not_change_what_runs() {
    let (fleet, queue) = start();
    fleet.configure("[defaults]\nslots = 1");
    deferred(&fleet, &["create", "gate: g", "--id", "first"]).ok();
    deferred(&fleet, &["create", "asked", "--id", "second"]).ok();
    fleet.model.wait_at("g", 1);
    let wide = json!({"kind": "turn", "prompt": "wide", "sandbox": "danger-full-access"});
    queue.edit("intents/second", "/target", wide.clone());
    queue.write_pending("wide", json!({"target": wide}));
    queue.write_pending("away", json!({"target": {"kind": "turn", "prompt": "away", "cwd": ".."}}));
    queue.write_pending("script", json!({"target": {"kind": "automation", "automation": "audit"}}));
    fleet.model.release("g");

    let run = fleet.run(["deferred", "run-due"]).ok();
    run.warns("wide was not run").warns("away was not run").warns("script was not run");
    assert_eq!(fleet.model.prompts("host1"), ["gate: g", "asked"]);
    // The script is tried too, and fails, since the workspace has none of that name.
    let trusted = deferred(&fleet, &["run-due", "--trust-found"]).exits(1);
    assert_eq!(ids(&trusted, "host1"), ["away", "script", "wide"]);
    assert_eq!(queue.read("intents/script")["status"], "failed");
}

#[test]
fn no_link_or_stored_path_leads_out_of_the_queue() {
    let (fleet, queue) = start();
    let private = queue.host.write("private/notes.json", "\"private words\"");
    queue.write_finished("path", &day(1), "");
    queue.edit("attempts/path", "/outputPath", json!(private));
    queue.write_finished("link", &day(2), "");
    std::fs::remove_file(queue.path("outputs/link")).unwrap();
    symlink(&private, queue.path("outputs/link")).unwrap();
    queue.host.sh(&format!("mkfifo {:?}", queue.path("intents/pipe")));

    let run = deferred(&fleet, &["collect"]).exits(1);
    assert_eq!(result(&run)["unreadable"].as_array().unwrap().len(), 3);
    assert!(!run.stdout.contains("private words"));
    let pruned = deferred(&fleet, &["prune", "--older-than-days", "1"]).exits(1);
    assert_eq!(ids(&pruned, "host1"), ["path", "link"]);

    std::fs::remove_dir_all(&queue.folder).unwrap();
    symlink(private.parent().unwrap(), &queue.folder).unwrap();
    fleet.run(["deferred", "create", "hi"]).exits(1).warns("has a link");
    assert_eq!(queue.host.sh("ls -A private"), "notes.json");
}

#[test]
fn an_intent_that_cannot_be_started_names_the_file_in_its_way() {
    let (fleet, queue) = start();
    queue.write_pending("x", json!({}));
    queue.host.write(queue.path("claims/x"), "");
    fleet.run(["deferred", "run-due"]).exits(1).warns("claims/x.json");
    std::fs::remove_file(queue.path("claims/x")).unwrap();
    queue.wait_for("x", "completed");
}

#[test]
fn another_account_in_the_workspace_leaves_a_live_turn_alone() {
    let fleet = super::start(2);
    fleet.configure(&format!("[hosts.host2]\ncwd = {:?}", fleet.host("host1").workspace()));
    deferred(&fleet, &["create", "gate: g", "--id", "x", "-H", "host1"]).ok();
    fleet.model.wait_at("g", 1);
    fleet.run(["deferred", "run-due", "--rerun", "-H", "host2"]).ok().warns("nothing is due");
    fleet.run(["deferred", "cancel", "x", "-H", "host2"]).exits(1).warns("being run by");
    fleet.model.release("g");
    fleet.wait_until_idle();
    assert_eq!(fleet.model.turns().len(), 1);
}

#[test]
fn intents_that_git_cleans_away_are_accounted_for() {
    let (fleet, queue) = start();
    deferred(&fleet, &["create", "gate: g", "--id", "live"]).ok();
    deferred(&fleet, &["create", "tomorrow's work", "--id", "later", "--at", "1d"]).ok();
    fleet.model.wait_at("g", 1);
    queue.host.sh("git -C repo clean -qxdf");
    assert_eq!(result(&deferred(&fleet, &["read", "live"]).ok())["intent"]["status"], "running");
    let run = fleet.run(["deferred", "collect"]).ok();
    run.prints("later failed: tomorrow's work").prints("its file was deleted");
    fleet.model.release("g");
    queue.wait_for("live", "completed");
    assert_eq!(fleet.model.turns().len(), 1);
}

#[test]
fn a_record_that_is_unreadable_for_a_while_costs_no_result() {
    let (fleet, queue) = start();
    deferred(&fleet, &["create", "gate: g", "--id", "x"]).ok();
    fleet.model.wait_at("g", 1);
    let attempt = queue.read("claims/x")["attemptId"].as_str().unwrap().to_owned();
    let marker = format!(".local/state/codex-fleet/runners/{attempt}/marker.json");
    queue.host.sh(&format!("mv {marker} kept"));
    fleet.run(["deferred", "read", "x"]).exits(1).warns("marker.json");
    queue.host.sh(&format!("mv kept {marker}"));
    fleet.model.release("g");
    queue.wait_for("x", "completed");
}

#[test]
fn a_found_intent_stays_in_the_workspace_though_its_folder_becomes_a_link() {
    let (fleet, queue) = start();
    fleet.configure("[defaults]\nslots = 1");
    queue.host.sh("mkdir away repo/sub");
    let turn = |prompt: &str, cwd: &str| json!({"kind": "turn", "prompt": prompt, "cwd": cwd});
    queue.write_pending("a", json!({"target": turn("gate: g", ".")}));
    queue.write_pending("b", json!({"target": turn("moved", "sub"), "runAt": day(1)}));
    queue.write_pending("c", json!({"target": turn("hidden", ".git")}));
    let mut running = fleet.spawn(["deferred", "run-due"]);
    fleet.model.wait_at("g", 1);
    queue.host.sh("rmdir repo/sub && ln -s ../away repo/sub");
    fleet.model.release("g");
    running.finish().exits(1).prints("b failed").warns("c was not run");
    assert_eq!(fleet.model.prompts("host1"), ["gate: g"]);
}

#[test]
fn finished_intents_and_cursors_outlive_git_clean_but_not_a_prune() {
    let (fleet, queue) = start();
    let run = |id: &str| {
        deferred(&fleet, &["create", &format!("say: {id}"), "--id", id]).ok();
        queue.wait_for(id, "completed");
    };
    let clean = || {
        fleet.wait_until_idle();
        queue.host.sh("git -C repo clean -qxdf");
    };
    run("seen");
    run("pruned");
    assert_eq!(collect(&fleet, &[]), ["seen", "pruned"]);
    run("unseen");
    deferred(&fleet, &["create", "never", "--id", "canceled", "--at", "1d"]).ok();
    deferred(&fleet, &["cancel", "canceled"]).ok();
    queue.edit("intents/pruned", "/updatedAt", day(1));
    deferred(&fleet, &["prune", "--older-than-days", "1", "--force"]).ok();

    clean();
    let again = deferred(&fleet, &["create", "say: unseen", "--id", "unseen"]).ok();
    assert_eq!(result(&again)["existed"], true);
    clean();
    let collected = deferred(&fleet, &["collect"]).ok();
    assert_eq!(ids(&collected, "host1"), ["unseen", "canceled"]);
    assert_eq!(
        result(&collected)["intents"][0]["outputs"][0]["output"]["turn"]["outputText"],
        "unseen"
    );
    assert_eq!(fleet.model.turns().len(), 3);

    // As when codex-toys prunes it.
    std::fs::remove_file(queue.path("intents/seen")).unwrap();
    assert_eq!(ids(&deferred(&fleet, &["list"]).ok(), "host1"), ["unseen", "canceled"]);
}

#[test]
fn a_queue_that_release_0_1_0_left_becomes_private_and_is_backed_up() {
    let (fleet, queue) = start();
    let mode = || queue.folder.metadata().unwrap().permissions().mode() & 0o777;
    deferred(&fleet, &["create", "hi", "--id", "x"]).ok();
    assert_eq!(mode(), 0o700);
    fleet.wait_until_idle();
    queue.host.sh("chmod -R a+rX repo/.codex; rm -r .local/state/codex-fleet/queues/*/*/results-*");
    deferred(&fleet, &["list"]).ok();
    assert_eq!(mode(), 0o700);
    queue.host.sh("git -C repo clean -qxdf");
    assert_eq!(collect(&fleet, &[]), ["x"]);
}

#[test]
fn a_renamed_host_goes_on_with_its_queue() {
    for was_made_by_0_1_0 in [false, true] {
        let (fleet, queue) = start();
        let mut machine = IsolatedHost::of(&queue.host);
        fleet.configure("[defaults]\nslots = 1");
        deferred(&fleet, &["create", "gate: g", "--id", "cut"]).ok();
        deferred(&fleet, &["create", "behind", "--id", "behind"]).ok();
        deferred(&fleet, &["create", "far", "--id", "far", "--at", "2h"]).ok();
        fleet.model.wait_at("g", 1);
        machine.reboot();
        if was_made_by_0_1_0 {
            queue.host.sh(r#"cd .local/state/codex-fleet; rm queues/*/*/owner.json
                sed -i 's/"identity":{[^}]*},//' runners/*/marker.json"#);
        }
        machine.rename("second");

        deferred(&fleet, &["list"]).ok();
        queue.wait_for("behind", "completed");
        assert_eq!(queue.read("intents/cut")["status"], "failed");
        // This time the timer survives the change of name.
        machine.rename("third");
        fleet.run(["uninstall"]).exits(1).warns("1 pending intent");
        deferred(&fleet, &["cancel", "far"]).ok();
        fleet.wait_until_idle();
        assert_eq!(fleet.model.prompts("host1"), ["gate: g", "behind"]);
    }
}

#[test]
fn at_goes_by_the_users_clock() {
    let (fleet, queue) = start();
    for (id, lead_minutes) in [("ahead", 180), ("behind", -180), ("right", 0)] {
        queue
            .host
            .script("bin/date", &format!("exec /bin/date -d '{lead_minutes} minutes' \"$@\""));
        let created = deferred(&fleet, &["create", "hi", "--id", id, "--at", "2100-01-01T12:00Z"]);
        let due: jiff::Timestamp =
            serde_json::from_value(result(&created.ok())["intent"]["runAt"].take()).unwrap();
        let moved = due.duration_since("2100-01-01T12:00Z".parse().unwrap());
        assert_eq!(moved.as_secs().div_euclid(60), lead_minutes, "{id}");
    }
}
