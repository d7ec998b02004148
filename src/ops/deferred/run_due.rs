//! Runs one queue's due intents and waits for their results, reconnecting if the link is lost. The
//! built-in toybox runs them by itself. codex-toys is started once for each intent, detached.

use std::collections::HashSet;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde_json::{Value, json};

use super::list::{QueueListing, TOYS_SCAN_LIMIT};
use super::{QueueClient, install_hint, outcome, unique_name, with_hint};
use crate::clock;
use crate::codex::threads::UNSTORED_NOTIFICATIONS;
use crate::protocol::deferred::{
    DeferredRun, HeldIntent, Intent, IntentStatus, NEVER_EXPIRES, ReadParams, RunDueParams,
    RunDueReply, file_stem, format_time, is_account_failure, parse_time,
};
use crate::protocol::rpc::{self, LINE_LIMIT, RpcMessage};
use crate::protocol::{Fault, FaultCode, Outcome, Status, ToyboxMethod, hint};
use crate::session::{ShellScript, parse_raw_reply};
use crate::text::pluralize;

/// A lease that ends within this time may end before codex-toys looks at it.
const LEASE_MARGIN: SignedDuration = SignedDuration::from_mins(2);

/// The state of `run-due` on one host, which shows how far it got if its future is dropped.
pub struct RunDueProgress {
    pub params: RunDueParams,
    pub so_far: RunDueReply,
}

impl RunDueProgress {
    /// Gives the host's outcome. `ending` is `None` if the user interrupted the command.
    pub fn conclude(self, ending: Option<Result<(), Fault>>) -> Outcome<RunDueReply> {
        let reply = self.so_far;
        let mut failed: Vec<_> = reply.executions.iter().collect();
        failed.retain(|run| run.intent.status == IntentStatus::Failed);
        let fault = match ending {
            None if !reply.started.is_empty() => {
                return Outcome::from(Status::Running).with_result(reply);
            }
            None => Some(Fault::new(FaultCode::Canceled, "interrupted")),
            Some(Err(fault)) if reply.started.is_empty() => Some(fault),
            Some(Err(fault)) if fault.code.status() == Status::Failed => Some(fault),
            Some(Err(fault)) => {
                let hint =
                    hint!["the host goes on with it; ", DeferredCollect, " brings the result"];
                Some(Fault { code: FaultCode::LinkLost, ..fault }.hint(hint))
            }
            Some(Ok(())) => failed.first().map(|first| Fault {
                code: FaultCode::TurnFailed,
                message: format!("{} failed", pluralize(failed.len(), "intent")),
                hint: with_hint(DeferredRun::from((*first).clone())).hint,
            }),
        };
        outcome([fault.as_slice(), &reply.unreadable].concat(), reply)
    }
}

impl QueueClient {
    pub async fn run_due(&mut self, progress: &mut RunDueProgress) -> Result<(), Fault> {
        progress.so_far.mode = self.mode;
        if !self.is_builtin() {
            return self.run_on_toys(progress).await;
        }
        let params = RunDueParams { detach: true, ..progress.params };
        progress.so_far = self.call(ToyboxMethod::DeferredRunDue, params).await?;
        while let Some(id) = progress.so_far.started.first() {
            let params = ReadParams { id: id.clone(), include_output: true, wait_ms: Some(30_000) };
            match self.call::<DeferredRun>(ToyboxMethod::DeferredRead, params).await {
                Ok(run) if run.intent.status.is_final() => {
                    progress.so_far.started.remove(0);
                    progress.so_far.executions.push(run.into());
                }
                Ok(_) => {}
                Err(fault) => self.reconnect(fault).await?,
            }
        }
        Ok(())
    }

    /// Runs the due intents one at a time, and stops once the provider has refused a turn.
    async fn run_on_toys(&mut self, progress: &mut RunDueProgress) -> Result<(), Fault> {
        let mut tried = HashSet::new();
        let mut began = None;
        let mut refusal: Option<Fault> = None;
        loop {
            let QueueListing { intents, unreadable, now } = self.list_toys_queue().await?;
            let began = *began.get_or_insert(now + SignedDuration::from_secs(1));
            let ToysPlan { next, ahead, claims, held } =
                ToysPlan::new(&intents, now, began, &tried, progress.params.rerun);
            let reply = &mut progress.so_far;
            reply.unreadable = unreadable;
            reply.held = held;
            let Some((index, intent)) = next else { return Ok(()) };
            if index >= TOYS_SCAN_LIMIT {
                let limit = format!("codex-toys sees only its {TOYS_SCAN_LIMIT} earliest intents");
                let message = format!("{} is due, but {limit}", intent.id);
                let hint = hint![DeferredPrune, " makes room; or ", install_hint()];
                return Err(Fault::new(FaultCode::TooLarge, message).hint(hint));
            }
            let stays_pending = |fault: Fault| Fault {
                message: format!("{} and all later intents stay pending: {fault}", intent.id),
                ..fault
            };
            if let Some(refusal) = refusal {
                let hint = hint!["run ", DeferredRunDue, " again once the provider takes turns"];
                return Err(stays_pending(refusal).hint(hint));
            }
            self.check_codex(intent).await.map_err(stays_pending)?;
            if !claims.is_empty() {
                self.replace_records("claims", claims).await?;
            }
            tracing::debug!(id = intent.id, "asking a detached codex-toys to run the intent");
            reply.started = vec![intent.id.clone()];
            let (done, mut notifications) = self.run_detached(intent, ahead + 1).await?;
            reply.started.clear();
            if done.executions.is_empty() {
                tried.insert(intent.id.clone());
            }
            tried.extend(done.executions.iter().map(|run| run.intent.id.clone()));
            if done.executions.len() > 1 {
                // Most notifications do not say which turn they belong to.
                notifications.clear();
            }
            for execution in done.executions {
                let mut run = DeferredRun::from(execution);
                self.judge(&mut run, std::mem::take(&mut notifications)).await?;
                let error = run.outcome().and_then(|outcome| outcome.error);
                refusal = refusal.or(error.filter(|fault| {
                    is_account_failure(fault.code) || fault.code == FaultCode::ModelAtCapacity
                }));
                reply.executions.push(run.into());
            }
        }
    }

    /// Calls `runDue` on a detached codex-toys, because its turn would die with our connection.
    /// Returns the reply, and the notifications that Codex sent meanwhile.
    async fn run_detached(
        &mut self,
        intent: &Intent,
        limit: usize,
    ) -> Result<(RunDueReply, Vec<RpcMessage>), Fault> {
        let id = unique_name("run-due");
        let method = self.session.wire_name(ToyboxMethod::DeferredRunDue);
        let mut calls = rpc::request(Some(1), ToyboxMethod::ToyboxInitialize.as_ref(), json!({}));
        // codex-toys does not resume a stored thread by itself.
        if let Some(thread_id) = intent.target.get("threadId").and_then(|id| id.as_str()) {
            let call = crate::codex::threads::resume_call(thread_id);
            calls.extend(rpc::request(Some(2), ToyboxMethod::AppCall.as_ref(), call));
        }
        let params = json!({"mode": self.mode, "limit": limit});
        let call = json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params});
        calls.extend(rpc::line(&call));

        let pattern = format!(r#""{id}"|"method":"({})""#, UNSTORED_NOTIFICATIONS.join("|"));
        let serve = self.session.serve_command(self.connection.launch());
        let start = format!("{} {serve}", self.script_text(&["op_detach", &id, &pattern]));
        let started = self.connection.run(ShellScript::raw_shell(start).input(calls.into()));
        match started.await {
            Ok(output) => drop(output.checked(FaultCode::StartFailed, "cannot start codex-toys")?),
            Err(fault) => self.reconnect(fault).await?,
        }
        let output = loop {
            match self.connection.run(self.script(&["op_await", &id]).limit(LINE_LIMIT)).await {
                Ok(output) => break output,
                Err(fault) => self.reconnect(fault).await?,
            }
        };
        let _ = self.connection.run(self.script(&["op_forget", &id])).await;
        let text = output.text();
        let messages: Vec<RpcMessage> =
            text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
        let unwrap =
            |message: &RpcMessage| RpcMessage::deserialize(message.params.get("message")?).ok();
        let notifications = messages.iter().filter_map(unwrap).collect();
        match messages.into_iter().find(|message| message.id == Some(Value::from(id.as_str()))) {
            Some(RpcMessage { error: Some(error), .. }) => Err(error.into()),
            Some(message) => Ok((parse_raw_reply(&method, message.result)?, notifications)),
            None => {
                let message = format!("codex-toys ended before it had a result for {}", intent.id);
                let hint =
                    "if it reads as running, only `deferred run-due --rerun` starts it again";
                let stderr = String::from_utf8_lossy(&output.stderr);
                Err(Fault::new(FaultCode::ProcessEnded, message).quoting(&stderr).hint(hint))
            }
        }
    }

    /// If `fault` is a lost link or a dead toybox, reopens the queue, for up to 4 connect timeouts.
    async fn reconnect(&mut self, fault: Fault) -> Result<(), Fault> {
        let is_transient = |fault: &Fault| {
            use FaultCode::*;
            matches!(fault.code, LinkLost | ProcessEnded | ConnectFailed | ConnectTimeout)
        };
        if !is_transient(&fault) {
            return Err(fault);
        }
        let deadline = clock::now() + 4 * self.connection.options().connect_timeout;
        tracing::debug!(%fault, "reconnecting to the queue");
        let pauses = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(100))
            .with_max_delay(Duration::from_secs(3));
        for pause in pauses.without_max_times().build() {
            tokio::time::sleep(pause).await;
            match Self::open(self.connection.clone(), self.mode).await {
                Ok(queue) => {
                    *self = queue;
                    return Ok(());
                }
                Err(again) if is_transient(&again) && clock::now() < deadline => {}
                Err(_) => break,
            }
        }
        Err(Fault { code: FaultCode::LinkLost, ..fault })
    }
}

/// How to make codex-toys run exactly one intent. It runs the earliest intents that it takes to be
/// due, and cannot be told which. It does skip an intent that has a claim.
#[derive(Default)]
struct ToysPlan<'a> {
    /// The intent to run, with its index in the queue.
    next: Option<(usize, &'a Intent)>,
    /// How many skipped intents come before it. They count against the `limit` of `runDue`.
    ahead: usize,
    /// The claims to write first, as lines for `op_replace`.
    claims: String,
    held: Vec<HeldIntent>,
}

impl<'a> ToysPlan<'a> {
    /// `began` is when `run-due` started, and `tried` has the ids that it has offered to codex-toys.
    fn new(
        intents: &'a [Intent],
        now: Timestamp,
        began: Timestamp,
        tried: &HashSet<String>,
        rerun: bool,
    ) -> Self {
        let soon = format_time(now + LEASE_MARGIN);
        let now = format_time(now);
        let mut plan = Self::default();
        for (index, intent) in intents.iter().enumerate() {
            let due = parse_time(&intent.run_at, &TimeZone::UTC).unwrap_or(Timestamp::MIN);
            let is_pending = intent.status == IntentStatus::Pending;
            let has_lapsed = intent.has_lapsed(&now);
            let is_wanted = (is_pending && due <= began) || (has_lapsed && rerun);
            // Compared as text, a time with an offset can look earlier than it is.
            let looks_early = intent.run_at <= soon && intent.run_at < format_time(due);
            if is_wanted && tried.contains(&intent.id) {
                let reason = "codex-toys passed over it: it is claimed, waits for another \
                              intent, or has a runAt that is not in UTC";
                plan.held.push(HeldIntent { id: intent.id.clone(), reason: reason.to_owned() });
            } else if is_wanted && plan.next.is_none() {
                plan.claims.extend(has_lapsed.then(|| claim(intent, &now)));
                plan.next = Some((index, intent));
            } else if intent.has_lapsed(&soon) && !rerun {
                plan.claims += &claim(intent, NEVER_EXPIRES);
                plan.held.extend(has_lapsed.then(|| HeldIntent::lapsed(&intent.id)));
            } else if is_pending && due > began && looks_early {
                plan.claims += &claim(intent, &format_time(due));
            }
            let looks_due = has_lapsed || (is_pending && intent.run_at <= now);
            plan.ahead += usize::from(plan.next.is_none() && looks_due);
        }
        plan
    }
}

/// A line for `op_replace` that claims the intent until `until`, under its current attempt id.
fn claim(intent: &Intent, until: &str) -> String {
    let claim = json!({
        "intentId": intent.id,
        "attemptId": intent.lease.as_ref().map_or("none", |lease| &lease.attempt_id),
        "claimedAt": intent.updated_at,
        "leaseExpiresAt": until,
        "executorId": "codex-fleet",
    });
    format!("{} {claim}\n", file_stem(&intent.id))
}
