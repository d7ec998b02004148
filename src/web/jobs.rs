//! The routes that list, read, reply to, steer, retry and cancel jobs, and answer their approvals.

use std::collections::HashSet;
use std::sync::Arc;

use axum::extract::{Path, Query};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::json;

use super::api::{ApiError, ApiResult, JsonBody, TurnEntry, job_response, results};
use super::inbox::inbox;
use super::start::{plan, start};
use super::state::{SharedState, WebState};
use crate::fleet::job::RetryMode;
use crate::fleet::service::entry_with_approval;
use crate::journal::{JobCursor, TurnScope};
use crate::protocol::{ApprovalAnswer, RecordId, RequestId};

/// With either field, the reply is one page of the whole journal.
#[derive(Deserialize)]
struct ListQuery {
    search: Option<String>,
    before: Option<JobCursor>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct ReplyBody {
    prompt: Arc<str>,
    request_id: Option<RequestId>,
    positions: Option<HashSet<u32>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TasksBody {
    positions: Option<HashSet<u32>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RetryBody {
    #[serde(default)]
    rerun: bool,
    positions: Option<HashSet<u32>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SteerBody {
    prompt: Arc<str>,
    positions: Option<HashSet<u32>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AnswerBody {
    answer: ApprovalAnswer,
    #[serde(rename = "requests")]
    approvals: HashSet<ShownApproval>,
}

/// Names one approval that the client showed. A turn never uses an approval number twice.
#[derive(PartialEq, Eq, Hash, Deserialize)]
struct ShownApproval {
    turn: RecordId,
    id: u64,
}

pub fn routes() -> Router<Arc<WebState>> {
    Router::new()
        .route("/inbox", get(list_needs))
        .route("/jobs", get(list).post(start))
        .route("/plan", post(plan))
        .route("/jobs/{job}", get(show))
        .route("/jobs/{job}/refusal", get(refusal))
        .route("/jobs/{job}/steer", post(steer))
        .route("/jobs/{job}/retry", post(retry))
        .route("/jobs/{job}/seen", post(mark_seen))
        .route("/jobs/{job}/reply", post(reply))
        .route("/jobs/{job}/answer", post(answer))
        .route("/jobs/{job}/cancel", post(cancel))
}

async fn list_needs(state: SharedState) -> ApiResult {
    state.service.monitor.refresh_job_list().await?;
    Ok(Json(json!({"inbox": inbox(&state.service.monitor.job_list().jobs)})))
}

async fn refusal(state: SharedState, Path(job): Path<String>) -> ApiResult {
    let selection = state.service.monitor.open(&job).await?;
    Ok(Json(json!({"refusal": state.service.refusal(&selection).await})))
}

async fn list(
    state: SharedState,
    Query(ListQuery { search, before }): Query<ListQuery>,
) -> ApiResult {
    if search.is_some() || before.is_some() {
        return Ok(Json(json!(state.service.search(&search.unwrap_or_default(), before).await?)));
    }
    state.service.monitor.refresh_job_list().await?;
    Ok(Json(json!({"jobs": state.service.monitor.job_list().jobs})))
}

async fn show(state: SharedState, Path(job): Path<String>) -> ApiResult {
    let mut selection = state.service.monitor.open(&job).await?;
    state.service.monitor.follow(&mut selection).await?;
    state.service.monitor.mark_shown(&selection, TurnScope::Current).await;
    let turns = selection.turns.iter().map(TurnEntry::of);
    Ok(Json(json!({"job": selection.job.id, "results": turns.collect::<Vec<_>>()})))
}

async fn reply(state: SharedState, job: Path<String>, body: JsonBody<ReplyBody>) -> ApiResult {
    let JsonBody(ReplyBody { prompt, request_id, positions }) = body;
    let selection = state.open_tasks(&job, positions).await?;
    Ok(job_response(&state.service.reply(selection, prompt, request_id).await?))
}

async fn steer(state: SharedState, job: Path<String>, body: JsonBody<SteerBody>) -> ApiResult {
    let JsonBody(SteerBody { prompt, positions }) = body;
    let selection = state.open_tasks(&job, positions).await?;
    Ok(results(&Box::pin(state.service.steer(selection, prompt)).await?))
}

/// Gives the answer only to the approvals that the body names and that still wait.
async fn answer(state: SharedState, job: Path<String>, body: JsonBody<AnswerBody>) -> ApiResult {
    let JsonBody(AnswerBody { answer, approvals }) = body;
    let mut selection = state.service.monitor.open(&job).await?;
    selection.turns.retain_mut(|turn| {
        // A client that names an approval has seen it, so count the approval as shown.
        turn.outcome = entry_with_approval(turn).outcome;
        let shown = |id| ShownApproval { turn: turn.plan.spec.id.clone(), id };
        turn.result().approval.is_some_and(|approval| approvals.contains(&shown(approval.number)))
    });
    if selection.turns.is_empty() {
        let message = "that approval no longer waits for an answer";
        return Err(ApiError::new(StatusCode::CONFLICT, message));
    }
    Ok(results(&state.service.jobs.answer(selection, answer).await?))
}

async fn cancel(state: SharedState, job: Path<String>, body: JsonBody<TasksBody>) -> ApiResult {
    let selection = state.open_tasks(&job, body.0.positions).await?;
    Ok(results(&state.service.jobs.cancel(selection).await))
}

async fn retry(state: SharedState, job: Path<String>, body: JsonBody<RetryBody>) -> ApiResult {
    let JsonBody(RetryBody { rerun, positions }) = body;
    let mode = if rerun { RetryMode::Rerun } else { RetryMode::Unsent };
    let selection = state.open_tasks(&job, positions).await?;
    Ok(job_response(&Box::pin(state.service.retry(selection, mode)).await?))
}

/// Takes results out of the inbox, as opening their job does.
async fn mark_seen(state: SharedState, job: Path<String>, body: JsonBody<TasksBody>) -> ApiResult {
    let selection = state.open_tasks(&job, body.0.positions).await?;
    state.service.monitor.mark_shown(&selection, TurnScope::All).await;
    Ok(Json(json!({"job": selection.job.id})))
}
