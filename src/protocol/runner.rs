//! The params and replies of the built-in toybox's `runner.*` methods.

use std::collections::HashSet;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{ApprovalAnswer, Fault, JobId, Outcome, RecordId, RequestId, TurnEvent, TurnSpec};

/// The folder of the files by which spares are found, under [`STATE_PATH`](super::STATE_PATH).
pub const SPARES_FOLDER: &str = "spares";

/// An ability that the first release's toybox lacks. A toybox lists its own in `toybox.initialize`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[derive(strum::VariantArray)]
pub enum ToyboxFeature {
    /// It judges a turn whose model calls tools from scripts, has sub-agents or sets a goal.
    ScriptedTools,
    /// It runs `--verify` with exactly the agent's rights, once nothing else can edit.
    ConfinedVerify,
    /// It keeps a reply in the folder to which its task was confined.
    ConfinedReply,
    /// It keeps the files that a turn means to edit, and asks a copy of a thread.
    SharedRepositories,
    /// Its deferred runs are jobs and take every option of a turn, or are scripts.
    DeferredJobs,
    /// It makes a task's worktree from a cache of code that was sent or fetched.
    CodeSources,
    /// It gives the agent the files that were attached to a prompt.
    Attachments,
    /// It repairs, waits for limits, keeps a budget of tokens and sends notices.
    Unattended,
    /// It guards the `verify` and the `setup` that an agent has asked for.
    AgentCommands,
    /// It takes a call that comes with its launch script.
    FirstCall,
}

impl ToyboxFeature {
    /// The features without which a toybox would not do what `spec` asks, each with the option that needs it.
    pub fn required_by(spec: &TurnSpec) -> impl Iterator<Item = (Self, &'static str)> {
        let TurnSpec { checks, limits, .. } = spec;
        let needs = [
            (checks.verify.is_some(), Self::ConfinedVerify, "--verify"),
            (!spec.workspace.expected_files.is_empty(), Self::SharedRepositories, "--files"),
            (
                matches!(spec.thread, super::ThreadSpec::Fork { .. }),
                Self::SharedRepositories,
                "a question to a task",
            ),
            (limits.confined && spec.is_reply(), Self::ConfinedReply, "a reply to a confined task"),
            (spec.workspace.source.is_some(), Self::CodeSources, "--from or --repo"),
            (!spec.attachments.is_empty(), Self::Attachments, "--attach"),
            (checks.verify_needs_sandbox, Self::AgentCommands, "an agent's `verify`"),
            (limits.omits_included_files, Self::AgentCommands, "an agent's `setup`"),
            (checks.repair_rounds > 0, Self::Unattended, "--repair"),
            (checks.verify_network, Self::Unattended, "--verify-network"),
            (limits.on_limit == super::LimitAction::Wait, Self::Unattended, "--on-limit wait"),
            (limits.max_tokens.is_some(), Self::Unattended, "--max-tokens"),
            (
                spec.notify.as_ref().is_some_and(|text| !text.is_empty()),
                Self::Unattended,
                "notices",
            ),
        ];
        needs
            .into_iter()
            .filter_map(|(is_needed, feature, need)| is_needed.then_some((feature, need)))
    }
}

/// `runner.start`, which replies with a [`RunnerStartReply`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RunnerStart {
    #[serde(rename = "request")]
    pub spec: TurnSpec,
    /// The most turns that run at once in the workspace.
    pub slots: usize,
    /// `None` for a turn that is part of no job.
    pub origin: Option<TurnOrigin>,
    /// For how long a spare Codex may wait for the next turn. At 0, the turn neither uses nor leaves one.
    #[serde(default, skip_serializing_if = "super::is_default")]
    pub spare_ms: u64,
}

/// Shell text that drops all the spares of a host's account.
pub fn drop_spares_command() -> String {
    format!("rm \"$HOME/{}/{SPARES_FOLDER}\"/* 2>/dev/null", super::STATE_PATH)
}

/// The job that a turn belongs to, in enough detail for another controller to take the job over.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TurnOrigin {
    pub job: JobId,
    pub request_id: RequestId,
    pub title: String,
    /// The host's name in the inventory that started the job.
    pub host: String,
    pub task: Option<String>,
    /// The request id of the job or of the reply that this turn belongs to.
    #[serde(rename = "round")]
    pub turn_request_id: RequestId,
    /// How many times the turn had been tried before.
    pub retry: u32,
    /// Identifies the turns that one command has left on the host, which share a back-off. `None`
    /// while a controller waits for the turns and applies the back-off itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub batch: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub contest: Option<Contest>,
}

/// The attempts at one prompt, of which the user wants one result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Contest {
    /// The prompt's index in its job.
    pub number: u32,
    /// Whether the first attempt to succeed cancels the others.
    pub first_wins: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RunnerStartReply {
    /// The id was taken, so this call started nothing.
    pub existed: bool,
    pub outcome: Outcome,
}

/// `runner.events`, which replies with [`RunnerEvents`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RunnerPoll {
    pub id: RecordId,
    /// The number of the first event wanted; `None` for no events, only the outcome.
    pub from: Option<u64>,
    /// How long to wait while there is nothing new.
    pub wait_ms: u64,
}

/// `runner.events` with one more option, which earlier releases ignore.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RunnerWait {
    #[serde(flatten)]
    pub poll: RunnerPoll,
    /// Waits for the turn's end, and fails unless that comes in time and within one page of events.
    #[serde(default)]
    pub until_end: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RunnerEvents {
    pub events: Vec<TurnEvent>,
    /// Where to ask from next. An event's number is its offset in the log.
    pub next: u64,
    /// The status stays live until the last event has been returned.
    pub outcome: Outcome,
    /// How long the turn ran, once it has ended.
    pub duration_ms: Option<u64>,
}

/// `runner.answer`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RunnerAnswer {
    pub id: RecordId,
    #[serde(rename = "requestId")]
    pub approval_number: u64,
    pub answer: ApprovalAnswer,
}

/// `runner.steer`. A repeated `message_id` is delivered only once.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RunnerSteer {
    pub id: RecordId,
    pub message_id: u64,
    pub text: String,
}

/// `runner.withdraw`. The turn's outcome then shows whether it has been withdrawn, and to which host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunnerWithdraw {
    pub id: RecordId,
    pub to: String,
}

/// `runner.cancel`, `runner.seal` and `runner.prune`. Each leaves a tombstone where there is no
/// runner, so that a start which is still on its way does nothing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunnerTarget {
    pub id: RecordId,
}

/// `runner.list`. Release 0.1.0 ignores it, and lists every turn.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RunnerFilter {
    /// `None` for all jobs.
    pub jobs: Option<HashSet<JobId>>,
}

impl RunnerFilter {
    pub fn takes(&self, origin: &TurnOrigin) -> bool {
        self.jobs.as_ref().is_none_or(|jobs| jobs.contains(&origin.job))
    }
}

/// The reply to `runner.list`, oldest first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RunnerListing {
    pub turns: Vec<RunnerSummary>,
    pub unreadable: Vec<Fault>,
    /// The host's time, by which its turns are dated. Release 0.1.0 does not send it.
    pub now: Option<Timestamp>,
}

/// One turn in a listing. Its spec has no prompt.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RunnerSummary {
    pub origin: TurnOrigin,
    #[serde(rename = "request")]
    pub spec: TurnSpec,
    pub created_at: Timestamp,
}
