//! Renders the result of a turn as text, and advises which command to run next.

use indexmap::IndexSet;
use serde_json::Value;

use crate::cli::Context;
use crate::cli::output::table::{self, Cell};
use crate::cli::output::{Goal, Show, Shown};
use crate::fleet::job::Until;
use crate::fleet::{Entry, Report};
use crate::protocol::{Changes, RequestKind, Status};
use crate::text::{count, one_line, spelled_out};

/// Shows each answer as it comes. Answers that must fit a schema are shown as one table at the end.
pub fn turns(until: Until, is_structured: bool) -> Show {
    let goal = if until == Until::Now { Goal::Started } else { Goal::Done };
    let show =
        Show::each(move |entry| describe_turn(entry, is_structured)).advice(advice).goal(goal);
    if is_structured { show.and_table(answer_table) } else { show }
}

pub fn changed(files: usize, added: u64, removed: u64) -> String {
    format!("{} changed, +{added} -{removed}", count(files, "file"))
}

fn describe_turn(entry: &Entry, is_structured: bool) -> Shown {
    let result = entry.result().cloned().unwrap_or_default();
    let status = entry.outcome.status;
    let facts = [
        result.sandbox.as_ref().filter(|_| !status.is_live()).map(|name| format!("sandbox {name}")),
        result.changes.as_ref().filter(|_| status.is_final()).and_then(describe_changes),
        result
            .verify
            .as_ref()
            .filter(|verify| verify.exit_code == 0)
            .map(|_| "verified".to_owned()),
    ];
    let facts = facts.into_iter().flatten().collect::<Vec<_>>().join(" · ");
    let note = result.remarks().chain([facts]).filter(|line| !line.is_empty());
    let note = note.collect::<Vec<_>>().join("\n");
    let body = match (&result.request, &result.answered) {
        (Some(approval), _) => {
            let reason = approval.reason.as_ref().map(|reason| format!("\nbecause: {reason}"));
            spelled_out(&format!("{approval}{}", reason.unwrap_or_default()))
        }
        (_, Some(approval)) => format!("answered; {}", spelled_out(&approval.to_string())),
        _ if is_structured && result.output.is_some() => {
            let has_more_to_say = !result.warnings.is_empty()
                || result.messages.iter().any(|message| message.kind.is_urgent());
            let note = if has_more_to_say { note } else { String::new() };
            return Shown { body: String::new(), note };
        }
        _ => result.whole_answer(result.final_message.as_deref()),
    };
    match &result.prompt {
        Some(prompt) => Shown { body: format!("> {}\n{body}", one_line(prompt, 100)), note },
        None => Shown { body, note },
    }
}

fn describe_changes(changes: &Changes) -> Option<String> {
    if changes.is_unseen() {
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

/// A column for each key of the answers.
fn answer_table(report: &Report) -> String {
    let output = |entry: &Entry| match entry.result()?.output.as_ref()? {
        Value::Object(fields) => Some(fields.clone()),
        other => Some([("answer".to_owned(), other.clone())].into_iter().collect()),
    };
    let keys: IndexSet<_> = report
        .entries
        .iter()
        .filter_map(|entry| output(entry))
        .flat_map(|fields| fields.into_iter().map(|(key, _)| key))
        .collect();
    table::by_host(report, &keys.iter().map(String::as_str).collect::<Vec<_>>(), |entry| {
        let fields = output(entry)?;
        let cell = |key: &String| match fields.get(key) {
            Some(Value::String(text)) => Cell::from(text),
            value => value.map(Value::to_string).unwrap_or_default().into(),
        };
        Some(keys.iter().map(cell).collect())
    })
}

fn advice(report: &Report) -> Vec<String> {
    let Some(job) = &report.job else { return Vec::new() };
    let any = |is: fn(Status) -> bool| report.entries.iter().any(|entry| is(entry.outcome.status));
    let waits_on = |is: fn(RequestKind) -> bool| {
        let waiting =
            report.entries.iter().filter(|entry| entry.outcome.status == Status::NeedsInput);
        waiting
            .filter_map(|entry| entry.result()?.request.as_ref())
            .any(|approval| is(approval.kind))
    };
    let lines = [
        (
            any(|status| matches!(status, Status::Queued | Status::Running)),
            format!("`codex-fleet job wait {job}` gets the results"),
        ),
        (
            waits_on(|kind| kind != RequestKind::Question),
            format!("answer with `codex-fleet job approve {job}` or `codex-fleet job deny {job}`"),
        ),
        (
            waits_on(|kind| kind == RequestKind::Question),
            format!("answer with `codex-fleet job reply {job} TEXT`"),
        ),
        (
            report.entries.iter().any(|entry| entry.outcome.never_started()),
            format!("`codex-fleet job retry {job}` starts what did not start"),
        ),
    ];
    lines.into_iter().filter(|(applies, _)| *applies).map(|(_, line)| line).collect()
}

/// As [`turns`], for a command that leaves new turns to the hosts' runners.
pub fn started(context: &Context, until: Until, is_structured: bool) -> Show {
    let ssh = context.ssh().clone();
    turns(until, is_structured).advice(move |report| {
        let is_left = until == Until::Now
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
