//! Supervised turns: on a host without runners, the command runs the turn over its own connection
//! and keeps the record on this machine.
//!
//! If the user chose the request id, a claim file on the host keeps two controllers from both sending
//! the turn. Its first line is the turn's fingerprint. A second line, added later, names the thread.

use tracing::Instrument;

use super::{ActiveTask, CommandRole};
use crate::fleet::CALL_TIMEOUT;
use crate::fleet::job::FollowUntil;
use crate::journal::TaskEvent;
use crate::protocol::{
    ApprovalHandling, Fault, FaultCode, LaunchSettings, Outcome, STATE_PATH, Status, TurnResult,
    TurnSpec,
};
use crate::session::{LaunchFolder, ShellScript, minify_shell};
use crate::text::quote_all;
use crate::turn::{
    self, NoticeSubject, Notifier, RecordDurability, RecordMarker, RecordStore, RecordWriter,
    TurnRecord,
};

pub(super) fn record(task: &ActiveTask) -> Result<TurnRecord, Fault> {
    let folder = task.command.journal.folder().join("supervised");
    RecordStore::new(folder, RecordDurability::Cached).get(task.id())
}

pub(super) fn is_running(record: &TurnRecord) -> bool {
    record.outcome().is_ok_and(|outcome| outcome.status.is_live())
}

/// Runs the turn in the background, unless another controller has claimed it.
pub(super) async fn start(task: &mut ActiveTask) -> Result<(), Fault> {
    let mut spec = task.spec()?;
    let claimed = if task.command.job.repeatable { claim(task, &spec).await } else { Ok(None) };
    if claimed.as_ref().is_err_and(|fault| fault.code == FaultCode::StateUnwritable) {
        // No claim was made, so the next try must use the same id, as another controller would.
        task.turn.apply(TaskEvent::Withdrawn { is_id_spent: false });
    }
    if let Some(known) = claimed? {
        let fault = Fault::new(FaultCode::LinkLost, "another controller has started this turn");
        task.update(TaskEvent::Inferred(Outcome::failed(fault, known))).await;
        return Ok(());
    }
    // This command would exit at an approval, and the turn cannot outlive it.
    if task.command.until == FollowUntil::Input {
        spec.limits.approval_handling = ApprovalHandling::Decline;
    }
    let record = record(task)?;
    record.remove()?;
    let is_locked = || Fault::new(FaultCode::Internal, "two commands hold one turn");
    let lock =
        record.create(RecordMarker::new(None, LaunchSettings::default()))?.ok_or_else(is_locked)?;
    let mut writer = RecordWriter::new(record, lock);
    task.role = CommandRole::Supervisor(writer.record().clone());
    let connection = task.context.connection.clone();
    let subject = NoticeSubject {
        job: Some(task.command.job.id.clone()),
        title: Some(task.command.job.title.clone()),
        host: Some(task.turn.plan.host.to_string()),
        task: task.turn.plan.task.clone(),
    };
    let running = async move {
        let mut notifier = Notifier::new(&connection, &spec, subject);
        let record = writer.record().clone();
        let outcome =
            notifier.during(&record, Box::pin(turn::run(&connection, &spec, &mut writer))).await;
        let outcome = Box::pin(notifier.announce_end(&writer, outcome)).await;
        writer.finish(outcome);
    };
    tokio::spawn(running.in_current_span());
    Ok(())
}

/// Cancels the turn through its record, or ends its processes if no command runs it any more.
pub(super) async fn cancel(task: &ActiveTask, record: &TurnRecord) -> Result<bool, Fault> {
    if is_running(record) {
        record.cancel().map(|()| true)
    } else if task.turn.outcome.status == Status::Unknown {
        turn::kill_processes(&task.context.connection, task.id()).await.map(|_| true)
    } else {
        Ok(false)
    }
}

/// Asks Codex what became of a turn that no command runs. `recorded` is what its record last had.
pub(super) async fn recover(
    task: &mut ActiveTask,
    recorded: Option<TurnResult>,
) -> Result<(), Fault> {
    tracing::debug!("no command supervises the turn, so Codex is asked how it ended");
    let known =
        recorded.filter(|known| known.thread_id.is_some()).unwrap_or_else(|| task.turn.result());
    let spec = task.spec()?;
    let recovering = Box::pin(turn::recover(&task.context.connection, &spec, known));
    let outcome = crate::clock::timeout(CALL_TIMEOUT.unwrap_or_default(), recovering)
        .await
        .map_err(|_| Fault::new(FaultCode::LinkLost, "the host did not say how the turn ended"))?;
    task.update(TaskEvent::Inferred(outcome)).await;
    Ok(())
}

/// Claims the turn. If another controller has claimed it, returns what the claim says of the turn.
async fn claim(task: &ActiveTask, spec: &TurnSpec) -> Result<Option<TurnResult>, Fault> {
    let fingerprint = spec.fingerprint();
    let text = run_claim_function(task, "take_claim", &fingerprint).await?;
    let mut lines = text.lines();
    match (lines.next(), lines.next()) {
        (None, _) => Ok(None),
        (Some("runner"), _) => Err(Fault::other_toybox()),
        (_, Some(theirs)) if theirs != fingerprint => Err(Fault::request_conflict()),
        _ => {
            let known = lines.next().and_then(|line| serde_json::from_str(line).ok());
            let message =
                "another controller has claimed this turn, and has left no thread to read";
            let hint = "ask the machine that started it, with `job wait` there";
            let no_thread = || Fault::new(FaultCode::RequestConflict, message).hint(hint);
            known.map(Some).ok_or_else(no_thread)
        }
    }
}

/// Adds the thread to this command's claim, so that other controllers can read the answer. If that
/// fails, the claim still keeps them from sending the prompt.
pub(super) async fn add_thread_to_claim(task: &ActiveTask) {
    if matches!(task.role, CommandRole::Supervisor(_)) && task.command.job.repeatable {
        let mut ids = task.turn.result();
        ids.final_message = None;
        ids.output = None;
        ids.approval = None;
        ids.verify = None;
        let line = serde_json::to_string(&ids).expect("a result has only text keys");
        let _ = run_claim_function(task, "append_to_claim", &line).await;
    }
}

async fn run_claim_function(
    task: &ActiveTask,
    function: &str,
    argument: &str,
) -> Result<String, Fault> {
    let functions = minify_shell(include_str!("claim.sh"));
    let call = quote_all([function, argument]);
    let text = format!("set -- {}\n{functions}{call}", quote_all([STATE_PATH, task.id()]));
    let script = ShellScript::raw_shell(text).in_folder(LaunchFolder::Any);
    let output = task.context.connection.run(script).await?;
    let failure = "cannot claim the request on the host";
    Ok(output.checked(FaultCode::StateUnwritable, failure)?.text().into_owned())
}
