//! What can be learned of a turn, and cleared up after it, once nobody holds it.

use serde_json::Value;

use super::transcript::Transcript;
use super::workspace_steps::TurnWorkspace;
use super::{checks, threads};
use crate::protocol::{Code, Fault, Outcome, TurnResult, TurnSpec};
use crate::session::{Folder, Script, Site, turn_mark};

/// Ends the processes whose environment has `$1`, and fails if any is left. Without `/proc` there is
/// no telling, and it exits 3.
const SWEEP: &str = r#"[ -r /proc/self/environ ] || exit 3
for pause in 0 0.05 0.2 1; do
  sleep $pause
  pids=$(grep -lsF -- "$1" /proc/[0-9]*/environ | cut -d/ -f3)
  [ -n "$pids" ] || exit 0
  kill -s KILL $pids
done 2>/dev/null
exit 1"#;

/// Ends every process that a turn left, and says whether none can remain.
pub async fn sweep(site: &Site, id: &str) -> Result<bool, Fault> {
    let script = format!("set -- {}\n{SWEEP}", turn_mark(id));
    Ok(site.run(Script::raw_shell(script).in_folder(Folder::Any)).await?.code == 0)
}

/// Reads from Codex's own record how a turn ended whose connection was lost.
pub async fn recover(site: &Site, spec: &TurnSpec, known: TurnResult) -> Outcome {
    let mut result = TurnResult { request: None, ..known };
    let mut transcript = Transcript::default();
    let mut workspace = TurnWorkspace::resume(spec, &result);
    let ending = match read(site, spec, &mut result, &mut transcript, &mut workspace).await {
        Ok(verdict) => verdict,
        Err(fault) => Err(with_hint(fault)),
    };
    checks::conclude(spec, result, &transcript, &workspace, ending)
}

/// A fault after which the turn's end is not known.
pub(super) fn with_hint(fault: Fault) -> Fault {
    let code = if fault.code == Code::StopUnconfirmed { fault.code } else { Code::LinkLost };
    Fault { code, ..fault }.hint("`codex-fleet job wait` asks the host what became of the turn")
}

/// The verdict on the turn, if it can be known.
async fn read(
    site: &Site,
    spec: &TurnSpec,
    result: &mut TurnResult,
    transcript: &mut Transcript,
    workspace: &mut TurnWorkspace<'_>,
) -> Result<Result<(), Fault>, Fault> {
    let died = || {
        Fault::new(Code::TurnLost, "the turn died with its connection")
            .hint("finished edits stay; a `job reply` goes on in the same thread")
    };
    // A turn that is alive reads as interrupted too, so its process is looked for first.
    let alive = match result.pid {
        Some(pid) => is_alive(site, pid, &spec.id).await?,
        None => false,
    };
    let turn = match result.thread_id {
        Some(_) => find_turn(site, spec, result).await?,
        None => None,
    };
    let ended =
        turn.as_ref().is_some_and(|it| it["status"] == "completed" || it["status"] == "failed");
    if alive && !ended {
        return Err(Fault::new(Code::LinkLost, "the turn is still running, out of our reach"));
    }
    if let Some(turn) = &turn {
        result.turn_id = turn["id"].as_str().map(str::to_owned);
        transcript.replay(turn, result);
    }
    sweep(site, &spec.id).await?;
    result.pid = None;
    workspace.finish(site, result).await?;
    transcript.changed_files = workspace.has_changed();
    Ok(if ended { transcript.verdict() } else { Err(died()) })
}

async fn is_alive(site: &Site, pid: u32, id: &str) -> Result<bool, Fault> {
    let script = format!(
        "if [ -r /proc/self/environ ]; then grep -qsF {} /proc/{pid}/environ; else kill -0 {pid}; fi",
        turn_mark(id)
    );
    Ok(site.run(Script::raw_shell(script).in_folder(Folder::Any)).await?.code == 0)
}

async fn find_turn(
    site: &Site,
    spec: &TurnSpec,
    known: &TurnResult,
) -> Result<Option<Value>, Fault> {
    let id = known.thread_id.as_deref().unwrap_or_default();
    let mut thread = threads::read(&site.session().await?, id).await?;
    let Some(Value::Array(turns)) = thread.get_mut("turns").map(Value::take) else {
        return Err(Fault::new(Code::BadReply, "Codex gave the thread without its turns"));
    };
    let has_prompt = |turn: &Value| turn["items"][0]["content"][0]["text"] == *spec.prompt;
    match (&known.turn_id, spec.thread.may_have_earlier_turns()) {
        (Some(id), _) => Ok(turns.into_iter().find(|turn| turn["id"] == **id)),
        (None, false) => Ok(turns.into_iter().next()),
        (None, true) if !turns.iter().any(has_prompt) => Ok(None),
        (None, true) => Err(Fault::new(
            Code::LinkLost,
            "the thread has this prompt, but we cannot tell whether from this turn or an earlier one",
        )),
    }
}
