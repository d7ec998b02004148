//! One turn as the journal has it: what was planned, how far it has been sent, and how it stands.

use serde::{Deserialize, Serialize};

use super::Owner;
use crate::inventory::HostName;
use crate::protocol::{Outcome, Status, TurnResult, TurnSpec};

#[derive(Clone, Debug)]
pub struct Turn {
    pub(super) seq: i64,
    pub(super) version: i64,
    /// The task's place in its job.
    pub position: u32,
    pub plan: Plan,
    pub outcome: Outcome,
    pub duration_ms: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Plan {
    pub task: Option<String>,
    pub host: HostName,
    pub placement: Placement,
    /// The request id of the job or of the reply that this turn belongs to.
    pub round: String,
    /// How many times the round had been tried before on this host.
    pub retry: u32,
    /// As the user asked, before the host's settings apply. Its id is set when it is sent.
    #[serde(rename = "request")]
    pub spec: TurnSpec,
    /// Whether the prompt is a template.
    pub template: bool,
    pub stage: Stage,
    /// The command that is to start it.
    pub owner: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Placement {
    /// On its host and no other.
    Pinned,
    /// On its host, unless that turns out to be unfit.
    Dealt,
    /// Wherever a slot is free first.
    Pooled,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// Nothing has been sent.
    Planned,
    /// A runner may have been started.
    Sent,
    /// The host has said that it has a runner.
    Taken,
    /// A controller holds the turn, over its own connection.
    Supervised,
}

impl Turn {
    pub fn new(position: u32, plan: Plan) -> Self {
        Self {
            seq: 0,
            version: 0,
            position,
            plan,
            outcome: Status::Queued.into(),
            duration_ms: None,
        }
    }

    /// What is known of it so far.
    pub fn result(&self) -> TurnResult {
        self.outcome.result.clone().unwrap_or_default()
    }

    /// It waits for its owner to send it.
    pub fn is_planned(&self) -> bool {
        self.plan.stage == Stage::Planned && self.outcome.status == Status::Queued
    }

    /// Whether the turn is alive, and would end with the command that started it.
    pub fn needs_controller(&self) -> bool {
        self.outcome.status.is_live()
            && matches!(self.plan.stage, Stage::Planned | Stage::Supervised)
    }

    /// Whether anything of the turn may have reached its host.
    pub fn was_sent(&self) -> bool {
        self.plan.stage != Stage::Planned
    }

    /// Whether a controller runs the turn over its own connection.
    pub fn is_supervised(&self) -> bool {
        self.plan.stage == Stage::Supervised
    }

    /// It waits for this owner to send it.
    pub fn awaits(&self, owner: Option<&Owner>) -> bool {
        self.is_planned() && owner.is_some_and(|owner| self.plan.owner == Some(owner.name()))
    }
}
