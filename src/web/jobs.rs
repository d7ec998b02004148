//! The routes that list, start, read, reply to and cancel jobs, and answer their approvals.

use std::collections::HashSet;
use std::sync::Arc;

use axum::extract::Path;
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};

use super::api::{ApiError, ApiResult, JsonBody, TurnEntry, results};
use super::state::{SharedState, WebState};
use crate::fleet::job::{DISPLAY_LIMIT, JobSelection, JobSpec, PatchDetail};
use crate::fleet::service::{JobState, entry_with_approval};
use crate::journal::TurnScope;
use crate::protocol::{ApprovalAnswer, RecordId, RequestId};

/// The most bytes of patches in one reply. The tasks get equal shares.
const DIFFS_LIMIT: usize = 64 << 20;

/// No field can widen a sandbox or run a command, and unknown fields are refused.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct StartBody {
    prompt: Arc<str>,
    hosts: Vec<String>,
    worktree: Option<bool>,
    request_id: Option<RequestId>,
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
struct CancelBody {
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
        .route("/jobs", get(list).post(start))
        .route("/jobs/{job}", get(show))
        .route("/jobs/{job}/diff", get(diff))
        .route("/jobs/{job}/reply", post(reply))
        .route("/jobs/{job}/answer", post(answer))
        .route("/jobs/{job}/cancel", post(cancel))
}

async fn list(state: SharedState) -> ApiResult {
    state.service.monitor.refresh_job_list().await?;
    Ok(Json(json!({"jobs": state.service.monitor.job_list().jobs})))
}

async fn start(state: SharedState, JsonBody(start): JsonBody<StartBody>) -> ApiResult {
    let mut job = JobSpec { request_id: start.request_id, ..JobSpec::of(start.prompt) };
    job.prefer_worktree(start.worktree);
    Ok(job_response(&state.service.start(job, &state.select_hosts(&start.hosts)?).await?))
}

async fn show(state: SharedState, Path(job): Path<String>) -> ApiResult {
    let mut selection = state.service.monitor.open(&job).await?;
    state.service.monitor.follow(&mut selection).await?;
    state.service.monitor.mark_shown(&selection, TurnScope::Current).await;
    let turns = selection.turns.iter().map(TurnEntry::of);
    Ok(Json(json!({"job": selection.job.id, "results": turns.collect::<Vec<_>>()})))
}

async fn diff(state: SharedState, Path(job): Path<String>) -> ApiResult {
    let selection = state.service.monitor.open(&job).await?;
    let patches = PatchDetail::ForDisplay(DISPLAY_LIMIT.min(DIFFS_LIMIT / selection.turns.len()));
    Ok(results(&state.service.jobs.diff(&selection, patches).await?))
}

async fn reply(state: SharedState, job: Path<String>, body: JsonBody<ReplyBody>) -> ApiResult {
    let JsonBody(ReplyBody { prompt, request_id, positions }) = body;
    let selection = open_tasks(&state, &job, positions).await?;
    Ok(job_response(&state.service.reply(selection, prompt, request_id).await?))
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

async fn cancel(state: SharedState, job: Path<String>, body: JsonBody<CancelBody>) -> ApiResult {
    let selection = open_tasks(&state, &job, body.0.positions).await?;
    Ok(results(&state.service.jobs.cancel(selection).await))
}

async fn open_tasks(
    state: &WebState,
    job: &str,
    positions: Option<HashSet<u32>>,
) -> Result<JobSelection, ApiError> {
    let mut selection = state.service.monitor.open(job).await?;
    if let Some(positions) = positions {
        selection.turns.retain(|turn| positions.contains(&turn.position));
    }
    if selection.turns.is_empty() {
        return Err(ApiError::new(StatusCode::NOT_FOUND, "the job has no task at these positions"));
    }
    Ok(selection)
}

fn job_response(job: &JobState) -> Json<Value> {
    let mut response = results(&job.report);
    response["endsWithServer"] = json!(job.hosts_without_runner());
    response
}
