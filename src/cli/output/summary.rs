//! The last line of a command: how many hosts have each status, the time, the tokens and the job.

use std::collections::BTreeMap;
use std::time::Duration;

use super::labels::{paint, subject_names};
use crate::fleet::{FleetReport, HostResult, ReportEntry, ReportSubject};
use crate::protocol::{JobId, Status};
use crate::text::{format_duration, one_line, pluralize};

/// Sums over the results. They are taken from the events, since a streamed report has no results.
#[derive(Default)]
pub(super) struct ResultTotals {
    tokens: u64,
    open_questions: usize,
    /// The tasks that asked those questions.
    askers: Vec<ReportSubject>,
    is_asker_running: bool,
}

impl ResultTotals {
    pub fn add<T: HostResult>(&mut self, entry: &ReportEntry<T>) {
        let Some(result) = entry.result().and_then(T::as_turn) else { return };
        self.tokens =
            self.tokens.saturating_add(result.usage.map_or(0, |usage| usage.total_tokens));
        let questions = result.open_question_count();
        if questions > 0 {
            self.open_questions += questions;
            self.askers.push(entry.subject.clone());
            self.is_asker_running |= entry.outcome.status.is_live();
        }
    }

    pub fn advice(&self, job: &JobId) -> Option<String> {
        let verb = if self.is_asker_running { "steer" } else { "reply" };
        (self.open_questions > 0)
            .then(|| format!("answer with `codex-fleet job {verb} {job} TEXT`"))
    }
}

/// For example, `14 ok, 1 unreachable (gpu02) in 8.1s · 1,540 tokens · job k7f3q2`.
pub(super) fn summary<T>(report: &FleetReport<T>, time: Duration, totals: &ResultTotals) -> String {
    let mut by_status = BTreeMap::<_, Vec<_>>::new();
    for entry in &report.entries {
        by_status.entry(entry.outcome.status).or_default().push(&entry.subject);
    }
    let counts = by_status.into_iter().map(|(status, subjects)| {
        let count = paint(status, format!("{} {status}", subjects.len())).for_stderr();
        match status == Status::Ok || subjects.len() == report.entries.len() {
            true => count.to_string(),
            false => format!("{count} ({})", one_line(&subject_names(subjects), 60)),
        }
    });
    let parts = [
        Some(format!("{} in {}", counts.collect::<Vec<_>>().join(", "), format_duration(time))),
        (totals.open_questions > 0).then(|| {
            let askers = one_line(&subject_names(&totals.askers), 60);
            let text =
                format!("{} unanswered ({askers})", pluralize(totals.open_questions, "question"));
            paint(Status::NeedsInput, text).for_stderr().to_string()
        }),
        (totals.tokens > 0).then(|| format!("{} tokens", indicatif::HumanCount(totals.tokens))),
        report.job.as_ref().map(|job| format!("job {job}")),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(" · ")
}
