//! Adds up the tokens that one turn spends, from the running totals that Codex gives for each thread.

use std::collections::{HashMap, HashSet};

use crate::codex::messages::ThreadUsage;
use crate::protocol::TokenUsage;

#[derive(Default)]
pub struct TokenCounter {
    by_thread: HashMap<String, ThreadTokens>,
    /// The threads for which the automatic reviewer has judged an action.
    pub reviewed_threads: HashSet<String>,
    pub spent_by_reviewer: Option<TokenUsage>,
}

#[derive(Default)]
struct ThreadTokens {
    /// What the thread had spent before this turn.
    before: TokenUsage,
    /// `None` until the thread spends something in this turn.
    total: Option<TokenUsage>,
}

impl TokenCounter {
    pub fn spent(&self) -> Option<TokenUsage> {
        let threads = self.by_thread.values();
        let spent = threads.filter_map(|tokens| Some(tokens.total?.minus(tokens.before)));
        spent.chain(self.spent_by_reviewer).reduce(TokenUsage::plus)
    }

    /// Notes the total of a thread's earlier turns, which Codex repeats when the thread is resumed.
    pub fn count_earlier(&mut self, thread_id: String, usage: &ThreadUsage) {
        let tokens = self.by_thread.entry(thread_id).or_default();
        if tokens.total.is_none() {
            tokens.before = usage.total;
        }
    }

    /// Counts a response of the model, and returns whether the thread has had one before in this turn.
    pub fn count_response(&mut self, thread_id: String, usage: &ThreadUsage) -> bool {
        let unannounced = || ThreadTokens { before: usage.total.minus(usage.last), total: None };
        let tokens = self.by_thread.entry(thread_id).or_insert_with(unannounced);
        tokens.total.replace(usage.total).is_some()
    }
}
