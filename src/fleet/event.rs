//! The events that work sends while it runs, and the report that it returns.

use std::any::Any;
use std::sync::Arc;

use serde::Serialize;
use tokio::sync::oneshot;

use crate::inventory::HostName;
use crate::journal::JournalTurn;
use crate::protocol::{Approval, ApprovalAnswer, Fault, JobId, Outcome, TurnEvent, TurnResult};
use crate::session::OutputChunk;

#[derive(Debug)]
pub enum FleetEvent {
    /// Sent first. Later events refer to these subjects by index.
    Planned { job: Option<JobId>, subjects: Vec<ReportSubject> },
    /// Sent twice for a task whose first host turns out to be unusable.
    Started { index: usize, subject: ReportSubject },
    /// A turn has entered a phase, or Codex has said or done something in it.
    Progress { index: usize, subject: ReportSubject, event: TurnEvent },
    /// A piece of what a shell command has printed.
    Output { index: usize, subject: ReportSubject, chunk: OutputChunk },
    /// A turn waits for an approval. `reply` is closed if the turn stops waiting.
    ApprovalNeeded {
        subject: ReportSubject,
        approval: Approval,
        reply: oneshot::Sender<ApprovalAnswer>,
    },
    /// A fault that belongs to no entry, such as that of a host whose tasks moved to other hosts.
    Warning { host: HostName, fault: Fault },
    /// Sent once for each subject, after its outcome is in the journal.
    Finished { index: usize, entry: AnyEntry },
}

/// A host, or a task on it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct ReportSubject {
    pub host: HostName,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task: Option<String>,
}

/// The type of the result that one kind of work gives for each host or task.
pub trait HostResult: Clone + Serialize + Send + Sync + 'static {
    /// The scheduler and the summary line look inside the results of turns, and of no other work.
    fn as_turn(&self) -> Option<&TurnResult> {
        None
    }
}

impl HostResult for TurnResult {
    fn as_turn(&self) -> Option<&TurnResult> {
        Some(self)
    }
}

impl HostResult for () {}
/// For a reply whose shape is the host's own, as in `app` and `workspace`.
impl HostResult for serde_json::Value {}
impl HostResult for crate::ops::exec::ExecResult {}
impl HostResult for crate::ops::fetch::FetchedHost {}
impl HostResult for crate::ops::folders::FolderPage {}
impl HostResult for crate::ops::install::InstallResult {}
impl HostResult for crate::ops::preflight::PreflightResult {}

/// How one host or task ended, or where it stands.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ReportEntry<T = TurnResult> {
    #[serde(flatten)]
    pub subject: ReportSubject,
    #[serde(flatten)]
    pub outcome: Outcome<T>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub duration_ms: Option<u64>,
}

/// A [`ReportEntry`] on its way to a front end. One fleet does every kind of work, so its events cannot
/// name the result's type; the front end knows it from the report that the same work returns.
#[derive(Clone, Debug)]
pub struct AnyEntry(Arc<dyn Any + Send + Sync>);

impl AnyEntry {
    pub(super) fn new<T: HostResult>(entry: Arc<ReportEntry<T>>) -> Self {
        Self(entry)
    }

    /// Panics if the work that sent the event returns a report of another type.
    pub fn typed<T: HostResult>(&self) -> Arc<ReportEntry<T>> {
        self.0.clone().downcast().expect("the events of a command have the type of its report")
    }
}

/// An entry for each subject, in their order.
#[derive(Clone, Debug)]
pub struct FleetReport<T = TurnResult> {
    pub job: Option<JobId>,
    pub entries: Vec<Arc<ReportEntry<T>>>,
}

impl<T> FleetReport<T> {
    pub fn results(&self) -> impl Iterator<Item = (&ReportSubject, &T)> {
        self.entries.iter().filter_map(|entry| Some((&entry.subject, entry.result()?)))
    }

    pub fn map<U>(&self, mut outcome: impl FnMut(&Outcome<T>) -> Outcome<U>) -> FleetReport<U> {
        let entries = self.entries.iter().map(|entry| entry.with_outcome(outcome(&entry.outcome)));
        FleetReport { job: self.job.clone(), entries: entries.map(Arc::new).collect() }
    }
}

impl<T> ReportEntry<T> {
    pub fn result(&self) -> Option<&T> {
        self.outcome.result.as_ref()
    }

    pub fn with_outcome<U>(&self, outcome: Outcome<U>) -> ReportEntry<U> {
        ReportEntry { subject: self.subject.clone(), outcome, duration_ms: self.duration_ms }
    }
}

impl ReportEntry {
    pub fn of(turn: &JournalTurn) -> Self {
        let subject = ReportSubject::of(turn);
        Self { subject, outcome: turn.outcome.clone(), duration_ms: turn.duration_ms }
    }
}

impl ReportSubject {
    pub fn of(turn: &JournalTurn) -> Self {
        Self { host: turn.plan.host.clone(), task: turn.plan.task.clone() }
    }
}

impl std::fmt::Display for ReportSubject {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.task {
            Some(task) => write!(f, "{}/{task}", self.host),
            None => self.host.fmt(f),
        }
    }
}
