//! Receives a job's current turns, and says what they need from a person and which hosts they keep busy.
//! A result needs a person until some front end has shown it.

use std::collections::HashSet;

use indexmap::IndexMap;
use jiff::Timestamp;
use serde::Serialize;

use crate::fleet::ReportSubject;
use crate::inventory::{HostName, fold_names};
use crate::journal::JournalTurn;
use crate::protocol::{Approval, FaultCode, MessageKind, RecordId, Status, TurnResult};
use crate::text::{one_line, truncate};

/// The most bytes of a question that the agent did not wait for.
const QUESTION_LIMIT: usize = 2000;

#[derive(Default, PartialEq)]
pub struct JobActivity {
    pub needs: JobNeeds,
    pub loads: IndexMap<HostName, LiveTurnCounts>,
}

#[derive(Default, PartialEq, Serialize)]
pub struct JobNeeds {
    approvals: Vec<WaitingApproval>,
    questions: Vec<OpenQuestion>,
    results: Vec<UnseenResults>,
}

/// The live turns of one job on one host.
#[serde_with::skip_serializing_none]
#[derive(Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct LiveTurnCounts {
    /// The turns that hold a slot.
    active: usize,
    queued: usize,
    /// Set if one of them sleeps until the account's limit resets.
    waiting_until: Option<Timestamp>,
}

#[derive(PartialEq, Serialize)]
struct WaitingApproval {
    #[serde(flatten)]
    subject: ReportSubject,
    turn: RecordId,
    #[serde(rename = "request")]
    approval: Approval,
}

/// What the agent has asked without waiting. Steering answers it in a live turn, and a reply afterwards.
#[derive(PartialEq, Serialize)]
struct OpenQuestion {
    #[serde(flatten)]
    subject: ReportSubject,
    turn: RecordId,
    position: u32,
    status: Status,
    text: String,
}

/// The unseen results of one kind.
#[derive(PartialEq, Serialize)]
struct UnseenResults {
    kind: ResultKind,
    positions: Vec<u32>,
    /// The tasks' names, folded.
    tasks: String,
    /// The start of the first one's error or answer.
    detail: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
enum ResultKind {
    Unverified,
    Failed,
    Changed,
    Answered,
}

impl JobActivity {
    /// `unshown` has the positions of the tasks whose current turn has not been shown.
    pub(super) fn of(turns: &[JournalTurn], unshown: &HashSet<u32>) -> Self {
        let mut activity = Self::default();
        let mut unseen = IndexMap::<_, Vec<_>>::new();
        for turn in turns.iter().filter(|turn| unshown.contains(&turn.position)) {
            let status = turn.outcome.status;
            let none = TurnResult::default();
            let result = turn.outcome.result.as_ref().unwrap_or(&none);
            activity.needs.add_requests(turn, result);
            if status.is_live() {
                let load = activity.loads.entry(turn.plan.host.clone()).or_default();
                load.queued += usize::from(status == Status::Queued);
                load.active += usize::from(status != Status::Queued);
                load.waiting_until = load.waiting_until.max(result.waiting_until);
            } else if let Some(kind) = ResultKind::of(turn, result) {
                unseen.entry(kind).or_default().push(turn);
            }
        }
        activity.needs.results =
            unseen.into_iter().map(|(kind, turns)| UnseenResults::of(kind, &turns)).collect();
        activity
    }
}

impl JobNeeds {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    fn add_requests(&mut self, turn: &JournalTurn, result: &TurnResult) {
        let status = turn.outcome.status;
        let id = &turn.plan.spec.id;
        let approval = result.approval.as_ref().or(result.unshown_approval.as_ref());
        if let Some(approval) = approval.filter(|_| status == Status::NeedsInput).cloned() {
            let subject = ReportSubject::of(turn);
            self.approvals.push(WaitingApproval { subject, turn: id.clone(), approval });
        }
        if result.open_question_count() > 0 && status != Status::Canceled {
            let asked = result.messages.iter().filter(|said| said.kind == MessageKind::Question);
            let open: Vec<_> =
                asked.filter(|said| !said.answered).map(|said| &*said.text).collect();
            self.questions.push(OpenQuestion {
                subject: ReportSubject::of(turn),
                turn: id.clone(),
                position: turn.position,
                status,
                text: truncate(&open.join("\n"), QUESTION_LIMIT).to_owned(),
            });
        }
    }
}

impl ResultKind {
    /// `None` for a turn that was stopped on purpose, and for one whose ending is not known yet.
    fn of(turn: &JournalTurn, result: &TurnResult) -> Option<Self> {
        let has_changes = result.changes.as_ref().is_some_and(|changes| !changes.files.is_empty());
        match turn.outcome.status {
            Status::Canceled | Status::Unknown => None,
            Status::Ok if has_changes => Some(Self::Changed),
            Status::Ok => Some(Self::Answered),
            _ if turn.outcome.code() == Some(FaultCode::VerifyFailed) => Some(Self::Unverified),
            _ => Some(Self::Failed),
        }
    }
}

impl UnseenResults {
    fn of(kind: ResultKind, turns: &[&JournalTurn]) -> Self {
        let names: Vec<_> = turns.iter().map(|turn| ReportSubject::of(turn).to_string()).collect();
        let first = &turns[0].outcome;
        let answer = first.result.as_ref().and_then(|result| result.final_message.as_ref());
        let detail = first.error.as_ref().map(|fault| &fault.message).or(answer);
        Self {
            kind,
            positions: turns.iter().map(|turn| turn.position).collect(),
            tasks: one_line(&fold_names(names.iter().map(String::as_str)), 100),
            detail: one_line(detail.map_or("", String::as_str), 240),
        }
    }
}
