//! The loop behind all work on many hosts. It receives a list of items and the work for one item,
//! starts workers as the scheduler directs, emits their events, and returns an entry for each item.

use std::collections::{HashMap, HashSet};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use jiff::Timestamp;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::Instant;
use tracing::Instrument;

use super::pool::ConnectionKey;
use super::scheduler::{Scheduler, SchedulerAction, TurnActivity, WorkItem};
use super::{AnyEntry, Fleet, FleetEvent, FleetReport, HostResult, ReportEntry, ReportSubject};
use crate::inventory::{Host, HostName};
use crate::journal::TaskPlacement;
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
    notes: mpsc::UnboundedSender<(usize, WorkerNote)>,
}

/// What the worker of a turn tells the scheduler before it ends.
pub(super) enum WorkerNote {
    Activity(TurnActivity),
    /// The turn is queued and may move. The sender takes the item's context on the chosen host.
    Offer(oneshot::Sender<WorkContext>),
    /// The host that was chosen for the turn cannot run it.
    UnfitDestination(HostName),
    /// The worker's result does not count, because the task goes on at this host. With a placement,
    /// this command is to send it.
    HandOver(HostName, Option<TaskPlacement>),
}

pub(super) struct WorkList {
    pub job: Option<JobId>,
    pub hosts: Vec<Arc<Host>>,
    pub items: Vec<WorkItem>,
    /// Whether the items are turns. A host is then probed first, and runs as many as it has slots.
    pub items_are_turns: bool,
    /// Whether the probe only connects, so that the turns send their code while the toybox starts.
    pub items_send_code: bool,
    /// How many items that are not turns a host takes at once.
    pub items_at_once: fn(&Host) -> usize,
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

enum WorkerReport {
    Opened(usize, Result<(), Fault>),
    Ended { index: usize, host: usize, work: Box<EndedWork> },
}

/// An item's entry, in the forms that the loop needs. The loop does not know the result's type, so
/// that it is compiled once and not for each of some sixty kinds of work.
struct EndedWork {
    entry: AnyEntry,
    /// The entry for the report, which has no result if the results have been streamed.
    reported: AnyEntry,
    /// The outcome for the scheduler, which has a result only if the work is a turn.
    outcome: Outcome<TurnResult>,
    duration_ms: Option<u64>,
}

type StartWork<'a> = &'a (dyn Fn(WorkContext) -> BoxFuture<'static, Box<EndedWork>> + Sync);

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

    pub(super) fn note(&self, note: WorkerNote) {
        // The channel closes only when the run has ended.
        let _ = self.notes.send((self.index, note));
    }

    pub async fn warn(&self, fault: Fault) {
        self.fleet.emit(FleetEvent::Warning { host: self.host.name.clone(), fault }).await;
    }
}

impl WorkList {
    pub fn new(hosts: Vec<Arc<Host>>, items: Vec<WorkItem>) -> Self {
        Self {
            job: None,
            hosts,
            items,
            items_are_turns: false,
            items_send_code: false,
            items_at_once: |_| 1,
        }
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
        work: impl Fn(WorkContext) -> F + Sync,
    ) -> FleetReport<T> {
        let job = work_list.job.clone();
        let start_work = |context: WorkContext| {
            let subject = context.subject.clone();
            // A future that is passed by value is stored again in each that wraps it.
            end_work(subject, work(context).boxed(), self.streaming)
        };
        let entries = self.run_workers(work_list, &start_work).boxed().await;
        FleetReport { job, entries: entries.iter().map(AnyEntry::typed).collect() }
    }

    async fn run_workers(&self, work_list: WorkList, start_work: StartWork<'_>) -> Vec<AnyEntry> {
        let WorkList { job, hosts, items, items_are_turns, items_send_code, items_at_once } =
            work_list;
        let subject = |index: usize, host: usize| ReportSubject {
            host: hosts[host].name.clone(),
            task: items[index].task.clone(),
        };
        let subjects =
            items.iter().enumerate().map(|(index, item)| subject(index, item.host)).collect();
        self.emit(FleetEvent::Planned { job, subjects }).await;

        let slots =
            hosts.iter().map(|host| if items_are_turns { host.slots } else { items_at_once(host) });
        let mut scheduler = Scheduler::new(items.clone(), slots, &self.limits, Timestamp::now());
        // A task that could go to another host must not be sent to one that has not answered.
        // Only the first call on a host learns that its toybox has changed, so there must be no second.
        let may_assume = items.iter().all(|item| item.placement == Some(TaskPlacement::Pinned))
            && items.iter().map(|item| item.host).collect::<HashSet<_>>().len() == items.len();
        let mut pool = self.pool.new_client();
        let mut entries = vec![None; items.len()];
        let mut reported_codes = HashSet::new();
        let mut workers = JoinSet::new();
        let mut is_canceled = false;
        let indexes: HashMap<_, _> = hosts.iter().map(|host| &host.name).zip(0..).collect();
        let (note_sender, mut notes) = mpsc::unbounded_channel();
        let mut offers = HashMap::<_, oneshot::Sender<_>>::new();
        let mut handovers = HashMap::new();
        // The host to which each item was last asked to move. Its connection is held for the item.
        let mut destinations = HashMap::new();
        // These are released after the next actions, so that a connection which is needed again stays.
        let mut finished_with = Vec::new();
        let context = |index, host: usize, connection, refusal| WorkContext {
            host: hosts[host].clone(),
            connection,
            index,
            subject: subject(index, host),
            refusal,
            fleet: self.clone(),
            notes: note_sender.clone(),
        };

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
                                true if items_send_code => connection.connect().await.map(drop),
                                true => find_toybox(&connection, may_assume).await,
                                false => Ok(()),
                            };
                            WorkerReport::Opened(host, usable)
                        };
                        workers.spawn(probe.instrument(span(&hosts[host])));
                    }
                    SchedulerAction::Move { item, to } => {
                        let connection = pool.acquire(ConnectionKey::Index(to), &hosts[to]);
                        finished_with.extend(destinations.insert(item, to));
                        // A worker that has dropped its offer sends a note or ends.
                        let destination = context(item, to, connection, None);
                        if let Some(offer) = offers.remove(&item) {
                            let _ = offer.send(destination);
                        }
                    }
                    SchedulerAction::Run { item: index, host, refusal } => {
                        if refusal.is_none() {
                            let subject = subject(index, host);
                            self.emit(FleetEvent::Started { index, subject }).await;
                        }
                        let connection = pool.acquire(ConnectionKey::Index(host), &hosts[host]);
                        let context = context(index, host, connection, refusal);
                        let ended = move |work| WorkerReport::Ended { index, host, work };
                        let ending = start_work(context).map(ended);
                        workers.spawn(ending.instrument(span(&hosts[host])));
                    }
                }
            }
            finished_with.drain(..).for_each(|host| pool.release(ConnectionKey::Index(host)));
            let pause =
                wake.map(|at| Timestamp::now().duration_until(at).try_into().unwrap_or_default());
            let mut first_note = None;
            let report = tokio::select! {
                Some(report) = workers.join_next() => Some(report.expect("workers catch their panics")),
                note = notes.recv() => {
                    first_note = note;
                    None
                }
                () = self.cancel.cancelled(), if !is_canceled => continue,
                () = tokio::time::sleep(pause.unwrap_or_default()), if pause.is_some() => continue,
            };
            let now = Timestamp::now();
            // A worker's notes must be read before its end.
            while let Some((index, note)) = first_note.take().or_else(|| notes.try_recv().ok()) {
                match note {
                    WorkerNote::Activity(activity) => scheduler.note_activity(index, activity, now),
                    WorkerNote::Offer(offer) => {
                        offers.insert(index, offer);
                        scheduler.note_activity(index, TurnActivity::Movable, now);
                    }
                    WorkerNote::UnfitDestination(name) => scheduler.pass_over(indexes[&name]),
                    WorkerNote::HandOver(name, placement) => {
                        handovers.insert(index, (indexes[&name], placement));
                    }
                }
            }
            match report {
                None => {}
                Some(WorkerReport::Opened(host, usable)) => scheduler.host_opened(host, usable),
                Some(WorkerReport::Ended { index, host, work }) => {
                    finished_with.extend([host].into_iter().chain(destinations.remove(&index)));
                    if let Some((host, placement)) = handovers.remove(&index) {
                        scheduler.hand_over(index, host, placement, now);
                        continue;
                    }
                    let EndedWork { entry, reported, outcome, duration_ms } = *work;
                    if !scheduler.item_ended(index, &outcome, duration_ms, now) {
                        continue;
                    }
                    reported_codes.insert((host, outcome.code()));
                    entries[index] = Some(reported);
                    self.emit(FleetEvent::Finished { index, entry }).await;
                }
            }
        }

        workers.shutdown().await;
        for (host, fault) in scheduler.unusable_hosts() {
            let is_reported = reported_codes.contains(&(host, Some(fault.code)));
            let host = &hosts[host].name;
            if !is_reported && fault.code != FaultCode::NotStarted {
                self.emit(FleetEvent::Warning { host: host.clone(), fault: fault.clone() }).await;
            }
        }
        pool.close().await;
        entries.into_iter().flatten().collect()
    }
}

fn end_work<T: HostResult>(
    subject: ReportSubject,
    work: BoxFuture<'static, FinishedWork<T>>,
    is_streamed: bool,
) -> BoxFuture<'static, Box<EndedWork>> {
    let describe = move |entry: ReportEntry<T>| {
        let outcome = entry.outcome.replace_result(entry.result().and_then(T::as_turn).cloned());
        let stripped = is_streamed.then(|| AnyEntry::new(Arc::new(without_result(&entry))));
        let duration_ms = entry.duration_ms;
        let entry = AnyEntry::new(Arc::new(entry));
        let reported = stripped.unwrap_or_else(|| entry.clone());
        Box::new(EndedWork { entry, reported, outcome, duration_ms })
    };
    timed_entry(subject, work).map(describe).boxed()
}

async fn find_toybox(connection: &HostConnection, may_assume: bool) -> Result<(), Fault> {
    if may_assume {
        connection.assume_same_toybox().await?;
    }
    connection.builtin_session().await.map(drop)
}

async fn timed_entry<T>(
    subject: ReportSubject,
    work: impl Future<Output = FinishedWork<T>>,
) -> ReportEntry<T> {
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
    ReportEntry { subject, outcome, duration_ms }
}

fn without_result<T: Clone>(entry: &ReportEntry<T>) -> ReportEntry<T> {
    // Keep a waiting approval, because it decides the hint that the user gets.
    let result = entry.result().filter(|_| entry.outcome.status == Status::NeedsInput);
    entry.with_outcome(entry.outcome.replace_result(result.cloned()))
}

fn span(host: &Host) -> tracing::Span {
    tracing::info_span!("host", name = %host.name)
}
