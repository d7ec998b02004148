//! `install` and `uninstall`.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::output::{Show, Shown};
use super::{Context, Error, Exit};
use crate::fleet::{CALL_TIMEOUT, Entry};
use crate::ops::install::{Action, Binary, InstallResult, install, uninstall};

/// Many hosts share one uplink.
const INSTALL_TIMEOUT: Option<Duration> = Some(Duration::from_secs(30 * 60));

/// Put this program on the hosts as their toybox, so that turns outlive the connection; needs no root
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet -i fleet.toml install")]
pub struct Args {
    /// A build for the hosts [default: this program, or a codex-fleet-TARGET file beside it]
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
}

/// Take the built-in toybox off the hosts, unless a turn still needs it
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet -i fleet.toml -H devbox uninstall")]
pub struct Uninstall {}

impl Args {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        context.require_chosen_hosts()?;
        let candidates = Binary::candidates(self.binary.as_deref(), &context.own_program()?);
        let candidates = Arc::new(candidates.map_err(|fault| Error::usage(fault.message))?);
        let op = |visit: crate::fleet::Visit| {
            let candidates = candidates.clone();
            async move { install(&visit.site, &candidates).await }
        };
        context.fan_out("install the built-in toybox", INSTALL_TIMEOUT, Show::each(words), op).await
    }
}

impl Uninstall {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        context.require_chosen_hosts()?;
        context
            .fan_out(
                "uninstall the built-in toybox",
                CALL_TIMEOUT,
                Show::each(words),
                async |visit| uninstall(&visit.site).await,
            )
            .await
    }
}

fn words(entry: &Entry<InstallResult>) -> Shown {
    let Some(InstallResult { action, path, .. }) = entry.result().cloned() else {
        return Shown::default();
    };
    Shown::body(match action {
        Action::Installed => format!("installed {path}"),
        Action::Updated => format!("updated {path}"),
        Action::Current => "current already".to_owned(),
        Action::Removed => format!("removed {path}"),
        Action::Absent => "not installed".to_owned(),
    })
}
