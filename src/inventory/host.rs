//! One host, with every layer of settings applied.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::protocol::{Launch, TurnOptions};
use crate::transport::Route;

/// A way to connect and a workspace.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Host {
    pub name: HostName,
    pub route: Route,
    pub launch: Launch,
    pub turn: TurnOptions,
    /// Turns at once on the host.
    pub slots: usize,
    pub groups: Vec<String>,
    /// For `--template`.
    pub vars: serde_json::Map<String, serde_json::Value>,
    pub disabled: bool,
}

/// Never empty, never an option, and safe to print as it is.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct HostName(Arc<str>);

impl HostName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl std::str::FromStr for HostName {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Ok(Self(name.into()))
    }
}

impl std::fmt::Display for HostName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&self.0)
    }
}
