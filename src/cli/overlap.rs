//! `overlap`: prints a table of changed files, with the hosts and worktrees that change each.

use indexmap::IndexMap;

use super::output::ResultPresentation;
use super::output::table::{self, TableCell};
use super::{CommandContext, CommandResult};
use crate::fleet::FleetReport;
use crate::fleet::overlap::{HostOverlap, files_in_report};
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
        let compare = async |fleet, hosts: &[_]| {
            context.jobs(fleet)?.overlap(hosts, &self.files, context.inventory_path()?).await
        };
        context.run_on_hosts("list the files being changed", presentation, compare).await
    }
}

fn rows(report: &FleetReport<HostOverlap>) -> String {
    let files = files_in_report(report);
    let places = || files.iter().flat_map(|file| &file.places);
    let columns = [
        ("repository", files.iter().any(|file| file.repository != files[0].repository)),
        ("file", true),
        ("host", true),
        ("state", true),
        ("worktree", places().any(|place| place.worktree.is_some())),
        ("job", places().any(|place| place.task.is_some())),
    ];
    let mut rows = Vec::new();
    for file in &files {
        let mut hosts_by_place = IndexMap::<_, Vec<_>>::new();
        for place in &file.places {
            let task = place.task.as_ref().map(ToString::to_string).unwrap_or_default();
            let key = (place.state, place.worktree.as_deref().unwrap_or_default(), task);
            hosts_by_place
                .entry(key)
                .or_default()
                .extend(place.hosts.iter().map(|host| host.as_str()));
        }
        for ((state, worktree, task), hosts) in hosts_by_place {
            let hosts = fold_names(hosts);
            let cells =
                [&*file.repository, &file.path, &hosts, &state.to_string(), worktree, &task];
            let shown = cells.iter().zip(columns).filter(|(_, (_, is_shown))| *is_shown);
            rows.push(shown.map(|(cell, _)| TableCell::from(cell)).collect());
        }
    }
    let headings = columns.into_iter().filter_map(|(name, is_shown)| is_shown.then_some(name));
    table::render(&headings.collect::<Vec<_>>(), rows)
}
