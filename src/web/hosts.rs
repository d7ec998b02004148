//! The routes about hosts: who they are, whether they are ready, and what they hold.

use std::sync::Arc;

use axum::extract::{Path, Query, State};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::json;
use tokio::sync::mpsc;

use super::api::{Body, Reply, results};
use super::hub::{HostLine, Hub};
use crate::fleet::deferred::Queues;
use crate::fleet::{CALL_TIMEOUT, Event, Fleet, Visit};
use crate::ops::preflight::preflight;
use crate::protocol::{Code, Fault};

/// Hosts by name or pattern. Without any, all of the server's.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Choice {
    hosts: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Period {
    since: Option<String>,
}

pub fn routes() -> Router<Arc<Hub>> {
    Router::new()
        .route("/hosts", get(list))
        .route("/preflight", post(check))
        .route("/usage", get(usage))
        .route("/deferred", get(deferred))
        .route("/hosts/{host}/deferred/{id}", get(deferred_run))
}

async fn list(State(hub): State<Arc<Hub>>) -> Reply {
    let hosts: Vec<_> = hub.service.hosts(None)?.iter().map(HostLine::of).collect();
    Ok(Json(json!({"hosts": hosts})))
}

/// Each host's result also goes to the streams, as it comes.
async fn check(State(hub): State<Arc<Hub>>, Body(choice): Body<Choice>) -> Reply {
    let hosts = match choice.hosts {
        Some(patterns) => hub.pick(&patterns)?,
        None => hub.service.hosts(None)?,
    };
    hub.begin_checks(&hosts);
    let (events, mut stream) = mpsc::channel(64);
    let fleet = Fleet { events: Some(events), ..hub.service.jobs().fleet.clone() };
    let checking = async move {
        let op = async |visit: Visit| Ok(preflight(&visit.site, &visit.host).await);
        fleet.each(&hosts, CALL_TIMEOUT, op).await
    };
    let telling = async {
        while let Some(event) = stream.recv().await {
            if let Event::Finished { entry, .. } = event {
                hub.end_check(entry.typed());
            }
        }
    };
    Ok(results(&tokio::join!(checking, telling).0))
}

async fn usage(State(hub): State<Arc<Hub>>, Query(period): Query<Period>) -> Reply {
    let now = jiff::ZonedDateTime::now();
    let since = period.since.map(|text| crate::fleet::usage::since(&text, &now)).transpose()?;
    let (fleet, hosts) = (&hub.service.jobs().fleet, hub.service.hosts(None)?);
    Ok(results(&fleet.usage(&hosts, since, now.time_zone()).await))
}

/// Like the next, it only looks: no cursor moves.
async fn deferred(State(hub): State<Arc<Hub>>) -> Reply {
    let queues = Queues::new(hub.service.jobs().fleet.clone());
    Ok(results(&queues.list(&hub.service.hosts(None)?, None).await))
}

async fn deferred_run(
    State(hub): State<Arc<Hub>>,
    Path((host, id)): Path<(String, String)>,
) -> Reply {
    let queues = Queues::new(hub.service.jobs().fleet.clone());
    let report = queues.read(&[hub.host(Some(&host))?], &id, true).await;
    let outcome = &report.entries[0].outcome;
    let Some(run) = outcome.result.as_ref().and_then(|result| result.reply.as_ref()) else {
        let unread = || Fault::new(Code::BadReply, "the host's reply is not understood");
        return Err(outcome.error.clone().unwrap_or_else(unread).into());
    };
    let failure = run.intent.error.as_ref().map(|it| json!({"message": it, "hint": run.hint}));
    let error = failure.unwrap_or_else(|| json!(outcome.error));
    Ok(Json(json!({"answer": run.answer(), "output": run.output(), "error": error})))
}
