//! Runs work on many hosts at once. It receives hosts and the work for one host, applies limits and
//! cancellation, sends one ordered stream of events, and returns a report with an entry for each.

mod attachments;
pub mod deferred;
mod event;
mod files;
pub mod job;
mod limits;
pub mod login;
mod memories;
pub mod overlap;
pub mod packs;
mod pool;
mod preflight;
mod run;
mod scheduler;
pub mod scripts;
pub mod service;
mod shared_input;
mod staging;
pub mod threads;
mod toybox_calls;
mod transfer_progress;
pub mod trust;
pub mod usage;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

pub use self::event::{AnyEntry, FleetEvent, FleetReport, HostResult, ReportEntry, ReportSubject};
pub use self::limits::{BatchSize, FleetLimits};
use self::pool::ConnectionPool;
pub use self::run::WorkContext;
use self::run::{FinishedWork, WorkList};
use self::scheduler::WorkItem;
pub use self::shared_input::SharedInput;
pub use self::staging::Stager;
use crate::clock;
use crate::inventory::Host;
use crate::protocol::{Fault, FaultCode, Outcome, Status};
use crate::session::{ConnectOptions, HostConnection};

pub const CALL_TIMEOUT: Option<Duration> = Some(Duration::from_secs(90));

pub const TURN_TIMEOUT: Option<Duration> = Some(Duration::from_secs(2 * 60 * 60));

/// The settings and channels with which a front end runs work. Clones share the channels and the pool.
#[derive(Clone)]
pub struct Fleet {
    pub pool: Arc<ConnectionPool>,
    pub limits: FleetLimits,
    /// Once canceled, nothing new starts, and what this fleet started and waits for is stopped.
    pub cancel: CancellationToken,
    /// Set before `cancel` when the process gets SIGTERM or SIGHUP. Turns with runners then continue.
    pub is_shutting_down: Arc<AtomicBool>,
    /// Workers wait while this channel is full, which bounds memory. Turns continue meanwhile.
    pub events: Option<mpsc::Sender<FleetEvent>>,
    /// Leaves results out of the report, for a front end that has taken them from the events.
    pub streaming: bool,
    pub audience: ResultAudience,
}

pub trait WorkFuture<T>: Future<Output = Result<Outcome<T>, Fault>> + Send + 'static {}
impl<T, F: Future<Output = Result<Outcome<T>, Fault>> + Send + 'static> WorkFuture<T> for F {}

/// Who sees the results. `job approve` grants only an approval that a person has seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResultAudience {
    Person,
    Agent,
    Nobody,
}

impl Fleet {
    pub fn new(connect_options: ConnectOptions) -> Self {
        Self {
            pool: ConnectionPool::new(connect_options),
            limits: FleetLimits::default(),
            cancel: CancellationToken::new(),
            is_shutting_down: Arc::default(),
            events: None,
            streaming: false,
            audience: ResultAudience::Person,
        }
    }

    /// The same fleet for a preparatory step. It sends no events and ignores rollout limits.
    #[must_use]
    pub fn without_reporting(&self) -> Self {
        let limits = FleetLimits { batch: Vec::new(), max_failures: None, ..self.limits.clone() };
        let audience = ResultAudience::Nobody;
        Self { limits, events: None, streaming: false, audience, ..self.clone() }
    }

    /// Runs the work once for each host. At the time limit, or on cancellation, the work's future
    /// is dropped, which stops the processes that it started.
    pub async fn each_host<T: HostResult, F: WorkFuture<T>>(
        &self,
        hosts: &[Host],
        default_timeout: Option<Duration>,
        start_work: impl Fn(WorkContext) -> F + Sync,
    ) -> FleetReport<T> {
        let items = (0..hosts.len()).map(WorkItem::pinned).collect();
        let hosts = hosts.iter().cloned().map(Arc::new).collect();
        self.each_item(WorkList::new(hosts, items), default_timeout, start_work).await
    }

    /// Sends the events for a report that was made without any.
    pub async fn replay<T: HostResult>(&self, report: FleetReport<T>) -> FleetReport<T> {
        let subjects = report.entries.iter().map(|entry| entry.subject.clone()).collect();
        self.emit(FleetEvent::Planned { job: report.job.clone(), subjects }).await;
        for (index, entry) in report.entries.iter().cloned().map(AnyEntry::new).enumerate() {
            self.emit(FleetEvent::Finished { index, entry }).await;
        }
        report
    }

    /// Like `each_host`, but returns the hosts' values for combining, and sends no events.
    async fn gather<T: Send + 'static, F: Future<Output = Result<T, Fault>> + Send + 'static>(
        &self,
        hosts: &[Host],
        default_timeout: Option<Duration>,
        start_work: impl Fn(WorkContext) -> F + Sync,
    ) -> (FleetReport<()>, Vec<Option<T>>) {
        let (sender, mut received) = mpsc::unbounded_channel();
        let quiet = Self { events: None, streaming: false, ..self.clone() };
        let report = quiet.each_host(hosts, default_timeout, |context| {
            let sender = sender.clone();
            let index = context.index;
            let work = start_work(context);
            async move {
                let _ = sender.send((index, work.await?));
                Ok(Status::Ok.into())
            }
        });
        let report = report.await;
        let mut found: Vec<_> = hosts.iter().map(|_| None).collect();
        while let Ok((index, finding)) = received.try_recv() {
            found[index] = Some(finding);
        }
        (report, found)
    }

    /// Adds the combined results to the report of [`gather`](Self::gather), and sends its events.
    async fn report_combined<T: HostResult>(
        &self,
        report: FleetReport<()>,
        results: Vec<T>,
    ) -> FleetReport<T> {
        let mut results = results.into_iter();
        let with_results = report.map(|outcome| {
            outcome.replace_result(results.next().filter(|_| outcome.status == Status::Ok))
        });
        self.replay(with_results).await
    }

    async fn each_item<T: HostResult, F: WorkFuture<T>>(
        &self,
        work_list: WorkList,
        default_timeout: Option<Duration>,
        start_work: impl Fn(WorkContext) -> F + Sync,
    ) -> FleetReport<T> {
        let limit = self.limits.timeout_or(default_timeout).unwrap_or(Duration::MAX);
        self.run(work_list, |mut context| {
            let connection = context.connection.clone();
            let cancel = self.cancel.clone();
            let work = context.refusal.take().map_or_else(|| Ok(start_work(context)), Err);
            async move {
                let work = match work {
                    Ok(work) => cancel.run_until_cancelled(clock::timeout(limit, work)),
                    Err(refusal) => return FinishedWork::from(Outcome::from(refusal)),
                };
                FinishedWork::from(match work.await {
                    Some(Ok(outcome)) => outcome.into(),
                    Some(Err(_)) => Outcome::from(stop_fault(&connection, Some(limit)).await),
                    None => stop_fault(&connection, None).await.into(),
                })
            }
        })
        .await
    }

    async fn emit(&self, event: FleetEvent) {
        if let Some(events) = &self.events {
            // A closed channel does not stop the work. A front end that wants that cancels it.
            let _ = events.send(event).await;
        }
    }
}

/// The fault for work that was dropped, at its time limit or, with no `limit`, by cancellation.
async fn stop_fault(connection: &HostConnection, limit: Option<Duration>) -> Fault {
    let when = limit.map(|limit| format!("after {}", crate::text::format_duration(limit)));
    match (connection.has_started(), when) {
        (false, None) => Fault::new(FaultCode::NotStarted, "interrupted before it started"),
        (false, Some(when)) if !connection.is_connected() => {
            let notices = connection.options().ssh.notice_registry();
            let last_output = notices.latest_text(&connection.route().notice_source());
            let message = format!("not connected {when}");
            Fault::new(FaultCode::ConnectTimeout, message).quoting(&last_output)
        }
        (true, _) if !connection.wait_for_exits().await => {
            let message = "we told it to stop, and the host did not confirm it";
            Fault::new(FaultCode::StopUnconfirmed, message)
        }
        (_, Some(when)) => Fault::new(FaultCode::TimedOut, format!("stopped {when}"))
            .hint("--timeout sets the limit; 0 lifts it"),
        (_, None) => Fault::new(FaultCode::Canceled, "interrupted"),
    }
}
