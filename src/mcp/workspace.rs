//! The tools for delegations, and for finding files that several hosts are changing.

use rmcp::handler::server::wrapper::Parameters;
use rmcp::schemars::{self, JsonSchema};
use rmcp::service::RequestContext;
use rmcp::{Json, RoleServer, tool, tool_router};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::McpServer;
use super::hosts::HostsArgument;
use super::job_result::{AnswerTiming, JobParams};
use super::result::{ToolError, ToolResult};
use super::wait::LONGEST_WAIT_SECONDS;
use crate::fleet::job::{FoundDelegation, JobSpec};
use crate::ops::folders::SubfolderPath;
use crate::protocol::delegation::{self, Delegation, ReturnMode};

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct DelegateStartParams {
    /// Names, groups, globs or ranges, such as "gpu01" or "all". It may be left out if there is only one host.
    hosts: Option<HostsArgument>,
    /// The folder to work in: "@/repos/api" in the host's workspace, or "@" for the workspace itself.
    #[serde(alias = "targetCwd")]
    cwd: String,
    /// The whole task. Codex on the host sees nothing of your conversation.
    prompt: String,
    /// A new, unique name for this request, such as a UUID. With it, repeating this call starts nothing twice.
    request_id: Option<String>,
    /// What lists call it. The default is the prompt's first line.
    title: Option<String>,
    /// A group to put it in, for delegate_list.
    group_id: Option<String>,
    model: Option<String>,
    /// The reasoning effort, such as "low" or "high".
    effort: Option<String>,
    /// A label on its record: detached, record_only, wake_on_done, wake_on_group or manual.
    #[schemars(with = "Option<String>")]
    return_mode: Option<ReturnMode>,
    /// Wait for the answers, for as long as one call can.
    #[serde(default)]
    wait: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct DelegateListParams {
    /// Names, groups, globs or ranges. Leave it out for every host.
    hosts: Option<HostsArgument>,
    /// Only the delegations of this group.
    group_id: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct DelegateReadParams {
    /// The `job` that delegate_start gave, or an `id` from delegate_list.
    id: String,
    /// Names, groups, globs or ranges. Leave it out for every host.
    hosts: Option<HostsArgument>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct OverlapParams {
    /// Files or folders, from the top of the repository, such as "src/parser".
    #[serde(default)]
    files: Vec<String>,
    /// Names, groups, globs or ranges. Leave it out for every host.
    hosts: Option<HostsArgument>,
}

#[tool_router(router = workspace_tools, vis = "pub(super)")]
impl McpServer {
    /// Start a delegation, as codex-toys has them: a titled thread in a folder of each host's
    /// workspace, kept on a record there for others to find. It edits that folder itself, with no
    /// worktree, and the host needs a toybox. Prefer codex_job_start unless the user asks to delegate.
    /// It gives a job that the codex_job tools take; make the call in `next`.
    #[tool(annotations(
        title = "Start a delegation",
        read_only_hint = false,
        destructive_hint = true
    ))]
    async fn delegate_start(
        &self,
        Parameters(start): Parameters<DelegateStartParams>,
        context: RequestContext<RoleServer>,
    ) -> Result<Json<ToolResult>, ToolError> {
        let began = Instant::now();
        let hosts = self.named_hosts(start.hosts.as_ref())?;
        let folder: SubfolderPath = start.cwd.parse()?;
        let mut job =
            JobSpec { request_id: start.request_id.map(Into::into), ..JobSpec::of(start.prompt) };
        job.spec.limits.confined = true;
        job.spec.options.model = start.model.filter(|model| !model.is_empty());
        job.spec.options.effort = start.effort.filter(|effort| !effort.is_empty());
        let job = job.delegated(delegation::DelegationStart {
            cwd: format!("@/{}", folder.as_str()).trim_end_matches('/').to_owned(),
            title: start.title.filter(|title| !title.is_empty()),
            group_id: start.group_id.filter(|group| !group.is_empty()),
            return_mode: start.return_mode,
            ..delegation::DelegationStart::default()
        })?;
        let state = self.service.start(job, &hosts).await?;
        let params = JobParams::default();
        let seconds = Some(LONGEST_WAIT_SECONDS);
        self.respond(match start.wait {
            true => self.wait_for_job(state.selection, params, seconds, began, &context).await?,
            false => self.job_result(state, params, AnswerTiming::AtTheEnd).await,
        })
    }

    /// List the delegations on each host, newest first, whoever started them: id, title, folder and
    /// status. delegate_read gives the answer of one.
    #[tool(annotations(
        title = "List delegations",
        read_only_hint = true,
        open_world_hint = false
    ))]
    async fn delegate_list(
        &self,
        Parameters(list): Parameters<DelegateListParams>,
    ) -> Result<Json<ToolResult>, ToolError> {
        let hosts = self.hosts(list.hosts.as_ref())?;
        let fleet = &self.service.jobs.fleet;
        let report = fleet.list_delegations(&hosts, list.group_id.as_deref()).await;
        self.respond(ToolResult::of(&report, |entry| {
            let mut all = entry.result()?.delegations.clone();
            all.sort_by(|left, right| right.created_at.cmp(&left.created_at));
            Some(json!({"delegations": all.iter().map(summary).collect::<Vec<_>>()}))
        }))
    }

    /// Read a delegation's status on each host that has it, and its last answer. It does not wait:
    /// for one that you started, codex_job_wait does.
    #[tool(annotations(
        title = "Read a delegation",
        read_only_hint = true,
        open_world_hint = false
    ))]
    async fn delegate_read(
        &self,
        Parameters(read): Parameters<DelegateReadParams>,
    ) -> Result<Json<ToolResult>, ToolError> {
        let hosts = self.hosts(read.hosts.as_ref())?;
        let jobs = &self.service.jobs;
        let report =
            jobs.read_delegation(jobs.look_up_delegation(&read.id, hosts, true).await?).await;
        self.respond(ToolResult::of(&report, |entry| {
            let FoundDelegation::Here(reading) = entry.result()? else { return None };
            let delegation = &reading.delegation;
            Some(json!({
                "delegation": summary(delegation),
                "finalMessage": delegation.answer(),
                "remarks": Some(delegation.remarks()).filter(|remarks| !remarks.is_empty()),
                "error": delegation.metadata.ours.error,
            }))
        }))
    }

    /// Find who else is changing files, before you edit or give out work. With `files`, it gives every
    /// uncommitted or unpushed change to them, in each host's checkout and job worktrees. Without, it
    /// gives the files that are being changed in more than one place. A change that is `planned` has been
    /// announced and may not be made yet. If a change has a `task`, codex_job_ask reaches its author.
    #[tool(annotations(title = "Find overlap", read_only_hint = true, open_world_hint = false))]
    async fn fleet_overlap(
        &self,
        Parameters(params): Parameters<OverlapParams>,
    ) -> Result<Json<ToolResult>, ToolError> {
        let hosts = self.hosts(params.hosts.as_ref())?;
        let inventory = self.service.scope.inventory_file().map(ToOwned::to_owned);
        let report = self.service.jobs.overlap(&hosts, &params.files, inventory).await?;
        let result = ToolResult::of(&report, |entry| Some(json!(entry.result()?)));
        self.respond(result.note("Changes to one path with the same `place` are the same change."))
    }
}

fn summary(delegation: &Delegation) -> Value {
    json!({
        "id": delegation.id,
        "job": delegation.metadata.ours.sender.as_ref().map(|sender| &sender.job),
        "title": delegation.title,
        "cwd": delegation.workspace_key.as_ref().or(delegation.cwd.as_ref()),
        "groupId": delegation.group_id,
        "returnMode": delegation.return_mode,
        "status": delegation.status,
        "updatedAt": delegation.updated_at,
    })
}
