//! What Codex may ask of a person in the middle of a turn.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Request {
    /// Counts from 0 within the turn.
    pub id: u64,
    pub kind: RequestKind,
    /// The command, the files, the permissions or the question.
    pub subject: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RequestKind {
    Command,
    Edit,
    Permissions,
    /// A tool of an MCP server wants consent.
    Tool,
    Question,
}

impl Request {
    /// Words never grant permission, and permission answers no question.
    pub fn takes(&self, answer: &Answer) -> bool {
        match answer {
            Answer::Approve => self.kind != RequestKind::Question,
            Answer::Text(_) => self.kind == RequestKind::Question,
            Answer::Deny => true,
        }
    }
}

impl std::fmt::Display for Request {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let wish = match self.kind {
            RequestKind::Command => "wants to run",
            RequestKind::Edit => "wants to edit",
            RequestKind::Permissions => "wants permissions",
            RequestKind::Tool => "wants to use a tool",
            RequestKind::Question => "asks",
        };
        write!(f, "Codex {wish}: {}", self.subject)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Approve,
    Deny,
    Text(String),
}

/// What a turn does with a request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Handling {
    /// Nobody can answer: decline, and end `blocked`.
    #[default]
    Decline,
    /// Wait in `needs_input` for an answer.
    Hold,
}
