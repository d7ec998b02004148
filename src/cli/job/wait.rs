//! `job show`, `job wait` and `job watch`. None of them stops anything.

use super::list::announce;
use super::{JobSelectionArgs, act, turn_text};
use crate::cli::output::OutputFormat;
use crate::cli::{CommandContext, CommandResult};
use crate::fleet::job::{FollowUntil, JobManager};

/// Show how a job stands, asking the hosts about what had not ended
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet job show last")]
pub struct JobShowArgs {
    #[command(flatten)]
    choice: JobSelectionArgs,
    /// Show each task's earlier turns too
    #[arg(long)]
    history: bool,
}

impl JobShowArgs {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        let (jobs, selection) = self.choice.open(context).await?;
        if context.global.format() == OutputFormat::Text && self.choice.id != "last" {
            announce(&selection.job);
        }
        let show = turn_text::turns(FollowUntil::FirstStatus, selection.is_structured()).listing();
        let ask = async |jobs: JobManager, selection| match self.history {
            true => jobs.history(selection).await,
            false => Ok(jobs.run(selection, FollowUntil::FirstStatus).await),
        };
        act(context, jobs, selection, "ask how it stands", show, ask).await
    }
}

/// `job wait`, or with [`FollowUntil::End`] `job watch`, which also prints a transcript. Here
/// `--timeout` limits how long the command waits, and stops no turn.
pub async fn follow(
    context: &CommandContext,
    choice: &JobSelectionArgs,
    until: FollowUntil,
) -> CommandResult {
    let (jobs, selection) = choice.open(context).await?;
    let asks = until == FollowUntil::Input && context.screen.can_ask();
    let until = if asks { FollowUntil::EndAsking } else { until };
    let show = turn_text::turns(until, selection.is_structured()).stop_when_unread();
    let show = if until == FollowUntil::End { show.with_transcript() } else { show };
    let follow = async |jobs: JobManager, selection| {
        if let Some(limit) = jobs.fleet.limits.timeout_or(None) {
            let cancel = jobs.fleet.cancel.clone();
            tokio::spawn(async move {
                crate::clock::sleep(limit).await;
                cancel.cancel();
            });
        }
        Ok(jobs.run(selection, until).await)
    };
    act(context, jobs, selection, "wait for it", show, follow).await
}
