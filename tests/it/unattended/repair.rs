//! `--repair` and `--verify-network`. The model reads the output of `--verify` as its next script.

use serde_json::json;
use testbed::{
    FleetBuilder, InstalledToybox, OLD_CODEX, Signal, TestFleet, TransportKind, eventually,
};

use super::{changed_paths, kill_runners, pluck};
use crate::common::*;

testbed::matrix!(codex: repairs_go_to_one_thread_and_add_up);

fn repairs_go_to_one_thread_and_add_up(setup: FleetBuilder) {
    let fleet = setup.start();
    let verify =
        "touch by-verify; for n in 1 2; do test -f $n || { echo \"write: $n x\"; exit $n; }; done";
    let options = [WRITE[0], WRITE[1], "--verify", verify, "--repair", "3"];
    let repaired = result(&turn(&fleet, "write: 0 x", &options).ok());
    let rounds = &repaired["rounds"];
    assert_eq!(pluck(rounds, "/kind"), json!(["prompt", "repair", "repair"]));
    assert_eq!(pluck(rounds, "/verify/exitCode"), json!([1, 2, 0]));
    assert_eq!(pluck(rounds, "/usage/totalTokens"), json!([220, 220, 220]));
    assert_eq!(repaired["usage"]["totalTokens"], 660);
    assert_eq!(changed_paths(&repaired), json!(["0", "1", "2"]));
    let prompts = json!(fleet.model.turns());
    assert_eq!(pluck(&prompts, "/turnId"), pluck(rounds, "/turnId"));
    assert_eq!(pluck(&prompts, "/threadId"), json!(vec![&repaired["threadId"]; 3]));
    fleet.wait_until_idle();
}

#[test]
fn repairs_end_at_their_count_or_when_one_changes_nothing_and_a_reply_carries_the_failure() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let run = |verify: &str, repairs: &str| {
        let options = [WRITE[0], WRITE[1], "--worktree", "--verify", verify, "--repair", repairs];
        turn(&fleet, "write: a x", &options).exits(1)
    };
    let exhausted =
        run("touch by-verify; echo 'run: echo x >>b'; false", "1").prints("after 1 repair");
    assert_eq!(codes(&exhausted), ["verify_failed"]);
    assert_eq!(changed_paths(&result(&exhausted)), json!(["a", "b"]));

    let stuck = run("test -f c || { echo 'say: no idea'; echo '```'; false; }", "5");
    assert_eq!(pluck(&result(&stuck)["rounds"], "/changed"), json!([true, false]));
    fleet
        .run(["job", "show", "last"])
        .ok()
        .warns("round 2: repair · 110 tokens · changed nothing · --verify exited with status 1");

    job(&fleet, "reply", &["write: c x", "--wait"]).ok();
    job(&fleet, "reply", &["thanks", "--wait"]).ok();
    let prompts = fleet.model.prompts("host1");
    assert_eq!(prompts.len(), 6);
    assert!(prompts[4].starts_with("write: c x\n\n"), "{prompts:?}");
    assert!(prompts[4].ends_with("\n````\nsay: no idea\n```\n````"), "{prompts:?}");
    assert_eq!(prompts[5], "thanks");
}

#[test]
fn a_repair_that_is_cut_short_keeps_the_earlier_rounds() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let verify = format!("{DETACH}; printf 'write: b x\\ngate: repair\\n'; false");
    let start = || {
        let options = ["--sandbox", "danger-full-access", "--worktree", "--repair", "2"];
        let command = ["turn", "run", "write: a x\nsay: first", "--verify", &verify];
        fleet.run([&command[..], &options].concat()).ok();
        fleet.model.wait_at("repair", 1);
        assert!(
            processes(&fleet, "sleep 9876").iter().all(|left| !left.command.starts_with("sleep"))
        );
    };
    start();
    let canceled = result(&job(&fleet, "cancel", &[]).ok());
    assert_eq!(pluck(&canceled["rounds"], "/changed"), json!([true, true]));
    assert_eq!(changed_paths(&canceled), json!(["a", "b"]));
    fleet.model.wait_until_empty("repair");

    start();
    kill_runners(&fleet);
    let lost = job(&fleet, "wait", &[]).exits(1);
    assert_eq!(codes(&lost), ["runner_lost"]);
    assert_eq!(answers(&lost), ["first"]);
    assert_eq!(pluck(&result(&lost)["rounds"], "/verify/exitCode"), json!([1, null]));
    assert_eq!(result(&job(&fleet, "diff", &[]))["files"], json!(["a", "b"]));
    assert_eq!(fleet.model.turns().len(), 4);
}

#[test]
fn a_supervised_turn_that_dies_before_its_repair_says_that_none_was_tried() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let host = &fleet.hosts[0];
    let stall = "if rm stall 2>/dev/null; then touch ~/stalled; cat >/dev/null; exit; fi";
    let codex = host.script("stalling", &format!("{stall}\nexec codex \"$@\""));
    fleet.configure(&format!("[defaults]\ncodex_command = {codex:?}"));
    let options = [&WRITE[..], &["--verify", "touch stall; false", "--repair", "1"]].concat();
    let mut running = spawn_turn(&fleet, "say: first", &options);
    eventually("the repair's Codex is starting", || host.home.join("stalled").exists());
    running.signal(Signal::KILL);
    running.finish();
    let lost = job(&fleet, "wait", &[]).exits(1).prints("since the turn lost its connection");
    assert_eq!(codes(&lost), ["verify_failed"]);
    assert_eq!(fleet.model.turns().len(), 1);
}

#[test]
fn verify_network_opens_sockets_for_verify_and_widens_nothing_else() {
    let new = TestFleet::start(2, InstalledToybox::Builtin);
    let old = FleetBuilder::new(TransportKind::Ssh, InstalledToybox::None).codex(OLD_CODEX).start();
    let probe = |fleet: &TestFleet| {
        let port = fleet.model.address.port();
        format!(
            "{{ cat ~/private; touch in && echo in; touch ~/out && echo out; bash -c ': </dev/tcp/127.0.0.1/{port}' && echo socket; }} 2>/dev/null; true"
        )
    };
    for host in [&new.hosts[0], &old.hosts[0]] {
        let private = host.write("private", "private\n");
        let profile = format!(
            "[permissions.strict]\nextends = ':workspace'\n[permissions.strict.filesystem]\n{private:?} = 'none'"
        );
        configure_codex(host, "default_permissions = 'strict'", &profile);
    }
    new.configure("[hosts.host2]\nsandbox = 'workspace-write'");
    for fleet in [new, old] {
        let probe = probe(&fleet);
        let prompt = format!("run: {probe}\noutput:");
        let run = turn(&fleet, &prompt, &["--verify", &probe, "--verify-network"]).ok();
        assert_eq!(each(&run, "/result/verify/output"), vec!["in\nsocket"; fleet.hosts.len()]);
        assert!(answers(&run).iter().all(|answer| !answer.contains("socket")), "{run:?}");
    }
}
