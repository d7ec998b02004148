//! Creates and reads the threads that Codex stores on a host, outside any running turn of ours.

use serde::Deserialize;
use serde_json::Value;

use super::calls::{
    AppServerCall, CodexThread, NameThread, ReadThread, ResumeThread, StartThread, ThreadSettings,
    call,
};
use super::messages::{self, CodexNotification, CodexTurn, ThreadItem, TurnStatus};
use super::tracker::TurnTracker;
use super::turn_files;
use crate::protocol::delegation::{Delegation, DelegationStatus, TurnSummary};
use crate::protocol::rpc::RpcMessage;
use crate::protocol::{Fault, FaultCode, Outcome, Status, TurnResult, TurnSpec};
use crate::session::{HostConnection, LaunchFolder, RpcSession};

/// The notifications that [`StoredTurn::rebuild`] needs, since a stored thread lacks what they say.
pub const UNSTORED_NOTIFICATIONS: [&str; 3] = ["error", "warning", "account/rateLimits/updated"];

/// A turn as Codex has stored it.
pub struct StoredTurn {
    pub tracker: TurnTracker,
    /// Whether the turn completed or failed. An interrupted turn may not have ended, since Codex
    /// gives that status to another process's live turn too.
    pub has_ended: bool,
}

impl StoredTurn {
    fn new(turn: CodexTurn, rollout: Option<String>, cwd: Option<String>) -> Self {
        let has_ended = matches!(turn.status, TurnStatus::Completed | TurnStatus::Failed);
        Self { tracker: TurnTracker::replay(turn, rollout, cwd), has_ended }
    }

    /// Rebuilds a turn that another client ran, from its copy of the thread and the notifications
    /// that it received. Either may be missing. `None` if they do not show how the turn ended.
    pub fn rebuild(thread: &Value, turn_id: &str, notifications: Vec<RpcMessage>) -> Option<Self> {
        let thread = CodexThread::deserialize(thread).unwrap_or_default();
        let parse = |message: RpcMessage| messages::parse(&message.method?, message.params).ok()?;
        let notifications: Vec<_> = notifications.into_iter().filter_map(parse).collect();
        let failure = notifications.iter().rev().find_map(|notification| match notification {
            CodexNotification::Error { error, will_retry: false } => Some(CodexTurn {
                status: TurnStatus::Failed,
                error: Some(error.clone()),
                ..CodexTurn::default()
            }),
            _ => None,
        });
        let turn = thread.turns.into_iter().find(|turn| turn.id == turn_id).or(failure)?;
        let mut stored = Self::new(turn, thread.path, thread.cwd);
        notifications.into_iter().for_each(|sent| drop(stored.tracker.receive(sent)));
        stored.has_ended.then_some(stored)
    }

    /// The turn's outcome, as far as it can be told without a snapshot of the files.
    pub async fn judge(mut self, host: &HostConnection) -> Result<Outcome, Fault> {
        turn_files::find_failed_edits(host, &mut self.tracker, None, None).await?;
        let mut result = TurnResult::default();
        self.tracker.report(&mut result);
        let fault = self.tracker.verdict().and(self.tracker.edits.check(None)).err();
        Ok(fault.map_or(Status::Ok.into(), Outcome::from).with_result(result))
    }
}

/// Creates a thread in `folder` that any app-server can resume, and returns its id. The Codex that
/// this starts gets the mark of the record `record_id`, so that it is killed with that turn.
pub async fn create(
    connection: &HostConnection,
    record_id: &str,
    folder: &LaunchFolder,
    name: &str,
) -> Result<String, Fault> {
    let connection = connection.for_turn(record_id);
    let session = connection.open_session(folder).await?;
    let start = StartThread { settings: ThreadSettings::default(), ephemeral: false };
    let thread_id = call(&session, start).await?.thread.id;
    // Codex stores a thread only once it has a name or a prompt.
    call(&session, NameThread { thread_id: thread_id.clone(), name: name.to_owned() }).await?;
    session.close();
    connection.wait_for_exits().await;
    Ok(thread_id)
}

/// The folder in which a stored thread works. It fails if Codex has no such thread.
pub async fn folder_of(session: &RpcSession, id: &str) -> Result<Option<String>, Fault> {
    let params = ReadThread { thread_id: id.to_owned(), include_turns: false };
    Ok(call(session, params).await?.thread.cwd)
}

/// Finds the turn that `spec` started. `known` has the thread's id, and perhaps the turn's. Returns
/// `None` if the thread never got the prompt.
pub async fn find_turn(
    session: &RpcSession,
    spec: &TurnSpec,
    known: &TurnResult,
) -> Result<Option<StoredTurn>, Fault> {
    let thread = read(session, known.thread_id.as_deref().unwrap_or_default()).await?;
    let has_prompt = |turn: &CodexTurn| match turn.items.first() {
        Some(ThreadItem::UserMessage { content }) => {
            content.first().is_some_and(|part| part.text.as_deref() == Some(&spec.prompt))
        }
        _ => false,
    };
    let mut turns = thread.turns.into_iter();
    let turn = match &known.turn_id {
        Some(id) => turns.find(|turn| turn.id == *id),
        None if !spec.thread.may_have_earlier_turns() => turns.next(),
        // The thread has earlier turns. If none has this prompt, then the prompt never arrived.
        None if !turns.any(|turn| has_prompt(&turn)) => None,
        None => {
            let message = "the thread has this prompt, but we cannot tell whether from this turn or an earlier one";
            return Err(Fault::new(FaultCode::LinkLost, message));
        }
    };
    Ok(turn.map(|turn| StoredTurn::new(turn, thread.path, thread.cwd)))
}

/// A delegation's turns, each with its last message. Codex reports another process's live turn as
/// interrupted, and this function corrects that to `inProgress`.
pub async fn turns(
    connection: &HostConnection,
    session: &RpcSession,
    delegation: &Delegation,
) -> Result<Vec<TurnSummary>, Fault> {
    let Some(id) = delegation.thread() else { return Ok(Vec::new()) };
    let thread = read(session, id).await?;
    let (mut turns, is_unfinished) = list(&thread.turns, delegation);
    if let Some(path) = thread.path.filter(|_| is_unfinished) {
        if turn_files::is_open(connection, &path).await? {
            turns.last_mut().expect("a turn is unfinished").status = "inProgress".to_owned();
        } else {
            // The turn may have completed since the thread was read.
            turns = list(&read(session, id).await?.turns, delegation).0;
        }
    }
    Ok(turns)
}

/// The method and params that resume a thread as it was, for a toybox to which we have no session.
pub fn resume_call(id: &str) -> serde_json::Value {
    let settings = ThreadSettings::default();
    let params = ResumeThread { thread_id: id.to_owned(), settings, exclude_turns: true };
    serde_json::json!({"method": ResumeThread::METHOD, "params": params})
}

/// Reads a thread with its turns. A thread that Codex has not stored yet has no turns.
async fn read(session: &RpcSession, id: &str) -> Result<CodexThread, Fault> {
    let is_unwritten = |fault: &Fault| {
        ["not loaded", "no rollout", "is empty"].iter().any(|words| fault.message.contains(words))
    };
    match call(session, ReadThread { thread_id: id.to_owned(), include_turns: true }).await {
        Err(fault) if is_unwritten(&fault) => Ok(CodexThread::default()),
        reply => Ok(reply?.thread),
    }
}

/// Returns the turns, and whether the last has no stored end. The last can be a turn that Codex has
/// accepted and not stored yet.
fn list(stored: &[CodexTurn], delegation: &Delegation) -> (Vec<TurnSummary>, bool) {
    let mut turns: Vec<_> = stored.iter().map(summarize).collect();
    let awaited =
        delegation.last_turn_id.clone().filter(|_| delegation.status == DelegationStatus::Active);
    if awaited.is_some() && turns.iter().all(|turn| turn.id != awaited) {
        // Until its Codex is found alive, it is listed as Codex would list it: as interrupted.
        turns.push(TurnSummary { id: awaited, ..TurnSummary::never_started() });
        return (turns, true);
    }
    let is_unfinished =
        |turn: &CodexTurn| turn.status == TurnStatus::Interrupted && turn.completed_at.is_none();
    (turns, stored.last().is_some_and(is_unfinished))
}

fn summarize(turn: &CodexTurn) -> TurnSummary {
    let mut result = TurnResult::default();
    TurnTracker::replay(turn.clone(), None, None).report(&mut result);
    let status = serde_json::json!(turn.status).as_str().unwrap_or_default().to_owned();
    TurnSummary { id: result.turn_id, status, answer: result.final_message }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_turn_that_is_not_stored_yet_is_not_confused_with_the_previous_one() {
        let stored =
            [CodexTurn { id: "old".into(), status: TurnStatus::Completed, ..CodexTurn::default() }];
        for (last, status, latest) in [
            ("new", DelegationStatus::Active, ("new", true)),
            ("old", DelegationStatus::Active, ("old", false)),
            ("new", DelegationStatus::Failed, ("old", false)),
        ] {
            let delegation =
                Delegation { last_turn_id: Some(last.into()), status, ..Default::default() };
            let (turns, is_unfinished) = list(&stored, &delegation);
            assert_eq!((turns.last().unwrap().id.as_deref().unwrap(), is_unfinished), latest);
        }
    }
}
