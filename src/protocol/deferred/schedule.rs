//! The params and replies of the `schedule.*` methods. A schedule adds an intent to the queue at
//! each of its times.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{IntentStatus, QueueMode, Recurrence, RunSettings};
use crate::protocol::runner::RunnerSummary;
use crate::protocol::{Fault, FaultCode};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Schedule {
    pub name: String,
    pub times: Recurrence,
    /// The target of each run's intent.
    pub target: Value,
    #[serde(default)]
    pub mode: QueueMode,
}

/// `schedule.add`, which replies with an [`AddedSchedule`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ScheduleAddParams {
    #[serde(flatten)]
    pub schedule: Schedule,
    #[serde(flatten)]
    pub settings: RunSettings,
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
    /// The turn of the run that was asked for at once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub turn: Option<RunnerSummary>,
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
    pub last_run: Option<LastRun>,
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

/// A name is also that of a file, and begins the id of each run.
pub fn check_schedule_name(name: &str) -> Result<(), Fault> {
    if super::is_plain_name(name) && name.len() <= 64 {
        return Ok(());
    }
    Err(Fault::new(FaultCode::BadRequest, format!("{name:?} cannot name a schedule")).hint(
        "use up to 64 letters, digits, dots, dashes and underscores, the first a letter or digit",
    ))
}
