//! Tools for what a workspace holds beside jobs: its delegations, its queue and its unshared changes.

use rmcp::handler::server::wrapper::Parameters;
use rmcp::schemars::{self, JsonSchema};
use rmcp::{Json, tool, tool_router};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Server;
use super::answer::{Answer, Refusal};
use super::hosts::{Hosts, subfolder};
use super::standing::{Answers, Part};
use crate::fleet::job::FoundDelegation;
use crate::fleet::job::Order;
use crate::protocol::delegation::{self, Delegation};

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Start {
    /// Names, groups, globs or ranges, such as "gpu01" or "all". Each gets a delegation.
    hosts: Hosts,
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
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct List {
    /// Names, groups, globs or ranges. Leave it out for every host.
    hosts: Option<Hosts>,
    /// Only the delegations of this group.
    group_id: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Read {
    /// The `job` that delegate_start gave, or an `id` from delegate_list.
    id: String,
    /// Names, groups, globs or ranges. Leave it out for every host.
    hosts: Option<Hosts>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Overlap {
    /// Files or folders, from the top of the repository, such as "src/parser".
    #[serde(default)]
    files: Vec<String>,
    /// Names, groups, globs or ranges. Leave it out for every host.
    hosts: Option<Hosts>,
}

#[tool_router(router = workspace_tools, vis = "pub(super)")]
impl Server {
    /// Start a delegation, as codex-toys has them: a titled thread in a folder of each host's
    /// workspace, kept on a record there for others to find. It edits that folder itself, with no
    /// worktree, and the host needs a toybox. Prefer codex_job_start unless the user asks to delegate.
    /// It returns at once with a job that the codex_job tools take; make the call in `next`.
    #[tool(annotations(
        title = "Start a delegation",
        read_only_hint = false,
        destructive_hint = true
    ))]
    async fn delegate_start(
        &self,
        Parameters(start): Parameters<Start>,
    ) -> Result<Json<Answer>, Refusal> {
        let (hosts, folder) = (self.hosts(Some(&start.hosts))?, subfolder(&start.cwd)?);
        let mut order = Order { request_id: start.request_id, ..Order::of(start.prompt) };
        order.spec.limits.confined = true;
        let order = order.delegated(delegation::Start {
            cwd: format!("@/{}", folder.as_str()).trim_end_matches('/').to_owned(),
            title: start.title.filter(|title| !title.is_empty()),
            group_id: start.group_id.filter(|group| !group.is_empty()),
            ..delegation::Start::default()
        })?;
        let taken = self.service.start(order, &hosts).await?;
        Ok(self.tell(taken, Part::default(), Answers::AtTheEnd).await)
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
        Parameters(list): Parameters<List>,
    ) -> Result<Json<Answer>, Refusal> {
        let (hosts, fleet) = (self.hosts(list.hosts.as_ref())?, &self.service.jobs().fleet);
        let report = fleet.list_delegations(&hosts, list.group_id.as_deref()).await;
        Ok(Json(Answer::of(&report, |entry| {
            let mut all = entry.result()?.delegations.clone();
            all.sort_by(|a, b| b.created_at.cmp(&a.created_at));
            Some(json!({"delegations": all.iter().map(summary).collect::<Vec<_>>()}))
        })))
    }

    /// Read how a delegation stands on each host that has it, and its last answer. It does not wait:
    /// for one that you started, codex_job_wait does.
    #[tool(annotations(
        title = "Read a delegation",
        read_only_hint = true,
        open_world_hint = false
    ))]
    async fn delegate_read(
        &self,
        Parameters(read): Parameters<Read>,
    ) -> Result<Json<Answer>, Refusal> {
        let (hosts, jobs) = (self.hosts(read.hosts.as_ref())?, self.service.jobs());
        let report = jobs.read_delegation(jobs.seek_delegation(&read.id, hosts, true).await?).await;
        Ok(Json(Answer::of(&report, |entry| {
            let FoundDelegation::Here(reading) = entry.result()? else { return None };
            let delegation = &reading.delegation;
            Some(json!({
                "delegation": summary(delegation),
                "finalMessage": delegation.last_final,
                "error": delegation.metadata.ours.error,
            }))
        })))
    }

    /// Find who else is changing files, before you edit or give out work. With `files`, it gives every
    /// uncommitted or unpushed change to them, in each host's checkout and job worktrees. Without, it
    /// gives the files that are being changed in more than one place.
    #[tool(annotations(title = "Find overlap", read_only_hint = true, open_world_hint = false))]
    async fn fleet_overlap(
        &self,
        Parameters(asked): Parameters<Overlap>,
    ) -> Result<Json<Answer>, Refusal> {
        let (hosts, fleet) = (self.hosts(asked.hosts.as_ref())?, &self.service.jobs().fleet);
        let report = fleet.overlap(&hosts, &asked.files).await?;
        let answer = Answer::of(&report, |it| Some(json!(it.result()?)));
        Ok(Json(answer.note("Changes to one path with the same `place` are one and the same.")))
    }
}

fn summary(delegation: &Delegation) -> Value {
    json!({
        "id": delegation.id,
        "job": delegation.metadata.ours.sender.as_ref().map(|sender| &sender.job),
        "title": delegation.title,
        "cwd": delegation.workspace_key.as_ref().or(delegation.cwd.as_ref()),
        "groupId": delegation.group_id,
        "status": delegation.status,
        "updatedAt": delegation.updated_at,
    })
}
