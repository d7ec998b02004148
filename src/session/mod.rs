//! Typed calls, notifications and server requests, the same over every transport and toybox.
//! Dialects end here.

mod command_shell;
mod dialect;
mod launch;
mod marker;
mod peer;
mod script;
mod shell;
mod site;

use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::mpsc;

pub use self::command_shell::{CommandOutput, CommandShell};
pub use self::launch::{
    Folder, TURN_VARIABLE, codex_args, leave_turn, mark_functions, minify, turn_mark,
};
pub use self::marker::Facts;
use self::peer::Peer;
pub use self::script::{
    InputStream, OUTPUT_LIMIT, Output, OutputChunk, OutputStream, Script, output_too_large,
};
pub use self::site::{Dialer, Site};
use crate::protocol::rpc::{self, Message};
use crate::protocol::runner::Feature;
use crate::protocol::{Code, Fault, PROTOCOL, ToyboxKind, TurnSpec};

/// A toybox or a bare app-server, initialized. It ends when the last clone is dropped.
#[derive(Clone)]
pub struct Session(Arc<Inner>);

struct Inner {
    peer: Peer,
    facts: Facts,
    kind: ToyboxKind,
    methods: Vec<String>,
    greeting: Value,
}

impl Session {
    pub fn kind(&self) -> ToyboxKind {
        self.0.kind
    }

    pub fn facts(&self) -> &Facts {
        &self.0.facts
    }

    /// The reply to `toybox.initialize`, or without a toybox to Codex's `initialize`.
    pub fn greeting(&self) -> &Value {
        &self.0.greeting
    }

    pub fn methods(&self) -> &[String] {
        &self.0.methods
    }

    /// The toybox's version, as closely as it can be told.
    pub fn toybox_version(&self) -> Option<&str> {
        match self.kind() {
            ToyboxKind::Builtin => self.greeting()["serverInfo"]["version"].as_str(),
            ToyboxKind::CodexToys => Some(dialect::release(self.methods())),
            ToyboxKind::None => None,
        }
    }

    /// Whether this is a built-in toybox that advertises the feature.
    pub fn has_feature(&self, feature: Feature) -> bool {
        let features = self.greeting()["capabilities"]["features"].as_array();
        features.is_some_and(|features| features.contains(&json!(feature)))
    }

    /// Refuses, with the cure, a turn that this built-in toybox would not run as it is asked.
    pub fn require_features(&self, spec: &TurnSpec) -> Result<(), Fault> {
        match Feature::required_by(spec).find(|(feature, _)| !self.has_feature(*feature)) {
            None => Ok(()),
            Some((_, need)) => Err(Fault::new(
                Code::Unsupported,
                format!("the host's toybox is too old for {need}"),
            )
            .hint("run `codex-fleet install` on these hosts; running turns are not disturbed")),
        }
    }

    /// Refuses, with the cure, unless the toybox offers `method` under some name.
    pub fn require(&self, method: &str) -> Result<(), Fault> {
        if dialect::translate(method, self.methods()).is_some() {
            return Ok(());
        }
        let message = match self.toybox_version() {
            Some(version) => format!("the toybox ({} {version}) has no {method}", self.kind()),
            None => format!("this host has no toybox to serve {method}"),
        };
        let scripted = ["functions.", "automation.", "workflow."];
        let hint = if scripted.iter().any(|family| method.starts_with(family)) {
            "workspace scripts need codex-toys on the host, and `toybox = \"codex-toys\"`"
        } else if self.kind() == ToyboxKind::Builtin {
            "`codex-fleet workspace methods` lists what it has, and `codex-fleet install` brings it up to date"
        } else {
            "run `codex-fleet install` on these hosts for the built-in toybox"
        };
        Err(Fault::new(Code::Unsupported, message).hint(hint))
    }

    /// Calls the toybox, by any name that codex-toys has had for the method.
    pub async fn call<T: DeserializeOwned>(
        &self,
        method: &str,
        params: impl Serialize,
    ) -> Result<T, Fault> {
        let name = match dialect::translate(method, self.methods()) {
            Some(name) => name,
            // Every toybox has these without listing them.
            None if self.kind() != ToyboxKind::None && is_basic(method) => method.into(),
            None => return Err(self.require(method).expect_err("it has no translation")),
        };
        self.0.peer.call(&name, json!(params)).await
    }

    /// Calls Codex. The request is sent at once, whether or not the reply is awaited.
    pub fn app(
        &self,
        method: &str,
        params: Value,
    ) -> impl Future<Output = Result<Value, Fault>> + use<> {
        match self.kind() {
            ToyboxKind::None => self.0.peer.call(method, params),
            _ => self.0.peer.call("app.call", json!({"method": method, "params": params})),
        }
    }

    pub fn notify_app(&self, method: &str, params: Value) {
        match self.kind() {
            ToyboxKind::None => self.0.peer.send(rpc::request(None, method, params)),
            _ => drop(
                self.0
                    .peer
                    .call::<Value>("app.notify", json!({"method": method, "params": params})),
            ),
        }
    }

    /// Answers a request from Codex.
    pub fn respond(&self, id: Value, answer: Result<Value, rpc::Error>) {
        let peer = &self.0.peer;
        match (self.kind(), answer) {
            (ToyboxKind::None, answer) => peer.send(rpc::reply(id, answer)),
            (_, Ok(result)) => {
                drop(peer.call::<Value>("app.respond", json!({"id": id, "result": result})))
            }
            (_, Err(rpc::Error { code, message, .. })) => {
                let params = json!({"id": id, "code": code, "message": message});
                drop(peer.call::<Value>("app.respondError", params));
            }
        }
    }

    /// Codex's notifications and requests from now on. Keep taking them: replies wait behind them.
    pub fn listen(&self) -> Listener {
        Listener { messages: self.0.peer.listen(), session: self.clone() }
    }

    /// The end of what the process has written to stderr. It is whole only once the process has ended.
    pub fn stderr(&self) -> String {
        self.0.peer.stderr()
    }

    pub fn is_ended(&self) -> bool {
        self.0.peer.is_closing()
    }

    /// Tells the process to end, though clones remain.
    pub fn close(&self) {
        self.0.peer.close();
    }

    async fn initialize(peer: Peer, facts: Facts, quiet: &[&str]) -> Result<Self, Fault> {
        let client = json!({"name": "codex-fleet", "version": env!("CARGO_PKG_VERSION")});
        if facts.kind == Some(ToyboxKind::None) {
            let wishes = json!({"experimentalApi": true, "optOutNotificationMethods": quiet});
            let params = json!({"clientInfo": client, "capabilities": wishes});
            let greeting = peer.call("initialize", params).await?;
            peer.send(rpc::request(None, "initialized", Value::Null));
            let (kind, methods) = (ToyboxKind::None, Vec::new());
            return Ok(Self(Arc::new(Inner { peer, facts, kind, methods, greeting })));
        }
        let params = json!({"clientInfo": client, "capabilities": {"appPassThrough": true}});
        let greeting: Value = peer.call("toybox.initialize", params).await?;
        let methods =
            typed("toybox.initialize", greeting["capabilities"]["toyboxMethods"].clone())?;
        let server = &greeting["serverInfo"];
        let builtin = server["name"] == "codex-fleet";
        if builtin && server["protocol"] != PROTOCOL {
            let version = server["version"].as_str().unwrap_or("?");
            return Err(Fault::protocol_mismatch("the host has", version, &server["protocol"])
                .hint("run `codex-fleet install` on these hosts, from the newer of the two"));
        }
        let kind = if builtin { ToyboxKind::Builtin } else { ToyboxKind::CodexToys };
        Ok(Self(Arc::new(Inner { peer, facts, kind, methods, greeting })))
    }
}

/// What Codex sends unasked, out of any toybox's wrapping.
pub struct Listener {
    messages: mpsc::Receiver<Message>,
    session: Session,
}

impl Listener {
    /// Fails once Codex or the session has ended. Safe to cancel.
    pub async fn next(&mut self) -> Result<Message, Fault> {
        while let Some(mut message) = self.messages.recv().await {
            match (self.session.kind(), message.method.as_deref()) {
                (ToyboxKind::None, _) => return Ok(message),
                (_, Some("app.notification" | "app.request")) => {
                    let inner = message.params.get_mut("message").map(Value::take);
                    if let Some(Ok(inner)) = inner.map(Message::deserialize) {
                        return Ok(inner);
                    }
                }
                (_, Some("toybox.event" | "runtime.event"))
                    if message.params["event"]["type"] == "appServer.closed" =>
                {
                    return Err(Fault::new(Code::ProcessEnded, "codex app-server ended"));
                }
                _ => {}
            }
        }
        let replaced = || Fault::new(Code::Internal, "a session had two listeners");
        Err(self.session.0.peer.ended().unwrap_or_else(replaced))
    }
}

fn is_basic(method: &str) -> bool {
    method == "toybox.initialize" || method.starts_with("app.")
}

/// A reply as the type that `method` should give.
pub fn typed<T: DeserializeOwned>(method: &str, reply: Value) -> Result<T, Fault> {
    serde_json::from_value(reply).map_err(|error| not_understood(method, &error))
}

/// As [`typed`], from the `result` of a message.
pub fn read_result<T: DeserializeOwned>(
    method: &str,
    result: Option<rpc::Raw>,
) -> Result<T, Fault> {
    serde_json::from_str(result.as_ref().map_or("null", |raw| raw.get()))
        .map_err(|error| not_understood(method, &error))
}

fn not_understood(method: &str, error: &serde_json::Error) -> Fault {
    Fault::new(Code::BadReply, format!("the reply to {method} is not understood: {error}"))
}
