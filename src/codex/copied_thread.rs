//! The calls for a thread whose file was copied into Codex's home from elsewhere.

use serde::Serialize;
use serde::de::IgnoredAny;

use super::calls::{AppServerCall, DeleteThread, ThreadSettings, call};
use super::opening::{resume, with_configured_defaults};
use crate::protocol::{Fault, FaultCode};
use crate::session::RpcSession;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ForkAtTurn<'a> {
    thread_id: &'a str,
    last_turn_id: &'a str,
    ephemeral: bool,
    exclude_turns: bool,
}

impl AppServerCall for ForkAtTurn<'_> {
    const METHOD: &'static str = "thread/fork";
    type Reply = IgnoredAny;
}

/// Resumes the thread without a prompt, which makes Codex read its file, and returns warnings. With
/// `cwd`, the thread moves to that folder and takes this host's sandbox. Without it, the file stays as
/// it is.
pub async fn reopen_thread(
    session: &RpcSession,
    id: &str,
    cwd: Option<&str>,
    has_ancestors: bool,
) -> Result<Vec<String>, Fault> {
    let settings = ThreadSettings { cwd: cwd.map(str::to_owned), ..ThreadSettings::default() };
    let settings = async {
        match cwd {
            Some(_) => with_configured_defaults(session, settings).await,
            None => Ok(settings),
        }
    };
    let mut warnings = Vec::new();
    resume(session, id, settings, &mut warnings).await?;
    if has_ancestors {
        index_ancestors(session, id).await?;
    }
    Ok(warnings)
}

/// Makes Codex read the files of the thread's ancestors, or it would show none of their turns. It reads
/// them to look for the turn at which to fork, so it is asked for a turn that does not exist.
async fn index_ancestors(session: &RpcSession, id: &str) -> Result<(), Fault> {
    let fork =
        ForkAtTurn { thread_id: id, last_turn_id: "none", ephemeral: true, exclude_turns: true };
    match call(session, fork).await {
        Err(fault) if fault.code == FaultCode::CallFailed => Ok(()),
        reply => reply.map(drop),
    }
}

/// Codex also deletes the threads of its sub-agents. It refuses if a fork rests on the thread.
pub async fn delete_thread(session: &RpcSession, id: &str) -> Result<(), Fault> {
    call(session, DeleteThread { thread_id: id.to_owned() }).await.map(drop)
}
