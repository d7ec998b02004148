//! How a host ended, or where it stands.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Code, Fault, TurnResult};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Ok,
    Failed,
    /// The turn ended after we declined a request that nobody could answer.
    Blocked,
    /// We stopped it, and saw it stop.
    TimedOut,
    /// We stopped it, and saw it stop.
    Canceled,
    /// No trusted, authenticated connection; nothing started.
    Unreachable,
    /// Never tried; nothing started.
    Skipped,
    /// Contact was lost after it may have started.
    Unknown,
    Queued,
    Running,
    NeedsInput,
}

impl Status {
    /// Still alive on the host.
    pub fn is_live(self) -> bool {
        matches!(self, Self::Queued | Self::Running | Self::NeedsInput)
    }

    /// Nothing more can be learned by asking the host again.
    pub fn is_final(self) -> bool {
        !self.is_live() && self != Self::Unknown
    }

    /// Known to have sent nothing to the model, so that trying again runs no prompt twice.
    pub fn is_unstarted(self) -> bool {
        matches!(self, Self::Unreachable | Self::Skipped)
    }
}

impl std::fmt::Display for Status {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// A status, with whatever was learned on the way to it. A failure can have a result too.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    pub status: Status,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub result: Option<Value>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<Fault>,
}

impl Outcome {
    pub fn ok(result: impl Serialize) -> Self {
        Self::from(Status::Ok).with_result(result)
    }

    /// The end of a turn whose prompt was never sent.
    pub fn unsent(fault: Fault) -> Self {
        Self::from(fault).with_result(TurnResult { unsent: true, ..TurnResult::default() })
    }

    #[must_use]
    pub fn with_result(mut self, result: impl Serialize) -> Self {
        self.result = Some(serde_json::json!(result));
        self
    }

    pub fn code(&self) -> Option<Code> {
        self.error.as_ref().map(|fault| fault.code)
    }

    /// Whether the turn is known to have ended before its prompt was sent to Codex.
    pub fn is_unsent(&self) -> bool {
        self.status.is_unstarted()
            || self.code().is_some_and(Code::is_unfit_host)
            || self.result.as_ref().is_some_and(|result| result["unsent"] == true)
    }

    /// Whether the turn is unsent and nobody stopped it, so that it can simply be tried again.
    pub fn never_started(&self) -> bool {
        self.is_unsent() && !matches!(self.status, Status::Canceled | Status::TimedOut)
    }

    /// The result, if there is one and it has this shape.
    pub fn result_as<T: DeserializeOwned>(&self) -> Option<T> {
        T::deserialize(self.result.as_ref()?).ok()
    }
}

impl From<Status> for Outcome {
    fn from(status: Status) -> Self {
        Self { status, result: None, error: None }
    }
}

impl From<Fault> for Outcome {
    fn from(fault: Fault) -> Self {
        Self { status: fault.code.status(), result: None, error: Some(fault) }
    }
}

impl From<Result<Outcome, Fault>> for Outcome {
    fn from(result: Result<Outcome, Fault>) -> Self {
        result.unwrap_or_else(Self::from)
    }
}
