//! Checks the params of a new intent, adapts them to one host, and creates it there at most once.

use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Map, Value, json};

use super::list::host_time;
use super::{QueueClient, install_hint};
use crate::protocol::deferred::{
    Intent, RunLimits, file_stem, format_time, parse_time, turn_target,
};
use crate::protocol::{Fault, FaultCode, Outcome, ToyboxMethod, TurnOptions};
use crate::session::ShellScript;

/// The key in an intent's `source` that marks the intent as created by codex-fleet.
const CREATOR_KEY: &str = "codexFleet";

/// The checked params of `deferred.create`, with the id that every host gets.
#[derive(Clone, Debug)]
pub struct IntentDraft {
    params: Map<String, Value>,
    /// Whether `runAt` refers to this machine's clock, rather than to each host's.
    is_by_our_clock: bool,
}

/// Clocks that differ by less than this are taken to agree.
const CLOCK_TOLERANCE: SignedDuration = SignedDuration::from_secs(2);

impl IntentDraft {
    /// A `runAt` without an offset is in `zone`.
    pub fn new(params: Value, zone: &TimeZone) -> Result<Self, Fault> {
        let bad = |message: String| Fault::new(FaultCode::BadRequest, message);
        let Value::Object(mut params) = params else {
            return Err(bad("the params must be a JSON object".to_owned()));
        };
        params.retain(|_, value| !value.is_null());
        turn_target(params.get("target").unwrap_or(&Value::Null))?;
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
                Ok(Self { params, is_by_our_clock: false })
            }
            _ => Err(bad("an id must be one line of text".to_owned())),
        }
    }

    /// Makes the intent due when this machine's clock reaches `runAt`, whatever a host's says.
    #[must_use]
    pub fn by_our_clock(self) -> Self {
        Self { is_by_our_clock: true, ..self }
    }

    pub fn id(&self) -> &str {
        self.params["id"].as_str().unwrap_or_default()
    }

    /// `None` if the intent is due at once.
    pub fn run_at(&self) -> Option<Timestamp> {
        self.params.get("runAt")?.as_str()?.parse().ok()
    }
}

pub fn is_ours(intent: &Intent) -> bool {
    intent.rest.get("source").is_some_and(|source| source.get(CREATOR_KEY).is_some())
}

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct CreatedIntent {
    pub intent: Intent,
    /// The queue had the intent already, so nothing was created.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub existed: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

impl QueueClient {
    /// Creates the intent. `defaults` fills in the options that a turn leaves out. If the same
    /// target already exists under this id, the call succeeds and creates nothing.
    pub async fn create(
        &self,
        draft: &IntentDraft,
        defaults: &TurnOptions,
        limits: RunLimits,
    ) -> Result<Outcome<CreatedIntent>, Fault> {
        let mut params = Value::Object(draft.params.clone());
        params["source"][CREATOR_KEY] = env!("CARGO_PKG_VERSION").into();
        let mut notes = Vec::new();
        if let Some(due) = draft.run_at().filter(|_| draft.is_by_our_clock)
            && let Some(lead) = self.clock_lead().await?
        {
            params["runAt"] = format_time(due.checked_add(lead).unwrap_or(due)).into();
            let side = if lead.is_negative() { "behind" } else { "ahead of" };
            let lead = crate::text::format_duration(lead.unsigned_abs());
            notes.push(format!(
                "the host's clock is {lead} {side} yours, so `runAt` was moved to match"
            ));
        }
        if let Some(turn) = turn_target(&params["target"])? {
            let options = turn.options.or(defaults);
            crate::codex::check_options(&self.connection, &options).await?;
            let Value::Object(options) = json!(options) else { unreachable!() };
            options.into_iter().for_each(|(key, value)| params["target"][key] = value);
            if !self.is_builtin() {
                notes.extend(self.adapt_to_toys(&mut params["target"]).await?);
            }
        }
        if self.is_builtin() {
            params["slots"] = limits.slots.into();
            params["timeoutMs"] = limits.timeout_ms.into();
        } else {
            let note =
                "codex-toys runs nothing by itself: this waits for `codex-fleet deferred run-due`";
            notes.insert(0, note.to_owned());
        }

        let id = draft.id();
        let mut reply: CreatedIntent = match self.call(ToyboxMethod::DeferredCreate, params).await {
            Err(fault) if fault.code == FaultCode::RequestConflict => {
                let intent = self.read(id, false).await?.intent;
                let mut asked = draft.params["target"].as_object().into_iter().flatten();
                if intent.id != id || !asked.all(|(key, value)| intent.target[key] == *value) {
                    let message = format!("the queue has another intent in {}.json", file_stem(id));
                    return Err(Fault { message, ..fault }.hint("choose another --id"));
                }
                CreatedIntent { intent, existed: true, notes: Vec::new() }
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
        Ok(Outcome::ok(reply))
    }

    /// An upper bound on how far the host's clock is ahead of ours, so that nothing runs early.
    /// `None` if the clocks agree within the tolerance.
    async fn clock_lead(&self) -> Result<Option<SignedDuration>, Fault> {
        let before = Timestamp::now();
        let output = self.connection.run(ShellScript::raw_shell("date +%s")).await?;
        let after = Timestamp::now();
        let host_time = host_time(output.text().lines().next())?;
        let least = host_time.duration_since(after);
        // The host rounds its time down to a second.
        let most = host_time.duration_since(before) + SignedDuration::from_secs(1);
        Ok((least > CLOCK_TOLERANCE || most < -CLOCK_TOLERANCE).then_some(most))
    }

    /// Sets the approval policy for codex-toys, and returns a warning if the turn could still hang.
    ///
    /// codex-toys accepts no answer while it runs a turn, so an approval hangs for 30 minutes.
    /// `never` refuses exactly what `on-request` would ask about, so it can replace that policy. It
    /// would allow more than any other policy, so those get only the warning.
    async fn adapt_to_toys(&self, target: &mut Value) -> Result<Option<String>, Fault> {
        if target.get("effort").is_some() && !self.session.keeps_deferred_effort() {
            let message = "this codex-toys would drop the effort of a deferred turn";
            return Err(Fault::new(FaultCode::Unsupported, message).hint(install_hint()));
        }
        if target.get("approvalPolicy").is_none()
            && crate::codex::readiness::asks_only_on_request(&self.session).await?
        {
            target["approvalPolicy"] = "never".into();
        }
        let warning = "if the turn asks for approval, codex-toys hangs for 30 minutes; \
                       `--approval-policy never` prevents that";
        Ok((target.get("approvalPolicy") != Some(&json!("never"))).then(|| warning.to_owned()))
    }
}
