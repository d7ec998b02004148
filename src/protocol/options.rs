//! What a user may choose for a turn. Whatever is left out, the host's Codex configuration decides.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TurnOptions {
    pub model: Option<String>,
    pub effort: Option<String>,
    pub sandbox: Option<SandboxMode>,
    pub approval_policy: Option<ApprovalPolicy>,
    /// A permission profile of the host's configuration, in place of `sandbox`.
    pub permissions: Option<String>,
}

impl TurnOptions {
    /// Fills each unset option from `defaults`. The permission profile and the sandbox count as one
    /// option.
    #[must_use]
    pub fn or(self, defaults: &Self) -> Self {
        let (sandbox, permissions) = match (self.sandbox, self.permissions) {
            (None, None) => (defaults.sandbox, defaults.permissions.clone()),
            chosen => chosen,
        };
        Self {
            model: self.model.or_else(|| defaults.model.clone()),
            effort: self.effort.or_else(|| defaults.effort.clone()),
            approval_policy: self.approval_policy.or(defaults.approval_policy),
            sandbox,
            permissions,
        }
    }

    /// Takes the sandbox and the approval policy of `limit`, except where these are known to be
    /// stricter.
    #[must_use]
    pub fn within(self, limit: &Self) -> Self {
        let is_narrower =
            |sandbox: &SandboxMode| *sandbox <= limit.sandbox.unwrap_or(SandboxMode::ReadOnly);
        let strictest = self.approval_policy.filter(|policy| *policy == ApprovalPolicy::Untrusted);
        let sandbox = self.sandbox.filter(is_narrower);
        Self { sandbox, permissions: None, approval_policy: strictest, ..self }.or(limit)
    }
}

/// Ordered from the narrowest to the widest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[derive(ValueEnum, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum SandboxMode {
    ReadOnly,
    WorkspaceWrite,
    DangerFullAccess,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum ApprovalPolicy {
    Untrusted,
    OnFailure,
    OnRequest,
    Never,
}
