//! Puts the runs of tasks in the workspace's deferred queue, and follows them there.

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::protocol::deferred::{
    DeferredRun, Intent, IntentBatch, QueueMode, ReadParams, RunLimits,
};
use crate::protocol::tasks::TaskSettings;
use crate::protocol::{Fault, FaultCode, ToyboxMethod};
use crate::toybox::ToyboxServer;
use crate::toybox::workspace_files::file_stamp;
use crate::toybox::workspace_root::WorkspaceRoot;

/// A task enforces its own time limit, and takes a slot only for a turn, so its intent has neither.
const UNLIMITED: RunLimits = RunLimits { slots: 1000, timeout_ms: 0 };

/// The target of the kind `workspace-task`.
#[serde_with::skip_serializing_none]
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(tag = "kind", rename = "workspace-task", rename_all = "camelCase")]
pub(super) struct TaskTarget {
    pub task_id: String,
    /// Set if `task_id` names a reactive rule. It tells the rule's skill what has failed.
    pub repairs: Option<String>,
    /// The id of an intent that must end first, so that a tick's tasks run in the file's order.
    pub after: Option<String>,
    #[serde(flatten)]
    pub settings: TaskSettings,
}

#[serde_with::skip_serializing_none]
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct TaskIntent {
    pub id: String,
    pub target: TaskTarget,
    pub created_by: &'static str,
    pub reason: String,
    pub source: Option<ScheduleSource>,
}

/// codex-toys does not start a task on a date for which an intent has this source.
#[derive(Serialize)]
#[serde(tag = "kind", rename = "workspace-task-schedule", rename_all = "camelCase")]
pub(super) struct ScheduleSource {
    pub task_id: String,
    pub schedule: String,
    pub date: jiff::civil::Date,
}

pub(super) struct TaskQueue {
    server: ToyboxServer,
    mode: QueueMode,
}

#[derive(Serialize)]
struct InMode<T> {
    mode: QueueMode,
    #[serde(flatten)]
    params: T,
}

#[derive(Serialize)]
struct WithLimits<'a> {
    #[serde(flatten)]
    intent: &'a TaskIntent,
    #[serde(flatten)]
    limits: RunLimits,
}

impl TaskQueue {
    pub fn of(root: &WorkspaceRoot) -> Self {
        Self { server: ToyboxServer::without_client(root.config.clone()), mode: root.mode }
    }

    pub async fn call<T: DeserializeOwned>(
        &self,
        method: ToyboxMethod,
        params: impl Serialize,
    ) -> Result<T, Fault> {
        self.server.call_self(method, InMode { mode: self.mode, params }).await
    }

    /// Returns false if the queue has had an intent with this id.
    pub async fn add(&self, intent: &TaskIntent) -> Result<bool, Fault> {
        let params = WithLimits { intent, limits: UNLIMITED };
        match self.call::<serde::de::IgnoredAny>(ToyboxMethod::DeferredCreate, params).await {
            Err(fault) if fault.code == FaultCode::RequestConflict => Ok(false),
            created => created.map(|_| true),
        }
    }

    /// Every intent, however many replies that takes.
    pub async fn all(&self) -> Result<IntentBatch<Intent>, Fault> {
        let mut batch: IntentBatch<Intent> = self.call(ToyboxMethod::DeferredList, ()).await?;
        for id in std::mem::take(&mut batch.more) {
            batch.intents.push(self.read(&id, 0).await?.intent);
        }
        Ok(batch)
    }

    pub async fn has_ended(&self, id: &str) -> bool {
        !self.read(id, 0).await.is_ok_and(|run| !run.intent.status.is_final())
    }

    pub async fn wait_for(&self, id: &str) -> Result<DeferredRun, Fault> {
        loop {
            let run = self.read(id, 60_000).await?;
            if run.intent.status.is_final() {
                return Ok(run);
            }
        }
    }

    /// If the intent has ended meanwhile, its own result stands.
    pub async fn cancel(&self, id: &str) {
        let params = ReadParams { id: id.to_owned(), include_output: false, wait_ms: None };
        let _ = self.call::<serde::de::IgnoredAny>(ToyboxMethod::DeferredCancel, params).await;
    }

    async fn read(&self, id: &str, wait_ms: u64) -> Result<DeferredRun, Fault> {
        let params = ReadParams { id: id.to_owned(), include_output: true, wait_ms: Some(wait_ms) };
        self.call(ToyboxMethod::DeferredRead, params).await
    }
}

/// An intent's id for a task and a time. The queue ignores case and cuts long ids, so a task's id
/// that would suffer from that gets a hash.
pub(super) fn intent_id(prefix: &str, task: &str, time: Timestamp) -> String {
    let mut name = crate::text::truncate(task, 60).to_lowercase();
    if name != task {
        name = format!("{name}-{}", crate::protocol::digest(&[task]));
    }
    format!("{prefix}-{name}-{}", file_stamp(time))
}
