//! Keeps a rate limit or a lost login from burning a host's backlog. No I/O.

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::protocol::{Code, Fault, Outcome, Status};

const FIRST_PAUSE: SignedDuration = SignedDuration::from_secs(2);
const LONGEST_PAUSE: SignedDuration = SignedDuration::from_mins(15);

/// What the turns of one job on one host have run into.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Brake {
    /// Rate limits in a row. Turns that were under way together count once.
    strikes: u32,
    struck_at: Timestamp,
    until: Timestamp,
    login_failed_at: Option<Timestamp>,
}

impl Brake {
    /// Lets one turn start, or says when to ask again. After a pause, turns go one for each pause
    /// until one of them succeeds.
    pub fn admit(&mut self, now: Timestamp) -> Result<(), Timestamp> {
        if self.strikes > 0 {
            if now < self.until {
                return Err(self.until);
            }
            self.until = now + self.pause();
        }
        Ok(())
    }

    /// Why a turn that has waited since `queued_at` must not start at all. A later one may: the user
    /// could have logged in since.
    pub fn refusal(&self, queued_at: Timestamp) -> Option<Fault> {
        self.login_failed_at.filter(|failed_at| *failed_at >= queued_at).map(|_| {
            Fault::new(Code::NotStarted, "not started, since the host's login has just failed")
                .hint("log in there, then run `codex-fleet job retry`")
        })
    }

    pub fn learn(&mut self, outcome: &Outcome, started_at: Timestamp, now: Timestamp) {
        let is_news = started_at >= self.struck_at;
        match outcome.code() {
            Some(Code::RateLimited) if is_news => {
                self.strikes += 1;
                (self.struck_at, self.until) = (now, now + self.pause());
            }
            Some(Code::LoginRequired) => self.login_failed_at = Some(now),
            _ if is_news && outcome.status == Status::Ok => self.strikes = 0,
            _ => {}
        }
    }

    fn pause(&self) -> SignedDuration {
        (FIRST_PAUSE * (1 << self.strikes.saturating_sub(1).min(16))).min(LONGEST_PAUSE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    #[test]
    fn pauses_double_until_a_turn_succeeds() {
        let limited = Outcome::from(Fault::new(Code::RateLimited, ""));
        let mut brake = Brake::default();
        brake.learn(&limited, at(0), at(1));
        brake.learn(&limited, at(0), at(2));
        assert_eq!(brake.admit(at(2)), Err(at(3)));
        assert_eq!((brake.admit(at(3)), brake.admit(at(3))), (Ok(()), Err(at(5))));

        brake.learn(&limited, at(3), at(4));
        brake.learn(&Status::Ok.into(), at(0), at(5));
        assert_eq!(brake.admit(at(5)), Err(at(8)));

        brake.learn(&Status::Ok.into(), at(8), at(9));
        assert_eq!((brake.admit(at(9)), brake.admit(at(9))), (Ok(()), Ok(())));
    }

    #[test]
    fn a_failed_login_stops_only_the_turns_that_were_waiting() {
        let mut brake = Brake::default();
        brake.learn(&Fault::new(Code::LoginRequired, "").into(), at(0), at(5));
        assert_eq!(brake.refusal(at(1)).unwrap().code, Code::NotStarted);
        assert_eq!(brake.refusal(at(6)), None);
    }
}
