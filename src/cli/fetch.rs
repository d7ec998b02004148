//! `fetch`: prints a table of facts about each host.

use super::output::Show;
use super::output::table::{self, Cell};
use super::{Context, Error, Exit};
use crate::fleet::{CALL_TIMEOUT, Entry, Visit};
use crate::ops::facts::{HostFacts, fetch};

/// Show each host's system, versions and checkout
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet -i fleet.toml fetch")]
pub struct FetchArgs {}

impl FetchArgs {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        let headings = ["system", "cpus", "codex", "toybox", "node", "git", "branch", "commit"];
        let presentation = Show::table(move |report| table::by_host(report, &headings, row));
        let gather = async |work_context: Visit| fetch(&work_context.site).await;
        context.run_on_each_host("gather facts", CALL_TIMEOUT, presentation, gather).await
    }
}

fn row(entry: &Entry<HostFacts>) -> Option<Vec<Cell>> {
    let facts = entry.result()?.clone();
    let toybox =
        facts.toybox.map(|kind| format!("{kind} {}", facts.toybox_version.unwrap_or_default()));
    let cells = [
        facts.system,
        facts.cpus,
        facts.codex_version,
        toybox,
        facts.node_version,
        facts.git_version,
        facts.branch,
        facts.commit,
    ];
    Some(cells.map(|cell| cell.unwrap_or_default().into()).into())
}
