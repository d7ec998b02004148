//! The tools that act on a job that exists: wait, look, steer, reply, read its changes, and cancel.

use rmcp::handler::server::wrapper::Parameters;
use rmcp::schemars::{self, JsonSchema};
use rmcp::service::RequestContext;
use rmcp::{Json, RoleServer, tool, tool_router};
use serde::Deserialize;
use serde_json::json;
use tokio::time::Instant;

use super::McpServer;
use super::hosts::HostsArgument;
use super::job_result::{AnswerTiming, JobParams, control_result};
use super::result::{ToolError, ToolResult};
use crate::fleet::job::{DISPLAY_LIMIT, JobSelection, PatchDetail};
use crate::protocol::{Fault, FaultCode};

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct JobWaitParams {
    #[serde(flatten)]
    job_params: JobParams,
    /// The longest to wait, up to 3600. The default is 8.
    wait_seconds: Option<u64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct JobSteerParams {
    #[serde(flatten)]
    job_params: JobParams,
    /// What Codex should know or do differently.
    prompt: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct JobAskParams {
    #[serde(flatten)]
    job_params: JobParams,
    /// What you need to know, such as "Will you rename anything in src/parser.rs?"
    question: String,
    /// A new, unique name for this question, and not the job's. Use it again only to repeat this very call.
    request_id: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct JobReplyParams {
    #[serde(flatten)]
    job_params: JobParams,
    /// The next instruction, or the answer to the question that the turn has asked.
    prompt: String,
    /// A new, unique name for this reply, and not the job's. Use it again only to repeat this very call.
    request_id: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct JobChangesParams {
    #[serde(flatten)]
    job_params: JobParams,
    /// Only the patch of this one of the `files`, for when the whole is cut.
    file: Option<String>,
}

#[tool_router(router = job_tools, vis = "pub(super)")]
impl McpServer {
    /// Put a question to one task, such as one that fleet_overlap shows changing your files. A read-only
    /// copy of its thread answers, so the task is not disturbed, may still be running, and cannot be
    /// told anything this way. The question is a job of its own; make the call in `next`.
    #[tool(annotations(
        title = "Ask a task",
        read_only_hint = false,
        destructive_hint = false,
        idempotent_hint = true
    ))]
    async fn codex_job_ask(
        &self,
        Parameters(ask): Parameters<JobAskParams>,
    ) -> Result<Json<ToolResult>, ToolError> {
        let selection = self.open(&ask.job_params).await?;
        let state = self.service.ask(selection, &ask.question, ask.request_id.into()).await?;
        self.respond(self.job_result(state, JobParams::default(), AnswerTiming::AtTheEnd).await)
    }

    /// Wait for a job. It returns as soon as the job ends or needs an answer or a permission, so give a
    /// long `waitSeconds`. With `done: true` it has each host's answer. Otherwise make the call in
    /// `next`, as often as it takes: waiting neither restarts nor stops a turn.
    #[tool(annotations(title = "Wait for a job", read_only_hint = true, open_world_hint = false))]
    async fn codex_job_wait(
        &self,
        Parameters(wait): Parameters<JobWaitParams>,
        context: RequestContext<RoleServer>,
    ) -> Result<Json<ToolResult>, ToolError> {
        let began = Instant::now();
        let JobWaitParams { job_params, wait_seconds } = wait;
        let selection = self.open(&job_params).await?;
        self.respond(self.wait_for_job(selection, job_params, wait_seconds, began, &context).await?)
    }

    /// See a job's current status, with the answers of the hosts that have finished, without waiting.
    /// It also reads jobs that the user began on the command line. To get the end of a job, use
    /// codex_job_wait, and do not poll this.
    #[tool(annotations(title = "Look at a job", read_only_hint = true, open_world_hint = false))]
    async fn codex_job_status(
        &self,
        Parameters(job_params): Parameters<JobParams>,
    ) -> Result<Json<ToolResult>, ToolError> {
        let mut selection = self.open(&job_params).await?;
        self.service.monitor.follow(&mut selection).await?;
        let state = self.service.monitor.state(selection).await?;
        self.respond(self.job_result(state, job_params, AnswerTiming::Now).await)
    }

    /// Read what each task has said and run so far, newest first, with secrets in commands masked. Use
    /// it to see why a task is slow or has failed.
    #[tool(annotations(
        title = "Read a job's log",
        read_only_hint = true,
        open_world_hint = false
    ))]
    async fn codex_job_log(
        &self,
        Parameters(job_params): Parameters<JobParams>,
    ) -> Result<Json<ToolResult>, ToolError> {
        let report = self.service.jobs.log(&self.open(&job_params).await?).await;
        self.respond(ToolResult::of(&report, |entry| {
            let mut log = entry.result()?.clone();
            log.entries.reverse();
            Some(json!(log))
        }))
    }

    /// Redirect a job's running turns without stopping them. A repeated call sends the text again. For
    /// a turn that has ended, use codex_job_reply.
    #[tool(annotations(title = "Steer a job", read_only_hint = false, destructive_hint = true))]
    async fn codex_job_steer(
        &self,
        Parameters(steer): Parameters<JobSteerParams>,
    ) -> Result<Json<ToolResult>, ToolError> {
        let selection = self.open(&steer.job_params).await?;
        let report = self.service.steer(selection, steer.prompt.into()).await?;
        self.respond(control_result(&report, steer.job_params, false))
    }

    /// Continue a job, in the same thread and worktree: a follow-up once its turn has ended, or the
    /// answer to a question that it waits on. It goes to every host of the job unless you give `hosts`.
    /// It never grants permission, and a running turn takes no reply: steer it. Then make the call in
    /// `next`.
    #[tool(annotations(
        title = "Reply to a job",
        read_only_hint = false,
        destructive_hint = true,
        idempotent_hint = true
    ))]
    async fn codex_job_reply(
        &self,
        Parameters(reply): Parameters<JobReplyParams>,
    ) -> Result<Json<ToolResult>, ToolError> {
        let selection = self.open(&reply.job_params).await?;
        let request_id = Some(reply.request_id.into());
        let state = self.service.reply(selection, reply.prompt.into(), request_id).await?;
        self.respond(self.job_result(state, reply.job_params, AnswerTiming::AtTheEnd).await)
    }

    /// Read what a job has changed on each host: its files, and a patch with secrets masked. A long
    /// patch is cut; narrow it with `hosts` and `file`. It applies nothing: the user does that with
    /// `codex-fleet job apply` or `job commit`.
    #[tool(annotations(title = "Read changes", read_only_hint = true, open_world_hint = false))]
    async fn codex_job_changes(
        &self,
        Parameters(params): Parameters<JobChangesParams>,
    ) -> Result<Json<ToolResult>, ToolError> {
        let selection = self.open(&params.job_params).await?;
        let detail = PatchDetail::ForDisplay(DISPLAY_LIMIT);
        let report = self.service.jobs.diff(&selection, detail).await?;
        let mut answer = ToolResult::of(&report, |entry| {
            let mut diff = entry.result()?.clone();
            if let Some(file) = &params.file {
                let parts = diff.patches_by_file().filter(|(name, _)| *name == file);
                diff.patch = parts.map(|(_, patch)| patch).collect::<Option<_>>().or(diff.patch);
            }
            Some(json!(diff))
        });
        if report.results().any(|(_, diff)| diff.patch.is_none()) {
            let job = &selection.job.id;
            answer = answer.note(format!(
                "A patch over {} MiB is left out. The user can get it with `codex-fleet job diff {job}`.",
                DISPLAY_LIMIT >> 20
            ));
        }
        if selection.turns.iter().any(|turn| turn.outcome.status.is_live()) {
            answer = answer.note("The job is still running, so these changes are not final.");
        }
        self.respond(answer)
    }

    /// Stop a job's turns, on all its hosts or on `hosts`. The edits that they have finished stay:
    /// nothing is undone, and codex_job_changes shows them. A turn that has ended is left as it is.
    #[tool(annotations(
        title = "Cancel a job",
        read_only_hint = false,
        destructive_hint = true,
        idempotent_hint = true,
        open_world_hint = false
    ))]
    async fn codex_job_cancel(
        &self,
        Parameters(job_params): Parameters<JobParams>,
    ) -> Result<Json<ToolResult>, ToolError> {
        let report = self.service.jobs.cancel(self.open(&job_params).await?).await;
        let is_done = report.entries.iter().all(|entry| entry.outcome.status.is_final());
        let answer = control_result(&report, job_params, is_done);
        self.respond(answer.note("Finished edits stay. codex_job_changes shows them."))
    }
}

impl McpServer {
    async fn open(&self, job_params: &JobParams) -> Result<JobSelection, Fault> {
        let hint = "give the `job` or the `requestId` of codex_job_start";
        let explain =
            |fault: Fault| if fault.code == FaultCode::NotFound { fault.hint(hint) } else { fault };
        let mut selection = self.service.monitor.open(&job_params.job).await.map_err(explain)?;
        let pattern = job_params.hosts.as_ref().map(HostsArgument::pattern);
        selection.narrow(pattern.as_deref(), job_params.task.as_slice())?;
        Ok(selection)
    }
}
