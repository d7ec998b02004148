//! `--on-limit wait`: receives the provider's refusal of a turn, and sleeps until the turn may go on.
//! Meanwhile the turn holds its slot, but runs no Codex and leaves its checkout to other writers.

use jiff::{SignedDuration, Timestamp};

use super::backoff::{FIRST_PAUSE, doubling_pause};
use super::{TurnPipeline, TurnWorkspace};
use crate::codex::certain_limit_reset;
use crate::protocol::{Fault, LONGEST_LIMIT_WAIT, RoundKind, TurnEvent};
use crate::session::{LaunchFolder, ShellScript};

/// The most times that one turn asks its thread to go on.
const RESUME_LIMIT: usize = 50;

/// How often the host is tried after a wait, which takes about two minutes.
const RECONNECT_TRIES: u32 = 6;

/// A sleep reads the time of day this often, since timers stand still while a machine is suspended.
const CLOCK_POLL: SignedDuration = SignedDuration::from_secs(10);

/// Decides how long each of a turn's waits lasts. No I/O.
#[derive(Default)]
pub(super) struct LimitWaits {
    waited: SignedDuration,
    /// The refusals since the model last answered, and the tokens that the turn had spent by then.
    refusals: u32,
    spent_tokens: u64,
}

impl LimitWaits {
    /// When to go on, or `None` if that is too late. A reset that is unknown, or that has passed by
    /// our clock, gives a pause that doubles until the model answers again.
    fn plan(&mut self, now: Timestamp, reset: Option<Timestamp>, spent: u64) -> Option<Timestamp> {
        if std::mem::replace(&mut self.spent_tokens, spent) < spent {
            self.refusals = 0;
        }
        let until = (now + doubling_pause(FIRST_PAUSE, self.refusals)).max(reset.unwrap_or(now));
        self.refusals += 1;
        let total = self.waited + now.duration_until(until);
        (total.unsigned_abs() <= LONGEST_LIMIT_WAIT).then_some(until)
    }
}

impl TurnPipeline<'_> {
    /// Returns `refusal` if the turn may not wait any more.
    pub(super) async fn wait_for_limit(&mut self, refusal: Fault) -> Result<(), Fault> {
        self.check_budget()?;
        let began = Timestamp::now();
        let reset = self.result.usage_limit.and_then(|limit| limit.resets_at);
        let resumes = self.result.rounds.iter().filter(|round| round.kind == RoundKind::Resume);
        if resumes.count() >= RESUME_LIMIT {
            return Err(
                refusal.hint(format!("--on-limit wait goes on {RESUME_LIMIT} times at most"))
            );
        }
        let spent = self.spent_tokens();
        let Some(until) = self.limit_waits.plan(began, reset, spent) else {
            let days = LONGEST_LIMIT_WAIT.as_secs() / (24 * 60 * 60);
            return Err(refusal.hint(format!("--on-limit wait waits for {days} days at most")));
        };
        tracing::debug!(%refusal, %until, "waiting for the limit");

        // With no round open, it was the account that refused, before the prompt.
        let is_reported = !self.is_round_open;
        self.interrupt_agent().await;
        self.close_agent().await?;
        // What others write to the checkout during the wait must not count as the task's.
        self.workspace.finish(&mut self.result).await?;
        self.end_round();
        self.workspace = TurnWorkspace::new(self.host, self.connection.clone(), self.spec);
        self.codex().tracker.forget_refusal();
        self.result.usage_limit = None;

        self.sleep_until_reset(until, is_reported).await;
        self.wait_for_host().await;
        self.limit_waits.waited += began.duration_until(Timestamp::now()).abs();
        self.show_wait(None);
        Ok(())
    }

    /// Sleeps until `until`, or less if the account says that its limit has reset or will reset sooner.
    /// It is believed only once it has reported the limit, since a model can have a limit of its own.
    async fn sleep_until_reset(&mut self, mut until: Timestamp, mut is_reported: bool) {
        self.show_wait(Some(until));
        for doublings in 0.. {
            sleep_until(until.min(Timestamp::now() + doubling_pause(FIRST_PAUSE, doublings))).await;
            if Timestamp::now() >= until {
                return;
            }
            let session = self.agent_connection.open_session(&LaunchFolder::Workspace).await;
            let Ok(session) = session else { continue };
            let reset = certain_limit_reset(&session).await;
            match reset {
                None if is_reported => return,
                Some(sooner) if sooner < until => {
                    until = sooner;
                    self.show_wait(Some(until));
                }
                _ => {}
            }
            is_reported |= reset.is_some();
        }
    }

    /// A laptop that supervises the turn may have just woken, and not have its network yet.
    async fn wait_for_host(&self) {
        for doublings in 0..RECONNECT_TRIES {
            let probe = ShellScript::raw_shell(":").in_folder(LaunchFolder::Any);
            let Err(fault) = self.connection.run(probe).await else { return };
            tracing::debug!(%fault, "the host is out of reach after the wait");
            sleep_until(Timestamp::now() + doubling_pause(FIRST_PAUSE, doublings)).await;
        }
    }

    fn show_wait(&mut self, until: Option<Timestamp>) {
        self.result.waiting_until = until;
        if self.follow_up.is_some() {
            self.save_result();
        }
        // If the write fails, the turn still waits, with no time shown.
        let _ = self.write_status();
        if let Some(until) = until {
            self.writer.event(&TurnEvent::Waiting { until });
        }
    }
}

async fn sleep_until(time: Timestamp) {
    while let Ok(left) = Timestamp::now().duration_until(time).min(CLOCK_POLL).try_into() {
        tokio::time::sleep(left).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_lasts_until_the_reset_or_for_a_doubling_pause_and_is_bounded() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let longest = LONGEST_LIMIT_WAIT.as_secs().cast_signed();
        let mut waits = LimitWaits { waited: SignedDuration::from_secs(50), ..Default::default() };
        for (reset, spent, until) in [
            (Some(900), 0, Some(900)),
            (Some(40), 0, Some(104)),
            (None, 0, Some(108)),
            (None, 110, Some(102)),
            (Some(longest + 50), 110, Some(longest + 50)),
            (Some(longest + 51), 110, None),
        ] {
            assert_eq!(waits.plan(at(100), reset.map(at), spent), until.map(at), "{reset:?}");
        }
    }
}
