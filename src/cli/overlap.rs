//! `overlap`: prints a table of changed files, with the hosts and worktrees that change each.

use indexmap::IndexMap;

use super::output::Show;
use super::output::table::{self, Cell};
use super::{Context, Error, Exit};
use crate::fleet::overlap::{HostOverlap, files};
use crate::fleet::{Fleet, Report};
use crate::inventory::fold;
use crate::protocol::Status;
use crate::text::count;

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
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        let qualifier = if self.files.is_empty() { " in more than one place" } else { "" };
        let presentation = Show::table(rows).advice(move |report| {
            let answered = report.entries.iter().filter(|entry| entry.outcome.status == Status::Ok);
            let hosts = answered.count();
            let files = count(files(report).len(), "file");
            let line = format!("{files} being changed{qualifier} on {}.", count(hosts, "host"));
            Vec::from_iter((hosts > 0).then_some(line))
        });
        let compare =
            async |fleet: Fleet, hosts: &[_]| Ok(fleet.overlap(hosts, &self.files).await?);
        context.survey("list the files being changed", presentation, compare).await
    }
}

fn rows(report: &Report<HostOverlap>) -> String {
    let files = files(report);
    let has_worktrees =
        files.iter().flat_map(|file| &file.places).any(|copy| copy.worktree.is_some());
    let is_one_repository = files.iter().all(|file| file.repository == files[0].repository);
    let columns = usize::from(is_one_repository)..4 + usize::from(has_worktrees);
    let mut rows = Vec::new();
    for file in &files {
        let mut hosts_by_state = IndexMap::<_, Vec<_>>::new();
        for copy in &file.places {
            let key = (copy.state, copy.worktree.as_deref().unwrap_or_default());
            hosts_by_state
                .entry(key)
                .or_default()
                .extend(copy.hosts.iter().map(|host| host.as_str()));
        }
        for ((state, worktree), hosts) in hosts_by_state {
            let cells = [&*file.repository, &file.path, &fold(hosts), &state.to_string(), worktree];
            rows.push(cells[columns.clone()].iter().map(Cell::from).collect());
        }
    }
    table::render(&["repository", "file", "host", "state", "worktree"][columns], rows)
}
