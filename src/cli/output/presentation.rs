//! How a command turns its results into text, and which statuses count as its success.

use super::OutputFormat;
use crate::cli::CommandExit;
use crate::fleet::{FleetReport, HostResult, ReportEntry};
use crate::protocol::{JsonText, Status, TurnResult};

type TextFormatter<T, U> = Box<dyn Fn(&T) -> U + Send>;

#[must_use]
pub struct ResultPresentation<T = TurnResult> {
    pub(super) each: Option<TextFormatter<ReportEntry<T>, EntryText>>,
    pub(super) table: Option<TextFormatter<FleetReport<T>, String>>,
    pub(super) advice: Option<TextFormatter<FleetReport<T>, Vec<String>>>,
    pub(super) criterion: SuccessCriterion,
    pub(super) shows_transcript: bool,
    pub(super) is_patch: bool,
    pub(super) omits_summary: bool,
    pub(super) stops_when_unread: bool,
}

/// The text for one entry, apart from its error. Entries with equal text are printed once.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct EntryText {
    pub stdout: String,
    pub stderr: String,
}

/// What must hold for every entry if the command is to exit 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SuccessCriterion {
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

impl EntryText {
    pub fn stdout(body: impl Into<String>) -> Self {
        Self { stdout: body.into(), stderr: String::new() }
    }

    pub fn stderr(note: impl Into<String>) -> Self {
        Self { stdout: String::new(), stderr: note.into() }
    }
}

impl<T> ResultPresentation<T> {
    /// Prints only errors and the summary.
    pub fn nothing() -> Self {
        Self {
            each: None,
            table: None,
            advice: None,
            criterion: SuccessCriterion::Done,
            shows_transcript: false,
            is_patch: false,
            omits_summary: false,
            stops_when_unread: false,
        }
    }

    /// Prints each entry when it finishes.
    pub fn each(describe: impl Fn(&ReportEntry<T>) -> EntryText + Send + 'static) -> Self {
        Self { each: Some(Box::new(describe)), ..Self::nothing() }
    }

    /// As [`Self::each`], but an entry without a result has no text.
    pub fn each_result(describe: impl Fn(&T) -> EntryText + Send + 'static) -> Self {
        Self::each(move |entry| entry.result().map(&describe).unwrap_or_default())
    }

    /// Prints all results at the end. The text is not made printable, so use [`super::table`].
    pub fn table(describe: impl Fn(&FleetReport<T>) -> String + Send + 'static) -> Self {
        Self::nothing().and_table(describe)
    }

    pub fn and_table(self, describe: impl Fn(&FleetReport<T>) -> String + Send + 'static) -> Self {
        Self { table: Some(Box::new(describe)), ..self }
    }

    /// Adds last lines on stderr, such as what to run next.
    pub fn advice(self, lines: impl Fn(&FleetReport<T>) -> Vec<String> + Send + 'static) -> Self {
        Self { advice: Some(Box::new(lines)), ..self }
    }

    pub fn success_if(self, criterion: SuccessCriterion) -> Self {
        Self { criterion, ..self }
    }

    pub fn listing(self) -> Self {
        self.success_if(SuccessCriterion::Listed)
    }

    /// Prints what each turn says and does, as it happens.
    pub fn with_transcript(self) -> Self {
        Self { shows_transcript: true, ..self }
    }

    pub fn colour_patches(self) -> Self {
        Self { is_patch: true, ..self }
    }

    pub fn without_summary(self) -> Self {
        Self { omits_summary: true, ..self }
    }

    /// For a command that only watches: it stops when stdout is closed.
    pub fn stop_when_unread(self) -> Self {
        Self { stops_when_unread: true, ..self }
    }

    /// Whether the report must hold the results, or the events are enough.
    pub fn needs_results(&self, format: OutputFormat) -> bool {
        format == OutputFormat::Json || (format == OutputFormat::Text && self.table.is_some())
    }
}

impl ResultPresentation<JsonText> {
    pub fn replies() -> Self {
        Self::each_result(|reply| {
            EntryText::stdout(serde_json::to_string_pretty(reply).expect("the text is JSON"))
        })
    }
}

impl SuccessCriterion {
    pub(super) fn exit<T: HostResult>(self, report: &FleetReport<T>) -> CommandExit {
        let is_met = |status: &Status| match self {
            Self::Done => *status == Status::Ok,
            Self::Started => *status == Status::Ok || status.is_live(),
            Self::Answered => matches!(status, Status::Ok | Status::Queued | Status::Running),
            Self::Stopped => status.is_final(),
            Self::Listed => true,
        };
        // Under `--first` the winner stands for the attempts that have ended without winning.
        let won = |entry: &ReportEntry<T>| entry.result().and_then(T::as_turn)?.won;
        let has_winner = report.entries.iter().any(|entry| won(entry) == Some(true));
        let counted = report.entries.iter().filter(|entry| {
            !(has_winner && won(entry) == Some(false) && entry.outcome.status.is_final())
        });
        let statuses = counted.map(|entry| entry.outcome.status);
        let unmet: Vec<_> = statuses.filter(|status| !is_met(status)).collect();
        if unmet.is_empty() {
            CommandExit::Ok
        } else if unmet.contains(&Status::NeedsInput) {
            CommandExit::NeedsInput
        } else if unmet.iter().all(|status| *status == Status::Unreachable) {
            CommandExit::Unreachable
        } else {
            CommandExit::Failed
        }
    }
}
