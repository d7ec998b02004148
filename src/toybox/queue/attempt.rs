//! Takes a scheduled run through its steps: claim the intent, start a runner, and write the result
//! to the queue. Any process can repeat any step, so the next process continues after a crash. The
//! caller must hold the schedule's lock.

use std::path::Path;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::schedule::ScheduledRun;
use super::{LocalQueue, RunDetail};
use crate::protocol::deferred::{
    Intent, IntentLease, IntentStatus, NEVER_EXPIRES, file_stem, format_time, turn_target,
};
use crate::protocol::runner::RunnerStart;
use crate::protocol::{
    ApprovalHandling, Fault, FaultCode, Outcome, Status, TurnChecks, TurnLimits, TurnResult,
    TurnSpec, WorkspaceSpec,
};
use crate::toybox::slots::WorkspaceSlots;
use crate::toybox::workspace_files::{FILE_LIMIT, executor};
use crate::turn::RecordMarker;

pub(super) enum RunStage {
    Waiting,
    Running,
    /// The result is in the queue, and the run has left the schedule.
    Ended(Option<FaultCode>),
    /// The run has left the schedule, since its intent was canceled, replaced or run elsewhere.
    Dropped,
}

impl LocalQueue {
    pub(super) fn executor(&self) -> String {
        executor(&self.schedule.first_hostname(), &self.config.home)
    }

    /// Returns the run's status, and first writes its result if the turn has ended. Starts nothing.
    pub(super) fn record_if_ended(&self, scheduled: &ScheduledRun) -> Result<RunStage, Fault> {
        match self.runner(&scheduled.attempt())?.outcome() {
            Ok(outcome) if outcome.status.is_live() => Ok(RunStage::Running),
            Ok(outcome) => self.end(scheduled, outcome),
            Err(fault) if fault.code != FaultCode::NotFound => Err(fault),
            Err(_) => match self.find(&scheduled.intent.id)? {
                Some(intent) if is_wanted(scheduled, &intent) => Ok(RunStage::Waiting),
                // The file was deleted. Skip it: another executor may have run or canceled it.
                None if Path::new(scheduled.workspace()).is_dir() => {
                    self.end(scheduled, deleted().into())
                }
                _ => self.close(scheduled).map(|()| RunStage::Dropped),
            },
        }
    }

    /// Claims the intent of a waiting run, and starts a runner for its turn.
    pub(super) fn start(&self, scheduled: &ScheduledRun) -> Result<RunStage, Fault> {
        let id = &scheduled.intent.id;
        if !self.is_admitted(scheduled)?
            || !self.claim(id, &scheduled.attempt(), NEVER_EXPIRES, scheduled.replaces())?
        {
            tracing::debug!(id, "the intent waits for a back-off or another executor's claim");
            return Ok(RunStage::Waiting);
        } else if !self.find(id)?.is_some_and(|intent| is_wanted(scheduled, &intent)) {
            return self.record_if_ended(scheduled);
        }
        self.mark_running(scheduled)?;
        let record = self.runner(&scheduled.attempt())?;
        match marker(scheduled) {
            Err(fault) => record.write_tombstone(fault.into())?,
            // If the runner cannot start, `detach` stores that as the turn's result.
            Ok(marker) => {
                drop(record.create(marker)?.map(|lock| self.config.detach(&record, lock)))
            }
        }
        Ok(RunStage::Running)
    }

    /// Whether the back-off lets the turn start. An invalid turn may, so that it ends in its error.
    fn is_admitted(&self, scheduled: &ScheduledRun) -> Result<bool, Fault> {
        let Ok(marker) = marker(scheduled) else { return Ok(true) };
        let start = marker.start.as_ref().expect("a scheduled run's marker has a start");
        let slots = WorkspaceSlots::new(&self.config.home, &marker, start);
        slots.admits_deferred_turn(scheduled.requested_at)
    }

    pub(super) fn mark_running(&self, scheduled: &ScheduledRun) -> Result<(), Fault> {
        let attempt = scheduled.attempt();
        let now = format_time(Timestamp::now());
        let mut intent = scheduled.intent.clone();
        intent.status = IntentStatus::Running;
        intent.updated_at.clone_from(&now);
        let record = attempt_record(scheduled, &intent.id, &now);
        self.attempts.replace(&attempt, &record)?;
        intent.lease = Some(IntentLease {
            attempt_id: attempt,
            claimed_at: now,
            expires_at: NEVER_EXPIRES.into(),
            executor_id: scheduled.executor.clone(),
        });
        self.save(&intent)
    }

    /// Claims the intent for `attempt`. False if an unexpired claim is held, except by `replaces`.
    pub(super) fn claim(
        &self,
        id: &str,
        attempt: &str,
        until: &str,
        replaces: Option<&str>,
    ) -> Result<bool, Fault> {
        let name = file_stem(id);
        let now = format_time(Timestamp::now());
        if let Some(held) = self.claims.read::<Value>(&name)? {
            let holder = held["attemptId"].as_str();
            let has_ended = held["leaseExpiresAt"].as_str().is_some_and(|end| *end <= *now);
            if holder == Some(attempt) {
                return Ok(true);
            } else if !has_ended && (replaces.is_none() || holder != replaces) {
                return Ok(false);
            }
            self.claims.remove(&name)?;
        }
        let claim = json!({
            "intentId": id,
            "attemptId": attempt,
            "claimedAt": now,
            "leaseExpiresAt": until,
            "executorId": self.executor(),
        });
        self.claims.create(&name, &claim)
    }

    pub(super) fn release(&self, id: &str, attempt: &str) -> Result<(), Fault> {
        let name = file_stem(id);
        match self.claims.read::<Value>(&name) {
            Ok(Some(held)) if held["attemptId"] == attempt => self.claims.remove(&name),
            _ => Ok(()),
        }
    }

    fn end(&self, scheduled: &ScheduledRun, outcome: Outcome) -> Result<RunStage, Fault> {
        let code = outcome.code();
        self.finish(scheduled, outcome)?;
        self.close(scheduled).map(|()| RunStage::Ended(code))
    }

    fn close(&self, scheduled: &ScheduledRun) -> Result<(), Fault> {
        self.release(&scheduled.intent.id, &scheduled.attempt())?;
        self.schedule.runs.remove(&scheduled.name())
    }

    /// Writes the result, even if the intent's file has been changed or deleted.
    fn finish(&self, scheduled: &ScheduledRun, outcome: Outcome) -> Result<(), Fault> {
        let attempt_id = scheduled.attempt();
        let now = format_time(Timestamp::now());
        let mut intent = scheduled.intent.clone();
        let mut current = self.find(&intent.id).ok().flatten();
        if current.as_ref().is_some_and(|stored| ScheduledRun::name_for(stored) != scheduled.name())
        {
            intent.id = ScheduledRun::displaced_id(&intent);
            current = self.find(&intent.id).ok().flatten();
        }
        let is_recorded =
            |stored: &Intent| stored.status.is_final() && stored.attempt_ids.contains(&attempt_id);
        if current.as_ref().is_some_and(is_recorded) {
            return Ok(());
        }

        let status = match outcome.status {
            Status::Ok => IntentStatus::Completed,
            Status::Canceled => IntentStatus::Canceled,
            _ => IntentStatus::Failed,
        };
        let started_at =
            current.and_then(|stored| stored.lease).map_or(now.clone(), |lease| lease.claimed_at);
        let mut attempt = attempt_record(scheduled, &intent.id, &started_at);
        attempt["status"] =
            json!(if outcome.status == Status::Ok { "completed" } else { "failed" });
        attempt["finishedAt"] = json!(now);
        attempt["outputPath"] = json!(self.outputs.path(&attempt_id));
        intent.error = outcome.error.as_ref().map(|fault| fault.message.clone());
        if let Some(error) = &intent.error {
            attempt["error"] = json!(error);
        }
        intent.end(status, now);

        let output = output(outcome);
        let mut run = self.run(intent, RunDetail::Outputs);
        run.intent.attempt_ids.push(attempt_id.clone());
        run.attempts.push(attempt.clone());
        let entry = json!({"attemptId": attempt_id, "output": output});
        run.outputs.get_or_insert_default().push(entry);
        self.back_up(&run)?;
        self.outputs.replace(&attempt_id, &output)?;
        self.attempts.replace(&attempt_id, &attempt)?;
        self.save(&run.intent)
    }
}

/// Whether `intent` is still the one that was scheduled, and no other executor has started it.
fn is_wanted(scheduled: &ScheduledRun, intent: &Intent) -> bool {
    let holder = intent.lease.as_ref().map(|lease| lease.attempt_id.as_str());
    let is_ours = holder == scheduled.replaces() || holder == Some(&scheduled.attempt());
    ScheduledRun::name_for(intent) == scheduled.name()
        && (intent.status == IntentStatus::Pending
            || (intent.status == IntentStatus::Running && is_ours))
}

fn deleted() -> Fault {
    let message = "not started: its file was deleted from the workspace";
    let hint =
        "`git clean -x` does that, unless given `-e .codex`; create it again under another id";
    Fault::new(FaultCode::NotStarted, message).hint(hint)
}

fn attempt_record(scheduled: &ScheduledRun, intent_id: &str, started_at: &str) -> Value {
    json!({
        "id": scheduled.attempt(),
        "intentId": intent_id,
        "status": IntentStatus::Running,
        "mode": scheduled.intent.mode,
        "startedAt": started_at,
        "executorId": scheduled.executor,
        "leaseExpiresAt": NEVER_EXPIRES,
    })
}

fn marker(scheduled: &ScheduledRun) -> Result<RecordMarker, Fault> {
    let turn = turn_target(&scheduled.intent.target)?
        .ok_or_else(|| Fault::new(FaultCode::Internal, "the scheduled intent is not a turn"))?;
    let mut launch = scheduled.launch.clone();
    if let Some(tier) = turn.service_tier {
        launch.codex_args.extend(["-c".to_owned(), format!("service_tier={}", json!(tier))]);
    }
    let checkout_id = scheduled.attempt().into();
    let spec = TurnSpec {
        id: scheduled.attempt().into(),
        workspace: WorkspaceSpec { checkout_id, cwd: turn.cwd, ..WorkspaceSpec::default() },
        thread: turn.thread_id.into(),
        prompt: turn.prompt.into(),
        options: turn.options,
        checks: TurnChecks { output_schema: turn.output_schema, ..TurnChecks::default() },
        limits: TurnLimits {
            timeout_ms: Some(scheduled.limits.timeout_ms).filter(|limit| *limit > 0),
            approval_handling: ApprovalHandling::Decline,
            confined: scheduled.is_confined,
            ..TurnLimits::default()
        },
        ..TurnSpec::default()
    };
    let start = RunnerStart { spec, slots: scheduled.limits.slots, origin: None };
    Ok(RecordMarker::new(Some(start), launch))
}

/// The attempt's output file. `turn` and `error` are in codex-toys' format. `outcome` is ours, and
/// leaves out the final message.
fn output(mut outcome: Outcome) -> Value {
    let mut result: TurnResult = outcome.result.take().unwrap_or_default();
    let mut answer = result.final_message.take().unwrap_or_default();
    // Escaping can make text six times as long, and a file past the limit would be unreadable.
    if json!(answer).to_string().len() as u64 > FILE_LIMIT / 4 * 3 {
        let head = crate::text::truncate(&answer, FILE_LIMIT as usize / 8);
        answer = format!("{head}\n[cut: the thread has the whole answer]");
    }
    if let Some(Fault { code: FaultCode::RunnerLost, hint, .. }) = &mut outcome.error {
        *hint = Some("finished edits stay; create a new intent to run it again".into());
    }
    let mut output = json!({"turn": {
        "via": "workspace",
        "threadId": result.thread_id,
        "turnId": result.turn_id,
        "status": if outcome.status == Status::Ok { "completed" } else { "failed" },
        "outputText": answer,
        "error": outcome.error,
    }});
    if let Some(fault) = &outcome.error {
        output["error"] = json!(fault.message);
    }
    output["outcome"] = json!(outcome.with_result(result));
    output
}
