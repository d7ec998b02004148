//! The detached process that owns one turn.

use std::fs::File;

use jiff::Timestamp;

use super::slots::Slots;
use super::{Home, delegations, reaper};
use crate::protocol::{Code, Fault, Outcome, Phase, TurnEvent};
use crate::session::Site;
use crate::turn::Holder;

/// Runs the turn of the record `id`, whose `lock` the toybox has handed over. It must be all that
/// this process does: at the end, every child of the process is killed.
pub async fn run(home: &Home, id: &str, lock: File) -> Result<(), Fault> {
    // It fails only if we lead a process group already, and then we are detached enough.
    let _ = rustix::process::setsid();
    let mut holder = Holder::new(home.runners().get(id)?, lock);
    let outcome = tokio::select! {
        biased;
        never = reaper::adopt_orphans() => match never {},
        outcome = wait_and_run(home, &mut holder) => outcome.into(),
    };
    let record = holder.record().clone();
    holder.finish(outcome);
    delegations::note_end(home, &record).await;
    Ok(())
}

async fn wait_and_run(home: &Home, holder: &mut Holder) -> Result<Outcome, Fault> {
    let (marker, start) = (holder.record().marker()?, holder.record().start()?);
    let slots = Slots::new(home, &marker, &start);
    holder.event(&TurnEvent::Phase { phase: Phase::Queued });
    let _slot = tokio::select! {
        biased;
        () = holder.canceled() => {
            return Err(Fault::new(Code::Canceled, "canceled while it waited for a slot"));
        }
        slot = slots.take() => slot?,
    };
    let started_at = Timestamp::now();
    let outcome = delegations::run(home, &Site::here(marker.launch), start.spec, holder).await?;
    reaper::kill_descendants();
    slots.learn(&outcome, started_at);
    Ok(outcome)
}
