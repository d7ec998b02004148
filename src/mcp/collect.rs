//! The tool that collects deferred results, as many in each call as fit in a tool's result.

use std::collections::HashMap;

use rmcp::handler::server::common::Extension;
use rmcp::handler::server::wrapper::Parameters;
use rmcp::{Json, tool, tool_router};
use serde_json::{Value, json};

use super::McpServer;
use super::hosts::HostsParams;
use super::result::{NextCall, ToolError, ToolResult, without_nulls};
use super::size::{RESULT_COST, cost};
use super::transport::DeliverySlot;
use crate::protocol::deferred::DeferredRun;
use crate::text::one_line;

/// The command line uses the cursor `default`, so neither takes results from the other.
const CURSOR: &str = "mcp";

/// The cost of the deferred results in one call. The rest is for the hosts that failed.
const RUNS_COST: usize = RESULT_COST * 2 / 3;

/// The cost of a row, apart from its host's name and its results.
const ROW_COST: usize = 150;

/// More results than fit in one call.
const PAGE: usize = RUNS_COST / ROW_COST + 1;

#[tool_router(router = collect_tools, vis = "pub(super)")]
impl McpServer {
    /// Collect the results of deferred turns, which the user queued with `codex-fleet deferred`, that
    /// have finished since your last collect. Each is given once, and the user still gets them all. If
    /// there is a `next`, more are waiting. For the result of a job, use codex_job_wait and not this.
    #[tool(annotations(
        title = "Collect deferred results",
        read_only_hint = false,
        destructive_hint = false,
        open_world_hint = false
    ))]
    async fn fleet_collect(
        &self,
        Parameters(params): Parameters<HostsParams>,
        Extension(delivery_slot): Extension<DeliverySlot>,
    ) -> Result<Json<ToolResult>, ToolError> {
        let hosts = self.hosts(params.hosts.as_ref())?;
        let jobs = &self.service.jobs;
        let queues = self.service.queues();
        let (report, mut delivery) =
            queues.collect(&jobs.journal, &hosts, CURSOR, None, Some(PAGE)).await?;

        let mut cost_left = RUNS_COST;
        let mut total = delivery.left_in_journal;
        let mut delivered = HashMap::new();
        let mut result = ToolResult::of(&report, |entry| {
            let batch = entry.result().and_then(|result| result.reply.as_ref());
            let runs = batch.map_or(&[][..], |batch| &batch.intents);
            total += runs.len();
            let fitting = runs.iter().map_while(|run| {
                let summary = without_nulls(summarize_run(&run.unpack()));
                let size = cost(&summary) + cost(&entry.subject.host) + ROW_COST;
                // Always include the first result, or a large one would block all others.
                cost_left = cost_left.checked_sub(size).or((cost_left == RUNS_COST).then_some(0))?;
                Some(summary)
            });
            let intents: Vec<_> = fitting.collect();
            if !intents.is_empty() {
                delivered.insert(entry.subject.host.to_string(), intents.len());
            }
            Some(json!({"intents": intents}))
        });
        // A result is given only once, so rows with results go first, ahead of failed hosts.
        result.results.sort_by_key(|row| !delivered.contains_key(&row.host));
        result.leading_rows = delivered.len();
        delivery.limit(|host| delivered.get(host.as_str()).copied().unwrap_or(0));
        delivery_slot.put(delivery);

        if let left @ 1.. = total - delivered.values().sum::<usize>() {
            result.next = Some(NextCall::new("fleet_collect", json!({"hosts": params.hosts})));
            result = result.note(format!("{left} more are waiting."));
        }
        self.respond(result)
    }
}

fn summarize_run(run: &DeferredRun) -> Value {
    json!({
        "id": run.intent.id,
        "status": run.intent.status,
        "job": run.job(),
        "endedAt": run.intent.updated_at,
        "prompt": run.intent.target["prompt"].as_str().map(|prompt| one_line(prompt, 100)),
        "finalMessage": run.answer(),
        "remarks": Some(run.remarks()).filter(|remarks| !remarks.is_empty()),
        "output": run.output().filter(|_| run.answer().is_none()).map(Value::to_string),
        "error": run.intent.error,
        "hint": run.hint,
    })
}
