//! `overlap`: prints a table of changed files, with the hosts and worktrees that change each.

use indexmap::IndexMap;

use super::output::ResultPresentation;
use super::output::table::{self, TableCell};
use super::{CommandContext, CommandResult};
use crate::fleet::overlap::{HostOverlap, files_in_report};
use crate::fleet::{Fleet, FleetReport};
use crate::inventory::fold_names;
use crate::protocol::Status;
use crate::text::pluralize;

/// Show the files that are being changed in more than one place, or who is changing the given files
#[derive(clap::Args)]
#[command(after_help = "Examples:
  codex-fleet -i fleet.toml overlap
  codex-fleet -i fleet.toml overlap Cargo.lock src/parser")]
pub struct OverlapArgs {
    /// Show every change to these files and folders, overlapping or not
    #[arg(value_name = "FILE")]
    files: Vec<String>,
}

impl OverlapArgs {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        let qualifier = if self.files.is_empty() { " in more than one place" } else { "" };
        let presentation = ResultPresentation::table(rows).advice(move |report| {
            let answered = report.entries.iter().filter(|entry| entry.outcome.status == Status::Ok);
            let hosts = answered.count();
            let files = pluralize(files_in_report(report).len(), "file");
            let line = format!("{files} being changed{qualifier} on {}.", pluralize(hosts, "host"));
            Vec::from_iter((hosts > 0).then_some(line))
        });
        let compare = async |fleet: Fleet, hosts: &[_]| fleet.overlap(hosts, &self.files).await;
        context.run_on_hosts("list the files being changed", presentation, compare).await
    }
}

fn rows(report: &FleetReport<HostOverlap>) -> String {
    let files = files_in_report(report);
    let has_worktrees =
        files.iter().flat_map(|file| &file.places).any(|copy| copy.worktree.is_some());
    let is_one_repository = files.iter().all(|file| file.repository == files[0].repository);
    let columns = usize::from(is_one_repository)..4 + usize::from(has_worktrees);
    let mut rows = Vec::new();
    for file in &files {
        let mut hosts_by_state = IndexMap::<_, Vec<_>>::new();
        for copy in &file.places {
            let key = (copy.state, copy.worktree.as_deref().unwrap_or_default());
            let hosts = copy.hosts.iter().map(|host| host.as_str());
            hosts_by_state.entry(key).or_default().extend(hosts);
        }
        for ((state, worktree), hosts) in hosts_by_state {
            let cells =
                [&*file.repository, &file.path, &fold_names(hosts), &state.to_string(), worktree];
            rows.push(cells[columns.clone()].iter().map(TableCell::from).collect());
        }
    }
    table::render(&["repository", "file", "host", "state", "worktree"][columns], rows)
}
