//! What a turn is to do and where. The journal stores this as JSON.

use serde::{Deserialize, Serialize};

use super::branches::{CommittedBranch, PushedBranch};
use crate::inventory::HostName;
use crate::protocol::runner::Contest;
use crate::protocol::{RequestId, TurnSpec, digest};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TurnPlan {
    /// The task's name, if it comes from a task list or is one of several attempts.
    pub task: Option<String>,
    pub host: HostName,
    pub placement: TaskPlacement,
    /// The request id of the job or of the reply that this turn belongs to.
    #[serde(rename = "round")]
    pub request_id: RequestId,
    /// Counts the tries under that request id from 0. It is part of the turn's id.
    #[serde(rename = "retry")]
    pub try_number: u32,
    /// What the user asked, before the host's settings apply. Its id is set when it is sent.
    #[serde(rename = "request")]
    pub spec: TurnSpec,
    #[serde(rename = "template")]
    pub is_template: bool,
    /// Whether this is a reply that came through a server, and so never has the job's own rights.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_confined_reply: bool,
    /// The name of the [`TurnOwner`](super::TurnOwner): the command that is to send the turn.
    pub owner: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub contest: Option<Contest>,
    #[serde(default, skip_serializing_if = "TaskNotes::is_empty")]
    pub notes: TaskNotes,
}

/// What commands note about a task once its turn has ended. A reply inherits it with the plan.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct TaskNotes {
    pub has_won: bool,
    pub committed: Option<CommittedBranch>,
    pub pushed: Option<PushedBranch>,
}

impl TurnPlan {
    /// The number of the task's contest, if the first attempt to succeed wins it.
    pub fn race(&self) -> Option<u32> {
        self.contest.filter(|contest| contest.first_wins).map(|contest| contest.number)
    }

    /// Gives the turn its id, which every controller derives alike from the job's request id.
    pub fn assign_id(&mut self, job_request: &RequestId) {
        let name = self.task.as_deref().unwrap_or_default();
        let try_number = self.try_number.to_string();
        self.spec.id =
            digest(&[job_request, &self.request_id, self.host.as_str(), name, &try_number]).into();
    }
}

impl TaskNotes {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// Which hosts may run a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TaskPlacement {
    /// Its own host and no other.
    Pinned,
    /// Its own host, or another if that one turns out to be unusable or keeps it waiting.
    #[serde(rename = "dealt")]
    Assigned,
    /// Whichever host has a free slot first.
    Pooled,
}
