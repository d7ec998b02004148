//! Turns the error with which Codex ended a turn into a fault with a code of its own. No I/O.

use serde::Deserialize;

use super::messages::TurnError;
use super::quoted;
use crate::protocol::{Fault, FaultCode, hint};

const MISSING_MODEL_PHRASES: [&str; 5] = [
    "does not exist",
    "model not found",
    "model_not_found",
    "model is not supported",
    "model not supported",
];

/// The kinds of `codexErrorInfo` that we tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum ErrorKind {
    UsageLimitExceeded,
    RateLimitExceeded,
    #[serde(
        alias = "apiKeySpendLimitExceeded",
        alias = "projectSpendLimitExceeded",
        alias = "organizationSpendLimitExceeded"
    )]
    SpendLimitExceeded,
    #[serde(alias = "flexUnavailable", alias = "policyCapacityUnavailable")]
    ServerOverloaded,
    ModelNotFound,
    Unauthorized,
    SandboxError,
    TooManyDenials,
    /// The HTTP status and the message decide.
    #[serde(other)]
    Unclassified,
}

impl TurnError {
    pub fn kind(&self) -> ErrorKind {
        ErrorKind::deserialize(&self.codex_error_info).unwrap_or(ErrorKind::Unclassified)
    }

    /// Whether a plan's allowance is used up. A plan without Codex and an empty balance have the same
    /// error kind, and differ only in the message.
    pub fn is_plan_limit(&self) -> bool {
        self.kind() == ErrorKind::UsageLimitExceeded && self.message.contains("usage limit")
    }

    pub fn describe(&self) -> String {
        match &self.additional_details {
            Some(details) if !details.is_empty() => quoted(&format!("{}: {details}", self.message)),
            _ => quoted(&self.message),
        }
    }

    /// Codex 0.136 gives most statuses only in the message.
    fn has_status(&self, status: u64) -> bool {
        let detail = self.codex_error_info.as_object().and_then(|info| info.values().next());
        let is_said = |lead: &str| self.message.contains(&format!("{lead} {status} "));
        detail.is_some_and(|detail| detail["httpStatusCode"] == status)
            || is_said("status")
            || is_said("status:")
    }
}

pub fn classify(error: &TurnError) -> Fault {
    let message = error.describe();
    let words = message.to_lowercase();
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| words.contains(phrase));
    let lacks_login = error.has_status(401) || says(&["missing environment variable"]);
    let lacks_capacity = error.has_status(503) || says(&["at capacity"]);
    let lacks_model = says(&["model"]) && says(&MISSING_MODEL_PHRASES);
    let code = match error.kind() {
        _ if error.is_plan_limit() => FaultCode::RateLimited,
        ErrorKind::UsageLimitExceeded | ErrorKind::SpendLimitExceeded => FaultCode::NoQuota,
        ErrorKind::RateLimitExceeded => FaultCode::RateLimited,
        ErrorKind::ServerOverloaded => FaultCode::ModelAtCapacity,
        ErrorKind::ModelNotFound => FaultCode::ModelNotFound,
        ErrorKind::Unauthorized => FaultCode::LoginRequired,
        ErrorKind::SandboxError => FaultCode::SandboxFailed,
        ErrorKind::TooManyDenials => FaultCode::Declined,
        ErrorKind::Unclassified if error.has_status(429) => FaultCode::RateLimited,
        ErrorKind::Unclassified if lacks_login => FaultCode::LoginRequired,
        ErrorKind::Unclassified if lacks_capacity => FaultCode::ModelAtCapacity,
        ErrorKind::Unclassified if lacks_model => FaultCode::ModelNotFound,
        ErrorKind::Unclassified => FaultCode::TurnFailed,
    };
    let hint = match code {
        FaultCode::NoQuota => {
            hint!["waiting will not help: add credit to the host's account, or change its plan"]
        }
        FaultCode::ModelNotFound => {
            hint!["choose another with --model; ", AppModelList, " shows the models of each host"]
        }
        FaultCode::ModelAtCapacity => {
            hint!["try again later with ", JobRerun, ", or choose another --model"]
        }
        FaultCode::LoginRequired => {
            hint![Preflight, " on these hosts says which login or key is wanted"]
        }
        _ => return Fault::new(code, message),
    };
    Fault::new(code, message).hint(hint)
}

pub(super) fn incomplete_codex() -> Fault {
    Fault::new(FaultCode::CodexIncomplete, "this Codex lacks a program that ships beside it, so its model can run no tool")
        .hint("install Codex's whole package on the host, and link to its `codex`; a copy of that one file is not enough")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_error_is_classed_by_its_kind_then_its_status_then_its_words() {
        let http = |status: u16| json!({"httpConnectionFailed": {"httpStatusCode": status}});
        for (codex_error_info, message, code) in [
            (json!("usageLimitExceeded"), "You've hit your usage limit.", FaultCode::RateLimited),
            (json!("usageLimitExceeded"), "Quota exceeded.", FaultCode::NoQuota),
            (json!("projectSpendLimitExceeded"), "", FaultCode::NoQuota),
            (json!("contextWindowExceeded"), "the model's window is full", FaultCode::TurnFailed),
            (http(429), "", FaultCode::RateLimited),
            (http(503), "", FaultCode::ModelAtCapacity),
            (http(404), "unexpected status 404 Not Found: no such page", FaultCode::TurnFailed),
            (json!("other"), "unexpected status 401 Unauthorized: x", FaultCode::LoginRequired),
            (json!("other"), "The model `x` does not exist", FaultCode::ModelNotFound),
            (json!("other"), "The parameter is not supported by this model", FaultCode::TurnFailed),
            (json!(null), "", FaultCode::TurnFailed),
        ] {
            let message = message.into();
            let error = TurnError { message, codex_error_info, additional_details: None };
            assert_eq!(classify(&error).code, code, "{error:?}");
        }
    }
}
