//! Drives one turn on an app-server of its own. It receives the prompt, answers and steering, and
//! returns [`CodexEvent`]s and the approvals that Codex waits for.

use std::collections::VecDeque;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use serde_json::Value;
use tokio::time::Instant;

use super::approvals::CodexApproval;
use super::calls::{
    InterruptTurn, LeaveThread, PromptPart, SetGoalStatus, StartTurn, SteerTurn, call,
};
use super::messages::{self, CodexNotification, GoalStatus, ServerRequest};
use super::opening::{self, OpenThread, ThreadOpening};
use super::sandbox::{SandboxTrial, ThreadSandbox};
use super::tracker::{CodexEvent, LIST_LIMIT, TurnTracker, WorkState};
use crate::protocol::rpc::RpcMessage;
use crate::protocol::{ApprovalAnswer, ApprovalHandling, Fault, FaultCode, TurnSpec};
use crate::session::{CodexListener, RpcSession};

/// The most JSON-RPC requests from Codex in a turn, and waiting at once. Only a hostile host sends
/// more, and it must not be able to fill our memory.
const REQUEST_LIMIT: u64 = 100_000;
const PENDING_LIMIT: usize = 100;

/// The most events that are kept while a call waits for its reply.
const EVENT_LIMIT: usize = 100_000;

/// How long Codex gets to start a turn that it has announced, for a goal or a sub-agent.
const START_TIMEOUT: Duration = Duration::from_secs(5);

type ThreadRequest = BoxFuture<'static, Result<OpenThread, Fault>>;

/// Every method is safe to cancel.
pub struct ActiveTurn {
    session: RpcSession,
    listener: CodexListener,
    pub tracker: TurnTracker,
    events: VecDeque<CodexEvent>,
    /// The approvals that wait for an answer, oldest first.
    pub approvals: VecDeque<CodexApproval>,
    handling: ApprovalHandling,
    request_count: u64,
    /// When to stop waiting for an announced turn.
    start_deadline: Option<Instant>,
    is_thread_closed: bool,
    /// The thread's sandbox, while it is still to be tried.
    untried_sandbox: Option<ThreadSandbox>,
    /// The trial that began when the agent first used a tool.
    sandbox_trial: Option<Shared<BoxFuture<'static, Result<(), Fault>>>>,
}

impl ActiveTurn {
    pub fn new(session: RpcSession, handling: ApprovalHandling) -> Self {
        Self {
            listener: session.listen(),
            session,
            tracker: TurnTracker::default(),
            events: VecDeque::new(),
            approvals: VecDeque::new(),
            handling,
            request_count: 0,
            start_deadline: None,
            is_thread_closed: false,
            untried_sandbox: None,
            sandbox_trial: None,
        }
    }

    /// Goes on with a new app-server. Tokens and the numbers of approvals keep counting.
    pub fn move_to(&mut self, session: RpcSession) -> &mut Self {
        self.listener = session.listen();
        self.session = session;
        self.start_deadline = None;
        self
    }

    pub fn session(&self) -> &RpcSession {
        &self.session
    }

    /// With `sets_effort`, the effort is set on the thread, for a prompt that cannot carry it.
    pub async fn open_thread(
        &mut self,
        spec: &TurnSpec,
        sets_effort: bool,
    ) -> Result<OpenThread, Fault> {
        let how = ThreadOpening { sets_effort, has_sandbox_started: false };
        self.await_thread(Self::request_thread(&self.session, spec, how)).await
    }

    /// The first half of [`Self::open_thread`]. It sends at once each call that needs no earlier reply.
    pub fn request_thread(
        session: &RpcSession,
        spec: &TurnSpec,
        how: ThreadOpening,
    ) -> ThreadRequest {
        let session = session.clone();
        let thread = spec.thread.clone();
        let options = spec.options.clone();
        let mut request =
            async move { opening::open(&session, &thread, &options, how).await }.boxed();
        match (&mut request).now_or_never() {
            Some(opened) => std::future::ready(opened).boxed(),
            None => request,
        }
    }

    pub async fn await_thread(&mut self, request: ThreadRequest) -> Result<OpenThread, Fault> {
        let thread = self.listen_during(request).await?;
        self.tracker.activity.thread_id.clone_from(&thread.id);
        self.tracker.rollout.clone_from(&thread.rollout);
        self.tracker.cwd.clone_from(&thread.cwd);
        let is_put_off = thread.sandbox_trial == SandboxTrial::PutOff;
        self.untried_sandbox = is_put_off.then(|| thread.sandbox.clone());
        self.sandbox_trial = None;
        Ok(thread)
    }

    /// Fails if the agent has used a tool, and a sandbox whose trial was put off does not start.
    pub async fn confirm_sandbox(&mut self) -> Result<(), Fault> {
        match self.sandbox_trial.take() {
            Some(trial) => self.listen_during(trial).await,
            None => Ok(()),
        }
    }

    pub async fn send_prompt(&mut self, spec: &TurnSpec) -> Result<(), Fault> {
        let params = StartTurn {
            thread_id: self.tracker.activity.thread_id.clone(),
            input: PromptPart::all(&spec.prompt, &spec.attachments),
            effort: spec.options.effort.clone(),
            output_schema: spec.checks.output_schema.clone(),
        };
        let reply = call(&self.session, params);
        self.follow_prompt(async { Ok(reply.await?.turn.id) }).await
    }

    /// Awaits `sending`, which starts a turn and returns the turn's id.
    pub async fn follow_prompt(
        &mut self,
        sending: impl Future<Output = Result<String, Fault>>,
    ) -> Result<(), Fault> {
        let turn_id = self.listen_during(sending).await?;
        self.tracker.round.turn_id = Some(turn_id.clone());
        self.tracker.activity.prompt_accepted(turn_id);
        if let Some(warning) = self.tracker.untrusted_warning.take() {
            let session = self.session.clone();
            let names_no_settings =
                async { Ok(super::untrusted::names_no_settings(&session, &warning).await) };
            if !self.listen_during(names_no_settings).await? {
                self.tracker.warn(&warning);
            }
        }
        Ok(())
    }

    /// Awaits a call on this session. Notifications are read meanwhile, since a reply arrives only
    /// after the notifications before it have been read.
    pub async fn listen_during<T>(
        &mut self,
        reply: impl Future<Output = Result<T, Fault>>,
    ) -> Result<T, Fault> {
        let mut reply = std::pin::pin!(reply);
        loop {
            tokio::select! {
                biased;
                reply = &mut reply => return reply,
                message = self.listener.next() => self.receive(message?)?,
            }
        }
    }

    pub async fn next_event(&mut self) -> Result<CodexEvent, Fault> {
        loop {
            if let Some(event) = self.events.pop_front() {
                return Ok(event);
            }
            self.start_deadline = match self.tracker.state() {
                WorkState::Ended => return Ok(CodexEvent::Ended),
                WorkState::Working => None,
                WorkState::AboutToStart => {
                    self.start_deadline.or_else(|| Some(Instant::now() + START_TIMEOUT))
                }
            };
            let limit =
                self.start_deadline.map_or(Duration::MAX, |deadline| deadline - Instant::now());
            match crate::clock::timeout(limit, self.listener.next()).await {
                Ok(message) => self.receive(message?)?,
                Err(_) => return Ok(CodexEvent::Ended),
            }
        }
    }

    /// Answers the oldest approval, unless Codex has withdrawn the one with this number.
    pub fn answer(&mut self, number: u64, answer: &ApprovalAnswer) {
        if let Some(pending) = self.approvals.pop_front_if(|next| next.approval.number == number) {
            self.session.respond(pending.rpc_id.clone(), Ok(pending.response(answer)));
        }
    }

    /// Whether the main thread has a running turn, which [`Self::steer`] needs.
    pub fn can_steer(&self) -> bool {
        self.tracker.activity.running_main_turn().is_some()
    }

    /// Adds the user's words to the running turn.
    pub async fn steer(&mut self, text: &str) -> Result<(), Fault> {
        let activity = &self.tracker.activity;
        let params = SteerTurn {
            thread_id: activity.thread_id.clone(),
            expected_turn_id: activity.running_main_turn().unwrap_or_default().to_owned(),
            input: PromptPart::all(text, &[]),
        };
        self.listen_during(call(&self.session, params)).await?;
        self.tracker.messages.mark_questions_answered();
        Ok(())
    }

    /// Makes a goal active again that a limit had stopped. Call it once the thread has a prompt.
    pub async fn resume_goal(&mut self) -> Result<(), Fault> {
        let activity = &mut self.tracker.activity;
        let Some(status @ (GoalStatus::UsageLimited | GoalStatus::Paused)) =
            activity.goal.as_mut().map(|goal| &mut goal.status)
        else {
            return Ok(());
        };
        *status = GoalStatus::Active;
        let resume = SetGoalStatus { thread_id: activity.thread_id.clone(), status: *status };
        self.listen_during(call(&self.session, resume)).await.map(drop)
    }

    /// Pauses the goal, interrupts the turns of all threads, and waits until they have stopped.
    pub async fn interrupt(&mut self) -> Result<(), Fault> {
        if self.tracker.activity.has_active_goal() {
            let thread_id = self.tracker.activity.thread_id.clone();
            let pause = SetGoalStatus { thread_id, status: GoalStatus::Paused };
            self.listen_during(call(&self.session, pause)).await?;
        }
        let mut interrupted = std::collections::HashSet::new();
        while !self.tracker.activity.running.is_empty() {
            for (thread_id, turn_id) in self.tracker.activity.running.clone() {
                if interrupted.insert(turn_id.clone()) {
                    // If the turn has just ended, the call fails and `turn/completed` still comes.
                    drop(call(&self.session, InterruptTurn { thread_id, turn_id }));
                }
            }
            let message = self.listener.next().await?;
            self.receive(message)?;
        }
        Ok(())
    }

    /// The events that [`Self::next_event`] has not returned, such as those of an interruption.
    pub fn remaining_events(&mut self) -> impl Iterator<Item = CodexEvent> {
        self.events.drain(..)
    }

    /// Has a spare store the thread and let go of it, which takes a tenth of the work of an exit.
    pub async fn close_thread(&mut self) -> Result<(), Fault> {
        let thread_id = self.tracker.activity.thread_id.clone();
        drop(call(&self.session, LeaveThread { thread_id: thread_id.clone() }));
        while !self.is_thread_closed {
            let RpcMessage { method, params, .. } = self.listener.next().await?;
            self.is_thread_closed = matches!(
                messages::parse(&method.unwrap_or_default(), params),
                Ok(Some(CodexNotification::ThreadClosed { thread_id: closed })) if closed == thread_id
            );
        }
        Ok(())
    }

    /// Tells the app-server to exit. One that has closed the thread is left to whoever started it.
    pub fn close(&mut self) {
        self.approvals.clear();
        if !self.is_thread_closed {
            self.session.close();
        }
    }

    fn receive(&mut self, message: RpcMessage) -> Result<(), Fault> {
        let method = message.method.unwrap_or_default();
        match message.id {
            Some(rpc_id) => self.receive_request(rpc_id, &method, message.params),
            None => self.receive_notification(&method, message.params),
        }
        if let Some(sandbox) = self.untried_sandbox.take_if(|_| self.tracker.ran_tools) {
            let session = self.session.clone();
            let narrowest = ThreadSandbox::read_only().probe(&session);
            let trial = async move { sandbox.confirm(&session, narrowest).await };
            self.sandbox_trial = Some(trial.boxed().shared());
        }
        let flood = if self.request_count > REQUEST_LIMIT {
            format!("{REQUEST_LIMIT} requests in one turn")
        } else if self.approvals.len() > PENDING_LIMIT {
            format!("{PENDING_LIMIT} requests at once")
        } else if self.events.len() > EVENT_LIMIT {
            format!("{EVENT_LIMIT} notifications in place of a reply")
        } else {
            return Ok(());
        };
        Err(Fault::new(FaultCode::BadReply, format!("Codex sent over {flood}")))
    }

    fn push_status_change(&mut self) {
        if !matches!(self.events.back(), Some(CodexEvent::StatusChanged)) {
            self.events.push_back(CodexEvent::StatusChanged);
        }
    }

    fn receive_notification(&mut self, method: &str, params: Value) {
        match messages::parse(method, params) {
            Ok(None) => {}
            Ok(Some(CodexNotification::RequestResolved { request_id })) => {
                self.approvals.retain(|pending| pending.rpc_id != request_id);
                self.push_status_change();
            }
            Ok(Some(notification)) => self.events.extend(self.tracker.receive(notification)),
            Err(error) => {
                self.tracker.warn(&format!("Codex's {method} was not understood: {error}"));
            }
        }
    }

    fn receive_request(&mut self, rpc_id: Value, method: &str, params: Value) {
        let number = self.request_count;
        self.request_count += 1;
        let refusal = match messages::parse::<ServerRequest>(method, params) {
            Ok(Some(mut request)) => {
                // The turn's own folder goes without saying, so equal commands read the same on all hosts.
                if let ServerRequest::Command { cwd, .. } | ServerRequest::Permissions { cwd, .. } =
                    &mut request
                {
                    cwd.take_if(|cwd| Some(&*cwd) == self.tracker.cwd.as_ref());
                }
                let patches = &self.tracker.edits.unfinished;
                let pending = CodexApproval::new(number, rpc_id, request, patches);
                tracing::debug!(number, kind = ?pending.approval.kind, ?self.handling, "Codex asks for approval");
                if self.handling == ApprovalHandling::Hold && pending.is_answerable {
                    self.approvals.push_back(pending);
                } else {
                    let denial = pending.response(&ApprovalAnswer::Deny);
                    self.session.respond(pending.rpc_id, Ok(denial));
                    self.tracker.declined.push(pending.approval);
                    self.tracker.declined.truncate(LIST_LIMIT);
                }
                return self.push_status_change();
            }
            Ok(None) => format!("codex-fleet does not serve Codex's request {method}"),
            Err(error) => format!("Codex's request {method} was not understood: {error}"),
        };
        self.tracker.warn(&refusal);
        self.session.respond(rpc_id, Err(Fault::new(FaultCode::Unsupported, refusal).into()));
    }
}
