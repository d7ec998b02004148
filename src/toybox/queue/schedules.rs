//! Keeps the workspace's schedules, in the account's state and never in the workspace, and turns
//! each time that has come into a scheduled run for each task.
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
    AddedSchedule, CREATOR_KEY, DeferredJob, Intent, IntentStatus, LastRun, RunLimits,
    SCHEDULE_KEY, Schedule, ScheduleAction, ScheduleAddParams, ScheduleListing, ScheduleStatus,
    ScheduleTask, check_schedule_name, check_target, file_stem, format_time, task_intent_id,
};
use crate::protocol::runner::RunnerSummary;
use crate::protocol::{Fault, FaultCode, LaunchSettings, hint};
use crate::toybox::ToyboxConfig;
use crate::workspace::CacheHolder;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredSchedule {
    schedule: Schedule,
    tasks: Vec<ScheduleTask>,
    limits: RunLimits,
    launch: LaunchSettings,
    /// Every time up to this one has had its run, or has been passed over.
    done_until: Timestamp,
    /// The ids of the latest run's intents.
    last_run: Vec<String>,
}

impl LocalQueue {
    pub(super) fn add_schedule(&self, params: ScheduleAddParams) -> Result<AddedSchedule, Fault> {
        let tasks = params.tasks();
        let ScheduleAddParams { schedule, settings, replace, run_now_as, .. } = params;
        check_schedule_name(&schedule.name)?;
        tasks.iter().try_for_each(|task| check_target(&task.target))?;
        let _lock = self.store.lock()?;
        self.store.record_owner(self.config.workspace());
        let now = Timestamp::now();
        let launch = self.config.launch.clone();
        let mut stored = StoredSchedule {
            schedule,
            tasks,
            limits: settings.limits,
            launch,
            done_until: now,
            last_run: Vec::new(),
        };
        let name = file_stem(&stored.schedule.name);
        let earlier = self.store.schedules.get::<StoredSchedule>(&name);
        let earlier_job = earlier.iter().flatten().find_map(|earlier| earlier.job().cloned());
        let action = match earlier {
            Ok(None) => ScheduleAction::Added,
            Ok(Some(earlier)) if earlier.has_work_of(&stored) => {
                stored.done_until = earlier.done_until;
                stored.last_run = earlier.last_run;
                ScheduleAction::Kept
            }
            _ if replace => ScheduleAction::Replaced,
            Ok(Some(earlier)) => {
                let is_same_schedule = json!(earlier.schedule) == json!(stored.schedule);
                let Schedule { name, times, .. } = earlier.schedule;
                let message = match is_same_schedule {
                    true => format!("the host has {name} with other tasks or options"),
                    false => format!("the host has another schedule named {name}, at {times}"),
                };
                return Err(Fault::new(FaultCode::RequestConflict, message)
                    .hint("--replace changes it; or choose another name"));
            }
            Err(fault) => return Err(fault.hint("--replace writes it again")),
        };
        self.store.require_variables(settings.variables.as_deref())?;
        self.store.schedules.put(&name, &stored)?;
        self.release_inputs(earlier_job.as_ref());

        let mut turns = Vec::new();
        let mut warnings = Vec::new();
        if let Some(time) = run_now_as {
            match self.open_runs(&name)?.first() {
                None => turns = self.queue_runs(&mut stored, time, now)?,
                Some(open) => {
                    let message = format!("not run now, since {} has not ended", open.intent.id);
                    warnings.push(Fault::new(FaultCode::NotStarted, message));
                }
            }
        }
        let schedule = self.schedule_status(stored);
        Ok(AddedSchedule { schedule, action, host_time: now, turns, warnings })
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
        for open in self.open_runs(&file)? {
            let canceled = Fault::new(FaultCode::Canceled, "its schedule was removed");
            self.runner(&open.attempt())?.write_tombstone(canceled.into())?;
        }
        self.store.schedules.remove(&file)?;
        self.release_inputs(stored.ok().flatten().as_ref().and_then(StoredSchedule::job));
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
            let open_runs = self.open_runs(name)?;
            if open_runs.is_empty() {
                stored.done_until = time;
                self.queue_runs(&mut stored, time, time)?;
            }
            for open in open_runs {
                // A run that waits since the account refused a turn gets a new try at each time.
                if open.start_failure.is_some() && open.requested_at < time {
                    self.store.put(&ScheduledRun { requested_at: now, ..open })?;
                }
            }
        }
        Ok(stored.schedule.times.after(stored.done_until).unwrap_or(Timestamp::MAX))
    }

    /// For a run that has left the store. Only the runs of a schedule share their holds.
    pub(super) fn release_inputs_of_run(&self, run: &ScheduledRun) {
        if run.schedule.is_some() {
            self.release_inputs(run.job.as_ref());
        } else if let Some(hold) = run.job.as_ref().and_then(|job| job.hold.clone()) {
            CacheHolder::Stored(hold).release(&self.config.home.0);
        }
    }

    /// Ends the hold on a job's inputs, unless a run or a schedule still has that hold.
    pub(super) fn release_inputs(&self, job: Option<&DeferredJob>) {
        let Some(hold) = job.and_then(|job| job.hold.as_ref()) else { return };
        let has_hold =
            |job: Option<&DeferredJob>| job.is_some_and(|job| job.hold.as_ref() == Some(hold));
        let may_need = |name: &String| match self.store.schedules.get::<StoredSchedule>(name) {
            Ok(stored) => stored.is_some_and(|stored| has_hold(stored.job())),
            Err(_) => true,
        };
        if self.store.schedules.names().is_ok_and(|names| !names.iter().any(may_need))
            && matches!(self.store.find(|run| has_hold(run.job.as_ref())), Ok(None))
        {
            CacheHolder::Stored(hold.clone()).release(&self.config.home.0);
        }
    }

    /// The schedule's runs that wait or are running.
    fn open_runs(&self, name: &str) -> Result<Vec<ScheduledRun>, Fault> {
        let runs = self.store.readable_runs()?;
        Ok(runs.filter(|run| run.schedule.as_deref() == Some(name)).collect())
    }

    /// Schedules each task's run of `time`, and returns their turns. An intent's file is written
    /// when its run is first looked at.
    fn queue_runs(
        &self,
        stored: &mut StoredSchedule,
        time: Timestamp,
        due: Timestamp,
    ) -> Result<Vec<RunnerSummary>, Fault> {
        let runs: Vec<_> =
            stored.tasks.iter().map(|task| self.run_of(stored, task, time, due)).collect();
        runs.iter().try_for_each(|run| self.store.put(run))?;
        stored.last_run = runs.iter().map(|run| run.intent.id.clone()).collect();
        self.store.schedules.put(&file_stem(&stored.schedule.name), stored)?;
        Ok(runs.iter().filter_map(ScheduledRun::summary).collect())
    }

    fn run_of(
        &self,
        stored: &StoredSchedule,
        task: &ScheduleTask,
        time: Timestamp,
        due: Timestamp,
    ) -> ScheduledRun {
        let Schedule { name, mode, .. } = &stored.schedule;
        let stamp = time.strftime("%Y%m%d-%H%M%S");
        let source =
            members([(CREATOR_KEY, json!(env!("CARGO_PKG_VERSION"))), (SCHEDULE_KEY, json!(name))]);
        let intent = Intent {
            id: task_intent_id(&format!("{name}-{stamp}"), task.name()),
            status: IntentStatus::Pending,
            mode: *mode,
            run_at: format_time(due),
            target: task.target.clone(),
            created_at: format_time(time),
            updated_at: format_time(time),
            attempt_ids: Vec::new(),
            lease: None,
            error: None,
            rest: members([("source", source.into())]),
        };
        let job = task.job.clone().map(|job| DeferredJob {
            request_id: format!("{}-{stamp}", job.request_id).into(),
            ..job
        });
        ScheduledRun {
            launch: stored.launch.clone(),
            schedule: Some(file_stem(name)),
            ..self.scheduled(intent, due, stored.limits).with_job(job)
        }
    }

    fn schedule_status(&self, stored: StoredSchedule) -> ScheduleStatus {
        let StoredSchedule { schedule, tasks, done_until, last_run, launch, .. } = stored;
        let queue = Self::new(ToyboxConfig { launch, ..self.config.clone() }, schedule.mode);
        let intents = last_run.iter().filter_map(|id| queue.find(id).ok()?);
        let last_run = intents.min_by_key(|intent| match intent.status {
            IntentStatus::Running => 0,
            IntentStatus::Pending => 1,
            IntentStatus::Failed => 2,
            IntentStatus::Canceled => 3,
            IntentStatus::Completed => 4,
        });
        let tasks = tasks.iter().map(|task| task.name().map(str::to_owned)).collect();
        let now = Timestamp::now();
        let overdue = schedule.times.latest(done_until, now);
        let next = overdue.into_iter().chain(schedule.times.times_after(now)).take(3).collect();
        let last_run = last_run.map(|Intent { id, status, .. }| LastRun { id, status });
        ScheduleStatus { schedule, next, last_run, tasks }
    }
}

impl StoredSchedule {
    /// The job of any of its tasks.
    fn job(&self) -> Option<&DeferredJob> {
        self.tasks.first()?.job.as_ref()
    }

    /// Whether the user asked the same of both, and this host has the same share of it. A job's
    /// request id is a hash of what was asked, without the options that came from an inventory.
    fn has_work_of(&self, other: &Self) -> bool {
        let work = |stored: &Self| {
            let names: Vec<_> = stored.tasks.iter().map(ScheduleTask::name).collect();
            json!([stored.schedule, stored.job().map(|job| &job.request_id), names])
        };
        work(self) == work(other)
    }
}
