//! Turns the notifications of one app-server into events, a turn's result and a verdict. No I/O.
//!
//! The app-server serves only one turn of ours, so every thread on it counts towards that turn. A turn
//! of several rounds has an app-server for each, and one tracker for them all.
//! This file keeps the warnings and errors, and passes all else to the part that tracks it.

mod activity;
mod edits;
mod message_log;
mod tokens;

use std::collections::HashMap;

use self::activity::ThreadActivity;
pub(super) use self::activity::WorkState;
use self::edits::EditHistory;
use self::message_log::MessageLog;
use self::tokens::TokenCounter;
use super::failure::{classify, incomplete_codex};
use super::messages::CodexNotification::*;
use super::messages::{
    CodexNotification, CodexTurn, GoalStatus, HookRun, ItemStatus, MessagePhase, ThreadItem,
    TurnError, TurnStatus,
};
use super::{approvals, quoted, untrusted};
use crate::protocol::{
    AgentMessage, Approval, Fault, FaultCode, MessageKind, TurnEvent, TurnResult, UsageLimit,
};
use crate::text::format_utc;

/// The most warnings, and the most refused approvals of each kind, that are kept. A host must not be
/// able to fill our memory.
pub(super) const LIST_LIMIT: usize = 100;

/// How Codex's warning begins when `codex-code-mode-host` is missing, without which no tool works.
const MISSING_PROGRAM_WARNING: &str = "Code Mode is unavailable";

pub enum CodexEvent {
    Progress(TurnEvent),
    /// The pending approvals or [`TurnTracker::report_status`] have changed.
    StatusChanged,
    /// The thread, its goal and its sub-agents have all stopped.
    Ended,
}

/// What has happened since the latest prompt.
#[derive(Default)]
pub struct RoundActivity {
    pub turn_id: Option<String>,
    /// The start of the agent's latest message.
    pub last_message: Option<String>,
    pub may_have_written: bool,
    /// Whether the last thing that the agent did was to send what may be its answer.
    has_answered: bool,
}

#[derive(Default)]
pub struct TurnTracker {
    /// The path of the rollout, which is the file on the host in which Codex stores the thread.
    pub(super) rollout: Option<String>,
    /// The folder in which the thread works.
    pub(super) cwd: Option<String>,
    pub activity: ThreadActivity,
    pub edits: EditHistory,
    pub round: RoundActivity,
    pub(super) messages: MessageLog,
    pub(super) tokens: TokenCounter,
    /// Whether the turn may have started processes or tried edits.
    pub ran_tools: bool,
    /// The latest error, which may explain why a running turn makes no progress.
    pub last_error: String,
    /// The approvals that Codex's automatic reviewer denied.
    pub denials: Vec<Approval>,
    /// The approvals that we declined because nobody could answer.
    pub(super) declined: Vec<Approval>,
    warnings: Vec<String>,
    /// A warning about an untrusted project, which is held back until it is known to matter.
    pub(super) untrusted_warning: Option<String>,
    /// Codex's report that `codex-code-mode-host` is missing or does not run.
    pub(super) missing_program: Option<String>,
    rate_limits: super::messages::RateLimits,
    /// When the plan's limit resets, according to the text of the error.
    pub(super) stated_reset: Option<jiff::Timestamp>,
    /// The error of each sub-agent whose latest turn the account refused, by thread.
    sub_agent_refusals: HashMap<String, TurnError>,
}

impl TurnTracker {
    /// Rebuilds the state of a turn that has ended, from what `thread/read` returns.
    pub(super) fn replay(turn: CodexTurn, rollout: Option<String>, cwd: Option<String>) -> Self {
        let mut tracker = Self { rollout, cwd, ran_tools: true, ..Self::default() };
        for item in &turn.items {
            tracker.item_completed("", item.clone());
            // A sub-agent's edits are stored in its own thread, so any sub-agent may have written.
            tracker.edits.ran_writing_tool |= matches!(
                item,
                ThreadItem::SubAgentActivity { .. } | ThreadItem::CollabAgentToolCall { .. }
            );
        }
        tracker.activity.turn_completed("", turn);
        tracker
    }

    /// Fails unless Codex completed the turn. Call it once the turn has ended.
    pub fn verdict(&self) -> Result<(), Fault> {
        self.check_programs()?;
        match (self.activity.end_status(), self.error()) {
            (Some(TurnStatus::Completed), None) => Ok(()),
            (Some(TurnStatus::Completed | TurnStatus::Failed), Some(error)) => {
                let reset = self.usage_limit().and_then(|limit| limit.resets_at);
                let reset = reset.map(|time| format!("The limit resets at {}.", format_utc(time)));
                Err(classify(error).quoting(&reset.unwrap_or_default()))
            }
            (Some(TurnStatus::Interrupted), _) => {
                Err(Fault::new(FaultCode::TurnFailed, "Codex interrupted the turn"))
            }
            _ => Err(Fault::new(FaultCode::TurnFailed, "Codex ended the turn without saying how")),
        }
    }

    /// Call it before each prompt.
    pub fn begin_round(&mut self) {
        self.activity.forget_turns();
        self.messages.streamed.clear();
        self.round = RoundActivity::default();
    }

    /// Forgets that the provider refused the round, and when it said that the limit resets.
    pub fn forget_refusal(&mut self) {
        self.activity.ended_turn.iter_mut().for_each(|turn| turn.error = None);
        self.sub_agent_refusals.clear();
        self.rate_limits = Default::default();
        self.stated_reset = None;
        self.last_error.clear();
    }

    /// Whether the round has ended, or is about to without another response from the model.
    pub fn is_ending(&self) -> bool {
        matches!(self.state(), WorkState::Ended)
            || (self.round.has_answered && !self.activity.has_other_work())
    }

    pub fn spent_tokens(&self) -> u64 {
        self.tokens.spent().map_or(0, |usage| usage.total_tokens)
    }

    pub fn check_programs(&self) -> Result<(), Fault> {
        self.missing_program.as_ref().map_or(Ok(()), |error| Err(incomplete_codex().quoting(error)))
    }

    /// Writes into `result` the facts that are small enough to be read at every poll.
    pub fn report_status(&self, result: &mut TurnResult) {
        let ThreadActivity { turn_id, sub_agents, goal, .. } = &self.activity;
        result.turn_id.clone_from(turn_id);
        result.usage = self.tokens.spent().or(result.usage);
        result.sub_agents = result.sub_agents.max(sub_agents.len());
        result.goal = goal.as_ref().map(|goal| quoted(&goal.objective)).or(result.goal.take());
        if !self.declined.is_empty() {
            result.declined.clone_from(&self.declined);
        }
        result.usage_limit = self.usage_limit().or(result.usage_limit);
        self.warnings.iter().for_each(|warning| result.warn(warning));
        let urgent = self.messages.earlier.iter().filter(|message| message.kind.is_urgent());
        result.messages = urgent.cloned().collect();
    }

    /// Writes all that is known into `result`.
    pub fn report(&self, result: &mut TurnResult) {
        self.report_status(result);
        self.messages.report(result, self.activity.end_status() != Some(TurnStatus::Completed));
        let reason = match self.activity.goal.as_ref().map(|goal| goal.status) {
            None | Some(GoalStatus::Complete) => return,
            Some(GoalStatus::Blocked) => "the agent says that it is blocked",
            Some(GoalStatus::BudgetLimited) => "its token budget is spent",
            Some(GoalStatus::UsageLimited) => "the account's limit is used up",
            Some(GoalStatus::Active | GoalStatus::Paused | GoalStatus::Unknown) => "it is paused",
        };
        result.warn(&format!("the thread's goal is not complete: {reason}"));
    }

    pub(super) fn state(&self) -> WorkState {
        if self.missing_program.is_some() { WorkState::Ended } else { self.activity.state() }
    }

    /// The error that ended the main thread's turn, or else the account's refusal of a sub-agent.
    pub(super) fn error(&self) -> Option<&TurnError> {
        let turn = self.activity.ended_turn.as_ref()?;
        turn.error.as_ref().or(self.sub_agent_refusals.values().next())
    }

    pub(super) fn usage_limit(&self) -> Option<UsageLimit> {
        let resets_at = self.rate_limits.resets_at().or(self.stated_reset);
        self.error()?.is_plan_limit().then_some(UsageLimit { resets_at })
    }

    /// Adds a warning unless it is known already, and returns the event for a new one.
    pub(super) fn warn(&mut self, warning: &str) -> Option<CodexEvent> {
        // Between these two phrases Codex prints its internal form of a sandbox, which is unreadable.
        let shortened = warning.split_once("; falling back to required value Managed").and_then(
            |(start, rest)| Some(format!("{start}: {}", rest.split_once(". Details: ")?.1)),
        );
        let warning = quoted(shortened.as_deref().unwrap_or(warning));
        (self.warnings.len() < LIST_LIMIT && !self.warnings.contains(&warning)).then(|| {
            self.warnings.push(warning);
            CodexEvent::StatusChanged
        })
    }

    /// Updates the state, and returns the events for those who watch the turn.
    pub(super) fn receive(&mut self, notification: CodexNotification) -> Vec<CodexEvent> {
        match notification {
            ItemCompleted { thread_id, item } => self.item_completed(&thread_id, item),
            other => self.receive_other(other).into_iter().collect(),
        }
    }

    fn receive_other(&mut self, notification: CodexNotification) -> Option<CodexEvent> {
        let activity = &mut self.activity;
        match notification {
            MessageDelta { thread_id, delta } if thread_id == activity.thread_id => {
                self.messages.add_delta(&delta);
                return Some(CodexEvent::Progress(TurnEvent::Delta { text: delta }));
            }
            ItemStarted { thread_id, item } => {
                return self.item_started(thread_id, item).map(CodexEvent::Progress);
            }
            Error { error, will_retry } => {
                self.last_error = error.describe();
                let retrying = TurnEvent::Retrying { message: self.last_error.clone() };
                return will_retry.then_some(CodexEvent::Progress(retrying));
            }
            TurnStarted { thread_id, turn } => {
                self.sub_agent_refusals.remove(&thread_id);
                activity.turn_started(thread_id, turn.id);
            }
            TurnCompleted { thread_id, turn } => {
                let error = turn.error.clone().filter(|_| thread_id != activity.thread_id);
                activity.turn_completed(&thread_id, turn);
                return self.sub_agent_failed(thread_id, error?);
            }
            ThreadClosed { thread_id } => activity.thread_closed(&thread_id),
            GoalUpdated { thread_id, goal }
                if thread_id == activity.thread_id && activity.turn_id.is_some() =>
            {
                // A goal that an earlier turn left unfinished does not belong to this turn.
                if goal.status == GoalStatus::Active || activity.goal.is_some() {
                    activity.goal = Some(goal);
                }
                return Some(CodexEvent::StatusChanged);
            }
            GoalCleared { thread_id } if thread_id == activity.thread_id => activity.goal = None,
            TokenUsage { thread_id, turn_id, token_usage } => {
                if activity.started_turns.contains(&turn_id) {
                    // A second response follows only a tool's output, and some tools raise no item.
                    self.ran_tools |= self.tokens.count_response(thread_id, &token_usage);
                    return Some(CodexEvent::StatusChanged);
                }
                self.tokens.count_earlier(thread_id, &token_usage);
            }
            // A response without the limit's headers gives an update with no windows.
            RateLimits { rate_limits } if rate_limits.windows().count() > 0 => {
                self.rate_limits = rate_limits
            }
            ReviewCompleted { thread_id, action, review } => {
                self.tokens.reviewed_threads.insert(thread_id);
                let is_denied = ["denied", "timedOut"].contains(&review.status.as_str());
                if is_denied && self.denials.len() < LIST_LIMIT {
                    let reason = review.rationale.as_deref().map(quoted);
                    self.denials.push(Approval { reason, ..approvals::describe_action(action) });
                }
            }
            Warning { message } if message.starts_with(MISSING_PROGRAM_WARNING) => {
                self.missing_program = Some(quoted(&message))
            }
            ConfigWarning { summary, .. } if summary.starts_with(untrusted::WARNING) => {
                self.untrusted_warning = Some(summary)
            }
            other => return self.warn(&warning_in(other)?),
        }
        None
    }

    fn sub_agent_failed(&mut self, thread_id: String, error: TurnError) -> Option<CodexEvent> {
        let event = self.warn(&format!("a sub-agent failed: {}", error.describe()));
        if error.is_plan_limit()
            || matches!(classify(&error).code, FaultCode::NoQuota | FaultCode::LoginRequired)
        {
            self.sub_agent_refusals.insert(thread_id, error);
        }
        event
    }

    fn item_started(&mut self, thread_id: String, item: ThreadItem) -> Option<TurnEvent> {
        let is_main_thread = thread_id == self.activity.thread_id;
        let event = match item {
            ThreadItem::AgentMessage { delivery: None, .. } if is_main_thread => {
                // After a broken stream Codex asks the model again, and the message starts anew.
                self.messages.streamed.clear();
                return None;
            }
            ThreadItem::CommandExecution { command, .. } => {
                TurnEvent::Command { command: quoted(&command) }
            }
            ThreadItem::FileChange { id, changes, .. } => {
                let paths =
                    changes.into_iter().map(|change| [Some(change.path), change.kind.move_path]);
                let paths: Vec<_> = paths.flatten().flatten().collect();
                self.edits.unfinished.insert((thread_id, id), paths.clone());
                TurnEvent::Edit { paths }
            }
            ThreadItem::McpToolCall { tool }
            | ThreadItem::DynamicToolCall { tool }
            | ThreadItem::CollabAgentToolCall { tool, .. } => {
                TurnEvent::Tool { name: quoted(&tool) }
            }
            ThreadItem::WebSearch {} => TurnEvent::Tool { name: "web search".to_owned() },
            ThreadItem::SubAgentActivity { kind, agent_thread_id, agent_path }
                if kind == "started" || kind == "interacted" =>
            {
                self.activity.expect_sub_agent(agent_thread_id, kind == "started");
                TurnEvent::Tool { name: format!("sub-agent {}", quoted(&agent_path)) }
            }
            _ => return None,
        };
        self.ran_tools = true;
        self.round.has_answered &= !is_main_thread;
        Some(event)
    }

    fn item_completed(&mut self, thread_id: &str, item: ThreadItem) -> Vec<CodexEvent> {
        match item {
            ThreadItem::AgentMessage { text, phase, delivery, questions } => {
                let question_count = questions.map_or(0, |questions| questions.len());
                let kind = match (delivery, phase) {
                    _ if question_count > 0 => MessageKind::Question,
                    (Some(_), _) => MessageKind::Alert,
                    // A sub-agent's other messages are for the agent that started it.
                    _ if thread_id != self.activity.thread_id => return Vec::new(),
                    (None, Some(MessagePhase::Answer)) => MessageKind::Answer,
                    (None, _) => MessageKind::Commentary,
                };
                if !kind.is_urgent() {
                    self.round.has_answered = phase != Some(MessagePhase::Commentary);
                    self.round.last_message = Some(quoted(&text));
                }
                let whole = TurnEvent::Delta { text: text.clone() };
                let message = AgentMessage { kind, text, question_count, answered: false };
                let unstreamed = (!self.messages.add(message)).then_some(whole);
                let events = unstreamed.into_iter().chain([TurnEvent::MessageEnd]);
                let status_change = kind.is_urgent().then_some(CodexEvent::StatusChanged);
                return events.map(CodexEvent::Progress).chain(status_change).collect();
            }
            ThreadItem::CommandExecution { command, command_actions, status } => {
                self.round.may_have_written |=
                    self.edits.command_completed(&command, &command_actions, status)
            }
            ThreadItem::McpToolCall { .. } => {
                self.edits.ran_writing_tool = true;
                self.round.may_have_written = true;
            }
            ThreadItem::FileChange { id, status, .. } => {
                self.round.may_have_written |= status == ItemStatus::Completed;
                self.edits.patch_completed(thread_id, id, status)
            }
            ThreadItem::CollabAgentToolCall { tool, receiver_thread_ids }
                if ["spawnAgent", "sendInput"].contains(&tool.as_str()) =>
            {
                for receiver in receiver_thread_ids {
                    self.activity.expect_sub_agent(receiver, tool == "spawnAgent");
                }
            }
            _ => {}
        }
        Vec::new()
    }
}

/// The text to show the user, if the notification is a warning that concerns them.
fn warning_in(notification: CodexNotification) -> Option<String> {
    match notification {
        // Codex repeats each review's result as a warning, even when the action was allowed.
        ReviewerWarning { message } if message.starts_with("Automatic approval review") => None,
        // This is about how we and codex-toys call `thread/read`, which the user cannot change.
        Deprecation { summary, .. } if summary.starts_with("Full-history hydration") => None,
        Warning { message } | ReviewerWarning { message } => Some(message),
        McpServerStatus { error } => error,
        ConfigWarning { summary, details } | Deprecation { summary, details } => {
            Some(details.iter().fold(summary, |summary, details| format!("{summary} {details}")))
        }
        ModelRerouted { from_model, to_model } => {
            Some(format!("{to_model} answered in place of {from_model}"))
        }
        HookCompleted { run: HookRun { event_name, status, entries } } => {
            let is_for_user =
                |kind: &str| status == "blocked" || ["warning", "error", "stop"].contains(&kind);
            let entries = entries.into_iter().filter(|entry| is_for_user(&entry.kind));
            let texts: Vec<_> = entries.map(|entry| entry.text).collect();
            let warning = format!("the {event_name} hook {status}: {}", texts.join("; "));
            (status != "completed" || !texts.is_empty())
                .then(|| warning.trim_end_matches([':', ' ']).to_owned())
        }
        _ => None,
    }
}
