//! Lists and reads one host's delegations, with their true status.
//!
//! codex-toys updates a record only when it is read, takes a live turn for a failed one, and misses
//! an answer that is not marked as final. So on such a host the status comes from Codex's thread.

use serde_json::{Value, json};

use crate::codex::threads;
use crate::protocol::delegation::{
    Delegation, DelegationListing, DelegationReading, DelegationStatus, find_index,
};
use crate::protocol::{Fault, FaultCode, ToyboxKind, ToyboxMethod, TurnResult, TurnSpec};
use crate::session::{HostConnection, RpcSession};

/// How many of the newest delegations `list` checks for failed edits. Each costs a few round trips.
const CHECKED_IN_LIST: usize = 50;

/// Lists the delegations, or those of one group, and the folders that the toybox offers as targets.
pub async fn list(
    connection: &HostConnection,
    group: Option<&str>,
) -> Result<DelegationListing, Fault> {
    let session = connection.shared_session().await?;
    let mut listing: DelegationListing =
        session.call(ToyboxMethod::DelegationList, json!({})).await?;
    listing.delegations.retain(|record| group.is_none() || record.group_id.as_deref() == group);
    if session.kind() == ToyboxKind::CodexToys {
        for (age_rank, record) in listing.delegations.iter_mut().rev().enumerate() {
            let may_have_failed =
                record.status == DelegationStatus::Complete && age_rank < CHECKED_IN_LIST;
            if record.status != DelegationStatus::Active && !may_have_failed {
                continue;
            }
            match read_thread(connection, &session, record.clone()).await {
                // An unreadable thread must not hide the others. `delegate read` shows its error.
                Err(fault) if fault.code == FaultCode::CallFailed => {}
                reading => *record = reading?.delegation,
            }
        }
    }
    Ok(listing)
}

/// Finds the delegation with this id, thread id or job id. `host` is the host's inventory name.
pub async fn find(
    connection: &HostConnection,
    name: &str,
    host: &str,
) -> Result<Delegation, Fault> {
    let params = json!({"includeTargets": false});
    let DelegationListing { mut delegations, .. } =
        connection.shared_session().await?.call(ToyboxMethod::DelegationList, params).await?;
    Ok(delegations.swap_remove(find_index(&delegations, name, Some(host))?))
}

/// As [`find`], with the latest turn and its answer.
pub async fn read(
    connection: &HostConnection,
    name: &str,
    host: &str,
) -> Result<DelegationReading, Fault> {
    let record = find(connection, name, host).await?;
    let session = connection.shared_session().await?;
    match session.kind() {
        ToyboxKind::CodexToys => read_thread(connection, &session, record).await,
        _ => session.call(ToyboxMethod::DelegationRead, json!({"id": record.id})).await,
    }
}

async fn read_thread(
    connection: &HostConnection,
    session: &RpcSession,
    mut record: Delegation,
) -> Result<DelegationReading, Fault> {
    let turns = threads::turns(connection, session, &record).await?;
    let before = record.status;
    if let Some(last) = turns.last() {
        record.update_from_turn(last.clone());
    }
    if record.has_ended() && record.status != before {
        // This makes codex-toys store the turn's end. Our result does not depend on the call.
        let _ = session.call::<Value>(ToyboxMethod::DelegationRead, json!({"id": record.id})).await;
    }
    if record.has_ended() {
        // Add what codex-toys does not record: the turn's questions and alerts, and why it failed.
        // Codex calls a turn completed even when every edit failed.
        let thread_id = Some(record.codex_thread_id.clone());
        let ids =
            TurnResult { thread_id, turn_id: record.last_turn_id.clone(), ..Default::default() };
        let turn = threads::find_turn(session, &TurnSpec::default(), &ids).await?;
        if let Some(turn) = turn.filter(|turn| turn.has_ended) {
            let outcome = turn.judge(connection).await?;
            record.keep_messages(outcome.result.unwrap_or_default());
            if outcome.error.is_some() {
                record.status = DelegationStatus::Failed;
                record.metadata.ours.error = outcome.error;
            }
        }
    }
    Ok(record.reading(&turns))
}
