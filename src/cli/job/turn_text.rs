//! Renders the result of a turn as text, and advises which command to run next.

use indexmap::IndexSet;
use serde_json::Value;

use crate::cli::CommandContext;
use crate::cli::output::table::{self, TableCell};
use crate::cli::output::{EntryText, ResultPresentation, SuccessCriterion};
use crate::fleet::job::FollowUntil;
use crate::fleet::{FleetReport, ReportEntry};
use crate::protocol::{ApprovalKind, Outcome, Status, TaskChanges};
use crate::text::{escape_controls, one_line, pluralize};

/// Shows each answer as it comes. Answers that must fit a schema are shown as one table at the end.
pub fn turns(until: FollowUntil, is_structured: bool) -> ResultPresentation {
    let waits = until != FollowUntil::FirstStatus;
    let goal = if waits { SuccessCriterion::Done } else { SuccessCriterion::Started };
    let show = ResultPresentation::each(move |entry| describe_turn(entry, is_structured));
    let show = show.advice(advice).success_if(goal);
    if is_structured { show.and_table(answer_table) } else { show }
}

pub fn changed(files: usize, added: u64, removed: u64) -> String {
    format!("{} changed, +{added} -{removed}", pluralize(files, "file"))
}

fn describe_turn(entry: &ReportEntry, is_structured: bool) -> EntryText {
    let result = entry.result().cloned().unwrap_or_default();
    let status = entry.outcome.status;
    let is_verified = result.verify.as_ref().is_some_and(|verify| verify.exit_code == 0);
    let facts = [
        result.sandbox.as_ref().filter(|_| !status.is_live()).map(|name| format!("sandbox {name}")),
        result.changes.as_ref().filter(|_| status.is_final()).and_then(describe_changes),
        is_verified.then(|| "verified".to_owned()),
    ];
    let facts = facts.into_iter().flatten().collect::<Vec<_>>().join(" · ");
    let stderr = result.remarks().chain([facts]).filter(|line| !line.is_empty());
    let stderr = stderr.collect::<Vec<_>>().join("\n");
    let stdout = match (&result.approval, &result.answered) {
        (Some(approval), _) => {
            let reason = approval.reason.as_ref().map(|reason| format!("\nbecause: {reason}"));
            escape_controls(&format!("{approval}{}", reason.unwrap_or_default()))
        }
        (_, Some(approval)) => format!("answered; {}", escape_controls(&approval.to_string())),
        _ if is_structured && result.output.is_some() => {
            let has_more_to_say = !result.warnings.is_empty()
                || result.messages.iter().any(|message| message.kind.is_urgent());
            return EntryText::stderr(if has_more_to_say { &stderr } else { "" });
        }
        _ => result.whole_answer(result.final_message.as_deref()),
    };
    let prompt = result.prompt.as_ref().map(|prompt| format!("> {}\n", one_line(prompt, 100)));
    EntryText { stdout: prompt.unwrap_or_default() + &stdout, stderr }
}

fn describe_changes(changes: &TaskChanges) -> Option<String> {
    if changes.is_unmeasured() {
        return Some("changes unknown".to_owned());
    }
    let added = changes.files.iter().filter_map(|file| file.added).fold(0, u64::saturating_add);
    let removed = changes.files.iter().filter_map(|file| file.removed).fold(0, u64::saturating_add);
    let files = changes.files.len().saturating_add(changes.more_files);
    let left_out =
        changes.left_out.kinds().map(|(kind, paths)| format!("{kind}: {}", paths.join(", ")));
    let parts = (files > 0).then(|| changed(files, added, removed)).into_iter().chain(left_out);
    Some(parts.collect::<Vec<_>>().join(" · ")).filter(|text| !text.is_empty())
}

fn answer_table(report: &FleetReport) -> String {
    let output = |entry: &ReportEntry| match entry.result()?.output.as_ref()? {
        Value::Object(fields) => Some(fields.clone()),
        other => Some([("answer".to_owned(), other.clone())].into_iter().collect()),
    };
    let outputs = report.entries.iter().filter_map(|entry| output(entry));
    let keys: IndexSet<_> = outputs.flatten().map(|(key, _)| key).collect();
    table::by_host(report, &keys.iter().map(String::as_str).collect::<Vec<_>>(), |entry| {
        let fields = output(entry)?;
        let cell = |key: &String| match fields.get(key) {
            Some(Value::String(text)) => TableCell::from(text),
            value => value.map(Value::to_string).unwrap_or_default().into(),
        };
        Some(keys.iter().map(cell).collect())
    })
}

fn advice(report: &FleetReport) -> Vec<String> {
    let Some(job) = &report.job else { return Vec::new() };
    let outcomes = || report.entries.iter().map(|entry| &entry.outcome);
    let waiting = report.entries.iter().filter(|entry| entry.outcome.status == Status::NeedsInput);
    let approvals: Vec<_> = waiting.filter_map(|entry| entry.result()?.approval.as_ref()).collect();
    let mut lines = Vec::new();
    if outcomes().any(|outcome| matches!(outcome.status, Status::Queued | Status::Running)) {
        lines.push(format!("`codex-fleet job wait {job}` gets the results"));
    }
    if approvals.iter().any(|approval| approval.kind != ApprovalKind::Question) {
        let commands = format!("`codex-fleet job approve {job}` or `codex-fleet job deny {job}`");
        lines.push(format!("answer with {commands}"));
    }
    if approvals.iter().any(|approval| approval.kind == ApprovalKind::Question) {
        lines.push(format!("answer with `codex-fleet job reply {job} TEXT`"));
    }
    match report.winners().collect::<Vec<_>>()[..] {
        [] => {}
        [winner] => lines
            .push(format!("{winner} has won; `codex-fleet job apply {job}` brings its changes")),
        ref winners => {
            lines.push(format!("{} have won", crate::cli::output::subject_names(winners.to_vec())))
        }
    }
    let is_decided =
        |outcome: &&Outcome| outcome.result.as_ref().is_some_and(|result| result.won.is_some());
    if outcomes().any(|outcome| outcome.never_started() && !is_decided(&outcome)) {
        lines.push(format!("`codex-fleet job retry {job}` starts what did not start"));
    }
    lines
}

/// As [`turns`], for a command that leaves new turns to the hosts' runners.
pub fn started(
    context: &CommandContext,
    until: FollowUntil,
    is_structured: bool,
) -> ResultPresentation {
    let ssh = context.ssh().clone();
    turns(until, is_structured).advice(move |report| {
        let is_left = until == FollowUntil::FirstStatus
            && report.entries.iter().any(|entry| entry.outcome.status.is_live());
        let leaving = if ssh.has_forwarded_agent() {
            "The hosts have taken the work, but your forwarded SSH agent goes when you disconnect. \
             The turns can use it only while a command such as `job wait` follows them."
        } else {
            "The hosts have taken the work, and it is safe to disconnect."
        };
        is_left.then(|| leaving.to_owned()).into_iter().chain(advice(report)).collect()
    })
}
