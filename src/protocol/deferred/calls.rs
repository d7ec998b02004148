//! The params and replies of the `deferred.*` methods.

use std::collections::HashSet;
use std::num::{NonZeroU16, NonZeroUsize};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{DeferredRun, Intent, QueueMode};
use crate::protocol::runner::{Contest, RunnerSummary};
use crate::protocol::{Fault, JobId, RequestId, TurnSpec};
use crate::text::one_line;

/// The params of `deferred.visit`. It leaves a host's `ticket` in the queue's folder under the command's
/// `token`, unless another is there. Nothing else tells a shared workspace from a copy, such as on a
/// cloned disk.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct QueueVisit {
    pub creates_folder: bool,
    pub token: Option<String>,
    pub ticket: String,
    /// A collect to make next, unless another host's ticket was there.
    pub collect: Option<CollectParams>,
}

/// What the queue's own folder says about the queue. Both fields are `None` if there is no folder.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct QueueIdentity {
    pub id: Option<String>,
    /// The ticket of the host through which this command first opened the queue.
    pub first: Option<String>,
}

/// The reply to `deferred.visit`.
#[derive(Serialize, Deserialize)]
pub struct QueueVisitReply<T> {
    pub identity: QueueIdentity,
    /// The reply to the visit's collect.
    pub collected: Option<T>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct CollectParams {
    pub cursor: Option<String>,
    /// Leave the cursor where it is until `deferred.acknowledge`.
    pub acknowledge: bool,
    /// Also return the results that the cursor has passed.
    pub all: bool,
    /// The keys of results that the client already has. These are returned without prompt and
    /// output, and do not count towards the size of the page.
    pub known: HashSet<String>,
    pub page_bytes: Option<NonZeroUsize>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AcknowledgeParams {
    pub cursor: String,
    /// Each result's [`Intent::key`].
    pub keys: Vec<String>,
    pub last_updated_at: String,
    pub last_intent_id: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PruneParams {
    pub older_than_days: NonZeroU16,
    #[serde(default)]
    pub dry_run: bool,
    #[serde(default)]
    pub force: bool,
    /// Spare only what this cursor has not collected. By default, every cursor counts.
    pub cursor: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ReadParams {
    pub id: String,
    #[serde(default)]
    pub include_output: bool,
    /// How long to wait for the intent to end.
    pub wait_ms: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ReadManyParams {
    pub ids: Vec<String>,
    pub page_bytes: Option<NonZeroUsize>,
    #[serde(default)]
    pub include_output: bool,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct RunDueParams {
    /// The most intents to start.
    pub limit: Option<NonZeroUsize>,
    /// Reply as soon as the intents are scheduled, without their results.
    pub detach: bool,
    /// Also run an intent that was started before and left no result.
    pub rerun: bool,
    /// Also run an intent that the built-in toybox did not create, and that reaches outside the workspace.
    pub trust_found: bool,
    #[serde(flatten)]
    pub limits: RunLimits,
}

/// The limits under which the built-in toybox runs a turn. The defaults are those of an inventory.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct RunLimits {
    /// How many turns may run at once on the host.
    pub slots: usize,
    /// The time limit of each turn, or 0 for none.
    pub timeout_ms: u64,
}

/// What the built-in toybox keeps for a run beside its intent, where no turn can change it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RunSettings {
    #[serde(flatten)]
    pub limits: RunLimits,
    /// `None` if the target is not a turn, or the client is not codex-fleet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub job: Option<DeferredJob>,
    /// The names of the variables that the inventory sets. `None` from a client that has no inventory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub variables: Option<Vec<String>>,
}

/// The job that a deferred turn is part of.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DeferredJob {
    /// A schedule adds the time to it for each run.
    pub request_id: RequestId,
    pub title: String,
    /// The host's name in the inventory.
    pub host: String,
    /// The name of the turn's task, if it is for one repository or is one of several attempts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub contest: Option<Contest>,
    /// All of the turn's spec that the intent's target cannot hold.
    pub spec: TurnSpec,
    /// The name under which the host holds the turn's inputs, until no run or schedule needs them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hold: Option<String>,
}

/// The reply to `deferred.create`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CreatedIntent {
    pub intent: Intent,
    /// The queue had the intent already, so nothing was created.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub existed: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    /// The turn that will run, if the params named a job. The controller journals it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub turn: Option<RunnerSummary>,
    /// Set by the controller, in place of `turn`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub job: Option<JobId>,
    /// Set by the controller: the intents of the host's other tasks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub others: Vec<CreatedIntent>,
}

/// The reply to `deferred.list`, of [`Intent`]s, or to `deferred.collect`, of [`DeferredRun`]s.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct IntentBatch<T> {
    #[serde(flatten)]
    pub rest: Map<String, Value>,
    pub intents: Vec<T>,
    /// The ids of the intents that did not fit in this reply, for `deferred.readMany`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub more: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unreadable: Vec<Fault>,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CursorPosition {
    #[serde(default)]
    pub cursor: String,
    pub updated_at: String,
    pub last_updated_at: Option<String>,
    pub last_intent_id: Option<String>,
}

/// The reply to `deferred.runDue`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RunDueReply {
    pub mode: QueueMode,
    pub executions: Vec<IntentExecution>,
    /// The ids of the intents that have been scheduled or started, and have not ended.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub started: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub held: Vec<HeldIntent>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unreadable: Vec<Fault>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct IntentExecution {
    pub intent: Intent,
    #[serde(default)]
    pub attempt: Value,
    #[serde(default)]
    pub output: Value,
}

/// An intent that was due and has not been run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HeldIntent {
    pub id: String,
    pub reason: String,
}

/// The reply to `deferred.prune`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct PruneReply {
    pub mode: QueueMode,
    pub cutoff: String,
    pub dry_run: bool,
    pub inspected: usize,
    pub pruned: usize,
    pub intents: Vec<Value>,
    /// The ids of the results that are old enough, but that a cursor has yet to collect.
    pub spared: Vec<String>,
    /// The jobs of pruned results that stay, since they have a reply or work that is nowhere else.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub kept_jobs: Vec<JobId>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unreadable: Vec<Fault>,
}

impl From<DeferredRun> for IntentExecution {
    fn from(mut run: DeferredRun) -> Self {
        let output = run.output().cloned().unwrap_or_default();
        Self { attempt: run.attempts.pop().unwrap_or_default(), output, intent: run.intent }
    }
}

impl From<IntentExecution> for DeferredRun {
    fn from(IntentExecution { intent, attempt, output }: IntentExecution) -> Self {
        let outputs = Some(vec![json!({"attemptId": attempt["id"], "output": output})]);
        Self { intent, attempts: vec![attempt], outputs, hint: None }
    }
}

impl HeldIntent {
    pub fn lapsed(id: &str) -> Self {
        let reason = "it was started before and left no result, so the model may have had its \
                      prompt; `deferred run-due --rerun` sends it again";
        Self { id: id.to_owned(), reason: reason.to_owned() }
    }
}

impl CreatedIntent {
    pub fn of(intent: Intent) -> Self {
        Self {
            intent,
            existed: false,
            notes: Vec::new(),
            turn: None,
            job: None,
            others: Vec::new(),
        }
    }
}

impl DeferredJob {
    /// `name` is the intent's id or the schedule's name. It begins the request id, so that job
    /// commands take it for the newest such job. `key` tells apart other work of the same name.
    pub fn new(name: &str, key: &str, prompt: &str) -> Self {
        let title = one_line(&format!("{name}: {prompt}"), 100);
        Self { request_id: format!("{name}@{key}").into(), title, ..Self::default() }
    }

    /// The value of [`OPTIONS_KEY`](super::OPTIONS_KEY). `None` if the target holds the whole turn.
    pub fn options_fingerprint(&self) -> Option<String> {
        (self.spec != TurnSpec::default()).then(|| self.spec.fingerprint())
    }
}

impl RunLimits {
    pub fn new(slots: usize, timeout: Option<Duration>) -> Self {
        Self { slots, timeout_ms: timeout.map_or(0, |timeout| timeout.as_millis() as u64) }
    }
}

impl Default for RunLimits {
    fn default() -> Self {
        Self::new(4, Some(Duration::from_hours(2)))
    }
}

impl<T> Default for IntentBatch<T> {
    fn default() -> Self {
        Self { rest: Map::new(), intents: Vec::new(), more: Vec::new(), unreadable: Vec::new() }
    }
}
