//! The params and replies of the built-in toybox's `pack.*` methods. The replies are what codex-toys
//! 0.139's commands of those names print.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display, strum::EnumIter,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum PackKind {
    Skill,
    Plugin,
    Hook,
    Automation,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PackSource {
    /// What the user wrote, without any password.
    pub input: String,
    #[serde(rename = "type")]
    pub kind: PackSourceKind,
    /// The folder on the controller. The lock file leaves it out.
    pub root: Option<PathBuf>,
    pub url: Option<String>,
    #[serde(rename = "ref")]
    pub reference: Option<String>,
    pub commit: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PackSourceKind {
    Local,
    Github,
    Git,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PackMetadata {
    pub name: String,
    pub version: Option<String>,
    pub description: Option<String>,
    pub manifest_path: Option<PathBuf>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PackItem {
    pub name: String,
    pub kind: PackKind,
    pub source_path: PathBuf,
    pub source_relative_path: String,
    pub content_hash: String,
    pub bytes: u64,
    #[serde(default, skip_serializing_if = "super::is_default")]
    pub plugin_has_hooks: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PackInspection {
    pub source: PackSource,
    pub pack: PackMetadata,
    pub items: Vec<PackItem>,
    pub warnings: Vec<String>,
}

/// `pack.doctor` and `pack.list`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PackWorkspaceCall {
    pub workspace_root: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct PackAddOptions {
    pub workspace_root: Option<String>,
    pub apply: bool,
    pub overwrite: bool,
    /// Each is `NAME` or `KIND:NAME`.
    pub include: Vec<String>,
    pub exclude: Vec<String>,
}

/// `pack.add`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PackAddCall {
    pub inspection: PackInspection,
    #[serde(flatten)]
    pub options: PackAddOptions,
    /// The incoming folder that has the items which must be written, each at its destination's path.
    pub incoming: Option<String>,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PackPlan {
    /// Whether the plan has been carried out.
    pub apply: bool,
    pub workspace_root: PathBuf,
    pub source: PackSource,
    pub pack: PackMetadata,
    pub items: Vec<PlannedPackItem>,
    pub warnings: Vec<String>,
    pub lock_path: PathBuf,
    pub backup_root: Option<PathBuf>,
    pub marketplace_backup_path: Option<PathBuf>,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PlannedPackItem {
    #[serde(flatten)]
    pub item: PackItem,
    pub destination_path: PathBuf,
    pub destination_relative_path: String,
    pub action: PackAction,
    pub reason: Option<String>,
    pub backup_path: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum PackAction {
    Add,
    Unchanged,
    Conflict,
    Overwrite,
    Skip,
}

/// An entry of `.codex/pack-lock.json`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LockedItem {
    pub name: String,
    pub kind: PackKind,
    pub source: PackSource,
    pub source_path: String,
    pub destination_path: String,
    pub content_hash: String,
    pub installed_at: String,
}

/// The reply to `pack.list`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PackListing {
    pub workspace_root: PathBuf,
    pub lock_path: PathBuf,
    pub items: Vec<LockedItem>,
}

/// The reply to `pack.doctor`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PackDiagnosis {
    pub workspace_root: PathBuf,
    pub lock_path: PathBuf,
    pub lock_exists: bool,
    pub installed_items: usize,
    pub missing_destinations: Vec<LockedItem>,
    pub changed_destinations: Vec<ChangedPackItem>,
    pub marketplace: JsonFileCheck,
    pub hooks: JsonFileCheck,
    pub errors: Vec<String>,
    /// How the host's lock file differs from those of the other hosts. The controller adds this.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub drift: Vec<PackDrift>,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ChangedPackItem {
    #[serde(flatten)]
    pub item: LockedItem,
    pub actual_hash: Option<String>,
    pub reason: String,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JsonFileCheck {
    pub path: PathBuf,
    pub exists: bool,
    pub valid: bool,
    pub error: Option<String>,
}

/// An item in which a host differs from most hosts. A hash is `null` where the item is not installed.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PackDrift {
    pub name: String,
    pub kind: PackKind,
    pub content_hash: Option<String>,
    pub usual_hash: Option<String>,
    /// How many hosts have the usual hash.
    pub usual_hosts: usize,
}

impl PackKind {
    /// The file that every item of this kind has.
    pub fn marker(self) -> &'static str {
        match self {
            Self::Skill => "SKILL.md",
            Self::Plugin => ".codex-plugin/plugin.json",
            Self::Hook => "hooks.json",
            Self::Automation => "automation.json",
        }
    }

    /// An item's folder, from the workspace's root. Fails if the name could lead anywhere else.
    pub fn destination(self, name: &str) -> Result<String, String> {
        let is_odd = |letter: char| letter.is_control() || "/\\".contains(letter);
        if name.trim().is_empty() || name.starts_with('.') || name.contains(is_odd) {
            return Err(format!("{name:?} cannot name a {self}: it must be a plain folder name"));
        }
        let folder = match self {
            Self::Skill => ".agents/skills",
            Self::Plugin => "plugins",
            Self::Hook => ".codex/hooks",
            Self::Automation => ".codex/automations",
        };
        Ok(format!("{folder}/{name}"))
    }
}

impl PackItem {
    pub fn key(&self) -> String {
        format!("{}:{}", self.kind, self.name)
    }

    pub fn is_named(&self, name: &str) -> bool {
        name == self.name || name == self.key()
    }
}

impl LockedItem {
    pub fn key(&self) -> String {
        format!("{}:{}", self.kind, self.name)
    }
}

impl PackAction {
    pub fn writes(self) -> bool {
        matches!(self, Self::Add | Self::Overwrite)
    }
}

impl PackPlan {
    pub fn conflicts(&self) -> impl Iterator<Item = &PlannedPackItem> {
        self.items.iter().filter(|planned| planned.action == PackAction::Conflict)
    }
}
