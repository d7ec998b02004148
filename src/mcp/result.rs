//! Turns a fleet's report into a tool's result. Every tool that covers several hosts uses this one
//! shape, which is cut to a size that an agent can read whole.

use std::collections::BTreeMap;

use indexmap::IndexSet;
use rmcp::model::{ContentBlock, IntoContents};
use rmcp::schemars::{self, JsonSchema};
use serde::Serialize;
use serde_json::{Value, json};

use crate::fleet::{FleetReport, ReportEntry};
use crate::inventory::fold_names;
use crate::protocol::{Fault, Status};
use crate::text::truncate;

/// The most bytes in the rows of one result. Codex cuts the middle out of a result of about 40 KB.
pub const RESULT_BYTES: usize = 30_000;

const ROW_LIMIT: usize = 100;

/// No text is cut shorter than this, so that ids stay whole.
const MIN_TEXT_BYTES: usize = 64;

#[serde_with::skip_serializing_none]
#[derive(Debug, Default, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ToolResult {
    pub job: Option<String>,
    /// Whether every turn of the job has ended, well or not.
    pub done: Option<bool>,
    /// The call to make next, exactly as it stands.
    pub next: Option<NextCall>,
    /// What to know or do about this result.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    /// The hosts with each status, as a pattern that `hosts` takes.
    pub statuses: BTreeMap<String, String>,
    pub results: Vec<ResultRow>,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct NextCall {
    pub tool: &'static str,
    pub arguments: serde_json::Map<String, Value>,
}

#[serde_with::skip_serializing_none]
#[derive(Debug, Serialize, JsonSchema)]
pub struct ResultRow {
    pub host: String,
    pub task: Option<String>,
    /// ok, failed, blocked, timed_out, canceled, unreachable, skipped, unknown, queued, running or needs_input.
    #[schemars(with = "String")]
    pub status: Status,
    pub result: Option<Value>,
    /// Has `code`, `message`, and often a `hint`.
    pub error: Option<Value>,
    /// Some of its text or lists were cut to fit.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub clipped: bool,
}

/// The reason that a call was refused.
#[derive(Debug)]
pub struct ToolError(Fault);

impl ToolResult {
    /// `result` picks the parts of each entry that an agent needs.
    pub fn of<T>(
        report: &FleetReport<T>,
        result: impl Fn(&ReportEntry<T>) -> Option<Value>,
    ) -> Self {
        let mut entries: Vec<_> = report.entries.iter().map(|entry| &**entry).collect();
        if entries.len() > ROW_LIMIT {
            entries.sort_by_key(|entry| is_routine(entry.outcome.status));
        }
        Self::of_first(report, entries, RESULT_BYTES, result)
    }

    /// Makes rows for the first of `entries`, as many as fit in `budget` bytes.
    pub fn of_first<T>(
        report: &FleetReport<T>,
        entries: Vec<&ReportEntry<T>>,
        budget: usize,
        result: impl Fn(&ReportEntry<T>) -> Option<Value>,
    ) -> Self {
        let mut hosts = BTreeMap::<_, IndexSet<_>>::new();
        for entry in &report.entries {
            hosts.entry(entry.outcome.status).or_default().insert(entry.subject.host.as_str());
        }
        let statuses =
            hosts.into_iter().map(|(status, hosts)| (status.to_string(), host_pattern(hosts)));

        let row = |entry: &ReportEntry<T>| ResultRow {
            host: entry.subject.host.to_string(),
            task: entry.subject.task.clone(),
            status: entry.outcome.status,
            result: result(entry).map(without_nulls).filter(|result| *result != json!({})),
            error: entry.outcome.error.as_ref().map(|fault| json!(fault)),
            clipped: false,
        };
        let results = fit_rows(entries.into_iter().take(ROW_LIMIT).map(row).collect(), budget);

        let mut notes = Vec::new();
        if let left @ 1.. = report.entries.len() - results.len() {
            notes.push(format!("{left} more results are left out. Narrow `hosts` to see them."));
        }
        if results.iter().any(|row| row.clipped) {
            notes.push(match report.entries.len() {
                1 => "The result was cut to fit.".to_owned(),
                _ => "Results marked `clipped` were cut to fit. Name one host for more.".to_owned(),
            });
        }
        let job = report.job.as_deref().map(str::to_owned);
        Self { job, notes, statuses: statuses.collect(), results, ..Self::default() }
    }

    pub fn whole(report: &FleetReport<Value>) -> Self {
        Self::of(report, |entry| entry.outcome.result.clone())
    }

    #[must_use]
    pub fn note(mut self, note: impl Into<String>) -> Self {
        self.notes.push(note.into());
        self
    }
}

impl NextCall {
    pub fn new(tool: &'static str, arguments: impl Serialize) -> Self {
        let arguments = without_nulls(json!(arguments)).as_object().cloned().unwrap_or_default();
        Self { tool, arguments }
    }
}

impl From<Fault> for ToolError {
    fn from(fault: Fault) -> Self {
        Self(fault)
    }
}

impl IntoContents for ToolError {
    fn into_contents(self) -> Vec<ContentBlock> {
        let error = clip(&json!({"error": self.0}), RESULT_BYTES / 4, &mut false);
        vec![ContentBlock::text(error.to_string())]
    }
}

/// Host names as a pattern, of bounded length.
pub fn host_pattern<'a>(hosts: impl IntoIterator<Item = &'a str>) -> String {
    let pattern = fold_names(hosts);
    if pattern.len() > 1000 { format!("{}…", truncate(&pattern, 1000)) } else { pattern }
}

/// Whether the status needs no action from the agent.
pub fn is_routine(status: Status) -> bool {
    matches!(status, Status::Ok | Status::Queued | Status::Running)
}

pub fn without_nulls(value: Value) -> Value {
    match value {
        Value::Object(fields) => {
            let fields = fields.into_iter().filter(|(_, value)| !value.is_null());
            fields.map(|(name, value)| (name, without_nulls(value))).collect()
        }
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        other => other,
    }
}

/// Cuts the longest texts and lists first, so that one host's long answer does not shorten others.
fn fit_rows(rows: Vec<ResultRow>, budget: usize) -> Vec<ResultRow> {
    let size = |row: &ResultRow| json!(row).to_string().len() + 1;
    let mut limit = budget;
    loop {
        let cut = |row: &ResultRow| {
            let mut clipped = false;
            let mut part = |value: &Option<Value>| Some(clip(value.as_ref()?, limit, &mut clipped));
            let result = part(&row.result);
            let error = part(&row.error);
            let host = row.host.clone();
            ResultRow { host, task: row.task.clone(), result, error, clipped, ..*row }
        };
        let mut bytes_left = budget;
        let mut fits = |row: &ResultRow| {
            bytes_left.checked_sub(size(row)).map(|left| bytes_left = left).is_some()
        };
        let kept: Vec<_> = rows.iter().map(cut).take_while(&mut fits).collect();
        if kept.len() == rows.len() || limit == MIN_TEXT_BYTES {
            return kept;
        }
        limit = (limit * 7 / 8).max(MIN_TEXT_BYTES);
    }
}

/// Cuts each text to `limit` bytes, and each list to one item for every 32 of those bytes.
pub fn clip(value: &Value, limit: usize, clipped: &mut bool) -> Value {
    match value {
        Value::String(text) if text.len() > limit => {
            *clipped = true;
            format!("{}…", truncate(text, limit)).into()
        }
        Value::Array(items) => {
            let most = limit / 32;
            *clipped |= items.len() > most;
            items.iter().take(most).map(|item| clip(item, limit, clipped)).collect()
        }
        Value::Object(fields) => {
            fields.iter().map(|(name, field)| (name.clone(), clip(field, limit, clipped))).collect()
        }
        small => small.clone(),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use proptest::prelude::*;

    use super::*;
    use crate::fleet::ReportSubject;
    use crate::protocol::{FaultCode, Outcome};

    fn answer(outcomes: impl IntoIterator<Item = Outcome<Value>>) -> ToolResult {
        let entry = |(n, outcome)| {
            let subject = ReportSubject { host: format!("gpu{n:03}").parse().unwrap(), task: None };
            Arc::new(ReportEntry { subject, outcome, duration_ms: None })
        };
        let entries = (1..).zip(outcomes).map(entry).collect();
        ToolResult::whole(&FleetReport { job: None, entries })
    }

    fn final_message(text: String) -> Outcome<Value> {
        Outcome::ok(json!({"finalMessage": text}))
    }

    #[test]
    fn a_long_answer_is_cut_and_the_short_ones_are_not() {
        let answer = answer([1 << 20, 200, 200].map(|length| final_message("x".repeat(length))));
        let clipped: Vec<_> = answer.results.iter().map(|row| row.clipped).collect();
        assert_eq!(clipped, [true, false, false]);
        assert!(json!(answer.results[0]).to_string().len() > RESULT_BYTES * 3 / 4);
    }

    #[test]
    fn with_over_a_hundred_hosts_failures_come_first() {
        let fine = std::iter::repeat_n(final_message("hi".to_owned()), 499);
        let answer = answer(fine.chain([Fault::new(FaultCode::TurnFailed, "no").into()]));
        assert_eq!((answer.results.len(), answer.results[0].host.as_str()), (ROW_LIMIT, "gpu500"));
        assert_eq!(json!(answer.statuses), json!({"failed": "gpu500", "ok": "gpu[001-499]"}));
        assert!(answer.notes[0].starts_with("400 more"));
    }

    proptest! {
        #![proptest_config(crate::seeded(16))]

        #[test]
        fn a_hundred_hosts_all_fit(
            lengths in prop::collection::vec(0..5000_usize, 100),
            letter in "[x語\"\n]",
        ) {
            let answer = answer(lengths.iter().map(|length| final_message(letter.repeat(*length))));
            prop_assert_eq!(answer.results.len(), 100);
            prop_assert!(json!(answer).to_string().len() < RESULT_BYTES + 500);
        }
    }
}
