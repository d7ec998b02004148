//! `install` and `uninstall`: copy this program to the hosts as their toybox, or remove it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::output::{EntryText, ResultPresentation};
use super::{CommandContext, CommandResult, usage_error};
use crate::fleet::{CALL_TIMEOUT, WorkContext};
use crate::ops::install::{InstallAction, InstallResult, ProgramBuild, install, uninstall};

/// Long, because all hosts download through the controller's one uplink.
const INSTALL_TIMEOUT: Option<Duration> = Some(Duration::from_secs(30 * 60));

/// Copy this program to the hosts as their toybox, so that turns outlive the connection; needs no root
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet -i fleet.toml install")]
pub struct InstallArgs {
    /// The build to copy, for hosts of another platform [default: this program, or a codex-fleet-TARGET file beside it]
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
}

/// Remove the built-in toybox from the hosts, unless a turn still needs it
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet -i fleet.toml -H devbox uninstall")]
pub struct UninstallArgs {}

impl InstallArgs {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        context.require_chosen_hosts()?;
        let candidates = ProgramBuild::candidates(self.binary.as_deref(), &context.own_program()?);
        let candidates = Arc::new(candidates.map_err(|fault| usage_error(fault.message))?);
        let copy = |work_context: WorkContext| {
            let candidates = candidates.clone();
            async move { install(&work_context.connection, &candidates).await }
        };
        let show = ResultPresentation::each_result(describe);
        context.run_on_each_host("install the built-in toybox", INSTALL_TIMEOUT, show, copy).await
    }
}

impl UninstallArgs {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        context.require_chosen_hosts()?;
        let remove = async |work_context: WorkContext| uninstall(&work_context.connection).await;
        let show = ResultPresentation::each_result(describe);
        context.run_on_each_host("uninstall the built-in toybox", CALL_TIMEOUT, show, remove).await
    }
}

fn describe(InstallResult { action, path, .. }: &InstallResult) -> EntryText {
    EntryText::stdout(match action {
        InstallAction::Installed => format!("installed {path}"),
        InstallAction::Updated => format!("updated {path}"),
        InstallAction::Current => "current already".to_owned(),
        InstallAction::Removed => format!("removed {path}"),
        InstallAction::Absent => "not installed".to_owned(),
    })
}
