//! `workspace.doctor`: describes a workspace's paths, tasks and queue, and changes nothing.

use jiff::Timestamp;

use super::file::{TaskAction, TaskFile};
use super::history::TaskStateFiles;
use super::queue::TaskQueue;
use super::triggers::TriggerMarks;
use crate::protocol::deferred::{Intent, IntentStatus, QueueMode, format_time};
use crate::protocol::tasks::{WorkspaceCall, WorkspaceDiagnosis};
use crate::protocol::{Fault, FaultCode};
use crate::toybox::ToyboxServer;
use crate::toybox::scripts::{find_automation, find_skill};
use crate::toybox::workspace_root::{TASK_FILE, WorkspaceRoot};

impl ToyboxServer {
    pub async fn diagnose_workspace(
        &self,
        call: WorkspaceCall<()>,
    ) -> Result<WorkspaceDiagnosis, Fault> {
        let root = &WorkspaceRoot::of_call(&self.config, &call)?;
        let mut errors = Vec::new();
        let file = or_report(TaskFile::read(root), &mut errors);
        let config_exists = errors.pop_if(|fault| fault.code == FaultCode::NotFound).is_none();
        errors.extend(file.faults());
        let history = or_report(TaskStateFiles(root).history(), &mut errors);
        let marks = or_report(TriggerMarks::read(root), &mut errors);
        let queue = or_report(TaskQueue::of(root).all().await, &mut errors);
        errors.extend(queue.unreadable);

        let now = Timestamp::now();
        let count = |status| queue.intents.iter().filter(|it| it.status == status).count();
        let is_due = |intent: &&Intent| {
            intent.status == IntentStatus::Pending && intent.run_at <= format_time(now)
        };
        let failing = file.tasks.iter().filter(|task| history.failures.contains_key(&task.id));
        let global_memory_root = root.config.codex_home().join("memories");
        let workspace_memory_root = root.codex_folder().join("memories");
        Ok(WorkspaceDiagnosis {
            mode: root.mode,
            requested_mode: root.requested_mode,
            repo_root: root.path().to_owned(),
            config_path: root.path().join(TASK_FILE),
            config_exists,
            runtime_codex_home: root.task_config().codex_home(),
            workspace_codex_home: root.codex_folder(),
            state_root: root.state_folder(root.mode),
            local_state_root: root.state_folder(QueueMode::Local),
            actions_state_root: root.state_folder(QueueMode::Actions),
            global_memory_summary_exists: global_memory_root.join(SUMMARY).exists(),
            workspace_memory_summary_exists: workspace_memory_root.join(SUMMARY).exists(),
            global_memory_root,
            workspace_memory_root,
            task_count: file.tasks.len(),
            due_count: marks.due_count(&file, now),
            failing_count: failing.count(),
            deferred_count: queue.intents.len(),
            deferred_due_count: queue.intents.iter().filter(is_due).count(),
            deferred_running_count: count(IntentStatus::Running),
            deferred_failed_count: count(IntentStatus::Failed),
            latest_run: history.latest,
            latest_deferred_run: queue.intents.iter().max_by_key(|it| &it.updated_at).cloned(),
            errors: errors.into_iter().map(|fault| fault.message).collect(),
            warnings: missing_parts(root, &file),
            surfaces: file.surfaces,
        })
    }
}

const SUMMARY: &str = "memory_summary.md";

fn or_report<T: Default>(read: Result<T, Fault>, errors: &mut Vec<Fault>) -> T {
    read.map_err(|fault| errors.push(fault)).unwrap_or_default()
}

/// A line for each task that would fail for want of its automation or skill, and for each rule
/// that watches no task.
fn missing_parts(root: &WorkspaceRoot, file: &TaskFile) -> Vec<String> {
    let config = root.task_config();
    let tasks = file.tasks.iter().chain(file.rules.iter().map(|rule| &rule.repair));
    let parts = tasks.filter(|task| task.enabled).map(|task| match &task.work {
        TaskAction::Command { .. } => (&task.id, None),
        TaskAction::Automation { automation, .. } => {
            (&task.id, find_automation(root.path(), automation).err())
        }
        TaskAction::Skill { skill, .. } => (&task.id, find_skill(&config, skill).err()),
    });
    let rules = file.rules.iter().filter(|rule| rule.task != "*");
    let watched = rules.map(|rule| (&rule.repair.id, file.task(&rule.task).err()));
    parts.chain(watched).filter_map(|(id, fault)| Some(format!("{id}: {}", fault?))).collect()
}
