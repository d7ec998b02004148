//! `install` and `uninstall`: copy this program to the hosts as their toybox, or remove it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::install_codex::{self, InstallCodexArgs};
use super::output::{EntryText, ResultPresentation};
use super::{CommandContext, CommandResult, usage_error};
use crate::fleet::{CALL_TIMEOUT, WorkContext};
use crate::ops::install::{
    InstallAction, InstallParts, InstallResult, ProgramBuild, UninstallScope, install, uninstall,
};
use crate::session::TransferMeter;

/// Long, because all hosts download through the controller's one uplink.
const INSTALL_TIMEOUT: Option<Duration> = Some(Duration::from_secs(30 * 60));

/// Copy this program to the hosts as their toybox, so that turns outlive the connection; needs no root
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  codex-fleet -i fleet.toml install\n  codex-fleet -i fleet.toml install --codex --dry-run"
)]
pub struct InstallArgs {
    /// The build to copy, for hosts of another platform [default: this program, or a codex-fleet-TARGET file beside it]
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
    #[command(flatten)]
    codex: InstallCodexArgs,
    /// Also make the hosts start their schedules and deferred runs after a reboot, by systemd, launchd or cron
    #[arg(long)]
    service: bool,
}

/// Remove the built-in toybox, and the Codex of `install --codex`, unless a turn still needs them
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet -i fleet.toml -H devbox uninstall")]
pub struct UninstallArgs {
    /// Remove only that Codex, so that the host's own is used again
    #[arg(long)]
    codex: bool,
}

impl InstallArgs {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        context.require_chosen_hosts()?;
        let candidates = ProgramBuild::candidates(self.binary.as_deref(), &context.own_program()?);
        let parts = Arc::new(InstallParts {
            builds: candidates.map_err(|fault| usage_error(fault.message))?,
            codex: self.codex.packages(context)?,
            has_service: self.service,
        });
        let codex = install_codex::action(parts.codex.as_ref());
        let service = if self.service { ", and add the service" } else { "" };
        let action = format!("install the built-in toybox{codex}{service}");
        let copy = |work_context: WorkContext| {
            let parts = parts.clone();
            async move {
                let meter = &TransferMeter::default();
                let work = install(&work_context.connection, &parts, meter);
                work_context.showing_transfer(meter, work).await
            }
        };
        let show = ResultPresentation::each_result(describe);
        // Codex for 32 hosts can take a home's uplink hours, and a copy that is cut starts again.
        let timeout = INSTALL_TIMEOUT.filter(|_| parts.codex.is_none());
        context.run_on_each_host(&action, timeout, show, copy).await
    }
}

impl UninstallArgs {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        context.require_chosen_hosts()?;
        let (scope, action) = match self.codex {
            true => (UninstallScope::Codex, "uninstall the Codex of `install --codex`"),
            false => (UninstallScope::All, "uninstall the built-in toybox and any installed Codex"),
        };
        let remove = |work_context: WorkContext| async move {
            uninstall(&work_context.connection, scope).await
        };
        let show = ResultPresentation::each_result(describe);
        context.run_on_each_host(action, CALL_TIMEOUT, show, remove).await
    }
}

fn describe(result: &InstallResult) -> EntryText {
    let InstallResult { action, path, .. } = result;
    let mut text = EntryText::stdout(match action {
        InstallAction::Installed => format!("installed {path}"),
        InstallAction::Updated => format!("updated {path}"),
        InstallAction::Current => "current already".to_owned(),
        InstallAction::Removed => format!("removed {path}"),
        InstallAction::Absent => "not installed".to_owned(),
        InstallAction::Kept => "left the toybox as it is".to_owned(),
    });
    result.codex.iter().for_each(|codex| install_codex::add_to(&mut text, codex));
    text.stdout.extend(result.service.map(|kind| format!("\n{}", kind.describe())));
    text.stdout.extend(result.removed_codex.iter().map(|path| format!("\nremoved {path}")));
    text
}
