//! Tracks which threads of an app-server are running a turn, and decides when all work has ended.

use std::collections::{HashMap, HashSet};

use crate::codex::messages::{CodexTurn, GoalStatus, ThreadGoal, TurnStatus};

pub enum WorkState {
    Working,
    /// No turn is running, and Codex is expected to start one for the goal or for a sub-agent.
    AboutToStart,
    Ended,
}

#[derive(Default)]
pub struct ThreadActivity {
    /// The main thread, which gets the prompt. Any other thread is a sub-agent's.
    pub thread_id: String,
    /// The turn that the first prompt started.
    pub turn_id: Option<String>,
    /// The id of each running turn, by thread.
    pub running: HashMap<String, String>,
    pub started_turns: HashSet<String>,
    /// The main thread's latest turn, once it has ended.
    pub ended_turn: Option<CodexTurn>,
    pub sub_agents: HashSet<String>,
    /// Sub-agents that have been given work, and have not started on it.
    expected: HashSet<String>,
    pub goal: Option<ThreadGoal>,
}

impl ThreadActivity {
    pub fn state(&self) -> WorkState {
        if self.end_status().is_some_and(|status| status != TurnStatus::Completed) {
            WorkState::Ended
        } else if !self.has_stopped() {
            WorkState::Working
        } else if self.has_active_goal() || !self.expected.is_empty() {
            WorkState::AboutToStart
        } else {
            WorkState::Ended
        }
    }

    pub fn end_status(&self) -> Option<TurnStatus> {
        self.ended_turn.as_ref().map(|turn| turn.status)
    }

    /// Whether every turn that Codex began was seen to end.
    pub fn has_stopped(&self) -> bool {
        self.ended_turn.is_some() && self.running.is_empty()
    }

    pub fn has_active_goal(&self) -> bool {
        self.goal.as_ref().is_some_and(|goal| goal.status == GoalStatus::Active)
    }

    /// Whether a sub-agent or the goal has work left that the main thread's answer does not end.
    pub fn has_other_work(&self) -> bool {
        let has_sub_agent = self.running.keys().any(|thread| *thread != self.thread_id);
        has_sub_agent || !self.expected.is_empty() || self.has_active_goal()
    }

    /// Forgets the work of an app-server that has exited.
    pub fn forget_turns(&mut self) {
        self.ended_turn = None;
        self.running.clear();
        self.expected.clear();
    }

    pub fn running_main_turn(&self) -> Option<&str> {
        self.running.get(&self.thread_id).map(String::as_str)
    }

    /// Codex's reply to the prompt can come before or after the turn's notifications.
    pub fn prompt_accepted(&mut self, turn_id: String) {
        if !self.started_turns.contains(&turn_id) {
            self.turn_started(self.thread_id.clone(), turn_id);
        }
    }

    pub fn turn_started(&mut self, thread_id: String, turn_id: String) {
        if thread_id == self.thread_id {
            self.turn_id.get_or_insert_with(|| turn_id.clone());
            self.ended_turn = None;
        } else {
            self.sub_agents.insert(thread_id.clone());
            self.expected.remove(&thread_id);
        }
        self.started_turns.insert(turn_id.clone());
        self.running.insert(thread_id, turn_id);
    }

    pub fn turn_completed(&mut self, thread_id: &str, turn: CodexTurn) {
        self.running.remove(thread_id);
        self.started_turns.insert(turn.id.clone());
        if thread_id == self.thread_id {
            self.turn_id.get_or_insert_with(|| turn.id.clone());
            self.ended_turn = Some(turn);
        }
    }

    pub fn thread_closed(&mut self, thread_id: &str) {
        self.running.remove(thread_id);
        self.expected.remove(thread_id);
    }

    /// Notes that a sub-agent has been given work. Codex may have reported its turn already.
    pub fn expect_sub_agent(&mut self, thread_id: String, is_new: bool) {
        let has_begun = self.running.contains_key(&thread_id)
            || (is_new && self.sub_agents.contains(&thread_id));
        if !has_begun && thread_id != self.thread_id {
            self.sub_agents.insert(thread_id.clone());
            self.expected.insert(thread_id);
        }
    }
}
