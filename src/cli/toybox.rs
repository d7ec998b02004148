//! The `toybox` commands, which are this program's entry points on a host.

use std::os::fd::AsFd;
use std::path::PathBuf;

use super::{Context, Error, Exit, environment, output};
use crate::protocol::{Fault, Launch, PROTOCOL};
use crate::toybox::{self, Home, ToyboxConfig};

/// The built-in toybox, as it runs on a host
#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  codex-fleet toybox serve --cwd ~/repo")]
pub enum Command {
    /// Serve codex-toys' toybox protocol on stdin and stdout
    #[command(after_help = "Example:\n  codex-fleet toybox serve --cwd ~/repo")]
    Serve,
    /// Run one turn; stdin is the lock of its record
    #[command(hide = true)]
    Run { id: String },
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

impl Command {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        let home = Home(context.home.clone());
        match self {
            Self::Serve => {
                toybox::serve(config(context, home)?, tokio::io::stdin(), tokio::io::stdout())
                    .await?
            }
            Self::Run { id } => {
                let lock = std::io::stdin().as_fd().try_clone_to_owned();
                let lock = lock.map_err(|error| Fault::storage("stdin".as_ref(), error))?;
                toybox::runner::run(&home, &id, lock.into(), agent_of_connection().as_deref())
                    .await?;
            }
            Self::Wait => toybox::wait(config(context, home)?).await?,
            Self::About => output::out(format!("{PROTOCOL} {}\n", env!("CARGO_PKG_VERSION"))),
            Self::Live => {
                let program = context.own_program()?;
                let config = ToyboxConfig { launch: Launch::default(), home, program, agent: None };
                // Count waiting turns first, or one that starts between the counts is missed.
                let waiting = toybox::waiting_intents(&config)?;
                output::out(format!("{} {waiting}\n", toybox::live_turns(&config.home)?));
            }
        }
        Ok(Exit::Ok)
    }
}

fn config(context: &Context, home: Home) -> Result<ToyboxConfig, Error> {
    let flags = context.global.flags();
    let environment = environment::local_environment()?;
    let cwd = flags.cwd.unwrap_or_else(|| ".".to_owned());
    let workspace = std::fs::canonicalize(&cwd)
        .map_err(|error| Error::usage(format!("cannot enter {cwd}: {error}")))?;
    let codex_command = flags.codex_command.or(environment.codex_command);
    let launch = Launch {
        cwd: Some(workspace.to_string_lossy().into_owned()),
        codex_command: Some(codex_command.unwrap_or_else(|| "codex".to_owned())),
        codex_args: flags.codex_args.or(environment.codex_args).unwrap_or_default(),
        ..Launch::default()
    };
    Ok(ToyboxConfig { launch, home, program: context.own_program()?, agent: agent_of_connection() })
}

/// The forwarded agent's socket. Outside an SSH session, the agent is this machine's own, and a
/// turn needs no link to it.
fn agent_of_connection() -> Option<PathBuf> {
    environment::variable("SSH_CONNECTION")
        .and(environment::variable("SSH_AUTH_SOCK"))
        .map(PathBuf::from)
}
