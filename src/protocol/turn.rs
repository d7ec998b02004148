//! One turn: what is asked, what is reported on the way, and what comes of it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::delegation::Delegate;
use super::{Handling, Request, TurnOptions};

/// Codex's limit, in characters.
pub const PROMPT_LIMIT: usize = 1 << 20;

/// No character takes more than four bytes, and no line end more than two.
pub const PROMPT_BYTES: usize = 4 * PROMPT_LIMIT;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct TurnRequest {
    /// Names this turn on the host: its runner, and its processes.
    pub id: String,
    /// Names the snapshots and the worktree on the host, which a task's turns share.
    pub place: String,
    pub prompt: Arc<str>,
    pub options: TurnOptions,
    pub thread_id: Option<String>,
    /// Whether the options that a delegation began with count only as far as `options` allow them.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub resets: bool,
    /// What Codex's own lists are to call the thread.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub thread_name: Option<String>,
    /// The delegation's record then decides the thread and the folder.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delegation: Option<Delegate>,
    /// Where to work, from the workspace.
    pub cwd: Option<String>,
    /// Whether its folder must lie in the workspace, wherever links lead.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub confined: bool,
    pub worktree: Option<Worktree>,
    pub setup: Option<String>,
    pub verify: Option<String>,
    pub require_changes: bool,
    pub output_schema: Option<Value>,
    pub handling: Handling,
    pub timeout_ms: Option<u64>,
}

impl TurnRequest {
    /// Whether its thread may have earlier turns.
    pub fn continues_thread(&self) -> bool {
        self.thread_id.is_some() || self.delegation.as_ref().is_some_and(|it| it.step.is_send())
    }

    /// Equal for two requests that ask for the same work, whoever waits for it and for how long.
    pub fn fingerprint(&self) -> String {
        let work = Self { handling: Handling::Decline, timeout_ms: None, ..self.clone() };
        super::digest(&[&serde_json::json!(work).to_string()])
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Worktree {
    pub when: WorktreeWhen,
    /// HEAD, if `None`.
    pub base: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum WorktreeWhen {
    /// Fail outside a repository.
    Always,
    InRepository,
    /// Only below the top of a checkout, which another task may then share.
    InSubfolder,
}

impl std::fmt::Display for WorktreeWhen {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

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

/// The difference between two snapshots of a checkout.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Changes {
    /// HEAD when the task began; `None` before a repository's first commit.
    pub base_commit: Option<String>,
    pub files: Vec<FileChange>,
    /// Changed files beyond those listed.
    #[serde(skip_serializing_if = "is_zero")]
    pub more_files: usize,
    /// Untracked files and folders that were too large to snapshot; `.` if none could be taken.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unwatched: Vec<String>,
}

impl Changes {
    /// Of a checkout that has not been looked at since the turn began.
    pub fn unseen(base_commit: Option<String>) -> Self {
        Self { base_commit, unwatched: vec![".".to_owned()], ..Self::default() }
    }

    pub fn is_unseen(&self) -> bool {
        self.unwatched == ["."]
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct FileChange {
    /// From the top of the checkout.
    pub path: String,
    /// `added`, `modified`, `deleted` or `renamed`.
    pub status: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub renamed_from: Option<String>,
    /// Lines; `None` in a binary file.
    pub added: Option<u64>,
    pub removed: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Verify {
    pub exit_code: i32,
    /// The end of its stdout and stderr.
    pub output: String,
}

fn is_zero(n: &usize) -> bool {
    *n == 0
}
