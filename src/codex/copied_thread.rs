//! The calls for a thread whose file was copied into Codex's home from elsewhere.

use super::calls::{DeleteThread, ThreadSettings, call};
use super::opening::{resume, with_configured_defaults};
use crate::protocol::Fault;
use crate::session::RpcSession;

/// Resumes the thread without a prompt, which makes Codex read its file, and returns warnings. With
/// `cwd`, the thread moves to that folder and takes this host's sandbox. Without it, the file stays as
/// it is.
pub async fn reopen_thread(
    session: &RpcSession,
    id: &str,
    cwd: Option<&str>,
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
    Ok(warnings)
}

/// Codex also deletes the threads of its sub-agents. It refuses if a fork rests on the thread.
pub async fn delete_thread(session: &RpcSession, id: &str) -> Result<(), Fault> {
    call(session, DeleteThread { thread_id: id.to_owned() }).await.map(drop)
}
