//! `fetch`: prints a table of facts about each host.

use super::output::ResultPresentation;
use super::output::table::{self, TableCell};
use super::{CommandContext, CommandResult};
use crate::fleet::{CALL_TIMEOUT, ReportEntry, WorkContext};
use crate::ops::fetch::{FetchedHost, fetch};

/// Show each host's system, versions and checkout
#[derive(clap::Args)]
#[command(alias = "neofetch", after_help = "Example:\n  codex-fleet -i fleet.toml fetch")]
pub struct FetchArgs {}

impl FetchArgs {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        let headings = ["system", "cpus", "codex", "toybox", "node", "git", "branch", "commit"];
        let presentation =
            ResultPresentation::table(move |report| table::by_host(report, &headings, row));
        let gather = async |work_context: WorkContext| fetch(&work_context.connection).await;
        context.run_on_each_host("gather facts", CALL_TIMEOUT, presentation, gather).await
    }
}

fn row(entry: &ReportEntry<FetchedHost>) -> Option<Vec<TableCell>> {
    let facts = entry.result()?.facts.clone();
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
