//! Stays with one turn: passes its events on, journals how it stands, and puts its requests.

use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::Until;
use super::keeper::{HEARTBEAT, Keeper, Patience};
use super::missing::Search;
use super::task::Task;
use crate::fleet::{Audience, Event};
use crate::journal::Stage;
use crate::protocol::runner::{Events, Poll};
use crate::protocol::{Answer, Code, Fault, Outcome, Status, TurnResult};

/// How long past its timeout a turn is waited for. That is more than it may take to wind up.
const OVERDUE: Duration = Duration::from_secs(12 * 60);

impl Task {
    /// Follows the turn, wherever it has got to. Trouble on the way becomes its outcome.
    pub async fn follow(&mut self, until: Until) {
        if let Err(fault) = self.try_follow(until).await {
            self.lose_sight(fault).await;
        }
    }

    /// Asks once how the turn stands, for our own use: nobody is shown what is found.
    pub async fn look(&mut self) {
        let audience = std::mem::replace(&mut self.visit.fleet.audience, Audience::Nobody);
        self.follow(Until::Now).await;
        self.visit.fleet.audience = audience;
    }

    /// As [`Self::look`], for work that needs the host anyway and so fails without it.
    pub async fn reach_and_look(&mut self) -> Result<(), Fault> {
        if self.turn.plan.stage != Stage::Planned {
            self.visit.site.connect().await?;
        }
        self.look().await;
        Ok(())
    }

    pub async fn try_follow(&mut self, until: Until) -> Result<(), Fault> {
        let mut patience = if self.is_ours { Patience::Long } else { Patience::None };
        let mut wait = Duration::ZERO;
        let mut deadline = Deadline::new(self.turn.plan.spec.limits.timeout_ms);
        let mut asking = None;
        while !self.turn.outcome.status.is_final() {
            let keeper = self.keeper()?;
            let polled = tokio::select! {
                polled = self.poll(&keeper, until, wait, patience) => polled,
                (id, answer) = answered(&mut asking) => {
                    self.answered = Some(id);
                    match keeper.answer(&self.visit, self.id(), id, answer).await {
                        Err(fault) if fault.code != Code::NotFound => return Err(fault),
                        _ => continue,
                    }
                }
            };
            let is_here = matches!(keeper, Keeper::Here(_));
            match polled {
                Ok(events) if is_here && events.outcome.code() == Some(Code::RunnerLost) => {
                    return Box::pin(self.seek_abandoned(events.outcome.result)).await;
                }
                Ok(events) => self.take(events).await,
                Err(fault) if is_here || fault.code == Code::NotFound => {
                    if Box::pin(self.seek_missing(fault, until)).await? == Search::Over {
                        return Ok(());
                    }
                }
                Err(fault) => return Err(fault),
            }
            deadline.check(self.turn.outcome.status, Instant::now())?;
            if until != Until::Now {
                self.mark_heard();
            }
            if self.has_had_enough(until) {
                break;
            }
            if until == Until::EndAsking {
                asking = self.keep_asking(asking).await;
            }
            (patience, wait) = (Patience::Long, HEARTBEAT);
        }
        Ok(())
    }

    async fn poll(
        &self,
        keeper: &Keeper,
        until: Until,
        wait: Duration,
        patience: Patience,
    ) -> Result<Events, Fault> {
        if self.turn.plan.stage == Stage::Planned {
            return Err(Fault::new(Code::NotFound, "it has not been sent"));
        }
        let from = (until != Until::Now).then_some(self.next);
        let poll = Poll { id: self.id().to_owned(), from, wait_ms: wait.as_millis() as u64 };
        keeper.poll(&self.visit, poll, patience).await
    }

    async fn take(&mut self, Events { events, next, mut outcome, duration_ms }: Events) {
        self.mark_taken();
        if let Some(result) =
            outcome.result.clone().filter(|_| outcome.status == Status::NeedsInput)
            && result.request.as_ref().map(|request| request.id) == self.answered
        {
            outcome =
                Outcome::from(Status::Running).with_result(TurnResult { request: None, ..result });
        }
        let has_new_thread = self.held.is_some() && self.turn.result().turn_id.is_none();
        self.note(outcome, duration_ms).await;
        if has_new_thread && self.shared.job.repeatable && self.turn.result().turn_id.is_some() {
            self.update_claim().await;
        }
        self.next = next;
        for event in events {
            self.visit.progress(event).await;
        }
    }

    fn has_had_enough(&self, until: Until) -> bool {
        let mut stalled = self.shared.stalled.lock().unwrap();
        let held = stalled.entry(self.visit.host.name.clone()).or_default();
        match (until, self.turn.outcome.status) {
            (Until::Input, Status::NeedsInput) => {
                *held += 1;
                true
            }
            (Until::Input, Status::Queued) => *held >= self.visit.host.slots,
            (_, status) => until == Until::Now || !status.is_live(),
        }
    }

    /// Puts the turn's request to the front end, unless that has it already. One that the turn no
    /// longer waits on is withdrawn.
    async fn keep_asking(&self, asking: Option<Asking>) -> Option<Asking> {
        let request = self.turn.result().request?;
        if let Some(asking) = asking.filter(|it| it.id == request.id) {
            return Some(asking);
        }
        let (id, (reply, answer)) = (request.id, oneshot::channel());
        let subject = self.visit.subject.clone();
        self.visit.fleet.emit(Event::Ask { subject, request, reply }).await;
        Some(Asking { id, answer })
    }
}

/// A request that the front end has, and has not answered.
struct Asking {
    id: u64,
    answer: oneshot::Receiver<Answer>,
}

/// Takes the answer once it comes. A front end that has gone denies.
async fn answered(asking: &mut Option<Asking>) -> (u64, Answer) {
    let Some(Asking { id, answer }) = asking else { return std::future::pending().await };
    let answered = (*id, answer.await.unwrap_or(Answer::Deny));
    *asking = None;
    answered
}

/// Gives up on a host that says for ever that its turn is running.
struct Deadline {
    limit: Duration,
    /// When the turn was first seen to have its slot.
    since: Option<Instant>,
}

impl Deadline {
    fn new(timeout_ms: Option<u64>) -> Self {
        let timeout = timeout_ms.map_or(Duration::MAX, Duration::from_millis);
        Self { limit: timeout.saturating_add(OVERDUE), since: None }
    }

    fn check(&mut self, status: Status, now: Instant) -> Result<(), Fault> {
        let has_slot = matches!(status, Status::Running | Status::NeedsInput);
        if has_slot && now - *self.since.get_or_insert(now) > self.limit {
            let message = "the turn is long past its timeout, and has not stopped";
            return Err(Fault::new(Code::StopUnconfirmed, message));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_turn_is_given_up_on_only_long_after_a_timeout_that_began_with_its_slot() {
        let start = Instant::now();
        let check = |deadline: &mut Deadline, status, minutes: u64| {
            deadline.check(status, start + Duration::from_secs(minutes * 60)).map_err(|it| it.code)
        };
        let (mut minute, mut none) = (Deadline::new(Some(60_000)), Deadline::new(None));
        for (status, minutes, verdict) in [
            (Status::Queued, 0, Ok(())),
            (Status::Running, 100, Ok(())),
            (Status::NeedsInput, 113, Ok(())),
            (Status::Running, 114, Err(Code::StopUnconfirmed)),
            (Status::Ok, 114, Ok(())),
        ] {
            assert_eq!(check(&mut minute, status, minutes), verdict, "{status} at {minutes}");
            assert_eq!(check(&mut none, status, minutes), Ok(()));
        }
    }
}
