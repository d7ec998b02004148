//! The tool that collects deferred results, as many in each call as fit in a tool's result.

use std::collections::HashMap;

use rmcp::handler::server::common::Extension;
use rmcp::handler::server::wrapper::Parameters;
use rmcp::{Json, tool, tool_router};
use serde_json::{Value, json};

use super::McpServer;
use super::hosts::HostsParams;
use super::result::{
    NextCall, RESULT_BYTES, ToolError, ToolResult, clip, is_routine, without_nulls,
};
use super::transport::DeliverySlot;
use crate::protocol::deferred::DeferredRun;
use crate::text::one_line;

/// The command line uses the cursor `default`, so neither takes results from the other.
const CURSOR: &str = "mcp";

/// The bytes for deferred results. The rest is for their rows, and for the hosts that failed.
const RUN_BYTES: usize = RESULT_BYTES * 2 / 3;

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
        let (report, mut delivery) = queues.collect(&jobs.journal, &hosts, CURSOR, None).await?;

        let mut bytes_left = RUN_BYTES;
        let mut total = 0;
        let mut is_clipped = false;
        let mut fitting_runs = HashMap::new();
        for entry in &report.entries {
            let batch = entry.result().and_then(|result| result.reply.as_ref());
            let runs = batch.map_or(&[][..], |batch| &batch.intents);
            total += runs.len();
            let fitting = runs.iter().map_while(|run| {
                let mut clipped = false;
                let mut summary = clip(&summarize_run(&run.unpack()), RUN_BYTES / 2, &mut clipped);
                let size = summary.to_string().len();
                // Always include the first result, or a large one would block all others.
                bytes_left =
                    bytes_left.checked_sub(size).or((bytes_left == RUN_BYTES).then_some(0))?;
                summary["clipped"] = json!(clipped.then_some(true));
                is_clipped |= clipped;
                Some(summary)
            });
            fitting_runs.insert(entry.subject.host.as_str(), fitting.collect::<Vec<_>>());
        }
        // A result is given only once, so rows with results go first, ahead of failed hosts.
        let mut entries: Vec<_> = report.entries.iter().map(|entry| &**entry).collect();
        entries.sort_by_key(|entry| {
            (fitting_runs[entry.subject.host.as_str()].is_empty(), is_routine(entry.outcome.status))
        });
        let mut result = ToolResult::of_first(&report, entries, RESULT_BYTES - RUN_BYTES, |_| {
            Some(json!({"intents": []}))
        });
        let mut delivered = HashMap::new();
        for row in &mut result.results {
            let intents = &fitting_runs[row.host.as_str()];
            delivered.insert(row.host.clone(), intents.len());
            row.result = Some(without_nulls(json!({"intents": intents})));
        }
        delivery.limit(|host| delivered.get(host.as_str()).copied().unwrap_or(0));
        delivery_slot.put(delivery);

        if is_clipped {
            result = result
                .note("The user can read a `clipped` one with `codex-fleet deferred pull ID`.");
        }
        if let left @ 1.. = total - delivered.values().sum::<usize>() {
            result.next = Some(NextCall::new("fleet_collect", json!({"hosts": params.hosts})));
            result = result.note(format!("{left} more are waiting."));
        }
        Ok(Json(result))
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
