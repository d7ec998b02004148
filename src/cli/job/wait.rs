//! `job show`, `job wait` and `job watch`. None of them starts or stops anything.

use super::list::ago;
use super::{JobSelectionArgs, act, turn_text};
use crate::cli::output::{self, OutputFormat, ResultPresentation};
use crate::cli::{CommandContext, CommandError, CommandExit};
use crate::fleet::job::FollowUntil;
use crate::journal::Job;
use crate::text::printable;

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

/// Wait until each task has ended or needs input, and show the results; Ctrl-C only leaves
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet job wait last")]
pub struct JobWaitArgs {
    #[command(flatten)]
    choice: JobSelectionArgs,
}

/// Print what a job's turns say and do, until they end; Ctrl-C only leaves
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet job watch last")]
pub struct JobWatchArgs {
    #[command(flatten)]
    choice: JobSelectionArgs,
}

impl JobShowArgs {
    pub async fn run(self, context: &CommandContext) -> Result<CommandExit, CommandError> {
        let (jobs, selection) = self.choice.open(context).await?;
        if context.global.format() == OutputFormat::Text {
            let Job { id, title, created_at, .. } = &selection.job;
            output::write_stderr(printable(&format!(
                "job {id}, started {}: {title}",
                ago(*created_at)
            )));
        }
        let show = turn_text::turns(FollowUntil::FirstStatus, selection.is_structured()).listing();
        act(context, jobs, selection, "ask how it stands", show, async |jobs, selection| match self
            .history
        {
            true => Ok(jobs.history(selection).await?),
            false => Ok(jobs.run(selection, FollowUntil::FirstStatus).await),
        })
        .await
    }
}

impl JobWaitArgs {
    pub async fn run(self, context: &CommandContext) -> Result<CommandExit, CommandError> {
        follow(context, &self.choice, FollowUntil::Input, |show| show).await
    }
}

impl JobWatchArgs {
    pub async fn run(self, context: &CommandContext) -> Result<CommandExit, CommandError> {
        follow(context, &self.choice, FollowUntil::End, ResultPresentation::with_transcript).await
    }
}

/// Follows the turns. Here `--timeout` limits how long the command waits, and stops no turn.
async fn follow(
    context: &CommandContext,
    choice: &JobSelectionArgs,
    until: FollowUntil,
    adjust_output: fn(ResultPresentation) -> ResultPresentation,
) -> Result<CommandExit, CommandError> {
    let (jobs, selection) = choice.open(context).await?;
    let show = adjust_output(turn_text::turns(until, selection.is_structured())).stop_when_unread();
    act(context, jobs, selection, "wait for it", show, async |jobs, selection| {
        if let Some(limit) = jobs.fleet.limits.timeout_or(None) {
            let cancel = jobs.fleet.cancel.clone();
            tokio::spawn(async move {
                crate::clock::sleep(limit).await;
                cancel.cancel();
            });
        }
        Ok(jobs.run(selection, until).await)
    })
    .await
}
