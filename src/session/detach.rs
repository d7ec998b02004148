//! Finds out by trial whether a detached process outlives the `connect` command that started it. It
//! does not in a Slurm step that cgroups track, or under `docker run`, and nothing on the host says so.

use super::connection::HostConnection;
use super::launch::{LaunchFolder, minify_shell};
use super::script::ShellScript;
use crate::protocol::{Fault, FaultCode};
use crate::transport::HostRoute;

/// Fails with `unsupported` if a runner on this host would die with the `connect` command that started
/// it. The first call on a connection runs that command twice.
pub async fn require_detach(connection: &HostConnection) -> Result<(), Fault> {
    if !matches!(connection.route(), HostRoute::Command(_))
        || *connection.can_detach().get_or_try_init(|| try_detaching(connection)).await?
    {
        return Ok(());
    }
    let message = "a turn here cannot outlive this command: a detached process was gone once the \
                   `connect` command had ended";
    let hint = "run turns with --wait; a deferred run or a schedule cannot start here by itself";
    Err(Fault::new(FaultCode::Unsupported, message).hint(hint))
}

async fn try_detaching(connection: &HostConnection) -> Result<bool, Fault> {
    let name = format!("codex-fleet-probe-{:016x}", fastrand::u64(..));
    let run = async |step: &str, number: u64| {
        let text = format!("{}{step} {name} {number}", minify_shell(include_str!("detach.sh")));
        let script = ShellScript::raw_shell(text).in_folder(LaunchFolder::Any);
        // No work has been sent, so a lost link leaves nothing unknown.
        connection.run(script).await.map_err(|fault| match fault.code {
            FaultCode::LinkLost => Fault { code: FaultCode::ConnectFailed, ..fault },
            _ => fault,
        })
    };
    // The process must last until the second command has started, and no longer if that never comes.
    let started = run("start", 2 * connection.options().connect_timeout.as_secs() + 30).await?;
    let Ok(pid) = started.text().trim().parse() else { return Ok(false) };
    Ok(run("finish", pid).await?.code == 0)
}
