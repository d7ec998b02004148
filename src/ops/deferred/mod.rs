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

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use self::collect::{CollectProgress, CursorAcknowledgement};
pub use self::create::{IntentDraft, is_ours};
pub use self::draft::{RunDraft, TaskDraft};
pub use self::run_due::RunDueProgress;
pub use self::schedules::ScheduleDraft;
use crate::protocol::deferred::{
    DeferredRun, Intent, IntentStatus, QueueMode, ReadParams, file_stem,
};
use crate::protocol::{
    Fault, FaultCode, Hint, Outcome, STATE_PATH, ToyboxKind, ToyboxMethod, hint,
};
use crate::session::{
    HostConnection, LaunchFolder, RpcSession, ShellScript, builtin_queue_folder, is_unknown_run,
    minify_shell,
};
use crate::text::{pluralize, quote, quote_all};
use crate::turn::delegated::STATE_FUNCTIONS;

fn install_hint() -> Hint {
    hint![Install, " gives these hosts the built-in toybox"]
}

#[derive(Clone)]
pub struct QueueClient {
    connection: HostConnection,
    session: RpcSession,
    mode: QueueMode,
}

/// Leaves a host's `ticket` in the queue's folder under the command's `token`, unless another
/// is there. Nothing else tells a shared workspace from a copy, such as on a cloned disk.
#[derive(Clone, Copy)]
pub struct QueueVisit<'a> {
    pub creates_folder: bool,
    pub token: Option<&'a str>,
    pub ticket: &'a str,
}

/// What the queue's own folder says about the queue. Both fields are `None` if there is no folder.
#[derive(Debug, Default)]
pub struct QueueIdentity {
    pub id: Option<String>,
    /// The ticket of the host through which this command first opened the queue.
    pub first: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CanceledIntent {
    pub intent: Intent,
}

impl QueueClient {
    /// Opens a new session to the host's toybox, which lasts as long as any clone of the client.
    pub async fn open(connection: HostConnection, mode: QueueMode) -> Result<Self, Fault> {
        let session = connection.open_session(&LaunchFolder::Workspace).await?;
        session.require(ToyboxMethod::DeferredList)?;
        Ok(Self { connection, session, mode })
    }

    pub fn session(&self) -> &RpcSession {
        &self.session
    }

    pub fn is_builtin(&self) -> bool {
        self.session.kind() == ToyboxKind::Builtin
    }

    pub async fn identify(&self, visit: QueueVisit<'_>) -> Result<QueueIdentity, Fault> {
        visit.identify(&self.connection, &self.folder()).await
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
        queue_script(&self.folder(), call)
    }
}

impl QueueVisit<'_> {
    /// As [`QueueClient::identify`], for a host that is expected to have the built-in toybox.
    pub async fn identify_builtin(
        self,
        connection: &HostConnection,
        mode: QueueMode,
    ) -> Result<QueueIdentity, Fault> {
        self.identify(connection, &builtin_queue_folder(mode)).await
    }

    async fn identify(
        self,
        connection: &HostConnection,
        folder: &str,
    ) -> Result<QueueIdentity, Fault> {
        let missing = if self.creates_folder { "make" } else { "keep" };
        let token = self.token.unwrap_or_default();
        let call = ["op_identify", missing, &unique_name("queue"), token, self.ticket];
        let script = ShellScript::raw_shell(queue_script(folder, &call)).at_once();
        let output = connection.run(script).await?;
        let text = output.text();
        let mut lines = text.lines().map(|line| line.strip_prefix('=').map(str::to_owned));
        Ok(QueueIdentity { id: lines.next().flatten(), first: lines.next().flatten() })
    }
}

fn queue_script(folder: &str, call: &[&str]) -> String {
    let functions = minify_shell(STATE_FUNCTIONS) + &minify_shell(include_str!("queue.sh"));
    format!("queue={} state=$HOME/{STATE_PATH}\n{functions}{}", quote(folder), quote_all(call))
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
        run.outcome().and_then(|outcome| outcome.error?.hint)
    };
    run
}
