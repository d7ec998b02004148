//! A runner: a detached process that waits for a slot, runs a record's turn and stores the outcome.
//! If it dies, whoever finds that out kills its turn's processes and has its last notice sent.

use std::collections::BTreeSet;
use std::fs::File;
use std::process::Stdio;
use std::time::Duration;

use jiff::Timestamp;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::agent_link::AgentLink;
use super::slots::WorkspaceSlots;
use super::spare::SpareTurn;
use super::{AccountHome, ToyboxConfig, delegations, reaper};
use crate::protocol::{
    Fault, FaultCode, Outcome, RecordId, Status, TurnEvent, TurnPhase, TurnResult, TurnSpec,
};
use crate::session::HostConnection;
use crate::turn::{NoticeSubject, Notifier, RecordWriter, SpareAgent, kill_processes};

/// How long the work after a turn waits. Until then the result is on its way, and other turns of the
/// job may need this machine's cores.
const AFTERWORK_DELAY: Duration = Duration::from_millis(250);

/// Runs the turn of the record `id`, whose `lock` the toybox has handed over. The process must do
/// nothing else, since all its children are killed at the end.
pub async fn run(config: &ToyboxConfig, id: &RecordId, lock: File) -> Result<(), Fault> {
    as_runner(Box::pin(run_record(config, id, lock, None))).await
}

/// As [`run`], for the turn that comes after the turn `after`. `claim` is the claim of the spare's place.
pub async fn run_as_spare(
    config: ToyboxConfig,
    after: &RecordId,
    claim: File,
) -> Result<(), Fault> {
    let wait_and_run = async {
        let Some(SpareTurn { turn, lock, spare }) = config.wait_as_spare(after, &claim).await
        else {
            reaper::kill_descendants();
            return Ok(());
        };
        run_record(&ToyboxConfig { agent: turn.agent, ..config }, &turn.id, lock, spare).await
    };
    as_runner(Box::pin(wait_and_run)).await
}

async fn as_runner<T>(work: impl Future<Output = T>) -> T {
    // This fails only if the process leads a process group already, which detaches it well enough.
    let _ = rustix::process::setsid();
    tokio::select! {
        biased;
        never = reaper::adopt_orphans() => match never {},
        output = work => output,
    }
}

async fn run_record(
    config: &ToyboxConfig,
    id: &RecordId,
    lock: File,
    spare: Option<SpareAgent>,
) -> Result<(), Fault> {
    let home = &config.home;
    let mut writer = RecordWriter::new(home.runners().get(id)?, lock);
    let record = writer.record().clone();
    if let Ok(file) = record.create_runner_log() {
        log_to(file);
    }
    let link = AgentLink::of_turn(home, &record.process_mark());
    let linked_agent = config.agent.as_ref().and_then(|socket| link.create(socket));
    // A spare's Codex knows only the link.
    let spare = spare.filter(|_| linked_agent.is_some() == config.agent.is_some());
    let agent = linked_agent.or_else(|| Some(config.agent.as_ref()?.to_str()?.to_owned()));
    let running = run_with_notices(home, &mut writer, agent, spare.as_ref());
    let outcome = Box::pin(running).await.unwrap_or_else(Outcome::unsent);
    link.remove();

    // The claim comes before the result, so that whoever has the result can drop the next spare.
    let has_codex_worked = outcome.result.as_ref().is_some_and(|result| result.thread_id.is_some());
    let claim = has_codex_worked.then(|| config.claim_spare(&record)).flatten();
    writer.finish_when_there_is_room(outcome).await;
    delegations::store_outcome(home, &record).await;
    if claim.is_some() || spare.is_some() {
        tokio::time::sleep(AFTERWORK_DELAY).await;
        end_spare(spare.as_ref()).await;
    }
    if let Some(claim) = claim {
        config.start_spare(&record, claim);
    }
    Ok(())
}

/// Ends a spare's Codex that the turn has left running, with whatever that has started.
async fn end_spare(spare: Option<&SpareAgent>) {
    if let Some(spare) = spare.filter(|spare| spare.codex.is_running()) {
        spare.end().await;
        reaper::kill_descendants();
    }
}

/// A runner always logs, since nobody can ask for a log once the turn has gone wrong.
fn log_to(file: File) {
    let log = tracing_subscriber::fmt::layer().with_ansi(false).log_internal_errors(false);
    let filter = Targets::new().with_target("codex_fleet", tracing::Level::DEBUG);
    // This fails only if `-v` has set up a log on stderr already.
    let _ = tracing_subscriber::registry().with(log.with_writer(file)).with(filter).try_init();
}

/// Returns an error only if the record cannot be read.
async fn run_with_notices(
    home: &AccountHome,
    writer: &mut RecordWriter,
    agent: Option<String>,
    spare: Option<&SpareAgent>,
) -> Result<Outcome, Fault> {
    let record = writer.record().clone();
    let marker = record.marker()?;
    let start = record.start()?;
    let job = start.origin.as_ref().map(|origin| &*origin.job);
    tracing::debug!(job, start.slots, "waiting for a slot");
    let slots = WorkspaceSlots::new(home, &marker, &start);
    let mut launch = marker.launch;
    launch.env.extend(agent.map(|path| ("SSH_AUTH_SOCK".to_owned(), path)));
    let connection = HostConnection::on_this_machine(launch);
    let subject = start.origin.map(NoticeSubject::from).unwrap_or_default();
    let mut notifier = Notifier::new(&connection, &start.spec, subject);
    let has_notices = start.spec.notify.is_some();
    let running = run_in_slot(home, writer, &slots, &connection, start.spec, spare);
    let outcome = notifier.during(&record, Box::pin(running)).await.unwrap_or_else(Outcome::unsent);
    if has_notices {
        // What the last notice starts must not be killed along with Codex.
        end_spare(spare).await;
    }
    // The task of a withdrawn turn has not ended, but goes on at another host.
    if record.is_withdrawn() {
        return Ok(outcome);
    }
    Ok(notifier.announce_end(writer, outcome).await)
}

/// Returns an error only if the turn has not begun.
async fn run_in_slot(
    home: &AccountHome,
    writer: &mut RecordWriter,
    slots: &WorkspaceSlots,
    connection: &HostConnection,
    spec: TurnSpec,
    spare: Option<&SpareAgent>,
) -> Result<Outcome, Fault> {
    writer.event(&TurnEvent::Phase { phase: TurnPhase::Queued });
    let canceled = writer.inbox().canceled();
    let explain = |reason: &str| {
        let warnings = vec![format!("the turn waits: {reason}")];
        // If the write fails, the turn still waits, with no reason shown.
        let _ = writer.write_status(Status::Queued, &TurnResult { warnings, ..Default::default() });
    };
    let slot = tokio::select! {
        biased;
        () = canceled => Err(Fault::new(FaultCode::Canceled, "canceled while it waited for a slot")),
        slot = slots.take(explain) => slot,
    };
    if let Some(moved) = writer.record().keep_here()? {
        return Ok(moved);
    }
    let _slot = slot?;
    let started_at = Timestamp::now();
    let outcome = delegations::run(home, connection, spec, writer, spare).await?;
    if !spare.is_some_and(|spare| spare.codex.is_running()) {
        reaper::kill_descendants();
    }
    slots.record_outcome(&outcome, started_at);
    Ok(outcome)
}

impl ToyboxConfig {
    /// Does what the dead runner of `id` would have done last. It is safe to repeat.
    pub(super) async fn clean_up_after_runner(&self, id: &RecordId) {
        let Ok(record) = self.home.runners().get(id) else { return };
        let mark = record.process_mark();
        AgentLink::of_turn(&self.home, &mark).remove();
        let host = HostConnection::on_this_machine(self.launch.clone());
        // A notice has the turn's id as its mark even if the turn ran on a spare.
        for mark in BTreeSet::from([id, &mark]) {
            let _ = kill_processes(&host, mark).await;
        }
        let command = record.marker().ok().and_then(|marker| marker.start?.spec.notify);
        if command.is_some_and(|command| !command.is_empty())
            && record.claim_notice_of_loss().unwrap_or(false)
        {
            // The command may be slow, and the caller is about to report the loss.
            let _ = self.spawn(&["notify", record.id()], Stdio::null(), Stdio::null());
        }
    }
}

/// Sends the last notice of the turn `id`, whose runner has died.
pub async fn announce_loss(home: &AccountHome, id: &RecordId) -> Result<(), Fault> {
    // As in `run`, a failure leaves the process detached well enough.
    let _ = rustix::process::setsid();
    let record = home.runners().get(id)?;
    let start = record.start()?;
    // Whatever has the turn's own mark is killed each time that the loss is found.
    let spec = TurnSpec { id: format!("notice-{id}").into(), ..start.spec };
    let connection = HostConnection::on_this_machine(record.marker()?.launch);
    let subject = start.origin.map(NoticeSubject::from).unwrap_or_default();
    Notifier::new(&connection, &spec, subject).announce_loss(&record.outcome()?).await;
    Ok(())
}
