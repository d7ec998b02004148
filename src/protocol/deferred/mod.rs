//! The records of the deferred queue, in the format of codex-toys 0.139. Unknown members are kept.

mod calls;
mod recurrence;
mod schedule;
mod target;

use clap::ValueEnum;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use strum::Display;

pub use self::calls::*;
pub use self::recurrence::Recurrence;
pub use self::schedule::*;
pub use self::target::*;
use super::{Fault, FaultCode, JobId, JsonText, Outcome, TurnResult, digest};

pub const DEFAULT_CURSOR: &str = "default";

/// The expiry time of a lease or claim that must never expire.
pub const NEVER_EXPIRES: &str = "9999-01-01T00:00:00.000Z";

/// The member of an intent's `source` that holds our outcome for a turn that codex-toys ran.
/// codex-toys drops unknown members everywhere else in an intent.
pub const OUTCOME_KEY: &str = "codexFleetOutcome";

/// The member of `source` that marks an intent as created by codex-fleet.
pub const CREATOR_KEY: &str = "codexFleet";

/// The member of `source` that has the request id of the run's job.
pub const REQUEST_KEY: &str = "codexFleetRequest";

/// The member of `source` that has the fingerprint of the options which the target cannot hold.
pub const OPTIONS_KEY: &str = "codexFleetOptions";

/// The member of `source` that names the schedule which queued the intent.
pub const SCHEDULE_KEY: &str = "codexFleetSchedule";

/// Chooses one of a workspace's two queues.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[derive(ValueEnum, Display)]
#[strum(serialize_all = "lowercase")]
pub enum QueueMode {
    #[default]
    #[serde(alias = "auto")]
    #[value(alias = "auto")]
    Local,
    Actions,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum, Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum IntentStatus {
    Pending,
    Running,
    Completed,
    Failed,
    Canceled,
}

/// A prompt or script queued to run later. Its times are text, as codex-toys compares them so.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Intent {
    pub id: String,
    pub status: IntentStatus,
    pub mode: QueueMode,
    pub run_at: String,
    pub target: Value,
    pub created_at: String,
    pub updated_at: String,
    #[serde(default)]
    pub attempt_ids: Vec<String>,
    pub lease: Option<IntentLease>,
    pub error: Option<String>,
    #[serde(flatten)]
    pub rest: Map<String, Value>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct IntentLease {
    pub attempt_id: String,
    pub claimed_at: String,
    pub expires_at: String,
    pub executor_id: String,
}

/// An intent with its attempts and their outputs: the reply to `deferred.read`.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeferredRun {
    pub intent: Intent,
    #[serde(default)]
    pub attempts: Vec<Value>,
    pub outputs: Option<Vec<Value>>,
    /// Added by the controller, if the failure has a known cause or cure.
    pub hint: Option<super::Hint>,
}

/// A [`DeferredRun`] as text, with what a collect needs to know of it. A collect can hold many thousands.
#[derive(Clone, Debug, Serialize)]
#[serde(transparent)]
pub struct PackedRun {
    pub text: JsonText,
    #[serde(skip)]
    pub updated_at: String,
    #[serde(skip)]
    pub job: Option<JobId>,
    #[serde(skip)]
    pub last_attempt_id: Option<String>,
}

impl PackedRun {
    pub fn of(run: &DeferredRun) -> Self {
        Self {
            text: JsonText::of(run),
            updated_at: run.intent.updated_at.clone(),
            job: run.job(),
            last_attempt_id: run.intent.attempt_ids.last().cloned(),
        }
    }

    pub fn unpack(&self) -> DeferredRun {
        self.text.parse().expect("the text was made from a run")
    }
}

impl IntentStatus {
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Pending | Self::Running)
    }
}

impl Intent {
    /// One of our members of the intent's `source`.
    pub fn source(&self, key: &str) -> Option<&Value> {
        self.rest.get("source")?.get(key)
    }

    /// Identifies this result of this intent. A recreated queue can reuse the id alone.
    pub fn key(&self) -> String {
        digest(&[&self.id, &self.created_at, &self.updated_at])
    }

    /// Gives the intent a final status, with the time stamps that codex-toys would write.
    pub fn end(&mut self, status: IntentStatus, now: String) {
        if status != IntentStatus::Failed {
            self.rest.insert(format!("{status}At"), now.as_str().into());
        }
        self.status = status;
        self.updated_at = now;
        self.lease = None;
    }

    pub fn kind(&self) -> &str {
        self.target["kind"].as_str().unwrap_or_default()
    }

    pub fn title(&self) -> String {
        target_title(&self.target)
    }

    /// Whether the status is `running` although the lease has expired by `now`.
    pub fn has_lapsed(&self, now: &str) -> bool {
        self.status == IntentStatus::Running
            && self.lease.as_ref().is_some_and(|lease| *lease.expires_at <= *now)
    }
}

impl DeferredRun {
    /// The output of the last attempt.
    pub fn output(&self) -> Option<&Value> {
        self.outputs.as_ref()?.last()?.get("output")
    }

    /// The turn's outcome as `turn run` would report it, without the final message.
    pub fn outcome(&self) -> Option<Outcome> {
        let from_runner = self.output().and_then(|output| output.get("outcome"));
        let stored = from_runner.or_else(|| self.intent.source(OUTCOME_KEY));
        Outcome::deserialize(stored?).ok()
    }

    /// The job that the run is part of, if the built-in toybox ran it.
    pub fn job(&self) -> Option<JobId> {
        Some(self.output()?["job"].as_str()?.into())
    }

    /// The turn's answer, with any parts that the agent sent before its final message.
    pub fn answer(&self) -> Option<String> {
        let final_message = self.output()?["turn"]["outputText"].as_str()?;
        Some(self.turn_result().whole_answer(Some(final_message)))
    }

    /// A line for each of the turn's questions, alerts and warnings.
    pub fn remarks(&self) -> Vec<String> {
        self.turn_result().remarks().collect()
    }

    fn turn_result(&self) -> TurnResult {
        self.outcome().and_then(|outcome| outcome.result).unwrap_or_default()
    }
}

/// Formats a time in UTC with milliseconds, so that the texts sort as the times do.
pub fn format_time(time: Timestamp) -> String {
    format!("{time:.3}")
}

/// Parses a time as JavaScript does: a bare date is in UTC, a time with no offset in `zone`.
pub fn parse_time(text: &str, zone: &TimeZone) -> Option<Timestamp> {
    text.parse().ok().or_else(|| {
        let zone = if text.contains(':') { zone } else { &TimeZone::UTC };
        zone.to_timestamp(text.parse().ok()?).ok()
    })
}

/// The name, without `.json`, of the file in which codex-toys stores the record with this id.
pub fn file_stem(id: &str) -> String {
    let is_other = |c: char| !c.is_ascii_alphanumeric() && !"._-".contains(c);
    let lower = id.to_lowercase();
    let joined =
        lower.split(is_other).filter(|part| !part.is_empty()).collect::<Vec<_>>().join("-");
    match crate::text::truncate(joined.trim_matches('-'), 120) {
        "" => "deferred-run".to_owned(),
        name => name.to_owned(),
    }
}

/// The id of the intent of one task of the run `id`.
pub fn task_intent_id(id: &str, task: Option<&str>) -> String {
    task.map_or_else(|| id.to_owned(), |task| format!("{id}.{task}"))
}

/// Whether the provider refused the host's account, and so would refuse the next intent too.
pub fn is_account_failure(code: FaultCode) -> bool {
    matches!(code, FaultCode::RateLimited | FaultCode::NoQuota | FaultCode::LoginRequired)
}

pub fn check_cursor(name: &str) -> Result<(), Fault> {
    if is_plain_name(name) && name.len() <= 120 {
        return Ok(());
    }
    Err(Fault::new(FaultCode::BadRequest, format!("{name:?} cannot name a cursor")).hint(
        "use up to 120 letters, digits, dots, dashes and underscores, the first a letter or digit",
    ))
}

fn is_plain_name(name: &str) -> bool {
    name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        && name.starts_with(char::is_alphanumeric)
}

/// Whether the record with this id belongs to an attempt of the queue.
pub fn is_deferred_run(record_id: &str) -> bool {
    record_id.starts_with("deferred-")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn names_are_those_that_codex_toys_gives() {
        for (id, name) in [
            ("Nightly Run #2", "nightly-run-2"),
            ("a- -b", "a---b"),
            ("../../x", "..-..-x"),
            ("--é--", "deferred-run"),
        ] {
            assert_eq!(file_stem(id), name);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn a_name_stays_in_its_folder(id in "\\PC{0,200}") {
            let name = file_stem(&id);
            prop_assert!((1..=120).contains(&name.len()) && !name.contains(['/', '\0']));
        }

        #[test]
        fn stamps_sort_as_their_times_do(a in 0..1i64 << 47, b in 0..1i64 << 47) {
            let [first, second] = [a, b].map(|ms| format_time(Timestamp::from_millisecond(ms).unwrap()));
            prop_assert_eq!(first.cmp(&second), a.cmp(&b));
            prop_assert_eq!(parse_time(&first, &TimeZone::UTC).unwrap().as_millisecond(), a);
        }
    }
}
