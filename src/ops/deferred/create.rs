//! Checks the params of a new intent, adapts them to one host, and creates it there at most once.

use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Map, Value, json};

use super::draft::{PreparedRun, RunDraft, TaskDraft};
use super::list::host_time;
use super::{QueueClient, unique_name};
use crate::inventory::Host;
use crate::protocol::deferred::{
    CREATOR_KEY, CreatedIntent, DeferredJob, Intent, OPTIONS_KEY, QueueMode, REQUEST_KEY,
    RunLimits, file_stem, format_time, parse_time, task_intent_id,
};
use crate::protocol::runner::ToyboxFeature;
use crate::protocol::{Fault, FaultCode, RequestId, ToyboxMethod, TurnSpec, hint};
use crate::session::{ShellScript, require_detach};
use crate::text::format_utc;
use crate::workspace::CacheHolder;

/// The member of an intent's `source` that has its time as it was asked for: a date or a delay.
const ASKED_TIME_KEY: &str = "codexFleetAt";

/// The checked params of `deferred.create`, with the id that every host gets.
#[derive(Clone, Debug)]
pub struct IntentDraft {
    params: Map<String, Value>,
    pub run: RunDraft,
    /// The user's words for `runAt`, if they are a delay, which is another time at each repeat.
    delay: Option<String>,
    /// Whether `runAt` refers to this machine's clock, rather than to each host's.
    is_by_our_clock: bool,
}

/// Clocks that differ by less than this are taken to agree.
const CLOCK_TOLERANCE: SignedDuration = SignedDuration::from_secs(2);

impl IntentDraft {
    /// `spec` has the options that are not in the params. A `runAt` without an offset is in `zone`.
    pub fn new(params: Value, spec: TurnSpec, zone: &TimeZone) -> Result<Self, Fault> {
        let bad = |message: String| Fault::new(FaultCode::BadRequest, message);
        let Value::Object(mut params) = params else {
            return Err(bad("the params must be a JSON object".to_owned()));
        };
        params.retain(|_, value| !value.is_null());
        let run = RunDraft::new(params.shift_remove("target").unwrap_or_default(), spec)?;
        if params.get("source").is_some_and(|source| !source.is_object()) {
            return Err(bad("`source` must be an object".to_owned()));
        }
        // codex-toys compares `runAt` as text, so any other format would run at the wrong time.
        if let Some(run_at) = params.get_mut("runAt") {
            let time = run_at.as_str().and_then(|text| parse_time(text, zone));
            let time = time.ok_or_else(|| bad(format!("runAt is not a date: {run_at}")))?;
            *run_at = format_time(time).into();
        }
        let fresh = || {
            let letters =
                (0..8).filter_map(|_| fastrand::choice(b"abcdefghjkmnpqrstuvwxyz23456789"));
            letters.map(|letter| char::from(*letter)).collect::<String>().into()
        };
        match params.entry("id").or_insert_with(fresh).as_str() {
            Some(id) if !id.trim().is_empty() && !id.contains(char::is_control) => {
                Ok(Self { params, run, delay: None, is_by_our_clock: false })
            }
            _ => Err(bad("an id must be one line of text".to_owned())),
        }
    }

    /// Makes the intent due when this machine's clock reaches `runAt`, whatever a host's says.
    #[must_use]
    pub fn by_our_clock(self, delay: Option<String>) -> Self {
        Self { delay, is_by_our_clock: true, ..self }
    }

    pub fn id(&self) -> &str {
        self.params["id"].as_str().unwrap_or_default()
    }

    /// `None` if the intent is due at once.
    pub fn run_at(&self) -> Option<Timestamp> {
        self.params.get("runAt")?.as_str()?.parse().ok()
    }

    fn asked_time(&self) -> Option<String> {
        self.delay.clone().or(self.run_at().map(format_time))
    }

    fn key(&self, mode: QueueMode) -> String {
        self.run.key(&json!([self.asked_time(), mode]))
    }

    pub fn request_id(&self, mode: QueueMode) -> RequestId {
        DeferredJob::new(self.id(), &self.key(mode), "").request_id
    }

    fn id_of(&self, task: &TaskDraft) -> String {
        task_intent_id(self.id(), task.name.as_deref().filter(|_| self.run.has_many_tasks()))
    }

    /// Fails unless `intent`, which has the task's id, is what a repeat of this draft would create.
    fn check_repeat(
        &self,
        task: &TaskDraft,
        intent: &Intent,
        options: Option<String>,
    ) -> Result<(), Fault> {
        let conflict = |message: String| Fault::new(FaultCode::RequestConflict, message);
        let another = || {
            let message = format!("the queue has another intent in {}.json", file_stem(&intent.id));
            Err(conflict(message).hint("choose another --id"))
        };
        let target = self.run.target_of(task);
        let mut asked = target.as_object().into_iter().flatten();
        if intent.id != self.id_of(task)
            || !asked.all(|(key, value)| intent.target[key] == *value)
            || intent.source(OPTIONS_KEY).and_then(Value::as_str) != options.as_deref()
        {
            return another();
        }
        let [due, created] = [&intent.run_at, &intent.created_at]
            .map(|time| parse_time(time, &TimeZone::UTC).unwrap_or(Timestamp::UNIX_EPOCH));
        let stored = intent.source(ASKED_TIME_KEY).and_then(Value::as_str);
        let is_same_time = match self.asked_time() {
            None => stored.is_none() && created.duration_until(due) < CLOCK_TOLERANCE,
            // Once the first delay has passed, the user means another run.
            Some(delay) if self.delay.is_some() => {
                stored == Some(&delay) && !intent.status.is_final()
            }
            Some(time) => stored.unwrap_or(&intent.run_at) == time,
        };
        if is_same_time {
            // The same turn can be part of a request that has other tasks.
            let ours = json!(self.request_id(intent.mode));
            let is_ours = intent.source(REQUEST_KEY).is_none_or(|request_id| *request_id == ours);
            return if is_ours { Ok(()) } else { another() };
        }
        let Intent { id, status, .. } = intent;
        let message =
            format!("{id} was queued for another time, {}, and is {status}", format_utc(due));
        Err(conflict(message)
            .hint("choose another --id; `codex-fleet schedule add` makes a prompt recur"))
    }
}

pub fn is_ours(intent: &Intent) -> bool {
    intent.source(CREATOR_KEY).is_some()
}

impl QueueClient {
    /// Fails if another request has used the draft's id. The ids of its intents would not show that
    /// if its tasks had other names or hosts, and a task could then be queued a second time.
    pub async fn check_id_of_tasks(&self, draft: &IntentDraft) -> Result<(), Fault> {
        let ours = draft.request_id(self.mode).to_string();
        let prefix = format!("{}@", draft.id());
        for intent in self.list(None).await?.intents {
            let theirs = intent.source(REQUEST_KEY).and_then(Value::as_str).unwrap_or_default();
            if theirs.starts_with(&prefix) && *theirs != *ours {
                let message =
                    format!("{} was queued with another time, other tasks or options", intent.id);
                let hint = "choose another --id, and leave out the tasks that are queued already";
                return Err(Fault::new(FaultCode::RequestConflict, message).hint(hint));
            }
        }
        Ok(())
    }

    /// Creates the task's intent, with the host's defaults for the options that a turn leaves out. If the
    /// same intent already exists under this id, the call succeeds and creates nothing.
    pub async fn create(
        &self,
        draft: &IntentDraft,
        task: &TaskDraft,
        host: &Host,
        limits: RunLimits,
        stage: impl AsyncFnOnce(CacheHolder) -> Result<(), Fault>,
    ) -> Result<CreatedIntent, Fault> {
        let id = draft.id();
        if self.is_builtin()
            && draft.run.target()["kind"] != "turn"
            && !self.session.has_feature(ToyboxFeature::DeferredJobs)
        {
            let message = "the host's toybox is too old to run anything but a turn";
            return Err(Fault::new(FaultCode::Unsupported, message).hint(hint![
                "run ",
                Install,
                " on these hosts"
            ]));
        }
        if self.is_builtin() {
            Box::pin(require_detach(&self.connection)).await?;
        }
        let key = draft.key(self.mode);
        let hold = unique_name("deferred");
        let PreparedRun { target, settings, mut notes } =
            self.prepare((&draft.run, task), (id, &key), &hold, host, limits, stage).await?;
        let options = settings.job.as_ref().and_then(DeferredJob::options_fingerprint);
        let mut params = Value::Object(draft.params.clone());
        params["id"] = draft.id_of(task).into();
        params["target"] = target;
        params["source"][CREATOR_KEY] = env!("CARGO_PKG_VERSION").into();
        if let Some(time) = draft.asked_time() {
            params["source"][ASKED_TIME_KEY] = time.into();
        }
        if let Some(due) = draft.run_at().filter(|_| draft.is_by_our_clock)
            && let Some(lead) = *self.clock_lead.get_or_try_init(|| self.read_clock_lead()).await?
        {
            params["runAt"] = format_time(due.checked_add(lead).unwrap_or(due)).into();
            let side = if lead.is_negative() { "behind" } else { "ahead of" };
            let lead = crate::text::format_duration(lead.unsigned_abs());
            notes.push(format!(
                "the host's clock is {lead} {side} yours, so `runAt` was moved to match"
            ));
        }
        if self.is_builtin() {
            let Value::Object(settings) = json!(settings) else { unreachable!() };
            settings.into_iter().for_each(|(key, value)| params[key] = value);
        } else {
            let note =
                "codex-toys runs nothing by itself: this waits for `codex-fleet deferred run-due`";
            notes.insert(0, note.to_owned());
        }

        let mut reply: CreatedIntent = match self.call(ToyboxMethod::DeferredCreate, params).await {
            Err(fault) if fault.code == FaultCode::RequestConflict => {
                let intent = self.read(&draft.id_of(task), false).await?.intent;
                draft.check_repeat(task, &intent, options)?;
                CreatedIntent { existed: true, ..CreatedIntent::of(intent) }
            }
            Err(fault) if fault.code == FaultCode::LinkLost => {
                let hint = format!(
                    "the same command with `--id {id}` creates it only where it is missing"
                );
                return Err(fault.hint(hint));
            }
            reply => reply?,
        };
        reply.notes.extend(notes);
        Ok(reply)
    }

    /// An upper bound on how far the host's clock is ahead of ours, so that nothing runs early.
    /// `None` if the clocks agree within the tolerance.
    async fn read_clock_lead(&self) -> Result<Option<SignedDuration>, Fault> {
        let before = Timestamp::now();
        let output = self.connection.run(ShellScript::raw_shell("date +%s").at_once()).await?;
        let after = Timestamp::now();
        let host_time = host_time(output.text().lines().next())?;
        let least = host_time.duration_since(after);
        // The host rounds its time down to a second.
        let most = host_time.duration_since(before) + SignedDuration::from_secs(1);
        Ok((least > CLOCK_TOLERANCE || most < -CLOCK_TOLERANCE).then_some(most))
    }
}
