//! Asks at the terminal for approvals, one at a time, and sends each answer back to its turn.

use std::collections::VecDeque;
use std::io::Write;

use console::style;
use tokio::sync::oneshot;

use super::screen::{ScreenLock, TerminalScreen};
use crate::fleet::ReportSubject;
use crate::protocol::{Approval, ApprovalAnswer, ApprovalKind};
use crate::text::escape_controls;

#[derive(Default)]
pub(super) struct ApprovalQueue {
    waiting: VecDeque<QueuedApproval>,
    /// Held while the first approval is on the screen.
    lock: Option<ScreenLock>,
}

pub(super) struct QueuedApproval {
    pub subject: ReportSubject,
    pub approval: Approval,
    pub reply: oneshot::Sender<ApprovalAnswer>,
}

impl ApprovalQueue {
    pub fn push(&mut self, queued: QueuedApproval) {
        self.waiting.push_back(queued);
    }

    /// Prints the next approval or reads an answer. It never blocks, so other hosts' events go on.
    pub fn tick(&mut self, screen: &TerminalScreen) {
        while let Some(queued) = self.waiting.front() {
            if queued.reply.is_closed() {
                if self.lock.take().is_some() {
                    super::write_stderr("(no longer asked)");
                }
                self.waiting.pop_front();
            } else if self.lock.is_none() {
                self.lock = screen.try_lock();
                return self.lock.as_ref().map_or((), |_| queued.print(screen));
            } else if let Some(line) = screen.typed_line() {
                let answer = queued.answer(line.trim());
                self.lock = None;
                match queued.approval.check(&answer) {
                    // The approval stays first in the queue, so it is asked again.
                    Err(invalid) => super::write_stderr(escape_controls(&invalid.message)),
                    Ok(()) => {
                        drop(self.waiting.pop_front().map(|queued| queued.reply.send(answer)))
                    }
                }
            } else {
                return;
            }
        }
    }

    /// Drops all approvals, and ends the line of one that is on the screen.
    pub fn close(&mut self) {
        self.waiting.clear();
        if self.lock.take().is_some() {
            super::write_stderr("");
        }
    }
}

impl QueuedApproval {
    fn print(&self, screen: &TerminalScreen) {
        screen.clear();
        screen.discard_typed();
        let subject = style(escape_controls(&self.subject.to_string())).for_stderr().bold();
        let approval = escape_controls(&self.approval.to_string());
        let reason = self.approval.reason.as_deref().map(escape_controls);
        let reason = reason.map(|reason| format!("\n  because: {reason}")).unwrap_or_default();
        let is_question = self.approval.kind == ApprovalKind::Question;
        let cue = if is_question { "Your answer:" } else { "Allow? [y/N]" };
        let _ = write!(std::io::stderr(), "{subject}: {approval}{reason}\n{cue} ");
    }

    fn answer(&self, line: &str) -> ApprovalAnswer {
        match self.approval.kind {
            ApprovalKind::Question if !line.is_empty() => ApprovalAnswer::Text(line.to_owned()),
            _ if super::is_yes(line) => ApprovalAnswer::Approve,
            _ => ApprovalAnswer::Deny,
        }
    }
}
