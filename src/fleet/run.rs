//! The one loop that hears workers, deadlines and cancellation, and gives every item its ending.

use std::collections::HashSet;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures::FutureExt;
use jiff::Timestamp;
use tokio::task::JoinSet;
use tokio::time::Instant;
use tracing::Instrument;

use super::board::{Board, Item, Step};
use super::{AnyEntry, Entry, Event, Fleet, HostResult, Report, Subject};
use crate::inventory::Host;
use crate::protocol::{Code, Fault, Outcome, Phase, Status, TurnEvent, TurnResult};
use crate::session::{OutputChunk, Site};

/// One item's go on one host.
pub struct Visit {
    pub host: Arc<Host>,
    pub site: Site,
    /// The item's place in the report.
    pub index: usize,
    pub subject: Subject,
    /// Why it must not start.
    pub(super) barred: Option<Fault>,
    pub(super) fleet: Fleet,
}

pub(super) struct Roster {
    pub job: Option<String>,
    pub hosts: Vec<Arc<Host>>,
    pub items: Vec<Item>,
    /// The items are turns: a host takes as many as it has slots, once it is known to be fit.
    pub turns: bool,
}

pub(super) struct Done<T = TurnResult> {
    pub outcome: Outcome<T>,
    pub timing: Timing,
}

pub(super) enum Timing {
    /// As long as the work took here.
    Measured,
    Known(Option<u64>),
}

enum News<T> {
    Opened(usize, Result<(), Fault>),
    Ended { index: usize, host: usize, entry: Box<Entry<T>> },
}

/// A host's connection, kept while the board or an item has a use for it.
#[derive(Default)]
struct Line {
    site: Option<Site>,
    users: usize,
}

impl Visit {
    pub async fn progress(&self, event: TurnEvent) {
        self.fleet
            .emit(Event::Progress { index: self.index, subject: self.subject.clone(), event })
            .await;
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
        let mut lines: Vec<Line> = hosts.iter().map(|_| Line::default()).collect();
        let mut entries = vec![None; items.len()];
        let (mut workers, mut closing) = (JoinSet::new(), JoinSet::new());
        let mut is_canceled = false;

        while !board.is_done() {
            if self.cancel.is_cancelled() && !std::mem::replace(&mut is_canceled, true) {
                board.halt("interrupted");
            }
            let (steps, wake) = board.advance(Timestamp::now());
            for step in steps {
                match step {
                    Step::Close(host) => lines[host].leave(&mut closing),
                    Step::Open { host, first } => {
                        let site = lines[host].join(&hosts[host], self);
                        if let Some(index) = first.filter(|_| turns) {
                            let event = TurnEvent::Phase { phase: Phase::Connecting };
                            self.emit(Event::Progress {
                                index,
                                subject: subject(index, host),
                                event,
                            })
                            .await;
                        }
                        let probe = async move {
                            let fit = if turns { site.builtin().await.map(drop) } else { Ok(()) };
                            News::Opened(host, fit)
                        };
                        workers.spawn(probe.instrument(span(&hosts[host])));
                    }
                    Step::Run { item: index, host, barred } => {
                        let subject = subject(index, host);
                        if barred.is_none() {
                            self.emit(Event::Started { index, subject: subject.clone() }).await;
                        }
                        let site = lines[host].join(&hosts[host], self);
                        let (host_settings, fleet) = (hosts[host].clone(), self.clone());
                        let visit = Visit {
                            host: host_settings,
                            site,
                            index,
                            subject: subject.clone(),
                            barred,
                            fleet,
                        };
                        let ending = end(subject, work(visit)).map(move |entry| News::Ended {
                            index,
                            host,
                            entry,
                        });
                        workers.spawn(ending.instrument(span(&hosts[host])));
                    }
                }
            }
            let pause =
                wake.map(|at| Timestamp::now().duration_until(at).try_into().unwrap_or_default());
            let news = tokio::select! {
                Some(news) = workers.join_next() => news.expect("workers catch their panics"),
                () = self.cancel.cancelled(), if !is_canceled => continue,
                () = tokio::time::sleep(pause.unwrap_or_default()), if pause.is_some() => continue,
            };
            match news {
                News::Opened(host, fit) => board.opened(host, fit),
                News::Ended { index, host, entry } => {
                    lines[host].leave(&mut closing);
                    let turn = entry.result().and_then(T::as_turn).cloned();
                    if board.ended(index, &entry.outcome.replace_result(turn), Timestamp::now()) {
                        let entry = Arc::<Entry<T>>::from(entry);
                        entries[index] = Some(if self.streaming {
                            Arc::new(brief(&entry))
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
        let told: HashSet<_> =
            entries.iter().map(|it| (&it.subject.host, it.outcome.code())).collect();
        for (host, fault) in board.unfit() {
            if !told.contains(&(&hosts[host].name, Some(fault.code)))
                && fault.code != Code::NotStarted
            {
                self.emit(Event::Warning { host: hosts[host].name.clone(), fault: fault.clone() })
                    .await;
            }
        }
        lines.iter_mut().for_each(|line| line.close(&mut closing));
        closing.join_all().await;
        Report { job, entries }
    }
}

impl Line {
    fn join(&mut self, host: &Host, fleet: &Fleet) -> Site {
        self.users += 1;
        let new = || Site::new(host.route.clone(), host.launch.clone(), fleet.dialer.clone());
        self.site.get_or_insert_with(new).clone()
    }

    fn leave(&mut self, closing: &mut JoinSet<bool>) {
        self.users -= 1;
        if self.users == 0 {
            self.close(closing);
        }
    }

    fn close(&mut self, closing: &mut JoinSet<bool>) {
        if let Some(site) = self.site.take() {
            closing.spawn(async move { site.settle().await });
        }
    }
}

async fn end<T>(subject: Subject, work: impl Future<Output = Done<T>>) -> Box<Entry<T>> {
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

fn brief<T: Clone>(entry: &Entry<T>) -> Entry<T> {
    // What a turn waits on decides what the user is told to do next.
    let result = entry.result().filter(|_| entry.outcome.status == Status::NeedsInput);
    entry.with_outcome(entry.outcome.replace_result(result.cloned()))
}

fn span(host: &Host) -> tracing::Span {
    tracing::info_span!("host", name = %host.name)
}
