//! Tests of `turn run --wait`, and of the other commands that ask a host once and show its answer.

mod agent;
mod approvals;
mod bad_hosts;
mod calls;
mod checks;
mod exec;
mod input;
mod limits;
mod output;
mod preflight;
mod schema;
mod toybox;

use serde_json::json;
use testbed::{
    FleetBuilder, InstalledToybox, OLD_CODEX, Signal, TestFleet, TransportKind, eventually,
};

use crate::common::*;

testbed::matrix!(all: a_thread_is_started_and_resumed, a_stopped_turn_is_seen_to_stop);

fn a_thread_is_started_and_resumed(setup: FleetBuilder) {
    let fleet = setup.start();
    let host = &fleet.hosts[0];
    let config = host.read(".codex/config.toml");
    let prompt = "it's \"quoted\" $(touch pwned) `x` \\n {{ host }}\n\n日本語 -- --help";

    let first = result(
        &turn(&fleet, prompt, &[WRITE[0], WRITE[1], "--model", "other", "--effort", "high"]).ok(),
    );
    assert_eq!(first["finalMessage"], format!("echo: {prompt}"));
    assert_eq!(first["sandbox"], "workspace-write");
    let tokens = |n: u64| json!({"inputTokens": 100 * n, "cachedInputTokens": 40 * n, "outputTokens": 10 * n, "reasoningOutputTokens": 4 * n, "totalTokens": 110 * n});
    assert_eq!(first["usage"], tokens(1));

    let thread = first["threadId"].as_str().unwrap();
    let second = result(
        &turn(&fleet, "run: touch made\nsay: again", &[WRITE[0], WRITE[1], "--thread-id", thread])
            .ok(),
    );
    assert_eq!(
        (&second["threadId"], &second["finalMessage"]),
        (&first["threadId"], &json!("again"))
    );
    assert_eq!(second["usage"], tokens(2));
    assert_eq!(second["changes"]["files"][0]["path"], "made");

    let turns = fleet.model.turns();
    assert_eq!(turns.len(), 2);
    assert_eq!((turns[0].model.as_str(), turns[0].effort.as_deref()), ("other", Some("high")));
    assert_eq!(turns[0].turn_id, first["turnId"]);
    assert_eq!(host.read(".codex/config.toml"), config, "the repository was marked trusted");
    assert!(!host.workspace().join("pwned").exists());
    fleet.wait_until_idle();
}

fn a_stopped_turn_is_seen_to_stop(setup: FleetBuilder) {
    let fleet = setup.start();
    let prompt = format!("run: touch early; {DETACH}\ngate: never");
    let mut running = spawn_turn(&fleet, &prompt, &["--sandbox", "danger-full-access"]);
    fleet.model.wait_at("never", 1);
    eventually("the command has detached", || !processes(&fleet, "sleep 9876").is_empty());
    running.signal(Signal::INT);
    let run = running.finish().exits(130);
    assert_eq!(run.statuses(), ["canceled"]);
    assert_eq!(result(&run)["changes"]["files"][0]["path"], "early");
    assert_eq!(processes(&fleet, "sleep 9876"), []);
    fleet.wait_until_idle();
}

testbed::matrix!(ssh: a_turn_times_out);

fn a_turn_times_out(setup: FleetBuilder) {
    let fleet = setup.start();
    assert_eq!(
        turn(&fleet, "gate: never", &["--timeout", "1s"]).exits(1).statuses(),
        ["timed_out"]
    );
    fleet.wait_until_idle();
}

#[test]
fn the_older_codex_gives_the_same_results() {
    for toybox in [InstalledToybox::None, InstalledToybox::Builtin] {
        let fleet = FleetBuilder::new(TransportKind::Ssh, toybox).codex(OLD_CODEX).start();
        fleet.run(["preflight"]).ok().prints(OLD_CODEX);
        let first = result(
            &turn(
                &fleet,
                "write: a.txt one\nsay: wrote",
                &[WRITE[0], WRITE[1], "--verify", "test -f a.txt"],
            )
            .ok(),
        );
        assert_eq!(
            (&first["finalMessage"], &first["usage"]["totalTokens"]),
            (&json!("wrote"), &json!(220))
        );
        let second = result(&job(&fleet, "reply", &["say: more", "--wait"]).ok());
        assert_eq!(
            (&second["sandbox"], &second["usage"]["totalTokens"]),
            (&json!("workspace-write"), &json!(110))
        );
        assert_eq!(
            codes(&turn(&fleet, "write: b.txt two", &["--approval-policy", "never"])),
            ["edits_failed"]
        );
    }
}

#[test]
fn flags_among_the_codex_arguments_take_effect() {
    let fleet = TestFleet::start(3, InstalledToybox::None);
    fleet.host("host2").install(InstalledToybox::Builtin);
    fleet.host("host3").install(InstalledToybox::Toys(testbed::Dialect::V139));
    assert_eq!(each(&turn(&fleet, "hi", &[]).ok(), "/result/sandbox"), ["read-only"; 3]);
    fleet.configure("[defaults]\ncodex_args = ['-s', 'workspace-write', '-a', 'never']");
    // Under `never` Codex refuses to escalate by itself, and asks nobody.
    assert_eq!(
        each(&turn(&fleet, "escalate: true", &[]).ok(), "/result/sandbox"),
        ["workspace-write"; 3]
    );
}

#[test]
fn a_sandbox_that_was_widened_for_one_turn_does_not_stay_with_the_thread() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let wide = result(&turn(&fleet, "hi", &["--sandbox", "danger-full-access"]).ok());
    let later = turn(&fleet, "again", &["--thread-id", wide["threadId"].as_str().unwrap()]).ok();
    assert_eq!(result(&later)["sandbox"], "read-only");
}

#[test]
fn a_permission_profile_takes_the_place_of_the_sandbox() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let run =
        turn(&fleet, "run: touch a", &["--permissions", ":workspace", "--verify", "touch b"]).ok();
    assert_eq!(result(&run)["changes"]["files"][0]["path"], "a");
}

#[test]
fn each_failure_has_its_own_code() {
    let fleet = TestFleet::start(5, InstalledToybox::None);
    let prompt =
        "@host1 fail: 429\n@host2 fail: 401\n@host3 fail: 400\n@host4 write: a.txt no\nsay: fine";
    let run = turn(&fleet, prompt, &["--approval-policy", "never"]).exits(1);
    assert_eq!(codes(&run), ["rate_limited", "login_required", "turn_failed", "edits_failed", ""]);
    assert!(each(&run, "/error/message")[3].contains("read-only sandbox"), "{run:?}");
    assert_eq!(run.json()["ok"], false);

    // An edit that failed in an earlier turn is not this one's.
    assert_eq!(job(&fleet, "reply", &["run: true", "--wait", "-H", "host4"]).statuses(), ["ok"]);
}

#[test]
fn a_ten_megabyte_answer_arrives_whole() {
    let fleet = TestFleet::start(2, InstalledToybox::None);
    fleet.host("host2").install(InstalledToybox::Builtin);
    let lengths: Vec<_> =
        answers(&turn(&fleet, "huge: 10000000", &[]).ok()).iter().map(String::len).collect();
    assert_eq!(lengths, [10_000_000; 2]);
}

#[test]
fn a_host_gets_one_connection_and_no_secret_on_a_command_line() {
    let fleet =
        FleetBuilder::new(TransportKind::Ssh, InstalledToybox::None).hosts(2).relays().start();
    fleet.host("host2").install(InstalledToybox::Builtin);
    fleet.configure("[defaults]\nenv = { GREETING = \"hush it's $x\" }");
    let mut running = spawn_turn(&fleet, "gate: look\nrun: printenv GREETING\noutput:", &[]);
    fleet.model.wait_at("look", 2);
    assert_eq!([processes(&fleet, "hush"), processes(&fleet, "gate: look")], [[], []]);
    fleet.model.release("look");
    assert!(answers(&running.finish().ok()).iter().all(|answer| answer.contains("hush it's $x")));
    assert_eq!(["host1", "host2"].map(|host| fleet.link(host).connections()), [1, 1]);

    // A later command reads the values from the inventory again, since nothing stores them.
    let later =
        job(&fleet, "reply", &["run: printenv GREETING | tr a-z A-Z\noutput:", "--wait"]).ok();
    assert!(answers(&later).iter().all(|answer| answer.contains("HUSH IT'S")));
    let hosts = "sqlite=.local/state/codex-fleet; cat $sqlite/journal.sqlite* | grep -ac '\"GREETING\"' || true";
    assert_eq!(fleet.controller.sh(hosts), "0");
}

#[test]
fn a_runner_logs_its_steps_and_its_verdict_but_not_the_prompt() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let run = turn(&fleet, "private words", &["--verify", "exit 3"]).exits(1);
    let log = fleet.hosts[0].sh("cat .local/state/codex-fleet/runners/*/runner.log");
    for expected in [run.json()["job"].as_str().unwrap(), "step=Prompt", "VerifyFailed"] {
        assert!(log.contains(expected), "{expected} is not in {log}");
    }
    assert!(!log.contains("private words"), "{log}");
}
