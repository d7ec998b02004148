//! `job reply`, `steer`, `cancel`, `retry`, `approve` and `deny`, which change what a job does.

use super::{JobSelectionArgs, act, turn_text, until};
use crate::cli::input::PromptArgs;
use crate::cli::output::{self, ResultPresentation, SuccessCriterion};
use crate::cli::{CommandContext, CommandResult, usage_error};
use crate::fleet::FleetReport;
use crate::fleet::job::{FollowUntil, JobManager, JobSelection, RetryMode};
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
    #[command(flatten)]
    attach: crate::cli::attach::AttachArgs,
    /// Stay for the results
    #[arg(long)]
    wait: bool,
    /// An idempotency key: repeating the command with the same id does not send the reply again
    #[arg(long, value_name = "ID")]
    request_id: Option<RequestId>,
    /// Give each task a new budget of N tokens, in place of what is left of its own
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    max_tokens: Option<u64>,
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

impl JobReplyArgs {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        let prompt = self.prompt.read(context)?;
        let until = until(context, self.wait)?;
        let description = format!("reply: {}", one_line(&prompt, 400));
        let message = crate::fleet::job::ReplyMessage { prompt, attachments: self.attach.read()? };
        let show = turn_text::started(context, until, false);
        let reply = async |jobs: JobManager, selection| {
            let prepared =
                jobs.reply(selection, message, self.request_id, self.max_tokens, until).await?;
            Ok(jobs.run_reply(prepared).await)
        };
        self.choice.act(context, &description, show, reply).await
    }
}

impl JobSteerArgs {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
        let text = self.prompt.read(context)?;
        let description = format!("steer it, if it is alive: {}", one_line(&text, 400));
        let advice = |report: &FleetReport| {
            let is_steered = report.entries.iter().any(|entry| entry.outcome.status.is_live());
            let note = "The agent reads it before its next step.";
            Vec::from_iter(is_steered.then(|| note.to_owned()))
        };
        let show =
            ResultPresentation::nothing().success_if(SuccessCriterion::Started).advice(advice);
        let steer = async |jobs: JobManager, selection| jobs.steer(selection, text).await;
        self.choice.act(context, &description, show, steer).await
    }
}

impl JobRetryArgs {
    pub async fn run(self, context: &CommandContext) -> CommandResult {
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
        let retry = async |jobs: JobManager, mut selection: JobSelection| {
            let left_out = jobs.retry(&mut selection, mode).await?;
            if selection.turns.is_empty() {
                if left_out > 0 {
                    let message = "nothing was retried: every task has been sent, or was stopped";
                    let hint = "--rerun takes the others, even if the model has had their prompt";
                    return Err(usage_error(message).hint(hint));
                }
                let note = "Nothing to retry: every task has succeeded or is still alive.";
                output::write_stderr(note);
                return Ok(FleetReport { job: Some(selection.job.id), entries: Vec::new() });
            }
            if left_out > 0 {
                let tasks = pluralize(left_out, "task");
                output::write_stderr(format_args!("Passing over {tasks} that only --rerun takes."));
            }
            Ok(jobs.run(selection, until).await)
        };
        act(context, jobs, selection, "start it again", show, retry).await
    }
}

pub async fn cancel(context: &CommandContext, choice: &JobSelectionArgs) -> CommandResult {
    let show = ResultPresentation::nothing().success_if(SuccessCriterion::Stopped);
    let show = show.advice(|_| vec!["Finished edits stay.".to_owned()]);
    let cancel = async |jobs: JobManager, selection| Ok(jobs.cancel(selection).await);
    choice.act(context, "cancel it, if it is alive", show, cancel).await
}

pub async fn answer(
    context: &CommandContext,
    choice: &JobSelectionArgs,
    answer: ApprovalAnswer,
) -> CommandResult {
    let verb = if matches!(answer, ApprovalAnswer::Approve) { "approve" } else { "deny" };
    let show =
        turn_text::turns(FollowUntil::FirstStatus, false).success_if(SuccessCriterion::Answered);
    let deliver = async |jobs: JobManager, selection| jobs.answer(selection, answer).await;
    choice.act(context, &format!("{verb} its request"), show, deliver).await
}
