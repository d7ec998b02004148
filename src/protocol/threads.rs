//! The params and replies of the built-in toybox's `threads.*` methods. The replies are what
//! codex-toys 0.139's commands of those names print.

use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// `threads.inspect` and `threads.history`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ThreadLookup {
    /// A thread's id. `threads.inspect` also takes the path of a rollout file.
    pub thread: String,
    pub codex_home: Option<String>,
}

/// `threads.installRollout`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RolloutInstallCall {
    /// The incoming folder that has the file.
    pub incoming: String,
    /// The file's path on the machine that sent it.
    pub path: PathBuf,
    pub codex_home: Option<String>,
    #[serde(default)]
    pub replace: bool,
}

/// `threads.transplant`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ThreadTransplantCall {
    pub thread_id: String,
    pub from_codex_home: String,
    pub to_codex_home: String,
    #[serde(default)]
    pub replace: bool,
}

/// `threads.receive`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ThreadReceiveCall {
    pub thread_id: String,
    /// The incoming folder that has the thread's files, laid out as in a Codex home.
    pub incoming: String,
    /// Whether to replace a copy that has gone on separately.
    #[serde(default)]
    pub replace: bool,
}

/// `threads.open`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ThreadOpenCall {
    pub thread_id: String,
    /// By default the folder in which the thread began, if the host has it, or else the workspace.
    pub cwd: Option<String>,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RolloutFile {
    pub thread_id: String,
    pub codex_home: Option<PathBuf>,
    pub path: PathBuf,
    /// The file's path in its Codex home, or the path that it would get in one.
    pub relative_path: PathBuf,
    pub bytes: u64,
    pub sha256: String,
    /// The folder in which the thread began.
    pub cwd: Option<String>,
    pub matched_by: ThreadIdSource,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ThreadIdSource {
    SessionMeta,
    Filename,
}

/// All the files that Codex needs to resume a thread.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ThreadHistory {
    pub codex_home: String,
    /// Relative to the home.
    pub files: Vec<String>,
    /// When the conversation last went on.
    pub updated_at: Option<Timestamp>,
    pub has_running_turn: bool,
}

/// The reply to `threads.installRollout` and `threads.receive`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct InstalledThread {
    pub codex_home: PathBuf,
    pub source: RolloutFile,
    pub installed: PlacedRollout,
    #[serde(flatten)]
    pub notes: ThreadInstallNotes,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TransplantedThread {
    pub thread_id: String,
    pub from_codex_home: PathBuf,
    pub to_codex_home: PathBuf,
    pub source: RolloutFile,
    pub transplanted: PlacedRollout,
    #[serde(flatten)]
    pub notes: ThreadInstallNotes,
}

#[serde_with::apply(Vec => #[serde(default, skip_serializing_if = "Vec::is_empty")])]
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ThreadInstallNotes {
    /// The files with the earlier history of a thread that was forked or reverted.
    pub ancestors: Vec<PlacedRollout>,
    pub warnings: Vec<String>,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PlacedRollout {
    /// Always `rollout`.
    pub role: String,
    pub relative_path: PathBuf,
    pub bytes: u64,
    pub sha256: String,
    pub path: PathBuf,
    pub backup_path: Option<PathBuf>,
    /// Whether the home already had all that is needed of the file.
    #[serde(default, skip_serializing_if = "super::is_default")]
    pub unchanged: bool,
}

/// The reply to `threads.open`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReopenedThread {
    pub cwd: String,
    pub warnings: Vec<String>,
}

/// Checks that the text is a UUID, and returns it as Codex writes it.
pub fn parse_thread_id(text: &str) -> Result<String, &'static str> {
    let id = text.trim().to_ascii_lowercase();
    let is_uuid = id.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && id.chars().all(|letter| letter == '-' || letter.is_ascii_hexdigit());
    is_uuid.then_some(id).ok_or("a thread's id looks like 019e3654-1492-70d0-9b01-46b17d6444a9")
}
