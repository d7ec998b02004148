//! Typed calls to a toybox or to Codex, and Codex's notifications and requests in return. A toybox
//! wraps Codex's messages and a bare app-server does not; callers see no difference.

use std::fmt::Display;
use std::sync::{Arc, OnceLock};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::assumed::toybox_changed;
use super::dialect::{self, ToyboxDialect};
use super::launch::app_server_args;
use super::peer::{RpcPeer, parse_reply};
use super::report::LaunchFacts;
use crate::protocol::ToyboxMethod::{
    self, AppCall, AppNotify, AppRespond, AppRespondError, ToyboxInitialize,
};
use crate::protocol::rpc::{self, CallParams, RpcMessage};
use crate::protocol::runner::ToyboxFeature;
use crate::protocol::{Fault, FaultCode, LaunchSettings, PROTOCOL, ToyboxKind, TurnSpec, hint};
use crate::text::{quote_all, quote_path};

/// An initialized toybox or bare app-server. The process ends when the last clone is dropped.
#[derive(Clone)]
pub struct RpcSession(Arc<SessionState>);

struct SessionState {
    peer: RpcPeer,
    facts: LaunchFacts,
    kind: ToyboxKind,
    dialect: ToyboxDialect,
    initialize_reply: OnceLock<Value>,
    /// For a session that was only assumed to exist: whether it does, once that is known.
    verdict: Option<Arc<OnceLock<bool>>>,
}

/// Sends calls to Codex in a session that may not have finished its handshake, and returns the futures
/// of their replies.
pub type FirstCalls<'a, T> = dyn Fn(&RpcSession) -> T + Sync + 'a;

impl RpcSession {
    pub fn kind(&self) -> ToyboxKind {
        self.0.kind
    }

    pub fn facts(&self) -> &LaunchFacts {
        &self.0.facts
    }

    /// The reply to `toybox.initialize`, or without a toybox to Codex's `initialize`.
    pub fn initialize_reply(&self) -> &Value {
        self.0.initialize_reply.get().expect("the handshake has finished")
    }

    /// The toybox's version, for display. For codex-toys it is a range of releases.
    pub fn toybox_version(&self) -> Option<&str> {
        match self.kind() {
            ToyboxKind::Builtin => self.initialize_reply()["serverInfo"]["version"].as_str(),
            ToyboxKind::CodexToys => Some(self.0.dialect.release()),
            ToyboxKind::None => None,
        }
    }

    /// Whether the toybox advertises `method`, under its old or its new name.
    pub fn offers(&self, method: impl AsRef<str>) -> bool {
        self.0.dialect.translate(method.as_ref()).is_some()
    }

    /// The toybox's own name for `method`, for a call that is not sent through [`Self::call`].
    pub fn wire_name(&self, method: impl AsRef<str>) -> String {
        self.0.dialect.translate(method.as_ref()).unwrap_or_else(|| method.as_ref().to_owned())
    }

    /// The folder in the workspace's `.codex` where the toybox keeps its state.
    pub fn state_folder(&self) -> &'static str {
        self.0.dialect.state_folder()
    }

    /// The folder of the deferred queue, relative to the workspace's `.codex`.
    pub fn queue_folder(&self, mode: impl Display) -> String {
        self.0.dialect.queue_folder(mode)
    }

    /// False for codex-toys 0.139, which drops the `effort` of a deferred turn.
    pub fn keeps_deferred_effort(&self) -> bool {
        self.kind() == ToyboxKind::Builtin || self.0.dialect.is_workbench()
    }

    /// The shell command that starts another toybox like this one.
    pub fn serve_command(&self, launch: &LaunchSettings) -> String {
        let LaunchFacts { toybox, cwd, .. } = self.facts();
        let subcommand = dialect::subcommand(self.0.dialect.has_runtime_subcommand());
        let words = [toybox, subcommand, "serve", "--cwd", cwd, "--timeout-ms", "2147483647"];
        let codex = quote_path(launch.codex_command.as_deref().unwrap_or("codex"));
        let args = app_server_args(&launch.codex_args).into_iter();
        let args = quote_all(args.map(|arg| format!("--codex-arg={arg}")));
        format!("{} --codex-command {codex} {args}", quote_all(words))
    }

    /// Whether this is a built-in toybox that advertises the feature.
    pub fn has_feature(&self, feature: ToyboxFeature) -> bool {
        let features = self.initialize_reply()["capabilities"]["features"].as_array();
        features.is_some_and(|features| features.contains(&json!(feature)))
    }

    /// Fails, with a hint to upgrade, if the turn needs a feature that this built-in toybox lacks.
    pub fn require_features(&self, spec: &TurnSpec) -> Result<(), Fault> {
        let mut required = ToyboxFeature::required_by(spec);
        let Some((_, need)) = required.find(|(feature, _)| !self.has_feature(*feature)) else {
            return Ok(());
        };
        let message = format!("the host's toybox is too old for {need}");
        let hint = hint!["run ", Install, " on these hosts; running turns are not disturbed"];
        Err(Fault::new(FaultCode::Unsupported, message).hint(hint))
    }

    /// Fails, with a hint, unless the toybox advertises `method` under its old or its new name.
    pub fn require(&self, method: impl AsRef<str>) -> Result<(), Fault> {
        let method = method.as_ref();
        if self.offers(method) {
            return Ok(());
        }
        let message = match self.toybox_version() {
            Some(version) => format!("the toybox ({} {version}) has no {method}", self.kind()),
            None => format!("this host has no toybox to serve {method}"),
        };
        let hint = if self.kind() == ToyboxKind::Builtin {
            hint![WorkspaceMethods, " lists what it has, and ", Install, " brings it up to date"]
        } else {
            hint!["run ", Install, " on these hosts for the built-in toybox"]
        };
        Err(Fault::new(FaultCode::Unsupported, message).hint(hint))
    }

    /// Calls the toybox. `method` may be any name that codex-toys has had for it.
    pub async fn call<T: DeserializeOwned>(
        &self,
        method: impl AsRef<str>,
        params: impl Serialize,
    ) -> Result<T, Fault> {
        let params = CallParams::of(params);
        self.call_with(method, params).await
    }

    /// As [`Self::call`], with params that other calls may share.
    pub async fn call_with<T: DeserializeOwned>(
        &self,
        method: impl AsRef<str>,
        params: CallParams,
    ) -> Result<T, Fault> {
        let method = method.as_ref();
        // Every toybox serves these methods without advertising them.
        let is_implied = method == ToyboxInitialize.as_ref() || method.starts_with("app.");
        if self.kind() == ToyboxKind::None || !is_implied {
            self.require(method)?;
        }
        self.0
            .peer
            .call_with(&self.wire_name(method), params)
            .await
            .map_err(|fault| self.explain(fault))
    }

    /// Calls Codex. The call is sent at once, even if the future is never awaited.
    pub fn call_app(
        &self,
        method: &str,
        params: Value,
    ) -> impl Future<Output = Result<Value, Fault>> + use<> {
        self.call_app_with(method, CallParams::of(params))
    }

    /// As [`Self::call_app`], with params that other calls may share.
    pub fn call_app_with<T: DeserializeOwned>(
        &self,
        method: &str,
        params: CallParams,
    ) -> impl Future<Output = Result<T, Fault>> + use<T> {
        if self.kind() == ToyboxKind::None {
            return self.0.peer.call_with(method, params);
        }
        let wrapped = CallParams::of(json!({"method": method})).with("params", Some(params));
        self.0.peer.call_with(AppCall.as_ref(), wrapped)
    }

    pub fn notify_app(&self, method: &str, params: Value) {
        match self.kind() {
            ToyboxKind::None => self.0.peer.send(rpc::request(None, method, params)),
            _ => self.send_to_toybox(AppNotify, json!({"method": method, "params": params})),
        }
    }

    /// Answers a call from Codex.
    pub fn respond(&self, id: Value, answer: Result<Value, rpc::RpcError>) {
        match (self.kind(), answer) {
            (ToyboxKind::None, answer) => self.0.peer.send(rpc::reply(id, answer)),
            (_, Ok(result)) => self.send_to_toybox(AppRespond, json!({"id": id, "result": result})),
            (_, Err(rpc::RpcError { code, message, .. })) => {
                let params = json!({"id": id, "code": code, "message": message});
                self.send_to_toybox(AppRespondError, params);
            }
        }
    }

    fn send_to_toybox(&self, method: ToyboxMethod, params: Value) {
        drop(self.0.peer.call::<Value>(method.as_ref(), params));
    }

    /// Subscribes to Codex's notifications and requests. Keep reading: replies queue behind them.
    pub fn listen(&self) -> CodexListener {
        CodexListener { messages: self.0.peer.listen(), session: self.clone() }
    }

    /// The last 64 KiB of the process's stderr. More can arrive until the process has ended.
    pub fn stderr(&self) -> String {
        self.0.peer.stderr()
    }

    pub fn is_ended(&self) -> bool {
        self.0.peer.closing.is_cancelled()
    }

    /// Whether this is a live built-in toybox that has been asked about nothing but runners.
    pub(super) fn has_only_served_runners(&self) -> bool {
        self.kind() == ToyboxKind::Builtin && !self.is_ended() && !self.0.peer.has_other_calls()
    }

    /// Tells the process to end, even if clones of the session remain.
    pub fn close(&self) {
        self.0.peer.closing.cancel();
    }

    /// Does the handshake. A bare app-server is asked not to send the `muted` notifications.
    pub(super) async fn initialize<T>(
        peer: RpcPeer,
        facts: LaunchFacts,
        muted: &[&str],
        first_calls: &FirstCalls<'_, T>,
    ) -> Result<(Self, T), Fault> {
        let client = json!({"name": "codex-fleet", "version": env!("CARGO_PKG_VERSION")});
        if facts.kind == Some(ToyboxKind::None) {
            let capabilities = json!({"experimentalApi": true, "optOutNotificationMethods": muted});
            let params = json!({"clientInfo": client, "capabilities": capabilities});
            let reply = peer.call::<Value>("initialize", params);
            peer.send(rpc::request(None, "initialized", Value::Null));
            let dialect = ToyboxDialect::default();
            let initialize_reply = OnceLock::new();
            let state = SessionState {
                peer,
                facts,
                kind: ToyboxKind::None,
                dialect,
                initialize_reply,
                verdict: None,
            };
            let session = Self(Arc::new(state));
            let replies = first_calls(&session);
            let reply = reply.await?;
            let _ = session.0.initialize_reply.set(reply);
            return Ok((session, replies));
        }
        let params = json!({"clientInfo": client, "capabilities": {"appPassThrough": true}});
        // Every toybox begins with the event `connected`, and the built-in one adds its reply to that.
        let connected = peer.take_first_notification();
        let greeting = async { connected.await.ok()?.params.get_mut("greeting").map(Value::take) };
        let initialize_reply = tokio::select! {
            Some(greeting) = greeting => greeting,
            reply = peer.call::<Value>(ToyboxInitialize.as_ref(), params) => reply?,
        };
        let session = Self::greeted(peer, facts, initialize_reply, None)?;
        let replies = first_calls(&session);
        Ok((session, replies))
    }

    /// A session with a toybox whose reply to `toybox.initialize` is known.
    pub(super) fn greeted(
        peer: RpcPeer,
        facts: LaunchFacts,
        initialize_reply: Value,
        verdict: Option<Arc<OnceLock<bool>>>,
    ) -> Result<Self, Fault> {
        let methods = initialize_reply["capabilities"]["toyboxMethods"].clone();
        let dialect = ToyboxDialect(parse_reply(ToyboxInitialize.as_ref(), methods)?);
        let server = &initialize_reply["serverInfo"];
        let builtin = server["name"] == "codex-fleet";
        if builtin && server["protocol"] != PROTOCOL {
            let version = server["version"].as_str().unwrap_or("?");
            return Err(Fault::protocol_mismatch("the host has", version, &server["protocol"])
                .hint(hint!["run ", Install, " on these hosts, from the newer of the two"]));
        }
        let kind = if builtin { ToyboxKind::Builtin } else { ToyboxKind::CodexToys };
        let initialize_reply = initialize_reply.into();
        Ok(Self(Arc::new(SessionState { peer, facts, kind, dialect, initialize_reply, verdict })))
    }

    /// The fault to give for a failed call, which says so if the toybox was never started.
    fn explain(&self, fault: Fault) -> Fault {
        let is_refuted =
            self.0.verdict.as_ref().is_some_and(|verdict| verdict.get() == Some(&false));
        if is_refuted { toybox_changed() } else { fault }
    }
}

/// Yields Codex's notifications and requests, without the wrapping that a toybox adds.
pub struct CodexListener {
    messages: mpsc::Receiver<Box<RpcMessage>>,
    session: RpcSession,
}

impl CodexListener {
    /// Fails once Codex or the session has ended. Safe to cancel.
    pub async fn next(&mut self) -> Result<RpcMessage, Fault> {
        while let Some(mut message) = self.messages.recv().await {
            match (self.session.kind(), message.method.as_deref()) {
                (ToyboxKind::None, _) => return Ok(*message),
                (_, Some("app.notification" | "app.request")) => {
                    let inner = message.params.get_mut("message").map(Value::take);
                    if let Some(Ok(inner)) = inner.map(RpcMessage::deserialize) {
                        return Ok(inner);
                    }
                }
                (_, Some("toybox.event" | "runtime.event"))
                    if message.params["event"]["type"] == "appServer.closed" =>
                {
                    return Err(Fault::new(FaultCode::ProcessEnded, "codex app-server ended"));
                }
                _ => {}
            }
        }
        let replaced = || Fault::new(FaultCode::Internal, "a second listener replaced this one");
        Err(self.session.0.peer.end_fault().unwrap_or_else(replaced))
    }
}
