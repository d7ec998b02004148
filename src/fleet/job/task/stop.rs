//! Stops one turn, and waits until it is seen to stop.

use std::time::Duration;

use super::ActiveTask;
use super::follow::try_follow;
use super::rebalance::find_try_to_cancel;
use super::record_client::RecordClient;
use crate::fleet::job::FollowUntil;
use crate::journal::TaskEvent;
use crate::protocol::{Fault, FaultCode, hint};

/// A turn that is not seen to stop within this time becomes `unknown`.
const STOP_LIMIT: Duration = Duration::from_secs(60);

pub(in crate::fleet::job) async fn stop(task: &mut ActiveTask) {
    let cause = match crate::clock::timeout(STOP_LIMIT, try_stop(task)).await {
        Ok(Ok(())) => return,
        Ok(Err(fault)) => fault.to_string(),
        Err(_) => "it has not stopped yet".to_owned(),
    };
    let fault =
        Fault::new(FaultCode::StopUnconfirmed, format!("the turn may still be running: {cause}"));
    task.update(TaskEvent::ContactLost(fault.hint(hint![JobCancel, " tries again"]))).await;
}

async fn try_stop(task: &mut ActiveTask) -> Result<(), Fault> {
    loop {
        stop_turn(task).await?;
        if task.handover().is_some() || !find_try_to_cancel(task).await? {
            return Ok(());
        }
    }
}

async fn stop_turn(task: &mut ActiveTask) -> Result<(), Fault> {
    if task.turn.is_planned() {
        cancel_unsent(task).await?;
    }
    let host = &task.turn.plan.host;
    if task.handover().is_some() {
        return Ok(());
    } else if *host != task.context.host.name && !task.turn.has_ended() {
        return Err(Fault::new(FaultCode::LinkLost, format!("it has just gone to {host}")));
    }
    while !task.turn.has_ended() {
        let client = RecordClient::of(task)?;
        if client.must_poll_before_cancel(task) {
            try_follow(task, FollowUntil::FirstStatus).await?;
        }
        if client.cancel(task).await? {
            return try_follow(task, FollowUntil::End).await;
        }
    }
    Ok(())
}

/// Ends a planned turn, unless its owner sends it first. This works on a full disk too.
async fn cancel_unsent(task: &mut ActiveTask) -> Result<(), Fault> {
    let canceled = Fault::new(FaultCode::Canceled, "canceled before it started");
    let Err(fault) = task.drop_unsent(canceled.clone()).await else { return Ok(()) };
    tracing::info!(%fault, "cannot journal that an unsent turn is canceled");
    task.command.journal.forbid_sending(&task.turn).await?;
    task.reload().await?;
    task.turn.apply(TaskEvent::Dropped(canceled));
    Ok(())
}
