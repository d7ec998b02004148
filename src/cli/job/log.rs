//! `job log`: prints what was said and run in each task's thread.

use super::JobSelectionArgs;
use crate::cli::output::{EntryText, ResultPresentation};
use crate::cli::{CommandContext, CommandResult};
use crate::codex::LogEntry;
use crate::fleet::job::{JobManager, TaskLog};

pub async fn run(context: &CommandContext, choice: &JobSelectionArgs) -> CommandResult {
    let read = async |jobs: JobManager, selection| Ok(jobs.log(&selection).await);
    choice.act(context, "read its thread", ResultPresentation::each_result(describe), read).await
}

fn describe(log: &TaskLog) -> EntryText {
    let mut parts: Vec<_> = log.entries.iter().map(describe_entry).collect();
    let verify = log.verify.as_ref();
    parts.extend(verify.map(|verify| command("--verify", Some(verify.exit_code), &verify.output)));
    let status = log.turn_status;
    let note = if status.is_final() { String::new() } else { format!("the turn is {status}") };
    EntryText { stdout: parts.join("\n"), stderr: note }
}

fn describe_entry(entry: &LogEntry) -> String {
    match entry {
        LogEntry::Prompt { text } => indent("> ", text),
        LogEntry::Message { text } => text.clone(),
        LogEntry::Command { command: text, exit_code, output } => {
            command(&format!("$ {text}"), *exit_code, output)
        }
        LogEntry::Edit { paths, status } => format!("edit {status}: {}", paths.join(", ")),
        LogEntry::Tool { name } => format!("called {name}"),
        LogEntry::Error { message } => format!("error: {message}"),
    }
}

fn command(heading: &str, exit_code: Option<i32>, output: &str) -> String {
    let failure = exit_code.filter(|code| *code != 0).map(|code| format!("  (exit status {code})"));
    let output = Some(indent("  ", output)).filter(|output| !output.is_empty());
    [heading.to_owned()].into_iter().chain(output).chain(failure).collect::<Vec<_>>().join("\n")
}

fn indent(lead: &str, text: &str) -> String {
    text.lines().map(|line| format!("{lead}{line}")).collect::<Vec<_>>().join("\n")
}
