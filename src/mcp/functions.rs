//! The tools for a workspace's functions, with the names and arguments that codex-toys gives them.

use std::num::NonZeroU64;
use std::time::Duration;

use rmcp::handler::server::wrapper::Parameters;
use rmcp::schemars::{self, JsonSchema};
use rmcp::{Json, tool, tool_router};
use serde::Deserialize;
use serde_json::Value;

use super::McpServer;
use super::hosts::HostsArgument;
use super::result::{ToolError, ToolResult};
use crate::inventory::Host;
use crate::protocol::scripts::{FunctionCall, even_if_null};
use crate::protocol::{JsonText, ToyboxMethod};

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct FunctionsListParams {
    /// Names, groups, globs or ranges. Leave it out for every host.
    hosts: Option<HostsArgument>,
    timeout_ms: Option<NonZeroU64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct FunctionsDescribeParams {
    name: String,
    /// Names, groups, globs or ranges. Leave it out for every host.
    hosts: Option<HostsArgument>,
    timeout_ms: Option<NonZeroU64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct FunctionsCallParams {
    name: String,
    /// Any JSON that fits the function's `inputSchema`.
    #[serde(default, deserialize_with = "even_if_null")]
    params: Option<Value>,
    /// Names, groups, globs or ranges. It may be left out if there is only one host.
    hosts: Option<HostsArgument>,
    timeout_ms: Option<NonZeroU64>,
}

#[tool_router(router = function_tools, vis = "pub(super)")]
impl McpServer {
    /// List the functions that each host's workspace declares in .codex/functions.ts.
    #[tool(annotations(title = "List functions", read_only_hint = true, open_world_hint = false))]
    async fn functions_list(
        &self,
        Parameters(list): Parameters<FunctionsListParams>,
    ) -> Result<Json<ToolResult>, ToolError> {
        let hosts = self.hosts(list.hosts.as_ref())?;
        self.use_functions(&hosts, ToyboxMethod::FunctionsList, None, list.timeout_ms).await
    }

    /// Read the description and the schemas of one workspace function.
    #[tool(annotations(
        title = "Describe a function",
        read_only_hint = true,
        open_world_hint = false
    ))]
    async fn functions_describe(
        &self,
        Parameters(describe): Parameters<FunctionsDescribeParams>,
    ) -> Result<Json<ToolResult>, ToolError> {
        let hosts = self.hosts(describe.hosts.as_ref())?;
        let call = Some(FunctionCall { name: describe.name, params: None });
        self.use_functions(&hosts, ToyboxMethod::FunctionsDescribe, call, describe.timeout_ms).await
    }

    /// Call a workspace function on each of `hosts`, if the user has allowed this server to. A repeated
    /// call runs it again.
    #[tool(annotations(
        title = "Call a function",
        read_only_hint = false,
        destructive_hint = true
    ))]
    async fn functions_call(
        &self,
        Parameters(call): Parameters<FunctionsCallParams>,
    ) -> Result<Json<ToolResult>, ToolError> {
        let hosts = self.named_hosts(call.hosts.as_ref())?;
        let function =
            Some(FunctionCall { name: call.name, params: call.params.map(JsonText::of) });
        self.use_functions(&hosts, ToyboxMethod::FunctionsCall, function, call.timeout_ms).await
    }
}

impl McpServer {
    async fn use_functions(
        &self,
        hosts: &[Host],
        method: ToyboxMethod,
        call: Option<FunctionCall>,
        timeout_ms: Option<NonZeroU64>,
    ) -> Result<Json<ToolResult>, ToolError> {
        let timeout = timeout_ms.map(|limit| Duration::from_millis(limit.get()));
        let is_trusted = self.options.allows_functions;
        let report = self.service.functions(hosts, method, call, timeout, is_trusted).await?;
        self.respond(ToolResult::whole(&report))
    }
}
