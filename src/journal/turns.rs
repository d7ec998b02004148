//! The turns of a job. Every step towards sending a prompt is a compare and swap, so that of two
//! commands only one takes it.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use rusqlite::{OptionalExtension, Row, Transaction, params};

use super::replies::insert_reply;
use super::{Journal, Outlives, Plan, Reply, Stage, Turn, from_json, to_json};
use crate::inventory::{Host, HostName};
use crate::protocol::{Code, Fault, TurnResult, TurnSpec, digest};

/// A reply that ended before its prompt was sent, in the job `?1`.
macro_rules! unsent_reply {
    () => {
        "(status NOT IN ('ok', 'queued', 'running', 'needs_input', 'unknown')
          AND plan ->> 'round' != (SELECT request_id FROM jobs WHERE id = ?1)
          AND (status IN ('skipped', 'unreachable') OR plan ->> 'stage' = 'planned'
               OR outcome ->> '$.result.unsent' IS 1))"
    };
}

/// The turn by which each task of the job `?1` stands: its last. A reply that never started has left the
/// task as it was, so it counts only until its failure has been shown.
pub(super) const CURRENT: &str = concat!(
    "seq IN (SELECT coalesce(max(seq) FILTER (WHERE NOT (shown AND ",
    unsent_reply!(),
    ")), max(seq))
             FROM turns WHERE job = ?1 GROUP BY position)"
);

/// The last turn of each task of the job `?1`, even if it is a reply that never started.
const LATEST: &str = "seq IN (SELECT max(seq) FROM turns WHERE job = ?1 GROUP BY position)";

/// The statuses that are not endings.
const OPEN: &str = "('queued', 'running', 'needs_input', 'unknown')";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    Current,
    Every,
}

impl Journal {
    /// The current turn of each task, in order.
    pub async fn turns(&self, job: &str) -> Result<Vec<Turn>, Fault> {
        self.read(|db| select(db, job, CURRENT)).await
    }

    /// As [`Self::turns`], with the replies that never started in place of the turns before them.
    pub async fn latest_turns(&self, job: &str) -> Result<Vec<Turn>, Fault> {
        self.read(|db| select(db, job, LATEST)).await
    }

    /// The last turn of the task that `turn` belongs to.
    pub async fn latest_turn(&self, job: &str, turn: &Turn) -> Result<Turn, Fault> {
        let condition =
            "seq = (SELECT max(seq) FROM turns WHERE job = ?1 AND position = CAST(?2 AS INTEGER))";
        let mut found =
            self.read(|db| select_with(db, condition, &[job, &turn.position.to_string()])).await?;
        found.pop().ok_or_else(|| Fault::new(Code::Pruned, "the job has been pruned"))
    }

    /// The first turn that the journal has of the job.
    pub async fn first_turn(&self, job: &str) -> Result<Turn, Fault> {
        let condition = "seq = (SELECT min(seq) FROM turns WHERE job = ?1)";
        let mut found = self.read(|db| select(db, job, condition)).await?;
        found.pop().ok_or_else(|| Fault::new(Code::Pruned, "the job has been pruned"))
    }

    /// The latest reset of a plan's limit that a turn of the job has met on the host.
    pub async fn plan_limit_reset(
        &self,
        job: &str,
        host: &HostName,
    ) -> Result<Option<Timestamp>, Fault> {
        let query = "SELECT max(outcome ->> '$.result.usageLimit.resetsAt') FROM turns
                     WHERE job = ? AND plan ->> 'host' = ?";
        let reset: Option<String> =
            self.read(|db| db.query_row(query, [job, host.as_str()], |row| row.get(0))).await?;
        Ok(reset.and_then(|time| time.parse().ok()))
    }

    /// Every turn of every task, in order.
    pub async fn history(&self, job: &str) -> Result<Vec<Turn>, Fault> {
        self.read(|db| select(db, job, "job = ?1")).await
    }

    /// Every turn that the job has had on one host, in order.
    pub async fn history_on(&self, job: &str, host: &HostName) -> Result<Vec<Turn>, Fault> {
        self.read(|db| select_on(db, job, host)).await
    }

    /// Notes that the endings of these tasks have been shown: of every turn, or of the current one.
    pub async fn mark_shown(
        &self,
        job: &str,
        positions: &[u32],
        turns: Reach,
    ) -> Result<(), Fault> {
        let query = format!(
            "UPDATE turns SET shown = 1 WHERE job = ?1 AND position = ?2 AND NOT shown AND status NOT IN {OPEN}
             AND (?3 OR seq = (SELECT max(seq) FROM turns WHERE job = ?1 AND position = ?2))"
        );
        self.write(|db| {
            let mut query = db.prepare(&query)?;
            positions.iter().try_for_each(|position| {
                query.execute(params![job, position, turns == Reach::Every]).map(drop)
            })
        })
        .await
    }

    /// Brings `turn` up to date with what other commands have written.
    pub async fn reload(&self, turn: &mut Turn) -> Result<(), Fault> {
        let prompt = turn.plan.spec.prompt.clone();
        let query = "SELECT * FROM turns WHERE seq = ?";
        let found = self
            .read(|db| db.prepare_cached(query)?.query_row([turn.seq], read_turn).optional())
            .await?;
        *turn = found.ok_or_else(|| Fault::new(Code::Pruned, "the job has been pruned"))?;
        turn.plan.spec.prompt = prompt;
        Ok(())
    }

    /// Stores each changed turn, unless another command has changed it since it was read; says which.
    pub async fn swap(&self, turns: &mut [Turn]) -> Result<Vec<bool>, Fault> {
        self.write(|db| turns.iter_mut().map(|turn| swap(db, turn)).collect()).await
    }

    /// As [`Self::swap`], and from now on the job means this by its host.
    pub async fn send(&self, job: &str, turn: &mut Turn, host: &Host) -> Result<bool, Fault> {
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

    /// Stores how a turn that has been sent stands. An ending is never overwritten.
    pub async fn note(&self, turn: &Turn) -> Result<(), Fault> {
        // Only the journal has the ids by which a supervised turn is found again.
        let has_ids = turn.plan.stage == Stage::Supervised && turn.result().turn_id.is_some();
        let outlives = if turn.outcome.status.is_live() && !has_ids {
            Outlives::Process
        } else {
            Outlives::PowerCut
        };
        self.write_to_outlive(outlives, |db| note(db, turn)).await
    }

    /// As [`Self::note`], for news that no person is looking at. A request is stored as `unshown`,
    /// unless it has been shown already.
    pub async fn note_unshown(&self, turn: &Turn) -> Result<(), Fault> {
        let mut result = turn.result();
        let Some(request) = result.request.take() else { return self.note(turn).await };
        self.write(|db| {
            let query = "SELECT * FROM turns WHERE seq = ?";
            let stored = db.prepare_cached(query)?.query_row([turn.seq], read_turn).optional()?;
            let is_shown = stored.is_some_and(|it| it.result().request.as_ref() == Some(&request));
            let mut turn = turn.clone();
            if !is_shown {
                turn.outcome.result = Some(TurnResult { unshown: Some(request), ..result });
            }
            note(db, &turn)
        })
        .await
    }

    /// Makes each `next` the current turn of its task, if `last` still is; says which. A reply is
    /// stored with its turn.
    pub async fn follow_up(
        &self,
        job: &str,
        pairs: &mut [(&Turn, Turn)],
        reply: Option<&Reply>,
    ) -> Result<Vec<bool>, Fault> {
        self.write(|db| {
            let mut is_last = db.prepare(concat!(
                "SELECT max(seq) IS ?3 FROM turns WHERE job = ?1 AND position = ?2 AND (seq = ?3 OR NOT ", unsent_reply!(), ")"
            ))?;
            let mut follow = |(last, next): &mut (&Turn, Turn)| {
                if !is_last.query_row(params![job, last.position, last.seq], |row| row.get::<_, bool>(0))? {
                    return Ok(false);
                }
                // Whoever goes on from an ending has no more use for it.
                let passed =
                    format!("UPDATE turns SET shown = 1 WHERE seq = ? AND status NOT IN {OPEN}");
                db.prepare_cached(&passed)?.execute([last.seq])?;
                insert_turns(db, job, std::slice::from_mut(next))?;
                reply
                    .map(|reply| insert_reply(db, job, &next.plan.round, next.position, reply))
                    .transpose()?;
                Ok(true)
            };
            pairs.iter_mut().map(&mut follow).collect()
        })
        .await
    }
}

pub(super) fn insert_turns(
    db: &Transaction,
    job: &str,
    turns: &mut [Turn],
) -> rusqlite::Result<()> {
    let mut last: Option<(Arc<str>, String)> = None;
    for turn in turns {
        let prompt = &turn.plan.spec.prompt;
        let (_, name) = match last.take().filter(|(last, _)| Arc::ptr_eq(last, prompt)) {
            Some(same) => last.insert(same),
            None => {
                let name = digest(&[prompt]);
                db.prepare_cached("INSERT OR IGNORE INTO prompts VALUES (?, ?, ?)")?
                    .execute([job, &name, prompt])?;
                last.insert((prompt.clone(), name))
            }
        };
        let (status, outcome) = (turn.outcome.status.to_string(), to_json(&turn.outcome));
        turn.seq = db
            .prepare_cached("INSERT INTO turns VALUES (NULL, ?, ?, 0, ?, NULL, ?, ?, ?, 0)")?
            .insert(params![job, turn.position, status, *name, plan_json(turn), outcome])?;
        turn.version = 0;
    }
    Ok(())
}

const UPDATE: &str = "UPDATE turns SET status = ?, duration_ms = ?, plan = ?, outcome = ?";

fn note(db: &Transaction, turn: &Turn) -> rusqlite::Result<()> {
    let query = format!("{UPDATE} WHERE seq = ? AND version = ? AND status IN {OPEN}");
    update(db, &query, turn).map(drop)
}

fn swap(db: &Transaction, turn: &mut Turn) -> rusqlite::Result<bool> {
    let query = format!("{UPDATE}, version = version + 1, shown = 0 WHERE seq = ? AND version = ?");
    let swapped = update(db, &query, turn)?;
    turn.version += i64::from(swapped);
    Ok(swapped)
}

fn update(db: &Transaction, query: &str, turn: &Turn) -> rusqlite::Result<bool> {
    let (status, outcome) = (turn.outcome.status.to_string(), to_json(&turn.outcome));
    let duration = turn.duration_ms.map(u64::cast_signed);
    let row = params![status, duration, plan_json(turn), outcome, turn.seq, turn.version];
    Ok(db.prepare_cached(query)?.execute(row)? == 1)
}

fn plan_json(turn: &Turn) -> String {
    let spec = TurnSpec { prompt: Arc::default(), ..turn.plan.spec.clone() };
    to_json(&Plan { spec, ..turn.plan.clone() })
}

pub(super) fn select(db: &Transaction, job: &str, condition: &str) -> rusqlite::Result<Vec<Turn>> {
    select_with(db, condition, &[job])
}

pub(super) fn select_on(
    db: &Transaction,
    job: &str,
    host: &HostName,
) -> rusqlite::Result<Vec<Turn>> {
    select_with(
        db,
        "seq IN (SELECT seq FROM turns WHERE job = ?1 AND plan ->> 'host' = ?2)",
        &[job, host.as_str()],
    )
}

/// The first of `values` is the job.
fn select_with(db: &Transaction, condition: &str, values: &[&str]) -> rusqlite::Result<Vec<Turn>> {
    let mut prompts = HashMap::<String, Arc<str>>::new();
    let mut lookup =
        db.prepare_cached("SELECT prompt FROM prompts WHERE job = ? AND digest = ?")?;
    let with_prompt = |row: &Row| {
        let (mut turn, name) = (read_turn(row)?, row.get::<_, String>("prompt")?);
        turn.plan.spec.prompt = match prompts.get(&name) {
            Some(prompt) => prompt.clone(),
            None => {
                let prompt = lookup.query_row([values[0], &name], |row| row.get(0))?;
                prompts.entry(name).or_insert(prompt).clone()
            }
        };
        Ok(turn)
    };
    let mut query =
        db.prepare(&format!("SELECT * FROM turns WHERE {condition} ORDER BY position, seq"))?;
    query.query_map(rusqlite::params_from_iter(values), with_prompt)?.collect()
}

fn read_turn(row: &Row) -> rusqlite::Result<Turn> {
    Ok(Turn {
        seq: row.get("seq")?,
        version: row.get("version")?,
        position: row.get("position")?,
        plan: from_json(row, "plan")?,
        outcome: from_json(row, "outcome")?,
        duration_ms: row.get::<_, Option<i64>>("duration_ms")?.map(i64::cast_unsigned),
    })
}
