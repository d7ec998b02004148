//! Adds, lists and removes the schedules that one host keeps for its workspace.

use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::QueueClient;
use super::draft::{PreparedRun, RunDraft, TaskDraft, run_settings};
use crate::inventory::Host;
use crate::ops::service::check_service;
use crate::protocol::deferred::{
    AddedSchedule, Recurrence, RunLimits, Schedule, ScheduleAddParams, ScheduleListing,
    ScheduleName, ScheduleTask, check_schedule_name,
};
use crate::protocol::{
    ATTACHMENTS_FOLDER, Fault, FaultCode, STATE_PATH, SandboxMode, ToyboxMethod, WorktreeCondition,
    WorktreeSpec,
};
use crate::session::{ShellScript, require_detach};
use crate::text::format_duration;
use crate::workspace::CacheHolder;

/// A host whose clock differs from ours by more than this gets a warning.
const CLOCK_TOLERANCE: SignedDuration = SignedDuration::from_mins(1);

/// A checked schedule, which every host gets.
#[derive(Clone, Debug)]
pub struct ScheduleDraft {
    name: String,
    times: Recurrence,
    pub run: RunDraft,
    /// Replace a different schedule that has the same name.
    pub replace: bool,
    /// Also run it at once. The time names that run on every host.
    pub run_now_as: Option<Timestamp>,
}

impl ScheduleDraft {
    pub fn new(name: String, times: Recurrence, run: RunDraft) -> Result<Self, Fault> {
        check_schedule_name(&name)?;
        Ok(Self { name, times, run, replace: false, run_now_as: None })
    }
}

/// Nobody is there to see a run change the checkout, so one that can write gets a worktree. A
/// stored thread has a folder of its own.
fn with_worktree(mut task: TaskDraft, host: &Host) -> TaskDraft {
    if task.spec.thread.id().is_none()
        && task.spec.options.clone().or(&host.turn).sandbox != Some(SandboxMode::ReadOnly)
    {
        let worktree = WorktreeSpec { when: WorktreeCondition::InRepository, base: None };
        task.spec.workspace.worktree.get_or_insert(worktree);
    }
    task
}

impl QueueClient {
    /// Fails unless the host can keep a schedule, and run it with no controller alive.
    pub async fn require_schedules(&self) -> Result<(), Fault> {
        self.session.require(ToyboxMethod::ScheduleAdd)?;
        Box::pin(require_detach(&self.connection)).await
    }

    /// Adapts a task to the host. A schedule's tasks share one `hold`, and a failure ends it, since
    /// a host keeps all of its tasks or none.
    pub async fn prepare_schedule_task(
        &self,
        draft: &ScheduleDraft,
        task: &TaskDraft,
        hold: &str,
        host: &Host,
        limits: RunLimits,
        stage: impl AsyncFnOnce(CacheHolder) -> Result<(), Fault>,
    ) -> Result<ScheduleTask, Fault> {
        let key = draft.run.key(&json!([draft.times, self.mode]));
        let task = with_worktree(task.clone(), host);
        let prepared =
            self.prepare((&draft.run, &task), (&draft.name, &key), hold, host, limits, stage).await;
        if prepared.is_err() && task.has_inputs() {
            let name = CacheHolder::Stored(hold.to_owned()).name();
            let script = format!(
                "cd && cd {STATE_PATH} && rm -f repos/*/holds/{name} {ATTACHMENTS_FOLDER}/*/holds/{name}"
            );
            // A hold that stays only keeps its cache for longer.
            let _ = self.connection.run(ShellScript::raw_shell(script)).await;
        }
        let PreparedRun { target, settings, .. } = prepared.map_err(|fault| task.name_in(fault))?;
        Ok(ScheduleTask { target, job: settings.job })
    }

    /// Succeeds, and changes no time, if the host has the same schedule already.
    pub async fn add_schedule(
        &self,
        draft: &ScheduleDraft,
        tasks: Vec<ScheduleTask>,
        host: &Host,
        limits: RunLimits,
    ) -> Result<AddedSchedule, Fault> {
        let params = ScheduleAddParams {
            schedule: Schedule {
                name: draft.name.clone(),
                times: draft.times.clone(),
                target: draft.run.target.clone(),
                mode: self.mode,
            },
            settings: run_settings(host, limits),
            tasks: Some(tasks),
            replace: draft.replace,
            run_now_as: draft.run_now_as,
        };
        let add = async {
            let mut added: AddedSchedule =
                self.session.call(ToyboxMethod::ScheduleAdd, params).await?;
            added.warnings.extend(clock_warning(added.host_time));
            Ok(added)
        };
        let (added, service) = tokio::join!(add, check_service(&self.connection));
        added.map(|mut added| {
            added.warnings.extend(service.err());
            added
        })
    }

    /// A toybox that cannot keep schedules has none.
    pub async fn list_schedules(&self) -> Result<ScheduleListing, Fault> {
        match self.session.offers(ToyboxMethod::ScheduleList) {
            true => self.session.call(ToyboxMethod::ScheduleList, json!({})).await,
            false => Ok(ScheduleListing::default()),
        }
    }

    pub async fn remove_schedule(&self, name: String) -> Result<ScheduleName, Fault> {
        self.session.call(ToyboxMethod::ScheduleRemove, ScheduleName { name }).await
    }
}

fn clock_warning(host_time: Timestamp) -> Option<Fault> {
    let lead = host_time.duration_since(Timestamp::now());
    let side = if lead.is_negative() { "behind" } else { "ahead of" };
    let distance = format_duration(lead.unsigned_abs());
    let message =
        format!("the schedule goes by the host's clock, which is {distance} {side} yours");
    (lead.abs() > CLOCK_TOLERANCE).then(|| Fault::new(FaultCode::NotReady, message))
}
