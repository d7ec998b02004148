//! The params of the `functions.*` and `automation.*` methods, as codex-toys 0.139 names them.

use serde::{Deserialize, Serialize};

use super::{JsonText, TurnOptions};

/// `functions.describe` and `functions.call`.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FunctionCall {
    pub name: String,
    /// The handler gets `undefined` if this is absent.
    #[serde(default, deserialize_with = "even_if_null")]
    pub params: Option<JsonText>,
}

/// `automation.list` and `automation.run`.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct AutomationParams {
    /// The automation's name. The target of a deferred run calls it `automation`.
    #[serde(alias = "automation")]
    pub target: String,
    pub event: Option<JsonText>,
    /// A file on the host that holds the event.
    pub event_path: Option<String>,
    pub prompt: Option<String>,
    pub workspace_root: Option<String>,
    /// The folder of the script's turns. It is also the workspace if `workspace_root` is absent.
    pub cwd: Option<String>,
    pub via: Option<AutomationVia>,
    /// The script's time limit, or 0 for none.
    pub timeout_ms: Option<u64>,
    /// How many turns may run at once on the host.
    pub slots: Option<usize>,
    /// The defaults of the script's turns.
    #[serde(flatten)]
    pub options: TurnOptions,
}

/// What an automation's script may call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum AutomationVia {
    /// Codex and the toybox
    Workspace,
    /// Only Codex
    App,
}

/// Reads a member that is `null` as `Some`, so that only an absent member is `None`.
pub fn even_if_null<'de, D: serde::Deserializer<'de>, T: Deserialize<'de>>(
    from: D,
) -> Result<Option<T>, D::Error> {
    T::deserialize(from).map(Some)
}
