//! The client for one host's deferred queue. It receives a connection to the host, and returns the
//! same replies whether the host has the built-in toybox or codex-toys.

mod collect;
mod create;
mod draft;
mod list;
mod prune;
mod run_due;
mod schedules;
mod verdict;

use jiff::SignedDuration;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::OnceCell;

pub use self::collect::{CollectProgress, CursorAcknowledgement, first_collect};
pub use self::create::{IntentDraft, is_ours};
pub use self::draft::{RunDraft, TaskDraft};
pub use self::run_due::RunDueProgress;
pub use self::schedules::ScheduleDraft;
use crate::protocol::deferred::{
    DeferredRun, Intent, IntentBatch, IntentStatus, QueueMode, QueueVisit, QueueVisitReply,
    ReadParams, file_stem,
};
use crate::protocol::{
    Fault, FaultCode, Hint, Outcome, STATE_PATH, ToyboxKind, ToyboxMethod, hint,
};
use crate::session::{
    HostConnection, LaunchFolder, RpcSession, STATE_FUNCTIONS, ShellScript, is_unknown_run,
    minify_shell, toybox_changed, visit_queue,
};
use crate::text::{pluralize, quote, quote_all};

fn install_hint() -> Hint {
    hint![Install, " gives these hosts the built-in toybox"]
}

#[derive(Clone)]
pub struct QueueClient {
    connection: HostConnection,
    session: RpcSession,
    mode: QueueMode,
    /// How far the host's clock is ahead of ours, once that has been read.
    clock_lead: OnceCell<Option<SignedDuration>>,
}

/// The reply to a visit, with the first page of its collect.
type VisitReply = QueueVisitReply<IntentBatch<DeferredRun>>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CanceledIntent {
    pub intent: Intent,
}

impl QueueClient {
    /// Opens a new session to the host's toybox, which lasts as long as any clone of the client.
    pub async fn open(connection: HostConnection, mode: QueueMode) -> Result<Self, Fault> {
        let session = connection.open_session(&LaunchFolder::Workspace).await?;
        session.require(ToyboxMethod::DeferredList)?;
        Ok(Self::new(connection, session, mode))
    }

    /// As [`Self::open`], and visits the queue. On a kept login, both take one round trip.
    pub async fn open_and_visit(
        connection: HostConnection,
        mode: QueueMode,
        mut visit: QueueVisit,
    ) -> Result<(Self, VisitReply), Fault> {
        if let Some(session) = connection.open_assumed_session().await?
            && session.offers(ToyboxMethod::DeferredVisit)
        {
            let queue = Self::new(connection.clone(), session, mode);
            match queue.call(ToyboxMethod::DeferredVisit, &visit).await {
                Err(fault) if fault == toybox_changed() || fault.code == FaultCode::LinkLost => {}
                reply => return Ok((queue, reply?)),
            }
        }
        let queue = Self::open(connection, mode).await?;
        let reply = if queue.session.offers(ToyboxMethod::DeferredVisit) {
            queue.call(ToyboxMethod::DeferredVisit, &visit).await?
        } else {
            // codex-toys creates the folder as it collects, but the journal needs its id first.
            visit.creates_folder |= visit.collect.is_some() && !queue.is_builtin();
            let identity = visit_queue(&queue.connection, &queue.folder(), &visit).await?;
            QueueVisitReply { identity, collected: None }
        };
        Ok((queue, reply))
    }

    fn new(connection: HostConnection, session: RpcSession, mode: QueueMode) -> Self {
        Self { connection, session, mode, clock_lead: OnceCell::new() }
    }

    pub fn session(&self) -> &RpcSession {
        &self.session
    }

    pub fn is_builtin(&self) -> bool {
        self.session.kind() == ToyboxKind::Builtin
    }

    pub async fn read(&self, id: &str, include_output: bool) -> Result<DeferredRun, Fault> {
        let mut run = self.read_stored(id, include_output).await?;
        self.judge(&mut run, Vec::new()).await?;
        Ok(with_hint(run))
    }

    async fn read_stored(&self, id: &str, include_output: bool) -> Result<DeferredRun, Fault> {
        let params = ReadParams { id: id.to_owned(), include_output, wait_ms: None };
        self.call(ToyboxMethod::DeferredRead, params).await
    }

    /// Succeeds for an intent that is already canceled, so that the command can be repeated.
    pub async fn cancel(&self, id: &str) -> Result<CanceledIntent, Fault> {
        match self.call::<CanceledIntent>(ToyboxMethod::DeferredCancel, json!({"id": id})).await {
            Err(fault) if matches!(fault.code, FaultCode::BadRequest | FaultCode::CallFailed) => {
                let intent = self.read(id, false).await?.intent;
                let is_canceled = intent.status == IntentStatus::Canceled;
                is_canceled.then_some(CanceledIntent { intent }).ok_or(fault)
            }
            reply => reply,
        }
    }

    /// Removes every schedule. Then cancels every intent that codex-fleet created and that can still
    /// be stopped, and says how many.
    pub async fn cancel_ours(&self) -> Result<usize, Fault> {
        for status in self.list_schedules().await?.schedules {
            self.remove_schedule(status.schedule.name).await?;
        }
        let mut intents = self.list(None).await?.intents;
        intents.retain(|intent| is_ours(intent) && !intent.status.is_final());
        // Cancel the pending intents first, or they would start in the slots that become free.
        intents.sort_by_key(|intent| intent.status == IntentStatus::Running);
        let mut canceled = 0;
        let mut first_fault = None;
        for intent in intents {
            match self.cancel(&intent.id).await {
                Ok(_) => canceled += 1,
                Err(_) if self.read(&intent.id, false).await?.intent.status.is_final() => {}
                Err(fault) => first_fault = first_fault.or(Some(fault)),
            }
        }
        first_fault.map_or(Ok(canceled), Err)
    }

    /// A fault for each unreadable file of the run. codex-toys silently skips a damaged attempt.
    pub fn unreadable_files(&self, run: &DeferredRun) -> Vec<Fault> {
        let is_lost = |id: &&String| !run.attempts.iter().any(|attempt| attempt["id"] == **id);
        let lost = run.intent.attempt_ids.iter().filter(is_lost);
        let attempts =
            lost.map(|id| self.damaged_file("attempts", id, "the file is missing or damaged"));
        let outputs = run.outputs.iter().flatten().filter_map(|output| output["error"].as_str());
        attempts.chain(outputs.map(|error| Fault::new(FaultCode::Storage, error))).collect()
    }

    async fn call<T: DeserializeOwned>(
        &self,
        method: ToyboxMethod,
        params: impl Serialize,
    ) -> Result<T, Fault> {
        let mut params = json!(params);
        params["mode"] = json!(self.mode);
        params.as_object_mut().expect("params are an object").retain(|_, value| !value.is_null());
        self.session.call(method, params).await.map_err(|fault| match fault.code {
            _ if is_unknown_run(&fault) => Fault { code: FaultCode::NotFound, ..fault },
            FaultCode::CallFailed if fault.message.starts_with("EEXIST") => {
                Fault { code: FaultCode::RequestConflict, ..fault }
            }
            _ => fault,
        })
    }

    /// The queue's folder, relative to the workspace's `.codex`.
    fn folder(&self) -> String {
        self.session.queue_folder(self.mode)
    }

    fn damaged_file(&self, kind: &str, id: &str, cause: &str) -> Fault {
        let name = file_stem(id);
        let path =
            format!("{}/.codex/{}/{kind}/{name}.json", self.session.facts().cwd, self.folder());
        Fault::storage(path.as_ref(), cause)
    }

    /// Replaces files of codex-toys in one of the queue's folders. Each line is a name and its JSON.
    async fn replace_records(&self, folder: &str, lines: String) -> Result<(), Fault> {
        let script = self.script(&["op_replace", folder]).input(lines.into());
        self.run_checked(script, &format!("cannot write the queue's {folder}")).await.map(drop)
    }

    /// Returns the script's stdout, or a storage fault with the message `failure`.
    async fn run_checked(&self, script: ShellScript, failure: &str) -> Result<String, Fault> {
        let output = self.connection.run(script).await?;
        Ok(output.checked(FaultCode::Storage, failure)?.text().into_owned())
    }

    fn script(&self, call: &[&str]) -> ShellScript {
        ShellScript::raw_shell(self.script_text(call))
    }

    fn script_text(&self, call: &[&str]) -> String {
        let functions = minify_shell(STATE_FUNCTIONS) + &minify_shell(include_str!("queue.sh"));
        let folder = quote(&self.folder());
        format!("queue={folder} state=$HOME/{STATE_PATH}\n{functions}{}", quote_all(call))
    }
}

/// Makes `reply` a host's outcome, which is a failure if there are any `faults`.
pub fn outcome<T>(faults: Vec<Fault>, reply: T) -> Outcome<T> {
    let others = faults.len().saturating_sub(1);
    let Some(mut fault) = faults.into_iter().next() else { return Outcome::ok(reply) };
    if others > 0 {
        fault.message += &format!("\nand {}; --json lists all", pluralize(others, "other"));
    }
    Outcome::failed(fault, reply)
}

pub fn unique_name(purpose: &str) -> String {
    format!("{purpose}-{:016x}", fastrand::u64(..))
}

/// Sets the run's hint, if its failure has a known cause or cure.
pub fn with_hint(mut run: DeferredRun) -> DeferredRun {
    let error = run.intent.error.as_deref().unwrap_or_default();
    let signs =
        ["thread/read did not return turn", "list_turns is not supported", "not materialized"];
    let is_race = (error.contains("rollout") && error.contains("is empty"))
        || signs.iter().any(|sign| error.contains(sign));
    let turn = run.output().map_or(&Value::Null, |output| &output["turn"]);
    run.hint = if is_race {
        Some(hint![
            "codex-toys read the turn before Codex had written it, and gave up. The model may have \
             had the prompt, so it is not sent again. ",
            install_hint(),
            ", which has no such race"
        ])
    } else if turn["status"] == "interrupted" {
        Some(hint![
            "codex-toys read the turn as interrupted and still marked it completed, so the answer \
             may be missing. ",
            install_hint()
        ])
    } else {
        run.intent.error.as_ref().and_then(|_| run.outcome()?.error?.hint)
    };
    run
}
