//! The `toybox` commands, which are this program's entry points on a host.

use std::os::fd::AsFd;
use std::path::PathBuf;

use tokio::io::{stdin, stdout};

use super::{CommandContext, CommandExit, CommandResult, environment, output, usage_error};
use crate::protocol::{Fault, LaunchSettings, PROTOCOL, RecordId};
use crate::toybox::{self, AccountHome, ToyboxConfig};

/// The built-in toybox, as it runs on a host
#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  codex-fleet toybox serve --cwd ~/repo")]
pub enum ToyboxCommand {
    /// Serve codex-toys' toybox protocol on stdin and stdout
    #[command(after_help = "Example:\n  codex-fleet toybox serve --cwd ~/repo")]
    Serve,
    /// Run one turn; stdin is the lock of its record
    #[command(hide = true)]
    Run { id: RecordId },
    /// Start the workspace's deferred turns as they fall due
    #[command(hide = true)]
    Wait,
    /// Print the protocol and the version
    #[command(hide = true)]
    About,
    /// Print how many turns are alive, and how many deferred ones wait
    #[command(hide = true)]
    Live,
}

impl ToyboxCommand {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        let home = AccountHome(context.home.clone());
        match self {
            Self::Serve => toybox::serve(config(context, home)?, stdin(), stdout()).await?,
            Self::Run { id } => {
                let lock = std::io::stdin().as_fd().try_clone_to_owned();
                let lock = lock.map_err(|error| Fault::storage("stdin".as_ref(), error))?;
                toybox::runner::run(&home, &id, lock.into(), forwarded_agent().as_deref()).await?;
            }
            Self::Wait => toybox::wait(config(context, home)?).await?,
            Self::About => {
                output::write_stdout(format!("{PROTOCOL} {}\n", env!("CARGO_PKG_VERSION")))
            }
            Self::Live => {
                let program = context.own_program()?;
                let config =
                    ToyboxConfig { launch: LaunchSettings::default(), home, program, agent: None };
                // Count waiting turns first, or one that starts between the counts is missed.
                let waiting = toybox::waiting_intents(&config)?;
                output::write_stdout(format!("{} {waiting}\n", toybox::live_turns(&config.home)?));
            }
        }
        Ok(CommandExit::Ok)
    }
}

fn config(context: &CommandContext, home: AccountHome) -> CommandResult<ToyboxConfig> {
    let flags = context.global.host_settings();
    let environment = environment::local_settings()?;
    let cwd = flags.cwd.unwrap_or_else(|| ".".to_owned());
    let workspace = std::fs::canonicalize(&cwd)
        .map_err(|error| usage_error(format!("cannot enter {cwd}: {error}")))?;
    let codex_command = flags.codex_command.or(environment.codex_command);
    let launch = LaunchSettings {
        cwd: Some(workspace.to_string_lossy().into_owned()),
        codex_command: Some(codex_command.unwrap_or_else(|| "codex".to_owned())),
        codex_args: flags.codex_args.or(environment.codex_args).unwrap_or_default(),
        ..LaunchSettings::default()
    };
    Ok(ToyboxConfig { launch, home, program: context.own_program()?, agent: forwarded_agent() })
}

/// Outside an SSH session, the agent is this machine's own, and a turn needs no link to its socket.
fn forwarded_agent() -> Option<PathBuf> {
    environment::variable("SSH_CONNECTION")?;
    environment::variable("SSH_AUTH_SOCK").map(PathBuf::from)
}
