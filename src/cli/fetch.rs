//! `fetch`.

use super::output::Show;
use super::output::table::{self, Cell};
use super::{Context, Error, Exit};
use crate::fleet::{CALL_TIMEOUT, Entry};
use crate::ops::facts::{HostFacts, fetch};

/// Show each host's system, versions and checkout
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet -i fleet.toml fetch")]
pub struct Args {}

impl Args {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        let headings = ["system", "cpus", "codex", "toybox", "node", "git", "branch", "commit"];
        let show = Show::table(move |report| table::by_host(report, &headings, row));
        context
            .fan_out("gather facts", CALL_TIMEOUT, show, async |visit| fetch(&visit.site).await)
            .await
    }
}

fn row(entry: &Entry<HostFacts>) -> Option<Vec<Cell>> {
    let it = entry.result()?.clone();
    let toybox = it.toybox.map(|kind| format!("{kind} {}", it.toybox_version.unwrap_or_default()));
    let cells = [
        it.system,
        it.cpus,
        it.codex_version,
        toybox,
        it.node_version,
        it.git_version,
        it.branch,
        it.commit,
    ];
    Some(cells.map(|cell| cell.unwrap_or_default().into()).into())
}
