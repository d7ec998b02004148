//! The tool that starts a job.

use std::num::{NonZeroU64, NonZeroUsize};

use rmcp::handler::server::wrapper::Parameters;
use rmcp::schemars::{self, JsonSchema};
use rmcp::{Json, tool, tool_router};
use serde::Deserialize;

use super::McpServer;
use super::attachments::{self, AttachmentParams};
use super::hosts::HostsArgument;
use super::job_result::{AnswerTiming, JobParams};
use super::result::{ToolError, ToolResult};
use crate::fleet::job::TaskFields;
use crate::fleet::service::JobRequest;
use crate::ops::transfer::blocking;

/// How many others a start names. `fleet_overlap` gives them all.
const OVERLAP_NOTES: usize = 5;

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct JobStartParams {
    /// Names, groups, globs or ranges, such as "gpu01", "gpu[01-04],!gpu03" or "all".
    hosts: HostsArgument,
    /// The whole task, for each host. Codex there sees nothing of your conversation.
    prompt: Option<String>,
    /// In place of `prompt`: tasks that each run once, on whichever host is free.
    #[serde(default)]
    tasks: Vec<JobTaskParams>,
    /// A new, unique name, such as a UUID. Use it again only to repeat this very call.
    request_id: String,
    /// What lists call the job.
    title: Option<String>,
    /// A folder of the workspace or repository, such as "services/api".
    cwd: Option<String>,
    /// False works in the checkout itself, where uncommitted changes are seen and edits land at once.
    worktree: Option<bool>,
    /// Repositories of the hosts' `allowRepos` to work on, as URL[#REF] or owner/name. Each is one task.
    #[serde(default)]
    repos: Vec<String>,
    /// The files and folders that it will edit, from the top of the repository, for fleet_overlap.
    #[serde(default)]
    files: Vec<String>,
    /// Files or images to send with the prompt.
    #[serde(default)]
    attachments: Vec<AttachmentParams>,
    model: Option<String>,
    /// The reasoning effort, such as "low" or "high".
    effort: Option<String>,
    /// How many times to try the prompt on each host, or each task.
    attempts: Option<NonZeroUsize>,
    /// Make `attempts` in all, spread over the hosts.
    #[serde(default)]
    spread: bool,
    /// The first attempt to succeed cancels the others.
    #[serde(default)]
    first: bool,
    /// One of the hosts' `allowCommands`, to run first.
    setup: Option<String>,
    /// A shell command that must pass afterwards, such as "cargo test". It has the turn's sandbox.
    verify: Option<String>,
    /// How many times Codex may fix a failed `verify`.
    #[serde(default)]
    repair: u32,
    /// Each task's budget, with its repairs and replies.
    max_tokens: Option<NonZeroU64>,
    /// Sleep until a used-up account's limit resets, and go on.
    #[serde(default)]
    wait_for_limit: bool,
}

/// What a task leaves out, it takes from the job.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
struct JobTaskParams {
    id: Option<String>,
    prompt: String,
    host: Option<String>,
    repo: Option<String>,
    cwd: Option<String>,
    setup: Option<String>,
    verify: Option<String>,
}

#[tool_router(router = start_tools, vis = "pub(super)")]
impl McpServer {
    /// Give Codex work on one or more hosts. It returns at once with the job's id, and `next`, the call
    /// that waits for the answers. In a git repository each task works in a new worktree of HEAD. The
    /// host's own sandbox and approvals apply. The same requestId gives the same job and runs nothing
    /// twice, so repeat the call if you are unsure it arrived.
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
        let folders = self.options.attach_folders.clone();
        let attached = start.attachments;
        let request = JobRequest {
            prompt: start.prompt.map(Into::into),
            tasks: start.tasks.into_iter().map(TaskFields::from).collect(),
            request_id: Some(start.request_id.into()),
            title: start.title,
            cwd: start.cwd,
            worktree: start.worktree,
            repos: start.repos,
            from: None,
            files: start.files,
            attachments: blocking(move || attachments::read(attached, &folders)).await?,
            model: start.model,
            effort: start.effort,
            attempts: start.attempts,
            spread: start.spread,
            first: start.first,
            setup: start.setup,
            verify: start.verify,
            repair: start.repair,
            wait_for_limit: start.wait_for_limit,
            max_tokens: start.max_tokens,
        };
        let state = Box::pin(self.service.start_request(request, &hosts)).await?;
        let others = self.service.jobs.others_changing(&state.selection).await?;
        let result = self.job_result(state, JobParams::default(), AnswerTiming::AtTheEnd).await;
        let notes =
            others.iter().take(OVERLAP_NOTES).map(|(host, fault)| format!("On {host}, {fault}."));
        self.respond(notes.fold(result, ToolResult::note))
    }
}

impl From<JobTaskParams> for TaskFields {
    fn from(JobTaskParams { id, prompt, host, repo, cwd, setup, verify }: JobTaskParams) -> Self {
        Self { id: id.into(), prompt, cwd, host, repo, base: None, setup, verify }
    }
}
