//! The arguments of `job prune`, the jobs that they select, and the text that shows the result.

use super::{JobSelectionArgs, StatusFilter};
use crate::cli::output::{EntryText, ResultPresentation};
use crate::cli::{CommandContext, CommandResult};
use crate::fleet::job::{JobSelection, PrunedTask};
use crate::text::pluralize;
use crate::workspace::PruneMode;

/// Remove finished jobs from the journal and the hosts, with their worktrees and the caches that nothing else uses
#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("which").args(["id", "older_than_days"])))]
#[command(
    after_help = "Examples:\n  codex-fleet job prune --older-than-days 30\n  codex-fleet job prune last --force\n  codex-fleet job prune --dry-run"
)]
pub struct JobPruneArgs {
    /// One job [default: all whose results have been shown]
    #[arg(add = clap_complete::ArgValueCompleter::new(crate::cli::completions::jobs))]
    id: Option<String>,
    /// Only this task of the job; repeatable
    #[arg(long, value_name = "NAME", requires = "id")]
    task: Vec<String>,
    #[command(flatten)]
    status: StatusFilter,
    /// Only jobs that were started more than this many days ago
    #[arg(long, value_name = "N")]
    older_than_days: Option<u16>,
    /// Also drop work that is nowhere else, and tasks whose end is unknown; needs a job or an age
    #[arg(long, requires = "which")]
    force: bool,
}

impl JobPruneArgs {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        let (selections, unshown) = self.selections(context).await?;
        let is_dry_run = context.global.dry_run;
        let verb = if is_dry_run { "would prune" } else { "pruned" };
        let removal = if self.force { PruneMode::Forced } else { PruneMode::UnlessUnsaved };
        let show = ResultPresentation::each_result(move |task: &PrunedTask| {
            EntryText::stdout(format!("{verb} {}", task.job))
        });
        let mut summary = format!("Looked at {}.", pluralize(selections.len(), "job"));
        if unshown > 0 {
            let jobs = pluralize(unshown, "job");
            summary += &format!(
                " Kept {jobs} with results that have not been shown; `job wait` shows them."
            );
        }
        let show = show.without_summary().advice(move |_| vec![summary.clone()]);
        let looks_at_all = self.id.is_none() && context.global.chooses_hosts();
        let hosts = if looks_at_all { context.hosts()? } else { Vec::new() };
        let prune =
            async |fleet| context.jobs(fleet)?.prune(selections, hosts, removal, is_dry_run).await;
        context.run_and_print(show, prune).await
    }

    /// The jobs to prune, and how many more are kept because their results have not been shown.
    async fn selections(
        &self,
        context: &CommandContext,
    ) -> CommandResult<(Vec<JobSelection>, usize)> {
        if let Some(id) = &self.id {
            let choice = JobSelectionArgs::new(id.clone(), self.task.clone());
            let (jobs, mut selection) = choice.open(context).await?;
            self.status.require_some(context, &jobs, &mut selection).await?;
            return Ok((vec![selection], 0));
        }
        let jobs = context.jobs(context.fleet())?;
        let hosts = context.global.chooses_hosts().then(|| context.hosts()).transpose()?;
        let names = hosts.map(|hosts| hosts.into_iter().map(|host| host.name).collect());
        let days = i64::from(self.older_than_days.unwrap_or(0));
        let cutoff = jiff::Timestamp::now() - jiff::SignedDuration::from_hours(24 * days);
        let mut selections = Vec::new();
        let mut unshown = 0;
        let summaries = jobs.journal.jobs(usize::MAX).await?;
        for summary in summaries.iter().filter(|summary| summary.job.created_at <= cutoff) {
            if !summary.shown && !self.force {
                unshown += 1;
            } else {
                let mut selection = jobs.open(&summary.job.id).await?;
                names.iter().for_each(|names| selection.keep_hosts(names));
                self.status.narrow(context, &jobs, &mut selection).await?;
                selections.extend(Some(selection).filter(|selection| !selection.turns.is_empty()));
            }
        }
        Ok((selections, unshown))
    }
}
