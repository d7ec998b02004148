//! The params and replies of the `deferred.*` methods.

use std::collections::HashSet;
use std::num::{NonZeroU16, NonZeroUsize};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{DeferredRun, Intent, QueueMode};
use crate::protocol::Fault;

#[derive(Debug, Default, Serialize, Deserialize)]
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
