//! Judges the deferred turns that codex-toys runs.
//!
//! codex-toys marks an intent completed whenever Codex says so of the turn, even if every edit
//! failed, and never says why a turn failed. This gives it the status and error of `turn run`.

use serde_json::{Value, json};

use super::QueueClient;
use crate::codex::readiness::{CheckFinding, ReadinessChecks};
use crate::codex::threads::StoredTurn;
use crate::protocol::deferred::{
    DeferredRun, Intent, IntentStatus, OUTCOME_KEY, file_stem, turn_target,
};
use crate::protocol::rpc::RpcMessage;
use crate::protocol::{Fault, MessageKind, TurnResult};

impl QueueClient {
    /// Fails if Codex could run no tool in the intent's turn, which would still be marked completed.
    pub(super) async fn check_codex(&self, intent: &Intent) -> Result<(), Fault> {
        let Ok(Some(turn)) = turn_target(&intent.target) else { return Ok(()) };
        let readiness =
            ReadinessChecks::read(&self.connection, &self.session, &turn.options).await?;
        let mut findings = Vec::from_iter(readiness.missing_programs().await);
        // A permission profile may need no sandbox.
        if turn.options.permissions.is_none() {
            findings.push(readiness.sandbox().await);
        }
        findings.into_iter().try_for_each(|finding| match finding {
            CheckFinding::Failure(fault) => Err(fault),
            CheckFinding::Fine(_) | CheckFinding::Warning(_) => Ok(()),
        })
    }

    /// Corrects `run` if codex-toys ran it and nobody has judged it, and the intent's file so that
    /// `list` and other controllers agree. `notifications` are the turn's, if we have them.
    pub(super) async fn judge(
        &self,
        run: &mut DeferredRun,
        notifications: Vec<RpcMessage>,
    ) -> Result<(), Fault> {
        if self.is_builtin() || run.intent.kind() != "turn" || run.outcome().is_some() {
            return Ok(());
        }
        let stored = run.output().map_or(&Value::Null, |output| &output["turn"]);
        let turn_id = stored["turnId"].as_str().unwrap_or_default();
        let Some(turn) = StoredTurn::rebuild(&stored["thread"], turn_id, notifications) else {
            return Ok(());
        };
        let mut outcome = turn.judge(&self.connection).await?;
        let answer = run.answer().unwrap_or_default();
        let TurnResult { mut messages, warnings, .. } = outcome.result.take().unwrap_or_default();
        messages.retain(|message| match message.kind {
            MessageKind::Answer => !answer.contains(&message.text),
            kind => kind.is_urgent(),
        });
        let outcome = outcome.with_result(TurnResult { messages, warnings, ..Default::default() });

        let intent = &mut run.intent;
        if let Some(fault) = &outcome.error {
            tracing::debug!(id = intent.id, code = %fault.code, "the turn that codex-toys ran failed");
            intent.status = IntentStatus::Failed;
            intent.error = Some(fault.message.clone());
            intent.rest.shift_remove("completedAt");
        }
        let source = intent.rest.entry("source").or_insert(json!({}));
        if let Some(source) = source.as_object_mut() {
            source.insert(OUTCOME_KEY.to_owned(), json!(outcome));
        }
        let line = format!("{} {}\n", file_stem(&intent.id), json!(intent));
        if let Err(fault) = self.replace_records("intents", line).await {
            tracing::debug!(%fault, "cannot store the outcome, so the next reader judges it again");
        }
        Ok(())
    }
}
