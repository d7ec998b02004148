//! What the notifications of one app-server add up to: who is still at work, what the agent has said,
//! and what it has cost. The app-server serves one turn of ours, so every thread on it counts. No I/O.

use std::collections::{HashMap, HashSet};

use super::active_turn::CodexEvent;
use super::messages::{
    CodexTurn, CommandAction, GoalStatus, HookRun, ItemStatus, MessagePhase, Notification,
    RateLimits, ThreadGoal, ThreadItem, ThreadUsage, TurnError, TurnStatus,
};
use super::{classify, quoted, requests, untrusted};
use crate::protocol::{
    AgentMessage, Code, Fault, MessageKind, Request, TurnEvent, TurnResult, Usage, UsageLimit, rpc,
};
use crate::text::{head, utc_minute};

/// The most that is kept of each kind of list, so that a host cannot fill our memory.
const LIST_LIMIT: usize = 1000;

/// The most declined requests that a result lists.
const REQUEST_LIMIT: usize = 100;

/// How much is kept of a message before the last, in bytes. The thread has all of it.
const MESSAGE_LIMIT: usize = 1 << 20;

/// How much is kept of all those messages together. Past it, each keeps only its start.
const MESSAGES_LIMIT: usize = 4 << 20;

/// How Codex's warning begins when `codex-code-mode-host` is missing, without which no tool works.
const INCOMPLETE: &str = "Code Mode is unavailable";

/// A command with one of these words may delete a file.
const DELETING_WORDS: [&str; 7] = ["rm", "rmdir", "rmtree", "unlink", "delete", "remove", "clean"];

pub(super) enum Activity {
    Working,
    /// No turn is running, and Codex is expected to start one for the goal or for a sub-agent.
    AboutToStart,
    Ended,
}

#[derive(Default)]
pub struct TurnTracker {
    /// The thread that gets the prompt. Any other is a sub-agent's.
    pub(super) thread_id: String,
    /// The turn that the prompt started.
    turn_id: Option<String>,
    /// The running turn of each thread that has one.
    running: HashMap<String, String>,
    started_turns: HashSet<String>,
    /// The thread's latest turn, once it has ended.
    ending: Option<CodexTurn>,
    sub_agents: HashSet<String>,
    /// Sub-agents that have been given work, and have not started on it.
    expected: HashSet<String>,
    goal: Option<ThreadGoal>,
    tokens: HashMap<String, ThreadTokens>,
    rate_limits: RateLimits,
    limit_reset: Option<jiff::Timestamp>,
    /// The account's refusals that ended the latest turns of sub-agents, by thread.
    sub_agent_refusals: HashMap<String, TurnError>,
    reviewed_threads: HashSet<String>,
    reviewer_tokens: Option<Usage>,

    last_message: Option<AgentMessage>,
    earlier_messages: Vec<AgentMessage>,
    commentary_bytes: usize,
    other_bytes: usize,
    /// The part of the agent's current message that has been streamed.
    streamed: String,
    warnings: Vec<String>,
    /// A warning of an untrusted project, which is held back until it is known to matter.
    pub(super) untrusted_warning: Option<String>,
    /// What we declined because nobody could answer, and what Codex's automatic reviewer refused.
    declined: Vec<Request>,
    denials: Vec<Request>,
    last_error: String,
    missing_program: Option<String>,

    /// The files of each edit under way, by thread and item. A request names only the item.
    edits_under_way: HashMap<(String, String), Vec<String>>,
    has_edited: bool,
    edit_failure: Option<String>,
    ran_writing_tool: bool,
    ran_tools: bool,
    may_have_deleted: bool,
    wrote_only_by_products: bool,
}

#[derive(Default)]
struct ThreadTokens {
    /// What the thread had spent before this turn.
    before: Usage,
    /// `None` until it spends something in this turn.
    total: Option<Usage>,
}

impl TurnTracker {
    /// A turn that has ended, as `thread/read` gives it.
    pub(super) fn replay(turn: CodexTurn) -> Self {
        let mut tracker =
            Self { turn_id: Some(turn.id.clone()), ran_tools: true, ..Self::default() };
        let CodexTurn { items, .. } = &turn;
        items.iter().for_each(|item| drop(tracker.item_completed("", item.clone())));
        // A sub-agent's edits are stored in its own thread, so any sub-agent may have written.
        tracker.ran_writing_tool |= items.iter().any(|item| {
            matches!(
                item,
                ThreadItem::SubAgentActivity { .. } | ThreadItem::CollabAgentToolCall { .. }
            )
        });
        tracker.ending = Some(turn);
        tracker
    }

    pub fn turn_id(&self) -> Option<&str> {
        self.turn_id.as_deref()
    }

    /// Whether the turn may have started processes or tried edits.
    pub fn ran_tools(&self) -> bool {
        self.ran_tools
    }

    /// Whether every turn that Codex began was seen to end.
    pub fn has_stopped(&self) -> bool {
        self.ending.is_some() && self.running.is_empty()
    }

    /// Why a turn that is still going may be getting nowhere.
    pub fn last_error(&self) -> &str {
        &self.last_error
    }

    pub fn denials(&self) -> &[Request] {
        &self.denials
    }

    /// Whether Codex's part went well, once it has ended.
    pub fn verdict(&self) -> Result<(), Fault> {
        self.check_programs()?;
        let ending = self.ending.as_ref();
        match (ending.map(|turn| turn.status), self.error()) {
            (Some(TurnStatus::Completed), None) => Ok(()),
            (Some(TurnStatus::Completed | TurnStatus::Failed), Some(error)) => {
                let reset = self.usage_limit().and_then(|limit| limit.resets_at);
                let reset = reset.map(|time| format!("The limit resets at {}.", utc_minute(time)));
                Err(classify(error).quoting(&reset.unwrap_or_default()))
            }
            (Some(TurnStatus::Interrupted), _) => {
                Err(Fault::new(Code::TurnFailed, "Codex interrupted the turn"))
            }
            _ => Err(Fault::new(Code::TurnFailed, "Codex ended the turn without saying how")),
        }
    }

    pub fn check_programs(&self) -> Result<(), Fault> {
        let missing = self.missing_program.as_ref();
        missing.map_or(Ok(()), |error| Err(super::readiness::incomplete().quoting(error)))
    }

    pub(super) fn has_edited(&self) -> bool {
        self.has_edited
    }

    pub(super) fn has_failed_edit(&self) -> bool {
        self.edit_failure.is_some()
    }

    pub(super) fn may_have_deleted(&self) -> bool {
        self.may_have_deleted
    }

    pub(super) fn settle_failed_edits(&mut self, wrote_only_by_products: bool) {
        self.wrote_only_by_products = wrote_only_by_products;
        if let Some(cause) = self.edit_failure.clone().filter(|_| !wrote_only_by_products) {
            let warning =
                format!("every patch failed, so any change comes from a command: {cause}");
            self.warn(warning.trim_end_matches([':', ' ']));
        }
    }

    pub(super) fn set_missing_program(&mut self, error: &str) {
        self.missing_program = Some(quoted(error));
    }

    pub(super) fn reviewed_threads(&self) -> Vec<&str> {
        self.reviewed_threads.iter().map(String::as_str).collect()
    }

    pub(super) fn set_reviewer_tokens(&mut self, tokens: Option<Usage>) {
        self.reviewer_tokens = tokens;
    }

    pub(super) fn undated_limit_message(&self) -> Option<&str> {
        self.usage_limit()?.resets_at.is_none().then_some(&self.error()?.message)
    }

    pub(super) fn set_limit_reset(&mut self, reset: Option<jiff::Timestamp>) {
        self.limit_reset = reset;
    }

    /// Why every edit failed, if there were some and no command has done their work. `has_changed`
    /// is whether files changed, where that is known.
    pub fn failed_edits(&self, has_changed: Option<bool>) -> Option<&str> {
        self.edit_failure.as_deref().filter(|_| !self.may_have_written(has_changed))
    }

    /// Writes into `result` what is small enough to be read at every poll.
    pub fn report_status(&self, result: &mut TurnResult) {
        result.turn_id.clone_from(&self.turn_id);
        let spent =
            self.tokens.values().filter_map(|tokens| Some(tokens.total?.minus(tokens.before)));
        result.usage = spent.chain(self.reviewer_tokens).reduce(Usage::plus).or(result.usage);
        result.sub_agents = result.sub_agents.max(self.sub_agents.len());
        result.goal = self.goal.as_ref().map(|goal| quoted(&goal.objective)).or(result.goal.take());
        if !self.declined.is_empty() {
            result.declined.clone_from(&self.declined);
        }
        result.usage_limit = self.usage_limit().or(result.usage_limit);
        self.warnings.iter().for_each(|warning| result.warn(warning));
        result.messages = self
            .earlier_messages
            .iter()
            .filter(|message| message.kind.is_urgent())
            .cloned()
            .collect();
    }

    /// Writes all that is known into `result`.
    pub fn report(&self, result: &mut TurnResult) {
        self.report_status(result);
        result.messages.clone_from(&self.earlier_messages);
        result.final_message = self.last_message.as_ref().map(|message| message.text.clone());
        let is_complete =
            self.ending.as_ref().is_some_and(|turn| turn.status == TurnStatus::Completed);
        if !self.streamed.is_empty() && !is_complete {
            result.messages.extend(self.last_message.clone());
            result.final_message = Some(self.streamed.clone());
        }
        let stopped_as = match self.goal.as_ref().map(|goal| goal.status) {
            None | Some(GoalStatus::Complete) => return,
            Some(GoalStatus::Blocked) => "the agent says that it is blocked",
            Some(GoalStatus::BudgetLimited) => "its token budget is spent",
            Some(GoalStatus::UsageLimited) => "the account's limit is used up",
            Some(GoalStatus::Active | GoalStatus::Paused | GoalStatus::Unknown) => "it is paused",
        };
        result.warn(&format!("the thread's goal is not complete: {stopped_as}"));
    }

    pub(super) fn activity(&self) -> Activity {
        let has_failed =
            self.ending.as_ref().is_some_and(|turn| turn.status != TurnStatus::Completed);
        if has_failed || self.missing_program.is_some() {
            Activity::Ended
        } else if !self.has_stopped() {
            Activity::Working
        } else if self.has_active_goal() || !self.expected.is_empty() {
            Activity::AboutToStart
        } else {
            Activity::Ended
        }
    }

    pub(super) fn has_active_goal(&self) -> bool {
        self.goal.as_ref().is_some_and(|goal| goal.status == GoalStatus::Active)
    }

    pub(super) fn running_turn(&self) -> Option<&str> {
        self.running.get(&self.thread_id).map(String::as_str)
    }

    /// The running turn of each thread, by thread.
    pub(super) fn running_turns(&self) -> &HashMap<String, String> {
        &self.running
    }

    pub(super) fn files_of(&self, thread_id: &str, item_id: &str) -> &[String] {
        self.edits_under_way
            .get(&(thread_id.to_owned(), item_id.to_owned()))
            .map_or(&[], Vec::as_slice)
    }

    /// Codex has replied to the prompt. That can come before or after the turn's notifications.
    pub(super) fn prompt_taken(&mut self, turn_id: String) {
        if !self.started_turns.contains(&turn_id) {
            self.turn_started(self.thread_id.clone(), turn_id);
        }
    }

    /// The user has spoken since the questions so far were asked.
    pub(super) fn steered(&mut self) {
        let questions = self
            .earlier_messages
            .iter_mut()
            .filter(|message| message.kind == MessageKind::Question);
        questions.for_each(|question| question.answered = true);
    }

    pub(super) fn count_declined(&mut self, request: Request) {
        if self.declined.len() < REQUEST_LIMIT {
            self.declined.push(request);
        }
    }

    pub(super) fn count_failed_edit(&mut self, cause: &str) {
        self.edit_failure = Some(quoted(cause));
    }

    pub(super) fn warn(&mut self, warning: &str) {
        // Between these two phrases Codex prints its internal form of a sandbox, which tells a person nothing.
        let shortened = warning.split_once("; falling back to required value Managed").and_then(
            |(start, rest)| Some(format!("{start}: {}", rest.split_once(". Details: ")?.1)),
        );
        let warning = quoted(shortened.as_deref().unwrap_or(warning));
        if self.warnings.len() < LIST_LIMIT && !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }

    pub(super) fn take(&mut self, notification: Notification) -> Vec<CodexEvent> {
        let warning_count = self.warnings.len();
        let event = match notification {
            Notification::MessageDelta { thread_id, delta } if thread_id == self.thread_id => {
                if self.streamed.len() < rpc::LINE_LIMIT {
                    self.streamed.push_str(&delta);
                }
                Some(TurnEvent::Delta { text: delta })
            }
            Notification::ItemStarted { thread_id, item } => self.item_started(thread_id, item),
            Notification::ItemCompleted { thread_id, item } => {
                return self.item_completed(&thread_id, item);
            }
            Notification::Error { error, will_retry } => {
                self.last_error = error.describe();
                will_retry.then(|| TurnEvent::Retrying { message: self.last_error.clone() })
            }
            Notification::GoalUpdated { thread_id, goal }
                if thread_id == self.thread_id && self.turn_id.is_some() =>
            {
                // A goal that an earlier turn left unfinished is not this turn's.
                if goal.status == GoalStatus::Active || self.goal.is_some() {
                    self.goal = Some(goal);
                }
                return vec![CodexEvent::StatusChanged];
            }
            other => {
                self.take_silently(other);
                None
            }
        };
        let has_warned = self.warnings.len() > warning_count;
        event
            .map(CodexEvent::Progress)
            .into_iter()
            .chain(has_warned.then_some(CodexEvent::StatusChanged))
            .collect()
    }

    /// Takes a notification that is no event for those who watch the turn.
    fn take_silently(&mut self, notification: Notification) {
        match notification {
            Notification::TurnStarted { thread_id, turn } => self.turn_started(thread_id, turn.id),
            Notification::TurnCompleted { thread_id, turn } => {
                self.turn_completed(&thread_id, turn)
            }
            Notification::ThreadClosed { thread_id } => {
                self.running.remove(&thread_id);
                self.expected.remove(&thread_id);
            }
            Notification::GoalCleared { thread_id } if thread_id == self.thread_id => {
                self.goal = None
            }
            Notification::TokenUsage { thread_id, turn_id, token_usage } => {
                self.count_tokens(thread_id, &turn_id, &token_usage)
            }
            Notification::RateLimits { rate_limits } => self.rate_limits = rate_limits,
            Notification::ReviewCompleted { thread_id, action, review } => {
                self.reviewed_threads.insert(thread_id);
                if ["denied", "timedOut"].contains(&review.status.as_str())
                    && self.denials.len() < REQUEST_LIMIT
                {
                    let reason = review.rationale.as_deref().map(quoted);
                    self.denials.push(Request { reason, ..requests::describe_action(action) });
                }
            }
            Notification::Warning { message } if message.starts_with(INCOMPLETE) => {
                self.missing_program = Some(quoted(&message))
            }
            // Each review's verdict comes as a warning too, an approval included.
            Notification::ReviewerWarning { message }
                if message.starts_with("Automatic approval review") => {}
            Notification::Warning { message }
            | Notification::ReviewerWarning { message }
            | Notification::McpServerStatus { error: Some(message) } => self.warn(&message),
            Notification::ConfigWarning { summary, .. }
                if summary.starts_with(untrusted::WARNING) =>
            {
                self.untrusted_warning = Some(summary)
            }
            // This is about how we and codex-toys call `thread/read`, which the user cannot change.
            Notification::Deprecation { summary, .. }
                if summary.starts_with("Full-history hydration") => {}
            Notification::ConfigWarning { summary, details }
            | Notification::Deprecation { summary, details } => {
                self.warn(
                    &[Some(summary), details].into_iter().flatten().collect::<Vec<_>>().join(" "),
                );
            }
            Notification::ModelRerouted { from_model, to_model } => {
                self.warn(&format!("{to_model} answered in place of {from_model}"))
            }
            Notification::HookCompleted { run } => self.hook_completed(&run),
            _ => {}
        }
    }

    fn turn_started(&mut self, thread_id: String, turn_id: String) {
        if thread_id == self.thread_id {
            self.turn_id.get_or_insert_with(|| turn_id.clone());
            self.ending = None;
        } else {
            self.sub_agents.insert(thread_id.clone());
            self.expected.remove(&thread_id);
            self.sub_agent_refusals.remove(&thread_id);
        }
        self.started_turns.insert(turn_id.clone());
        self.running.insert(thread_id, turn_id);
    }

    fn turn_completed(&mut self, thread_id: &str, turn: CodexTurn) {
        self.running.remove(thread_id);
        self.started_turns.insert(turn.id.clone());
        if thread_id == self.thread_id {
            self.turn_id.get_or_insert_with(|| turn.id.clone());
            self.ending = Some(turn);
        } else if let Some(error) = turn.error {
            self.warn(&format!("a sub-agent failed: {}", error.describe()));
            if error.is_plan_limit()
                || matches!(classify(&error).code, Code::NoQuota | Code::LoginRequired)
            {
                self.sub_agent_refusals.insert(thread_id.to_owned(), error);
            }
        }
    }

    fn count_tokens(&mut self, thread_id: String, turn_id: &str, usage: &ThreadUsage) {
        if !self.started_turns.contains(turn_id) {
            // A thread that is resumed repeats what its earlier turns spent.
            let tokens = self.tokens.entry(thread_id).or_default();
            if tokens.total.is_none() {
                tokens.before = usage.total;
            }
            return;
        }
        let unannounced = || ThreadTokens { before: usage.total.minus(usage.last), total: None };
        let tokens = self.tokens.entry(thread_id).or_insert_with(unannounced);
        // The model is asked a second time only with a tool's output, and some tools raise no item.
        self.ran_tools |= tokens.total.is_some();
        tokens.total = Some(usage.total);
    }

    fn hook_completed(&mut self, run: &HookRun) {
        let is_for_user = |kind: &str| ["warning", "error", "stop"].contains(&kind);
        let said =
            run.entries.iter().filter(|entry| is_for_user(&entry.kind) || run.status == "blocked");
        let said: Vec<_> = said.map(|entry| entry.text.as_str()).collect();
        if run.status != "completed" || !said.is_empty() {
            self.warn(
                format!("the {} hook {}: {}", run.event_name, run.status, said.join("; "))
                    .trim_end_matches([':', ' ']),
            );
        }
    }

    fn item_started(&mut self, thread_id: String, item: ThreadItem) -> Option<TurnEvent> {
        let event = match item {
            ThreadItem::AgentMessage { delivery: None, .. } if thread_id == self.thread_id => {
                // Codex asks the model again after a broken stream, and the message starts anew.
                self.streamed.clear();
                return None;
            }
            ThreadItem::CommandExecution { command, .. } => {
                TurnEvent::Command { command: quoted(&command) }
            }
            ThreadItem::FileChange { id, changes, .. } => {
                let paths = changes
                    .into_iter()
                    .flat_map(|change| [Some(change.path), change.kind.move_path]);
                let paths: Vec<_> = paths.flatten().collect();
                self.edits_under_way.insert((thread_id, id), paths.clone());
                TurnEvent::Edit { paths }
            }
            ThreadItem::McpToolCall { tool }
            | ThreadItem::DynamicToolCall { tool }
            | ThreadItem::CollabAgentToolCall { tool, .. } => {
                TurnEvent::Tool { name: quoted(&tool) }
            }
            ThreadItem::WebSearch {} => TurnEvent::Tool { name: "web search".to_owned() },
            ThreadItem::SubAgentActivity { kind, agent_thread_id, agent_path }
                if ["started", "interacted"].contains(&kind.as_str()) =>
            {
                self.expect(agent_thread_id, kind == "started");
                TurnEvent::Tool { name: format!("sub-agent {}", quoted(&agent_path)) }
            }
            _ => return None,
        };
        self.ran_tools = true;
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
                    _ if thread_id != self.thread_id => return Vec::new(),
                    (None, Some(MessagePhase::Answer)) => MessageKind::Answer,
                    (None, _) => MessageKind::Commentary,
                };
                return self.message_completed(AgentMessage {
                    kind,
                    text,
                    question_count,
                    answered: false,
                });
            }
            ThreadItem::CommandExecution { command, command_actions, status } => {
                let mut words = command.split(|letter: char| !letter.is_alphabetic());
                self.may_have_deleted |= words.any(|word| DELETING_WORDS.contains(&word));
                let only_reads = !command_actions.is_empty()
                    && !command_actions.contains(&CommandAction::Unknown);
                self.ran_writing_tool |= status != ItemStatus::Declined && !only_reads;
            }
            ThreadItem::McpToolCall { .. } => self.ran_writing_tool = true,
            ThreadItem::FileChange { id, status, .. } => {
                self.edits_under_way.remove(&(thread_id.to_owned(), id));
                self.has_edited |= status == ItemStatus::Completed;
                if status == ItemStatus::Failed {
                    self.edit_failure.get_or_insert_default();
                }
            }
            ThreadItem::CollabAgentToolCall { tool, receiver_thread_ids }
                if ["spawnAgent", "sendInput"].contains(&tool.as_str()) =>
            {
                receiver_thread_ids
                    .into_iter()
                    .for_each(|receiver| self.expect(receiver, tool == "spawnAgent"));
            }
            _ => {}
        }
        Vec::new()
    }

    fn message_completed(&mut self, message: AgentMessage) -> Vec<CodexEvent> {
        let is_urgent = message.kind.is_urgent();
        let was_streamed = !is_urgent && !std::mem::take(&mut self.streamed).is_empty();
        let whole = (!was_streamed).then(|| TurnEvent::Delta { text: message.text.clone() });
        let earlier = if is_urgent { Some(message) } else { self.last_message.replace(message) };
        if let Some(earlier) = earlier {
            self.keep(earlier);
        }
        let events = whole.into_iter().chain([TurnEvent::MessageEnd]).map(CodexEvent::Progress);
        events.chain(is_urgent.then_some(CodexEvent::StatusChanged)).collect()
    }

    fn keep(&mut self, mut message: AgentMessage) {
        let is_commentary = |message: &AgentMessage| message.kind == MessageKind::Commentary;
        // Commentary has a budget of its own, so that it cannot crowd out a question or an answer.
        let kept_bytes = if is_commentary(&message) {
            &mut self.commentary_bytes
        } else {
            &mut self.other_bytes
        };
        let is_crowded = *kept_bytes > MESSAGES_LIMIT;
        let kept = head(&message.text, if is_crowded { super::QUOTE_LIMIT } else { MESSAGE_LIMIT });
        if kept.len() < message.text.len() {
            message.text = format!("{kept}\n[cut: the thread has the whole message]");
        }
        *kept_bytes += message.text.len();
        self.earlier_messages.push(message);
        if self.earlier_messages.len() > LIST_LIMIT {
            let least_needed = self.earlier_messages.iter().position(is_commentary).unwrap_or(0);
            self.earlier_messages.remove(least_needed);
        }
    }

    /// A sub-agent has been given work. Its turn may have been reported already.
    fn expect(&mut self, thread_id: String, is_new: bool) {
        let has_begun = self.running.contains_key(&thread_id)
            || (is_new && self.sub_agents.contains(&thread_id));
        if !has_begun && thread_id != self.thread_id {
            self.sub_agents.insert(thread_id.clone());
            self.expected.insert(thread_id);
        }
    }

    fn may_have_written(&self, has_changed: Option<bool>) -> bool {
        self.has_edited
            || (has_changed.unwrap_or(self.ran_writing_tool) && !self.wrote_only_by_products)
    }

    fn usage_limit(&self) -> Option<UsageLimit> {
        let resets_at = self.rate_limits.resets_at().or(self.limit_reset);
        self.error()?.is_plan_limit().then_some(UsageLimit { resets_at })
    }

    /// The error that ended the thread's turn, or else the account's refusal of a sub-agent.
    fn error(&self) -> Option<&TurnError> {
        self.ending.as_ref()?.error.as_ref().or(self.sub_agent_refusals.values().next())
    }
}
