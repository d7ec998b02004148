//! The outcome of work on one host: its status, its result and its error.

use serde::{Deserialize, Serialize};

use super::{Fault, FaultCode, Status, TurnResult};

/// A status, with the result and the error that go with it. Failed work can have a result too.
///
/// `T` is the type of the result, which depends on the work: a turn's unless it is named.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outcome<T = TurnResult> {
    pub status: Status,
    pub result: Option<T>,
    pub error: Option<Fault>,
}

impl<T> Outcome<T> {
    pub fn ok(result: T) -> Self {
        Self { status: Status::Ok, result: Some(result), error: None }
    }

    /// Work that failed, and still has a result to show.
    pub fn failed(fault: Fault, result: T) -> Self {
        Self { result: Some(result), ..fault.into() }
    }

    #[must_use]
    pub fn with_result(self, result: T) -> Self {
        Self { result: Some(result), ..self }
    }

    /// The same status and error, with another result, which can be of another type.
    pub fn replace_result<U>(&self, result: Option<U>) -> Outcome<U> {
        Outcome { status: self.status, result, error: self.error.clone() }
    }

    pub fn code(&self) -> Option<FaultCode> {
        self.error.as_ref().map(|fault| fault.code)
    }
}

impl Outcome {
    /// The end of a turn whose prompt was never sent.
    pub fn unsent(fault: Fault) -> Self {
        Self::failed(fault, TurnResult { unsent: true, ..TurnResult::default() })
    }

    /// Whether the turn is known to have ended before its prompt was sent to Codex.
    pub fn is_unsent(&self) -> bool {
        self.status.is_unstarted()
            || self.code().is_some_and(FaultCode::is_unfit_host)
            || self.result.as_ref().is_some_and(|result| result.unsent)
    }

    /// Whether the turn is unsent and nobody stopped it, so that it can simply be tried again.
    pub fn never_started(&self) -> bool {
        self.is_unsent() && !matches!(self.status, Status::Canceled | Status::TimedOut)
    }
}

impl<T> From<Status> for Outcome<T> {
    fn from(status: Status) -> Self {
        Self { status, result: None, error: None }
    }
}

impl<T> From<Fault> for Outcome<T> {
    fn from(fault: Fault) -> Self {
        Self { status: fault.code.status(), result: None, error: Some(fault) }
    }
}

impl<T> From<Result<Self, Fault>> for Outcome<T> {
    fn from(result: Result<Self, Fault>) -> Self {
        result.unwrap_or_else(Self::from)
    }
}
