//! The rounds of a turn that can repair its work or wait for a limit. Each round is one prompt.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{TokenUsage, VerifyResult};

/// The most that `--repair` takes.
pub const REPAIR_LIMIT: u32 = 20;

/// The longest that a turn waits for limits in all. A plan's longest window is a week.
pub const LONGEST_LIMIT_WAIT: Duration = Duration::from_hours(8 * 24);

/// What a turn does when the provider refuses it over a limit that passes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum LimitAction {
    /// End as rate_limited
    #[default]
    Fail,
    /// Sleep until the limit resets, and go on in the same thread; --timeout does not count the wait
    Wait,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct TurnRound {
    pub kind: RoundKind,
    pub turn_id: Option<String>,
    /// The start of the round's last message.
    pub final_message: Option<String>,
    /// The tokens of this round alone.
    pub usage: Option<TokenUsage>,
    /// Whether the round changed any file. `None` if that is not known.
    pub changed: Option<bool>,
    pub verify: Option<VerifyResult>,
}

/// Why a round's prompt was sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum RoundKind {
    /// It is the user's.
    #[default]
    Prompt,
    /// `--verify` had failed.
    Repair,
    /// A limit had cut the round before it short. A kind from a later release is shown as this one.
    #[serde(other)]
    Resume,
}
