//! `hosts list`: prints each host's destination and settings.

use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::cli::output::Show;
use crate::cli::output::table::{self, Cell};
use crate::cli::{Context, Error, Exit};
use crate::fleet::{CALL_TIMEOUT, Entry, Fleet, HostResult, Visit};
use crate::inventory::Host;
use crate::protocol::{Fault, Launch, Outcome, TurnOptions};
use crate::text::quote_all;
use crate::transport::Route;

/// Show what each host resolves to, without contacting it
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet -i fleet.toml -H 'gpu,!gpu03' hosts list")]
pub struct HostsListArgs {}

#[derive(Clone, Serialize)]
struct HostDescription {
    destination: String,
    #[serde(flatten)]
    launch: Launch,
    #[serde(flatten)]
    turn: TurnOptions,
    /// Only the variables' names, since their values may be secrets.
    env: Vec<String>,
    slots: usize,
    groups: Vec<String>,
    vars: Map<String, Value>,
    disabled: bool,
}

impl HostResult for HostDescription {}

impl HostsListArgs {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        let hosts = context.selection()?.all_hosts()?;
        let headings = ["destination", "cwd", "toybox", "sandbox", "groups"];
        let presentation = Show::table(move |report| table::by_host(report, &headings, row));
        let list = async |fleet: Fleet| Ok(fleet.each(&hosts, CALL_TIMEOUT, describe).await);
        context.show(presentation.listing().unsummed(), list).await
    }
}

async fn describe(work_context: Visit) -> Result<Outcome<HostDescription>, Fault> {
    let Host { route, launch, turn, slots, groups, vars, disabled, .. } =
        (*work_context.host).clone();
    let destination = match &route {
        Route::Local => "this machine".to_owned(),
        Route::Command(words) => quote_all(words),
        Route::Ssh(target) => work_context.site.dialer().ssh.describe(target).await?,
    };
    let env = launch.env.keys().cloned().collect();
    Ok(Outcome::ok(HostDescription {
        destination,
        launch,
        turn,
        env,
        slots,
        groups,
        vars,
        disabled,
    }))
}

fn row(entry: &Entry<HostDescription>) -> Option<Vec<Cell>> {
    let host = entry.result()?;
    Some(vec![
        format!("{}{}", host.destination, if host.disabled { " (disabled)" } else { "" }).into(),
        host.launch.cwd.as_deref().unwrap_or_default().into(),
        json!(host.launch.toybox).as_str()?.into(),
        host.turn.sandbox.map(|sandbox| sandbox.to_string()).unwrap_or_default().into(),
        host.groups.join(",").into(),
    ])
}
