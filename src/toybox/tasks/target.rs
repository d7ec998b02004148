//! Runs the target of a deferred intent that is not a turn: an automation, a task or a tick.

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::file::TaskFile;
use super::queue::{TaskQueue, TaskTarget};
use super::run::{automation_result, complete_event, run_task};
use super::triggers::LockedTriggers;
use crate::protocol::deferred::{Intent, QueueMode, format_time};
use crate::protocol::scripts::AutomationParams;
use crate::protocol::tasks::{TICK_TARGET, TaskRun, TaskSettings};
use crate::protocol::{Fault, FaultCode, Outcome, RecordId, Status};
use crate::session::TURN_VARIABLE;
use crate::toybox::ToyboxConfig;
use crate::toybox::workspace_root::WorkspaceRoot;

/// The output of a `workspace-task` intent.
#[serde_with::skip_serializing_none]
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct TaskIntentOutput {
    pub workspace_run: Option<TaskRun>,
    pub fault: Option<Fault>,
}

/// The result is the attempt's output. A success with no result leaves no intent in the queue.
/// The processes that it starts get the turn mark `id`, and are killed if it is stopped or lost.
pub async fn run_target(config: &ToyboxConfig, intent: &Intent, id: &RecordId) -> Outcome<Value> {
    match intent.kind() {
        "automation" => run_deferred_automation(config, intent, id).await.into(),
        TICK_TARGET => tick(config, intent).await.into(),
        _ => {
            let outcome = Outcome::from(run_deferred_task(config, intent, id).await);
            let Outcome { result, error, .. } = outcome.clone();
            let output = TaskIntentOutput { workspace_run: result, fault: error };
            outcome.replace_result(Some(json!(output)))
        }
    }
}

/// Refuses a target that would tick a folder with no tasks, or the home. Any other target passes.
pub fn check_tick(config: &ToyboxConfig, target: &Value) -> Result<(), Fault> {
    if target["kind"] == TICK_TARGET {
        TaskFile::read(&WorkspaceRoot::of_queue(config.at_root(None)?, QueueMode::Local))?;
    }
    Ok(())
}

async fn run_deferred_automation(
    config: &ToyboxConfig,
    intent: &Intent,
    id: &RecordId,
) -> Result<Outcome<Value>, Fault> {
    let root = WorkspaceRoot::of_queue(config.clone(), intent.mode);
    let mut params: AutomationParams = parse_target(intent)?;
    let name = TaskFile::read(&root).map_or_else(|_| TaskFile::default_name(&root), |it| it.name);
    let event = params.event.as_ref().and_then(|event| event.parse().ok()).unwrap_or_default();
    let defaults = [
        ("id", &*format!("deferred:{name}:{}", intent.id)),
        ("type", &params.target),
        ("source", &name),
        ("occurredAt", &intent.run_at),
        ("receivedAt", &format_time(Timestamp::now())),
    ];
    params.event = Some(complete_event(event, &defaults, ("deferredRunId", &intent.id)));
    // The queue enforces the intent's own time limit.
    params.timeout_ms.get_or_insert(0);
    automation_result(&marked(&root, id), params).await
}

async fn run_deferred_task(
    config: &ToyboxConfig,
    intent: &Intent,
    id: &RecordId,
) -> Result<Outcome<TaskRun>, Fault> {
    let root = WorkspaceRoot::of_queue(config.at_root(None)?, intent.mode);
    let target: TaskTarget = parse_target(intent)?;
    if let Some(earlier) = &target.after {
        // The task runs whatever becomes of the earlier one.
        let _ = TaskQueue::of(&root).wait_for(earlier).await;
    }
    let file = TaskFile::read(&root)?;
    let task = match target.repairs {
        None => file.task(&target.task_id)?,
        Some(_) => file.repair(&target.task_id)?,
    };
    Ok(run_task(&root, &marked(&root, id), &file.name, task, target).await)
}

/// The timer's tick. It queues what is due and does not wait, so a long task delays no later tick.
/// It has a result only the first time that it finds a problem.
async fn tick(config: &ToyboxConfig, intent: &Intent) -> Result<Outcome<Value>, Fault> {
    let settings: TaskSettings = parse_target(intent)?;
    let root = WorkspaceRoot::of_queue(config.at_root(None)?, intent.mode);
    let mut triggers = LockedTriggers::open(&root).await?;
    let queue_all = async {
        let file = TaskFile::read(&root)?;
        triggers.queue_rules(&file, &settings).await?;
        triggers.queue_tasks(&file, &settings).await?;
        file.faults().next().map_or(Ok(()), Err)
    };
    let problem = queue_all.await.err();
    let is_news = triggers.is_news(problem.as_ref())?;
    problem.filter(|_| is_news).map_or(Ok(Status::Ok.into()), Err)
}

fn marked(root: &WorkspaceRoot, id: &RecordId) -> ToyboxConfig {
    let mut config = root.task_config();
    let mark = format!("{}:{id}", config.home.0.display());
    config.launch.env.insert(TURN_VARIABLE.to_owned(), mark);
    config
}

fn parse_target<T: DeserializeOwned>(intent: &Intent) -> Result<T, Fault> {
    let invalid = |error| Fault::new(FaultCode::BadRequest, format!("target: {error}"));
    T::deserialize(&intent.target).map_err(invalid)
}
