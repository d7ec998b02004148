//! Serves `deferred.create`, `cancel` and `runDue`, by adding intents to the timer's store and
//! removing them from it. The timer then starts the scheduled runs.

use std::path::Path;

use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::job::LACKS_OPTIONS;
use super::store::ScheduledRun;
use super::{LocalQueue, RunDetail, members};
use crate::protocol::deferred::{
    CreatedIntent, HeldIntent, Intent, IntentBatch, IntentLease, IntentStatus, OPTIONS_KEY,
    RunDueParams, RunDueReply, RunLimits, RunSettings, TurnTarget, check_target, file_stem,
    format_time, is_account_failure, parse_time, turn_target,
};
use crate::protocol::{Fault, FaultCode, SandboxMode};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CreateParams {
    id: Option<String>,
    run_at: Option<String>,
    pub target: Value,
    created_by: Option<String>,
    reason: Option<String>,
    source: Option<Map<String, Value>>,
    #[serde(flatten)]
    pub settings: RunSettings,
}

impl LocalQueue {
    pub(super) fn create(&self, create: CreateParams) -> Result<CreatedIntent, Fault> {
        let bad = |message: String| Fault::new(FaultCode::BadRequest, message);
        let now = Timestamp::now();
        let due = create.run_at.map_or(Ok(now), |text| {
            parse_time(&text, &TimeZone::system())
                .ok_or_else(|| bad(format!("runAt is not an ISO 8601 date: {text}")))
        })?;
        check_target(&create.target)?;
        let time = format_time(now).replace([':', '.'], "-");
        let fresh = || format!("deferred-{time}-{:08x}", fastrand::u32(..));
        let intent = Intent {
            id: create.id.filter(|id| !id.is_empty()).unwrap_or_else(fresh),
            status: IntentStatus::Pending,
            mode: self.mode,
            run_at: format_time(due),
            target: create.target,
            created_at: format_time(now),
            updated_at: format_time(now),
            attempt_ids: Vec::new(),
            lease: None,
            error: None,
            rest: members([
                ("createdBy", json!(create.created_by)),
                ("reason", json!(create.reason)),
                ("source", json!(create.source)),
            ]),
        };

        let name = file_stem(&intent.id);
        let taken = || {
            let path = self.intents.path(&name);
            Fault::new(FaultCode::RequestConflict, format!("EEXIST: {} exists", path.display()))
        };
        // An id stays taken when its file has been deleted along with the queue.
        if self.find(&intent.id)?.is_none() {
            // Skip reading the whole store if the queue still has intents.
            match self.intents.is_empty()? {
                true => self.restore()?,
                false => self.restore_backups()?,
            }
        }
        let _lock = self.store.lock()?;
        self.store.record_owner(self.config.workspace());
        if self.find(&intent.id)?.is_some() {
            return Err(taken());
        }
        let RunSettings { limits, job, variables } = create.settings;
        let scheduled = self.scheduled(intent, due, limits).with_job(job);
        self.store.require_variables(variables.as_deref())?;
        // A create that crashed may have left its claim.
        self.claims.remove(&name)?;
        self.reserve(&scheduled)?;
        // Schedule it first: after a crash, an intent that is not scheduled would wait for ever.
        let created =
            self.store.put(&scheduled).and_then(|()| self.intents.create(&name, &scheduled.intent));
        if !matches!(created, Ok(true)) {
            self.close(&scheduled)?;
            return Err(created.err().unwrap_or_else(taken));
        }
        let turn = scheduled.job.as_ref().and_then(|_| scheduled.summary());
        Ok(CreatedIntent { turn, ..CreatedIntent::of(scheduled.intent) })
    }

    /// Cancels an intent. If it is returned as `running`, its runner has been told to stop.
    pub(super) fn cancel(&self, id: &str) -> Result<Intent, Fault> {
        // A damaged scheduled run must not prevent its intent from being canceled.
        let intent = self.get(id).or_else(|fault| self.find(id)?.ok_or(fault))?;
        let name = ScheduledRun::name_for(&intent);
        let _lock = self.store.lock()?;
        let scheduled = self.store.get(&name).ok().flatten();
        let refusal =
            |why: String| Fault::new(FaultCode::BadRequest, format!("cannot cancel {id}: {why}"));
        let find = || self.find(id)?.ok_or_else(|| refusal("it is gone".to_owned()));
        let record = scheduled.as_ref().map(|run| self.runner(&run.attempt())).transpose()?;
        if let Some(record) = record.filter(|record| record.marker().is_ok()) {
            return record.cancel().and_then(|()| find());
        }

        let now = Timestamp::now();
        let may_stop = |intent: &Intent| scheduled.is_some() || self.is_abandoned(intent, now);
        let check = |intent: Intent| match (intent.status, &intent.lease) {
            (IntentStatus::Pending, _) => Ok(intent),
            (IntentStatus::Running, _) if may_stop(&intent) => Ok(intent),
            (IntentStatus::Running, Some(lease)) => {
                Err(refusal(format!("it is being run by {}", lease.executor_id)))
            }
            (status, _) => Err(refusal(format!("it is {status}"))),
        };
        let holder = check(find()?)?.lease.map(|lease| lease.attempt_id);
        let own = || self.scheduled(intent.clone(), now, RunLimits::default()).attempt();
        let holder =
            holder.unwrap_or_else(|| scheduled.as_ref().map_or_else(own, ScheduledRun::attempt));
        let ours = format!("cancel-{}", self.executor());
        let until = now + SignedDuration::from_mins(1);
        if !self.claim(id, &ours, &format_time(until), Some(&holder))? {
            return Err(refusal("another process has claimed it".to_owned()));
        }
        let canceled = find().and_then(check).and_then(|mut intent| {
            intent.end(IntentStatus::Canceled, format_time(now));
            self.back_up(&self.run(intent.clone(), RunDetail::Outputs))?;
            self.save(&intent)?;
            let reason = Fault::new(FaultCode::Canceled, "canceled before it started");
            scheduled.as_ref().map_or(Ok(()), |scheduled| self.end_job(scheduled, reason))?;
            self.store.runs.remove(&name)?;
            scheduled.iter().for_each(|scheduled| self.release_inputs_of_run(scheduled));
            Ok(intent)
        });
        self.release(id, &ours).and(canceled)
    }

    /// Schedules each due intent, or lets the timer retry it if it is already scheduled.
    pub(super) fn schedule_due(&self, params: &RunDueParams) -> Result<RunDueReply, Fault> {
        let IntentBatch { intents, mut unreadable, .. } = self.scan()?;
        // The timer is about to retry these intents, and will report any refusal again.
        unreadable.retain(|fault| !is_account_failure(fault.code));
        let mut reply = RunDueReply { mode: self.mode, unreadable, ..RunDueReply::default() };
        let now = Timestamp::now();
        let zone = TimeZone::system();
        let _lock = self.store.lock()?;
        for listed in intents.iter().filter(|intent| !intent.status.is_final()) {
            if params.limit.is_some_and(|limit| reply.started.len() >= limit.get()) {
                break;
            }
            // Read it again, since the timer may have changed it. The scan has reported any damage.
            let Ok(Some(mut intent)) = self.find(&listed.id) else { continue };
            let Ok(scheduled) = self.store.get(&ScheduledRun::name_for(&intent)) else {
                continue;
            };
            if let Some(scheduled) = scheduled {
                if scheduled.due <= now {
                    let renewed =
                        ScheduledRun { requested_at: now, start_failure: None, ..scheduled };
                    self.store.put(&renewed)?;
                    reply.started.push(intent.id);
                }
                continue;
            }
            let due = parse_time(&intent.run_at, &zone);
            let reason = match (intent.status, due) {
                (IntentStatus::Pending, Some(due)) if due > now => continue,
                (IntentStatus::Pending, None) => {
                    Some(format!("its runAt is not a date: {}", intent.run_at))
                }
                (IntentStatus::Pending, Some(_)) => self.reason_not_to_run(&intent, params),
                _ if !self.is_abandoned(&intent, now) => continue,
                _ if params.rerun => self.reason_not_to_run(&intent, params),
                _ => Some(HeldIntent::lapsed(&intent.id).reason),
            };
            if let Some(reason) = reason {
                tracing::debug!(id = intent.id, reason, "not running a due intent");
                reply.held.push(HeldIntent { id: intent.id, reason });
                continue;
            }
            intent.lease = intent.lease.filter(|_| intent.status == IntentStatus::Running);
            let scheduled =
                self.scheduled(intent.clone(), due.unwrap_or(now).min(now), params.limits);
            self.store.put(&ScheduledRun { is_confined: !params.trust_found, ..scheduled })?;
            reply.started.push(intent.id);
        }
        Ok(reply)
    }

    /// Whether an unscheduled intent has the status `running` although nothing runs it.
    fn is_abandoned(&self, intent: &Intent, now: Timestamp) -> bool {
        let is_ours_and_dead = |lease: &IntentLease| {
            let outcome = self.runner(&lease.attempt_id).and_then(|record| record.outcome());
            lease.executor_id == self.executor()
                && !outcome.is_ok_and(|outcome| outcome.status.is_live())
        };
        let lease = intent.lease.as_ref().filter(|_| intent.status == IntentStatus::Running);
        intent.has_lapsed(&format_time(now)) || lease.is_some_and(is_ours_and_dead)
    }

    /// Why an intent that this toybox did not create must not run, if there is a reason.
    fn reason_not_to_run(&self, intent: &Intent, params: &RunDueParams) -> Option<String> {
        let access = match turn_target(&intent.target) {
            Err(fault) => return Some(fault.message),
            _ if intent.source(OPTIONS_KEY).is_some() => return Some(LACKS_OPTIONS.to_owned()),
            _ if params.trust_found => return None,
            Ok(None) => "a script, which has no sandbox",
            Ok(Some(turn)) => self.access_outside_workspace(&turn)?,
        };
        Some(format!(
            "it asks for {access}, and any turn could have written it into the workspace; read \
             it, and then use `deferred run-due --trust-found`"
        ))
    }

    /// Names the option, if any, that would let the turn write outside the workspace.
    fn access_outside_workspace(&self, turn: &TurnTarget) -> Option<&'static str> {
        let workspace = Path::new(self.config.workspace());
        // A turn that starts in `.git` can write a hook, which runs outside any sandbox.
        let is_plain =
            |inner: &Path| !inner.iter().any(|part| part.as_encoded_bytes().starts_with(b"."));
        let is_inside = |cwd: &String| {
            let path = workspace.join(cwd).canonicalize();
            !cwd.starts_with('~')
                && path.is_ok_and(|path| path.strip_prefix(workspace).is_ok_and(is_plain))
        };
        if turn.options.sandbox == Some(SandboxMode::DangerFullAccess) {
            Some("no sandbox")
        } else if turn.options.permissions.is_some() {
            Some("a permission profile")
        } else if turn.thread_id.is_some() {
            Some("a stored thread, which has a folder of its own")
        } else if !turn.cwd.as_ref().is_none_or(is_inside) {
            Some("a folder that is hidden or not in the workspace")
        } else {
            None
        }
    }

    pub(super) fn scheduled(
        &self,
        intent: Intent,
        due: Timestamp,
        limits: RunLimits,
    ) -> ScheduledRun {
        ScheduledRun {
            intent,
            due,
            requested_at: Timestamp::now(),
            launch: self.config.launch.clone(),
            executor: self.executor(),
            is_confined: false,
            start_failure: None,
            limits,
            job: None,
            schedule: None,
        }
    }
}
