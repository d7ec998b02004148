//! Keeps what the agent says to the user during a turn, within limits that protect our memory.

use crate::codex::QUOTE_LIMIT;
use crate::protocol::{AgentMessage, MessageKind, TurnResult, rpc};
use crate::text::truncate;

/// Of the messages before the last: how many are kept, and how many bytes of each.
const COUNT_LIMIT: usize = 1000;
const MESSAGE_BYTES: usize = 1 << 20;

/// Once so many bytes are kept, each further message keeps only its start.
const TOTAL_BYTES: usize = 4 << 20;

#[derive(Default)]
pub struct MessageLog {
    /// The latest message that is neither a question nor an alert.
    last: Option<AgentMessage>,
    pub earlier: Vec<AgentMessage>,
    /// Commentary is counted apart, so that it cannot crowd out a question or an answer.
    commentary_bytes: usize,
    other_bytes: usize,
    /// As much of the agent's current message as has been streamed.
    pub streamed: String,
}

impl MessageLog {
    pub fn add_delta(&mut self, delta: &str) {
        if self.streamed.len() < rpc::LINE_LIMIT {
            self.streamed.push_str(delta);
        }
    }

    /// Adds a complete message, and returns whether its text has been streamed.
    pub fn add(&mut self, message: AgentMessage) -> bool {
        if message.kind.is_urgent() {
            self.keep(message);
            return false;
        }
        if let Some(earlier) = self.last.replace(message) {
            self.keep(earlier);
        }
        !std::mem::take(&mut self.streamed).is_empty()
    }

    pub fn mark_questions_answered(&mut self) {
        for message in &mut self.earlier {
            message.answered |= message.kind == MessageKind::Question;
        }
    }

    /// If the turn was cut short in the middle of a message, the streamed part is the final message.
    pub fn report(&self, result: &mut TurnResult, was_cut_short: bool) {
        result.messages.clone_from(&self.earlier);
        result.final_message = self.last.as_ref().map(|message| message.text.clone());
        if was_cut_short && !self.streamed.is_empty() {
            result.messages.extend(self.last.clone());
            result.final_message = Some(self.streamed.clone());
        }
    }

    fn keep(&mut self, mut message: AgentMessage) {
        let is_commentary = |message: &AgentMessage| message.kind == MessageKind::Commentary;
        let kept_bytes = match is_commentary(&message) {
            true => &mut self.commentary_bytes,
            false => &mut self.other_bytes,
        };
        let limit = if *kept_bytes > TOTAL_BYTES { QUOTE_LIMIT } else { MESSAGE_BYTES };
        let kept = truncate(&message.text, limit);
        if kept.len() < message.text.len() {
            message.text = format!("{kept}\n[cut: the thread has the whole message]");
        }
        *kept_bytes += message.text.len();
        self.earlier.push(message);
        if self.earlier.len() > COUNT_LIMIT {
            let least_needed = self.earlier.iter().position(is_commentary).unwrap_or(0);
            self.earlier.remove(least_needed);
        }
    }
}
