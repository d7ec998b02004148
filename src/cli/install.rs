//! `install` and `uninstall`: copy this program to the hosts as their toybox, or remove it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::output::{Show, Shown};
use super::{Context, Error, Exit};
use crate::fleet::{CALL_TIMEOUT, Visit};
use crate::ops::install::{Action, Binary, InstallResult, install, uninstall};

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
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        context.require_chosen_hosts()?;
        let candidates = Binary::candidates(self.binary.as_deref(), &context.own_program()?);
        let candidates = Arc::new(candidates.map_err(|fault| Error::usage(fault.message))?);
        let copy = |work_context: Visit| {
            let candidates = candidates.clone();
            async move { install(&work_context.site, &candidates).await }
        };
        let action = "install the built-in toybox";
        context.run_on_each_host(action, INSTALL_TIMEOUT, Show::each_result(describe), copy).await
    }
}

impl UninstallArgs {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        context.require_chosen_hosts()?;
        let remove = async |work_context: Visit| uninstall(&work_context.site).await;
        let action = "uninstall the built-in toybox";
        context.run_on_each_host(action, CALL_TIMEOUT, Show::each_result(describe), remove).await
    }
}

fn describe(InstallResult { action, path, .. }: &InstallResult) -> Shown {
    Shown::body(match action {
        Action::Installed => format!("installed {path}"),
        Action::Updated => format!("updated {path}"),
        Action::Current => "current already".to_owned(),
        Action::Removed => format!("removed {path}"),
        Action::Absent => "not installed".to_owned(),
    })
}
