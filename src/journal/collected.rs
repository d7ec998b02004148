//! Keeps each result collected from a deferred queue until the user has had it, and stores where our
//! collects have left the cursors of codex-toys.

use std::collections::{HashMap, HashSet};
use std::fs::{File, TryLockError};
use std::time::Duration;

use rusqlite::{Row, params};
use tokio::time::sleep;

use super::{Journal, SyncLevel, from_json};
use crate::protocol::Fault;
use crate::protocol::deferred::{DeferredRun, PackedRun};

/// Stands for an undelivered result of which there is no copy. Such a row counts only while its collect runs.
const NOT_COPIED: &str = "null";

/// One cursor of one queue, as one host reaches it.
#[derive(Clone, Debug)]
pub struct QueueCursor {
    /// The same for all hosts that share the queue, and new when the queue is made anew.
    pub queue: String,
    pub cursor: String,
    pub host: String,
}

#[derive(Debug, Default)]
pub struct CollectHistory {
    /// The keys of results that were collected, and whether each has been delivered.
    pub known: HashMap<String, bool>,
    /// The keys of results that another host of this collect has fetched, and that only it can deliver.
    pub uncopied: HashSet<String>,
    /// Where our last collect from codex-toys left the cursor.
    pub position: Option<String>,
    /// Whether codex-toys was asked to collect, and its reply never reached the journal.
    pub has_lost_reply: bool,
}

#[derive(Debug, Default)]
pub struct CollectBatch {
    pub runs: Vec<DeferredRun>,
    /// The keys of results that are in the journal undelivered, and that this host's queue has.
    pub inherited: Vec<String>,
    /// The keys of results that somebody else has collected.
    pub passed: Vec<String>,
    /// The keys of delivered results that the queue no longer has.
    pub gone: Vec<String>,
    pub position: Option<String>,
    /// Whether results may still be missing, in which case the collect stays open.
    pub is_partial: bool,
    /// Whether the host's cursor is already past these results.
    pub is_cursor_ahead: bool,
    /// Stores only the results' keys. If they are not delivered, the next collect fetches them again.
    pub omits_copies: bool,
}

impl CollectHistory {
    /// Those of `keys` whose results the journal has, and the user has not had.
    pub fn undelivered<'a>(&self, keys: impl IntoIterator<Item = &'a String>) -> Vec<String> {
        keys.into_iter().filter(|key| self.known.get(*key) == Some(&false)).cloned().collect()
    }
}

impl Journal {
    /// Waits for the lock that lets one command at a time collect on the cursor. Then forgets the results
    /// that the last one neither copied nor delivered.
    pub async fn lock_cursor(&self, cursor: &str) -> Result<File, Fault> {
        let path = self.folder().join(format!("cursor-{cursor}.lock"));
        let file = File::create(&path).map_err(|error| Fault::storage(&path, error))?;
        loop {
            match file.try_lock() {
                Ok(()) => break,
                Err(TryLockError::WouldBlock) => sleep(Duration::from_millis(50)).await,
                Err(TryLockError::Error(error)) => return Err(Fault::storage(&path, error)),
            }
        }
        let rows = "FROM collected INDEXED BY undelivered WHERE cursor = ? AND run IS NOT NULL AND run = ?";
        let values = [cursor, NOT_COPIED];
        if self.read(|db| db.prepare(&format!("SELECT 1 {rows}"))?.exists(values)).await? {
            self.write(|db| db.execute(&format!("DELETE {rows}"), values)).await?;
        }
        Ok(file)
    }

    pub async fn earlier_collects(
        &self,
        queue_cursor: &QueueCursor,
    ) -> Result<CollectHistory, Fault> {
        let QueueCursor { queue, cursor, host } = queue_cursor;
        self.read(|db| {
            let known = db
                .prepare("SELECT key, run IS NULL FROM collected WHERE queue = ? AND cursor = ?")?
                .query_map([queue, cursor], |row| Ok((row.get(0)?, row.get(1)?)))?
                .collect::<Result<_, _>>()?;
            let uncopied = db
                .prepare("SELECT key FROM collected WHERE queue = ? AND cursor = ? AND run = ?")?
                .query_map([queue, cursor, NOT_COPIED], |row| row.get(0))?
                .collect::<Result<_, _>>()?;
            let (position, has_lost_reply) = db.query_row(
                "SELECT max(position) FILTER (WHERE host = ?1 AND queue = ?2), coalesce(max(is_open), 0)
                 FROM collects WHERE (host = ?1 OR queue = ?2) AND cursor = ?3",
                [host, queue, cursor],
                |row| Ok((row.get(0)?, row.get(1)?)),
            )?;
            Ok(CollectHistory { known, uncopied, position, has_lost_reply })
        })
        .await
    }

    /// Stores that a collect has begun. Call it before any call that moves the host's cursor.
    pub async fn open_collect(&self, queue_cursor: &QueueCursor) -> Result<(), Fault> {
        let insert = "INSERT INTO collects (queue, cursor, host, is_open) VALUES (?, ?, ?, 1)
                      ON CONFLICT DO UPDATE SET is_open = 1, queue = ?1,
                          position = iif(queue = ?1, position, NULL)";
        let QueueCursor { queue, cursor, host } = queue_cursor;
        self.write(|db| db.execute(insert, [queue, cursor, host]).map(drop)).await
    }

    /// Stores the results that are new, and returns each with its row number.
    pub async fn close_collect(
        &self,
        queue_cursor: &QueueCursor,
        batch: CollectBatch,
    ) -> Result<Vec<(i64, PackedRun)>, Fault> {
        let QueueCursor { queue, cursor, host } = queue_cursor;
        let sync = if batch.is_cursor_ahead { SyncLevel::Full } else { SyncLevel::Normal };
        self.write_with_sync(sync, |db| {
            let mut insert = db.prepare(
                "INSERT OR IGNORE INTO collected (queue, cursor, host, key, run) VALUES (?, ?, ?, ?, ?)",
            )?;
            let mut new = Vec::with_capacity(batch.runs.len());
            for run in batch.runs {
                let packed = PackedRun::of(&run);
                let key = run.intent.key();
                let copy = if batch.omits_copies { NOT_COPIED } else { packed.text.as_str() };
                if insert.execute(params![queue, cursor, host, key, copy])? > 0 {
                    new.push((db.last_insert_rowid(), packed));
                }
            }
            for key in &batch.passed {
                insert.execute(params![queue, cursor, host, key, None::<&str>])?;
            }
            let mut delete = db.prepare(
                "DELETE FROM collected
                 WHERE queue = ? AND cursor = ? AND key = ? AND host = ? AND run IS NULL",
            )?;
            for key in &batch.gone {
                delete.execute([queue, cursor, key, host])?;
            }
            // Results are matched by key, because queues on cloned disks share an id but not their results.
            let update = "UPDATE collected SET host = ? WHERE queue = ? AND cursor = ? AND key = ?";
            let mut inherit = db.prepare(update)?;
            for key in &batch.inherited {
                inherit.execute([host, queue, cursor, key])?;
            }
            let close = "UPDATE collects SET position = ?, is_open = ? WHERE cursor = ? AND host = ?";
            db.execute(close, params![batch.position, batch.is_partial, cursor, host])?;
            Ok(new)
        })
        .await
    }

    pub async fn count_undelivered(&self, host: &str, cursor: &str) -> Result<usize, Fault> {
        let count =
            "SELECT count(*) FROM collected WHERE host = ? AND cursor = ? AND run IS NOT NULL";
        self.read(|db| db.query_row(count, [host, cursor], |row| row.get(0)))
            .await
            .map(|count: u32| count as usize)
    }

    /// The host's first `limit` undelivered results with row numbers below `before`, oldest first.
    pub async fn undelivered(
        &self,
        host: &str,
        cursor: &str,
        before: Option<i64>,
        limit: Option<usize>,
    ) -> Result<Vec<(i64, PackedRun)>, Fault> {
        let select = "SELECT seq, run FROM collected
                      WHERE host = ? AND cursor = ? AND seq < ? AND run IS NOT NULL AND run != ?
                      ORDER BY seq LIMIT ?";
        let params = (
            host,
            cursor,
            before.unwrap_or(i64::MAX),
            NOT_COPIED,
            limit.map_or(-1, |limit| limit as i64),
        );
        let numbered_run = |row: &Row| Ok((row.get(0)?, PackedRun::of(&from_json(row, "run")?)));
        self.read(|db| db.prepare(select)?.query_map(params, numbered_run)?.collect()).await
    }

    pub async fn mark_delivered(&self, rows: &[i64]) -> Result<(), Fault> {
        self.write(|db| {
            let mut update = db.prepare("UPDATE collected SET run = NULL WHERE seq = ?")?;
            rows.iter().try_for_each(|row| update.execute([row]).map(drop))
        })
        .await
    }

    /// Drops the keys of delivered results, once the host's own cursor has them.
    pub async fn forget_collected(
        &self,
        queue_cursor: &QueueCursor,
        keys: &[String],
    ) -> Result<(), Fault> {
        let QueueCursor { queue, cursor, .. } = queue_cursor;
        let delete =
            "DELETE FROM collected WHERE queue = ? AND cursor = ? AND key = ? AND run IS NULL";
        self.write_with_sync(SyncLevel::Normal, |db| {
            let mut delete = db.prepare(delete)?;
            keys.iter().try_for_each(|key| delete.execute([queue, cursor, key]).map(drop))
        })
        .await
    }
}
