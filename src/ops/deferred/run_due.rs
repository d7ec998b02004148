//! Running what is due and waiting for it, through lost links.

use std::collections::HashSet;
use std::time::Duration;

use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde_json::{Value, json};

use super::list::{Census, HORIZON};
use super::{Queue, explained, install_hint, outcome, token_for};
use crate::clock;
use crate::codex::threads::UNSTORED_NOTIFICATIONS;
use crate::protocol::deferred::{
    Executions, Held, Intent, NEVER, Run, State, file_name, instant, is_account_failure, stamp,
};
use crate::protocol::rpc::{self, LINE_LIMIT, Message};
use crate::protocol::{Code, Fault, Outcome, Status, hint};
use crate::session::{Script, codex_args, read_result};
use crate::text::{count, quote_all, quote_path};

/// A lease that ends within this time may end before codex-toys looks at it.
const MARGIN: SignedDuration = SignedDuration::from_mins(2);

/// A `run-due` on one host. It can be dropped at any point and still say how far it has come.
pub struct Running {
    /// Sends again the prompt of an intent that was started and left no result.
    pub rerun: bool,
    /// Lets the built-in toybox run a found intent that reaches outside the workspace.
    pub trust_found: bool,
    pub slots: usize,
    /// Of each turn that the built-in toybox takes up.
    pub limit: Option<Duration>,
    pub so_far: Executions,
}

impl Running {
    /// `ending` is `None` if we left before the end.
    pub fn conclude(self, ending: Option<Result<(), Fault>>) -> Outcome<Executions> {
        let reply = self.so_far;
        let failed: Vec<_> =
            reply.executions.iter().filter(|it| it.intent.status == State::Failed).collect();
        let fault = match ending {
            None if !reply.started.is_empty() => {
                return Outcome::from(Status::Running).with_result(reply);
            }
            None => Some(Fault::new(Code::Canceled, "interrupted")),
            Some(Err(fault)) if reply.started.is_empty() => Some(fault),
            Some(Err(fault)) if fault.code.status() == Status::Failed => Some(fault),
            Some(Err(fault)) => Some(Fault { code: Code::LinkLost, ..fault }.hint(hint![
                "the host goes on with it; ",
                DeferredCollect,
                " brings the result"
            ])),
            Some(Ok(())) => failed.first().map(|first| Fault {
                code: Code::TurnFailed,
                message: format!("{} failed", count(failed.len(), "intent")),
                hint: explained(Run::from((*first).clone())).hint,
            }),
        };
        outcome([fault.as_slice(), &reply.unreadable].concat(), reply)
    }
}

impl Queue {
    pub async fn run_due(&mut self, running: &mut Running) -> Result<(), Fault> {
        running.so_far.mode = self.mode;
        if !self.is_builtin() {
            return self.run_on_toys(running).await;
        }
        let params = json!({
            "detach": true,
            "rerun": running.rerun,
            "trustFound": running.trust_found,
            "slots": running.slots,
            "timeoutMs": running.limit.map_or(0, |limit| limit.as_millis() as u64),
        });
        running.so_far = self.call("runDue", params).await?;
        while let Some(id) = running.so_far.started.first() {
            let params = json!({"id": id, "includeOutput": true, "waitMs": 30_000});
            match self.call::<Run>("read", params).await {
                Ok(run) if run.intent.status.is_final() => {
                    running.so_far.started.remove(0);
                    running.so_far.executions.push(run.into());
                }
                Ok(_) => {}
                Err(fault) => self.reconnect(fault).await?,
            }
        }
        Ok(())
    }

    /// codex-toys runs the earliest intents that it takes to be due, and cannot be told which. Those
    /// that it must not run are given a claim, which it honours; but they count against its limit.
    async fn run_on_toys(&mut self, running: &mut Running) -> Result<(), Fault> {
        let mut tried = HashSet::new();
        let mut began = None;
        let mut refusal: Option<Fault> = None;
        loop {
            let Census { intents, unreadable, now } = self.census().await?;
            let began = *began.get_or_insert(now + SignedDuration::from_secs(1));
            let (now_text, soon) = (stamp(now), stamp(now + MARGIN));
            let reply = &mut running.so_far;
            (reply.unreadable, reply.held) = (unreadable, Vec::new());
            let (mut claims, mut next, mut ahead) = (String::new(), None, 0);
            for (rank, intent) in intents.iter().enumerate() {
                let due = instant(&intent.run_at, &TimeZone::UTC).unwrap_or(Timestamp::MIN);
                let is_pending = intent.status == State::Pending;
                let has_lapsed = intent.has_lapsed(&now_text);
                let is_wanted = (is_pending && due <= began) || (has_lapsed && running.rerun);
                if is_wanted && next.is_none() && !tried.contains(&intent.id) {
                    if has_lapsed {
                        claims += &claim(intent, &now_text);
                    }
                    next = Some((rank, intent));
                    continue;
                } else if is_wanted && tried.contains(&intent.id) {
                    let reason = "codex-toys passed over it: it is claimed, waits for another \
                                  intent, or has a runAt that is not in UTC";
                    reply.held.push(Held { id: intent.id.clone(), reason: reason.to_owned() });
                } else if intent.has_lapsed(&soon) && !running.rerun {
                    claims += &claim(intent, NEVER);
                    reply.held.extend(has_lapsed.then(|| Held::lapsed(&intent.id)));
                } else if is_pending
                    && intent.run_at <= soon
                    && due > began
                    && intent.run_at < stamp(due)
                {
                    // Its time has an offset, which makes it look due.
                    claims += &claim(intent, &stamp(due));
                }
                let looks_due = has_lapsed || (is_pending && intent.run_at <= now_text);
                ahead += usize::from(next.is_none() && looks_due);
            }
            let Some((rank, intent)) = next else { return Ok(()) };
            if rank >= HORIZON {
                let message = format!(
                    "{} is due, but codex-toys sees only its {HORIZON} earliest intents",
                    intent.id
                );
                return Err(Fault::new(Code::TooLarge, message).hint(hint![
                    DeferredPrune,
                    " makes room; or ",
                    install_hint()
                ]));
            }
            let stays_pending = |fault: Fault| Fault {
                message: format!("{} and all later intents stay pending: {fault}", intent.id),
                ..fault
            };
            if let Some(refusal) = refusal {
                let hint = "run `codex-fleet deferred run-due` again once the provider takes turns";
                return Err(stays_pending(refusal).hint(hint));
            }
            self.check_codex(intent).await.map_err(stays_pending)?;
            if !claims.is_empty() {
                self.replace_records("claims", claims).await?;
            }
            reply.started = vec![intent.id.clone()];
            let (done, mut notifications) = self.run_detached(intent, ahead + 1).await?;
            reply.started.clear();
            if done.executions.is_empty() {
                tried.insert(intent.id.clone());
            }
            tried.extend(done.executions.iter().map(|it| it.intent.id.clone()));
            if done.executions.len() > 1 {
                // Most notifications do not say which turn they belong to.
                notifications.clear();
            }
            for execution in done.executions {
                let mut run = Run::from(execution);
                self.judge(&mut run, std::mem::take(&mut notifications)).await?;
                let error = run.outcome().and_then(|outcome| outcome.error);
                refusal = refusal.or(error.filter(|fault| {
                    is_account_failure(fault.code) || fault.code == Code::ModelAtCapacity
                }));
                reply.executions.push(run.into());
            }
        }
    }

    /// A turn of codex-toys dies with its toybox, so that gets no connection to lose. Codex's
    /// notifications come back beside the reply.
    async fn run_detached(
        &mut self,
        intent: &Intent,
        limit: usize,
    ) -> Result<(Executions, Vec<Message>), Fault> {
        let id = token_for("run-due");
        let method = if self.is_renamed() { "dispatch.runDue" } else { "deferred.runDue" };
        let mut requests = rpc::request(Some(1), "toybox.initialize", json!({}));
        // It does not resume a stored thread by itself.
        if let Some(thread_id) = intent.target.get("threadId").and_then(|id| id.as_str()) {
            let call = crate::codex::threads::resume_call(thread_id);
            requests.extend(rpc::request(Some(2), "app.call", call));
        }
        let params = json!({"mode": self.mode, "limit": limit});
        requests.extend(rpc::line(
            &json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params}),
        ));

        let pattern = format!(r#""{id}"|"method":"({})""#, UNSTORED_NOTIFICATIONS.join("|"));
        let start = self.script_text(&["op_detach", &id, &pattern]) + " " + &self.serve_command();
        let started = self.site.run(Script::raw_shell(start).input(requests.into()));
        match started.await {
            Ok(output) => drop(output.checked(Code::StartFailed, "cannot start codex-toys")?),
            Err(fault) => self.reconnect(fault).await?,
        }
        let output = loop {
            match self.site.run(self.script(&["op_await", &id]).limit(LINE_LIMIT)).await {
                Ok(output) => break output,
                Err(fault) => self.reconnect(fault).await?,
            }
        };
        let _ = self.site.run(self.script(&["op_forget", &id])).await;
        let text = output.text();
        let messages: Vec<Message> =
            text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
        let unwrap = |message: &Message| Message::deserialize(message.params.get("message")?).ok();
        let notifications = messages.iter().filter_map(unwrap).collect();
        match messages.into_iter().find(|message| message.id == Some(Value::from(id.as_str()))) {
            Some(Message { error: Some(error), .. }) => Err(error.into()),
            Some(message) => Ok((read_result(method, message.result)?, notifications)),
            None => {
                let message = format!("codex-toys ended before it had a result for {}", intent.id);
                Err(Fault::new(Code::ProcessEnded, message)
                    .quoting(&String::from_utf8_lossy(&output.stderr))
                    .hint(
                        "if it reads as running, only `deferred run-due --rerun` starts it again",
                    ))
            }
        }
    }

    /// The shell words that started this session's toybox.
    fn serve_command(&self) -> String {
        let (facts, launch) = (self.session.facts(), self.site.launch());
        let is_runtime = self.session.methods().iter().any(|method| method == "runtime.status");
        let subcommand = if is_runtime { "runtime" } else { "toybox" };
        let words =
            [&facts.toybox, subcommand, "serve", "--cwd", &facts.cwd, "--timeout-ms", "2147483647"];
        let codex = quote_path(launch.codex_command.as_deref().unwrap_or("codex"));
        let args =
            codex_args(&launch.codex_args).into_iter().map(|arg| format!("--codex-arg={arg}"));
        format!("{} --codex-command {codex} {}", quote_all(words), quote_all(args))
    }

    /// Opens the queue anew if `fault` is a lost link or a dead toybox, trying for a while.
    async fn reconnect(&mut self, fault: Fault) -> Result<(), Fault> {
        let is_passing = |fault: &Fault| {
            use Code::*;
            matches!(fault.code, LinkLost | ProcessEnded | ConnectFailed | ConnectTimeout)
        };
        if !is_passing(&fault) {
            return Err(fault);
        }
        let deadline = clock::now() + 4 * self.site.dialer().connect_timeout;
        let mut pause = Duration::from_millis(100);
        loop {
            tokio::time::sleep(pause).await;
            pause = (2 * pause).min(Duration::from_secs(3));
            match Self::open(self.site.clone(), self.mode).await {
                Ok(queue) => break *self = queue,
                Err(again) if is_passing(&again) && clock::now() < deadline => {}
                Err(_) => return Err(Fault { code: Code::LinkLost, ..fault }),
            }
        }
        Ok(())
    }
}

/// A line for `op_replace`. The attempt stays the one that the intent names.
fn claim(intent: &Intent, until: &str) -> String {
    let claim = json!({
        "intentId": intent.id,
        "attemptId": intent.lease.as_ref().map_or("none", |lease| &lease.attempt_id),
        "claimedAt": intent.updated_at,
        "leaseExpiresAt": until,
        "executorId": "codex-fleet",
    });
    format!("{} {claim}\n", file_name(&intent.id))
}
