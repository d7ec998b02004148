//! The prompt step while Codex is at work: its events go to the record, its requests to a person, and
//! the controls in the inbox back to Codex.

use super::record::Control;
use super::workspace_steps::CheckoutAccess;
use super::{INTERRUPT_TIMEOUT, TurnPipeline};
use crate::clock::timeout;
use crate::codex::CodexEvent;
use crate::protocol::{Answer, Code, Fault, TurnEvent};
use crate::text::one_line;

impl TurnPipeline<'_> {
    pub(super) async fn follow_agent(&mut self) -> Result<(), Fault> {
        let mut inbox = self.writer.inbox();
        let mut is_status_stale = true;
        loop {
            if is_status_stale {
                // On a full disk this is tried again, since nobody can answer a request that is not on record.
                is_status_stale = self.publish_status().is_err();
            }
            let awaited = self.result.request.as_ref().map(|approval| approval.id);
            let codex = self.codex();
            let takes_steering = codex.can_steer();
            tokio::select! {
                event = codex.next_event() => match event? {
                    CodexEvent::Progress(event) => self.writer.event(&event),
                    CodexEvent::StatusChanged => is_status_stale = true,
                    CodexEvent::Ended => return Ok(()),
                },
                control = inbox.poll(awaited, takes_steering) => {
                    if let Some(control) = control {
                        self.apply_control(control).await?;
                        is_status_stale = true;
                    }
                }
            }
        }
    }

    /// Stops whatever Codex still has at work, and tells it to exit.
    pub(super) async fn stop_agent(&mut self) {
        self.result.request = None;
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
        self.report();
    }

    async fn apply_control(&mut self, control: Control) -> Result<(), Fault> {
        match control {
            Control::Cancel => return Err(Fault::new(Code::Canceled, "the turn was canceled")),
            Control::Answer { request_id, answer } => {
                if answer == Answer::Approve && self.access == CheckoutAccess::ReadOnly {
                    self.workspace.begin(&self.connection, self.folder(), CheckoutAccess::Write).await?;
                    self.access = CheckoutAccess::Write;
                    self.workspace.record_beginning(&mut self.result)?;
                }
                let codex = self.codex();
                if codex.approvals.front().is_some_and(|pending| pending.approval.id == request_id) {
                    codex.answer(&answer);
                }
            }
            Control::Steer { text, .. } => match self.codex().steer(&text).await {
                Err(fault) if fault.code == Code::CallFailed => {
                    self.warn_of_undelivered(&text, &fault.message)
                }
                steered => steered?,
            },
        }
        Ok(())
    }

    /// Only the oldest request is put on record, so that an answer can mean only one thing.
    fn publish_status(&mut self) -> Result<(), Fault> {
        let next = self.codex().approvals.front().map(|pending| pending.approval.clone());
        let earlier = std::mem::replace(&mut self.result.request, next);
        let written = self.write_status();
        if earlier != self.result.request {
            if let Some(earlier) = earlier {
                self.writer.event(&TurnEvent::Answered { request_id: earlier.id });
            }
            if let Some(request) = self.result.request.clone() {
                self.writer.event(&TurnEvent::Asked { request });
            }
        }
        written
    }

    fn warn_of_undelivered(&mut self, text: &str, why: &str) {
        self.result.warn(&format!("the agent did not get \"{}\": {why}", one_line(text, 200)));
    }
}
