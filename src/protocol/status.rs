//! The status of the work on one host: how it ended, or how far it has come.

use serde::{Deserialize, Serialize};

/// The order of the variants matters: `job list` takes the last one among a job's tasks as the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[derive(strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Status {
    Ok,
    Failed,
    /// The turn ended after an approval was declined, by Codex's reviewer or with nobody to ask.
    Blocked,
    /// We stopped the work at its timeout, and saw it stop.
    TimedOut,
    /// We stopped the work for the user, and saw it stop.
    Canceled,
    /// No trusted, authenticated connection; nothing started.
    Unreachable,
    /// Never tried; nothing started.
    Skipped,
    /// Contact was lost after the work may have started.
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

    /// Whether nothing was sent to the model, so that trying again runs no prompt twice.
    pub fn is_unstarted(self) -> bool {
        matches!(self, Self::Unreachable | Self::Skipped)
    }
}
