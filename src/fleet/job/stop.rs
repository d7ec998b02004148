//! Stops one turn, and sees it stop.

use std::time::Duration;

use super::Until;
use super::keeper::Keeper;
use super::task::Task;
use crate::journal::Stage;
use crate::protocol::{Code, Fault, Status, hint};
use crate::turn;

/// How long a turn gets to stop.
const STOP_LIMIT: Duration = Duration::from_secs(60);

impl Task {
    /// A turn that is not seen to stop becomes `unknown`.
    pub async fn stop(&mut self) {
        let stopped = crate::clock::timeout(STOP_LIMIT, self.try_stop()).await;
        let silence = || Fault::new(Code::LinkLost, "it has not stopped yet");
        if let Err(fault) = stopped.unwrap_or_else(|_| Err(silence())) {
            let fault = Fault::new(
                Code::StopUnconfirmed,
                format!("the turn may still be running: {fault}"),
            );
            self.lose_sight(fault.hint(hint![JobCancel, " tries again"])).await;
        }
    }

    /// Ends a turn that has not been sent, unless its owner gets to it first.
    async fn cancel_plan(&mut self) -> Result<(), Fault> {
        let canceled = Fault::new(Code::Canceled, "canceled before it started");
        let Err(fault) = self.drop_plan(canceled.clone()).await else { return Ok(()) };
        tracing::info!(%fault, "cannot journal that an unsent turn is canceled");
        self.shared.journal.forbid_sending(&self.turn).await?;
        self.shared.journal.reload(&mut self.turn).await?;
        if self.turn.is_planned() {
            self.turn.outcome = canceled.into();
        }
        Ok(())
    }

    async fn try_stop(&mut self) -> Result<(), Fault> {
        if self.turn.is_planned() {
            self.cancel_plan().await?;
        }
        if self.turn.plan.host != self.visit.host.name {
            return Err(Fault::new(
                Code::LinkLost,
                format!("it has just gone to {}", self.turn.plan.host),
            ));
        }
        while !self.turn.outcome.status.is_final() {
            match (self.keeper()?, self.turn.plan.stage) {
                // To seal its id would say that it never ran.
                (keeper, Stage::Taken) => {
                    self.try_follow(Until::Now).await?;
                    keeper.cancel(&self.visit, self.id()).await?;
                }
                (keeper @ Keeper::Runner, _) => keeper.cancel(&self.visit, self.id()).await?,
                (Keeper::Here(record), _)
                    if record.outcome().is_ok_and(|it| it.status.is_live()) =>
                {
                    record.cancel()?
                }
                (Keeper::Here(_), _) => {
                    self.try_follow(Until::Now).await?;
                    if self.turn.outcome.status != Status::Unknown {
                        continue;
                    }
                    turn::sweep(&self.visit.site, self.id()).await?;
                }
            }
            return self.try_follow(Until::End).await;
        }
        Ok(())
    }
}
