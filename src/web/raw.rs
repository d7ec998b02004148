//! The routes of codex-toys' proxy, which pass calls straight to a toybox or Codex. Each is served
//! under `/hosts/:host`, and at the top for a server with one host.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::Path;
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};

use super::api::{ApiError, ApiResult, JsonBody};
use super::state::{SharedState, WebState};
use crate::fleet::CALL_TIMEOUT;
use crate::protocol::ToyboxMethod::{AppCall, ToyboxInitialize, ToyboxStatus};
use crate::protocol::rpc::CallParams;
use crate::protocol::{Fault, FaultCode, JsonText, ToyboxKind};
use crate::session::RpcSession;
use crate::text::format_duration;

#[derive(Deserialize)]
struct RawPath {
    host: Option<String>,
    #[serde(default)]
    method: String,
}

#[derive(Deserialize)]
struct RawCall {
    method: String,
    #[serde(default)]
    params: JsonText,
}

pub fn routes(allow_rpc: bool) -> Router<Arc<WebState>> {
    let closed = async || {
        let message = "this route is full access to a host, and needs --allow-rpc";
        let hint = "start the server with `codex-fleet proxy serve --allow-rpc`";
        ApiError::new(StatusCode::FORBIDDEN, message).hint(hint)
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

async fn status(state: SharedState, path: Path<RawPath>) -> ApiResult {
    with_session(&state, &path, async |session| {
        let toybox = session.call::<Value>(ToyboxStatus, json!({})).await.ok();
        let greeting = session.initialize_reply();
        let capabilities = match session.kind() {
            ToyboxKind::None => &json!({"appPassThrough": true, "toyboxMethods": []}),
            _ => &greeting["capabilities"],
        };
        Ok(json!({"ok": true, "serverInfo": greeting["serverInfo"], "capabilities": capabilities, "toybox": toybox}))
    })
    .await
}

async fn schema(state: SharedState, path: Path<RawPath>) -> ApiResult {
    with_session(&state, &path, async |session| session.call(ToyboxInitialize, json!({})).await)
        .await
}

async fn rpc(state: SharedState, path: Path<RawPath>, body: JsonBody<RawCall>) -> ApiResult {
    let JsonBody(call) = body;
    with_session(&state, &path, async |session| match (session.kind(), call.method.as_str()) {
        // codex-toys' browser client reaches Codex this way too.
        (ToyboxKind::None, method) if method == AppCall.as_ref() => {
            let invalid =
                |error| Fault::new(FaultCode::BadRequest, format!("invalid params: {error}"));
            let inner: RawCall = call.params.parse().map_err(invalid)?;
            session.call_app_with(&inner.method, (&inner.params).into()).await
        }
        _ => session.call_with(&call.method, (&call.params).into()).await,
    })
    .await
}

async fn app(state: SharedState, path: Path<RawPath>, body: JsonBody<JsonText>) -> ApiResult {
    let params = CallParams::from(&body.0);
    with_session(&state, &path, async |session| session.call_app_with(&path.method, params).await)
        .await
}

async fn workspace(state: SharedState, path: Path<RawPath>, body: JsonBody<JsonText>) -> ApiResult {
    let params = CallParams::from(&body.0);
    with_session(&state, &path, async |session| session.call_with(&path.method, params).await).await
}

/// The session stays open between requests, because it holds the threads that Codex has loaded.
async fn with_session(
    state: &WebState,
    path: &RawPath,
    work: impl AsyncFnOnce(RpcSession) -> Result<Value, Fault>,
) -> ApiResult {
    let connection = state.service.connection(state.host(path.host.as_deref())?);
    let limit = state.service.jobs.fleet.limits.timeout_or(CALL_TIMEOUT).unwrap_or(Duration::MAX);
    let call = async { work(connection.shared_session().await?).await };
    let timed_out = |_| {
        let message = format!("no reply after {}; the call may go on", format_duration(limit));
        Fault::new(FaultCode::TimedOut, message).hint("--timeout sets the limit; 0 lifts it")
    };
    Ok(Json(crate::clock::timeout(limit, call).await.map_err(timed_out)??))
}
