//! The part of the pipeline that runs while the agent works. It writes Codex's events and approvals
//! to the record, and passes the controls in the record's inbox to Codex.

use super::record::TurnControl;
use super::workspace_steps::CheckoutAccess;
use super::{INTERRUPT_TIMEOUT, TurnPipeline};
use crate::clock::timeout;
use crate::codex::CodexEvent;
use crate::protocol::{ApprovalAnswer, Fault, FaultCode, TurnEvent};
use crate::text::one_line;

impl TurnPipeline<'_> {
    pub(super) async fn follow_agent(&mut self) -> Result<(), Fault> {
        let mut inbox = self.writer.inbox();
        let mut is_status_stale = true;
        loop {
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
        self.result.approval = None;
        for text in self.writer.inbox().undelivered_steering() {
            self.warn_of_undelivered(&text, "the turn had ended");
        }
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
