//! Puts the turns' requests to the person at the terminal, one at a time.

use std::collections::VecDeque;
use std::io::Write;

use console::style;
use tokio::sync::oneshot;

use super::screen::{Floor, Screen};
use crate::fleet::Subject;
use crate::protocol::{Answer, Request, RequestKind};
use crate::text::spelled_out;

#[derive(Default)]
pub(super) struct Asker {
    waiting: VecDeque<Question>,
    /// Held while the first question is on the screen.
    floor: Option<Floor>,
}

pub(super) struct Question {
    pub subject: Subject,
    pub request: Request,
    pub reply: oneshot::Sender<Answer>,
}

impl Asker {
    pub fn push(&mut self, question: Question) {
        self.waiting.push_back(question);
    }

    /// Moves on as far as it can without waiting, so that the other hosts do not wait either.
    pub fn tick(&mut self, screen: &Screen) {
        while let Some(question) = self.waiting.front() {
            if question.reply.is_closed() {
                if self.floor.take().is_some() {
                    super::err("(no longer asked)");
                }
                self.waiting.pop_front();
            } else if self.floor.is_none() {
                self.floor = screen.floor();
                return self.floor.as_ref().map_or((), |_| question.put(screen));
            } else if let Some(line) = screen.typed_line() {
                let answer = question.answer(line.trim());
                self.floor = None;
                match question.request.check(&answer) {
                    // It stays first in line, and is put again.
                    Err(misfit) => super::err(spelled_out(&misfit.message)),
                    Ok(()) => {
                        drop(self.waiting.pop_front().map(|question| question.reply.send(answer)))
                    }
                }
            } else {
                return;
            }
        }
    }

    pub fn close(&mut self) {
        self.waiting.clear();
        if self.floor.take().is_some() {
            super::err("");
        }
    }
}

impl Question {
    fn put(&self, screen: &Screen) {
        screen.clear();
        screen.discard_typed();
        let subject = style(spelled_out(&self.subject.to_string())).for_stderr().bold();
        let reason = self
            .request
            .reason
            .as_ref()
            .map(|reason| format!("\n  because: {}", spelled_out(reason)));
        let ask = if self.request.kind == RequestKind::Question {
            "Your answer:"
        } else {
            "Allow? [y/N]"
        };
        let request = spelled_out(&self.request.to_string());
        let _ =
            write!(std::io::stderr(), "{subject}: {request}{}\n{ask} ", reason.unwrap_or_default());
    }

    fn answer(&self, line: &str) -> Answer {
        match self.request.kind {
            RequestKind::Question if !line.is_empty() => Answer::Text(line.to_owned()),
            _ if ["y", "yes"].contains(&line.to_lowercase().as_str()) => Answer::Approve,
            _ => Answer::Deny,
        }
    }
}
