//! The tools that list hosts, check that they are ready and list their folders, and `fleet_more`.

use std::sync::Arc;

use rmcp::handler::server::wrapper::Parameters;
use rmcp::schemars::{self, JsonSchema};
use rmcp::{Json, tool, tool_router};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::McpServer;
use super::result::{NextCall, ToolError, ToolResult, without_nulls};
use super::size::{RESULT_COST, cost};
use crate::fleet::{CALL_TIMEOUT, FleetReport, ReportEntry, ReportSubject, WorkContext};
use crate::inventory::Host;
use crate::ops::folders::{self, FolderPage, SubfolderPath};
use crate::ops::preflight::{CheckStatus, PreflightResult};
use crate::protocol::{Fault, FaultCode, Outcome};

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "`hosts` is a pattern such as \"all\", or a list of names")]
#[schemars(inline)]
pub enum HostsArgument {
    Pattern(String),
    List(Vec<String>),
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HostsParams {
    /// Names, groups, globs or ranges, such as "gpu[01-04],!gpu03". Leave it out for every host.
    pub hosts: Option<HostsArgument>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct FoldersParams {
    /// One host's name. It may be left out if there is only one.
    host: Option<String>,
    /// From the host's workspace, such as "services/api". Leave it out for the workspace itself.
    path: Option<String>,
    /// The `nextCursor` of the page before.
    cursor: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct MoreParams {
    /// From a result's `more`, or from a `clipped` row.
    cursor: String,
}

#[serde_with::skip_serializing_none]
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct FoldersResult {
    host: String,
    path: String,
    folders: Vec<String>,
    next_cursor: Option<String>,
    next: Option<NextCall>,
}

impl HostsArgument {
    pub fn pattern(&self) -> String {
        match self {
            Self::Pattern(pattern) => pattern.clone(),
            Self::List(terms) => terms.join(","),
        }
    }
}

#[tool_router(router = host_tools, vis = "pub(super)")]
impl McpServer {
    /// List the hosts that you may use, with the groups, workspace and sandbox of each.
    /// Call this first. It contacts no host, so it does not say which are up: fleet_preflight does.
    /// A sandbox that is not listed is decided by the host's own Codex configuration.
    #[tool(annotations(title = "List hosts", read_only_hint = true, open_world_hint = false))]
    async fn fleet_hosts(
        &self,
        Parameters(params): Parameters<HostsParams>,
    ) -> Result<Json<ToolResult>, ToolError> {
        let entry = |host: Host| {
            let repos: Vec<_> = host.allowed.repos.iter().map(ToString::to_string).collect();
            let mut result = json!({
                "workspace": host.launch.cwd,
                "groups": Some(host.groups).filter(|groups| !groups.is_empty()),
                "allowRepos": Some(repos).filter(|repos| !repos.is_empty()),
                "allowCommands": Some(host.allowed.commands).filter(|all| !all.is_empty()),
            });
            for (key, value) in json!(host.turn).as_object().into_iter().flatten() {
                result[key] = value.clone();
            }
            let subject = ReportSubject { host: host.name, task: None };
            let outcome = Outcome::ok(without_nulls(result));
            Arc::new(ReportEntry { subject, outcome, duration_ms: None })
        };
        let entries = self.hosts(params.hosts.as_ref())?.into_iter().map(entry).collect();
        let answer = ToolResult::whole(&FleetReport { job: None, entries });
        self.respond(answer.note("No host was contacted: `ok` means only that you may use it."))
    }

    /// Check that hosts are ready for a job: reachable, with Codex installed and logged in, and a
    /// sandbox that starts. It calls no model and changes nothing. Use it when a host has failed, or
    /// before a large job. Only the checks that did not pass are listed; their hints are for the user.
    #[tool(annotations(title = "Check hosts", read_only_hint = true, open_world_hint = false))]
    async fn fleet_preflight(
        &self,
        Parameters(params): Parameters<HostsParams>,
    ) -> Result<Json<ToolResult>, ToolError> {
        let hosts = self.hosts(params.hosts.as_ref())?;
        let report = self.service.jobs.fleet.preflight(&hosts).await;
        self.respond(ToolResult::of(&report, |entry| {
            let PreflightResult { toybox, mut checks, .. } = entry.result()?.clone();
            let error = entry.outcome.error.as_ref().map(|fault| &fault.message);
            checks.retain(|check| check.status != CheckStatus::Ok && Some(&check.detail) != error);
            let checks = Some(checks).filter(|checks| !checks.is_empty());
            Some(json!({"toybox": toybox, "checks": checks}))
        }))
    }

    /// List the folders directly inside one folder of a host's workspace, to find a `cwd` for
    /// codex_job_start. It gives up to 100 names, and `nextCursor` if there are more. It lists no
    /// files, hidden or credential folders, and nothing outside the workspace.
    #[tool(annotations(title = "List folders", read_only_hint = true, open_world_hint = false))]
    async fn codex_folders(
        &self,
        Parameters(params): Parameters<FoldersParams>,
    ) -> Result<Json<FoldersResult>, ToolError> {
        let host = self.one_host(params.host.clone())?;
        let folder: SubfolderPath = params.path.as_deref().unwrap_or_default().parse()?;
        let list = |context: WorkContext| {
            let folder = folder.clone();
            let after = params.cursor.clone();
            async move {
                folders::list(&context.connection, &folder, after.as_deref()).await.map(Outcome::ok)
            }
        };
        let fleet = &self.service.jobs.fleet;
        let report = fleet.each_host(std::slice::from_ref(&host), CALL_TIMEOUT, list).await;
        let outcome = &report.entries[0].outcome;
        outcome.error.clone().map_or(Ok(()), Err)?;
        let FolderPage { mut names, mut next } =
            outcome.result.clone().expect("a listing without an error has a page");
        // The path is in the result twice, and the last name three times.
        let budget = (RESULT_COST * 3 / 4).saturating_sub(2 * cost(&params.path));
        while names.len() > 1 && cost(&names) > budget {
            names.pop();
            next = names.last().cloned();
        }
        let next_page = FoldersParams { cursor: next.clone(), ..params };
        Ok(Json(FoldersResult {
            host: host.name.to_string(),
            path: folder.as_str().to_owned(),
            folders: names,
            next: next.is_some().then(|| NextCall::new("codex_folders", next_page)),
            next_cursor: next,
        }))
    }

    /// Read on in a result that was cut to fit. A row comes as `parts`, each with its path in `at`. A
    /// long text goes on in the first part of the next page.
    #[tool(annotations(title = "Read more", read_only_hint = true, open_world_hint = false))]
    async fn fleet_more(
        &self,
        Parameters(params): Parameters<MoreParams>,
    ) -> Result<Json<ToolResult>, ToolError> {
        Ok(Json(self.pages.later_page(&params.cursor)?))
    }
}

impl McpServer {
    /// The server's hosts that the argument selects, or all of them. Fails if there are none.
    pub(super) fn hosts(&self, hosts: Option<&HostsArgument>) -> Result<Vec<Host>, Fault> {
        let pattern = hosts.map_or_else(|| "all".to_owned(), HostsArgument::pattern);
        self.service.scope.select(&pattern).map_err(|fault| match fault.hint {
            Some(_) => fault,
            None => fault.hint("fleet_hosts lists the hosts that you may use"),
        })
    }

    /// For a call with effects, which goes to several hosts only if the agent has named them.
    pub(super) fn named_hosts(&self, argument: Option<&HostsArgument>) -> Result<Vec<Host>, Fault> {
        let hosts = self.hosts(argument)?;
        if argument.is_none() && hosts.len() > 1 {
            let message = format!("this server has {} hosts, so give `hosts`", hosts.len());
            return Err(Fault::new(FaultCode::BadRequest, message).hint("fleet_hosts lists them"));
        }
        Ok(hosts)
    }

    fn one_host(&self, name: Option<String>) -> Result<Host, Fault> {
        let hosts = <[Host; 1]>::try_from(self.hosts(name.map(HostsArgument::Pattern).as_ref())?);
        hosts.map(|[host]| host).map_err(|hosts| {
            Fault::new(FaultCode::BadRequest, format!("this is for one host, not {}", hosts.len()))
                .hint("give `host` one name from fleet_hosts")
        })
    }
}
