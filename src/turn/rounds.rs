//! Decides what follows each prompt of a turn: `--verify`, a repair, a wait for a limit, or the end.
//! It keeps the turn within its time and its tokens, and lists the rounds in the turn's result.

use std::sync::Arc;
use std::time::Duration;

use super::workspace_steps::CheckoutAccess;
use super::{PipelineStep, TurnPipeline, attachments, checks, delegated};
use crate::clock::{self, timeout};
use crate::codex::{OpenThread, agent_path_entries, turn_files};
use crate::protocol::{
    Fault, FaultCode, LimitAction, RoundKind, Status, ThreadSpec, TokenUsage, TurnEvent, TurnPhase,
    TurnRound, TurnSpec, hint,
};
use crate::session::LaunchFolder;
use crate::text::format_duration;

const RESUME_PROMPT: &str = "A usage limit interrupted you, and it has now passed. Go on with the \
    task above from where you stopped, or begin it if you had not. Commands that were running have \
    been stopped, so look at the files before you repeat a step.";

const REPAIR_PROMPT: &str = "Find the cause and fix it. Do not weaken or skip the check to make it \
    pass. It runs again when you have finished.";

/// The next prompt of a turn whose own prompt has been sent.
pub(super) struct FollowUp {
    kind: RoundKind,
    prompt: Arc<str>,
}

impl TurnPipeline<'_> {
    /// Runs the turn's steps up to its collection. `--timeout` counts all but the waits for a limit.
    pub(super) async fn run_rounds(&mut self) -> Result<(), Fault> {
        let limits = &self.spec.limits;
        let limit = limits.timeout_ms.map_or(Duration::MAX, Duration::from_millis);
        let timed_out = |_| {
            let limit = format_duration(limit);
            Fault::new(FaultCode::TimedOut, format!("the turn was stopped after {limit}"))
        };
        let began = clock::now();
        let folder = timeout(limit, self.prepare()).await.map_err(timed_out)??;
        let mut time_left = limit.saturating_sub(clock::now() - began);
        loop {
            let began = clock::now();
            let ending = timeout(time_left, self.work_until_verified(&folder)).await;
            time_left = time_left.saturating_sub(clock::now() - began);
            let waits = limits.on_limit == LimitAction::Wait;
            match ending.map_err(timed_out)? {
                Err(refusal) if waits && refusal.code == FaultCode::RateLimited => {
                    Box::pin(self.wait_for_limit(refusal)).await?
                }
                ending => return ending,
            }
        }
    }

    /// Prompts and verifies until `--verify` passes or no repair is left.
    async fn work_until_verified(&mut self, folder: &LaunchFolder) -> Result<(), Fault> {
        loop {
            let thread = Box::pin(self.open_thread(folder.clone())).await?;
            Box::pin(self.prompt()).await?;
            let Some(command) = &self.spec.checks.verify else { return Ok(()) };
            Box::pin(self.verify(&thread, command)).await?;
            if !Box::pin(self.plan_repair(command)).await? {
                return Ok(());
            }
        }
    }

    /// Sends the next prompt, and follows the round until the agent, its sub-agents and its goal stop.
    async fn prompt(&mut self) -> Result<(), Fault> {
        let mut spec = std::borrow::Cow::Borrowed(self.spec);
        if self.follow_up.is_none() {
            spec = Box::pin(attachments::add_to_prompt(&self.connection, self.spec)).await?;
            // The record must have the thread's id first, since a lost turn is found by that id.
            self.write_status()?;
            self.writer.mark_prompt_sent()?;
        }
        // No prompt is sent twice: unless a repair is planned, any later round only resumes this one.
        let resume = FollowUp { kind: RoundKind::Resume, prompt: RESUME_PROMPT.into() };
        let follow_up = self.follow_up.replace(resume);
        self.begin_round(follow_up.as_ref().map_or(RoundKind::Prompt, |next| next.kind));
        self.enter(PipelineStep::Prompt, TurnPhase::Working)?;
        let is_delegated = spec.thread.delegate().is_some();
        match follow_up {
            Some(follow_up) => self.send_follow_up(follow_up).await?,
            None if is_delegated => delegated::send(self.codex(), &spec).await?,
            None => self.codex().send_prompt(&spec).await?,
        }
        self.follow_agent().await?;
        if is_delegated {
            delegated::refresh_delegation(self.codex()).await;
        }
        let reset = turn_files::find_limit_reset(self.host, &mut self.codex().tracker);
        if let Err(fault) = Box::pin(reset).await {
            tracing::debug!(%fault, "the limit's reset time stays unknown");
        }
        self.save_result();
        self.codex().tracker.verdict()?;
        let confirmed = self.codex().confirm_sandbox().await;
        if confirmed.is_err() {
            self.host.remember_sandbox(false).await;
        }
        confirmed
    }

    /// What the user has steered since the last round goes with the prompt.
    async fn send_follow_up(&mut self, follow_up: FollowUp) -> Result<(), Fault> {
        let mut paragraphs = vec![follow_up.prompt.to_string()];
        paragraphs.extend(self.writer.inbox().undelivered_steering());
        let spec = TurnSpec { prompt: paragraphs.join("\n\n").into(), ..self.follow_up_spec() };
        self.codex().send_prompt(&spec).await?;
        match follow_up.kind {
            RoundKind::Resume => self.codex().resume_goal().await,
            RoundKind::Prompt | RoundKind::Repair => Ok(()),
        }
    }

    /// What a later round asks of Codex: the same thread, rights and form of answer, and no more.
    pub(super) fn follow_up_spec(&self) -> TurnSpec {
        TurnSpec {
            thread: ThreadSpec::from(self.result.thread_id.clone()),
            options: self.result.rights_in_force(self.spec.options.clone()),
            checks: self.spec.checks.clone(),
            ..TurnSpec::default()
        }
    }

    /// Runs `--verify` once the agent's processes have ended, so that none edits the files under test.
    async fn verify(&mut self, thread: &OpenThread, command: &str) -> Result<(), Fault> {
        self.enter(PipelineStep::Check, TurnPhase::Verifying)?;
        self.close_agent().await?;
        let folder = self.folder();
        let (sandbox, codex_args) = match self.spec.checks.verify_network {
            true => thread.sandbox.with_network(),
            false => (thread.sandbox.clone(), Vec::new()),
        };
        // It has the agent's mark, so that what it leaves running is killed before a repair.
        let connection = self.agent_connection.with_codex_args(codex_args);
        let (taken, session) = tokio::join!(
            self.workspace.before_verify(&mut self.result),
            connection.open_session_with(&folder, &agent_path_entries)
        );
        taken?;
        self.end_round();
        self.save_result();
        let (session, agent_path) = session.map_err(|fault| match fault.code.status() {
            Status::Unreachable => Fault { code: FaultCode::LinkLost, ..fault },
            _ => fault,
        })?;
        let agent_path = agent_path.await;
        let verified =
            checks::verify(&connection, &session, &agent_path, &sandbox, command).await?;
        tracing::debug!(verified.exit_code, "--verify has ended");
        if let Some(round) = self.result.rounds.last_mut() {
            round.verify = Some(verified.clone());
        }
        self.result.verify = Some(verified);
        self.save_result();
        Ok(())
    }

    /// Returns whether a repair follows.
    async fn plan_repair(&mut self, command: &str) -> Result<bool, Fault> {
        let repairs = self.result.repair_count();
        let failure = self.result.verify.as_ref().and_then(|verify| verify.failure_report(command));
        let Some(failure) = failure.filter(|_| repairs < self.spec.checks.repair_rounds) else {
            return Ok(false);
        };
        // A limit may have split the last repair into several rounds.
        let rounds = &self.result.rounds;
        let last_repair = rounds.iter().rposition(|round| round.kind == RoundKind::Repair);
        if last_repair.is_some_and(|first| has_any_changed(&rounds[first..]) == Some(false)) {
            self.result.warn("no more repairs were tried, since the last one changed nothing");
            return Ok(false);
        }
        self.check_budget()?;
        self.writer.event(&TurnEvent::Repairing { number: repairs + 1 });
        self.kill_agent_processes().await?;
        self.workspace.after_verify(&mut self.result).await?;
        let prompt = format!("{failure}\n\n{REPAIR_PROMPT}").into();
        self.follow_up = Some(FollowUp { kind: RoundKind::Repair, prompt });
        Ok(true)
    }

    /// Fails once the turn has spent all of `--max-tokens`.
    pub(super) fn check_budget(&self) -> Result<(), Fault> {
        let spent = self.spent_tokens();
        match self.spec.limits.max_tokens {
            Some(budget) if spent >= budget => {
                let message = format!("stopped after {spent} tokens, with a budget of {budget}");
                let hint = hint!["finished edits stay; ", JobReply, " with --max-tokens goes on"];
                Err(Fault::new(FaultCode::BudgetSpent, message).hint(hint))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn spent_tokens(&self) -> u64 {
        self.codex.as_ref().map_or(0, |codex| codex.tracker.spent_tokens())
    }

    fn begin_round(&mut self, kind: RoundKind) {
        self.codex().tracker.begin_round();
        self.result.verify = None;
        if self.spec.checks.repair_rounds > 0 || self.spec.limits.on_limit == LimitAction::Wait {
            self.result.rounds.push(TurnRound { kind, ..TurnRound::default() });
            self.is_round_open = true;
        }
    }

    /// Notes whether the latest round changed anything. Call it once the checkout has been measured.
    pub(super) fn end_round(&mut self) {
        if std::mem::take(&mut self.is_round_open) {
            let only_read = !self.codex().tracker.round.may_have_written;
            let changed = self.has_checkout_changed().or(only_read.then_some(false));
            self.result.rounds.last_mut().expect("a round is open").changed = changed;
        }
    }

    /// Copies all that Codex has reported so far into the turn's result.
    pub(super) fn update_result(&mut self) {
        let Some(codex) = &self.codex else { return };
        codex.tracker.report(&mut self.result);
        if let Some((round, earlier)) = self.result.rounds.split_last_mut() {
            let before = earlier.iter().filter_map(|round| round.usage);
            let own = self.result.usage.map(|total| before.fold(total, TokenUsage::minus));
            round.usage = own.filter(|usage| usage.total_tokens > 0);
            round.turn_id.clone_from(&codex.tracker.round.turn_id);
            round.final_message.clone_from(&codex.tracker.round.last_message);
        }
    }

    /// Stores the result so far, so that it survives a crash in a later step.
    pub(super) fn save_result(&mut self) {
        self.update_result();
        self.writer.save_answer(&self.result);
    }

    /// Whether the turn changed any file, where that is known.
    pub(super) fn has_changed(&self) -> Option<bool> {
        match &self.result.rounds[..] {
            [] => self.has_checkout_changed(),
            rounds => has_any_changed(rounds),
        }
    }

    fn has_checkout_changed(&self) -> Option<bool> {
        match self.access {
            CheckoutAccess::ReadOnly => Some(false),
            CheckoutAccess::Write => self.workspace.has_changed(),
        }
    }
}

fn has_any_changed(rounds: &[TurnRound]) -> Option<bool> {
    let has_changed = rounds.iter().any(|round| round.changed == Some(true));
    (has_changed || rounds.iter().all(|round| round.changed.is_some())).then_some(has_changed)
}
