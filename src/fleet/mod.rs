//! Work on many hosts at once: limits, cancellation, and one ordered stream of events.

mod board;
pub mod deferred;
mod event;
pub mod job;
mod limits;
pub mod overlap;
mod run;
pub mod service;
mod shared_input;
pub mod trust;
pub mod usage;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use self::board::Item;
pub use self::event::{AnyEntry, Entry, Event, HostResult, Report, Subject};
pub use self::limits::{BatchSize, Limits};
pub use self::run::Visit;
use self::run::{Done, Roster};
pub use self::shared_input::SharedInput;
use crate::clock;
use crate::inventory::Host;
use crate::protocol::{Code, Fault, Outcome, Status};
use crate::session::{Dialer, Site};

/// The usual limit of one call to one host.
pub const CALL_TIMEOUT: Option<Duration> = Some(Duration::from_secs(90));

/// The usual limit of one turn.
pub const TURN_TIMEOUT: Option<Duration> = Some(Duration::from_secs(2 * 60 * 60));

/// What a front end runs its work with.
#[derive(Clone)]
pub struct Fleet {
    pub dialer: Dialer,
    pub limits: Limits,
    /// Once canceled, nothing new starts, and what this fleet started and waits for is stopped.
    pub cancel: CancellationToken,
    /// Set before `cancel` when the process gets SIGTERM or SIGHUP. Turns with runners then continue.
    pub is_shutting_down: Arc<AtomicBool>,
    /// Work waits while this is full, so a slow reader bounds memory. Turns go on meanwhile.
    pub events: Option<mpsc::Sender<Event>>,
    /// Leaves results out of the report, for a front end that has taken them from the events.
    pub streaming: bool,
    pub audience: Audience,
}

/// Who is shown the results. `job approve` allows only a request that a person has been shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Audience {
    Person,
    Agent,
    Nobody,
}

impl Fleet {
    pub fn new(dialer: Dialer) -> Self {
        Self {
            dialer,
            limits: Limits::default(),
            cancel: CancellationToken::new(),
            is_shutting_down: Arc::default(),
            events: None,
            streaming: false,
            audience: Audience::Person,
        }
    }

    /// The same fleet, for a step that is not itself the answer: no events and no rollout.
    #[must_use]
    pub fn aside(&self) -> Self {
        let limits = Limits { batch: Vec::new(), max_failures: None, ..self.limits.clone() };
        Self { limits, events: None, streaming: false, audience: Audience::Nobody, ..self.clone() }
    }

    /// Runs `op` once for each host. At the time limit, which is `usual` unless the user gave one,
    /// or on cancellation, its future is dropped, and with it the processes that it started.
    pub async fn each<T: HostResult, F>(
        &self,
        hosts: &[Host],
        usual: Option<Duration>,
        op: impl Fn(Visit) -> F,
    ) -> Report<T>
    where
        F: Future<Output = Result<Outcome<T>, Fault>> + Send + 'static,
    {
        let items = (0..hosts.len()).map(Item::pinned).collect();
        self.each_item(Roster::new(hosts.iter().cloned().map(Arc::new).collect(), items), usual, op)
            .await
    }

    /// Tells the front end of a report that was made aside.
    pub async fn replay<T: HostResult>(&self, report: Report<T>) -> Report<T> {
        let subjects = report.entries.iter().map(|entry| entry.subject.clone()).collect();
        self.emit(Event::Planned { job: report.job.clone(), subjects }).await;
        for (index, entry) in report.entries.iter().cloned().map(AnyEntry::new).enumerate() {
            self.emit(Event::Finished { index, entry }).await;
        }
        report
    }

    /// As [`each`](Self::each), for findings that mean something only together. It emits no event.
    async fn gather<T: Send + 'static, F>(
        &self,
        hosts: &[Host],
        usual: Option<Duration>,
        op: impl Fn(Visit) -> F,
    ) -> (Report<()>, Vec<Option<T>>)
    where
        F: Future<Output = Result<T, Fault>> + Send + 'static,
    {
        let (sender, mut findings) = mpsc::unbounded_channel();
        let quiet = Self { events: None, streaming: false, ..self.clone() };
        let report = quiet.each(hosts, usual, |visit| {
            let (sender, index, work) = (sender.clone(), visit.index, op(visit));
            async move {
                let _ = sender.send((index, work.await?));
                Ok(Status::Ok.into())
            }
        });
        let report = report.await;
        let mut found: Vec<_> = hosts.iter().map(|_| None).collect();
        while let Ok((index, finding)) = findings.try_recv() {
            found[index] = Some(finding);
        }
        (report, found)
    }

    /// Gives the hosts that [`gather`](Self::gather) heard from their results, and tells the front end.
    async fn conclude<T: HostResult>(&self, report: Report<()>, results: Vec<T>) -> Report<T> {
        let mut results = results.into_iter();
        let with_results = report.map(|outcome| {
            outcome.replace_result(results.next().filter(|_| outcome.status == Status::Ok))
        });
        self.replay(with_results).await
    }

    async fn each_item<T: HostResult, F>(
        &self,
        roster: Roster,
        usual: Option<Duration>,
        op: impl Fn(Visit) -> F,
    ) -> Report<T>
    where
        F: Future<Output = Result<Outcome<T>, Fault>> + Send + 'static,
    {
        let limit = self.limits.timeout_or(usual).unwrap_or(Duration::MAX);
        self.run(roster, |mut visit| {
            let (site, cancel) = (visit.site.clone(), self.cancel.clone());
            let work = visit.barred.take().map_or_else(|| Ok(op(visit)), Err);
            async move {
                let work = match work {
                    Ok(work) => cancel.run_until_cancelled(clock::timeout(limit, work)),
                    Err(barred) => return Done::from(Outcome::from(barred)),
                };
                Done::from(match work.await {
                    Some(Ok(outcome)) => outcome.into(),
                    Some(Err(_)) => Outcome::from(stopped(&site, Some(limit)).await),
                    None => stopped(&site, None).await.into(),
                })
            }
        })
        .await
    }

    async fn emit(&self, event: Event) {
        if let Some(events) = &self.events {
            // A front end that has gone away cancels the work if it wants that.
            let _ = events.send(event).await;
        }
    }
}

/// The truth about work that was dropped, at its time limit or else by cancellation.
async fn stopped(site: &Site, limit: Option<Duration>) -> Fault {
    let when = limit.map(|limit| format!("after {}", crate::text::duration(limit)));
    match (site.has_started(), when) {
        (false, None) => Fault::new(Code::NotStarted, "interrupted before it started"),
        (false, Some(when)) if !site.is_connected() => {
            let words = site.dialer().ssh.announcer().last_words(&site.route().speaker());
            Fault::new(Code::ConnectTimeout, format!("not connected {when}")).quoting(&words)
        }
        (true, _) if !site.settle().await => {
            Fault::new(Code::StopUnconfirmed, "we told it to stop, and the host did not confirm it")
        }
        (_, Some(when)) => Fault::new(Code::TimedOut, format!("stopped {when}"))
            .hint("--timeout sets the limit; 0 lifts it"),
        (_, None) => Fault::new(Code::Canceled, "interrupted"),
    }
}
