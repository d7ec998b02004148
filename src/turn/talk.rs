//! The conversation with Codex: its calls, its notifications and its requests, all kept moving.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::time::Duration;

use serde_json::{Value, json};

use super::asks::Ask;
use super::delegated;
use super::record::Holder;
use super::transcript::Transcript;
use crate::protocol::rpc::{self, Message};
use crate::protocol::{
    Answer, Code, Fault, Handling, Phase, Sandbox, Status, ThreadSpec, TurnEvent, TurnResult,
    TurnSpec,
};
use crate::session::{Listener, Session};

/// More requests than these, in all and at once, come only from a host that is out to fill our memory.
const REQUEST_LIMIT: usize = 100_000;
const WAITING_LIMIT: usize = 100;

/// Every method is safe to cancel.
pub(super) struct Talk<'a> {
    pub holder: &'a mut Holder,
    pub result: TurnResult,
    pub transcript: Transcript,
    /// From here on, the prompt may have reached the model.
    pub prompted: bool,
    /// A delegation's record completes it.
    pub spec: Cow<'a, TurnSpec>,
    /// The file in which Codex keeps the thread.
    pub rollout: Option<String>,
    codex: Option<(Session, Listener)>,
    /// Only the first is shown, so that an answer can mean only one thing.
    asks: VecDeque<Ask>,
    asked: u64,
    is_delegated: bool,
    requests: usize,
    /// The sandbox as Codex describes it.
    policy: Value,
}

impl<'a> Talk<'a> {
    pub fn new(spec: &'a TurnSpec, holder: &'a mut Holder) -> Self {
        Self {
            holder,
            result: TurnResult::default(),
            transcript: Transcript::default(),
            prompted: false,
            spec: Cow::Borrowed(spec),
            rollout: None,
            codex: None,
            asks: VecDeque::new(),
            asked: 0,
            is_delegated: spec.thread.delegate().is_some(),
            requests: 0,
            policy: Value::Null,
        }
    }

    pub fn phase(&mut self, phase: Phase) -> Result<(), Fault> {
        self.stand()?;
        self.holder.event(&TurnEvent::Phase { phase });
        Ok(())
    }

    /// Starts or resumes the thread. No `cwd` is sent: with a writable sandbox, that would mark the
    /// repository trusted for good. The session has started in the folder.
    pub async fn open_thread(&mut self, session: Session) -> Result<(), Fault> {
        self.result.pid = session.facts().pid;
        self.result.cwd = Some(session.facts().cwd.clone());
        self.codex = Some((session.clone(), session.listen()));
        let mut params = json!(self.spec.options);
        let effort = params.as_object_mut().expect("options are an object").remove("effort");
        if let Some(effort) = effort.filter(|_| self.is_delegated) {
            // `delegation.send` takes none.
            params["config"] = json!({"model_reasoning_effort": effort});
        }
        if self.spec.thread.id().is_some() {
            self.fill_from_configuration(&mut params).await?;
        }
        let reply = match self.spec.thread.id() {
            None => self.call("thread/start", params).await?,
            Some(id) => {
                params["threadId"] = json!(id);
                params["excludeTurns"] = true.into();
                self.call("thread/resume", params).await?
            }
        };
        let text = |value: &Value| value.as_str().map(str::to_owned);
        let nameless = || Fault::new(Code::BadReply, "Codex gave the thread no id");
        self.result.thread_id = Some(text(&reply["thread"]["id"]).ok_or_else(nameless)?);
        self.rollout = text(&reply["thread"]["path"]);
        self.result.model = text(&reply["model"]);
        self.result.cwd = text(&reply["cwd"]).or(self.result.cwd.take());
        self.result.sandbox = reply["sandbox"]["type"].as_str().map(kebab_case);
        self.policy = reply["sandbox"].clone();
        if let ThreadSpec::New { name: Some(name) } = &self.spec.thread {
            let params = json!({"threadId": self.result.thread_id, "name": name});
            self.call("thread/name/set", params).await?;
        }
        Ok(())
    }

    /// Sends the prompt, and follows the turn to its end.
    pub async fn prompt(&mut self) -> Result<(), Fault> {
        // The thread's id must be on record first: with it, a lost turn can be found again.
        self.phase(Phase::Working)?;
        let params = json!({
            "threadId": self.result.thread_id,
            "input": [{"type": "text", "text": self.spec.prompt, "text_elements": []}],
            "effort": self.spec.options.effort,
            "outputSchema": self.spec.checks.output_schema,
        });
        self.prompted = true;
        let id = match self.is_delegated {
            false => self.call("turn/start", params).await?["turn"]["id"].clone(),
            true => delegated::send(self).await?,
        };
        let nameless = || Fault::new(Code::BadReply, "Codex gave the turn no id");
        self.result.turn_id = Some(id.as_str().ok_or_else(nameless)?.to_owned());
        let _ = self.stand();
        self.follow().await
    }

    /// Asks Codex to stop the turn, if one is under way, and waits until it has.
    pub async fn interrupt(&mut self) -> Result<(), Fault> {
        if self.result.turn_id.is_some() && self.transcript.end.is_none() {
            let ids = json!({"threadId": self.result.thread_id, "turnId": self.result.turn_id});
            self.call("turn/interrupt", ids).await?;
            self.follow().await?;
        }
        Ok(())
    }

    /// Runs a command in the thread's folder and sandbox.
    pub async fn exec(&mut self, command: &[&str]) -> Result<Value, Fault> {
        let mut params =
            json!({"command": command, "cwd": self.result.cwd, "disableTimeout": true});
        match &self.spec.options.permissions {
            Some(profile) => params["permissionProfile"] = json!(profile),
            None => params["sandboxPolicy"] = self.policy.clone(),
        }
        self.call("command/exec", params).await
    }

    pub async fn call_toybox(&mut self, method: &str, params: Value) -> Result<Value, Fault> {
        let session = self.codex.as_ref().ok_or_else(closed)?.0.clone();
        self.await_reply(session.call(method, params)).await
    }

    pub fn close(&mut self) {
        self.result.request = None;
        self.asks.clear();
        if let Some((session, _)) = self.codex.take() {
            session.close();
        }
    }

    /// A resumed thread keeps its last sandbox, which may have been widened for that turn alone. A
    /// new one, never stored, shows the configured one.
    async fn fill_from_configuration(&mut self, params: &mut Value) -> Result<(), Fault> {
        let has_sandbox = params.get("sandbox").or(params.get("permissions")).is_some();
        if has_sandbox && params.get("approvalPolicy").is_some() {
            return Ok(());
        }
        let usual = self.call("thread/start", json!({"ephemeral": true})).await?;
        if params.get("approvalPolicy").is_none() {
            params["approvalPolicy"] = usual["approvalPolicy"].clone();
        }
        match (&usual["activePermissionProfile"]["id"], usual["sandbox"]["type"].as_str()) {
            _ if has_sandbox => {}
            (profile @ Value::String(_), _) => params["permissions"] = profile.clone(),
            (_, Some(kind @ ("workspaceWrite" | "dangerFullAccess"))) => {
                params["sandbox"] = kebab_case(kind).into();
            }
            _ => params["sandbox"] = json!(Sandbox::ReadOnly),
        }
        Ok(())
    }

    async fn follow(&mut self) -> Result<(), Fault> {
        while self.transcript.end.is_none() {
            self.step().await?;
        }
        Ok(())
    }

    async fn call(&mut self, method: &str, params: Value) -> Result<Value, Fault> {
        let (session, _) = self.codex.as_ref().ok_or_else(closed)?;
        self.await_reply(session.app(method, params)).await
    }

    async fn await_reply(
        &mut self,
        reply: impl Future<Output = Result<Value, Fault>>,
    ) -> Result<Value, Fault> {
        let mut reply = std::pin::pin!(reply);
        loop {
            tokio::select! {
                biased;
                reply = &mut reply => return reply,
                stepped = self.step() => stepped?,
            }
        }
    }

    /// Takes one message from Codex, or one answer for it.
    async fn step(&mut self) -> Result<(), Fault> {
        let (_, listener) = self.codex.as_mut().ok_or_else(closed)?;
        let (holder, first) = (&*self.holder, self.asks.front());
        let answered = async {
            let Some(ask) = first else { return std::future::pending().await };
            loop {
                match holder.answer(ask.request.id) {
                    Some(answer) => return answer,
                    None => tokio::time::sleep(Duration::from_millis(50)).await,
                }
            }
        };
        tokio::select! {
            message = listener.next() => self.receive(message?),
            answer = answered => {
                let ask = self.asks.pop_front().expect("it was answered");
                self.respond(ask.rpc_id.clone(), Ok(ask.response(&answer)));
            }
        }
        for (count, limit, when) in [
            (self.requests, REQUEST_LIMIT, "in one turn"),
            (self.asks.len(), WAITING_LIMIT, "at once"),
        ] {
            if count > limit {
                let message = format!("Codex sent over {limit} requests {when}");
                return Err(Fault::new(Code::BadReply, message));
            }
        }
        self.show_first_ask()
    }

    fn receive(&mut self, Message { id, method, params, .. }: Message) {
        let method = method.unwrap_or_default();
        let Some(id) = id else {
            if method == "serverRequest/resolved" {
                self.asks.retain(|ask| ask.rpc_id != params["requestId"]);
            }
            for event in self.transcript.take(&method, params, &mut self.result) {
                self.holder.event(&event);
            }
            return;
        };
        self.requests += 1;
        let Some(ask) = Ask::new(self.asked, id.clone(), &method, params, &self.transcript) else {
            let refusal =
                Fault::new(Code::Unsupported, format!("codex-fleet does not serve {method}"));
            return self.respond(id, Err(refusal.into()));
        };
        self.asked += 1;
        match self.spec.limits.handling {
            Handling::Hold => self.asks.push_back(ask),
            Handling::Decline => {
                self.respond(id, Ok(ask.response(&Answer::Deny)));
                if self.result.declined.len() < 100 {
                    self.result.declined.push(ask.request);
                    let _ = self.stand();
                }
            }
        }
    }

    fn show_first_ask(&mut self) -> Result<(), Fault> {
        let first = self.asks.front().map(|ask| &ask.request);
        if first.map(|it| it.id) == self.result.request.as_ref().map(|it| it.id) {
            return Ok(());
        }
        let earlier = std::mem::replace(&mut self.result.request, first.cloned());
        self.stand()?;
        if let Some(earlier) = earlier {
            self.holder.event(&TurnEvent::Answered { request_id: earlier.id });
        }
        if let Some(request) = self.result.request.clone() {
            self.holder.event(&TurnEvent::Asked { request });
        }
        Ok(())
    }

    fn respond(&self, id: Value, answer: Result<Value, rpc::Error>) {
        if let Some((session, _)) = &self.codex {
            session.respond(id, answer);
        }
    }

    fn stand(&mut self) -> Result<(), Fault> {
        let status =
            if self.result.request.is_some() { Status::NeedsInput } else { Status::Running };
        // It is read at every poll, so it goes without what can be large.
        let message = self.result.final_message.take();
        let stood = self.holder.stand(status, &self.result);
        self.result.final_message = message;
        stood
    }
}

fn closed() -> Fault {
    Fault::new(Code::Internal, "a turn spoke to Codex without a session")
}

fn kebab_case(name: &str) -> String {
    let dash = |c: char| c.is_ascii_uppercase().then_some('-');
    name.chars().flat_map(|c| dash(c).into_iter().chain([c.to_ascii_lowercase()])).collect()
}
