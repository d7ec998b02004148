//! The command line: parses the arguments, runs one command, and exits. Only this module prints,
//! prompts, reads the environment or picks an exit status. Each command has a module with its
//! arguments, whose doc comments are its help, and a `run` method taking a [`CommandContext`].

mod arguments;
mod attach;
mod call;
mod completions;
mod connections;
mod context;
mod deferred;
mod delegate;
mod environment;
mod error;
mod exec;
mod exit;
mod fetch;
mod files;
mod global;
mod help;
mod hosts;
mod input;
mod install;
mod install_codex;
mod job;
mod login;
mod manual;
mod mcp;
mod memories;
mod output;
mod overlap;
mod pack;
mod preflight;
mod proxy;
mod schedule;
mod signals;
mod source;
mod stdin;
mod tasks;
mod threads;
mod toybox;
mod turn;
mod turn_spec;
mod unattended;
mod usage;

use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::CompleteEnv;

use self::context::CommandContext;
use self::error::{CommandResult, usage_error};
use self::exit::CommandExit;
use self::global::GlobalOptions;

/// Run OpenAI's Codex on many hosts over SSH, and get every result back
#[derive(Parser)]
#[command(name = "codex-fleet", version, max_term_width = 100)]
#[command(after_help = "Examples:
  codex-fleet turn run \"Summarize the last commit\" --wait
  codex-fleet --ssh 'devbox[1-3]' --cwd '~/repo' preflight
  codex-fleet -i fleet.toml -H 'gpu,!gpu03' turn run \"Fix the failing test\" --worktree")]
struct CommandLine {
    #[command(subcommand)]
    command: TopLevelCommand,
    #[command(flatten)]
    global: GlobalOptions,
}

#[derive(Subcommand)]
#[expect(clippy::large_enum_variant, reason = "a process has one of these")]
enum TopLevelCommand {
    Hosts(hosts::HostsArgs),
    Preflight(preflight::PreflightArgs),
    #[command(subcommand, hide = true)]
    Remote(preflight::RemoteCommand),
    Fetch(fetch::FetchArgs),
    Install(install::InstallArgs),
    Uninstall(install::UninstallArgs),
    Login(login::LoginArgs),
    Disconnect(connections::DisconnectArgs),
    #[command(hide = true)]
    Helper,
    Exec(exec::ExecArgs),
    Put(files::PutArgs),
    Get(files::GetArgs),
    #[command(subcommand)]
    Turn(turn::TurnCommand),
    #[command(subcommand)]
    Job(job::JobCommand),
    Delegate(delegate::DelegateArgs),
    Deferred(deferred::DeferredArgs),
    Schedule(schedule::ScheduleArgs),
    App(call::AppArgs),
    Workspace(call::WorkspaceArgs),
    #[command(subcommand)]
    Functions(call::FunctionsCommand),
    #[command(subcommand)]
    Automation(call::AutomationCommand),
    #[command(subcommand)]
    Actions(tasks::ActionsCommand),
    #[command(subcommand)]
    Pack(pack::PackCommand),
    #[command(subcommand)]
    Memories(memories::MemoriesCommand),
    #[command(subcommand)]
    Threads(threads::ThreadsCommand),
    Overlap(overlap::OverlapArgs),
    Usage(usage::UsageArgs),
    #[command(subcommand, alias = "runtime")]
    Toybox(toybox::ToyboxCommand),
    #[command(subcommand)]
    Mcp(mcp::McpCommand),
    Dashboard(proxy::DashboardArgs),
    #[command(subcommand)]
    Proxy(proxy::ProxyCommand),
    Completions(completions::CompletionsArgs),
    #[command(hide = true)]
    Manual(manual::ManualArgs),
}

pub fn main() -> ! {
    CompleteEnv::with_factory(CommandLine::command).var(completions::VARIABLE).complete();
    let CommandLine { command, global } = arguments::parse();
    // Toyboxes and runners stay alive on the hosts, so they get one thread to save memory.
    let mut runtime = match command {
        TopLevelCommand::Toybox(_) => tokio::runtime::Builder::new_current_thread(),
        _ => tokio::runtime::Builder::new_multi_thread(),
    };
    // A thread keeps the stack that it has used, so a server lets idle ones go soon.
    runtime.thread_keep_alive(std::time::Duration::from_secs(1));
    let runtime = runtime.enable_all().build().expect("the system lets us start threads");
    output::configure(global.no_color, global.verbose);
    let is_server = matches!(command, TopLevelCommand::Mcp(_) | TopLevelCommand::Toybox(_));
    let mut context = CommandContext::new(global, is_server);
    let takes_whole_inventory = match &command {
        TopLevelCommand::Hosts(hosts) => hosts.takes_whole_inventory(),
        other => matches!(other, TopLevelCommand::Dashboard(_)),
    };
    if takes_whole_inventory && context.global.unused_inventory(&context.home).is_some() {
        context.global.pattern = Some("all".to_owned());
    }
    let report = |fault| error::report(&fault, context.global.format(), &context.hint_context());
    let exit = output::final_exit(runtime.block_on(command.run(&context)).unwrap_or_else(report));
    // Returning would wait for threads that are reading stdin or waiting on a lock.
    context.screen.exit(context.shutdown.exit.get().copied().unwrap_or(exit))
}

impl TopLevelCommand {
    async fn run(self, context: &CommandContext) -> CommandResult {
        match self {
            Self::Hosts(args) => args.run(context).await,
            Self::Preflight(args) => args.run(context).await,
            Self::Remote(preflight::RemoteCommand::Preflight(args)) => args.run(context).await,
            Self::Fetch(args) => args.run(context).await,
            Self::Install(args) => args.run(context).await,
            Self::Uninstall(args) => args.run(context).await,
            Self::Login(args) => args.run(context).await,
            Self::Disconnect(args) => args.run(context).await,
            Self::Helper => connections::run_helper(context).await,
            Self::Exec(args) => args.run(context).await,
            Self::Put(args) => args.run(context).await,
            Self::Get(args) => args.run(context).await,
            Self::Turn(command) => command.run(context).await,
            Self::Job(command) => command.run(context).await,
            Self::Delegate(args) => args.run(context).await,
            Self::Deferred(args) => args.run(context).await,
            Self::Schedule(args) => args.run(context).await,
            Self::App(args) => args.run(context).await,
            Self::Workspace(args) => args.run(context).await,
            Self::Functions(command) => command.run(context).await,
            Self::Automation(command) => command.run(context).await,
            Self::Actions(command) => command.run(context).await,
            Self::Pack(command) => command.run(context).await,
            Self::Memories(command) => command.run(context).await,
            Self::Threads(command) => command.run(context).await,
            Self::Overlap(args) => args.run(context).await,
            Self::Usage(args) => args.run(context).await,
            Self::Toybox(command) => command.run(context).await,
            Self::Mcp(command) => command.run(context).await,
            Self::Dashboard(args) => args.run(context).await,
            Self::Proxy(command) => command.run(context).await,
            Self::Completions(args) => args.run(),
            Self::Manual(args) => args.run(),
        }
    }
}
