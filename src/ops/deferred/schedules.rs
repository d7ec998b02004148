//! Adds, lists and removes the schedules that one host keeps for its workspace.

use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::QueueClient;
use super::draft::{PreparedRun, RunDraft};
use crate::inventory::Host;
use crate::ops::service::check_service;
use crate::protocol::Refetch;
use crate::protocol::deferred::{
    AddedSchedule, Recurrence, RunLimits, Schedule, ScheduleAddParams, ScheduleListing,
    ScheduleName, check_schedule_name, turn_target,
};
use crate::protocol::{
    Fault, FaultCode, SandboxMode, ToyboxMethod, WorktreeCondition, WorktreeSpec,
};
use crate::session::require_detach;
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
    pub fn new(name: String, times: Recurrence, mut run: RunDraft) -> Result<Self, Fault> {
        check_schedule_name(&name)?;
        run.set_refetch(Refetch::Always);
        Ok(Self { name, times, run, replace: false, run_now_as: None })
    }

    /// Nobody is there to see a run change the checkout, so one that can write gets a worktree. A
    /// stored thread has a folder of its own.
    fn run_on(&self, host: &Host) -> Result<RunDraft, Fault> {
        let mut run = self.run.clone();
        if let Some(turn) = turn_target(&run.target)?
            && turn.thread_id.is_none()
            && turn.options.or(&host.turn).sandbox != Some(SandboxMode::ReadOnly)
        {
            let worktree = WorktreeSpec { when: WorktreeCondition::InRepository, base: None };
            run.spec.workspace.worktree.get_or_insert(worktree);
        }
        Ok(run)
    }
}

impl QueueClient {
    /// Succeeds, and changes no time, if the host has the same schedule already.
    pub async fn add_schedule(
        &self,
        draft: &ScheduleDraft,
        host: &Host,
        limits: RunLimits,
        stage: impl AsyncFnOnce(CacheHolder) -> Result<(), Fault>,
    ) -> Result<AddedSchedule, Fault> {
        self.session.require(ToyboxMethod::ScheduleAdd)?;
        Box::pin(require_detach(&self.connection)).await?;
        let ScheduleDraft { name, times, replace, run_now_as, .. } = draft.clone();
        let key = draft.run.key(&json!([times, self.mode]));
        let PreparedRun { target, settings, .. } =
            self.prepare(&draft.run_on(host)?, (&name, &key), host, limits, stage).await?;
        let schedule = Schedule { name, times, target, mode: self.mode };
        let params = ScheduleAddParams { schedule, settings, replace, run_now_as };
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
