//! The `runner.*` methods, which start detached runners and control them through their records.

use std::fs::File;
use std::process::Stdio;
use std::time::Duration;

use super::agent_link::AgentLink;
use super::slots::WorkspaceSlots;
use super::{AccountHome, ToyboxConfig, ToyboxServer, on_disk, spare};
use crate::protocol::runner::{
    RunnerAnswer, RunnerEvents, RunnerListing, RunnerStart, RunnerStartReply, RunnerSteer,
    RunnerSummary, RunnerTarget, RunnerWait, RunnerWithdraw,
};
use crate::protocol::{Fault, FaultCode, Outcome, RecordId, Status};
use crate::session::{TURN_VARIABLE, clear_turn_mark};
use crate::turn::{RecordMarker, RecordWriter, TurnControl, TurnRecord};

const LONGEST_POLL: Duration = Duration::from_secs(60);

/// How many runners of this account are alive, in any workspace.
pub fn live_turns(home: &AccountHome) -> Result<usize, Fault> {
    let is_live =
        |record: &&TurnRecord| record.outcome().is_ok_and(|outcome| outcome.status.is_live());
    Ok(home.runners().all()?.iter().filter(is_live).count())
}

impl ToyboxServer {
    pub(super) async fn start_turn(&self, start: RunnerStart) -> Result<RunnerStartReply, Fault> {
        let record = self.record(&start.spec.id)?;
        let spec = start.spec.clone();
        let may_use_spare = spare::is_wanted(&start, &self.config.launch);
        let marker = RecordMarker::new(Some(start), self.config.launch.clone());
        let fingerprint = marker.fingerprint.clone();
        let new_record = record.clone();
        let unwritable = |fault| Fault { code: FaultCode::StateUnwritable, ..fault };
        if let Some(lock) = on_disk(move || new_record.create(marker)).await.map_err(unwritable)? {
            // A controller claims a turn here before it supervises it.
            let is_claimed = self.config.home.state("claims").join(record.id()).exists();
            let admitted = if is_claimed {
                Err(Fault::other_toybox())
            } else {
                Box::pin(self.admit(&spec)).await
            };
            if let Err(refusal) = admitted {
                let outcome = Outcome::unsent(refusal);
                RecordWriter::new(record, lock).finish(outcome.clone());
                return Ok(RunnerStartReply { existed: false, outcome });
            }
            if !(may_use_spare && self.config.hand_to_spare(&record, &lock).await) {
                self.config.detach(&record, lock)?;
            }
            return Ok(RunnerStartReply { existed: false, outcome: Status::Queued.into() });
        }
        tracing::debug!(id = %record.id(), "the turn exists, so it is not started again");
        let first = record.marker()?;
        let is_same =
            first.fingerprint == fingerprint && first.launch.cwd == self.config.launch.cwd;
        if first.fingerprint.is_some() && !is_same {
            return Err(Fault::request_conflict());
        }
        let outcome = if first.is_pruned() { Fault::pruned().into() } else { record.outcome()? };
        Ok(RunnerStartReply { existed: true, outcome })
    }

    pub(super) async fn poll_turn(&self, params: RunnerWait) -> Result<RunnerEvents, Fault> {
        let RunnerWait { poll, until_end } = params;
        if let Some(pending) = self.poll_pending_run(&poll).await? {
            return Ok(pending);
        }
        let record = self.record(&poll.id)?;
        if let Some(socket) = &self.config.agent {
            let agent_link = AgentLink::of_turn(&self.config.home, &record.process_mark());
            agent_link.offer(socket, poll.from.is_some());
        }
        let wait = Duration::from_millis(poll.wait_ms).min(LONGEST_POLL);
        if until_end && self.closing.run_until_cancelled(record.ends_soon(wait)).await != Some(true)
        {
            return Err(Fault::new(FaultCode::TimedOut, "the turn goes on"));
        }
        let events = match self.closing.run_until_cancelled(record.poll(poll.from, wait)).await {
            Some(events) => events?,
            None => record.poll(poll.from, Duration::ZERO).await?,
        };
        if events.outcome.code() == Some(FaultCode::RunnerLost) {
            self.config.clean_up_after_runner(&poll.id).await;
        }
        Ok(events)
    }

    pub(super) fn answer_turn(&self, params: RunnerAnswer) -> Result<(), Fault> {
        let RunnerAnswer { id, approval_number, answer } = params;
        self.record(&id)?.send(&TurnControl::Answer { approval_number, answer })
    }

    pub(super) fn steer_turn(&self, params: RunnerSteer) -> Result<(), Fault> {
        let RunnerSteer { id, message_id, text } = params;
        let record = self.record(&id)?;
        if crate::protocol::deferred::is_deferred_run(&id) && record.marker().is_err() {
            let message = "not steered: the deferred run has not started";
            return Err(Fault::new(FaultCode::BadRequest, message));
        }
        record.require_here()?;
        record.send(&TurnControl::Steer { id: message_id, text })
    }

    pub(super) async fn withdraw_turn(&self, params: RunnerWithdraw) -> Result<(), Fault> {
        let record = self.record(&params.id)?;
        on_disk(move || record.withdraw(&params.to)).await
    }

    pub(super) async fn seal_turn(&self, target: RunnerTarget) -> Result<Outcome, Fault> {
        let ending = Fault::new(FaultCode::NotStarted, "the prompt never reached the host");
        seal(self.record(&target.id)?, ending).await
    }

    pub(super) async fn cancel_turn(&self, target: RunnerTarget) -> Result<(), Fault> {
        let record = self.record(&target.id)?;
        let ending = Fault::new(FaultCode::Canceled, "canceled before it started");
        record.keep_here()?;
        let outcome = seal(record.clone(), ending).await?;
        if outcome.status.is_live() { record.cancel() } else { Ok(()) }
    }

    pub(super) async fn prune_turn(&self, target: RunnerTarget) -> Result<(), Fault> {
        let record = self.record(&target.id)?;
        self.seal_turn(target).await?;
        let marker = record.marker()?;
        on_disk(move || record.prune()).await?;
        if let Some(start) = &marker.start {
            WorkspaceSlots::new(&self.config.home, &marker, start).forget_job();
        }
        Ok(())
    }

    pub(super) fn record(&self, id: &RecordId) -> Result<TurnRecord, Fault> {
        self.config.home.runners().get(id)
    }
}

impl ToyboxConfig {
    pub(super) fn list_turns(&self) -> Result<RunnerListing, Fault> {
        let summarize = |record: &TurnRecord| {
            let marker = record.marker()?;
            // A withdrawn turn's task is listed by the host to which it has moved.
            let ours = !record.is_withdrawn()
                && record.is_of_this_machine(&marker)
                && marker.launch.cwd.as_deref() == Some(self.workspace());
            let summary = |RunnerStart { spec, origin, .. }| {
                Some(RunnerSummary { origin: origin?, spec, created_at: marker.created_at })
            };
            Ok(marker.start.filter(|_| ours).and_then(summary))
        };
        let mut listing =
            RunnerListing { now: Some(jiff::Timestamp::now()), ..RunnerListing::default() };
        for record in self.home.runners().all()? {
            match summarize(&record) {
                Ok(summary) => listing.turns.extend(summary),
                Err(fault) => listing.unreadable.push(fault),
            }
        }
        listing.turns.sort_by_key(|summary| summary.created_at);
        Ok(listing)
    }

    pub(super) fn detach(&self, record: &TurnRecord, lock: File) -> Result<(), Fault> {
        self.detach_as(&["run", record.id()], record, lock)
    }

    /// The process gets the lock as its stdin, so that it is never free while the work can still run.
    pub(super) fn detach_as(
        &self,
        args: &[&str],
        record: &TurnRecord,
        lock: File,
    ) -> Result<(), Fault> {
        let stdin = lock.try_clone().map_err(|error| Fault::storage(&self.program, error));
        // Without this file the turn still runs, and a crash leaves no reason.
        let stderr = record.create_stderr().map_or_else(|_| Stdio::null(), Stdio::from);
        let started = stdin.and_then(|stdin| self.spawn(args, stdin.into(), stderr));
        started.inspect_err(|fault| {
            RecordWriter::new(record.clone(), lock).finish(Outcome::unsent(fault.clone()))
        })
    }

    /// Starts a subcommand of `toybox` that outlives this process.
    pub(super) fn spawn(&self, args: &[&str], stdin: Stdio, stderr: Stdio) -> Result<(), Fault> {
        clear_turn_mark();
        let child = tokio::process::Command::new(&self.program)
            .arg("toybox")
            .args(args)
            // A task's variables are for its turns, and not for a timer, which serves other work too.
            .envs(self.launch.env.iter().filter(|_| args.starts_with(&["run"])))
            // This toybox may run inside a turn, whose cleanup must not kill the new process.
            .env_remove(TURN_VARIABLE)
            .current_dir("/")
            .stdin(stdin)
            .stdout(Stdio::null())
            .stderr(stderr)
            .spawn();
        child.map(drop).map_err(|error| {
            let message = format!("cannot run {}: {error}", self.program.display());
            Fault::new(FaultCode::StartFailed, message)
        })
    }
}

/// Writes a tombstone with `ending` if there is no such turn, and returns the turn's outcome.
async fn seal(record: TurnRecord, ending: Fault) -> Result<Outcome, Fault> {
    on_disk(move || record.write_tombstone(ending.into()).and_then(|()| record.outcome())).await
}
