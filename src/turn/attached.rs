//! Lets a person work in a task's thread through Codex's terminal UI. The checkout is locked and watched
//! as for a turn, so what is done there counts among the task's changes.

use clap::ValueEnum;
use tokio_util::sync::CancellationToken;

use super::kill_processes;
use super::workspace_steps::{CheckoutAccess, TurnWorkspace};
use crate::codex::resume_command;
use crate::protocol::{
    Fault, FaultCode, Outcome, SandboxMode, Status, ThreadSpec, TurnOptions, TurnResult, TurnSpec,
    WorkspaceSpec,
};
use crate::session::{HostConnection, LaunchFolder, UserTerminal};

/// `ended` is a turn of the task, and `known` is its result. The outcome has the task's changes
/// afterwards, and is returned with whether this session may have added to them.
pub async fn attach(
    host: &HostConnection,
    ended: &TurnSpec,
    known: &TurnResult,
    terminal: UserTerminal,
    cancel: &CancellationToken,
) -> Result<(Outcome, bool), Fault> {
    let (Some(thread_id), Some(cwd)) = (&known.thread_id, &known.cwd) else {
        return Err(Fault::new(FaultCode::NotStarted, "the task has no thread to open"));
    };
    let checkout_id = ended.workspace.checkout_id.clone();
    let spec = TurnSpec {
        id: format!("attached-{:016x}", fastrand::u64(..)).into(),
        workspace: WorkspaceSpec { checkout_id, ..WorkspaceSpec::default() },
        thread: ThreadSpec::Resume { id: thread_id.clone() },
        ..TurnSpec::default()
    };
    let connection = host.for_turn(&spec.id);
    let folder = LaunchFolder::Path(cwd.clone());
    let mut workspace = TurnWorkspace::new(host, connection.clone(), &spec);
    let mut result = TurnResult { cwd: Some(cwd.clone()), ..TurnResult::default() };
    let command = resume_command(host.launch(), thread_id, &options_in_force(ended, known));
    let session = async {
        // The user can approve an edit in any sandbox.
        workspace.begin(None, folder.clone(), CheckoutAccess::Write).await?;
        workspace.record_beginning(&mut result)?;
        match terminal.run(&connection, folder, &command).await? {
            0 => Ok(()),
            code => {
                Err(Fault::new(FaultCode::TurnFailed, format!("Codex exited with status {code}")))
            }
        }
    };
    let ending = cancel.run_until_cancelled(Box::pin(session)).await;
    let interrupted = || Err(workspace.explain(Fault::new(FaultCode::Canceled, "interrupted")));
    let ending = ending.unwrap_or_else(interrupted);
    kill_processes(host, &spec.id).await?;
    workspace.finish(&mut result).await?;
    let may_have_changed = result.changes.is_some() && workspace.has_changed() != Some(false);
    let outcome = ending.map_or_else(Outcome::from, |()| Status::Ok.into());
    Ok((outcome.with_result(result), may_have_changed))
}

/// The turn's options, with the sandbox or the permission profile that Codex gave it.
fn options_in_force(spec: &TurnSpec, known: &TurnResult) -> TurnOptions {
    let sandbox = known.sandbox.as_deref().filter(|_| known.permissions.is_none());
    TurnOptions {
        sandbox: sandbox.and_then(|name| SandboxMode::from_str(name, false).ok()),
        permissions: known.permissions.clone(),
        ..spec.options.clone()
    }
}
