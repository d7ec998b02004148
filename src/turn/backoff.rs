//! Decides from the outcomes of a host's turns whether the next one may start, so that a rate limit,
//! a bad account or a broken Codex does not fail every waiting task. No I/O.

use backon::{BackoffBuilder, ExponentialBuilder};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::protocol::deferred::is_account_failure;
use crate::protocol::{Fault, FaultCode, Outcome, Status, UsageLimit, hint};
use crate::text::format_utc;

pub(super) const FIRST_PAUSE: SignedDuration = SignedDuration::from_secs(2);

/// The longest pause that we choose ourselves. A plan's limit can last longer.
pub const LONGEST_PAUSE: SignedDuration = SignedDuration::from_mins(15);

/// The failures that a series of turns on one host has met.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct HostBackoff {
    /// Consecutive refusals by the provider. Turns that ran at the same time count as one.
    #[serde(rename = "strikes")]
    refusals: u32,
    #[serde(rename = "struckAt")]
    refused_at: Timestamp,
    paused_until: Timestamp,
    limit_resets_at: Timestamp,
    /// A failure that the next turn would meet too, however long it waited.
    lasting_failure: Option<Fault>,
    /// Turns in a row that failed without any response from the model.
    unanswered_turns: u32,
}

impl HostBackoff {
    /// Lets one turn start, or returns when to ask again. After a refusal, one turn starts per pause
    /// until a turn succeeds.
    pub fn admit(&mut self, now: Timestamp) -> Result<(), Timestamp> {
        if self.refusals > 0 {
            let until = self.paused_until.max(self.limit_resets_at);
            if now < until {
                return Err(until);
            }
            self.paused_until = now + self.pause();
        }
        Ok(())
    }

    /// Why the turns that are waiting must not start at all.
    pub fn refusal(&self) -> Option<Fault> {
        let cause = self.lasting_failure.as_ref()?;
        let message = format!("not started, since an earlier turn on this host failed: {cause}");
        let retry = hint![JobRetry, " starts it again"];
        let hint =
            cause.hint.clone().map(|advice| advice.then("; then ")).unwrap_or_default().then(retry);
        Some(Fault::new(FaultCode::NotStarted, message).hint(hint))
    }

    /// The account's failure that waiting will not cure, if a turn has met one since `time`.
    pub fn account_failure_since(&self, time: Timestamp) -> Option<Fault> {
        let fault = self.lasting_failure.clone()?;
        (is_account_failure(fault.code) && self.refused_at >= time).then_some(fault)
    }

    /// The time at which the plan's limit resets and a message that says so, if that is after `time`.
    pub fn limit_beyond(&self, time: Timestamp) -> Option<(Timestamp, String)> {
        let reset = self.limit_resets_at;
        let message = "the host's account has used up its limit, which resets at";
        (reset > time).then(|| (reset, format!("{message} {}", format_utc(reset))))
    }

    pub fn unanswered_turns(&self) -> u32 {
        self.unanswered_turns
    }

    pub fn forget_unanswered_turns(&mut self) {
        self.unanswered_turns = 0;
    }

    /// Forgets every failure, unless the provider has refused a turn since `time`.
    pub fn lift_if_older(&mut self, time: Timestamp) {
        if self.refused_at < time {
            *self = Self::default();
        }
    }

    pub fn record_outcome(&mut self, outcome: &Outcome, started_at: Timestamp, now: Timestamp) {
        use FaultCode::*;
        let Some(fault) = &outcome.error else {
            if outcome.status == Status::Ok {
                self.unanswered_turns = 0;
                if started_at >= self.refused_at && self.limit_resets_at <= now {
                    self.refusals = 0;
                }
            }
            return;
        };
        let result = outcome.result.clone().unwrap_or_default();
        let has_response = result.usage.is_some() || result.final_message.is_some();
        if has_response {
            self.unanswered_turns = 0;
        }
        match (fault.code, result.usage_limit) {
            (_, Some(UsageLimit { resets_at: Some(reset) })) => self.limit_resets_at = reset,
            (RateLimited, None) | (ModelAtCapacity, _) => {}
            (code, _) if is_account_failure(code) => self.lasting_failure = Some(fault.clone()),
            (ModelNotFound | CodexIncomplete | SandboxFailed, _) => {
                // These do not come from the account, so turns with other options need not pause.
                self.lasting_failure = Some(fault.clone());
                return;
            }
            (code, _) => {
                // Codex tries an unreachable provider for ever, so such a turn ends by its timeout.
                let can_be_hosts_fault =
                    matches!(code, TurnFailed | TimedOut | ProcessEnded | BadReply);
                let is_unanswered = match outcome.is_unsent() {
                    true => outcome.status == Status::Failed,
                    false => can_be_hosts_fault && !has_response,
                };
                self.unanswered_turns += u32::from(is_unanswered);
                return;
            }
        }
        if started_at >= self.refused_at || self.refusals == 0 {
            self.refusals += 1;
            self.refused_at = now;
            self.paused_until = now + self.pause();
            tracing::debug!(code = %fault.code, until = %self.paused_until, "pausing the host's turns");
        }
    }

    fn pause(&self) -> SignedDuration {
        doubling_pause(FIRST_PAUSE, self.refusals.saturating_sub(1))
    }
}

/// `first`, doubled so many times, and at most [`LONGEST_PAUSE`].
pub fn doubling_pause(first: SignedDuration, doublings: u32) -> SignedDuration {
    let mut pauses = ExponentialBuilder::new()
        .with_min_delay(first.unsigned_abs())
        .with_max_delay(LONGEST_PAUSE.unsigned_abs())
        .without_max_times()
        .build();
    pauses.nth(doublings as usize).and_then(|pause| pause.try_into().ok()).unwrap_or(LONGEST_PAUSE)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::TurnResult;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    #[test]
    fn pauses_double_until_a_turn_succeeds() {
        for code in [FaultCode::RateLimited, FaultCode::ModelAtCapacity] {
            let refused = Outcome::from(Fault::new(code, ""));
            let mut backoff = HostBackoff::default();
            backoff.record_outcome(&refused, at(0), at(1));
            backoff.record_outcome(&refused, at(0), at(2));
            assert_eq!(backoff.admit(at(2)), Err(at(3)));
            assert_eq!((backoff.admit(at(3)), backoff.admit(at(3))), (Ok(()), Err(at(5))));

            backoff.record_outcome(&refused, at(3), at(4));
            backoff.record_outcome(&Status::Ok.into(), at(0), at(5));
            assert_eq!(backoff.admit(at(5)), Err(at(8)));

            backoff.record_outcome(&Status::Ok.into(), at(8), at(9));
            assert_eq!((backoff.admit(at(9)), backoff.admit(at(9))), (Ok(()), Ok(())));
            assert_eq!(backoff.refusal(), None);
        }
    }

    #[test]
    fn a_timeout_counts_against_the_host_only_if_the_model_never_responded() {
        let timed_out = |result| Outcome::failed(Fault::new(FaultCode::TimedOut, ""), result);
        let mut backoff = HostBackoff::default();
        for (result, count) in [
            (TurnResult::default(), 1),
            (TurnResult { unsent: true, ..TurnResult::default() }, 1),
            (TurnResult::default(), 2),
            (TurnResult { final_message: Some("half".into()), ..TurnResult::default() }, 0),
        ] {
            backoff.record_outcome(&timed_out(result), at(0), at(1));
            assert_eq!(backoff.unanswered_turns(), count);
        }
    }

    #[test]
    fn a_plans_limit_holds_until_its_reset_or_for_good_if_that_is_unknown() {
        let limited = |resets_at| {
            let result =
                TurnResult { usage_limit: Some(UsageLimit { resets_at }), ..TurnResult::default() };
            let mut backoff = HostBackoff::default();
            let refused = Outcome::failed(Fault::new(FaultCode::RateLimited, ""), result);
            backoff.record_outcome(&refused, at(0), at(1));
            backoff
        };
        let mut backoff = limited(Some(at(900_000)));
        backoff.record_outcome(&Status::Ok.into(), at(1), at(2));
        assert_eq!((backoff.admit(at(899_999)), backoff.refusal()), (Err(at(900_000)), None));
        assert_eq!(backoff.admit(at(900_000)), Ok(()));
        assert_eq!(limited(None).refusal().unwrap().code, FaultCode::NotStarted);
    }
}
