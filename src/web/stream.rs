//! `GET /api/events`: the state of the fleet and of one job, and then what changes.
//!
//! Each update is made when the last has been taken, so a slow page gets fewer of them, and one
//! that connects again has missed nothing.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Query, State};
use axum::response::sse::{Event, KeepAlive, Sse};
use futures::{Stream, StreamExt};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::hub::{Checked, HostLine, Hub, JobLine, rest};
use super::transcript::{KEPT, TurnKey};
use crate::fleet::service::entry;
use crate::inventory::HostName;
use crate::journal::{Reach, Revision, Stage, Turn};
use crate::protocol::{Fault, Status};
use crate::text::head;

/// The least time between two updates.
const PERIOD: Duration = Duration::from_millis(80);

/// How often a host is asked again about an `unknown` turn that somebody is looking at.
const RETRY_PERIOD: Duration = Duration::from_secs(30);

/// How often a job that could not be read is tried again: the inventory may have been half saved.
const ERROR_PERIOD: Duration = Duration::from_secs(1);

#[derive(Deserialize)]
pub struct Topic {
    job: Option<String>,
}

/// What one reader has been told.
#[derive(Default)]
struct Told {
    hosts: Option<Arc<Vec<HostLine>>>,
    jobs: Option<Arc<Vec<JobLine>>>,
    checks: HashMap<HostName, Arc<Checked>>,
    revision: Option<Option<Revision>>,
    error: Option<Fault>,
    /// By position and number.
    turns: HashMap<(u32, usize), Turn>,
    /// Each turn's id, and how far its events have been sent.
    places: HashMap<TurnKey, (String, Option<usize>)>,
    looked: Option<Instant>,
    retried: Option<Instant>,
}

type Update = Map<String, Value>;

pub async fn events(
    State(hub): State<Arc<Hub>>,
    Query(topic): Query<Topic>,
) -> Sse<impl Stream<Item = Result<Event, axum::Error>>> {
    let (sender, mut updates) = mpsc::channel(1);
    // In a task of its own: a reader that stalls must not stall while it has its turn at the journal.
    tokio::spawn(tell(hub, topic, sender));
    let updates = futures::stream::poll_fn(move |context| updates.poll_recv(context));
    Sse::new(updates.map(|it| Event::default().json_data(it))).keep_alive(KeepAlive::default())
}

/// A turn's entry, with what names it in a request.
pub fn whole_turn(turn: &Turn) -> Value {
    let mut line = json!(entry(turn));
    line["id"] = json!(turn.plan.spec.id);
    line["position"] = json!(turn.position);
    line["supervised"] = json!(turn.plan.stage == Stage::Supervised);
    line
}

async fn tell(hub: Arc<Hub>, mut topic: Topic, reader: mpsc::Sender<Update>) {
    let (mut told, mut first) = (Told::default(), Update::new());
    // This part needs no journal, which is busy while a large job starts.
    told.tell_fleet(&hub, &topic, &mut first);
    let _ = reader.send(first).await;
    while let Ok(room) = reader.reserve().await {
        let began = Instant::now();
        let update = told.catch_up(&hub, &mut topic).await;
        if !update.is_empty() {
            room.send(update);
        }
        rest(began, PERIOD).await;
    }
}

impl Told {
    async fn catch_up(&mut self, hub: &Hub, topic: &mut Topic) -> Update {
        let mut update = Update::new();
        let revision = self.tell_fleet(hub, topic, &mut update);
        let Some(job) = &mut topic.job else { return update };
        let is_changed =
            self.revision.replace(revision) != Some(revision) || update.contains_key("hosts");
        let patience = if self.error.is_some() { ERROR_PERIOD } else { RETRY_PERIOD };
        if is_changed || self.looked.is_none_or(|at| at.elapsed() >= patience) {
            self.looked = Some(Instant::now());
            let error = self.tell_job(hub, job, &mut update).await.err();
            if error != self.error {
                update.insert("error".into(), json!(error));
                self.error = error;
            }
        }
        let state = hub.state();
        let news = self.places.iter_mut().filter_map(|(key, (id, place))| {
            let mut news = json!(state.transcripts.since(key, place)?);
            news["turn"] = json!(id);
            Some(news)
        });
        put(&mut update, "progress", news.collect());
        update
    }

    fn tell_fleet(&mut self, hub: &Hub, topic: &Topic, update: &mut Update) -> Option<Revision> {
        let state = hub.state();
        if is_news(self.hosts.replace(state.hosts.clone()), &state.hosts) {
            update.insert("hosts".into(), json!(state.hosts));
        }
        if is_news(self.jobs.replace(state.jobs.clone()), &state.jobs) {
            update.insert("jobs".into(), json!(state.jobs));
        }
        if topic.job.is_none() {
            let checks = state.hosts.iter().filter_map(|host| {
                let check = state.checks.get(&host.name)?;
                is_news(self.checks.insert(host.name.clone(), check.clone()), check)
                    .then(|| json!(check))
            });
            put(update, "preflight", checks.collect());
        }
        state.revision
    }

    async fn tell_job(
        &mut self,
        hub: &Hub,
        name: &mut String,
        update: &mut Update,
    ) -> Result<(), Fault> {
        let mut view = hub.service.open(name).await?;
        // `last` must not come to mean another job.
        name.clone_from(&view.job.id);
        let mut history = hub.service.jobs().journal.history(name).await?;
        history.retain(|turn| {
            view.turns.binary_search_by_key(&turn.position, |it| it.position).is_ok()
        });
        let prompt = history.first().map(|it| it.plan.spec.prompt.clone()).unwrap_or_default();
        if self.turns.is_empty() {
            let (job, prompt) = (&view.job, head(&prompt, KEPT));
            let job = json!({"id": job.id, "title": job.title, "createdAt": job.created_at, "prompt": prompt});
            update.insert("job".into(), job);
        }

        let mut changed = Vec::new();
        for turns in history.chunk_by(|a, b| a.position == b.position) {
            for (number, turn) in turns.iter().enumerate() {
                let told = self.turns.get(&(turn.position, number));
                if told.is_some_and(|told| looks(told) == looks(turn)) {
                    continue;
                }
                let id = &turn.plan.spec.id;
                // A rerun shares its key with the turn before it, and the events are the later one's.
                if turns[number + 1..].iter().all(|later| later.plan.round != turn.plan.round)
                    && told.is_none_or(|told| told.plan.spec.id != *id)
                    && !id.is_empty()
                {
                    self.places.insert(TurnKey::of(name, turn), (id.clone(), None));
                }
                let own = &turn.plan.spec.prompt;
                changed.push(brief_turn(
                    turn,
                    number,
                    (number > 0 || *own != prompt).then_some(own),
                ));
                self.turns.insert((turn.position, number), turn.clone());
            }
        }
        if !changed.is_empty() {
            hub.service.mark_shown(&view, Reach::Every).await;
        }
        put(update, "turns", changed);

        if self.retried.is_none_or(|at| at.elapsed() >= RETRY_PERIOD) {
            self.retried = Some(Instant::now());
            view.turns.retain(|turn| turn.outcome.status == Status::Unknown);
            hub.follow(view);
        }
        Ok(())
    }
}

/// All of a turn that a page shows and that can change.
fn looks(turn: &Turn) -> impl PartialEq {
    (&turn.outcome, turn.duration_ms, &turn.plan.host, &turn.plan.spec.id, turn.plan.stage)
}

fn brief_turn(turn: &Turn, number: usize, prompt: Option<&str>) -> Value {
    let mut line = whole_turn(turn);
    line["number"] = json!(number);
    line["prompt"] = json!(prompt.map(|prompt| head(prompt, 2000)));
    if let Some(result) = line.get_mut("result").and_then(Value::as_object_mut) {
        result.remove("output");
        if let Some(Value::String(answer)) = result.get_mut("finalMessage")
            && answer.len() > KEPT
        {
            answer.truncate(answer.floor_char_boundary(KEPT));
            line["clipped"] = json!(true);
        }
    }
    line
}

fn is_news<T>(told: Option<Arc<T>>, now: &Arc<T>) -> bool {
    !told.is_some_and(|told| Arc::ptr_eq(&told, now))
}

fn put(update: &mut Update, name: &str, items: Vec<Value>) {
    if !items.is_empty() {
        update.insert(name.into(), items.into());
    }
}
