//! The lines that `job watch` prints: the agent's messages, commands and edits, led by their host.

use std::collections::HashMap;

use console::style;

use crate::fleet::ReportSubject;
use crate::protocol::TurnEvent;
use crate::text::{escape_controls, one_line, printable};

/// An unfinished line is printed anyway once it has this many bytes.
const LONGEST_LINE: usize = 4096;

#[derive(Default)]
pub(super) struct TranscriptLines {
    /// The unfinished last line of each turn's message.
    partial: HashMap<usize, String>,
}

impl TranscriptLines {
    pub fn has_printed_messages(&self, index: usize) -> bool {
        self.partial.contains_key(&index)
    }

    /// The whole lines that this event adds.
    pub fn lines(&mut self, index: usize, subject: &ReportSubject, event: &TurnEvent) -> String {
        let dimmed = |text: String| style(one_line(&text, 400)).dim().to_string();
        let text = match event {
            TurnEvent::Delta { text } => {
                let partial = self.partial.entry(index).or_default();
                partial.push_str(text);
                let whole_lines = partial.rfind('\n').map_or(0, |newline| newline + 1);
                let end = if partial.len() > LONGEST_LINE { partial.len() } else { whole_lines };
                printable(partial.drain(..end).as_str())
            }
            TurnEvent::MessageEnd => {
                printable(&std::mem::take(self.partial.entry(index).or_default()))
            }
            TurnEvent::Command { command } => dimmed(format!("$ {command}")),
            TurnEvent::Edit { paths } => dimmed(format!("editing {}", paths.join(", "))),
            TurnEvent::Tool { name } => dimmed(format!("calling {name}")),
            TurnEvent::Retrying { message } => dimmed(format!("retrying: {message}")),
            TurnEvent::Repairing { number } => dimmed(format!("--verify failed; repair {number}")),
            TurnEvent::Waiting { until } => {
                dimmed(format!("waiting for the limit until {}", crate::text::format_utc(*until)))
            }
            TurnEvent::Asked { approval } => {
                style(escape_controls(&approval.to_string())).yellow().to_string()
            }
            TurnEvent::Phase { .. }
            | TurnEvent::Answered { .. }
            | TurnEvent::Transfer(_)
            | TurnEvent::Other => String::new(),
        };
        let name = style(printable(&format!("{subject}:"))).bold();
        text.lines().map(|line| format!("{name} {line}\n")).collect()
    }
}
