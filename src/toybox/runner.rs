//! A runner: a detached process that waits for a slot, runs a record's turn and stores the outcome.
//! If it dies, whoever finds that out kills its turn's processes and has its last notice sent.

use std::fs::File;
use std::path::Path;
use std::process::Stdio;

use jiff::Timestamp;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::agent_link::AgentLink;
use super::slots::WorkspaceSlots;
use super::{AccountHome, ToyboxConfig, delegations, reaper};
use crate::protocol::{
    Fault, FaultCode, Outcome, RecordId, Status, TurnEvent, TurnPhase, TurnResult, TurnSpec,
};
use crate::session::HostConnection;
use crate::turn::{NoticeSubject, Notifier, RecordWriter, kill_processes};

/// Runs the turn of the record `id`, whose `lock` the toybox has handed over. The process must do
/// nothing else, since all its children are killed at the end. `agent` is the socket of the SSH agent
/// that was forwarded by the connection which started the runner.
pub async fn run(
    home: &AccountHome,
    id: &RecordId,
    lock: File,
    agent: Option<&Path>,
) -> Result<(), Fault> {
    // This fails only if the process leads a process group already, which detaches it well enough.
    let _ = rustix::process::setsid();
    let mut writer = RecordWriter::new(home.runners().get(id)?, lock);
    if let Ok(file) = writer.record().create_runner_log() {
        log_to(file);
    }
    let link = AgentLink::of_turn(home, id);
    let linked_agent = agent.and_then(|socket| link.create(socket));
    let outcome = tokio::select! {
        biased;
        never = reaper::adopt_orphans() => match never {},
        outcome = run_with_notices(home, &mut writer, linked_agent) => outcome.unwrap_or_else(Outcome::unsent),
    };
    link.remove();
    let record = writer.record().clone();
    writer.finish_when_there_is_room(outcome).await;
    delegations::store_outcome(home, &record).await;
    Ok(())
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
    let running = run_in_slot(home, writer, &slots, &connection, start.spec);
    let outcome = notifier.during(&record, running).await.unwrap_or_else(Outcome::unsent);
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
    let outcome = delegations::run(home, connection, spec, writer).await?;
    reaper::kill_descendants();
    slots.record_outcome(&outcome, started_at);
    Ok(outcome)
}

impl ToyboxConfig {
    /// Does what the dead runner of `id` would have done last. It is safe to repeat.
    pub(super) async fn clean_up_after_runner(&self, id: &RecordId) {
        AgentLink::of_turn(&self.home, id).remove();
        let _ = kill_processes(&HostConnection::on_this_machine(self.launch.clone()), id).await;
        let Ok(record) = self.home.runners().get(id) else { return };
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
