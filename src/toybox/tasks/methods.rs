//! `workspace.tick` and `workspace.run`, which queue runs and wait for them. If the connection is
//! lost, the runs go on. `workspace.stop` cancels those of this connection.

use std::collections::HashSet;

use jiff::Timestamp;
use serde::Deserialize;

use super::file::TaskFile;
use super::queue::{TaskIntent, TaskQueue, TaskTarget, intent_id};
use super::target::TaskIntentOutput;
use super::triggers::LockedTriggers;
use crate::protocol::deferred::{DeferredRun, IntentStatus, RunDueParams, RunDueReply};
use crate::protocol::tasks::{TaskParams, TaskRun, TasksReply, WorkspaceCall};
use crate::protocol::{Fault, FaultCode, ToyboxMethod};
use crate::toybox::ToyboxServer;
use crate::toybox::actions::commit_state;
use crate::toybox::workspace_root::WorkspaceRoot;

/// Follows the intents of one call, and gathers their runs and failures.
struct TaskFollower<'a> {
    server: &'a ToyboxServer,
    root: &'a WorkspaceRoot,
    queue: TaskQueue,
    runs: Vec<TaskRun>,
    failures: Vec<Fault>,
}

impl ToyboxServer {
    /// Runs the tasks that are due, the deferred runs that are due, and then the reactive rules.
    pub async fn tick_workspace(
        &self,
        call: WorkspaceCall<TaskParams>,
    ) -> Result<TasksReply, Fault> {
        let root = &WorkspaceRoot::of_call(&self.config, &call)?;
        let TaskParams { settings, trust_found, .. } = call.params;
        let file = TaskFile::read(root)?;
        let mut follower = TaskFollower::new(self, root);
        follower.failures.extend(file.faults());
        let queue = &follower.queue;

        // A run that has begun before this tick is another's to wait for.
        let earlier = queue.all().await?.intents.into_iter();
        let running = earlier.filter(|intent| intent.status == IntentStatus::Running);
        let running: HashSet<_> = running.map(|intent| intent.id).collect();
        let params = RunDueParams {
            detach: true,
            trust_found,
            limits: settings.limits,
            ..Default::default()
        };
        let RunDueReply { mut started, held, unreadable, .. } =
            queue.call(ToyboxMethod::DeferredRunDue, params).await?;
        started.retain(|id| !running.contains(id));
        follower.failures.extend(unreadable);

        let mut triggers = LockedTriggers::open(root).await?;
        follower.failures.extend(triggers.queue_tasks(&file, &settings).await.err());
        let tasks = triggers.unlock();
        follower.follow(&tasks, &started).await?;
        if !self.task_stop.is_cancelled() {
            let mut triggers = LockedTriggers::open(root).await?;
            follower.failures.extend(triggers.queue_rules(&file, &settings).await.err());
            follower.follow(&triggers.unlock(), &[]).await?;
        }
        let due = Some(tasks.into_iter().map(|intent| intent.target.task_id).collect());
        let reply = follower.conclude("Update Codex workspace state").await;
        Ok(TasksReply { mode: Some(root.mode), due, held, ..reply })
    }

    pub async fn run_workspace_task(
        &self,
        call: WorkspaceCall<TaskParams>,
    ) -> Result<TasksReply, Fault> {
        let root = &WorkspaceRoot::of_call(&self.config, &call)?;
        let TaskParams { task_id, settings, .. } = call.params;
        let task_id = task_id.unwrap_or_default();
        TaskFile::read(root)?.task(&task_id)?;
        let message = format!("Update Codex workspace state for {task_id}");
        let intent = TaskIntent {
            id: format!(
                "{}-{:08x}",
                intent_id("run", &task_id, Timestamp::now()),
                fastrand::u32(..)
            ),
            created_by: "workspace-run",
            reason: format!("Workspace task {task_id}"),
            target: TaskTarget { task_id, settings, ..TaskTarget::default() },
            source: None,
        };
        let mut follower = TaskFollower::new(self, root);
        follower.queue.add(&intent).await?;
        follower.follow(&[intent], &[]).await?;
        let mut reply = follower.conclude(&message).await;
        reply.run = reply.runs.take().and_then(|mut runs| runs.pop());
        Ok(reply)
    }
}

impl<'a> TaskFollower<'a> {
    fn new(server: &'a ToyboxServer, root: &'a WorkspaceRoot) -> Self {
        Self { server, root, queue: TaskQueue::of(root), runs: Vec::new(), failures: Vec::new() }
    }

    /// Waits for the intents that this call has queued, and for the `others` that it found due.
    /// Fails only if the client is gone.
    async fn follow(&mut self, own: &[TaskIntent], others: &[String]) -> Result<(), Fault> {
        let ToyboxServer { task_stop, closing, .. } = self.server;
        let own: Vec<_> = own.iter().map(|intent| &intent.id).collect();
        let mut endings = Vec::new();
        let wait = async {
            for id in own.iter().copied().chain(others) {
                let Some(ending) = task_stop.run_until_cancelled(self.queue.wait_for(id)).await
                else {
                    break;
                };
                endings.push(ending);
            }
            let unfinished = own.get(endings.len()..).unwrap_or_default();
            // The last goes first, or it would start when the one before it ends.
            for id in unfinished.iter().rev() {
                self.queue.cancel(id).await;
            }
            for id in unfinished {
                endings.push(self.queue.wait_for(id).await);
            }
        };
        let gone = || Fault::new(FaultCode::Canceled, "the toybox is closing, and the tasks go on");
        closing.run_until_cancelled(wait).await.ok_or_else(gone)?;
        for ending in endings {
            match ending {
                Ok(run) => self.add(&run),
                // One of the timer's ticks leaves no intent behind.
                Err(fault) if fault.code == FaultCode::NotFound && !others.is_empty() => {}
                Err(fault) => self.failures.push(fault),
            }
        }
        Ok(())
    }

    fn add(&mut self, run: &DeferredRun) {
        let intent = &run.intent;
        let output = run.output().filter(|_| intent.kind() == "workspace-task");
        let output = output.and_then(|output| TaskIntentOutput::deserialize(output).ok());
        let (task_run, fault) = output.map_or((None, None), |it| (it.workspace_run, it.fault));
        self.runs.extend(task_run);
        if intent.status != IntentStatus::Completed {
            let is_canceled = intent.status == IntentStatus::Canceled;
            let code = if is_canceled { FaultCode::Canceled } else { FaultCode::CallFailed };
            let why = intent.error.clone().unwrap_or_else(|| intent.status.to_string());
            let fault = fault.unwrap_or_else(|| Fault::new(code, why));
            let name = intent.target["taskId"].as_str().unwrap_or(&intent.id);
            let message = format!("{name}: {}", fault.message.trim_end());
            self.failures.push(Fault { message, ..fault });
        }
    }

    async fn conclude(mut self, commit_message: &str) -> TasksReply {
        let (actions_commit, fault) = commit_state(self.root, commit_message).await;
        self.failures.extend(fault);
        let Self { runs, failures, .. } = self;
        TasksReply { runs: Some(runs), actions_commit, failures, ..TasksReply::default() }
    }
}
