//! `job show`, `job wait` and `job watch`. None of them starts or stops anything.

use super::{Choice, act, words};
use crate::cli::output::{self, Format, Show};
use crate::cli::{Context, Error, Exit};
use crate::fleet::job::{Until, View};
use crate::text::printable;

/// Show how a job stands, asking the hosts about what had not ended
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet job show last")]
pub struct ShowJob {
    #[command(flatten)]
    choice: Choice,
    /// Show each task's earlier turns too
    #[arg(long)]
    history: bool,
}

/// Wait until each task has ended or needs input, and show the results; Ctrl-C only leaves
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet job wait last")]
pub struct Wait {
    #[command(flatten)]
    choice: Choice,
}

/// Print what a job's turns say and do, until they end; Ctrl-C only leaves
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet job watch last")]
pub struct Watch {
    #[command(flatten)]
    choice: Choice,
}

impl ShowJob {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        let (jobs, view) = self.choice.open(context).await?;
        if context.global.format() == Format::Text {
            output::err(printable(&format!(
                "job {}, started {}: {}",
                view.job.id,
                super::list::ago(view.job.created_at),
                view.job.title
            )));
        }
        let show = results(&view, Until::Now).listing();
        act(context, jobs, view, "ask how it stands", show, async |jobs, view| match self.history {
            true => Ok(jobs.history(view).await?),
            false => Ok(jobs.run(view, Until::Now).await),
        })
        .await
    }
}

impl Wait {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        stay(context, &self.choice, Until::Input, |show| show).await
    }
}

impl Watch {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        stay(context, &self.choice, Until::End, Show::live).await
    }
}

/// `--timeout` is how long we stay, and stops nothing.
async fn stay(
    context: &Context,
    choice: &Choice,
    until: Until,
    dress: fn(Show) -> Show,
) -> Result<Exit, Error> {
    let (jobs, view) = choice.open(context).await?;
    let show = dress(results(&view, until)).onlooker();
    act(context, jobs, view, "wait for it", show, async |jobs, view| {
        if let Some(limit) = jobs.fleet.limits.timeout_or(None) {
            let leave = jobs.fleet.cancel.clone();
            tokio::spawn(async move {
                crate::clock::sleep(limit).await;
                leave.cancel();
            });
        }
        Ok(jobs.run(view, until).await)
    })
    .await
}

fn results(view: &View, until: Until) -> Show {
    words::turns(until, view.is_structured())
}
