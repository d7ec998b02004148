//! One task of a job as one command has it, and what the command journals of it.

use std::sync::Arc;

use super::keeper::Keeper;
use super::{Shared, template};
use crate::fleet::run::{Done, Timing};
use crate::fleet::{Audience, TURN_TIMEOUT, Visit};
use crate::inventory::Host;
use crate::journal::{Plan, Stage, Turn};
use crate::protocol::delegation::{Sender, Step};
use crate::protocol::{Code, Fault, Handling, Outcome, Status, ThreadSpec, TurnResult, TurnSpec};
use crate::turn;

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
    pub next: u64,
}

impl Task {
    pub fn new(shared: Arc<Shared>, turn: Turn, visit: Visit) -> Self {
        Self { shared, turn, visit, held: None, is_ours: false, answered: None, next: 0 }
    }

    /// The turn as it stands.
    pub fn done(&self) -> Done {
        Done { outcome: self.turn.outcome.clone(), timing: Timing::Known(self.turn.duration_ms) }
    }

    pub fn spec(&self) -> Result<TurnSpec, Fault> {
        let mut spec = spec_for(&self.turn.plan, &self.visit.host)?;
        if self.shared.served.is_some() {
            spec.options = spec.options.within(&self.visit.host.turn);
            spec.limits.handling = Handling::Hold;
            let server_limit = self.visit.fleet.limits.timeout_or(TURN_TIMEOUT);
            let server_ms = server_limit.map(|limit| limit.as_millis() as u64);
            spec.limits.timeout_ms = spec.limits.timeout_ms.into_iter().chain(server_ms).min();
            spec.limits.caps_delegation = spec.thread.may_have_earlier_turns();
        }
        if let ThreadSpec::Delegated { delegate, .. } = &mut spec.thread {
            let (job, host) = (self.shared.job.id.clone(), self.turn.plan.host.to_string());
            delegate.sender = Some(Sender { job, host });
            if let (Step::Send { options, .. }, Some(_)) = (&mut delegate.step, &self.shared.served)
            {
                *options = options.clone().within(&self.visit.host.turn);
                spec.limits.confined = true;
            }
        }
        Ok(spec)
    }

    pub fn is_ours_to_start(&self) -> bool {
        self.turn.awaits(self.shared.owner.as_deref())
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
        self.turn.outcome = match fault.code.status() {
            Status::Failed if !fault.code.is_unfit_host() => Outcome::unsent(fault),
            Status::Unknown => Fault { code: Code::ConnectFailed, ..fault }.into(),
            _ => fault.into(),
        };
        if self.shared.journal.swap(std::slice::from_mut(&mut self.turn)).await? == [false] {
            self.shared.journal.reload(&mut self.turn).await?;
        }
        Ok(())
    }

    /// What we knew of the turn stays; how it stands is now unknown.
    pub async fn lose_sight(&mut self, fault: Fault) {
        let result = self.turn.outcome.result.clone().map(|known| TurnResult {
            request: None,
            unshown: None,
            ..known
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
        &self.turn.plan.spec.id
    }
}

/// The spec as it goes to this host.
pub fn spec_for(plan: &Plan, host: &Host) -> Result<TurnSpec, Fault> {
    let mut spec = plan.spec.clone();
    spec.options = spec.options.or(&host.turn);
    if plan.template {
        spec.prompt = template::render(&spec.prompt, host, plan.task.as_deref())?.into();
    }
    Ok(spec)
}
