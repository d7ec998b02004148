//! Handles a turn whose runner or connection is gone: kills its remaining processes, and rebuilds its
//! outcome from the thread that Codex stored.

use super::verdict;
use super::workspace_steps::TurnWorkspace;
use crate::codex::threads::{self, StoredTurn};
use crate::codex::turn_files::find_failed_edits;
use crate::protocol::{Fault, FaultCode, Outcome, RecordId, TurnResult, TurnSpec, hint};
use crate::session::{
    HostConnection, LaunchFolder, ShellScript, TURN_VARIABLE, mark_functions, minify_shell,
    turn_mark,
};

/// The mark that sets the processes of Codex and the agent apart from the turn's other ones.
pub(super) fn agent_mark(id: &RecordId) -> RecordId {
    format!("{id}.agent").into()
}

/// Kills every process that a turn left, and returns whether it is certain that none remains.
pub async fn kill_processes(connection: &HostConnection, id: &RecordId) -> Result<bool, Fault> {
    let marks = [id, &agent_mark(id)].map(|id| turn_mark(id)).join(" ");
    let body = minify_shell(include_str!("kill_processes.sh"));
    let script = format!("set -- {marks}\n{}{body}", mark_functions());
    succeeds(connection, script).await
}

/// Rebuilds the outcome of a turn whose connection was lost, from the thread that Codex stored.
pub async fn recover(connection: &HostConnection, spec: &TurnSpec, known: TurnResult) -> Outcome {
    let mut result = TurnResult { approval: None, waiting_until: None, ..known };
    // It is the last round that decides how the turn ended.
    let last_round = result.rounds.iter().rev().find_map(|round| round.turn_id.clone());
    result.turn_id = last_round.or(result.turn_id);
    let has_failed = result.verify.as_ref().is_some_and(|verify| verify.exit_code != 0);
    if has_failed && result.repair_count() < spec.checks.repair_rounds {
        result.warn("no more repairs were tried, since the turn lost its connection");
    }
    let mut workspace = TurnWorkspace::resume(connection, spec, &result);
    let read = read_stored_turn(connection, spec, &mut result, &mut workspace).await;
    let ending = match &read {
        Ok(turn) => verdict_of_stored(turn.as_ref(), &result),
        Err(fault) => Err(as_unknown_end(fault.clone())),
    };
    let tracker = read.ok().flatten().map(|turn| turn.tracker);
    verdict::conclude(spec, result, &workspace, tracker.as_ref(), workspace.has_changed(), ending)
}

/// Gives `fault` a code with the status `unknown`, and a hint on how to learn the turn's end.
pub(super) fn as_unknown_end(fault: Fault) -> Fault {
    let code =
        if fault.code == FaultCode::StopUnconfirmed { fault.code } else { FaultCode::LinkLost };
    Fault { code, ..fault }.hint(hint![JobWait, " asks the host what became of the turn"])
}

/// The turn as Codex has stored it, once it is known to be over. `None` if Codex never got it.
async fn read_stored_turn(
    connection: &HostConnection,
    spec: &TurnSpec,
    result: &mut TurnResult,
    workspace: &mut TurnWorkspace<'_>,
) -> Result<Option<StoredTurn>, Fault> {
    // Codex reports a live turn as interrupted too, so look for its process first.
    let is_alive = match result.pid {
        Some(pid) => is_alive(connection, pid, &spec.id).await?,
        None => false,
    };
    let mut turn = match result.thread_id {
        Some(_) => threads::find_turn(&connection.shared_session().await?, spec, result).await?,
        None => None,
    };
    tracing::debug!(is_alive, is_stored = turn.is_some(), "looked for a lost turn");
    if is_alive && !turn.as_ref().is_some_and(|turn| turn.has_ended) {
        return Err(Fault::new(FaultCode::LinkLost, "the turn is still running, out of our reach"));
    }
    kill_processes(connection, &spec.id).await?;
    result.pid = None;
    workspace.finish(result).await?;
    if let Some(turn) = &mut turn {
        find_failed_edits(connection, &mut turn.tracker, None, workspace.has_changed()).await?;
        turn.tracker.report(result);
    }
    Ok(turn)
}

fn verdict_of_stored(turn: Option<&StoredTurn>, result: &TurnResult) -> Result<(), Fault> {
    let hint = match turn {
        Some(_) => hint!["finished edits stay; ", JobReply, " continues the same thread"],
        None => {
            hint!["the host has no thread with this prompt; ", JobRerun, " runs the task again"]
        }
    };
    let message = match turn.filter(|turn| turn.has_ended) {
        None => "the turn died with its connection",
        Some(turn) if result.sub_agents == 0 && result.goal.is_none() => {
            return turn.tracker.verdict();
        }
        Some(turn) => {
            turn.tracker.verdict()?;
            "Codex answered, but the link was lost before its sub-agents or its goal were seen to end"
        }
    };
    Err(Fault::new(FaultCode::TurnLost, message).hint(hint))
}

async fn is_alive(connection: &HostConnection, pid: u32, id: &RecordId) -> Result<bool, Fault> {
    let script = format!(
        "if [ -r /proc/self/environ ]; then grep -qsF {TURN_VARIABLE}={} /proc/{pid}/environ; else kill -0 {pid}; fi",
        turn_mark(id)
    );
    succeeds(connection, script).await
}

async fn succeeds(connection: &HostConnection, script: String) -> Result<bool, Fault> {
    let script = ShellScript::raw_shell(script).in_folder(LaunchFolder::Any).at_once();
    Ok(connection.run(script).await?.code == 0)
}
