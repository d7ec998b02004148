//! Renders a job's state as a tool's result, with notes that tell the agent what to do next.

use std::collections::HashSet;

use indexmap::IndexSet;
use rmcp::schemars::{self, JsonSchema};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::McpServer;
use super::hosts::HostsArgument;
use super::result::{NextCall, ToolResult, host_pattern, is_routine};
use crate::fleet::service::JobState;
use crate::fleet::{FleetReport, ReportEntry};
use crate::inventory::HostName;
use crate::journal::TurnScope;
use crate::protocol::{ApprovalKind, MessageKind, Status, TurnResult};

/// With more results than this, ids and paths are left out to make room for the answers.
const DETAILED_RESULT_LIMIT: usize = 10;

const READ_ONLY_NOTE: &str = "Codex can only read this code, unless the host's own configuration \
    allows more. To let it edit, the user can set `sandbox` in the inventory.";

/// A job, or some of it.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct JobParams {
    /// The job's id, or the requestId that started it.
    pub job: String,
    /// Only these hosts of the job: names, groups, globs or ranges.
    pub hosts: Option<HostsArgument>,
    /// Only this task, in a job whose results have `task`.
    pub task: Option<String>,
}

/// When the answers of the hosts that have finished are included.
#[derive(Clone, Copy, PartialEq)]
pub enum AnswerTiming {
    Now,
    /// Once no turn is queued or running, so that repeated waits do not fill the agent's context.
    AtTheEnd,
}

impl McpServer {
    pub(super) async fn job_result(
        &self,
        state: JobState,
        params: JobParams,
        timing: AnswerTiming,
    ) -> ToolResult {
        let mut statuses = state.report.entries.iter().map(|entry| entry.outcome.status);
        let withholds_answers = timing == AnswerTiming::AtTheEnd
            && statuses.any(|status| matches!(status, Status::Queued | Status::Running));
        if !withholds_answers {
            self.service.monitor.mark_shown(&state.selection, TurnScope::Current).await;
        }
        let without_runner = state.hosts_without_runner().into_iter().collect();
        let result =
            render(&state.report, params, state.is_done(), withholds_answers, &without_runner);
        if state.may_be_read_only { result.note(READ_ONLY_NOTE) } else { result }
    }
}

/// The result of canceling or steering, whose report has each turn's latest status.
pub fn control_result(report: &FleetReport, params: JobParams, is_done: bool) -> ToolResult {
    render(report, params, is_done, false, &HashSet::new())
}

fn render(
    report: &FleetReport,
    params: JobParams,
    is_done: bool,
    withholds_answers: bool,
    without_runner: &HashSet<&HostName>,
) -> ToolResult {
    let mut result = ToolResult::of(report, |entry| {
        let is_withheld = withholds_answers && is_routine(entry.outcome.status);
        let turn = entry.result()?;
        Some(if is_withheld { progress(turn) } else { summarize_turn(turn, report.entries.len()) })
    });
    let job = report.job.as_ref().map(ToString::to_string).unwrap_or_default();
    result.notes.extend(advice(report, &job, without_runner));
    if withholds_answers && report.entries.iter().any(|entry| entry.outcome.status == Status::Ok) {
        result = result.note("Answers come at the end. codex_job_status has those so far.");
    }
    let next = (!is_done).then(|| NextCall::new("codex_job_wait", JobParams { job, ..params }));
    ToolResult { done: Some(is_done), next, ..result }
}

fn advice(report: &FleetReport, job: &str, without_runner: &HashSet<&HostName>) -> Vec<String> {
    let mut notes = Vec::new();
    let mut note = |applies: &dyn Fn(&ReportEntry) -> bool, text: &str| {
        let entries = report.entries.iter().filter(|entry| applies(entry));
        let hosts: IndexSet<_> = entries.map(|entry| entry.subject.host.as_str()).collect();
        if !hosts.is_empty() {
            notes.push(format!("{}: {text}", host_pattern(hosts)));
        }
    };
    let approval_kind = |entry: &ReportEntry| Some(entry.result()?.approval.as_ref()?.kind);
    note(
        &|entry| approval_kind(entry) == Some(ApprovalKind::Question),
        "Codex has asked a question. Answer it with codex_job_reply, giving that host as `hosts`.",
    );
    note(
        &|entry| approval_kind(entry).is_some_and(|kind| kind != ApprovalKind::Question),
        &format!(
            "Codex waits for permission, which only a person may give. Ask the user to read the \
             request with `codex-fleet job show {job}`, and to run `codex-fleet job approve {job}` \
             or `codex-fleet job deny {job}`. Do not run these yourself. Wait again afterwards."
        ),
    );
    note(
        &|entry| entry.outcome.status == Status::Unknown,
        "contact was lost, and the turn may have run. Do not start it again. Another wait asks \
         the host again; if that does not help, tell the user.",
    );
    note(
        &|entry| entry.outcome.status == Status::Unreachable,
        "nothing was started. The same call with the same requestId tries only these again.",
    );
    note(
        &|entry| entry.outcome.status == Status::Skipped,
        "these were not started. The same call with the same requestId starts them.",
    );
    note(
        &|entry| entry.result().is_some_and(|turn| turn.waiting_until.is_some()),
        "the account's limit is used up. The turn goes on by itself at `waitsForLimitUntil`.",
    );
    note(
        &|entry| without_runner.contains(&entry.subject.host),
        "no runner holds the turn, so it will not outlive the server or command that started \
         it. Wait for its end before you finish.",
    );
    notes
}

/// What explains a turn that is taking long. It is short, since every wait repeats it.
fn progress(result: &TurnResult) -> Value {
    json!({
        "waitsForLimitUntil": result.waiting_until,
        "repairs": Some(result.repair_count()).filter(|repairs| *repairs > 0),
    })
}

/// The parts of a turn's result that an agent needs, in a job with `task_count` results.
fn summarize_turn(result: &TurnResult, task_count: usize) -> Value {
    let changes = result.changes.as_ref().filter(|changes| !changes.is_unmeasured());
    let messages: Vec<_> =
        result.messages.iter().filter(|message| message.kind != MessageKind::Commentary).collect();
    let mut summary = json!({
        "finalMessage": result.final_message,
        "messages": Some(messages).filter(|messages| !messages.is_empty()),
        "warnings": Some(&result.warnings).filter(|warnings| !warnings.is_empty()),
        "request": result.approval,
        "won": result.won,
        "verified": result.verify.as_ref().map(|verify| verify.exit_code == 0),
        "declined": Some(&result.declined).filter(|declined| !declined.is_empty()),
        "filesChanged": changes.map(|changes| changes.files.len() + changes.more_files),
        "leftOut": changes.map(|changes| &changes.left_out).filter(|left_out| !left_out.is_empty()),
    });
    for (name, value) in progress(result).as_object().into_iter().flatten() {
        summary[name] = value.clone();
    }
    if task_count <= DETAILED_RESULT_LIMIT {
        let rounds: Vec<_> = result.round_lines().collect();
        summary["rounds"] = json!(Some(rounds).filter(|rounds| !rounds.is_empty()));
        summary["model"] = json!(result.model);
        summary["verify"] = json!(result.verify);
        summary["sandbox"] = json!(result.sandbox);
        summary["threadId"] = json!(result.thread_id);
        summary["worktree"] = json!(result.worktree);
        summary["usage"] = json!(result.usage);
    }
    summary
}
