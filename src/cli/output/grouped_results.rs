//! Prints each entry's text and error as it finishes. An entry is held for a moment, so that hosts
//! with equal results are printed once, under all their names.

use std::fmt::Write;
use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use console::style;
use indexmap::IndexMap;

use super::EntryText;
use super::labels::{paint, subject_names};
use crate::fleet::{ReportEntry, ReportSubject};
use crate::protocol::{Fault, HintContext, Status};
use crate::text::{format_duration, printable};

/// A group is printed when it has not grown for this long, or has been held ten times as long.
const HOLD: Duration = Duration::from_millis(1500);

/// Past this many bytes, results are not held at all.
const HOLD_LIMIT: usize = 32 << 20;

#[derive(Default)]
pub(super) struct GroupedResults {
    groups: IndexMap<GroupKey, ResultGroup>,
    bytes: usize,
    /// Whether the command has one host or task, whose result then needs no name.
    pub is_single: bool,
    pub is_patch: bool,
}

#[derive(PartialEq, Eq, Hash)]
struct GroupKey {
    status: Status,
    text: EntryText,
    /// The error, with `HOST` in place of the host's name.
    error: Option<Fault>,
}

struct ResultGroup {
    members: Vec<(usize, ReportSubject)>,
    first_error: Option<Fault>,
    longest_ms: Option<u64>,
    first_added: Instant,
    last_added: Instant,
}

impl GroupedResults {
    pub fn add<T>(&mut self, index: usize, entry: &ReportEntry<T>, text: EntryText) {
        let error = &entry.outcome.error;
        if text == EntryText::default() && error.is_none() {
            return;
        }
        let generic = |text: &str| with_host_placeholder(text, entry.subject.host.as_str());
        let generic_error = error.as_ref().map(|fault| Fault {
            code: fault.code,
            message: generic(&fault.message),
            hint: fault.hint.as_ref().map(|hint| hint.map_text(generic)),
        });
        let size = text.stdout.len() + text.stderr.len();
        let key = GroupKey { status: entry.outcome.status, text, error: generic_error };
        let group = self.groups.entry(key).or_insert_with(|| {
            self.bytes += size;
            ResultGroup {
                members: Vec::new(),
                first_error: error.clone(),
                longest_ms: None,
                first_added: Instant::now(),
                last_added: Instant::now(),
            }
        });
        group.members.push((index, entry.subject.clone()));
        group.last_added = Instant::now();
        group.longest_ms = group.longest_ms.max(entry.duration_ms);
    }

    pub fn is_due(&self) -> bool {
        self.is_full() || self.groups.values().any(ResultGroup::is_due)
    }

    pub fn is_full(&self) -> bool {
        self.bytes > HOLD_LIMIT
    }

    pub fn print_due(&mut self, hints: &HintContext) {
        let is_full = self.is_full();
        self.print(hints, |group| is_full || group.is_due())
    }

    pub fn print_all(&mut self, hints: &HintContext) {
        self.print(hints, |_| true)
    }

    fn print(&mut self, hints: &HintContext, is_chosen: impl Fn(&ResultGroup) -> bool) {
        let mut chosen: Vec<_> = self.groups.extract_if(.., |_, group| is_chosen(group)).collect();
        chosen.iter_mut().for_each(|(_, group)| group.members.sort_by_key(|(index, _)| *index));
        chosen.sort_by_key(|(key, group)| (key.error.is_some(), group.members[0].0));
        for (key, group) in chosen {
            self.bytes -= key.text.stdout.len() + key.text.stderr.len();
            self.print_group(hints, key, group);
        }
    }

    fn print_group(&self, hints: &HintContext, key: GroupKey, group: ResultGroup) {
        let GroupKey { status, text, error } = key;
        let count = group.members.len();
        let names = subject_names(group.members.iter().map(|(_, subject)| subject));
        let label = if count > 1 { format!("{names} ({count})") } else { names.clone() };
        let [stdout, stderr] = [&text.stdout, &text.stderr].map(|text| printable(text));
        let has_text = !stdout.is_empty() || !stderr.is_empty();
        let has_heading = has_text && !self.is_single && io::stdout().is_terminal();
        let prefix =
            if self.is_single || has_heading { String::new() } else { format!("{names}: ") };

        let mut lines = String::new();
        if has_heading {
            let time = group.longest_ms.map(Duration::from_millis).map(format_duration);
            let time = style(time.unwrap_or_default()).dim();
            let _ = writeln!(lines, "{} {} {time}", paint(status, "●"), style(&label).bold());
        }
        for line in stdout.lines() {
            let line = if self.is_patch { paint_patch(line) } else { style(line) };
            let _ = writeln!(lines, "{prefix}{line}");
        }
        super::write_stdout(lines);
        for line in stderr.lines() {
            super::write_stderr(style(format_args!("{prefix}{line}")).for_stderr().dim());
        }
        if let Some(fault) = if count > 1 { error } else { group.first_error } {
            let message = printable(&fault.message).replace('\n', "\n  ");
            let label = style(label).for_stderr().bold();
            let status = paint(status, status).for_stderr();
            super::write_stderr(format_args!("{label}: {status}: {message}"));
            fault.hint.inspect(|hint| super::print_hint(&hint.completed(hints)));
        }
    }
}

impl ResultGroup {
    fn is_due(&self) -> bool {
        self.last_added.elapsed() >= HOLD || self.first_added.elapsed() >= 10 * HOLD
    }
}

/// Replaces the word `name` by `HOST`, so that the same error on different hosts compares equal.
fn with_host_placeholder(text: &str, name: &str) -> String {
    let is_word = |c: char| c.is_alphanumeric() || c == '-' || c == '_';
    let mut generic = String::new();
    let mut copied = 0;
    for (at, _) in text.match_indices(name) {
        if !text[..at].ends_with(is_word) && !text[at + name.len()..].starts_with(is_word) {
            generic.extend([&text[copied..at], "HOST"]);
            copied = at + name.len();
        }
    }
    generic + &text[copied..]
}

fn paint_patch(line: &str) -> console::StyledObject<&str> {
    let is_header = ["diff ", "+++ ", "--- "].iter().any(|start| line.starts_with(start));
    match line {
        _ if is_header => style(line).bold(),
        _ if line.starts_with('+') => style(line).green(),
        _ if line.starts_with('-') => style(line).red(),
        _ if line.starts_with("@@") => style(line).cyan(),
        _ => style(line),
    }
}
