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

use super::pool::ConnectionKey;
use super::scheduler::{Scheduler, SchedulerAction, WorkItem};
use super::{AnyEntry, Fleet, FleetEvent, FleetReport, HostResult, ReportEntry, ReportSubject};
use crate::inventory::Host;
use crate::protocol::{Fault, FaultCode, JobId, Outcome, Status, TurnEvent, TurnPhase, TurnResult};
use crate::session::{HostConnection, OutputChunk};

/// What a worker gets for running one item on one host.
pub struct WorkContext {
    pub host: Arc<Host>,
    pub connection: HostConnection,
    /// The item's index in the report.
    pub index: usize,
    pub subject: ReportSubject,
    /// If set, the item must not start, and ends with this fault.
    pub(super) refusal: Option<Fault>,
    pub(super) fleet: Fleet,
}

pub(super) struct WorkList {
    pub job: Option<JobId>,
    pub hosts: Vec<Arc<Host>>,
    pub items: Vec<WorkItem>,
    /// Whether the items are turns. A host is then probed first, and runs as many as it has slots.
    pub items_are_turns: bool,
}

pub(super) struct FinishedWork<T = TurnResult> {
    pub outcome: Outcome<T>,
    pub timing: WorkDuration,
}

pub(super) enum WorkDuration {
    /// Use the time that the worker took.
    Measured,
    Known(Option<u64>),
}

enum WorkerReport<T> {
    Opened(usize, Result<(), Fault>),
    Ended { index: usize, host: usize, entry: Box<ReportEntry<T>> },
}

impl WorkContext {
    pub async fn progress(&self, event: TurnEvent) {
        let subject = self.subject.clone();
        self.fleet.emit(FleetEvent::Progress { index: self.index, subject, event }).await;
    }

    pub async fn output(&self, chunk: OutputChunk) {
        let subject = self.subject.clone();
        self.fleet.emit(FleetEvent::Output { index: self.index, subject, chunk }).await;
    }

    /// The host, with the workspace and the toybox that its connection has resolved.
    pub(super) fn resolved_host(&self) -> Host {
        Host { launch: self.connection.resolved_launch(), ..Host::clone(&self.host) }
    }

    pub async fn warn(&self, fault: Fault) {
        self.fleet.emit(FleetEvent::Warning { host: self.host.name.clone(), fault }).await;
    }
}

impl WorkList {
    pub fn new(hosts: Vec<Arc<Host>>, items: Vec<WorkItem>) -> Self {
        Self { job: None, hosts, items, items_are_turns: false }
    }
}

impl<T> From<Outcome<T>> for FinishedWork<T> {
    fn from(outcome: Outcome<T>) -> Self {
        Self { outcome, timing: WorkDuration::Measured }
    }
}

impl Fleet {
    pub(super) async fn run<T: HostResult, F: Future<Output = FinishedWork<T>> + Send + 'static>(
        &self,
        work_list: WorkList,
        work: impl Fn(WorkContext) -> F,
    ) -> FleetReport<T> {
        let WorkList { job, hosts, items, items_are_turns } = work_list;
        let subject = |index: usize, host: usize| ReportSubject {
            host: hosts[host].name.clone(),
            task: items[index].task.clone(),
        };
        let subjects =
            items.iter().enumerate().map(|(index, item)| subject(index, item.host)).collect();
        self.emit(FleetEvent::Planned { job: job.clone(), subjects }).await;

        let slots = hosts.iter().map(|host| if items_are_turns { host.slots } else { 1 });
        let mut scheduler = Scheduler::new(items.clone(), slots, &self.limits, Timestamp::now());
        let mut pool = self.pool.new_client();
        let mut entries = vec![None; items.len()];
        let mut workers = JoinSet::new();
        let mut is_canceled = false;

        while !scheduler.is_done() {
            if self.cancel.is_cancelled() && !std::mem::replace(&mut is_canceled, true) {
                scheduler.halt("interrupted");
            }
            let (actions, wake) = scheduler.advance(Timestamp::now());
            for action in actions {
                match action {
                    SchedulerAction::Close(host) => pool.release(ConnectionKey::Index(host)),
                    SchedulerAction::Open { host, first } => {
                        let connection = pool.acquire(ConnectionKey::Index(host), &hosts[host]);
                        if let Some(index) = first.filter(|_| items_are_turns) {
                            let event = TurnEvent::Phase { phase: TurnPhase::Connecting };
                            let subject = subject(index, host);
                            self.emit(FleetEvent::Progress { index, subject, event }).await;
                        }
                        let probe = async move {
                            let usable = match items_are_turns {
                                true => connection.builtin_session().await.map(drop),
                                false => Ok(()),
                            };
                            WorkerReport::Opened(host, usable)
                        };
                        workers.spawn(probe.instrument(span(&hosts[host])));
                    }
                    SchedulerAction::Run { item: index, host, refusal } => {
                        let subject = subject(index, host);
                        if refusal.is_none() {
                            self.emit(FleetEvent::Started { index, subject: subject.clone() })
                                .await;
                        }
                        let connection = pool.acquire(ConnectionKey::Index(host), &hosts[host]);
                        let context = WorkContext {
                            host: hosts[host].clone(),
                            connection,
                            index,
                            subject: subject.clone(),
                            refusal,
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
                WorkerReport::Opened(host, usable) => scheduler.host_opened(host, usable),
                WorkerReport::Ended { index, host, entry } => {
                    pool.release(ConnectionKey::Index(host));
                    let turn = entry.result().and_then(T::as_turn).cloned();
                    let outcome = entry.outcome.replace_result(turn);
                    if !scheduler.item_ended(index, &outcome, Timestamp::now()) {
                        continue;
                    }
                    let entry = Arc::<ReportEntry<T>>::from(entry);
                    let stripped = self.streaming.then(|| Arc::new(without_result(&entry)));
                    entries[index] = Some(stripped.unwrap_or_else(|| entry.clone()));
                    self.emit(FleetEvent::Finished { index, entry: AnyEntry::new(entry) }).await;
                }
            }
        }

        workers.shutdown().await;
        let entries: Vec<_> = entries.into_iter().flatten().collect();
        let reported: HashSet<_> =
            entries.iter().map(|entry| (&entry.subject.host, entry.outcome.code())).collect();
        for (host, fault) in scheduler.unusable_hosts() {
            let host = &hosts[host].name;
            let is_reported = reported.contains(&(host, Some(fault.code)));
            if !is_reported && fault.code != FaultCode::NotStarted {
                self.emit(FleetEvent::Warning { host: host.clone(), fault: fault.clone() }).await;
            }
        }
        pool.close().await;
        FleetReport { job, entries }
    }
}

async fn timed_entry<T>(
    subject: ReportSubject,
    work: impl Future<Output = FinishedWork<T>>,
) -> Box<ReportEntry<T>> {
    let started = Instant::now();
    let panicked = |_| Fault::new(FaultCode::Internal, "codex-fleet panicked; please report it");
    let finished = AssertUnwindSafe(work).catch_unwind().await.map_err(panicked);
    let FinishedWork { outcome, timing } =
        finished.unwrap_or_else(|fault| Outcome::from(fault).into());
    let duration_ms = match timing {
        WorkDuration::Measured if outcome.status.is_unstarted() => None,
        WorkDuration::Measured => Some(started.elapsed().as_millis() as u64),
        WorkDuration::Known(duration_ms) => duration_ms,
    };
    Box::new(ReportEntry { subject, outcome, duration_ms })
}

fn without_result<T: Clone>(entry: &ReportEntry<T>) -> ReportEntry<T> {
    // Keep a waiting approval, because it decides the hint that the user gets.
    let result = entry.result().filter(|_| entry.outcome.status == Status::NeedsInput);
    entry.with_outcome(entry.outcome.replace_result(result.cloned()))
}

fn span(host: &Host) -> tracing::Span {
    tracing::info_span!("host", name = %host.name)
}
