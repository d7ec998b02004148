//! Stays with one turn: passes its events on, journals how it stands, and stops it when told to.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::keeper::{self, HEARTBEAT, Keeper, Patience};
use super::{Shared, Until, is_planned};
use crate::fleet::run::{Done, Timing};
use crate::fleet::{Audience, CALL_TIMEOUT, Event, Visit};
use crate::journal::{Stage, Turn};
use crate::protocol::runner::{Events, Id, Poll};
use crate::protocol::{Answer, Code, Fault, Outcome, Request, Status, TurnResult};
use crate::turn;

/// How long a turn gets to stop.
const STOP_LIMIT: Duration = Duration::from_secs(60);

/// How long past its timeout a turn is waited for. That is more than it may take to wind up.
const OVERDUE: Duration = Duration::from_secs(12 * 60);

/// One task of a job, as one command has it.
pub(super) struct Task {
    pub shared: Arc<Shared>,
    pub turn: Turn,
    pub visit: Visit,
    /// Set by the command that supervises the turn, which then hears its news at once.
    pub held: Option<turn::Record>,
    /// This command may have started the turn, so an interruption stops it.
    pub is_ours: bool,
    /// The request that this command has answered, which the turn may not have noticed yet.
    pub answered: Option<u64>,
    /// The number of the next event.
    next: u64,
}

impl Task {
    pub fn new(shared: Arc<Shared>, turn: Turn, visit: Visit) -> Self {
        Self { shared, turn, visit, held: None, is_ours: false, answered: None, next: 0 }
    }

    /// The turn as it stands.
    pub fn done(&self) -> Done {
        Done { outcome: self.turn.outcome.clone(), timing: Timing::Known(self.turn.duration_ms) }
    }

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

    /// Stops the turn, and waits to see it stop.
    pub async fn stop(&mut self) {
        let stopped = tokio::time::timeout(STOP_LIMIT, self.try_stop()).await;
        let silence = || Fault::new(Code::LinkLost, "it has not stopped yet");
        if let Err(fault) = stopped.unwrap_or_else(|_| Err(silence())) {
            let fault = Fault::new(
                Code::StopUnconfirmed,
                format!("the turn may still be running: {fault}"),
            );
            self.lose_sight(fault.hint("`codex-fleet job cancel` tries again")).await;
        }
    }

    /// Journals how a turn that has been sent stands.
    pub async fn note(&mut self, outcome: Outcome, duration_ms: Option<u64>) {
        // A server reads the journal, where another command's older news can have buried a request.
        let insists = self.shared.served.is_some() && outcome.status == Status::NeedsInput;
        if (&outcome, duration_ms) == (&self.turn.outcome, self.turn.duration_ms) && !insists {
            return;
        }
        (self.turn.outcome, self.turn.duration_ms) = (outcome, duration_ms);
        // The result is in hand and its record stays, so a journal that fails loses nothing.
        let noted = match self.visit.fleet.audience {
            Audience::Person => self.shared.journal.note(&self.turn).await,
            Audience::Agent | Audience::Nobody => {
                self.shared.journal.note_unshown(&self.turn).await
            }
        };
        match noted {
            Err(fault) => self.visit.warn(fault).await,
            Ok(()) if self.turn.outcome.status.is_live() => {}
            Ok(()) => {
                if let Ok(Keeper::Here(record)) = self.keeper() {
                    let _ = record.remove();
                }
            }
        }
    }

    /// Ends a turn that has not been sent, unless another command has got to it first.
    pub async fn drop_plan(&mut self, fault: Fault) -> Result<(), Fault> {
        self.turn.outcome = fault.into();
        if self.shared.journal.swap(std::slice::from_mut(&mut self.turn)).await? == [false] {
            self.shared.journal.reload(&mut self.turn).await?;
        }
        Ok(())
    }

    /// What we knew of the turn stays; how it stands is now unknown.
    pub async fn lose_sight(&mut self, fault: Fault) {
        let result =
            self.turn.outcome.result_as().map(|known| {
                serde_json::json!(TurnResult { request: None, unshown: None, ..known })
            });
        let outcome = Outcome { status: Status::Unknown, result, error: Some(fault) };
        match self.turn.plan.stage {
            Stage::Planned => self.turn.outcome = outcome,
            _ => self.note(outcome, None).await,
        }
    }

    pub fn keeper(&self) -> Result<Keeper, Fault> {
        Ok(match (&self.held, self.turn.plan.stage) {
            (Some(record), _) => Keeper::Here(record.clone()),
            (None, Stage::Supervised) => Keeper::Here(self.shared.records().get(self.id())?),
            (None, _) => Keeper::Runner,
        })
    }

    /// The host has a runner. The next note journals that, even if the turn stands as it did.
    pub fn mark_taken(&mut self) {
        if self.turn.plan.stage == Stage::Sent {
            (self.turn.plan.stage, self.turn.outcome.status) = (Stage::Taken, Status::Unknown);
        }
    }

    pub fn id(&self) -> &str {
        &self.turn.plan.request.id
    }

    async fn try_follow(&mut self, until: Until) -> Result<(), Fault> {
        let mut patience = if self.is_ours { Patience::Long } else { Patience::None };
        let mut asking: Option<(u64, oneshot::Receiver<Answer>)> = None;
        let (mut wait, mut since) = (Duration::ZERO, None);
        while !self.turn.outcome.status.is_final() {
            let keeper = self.keeper()?;
            let from = (until != Until::Now).then_some(self.next);
            let poll = Poll { id: self.id().to_owned(), from, wait_ms: wait.as_millis() as u64 };
            let answered = async {
                match &mut asking {
                    Some((id, reply)) => (*id, reply.await.unwrap_or(Answer::Deny)),
                    None => std::future::pending().await,
                }
            };
            let polled = match self.turn.plan.stage {
                Stage::Planned => Err(Fault::new(Code::NotFound, "")),
                _ => tokio::select! {
                    polled = keeper.poll(&self.visit, poll, patience) => polled,
                    (id, answer) = answered => {
                        (asking, self.answered) = (None, Some(id));
                        match keeper.answer(&self.visit, self.id(), id, answer).await {
                            Err(fault) if fault.code != Code::NotFound => return Err(fault),
                            _ => continue,
                        }
                    }
                },
            };
            match (polled, keeper) {
                (Ok(events), Keeper::Here(_))
                    if events.outcome.code() == Some(Code::RunnerLost) =>
                {
                    // A record that is being removed reads as lost too, once the journal has its end.
                    self.shared.journal.reload(&mut self.turn).await?;
                    if !self.turn.outcome.status.is_final() {
                        return self.recover(events.outcome.result_as()).await;
                    }
                }
                (Ok(events), _) => self.take(events).await,
                (Err(fault), keeper)
                    if fault.code == Code::NotFound || matches!(keeper, Keeper::Here(_)) =>
                {
                    if self.seek_missing(fault).await? {
                        return Ok(());
                    }
                    if until != Until::Now {
                        // Every task of a large job may be doing this.
                        tokio::time::sleep(Duration::from_millis(
                            250.max(self.shared.tasks as u64),
                        ))
                        .await;
                    }
                }
                (Err(fault), _) => return Err(fault),
            }
            let limit = self
                .turn
                .plan
                .request
                .timeout_ms
                .map(|ms| Duration::from_millis(ms).saturating_add(OVERDUE));
            if matches!(self.turn.outcome.status, Status::Running | Status::NeedsInput)
                && limit
                    .is_some_and(|limit| since.get_or_insert_with(Instant::now).elapsed() > limit)
            {
                return Err(Fault::new(
                    Code::StopUnconfirmed,
                    "the turn is long past its timeout, and has not stopped",
                ));
            }
            if until != Until::Now {
                self.mark_heard();
            }
            if self.has_had_enough(until) {
                break;
            }
            let request = self.turn.result().request.filter(|_| until == Until::EndAsking);
            if request.as_ref().map(|it| it.id) != asking.as_ref().map(|(id, _)| *id) {
                asking = match request {
                    Some(request) => Some((request.id, self.ask(request).await)),
                    None => None,
                };
            }
            (patience, wait) = (Patience::Long, HEARTBEAT);
        }
        Ok(())
    }

    async fn take(&mut self, Events { events, next, mut outcome, duration_ms }: Events) {
        self.mark_taken();
        if let Some(result) =
            outcome.result_as::<TurnResult>().filter(|_| outcome.status == Status::NeedsInput)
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

    async fn ask(&self, request: Request) -> oneshot::Receiver<Answer> {
        let (reply, replied) = oneshot::channel();
        self.visit
            .fleet
            .emit(Event::Ask { subject: self.visit.subject.clone(), request, reply })
            .await;
        replied
    }

    /// The turn has no record. Says whether that is the last that can be learned.
    async fn seek_missing(&mut self, fault: Fault) -> Result<bool, Fault> {
        // The owner is looked for first: whatever it did before it went is then in the journal.
        let journal = &self.shared.journal;
        let is_owned = self.turn.plan.owner.as_ref().is_some_and(|owner| journal.is_alive(owner));
        let before = self.turn.plan.clone();
        journal.reload(&mut self.turn).await?;
        if self.turn.plan.host != self.visit.host.name {
            // The pool has given it to another host than the one that we were sent to.
            return self.await_journal().await.map(|()| true);
        }
        match self.turn.plan.stage {
            _ if self.turn.plan != before || self.turn.outcome.status.is_final() => {}
            Stage::Supervised if !is_owned || self.turn.outcome.status == Status::Unknown => {
                return self.recover(None).await.map(|()| true);
            }
            Stage::Taken => {
                let message = format!("the host took the turn, and now {fault}");
                return Err(Fault::new(Code::NotFound, message));
            }
            _ if is_owned => {}
            Stage::Sent => {
                let id = Id { id: self.id().to_owned() };
                let outcome =
                    keeper::call(&self.visit, "runner.seal", &id, Patience::Short).await?;
                self.note(outcome, None).await;
            }
            _ => {
                self.drop_plan(Fault::new(
                    Code::NotStarted,
                    "the command ended before it started this",
                ))
                .await?
            }
        }
        Ok(false)
    }

    /// Follows, by the journal alone, a turn that its owner has moved to another host.
    async fn await_journal(&mut self) -> Result<(), Fault> {
        let journal = self.shared.journal.clone();
        let is_owned =
            |turn: &Turn| turn.plan.owner.as_ref().is_some_and(|owner| journal.is_alive(owner));
        while self.shared.until != Until::Now
            && self.turn.outcome.status.is_live()
            && is_owned(&self.turn)
        {
            tokio::time::sleep(Duration::from_millis(500)).await;
            journal.reload(&mut self.turn).await?;
        }
        journal.reload(&mut self.turn).await
    }

    /// Asks Codex what became of a supervised turn that nobody holds.
    pub async fn recover(&mut self, known: Option<TurnResult>) -> Result<(), Fault> {
        let known =
            known.filter(|known| known.thread_id.is_some()).unwrap_or_else(|| self.turn.result());
        let request = self.request()?;
        let limit = CALL_TIMEOUT.unwrap_or_default();
        let recovered =
            tokio::time::timeout(limit, turn::recover(&self.visit.site, &request, known)).await;
        let outcome = recovered
            .map_err(|_| Fault::new(Code::LinkLost, "the host did not say how the turn ended"))?;
        self.note(outcome, None).await;
        Ok(())
    }

    async fn try_stop(&mut self) -> Result<(), Fault> {
        if is_planned(&self.turn) {
            self.drop_plan(Fault::new(Code::Canceled, "canceled before it started")).await?;
        }
        if self.turn.plan.host != self.visit.host.name {
            return Err(Fault::new(
                Code::LinkLost,
                format!("it has just gone to {}", self.turn.plan.host),
            ));
        }
        while !self.turn.outcome.status.is_final() {
            match (self.keeper()?, self.turn.plan.stage) {
                // To seal its id would say that it never ran.
                (keeper, Stage::Taken) => {
                    self.try_follow(Until::Now).await?;
                    keeper.cancel(&self.visit, self.id()).await?;
                }
                (keeper @ Keeper::Runner, _) => keeper.cancel(&self.visit, self.id()).await?,
                (Keeper::Here(record), _)
                    if record.outcome().is_ok_and(|it| it.status.is_live()) =>
                {
                    record.cancel()?
                }
                (Keeper::Here(_), _) => {
                    self.try_follow(Until::Now).await?;
                    if self.turn.outcome.status != Status::Unknown {
                        continue;
                    }
                    turn::sweep(&self.visit.site, self.id()).await?;
                }
            }
            return self.try_follow(Until::End).await;
        }
        Ok(())
    }
}
