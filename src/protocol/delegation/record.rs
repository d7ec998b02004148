//! A delegation as it is stored and sent, in the format of codex-toys 0.139.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::step::{DelegationSender, DelegationStart, DelegationStep, ReturnMode};
use crate::protocol::{
    Fault, FaultCode, MessageKind, RecordId, SandboxMode, ThreadSpec, TurnOptions, TurnResult,
    TurnSpec, digest, hint,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum DelegationStatus {
    Active,
    #[default]
    Idle,
    Failed,
    Complete,
    Reported,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Delegation {
    pub id: String,
    /// Empty while its first turn waits for a slot.
    pub codex_thread_id: String,
    pub title: String,
    pub status: DelegationStatus,
    pub cwd: Option<String>,
    pub workspace_key: Option<String>,
    pub group_id: Option<String>,
    pub return_mode: Option<ReturnMode>,
    pub metadata: DelegationMetadata,
    pub created_at: String,
    pub updated_at: String,
    pub last_turn_id: Option<String>,
    /// In Codex's words: `inProgress`, `completed`, `failed` or `interrupted`.
    pub last_status: Option<String>,
    pub last_final: Option<String>,
    pub completed_at: Option<String>,
    #[serde(flatten)]
    pub rest: Map<String, Value>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DelegationMetadata {
    #[serde(rename = "codexFleet", default, skip_serializing_if = "crate::protocol::is_default")]
    pub ours: FleetMetadata,
    #[serde(flatten)]
    pub rest: Map<String, Value>,
}

/// The fields that codex-fleet adds to a record of codex-toys.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct FleetMetadata {
    pub sender: Option<DelegationSender>,
    /// The options of the first turn.
    pub options: TurnOptions,
    /// The id of the last turn's runner, until the turn's end is stored here.
    pub runner: Option<RecordId>,
    /// The machine and home in which that runner's record is.
    pub executor: Option<String>,
    /// Why the last turn failed.
    pub error: Option<Fault>,
    /// The last turn's questions, alerts, warnings and goal, and the earlier parts of its answer.
    pub result: Option<TurnResult>,
}

/// The reply to `delegation.list`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DelegationListing {
    pub delegations: Vec<Delegation>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub targets: Option<Vec<Value>>,
}

/// The reply to `delegation.read`.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DelegationReading {
    pub delegation: Delegation,
    pub latest_turn_id: Option<String>,
    pub latest_status: Option<String>,
    /// The latest turn's final message. codex-toys may give an earlier turn's.
    pub last_final: Option<FinalMessage>,
    pub terminal_turn_ids: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FinalMessage {
    pub turn_id: String,
    pub text: String,
}

/// What a delegation stores about one turn.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TurnSummary {
    pub id: Option<String>,
    pub status: String,
    pub answer: Option<String>,
}

impl DelegationStart {
    /// A new record for `spec`, without a thread. `workspace` and `cwd` must contain no links.
    pub fn record(&self, spec: &TurnSpec, workspace: &str, cwd: &str) -> Delegation {
        let opening = crate::text::one_line(spec.prompt.trim().lines().next().unwrap_or(""), 100);
        let alias = alias(workspace, cwd);
        let untitled = if opening.is_empty() { format!("Delegated {alias}") } else { opening };
        let default_mode =
            if self.group_id.is_some() { ReturnMode::WakeOnGroup } else { ReturnMode::WakeOnDone };
        let sender = spec.thread.delegate().and_then(|delegate| delegate.sender.clone());
        let ours =
            FleetMetadata { sender, options: spec.options.clone(), ..FleetMetadata::default() };
        let mut rest = self.metadata.clone();
        rest.remove("codexFleet");
        rest.insert("workspaceRoot".into(), workspace.into());
        rest.insert("requestedCwd".into(), self.cwd.as_str().into());
        Delegation {
            id: id_for(&spec.id),
            title: self.title.clone().unwrap_or(untitled),
            cwd: Some(cwd.to_owned()),
            workspace_key: Some(alias).filter(|alias| alias.starts_with("@/")),
            group_id: self.group_id.clone(),
            return_mode: Some(self.return_mode.unwrap_or(default_mode)),
            metadata: DelegationMetadata { ours, rest },
            created_at: now(),
            updated_at: now(),
            ..Delegation::default()
        }
    }
}

impl Delegation {
    pub fn thread(&self) -> Option<&str> {
        Some(&*self.codex_thread_id).filter(|id| !id.is_empty())
    }

    /// The thread's name in Codex's own lists.
    pub fn thread_name(&self) -> String {
        format!("[delegated] {}", self.title)
    }

    pub fn has_ended(&self) -> bool {
        !matches!(self.status, DelegationStatus::Active | DelegationStatus::Idle)
    }

    pub fn refuse_if_active(&self) -> Result<(), Fault> {
        if self.status != DelegationStatus::Active {
            return Ok(());
        }
        let message = format!("the prompt was not sent: a turn of {} is still running", self.id);
        Err(Fault::new(FaultCode::BadRequest, message)
            .hint(hint![DelegateRead, " says when it has ended"]))
    }

    /// Points `spec` at this delegation's thread and folder. The record lies in the workspace,
    /// where others can write, so its options are never allowed to turn the sandbox off.
    pub fn apply_to_spec(&self, spec: &mut TurnSpec) {
        let ThreadSpec::Delegated { delegate, id } = spec.thread.clone() else { return };
        // A reply in a job has its thread and folder from the journal.
        if id.is_none() {
            spec.workspace.cwd = self.cwd.clone();
        }
        spec.thread = match id.or_else(|| self.thread().map(str::to_owned)) {
            Some(id) => ThreadSpec::Resume { id },
            None => ThreadSpec::New { name: Some(self.thread_name()) },
        };
        if let DelegationStep::Send { options, .. } = delegate.step {
            // Otherwise a changed record could start a new thread in any folder.
            spec.limits.confined |= spec.thread.id().is_none();
            let mut first = self.metadata.ours.options.clone();
            first.sandbox.take_if(|sandbox| *sandbox == SandboxMode::DangerFullAccess);
            first.permissions.take_if(|profile| profile.starts_with(":danger"));
            if spec.limits.caps_delegation {
                first = first.within(&spec.options);
            }
            spec.options = options.or(&first).or(&spec.options);
        }
    }

    /// Updates the record with the status and answer of the latest turn.
    pub fn update_from_turn(&mut self, turn: TurnSummary) {
        let before = self.clone();
        self.status = match turn.status.as_str() {
            "completed" => DelegationStatus::Complete,
            "failed" | "interrupted" => DelegationStatus::Failed,
            _ => DelegationStatus::Active,
        };
        let is_new_turn = turn.id != self.last_turn_id;
        if is_new_turn || !self.has_ended() || !before.has_ended() {
            self.completed_at = None;
            self.metadata.ours.error = None;
            for key in ["injectedAt", "mirroredAt", "taskMirroredAt", "reportedAt"] {
                self.rest.shift_remove(key);
            }
        }
        // A goal makes Codex go on in turns of its own, and one result covers them all.
        self.metadata.ours.result.take_if(|result| is_new_turn && result.goal.is_none());
        self.last_final = turn.answer.filter(|_| self.has_ended());
        self.last_turn_id = turn.id;
        self.last_status = Some(turn.status);
        if self.has_ended() {
            self.completed_at.get_or_insert_with(now);
        }
        if *self != before {
            self.updated_at = now();
        }
    }

    /// Stores what the latest turn told the user besides its final message.
    pub fn keep_messages(&mut self, result: TurnResult) {
        let TurnResult { mut messages, warnings, goal, .. } = result;
        messages.retain(|message| message.kind != MessageKind::Commentary);
        let has_any = !messages.is_empty() || !warnings.is_empty();
        self.metadata.ours.result =
            has_any.then(|| TurnResult { messages, warnings, goal, ..TurnResult::default() });
    }

    /// The latest turn's answer, with any parts that the agent sent before its final message.
    pub fn answer(&self) -> Option<String> {
        let result = self.metadata.ours.result.clone().unwrap_or_default();
        Some(result.whole_answer(Some(self.last_final.as_deref()?)))
    }

    /// A line for each of the latest turn's questions, alerts and warnings.
    pub fn remarks(&self) -> Vec<String> {
        self.metadata.ours.result.iter().flat_map(TurnResult::remarks).collect()
    }

    /// The reply to `delegation.read`, given the thread's turns.
    pub fn reading(self, turns: &[TurnSummary]) -> DelegationReading {
        let ended = turns.iter().filter(|turn| turn.status != "inProgress");
        let answer = self.last_turn_id.clone().zip(self.last_final.clone());
        DelegationReading {
            latest_turn_id: self.last_turn_id.clone(),
            latest_status: self.last_status.clone(),
            last_final: answer.map(|(turn_id, text)| FinalMessage { turn_id, text }),
            terminal_turn_ids: ended.filter_map(|turn| turn.id.clone()).collect(),
            delegation: self,
        }
    }
}

impl TurnSummary {
    /// A turn that was put on record, but died before Codex received it.
    pub fn never_started() -> Self {
        Self { status: "interrupted".to_owned(), ..Self::default() }
    }
}

/// The index of the delegation with this id, thread id or job id. If a job has several here, it is
/// the newest that was started under the name `host`, or else the newest.
pub fn find_index(all: &[Delegation], name: &str, host: Option<&str>) -> Result<usize, Fault> {
    let sent = |is: &dyn Fn(&DelegationSender) -> bool| {
        all.iter().rposition(|record| record.metadata.ours.sender.as_ref().is_some_and(is))
    };
    all.iter()
        .position(|record| record.id == name || record.thread() == Some(name))
        .or_else(|| sent(&|sender| *sender.job == *name && Some(&*sender.host) == host))
        .or_else(|| sent(&|sender| *sender.job == *name))
        .ok_or_else(|| {
            Fault::new(FaultCode::NotFound, format!("no delegation {name:?} in this workspace"))
                .hint(hint![DelegateList, " shows the delegations"])
        })
}

/// The id of the delegation that begins with this turn or thread.
pub fn id_for(origin: &str) -> String {
    format!("delegation-{}", &digest(&[origin])[..8])
}

/// `cwd` as `@/…`, if it is in the workspace.
pub fn alias(workspace: &str, cwd: &str) -> String {
    match Path::new(cwd).strip_prefix(workspace) {
        Ok(inner) if inner == "" => "@".to_owned(),
        Ok(inner) => format!("@/{}", inner.display()),
        Err(_) => cwd.to_owned(),
    }
}

pub fn now() -> String {
    crate::protocol::deferred::format_time(jiff::Timestamp::now())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_record_does_not_redirect_a_reply() {
        let step = json!({"send": {"name": "ours", "options": {}}});
        let spec = json!({"threadId": "ours", "cwd": "/repo", "delegation": {"step": step}});
        let mut spec = TurnSpec::deserialize(spec).unwrap();
        let record = json!({"id": "ours", "codexThreadId": "other", "cwd": "/"});
        Delegation::deserialize(record).unwrap().apply_to_spec(&mut spec);
        assert_eq!(json!([spec.thread.id(), spec.workspace.cwd]), json!(["ours", "/repo"]));
    }

    #[test]
    fn a_record_passes_on_its_sandbox_but_never_the_lack_of_one() {
        for (asked, first, usual, used) in [
            (None, "read-only", Some("workspace-write"), Some("read-only")),
            (None, "workspace-write", None, Some("workspace-write")),
            (None, "danger-full-access", None, None),
            (Some("danger-full-access"), "read-only", None, Some("danger-full-access")),
        ] {
            let record = json!({"metadata": {"codexFleet": {"options": {"sandbox": first}}}});
            let step = json!({"send": {"name": "x", "options": {"sandbox": asked}}});
            let spec = json!({"options": {"sandbox": usual}, "delegation": {"step": step}});
            let mut spec = TurnSpec::deserialize(spec).unwrap();
            Delegation::deserialize(record).unwrap().apply_to_spec(&mut spec);
            assert_eq!(json!(spec.options.sandbox), json!(used));
        }
    }
}
