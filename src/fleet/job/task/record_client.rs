//! The one interface to a turn, whether it has a runner or is supervised. It receives a task and an
//! operation, and passes them to `runner` or to `supervised`.

use super::{ActiveTask, CommandRole, runner, supervised};
use crate::fleet::job::FollowUntil;
use crate::journal::ExecutorKind;
use crate::protocol::runner::{RunnerAnswer, RunnerEvents, RunnerPoll, RunnerSteer, RunnerTarget};
use crate::protocol::{ApprovalAnswer, Fault, FaultCode, ToyboxMethod, hint};
use crate::turn::{TurnControl, TurnRecord};

pub(in crate::fleet::job) enum RecordClient {
    /// The record is on the host, and is reached through the toybox.
    Runner,
    /// The record is on this machine.
    Supervised(TurnRecord),
}

pub(super) enum PollResult {
    Events(Box<RunnerEvents>),
    /// There is no record, as the fault says.
    Missing(Fault),
    /// The command that supervised the turn is gone. These are the record's last contents.
    Abandoned(Box<RunnerEvents>),
}

impl RecordClient {
    /// Decides what will run a planned turn, and refuses a turn that cannot run on its host.
    pub(super) async fn choose_executor(task: &ActiveTask) -> Result<ExecutorKind, Fault> {
        let connection = &task.context.connection;
        if let Some(toybox) = connection.builtin_session().await? {
            Box::pin(runner::check_toybox(task, &toybox)).await?;
            if task.command.until == FollowUntil::FirstStatus {
                Box::pin(crate::session::require_detach(connection)).await?;
            }
            return Ok(ExecutorKind::Runner);
        }
        if task.command.until != FollowUntil::FirstStatus {
            tracing::debug!("the host has no built-in toybox, so this command supervises the turn");
            return Ok(ExecutorKind::Supervised);
        }
        if task.turn.plan.spec.thread.delegate().is_some() {
            // Do not suggest --wait on a host where it would not help.
            connection.shared_session().await?.require(ToyboxMethod::DelegationStart)?;
        }
        Err(needs_runner())
    }

    /// Starts a turn that the journal has as sent.
    pub(super) async fn start(task: &mut ActiveTask, executor: ExecutorKind) -> Result<(), Fault> {
        match executor {
            ExecutorKind::Runner => runner::start(task).await,
            ExecutorKind::Supervised => supervised::start(task).await,
        }
    }

    pub fn of(task: &ActiveTask) -> Result<Self, Fault> {
        Ok(match &task.role {
            CommandRole::Supervisor(record) => Self::Supervised(record.clone()),
            _ if task.turn.is_supervised() => Self::Supervised(supervised::record(task)?),
            _ => Self::Runner,
        })
    }

    /// Reads the record. `reconnect` says for how long a lost link to a runner is made again.
    pub(super) async fn poll(
        &self,
        task: &ActiveTask,
        poll: RunnerPoll,
        reconnect: runner::ReconnectWindow,
    ) -> Result<PollResult, Fault> {
        match self {
            Self::Runner => {
                match runner::call(task, ToyboxMethod::RunnerEvents, &poll, reconnect).await {
                    Err(fault) if fault.code == FaultCode::NotFound => {
                        Ok(PollResult::Missing(fault))
                    }
                    events => events.map(PollResult::Events),
                }
            }
            Self::Supervised(record) => {
                let wait = std::time::Duration::from_millis(poll.wait_ms);
                Ok(match record.poll(poll.from, wait).await.map(Box::new) {
                    Ok(last) if last.outcome.code() == Some(FaultCode::RunnerLost) => {
                        PollResult::Abandoned(last)
                    }
                    Ok(events) => PollResult::Events(events),
                    Err(fault) => PollResult::Missing(fault),
                })
            }
        }
    }

    /// Finds out what became of a sent turn that has no record. Returns whether to poll again.
    pub(super) async fn resolve_missing(
        &self,
        task: &mut ActiveTask,
        fault: Fault,
        has_live_owner: bool,
    ) -> Result<bool, Fault> {
        match self {
            Self::Runner => runner::resolve_missing(task, fault, has_live_owner).await,
            Self::Supervised(_) if has_live_owner && task.turn.outcome.status.is_live() => Ok(true),
            Self::Supervised(_) => supervised::recover(task, None).await.map(|()| false),
        }
    }

    /// Whether the turn's status must be read before [`Self::cancel`].
    pub(super) fn must_poll_before_cancel(&self, task: &ActiveTask) -> bool {
        match self {
            // Canceling a missing record would write a false "never started" tombstone.
            Self::Runner => task.turn.has_runner(),
            Self::Supervised(record) => !supervised::is_running(record),
        }
    }

    /// Tells the turn to stop. Returns `false` if there is nothing to tell yet.
    pub(super) async fn cancel(&self, task: &ActiveTask) -> Result<bool, Fault> {
        match self {
            Self::Runner => {
                let id = RunnerTarget { id: task.id().to_owned() };
                runner::send(task, ToyboxMethod::RunnerCancel, &id).await.map(|()| true)
            }
            Self::Supervised(record) => supervised::cancel(task, record).await,
        }
    }

    /// Adds a message to a running turn. A repeat after a lost link is not delivered twice.
    pub async fn steer(&self, task: &ActiveTask, text: String) -> Result<(), Fault> {
        let message_id = jiff::Timestamp::now().as_microsecond().cast_unsigned();
        match self {
            Self::Runner => {
                let session = task.context.connection.shared_session().await?;
                session.require(ToyboxMethod::RunnerSteer)?;
                let steer = RunnerSteer { id: task.id().to_owned(), message_id, text };
                runner::send(task, ToyboxMethod::RunnerSteer, &steer).await
            }
            Self::Supervised(record) => record.send(&TurnControl::Steer { id: message_id, text }),
        }
    }

    pub(super) async fn answer(
        &self,
        task: &ActiveTask,
        approval_number: u64,
        answer: ApprovalAnswer,
    ) -> Result<(), Fault> {
        match self {
            Self::Runner => {
                let reply = RunnerAnswer { id: task.id().to_owned(), approval_number, answer };
                runner::send(task, ToyboxMethod::RunnerAnswer, &reply).await
            }
            Self::Supervised(record) => {
                record.send(&TurnControl::Answer { approval_number, answer })
            }
        }
    }

    /// Removes a record on this machine once the journal has its contents. `job prune` removes a runner's.
    pub(super) fn release(task: &ActiveTask) {
        if let Ok(Self::Supervised(record)) = Self::of(task) {
            let _ = record.remove();
        }
    }
}

/// The fault of a command without `--wait` on a host without runners.
pub(in crate::fleet::job) fn needs_runner() -> Fault {
    let message = "a turn here cannot outlive this command: the host has no built-in toybox";
    let hint = hint!["add --wait, or run ", Install, " on these hosts"];
    Fault::new(FaultCode::Unsupported, message).hint(hint)
}
