//! A JSON-RPC client over a program's stdio, for speaking to an app-server or a toybox directly.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::TestHost;
use crate::run::RunningCommand;

pub struct RpcClient {
    pub process: RunningCommand,
    /// The messages that have been received but not yet returned to the test.
    pub unread: Vec<Value>,
    last_id: u64,
}

impl RpcClient {
    pub fn start(command: &mut Command) -> Self {
        Self { process: RunningCommand::start(command), unread: Vec::new(), last_id: 0 }
    }

    /// The host's own Codex, started in `folder` and ready for calls.
    pub fn app_server(host: &TestHost, folder: impl AsRef<Path>) -> Self {
        let mut codex = Self::start(host.command("codex").arg("app-server").current_dir(folder));
        codex.call("initialize", json!({"clientInfo": {"name": "test", "version": "0"}}));
        codex.send(json!({"method": "initialized"}));
        codex
    }

    /// The result of a call that must succeed.
    #[track_caller]
    pub fn call(&mut self, method: &str, params: Value) -> Value {
        match self.try_call(method, params) {
            Ok(result) => result,
            Err(error) => panic!("{method} failed: {error}"),
        }
    }

    /// The reply's `result`, or its `error`.
    #[track_caller]
    pub fn try_call(&mut self, method: &str, params: Value) -> Result<Value, Value> {
        let id = self.request(method, params);
        self.reply(id)
    }

    /// Sends a call without waiting, and gives its id.
    pub fn request(&mut self, method: &str, params: Value) -> u64 {
        self.last_id += 1;
        self.send(
            json!({"jsonrpc": "2.0", "id": self.last_id, "method": method, "params": params}),
        );
        self.last_id
    }

    #[track_caller]
    pub fn reply(&mut self, id: u64) -> Result<Value, Value> {
        let mut reply = self.take(|message| message["id"] == id && message["method"].is_null());
        reply.get_mut("error").map(Value::take).map_or_else(|| Ok(reply["result"].take()), Err)
    }

    pub fn send(&mut self, message: Value) {
        self.process.send(format!("{message}\n"));
    }

    /// The app-server's next notification or request with this method, whether direct or wrapped by a toybox.
    #[track_caller]
    pub fn next(&mut self, method: &str) -> Value {
        let inner = |message: &Value| message["params"]["message"]["method"] == method;
        let mut message = self.take(|message| message["method"] == method || inner(message));
        if inner(&message) { message["params"]["message"].take() } else { message }
    }

    #[track_caller]
    fn take(&mut self, wanted: impl Fn(&Value) -> bool) -> Value {
        if let Some(index) = self.unread.iter().position(&wanted) {
            return self.unread.remove(index);
        }
        loop {
            match self.process.event(|_| true) {
                message if wanted(&message) => return message,
                message => self.unread.push(message),
            }
        }
    }
}
