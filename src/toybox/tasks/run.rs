//! Runs one task, and records the run however it ends.

use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Map, Value, json};
use tokio_util::sync::CancellationToken;

use super::file::{TaskAction, WorkspaceTask};
use super::history::TaskStateFiles;
use super::queue::TaskTarget;
use crate::protocol::deferred::{QueueMode, RunLimits, format_time};
use crate::protocol::scripts::AutomationParams;
use crate::protocol::tasks::{TaskRun, TaskRunStatus};
use crate::protocol::{Fault, FaultCode, JobId, JsonText, Outcome, TurnOptions};
use crate::text::mask_secrets;
use crate::toybox::ToyboxConfig;
use crate::toybox::scripts::{
    ProcessOutput, ScriptProcess, ScriptTurn, find_skill, run_automation, within,
};
use crate::toybox::workspace_files::file_stamp;
use crate::toybox::workspace_root::WorkspaceRoot;
use crate::turn::TurnRecord;

/// A task that is running. If it is dropped, it stops its turn and is recorded as failed.
struct RunningTask<'a> {
    root: &'a WorkspaceRoot,
    run: TaskRun,
    turn: Option<TurnRecord>,
    is_recorded: bool,
}

/// The output of a skill task.
#[serde_with::skip_serializing_none]
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct SkillOutput {
    output_text: String,
    thread_id: Option<String>,
    job: Option<JobId>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    remarks: Vec<String>,
}

/// Returns the run's record, with the fault if it has failed. `config` has the task's variables.
pub(super) async fn run_task(
    root: &WorkspaceRoot,
    config: &ToyboxConfig,
    workspace_name: &str,
    task: &WorkspaceTask,
    target: TaskTarget,
) -> Outcome<TaskRun> {
    let mut running = RunningTask::new(root, task, target.repairs.is_some());
    if !task.enabled {
        running.run.status = TaskRunStatus::Skipped;
        return running.end(Outcome::ok(json!({"skipped": "disabled"})));
    }
    let own =
        TurnOptions { model: task.model.clone(), sandbox: task.sandbox, ..Default::default() };
    let options = own.or(&target.settings.options);
    let given = target.settings.limits;
    let limits = RunLimits { timeout_ms: task.timeout_ms.unwrap_or(given.timeout_ms), ..given };
    let ending = match task.work.clone() {
        TaskAction::Command { command } => run_command(root, config, &command, limits).await,
        TaskAction::Automation { automation, mut event, prompt, cwd } => {
            let TaskRun { id, started_at, .. } = &running.run;
            event
                .insert("id".into(), format!("workspace:{workspace_name}:{}:{id}", task.id).into());
            event.extend(["occurredAt", "receivedAt"].map(|key| (key.into(), json!(started_at))));
            let defaults = [("type", &*automation), ("source", workspace_name)];
            let params = AutomationParams {
                event: Some(complete_event(event, &defaults, ("taskId", &task.id))),
                target: automation,
                prompt,
                cwd,
                timeout_ms: Some(limits.timeout_ms),
                slots: Some(limits.slots),
                options,
                ..AutomationParams::default()
            };
            automation_result(config, params).await
        }
        TaskAction::Skill { skill, var } => {
            let turn =
                ScriptTurn { name: task.id.clone(), options, limits, ..ScriptTurn::default() };
            running.run_skill(config, &skill, target.repairs.or(var), turn).await
        }
    };
    running.end(ending.into())
}

pub(super) async fn automation_result(
    config: &ToyboxConfig,
    params: AutomationParams,
) -> Result<Outcome<Value>, Fault> {
    let run = run_automation(config, params, &CancellationToken::new()).await?;
    Ok(Outcome::ok(run.result.into()))
}

/// Adds the members that the event lacks, and one to its `payload`.
pub(super) fn complete_event(
    mut event: Map<String, Value>,
    defaults: &[(&str, &str)],
    (payload_key, payload_value): (&str, &str),
) -> JsonText {
    for (key, value) in defaults {
        event.entry(*key).or_insert_with(|| json!(value));
    }
    if let Value::Object(payload) = event.entry("payload").or_insert_with(|| Map::new().into()) {
        payload.entry(payload_key).or_insert_with(|| payload_value.into());
    }
    JsonText::of(event)
}

async fn run_command(
    root: &WorkspaceRoot,
    config: &ToyboxConfig,
    command: &[String],
    limits: RunLimits,
) -> Result<Outcome<Value>, Fault> {
    let mut process = ScriptProcess::start(config, command, Path::new(config.workspace()), None)?;
    let exit = async { Ok(process.exit().await) };
    let ending = within(limits.timeout_ms, &CancellationToken::new(), exit).await;
    let mut output = process.stop().await;
    // The files of this mode are committed and pushed.
    if root.mode == QueueMode::Actions {
        let [stdout, stderr] = [&output.stdout, &output.stderr].map(|text| mask_secrets(text));
        output = ProcessOutput { stdout, stderr, ..output };
    }
    let fault = match ending {
        Ok(0) => return Ok(Outcome::ok(json!(output))),
        Ok(code) => {
            let message = format!("Command failed ({code}): {}", output.last_words());
            Fault::new(FaultCode::CommandFailed, message)
        }
        Err(fault) => fault.quoting(&output.last_words()),
    };
    Ok(Outcome::failed(fault, json!(output)))
}

impl<'a> RunningTask<'a> {
    fn new(root: &'a WorkspaceRoot, task: &WorkspaceTask, is_rule: bool) -> Self {
        let now = Timestamp::now();
        let random = if is_rule { String::new() } else { format!("{:08x}-", fastrand::u32(..)) };
        let run = TaskRun {
            id: format!("{}-{random}{}", file_stamp(now), task.id),
            task_id: task.id.clone(),
            kind: if is_rule { "reactive" } else { task.work.as_ref() }.to_owned(),
            status: TaskRunStatus::Completed,
            started_at: format_time(now),
            finished_at: String::new(),
            mode: root.mode,
            output_path: None,
            error: None,
        };
        Self { root, run, turn: None, is_recorded: false }
    }

    async fn run_skill(
        &mut self,
        config: &ToyboxConfig,
        skill: &str,
        input: Option<String>,
        turn: ScriptTurn,
    ) -> Result<Outcome<Value>, Fault> {
        let skill = find_skill(config, skill)?;
        let input = input.map(|text| format!("\n\nInput: {text}")).unwrap_or_default();
        let prompt = format!("Use the {skill} skill for this workspace task.{input}");
        let runner = self.turn.insert(ScriptTurn { prompt, ..turn }.start(config).await?);
        let outcome = loop {
            let outcome = runner.poll(None, Duration::from_secs(60)).await?.outcome;
            if !outcome.status.is_live() {
                break outcome;
            }
        };
        let result = outcome.result.clone().unwrap_or_default();
        let output = SkillOutput {
            output_text: result.whole_answer(result.final_message.as_deref()),
            remarks: result.remarks().collect(),
            thread_id: result.thread_id,
            job: runner.marker()?.start.and_then(|start| Some(start.origin?.job)),
        };
        Ok(outcome.replace_result(Some(json!(output))))
    }

    /// Writes the state files. A failed run's output gains the `error`.
    fn end(&mut self, ending: Outcome<Value>) -> Outcome<TaskRun> {
        self.is_recorded = true;
        let mut output = ending.result.clone().unwrap_or_default();
        if let Some(fault) = &ending.error {
            self.run.status = TaskRunStatus::Failed;
            self.run.error = Some(fault.message.clone());
            output["error"] = json!(fault.message);
        }
        match TaskStateFiles(self.root).record(&mut self.run, &output) {
            Ok(()) => ending.replace_result(Some(self.run.clone())),
            Err(fault) => {
                let message = format!("the task has {}, but {fault}", self.run.status);
                Outcome::failed(Fault { message, ..fault }, self.run.clone())
            }
        }
    }
}

impl Drop for RunningTask<'_> {
    fn drop(&mut self) {
        if !self.is_recorded {
            let _ = self.turn.as_ref().map(TurnRecord::cancel);
            self.end(Fault::new(FaultCode::Canceled, "the task was stopped").into());
        }
    }
}
