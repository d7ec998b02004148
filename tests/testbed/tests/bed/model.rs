//! The scripted model, driven by a real app-server.

use serde_json::{Value, json};
use testbed::{
    CODEX, FleetBuilder, InstalledToybox, OLD_CODEX, RpcClient, TestFleet, Tokens, TransportKind,
};

/// A thread in a real app-server.
struct CodexThread {
    app: RpcClient,
    id: Value,
    fleet: TestFleet,
}

impl CodexThread {
    fn start(codex: &'static str) -> Self {
        let fleet =
            FleetBuilder::new(TransportKind::Connect, InstalledToybox::None).codex(codex).start();
        let host = &fleet.hosts[0];
        let mut app = RpcClient::app_server(host, host.workspace());
        let options = json!({"sandbox": "workspace-write", "approvalPolicy": "on-request"});
        let id = app.call("thread/start", options)["thread"]["id"].take();
        Self { app, id, fleet }
    }

    fn send(&mut self, prompt: &str) -> Value {
        let params = json!({"threadId": self.id, "input": [{"type": "text", "text": prompt}]});
        self.app.call("turn/start", params)["turn"]["id"].take()
    }

    /// The turn's items after the prompt, each as its text or type, then any error.
    fn finish(&mut self) -> Vec<String> {
        let end = self.app.next("turn/completed");
        let completed =
            self.app.unread.drain(..).filter(|message| message["method"] == "item/completed");
        let items: Vec<_> =
            completed.skip(1).map(|mut message| message["params"]["item"].take()).collect();
        let names = items.iter().map(|item| item.get("text").unwrap_or(&item["type"]));
        let error = &end["params"]["turn"]["error"]["message"];
        names.chain([error]).filter_map(|value| Some(value.as_str()?.to_owned())).collect()
    }
}

#[test]
fn scripts_play_on_both_releases() {
    let cases: &[(&str, &[&str])] = &[
        ("a \"b\"\n$(c) 日本: x", &["echo: a \"b\"\n$(c) 日本: x"]),
        ("say: \"a\\nb\"\n@host2 say: no\n@host1 say: {host}", &["a\nb", "host1"]),
        ("run: echo a\nrun: echo b\noutput:", &["commandExecution", "commandExecution", "b"]),
        ("write: a.txt one\nrun: cat a.txt\noutput:", &["fileChange", "commandExecution", "one"]),
        ("patch: *** Delete File: a.txt", &["fileChange", "done"]),
        (
            "stream: 40\nstream: 3\nhuge: 4",
            &[&(1..=40).map(|n| format!("{n} ")).collect::<String>(), "1 2 3 ", "xxxx"],
        ),
        ("fail: 429 1", &["exceeded retry limit, last status: 429 Too Many Requests"]),
        ("fail: 429 1", &["done"]),
        (
            "say: a\nfail: 500",
            &["a", "stream disconnected before completion: scripted failure 500"],
        ),
    ];
    for codex in [CODEX, OLD_CODEX] {
        let mut thread = CodexThread::start(codex);
        for (prompt, expected) in cases {
            thread.send(prompt);
            assert_eq!(thread.finish(), *expected, "{prompt:?} on {codex}");
        }
        let prompts: Vec<_> = cases.iter().map(|case| case.0).collect();
        assert_eq!(thread.fleet.model.prompts("host1"), prompts);
        let tokens = thread.fleet.model.tokens();
        assert_eq!(tokens.into_values().collect::<Vec<_>>(), [Tokens::of_responses(12)]);
    }
}

#[test]
fn approvals_and_questions_reach_the_client() {
    for codex in [CODEX, OLD_CODEX] {
        let mut thread = CodexThread::start(codex);
        thread.send("escalate: touch ~/outside\nask: Which?\noutput:");
        let request = thread.app.next("item/commandExecution/requestApproval");
        thread.app.send(json!({"id": request["id"], "result": {"decision": "accept"}}));
        let request = thread.app.next("item/tool/requestUserInput");
        assert_eq!(request["params"]["questions"][0]["question"], "Which?");
        let answers = json!({"answers": {"q": {"answers": ["blue"]}}});
        thread.app.send(json!({"id": request["id"], "result": answers}));
        assert_eq!(thread.finish().last(), Some(&answers.to_string()));
        assert!(thread.fleet.hosts[0].home.join("outside").exists());
    }
}

#[test]
fn a_gate_holds_a_turn_until_it_is_interrupted_or_released() {
    let mut thread = CodexThread::start(CODEX);
    for prompt in ["gate: g", "say: first\ngate: g"] {
        let turn = thread.send(prompt);
        thread.fleet.model.wait_at("g", 1);
        thread.app.call("turn/interrupt", json!({"threadId": thread.id, "turnId": turn}));
        thread.fleet.model.wait_until_empty("g");
        thread.finish();
    }
    thread.send("gate: g\nagain");
    thread.fleet.model.wait_at("g", 1);
    thread.fleet.model.release("g");
    assert_eq!(thread.finish(), ["echo: again"]);
}

#[test]
fn a_prompt_sent_again_into_a_live_turn_counts_twice() {
    let mut thread = CodexThread::start(CODEX);
    thread.send("gate: g");
    thread.fleet.model.wait_at("g", 1);
    thread.send("gate: g");
    thread.fleet.model.release("g");
    thread.finish();
    assert_eq!(thread.fleet.model.count("gate: g"), 2);
}

#[test]
fn the_options_of_a_turn_are_recorded() {
    let mut thread = CodexThread::start(CODEX);
    thread.fleet.model.script("plain words", "say: {}");
    let input = json!([{"type": "text", "text": "plain words"}]);
    let schema = json!({"type": "object"});
    let params = json!({"threadId": thread.id, "input": input, "model": "other", "effort": "high", "outputSchema": schema});
    thread.app.call("turn/start", params);
    assert_eq!(thread.finish(), ["{}"]);
    let turn = thread.fleet.model.turns().remove(0);
    assert_eq!(
        (&*turn.model, turn.effort.as_deref(), turn.schema),
        ("other", Some("high"), Some(schema))
    );
    assert_eq!(turn.thread_id, thread.id);
}
