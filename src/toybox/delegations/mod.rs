//! The built-in toybox's delegations. Each turn runs in a runner, and so outlives the connection.
//! This module keeps a delegation's record in step with its runner and its Codex thread.

mod methods;
mod store;

use std::time::Duration;

pub(super) use self::store::DelegationStore;
use super::{AccountHome, ToyboxServer};
use crate::codex::threads;
use crate::protocol::delegation::{
    DelegatedTurn, Delegation, DelegationStatus, DelegationStep, TurnSummary, find_index,
};
use crate::protocol::{Fault, FaultCode, Outcome, TurnSpec};
use crate::session::HostConnection;
use crate::turn::delegated::{self, DelegationFolders};
use crate::turn::{self, RecordWriter, SpareAgent, TurnRecord};

impl ToyboxServer {
    /// Stores a delegated turn in its delegation's record before the runner starts, or refuses it.
    pub(super) async fn admit(&self, spec: &TurnSpec) -> Result<(), Fault> {
        let Some(delegate) = spec.thread.delegate() else { return Ok(()) };
        let runner = spec.id.clone();
        let executor = self.delegations.executor.clone();
        let begin = move |record: &mut Delegation| {
            let status = "inProgress".to_owned();
            record.update_from_turn(TurnSummary { status, ..TurnSummary::default() });
            record.metadata.ours.result = None;
            record.metadata.ours.runner = Some(runner);
            record.metadata.ours.executor = Some(executor);
        };
        match &delegate.step {
            DelegationStep::Start(start) => {
                let DelegationFolders { workspace, cwd } =
                    delegated::locate(&self.app.connection, start).await?;
                let mut record = start.record(spec, &workspace, &cwd);
                begin(&mut record);
                self.delegations.add(record).await
            }
            DelegationStep::Send { name, .. } => {
                let record = self.delegations.find(name, host_of(delegate)).await?;
                let (record, _) = self.sync_with_thread(record).await?;
                record.refuse_if_active()?;
                let claim = move |all: &mut Vec<Delegation>| {
                    let index = find_index(all, &record.id, None)?;
                    all[index].refuse_if_active()?;
                    begin(&mut all[index]);
                    Ok(())
                };
                self.delegations.edit(claim).await
            }
        }
    }

    /// All the delegations. codex-toys leaves one active until read, so its thread is checked.
    async fn current_delegations(&self) -> Result<Vec<Delegation>, Fault> {
        let mut all = self.delegations.all().await?;
        for record in all.iter_mut().filter(|record| record.status == DelegationStatus::Active) {
            match self.sync_with_thread(record.clone()).await {
                // An unreadable thread must not hide the others. `delegation.read` shows its error.
                Err(fault) if fault.code == FaultCode::CallFailed => {}
                synced => *record = synced?.0,
            }
        }
        Ok(all)
    }

    /// Updates a record that has no runner from its thread, and returns it with the thread's turns.
    async fn sync_with_thread(
        &self,
        stored: Delegation,
    ) -> Result<(Delegation, Vec<TurnSummary>), Fault> {
        if stored.metadata.ours.runner.is_some() {
            return Ok((stored, Vec::new()));
        }
        let turns =
            threads::turns(&self.app.connection, &self.app.session().await?, &stored).await?;
        let mut record = stored.clone();
        // Keep a failure that a runner stored. The thread does not show a declined approval, failed
        // edits, or a turn that never began.
        let is_judged = |last: &TurnSummary| {
            stored.status == DelegationStatus::Failed
                && stored.metadata.ours.error.is_some()
                && last.status != "inProgress"
                && (stored.last_turn_id.is_none() || stored.last_turn_id == last.id)
        };
        match turns.last() {
            Some(last) if is_judged(last) => {}
            Some(last) => record.update_from_turn(last.clone()),
            None if record.status == DelegationStatus::Active => {
                record.update_from_turn(TurnSummary::never_started())
            }
            None => {}
        }
        if record != stored {
            let newer = record.clone();
            let store_update = move |all: &mut Vec<Delegation>| {
                if let Some(unchanged) = all.iter_mut().find(|record| **record == stored) {
                    *unchanged = newer;
                }
                Ok(())
            };
            // If the write fails, the next read gets the same update from the thread.
            let _ = self.delegations.edit(store_update).await;
        }
        Ok((record, turns))
    }
}

/// Runs a runner's turn. A delegated turn runs in its delegation's thread and folder, and the
/// delegation's record gets the thread's id as soon as there is one.
pub(super) async fn run(
    home: &AccountHome,
    connection: &HostConnection,
    mut spec: TurnSpec,
    writer: &mut RecordWriter,
    spare: Option<&SpareAgent>,
) -> Result<Outcome, Fault> {
    let (Some(delegate), Some(workspace)) = (spec.thread.delegate(), &connection.launch().cwd)
    else {
        return Ok(turn::run_on(connection, &spec, writer, spare).await);
    };
    let store = DelegationStore::new(home, workspace);
    let delegation = match &delegate.step {
        // Resolve the folder again: the record or a link may have changed while we waited.
        DelegationStep::Start(start) => {
            let DelegationFolders { workspace, cwd } = delegated::locate(connection, start).await?;
            start.record(&spec, &workspace, &cwd)
        }
        DelegationStep::Send { name, .. } => store.find(name, host_of(delegate)).await?,
    };
    delegation.apply_to_spec(&mut spec);
    let record = writer.record().clone();
    let publish = async {
        while turn_id(&record).is_none() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        let _ = store.all().await;
        std::future::pending().await
    };
    tokio::select! {
        outcome = turn::run(connection, &spec, writer) => Ok(outcome),
        never = publish => never,
    }
}

/// Copies a finished runner's outcome into `delegations.json`, which only codex-toys needs.
pub(super) async fn store_outcome(home: &AccountHome, runner: &TurnRecord) {
    if let Ok(marker) = runner.marker()
        && marker.start.is_some_and(|start| start.spec.thread.delegate().is_some())
        && let Some(workspace) = marker.launch.cwd
    {
        let _ = DelegationStore::new(home, &workspace).all().await;
    }
}

fn host_of(delegate: &DelegatedTurn) -> Option<&str> {
    delegate.sender.as_ref().map(|sender| sender.host.as_str())
}

fn turn_id(runner: &TurnRecord) -> Option<String> {
    runner.outcome().ok()?.result?.turn_id
}
