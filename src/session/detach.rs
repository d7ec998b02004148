//! Finds out by trial whether a detached process outlives the `connect` command that started it. It
//! does not in a Slurm step that cgroups track, or under `docker run`, and nothing on the host says so.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use super::connection::HostConnection;
use super::launch::{LaunchFolder, minify_shell};
use super::script::ShellScript;
use crate::protocol::{Fault, FaultCode, digest};
use crate::transport::HostRoute;

/// For how long a trial that succeeded is believed. One that failed is always repeated.
const TRIAL_LIFETIME: Duration = Duration::from_secs(24 * 60 * 60);

/// Like [`try_detach`], but believes a recent trial of the same `connect` command.
pub async fn require_detach(connection: &HostConnection) -> Result<(), Fault> {
    let tried = success_file(connection).and_then(|file| file.metadata().ok()?.modified().ok());
    match tried.and_then(|time| time.elapsed().ok()) {
        Some(age) if age < TRIAL_LIFETIME => Ok(()),
        _ => try_detach(connection).await,
    }
}

/// Fails with `unsupported` if a runner on this host would die with the `connect` command that started
/// it. The first call on a connection runs that command twice.
pub async fn try_detach(connection: &HostConnection) -> Result<(), Fault> {
    if !matches!(connection.route(), HostRoute::Command(_)) {
        return Ok(());
    }
    let survives = *connection.can_detach().get_or_try_init(|| run_trial(connection)).await?;
    if let Some(file) = success_file(connection) {
        // If this cannot be written, the next command only repeats the trial.
        let _ = match (survives, file.parent()) {
            (true, Some(folder)) => {
                fs::create_dir_all(folder).and_then(|()| fs::write(&file, "\n"))
            }
            _ => fs::remove_file(&file),
        };
    }
    if survives {
        return Ok(());
    }
    let message = "a turn here cannot outlive this command: a detached process was gone once the \
                   `connect` command had ended";
    let hint = "run turns with --wait; a deferred run or a schedule cannot start here by itself";
    Err(Fault::new(FaultCode::Unsupported, message).hint(hint))
}

/// The file on this machine whose time is that of the last successful trial.
fn success_file(connection: &HostConnection) -> Option<PathBuf> {
    let HostRoute::Command(words) = connection.route() else { return None };
    let name = digest(&Vec::from_iter(words.iter().map(String::as_str)));
    Some(connection.options().cache_folder.as_ref()?.join("detach-trials").join(name))
}

async fn run_trial(connection: &HostConnection) -> Result<bool, Fault> {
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
