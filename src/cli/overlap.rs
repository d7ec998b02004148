//! `overlap`.

use indexmap::IndexMap;

use super::output::Show;
use super::output::table::{self, Cell};
use super::{Context, Error, Exit};
use crate::fleet::Report;
use crate::fleet::overlap::files;
use crate::inventory::fold;
use crate::protocol::Status;
use crate::text::count;

/// Show the files that are being changed in more than one place, or who is changing some
#[derive(clap::Args)]
#[command(after_help = "Examples:
  codex-fleet -i fleet.toml overlap
  codex-fleet -i fleet.toml overlap Cargo.lock src/parser")]
pub struct Args {
    /// Show every change to these files and folders, overlapping or not
    #[arg(value_name = "FILE")]
    files: Vec<String>,
}

impl Args {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        let what = if self.files.is_empty() { " in more than one place" } else { "" };
        let show = Show::table(rows).advice(move |report| {
            let answered = report.entries.iter().filter(|it| it.outcome.status == Status::Ok);
            let (files, hosts) = (count(files(report).len(), "file"), answered.count());
            let line = format!("{files} being changed{what} on {}.", count(hosts, "host"));
            Vec::from_iter((hosts > 0).then_some(line))
        });
        context
            .survey("list the files being changed", show, async |fleet, hosts| {
                Ok(fleet.overlap(hosts, &self.files).await?)
            })
            .await
    }
}

fn rows(report: &Report<crate::fleet::overlap::HostOverlap>) -> String {
    let files = files(report);
    let has_worktrees = files.iter().flat_map(|it| &it.places).any(|it| it.worktree.is_some());
    let is_one_repository = files.iter().all(|file| file.repository == files[0].repository);
    let columns = usize::from(is_one_repository)..4 + usize::from(has_worktrees);
    let mut rows = Vec::new();
    for file in &files {
        let mut alike = IndexMap::<_, Vec<_>>::new();
        for place in &file.places {
            let key = (place.state, place.worktree.as_deref().unwrap_or_default());
            alike.entry(key).or_default().extend(place.hosts.iter().map(|host| host.as_str()));
        }
        for ((state, worktree), hosts) in alike {
            let cells = [&*file.repository, &file.path, &fold(hosts), &state.to_string(), worktree];
            rows.push(cells[columns.clone()].iter().map(Cell::from).collect());
        }
    }
    table::render(&["repository", "file", "host", "state", "worktree"][columns], rows)
}
