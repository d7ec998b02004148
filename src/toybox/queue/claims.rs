//! Claims on intents, in codex-toys' format. A claim is a file that is created exclusively, and it
//! keeps other machines and toyboxes from running the intent.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::LocalQueue;
use super::store::ScheduledRun;
use crate::protocol::Fault;
use crate::protocol::deferred::{NEVER_EXPIRES, OPTIONS_KEY, file_stem, format_time};

/// Ends the attempt's id in a claim that is made ahead of time. The timer of release 0.1.0 derives
/// the same id, and must not take the claim for its own.
const RESERVED: &str = "-reserved";

impl LocalQueue {
    /// Claims the intent for `attempt`. False if an unexpired claim is held, except by `replaces`.
    pub(super) fn claim(
        &self,
        id: &str,
        attempt: &str,
        until: &str,
        replaces: Option<&str>,
    ) -> Result<bool, Fault> {
        let name = file_stem(id);
        let now = format_time(Timestamp::now());
        if let Some(held) = self.claims.read::<Value>(&name)? {
            let holder = held["attemptId"].as_str();
            let has_ended = held["leaseExpiresAt"].as_str().is_some_and(|end| *end <= *now);
            let owner = holder.map(|id| id.trim_end_matches(RESERVED));
            let is_replaced = owner.is_some_and(|id| id == attempt || Some(id) == replaces);
            if holder == Some(attempt) {
                return Ok(true);
            } else if !has_ended && !is_replaced {
                return Ok(false);
            }
            self.claims.remove(&name)?;
        }
        let claim = json!({
            "intentId": id,
            "attemptId": attempt,
            "claimedAt": now,
            "leaseExpiresAt": until,
            "executorId": self.executor(),
        });
        self.claims.create(&name, &claim)
    }

    pub(super) fn release(&self, id: &str, attempt: &str) -> Result<(), Fault> {
        let name = file_stem(id);
        let is_ours = |id: &str| id.trim_end_matches(RESERVED) == attempt;
        match self.claims.read::<Value>(&name) {
            Ok(Some(held)) if held["attemptId"].as_str().is_some_and(is_ours) => {
                self.claims.remove(&name)
            }
            _ => Ok(()),
        }
    }

    /// Claims an intent ahead of its time if its file lacks some of its options. codex-toys and
    /// release 0.1.0 would run it without them, and they pass over an intent that has a claim.
    pub(super) fn reserve(&self, scheduled: &ScheduledRun) -> Result<(), Fault> {
        if scheduled.intent.source(OPTIONS_KEY).is_some() {
            let reservation = scheduled.attempt() + RESERVED;
            self.claim(&scheduled.intent.id, &reservation, NEVER_EXPIRES, None)?;
        }
        Ok(())
    }
}
