//! The state machine of a task's turn. It receives a [`TaskEvent`] and changes the [`TaskState`]. It
//! does no I/O; the caller stores the changed turn. `docs/architecture.md` has the diagram.
//!
//! The journal stores a state as a stage and an outcome. Only [`JournalTurn::apply`] changes them.

#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

use super::plan::TurnPlan;
use crate::protocol::{Fault, FaultCode, Outcome, Status, TurnResult};

/// One row of the journal: a turn's plan, and how far the turn has got.
#[derive(Clone, Debug)]
pub struct JournalTurn {
    pub(super) seq: i64,
    pub(super) version: i64,
    pub(super) stage: SendStage,
    /// The task's index in its job.
    pub position: u32,
    pub plan: TurnPlan,
    pub outcome: Outcome,
    pub duration_ms: Option<u64>,
}

/// What runs a turn and writes its record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExecutorKind {
    /// A detached process on the host.
    Runner,
    /// A command on this machine, over its own connection.
    Supervised,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaskState {
    /// Nothing has been sent.
    Planned,
    /// A runner may have been started, and the host has not confirmed it.
    Starting,
    /// The turn is queued, is running, or needs input.
    Live(ExecutorKind),
    /// The turn was started, and we do not know how it stands.
    Unknown(ExecutorKind),
    Ended(Status),
}

#[derive(Clone, Debug)]
pub enum TaskEvent {
    /// The turn is about to be sent. The journal must have this before the host hears of the turn.
    Sent(ExecutorKind),
    /// The host has provably not started the turn. Its id is spent if the host has a tombstone for it.
    Withdrawn { is_id_spent: bool },
    /// The turn ends without being sent.
    Dropped(Fault),
    /// The turn's record says how the turn stands, which also proves that the record exists.
    Reported { outcome: Outcome, duration_ms: Option<u64> },
    /// We know how the turn stands by other means, such as a refusal or a tombstone.
    Inferred(Outcome),
    /// The turn's status could not be read, so it becomes `unknown`.
    ContactLost(Fault),
    /// The task gets a new try, which `owner` is to send.
    Replanned { owner: Option<String> },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum SendStage {
    Planned,
    /// A runner may have been started.
    Sent,
    /// The host has confirmed that it has a runner.
    Taken,
    Supervised,
}

impl JournalTurn {
    pub fn new(position: u32, plan: TurnPlan) -> Self {
        let outcome = Status::Queued.into();
        let stage = SendStage::Planned;
        Self { seq: 0, version: 0, stage, position, plan, outcome, duration_ms: None }
    }

    pub fn state(&self) -> TaskState {
        let executor =
            if self.is_supervised() { ExecutorKind::Supervised } else { ExecutorKind::Runner };
        match (self.stage, self.outcome.status) {
            (_, status) if status.is_final() => TaskState::Ended(status),
            (SendStage::Planned, _) => TaskState::Planned,
            (SendStage::Sent, _) => TaskState::Starting,
            (_, Status::Unknown) => TaskState::Unknown(executor),
            _ => TaskState::Live(executor),
        }
    }

    /// Makes the transition for `event`, and says whether the turn changed. An event that cannot
    /// happen in the current state is ignored, so that late news never overwrites an ending.
    pub fn apply(&mut self, event: TaskEvent) -> bool {
        use TaskState::{Ended, Live, Planned, Starting, Unknown};
        let state = self.state();
        let mut stage = self.stage;
        let mut duration_ms = None;
        let outcome = match (state, event) {
            (Planned, TaskEvent::Sent(executor)) => {
                stage = match executor {
                    ExecutorKind::Runner => SendStage::Sent,
                    ExecutorKind::Supervised => SendStage::Supervised,
                };
                Status::Queued.into()
            }
            (Planned, TaskEvent::Dropped(fault)) => unsent_outcome(fault),
            (Starting | Live(ExecutorKind::Supervised), TaskEvent::Withdrawn { is_id_spent }) => {
                stage = SendStage::Planned;
                self.plan.try_number += u32::from(is_id_spent);
                Status::Queued.into()
            }
            (
                Starting | Live(_) | Unknown(_),
                TaskEvent::Reported { outcome, duration_ms: ran },
            ) => {
                stage = if state == Starting { SendStage::Taken } else { stage };
                duration_ms = ran;
                outcome
            }
            (Starting | Live(_) | Unknown(_), TaskEvent::Inferred(outcome)) => outcome,
            (Planned | Starting | Live(_) | Unknown(_), TaskEvent::ContactLost(fault)) => {
                // What is known of the turn stays, but it may have stopped waiting for an approval.
                let without_approval =
                    |known| TurnResult { approval: None, unshown_approval: None, ..known };
                let result = self.outcome.result.clone().map(without_approval);
                Outcome { status: Status::Unknown, result, error: Some(fault) }
            }
            (Planned | Starting | Unknown(_) | Ended(_), TaskEvent::Replanned { owner })
                if !self.was_sent() || !self.outcome.status.is_live() =>
            {
                // A claim or a runner's record has spent the turn's id.
                self.plan.try_number +=
                    u32::from(self.is_supervised() || self.may_have_left_files());
                self.plan.owner = owner;
                stage = SendStage::Planned;
                Status::Queued.into()
            }
            _ => return false,
        };
        let has_changed =
            (stage, &outcome, duration_ms) != (self.stage, &self.outcome, self.duration_ms);
        self.stage = stage;
        self.outcome = outcome;
        self.duration_ms = duration_ms;
        if self.state() != state {
            tracing::debug!(task = self.position, from = ?state, to = ?self.state(), "new state");
        }
        has_changed
    }

    /// What is known of the turn so far.
    pub fn result(&self) -> TurnResult {
        self.outcome.result.clone().unwrap_or_default()
    }

    pub fn is_planned(&self) -> bool {
        self.state() == TaskState::Planned
    }

    pub fn has_ended(&self) -> bool {
        self.outcome.status.is_final()
    }

    /// Whether the turn was withdrawn from its host's queue, so that another host could run its task.
    pub fn has_moved(&self) -> bool {
        self.outcome.result.as_ref().is_some_and(|result| result.moved_to.is_some())
    }

    pub fn has_same_plan_and_stage(&self, other: &Self) -> bool {
        self.plan == other.plan && self.stage == other.stage
    }

    /// Whether anything of the turn may have reached its host.
    pub fn was_sent(&self) -> bool {
        self.stage != SendStage::Planned
    }

    /// Whether the host has confirmed a runner for the turn, which may have ended since.
    pub fn has_runner(&self) -> bool {
        self.stage == SendStage::Taken
    }

    pub fn is_supervised(&self) -> bool {
        self.stage == SendStage::Supervised
    }

    /// Whether the turn is live, and would end with the command that started it.
    pub fn needs_controller(&self) -> bool {
        self.outcome.status.is_live() && (!self.was_sent() || self.is_supervised())
    }

    /// Whether the host may have a record or a worktree of the turn, which `job prune` must find.
    pub fn may_have_left_files(&self) -> bool {
        self.has_runner() || (self.was_sent() && !self.outcome.status.is_unstarted())
    }
}

/// The outcome for `fault`, in a form that says that nothing was sent.
fn unsent_outcome(fault: Fault) -> Outcome {
    match fault.code.status() {
        Status::Failed if !fault.code.is_unfit_host() => Outcome::unsent(fault),
        Status::Unknown => Fault { code: FaultCode::ConnectFailed, ..fault }.into(),
        _ => fault.into(),
    }
}
