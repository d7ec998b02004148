//! The part of the pipeline that runs while the agent works. It writes Codex's events and approvals
//! to the record, and passes the controls in the record's inbox to Codex.

use std::time::Duration;

use super::TurnPipeline;
use super::lost::{agent_mark, kill_processes};
use super::record::TurnControl;
use super::workspace_steps::CheckoutAccess;
use crate::clock::timeout;
use crate::codex::{CodexEvent, turn_files};
use crate::protocol::{ApprovalAnswer, Fault, FaultCode, TurnEvent};
use crate::text::one_line;

/// How long Codex gets to confirm an interruption.
const INTERRUPT_TIMEOUT: Duration = Duration::from_secs(5);

impl TurnPipeline<'_> {
    pub(super) async fn follow_agent(&mut self) -> Result<(), Fault> {
        let mut inbox = self.writer.inbox();
        let mut is_status_stale = true;
        let mut spent_by_answer = None;
        loop {
            if let Err(fault) = self.check_budget() {
                // The response that spent the budget may be the answer, which is then kept.
                let spent = self.spent_tokens();
                if !self.codex().tracker.is_ending()
                    || *spent_by_answer.get_or_insert(spent) < spent
                {
                    return Err(fault);
                }
            }
            if is_status_stale {
                // On a full disk the write is repeated, since nobody can answer an approval that the
                // record lacks.
                is_status_stale = self.publish_status().is_err();
            }
            let awaited = self.result.approval.as_ref().map(|approval| approval.number);
            let codex = self.codex();
            let can_steer = codex.can_steer();
            tokio::select! {
                event = codex.next_event() => match event? {
                    CodexEvent::Progress(event) => self.writer.event(&event),
                    CodexEvent::StatusChanged => is_status_stale = true,
                    CodexEvent::Ended => return Ok(()),
                },
                control = inbox.poll(awaited, can_steer) => {
                    if let Some(control) = control {
                        self.apply_control(control).await?;
                        is_status_stale = true;
                    }
                }
            }
        }
    }

    /// Interrupts whatever Codex is still running, and tells Codex to exit.
    pub(super) async fn stop_agent(&mut self) {
        for text in self.writer.inbox().undelivered_steering() {
            self.warn_of_undelivered(&text, "the turn had ended");
        }
        self.interrupt_agent().await;
    }

    /// As [`Self::stop_agent`], but steering is kept for the next round.
    pub(super) async fn interrupt_agent(&mut self) {
        self.result.approval = None;
        let Some(codex) = &mut self.codex else { return };
        if !codex.session().is_ended() {
            let interrupted = timeout(INTERRUPT_TIMEOUT, codex.interrupt()).await;
            tracing::debug!(?interrupted, "interrupted whatever Codex was still running");
        }
        for event in codex.remaining_events() {
            if let CodexEvent::Progress(event) = event {
                self.writer.event(&event);
            }
        }
        codex.close();
        self.update_result();
    }

    /// Ends the processes of a round whose work has stopped, and counts the last of its tokens.
    pub(super) async fn close_agent(&mut self) -> Result<(), Fault> {
        self.codex().close();
        match self.codex().tracker.ran_tools {
            true => self.kill_agent_processes().await?,
            false => drop(self.agent_connection.wait_for_exits().await),
        }
        // If this fails, the turn's end tries again and warns.
        let _ = turn_files::count_reviewer_tokens(self.host, &mut self.codex().tracker).await;
        Ok(())
    }

    pub(super) async fn kill_agent_processes(&mut self) -> Result<(), Fault> {
        self.host.expect_launches(1);
        self.agent_connection.wait_for_exits().await;
        kill_processes(self.host, &agent_mark(self.mark)).await.map(drop)
    }

    async fn apply_control(&mut self, control: TurnControl) -> Result<(), Fault> {
        match control {
            TurnControl::Cancel => return Err(super::canceled()),
            TurnControl::Answer { approval_number, answer } => {
                // An approval lets even a read-only turn write, so the lock and the snapshot come
                // first. They do no harm if Codex has withdrawn the approval meanwhile.
                if answer == ApprovalAnswer::Approve && self.access == CheckoutAccess::ReadOnly {
                    let folder = self.folder();
                    self.workspace.begin(None, folder, CheckoutAccess::Write).await?;
                    self.access = CheckoutAccess::Write;
                    self.workspace.record_beginning(&mut self.result)?;
                }
                self.codex().answer(approval_number, &answer);
            }
            TurnControl::Steer { text, .. } => match self.codex().steer(&text).await {
                Err(fault) if fault.code == FaultCode::CallFailed => {
                    self.warn_of_undelivered(&text, &fault.message)
                }
                steered => steered?,
            },
        }
        Ok(())
    }

    /// Only the oldest approval is written to the record, so that an answer is never ambiguous.
    fn publish_status(&mut self) -> Result<(), Fault> {
        let next = self.codex().approvals.front().map(|pending| pending.approval.clone());
        let earlier = std::mem::replace(&mut self.result.approval, next);
        if self.result.rounds.len() > 1 {
            // A crash would otherwise be reported with the result of the round before.
            self.save_result();
        }
        let written = self.write_status();
        if earlier != self.result.approval {
            if let Some(earlier) = earlier {
                self.writer.event(&TurnEvent::Answered { approval_number: earlier.number });
            }
            if let Some(approval) = self.result.approval.clone() {
                self.writer.event(&TurnEvent::Asked { approval });
            }
        }
        written
    }

    fn warn_of_undelivered(&mut self, text: &str, why: &str) {
        self.result.warn(&format!("the agent did not get \"{}\": {why}", one_line(text, 200)));
    }
}
