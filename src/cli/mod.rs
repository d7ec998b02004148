//! The command line. Only this module prints, prompts, reads the environment or picks an exit code.

mod call;
mod completions;
mod context;
mod deferred;
mod delegate;
mod error;
mod exec;
mod fetch;
mod global;
mod hosts;
mod input;
mod install;
mod job;
mod line;
mod manual;
mod mcp;
mod output;
mod overlap;
mod preflight;
mod proxy;
mod signals;
mod stdin;
mod toybox;
mod turn;
mod usage;

use clap::{CommandFactory, Parser, Subcommand};

use self::context::Context;
use self::error::{Error, Exit};
use self::global::Global;

/// Run OpenAI's Codex on many hosts over SSH, and get every result back
#[derive(Parser)]
#[command(name = "codex-fleet", version, max_term_width = 100)]
#[command(after_help = "Examples:
  codex-fleet turn run \"Summarize the last commit\" --wait
  codex-fleet --ssh 'devbox[1-3]' --cwd '~/repo' preflight
  codex-fleet -i fleet.toml -H 'gpu,!gpu03' turn run \"Fix the failing test\" --worktree")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    global: Global,
}

#[derive(Subcommand)]
enum Command {
    Hosts(hosts::Args),
    Preflight(preflight::Args),
    #[command(subcommand, hide = true)]
    Remote(preflight::Remote),
    Fetch(fetch::Args),
    Install(install::Args),
    Uninstall(install::Uninstall),
    Exec(exec::Args),
    #[command(subcommand)]
    Turn(turn::Command),
    #[command(subcommand)]
    Job(job::Command),
    Delegate(delegate::Args),
    Deferred(deferred::Args),
    App(call::App),
    Workspace(call::Workspace),
    #[command(subcommand)]
    Functions(call::Functions),
    #[command(subcommand)]
    Automation(call::Automation),
    Overlap(overlap::Args),
    Usage(usage::Args),
    #[command(subcommand, alias = "runtime")]
    Toybox(toybox::Command),
    #[command(subcommand)]
    Mcp(mcp::Command),
    #[command(subcommand)]
    Proxy(proxy::Command),
    Completions(completions::Args),
    #[command(hide = true)]
    Manual(manual::Args),
}

pub fn main() -> ! {
    clap_complete::CompleteEnv::with_factory(Cli::command).var(completions::VARIABLE).complete();
    let Cli { command, global } = line::parse();
    // What stays on a host must stay small. A controller has use for its cores.
    let mut runtime = match command {
        Command::Toybox(_) => tokio::runtime::Builder::new_current_thread(),
        _ => tokio::runtime::Builder::new_multi_thread(),
    };
    let runtime = runtime.enable_all().build().expect("the system lets us start threads");
    let is_server = matches!(command, Command::Mcp(_) | Command::Toybox(_));
    let mut context = Context::new(global, is_server);
    if matches!(&command, Command::Hosts(hosts) if hosts.takes_whole_inventory())
        && context.global.unused_inventory(&context.home).is_some()
    {
        context.global.pattern = Some("all".to_owned());
    }
    let exit =
        runtime.block_on(command.run(&context)).unwrap_or_else(|error| error.report(&context));
    let exit = output::conclude(exit);
    // Returning would wait for threads that are reading stdin or waiting on a lock.
    context.screen.leave(context.signals.shutdown_exit.get().copied().unwrap_or(exit))
}

impl Command {
    async fn run(self, context: &Context) -> Result<Exit, Error> {
        match self {
            Self::Hosts(args) => args.run(context).await,
            Self::Preflight(args) | Self::Remote(preflight::Remote::Preflight(args)) => {
                args.run(context).await
            }
            Self::Fetch(args) => args.run(context).await,
            Self::Install(args) => args.run(context).await,
            Self::Uninstall(args) => args.run(context).await,
            Self::Exec(args) => args.run(context).await,
            Self::Turn(command) => command.run(context).await,
            Self::Job(command) => command.run(context).await,
            Self::Delegate(args) => args.run(context).await,
            Self::Deferred(args) => args.run(context).await,
            Self::App(args) => args.run(context).await,
            Self::Workspace(args) => args.run(context).await,
            Self::Functions(command) => command.run(context).await,
            Self::Automation(command) => command.run(context).await,
            Self::Overlap(args) => args.run(context).await,
            Self::Usage(args) => args.run(context).await,
            Self::Toybox(command) => command.run(context).await,
            Self::Mcp(command) => command.run(context).await,
            Self::Proxy(command) => command.run(context).await,
            Self::Completions(args) => args.run(),
            Self::Manual(args) => args.run(),
        }
    }
}
