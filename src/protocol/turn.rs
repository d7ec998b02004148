//! What a turn reports on the way, and what comes of it.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Changes, Request};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", rename_all_fields = "camelCase")]
pub enum TurnEvent {
    Phase {
        phase: Phase,
    },
    /// The next piece of the message that Codex is writing.
    Delta {
        text: String,
    },
    /// The message that the deltas spelled out is complete.
    MessageEnd,
    Command {
        command: String,
    },
    Edit {
        paths: Vec<String>,
    },
    Tool {
        name: String,
    },
    /// The model could not be reached, and Codex is trying again.
    Retrying {
        message: String,
    },
    Asked {
        request: Request,
    },
    Answered {
        request_id: u64,
    },
    /// From a later release.
    #[serde(other)]
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Connecting,
    Reconnecting,
    /// Waiting for a free slot on the host.
    Queued,
    Starting,
    Setup,
    Working,
    Verifying,
    Stopping,
}

impl std::fmt::Display for Phase {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// What is known of a turn so far.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct TurnResult {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub thread_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub turn_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// The sandbox in force, as Codex reports it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sandbox: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub worktree: Option<String>,
    /// The process that holds the turn, while it does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub final_message: Option<String>,
    /// The final message as JSON, once it fits the output schema.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub changes: Option<Changes>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verify: Option<Verify>,
    /// What the turn waits for in `needs_input`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request: Option<Request>,
    /// In the journal, in place of `request`, until a person has been shown it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unshown: Option<Request>,
    /// What this command has just answered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub answered: Option<Request>,
    /// What was declined because nobody could answer.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub declined: Vec<Request>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Usage {
    pub input_tokens: u64,
    pub cached_input_tokens: u64,
    pub output_tokens: u64,
    pub reasoning_output_tokens: u64,
    pub total_tokens: u64,
}

impl Usage {
    #[must_use]
    pub fn plus(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }

    #[must_use]
    pub fn minus(self, other: Self) -> Self {
        self.combine(other, u64::saturating_sub)
    }

    fn combine(self, other: Self, by: fn(u64, u64) -> u64) -> Self {
        Self {
            input_tokens: by(self.input_tokens, other.input_tokens),
            cached_input_tokens: by(self.cached_input_tokens, other.cached_input_tokens),
            output_tokens: by(self.output_tokens, other.output_tokens),
            reasoning_output_tokens: by(
                self.reasoning_output_tokens,
                other.reasoning_output_tokens,
            ),
            total_tokens: by(self.total_tokens, other.total_tokens),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Verify {
    pub exit_code: i32,
    /// The end of its stdout and stderr.
    pub output: String,
}
