//! `hosts list`: prints each host's destination and settings.

use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::cli::output::ResultPresentation;
use crate::cli::output::table::{self, TableCell};
use crate::cli::{CommandContext, CommandResult};
use crate::fleet::{CALL_TIMEOUT, Fleet, HostResult, ReportEntry, WorkContext};
use crate::inventory::Host;
use crate::protocol::{Fault, LaunchSettings, Outcome, TurnOptions};
use crate::text::quote_all;
use crate::transport::HostRoute;

/// Show what each host resolves to, without contacting it
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet -i fleet.toml -H 'gpu,!gpu03' hosts list")]
pub struct HostsListArgs {}

#[derive(Clone, Serialize)]
struct HostDescription {
    destination: String,
    #[serde(flatten)]
    launch: LaunchSettings,
    #[serde(flatten)]
    turn: TurnOptions,
    /// Only the variables' names, since their values may be secrets.
    env: Vec<String>,
    /// Only whether there is a command, since it may hold a webhook's secret.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    notify: bool,
    slots: usize,
    groups: Vec<String>,
    vars: Map<String, Value>,
    disabled: bool,
}

impl HostResult for HostDescription {}

impl HostsListArgs {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        let hosts = context.selection()?.all_hosts()?;
        let headings = ["destination", "cwd", "toybox", "sandbox", "groups"];
        let presentation =
            ResultPresentation::table(move |report| table::by_host(report, &headings, row));
        let list = async |fleet: Fleet| Ok(fleet.each_host(&hosts, CALL_TIMEOUT, describe).await);
        context.run_and_print(presentation.listing().without_summary(), list).await
    }
}

async fn describe(work_context: WorkContext) -> Result<Outcome<HostDescription>, Fault> {
    let Host { route, launch, turn, notify, slots, groups, vars, disabled, .. } =
        (*work_context.host).clone();
    let destination = match &route {
        HostRoute::Local => "this machine".to_owned(),
        HostRoute::Command(words) => quote_all(words),
        HostRoute::Ssh(target) => work_context.connection.options().ssh.describe(target).await?,
    };
    let env = launch.env.keys().cloned().collect();
    let notify = notify.is_some_and(|command| !command.is_empty());
    let host =
        HostDescription { destination, launch, turn, env, notify, slots, groups, vars, disabled };
    Ok(Outcome::ok(host))
}

fn row(entry: &ReportEntry<HostDescription>) -> Option<Vec<TableCell>> {
    let host = entry.result()?;
    Some(vec![
        format!("{}{}", host.destination, if host.disabled { " (disabled)" } else { "" }).into(),
        host.launch.cwd.as_deref().unwrap_or_default().into(),
        json!(host.launch.toybox).as_str()?.into(),
        host.turn.sandbox.map(|sandbox| sandbox.to_string()).unwrap_or_default().into(),
        host.groups.join(",").into(),
    ])
}
