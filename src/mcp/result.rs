//! Turns a fleet's report into a tool's result. Every tool that covers several hosts uses this one shape.

use std::collections::BTreeMap;

use indexmap::IndexSet;
use rmcp::model::{ContentBlock, IntoContents};
use rmcp::schemars::{self, JsonSchema};
use serde::Serialize;
use serde_json::{Value, json};

use super::size::{RESULT_COST, clip, cost, shorten};
use crate::fleet::{FleetReport, ReportEntry};
use crate::inventory::fold_names;
use crate::protocol::{Fault, Status};

/// The most that a pattern of hosts may cost in a status or a note, and in the arguments of `next`.
const PATTERN_COST: usize = 600;
const HOSTS_ARGUMENT_COST: usize = 4000;

#[serde_with::skip_serializing_none]
#[derive(Debug, Default, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ToolResult {
    pub job: Option<String>,
    /// Whether every turn of the job has ended, well or not.
    pub done: Option<bool>,
    /// The call to make next, exactly as it stands.
    pub next: Option<NextCall>,
    /// The call that gives the rest of this result.
    pub more: Option<NextCall>,
    /// What to know or do about this result.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    /// The hosts with each status, as a pattern that `hosts` takes.
    pub statuses: BTreeMap<String, String>,
    pub results: Vec<ResultRow>,
    /// So many rows stay first, and are not cut to make room for the others.
    #[serde(skip)]
    pub leading_rows: usize,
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
    /// For fleet_more, if it is clipped.
    pub cursor: Option<String>,
}

/// The reason that a call was refused.
#[derive(Debug)]
pub struct ToolError(Fault);

impl ToolResult {
    /// `result` picks the parts of each entry that an agent needs.
    pub fn of<T>(
        report: &FleetReport<T>,
        mut result: impl FnMut(&ReportEntry<T>) -> Option<Value>,
    ) -> Self {
        let mut hosts = BTreeMap::<_, IndexSet<_>>::new();
        let mut results = Vec::new();
        for entry in &report.entries {
            hosts.entry(entry.outcome.status).or_default().insert(entry.subject.host.as_str());
            results.push(ResultRow {
                host: entry.subject.host.to_string(),
                task: entry.subject.task.clone(),
                status: entry.outcome.status,
                result: result(entry).map(without_nulls).filter(|result| *result != json!({})),
                error: entry.outcome.error.as_ref().map(|fault| json!(fault)),
                clipped: false,
                cursor: None,
            });
        }
        let statuses =
            hosts.into_iter().map(|(status, hosts)| (status.to_string(), host_pattern(hosts)));
        let job = report.job.as_deref().map(str::to_owned);
        Self { job, statuses: statuses.collect(), results, ..Self::default() }
    }

    /// Each result exactly as its host gave it, with its nulls.
    pub fn whole(report: &FleetReport<impl Serialize>) -> Self {
        let mut whole = Self::of(report, |_| None);
        for (row, entry) in whole.results.iter_mut().zip(&report.entries) {
            row.result = entry.result().map(|result| json!(result));
        }
        whole
    }

    #[must_use]
    pub fn note(mut self, note: impl Into<String>) -> Self {
        self.notes.push(note.into());
        self
    }
}

impl ResultRow {
    pub fn without_contents(&self) -> Self {
        Self {
            host: self.host.clone(),
            task: self.task.clone(),
            status: self.status,
            result: None,
            error: None,
            clipped: false,
            cursor: None,
        }
    }
}

impl NextCall {
    /// A list of hosts that would crowd out the result is left out, so that the call is for all hosts.
    pub fn new(tool: &'static str, arguments: impl Serialize) -> Self {
        let mut arguments =
            without_nulls(json!(arguments)).as_object().cloned().unwrap_or_default();
        arguments.retain(|name, value| name != "hosts" || cost(value) <= HOSTS_ARGUMENT_COST);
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
        let error = clip(&json!({"error": self.0}), RESULT_COST / 3, &mut false);
        vec![ContentBlock::text(error.to_string())]
    }
}

/// Host names as a pattern, of bounded length.
pub fn host_pattern<'a>(hosts: impl IntoIterator<Item = &'a str>) -> String {
    shorten(&fold_names(hosts), PATTERN_COST)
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
