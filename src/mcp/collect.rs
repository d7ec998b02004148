//! The tool that collects deferred results, as many at a time as an answer holds.

use std::collections::HashMap;

use rmcp::handler::server::wrapper::Parameters;
use rmcp::{Json, tool, tool_router};
use serde_json::{Value, json};

use super::Server;
use super::answer::{Answer, BUDGET, Call, Refusal, clip};
use super::hosts::OnHosts;
use crate::fleet::Entry;
use crate::fleet::deferred::Queues;
use crate::protocol::deferred::{Batch, Run};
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
    ) -> Result<Json<Answer>, Refusal> {
        let (hosts, jobs) = (self.hosts(on.hosts.as_ref())?, self.service.jobs());
        let queues = Queues::new(jobs.fleet.clone());
        let (mut report, mut delivery) =
            queues.collect(&jobs.journal, &hosts, CURSOR, None).await?;

        let (mut room, mut total, mut is_clipped) = (ROOM, 0, false);
        let mut taken = HashMap::new();
        for entry in &report.entries {
            let runs = runs(entry);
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
            taken.insert(entry.subject.host.clone(), fitting.collect::<Vec<_>>());
        }
        // Past the most rows, those that are left out are then the ones with nothing in them.
        report.entries.sort_by_key(|entry| taken[&entry.subject.host].is_empty());
        let mut answer =
            Answer::of(&report, |entry| Some(json!({"intents": taken[&entry.subject.host]})));

        let count = |result: &Value| Some(result["intents"].as_array()?.len());
        let given: HashMap<_, _> = (answer.results.iter())
            .filter_map(|row| Some((row.host.clone(), count(row.result.as_ref()?)?)))
            .collect();
        delivery.limit(|host| given.get(host.as_str()).copied().unwrap_or(0));
        // A cursor that was not moved is moved by the next collect, which repeats nothing.
        delivery.confirm().await?;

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

fn runs(entry: &Entry) -> Vec<Run> {
    entry.outcome.result_as::<Batch<Run>>().map(|batch| batch.intents).unwrap_or_default()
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
