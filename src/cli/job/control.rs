//! The commands that change description a job does: `job reply`, `steer`, `cancel`, `retry`, `approve` and `deny`.

use super::{JobSelectionArgs, act, turn_text, until};
use crate::cli::input::PromptArgs;
use crate::cli::output::{self, ResultPresentation, SuccessCriterion};
use crate::cli::{CommandContext, CommandError, CommandExit};
use crate::fleet::FleetReport;
use crate::fleet::job::{FollowUntil, JobManager, RetryMode};
use crate::protocol::{ApprovalAnswer, RequestId};
use crate::text::{one_line, pluralize};

/// Answer a task's question, or go on in its thread, folder and sandbox
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet job reply last \"Now add a test for it\" --wait")]
pub struct JobReplyArgs {
    #[command(flatten)]
    choice: JobSelectionArgs,
    #[command(flatten)]
    prompt: PromptArgs,
    /// Stay for the results
    #[arg(long)]
    wait: bool,
    /// A name for this reply, so that the same one again is not sent twice
    #[arg(long, value_name = "ID")]
    request_id: Option<RequestId>,
}

/// Add to what a running turn has been told, or answer a question that it did not wait for
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet job steer last \"Leave the vendor folder alone\"")]
pub struct JobSteerArgs {
    #[command(flatten)]
    choice: JobSelectionArgs,
    #[command(flatten)]
    prompt: PromptArgs,
}

/// Stop a job's turns; the edits that they have finished stay
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet job cancel last")]
pub struct JobCancelArgs {
    #[command(flatten)]
    choice: JobSelectionArgs,
}

/// Start the tasks whose prompt was never sent; waits if the job did
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  codex-fleet job retry last\n  codex-fleet job retry last --rerun -H gpu03"
)]
pub struct JobRetryArgs {
    #[command(flatten)]
    choice: JobSelectionArgs,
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
    choice: JobSelectionArgs,
}

/// Decline the requests that a job's turns wait on; the turns go on
#[derive(clap::Args)]
#[command(after_help = "Example:\n  codex-fleet job deny last")]
pub struct JobDenyArgs {
    #[command(flatten)]
    choice: JobSelectionArgs,
}

impl JobReplyArgs {
    pub async fn run(self, context: &CommandContext) -> Result<CommandExit, CommandError> {
        let prompt = self.prompt.read(context)?;
        let until = until(context, self.wait)?;
        let description = format!("reply: {}", one_line(&prompt, 400));
        let show = turn_text::started(context, until, false);
        let reply = async |jobs: JobManager, selection| {
            let prepared = jobs.reply(selection, prompt, self.request_id, until).await?;
            Ok(jobs.run_reply(prepared).await)
        };
        self.choice.act(context, &description, show, reply).await
    }
}

impl JobSteerArgs {
    pub async fn run(self, context: &CommandContext) -> Result<CommandExit, CommandError> {
        let text = self.prompt.read(context)?;
        let description = format!("steer it, if it is alive: {}", one_line(&text, 400));
        let advice = |report: &FleetReport| {
            let is_steered = report.entries.iter().any(|entry| entry.outcome.status.is_live());
            let note = "The agent reads it before its next step.";
            Vec::from_iter(is_steered.then(|| note.to_owned()))
        };
        let show =
            ResultPresentation::nothing().success_if(SuccessCriterion::Started).advice(advice);
        let steer = async |jobs: JobManager, selection| Ok(jobs.steer(selection, text).await?);
        self.choice.act(context, &description, show, steer).await
    }
}

impl JobCancelArgs {
    pub async fn run(self, context: &CommandContext) -> Result<CommandExit, CommandError> {
        let show = ResultPresentation::nothing()
            .success_if(SuccessCriterion::Stopped)
            .advice(|_| vec!["Finished edits stay.".to_owned()]);
        let cancel = async |jobs: JobManager, selection| Ok(jobs.cancel(selection).await);
        self.choice.act(context, "cancel it, if it is alive", show, cancel).await
    }
}

impl JobRetryArgs {
    pub async fn run(self, context: &CommandContext) -> Result<CommandExit, CommandError> {
        let (jobs, mut selection) = self.choice.open(context).await?;
        let until = until(context, self.wait || selection.job.waited)?;
        let mode = if self.rerun { RetryMode::Rerun } else { RetryMode::Unsent };
        if context.global.dry_run {
            selection.turns.retain(|turn| mode.takes(&turn.outcome));
            if selection.turns.is_empty() {
                let more = if self.rerun { "" } else { " without --rerun" };
                output::write_stderr(format_args!("Nothing would be retried{more}."));
            }
        }
        let show = turn_text::started(context, until, selection.is_structured());
        act(context, jobs, selection, "start it again", show, async |jobs, mut selection| {
            let left_out = jobs.retry(&mut selection, mode).await?;
            match (selection.turns.is_empty(), left_out) {
                (false, 0) => Ok(jobs.run(selection, until).await),
                (false, left) => {
                    let left = pluralize(left, "task");
                    output::write_stderr(format_args!(
                        "Passing over {left} that only --rerun takes."
                    ));
                    Ok(jobs.run(selection, until).await)
                }
                (true, 0) => {
                    output::write_stderr(
                        "Nothing to retry: every task has succeeded or is still alive.",
                    );
                    Ok(FleetReport { job: Some(selection.job.id), entries: Vec::new() })
                }
                (true, _) => Err(CommandError::usage(
                    "nothing was retried: every task has been sent, or was stopped",
                )
                .hint("--rerun takes the others, even if the model has had their prompt")),
            }
        })
        .await
    }
}

impl JobApproveArgs {
    pub async fn run(self, context: &CommandContext) -> Result<CommandExit, CommandError> {
        answer(context, &self.choice, ApprovalAnswer::Approve, "approve its request").await
    }
}

impl JobDenyArgs {
    pub async fn run(self, context: &CommandContext) -> Result<CommandExit, CommandError> {
        answer(context, &self.choice, ApprovalAnswer::Deny, "deny its request").await
    }
}

async fn answer(
    context: &CommandContext,
    choice: &JobSelectionArgs,
    answer: ApprovalAnswer,
    description: &str,
) -> Result<CommandExit, CommandError> {
    let show =
        turn_text::turns(FollowUntil::FirstStatus, false).success_if(SuccessCriterion::Answered);
    let deliver = async |jobs: JobManager, selection| Ok(jobs.answer(selection, answer).await?);
    choice.act(context, description, show, deliver).await
}
