//! The `toybox` commands, which are this program's entry points on a host.

use std::os::fd::AsFd;
use std::path::PathBuf;

use tokio::io::{AsyncReadExt, stdin, stdout};

use super::connections::close_inherited_descriptors;
use super::{CommandContext, CommandExit, CommandResult, environment, output, usage_error};
use crate::protocol::{Fault, LaunchSettings, PROTOCOL, RecordId};
use crate::toybox::{self, AccountHome, TimerEnvironment, ToyboxConfig, WaitingWork};

/// The built-in toybox, as it runs on a host
#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  codex-fleet toybox serve --cwd ~/repo")]
pub enum ToyboxCommand {
    /// Serve codex-toys' toybox protocol on stdin and stdout
    #[command(after_help = "Example:\n  codex-fleet toybox serve --cwd ~/repo")]
    Serve {
        /// A file with lines to serve before those of stdin
        #[arg(long, hide = true)]
        first_call: Option<PathBuf>,
    },
    /// Run one turn; stdin is the lock of its record
    #[command(hide = true)]
    Run { id: RecordId },
    /// Start Codex and wait for the workspace's next turn; stdin is the claim of the spare's place
    #[command(hide = true)]
    Spare { after: RecordId },
    /// Send the last notice of a turn whose runner has died
    #[command(hide = true)]
    Notify { id: RecordId },
    /// Run one intent that is not a turn; stdin is the lock of its record
    #[command(hide = true)]
    Attempt { name: String },
    /// Start the timer of each workspace that has schedules or pending intents, as after a reboot
    #[command(after_help = "Example:\n  codex-fleet toybox wake")]
    Wake,
    /// Start the workspace's deferred turns as they fall due
    #[command(hide = true)]
    Wait,
    /// Print the protocol and the version
    #[command(hide = true)]
    About,
    /// Print how many turns are alive, how many deferred ones wait, and how many schedules exist
    #[command(hide = true)]
    Live,
}

impl ToyboxCommand {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        let home = AccountHome(context.home.clone());
        match self {
            Self::Serve { first_call } => {
                let mut first_lines = Vec::new();
                if let Some(path) = first_call {
                    first_lines =
                        std::fs::read(&path).map_err(|error| Fault::storage(&path, error))?;
                    close_inherited_descriptors();
                }
                let input = std::io::Cursor::new(first_lines).chain(stdin());
                toybox::serve(config(context, home)?, input, stdout()).await?;
            }
            Self::Run { id } => {
                toybox::runner::run(&account_config(context, home)?, &id, stdin_file()?).await?;
            }
            Self::Spare { after } => {
                let config = account_config(context, home)?;
                toybox::runner::run_as_spare(config, &after, stdin_file()?).await?;
            }
            Self::Notify { id } => toybox::runner::announce_loss(&home, &id).await?,
            Self::Attempt { name } => {
                toybox::run_attempt(config(context, home)?, &name, stdin_file()?).await?;
            }
            Self::Wake => {
                let faults = toybox::wake_all(&config(context, home)?).await?;
                faults.iter().for_each(|fault| output::print_error(fault, &context.hint_context()));
                if !faults.is_empty() {
                    return Ok(CommandExit::Failed);
                }
            }
            Self::Wait => {
                let environment = TimerEnvironment::new(environment::variables().collect());
                toybox::wait(config(context, home)?, environment).await?;
            }
            Self::About => {
                output::write_stdout(format!("{PROTOCOL} {}\n", env!("CARGO_PKG_VERSION")))
            }
            Self::Live => {
                let config = account_config(context, home)?;
                // Count waiting turns first, or one that starts between the counts is missed.
                let WaitingWork { intents, schedules } = toybox::waiting_work(&config)?;
                let live = toybox::live_turns(&config.home)?;
                // Release 0.1.0 takes any third number as a reason not to uninstall.
                output::write_stdout(match schedules {
                    0 => format!("{live} {intents}\n"),
                    _ => format!("{live} {intents} {schedules}\n"),
                });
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
    Ok(ToyboxConfig { launch, ..account_config(context, home)? })
}

/// For a command that has no workspace of its own.
fn account_config(context: &CommandContext, home: AccountHome) -> CommandResult<ToyboxConfig> {
    Ok(ToyboxConfig {
        launch: LaunchSettings::default(),
        home,
        program: context.own_program()?,
        agent: forwarded_agent(),
        variable: environment::variable,
    })
}

fn stdin_file() -> CommandResult<std::fs::File> {
    let file = std::io::stdin().as_fd().try_clone_to_owned();
    file.map(Into::into).map_err(|error| Fault::storage("stdin".as_ref(), error))
}

/// Outside an SSH session, the agent is this machine's own, and a turn needs no link to its socket.
fn forwarded_agent() -> Option<PathBuf> {
    environment::variable("SSH_CONNECTION")?;
    environment::variable("SSH_AUTH_SOCK").map(PathBuf::from)
}
