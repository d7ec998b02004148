//! `job show`, `job wait` and `job watch`. None of them starts or stops anything.

use super::list::ago;
use super::{Choice, act, words};
use crate::cli::output::{self, Format, Show};
use crate::cli::{Context, Error, Exit};
use crate::fleet::job::Until;
use crate::journal::Job;
use crate::text::printable;

/// Show how a job stands, asking the hosts about what had not ended
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet job show last")]
pub struct JobShowArgs {
    #[command(flatten)]
    choice: Choice,
    /// Show each task's earlier turns too
    #[arg(long)]
    history: bool,
}

/// Wait until each task has ended or needs input, and show the results; Ctrl-C only leaves
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet job wait last")]
pub struct JobWaitArgs {
    #[command(flatten)]
    choice: Choice,
}

/// Print what a job's turns say and do, until they end; Ctrl-C only leaves
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet job watch last")]
pub struct JobWatchArgs {
    #[command(flatten)]
    choice: Choice,
}

impl JobShowArgs {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        let (jobs, selection) = self.choice.open(context).await?;
        if context.global.format() == Format::Text {
            let Job { id, title, created_at, .. } = &selection.job;
            output::err(printable(&format!("job {id}, started {}: {title}", ago(*created_at))));
        }
        let show = words::turns(Until::Now, selection.is_structured()).listing();
        act(context, jobs, selection, "ask how it stands", show, async |jobs, selection| match self
            .history
        {
            true => Ok(jobs.history(selection).await?),
            false => Ok(jobs.run(selection, Until::Now).await),
        })
        .await
    }
}

impl JobWaitArgs {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        follow(context, &self.choice, Until::Input, |show| show).await
    }
}

impl JobWatchArgs {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        follow(context, &self.choice, Until::End, Show::live).await
    }
}

/// Follows the turns. Here `--timeout` limits how long the command waits, and stops no turn.
async fn follow(
    context: &Context,
    choice: &Choice,
    until: Until,
    adjust_output: fn(Show) -> Show,
) -> Result<Exit, Error> {
    let (jobs, selection) = choice.open(context).await?;
    let show = adjust_output(words::turns(until, selection.is_structured())).onlooker();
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
