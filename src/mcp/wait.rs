//! Waits for a job for as long as the caller asks and its client allows, and reports progress meanwhile.

use std::collections::BTreeMap;
use std::time::Duration;

use rmcp::RoleServer;
use rmcp::model::ProgressNotificationParam;
use rmcp::service::RequestContext;
use tokio::time::Instant;

use super::McpServer;
use super::job_result::{AnswerTiming, JobParams};
use super::result::ToolResult;
use crate::fleet::job::JobSelection;
use crate::protocol::{Fault, FaultCode};

/// By default a wait returns within 8 s, and building the result takes some of that.
const DEFAULT_WAIT: Duration = Duration::from_millis(7500);

pub const LONGEST_WAIT_SECONDS: u64 = 3600;

/// How long before Codex would abandon the call a wait ends.
const CODEX_MARGIN: Duration = Duration::from_secs(10);

const CODEX_CLIENT: &str = "codex-mcp-client";

const PROGRESS_PERIOD: Duration = Duration::from_secs(5);

impl McpServer {
    /// Waits until `seconds` after `began`, which is when the call arrived.
    pub(super) async fn wait_for_job(
        &self,
        mut selection: JobSelection,
        params: JobParams,
        seconds: Option<u64>,
        began: Instant,
        context: &RequestContext<RoleServer>,
    ) -> Result<ToolResult, Fault> {
        let seconds = seconds.map(|seconds| seconds.min(LONGEST_WAIT_SECONDS));
        let asked = seconds.map_or(DEFAULT_WAIT, Duration::from_secs);
        // Codex's timeout is fixed: progress does not extend it.
        let is_codex = context.client_info().is_some_and(|client| client.name == CODEX_CLIENT);
        let codex_limit = self.options.codex_timeout.saturating_sub(CODEX_MARGIN).max(DEFAULT_WAIT);
        let limit = if is_codex { asked.min(codex_limit) } else { asked };

        let waiting = Box::pin(self.wait_with_progress(&mut selection, began, limit, context));
        let canceled = || Fault::new(FaultCode::Canceled, "the client has canceled the call");
        let has_run_out = context.ct.run_until_cancelled(waiting).await.ok_or_else(canceled)??;

        let state = self.service.monitor.state(selection).await?;
        let mut result = self.job_result(state, params, AnswerTiming::AtTheEnd).await;
        if let (Some(next), Some(seconds)) = (&mut result.next, seconds) {
            next.arguments.insert("waitSeconds".to_owned(), seconds.into());
        }
        Ok(match seconds {
            None if has_run_out => result.note("Add `waitSeconds`, such as 600, to wait longer."),
            Some(_) if has_run_out && limit < asked => result.note(format!(
                "A wait ends after {} s, since Codex's `tool_timeout_sec` for this server is {}.",
                limit.as_secs(),
                self.options.codex_timeout.as_secs()
            )),
            _ => result,
        })
    }

    /// Returns whether the time has run out.
    async fn wait_with_progress(
        &self,
        selection: &mut JobSelection,
        began: Instant,
        limit: Duration,
        context: &RequestContext<RoleServer>,
    ) -> Result<bool, Fault> {
        loop {
            if let Some(token) = context.meta.get_progress_token() {
                let progress = ProgressNotificationParam::new(token, began.elapsed().as_secs_f64())
                    .with_total(limit.as_secs_f64())
                    .with_message(count_statuses(selection));
                // If the client has gone, the server is about to end.
                let _ = context.peer.notify_progress(progress).await;
            }
            let period = limit.saturating_sub(began.elapsed()).min(PROGRESS_PERIOD);
            let has_run_out = self.service.monitor.wait(selection, period).await?;
            if !has_run_out || began.elapsed() >= limit {
                return Ok(has_run_out);
            }
        }
    }
}

/// For example, `3 ok, 1 running`.
fn count_statuses(selection: &JobSelection) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    selection.turns.iter().for_each(|turn| *counts.entry(turn.outcome.status).or_default() += 1);
    let counts: Vec<_> = counts.iter().map(|(status, count)| format!("{count} {status}")).collect();
    counts.join(", ")
}
