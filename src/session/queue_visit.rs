//! Asks a deferred queue's own folder which queue it is, and through which host a command first came to it.
//! The built-in toybox does this for its client. For any other, the controller does.

use super::{HostConnection, STATE_FUNCTIONS, ShellScript, minify_shell};
use crate::protocol::Fault;
use crate::protocol::deferred::{QueueIdentity, QueueVisit};
use crate::text::quote_all;

/// `folder` is the queue's, relative to the workspace's `.codex`.
pub async fn visit_queue(
    connection: &HostConnection,
    folder: &str,
    visit: &QueueVisit,
) -> Result<QueueIdentity, Fault> {
    let missing = if visit.creates_folder { "make" } else { "keep" };
    let new_id = format!("queue-{:016x}", fastrand::u64(..));
    let token = visit.token.as_deref().unwrap_or_default();
    let call = quote_all(["visit_queue", missing, &new_id, token, &visit.ticket, folder]);
    let functions = minify_shell(STATE_FUNCTIONS) + &minify_shell(include_str!("queue_visit.sh"));
    let output = connection.run(ShellScript::raw_shell(functions + &call).at_once()).await?;
    let text = output.text();
    let mut lines = text.lines().map(|line| line.strip_prefix('=').map(str::to_owned));
    Ok(QueueIdentity { id: lines.next().flatten(), first: lines.next().flatten() })
}
