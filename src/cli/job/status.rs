//! `--status`, which narrows a job to the tasks that have certain statuses.

use std::collections::BTreeMap;

use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::cli::{CommandContext, CommandResult, output, usage_error};
use crate::fleet::ReportSubject;
use crate::fleet::job::{JobManager, JobSelection};
use crate::journal::JournalTurn;
use crate::protocol::Status;
use crate::text::{one_line, pluralize};

const STATUS_NAMES: [&str; 12] = [
    "ok",
    "failed",
    "blocked",
    "timed_out",
    "canceled",
    "unreachable",
    "skipped",
    "unknown",
    "queued",
    "running",
    "needs_input",
    "any",
];

#[derive(clap::Args, Clone, Default)]
pub struct StatusFilter {
    /// Only the tasks that have this status now; repeatable, or joined by commas
    #[arg(long, value_name = "STATUS", value_delimiter = ',')]
    #[arg(value_parser = PossibleValuesParser::new(STATUS_NAMES).map(WantedStatus::named))]
    status: Vec<WantedStatus>,
}

#[derive(Clone, Copy, PartialEq)]
enum WantedStatus {
    Only(Status),
    Any,
}

impl WantedStatus {
    fn named(word: String) -> Self {
        serde_json::from_value(word.into()).map_or(Self::Any, Self::Only)
    }
}

impl StatusFilter {
    pub fn of(status: Status) -> Self {
        Self { status: vec![WantedStatus::Only(status)] }
    }

    pub fn is_given(&self) -> bool {
        !self.status.is_empty()
    }

    pub fn takes(&self, status: Status) -> bool {
        self.takes_all() || self.status.contains(&WantedStatus::Only(status))
    }

    /// Keeps the tasks that have a wanted status, and returns the others. Except in a dry run, the
    /// hosts are first asked about the tasks that the journal has not seen end.
    pub async fn narrow(
        &self,
        context: &CommandContext,
        jobs: &JobManager,
        selection: &mut JobSelection,
    ) -> CommandResult<Vec<JournalTurn>> {
        if !self.takes_all() && !context.global.dry_run {
            jobs.refresh(selection).await?;
        }
        Ok(selection.turns.extract_if(.., |turn| !self.takes(turn.outcome.status)).collect())
    }

    /// As [`Self::narrow`], but it is an error if no task is left.
    pub async fn require_some(
        &self,
        context: &CommandContext,
        jobs: &JobManager,
        selection: &mut JobSelection,
    ) -> CommandResult<Vec<JournalTurn>> {
        let left_out = self.narrow(context, jobs, selection).await?;
        if !selection.turns.is_empty() {
            return Ok(left_out);
        }
        let is_wanted = |word: &&str| self.status.contains(&WantedStatus::named(word.to_string()));
        let wanted = STATUS_NAMES.into_iter().filter(is_wanted).collect::<Vec<_>>().join(" or ");
        let job = &selection.job.id;
        let found = by_status(&left_out);
        Err(usage_error(format!("job {job} has no task that is {wanted}; it has {found}")))
    }

    fn takes_all(&self) -> bool {
        !self.is_given() || self.status.contains(&WantedStatus::Any)
    }
}

/// For example, `1 failed task (gpu02/lint), 2 running tasks (gpu[03-04]/docs)`.
pub fn by_status(turns: &[JournalTurn]) -> String {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for turn in turns {
        groups.entry(turn.outcome.status).or_default().push(ReportSubject::of(turn));
    }
    let describe = |(status, subjects): (Status, Vec<ReportSubject>)| {
        let names = one_line(&output::subject_names(&subjects), 60);
        format!("{} ({names})", pluralize(subjects.len(), &format!("{status} task")))
    };
    groups.into_iter().map(describe).collect::<Vec<_>>().join(", ")
}
