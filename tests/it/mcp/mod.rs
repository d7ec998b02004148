//! `mcp serve`, `install` and `doctor`, with two real clients: the Python SDK and Codex.

mod codex;
mod confined;
mod following;
mod install;
mod jobs;
mod requests;
mod sharing;
mod workspace;

use std::process::Command;

use serde_json::{Value, json};
use testbed::{RpcClient, RunningCommand, TestFleet};

/// The official Python client, connected to an `mcp serve` that it has started.
struct SdkClient {
    client: RunningCommand,
    tools: Vec<Value>,
}

impl SdkClient {
    /// `args` are those of `mcp serve`, and can select hosts.
    fn start(fleet: &TestFleet, args: &[&str]) -> Self {
        Self::start_with_mode("auto", fleet, args)
    }

    /// `mode` is how the SDK negotiates the protocol version.
    fn start_with_mode(mode: &str, fleet: &TestFleet, args: &[&str]) -> Self {
        let mut server = fleet.command();
        server.args(["mcp", "serve"]).args(args);
        let mut python = Command::new("python3");
        python
            .env("PYTHONPATH", testbed::tool("mcp-client"))
            .current_dir(server.get_current_dir().unwrap())
            // `-S` leaves out the packages that are installed on this machine.
            .arg("-S")
            .args([concat!(env!("CARGO_MANIFEST_DIR"), "/tests/mcp-client/client.py"), mode])
            .arg(server.get_program())
            .args(server.get_args());
        let mut client = RunningCommand::start(&mut python);
        let tools = client.event(|_| true)["tools"].as_array().unwrap().clone();
        Self { client, tools }
    }

    #[track_caller]
    fn call(&mut self, name: &str, arguments: Value) -> Value {
        let mut result = self.send(name, arguments);
        assert_eq!(result["isError"], false, "{result}");
        result["structuredContent"].take()
    }

    /// Makes a call that must be refused, and returns the text of the error.
    #[track_caller]
    fn refusal(&mut self, name: &str, arguments: Value) -> String {
        let result = self.send(name, arguments);
        assert_eq!(result["isError"], true, "{result}");
        result["content"][0]["text"].as_str().unwrap().to_owned()
    }

    /// Starts a job on every host, with the prompt as its request id.
    #[track_caller]
    fn start_job(&mut self, prompt: &str) -> Value {
        self.call("codex_job_start", json!({"hosts": "all", "prompt": prompt, "requestId": prompt}))
    }

    /// Makes the call in `next` until the job is done.
    #[track_caller]
    fn finish(&mut self, answer: Value) -> Value {
        self.follow(answer, |answer| answer["done"] == true)
    }

    #[track_caller]
    fn follow(&mut self, mut answer: Value, is_finished: impl Fn(&Value) -> bool) -> Value {
        let deadline = std::time::Instant::now() + testbed::WAIT_LIMIT;
        while !is_finished(&answer) {
            let next = answer["next"].clone();
            assert!(!next.is_null() && std::time::Instant::now() < deadline, "{answer}");
            answer = self.call(next["tool"].as_str().unwrap(), next["arguments"].clone());
        }
        answer
    }

    /// Pages through a clipped row, and returns the text at this path.
    #[track_caller]
    fn read_whole(&mut self, row: &Value, at: &str) -> String {
        let mut text = String::new();
        let mut arguments = json!({"cursor": row["cursor"]});
        while !arguments.is_null() {
            let page = self.call("fleet_more", arguments);
            let parts = page["results"][0]["result"]["parts"].as_array().unwrap().iter();
            text.extend(
                parts.filter(|part| part["at"] == at).map(|part| part["value"].as_str().unwrap()),
            );
            arguments = page["more"]["arguments"].clone();
        }
        text
    }

    #[track_caller]
    fn send(&mut self, name: &str, arguments: Value) -> Value {
        let call = json!({"name": name, "arguments": arguments});
        self.client.send(format!("{call}\n")).event(|_| true)
    }
}

/// A server after the handshake, whose client sends only the messages that the test gives it.
fn raw_client(fleet: &TestFleet) -> RpcClient {
    let mut server = RpcClient::start(fleet.command().args(["mcp", "serve"]));
    let client = json!({"name": "test", "version": "0"});
    let hello = json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client});
    server.call("initialize", hello);
    server.send(json!({"jsonrpc": "2.0", "method": "notifications/initialized"}));
    server
}

/// Gives `host1` a `connect` command that creates `~/waiting` and stalls while `~/blocked` exists.
fn make_connect_blockable(fleet: &TestFleet) {
    let host = fleet.host("host1");
    let wait = r#"cd "${0%/*}"; while [ -e blocked ]; do : >waiting; sleep 0.05; done; exec "$@""#;
    let wrapper = host.script("wrapper", wait).display().to_string();
    fleet.configure(&format!(
        "hosts.host1.connect = {:?}",
        [vec![wrapper], host.connect()].concat()
    ));
}

/// One field of each result, by its JSON pointer.
fn column(answer: &Value, pointer: &str) -> Vec<Value> {
    let rows = answer["results"].as_array().unwrap().iter();
    rows.map(|row| row.pointer(pointer).cloned().unwrap_or_default()).collect()
}

fn has_note(answer: &Value, phrase: &str) -> bool {
    answer["notes"].to_string().contains(phrase)
}

fn needs_input(answer: &Value) -> bool {
    column(answer, "/status").iter().all(|status| status == "needs_input")
}
