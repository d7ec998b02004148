//! The routes that read a job's prompts, logs and diffs, and that commit and publish its changes.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use axum::extract::{Path, Query};
use axum::routing::{get, post};
use axum::{Json, Router};
use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::json;
use serde_with::StringWithSeparator;
use serde_with::formats::CommaSeparator;

use super::api::{ApiResult, JsonBody, results};
use super::state::{SharedState, WebState};
use crate::fleet::ReportSubject;
use crate::fleet::job::{
    CommitPolicy, DISPLAY_LIMIT, PatchDetail, PullRequestKind, PushPlan, PushTarget, spec_for,
};
use crate::journal::JournalTurn;

/// The most bytes of patches in one reply. The tasks get equal shares.
const DIFFS_LIMIT: usize = 64 << 20;

/// How many different prompts one reply has.
const PROMPT_PAGE_SIZE: usize = 20;

/// `?positions=0,2` chooses some of a job's tasks.
#[serde_with::serde_as]
#[derive(Deserialize)]
struct TasksQuery {
    #[serde_as(as = "Option<StringWithSeparator<CommaSeparator, u32>>")]
    positions: Option<Vec<u32>>,
}

#[derive(Deserialize)]
struct PromptsQuery {
    #[serde(default)]
    from: usize,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CommitBody {
    branch: String,
    message: String,
    #[serde(default)]
    force: bool,
    positions: Option<HashSet<u32>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct PushBody {
    pull_requests: Option<PullRequestKind>,
    #[serde(default)]
    dry_run: bool,
    positions: Option<HashSet<u32>>,
}

pub fn routes() -> Router<Arc<WebState>> {
    Router::new()
        .route("/jobs/{job}/prompts", get(prompts))
        .route("/jobs/{job}/log", get(log))
        .route("/jobs/{job}/diff", get(diff))
        .route("/jobs/{job}/commit", post(commit))
        .route("/jobs/{job}/push", post(push))
        .route("/jobs/{job}/prs", get(pull_requests))
}

impl TasksQuery {
    fn positions(self) -> Option<HashSet<u32>> {
        self.positions.map(HashSet::from_iter)
    }
}

/// The whole prompt with which each task began. Tasks that have the same one share an entry.
async fn prompts(state: SharedState, job: Path<String>, query: Query<PromptsQuery>) -> ApiResult {
    let selection = state.service.monitor.open(&job).await?;
    let hosts: HashMap<_, _> = selection.hosts.iter().map(|host| (&host.name, host)).collect();
    let mut unread: HashMap<_, _> =
        selection.turns.iter().map(|turn| (turn.position, turn)).collect();
    let mut tasks = IndexMap::<_, Vec<_>>::new();
    for first in state.service.jobs.journal.history(&selection.job.id).await? {
        if let Some(current) = unread.remove(&first.position) {
            let prompt = spec_for(&first.plan, hosts[&current.plan.host])?.prompt;
            tasks.entry(prompt).or_default().push(ReportSubject::of(current));
        }
    }
    let next = Some(query.from.saturating_add(PROMPT_PAGE_SIZE)).filter(|next| *next < tasks.len());
    let page = tasks.iter().skip(query.from).take(PROMPT_PAGE_SIZE);
    let page: Vec<_> =
        page.map(|(prompt, tasks)| json!({"prompt": prompt, "tasks": tasks})).collect();
    Ok(Json(json!({"prompts": page, "next": next})))
}

async fn log(state: SharedState, job: Path<String>, query: Query<TasksQuery>) -> ApiResult {
    let selection = state.open_tasks(&job, query.0.positions()).await?;
    Ok(results(&state.service.jobs.log(&selection).await))
}

async fn diff(state: SharedState, job: Path<String>, query: Query<TasksQuery>) -> ApiResult {
    let selection = state.open_tasks(&job, query.0.positions()).await?;
    let patches = PatchDetail::ForDisplay(DISPLAY_LIMIT.min(DIFFS_LIMIT / selection.turns.len()));
    Ok(results(&Box::pin(state.service.jobs.ranked_diff(selection, patches)).await?))
}

async fn commit(state: SharedState, job: Path<String>, body: JsonBody<CommitBody>) -> ApiResult {
    let JsonBody(CommitBody { branch, message, force, positions }) = body;
    let selection = state.open_tasks(&job, positions).await?;
    let policy = if force { CommitPolicy::AnyEnded } else { CommitPolicy::OnlyOk };
    Ok(results(&Box::pin(state.service.commit(selection, &branch, &message, policy)).await?))
}

async fn push(state: SharedState, job: Path<String>, body: JsonBody<PushBody>) -> ApiResult {
    let JsonBody(PushBody { pull_requests, dry_run, positions }) = body;
    let mut selection = state.open_tasks(&job, positions).await?;
    if !dry_run {
        return Ok(results(&Box::pin(state.service.publish(selection, pull_requests)).await?));
    }
    state.service.jobs.keep_known_winners(&mut selection).await?;
    let plans = state.service.jobs.plan_pushes(&selection, &PushTarget::default()).await?;
    let describe = |(turn, plan): (&JournalTurn, &PushPlan)| {
        let mut entry = json!(ReportSubject::of(turn));
        entry["would"] = plan.describe(pull_requests.is_some()).into();
        entry
    };
    let planned: Vec<_> = selection.turns.iter().zip(&plans).map(describe).collect();
    Ok(Json(json!({"job": selection.job.id, "planned": planned})))
}

async fn pull_requests(
    state: SharedState,
    job: Path<String>,
    query: Query<TasksQuery>,
) -> ApiResult {
    let selection = state.open_tasks(&job, query.0.positions()).await?;
    Ok(results(&state.service.jobs.pull_requests(selection).await?))
}
