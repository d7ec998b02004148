//! `job reply`: sends a prompt to each selected task, as the answer to the question that its turn waits
//! on, or else as the next turn of its thread.

use std::collections::HashMap;
use std::sync::Arc;

use super::task::{ActiveTask, deliver_answer, needs_runner, refresh_status, start_or_follow};
use super::{
    FollowUntil, JobManager, JobSelection, ReplyMessage, RetryMode, check_prompt, new_request_id,
};
use crate::fleet::FleetReport;
use crate::fleet::run::FinishedWork;
use crate::inventory::Host;
use crate::journal::{JournalTurn, ReplyRecord, TaskPlacement, TurnPlan};
use crate::protocol::delegation::{DelegatedTurn, DelegationStep};
use crate::protocol::{
    ApprovalAnswer, ApprovalHandling, ApprovalKind, Fault, FaultCode, JobId, Outcome, RecordId,
    RequestId, Status, ThreadSpec, ToyboxChoice, ToyboxKind, TurnChecks, TurnLimits, TurnResult,
    TurnSpec, WorkspaceSpec, hint,
};

/// A reply whose turns are journaled for the tasks that have ended. [`JobManager::run_reply`] sends it.
pub struct PreparedReply {
    pub selection: JobSelection,
    spec: Arc<ReplySpec>,
}

struct ReplySpec {
    message: ReplyMessage,
    request_id: RequestId,
    owner: String,
    timeout_ms: Option<u64>,
    max_tokens: Option<u64>,
    until: FollowUntil,
    /// What an earlier call with this request id did, by the task's position.
    earlier: HashMap<u32, ReplyRecord>,
}

impl JobManager {
    /// `max_tokens` is a new budget for each task, in place of what is left of its own.
    pub async fn reply(
        &self,
        mut selection: JobSelection,
        message: impl Into<ReplyMessage>,
        request_id: Option<RequestId>,
        max_tokens: Option<u64>,
        until: FollowUntil,
    ) -> Result<PreparedReply, Fault> {
        let message = message.into();
        check_prompt(&message.prompt)?;
        self.narrow_to_winners(&mut selection).await?;
        let request_id = request_id.unwrap_or_else(new_request_id);
        let earlier = self.journal.replies(&selection.job.id, &request_id).await?;
        if request_id == selection.job.request_id
            || earlier.values().any(|record| record.fingerprint != message.fingerprint())
        {
            return Err(Fault::request_conflict());
        }
        // A repeat of a reply tries again those of its turns that never started.
        let mut own = selection.clone();
        self.load_latest(&mut own).await?;
        own.turns.retain(|turn| turn.plan.request_id == request_id);
        self.replan(&mut own, RetryMode::Unsent).await?;
        selection.owner = own.owner;

        let owner = selection.owner.as_ref().expect("replan sets the owner").name();
        let timeout_ms = self.reply_timeout_ms(&selection.job.id, until).await?;
        let spec = ReplySpec { message, request_id, owner, timeout_ms, max_tokens, until, earlier };
        let hosts: HashMap<_, _> = selection.hosts.iter().map(|host| (&host.name, host)).collect();
        let mut pairs = Vec::new();
        for turn in &selection.turns {
            if turn.has_ended() && !spec.earlier.contains_key(&turn.position) {
                let next = spec.turn_after(turn, hosts[&turn.plan.host]);
                pairs.extend(next.map(|next| (turn, next)));
            }
        }
        self.journal.append_turns(&selection.job.id, &mut pairs, Some(&spec.record(None))).await?;
        self.reload(&mut selection).await?;
        Ok(PreparedReply { selection, spec: Arc::new(spec) })
    }

    /// A reply has the `--timeout` of its job's start, unless its own command gives one. A server,
    /// which alone replies with [`FollowUntil::End`], can only shorten the start's.
    pub(super) async fn reply_timeout_ms(
        &self,
        job: &JobId,
        until: FollowUntil,
    ) -> Result<Option<u64>, Fault> {
        let limits = &self.fleet.limits;
        if limits.timeout.is_some() && until != FollowUntil::End {
            return Ok(limits.timeout_or(None).map(|limit| limit.as_millis() as u64));
        }
        Ok(self.journal.first_turn(job).await?.plan.spec.limits.timeout_ms)
    }

    /// Each entry is the result of the new turn, or says why the task took no reply.
    pub async fn run_reply(&self, PreparedReply { selection, spec }: PreparedReply) -> FleetReport {
        let work = |mut task: ActiveTask| {
            let spec = spec.clone();
            async move { spec.send(&mut task).await.unwrap_or_else(|fault| Outcome::from(fault).into()) }
        };
        self.show_each_task(selection, spec.until, work).await
    }
}

impl ReplySpec {
    /// Answers the task's question, or sends its next turn, or says why the task takes no reply.
    async fn send(&self, task: &mut ActiveTask) -> Result<FinishedWork, Fault> {
        let earlier = self.earlier.get(&task.turn.position);
        let answered_before = earlier.and_then(|record| record.answered.as_ref());
        let has_begun_turn = earlier.is_some() && answered_before.is_none();
        if has_begun_turn || task.turn.plan.request_id == self.request_id {
            // The journal has this reply's turn already.
            return Ok(start_or_follow(task).await);
        }
        refresh_status(task).await;
        let journal = task.command.journal.clone();
        let job = &task.command.job.id.clone();
        let id = task.id().to_owned();
        let pending = task.turn.result().approval.map(|asked| (asked.kind, (id, asked.number)));
        match (pending, task.turn.outcome.status) {
            (Some((ApprovalKind::Question, question)), _)
                if answered_before.is_none_or(|before| *before == question) =>
            {
                if !self.message.attachments.is_empty() {
                    let message = "the turn waits for an answer, which cannot have attachments";
                    return Err(Fault::new(FaultCode::BadRequest, message));
                }
                let number = question.1;
                let record = self.record(Some(question));
                journal.add_reply(job, &self.request_id, task.turn.position, &record).await?;
                let answer = ApprovalAnswer::Text(self.message.prompt.to_string());
                let delivered = deliver_answer(task, number, answer).await;
                let is_running = delivered.outcome.status == Status::Running;
                if self.until == FollowUntil::FirstStatus || !is_running {
                    return Ok(delivered);
                }
            }
            _ if answered_before.is_some() => {}
            (Some(_), _) => {
                let hint =
                    format!("`codex-fleet job approve {job}` or `codex-fleet job deny {job}`");
                let message = "the turn waits for permission, which a reply never grants";
                return Err(Fault::new(FaultCode::BadRequest, message).hint(hint));
            }
            (None, Status::Unknown) => return Ok(task.finish()),
            (None, status) if status.is_live() => {
                let message = "the reply was not sent: the turn is still running";
                let hint = format!(
                    "`codex-fleet job wait {job}` first, or `codex-fleet job cancel {job}`"
                );
                return Err(Fault::new(FaultCode::BadRequest, message).hint(hint));
            }
            (None, _) => {
                let mut pair = [(&task.turn, self.turn_after(&task.turn, &task.context.host)?)];
                let record = self.record(None);
                if journal.append_turns(job, &mut pair, Some(&record)).await? == [false] {
                    let message = "the reply was not sent: another has just been";
                    return Err(Fault::new(FaultCode::BadRequest, message));
                }
                let [(_, next)] = pair;
                task.turn = next;
            }
        }
        Ok(start_or_follow(task).await)
    }

    /// Plans the next turn, in the same thread, folder and sandbox, and with the same `--verify`.
    fn turn_after(&self, last: &JournalTurn, host: &Host) -> Result<JournalTurn, Fault> {
        let result = last.result();
        let asked = &last.plan.spec;
        let thread_id = result.thread_id.clone().or_else(|| asked.thread.id().map(str::to_owned));
        let Some(thread_id) = thread_id else {
            return Err(Fault::new(FaultCode::NotStarted, "the task has no thread to reply in"));
        };
        if self.until == FollowUntil::FirstStatus
            && host.launch.toybox != ToyboxChoice::Only(ToyboxKind::Builtin)
            && last.is_supervised()
        {
            return Err(needs_runner());
        }
        let options = result.rights_in_force(asked.options.clone().or(&host.turn));
        let thread = match asked.thread {
            ThreadSpec::Delegated { .. } => {
                let step =
                    DelegationStep::Send { name: thread_id.clone(), options: options.clone() };
                let delegate = DelegatedTurn { step, sender: None };
                ThreadSpec::Delegated { delegate, id: Some(thread_id) }
            }
            _ => ThreadSpec::Resume { id: thread_id },
        };
        let spent = result.usage.map_or(0, |usage| usage.total_tokens);
        let left = asked.limits.max_tokens.map(|budget| budget.saturating_sub(spent));
        let max_tokens = self.max_tokens.or(left);
        if max_tokens == Some(0) {
            let message = "the reply was not sent: the task has spent its --max-tokens";
            return Err(Fault::new(FaultCode::BudgetSpent, message)
                .hint(hint![JobReply, " with --max-tokens gives it more"]));
        }
        let mut limits =
            TurnLimits { timeout_ms: self.timeout_ms, max_tokens, ..asked.limits.clone() };
        if self.until == FollowUntil::EndAsking {
            limits.approval_handling = ApprovalHandling::Hold;
        }
        // A reply may be a question, so it need not change files or answer in the first format.
        let checks =
            TurnChecks { require_changes: false, output_schema: None, ..asked.checks.clone() };
        let spec = TurnSpec {
            id: RecordId::default(),
            // The first turn has prepared the folder.
            workspace: WorkspaceSpec {
                checkout_id: asked.workspace.checkout_id.clone(),
                cwd: result.cwd.clone().or_else(|| asked.workspace.cwd.clone()),
                source: asked.workspace.source.clone(),
                worktree: None,
                setup: None,
                expected_files: asked.workspace.expected_files.clone(),
            },
            thread,
            prompt: self.prompt_after(asked, &result),
            attachments: self.message.attachments.clone(),
            options,
            checks,
            limits,
            notify: asked.notify.clone(),
        };
        let plan = TurnPlan {
            placement: TaskPlacement::Pinned,
            request_id: self.request_id.clone(),
            try_number: 0,
            spec,
            is_template: false,
            is_confined_reply: self.until == FollowUntil::End,
            owner: Some(self.owner.clone()),
            ..last.plan.clone()
        };
        Ok(JournalTurn::new(last.position, plan))
    }

    /// The user's words, and then the output of a `--verify` that has just failed, if that fits.
    fn prompt_after(&self, asked: &TurnSpec, result: &TurnResult) -> Arc<str> {
        let check = result.verify.as_ref().zip(asked.checks.verify.as_ref());
        let failure = check.and_then(|(verified, command)| verified.failure_report(command));
        let whole = failure.map(|failure| format!("{}\n\n{failure}", self.message.prompt));
        whole
            .filter(|whole| check_prompt(whole).is_ok())
            .map_or_else(|| self.message.prompt.clone(), Arc::from)
    }

    fn record(&self, answered: Option<(RecordId, u64)>) -> ReplyRecord {
        ReplyRecord { fingerprint: self.message.fingerprint(), answered }
    }
}
