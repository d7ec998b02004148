//! The commands that change description a job does: `job reply`, `steer`, `cancel`, `retry`, `approve` and `deny`.

use super::{Choice, act, until, words};
use crate::cli::input::Prompt;
use crate::cli::output::{self, Goal, Show};
use crate::cli::{Context, Error, Exit};
use crate::fleet::Report;
use crate::fleet::job::{Jobs, RetryMode, Until};
use crate::protocol::Answer;
use crate::text::{count, one_line};

/// Answer a task's question, or go on in its thread, folder and sandbox
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet job reply last \"Now add a test for it\" --wait")]
pub struct JobReplyArgs {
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
pub struct JobSteerArgs {
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    prompt: Prompt,
}

/// Stop a job's turns; the edits that they have finished stay
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet job cancel last")]
pub struct JobCancelArgs {
    #[command(flatten)]
    choice: Choice,
}

/// Start the tasks whose prompt was never sent; waits if the job did
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  codex-fleet job retry last\n  codex-fleet job retry last --rerun -H gpu03"
)]
pub struct JobRetryArgs {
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
pub struct JobApproveArgs {
    #[command(flatten)]
    choice: Choice,
}

/// Decline the requests that a job's turns wait on; the turns go on
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet job deny last")]
pub struct JobDenyArgs {
    #[command(flatten)]
    choice: Choice,
}

impl JobReplyArgs {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        let prompt = self.prompt.read(context)?;
        let until = until(context, self.wait)?;
        let description = format!("reply: {}", one_line(&prompt, 400));
        let show = words::started(context, until, false);
        let reply = async |jobs: Jobs, selection| {
            let prepared = jobs.reply(selection, prompt, self.request_id, until).await?;
            Ok(jobs.run_reply(prepared).await)
        };
        self.choice.act(context, &description, show, reply).await
    }
}

impl JobSteerArgs {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        let text = self.prompt.read(context)?;
        let description = format!("steer it, if it is alive: {}", one_line(&text, 400));
        let advice = |report: &Report| {
            let is_steered = report.entries.iter().any(|entry| entry.outcome.status.is_live());
            let note = "The agent reads it before its next step.";
            Vec::from_iter(is_steered.then(|| note.to_owned()))
        };
        let show = Show::nothing().goal(Goal::Started).advice(advice);
        let steer = async |jobs: Jobs, selection| Ok(jobs.steer(selection, text).await?);
        self.choice.act(context, &description, show, steer).await
    }
}

impl JobCancelArgs {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        let show =
            Show::nothing().goal(Goal::Stopped).advice(|_| vec!["Finished edits stay.".to_owned()]);
        let cancel = async |jobs: Jobs, selection| Ok(jobs.cancel(selection).await);
        self.choice.act(context, "cancel it, if it is alive", show, cancel).await
    }
}

impl JobRetryArgs {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        let (jobs, mut selection) = self.choice.open(context).await?;
        let until = until(context, self.wait || selection.job.waited)?;
        let mode = if self.rerun { RetryMode::Rerun } else { RetryMode::Unsent };
        if context.global.dry_run {
            selection.turns.retain(|turn| mode.takes(&turn.outcome));
            if selection.turns.is_empty() {
                let more = if self.rerun { "" } else { " without --rerun" };
                output::err(format_args!("Nothing would be retried{more}."));
            }
        }
        let show = words::started(context, until, selection.is_structured());
        act(context, jobs, selection, "start it again", show, async |jobs, mut selection| {
            let left_out = jobs.retry(&mut selection, mode).await?;
            match (selection.turns.is_empty(), left_out) {
                (false, 0) => Ok(jobs.run(selection, until).await),
                (false, left) => {
                    let left = count(left, "task");
                    output::err(format_args!("Passing over {left} that only --rerun takes."));
                    Ok(jobs.run(selection, until).await)
                }
                (true, 0) => {
                    output::err("Nothing to retry: every task has succeeded or is still alive.");
                    Ok(Report { job: Some(selection.job.id), entries: Vec::new() })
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

impl JobApproveArgs {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        answer(context, &self.choice, Answer::Approve, "approve its request").await
    }
}

impl JobDenyArgs {
    pub async fn run(self, context: &Context) -> Result<Exit, Error> {
        answer(context, &self.choice, Answer::Deny, "deny its request").await
    }
}

async fn answer(
    context: &Context,
    choice: &Choice,
    answer: Answer,
    description: &str,
) -> Result<Exit, Error> {
    let show = words::turns(Until::Now, false).goal(Goal::Answered);
    let deliver = async |jobs: Jobs, selection| Ok(jobs.answer(selection, answer).await?);
    choice.act(context, description, show, deliver).await
}
