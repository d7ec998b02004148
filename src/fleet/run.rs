//! The loop behind all work on many hosts. It receives a list of items and the work for one item,
//! starts workers as the scheduler directs, emits their events, and returns an entry for each item.

use std::collections::HashSet;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures::FutureExt;
use jiff::Timestamp;
use tokio::task::JoinSet;
use tokio::time::Instant;
use tracing::Instrument;

use super::board::{Board, Item, Step};
use super::pool::ConnectionPool;
use super::{AnyEntry, Entry, Event, Fleet, HostResult, Report, Subject};
use crate::inventory::Host;
use crate::protocol::{Code, Fault, Outcome, Phase, Status, TurnEvent, TurnResult};
use crate::session::{OutputChunk, Site};

/// What a worker gets for running one item on one host.
pub struct Visit {
    pub host: Arc<Host>,
    pub site: Site,
    /// The item's index in the report.
    pub index: usize,
    pub subject: Subject,
    /// If set, the item must not start, and ends with this fault.
    pub(super) barred: Option<Fault>,
    pub(super) fleet: Fleet,
}

pub(super) struct Roster {
    pub job: Option<String>,
    pub hosts: Vec<Arc<Host>>,
    pub items: Vec<Item>,
    /// Whether the items are turns. A host is then probed first, and runs as many as it has slots.
    pub turns: bool,
}

pub(super) struct Done<T = TurnResult> {
    pub outcome: Outcome<T>,
    pub timing: Timing,
}

pub(super) enum Timing {
    /// Use the time that the worker took.
    Measured,
    Known(Option<u64>),
}

enum WorkerReport<T> {
    Opened(usize, Result<(), Fault>),
    Ended { index: usize, host: usize, entry: Box<Entry<T>> },
}

impl Visit {
    pub async fn progress(&self, event: TurnEvent) {
        let subject = self.subject.clone();
        self.fleet.emit(Event::Progress { index: self.index, subject, event }).await;
    }

    pub async fn output(&self, chunk: OutputChunk) {
        let subject = self.subject.clone();
        self.fleet.emit(Event::Output { index: self.index, subject, chunk }).await;
    }

    pub async fn warn(&self, fault: Fault) {
        self.fleet.emit(Event::Warning { host: self.host.name.clone(), fault }).await;
    }
}

impl Roster {
    pub fn new(hosts: Vec<Arc<Host>>, items: Vec<Item>) -> Self {
        Self { job: None, hosts, items, turns: false }
    }
}

impl<T> From<Outcome<T>> for Done<T> {
    fn from(outcome: Outcome<T>) -> Self {
        Self { outcome, timing: Timing::Measured }
    }
}

impl Fleet {
    pub(super) async fn run<T: HostResult, F>(
        &self,
        roster: Roster,
        work: impl Fn(Visit) -> F,
    ) -> Report<T>
    where
        F: Future<Output = Done<T>> + Send + 'static,
    {
        let Roster { job, hosts, items, turns } = roster;
        let subject = |index: usize, host: usize| Subject {
            host: hosts[host].name.clone(),
            task: items[index].task.clone(),
        };
        let subjects =
            items.iter().enumerate().map(|(index, item)| subject(index, item.host)).collect();
        self.emit(Event::Planned { job: job.clone(), subjects }).await;

        let slots = hosts.iter().map(|host| if turns { host.slots } else { 1 });
        let mut board = Board::new(items.clone(), slots, &self.limits, Timestamp::now());
        let mut pool = ConnectionPool::new(self.dialer.clone());
        let mut entries = vec![None; items.len()];
        let mut workers = JoinSet::new();
        let mut is_canceled = false;

        while !board.is_done() {
            if self.cancel.is_cancelled() && !std::mem::replace(&mut is_canceled, true) {
                board.halt("interrupted");
            }
            let (steps, wake) = board.advance(Timestamp::now());
            for step in steps {
                match step {
                    Step::Close(host) => pool.release(&host),
                    Step::Open { host, first } => {
                        let site = pool.acquire(host, &hosts[host]);
                        if let Some(index) = first.filter(|_| turns) {
                            let event = TurnEvent::Phase { phase: Phase::Connecting };
                            let subject = subject(index, host);
                            self.emit(Event::Progress { index, subject, event }).await;
                        }
                        let probe = async move {
                            let usable =
                                if turns { site.builtin().await.map(drop) } else { Ok(()) };
                            WorkerReport::Opened(host, usable)
                        };
                        workers.spawn(probe.instrument(span(&hosts[host])));
                    }
                    Step::Run { item: index, host, barred } => {
                        let subject = subject(index, host);
                        if barred.is_none() {
                            self.emit(Event::Started { index, subject: subject.clone() }).await;
                        }
                        let site = pool.acquire(host, &hosts[host]);
                        let context = Visit {
                            host: hosts[host].clone(),
                            site,
                            index,
                            subject: subject.clone(),
                            barred,
                            fleet: self.clone(),
                        };
                        let ended = move |entry| WorkerReport::Ended { index, host, entry };
                        let ending = timed_entry(subject, work(context)).map(ended);
                        workers.spawn(ending.instrument(span(&hosts[host])));
                    }
                }
            }
            let pause =
                wake.map(|at| Timestamp::now().duration_until(at).try_into().unwrap_or_default());
            let report = tokio::select! {
                Some(report) = workers.join_next() => report.expect("workers catch their panics"),
                () = self.cancel.cancelled(), if !is_canceled => continue,
                () = tokio::time::sleep(pause.unwrap_or_default()), if pause.is_some() => continue,
            };
            match report {
                WorkerReport::Opened(host, usable) => board.opened(host, usable),
                WorkerReport::Ended { index, host, entry } => {
                    pool.release(&host);
                    let turn = entry.result().and_then(T::as_turn).cloned();
                    if board.ended(index, &entry.outcome.replace_result(turn), Timestamp::now()) {
                        let entry = Arc::<Entry<T>>::from(entry);
                        entries[index] = Some(if self.streaming {
                            Arc::new(without_result(&entry))
                        } else {
                            entry.clone()
                        });
                        self.emit(Event::Finished { index, entry: AnyEntry::new(entry) }).await;
                    }
                }
            }
        }

        workers.shutdown().await;
        let entries: Vec<_> = entries.into_iter().flatten().collect();
        let reported: HashSet<_> =
            entries.iter().map(|entry| (&entry.subject.host, entry.outcome.code())).collect();
        for (host, fault) in board.unfit() {
            if !reported.contains(&(&hosts[host].name, Some(fault.code)))
                && fault.code != Code::NotStarted
            {
                let host = hosts[host].name.clone();
                self.emit(Event::Warning { host, fault: fault.clone() }).await;
            }
        }
        pool.close().await;
        Report { job, entries }
    }
}

async fn timed_entry<T>(subject: Subject, work: impl Future<Output = Done<T>>) -> Box<Entry<T>> {
    let started = Instant::now();
    let panicked = |_| {
        Outcome::from(Fault::new(Code::Internal, "codex-fleet panicked; please report it")).into()
    };
    let Done { outcome, timing } =
        AssertUnwindSafe(work).catch_unwind().await.unwrap_or_else(panicked);
    let duration_ms = match timing {
        Timing::Measured if outcome.status.is_unstarted() => None,
        Timing::Measured => Some(started.elapsed().as_millis() as u64),
        Timing::Known(duration_ms) => duration_ms,
    };
    Box::new(Entry { subject, outcome, duration_ms })
}

fn without_result<T: Clone>(entry: &Entry<T>) -> Entry<T> {
    // Keep a waiting approval, because it decides the hint that the user gets.
    let result = entry.result().filter(|_| entry.outcome.status == Status::NeedsInput);
    entry.with_outcome(entry.outcome.replace_result(result.cloned()))
}

fn span(host: &Host) -> tracing::Span {
    tracing::info_span!("host", name = %host.name)
}
