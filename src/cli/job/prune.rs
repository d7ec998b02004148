//! `job prune`.

use super::Choice;
use crate::cli::output::{Show, Shown};
use crate::cli::{Context, Error, Exit};
use crate::fleet::job::View;
use crate::fleet::{Report, Subject};
use crate::protocol::Status;
use crate::text::count;
use crate::turn::checkout::Removal;

/// Remove finished jobs from the journal and the hosts, with their worktrees
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  codex-fleet job prune --older-than-days 30\n  codex-fleet job prune last --force"
)]
pub struct Prune {
    /// One job [default: all whose results have been seen]
    id: Option<String>,
    /// Only this task of the job; repeatable
    #[arg(long, value_name = "NAME", requires = "id")]
    task: Vec<String>,
    /// Only jobs that were started more than this many days ago
    #[arg(long, value_name = "N", conflicts_with = "id", default_value = "0")]
    older_than_days: u16,
    /// Also drop changes that are on no branch, and tasks whose end is unknown
    #[arg(long)]
    force: bool,
}

impl Prune {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        let views = self.views(context).await?;
        if context.global.dry_run {
            let tasks = views.iter().flat_map(|view| {
                view.turns
                    .iter()
                    .map(|turn| (Subject::of(turn), format!("prune job {}", view.job.id)))
            });
            return context.dry_run(tasks.collect::<Vec<_>>().into_iter()).await;
        }
        let removal = if self.force { Removal::Forced } else { Removal::UnlessUnsaved };
        let show = Show::each(|entry| match entry.outcome.status {
            Status::Ok => Shown::body(format!(
                "pruned {}",
                entry.outcome.result.as_ref().and_then(|it| it["job"].as_str()).unwrap_or_default()
            )),
            _ => Shown::default(),
        });
        let jobs = count(views.len(), "job");
        let show = show.unsummed().advice(move |_| vec![format!("Looked at {jobs}.")]);
        context
            .show(show, async |fleet| {
                let jobs = context.jobs(fleet.aside())?;
                let mut entries = Vec::new();
                for view in views {
                    entries.extend(jobs.prune(view, removal).await?.entries);
                }
                Ok(fleet.replay(Report { job: None, entries }).await)
            })
            .await
    }

    async fn views(&self, context: &Context) -> Result<Vec<View>, Error> {
        if let Some(id) = &self.id {
            return Ok(vec![
                Choice { id: id.clone(), task: self.task.clone() }.open(context).await?.1,
            ]);
        }
        let jobs = context.jobs(context.fleet())?;
        let hosts = context.global.names_hosts().then(|| context.hosts()).transpose()?;
        let names = hosts.map(|hosts| hosts.into_iter().map(|host| host.name).collect());
        let before = jiff::Timestamp::now()
            - jiff::SignedDuration::from_hours(24 * i64::from(self.older_than_days));
        let mut views = Vec::new();
        for summary in jobs.journal.jobs(usize::MAX).await? {
            // A result that the journal does not have yet is one that nobody has read.
            let is_seen = summary.statuses.keys().all(|status| status.is_final() || self.force);
            if is_seen && summary.job.created_at <= before {
                let mut view = jobs.open(&summary.job.id).await?;
                names.iter().for_each(|names| view.keep_hosts(names));
                views.extend(Some(view).filter(|view| !view.turns.is_empty()));
            }
        }
        Ok(views)
    }
}
