//! Takes a scheduled run through its steps: claim the intent, start a runner, and write the result
//! to the queue. Any process can repeat any step, so the next process continues after a crash. The
//! caller must hold the lock of the timer's store.

use std::path::Path;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::store::ScheduledRun;
use super::{LocalQueue, RunDetail};
use crate::protocol::deferred::{
    Intent, IntentLease, IntentStatus, NEVER_EXPIRES, file_stem, format_time,
};
use crate::protocol::{Fault, FaultCode, HintContext, Outcome, Status, TurnResult, hint};
use crate::toybox::slots::WorkspaceSlots;
use crate::toybox::workspace_files::{FILE_LIMIT, executor};
use crate::turn::RecordMarker;

pub(super) enum RunStage {
    Waiting,
    Running,
    /// The result is in the queue, and the run has left the store.
    Ended(Option<FaultCode>),
    /// The run has left the store, since its intent was canceled, replaced or run elsewhere.
    Dropped,
}

impl LocalQueue {
    pub(super) fn executor(&self) -> String {
        executor(&self.store.first_hostname(), &self.config.home)
    }

    /// Returns the run's status, and first writes its result if the turn has ended. Starts nothing.
    pub(super) fn record_if_ended(&self, scheduled: &ScheduledRun) -> Result<RunStage, Fault> {
        match self.runner(&scheduled.attempt())?.outcome() {
            Ok(outcome) if outcome.status.is_live() => Ok(RunStage::Running),
            Ok(outcome) => self.end(scheduled, outcome),
            Err(fault) if fault.code != FaultCode::NotFound => Err(fault),
            Err(_) => match self.find(&scheduled.intent.id)? {
                Some(intent) if is_wanted(scheduled, &intent) => Ok(RunStage::Waiting),
                Some(intent) => {
                    self.end_job(scheduled, taken_away(&intent))?;
                    self.close(scheduled).map(|()| RunStage::Dropped)
                }
                None if !Path::new(scheduled.workspace()).is_dir() => {
                    self.close(scheduled).map(|()| RunStage::Dropped)
                }
                None if scheduled.schedule.is_some() => {
                    self.reserve(scheduled)?;
                    self.intents.create(&file_stem(&scheduled.intent.id), &scheduled.intent)?;
                    Ok(RunStage::Waiting)
                }
                // The file was deleted. Skip it: another executor may have run or canceled it.
                None => {
                    self.end_job(scheduled, deleted())?;
                    self.end(scheduled, deleted().into())
                }
            },
        }
    }

    /// Ends the job of a run that will never start, since a controller may be following it.
    pub(super) fn end_job(&self, scheduled: &ScheduledRun, reason: Fault) -> Result<(), Fault> {
        match scheduled.job {
            Some(_) => self.runner(&scheduled.attempt())?.write_tombstone(reason.into()),
            None => Ok(()),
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
        let name = scheduled.name();
        let (marker, command) = match scheduled.turn_marker() {
            Ok(Some(marker)) => (marker, vec!["run", record.id()]),
            Ok(None) => {
                let marker = RecordMarker::new(None, scheduled.launch.clone());
                (marker, vec!["attempt", &name, "--cwd", scheduled.workspace()])
            }
            Err(fault) => return record.write_tombstone(fault.into()).map(|()| RunStage::Running),
        };
        // If the process cannot start, that is stored as the run's result.
        drop(record.create(marker)?.map(|lock| self.config.detach_as(&command, &record, lock)));
        Ok(RunStage::Running)
    }

    /// Whether the back-off lets the turn start. An invalid turn may, so that it ends in its error.
    fn is_admitted(&self, scheduled: &ScheduledRun) -> Result<bool, Fault> {
        let Ok(Some(marker)) = scheduled.turn_marker() else { return Ok(true) };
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

    fn end(&self, scheduled: &ScheduledRun, outcome: Outcome) -> Result<RunStage, Fault> {
        let code = outcome.code();
        let intent = &scheduled.intent;
        let is_script = intent.kind() != "turn";
        let has_output = outcome.result.as_ref().is_some_and(|result| result.output.is_some());
        if is_script && outcome.status == Status::Ok && !has_output {
            self.attempts.remove(&scheduled.attempt())?;
            self.intents.remove(&file_stem(&intent.id))?;
        } else {
            self.finish(scheduled, outcome)?;
        }
        self.close(scheduled)?;
        if is_script {
            self.runner(&scheduled.attempt())?.remove()?;
        }
        Ok(RunStage::Ended(code))
    }

    pub(super) fn close(&self, scheduled: &ScheduledRun) -> Result<(), Fault> {
        self.release(&scheduled.intent.id, &scheduled.attempt())?;
        self.store.runs.remove(&scheduled.name())?;
        self.release_inputs_of_run(scheduled);
        Ok(())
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

        let output = match intent.kind() {
            "turn" => turn_output(scheduled, outcome),
            _ => script_output(outcome),
        };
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

/// Why a run's job ends when `intent` is no longer ours to run. The status says that the prompt may
/// have been sent, so that `job retry` does not send it again.
fn taken_away(intent: &Intent) -> Fault {
    match intent.status {
        IntentStatus::Canceled => Fault::new(FaultCode::Canceled, "its intent was canceled"),
        _ => {
            Fault::new(FaultCode::RequestConflict, "another toybox has run or replaced its intent")
                .hint(hint![DeferredCollect, " brings the result"])
        }
    }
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

fn script_output(outcome: Outcome) -> Value {
    let error = outcome.error.map(|fault| fault.message);
    outcome.result.and_then(|result| result.output).unwrap_or_else(|| json!({"error": error}))
}

/// The attempt's output file. `turn` and `error` are in codex-toys' format. `job` and `outcome` are
/// ours, and leave out the final message.
fn turn_output(scheduled: &ScheduledRun, mut outcome: Outcome) -> Value {
    let mut result: TurnResult = outcome.result.take().unwrap_or_default();
    let mut answer = result.final_message.take().unwrap_or_default();
    // Escaping can make text six times as long, and a file past the limit would be unreadable.
    if json!(answer).to_string().len() as u64 > FILE_LIMIT / 4 * 3 {
        let head = crate::text::truncate(&answer, FILE_LIMIT as usize / 8);
        answer = format!("{head}\n[cut: the thread has the whole answer]");
    }
    let job = scheduled.origin().job;
    if let Some(Fault { hint: Some(hint), .. }) = &mut outcome.error {
        *hint = hint.completed(&HintContext { hosts: Vec::new(), job: Some(job.clone()) }).into();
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
    output["job"] = json!(job);
    output["outcome"] = json!(outcome.with_result(result));
    output
}
