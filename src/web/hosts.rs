//! The routes that list hosts, run their preflight, and read their jobs, limits, tokens, queues and schedules.

use std::sync::Arc;

use axum::extract::{Path, Query};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::json;
use tokio::sync::mpsc;

use super::api::{ApiResult, JsonBody, results};
use super::state::{HostOverview, SharedState, WebState};
use crate::fleet::usage::parse_since;
use crate::fleet::{Fleet, FleetEvent};
use crate::inventory::Host;
use crate::protocol::{Fault, FaultCode};

/// Names or patterns. Without `hosts`, all of the server's hosts are asked.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct HostsBody {
    hosts: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct UsageQuery {
    since: Option<String>,
}

pub fn routes() -> Router<Arc<WebState>> {
    Router::new()
        .route("/hosts", get(list))
        .route("/preflight", post(check))
        .route("/adopt", post(adopt))
        .route("/limits", post(limits))
        .route("/schedules", get(schedules))
        .route("/usage", get(usage))
        .route("/deferred", get(deferred))
        .route("/hosts/{host}/deferred/{id}", get(deferred_run))
}

impl HostsBody {
    fn select(&self, state: &WebState) -> Result<Vec<Host>, Fault> {
        match &self.hosts {
            Some(patterns) => state.select_hosts(patterns),
            None => state.service.scope.hosts(),
        }
    }
}

async fn list(state: SharedState) -> ApiResult {
    let hosts: Vec<_> = state.service.scope.hosts()?.iter().map(HostOverview::of).collect();
    Ok(Json(json!({"hosts": hosts})))
}

/// Also saves each host's result as it arrives, for the event streams.
async fn check(state: SharedState, JsonBody(body): JsonBody<HostsBody>) -> ApiResult {
    let hosts = body.select(&state)?;
    state.mark_preflights_running(&hosts);
    let (events, mut stream) = mpsc::channel(64);
    let fleet = Fleet { events: Some(events), ..state.service.jobs.fleet.clone() };
    let checking = async move { fleet.preflight(&hosts).await };
    let saving = async {
        while let Some(event) = stream.recv().await {
            if let FleetEvent::Finished { entry, .. } = event {
                state.save_preflight(entry.typed());
            }
        }
    };
    let (report, ()) = tokio::join!(checking, saving);
    // The comparison of the hosts comes after their events.
    report.entries.iter().for_each(|entry| state.save_preflight(entry.clone()));
    Ok(results(&report))
}

/// Journals the jobs that schedules and other machines have started, as `job list` does with hosts.
async fn adopt(state: SharedState, JsonBody(body): JsonBody<HostsBody>) -> ApiResult {
    let inventory = state.service.scope.inventory_file().map(ToOwned::to_owned);
    Ok(results(&state.service.jobs.adopt(&body.select(&state)?, inventory).await))
}

async fn limits(state: SharedState, JsonBody(body): JsonBody<HostsBody>) -> ApiResult {
    Ok(results(&state.service.jobs.fleet.allowances(&body.select(&state)?).await))
}

async fn schedules(state: SharedState) -> ApiResult {
    Ok(results(&state.service.queues().list_schedules(&state.service.scope.hosts()?).await))
}

async fn usage(state: SharedState, Query(query): Query<UsageQuery>) -> ApiResult {
    let now = jiff::ZonedDateTime::now();
    let since = query.since.map(|text| parse_since(&text, &now)).transpose()?;
    let hosts = state.service.scope.hosts()?;
    let mut reply = results(&state.service.jobs.fleet.usage(&hosts, since, now.time_zone()).await);
    state.service.monitor.refresh_job_list().await?;
    reply["uncounted"] = json!(state.service.uncounted_jobs(since).await?);
    Ok(reply)
}

/// This route and the next only read the queue, so they move no collect cursor.
async fn deferred(state: SharedState) -> ApiResult {
    let queues = state.service.queues();
    Ok(results(&queues.list(&state.service.scope.hosts()?, None).await))
}

async fn deferred_run(state: SharedState, Path((host, id)): Path<(String, String)>) -> ApiResult {
    let queues = state.service.queues();
    let report = queues.read(&[state.host(Some(&host))?], &id, true).await;
    let outcome = &report.entries[0].outcome;
    let Some(run) = outcome.result.as_ref().and_then(|result| result.reply.as_ref()) else {
        let unread = || Fault::new(FaultCode::BadReply, "the host's reply is not understood");
        return Err(outcome.error.clone().unwrap_or_else(unread).into());
    };
    let failure =
        run.intent.error.as_ref().map(|message| json!({"message": message, "hint": run.hint}));
    let error = failure.unwrap_or_else(|| json!(outcome.error));
    let answer = run.answer();
    let remarks = run.remarks();
    Ok(Json(json!({"answer": answer, "remarks": remarks, "output": run.output(), "error": error})))
}
