//! The params and replies of the `schedule.*` methods. At each of its times, a schedule adds an intent
//! to the queue for each of its tasks.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{DeferredJob, IntentStatus, QueueMode, Recurrence, RunSettings};
use crate::protocol::runner::RunnerSummary;
use crate::protocol::{Fault, FaultCode};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Schedule {
    pub name: String,
    pub times: Recurrence,
    /// What the user asked to run.
    pub target: Value,
    #[serde(default)]
    pub mode: QueueMode,
}

/// One intent that a schedule queues at each of its times.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ScheduleTask {
    pub target: Value,
    /// The jobs of one schedule's tasks have the same hold.
    pub job: Option<DeferredJob>,
}

/// `schedule.add`, which replies with an [`AddedSchedule`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ScheduleAddParams {
    #[serde(flatten)]
    pub schedule: Schedule,
    #[serde(flatten)]
    pub settings: RunSettings,
    /// This host's share of the work, which can be empty. By default it is the schedule's target.
    pub tasks: Option<Vec<ScheduleTask>>,
    /// Replace a different schedule that has the same name.
    #[serde(default)]
    pub replace: bool,
    /// Also run it at once, under this time. The client chooses it, so that the hosts share a job.
    pub run_now_as: Option<Timestamp>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AddedSchedule {
    pub schedule: ScheduleStatus,
    pub action: ScheduleAction,
    /// The host's time, by which the schedule runs.
    pub host_time: Timestamp,
    /// The turns of the run that was asked for at once.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub turns: Vec<RunnerSummary>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<Fault>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum ScheduleAction {
    Added,
    Replaced,
    /// The host had this schedule already.
    Kept,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ScheduleStatus {
    #[serde(flatten)]
    pub schedule: Schedule,
    /// The next three times. The first has passed if its run waits for the one before.
    pub next: Vec<Timestamp>,
    /// Of a run that has several tasks, one that is still going, or else one that did not complete.
    pub last_run: Option<LastRun>,
    /// The names of this host's tasks, unless it has the usual one, which has no name.
    pub tasks: Option<Vec<String>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LastRun {
    /// The id of the run's intent.
    pub id: String,
    pub status: IntentStatus,
}

/// The reply to `schedule.list`, in order of name.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ScheduleListing {
    pub schedules: Vec<ScheduleStatus>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unreadable: Vec<Fault>,
}

/// The params of `schedule.remove`, and its reply.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ScheduleName {
    pub name: String,
}

impl ScheduleAddParams {
    pub fn tasks(&self) -> Vec<ScheduleTask> {
        let Self { schedule, settings, tasks, .. } = self;
        let only = || ScheduleTask { target: schedule.target.clone(), job: settings.job.clone() };
        tasks.clone().unwrap_or_else(|| vec![only()])
    }
}

impl ScheduleTask {
    pub fn name(&self) -> Option<&str> {
        self.job.as_ref()?.task.as_deref()
    }
}

/// A name is also that of a file, and begins the id of each run.
pub fn check_schedule_name(name: &str) -> Result<(), Fault> {
    if super::is_plain_name(name) && name.len() <= 64 {
        return Ok(());
    }
    Err(Fault::new(FaultCode::BadRequest, format!("{name:?} cannot name a schedule")).hint(
        "use up to 64 letters, digits, dots, dashes and underscores, the first a letter or digit",
    ))
}
