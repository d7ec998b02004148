//! `proxy serve`: starts the HTTP server, prints its URL, and stops the server on a signal.

use std::io::{IsTerminal, stderr, stdout};
use std::path::PathBuf;

use clap::Subcommand;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

use super::output::{self, OutputFormat, print_event, print_json};
use super::{CommandContext, CommandExit, CommandResult};
use crate::inventory::fold_names;
use crate::web::{WebOptions, WebServer};

/// Reach the fleet from a browser
#[derive(Subcommand)]
#[command(after_help = "Example:\n  codex-fleet -i fleet.toml proxy serve")]
pub enum ProxyCommand {
    /// Serve the dashboard and the HTTP API on loopback, for the selected hosts
    #[command(after_help = "Examples:
  codex-fleet -i fleet.toml proxy serve
  codex-fleet --ssh devbox --cwd '~/repo' proxy serve --static ./site --allow-rpc")]
    Serve {
        /// The port; 0 takes any that is free
        #[arg(long, value_name = "N", default_value_t = 3587)]
        port: u16,
        /// Serve this folder at /, and the dashboard at /fleet/
        #[arg(long = "static", value_name = "DIR")]
        static_folder: Option<PathBuf>,
        /// Open the routes that call any method on a host, which is full access to it
        #[arg(long)]
        allow_rpc: bool,
    },
}

impl ProxyCommand {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        let Self::Serve { port, static_folder, allow_rpc } = self;
        let hosts = context.hosts()?;
        if context.global.dry_run {
            return context.dry_run_on_hosts(&hosts, &format!("be served on port {port}")).await;
        }
        let jobs = context.jobs(context.fleet())?;
        // SIGHUP and SIGTERM stop the server as Ctrl-C does. Without a terminal, SIGHUP is not
        // caught, because a handler would undo `nohup`.
        let hangup = (stdout().is_terminal() || stderr().is_terminal()).then(SignalKind::hangup);
        for mut signals in hangup.into_iter().chain([SignalKind::terminate()]).flat_map(signal) {
            let cancel = jobs.fleet.cancel.clone();
            tokio::spawn(async move { signals.recv().await.inspect(|()| cancel.cancel()) });
        }
        let options = WebOptions { port, static_folder, allow_rpc };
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
        server.run().await;
        Ok(CommandExit::Ok)
    }
}
