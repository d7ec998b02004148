//! What work reports. Front ends choose the words.

use std::sync::Arc;

use serde::Serialize;
use tokio::sync::oneshot;

use crate::inventory::HostName;
use crate::journal::Turn;
use crate::protocol::{Answer, Fault, Outcome, Request, TurnEvent};
use crate::session::OutputChunk;

#[derive(Debug)]
pub enum Event {
    /// Comes first. Later events name one of these by its index.
    Planned {
        job: Option<String>,
        subjects: Vec<Subject>,
    },
    /// A task can start twice, when its first host turns out to be unfit.
    Started {
        index: usize,
        subject: Subject,
    },
    Progress {
        index: usize,
        subject: Subject,
        event: TurnEvent,
    },
    /// A piece of what a shell command has printed.
    Output {
        index: usize,
        subject: Subject,
        chunk: OutputChunk,
    },
    /// A turn waits for the person. The reply is closed if it stops waiting.
    Ask {
        subject: Subject,
        request: Request,
        reply: oneshot::Sender<Answer>,
    },
    /// Trouble that is no entry's, such as that of a host whose tasks went elsewhere.
    Warning {
        host: HostName,
        fault: Fault,
    },
    /// Comes once for each subject, after the journal has it.
    Finished {
        index: usize,
        entry: Arc<Entry>,
    },
}

/// A host, or a task on it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Subject {
    pub host: HostName,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    #[serde(flatten)]
    pub subject: Subject,
    #[serde(flatten)]
    pub outcome: Outcome,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub duration_ms: Option<u64>,
}

/// An entry for each subject, in their order.
#[derive(Clone, Debug, Default)]
pub struct Report {
    pub job: Option<String>,
    pub entries: Vec<Arc<Entry>>,
}

impl Entry {
    /// The turn as the journal has it.
    pub fn of(turn: &Turn) -> Self {
        let (subject, outcome) = (Subject::of(turn), turn.outcome.clone());
        Self { subject, outcome, duration_ms: turn.duration_ms }
    }
}

impl Subject {
    pub fn of(turn: &Turn) -> Self {
        Self { host: turn.plan.host.clone(), task: turn.plan.task.clone() }
    }
}

impl std::fmt::Display for Subject {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.task {
            Some(task) => write!(f, "{}/{task}", self.host),
            None => self.host.fmt(f),
        }
    }
}
