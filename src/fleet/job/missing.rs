//! What became of a turn that has no record, or whose record nobody holds.

use std::time::Duration;

use super::Until;
use super::keeper::{self, Patience};
use super::task::Task;
use crate::fleet::CALL_TIMEOUT;
use crate::journal::Stage;
use crate::protocol::runner::Id;
use crate::protocol::{Code, Fault, Status, TurnResult};
use crate::turn;

/// Whether more can be learned of the turn.
#[derive(PartialEq)]
pub(super) enum Search {
    Over,
    GoesOn,
}

impl Task {
    /// The turn has no record, as `fault` says. Its owner may be about to make one.
    pub async fn seek_missing(&mut self, fault: Fault, until: Until) -> Result<Search, Fault> {
        // The owner is looked for first: whatever it did before it went is then in the journal.
        let is_owned = self.shared.journal.has_live_owner(&self.turn);
        let before = self.turn.plan.clone();
        self.shared.journal.reload(&mut self.turn).await?;
        if self.turn.plan.host != self.visit.host.name {
            // The pool has given it to another host than the one that we were sent to.
            self.await_journal().await?;
            return Ok(Search::Over);
        }
        match self.turn.plan.stage {
            _ if self.turn.plan != before || self.turn.outcome.status.is_final() => {}
            Stage::Supervised if !is_owned || self.turn.outcome.status == Status::Unknown => {
                self.recover(None).await?;
                return Ok(Search::Over);
            }
            Stage::Taken => {
                let message = format!("the host took the turn, and now {fault}");
                return Err(Fault::new(Code::NotFound, message));
            }
            _ if is_owned => {}
            Stage::Sent => {
                let id = Id { id: self.id().to_owned() };
                let outcome =
                    keeper::call(&self.visit, "runner.seal", &id, Patience::Short).await?;
                self.note(outcome, None).await;
            }
            Stage::Planned | Stage::Supervised => {
                let message = "the command ended before it started this";
                self.drop_plan(Fault::new(Code::NotStarted, message)).await?;
            }
        }
        if until != Until::Now {
            // Every task of a large job may be doing this.
            tokio::time::sleep(Duration::from_millis(250.max(self.shared.tasks as u64))).await;
        }
        Ok(Search::GoesOn)
    }

    /// The command that supervised the turn has let go of its record.
    pub async fn seek_abandoned(&mut self, known: Option<TurnResult>) -> Result<(), Fault> {
        // A record that is being removed reads as lost too, once the journal has its end.
        self.shared.journal.reload(&mut self.turn).await?;
        if self.turn.outcome.status.is_final() { Ok(()) } else { self.recover(known).await }
    }

    /// Asks Codex what became of a supervised turn that nobody holds.
    async fn recover(&mut self, known: Option<TurnResult>) -> Result<(), Fault> {
        let known =
            known.filter(|known| known.thread_id.is_some()).unwrap_or_else(|| self.turn.result());
        let request = self.spec()?;
        let limit = CALL_TIMEOUT.unwrap_or_default();
        let recovering = Box::pin(turn::recover(&self.visit.site, &request, known));
        let recovered = crate::clock::timeout(limit, recovering).await;
        let outcome = recovered
            .map_err(|_| Fault::new(Code::LinkLost, "the host did not say how the turn ended"))?;
        self.note(outcome, None).await;
        Ok(())
    }

    /// Follows, by the journal alone, a turn that its owner has moved to another host.
    async fn await_journal(&mut self) -> Result<(), Fault> {
        let journal = &self.shared.journal;
        while self.shared.until != Until::Now
            && self.turn.outcome.status.is_live()
            && journal.has_live_owner(&self.turn)
        {
            tokio::time::sleep(Duration::from_millis(500)).await;
            journal.reload(&mut self.turn).await?;
        }
        journal.reload(&mut self.turn).await
    }
}
