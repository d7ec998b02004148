//! How a command turns its results into text, and which statuses count as its success.

use super::Format;
use crate::cli::Exit;
use crate::fleet::{Entry, Report};
use crate::protocol::{Status, TurnResult};

type Formatter<T, U> = Box<dyn Fn(&T) -> U + Send>;

#[must_use]
pub struct Show<T = TurnResult> {
    pub(super) each: Option<Formatter<Entry<T>, Shown>>,
    pub(super) table: Option<Formatter<Report<T>, String>>,
    pub(super) advice: Option<Formatter<Report<T>, Vec<String>>>,
    pub(super) criterion: Goal,
    pub(super) shows_transcript: bool,
    pub(super) is_patch: bool,
    pub(super) omits_summary: bool,
    pub(super) stops_when_unread: bool,
}

/// The text for one entry, apart from its error. Entries with equal text are printed once.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Shown {
    pub body: String,
    pub note: String,
}

/// What must hold for every entry if the command is to exit 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Goal {
    /// It is `ok`.
    Done,
    /// It is `ok`, or still alive on its host.
    Started,
    /// It is `ok`, or alive and not waiting for an approval.
    Answered,
    /// It has ended, in any way.
    Stopped,
    /// Nothing: the command only reports.
    Listed,
}

impl Shown {
    pub fn body(body: impl Into<String>) -> Self {
        Self { body: body.into(), note: String::new() }
    }
}

impl<T> Show<T> {
    /// Prints only errors and the summary.
    pub fn nothing() -> Self {
        Self {
            each: None,
            table: None,
            advice: None,
            criterion: Goal::Done,
            shows_transcript: false,
            is_patch: false,
            omits_summary: false,
            stops_when_unread: false,
        }
    }

    /// Prints each entry when it finishes.
    pub fn each(describe: impl Fn(&Entry<T>) -> Shown + Send + 'static) -> Self {
        Self { each: Some(Box::new(describe)), ..Self::nothing() }
    }

    /// As [`Self::each`], but an entry without a result has no text.
    pub fn each_result(describe: impl Fn(&T) -> Shown + Send + 'static) -> Self {
        Self::each(move |entry| entry.result().map(&describe).unwrap_or_default())
    }

    /// Prints all results at the end. The text is not made printable, so use [`super::table`].
    pub fn table(describe: impl Fn(&Report<T>) -> String + Send + 'static) -> Self {
        Self::nothing().and_table(describe)
    }

    pub fn and_table(self, describe: impl Fn(&Report<T>) -> String + Send + 'static) -> Self {
        Self { table: Some(Box::new(describe)), ..self }
    }

    /// Adds last lines on stderr, such as what to run next.
    pub fn advice(self, describe: impl Fn(&Report<T>) -> Vec<String> + Send + 'static) -> Self {
        Self { advice: Some(Box::new(describe)), ..self }
    }

    pub fn goal(self, criterion: Goal) -> Self {
        Self { criterion, ..self }
    }

    pub fn listing(self) -> Self {
        self.goal(Goal::Listed)
    }

    /// Prints what each turn says and does, as it happens.
    pub fn live(self) -> Self {
        Self { shows_transcript: true, ..self }
    }

    /// Colours each entry's stdout as a patch.
    pub fn patches(self) -> Self {
        Self { is_patch: true, ..self }
    }

    pub fn unsummed(self) -> Self {
        Self { omits_summary: true, ..self }
    }

    /// For a command that only watches: it stops when stdout is closed.
    pub fn onlooker(self) -> Self {
        Self { stops_when_unread: true, ..self }
    }

    /// Whether the report must hold the results, or the events are enough.
    pub fn needs_results(&self, format: Format) -> bool {
        format == Format::Json || (format == Format::Text && self.table.is_some())
    }
}

impl Show<serde_json::Value> {
    /// Prints each result as JSON.
    pub fn replies() -> Self {
        Self::each_result(|reply| Shown::body(format!("{reply:#}")))
    }
}

impl Goal {
    pub(super) fn exit<T>(self, report: &Report<T>) -> Exit {
        let is_met = |status: &Status| match self {
            Self::Done => *status == Status::Ok,
            Self::Started => *status == Status::Ok || status.is_live(),
            Self::Answered => matches!(status, Status::Ok | Status::Queued | Status::Running),
            Self::Stopped => status.is_final(),
            Self::Listed => true,
        };
        let statuses = report.entries.iter().map(|entry| entry.outcome.status);
        let unmet: Vec<_> = statuses.filter(|status| !is_met(status)).collect();
        if unmet.is_empty() {
            Exit::Ok
        } else if unmet.contains(&Status::NeedsInput) {
            Exit::NeedsInput
        } else if unmet.iter().all(|status| *status == Status::Unreachable) {
            Exit::Unreachable
        } else {
            Exit::Failed
        }
    }
}
