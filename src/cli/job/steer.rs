//! `job reply`, `steer`, `cancel`, `retry`, `approve` and `deny`.

use super::{Choice, act, until, words};
use crate::cli::input::Prompt;
use crate::cli::output::{self, Goal, Show};
use crate::cli::{Context, Error, Exit};
use crate::fleet::Report;
use crate::fleet::job::{Rerun, Until};
use crate::protocol::Answer;
use crate::text::{count, one_line};

/// Answer a task's question, or go on in its thread, folder and sandbox
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet job reply last \"Now add a test for it\" --wait")]
pub struct Reply {
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    prompt: Prompt,
    /// Stay for the results
    #[arg(long)]
    wait: bool,
    /// A name for this reply, so that the same one again is not sent twice
    #[arg(long, value_name = "ID")]
    request_id: Option<String>,
}

/// Add to what a running turn has been told, or answer a question that it did not wait for
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet job steer last \"Leave the vendor folder alone\"")]
pub struct Steer {
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    prompt: Prompt,
}

/// Stop a job's turns; the edits that they have finished stay
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet job cancel last")]
pub struct Cancel {
    #[command(flatten)]
    choice: Choice,
}

/// Start the tasks whose prompt was never sent; waits if the job did
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  codex-fleet job retry last\n  codex-fleet job retry last --rerun -H gpu03"
)]
pub struct Retry {
    #[command(flatten)]
    choice: Choice,
    /// Also send again the prompts that did not end well, though they may have reached the model
    #[arg(long)]
    rerun: bool,
    /// Stay for the results
    #[arg(long)]
    wait: bool,
}

/// Allow, this once, the requests that `job wait`, `show` or `watch` has shown
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet job approve last -H gpu01")]
pub struct Approve {
    #[command(flatten)]
    choice: Choice,
}

/// Decline the requests that a job's turns wait on; the turns go on
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet job deny last")]
pub struct Deny {
    #[command(flatten)]
    choice: Choice,
}

impl Reply {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        let (prompt, until) = (self.prompt.read(context)?, until(context, self.wait)?);
        let what = format!("reply: {}", one_line(&prompt, 400));
        self.choice
            .act(context, &what, words::started(context, until, false), async |jobs, view| {
                Ok(jobs.run_reply(jobs.reply(view, prompt, self.request_id, until).await?).await)
            })
            .await
    }
}

impl Steer {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        let text = self.prompt.read(context)?;
        let what = format!("steer it, if it is alive: {}", one_line(&text, 400));
        let advice = |report: &Report| {
            let is_steered = report.entries.iter().any(|entry| entry.outcome.status.is_live());
            Vec::from_iter(
                is_steered.then(|| "The agent reads it before its next step.".to_owned()),
            )
        };
        let show = Show::nothing().goal(Goal::Started).advice(advice);
        self.choice
            .act(context, &what, show, async |jobs, view| Ok(jobs.steer(view, text).await?))
            .await
    }
}

impl Cancel {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        let show =
            Show::nothing().goal(Goal::Stopped).advice(|_| vec!["Finished edits stay.".to_owned()]);
        self.choice
            .act(context, "cancel it, if it is alive", show, async |jobs, view| {
                Ok(jobs.cancel(view).await)
            })
            .await
    }
}

impl Retry {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        let (jobs, mut view) = self.choice.open(context).await?;
        let until = until(context, self.wait || view.job.waited)?;
        let rerun = if self.rerun { Rerun::Yes } else { Rerun::No };
        if context.global.dry_run {
            view.turns.retain(|turn| rerun.takes(&turn.outcome));
            if view.turns.is_empty() {
                output::err(match rerun {
                    Rerun::No => {
                        "Nothing would be retried; --rerun also takes the tasks that failed after their prompt was sent."
                    }
                    Rerun::Yes => {
                        "Nothing would be retried: every task has succeeded or is still alive."
                    }
                });
            }
        }
        let show = words::started(context, until, view.is_structured());
        act(context, jobs, view, "start it again", show, async |jobs, mut view| {
            let failures = jobs.retry(&mut view, rerun).await?;
            match (view.turns.is_empty(), failures) {
                (false, 0) => Ok(jobs.run(view, until).await),
                (false, left) => {
                    let left = count(left, "task");
                    output::err(format_args!("Passing over {left} that only --rerun takes."));
                    Ok(jobs.run(view, until).await)
                }
                (true, 0) => {
                    output::err("Nothing to retry: every task has succeeded or is still alive.");
                    Ok(Report { job: Some(view.job.id), entries: Vec::new() })
                }
                (true, _) => Err(Error::usage(
                    "nothing was retried: every task has been sent, or was stopped",
                )
                .hint("--rerun takes the others, even if the model has had their prompt")),
            }
        })
        .await
    }
}

impl Approve {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        answer(context, &self.choice, Answer::Approve, "approve its request").await
    }
}

impl Deny {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        answer(context, &self.choice, Answer::Deny, "deny its request").await
    }
}

async fn answer(
    context: &Context,
    choice: &Choice,
    answer: Answer,
    what: &str,
) -> Result<Exit, Error> {
    let show = words::turns(Until::Now, false).goal(Goal::Answered);
    choice.act(context, what, show, async |jobs, view| Ok(jobs.answer(view, answer).await?)).await
}
