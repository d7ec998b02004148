//! Where and how a toybox is started on a host.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Paths are the host's; a leading `~` is the home of the account there.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Launch {
    /// The workspace. `None` is wherever the shell starts.
    pub cwd: Option<String>,
    /// What the settings said, once `cwd` is the folder that it turned out to mean.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub written_cwd: Option<String>,
    pub toybox: ToyboxChoice,
    /// A program to use in place of `codex-toys` or `codex-fleet`.
    pub toybox_command: Option<String>,
    /// A program to use in place of `codex`.
    pub codex_command: Option<String>,
    pub codex_args: Vec<String>,
    pub path_prepend: Vec<String>,
    /// May hold secrets, so it is never stored or printed.
    #[serde(skip)]
    pub env: BTreeMap<String, String>,
    /// Variables to take from the account's interactive shell.
    pub inherit_env: Vec<String>,
}

impl Launch {
    pub fn cwd_as_written(&self) -> &str {
        self.written_cwd.as_ref().or(self.cwd.as_ref()).map_or("", String::as_str)
    }

    /// Whether these are known to mean the same folder as `settings`, without asking the host.
    pub fn has_workspace_of(&self, settings: &Self) -> bool {
        self.cwd == settings.cwd || self.cwd_as_written() == settings.cwd_as_written()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ToyboxChoice {
    #[default]
    Auto,
    #[serde(untagged)]
    Only(ToyboxKind),
}

/// What fronts Codex on a host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ToyboxKind {
    CodexToys,
    Builtin,
    /// A bare `codex app-server`.
    None,
}

impl std::fmt::Display for ToyboxKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}
