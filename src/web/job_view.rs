//! What the event stream says of a job and of each of its turns, beyond their entries.

use serde::Serialize;

use super::api::TurnEntry;
use super::transcript::KEPT_BYTES;
use crate::fleet::job::{JobSelection, RetryMode};
use crate::journal::{JournalTurn, PushedBranch};
use crate::protocol::runner::Contest;
use crate::protocol::{Fault, JobId, RequestId, TurnResult};
use crate::text::truncate;

/// The most bytes of a task's own prompt, or of a reply, that are sent with its turn.
const PROMPT_START_BYTES: usize = 2000;

#[serde_with::skip_serializing_none]
#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct StreamedJob {
    id: JobId,
    #[serde(skip)]
    request_id: RequestId,
    title: String,
    created_at: jiff::Timestamp,
    /// Empty unless every task began with the same prompt.
    prompt: String,
    /// Why this server cannot reply to the job, steer, retry, commit or push it.
    refusal: Option<Fault>,
    /// A reply or a retry from this server would lose the sandbox that the job was started with.
    narrowed: bool,
}

#[serde_with::skip_serializing_none]
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct StreamedTurn {
    #[serde(flatten)]
    turn: TurnEntry,
    number: usize,
    /// `None` if it is the job's prompt.
    #[serialize_always]
    prompt: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    clipped: bool,
    /// A reply that never started has left its task as the turn before it did.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    unsent_reply: bool,
    /// The code that the task began from, unless that is the host's workspace.
    source: Option<String>,
    verify_command: Option<String>,
    repairs: u32,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    round_lines: Vec<String>,
    contest: Option<Contest>,
    won: bool,
    /// The mildest kind of retry that takes the task.
    retry: Option<RetryMode>,
    /// The branch of the task's last commit.
    committed: Option<String>,
    pushed: Option<PushedBranch>,
}

impl StreamedJob {
    /// `history` has all turns of the selection's tasks, in order.
    pub fn new(selection: &JobSelection, history: &[JournalTurn], refusal: Option<Fault>) -> Self {
        let tasks = history.chunk_by(|left, right| left.position == right.position);
        let mut prompts = tasks.map(|turns| &turns[0].plan.spec.prompt);
        let shared = prompts.next().filter(|first| prompts.all(|other| other == *first));
        let is_narrowed = |turn: &JournalTurn| {
            let asked = &turn.plan.spec.options;
            let host = || selection.hosts.iter().find(|host| host.name == turn.plan.host);
            (asked.sandbox.is_some() || asked.permissions.is_some())
                && host().is_some_and(|host| {
                    let allowed = asked.clone().within(&host.turn);
                    allowed.sandbox != asked.sandbox || allowed.permissions != asked.permissions
                })
        };
        let job = &selection.job;
        let mut first_turns = history.iter().filter(|turn| turn.plan.request_id == job.request_id);
        Self {
            id: job.id.clone(),
            request_id: job.request_id.clone(),
            title: job.title.clone(),
            created_at: job.created_at,
            prompt: shared.map_or("", |prompt| truncate(prompt, KEPT_BYTES)).to_owned(),
            refusal,
            narrowed: first_turns.any(is_narrowed),
        }
    }
}

impl StreamedTurn {
    /// Leaves out the structured output, and cuts a long prompt or answer.
    pub fn new(turn: &JournalTurn, number: usize, job: &StreamedJob) -> Self {
        let plan = &turn.plan;
        let prompt = &*plan.spec.prompt;
        let prompt = (number > 0 || job.prompt.is_empty()).then(|| {
            let start = truncate(prompt, PROMPT_START_BYTES);
            format!("{start}{}", if start.len() < prompt.len() { "…" } else { "" })
        });
        let result = turn.outcome.result.as_ref();
        let mut modes = [RetryMode::Unsent, RetryMode::Rerun].into_iter();
        let mut streamed = Self {
            turn: TurnEntry::of(turn),
            number,
            prompt,
            clipped: false,
            unsent_reply: plan.request_id != job.request_id && turn.outcome.is_unsent(),
            source: plan.spec.workspace.source.as_ref().map(ToString::to_string),
            verify_command: plan.spec.checks.verify.clone(),
            repairs: result.map_or(0, TurnResult::repair_count),
            round_lines: result.into_iter().flat_map(TurnResult::round_lines).collect(),
            contest: plan.contest,
            won: plan.notes.has_won,
            retry: modes.find(|mode| mode.takes(&turn.outcome)),
            committed: plan.notes.committed.as_ref().map(|branch| branch.name.clone()),
            pushed: plan.notes.pushed.clone(),
        };
        if let Some(result) = &mut streamed.turn.entry.outcome.result {
            result.output = None;
            // `round_lines` sums these up, and each can hold a check's whole output.
            result.rounds.clear();
            if let Some(answer) = &mut result.final_message {
                streamed.clipped = answer.len() > KEPT_BYTES;
                answer.truncate(answer.floor_char_boundary(KEPT_BYTES));
            }
        }
        streamed
    }
}
