//! One task of a job while a command works on it.
//!
//! `start`, `follow` and `stop` reach the turn through a `RecordClient`, which hides whether it has a
//! runner or is supervised. They turn what they learn into a [`TaskEvent`], and the methods here apply
//! that event to the turn's state and store the result in the journal.

mod follow;
mod race;
mod rebalance;
mod record_client;
mod runner;
mod start;
mod stop;
mod supervised;

use std::sync::Arc;

pub(super) use self::follow::{deliver_answer, follow, refresh_status};
pub(super) use self::race::{RaceSignals, start_or_follow};
pub(super) use self::rebalance::TaskHandovers;
pub(super) use self::record_client::{RecordClient, needs_runner};
pub(super) use self::stop::stop;
use super::CommandState;
use super::prompt::spec_for;
use crate::fleet::run::{FinishedWork, WorkDuration};
use crate::fleet::{ResultAudience, TURN_TIMEOUT, WorkContext};
use crate::journal::{JournalTurn, TaskEvent};
use crate::protocol::delegation::{DelegationSender, DelegationStep};
use crate::protocol::{ApprovalHandling, Fault, FaultCode, RecordId, Status, ThreadSpec, TurnSpec};
use crate::turn::TurnRecord;

pub(super) struct ActiveTask {
    pub command: Arc<CommandState>,
    pub turn: JournalTurn,
    pub context: WorkContext,
    role: CommandRole,
    /// The number of the approval that this command has answered. The turn may still report it.
    answered_approval: Option<u64>,
    next_event: u64,
    /// How many ids this command has found to have tombstones.
    spent_ids: u32,
    /// This worker has planned a new try in place of another command, and has no slot for it.
    has_taken_over: bool,
}

enum CommandRole {
    Observer,
    /// It may have started the turn's runner, so an interruption stops the turn.
    Starter,
    /// It runs the turn itself. This handle on the record is woken as soon as the turn writes.
    Supervisor(TurnRecord),
}

impl ActiveTask {
    pub fn new(command: Arc<CommandState>, turn: JournalTurn, context: WorkContext) -> Self {
        let carried = command.handovers.carried(context.index);
        let (turn, role) = carried.unwrap_or((turn, CommandRole::Observer));
        Self {
            command,
            turn,
            context,
            role,
            answered_approval: None,
            next_event: 0,
            spent_ids: 0,
            has_taken_over: false,
        }
    }

    pub fn id(&self) -> &RecordId {
        &self.turn.plan.spec.id
    }

    /// How the turn stands, for the command's report. If the task has gone to another host or needs a
    /// slot, the scheduler runs its item again instead.
    pub fn finish(&self) -> FinishedWork {
        self.hand_over_if_needed();
        let timing = WorkDuration::Known(self.turn.duration_ms);
        FinishedWork { outcome: self.turn.outcome.clone(), timing }
    }

    /// Asks the host how the turn stands, for work that needs the host and so must fail without it.
    pub async fn connect_and_refresh(&mut self) -> Result<(), Fault> {
        if self.turn.was_sent() {
            self.context.connection.connect().await?;
        }
        refresh_status(self).await;
        Ok(())
    }

    /// The spec as it is sent to the host. A server keeps it within the host's settings.
    fn spec(&self) -> Result<TurnSpec, Fault> {
        let mut spec = spec_for(&self.turn.plan, &self.context.host)?;
        let has_server = self.confining_server().is_some();
        let is_server = has_server || self.turn.plan.is_confined_reply;
        // The job's stored arguments for Codex may be the user's own, which can widen the sandbox.
        if is_server && !has_server && !self.context.host.launch.codex_args.is_empty() {
            let message =
                "this reply came through a server, and may not have the job's `codex_args`";
            return Err(Fault::new(FaultCode::BadRequest, message)
                .hint("send it again there, or send one of your own with `job reply`"));
        }
        if is_server {
            spec.options = spec.options.within(&self.context.host.turn);
            // Both would carry what the server's client has had written out of the sandbox.
            spec.checks.verify_network = false;
            spec.notify.clone_from(&self.context.host.notify);
            spec.limits.approval_handling = ApprovalHandling::Hold;
            spec.limits.caps_delegation = spec.thread.may_have_earlier_turns();
            let server_limit = self.context.fleet.limits.timeout_or(TURN_TIMEOUT);
            let server_ms = server_limit.map(|limit| limit.as_millis() as u64);
            spec.limits.timeout_ms = spec.limits.timeout_ms.into_iter().chain(server_ms).min();
        }
        if let ThreadSpec::Delegated { delegate, .. } = &mut spec.thread {
            let host = self.turn.plan.host.to_string();
            delegate.sender = Some(DelegationSender { job: self.command.job.id.clone(), host });
            if is_server && let DelegationStep::Send { options, .. } = &mut delegate.step {
                *options = options.clone().within(&self.context.host.turn);
                spec.limits.confined = true;
            }
        }
        Ok(spec)
    }

    fn is_ours_to_send(&self) -> bool {
        self.command.owner.as_ref().is_some_and(|owner| owner.is_to_send(&self.turn))
    }

    fn was_started_here(&self) -> bool {
        !matches!(self.role, CommandRole::Observer)
    }

    async fn reload(&mut self) -> Result<(), Fault> {
        self.command.journal.reload(&mut self.turn).await
    }

    /// Applies news of the turn, and stores the new state if the turn has been sent.
    async fn update(&mut self, event: TaskEvent) {
        let has_changed = self.turn.apply(event);
        let status = self.turn.outcome.status;
        // A server shows what the journal has, where another command may have overwritten the approval.
        let must_restore = self.command.server.is_some() && status == Status::NeedsInput;
        if !self.turn.was_sent() || !(has_changed || must_restore) {
            return;
        }
        let journal = &self.command.journal;
        let saved = match self.context.fleet.audience {
            ResultAudience::Person => journal.save_outcome(&self.turn).await,
            _ => journal.save_unshown_outcomes(std::slice::from_ref(&self.turn)).await,
        };
        match saved {
            // Nothing is lost: this command has the result, and the turn's record is kept.
            Err(fault) => self.context.warn(fault).await,
            Ok(()) if status.is_live() => {}
            Ok(()) => RecordClient::release(self),
        }
    }

    /// Ends a turn that has not been sent, unless another command has changed it first.
    async fn drop_unsent(&mut self, fault: Fault) -> Result<(), Fault> {
        let journal = &self.command.journal;
        if self.turn.apply(TaskEvent::Dropped(fault))
            && journal.compare_and_swap(std::slice::from_mut(&mut self.turn)).await? == [false]
        {
            self.reload().await?;
        }
        Ok(())
    }
}
