//! How one command wants its results shown, and what counts as success for it.

use super::Format;
use crate::cli::Exit;
use crate::fleet::{Entry, Report};
use crate::protocol::{Status, TurnResult};

type Words<T, U> = Box<dyn Fn(&T) -> U + Send>;

pub struct Show<T = TurnResult> {
    pub(super) each: Option<Words<Entry<T>, Shown>>,
    pub(super) table: Option<Words<Report<T>, String>>,
    pub(super) advice: Option<Words<Report<T>, Vec<String>>>,
    pub(super) goal: Goal,
    pub(super) is_live: bool,
    pub(super) is_patch: bool,
    pub(super) is_unsummed: bool,
    /// The command only watches, so it leaves when nobody reads.
    pub(super) is_onlooker: bool,
}

/// The words for one entry, beside its error. Entries whose words are equal are shown once.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Shown {
    /// For stdout.
    pub body: String,
    /// For stderr.
    pub note: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Goal {
    #[default]
    Done,
    /// Work that is alive on its host has been started as asked.
    Started,
    /// No task still waits on a request.
    Answered,
    /// Any ending will do.
    Stopped,
    /// Whatever the entries say, they have been shown.
    Listed,
}

impl Shown {
    pub fn body(body: impl Into<String>) -> Self {
        Self { body: body.into(), note: String::new() }
    }
}

impl<T> Show<T> {
    /// Only errors and the summary.
    pub fn nothing() -> Self {
        Self {
            each: None,
            table: None,
            advice: None,
            goal: Goal::Done,
            is_live: false,
            is_patch: false,
            is_unsummed: false,
            is_onlooker: false,
        }
    }

    /// Each result as it comes.
    pub fn each(words: impl Fn(&Entry<T>) -> Shown + Send + 'static) -> Self {
        Self { each: Some(Box::new(words)), ..Self::nothing() }
    }

    /// As [`Self::each`], with nothing to say for an entry that has no result.
    pub fn each_result(words: impl Fn(&T) -> Shown + Send + 'static) -> Self {
        Self::each(move |entry| entry.result().map(&words).unwrap_or_default())
    }

    /// For shell commands, whose output comes as events and not in their results.
    pub fn command_output() -> Self {
        Self::each(|_| Shown::default())
    }

    /// All results at the end. The text is printed as it is: make it with [`super::table`].
    pub fn table(words: impl Fn(&Report<T>) -> String + Send + 'static) -> Self {
        Self::nothing().and_table(words)
    }

    #[must_use]
    pub fn and_table(self, words: impl Fn(&Report<T>) -> String + Send + 'static) -> Self {
        Self { table: Some(Box::new(words)), ..self }
    }

    /// Last lines for stderr, such as what to run next.
    #[must_use]
    pub fn advice(self, words: impl Fn(&Report<T>) -> Vec<String> + Send + 'static) -> Self {
        Self { advice: Some(Box::new(words)), ..self }
    }

    #[must_use]
    pub fn goal(self, goal: Goal) -> Self {
        Self { goal, ..self }
    }

    #[must_use]
    pub fn listing(self) -> Self {
        self.goal(Goal::Listed)
    }

    /// Prints what each turn says and does, as it happens.
    #[must_use]
    pub fn live(self) -> Self {
        Self { is_live: true, ..self }
    }

    /// Colours the bodies as patches.
    #[must_use]
    pub fn patches(self) -> Self {
        Self { is_patch: true, ..self }
    }

    #[must_use]
    pub fn unsummed(self) -> Self {
        Self { is_unsummed: true, ..self }
    }

    #[must_use]
    pub fn onlooker(self) -> Self {
        Self { is_onlooker: true, ..self }
    }

    /// Whether the report must hold the results, or the events are enough.
    pub fn needs_results(&self, format: Format) -> bool {
        format == Format::Json || (format == Format::Text && self.table.is_some())
    }
}

impl Show<serde_json::Value> {
    /// Each result as JSON.
    pub fn replies() -> Self {
        Self::each(|entry| {
            Shown::body(entry.result().map(|reply| format!("{reply:#}")).unwrap_or_default())
        })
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
        let trouble: Vec<_> = report
            .entries
            .iter()
            .map(|entry| entry.outcome.status)
            .filter(|it| !is_met(it))
            .collect();
        if trouble.is_empty() {
            Exit::Ok
        } else if trouble.contains(&Status::NeedsInput) {
            Exit::NeedsInput
        } else if trouble.iter().all(|status| *status == Status::Unreachable) {
            Exit::Unreachable
        } else {
            Exit::Failed
        }
    }
}
