//! `hosts list`.

use serde_json::{Value, json};

use crate::cli::output::Show;
use crate::cli::output::table::{self, Cell};
use crate::cli::{Context, Error, Exit};
use crate::fleet::{CALL_TIMEOUT, Entry, Visit};
use crate::protocol::{Fault, Outcome};
use crate::text::quote_all;
use crate::transport::Route;

/// Show what each host resolves to, without contacting it
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet -i fleet.toml -H 'gpu,!gpu03' hosts list")]
pub struct Args {}

impl Args {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        let hosts = context.selection()?.all_hosts()?;
        let headings = ["destination", "cwd", "toybox", "sandbox", "groups"];
        let show =
            Show::table(move |report| table::by_host(report, &headings, row)).listing().unsummed();
        context.show(show, async |fleet| Ok(fleet.each(&hosts, CALL_TIMEOUT, describe).await)).await
    }
}

async fn describe(visit: Visit) -> Result<Outcome<Value>, Fault> {
    let host = &*visit.host;
    let destination = match &host.route {
        Route::Local => "this machine".to_owned(),
        Route::Command(words) => quote_all(words),
        Route::Ssh(target) => visit.site.dialer().ssh.describe(target).await?,
    };
    let mut result = json!({"destination": destination});
    for part in [json!(host.launch), json!(host.turn)] {
        part.as_object().into_iter().flatten().for_each(|(key, value)| result[key] = value.clone());
    }
    // The values of `env` may be secrets.
    result["env"] = host.launch.env.keys().cloned().collect();
    for (key, value) in [
        ("slots", json!(host.slots)),
        ("groups", json!(host.groups)),
        ("vars", json!(host.vars)),
        ("disabled", json!(host.disabled)),
    ] {
        result[key] = value;
    }
    Ok(Outcome::ok(result))
}

fn row(entry: &Entry<Value>) -> Option<Vec<Cell>> {
    let host = entry.outcome.result.as_ref()?;
    let text = |key: &str| host[key].as_str().unwrap_or_default();
    let groups: Vec<_> = host["groups"].as_array()?.iter().filter_map(Value::as_str).collect();
    let destination = format!(
        "{}{}",
        text("destination"),
        if host["disabled"] == true { " (disabled)" } else { "" }
    );
    Some(
        [&destination, text("cwd"), text("toybox"), text("sandbox"), &groups.join(",")]
            .map(Cell::from)
            .into(),
    )
}
