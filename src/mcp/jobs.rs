//! The tools that start jobs, wait for them, reply to them, read their changes and cancel them.

use std::time::Duration;

use rmcp::handler::server::wrapper::Parameters;
use rmcp::schemars::{self, JsonSchema};
use rmcp::{Json, tool, tool_router};
use serde::Deserialize;
use serde_json::json;

use super::McpServer;
use super::hosts::{HostsArgument, subfolder};
use super::job_result::{AnswerTiming, JobParams, cancel_result};
use super::result::{ToolError, ToolResult};
use crate::fleet::job::{DISPLAY_LIMIT, JobSelection, JobSpec, PatchDetail};
use crate::fleet::overlap::repository_path;
use crate::protocol::{Fault, FaultCode};

/// The tool promises to return within 8 s, and building the result takes some of that.
const WAIT_LIMIT: Duration = Duration::from_millis(7500);

/// How many others a start names. `fleet_overlap` gives them all.
const OVERLAP_NOTES: usize = 10;

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct JobStartParams {
    /// Names, groups, globs or ranges, such as "gpu01", "gpu[01-04],!gpu03" or "all". Each gets the prompt.
    hosts: HostsArgument,
    /// The whole task. Codex on the host sees nothing of your conversation.
    prompt: String,
    /// A new, unique name for this request, such as a UUID. Use it again only to repeat this very call.
    request_id: String,
    /// The folder to work in, from the host's workspace, such as "services/api". The default is the workspace.
    cwd: Option<String>,
    /// False works in the checkout itself, where uncommitted changes are seen and edits land at once. The default is true.
    worktree: Option<bool>,
    /// The files and folders that it will edit, from the top of the repository. Others see them in fleet_overlap, and the notes say who else is changing them.
    #[serde(default)]
    files: Vec<String>,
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
    /// Give Codex a task on one or more hosts. It returns at once with the job's id, and `next`, the
    /// call that waits for the answers. In a git repository each host works in a new worktree of HEAD,
    /// so its checkout stays untouched. The host's own sandbox and approvals apply. The same requestId
    /// again gives the same job and runs nothing twice, so repeat the call if you are unsure it arrived.
    #[tool(annotations(
        title = "Start a job",
        read_only_hint = false,
        destructive_hint = true,
        idempotent_hint = true
    ))]
    async fn codex_job_start(
        &self,
        Parameters(start): Parameters<JobStartParams>,
    ) -> Result<Json<ToolResult>, ToolError> {
        let hosts = self.hosts(Some(&start.hosts))?;
        let cwd = subfolder(start.cwd.as_deref().unwrap_or_default())?;
        let mut job =
            JobSpec { request_id: Some(start.request_id.into()), ..JobSpec::of(start.prompt) };
        job.spec.workspace.cwd = Some(cwd.as_str().to_owned()).filter(|cwd| !cwd.is_empty());
        job.spec.limits.confined = job.spec.workspace.cwd.is_some();
        job.prefer_worktree(start.worktree);
        job.spec.workspace.expected_files =
            start.files.iter().map(|path| repository_path(path)).collect::<Result<_, _>>()?;
        let state = self.service.start(job, &hosts).await?;
        let others = self.service.jobs.others_changing(&state.selection).await?;
        let Json(answer) =
            self.job_result(state, JobParams::default(), AnswerTiming::AtTheEnd).await;
        let notes =
            others.iter().take(OVERLAP_NOTES).map(|(host, fault)| format!("On {host}, {fault}."));
        Ok(Json(notes.fold(answer, ToolResult::note)))
    }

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
        Ok(self.job_result(state, JobParams::default(), AnswerTiming::AtTheEnd).await)
    }

    /// Wait for a job, for 8 seconds at most. With `done: true` it has each host's answer. Otherwise
    /// make the call in `next`, as often as it takes: turns can run for many minutes, and waiting
    /// neither restarts nor stops them. It returns sooner when only a question or a permission holds
    /// the job up.
    #[tool(annotations(title = "Wait for a job", read_only_hint = true, open_world_hint = false))]
    async fn codex_job_wait(
        &self,
        Parameters(job_params): Parameters<JobParams>,
    ) -> Result<Json<ToolResult>, ToolError> {
        let mut selection = self.open(&job_params).await?;
        self.service.monitor.wait(&mut selection, WAIT_LIMIT).await?;
        Ok(self.job_result(selection.into(), job_params, AnswerTiming::AtTheEnd).await)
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
        Ok(self.job_result(selection.into(), job_params, AnswerTiming::Now).await)
    }

    /// Continue a job, in the same thread and worktree: a follow-up once its turn has ended, or the
    /// answer to a question that it waits on. It goes to every host of the job unless you give `hosts`.
    /// It never grants permission, and a turn that is still running takes no reply. Then make the call
    /// in `next`.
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
        Ok(self.job_result(state, reply.job_params, AnswerTiming::AtTheEnd).await)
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
        Ok(Json(answer))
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
        let answer = cancel_result(&report, job_params);
        Ok(Json(answer.note("Finished edits stay. codex_job_changes shows them.")))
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
