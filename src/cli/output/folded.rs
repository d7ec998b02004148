//! Prints results as they finish, holding each for a moment so that equal ones are printed once.

use std::fmt::Write;
use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use console::style;
use indexmap::IndexMap;

use super::Shown;
use super::summary::{names, paint};
use crate::fleet::{Entry, Subject};
use crate::protocol::{Fault, HintContext, Status};
use crate::text::{duration, printable};

/// A result is printed once no equal one has come for this long, or once it has been held ten times that.
const HOLD: Duration = Duration::from_millis(1500);

/// Past this many bytes, results are not held at all.
const HOLD_LIMIT: usize = 32 << 20;

#[derive(Default)]
pub(super) struct Folded {
    groups: IndexMap<Words, Group>,
    bytes: usize,
    /// The command has one subject, so its result needs no name.
    pub is_single: bool,
    pub is_patch: bool,
}

#[derive(PartialEq, Eq, Hash)]
struct Words {
    status: Status,
    shown: Shown,
    /// With `HOST` for the host's name.
    error: Option<Fault>,
}

struct Group {
    members: Vec<(usize, Subject)>,
    first_error: Option<Fault>,
    longest_ms: Option<u64>,
    first: Instant,
    last: Instant,
}

impl Folded {
    pub fn add<T>(&mut self, index: usize, entry: &Entry<T>, shown: Shown) {
        let error = &entry.outcome.error;
        if shown == Shown::default() && error.is_none() {
            return;
        }
        let general = |text: &str| without_name(text, entry.subject.host.as_str());
        let error_words = error.as_ref().map(|it| Fault {
            code: it.code,
            message: general(&it.message),
            hint: it.hint.as_ref().map(|hint| hint.map_text(general)),
        });
        let (size, now) = (shown.body.len() + shown.note.len(), Instant::now());
        let group = self
            .groups
            .entry(Words { status: entry.outcome.status, shown, error: error_words })
            .or_insert_with(|| {
                self.bytes += size;
                Group {
                    members: Vec::new(),
                    first_error: error.clone(),
                    longest_ms: None,
                    first: now,
                    last: now,
                }
            });
        group.members.push((index, entry.subject.clone()));
        (group.last, group.longest_ms) = (now, group.longest_ms.max(entry.duration_ms));
    }

    pub fn is_due(&self) -> bool {
        self.is_full() || self.groups.values().any(Group::is_due)
    }

    pub fn is_full(&self) -> bool {
        self.bytes > HOLD_LIMIT
    }

    pub fn print_due(&mut self, aim: &HintContext) {
        let is_full = self.is_full();
        self.print(aim, |group| is_full || group.is_due())
    }

    pub fn print_all(&mut self, aim: &HintContext) {
        self.print(aim, |_| true)
    }

    fn print(&mut self, aim: &HintContext, is_chosen: impl Fn(&Group) -> bool) {
        let mut chosen: Vec<_> = self.groups.extract_if(.., |_, group| is_chosen(group)).collect();
        chosen.iter_mut().for_each(|(_, group)| group.members.sort_by_key(|(index, _)| *index));
        chosen.sort_by_key(|(words, group)| (words.error.is_some(), group.members[0].0));
        for (words, group) in chosen {
            self.bytes -= words.shown.body.len() + words.shown.note.len();
            self.print_group(aim, words, group);
        }
    }

    fn print_group(&self, aim: &HintContext, Words { status, shown, error }: Words, group: Group) {
        let count = group.members.len();
        let names = names(group.members.iter().map(|(_, subject)| subject));
        let label = if count > 1 { format!("{names} ({count})") } else { names.clone() };
        let (body, note) = (printable(&shown.body), printable(&shown.note));
        let has_heading =
            !self.is_single && io::stdout().is_terminal() && !(body.is_empty() && note.is_empty());
        let prefix =
            if self.is_single || has_heading { String::new() } else { format!("{names}: ") };

        let mut text = String::new();
        if has_heading {
            let time =
                group.longest_ms.map(|ms| duration(Duration::from_millis(ms))).unwrap_or_default();
            let _ = writeln!(
                text,
                "{} {} {}",
                paint(status, "●"),
                style(&label).bold(),
                style(time).dim()
            );
        }
        for line in body.lines() {
            let line = if self.is_patch { paint_patch(line) } else { style(line) };
            let _ = writeln!(text, "{prefix}{line}");
        }
        super::out(text);
        for line in note.lines() {
            super::err(style(format_args!("{prefix}{line}")).for_stderr().dim());
        }
        if let Some(fault) = if count > 1 { error } else { group.first_error } {
            let message = printable(&fault.message).replace('\n', "\n  ");
            super::err(format_args!(
                "{}: {}: {message}",
                style(label).for_stderr().bold(),
                paint(status, status).for_stderr()
            ));
            fault.hint.inspect(|hint| super::hint(&hint.completed(aim)));
        }
    }
}

impl Group {
    fn is_due(&self) -> bool {
        self.last.elapsed() >= HOLD || self.first.elapsed() >= 10 * HOLD
    }
}

/// `text` with `HOST` wherever `name` stands as a word, so that errors about different hosts can be equal.
fn without_name(text: &str, name: &str) -> String {
    let is_word = |c: char| c.is_alphanumeric() || c == '-' || c == '_';
    let (mut general, mut copied) = (String::new(), 0);
    for (at, _) in text.match_indices(name) {
        if !text[..at].ends_with(is_word) && !text[at + name.len()..].starts_with(is_word) {
            general.extend([&text[copied..at], "HOST"]);
            copied = at + name.len();
        }
    }
    general + &text[copied..]
}

fn paint_patch(line: &str) -> console::StyledObject<&str> {
    match line {
        _ if ["diff ", "+++ ", "--- "].iter().any(|start| line.starts_with(start)) => {
            style(line).bold()
        }
        _ if line.starts_with('+') => style(line).green(),
        _ if line.starts_with('-') => style(line).red(),
        _ if line.starts_with("@@") => style(line).cyan(),
        _ => style(line),
    }
}
