//! `GET /api/events`: sends the state of the fleet and of at most one job, and then the changes.
//!
//! An update is built only after the client has taken the previous one. So a slow page gets fewer
//! updates, and a page that reconnects has missed nothing.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::Query;
use axum::response::sse::{self, KeepAlive, Sse};
use futures::{Stream, StreamExt};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::inbox::{busy_hosts, inbox};
use super::job_view::{StreamedJob, StreamedTurn};
use super::state::{HostOverview, LatestPreflight, SharedState, WebState};
use super::transcript::TranscriptUpdate;
use crate::fleet::service::{JobOverview, TurnKey, pause_between_polls};
use crate::inventory::{Host, HostName};
use crate::journal::{JournalRevision, JournalTurn, TurnScope};
use crate::protocol::{Fault, Status};

/// The least time between two updates.
const UPDATE_PERIOD: Duration = Duration::from_millis(80);

/// How often a host is asked again about an `unknown` turn that a page is showing.
const UNKNOWN_RETRY_PERIOD: Duration = Duration::from_secs(30);

/// How often a job that could not be read is tried again. The inventory may have been half saved.
const ERROR_RETRY_PERIOD: Duration = Duration::from_secs(1);

#[derive(Deserialize)]
pub struct EventsQuery {
    job: Option<String>,
}

/// What has changed since the previous update. `docs/dashboard.md` describes the fields.
#[serde_with::skip_serializing_none]
#[derive(Default, Serialize)]
struct StreamUpdate {
    hosts: Option<Vec<HostOverview>>,
    jobs: Option<Value>,
    preflight: Option<Vec<Arc<LatestPreflight>>>,
    inbox: Option<Value>,
    busy: Option<Value>,
    job: Option<StreamedJob>,
    turns: Option<Vec<StreamedTurn>>,
    /// `Some(None)` clears an earlier error.
    error: Option<Option<Fault>>,
    progress: Option<Vec<TranscriptUpdate>>,
}

#[derive(Default)]
struct SentState {
    hosts: Option<Arc<Vec<Host>>>,
    jobs: Option<Arc<Vec<JobOverview>>>,
    listed: Value,
    inbox: Value,
    busy: Value,
    job: Option<StreamedJob>,
    preflights: HashMap<HostName, Arc<LatestPreflight>>,
    revision: Option<Option<JournalRevision>>,
    error: Option<Fault>,
    /// By the task's position and the turn's number.
    turns: HashMap<(u32, usize), JournalTurn>,
    /// Each turn's id, and the offset in its transcript up to which events have been sent.
    offsets: HashMap<TurnKey, (String, Option<usize>)>,
    job_read_at: Option<Instant>,
    unknown_retried_at: Option<Instant>,
}

pub async fn events(
    state: SharedState,
    Query(query): Query<EventsQuery>,
) -> Sse<impl Stream<Item = Result<sse::Event, axum::Error>>> {
    let (sender, mut updates) = mpsc::channel(1);
    // Build updates in their own task, so that a stalled client never holds up the journal.
    tokio::spawn(send_updates(state.0, query.job, sender));
    let updates = futures::stream::poll_fn(move |context| updates.poll_recv(context));
    let events = updates.map(|update| sse::Event::default().json_data(update));
    Sse::new(events).keep_alive(KeepAlive::default())
}

async fn send_updates(state: Arc<WebState>, mut job: Option<String>, client: mpsc::Sender<Value>) {
    let mut sent = SentState::default();
    // The first update does not read the journal, which is busy while a large job starts.
    let _ = client.send(json!(sent.fleet_update(&state, job.is_none()))).await;
    while let Ok(permit) = client.reserve().await {
        let began = Instant::now();
        let mut update = sent.fleet_update(&state, job.is_none());
        if let Some(job) = &mut job {
            sent.add_job(&state, job, &mut update).await;
        }
        let update = json!(update);
        if update != json!({}) {
            permit.send(update);
        }
        pause_between_polls(began, UPDATE_PERIOD).await;
    }
}

impl SentState {
    fn fleet_update(&mut self, state: &WebState, with_host_states: bool) -> StreamUpdate {
        let mut update = StreamUpdate::default();
        let hosts = state.service.scope.last_seen();
        if is_replaced(self.hosts.replace(hosts.clone()), &hosts) {
            update.hosts = Some(hosts.iter().map(HostOverview::of).collect());
        }
        let jobs = state.service.monitor.job_list().jobs;
        if is_replaced(self.jobs.replace(jobs.clone()), &jobs) {
            update.jobs = if_changed(&mut self.listed, json!(jobs));
            update.inbox = if_changed(&mut self.inbox, inbox(&jobs));
            // Only the views without a job show the hosts.
            if with_host_states {
                update.busy = if_changed(&mut self.busy, busy_hosts(&jobs));
            }
        }
        if with_host_states {
            let preflights = state.preflights.lock().unwrap();
            let changed = hosts.iter().filter_map(|host| {
                let latest = preflights.get(&host.name)?;
                let previous = self.preflights.insert(host.name.clone(), latest.clone());
                is_replaced(previous, latest).then(|| latest.clone())
            });
            update.preflight = non_empty(changed.collect());
        }
        update
    }

    async fn add_job(&mut self, state: &WebState, job: &mut String, update: &mut StreamUpdate) {
        let revision = state.service.monitor.job_list().revision;
        let is_changed =
            self.revision.replace(revision) != Some(revision) || update.hosts.is_some();
        let period = if self.error.is_some() { ERROR_RETRY_PERIOD } else { UNKNOWN_RETRY_PERIOD };
        if is_changed || self.job_read_at.is_none_or(|time| time.elapsed() >= period) {
            self.job_read_at = Some(Instant::now());
            let error = self.add_turns(state, job, update).await.err();
            if error != self.error {
                update.error = Some(error.clone());
                self.error = error;
            }
        }
        let transcripts = state.transcripts.lock().unwrap();
        let offsets = self.offsets.iter_mut();
        let progress = offsets.filter_map(|(key, (id, offset))| transcripts.since(key, id, offset));
        update.progress = non_empty(progress.collect());
    }

    async fn add_turns(
        &mut self,
        state: &WebState,
        job_name: &mut String,
        update: &mut StreamUpdate,
    ) -> Result<(), Fault> {
        let monitor = &state.service.monitor;
        let mut selection = monitor.open(job_name).await?;
        let job = &selection.job;
        // Use the id from here on, because a name such as `last` can come to mean another job.
        *job_name = job.id.to_string();
        let mut history = state.service.jobs.journal.history(&job.id).await?;
        history.retain(|turn| {
            selection.turns.binary_search_by_key(&turn.position, |ours| ours.position).is_ok()
        });
        let shown_job = match self.job.take().filter(|_| update.hosts.is_none()) {
            Some(known) => known,
            None => {
                let refusal = state.service.refusal(&selection).await;
                update.job.insert(StreamedJob::new(&selection, &history, refusal)).clone()
            }
        };
        let shown_job = &*self.job.insert(shown_job);

        let mut changed = Vec::new();
        let mut ended = Vec::new();
        for turns in history.chunk_by(|left, right| left.position == right.position) {
            let changed_before = changed.len();
            for (number, turn) in turns.iter().enumerate() {
                let sent = self.turns.get(&(turn.position, number));
                if sent.is_some_and(|sent| visible_state(sent) == visible_state(turn)) {
                    continue;
                }
                let id = &turn.plan.spec.id;
                // All tries of a prompt share one transcript, which holds the last try's events.
                let mut later = turns[number + 1..].iter();
                let is_last_try = later.all(|later| later.plan.request_id != turn.plan.request_id);
                if is_last_try && !id.is_empty() && sent.is_none_or(|sent| sent.plan.spec.id != *id)
                {
                    self.offsets.insert(TurnKey::of(&job.id, turn), (id.to_string(), None));
                }
                changed.push(StreamedTurn::new(turn, number, shown_job));
                self.turns.insert((turn.position, number), turn.clone());
            }
            let last =
                turns.last().filter(|last| changed.len() > changed_before && last.has_ended());
            ended.extend(last.map(|last| last.position));
        }
        if !ended.is_empty() {
            // If this fails, the job is only kept for longer.
            let _ = state.service.jobs.journal.mark_shown(&job.id, &ended, TurnScope::All).await;
        }
        update.turns = non_empty(changed);

        if self.unknown_retried_at.is_none_or(|time| time.elapsed() >= UNKNOWN_RETRY_PERIOD) {
            self.unknown_retried_at = Some(Instant::now());
            selection.turns.retain(|turn| turn.outcome.status == Status::Unknown);
            monitor.follow_in_background(selection);
        }
        Ok(())
    }
}

/// The parts of a turn that a page shows and that can change.
fn visible_state(turn: &JournalTurn) -> impl PartialEq {
    let plan = &turn.plan;
    (&turn.outcome, turn.duration_ms, &plan.host, &plan.spec.id, &plan.notes, turn.is_supervised())
}

fn if_changed(sent: &mut Value, current: Value) -> Option<Value> {
    (std::mem::replace(sent, current) != *sent).then(|| sent.clone())
}

fn is_replaced<T>(sent: Option<Arc<T>>, current: &Arc<T>) -> bool {
    !sent.is_some_and(|sent| Arc::ptr_eq(&sent, current))
}

fn non_empty<T>(items: Vec<T>) -> Option<Vec<T>> {
    Some(items).filter(|items| !items.is_empty())
}
