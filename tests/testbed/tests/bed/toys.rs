//! The faults of codex-toys that the double must share. With `CODEX_TOYS`, these same tests show
//! that the real releases have them.

use std::path::PathBuf;
use std::process::Command;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use testbed::{
    Dialect, FinishedCommand, FleetBuilder, InstalledToybox, Race, RpcClient, RunningCommand,
    Signal, TestFleet, TestHost, TransportKind,
};

testbed::matrix!(
    toys: a_bad_start_exits_with_its_reason,
    a_timeout_past_31_bits_fires_at_once_and_the_toybox_exits_with_codex,
    a_dead_codex_is_announced_and_comes_back_uninitialized,
    a_lost_race_fails_an_intent_whose_prompt_has_gone_out,
    nothing_is_answered_while_the_queue_runs,
    an_intent_that_was_cut_off_runs_again_when_its_lease_ends,
    a_detached_queue_run_ends_by_itself,
    the_cursor_moves_though_the_reply_is_lost,
    only_the_earliest_500_intents_are_seen,
    times_are_compared_as_text,
);

/// One host with codex-toys.
pub struct ToysHost {
    pub dialect: Dialect,
    pub fleet: TestFleet,
}

impl ToysHost {
    pub fn start(setup: FleetBuilder) -> Self {
        let InstalledToybox::Toys(dialect) = setup.toybox else { panic!("not codex-toys") };
        Self { dialect, fleet: FleetBuilder::new(TransportKind::Connect, setup.toybox).start() }
    }

    pub fn host(&self) -> &TestHost {
        &self.fleet.hosts[0]
    }

    pub fn connect(&self) -> RpcClient {
        RpcClient::start(&mut self.serve())
    }

    fn serve(&self) -> Command {
        let mut command = self.host().command("codex-toys");
        command.args([self.dialect.subcommand(), "serve", "--cwd"]).arg(self.host().workspace());
        command
    }

    fn method(&self, verb: &str) -> String {
        self.dialect.name(&format!("deferred.{verb}"))
    }

    #[track_caller]
    fn queue(&self, rpc: &mut RpcClient, verb: &str, params: Value) -> Value {
        rpc.call(&self.method(verb), params)
    }

    #[track_caller]
    fn defer(&self, rpc: &mut RpcClient, id: &str, prompt: &str) {
        self.queue(rpc, "create", json!({"id": id, "target": {"kind": "turn", "prompt": prompt}}));
    }

    #[track_caller]
    fn run_due(&self, rpc: &mut RpcClient) -> Vec<Value> {
        let reply = self.queue(rpc, "runDue", json!({}));
        reply["executions"]
            .as_array()
            .unwrap()
            .iter()
            .map(|execution| execution["intent"].clone())
            .collect()
    }

    /// Runs a toybox on one call, with a redirection of its output.
    fn call_once(&self, verb: &str, redirection: &str) {
        let call = json!({"id": 1, "method": self.method(verb)});
        let serve = self.dialect.subcommand();
        self.host().sh(&format!("cd repo; echo '{call}' | codex-toys {serve} serve {redirection}"));
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dialect.queue(&self.host().workspace()).join(name)
    }

    #[track_caller]
    fn file(&self, name: &str) -> Value {
        self.host().read(self.path(name)).parse().unwrap()
    }
}

fn a_bad_start_exits_with_its_reason(setup: FleetBuilder) {
    let toys = ToysHost::start(setup);
    toys.host().script("bin/dying", "read -r line; echo 'last words' >&2; exit 3");
    let cases = [
        ("--version", "Unknown option: --version"),
        ("--timeout-ms 0", "--timeout-ms must be a positive integer"),
        ("--codex-command absent", "spawn absent ENOENT"),
        ("--codex-command=dying --codex-arg -c", "codex app-server exited with 3"),
    ];
    for (args, reason) in cases {
        assert_eq!(
            FinishedCommand::of(toys.serve().args(args.split(' '))).exits(1).warns(reason).stdout,
            ""
        );
    }
    let other = if toys.dialect.subcommand() == "toybox" { "runtime" } else { "toybox" };
    let run = FinishedCommand::of(toys.host().command("codex-toys").args([other, "serve"]));
    assert_eq!(run.exits(1).stderr, format!("Unknown command: {other}\n"));
}

fn a_timeout_past_31_bits_fires_at_once_and_the_toybox_exits_with_codex(setup: FleetBuilder) {
    let toys = ToysHost::start(setup);
    toys.host().sh("mkfifo hold");
    toys.host().script("bin/silent", "read -r line <~/hold");
    let args = ["--codex-command", "silent", "--timeout-ms", "2147483648"];
    let mut toybox = RunningCommand::start(toys.serve().args(args));
    toybox.expect_stderr("JSON-RPC request timed out: initialize");
    assert!(toys.host().processes().iter().any(|process| process.pid == toybox.pid()));
    toys.host().sh("echo >hold");
    toybox.finish().exits(1);
}

fn a_dead_codex_is_announced_and_comes_back_uninitialized(setup: FleetBuilder) {
    let toys = ToysHost::start(setup);
    let mut rpc = toys.connect();
    rpc.next("toybox.event");
    let processes = toys.host().processes();
    let codex = processes.iter().filter(|process| process.command.contains("app-server --listen"));
    codex.for_each(|process| process.signal(Signal::KILL));
    assert_eq!(rpc.next("toybox.event")["params"]["event"]["type"], "appServer.closed");
    let error = rpc.try_call("app.call", json!({"method": "account/read", "params": {}}));
    assert_eq!(error, Err(json!({"code": -32603, "message": "Not initialized"})));
}

fn a_lost_race_fails_an_intent_whose_prompt_has_gone_out(setup: FleetBuilder) {
    let toys = ToysHost::start(setup);
    let mut rpc = toys.connect();
    let cases = [
        (Race::EmptyRollout, (toys.dialect == Dialect::V139).then_some("is empty")),
        (Race::MissingTurn, Some("thread/read did not return turn")),
        (Race::NoTurnList, Some("list_turns is not supported yet")),
    ];
    for (race, error) in cases {
        let prompt = format!("{race:?}");
        toys.host().set_race(Some(race));
        toys.defer(&mut rpc, &prompt, &prompt);
        let intent = toys.run_due(&mut rpc).remove(0);
        match error {
            Some(error) => assert!(intent["error"].as_str().unwrap().contains(error), "{intent}"),
            None => assert_eq!(intent["status"], "completed"),
        }
        rpc.next("turn/completed");
        assert_eq!(toys.fleet.model.count(&prompt), 1);
    }
}

fn nothing_is_answered_while_the_queue_runs(setup: FleetBuilder) {
    let toys = ToysHost::start(setup);
    let mut rpc = toys.connect();
    toys.defer(&mut rpc, "a", "gate: g");
    let run = rpc.request(&toys.method("runDue"), json!({}));
    let hello = rpc.request("toybox.initialize", json!({}));
    toys.fleet.model.wait_at("g", 1);
    toys.fleet.model.release("g");
    rpc.reply(hello).unwrap();
    assert!(rpc.unread.iter().any(|message| message["id"] == run));
}

fn an_intent_that_was_cut_off_runs_again_when_its_lease_ends(setup: FleetBuilder) {
    let toys = ToysHost::start(setup);
    let mut rpc = toys.connect();
    toys.defer(&mut rpc, "A b", "gate: g");
    rpc.request(&toys.method("runDue"), json!({}));
    toys.fleet.model.wait_at("g", 1);
    drop(rpc);
    toys.fleet.wait_until_idle();
    toys.fleet.model.release("g");

    let mut intent = toys.file("intents/a-b.json");
    let mut claim = toys.file("claims/a-b.json");
    assert_eq!((&intent["status"], &intent["attemptIds"]), (&json!("running"), &json!([])));
    let attempt = claim["attemptId"].as_str().unwrap().to_lowercase();
    assert_eq!(toys.file(&format!("attempts/{attempt}.json"))["status"], "running");
    let time = |value: &Value| value.as_str().unwrap().parse::<Timestamp>().unwrap();
    let lease = time(&intent["lease"]["expiresAt"]).duration_since(time(&claim["claimedAt"]));
    assert_eq!(lease, SignedDuration::from_mins(30));

    let mut rpc = toys.connect();
    assert!(toys.run_due(&mut rpc).is_empty());
    intent["lease"]["expiresAt"] = claim["claimedAt"].clone();
    toys.host().write(toys.path("intents/a-b.json"), intent.to_string());
    assert!(toys.run_due(&mut rpc).is_empty(), "the claim still holds");
    claim["leaseExpiresAt"] = claim["claimedAt"].clone();
    toys.host().write(toys.path("claims/a-b.json"), claim.to_string());
    assert_eq!(toys.run_due(&mut rpc)[0]["status"], "completed");
    assert_eq!(toys.fleet.model.count("gate: g"), 2);
    assert!(!toys.path("claims/a-b.json").exists());
}

fn a_detached_queue_run_ends_by_itself(setup: FleetBuilder) {
    let toys = ToysHost::start(setup);
    toys.defer(&mut toys.connect(), "a", "gate: g");
    toys.call_once("runDue", ">/dev/null 2>&1 &");
    toys.fleet.model.wait_at("g", 1);
    toys.fleet.model.release("g");
    toys.fleet.wait_until_idle();
    assert_eq!(toys.file("intents/a.json")["status"], "completed");
}

fn the_cursor_moves_though_the_reply_is_lost(setup: FleetBuilder) {
    let toys = ToysHost::start(setup);
    let mut rpc = toys.connect();
    toys.defer(&mut rpc, "a", "never");
    toys.queue(&mut rpc, "cancel", json!({"id": "a"}));
    toys.call_once("collect", ">/dev/null");
    assert_eq!(toys.file("collect-cursors/default.json")["lastIntentId"], "a");
    let again = toys.queue(&mut rpc, "collect", json!({}));
    assert_eq!(again["intents"], json!([]));
    assert_eq!(again["previousCursor"]["lastIntentId"], "a");
}

fn only_the_earliest_500_intents_are_seen(setup: FleetBuilder) {
    let toys = ToysHost::start(setup);
    for number in 0..520 {
        let time = format!("2020-01-01T00:00:00.{number:03}Z");
        let intent = json!({
            "id": number.to_string(),
            "status": "completed",
            "mode": "local",
            "target": {"kind": "turn", "prompt": "old"},
            "runAt": time,
            "createdAt": time,
            "updatedAt": time,
        });
        toys.host().write(toys.path(&format!("intents/{number}.json")), intent.to_string());
    }
    toys.host().write(toys.path("intents/broken.json"), "{");
    let mut rpc = toys.connect();
    toys.defer(&mut rpc, "new", "new");
    assert!(toys.run_due(&mut rpc).is_empty());
    let steps = [
        ("collect", json!({}), 500),
        ("collect", json!({}), 0),
        ("list", json!({}), 500),
        ("list", json!({"limit": 1000}), 521),
        ("list", json!({"status": "pending"}), 1),
        ("prune", json!({"olderThanDays": 1}), 500),
        ("collect", json!({}), 20),
    ];
    for (verb, params, count) in steps {
        let reply = toys.queue(&mut rpc, verb, params.clone());
        assert_eq!(reply["intents"].as_array().unwrap().len(), count, "{verb} {params}");
    }
}

fn times_are_compared_as_text(setup: FleetBuilder) {
    let toys = ToysHost::start(setup);
    let mut rpc = toys.connect();
    let later = Timestamp::now() + SignedDuration::from_hours(1);
    let west = later.display_with_offset(jiff::tz::offset(-8));
    for (id, time) in [("utc", later.to_string()), ("west", west.to_string())] {
        let intent = json!({"id": id, "runAt": time, "target": {"kind": "turn", "prompt": id}});
        toys.queue(&mut rpc, "create", intent);
    }
    toys.run_due(&mut rpc);
    assert_eq!(toys.fleet.model.prompts("host1"), ["west"]);
}

#[test]
fn a_delegation_dies_with_its_connection_and_is_not_found_until_resumed() {
    for dialect in [Dialect::V139, Dialect::V140_13] {
        let toys = ToysHost::start(FleetBuilder::new(
            TransportKind::Connect,
            InstalledToybox::Toys(dialect),
        ));
        let mut rpc = toys.connect();
        let start = json!({"cwd": "@", "prompt": "gate: g", "groupId": "group"});
        let thread = rpc.call("delegation.start", start)["delegation"]["codexThreadId"].take();
        let named = json!({"threadId": thread, "prompt": "again"});
        toys.fleet.model.wait_at("g", 1);
        assert_eq!(rpc.call("delegation.read", named.clone())["delegation"]["status"], "active");
        rpc.process.close_stdin().finish().ok();
        toys.fleet.wait_until_idle();

        let mut rpc = toys.connect();
        assert_eq!(rpc.call("delegation.read", named.clone())["delegation"]["status"], "failed");
        let error = rpc.try_call("delegation.send", named.clone()).unwrap_err();
        assert!(error["message"].as_str().unwrap().contains("thread not found"), "{error}");
        let resumed = rpc.call("delegation.resume", named.clone());
        assert_eq!(resumed["delegation"].get("groupId"), None);
        rpc.call("delegation.send", named.clone());
        rpc.next("turn/completed");
        assert_eq!(rpc.call("delegation.read", named)["lastFinal"]["text"], "echo: again");
        let stored = toys
            .host()
            .read(toys.path("").with_file_name("delegations.json"))
            .parse::<Value>()
            .unwrap();
        assert_eq!(stored["delegations"][0]["status"], "complete");
    }
}
