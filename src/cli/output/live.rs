//! `job watch`: what each turn says and does, a line at a time.

use std::collections::HashMap;

use console::style;

use crate::fleet::Subject;
use crate::protocol::TurnEvent;
use crate::text::{one_line, printable};

/// A line that grows past this is broken, so that it is seen.
const LONGEST_LINE: usize = 4096;

#[derive(Default)]
pub(super) struct Live {
    /// The start of the line that each turn is writing.
    partial: HashMap<usize, String>,
}

impl Live {
    /// Whether this turn's messages have been printed.
    pub fn has_spoken(&self, index: usize) -> bool {
        self.partial.contains_key(&index)
    }

    /// The whole lines that this event adds.
    pub fn lines(&mut self, index: usize, subject: &Subject, event: &TurnEvent) -> String {
        let aside = |text: String| style(one_line(&text, 400)).dim().to_string();
        let text = match event {
            TurnEvent::Delta { text } => {
                let partial = self.partial.entry(index).or_default();
                partial.push_str(text);
                let end = if partial.len() > LONGEST_LINE {
                    partial.len()
                } else {
                    partial.rfind('\n').map_or(0, |at| at + 1)
                };
                printable(partial.drain(..end).as_str())
            }
            TurnEvent::MessageEnd => {
                printable(&std::mem::take(self.partial.entry(index).or_default()))
            }
            TurnEvent::Command { command } => aside(format!("$ {command}")),
            TurnEvent::Edit { paths } => aside(format!("editing {}", paths.join(", "))),
            TurnEvent::Tool { name } => aside(format!("calling {name}")),
            TurnEvent::Retrying { message } => aside(format!("retrying: {message}")),
            TurnEvent::Asked { request } => {
                style(crate::text::spelled_out(&request.to_string())).yellow().to_string()
            }
            TurnEvent::Phase { .. } | TurnEvent::Answered { .. } | TurnEvent::Other => {
                String::new()
            }
        };
        let name = style(printable(&format!("{subject}:"))).bold();
        text.lines().map(|line| format!("{name} {line}\n")).collect()
    }
}
