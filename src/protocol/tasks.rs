//! The params and replies of the built-in toybox's `workspace.*` and `actions.*` methods. The
//! replies are what codex-toys 0.139's commands of those names print.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::deferred::{HeldIntent, Intent, QueueMode, RunLimits};
use super::{Fault, TurnOptions};

/// The kind of the deferred target that ticks a workspace.
pub const TICK_TARGET: &str = "workspace-tick";

/// The params that choose the workspace and its state, and the method's own.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WorkspaceCall<T> {
    /// By default it is found from the toybox's folder.
    pub workspace_root: Option<String>,
    /// By default it is the host's `CODEX_WORKSPACE_MODE`, or else `auto`.
    pub mode: Option<RequestedMode>,
    #[serde(flatten)]
    pub params: T,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum RequestedMode {
    Auto,
    Local,
    Actions,
}

/// `workspace.tick` and `workspace.run`.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct TaskParams {
    /// The task of `workspace.run`.
    pub task_id: Option<String>,
    /// As for `deferred.runDue`.
    pub trust_found: bool,
    #[serde(flatten)]
    pub settings: TaskSettings,
}

/// What a task gets from the command that starts it, unless `workspace.toml` says otherwise.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TaskSettings {
    #[serde(flatten)]
    pub options: TurnOptions,
    /// The time limit is that of each task.
    #[serde(flatten)]
    pub limits: RunLimits,
}

/// `workspace.initActions`.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct InitActionsParams {
    pub github: bool,
    pub forgejo: bool,
    pub overwrite: bool,
}

/// `actions.cleanup`.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CleanupParams {
    /// Also commit the workspace's state, as a tick does.
    pub commit: bool,
}

/// One run of a task or of a reactive rule, as its file in `runs` has it.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TaskRun {
    pub id: String,
    pub task_id: String,
    /// The task's kind, or `reactive`.
    pub kind: String,
    pub status: TaskRunStatus,
    pub started_at: String,
    pub finished_at: String,
    pub mode: QueueMode,
    pub output_path: Option<PathBuf>,
    pub error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum TaskRunStatus {
    Completed,
    Failed,
    /// The task is disabled.
    Skipped,
}

/// The reply to `workspace.tick`, which has `mode`, `due` and `runs`, or to `workspace.run`, which
/// has `run`.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct TasksReply {
    pub mode: Option<QueueMode>,
    /// The ids of the tasks whose time had come.
    pub due: Option<Vec<String>>,
    pub runs: Option<Vec<TaskRun>>,
    pub run: Option<TaskRun>,
    pub actions_commit: StateCommit,
    /// The deferred runs that were due, and were not run.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub held: Vec<HeldIntent>,
    /// All that has gone wrong: failed runs, invalid entries in `workspace.toml`, a failed commit.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub failures: Vec<Fault>,
}

/// Whether a run in Actions has committed the workspace's state.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StateCommit {
    pub attempted: bool,
    pub committed: bool,
    pub paths: Vec<PathBuf>,
    pub output: Option<String>,
}

/// The reply to `workspace.doctor`.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WorkspaceDiagnosis {
    pub mode: QueueMode,
    pub requested_mode: RequestedMode,
    pub repo_root: PathBuf,
    pub config_path: PathBuf,
    pub config_exists: bool,
    pub runtime_codex_home: PathBuf,
    pub workspace_codex_home: PathBuf,
    pub state_root: PathBuf,
    pub local_state_root: PathBuf,
    pub actions_state_root: PathBuf,
    pub global_memory_root: PathBuf,
    pub workspace_memory_root: PathBuf,
    pub global_memory_summary_exists: bool,
    pub workspace_memory_summary_exists: bool,
    pub task_count: usize,
    pub due_count: usize,
    pub failing_count: usize,
    pub deferred_count: usize,
    pub deferred_due_count: usize,
    pub deferred_running_count: usize,
    pub deferred_failed_count: usize,
    pub latest_run: Option<TaskRun>,
    pub latest_deferred_run: Option<Intent>,
    pub surfaces: Vec<WorkspaceSurface>,
    /// The files and entries that cannot be read.
    pub errors: Vec<String>,
    /// The automations and skills that a task names, and the host lacks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

/// Where another program presents the workspace. We only report it.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WorkspaceSurface {
    key: String,
    #[serde(default = "local")]
    kind: String,
    #[serde(alias = "home_channel_id")]
    home_channel_id: Option<String>,
    #[serde(alias = "workspace_forum_channel_id")]
    workspace_forum_channel_id: Option<String>,
    #[serde(alias = "task_threads_channel_id")]
    task_threads_channel_id: Option<String>,
}

impl TaskSettings {
    /// Adds to a deferred target the settings that it lacks, unless they are the defaults.
    pub fn complete(self, target: &mut Value) {
        let own = TurnOptions::deserialize(&*target).unwrap_or_default();
        let settings = json!(Self { options: own.or(&self.options), ..self });
        let defaults = json!(Self::default());
        for (key, value) in settings.as_object().into_iter().flatten() {
            if target[key].is_null() && defaults[key] != *value {
                target[key] = value.clone();
            }
        }
    }
}

fn local() -> String {
    "local".to_owned()
}
