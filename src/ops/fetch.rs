//! `fetch`: all facts about a host, with its toybox described as codex-toys describes it.

use serde::Serialize;
use serde_json::Value;

use super::facts::{FactScope, HostFacts, gather};
use crate::protocol::{Fault, Outcome, ToyboxKind};
use crate::session::{HostConnection, RpcSession};
use crate::transport::HostRoute;

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FetchedHost {
    #[serde(flatten)]
    pub facts: HostFacts,
    toybox_url: &'static str,
    toybox: ToyboxSummary,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Serialize)]
pub struct ToyboxSummary {
    kind: Option<ToyboxKind>,
    transport: &'static str,
    /// `connected` or `unavailable`.
    status: &'static str,
    url: &'static str,
    /// The name and version that the toybox gives itself.
    server: Option<Value>,
    capabilities: Option<ToyboxCapabilities>,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
struct ToyboxCapabilities {
    toybox_methods: usize,
}

impl ToyboxSummary {
    pub fn new(connection: &HostConnection, session: Option<&RpcSession>) -> Self {
        let (transport, url) = match connection.route() {
            HostRoute::Local => ("local", "toybox://local"),
            HostRoute::Command(_) => ("connect", "connect://toybox"),
            _ => ("ssh", "ssh://toybox"),
        };
        let greeting = session.map(RpcSession::initialize_reply);
        let methods = greeting.and_then(|it| it["capabilities"]["toyboxMethods"].as_array());
        Self {
            kind: session.map(RpcSession::kind),
            transport,
            status: if session.is_some() { "connected" } else { "unavailable" },
            url,
            server: greeting.and_then(|greeting| greeting.get("serverInfo")).cloned(),
            capabilities: methods.map(|all| ToyboxCapabilities { toybox_methods: all.len() }),
        }
    }
}

/// Why a toybox does not start is left to `preflight`.
pub async fn fetch(connection: &HostConnection) -> Result<Outcome<FetchedHost>, Fault> {
    let mut facts = gather(connection, FactScope::All).await?;
    let session = match facts.toybox {
        Some(ToyboxKind::None) => None,
        _ => connection.shared_session().await.ok(),
    };
    let mut toybox = ToyboxSummary::new(connection, session.as_ref());
    toybox.kind = toybox.kind.or(facts.toybox);
    facts.toybox = toybox.kind;
    facts.toybox_version = session.and_then(|session| session.toybox_version().map(str::to_owned));
    Ok(Outcome::ok(FetchedHost { facts, toybox_url: toybox.url, toybox }))
}
