//! The routes of codex-toys' proxy, for the only host or under `/hosts/:host`.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};

use super::api::{Body, Refusal, Reply};
use super::hub::Hub;
use crate::fleet::CALL_TIMEOUT;
use crate::protocol::{Code, Fault, ToyboxKind};
use crate::session::{Session, typed};

#[derive(Deserialize)]
struct Target {
    host: Option<String>,
    #[serde(default)]
    method: String,
}

#[derive(Deserialize)]
struct Call {
    method: String,
    #[serde(default)]
    params: Value,
}

pub fn routes(allow_rpc: bool) -> Router<Arc<Hub>> {
    let closed = async || {
        Refusal::new(
            StatusCode::FORBIDDEN,
            "this route is full access to a host, and needs --allow-rpc",
        )
        .hint("start the server with `codex-fleet proxy serve --allow-rpc`")
    };
    let gated = |open| if allow_rpc { open } else { post(closed) };
    let routes = Router::new()
        .route("/status", get(status))
        .route("/schema", get(schema))
        .route("/rpc", gated(post(rpc)))
        .route("/app/{*method}", gated(post(app)))
        .route("/workspace/{*method}", gated(post(workspace)));
    routes.clone().nest("/hosts/{host}", routes)
}

async fn status(State(hub): State<Arc<Hub>>, Path(target): Path<Target>) -> Reply {
    on_host(&hub, &target, async |session| {
        let toybox = session.call::<Value>("toybox.status", json!({})).await.ok();
        let greeting = session.greeting();
        let capabilities = match session.kind() {
            ToyboxKind::None => &json!({"appPassThrough": true, "toyboxMethods": []}),
            _ => &greeting["capabilities"],
        };
        Ok(json!({"ok": true, "serverInfo": greeting["serverInfo"], "capabilities": capabilities, "toybox": toybox}))
    })
    .await
}

async fn schema(State(hub): State<Arc<Hub>>, Path(target): Path<Target>) -> Reply {
    on_host(&hub, &target, async |session| session.call("toybox.initialize", json!({})).await).await
}

async fn rpc(
    State(hub): State<Arc<Hub>>,
    Path(target): Path<Target>,
    Body(call): Body<Call>,
) -> Reply {
    on_host(&hub, &target, async |session| match (session.kind(), call.method.as_str()) {
        // codex-toys' browser client reaches Codex this way too.
        (ToyboxKind::None, "app.call") => {
            let inner: Call = typed("app.call", call.params)?;
            session.app(&inner.method, inner.params).await
        }
        _ => session.call(&call.method, call.params).await,
    })
    .await
}

async fn app(
    State(hub): State<Arc<Hub>>,
    Path(target): Path<Target>,
    Body(params): Body<Value>,
) -> Reply {
    on_host(&hub, &target, async |session| session.app(&target.method, params).await).await
}

async fn workspace(
    State(hub): State<Arc<Hub>>,
    Path(target): Path<Target>,
    Body(params): Body<Value>,
) -> Reply {
    on_host(&hub, &target, async |session| session.call(&target.method, params).await).await
}

/// The session stays between requests, since Codex keeps its threads in it.
async fn on_host(
    hub: &Hub,
    target: &Target,
    work: impl AsyncFnOnce(Session) -> Result<Value, Fault>,
) -> Reply {
    let site = hub.site(hub.host(target.host.as_deref())?);
    let limit = hub.service.jobs().fleet.limits.timeout_or(CALL_TIMEOUT).unwrap_or(Duration::MAX);
    let reply = crate::clock::timeout(limit, async { work(site.session().await?).await }).await;
    let late = |_| {
        let message =
            format!("no reply after {}; the call may go on", crate::text::duration(limit));
        Fault::new(Code::TimedOut, message).hint("--timeout sets the limit; 0 lifts it")
    };
    Ok(Json(reply.map_err(late)??))
}
