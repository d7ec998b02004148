//! The tool that collects deferred results, as many at a time as an answer holds.

use std::collections::HashMap;

use rmcp::handler::server::common::Extension;
use rmcp::handler::server::wrapper::Parameters;
use rmcp::{Json, tool, tool_router};
use serde_json::{Value, json};

use super::Server;
use super::answer::{Answer, BUDGET, Call, Refusal, clip, is_routine, without_nulls};
use super::hosts::OnHosts;
use super::wire::Envelope;
use crate::fleet::deferred::Queues;
use crate::protocol::deferred::Run;
use crate::text::one_line;

/// Apart from the command line's `default`, so that neither takes results from the other.
const CURSOR: &str = "mcp";

/// For results. The rest is for the rows that hold them, and for the hosts that failed.
const ROOM: usize = BUDGET * 2 / 3;

#[tool_router(router = collect_tools, vis = "pub(super)")]
impl Server {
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
        Parameters(on): Parameters<OnHosts>,
        Extension(envelope): Extension<Envelope>,
    ) -> Result<Json<Answer>, Refusal> {
        let (hosts, jobs) = (self.hosts(on.hosts.as_ref())?, self.service.jobs());
        let queues = Queues::new(jobs.fleet.clone());
        let (report, mut delivery) = queues.collect(&jobs.journal, &hosts, CURSOR, None).await?;

        let (mut room, mut total, mut is_clipped) = (ROOM, 0, false);
        let mut taken = HashMap::new();
        for entry in &report.entries {
            let batch = entry.result().and_then(|result| result.reply.as_ref());
            let runs = batch.map_or(&[][..], |batch| &batch.intents);
            total += runs.len();
            let fitting = runs.iter().map_while(|run| {
                let mut clipped = false;
                let mut digest = clip(&digest(run), ROOM / 2, &mut clipped);
                let size = digest.to_string().len();
                // However large, the first goes, or it would hold up the others for ever.
                room = room.checked_sub(size).or((room == ROOM).then_some(0))?;
                (digest["clipped"], is_clipped) =
                    (json!(clipped.then_some(true)), is_clipped || clipped);
                Some(digest)
            });
            taken.insert(entry.subject.host.as_str(), fitting.collect::<Vec<_>>());
        }
        // Results are given once, so no number of failed hosts may crowd one out or have it cut.
        let mut entries: Vec<_> = report.entries.iter().map(|entry| &**entry).collect();
        entries.sort_by_key(|entry| {
            (taken[entry.subject.host.as_str()].is_empty(), is_routine(entry.outcome.status))
        });
        let mut answer =
            Answer::of_first(&report, entries, BUDGET - ROOM, |_| Some(json!({"intents": []})));
        let mut given = HashMap::new();
        for row in &mut answer.results {
            let intents = &taken[row.host.as_str()];
            given.insert(row.host.clone(), intents.len());
            row.result = Some(without_nulls(json!({"intents": intents})));
        }
        delivery.limit(|host| given.get(host.as_str()).copied().unwrap_or(0));
        envelope.enclose(delivery);

        if is_clipped {
            answer = answer
                .note("The user can read a `clipped` one with `codex-fleet deferred pull ID`.");
        }
        if let left @ 1.. = total - given.values().sum::<usize>() {
            answer.next = Some(Call::new("fleet_collect", json!({"hosts": on.hosts})));
            answer = answer.note(format!("{left} more are waiting."));
        }
        Ok(Json(answer))
    }
}

fn digest(run: &Run) -> Value {
    json!({
        "id": run.intent.id,
        "status": run.intent.status,
        "endedAt": run.intent.updated_at,
        "prompt": run.intent.target["prompt"].as_str().map(|prompt| one_line(prompt, 100)),
        "finalMessage": run.answer(),
        "output": run.output().filter(|_| run.answer().is_none()).map(Value::to_string),
        "error": run.intent.error,
        "hint": run.hint,
    })
}
