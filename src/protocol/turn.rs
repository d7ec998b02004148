//! The events that a turn reports while it runs, and its result.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Approval, TaskChanges};

/// The most warnings that a result holds.
const WARNING_LIMIT: usize = 100;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", rename_all_fields = "camelCase")]
pub enum TurnEvent {
    /// The turn has entered this phase.
    Phase { phase: TurnPhase },
    /// The next piece of the message that Codex is writing.
    Delta { text: String },
    /// The message that the deltas have built is complete.
    MessageEnd,
    /// The agent has started a command.
    Command { command: String },
    /// The agent has started to patch these files.
    Edit { paths: Vec<String> },
    /// The agent has called any other tool, or a sub-agent.
    Tool { name: String },
    /// The model could not be reached, and Codex is trying again.
    Retrying { message: String },
    /// `--verify` has failed, and the agent gets its output for the `number`th time.
    Repairing { number: u32 },
    /// The account's limit is used up, and the turn sleeps until this time.
    Waiting { until: jiff::Timestamp },
    Asked {
        #[serde(rename = "request")]
        approval: Approval,
    },
    Answered {
        #[serde(rename = "requestId")]
        approval_number: u64,
    },
    /// Files are on their way to or from the host. Only the controller sends this event.
    Transfer(TransferProgress),
    /// From a later release.
    #[serde(other)]
    Other,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TransferProgress {
    pub bytes: u64,
    pub total_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum TurnPhase {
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

/// What is known of a turn so far.
#[serde_with::skip_serializing_none]
#[serde_with::apply(Vec => #[serde(skip_serializing_if = "Vec::is_empty")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct TurnResult {
    pub thread_id: Option<String>,
    pub turn_id: Option<String>,
    pub model: Option<String>,
    /// The sandbox in force, as Codex reports it.
    pub sandbox: Option<String>,
    /// The host's own permission profile, if one is in force.
    pub permissions: Option<String>,
    pub cwd: Option<String>,
    pub worktree: Option<String>,
    /// The process id of Codex or its toybox, while the turn runs.
    pub pid: Option<u32>,
    pub final_message: Option<String>,
    /// The agent's other messages to the user.
    pub messages: Vec<AgentMessage>,
    /// Codex's warnings, and ours about this turn.
    pub warnings: Vec<String>,
    /// The final message as JSON, once it fits the output schema.
    pub output: Option<Value>,
    /// The tokens of the thread and of its sub-agents.
    pub usage: Option<TokenUsage>,
    /// Set if the turn ran into the limit of the account's plan.
    pub usage_limit: Option<UsageLimit>,
    /// Set while the turn sleeps under `--on-limit wait`.
    pub waiting_until: Option<jiff::Timestamp>,
    /// Each prompt that was sent, if the turn has `--repair` or `--on-limit wait`.
    pub rounds: Vec<TurnRound>,
    /// How many sub-agents worked on the turn.
    #[serde(skip_serializing_if = "super::is_default")]
    pub sub_agents: usize,
    /// The goal that the agent set itself, on which Codex kept working after the first answer.
    pub goal: Option<String>,
    pub changes: Option<TaskChanges>,
    pub verify: Option<VerifyResult>,
    /// The approval that the turn waits for in `needs_input`.
    #[serde(rename = "request")]
    pub approval: Option<Approval>,
    /// The journal keeps the pending approval here, and not in the field above, until a person has
    /// seen it.
    #[serde(rename = "unshown")]
    pub unshown_approval: Option<Approval>,
    /// The approval that this command has just answered.
    pub answered: Option<Approval>,
    /// The approvals that were declined, by Codex's automatic reviewer or with nobody to ask.
    pub declined: Vec<Approval>,
    /// The approval that the turn was waiting for when it was stopped.
    pub unanswered: Option<Approval>,
    /// The turn ended before its prompt was sent to Codex.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub unsent: bool,
    /// Under `--first`, whether this attempt or another has won. Only a command's report has it.
    pub won: Option<bool>,
    /// The turn was withdrawn while it waited for a slot, and its task went to this host.
    pub moved_to: Option<String>,
    /// The command that was to send the turn died first. The next that follows the job sends it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub abandoned: bool,
    /// The start of the prompt. Only a job's history has it.
    pub prompt: Option<String>,
}

impl TurnResult {
    /// Adds a warning, unless the result has it already.
    pub fn warn(&mut self, warning: &str) {
        let is_known = self.warnings.iter().any(|known| known == warning);
        if !is_known && self.warnings.len() < WARNING_LIMIT {
            self.warnings.push(warning.to_owned());
        }
    }

    /// How many questions the agent asked without waiting that nobody has answered.
    pub fn open_question_count(&self) -> usize {
        let questions = self.messages.iter().filter(|said| said.kind == MessageKind::Question);
        questions.filter(|asked| !asked.answered).map(|asked| asked.question_count.max(1)).sum()
    }

    /// A line for each round, question, alert and warning, to show beside the answer.
    pub fn remarks(&self) -> impl Iterator<Item = String> {
        let said = self.messages.iter().filter_map(|message| {
            let lead = match message.kind {
                MessageKind::Question if message.answered => "Codex asked",
                MessageKind::Question => "Codex asks",
                MessageKind::Alert => "Codex alerts you",
                MessageKind::Answer | MessageKind::Commentary => return None,
            };
            Some(format!("{lead}: {}", message.text))
        });
        let warnings = self.warnings.iter().map(|warning| format!("warning: {warning}"));
        self.round_lines().chain(said).chain(warnings)
    }

    /// `final_message`, after the parts of the answer that the agent sent before it.
    pub fn whole_answer(&self, final_message: Option<&str>) -> String {
        let earlier = self.messages.iter().filter(|message| message.kind == MessageKind::Answer);
        let parts: Vec<_> = earlier.map(|message| &*message.text).chain(final_message).collect();
        parts.join("\n\n")
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AgentMessage {
    pub kind: MessageKind,
    pub text: String,
    /// How many questions the text holds.
    #[serde(default, rename = "questionCount", skip_serializing_if = "super::is_default")]
    pub question_count: usize,
    /// For a question: the user has steered the turn since it was asked.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub answered: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MessageKind {
    /// The agent asked this, and went on without the answer.
    Question,
    /// The agent says what it is doing.
    Commentary,
    /// An answer, or a part of one, that came before the final message.
    Answer,
    /// The agent wanted the user to know this at once. A kind from a later release is shown as one.
    #[serde(other)]
    Alert,
}

impl MessageKind {
    /// Whether the agent sent it to the user while it went on working.
    pub fn is_urgent(self) -> bool {
        matches!(self, Self::Question | Self::Alert)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct UsageLimit {
    /// `None` if the provider did not say.
    pub resets_at: Option<jiff::Timestamp>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct TokenUsage {
    pub input_tokens: u64,
    pub cached_input_tokens: u64,
    pub output_tokens: u64,
    pub reasoning_output_tokens: u64,
    pub total_tokens: u64,
}

impl TokenUsage {
    #[must_use]
    pub fn plus(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }

    #[must_use]
    pub fn minus(self, other: Self) -> Self {
        self.combine(other, u64::saturating_sub)
    }

    fn combine(self, other: Self, by: fn(u64, u64) -> u64) -> Self {
        let combined = |count: fn(Self) -> u64| by(count(self), count(other));
        Self {
            input_tokens: combined(|usage| usage.input_tokens),
            cached_input_tokens: combined(|usage| usage.cached_input_tokens),
            output_tokens: combined(|usage| usage.output_tokens),
            reasoning_output_tokens: combined(|usage| usage.reasoning_output_tokens),
            total_tokens: combined(|usage| usage.total_tokens),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct VerifyResult {
    pub exit_code: i32,
    /// The end of the command's stdout and stderr.
    pub output: String,
}

/// One prompt of a turn that can repair its work or wait for a limit.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct TurnRound {
    pub kind: RoundKind,
    pub turn_id: Option<String>,
    /// The start of the round's last message.
    pub final_message: Option<String>,
    /// The tokens of this round alone.
    pub usage: Option<TokenUsage>,
    /// Whether the round changed any file. `None` if that is not known.
    pub changed: Option<bool>,
    pub verify: Option<VerifyResult>,
}

/// Why a round's prompt was sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum RoundKind {
    /// It is the user's.
    #[default]
    Prompt,
    /// `--verify` had failed.
    Repair,
    /// A limit had cut the round before it short. A kind from a later release is shown as this one.
    #[serde(other)]
    #[strum(to_string = "resumed after a limit")]
    Resume,
}
