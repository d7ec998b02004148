//! `dashboard` and `proxy serve`: start the HTTP server, print its URL, and stop the server on a signal.

use std::io::{IsTerminal, stderr, stdout};
use std::path::PathBuf;
use std::process::Stdio;

use clap::Subcommand;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

use super::environment::variable;
use super::output::{self, OutputFormat, print_event, print_json};
use super::{CommandContext, CommandExit, CommandResult};
use crate::inventory::fold_names;
use crate::web::{DEFAULT_PORT, WebOptions, WebServer};

/// Open a page that shows what needs you, and that starts, reviews and publishes jobs
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  codex-fleet dashboard\n  codex-fleet -i fleet.toml -H gpu dashboard --no-open"
)]
pub struct DashboardArgs {
    /// The port; 0 takes any that is free [default: 3587, or any other if that is taken]
    #[arg(long, value_name = "N")]
    port: Option<u16>,
    /// Only print the address, and start no browser
    #[arg(long)]
    no_open: bool,
}

/// Serve the HTTP API, and pages of your own
#[derive(Subcommand)]
#[command(after_help = "Example:\n  codex-fleet -i fleet.toml proxy serve")]
pub enum ProxyCommand {
    /// Serve the dashboard and the HTTP API on loopback, for the selected hosts
    #[command(after_help = "Examples:
  codex-fleet -i fleet.toml proxy serve
  codex-fleet --ssh devbox --cwd '~/repo' proxy serve --static ./site --allow-rpc")]
    Serve {
        /// The port; 0 takes any that is free
        #[arg(long, value_name = "N", default_value_t = DEFAULT_PORT)]
        port: u16,
        /// Serve this folder at /, and the dashboard at /fleet/
        #[arg(long = "static", value_name = "DIR")]
        static_folder: Option<PathBuf>,
        /// Open the routes that call any method on a host, which is full access to it
        #[arg(long)]
        allow_rpc: bool,
    },
}

impl DashboardArgs {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        let options = WebOptions { port: self.port, static_folder: None, allow_rpc: false };
        serve(context, options, browser_program().filter(|_| !self.no_open)).await
    }
}

impl ProxyCommand {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        let Self::Serve { port, static_folder, allow_rpc } = self;
        serve(context, WebOptions { port: Some(port), static_folder, allow_rpc }, None).await
    }
}

async fn serve(
    context: &CommandContext,
    options: WebOptions,
    browser: Option<String>,
) -> CommandResult {
    let hosts = context.hosts()?;
    if context.global.dry_run {
        let action = format!("be served on port {}", options.port.unwrap_or(DEFAULT_PORT));
        return context.dry_run_on_hosts(&hosts, &action).await;
    }
    let jobs = context.jobs(context.fleet())?;
    // SIGHUP and SIGTERM stop the server as Ctrl-C does. Without a terminal, SIGHUP is not
    // caught, because a handler would undo `nohup`.
    let hangup = (stdout().is_terminal() || stderr().is_terminal()).then(SignalKind::hangup);
    for mut signals in hangup.into_iter().chain([SignalKind::terminate()]).flat_map(signal) {
        let cancel = jobs.fleet.cancel.clone();
        tokio::spawn(async move { signals.recv().await.inspect(|()| cancel.cancel()) });
    }
    let server = WebServer::bind(jobs, &context.selection()?, options).await?;
    let names: Vec<_> = hosts.iter().map(|host| host.name.as_str()).collect();
    let url = server.url();
    match context.global.format() {
        OutputFormat::Json => print_json(&json!({"ok": true, "url": url, "hosts": names})),
        OutputFormat::Jsonl => print_event("listening", json!({"url": url, "hosts": names})),
        OutputFormat::Text => {
            output::write_stdout(format!("{url}\n"));
            output::write_stderr(format_args!("serving {} until Ctrl-C", fold_names(names)));
        }
    }
    if let Some(program) = browser {
        tokio::spawn(open_browser(program, server.single_use_url()));
    }
    server.run().await;
    Ok(CommandExit::Ok)
}

/// `None` without a desktop, where `xdg-open` would start a text browser in the terminal.
fn browser_program() -> Option<String> {
    let has_desktop = variable("DISPLAY").or_else(|| variable("WAYLAND_DISPLAY")).is_some();
    let usual =
        if cfg!(target_os = "macos") { Some("open") } else { has_desktop.then_some("xdg-open") };
    variable("BROWSER").or(usual.map(str::to_owned))
}

async fn open_browser(program: String, url: String) {
    let mut command = tokio::process::Command::new(&program);
    // In a process group of its own, the browser does not get the Ctrl-C that stops the server.
    command.arg(url).process_group(0);
    let status = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).status();
    let why = match status.await {
        Ok(status) if status.success() => return,
        Ok(status) => status.to_string(),
        Err(error) => error.to_string(),
    };
    output::write_stderr(format_args!(
        "{program} did not open the page ({why}); open the address above"
    ));
}
