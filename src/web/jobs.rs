//! The routes about jobs.

use std::collections::HashSet;
use std::sync::Arc;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};

use super::api::{Body, Refusal, Reply, results};
use super::hub::Hub;
use crate::fleet::job::{DISPLAY_LIMIT, Order, Patches, View};
use crate::fleet::service::{Taken, entry, tied};
use crate::journal::Reach;
use crate::protocol::{Answer, Worktree, WorktreeWhen};

/// The most bytes of patches in one reply. The tasks get equal shares.
const DIFFS_LIMIT: usize = 64 << 20;

/// It has no field that could widen a sandbox or run a command, and refuses those it does not know.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Start {
    prompt: Arc<str>,
    hosts: Vec<String>,
    worktree: Option<bool>,
    request_id: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct FollowUp {
    prompt: Arc<str>,
    request_id: Option<String>,
    positions: Option<HashSet<u32>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Cancel {
    positions: Option<HashSet<u32>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Decision {
    answer: Answer,
    requests: HashSet<Seen>,
}

/// A request as it was shown. A turn never gives two of its requests one id.
#[derive(PartialEq, Eq, Hash, Deserialize)]
struct Seen {
    turn: String,
    id: u64,
}

pub fn routes() -> Router<Arc<Hub>> {
    Router::new()
        .route("/jobs", get(list).post(start))
        .route("/jobs/{job}", get(show))
        .route("/jobs/{job}/diff", get(diff))
        .route("/jobs/{job}/reply", post(reply))
        .route("/jobs/{job}/answer", post(answer))
        .route("/jobs/{job}/cancel", post(cancel))
}

async fn list(State(hub): State<Arc<Hub>>) -> Reply {
    hub.refresh().await?;
    Ok(Json(json!({"jobs": hub.state().jobs})))
}

async fn start(State(hub): State<Arc<Hub>>, Body(start): Body<Start>) -> Reply {
    let mut order = Order { request_id: start.request_id, ..Order::of(start.prompt) };
    if start.worktree.unwrap_or(true) {
        order.spec.workspace.worktree =
            Some(Worktree { when: WorktreeWhen::InRepository, base: None });
    }
    Ok(taken(hub.service.start(order, &hub.pick(&start.hosts)?).await?))
}

async fn show(State(hub): State<Arc<Hub>>, Path(job): Path<String>) -> Reply {
    let mut view = hub.service.open(&job).await?;
    hub.service.follow(&mut view).await?;
    hub.service.mark_shown(&view, Reach::Current).await;
    let turns = view.turns.iter().map(super::stream::whole_turn);
    Ok(Json(json!({"job": view.job.id, "results": turns.collect::<Vec<_>>()})))
}

async fn diff(State(hub): State<Arc<Hub>>, Path(job): Path<String>) -> Reply {
    let view = hub.service.open(&job).await?;
    let each = Patches::ForDisplay(DISPLAY_LIMIT.min(DIFFS_LIMIT / view.turns.len()));
    Ok(results(&hub.service.jobs().diff(&view, each).await?))
}

async fn reply(
    State(hub): State<Arc<Hub>>,
    Path(job): Path<String>,
    Body(words): Body<FollowUp>,
) -> Reply {
    let view = narrowed(&hub, &job, words.positions).await?;
    Ok(taken(hub.service.reply(view, words.prompt, words.request_id).await?))
}

/// Only the requests that are named, and that still wait, get the answer.
async fn answer(
    State(hub): State<Arc<Hub>>,
    Path(job): Path<String>,
    Body(Decision { answer, requests }): Body<Decision>,
) -> Reply {
    let mut view = hub.service.open(&job).await?;
    view.turns.retain_mut(|turn| {
        // To name a request is to have seen it.
        turn.outcome = entry(turn).outcome;
        let seen = |id| Seen { turn: turn.plan.spec.id.clone(), id };
        turn.result().request.is_some_and(|request| requests.contains(&seen(request.id)))
    });
    if view.turns.is_empty() {
        return Err(Refusal::new(
            StatusCode::CONFLICT,
            "that request no longer waits for an answer",
        ));
    }
    Ok(results(&hub.service.jobs().answer(view, answer).await?))
}

async fn cancel(
    State(hub): State<Arc<Hub>>,
    Path(job): Path<String>,
    Body(cancel): Body<Cancel>,
) -> Reply {
    let view = narrowed(&hub, &job, cancel.positions).await?;
    Ok(results(&hub.service.jobs().cancel(view).await))
}

async fn narrowed(hub: &Hub, job: &str, positions: Option<HashSet<u32>>) -> Result<View, Refusal> {
    let mut view = hub.service.open(job).await?;
    view.turns.retain(|turn| positions.as_ref().is_none_or(|it| it.contains(&turn.position)));
    if view.turns.is_empty() {
        return Err(Refusal::new(StatusCode::NOT_FOUND, "the job has no task at these positions"));
    }
    Ok(view)
}

fn taken(Taken { report, view }: Taken) -> Json<Value> {
    let mut reply = results(&report);
    reply["endsWithServer"] = json!(tied(&view));
    reply
}
