//! The params and the reply of the built-in toybox's `memories.transplant`. The reply is what
//! codex-toys 0.139's command of that name prints.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::tasks::TaskSettings;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MemoryTransplantCall {
    pub direction: MemoryDirection,
    pub workspace_root: Option<String>,
    pub global_codex_home: Option<String>,
    pub workspace_codex_home: Option<String>,
    #[serde(default)]
    pub apply: bool,
    #[serde(default)]
    pub overwrite: bool,
    #[serde(default)]
    pub merge: bool,
    #[serde(default)]
    pub no_backup: bool,
    /// For the turns that merge files.
    #[serde(default)]
    pub settings: TaskSettings,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum MemoryDirection {
    /// From the account's Codex home to the workspace's .codex
    GlobalToWorkspace,
    /// From the workspace's .codex to the account's Codex home
    WorkspaceToGlobal,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MemoryPlan {
    pub direction: MemoryDirection,
    pub apply: bool,
    pub source: PathBuf,
    pub destination: PathBuf,
    pub files_to_add: Vec<MemoryFile>,
    /// The files of which the destination has another version.
    pub conflicts: Vec<MemoryFile>,
    pub skipped: Vec<SkippedMemory>,
    pub estimated_bytes: u64,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MemoryFile {
    pub relative_path: String,
    pub source_path: PathBuf,
    pub destination_path: PathBuf,
    pub bytes: u64,
    pub action: MemoryAction,
    pub backup_path: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum MemoryAction {
    Copy,
    Overwrite,
    Merge,
    /// The destination's version stays.
    Keep,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SkippedMemory {
    pub relative_path: String,
    pub source_path: String,
    pub reason: String,
}
