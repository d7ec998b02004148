//! Words for the result of a turn, and for what to do next.

use indexmap::IndexSet;
use serde_json::Value;

use crate::cli::Context;
use crate::cli::output::table::{self, Cell};
use crate::cli::output::{Goal, Show, Shown};
use crate::fleet::job::Until;
use crate::fleet::{Entry, Report};
use crate::protocol::{Changes, MessageKind, RequestKind, Status};
use crate::text::{count, one_line, spelled_out};

/// Answers as they come; or, where they fit a schema, as one table at the end.
pub fn turns(until: Until, is_structured: bool) -> Show {
    let goal = if until == Until::Now { Goal::Started } else { Goal::Done };
    let show = Show::each(move |entry| turn(entry, is_structured)).advice(advice).goal(goal);
    if is_structured { show.and_table(answers) } else { show }
}

pub fn changed(files: usize, added: u64, removed: u64) -> String {
    format!("{} changed, +{added} -{removed}", count(files, "file"))
}

fn turn(entry: &Entry, is_structured: bool) -> Shown {
    let result = entry.result().cloned().unwrap_or_default();
    let facts = [
        result
            .sandbox
            .filter(|_| !entry.outcome.status.is_live())
            .map(|sandbox| format!("sandbox {sandbox}")),
        result.changes.filter(|_| entry.outcome.status.is_final()).and_then(|it| changes(&it)),
        result.verify.filter(|verify| verify.exit_code == 0).map(|_| "verified".to_owned()),
    ];
    let facts = facts.into_iter().flatten().collect::<Vec<_>>().join(" · ");
    let warnings = result.warnings.iter().map(|warning| format!("warning: {warning}"));
    let said = result.messages.iter().filter_map(|message| match message.kind {
        MessageKind::Question if message.answered => Some(format!("Codex asked: {}", message.text)),
        MessageKind::Question => Some(format!("Codex asks: {}", message.text)),
        MessageKind::Alert => Some(format!("Codex alerts you: {}", message.text)),
        MessageKind::Answer | MessageKind::Commentary => None,
    });
    let note = said.chain(warnings).chain([facts]).filter(|line| !line.is_empty());
    let note = note.collect::<Vec<_>>().join("\n");
    let body = match (result.request, result.answered) {
        (Some(request), _) => {
            let reason = request.reason.as_ref().map(|reason| format!("\nbecause: {reason}"));
            spelled_out(&format!("{request}{}", reason.unwrap_or_default()))
        }
        (_, Some(request)) => format!("answered; {}", spelled_out(&request.to_string())),
        _ if is_structured && result.output.is_some() => {
            let has_more_to_say = !result.warnings.is_empty()
                || result.messages.iter().any(|message| message.kind.is_urgent());
            return Shown {
                body: String::new(),
                note: if has_more_to_say { note } else { String::new() },
            };
        }
        _ => {
            let earlier =
                result.messages.into_iter().filter(|message| message.kind == MessageKind::Answer);
            earlier
                .map(|message| message.text)
                .chain(result.final_message)
                .collect::<Vec<_>>()
                .join("\n\n")
        }
    };
    match &result.prompt {
        Some(prompt) => Shown { body: format!("> {}\n{body}", one_line(prompt, 100)), note },
        None => Shown { body, note },
    }
}

fn changes(changes: &Changes) -> Option<String> {
    if changes.is_unseen() {
        return Some("changes unknown".to_owned());
    }
    let (added, removed) =
        changes.files.iter().fold((0, 0), |(added, removed): (u64, u64), file| {
            (
                added.saturating_add(file.added.unwrap_or(0)),
                removed.saturating_add(file.removed.unwrap_or(0)),
            )
        });
    let files = changes.files.len().saturating_add(changes.more_files);
    let left_out =
        changes.left_out.kinds().map(|(kind, paths)| format!("{kind}: {}", paths.join(", ")));
    let parts = (files > 0).then(|| changed(files, added, removed)).into_iter().chain(left_out);
    Some(parts.collect::<Vec<_>>().join(" · ")).filter(|text| !text.is_empty())
}

/// A column for each key of the answers.
fn answers(report: &Report) -> String {
    let output = |entry: &Entry| match entry.result()?.output.as_ref()? {
        Value::Object(fields) => Some(fields.clone()),
        other => Some([("answer".to_owned(), other.clone())].into_iter().collect()),
    };
    let keys: IndexSet<_> = report
        .entries
        .iter()
        .filter_map(|entry| output(entry))
        .flat_map(|it| it.into_iter().map(|(key, _)| key))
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
        let waiting = report.entries.iter().filter(|it| it.outcome.status == Status::NeedsInput);
        waiting.filter_map(|it| it.result()?.request.as_ref()).any(|it| is(it.kind))
    };
    let lines = [
        (
            any(|it| matches!(it, Status::Queued | Status::Running)),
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
