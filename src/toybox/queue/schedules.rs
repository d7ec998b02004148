//! Keeps the workspace's schedules, in the account's state and never in the workspace, and turns
//! each time that has come into a scheduled run.
//!
//! A run's ids derive from its schedule and its time. So the hosts' runs of one time are one job,
//! and a time that is queued again, after a crash or a change of the clock, does not run twice.

use std::path::Path;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::store::ScheduledRun;
use super::{LocalQueue, members};
use crate::protocol::deferred::{
    AddedSchedule, CREATOR_KEY, DeferredJob, Intent, IntentStatus, LastRun, RunSettings,
    SCHEDULE_KEY, Schedule, ScheduleAction, ScheduleAddParams, ScheduleListing, ScheduleStatus,
    check_schedule_name, check_target, file_stem, format_time,
};
use crate::protocol::{Fault, FaultCode, LaunchSettings, hint};
use crate::toybox::ToyboxConfig;
use crate::workspace::CacheHolder;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredSchedule {
    schedule: Schedule,
    settings: RunSettings,
    launch: LaunchSettings,
    /// Every time up to this one has had its run, or has been passed over.
    done_until: Timestamp,
    /// The id of the latest run's intent.
    last_run: Option<String>,
}

impl LocalQueue {
    pub(super) fn add_schedule(&self, params: ScheduleAddParams) -> Result<AddedSchedule, Fault> {
        let ScheduleAddParams { schedule, settings, replace, run_now_as } = params;
        check_schedule_name(&schedule.name)?;
        check_target(&schedule.target)?;
        let _lock = self.store.lock()?;
        self.store.record_owner(self.config.workspace());
        let now = Timestamp::now();
        let launch = self.config.launch.clone();
        let mut stored =
            StoredSchedule { schedule, settings, launch, done_until: now, last_run: None };
        let name = file_stem(&stored.schedule.name);
        let earlier = self.store.schedules.get::<StoredSchedule>(&name);
        let earlier_job = earlier.iter().flatten().find_map(|earlier| earlier.settings.job.clone());
        let action = match earlier {
            Ok(None) => ScheduleAction::Added,
            Ok(Some(earlier)) if earlier.has_work_of(&stored) => {
                stored.done_until = earlier.done_until;
                stored.last_run = earlier.last_run;
                ScheduleAction::Kept
            }
            _ if replace => ScheduleAction::Replaced,
            Ok(Some(earlier)) => {
                let Schedule { name, times, .. } = earlier.schedule;
                let message = format!("the host has another schedule named {name}, at {times}");
                return Err(Fault::new(FaultCode::RequestConflict, message)
                    .hint("--replace changes it; or choose another name"));
            }
            Err(fault) => return Err(fault.hint("--replace writes it again")),
        };
        self.store.require_variables(stored.settings.variables.as_deref())?;
        self.store.schedules.put(&name, &stored)?;
        self.release_inputs(earlier_job.as_ref());

        let mut turn = None;
        let mut warnings = Vec::new();
        if let Some(time) = run_now_as {
            match self.open_run(&name)? {
                None => turn = self.queue_run(&mut stored, time, now)?.summary(),
                Some(open) => {
                    let message = format!("not run now, since {} has not ended", open.intent.id);
                    warnings.push(Fault::new(FaultCode::NotStarted, message));
                }
            }
        }
        let schedule = self.schedule_status(stored);
        Ok(AddedSchedule { schedule, action, host_time: now, turn, warnings })
    }

    pub(super) fn list_schedules(&self) -> Result<ScheduleListing, Fault> {
        let mut listing = ScheduleListing::default();
        let mut names = self.store.schedules.names()?;
        names.sort();
        for name in names {
            match self.store.schedules.get(&name) {
                Ok(stored) => listing.schedules.extend(stored.map(|it| self.schedule_status(it))),
                Err(fault) => listing.unreadable.push(fault),
            }
        }
        Ok(listing)
    }

    /// Also cancels a run that has not started. One that has started goes on.
    pub(super) fn remove_schedule(&self, name: &str) -> Result<(), Fault> {
        check_schedule_name(name)?;
        let _lock = self.store.lock()?;
        let file = file_stem(name);
        // A damaged schedule can be removed too.
        let stored = self.store.schedules.get::<StoredSchedule>(&file);
        if matches!(stored, Ok(None)) {
            let message = format!("the workspace has no schedule named {name}");
            return Err(Fault::new(FaultCode::NotFound, message)
                .hint(hint![ScheduleList, " shows those that it has"]));
        }
        if let Some(open) = self.open_run(&file)? {
            let canceled = Fault::new(FaultCode::Canceled, "its schedule was removed");
            self.runner(&open.attempt())?.write_tombstone(canceled.into())?;
        }
        self.store.schedules.remove(&file)?;
        self.release_inputs(stored.ok().flatten().and_then(|stored| stored.settings.job).as_ref());
        Ok(())
    }

    /// Queues one run if any of the schedule's times have come, unless its last run has not ended.
    /// Returns when to call again.
    pub(super) fn advance_schedule(&self, name: &str) -> Result<Timestamp, Fault> {
        let _lock = self.store.lock()?;
        let Some(mut stored) = self.store.schedules.get::<StoredSchedule>(name)? else {
            return Ok(Timestamp::MAX);
        };
        // While the workspace is gone, as when it is not mounted, the host counts as down.
        let workspace = Path::new(self.config.workspace());
        workspace.metadata().map_err(|error| Fault::storage(workspace, error))?;
        let now = Timestamp::now();
        if stored.done_until > now {
            // The clock was set back, and may have been years ahead.
            stored.done_until = now;
            self.store.schedules.put(name, &stored)?;
        }
        if let Some(time) = stored.schedule.times.latest(stored.done_until, now) {
            match self.open_run(name)? {
                None => {
                    stored.done_until = time;
                    self.queue_run(&mut stored, time, time)?;
                }
                // A run that waits since the account refused a turn gets a new try at each time.
                Some(open) if open.start_failure.is_some() && open.requested_at < time => {
                    self.store.put(&ScheduledRun { requested_at: now, ..open })?;
                }
                Some(_) => {}
            }
        }
        Ok(stored.schedule.times.after(stored.done_until).unwrap_or(Timestamp::MAX))
    }

    /// Ends the hold on a job's inputs, unless a run or a schedule still has that hold.
    pub(super) fn release_inputs(&self, job: Option<&DeferredJob>) {
        let Some(hold) = job.and_then(|job| job.hold.as_ref()) else { return };
        let has_hold = |job: &Option<DeferredJob>| {
            job.as_ref().is_some_and(|job| job.hold.as_ref() == Some(hold))
        };
        let may_need = |name: &String| match self.store.schedules.get::<StoredSchedule>(name) {
            Ok(stored) => stored.is_some_and(|stored| has_hold(&stored.settings.job)),
            Err(_) => true,
        };
        if self.store.schedules.names().is_ok_and(|names| !names.iter().any(may_need))
            && matches!(self.store.find(|run| has_hold(&run.job)), Ok(None))
        {
            CacheHolder::Stored(hold.clone()).release(&self.config.home.0);
        }
    }

    /// The schedule's run that waits or is running.
    fn open_run(&self, name: &str) -> Result<Option<ScheduledRun>, Fault> {
        self.store.find(|run| run.schedule.as_deref() == Some(name))
    }

    /// Schedules the run of `time`. Its intent's file is written when the run is first looked at.
    fn queue_run(
        &self,
        stored: &mut StoredSchedule,
        time: Timestamp,
        due: Timestamp,
    ) -> Result<ScheduledRun, Fault> {
        let Schedule { name, target, mode, .. } = &stored.schedule;
        let stamp = time.strftime("%Y%m%d-%H%M%S");
        let source =
            members([(CREATOR_KEY, json!(env!("CARGO_PKG_VERSION"))), (SCHEDULE_KEY, json!(name))]);
        let intent = Intent {
            id: format!("{name}-{stamp}"),
            status: IntentStatus::Pending,
            mode: *mode,
            run_at: format_time(due),
            target: target.clone(),
            created_at: format_time(time),
            updated_at: format_time(time),
            attempt_ids: Vec::new(),
            lease: None,
            error: None,
            rest: members([("source", source.into())]),
        };
        let job = stored.settings.job.clone().map(|job| DeferredJob {
            request_id: format!("{}-{stamp}", job.request_id).into(),
            ..job
        });
        let scheduled = ScheduledRun {
            launch: stored.launch.clone(),
            schedule: Some(file_stem(name)),
            ..self.scheduled(intent, due, stored.settings.limits).with_job(job)
        };
        self.store.put(&scheduled)?;
        stored.last_run = Some(scheduled.intent.id.clone());
        self.store.schedules.put(&file_stem(name), stored)?;
        Ok(scheduled)
    }

    fn schedule_status(&self, stored: StoredSchedule) -> ScheduleStatus {
        let StoredSchedule { schedule, done_until, last_run, launch, .. } = stored;
        let queue = Self::new(ToyboxConfig { launch, ..self.config.clone() }, schedule.mode);
        let last_run = last_run.and_then(|id| queue.find(&id).ok()?);
        let now = Timestamp::now();
        let overdue = schedule.times.latest(done_until, now);
        let next = overdue.into_iter().chain(schedule.times.times_after(now)).take(3).collect();
        let last_run = last_run.map(|Intent { id, status, .. }| LastRun { id, status });
        ScheduleStatus { schedule, next, last_run }
    }
}

impl StoredSchedule {
    /// Whether the user asked the same of both. A job's request id is a hash of what was asked,
    /// without the options that came from an inventory.
    fn has_work_of(&self, other: &Self) -> bool {
        match (&self.settings.job, &other.settings.job) {
            (Some(ours), Some(theirs)) => ours.request_id == theirs.request_id,
            _ => json!(self.schedule) == json!(other.schedule),
        }
    }
}
