//! `mcp serve` runs the MCP server. `install` and `doctor` write and check its Codex settings.

use std::path::{Path, PathBuf};

use clap::Parser;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

use super::environment::{local_settings, variable};
use super::global::GlobalOptions;
use super::output::{self, OutputFormat};
use super::{CommandContext, CommandExit, CommandLine, CommandResult, usage_error};
use crate::fleet::service::FleetService;
use crate::fleet::{Fleet, ResultAudience};
use crate::inventory::fold_names;
use crate::mcp::McpOptions;
use crate::mcp::config::{CodexConfigFile, DEFAULT_TOOL_TIMEOUT, ServerLaunch, TableHealth};
use crate::protocol::Fault;
use crate::text::printable;
use crate::transport::HostRoute;
use crate::{atomic, mcp};

/// Let an agent use the fleet, over the Model Context Protocol
#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  codex-fleet -i fleet.toml -H gpu mcp install")]
pub enum McpCommand {
    /// Serve tools for the selected hosts, and no others, on stdin and stdout
    #[command(after_help = "Example:\n  codex-fleet -i fleet.toml -H gpu mcp serve")]
    Serve(AgentGrants),
    /// Add the server, with the selected hosts, to Codex's config.toml
    #[command(after_help = "Example:\n  codex-fleet -i fleet.toml -H gpu mcp install")]
    Install {
        /// Also tell agents to look for overlap before they edit, in a block of this file [default: AGENTS.md in Codex's home]
        #[arg(long, value_name = "FILE")]
        agent_rules: Option<Option<PathBuf>>,
        #[command(flatten)]
        grants: AgentGrants,
    },
    /// Say whether the server in Codex's config.toml is absent, stale, holding a raw secret, or good
    #[command(after_help = "Example:\n  codex-fleet mcp doctor")]
    Doctor,
}

#[derive(Default, clap::Args)]
pub struct AgentGrants {
    /// Let the agent call the workspaces' functions, which run outside any sandbox
    #[arg(long)]
    allow_functions: bool,
    /// Let the agent attach the unhidden files in this folder by their paths; repeatable
    #[arg(long, value_name = "DIR")]
    allow_attach: Vec<PathBuf>,
}

/// The server needs these to log in, to share our journal, and to find Codex's home for `local`.
const VARIABLES: [&str; 3] = ["SSH_AUTH_SOCK", "XDG_STATE_HOME", "CODEX_HOME"];

/// Passed on only if they are set: those of codex-toys, and of common `connect` commands.
const VARIABLES_IN_USE: [&str; 13] = [
    "CODEX_TOYS_SSH_COMMAND",
    "CODEX_TOYS_REMOTE_CWD",
    "CODEX_TOYS_REMOTE_PATH_PREPEND",
    "CODEX_TOYS_TOYBOX_COMMAND",
    "CODEX_TOYS_REMOTE_CODEX_COMMAND",
    "CODEX_TOYS_REMOTE_CODEX_ARGS",
    "CODEX_TOYS_CODEX_COMMAND",
    "CODEX_TOYS_CODEX_ARGS",
    "AWS_PROFILE",
    "DOCKER_CONTEXT",
    "DOCKER_HOST",
    "KUBECONFIG",
    "XDG_CONFIG_HOME",
];

struct AgentRules {
    file: PathBuf,
    changed: bool,
}

impl McpCommand {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        match self {
            Self::Serve(grants) => serve(context, &grants).await,
            Self::Install { agent_rules, grants } => install(context, agent_rules, &grants),
            Self::Doctor => doctor(context),
        }
    }
}

impl AgentGrants {
    fn attach_folders(&self) -> Result<Vec<PathBuf>, Fault> {
        let resolve = |folder: &PathBuf| {
            let found = folder.canonicalize().ok().filter(|path| path.is_dir());
            found.ok_or_else(|| {
                usage_error(format!("--allow-attach: no folder {}", folder.display()))
            })
        };
        self.allow_attach.iter().map(resolve).collect()
    }

    fn args_to_store(&self) -> Result<Vec<String>, Fault> {
        let folders = self.attach_folders()?.into_iter();
        let folders = folders.map(|folder| format!("--allow-attach={}", folder.display()));
        let functions = self.allow_functions.then(|| "--allow-functions".to_owned());
        Ok(functions.into_iter().chain(folders).collect())
    }
}

async fn serve(context: &CommandContext, grants: &AgentGrants) -> CommandResult {
    let config = CodexConfigFile::read(&config_path(context)).ok();
    let codex_timeout = config.and_then(|config| config.tool_timeout());
    let options = McpOptions {
        allows_functions: grants.allow_functions,
        attach_folders: grants.attach_folders()?,
        codex_timeout: codex_timeout.unwrap_or(DEFAULT_TOOL_TIMEOUT),
    };
    if context.global.dry_run {
        return context.dry_run_on_hosts(&context.hosts()?, "offer it to an agent").await;
    }
    let jobs = context.jobs(Fleet { audience: ResultAudience::Agent, ..context.fleet() })?;
    let service = FleetService::new(jobs, &context.selection()?, None)?;
    let [mut terminate, mut hangup] = [SignalKind::terminate(), SignalKind::hangup()]
        .map(|kind| signal(kind).expect("these signals can be caught"));
    let served = tokio::select! {
        served = mcp::serve(service.clone(), options, tokio::io::stdin(), tokio::io::stdout()) => served,
        () = context.interrupt.cancelled() => Ok(()),
        _ = terminate.recv() => Ok(()),
        _ = hangup.recv() => Ok(()),
    };
    service.monitor.shutdown().await;
    served?;
    Ok(if context.interrupt.is_cancelled() { CommandExit::Interrupted } else { CommandExit::Ok })
}

fn install(
    context: &CommandContext,
    agent_rules: Option<Option<PathBuf>>,
    grants: &AgentGrants,
) -> CommandResult {
    let path = config_path(context);
    let launch = server_launch(context, grants)?;
    launch.check()?;
    if !has_codex(&path) {
        let message = "Codex is not installed, so nothing was changed.";
        return Ok(print_state(context, CommandExit::Ok, "no_codex", &path, message, None));
    }
    let unwritable = |error| Fault::storage(&path, error);
    let is_dry_run = context.global.dry_run;
    let rules = agent_rules.map(|file| {
        // Codex reads the override in place of AGENTS.md.
        let preferred =
            Some(path.with_file_name("AGENTS.override.md")).filter(|file| file.exists());
        let file = file.or(preferred).unwrap_or_else(|| path.with_file_name("AGENTS.md"));
        let file = std::path::absolute(&file).map_err(|error| Fault::storage(&file, error))?;
        mcp::agent_rules::install(&file, is_dry_run).map(|changed| AgentRules { file, changed })
    });
    let rules = rules.transpose()?;
    let _lock = (!is_dry_run).then(|| atomic::lock(&path)).transpose().map_err(unwritable)?;
    let config = CodexConfigFile::read(&path)?;
    let health = config.health(&launch);
    let text = config.merged(&launch)?;
    if health != TableHealth::Good && !is_dry_run {
        atomic::replace(&path, text.as_bytes()).map_err(unwritable)?;
    }

    let (state, verb) = match (&health, is_dry_run) {
        (TableHealth::Good, _) => ("unchanged", "Kept"),
        (TableHealth::Absent, false) => ("added", "Added"),
        (TableHealth::Absent, true) => ("would_add", "Would add"),
        (_, false) => ("rewritten", "Rewrote"),
        (_, true) => ("would_rewrite", "Would rewrite"),
    };
    let hosts = fold_names(context.hosts()?.iter().map(|host| host.name.as_str()));
    let mut message = format!("{verb} the server for {hosts} in {}.", path.display());
    if let Some(AgentRules { file, changed }) = &rules {
        let verb = match (changed, is_dry_run) {
            (false, _) => "Kept",
            (true, false) => "Wrote",
            (true, true) => "Would write",
        };
        message += &format!(" {verb} the rules for agents in {}.", file.display());
    }
    let exit = print_state(context, CommandExit::Ok, state, &path, &message, rules);
    if let (TableHealth::RawSecret(keys), false) = (health, is_dry_run) {
        output::print_hint(&format!(
            "the secret in {} is no longer in the file; a variable is now passed by its name, so \
             set it where Codex starts",
            keys.join(", ")
        ));
    }
    Ok(exit)
}

fn doctor(context: &CommandContext) -> CommandResult {
    let path = config_path(context);
    let config = CodexConfigFile::read(&path)?;
    // If this command selects no hosts, accept whichever hosts the table selects.
    let stored_args = config.args().filter(|_| !context.global.chooses_hosts());
    let start_error = stored_args.as_ref().and_then(|args| start_error_of(args, &context.home));
    let launch = match stored_args {
        Some(args) => {
            ServerLaunch { command: own_command(context)?, args, variables: variables(false) }
        }
        None => {
            let stored = config.args().and_then(|args| parse_serve_args(&args));
            server_launch(context, &stored.map(|(_, grants)| grants).unwrap_or_default())?
        }
    };
    let (state, message) = match (config.health(&launch), start_error) {
        (TableHealth::Absent, _) => ("absent", "has no codex-fleet server".to_owned()),
        (TableHealth::RawSecret(keys), _) => {
            ("raw_secret", format!("holds a raw secret, in {}", keys.join(", ")))
        }
        (_, Some(why)) => ("stale", format!("has a server that cannot start: {why}")),
        (TableHealth::Stale(keys), _) => {
            ("stale", format!("is out of date in {}", keys.join(", ")))
        }
        (TableHealth::Good, None) => ("good", "has the server, and it is up to date".to_owned()),
    };
    let message = format!("{}: {} {message}", state.replace('_', " "), path.display());
    let exit = if state == "good" { CommandExit::Ok } else { CommandExit::Failed };
    print_state(context, exit, state, &path, &message, None);
    if exit != CommandExit::Ok {
        output::print_hint("run `codex-fleet mcp install`, with the hosts that Codex may use");
    }
    Ok(exit)
}

fn print_state(
    context: &CommandContext,
    exit: CommandExit,
    state: &str,
    path: &Path,
    message: &str,
    rules: Option<AgentRules>,
) -> CommandExit {
    let path = path.to_string_lossy();
    let mut document =
        json!({"ok": exit == CommandExit::Ok, "state": state, "config": path, "detail": message});
    if let Some(AgentRules { file, changed }) = rules {
        document["agentRules"] = json!({"file": file.to_string_lossy(), "changed": changed});
    }
    match context.global.format() {
        OutputFormat::Text => output::write_stdout(printable(message) + "\n"),
        OutputFormat::Json => output::print_json(&document),
        OutputFormat::Jsonl => {
            document["type"] = "end".into();
            output::print_json_line(&document)
        }
    }
    exit
}

fn start_error_of(args: &[String], home: &Path) -> Option<String> {
    let Some((global, grants)) = parse_serve_args(args) else {
        return Some("its arguments are not those of `mcp serve`".to_owned());
    };
    let of_hosts = global.selection(home).ok()?.hosts().err().map(|error| error.to_string());
    of_hosts.or_else(|| grants.attach_folders().err().map(|fault| fault.message))
}

fn parse_serve_args(args: &[String]) -> Option<(GlobalOptions, AgentGrants)> {
    let words = ["codex-fleet"].into_iter().chain(args.iter().map(String::as_str));
    let CommandLine { command, global } = CommandLine::try_parse_from(words).ok()?;
    let super::TopLevelCommand::Mcp(McpCommand::Serve(grants)) = command else { return None };
    Some((global, grants))
}

/// A command line that serves the selected hosts, whatever folder Codex starts it in.
fn server_launch(context: &CommandContext, grants: &AgentGrants) -> CommandResult<ServerLaunch> {
    let selection = context.selection()?;
    let hosts = context.hosts()?;
    let mut global = context.global.clone();
    global.inventory = context.inventory_path()?;
    global.ssh = selection.ssh;
    global.cwd = selection.flags.cwd.and_then(|cwd| match &hosts[..] {
        [only] if only.route == HostRoute::Local => only.launch.cwd.clone(),
        _ => Some(cwd),
    });
    let args = ["mcp", "serve"].map(str::to_owned).into_iter().chain(global.args_to_store());
    let args = args.chain(grants.args_to_store()?);
    let command = own_command(context)?;
    Ok(ServerLaunch { command, args: args.collect(), variables: variables(true) })
}

fn variables(with_those_in_use: bool) -> Vec<String> {
    let in_use =
        VARIABLES_IN_USE.into_iter().filter(|name| with_those_in_use && variable(name).is_some());
    VARIABLES.into_iter().chain(in_use).map(str::to_owned).collect()
}

/// The path of this program. A link to it on PATH is preferred, because that survives an upgrade.
fn own_command(context: &CommandContext) -> CommandResult<String> {
    let own = context.own_program()?;
    let is_us = |path: &PathBuf| path.canonicalize().ok() == own.canonicalize().ok();
    Ok(on_path("codex-fleet").find(is_us).as_ref().unwrap_or(&own).to_string_lossy().into_owned())
}

fn config_path(context: &CommandContext) -> PathBuf {
    let home = variable("CODEX_HOME").map_or_else(|| context.home.join(".codex"), PathBuf::from);
    home.join("config.toml")
}

/// Codex's app and editor extensions put nothing on PATH, but leave their files in its home.
fn has_codex(config: &Path) -> bool {
    let chosen = local_settings().ok().and_then(|settings| settings.codex_command);
    on_path(chosen.as_deref().unwrap_or("codex")).next().is_some()
        || config.exists()
        || config.with_file_name("auth.json").exists()
}

fn on_path(program: &str) -> impl Iterator<Item = PathBuf> {
    let folders: Vec<_> = std::env::split_paths(&variable("PATH").unwrap_or_default()).collect();
    let paths = folders.into_iter().map(move |folder| folder.join(program));
    paths.filter(|path| path.is_absolute() && path.is_file())
}
