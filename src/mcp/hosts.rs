//! Tools that look at hosts: what they are, whether they are ready, and their folders.

use std::sync::Arc;

use rmcp::handler::server::wrapper::Parameters;
use rmcp::schemars::{self, JsonSchema};
use rmcp::{Json, tool, tool_router};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Server;
use super::answer::{Answer, Call, Refusal};
use crate::fleet::{CALL_TIMEOUT, Entry, Report, Subject, Visit};
use crate::inventory::Host;
use crate::ops::folders::{self, Page, Subfolder};
use crate::ops::preflight::{Preflight, Verdict, preflight};
use crate::protocol::{Code, Fault, Outcome};

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "`hosts` is a pattern such as \"all\", or a list of names")]
#[schemars(inline)]
pub enum Hosts {
    Pattern(String),
    List(Vec<String>),
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OnHosts {
    /// Names, groups, globs or ranges, such as "gpu[01-04],!gpu03". Leave it out for every host.
    pub hosts: Option<Hosts>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Browse {
    /// One host's name. It may be left out if there is only one.
    host: Option<String>,
    /// From the host's workspace, such as "services/api". Leave it out for the workspace itself.
    path: Option<String>,
    /// The `nextCursor` of the page before.
    cursor: Option<String>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Folders {
    host: String,
    path: String,
    folders: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    next_cursor: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    next: Option<Call>,
}

impl Hosts {
    pub fn pattern(&self) -> String {
        match self {
            Self::Pattern(pattern) => pattern.clone(),
            Self::List(terms) => terms.join(","),
        }
    }
}

#[tool_router(router = host_tools, vis = "pub(super)")]
impl Server {
    /// List the hosts that you may use, with the groups, workspace and sandbox of each.
    /// Call this first. It contacts no host, so it does not say which are up: fleet_preflight does.
    /// A sandbox that is not listed is decided by the host's own Codex configuration.
    #[tool(annotations(title = "List hosts", read_only_hint = true, open_world_hint = false))]
    async fn fleet_hosts(
        &self,
        Parameters(on): Parameters<OnHosts>,
    ) -> Result<Json<Answer>, Refusal> {
        let entry = |host: Host| {
            let mut result = json!({
                "workspace": host.launch.cwd,
                "groups": Some(host.groups).filter(|groups| !groups.is_empty()),
            });
            json!(host.turn).as_object().into_iter().flatten().for_each(|(key, value)| {
                result[key] = value.clone();
            });
            let subject = Subject { host: host.name, task: None };
            Arc::new(Entry { subject, outcome: Outcome::ok(result), duration_ms: None })
        };
        let entries = self.hosts(on.hosts.as_ref())?.into_iter().map(entry).collect();
        let answer = Answer::whole(&Report { job: None, entries });
        Ok(Json(answer.note("No host was contacted: `ok` means only that you may use it.")))
    }

    /// Check that hosts are ready for a job: reachable, with Codex installed and logged in, and a
    /// sandbox that starts. It calls no model and changes nothing. Use it when a host has failed, or
    /// before a large job. Only the checks that did not pass are listed; their hints are for the user.
    #[tool(annotations(title = "Check hosts", read_only_hint = true, open_world_hint = false))]
    async fn fleet_preflight(
        &self,
        Parameters(on): Parameters<OnHosts>,
    ) -> Result<Json<Answer>, Refusal> {
        let hosts = self.hosts(on.hosts.as_ref())?;
        let report =
            self.each(&hosts, async |visit| Ok(preflight(&visit.site, &visit.host).await)).await;
        Ok(Json(Answer::of(&report, |entry| {
            let Preflight { toybox, mut checks } = entry.result()?.clone();
            let error = entry.outcome.error.as_ref().map(|fault| &fault.message);
            checks.retain(|check| check.status != Verdict::Ok && Some(&check.detail) != error);
            Some(json!({"toybox": toybox, "checks": Some(checks).filter(|it| !it.is_empty())}))
        })))
    }

    /// List the folders directly inside one folder of a host's workspace, to find a `cwd` for
    /// codex_job_start. It gives up to 100 names, and `nextCursor` if there are more. It lists no
    /// files, links, hidden or credential folders, and nothing outside the workspace.
    #[tool(annotations(title = "List folders", read_only_hint = true, open_world_hint = false))]
    async fn codex_folders(
        &self,
        Parameters(browse): Parameters<Browse>,
    ) -> Result<Json<Folders>, Refusal> {
        let host = self.one_host(browse.host.clone())?;
        let folder = subfolder(browse.path.as_deref().unwrap_or_default())?;
        let list = |visit: Visit| {
            let (folder, after) = (folder.clone(), browse.cursor.clone());
            async move { folders::list(&visit.site, &folder, after.as_deref()).await.map(Outcome::ok) }
        };
        let report = self.each(std::slice::from_ref(&host), list).await;
        let outcome = &report.entries[0].outcome;
        outcome.error.clone().map_or(Ok(()), Err)?;
        let Page { names, next } =
            outcome.result.clone().expect("a listing without an error has a page");
        let call = |cursor| Call::new("codex_folders", Browse { cursor: Some(cursor), ..browse });
        Ok(Json(Folders {
            host: host.name.to_string(),
            path: folder.as_str().to_owned(),
            folders: names,
            next_cursor: next.clone(),
            next: next.map(call),
        }))
    }
}

impl Server {
    /// Never empty.
    pub(super) fn hosts(&self, hosts: Option<&Hosts>) -> Result<Vec<Host>, Fault> {
        let pattern = hosts.map_or_else(|| "all".to_owned(), Hosts::pattern);
        self.service.hosts(Some(&pattern)).map_err(|fault| match fault.hint {
            Some(_) => fault,
            None => fault.hint("fleet_hosts lists the hosts that you may use"),
        })
    }

    pub(super) fn one_host(&self, name: Option<String>) -> Result<Host, Fault> {
        let hosts = <[Host; 1]>::try_from(self.hosts(name.map(Hosts::Pattern).as_ref())?);
        hosts.map(|[host]| host).map_err(|hosts| {
            Fault::new(Code::BadRequest, format!("this is for one host, not {}", hosts.len()))
                .hint("give `host` one name from fleet_hosts")
        })
    }

    pub(super) async fn each<T: crate::fleet::HostResult, F>(
        &self,
        hosts: &[Host],
        op: impl Fn(Visit) -> F,
    ) -> Report<T>
    where
        F: Future<Output = Result<Outcome<T>, Fault>> + Send + 'static,
    {
        self.service.jobs().fleet.each(hosts, CALL_TIMEOUT, op).await
    }
}

pub fn subfolder(path: &str) -> Result<Subfolder, Fault> {
    path.parse().map_err(|fault: Fault| {
        fault.hint("give a path such as \"services/api\"; codex_folders lists the folders")
    })
}
