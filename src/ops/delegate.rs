//! Lists and reads one host's delegations, with their true status.
//!
//! codex-toys updates a record only when it is read, takes a live turn for a failed one, and misses
//! an answer that is not marked as final. On such a host, the status comes from Codex's thread
//! instead.

use serde_json::{Value, json};

use crate::codex::threads;
use crate::protocol::delegation::{Delegation, Listing, Reading, State, position};
use crate::protocol::{Code, Fault, ToyboxKind, ToyboxMethod, TurnResult, TurnSpec};
use crate::session::{Session, Site};

/// How many of the newest delegations `list` checks for failed edits. Each costs a few round trips.
const CHECKED_IN_LIST: usize = 50;

/// Lists the delegations, or those of one group, and the folders that the toybox offers as targets.
pub async fn list(site: &Site, group: Option<&str>) -> Result<Listing, Fault> {
    let session = site.session().await?;
    let mut listing: Listing = session.call(ToyboxMethod::DelegationList, json!({})).await?;
    listing.delegations.retain(|record| group.is_none() || record.group_id.as_deref() == group);
    if session.kind() == ToyboxKind::CodexToys {
        for (age_rank, record) in listing.delegations.iter_mut().rev().enumerate() {
            let may_have_failed = record.status == State::Complete && age_rank < CHECKED_IN_LIST;
            if record.status != State::Active && !may_have_failed {
                continue;
            }
            match read_thread(site, &session, record.clone()).await {
                // An unreadable thread must not hide the others. `delegate read` shows its error.
                Err(fault) if fault.code == Code::CallFailed => {}
                reading => *record = reading?.delegation,
            }
        }
    }
    Ok(listing)
}

/// Finds the delegation with this id, thread id or job id. `host` is the host's inventory name.
pub async fn find(site: &Site, name: &str, host: &str) -> Result<Delegation, Fault> {
    let params = json!({"includeTargets": false});
    let Listing { mut delegations, .. } =
        site.session().await?.call(ToyboxMethod::DelegationList, params).await?;
    Ok(delegations.swap_remove(position(&delegations, name, Some(host))?))
}

/// As [`find`], with the latest turn and its answer.
pub async fn read(site: &Site, name: &str, host: &str) -> Result<Reading, Fault> {
    let record = find(site, name, host).await?;
    let session = site.session().await?;
    match session.kind() {
        ToyboxKind::CodexToys => read_thread(site, &session, record).await,
        _ => session.call(ToyboxMethod::DelegationRead, json!({"id": record.id})).await,
    }
}

async fn read_thread(
    site: &Site,
    session: &Session,
    mut record: Delegation,
) -> Result<Reading, Fault> {
    let turns = threads::turns(site, session, &record).await?;
    let before = record.status;
    if let Some(last) = turns.last() {
        record.take(last.clone());
    }
    if record.has_ended() && record.status != before {
        // This makes codex-toys store the turn's end. Our result does not depend on the call.
        let _ = session.call::<Value>(ToyboxMethod::DelegationRead, json!({"id": record.id})).await;
    }
    if record.has_ended() {
        judge_last_turn(site, session, &mut record).await?;
    }
    Ok(record.reading(&turns))
}

/// Adds what codex-toys does not record: the turn's questions and alerts, and why it failed. Codex
/// calls a turn completed even when every edit failed.
async fn judge_last_turn(
    site: &Site,
    session: &Session,
    record: &mut Delegation,
) -> Result<(), Fault> {
    let ids = TurnResult {
        thread_id: Some(record.codex_thread_id.clone()),
        turn_id: record.last_turn_id.clone(),
        ..TurnResult::default()
    };
    let turn = threads::find_turn(session, &TurnSpec::default(), &ids).await?;
    let Some(turn) = turn.filter(|turn| turn.has_ended) else { return Ok(()) };
    let outcome = turn.judge(site).await?;
    record.keep_messages(outcome.result.unwrap_or_default());
    if outcome.error.is_some() {
        record.status = State::Failed;
        record.metadata.ours.error = outcome.error;
    }
    Ok(())
}
