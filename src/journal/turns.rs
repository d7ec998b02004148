//! Reads and writes the rows of turns. Every step towards sending a prompt is a compare and swap, so
//! only one of two competing commands takes it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use jiff::Timestamp;
use rusqlite::{OptionalExtension, Row, Transaction, params};
use serde::{Deserialize, Serialize};

use super::replies::insert_reply;
use super::state::SendStage;
use super::{Journal, JournalTurn, ReplyRecord, SyncLevel, TurnPlan, from_json, to_json};
use crate::inventory::{Host, HostName};
use crate::protocol::{Fault, FaultCode, JobId, TurnResult, TurnSpec, digest};

/// Matches a reply of the job `?1` that ended before its prompt was sent.
macro_rules! unsent_reply {
    () => {
        "(status NOT IN ('ok', 'queued', 'running', 'needs_input', 'unknown')
          AND plan ->> 'round' != (SELECT request_id FROM jobs WHERE id = ?1)
          AND (status IN ('skipped', 'unreachable') OR plan ->> 'stage' = 'planned'
               OR outcome ->> '$.result.unsent' IS 1))"
    };
}

/// Matches the current turn of each task of the job `?1`, which is its last. A reply that never started
/// has not changed its task, so such a reply is current only until its failure has been shown.
pub(super) const CURRENT: &str = concat!(
    "seq IN (SELECT coalesce(max(seq) FILTER (WHERE NOT (shown AND ",
    unsent_reply!(),
    ")), max(seq))
             FROM turns WHERE job = ?1 GROUP BY position)"
);

/// Matches the turns of the job `?1` on the host `?2`.
pub(super) const ON_HOST: &str =
    "seq IN (SELECT seq FROM turns WHERE job = ?1 AND plan ->> 'host' = ?2)";

/// The statuses of a turn that has not been seen to end.
const OPEN: &str = "('queued', 'running', 'needs_input', 'unknown')";

/// The JSON in the `plan` column. The prompt is left out, since it has a table of its own.
#[derive(Serialize, Deserialize)]
struct StoredPlan {
    #[serde(flatten)]
    plan: TurnPlan,
    stage: SendStage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TurnScope {
    Current,
    All,
}

impl Journal {
    /// The current turn of each task, in order.
    pub async fn turns(&self, job: &JobId) -> Result<Vec<JournalTurn>, Fault> {
        self.read(|db| select(db, CURRENT, &[job])).await
    }

    /// The last turn of each task, even if that is a reply that never started.
    pub async fn latest_turns(&self, job: &JobId) -> Result<Vec<JournalTurn>, Fault> {
        let latest = "seq IN (SELECT max(seq) FROM turns WHERE job = ?1 GROUP BY position)";
        self.read(|db| select(db, latest, &[job])).await
    }

    /// The last turn of the task that `turn` belongs to.
    pub async fn latest_turn(&self, job: &JobId, turn: &JournalTurn) -> Result<JournalTurn, Fault> {
        let condition =
            "seq = (SELECT max(seq) FROM turns WHERE job = ?1 AND position = CAST(?2 AS INTEGER))";
        let position = turn.position.to_string();
        let mut latest = self.read(|db| select(db, condition, &[job, &position])).await?;
        latest.pop().ok_or_else(pruned)
    }

    pub async fn first_turn(&self, job: &JobId) -> Result<JournalTurn, Fault> {
        let condition = "seq = (SELECT min(seq) FROM turns WHERE job = ?1)";
        self.read(|db| select(db, condition, &[job])).await?.pop().ok_or_else(pruned)
    }

    /// The latest reset of a plan's limit that a turn of the job has met on the host.
    pub async fn plan_limit_reset(
        &self,
        job: &JobId,
        host: &HostName,
    ) -> Result<Option<Timestamp>, Fault> {
        let query = "SELECT max(outcome ->> '$.result.usageLimit.resetsAt') FROM turns
                     WHERE job = ? AND plan ->> 'host' = ?";
        let reset: Option<String> =
            self.read(|db| db.query_row(query, [job, host.as_str()], |row| row.get(0))).await?;
        Ok(reset.and_then(|time| time.parse().ok()))
    }

    /// Every turn of every task, in order.
    pub async fn history(&self, job: &JobId) -> Result<Vec<JournalTurn>, Fault> {
        self.read(|db| select(db, "job = ?1", &[job])).await
    }

    /// Every turn that the job has had on one host, in order.
    pub async fn history_on(
        &self,
        job: &JobId,
        host: &HostName,
    ) -> Result<Vec<JournalTurn>, Fault> {
        self.read(|db| select(db, ON_HOST, &[job, host.as_str()])).await
    }

    /// The positions of the tasks whose current turn is alive, or has a result that has not been shown.
    pub async fn unshown_tasks(&self, job: &JobId) -> Result<HashSet<u32>, Fault> {
        let query = format!("SELECT position FROM turns WHERE {CURRENT} AND NOT shown");
        self.read(|db| db.prepare(&query)?.query_map([job], |row| row.get(0))?.collect()).await
    }

    /// Stores that the results of these tasks have been shown, so that `job prune` may remove them.
    pub async fn mark_shown(
        &self,
        job: &JobId,
        positions: &[u32],
        turns: TurnScope,
    ) -> Result<(), Fault> {
        let query = format!(
            "UPDATE turns SET shown = 1 WHERE job = ?1 AND position = ?2 AND NOT shown AND status NOT IN {OPEN}
             AND (?3 OR seq = (SELECT max(seq) FROM turns WHERE job = ?1 AND position = ?2))"
        );
        // If a power cut undoes this, `job prune` only keeps the job for longer.
        self.write_with_sync(SyncLevel::Normal, |db| {
            let mut query = db.prepare(&query)?;
            positions.iter().try_for_each(|position| {
                query.execute(params![job, position, turns == TurnScope::All]).map(drop)
            })
        })
        .await
    }

    /// Brings `turn` up to date with what other commands have written.
    pub async fn reload(&self, turn: &mut JournalTurn) -> Result<(), Fault> {
        let prompt = turn.plan.spec.prompt.clone();
        *turn = self.read(|db| stored_copy(db, turn)).await?.ok_or_else(pruned)?;
        turn.plan.spec.prompt = prompt;
        Ok(())
    }

    /// Stores each turn unless another command has changed it since it was read, and says which.
    pub async fn compare_and_swap(&self, turns: &mut [JournalTurn]) -> Result<Vec<bool>, Fault> {
        self.write(|db| turns.iter_mut().map(|turn| swap(db, turn)).collect()).await
    }

    /// Stores a turn that is about to be sent, by compare and swap. It also stores `host`, whose
    /// workspace and toybox are resolved by now, so that later commands use the same ones.
    pub async fn mark_sent(
        &self,
        job: &JobId,
        turn: &mut JournalTurn,
        host: &Host,
    ) -> Result<bool, Fault> {
        self.write(|db| {
            if let Err(canceled) = self.check_may_send(turn) {
                return Ok(Err(canceled));
            }
            let query = "UPDATE hosts SET host = ? WHERE job = ? AND name = ?";
            db.prepare_cached(query)?.execute(params![to_json(host), job, host.name.as_str()])?;
            swap(db, turn).map(Ok)
        })
        .await?
    }

    /// Stores how a sent turn stands. A stored ending is never overwritten.
    pub async fn save_outcome(&self, turn: &JournalTurn) -> Result<(), Fault> {
        self.write_with_sync(sync_for(turn), |db| save_outcome(db, turn)).await
    }

    /// As [`Self::save_outcome`], when no person sees the outcomes. An approval is stored as
    /// `unshown`, unless an earlier command has shown it.
    pub async fn save_unshown_outcomes(&self, turns: &[JournalTurn]) -> Result<(), Fault> {
        let save = |db: &Transaction, turn: &JournalTurn| {
            let mut result = turn.result();
            let Some(approval) = result.approval.take() else { return save_outcome(db, turn) };
            let shown = stored_copy(db, turn)?.and_then(|stored| stored.result().approval);
            let mut turn = turn.clone();
            if shown.as_ref() != Some(&approval) {
                turn.outcome.result =
                    Some(TurnResult { unshown_approval: Some(approval), ..result });
            }
            save_outcome(db, &turn)
        };
        let Some(sync) = turns.iter().map(sync_for).max() else { return Ok(()) };
        self.write_with_sync(sync, |db| turns.iter().try_for_each(|turn| save(db, turn))).await
    }

    /// For each pair, adds the second turn to the task if the first is still the task's last turn,
    /// and says which were added. `reply` is stored with each added turn.
    pub async fn append_turns(
        &self,
        job: &JobId,
        pairs: &mut [(&JournalTurn, JournalTurn)],
        reply: Option<&ReplyRecord>,
    ) -> Result<Vec<bool>, Fault> {
        let is_last = concat!(
            "SELECT max(seq) IS ?3 FROM turns WHERE job = ?1 AND position = ?2 AND (seq = ?3 OR NOT ",
            unsent_reply!(),
            ")"
        );
        // A user who continues from a result does not need to be shown it.
        let mark_shown =
            format!("UPDATE turns SET shown = 1 WHERE seq = ? AND status NOT IN {OPEN}");
        self.write(|db| {
            let append = |(last, next): &mut (&JournalTurn, JournalTurn)| {
                let key = params![job, last.position, last.seq];
                if !db.prepare_cached(is_last)?.query_row(key, |row| row.get::<_, bool>(0))? {
                    return Ok(false);
                }
                db.prepare_cached(&mark_shown)?.execute([last.seq])?;
                insert_turns(db, job, std::slice::from_mut(next))?;
                if let Some(reply) = reply {
                    insert_reply(db, job, &next.plan.request_id, next.position, reply)?;
                }
                Ok(true)
            };
            pairs.iter_mut().map(append).collect()
        })
        .await
    }
}

fn sync_for(turn: &JournalTurn) -> SyncLevel {
    // Only the journal has the ids with which a supervised turn can be found again.
    let has_ids = turn.is_supervised() && turn.result().turn_id.is_some();
    let can_be_lost = turn.outcome.status.is_live() && !has_ids;
    if can_be_lost { SyncLevel::Normal } else { SyncLevel::Full }
}

fn pruned() -> Fault {
    Fault::new(FaultCode::Pruned, "the job has been pruned")
}

pub(super) fn insert_turns(
    db: &Transaction,
    job: &JobId,
    turns: &mut [JournalTurn],
) -> rusqlite::Result<()> {
    // Turns in a row often share one large prompt, which is hashed and stored once.
    let groups = turns.chunk_by_mut(|a, b| Arc::ptr_eq(&a.plan.spec.prompt, &b.plan.spec.prompt));
    for same_prompt in groups {
        let prompt = &same_prompt[0].plan.spec.prompt;
        let key = digest(&[prompt]);
        db.prepare_cached("INSERT OR IGNORE INTO prompts VALUES (?, ?, ?)")?
            .execute([&**job, &key, prompt])?;
        for turn in same_prompt {
            let status = turn.outcome.status.to_string();
            let outcome = to_json(&turn.outcome);
            turn.seq = db
                .prepare_cached("INSERT INTO turns VALUES (NULL, ?, ?, 0, ?, NULL, ?, ?, ?, 0)")?
                .insert(params![job, turn.position, status, key, plan_json(turn), outcome])?;
            turn.version = 0;
        }
    }
    Ok(())
}

const UPDATE: &str = "UPDATE turns SET status = ?, duration_ms = ?, plan = ?, outcome = ?";

fn save_outcome(db: &Transaction, turn: &JournalTurn) -> rusqlite::Result<()> {
    let query = format!("{UPDATE} WHERE seq = ? AND version = ? AND status IN {OPEN}");
    update(db, &query, turn).map(drop)
}

fn swap(db: &Transaction, turn: &mut JournalTurn) -> rusqlite::Result<bool> {
    let query = format!("{UPDATE}, version = version + 1, shown = 0 WHERE seq = ? AND version = ?");
    let swapped = update(db, &query, turn)?;
    turn.version += i64::from(swapped);
    Ok(swapped)
}

fn update(db: &Transaction, query: &str, turn: &JournalTurn) -> rusqlite::Result<bool> {
    let status = turn.outcome.status.to_string();
    let outcome = to_json(&turn.outcome);
    let duration = turn.duration_ms.map(u64::cast_signed);
    let row = params![status, duration, plan_json(turn), outcome, turn.seq, turn.version];
    Ok(db.prepare_cached(query)?.execute(row)? == 1)
}

fn plan_json(turn: &JournalTurn) -> String {
    let spec = TurnSpec { prompt: Arc::default(), ..turn.plan.spec.clone() };
    to_json(&StoredPlan { plan: TurnPlan { spec, ..turn.plan.clone() }, stage: turn.stage })
}

/// The turns that match `condition`, with their prompts. The first of `values` must be the job's id.
pub(super) fn select(
    db: &Transaction,
    condition: &str,
    values: &[&str],
) -> rusqlite::Result<Vec<JournalTurn>> {
    let mut prompts = HashMap::<String, Arc<str>>::new();
    let mut lookup =
        db.prepare_cached("SELECT prompt FROM prompts WHERE job = ? AND digest = ?")?;
    let with_prompt = |row: &Row| {
        let mut turn = read_turn(row)?;
        let key: String = row.get("prompt")?;
        if !prompts.contains_key(&key) {
            prompts.insert(key.clone(), lookup.query_row([values[0], &key], |row| row.get(0))?);
        }
        turn.plan.spec.prompt = prompts[&key].clone();
        Ok(turn)
    };
    let mut query =
        db.prepare(&format!("SELECT * FROM turns WHERE {condition} ORDER BY position, seq"))?;
    query.query_map(rusqlite::params_from_iter(values), with_prompt)?.collect()
}

/// The turn as it is stored at this moment, without its prompt.
fn stored_copy(db: &Transaction, turn: &JournalTurn) -> rusqlite::Result<Option<JournalTurn>> {
    let mut query = db.prepare_cached("SELECT * FROM turns WHERE seq = ?")?;
    query.query_row([turn.seq], read_turn).optional()
}

fn read_turn(row: &Row) -> rusqlite::Result<JournalTurn> {
    let StoredPlan { plan, stage } = from_json(row, "plan")?;
    Ok(JournalTurn {
        seq: row.get("seq")?,
        version: row.get("version")?,
        position: row.get("position")?,
        stage,
        plan,
        outcome: from_json(row, "outcome")?,
        duration_ms: row.get::<_, Option<i64>>("duration_ms")?.map(i64::cast_unsigned),
    })
}
