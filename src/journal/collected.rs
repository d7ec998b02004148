//! Results of the deferred queue on their way to the user, and what we know of codex-toys' cursors.

use std::collections::HashMap;
use std::fs::{File, TryLockError};
use std::time::Duration;

use rusqlite::params;

use super::{Journal, Outlives, from_json, to_json};
use crate::protocol::Fault;
use crate::protocol::deferred::Run;

/// One cursor of one queue, as one host reaches it.
#[derive(Clone, Debug)]
pub struct Inbox {
    /// The same for all hosts that share the queue, and new when the queue is made anew.
    pub queue: String,
    pub cursor: String,
    pub host: String,
}

/// What earlier collects have left.
#[derive(Debug, Default)]
pub struct History {
    /// The keys of results that we have had, and whether each has been delivered.
    pub known: HashMap<String, bool>,
    /// Where our last collect from codex-toys left the cursor.
    pub position: Option<String>,
    /// codex-toys was asked to collect, and its reply never reached the journal.
    pub is_broken: bool,
}

/// What one collect has brought.
#[derive(Debug, Default)]
pub struct Haul {
    pub runs: Vec<Run>,
    /// The keys of results that are in the journal undelivered, and that this host's queue has.
    pub inherited: Vec<String>,
    /// The keys of results that somebody else has collected.
    pub passed: Vec<String>,
    /// The keys of delivered results that the queue no longer has.
    pub gone: Vec<String>,
    pub position: Option<String>,
    /// Something may still be missing, so the attempt stays open.
    pub is_partial: bool,
}

impl History {
    /// Those of `keys` whose results the journal has, and the user has not had.
    pub fn undelivered<'a>(&self, keys: impl IntoIterator<Item = &'a String>) -> Vec<String> {
        keys.into_iter().filter(|key| self.known.get(*key) == Some(&false)).cloned().collect()
    }
}

impl Journal {
    /// Waits until no other command of this journal collects on the cursor, and keeps them waiting.
    pub async fn lock_cursor(&self, cursor: &str) -> Result<File, Fault> {
        let path = self.folder().join(format!("cursor-{cursor}.lock"));
        let file = File::create(&path).map_err(|error| Fault::storage(&path, error))?;
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(file),
                Err(TryLockError::WouldBlock) => {
                    tokio::time::sleep(Duration::from_millis(50)).await
                }
                Err(TryLockError::Error(error)) => return Err(Fault::storage(&path, error)),
            }
        }
    }

    pub async fn earlier_collects(&self, inbox: &Inbox) -> Result<History, Fault> {
        let Inbox { queue, cursor, host } = inbox;
        self.read(|db| {
            let known = db
                .prepare("SELECT key, run IS NULL FROM collected WHERE queue = ? AND cursor = ?")?
                .query_map([queue, cursor], |row| Ok((row.get(0)?, row.get(1)?)))?
                .collect::<Result<_, _>>()?;
            let (position, is_broken) = db.query_row(
                "SELECT max(position) FILTER (WHERE host = ?1 AND queue = ?2), coalesce(max(is_open), 0)
                 FROM collects WHERE (host = ?1 OR queue = ?2) AND cursor = ?3",
                [host, queue, cursor],
                |row| Ok((row.get(0)?, row.get(1)?)),
            )?;
            Ok(History { known, position, is_broken })
        })
        .await
    }

    /// Comes before a call that moves the host's cursor.
    pub async fn open_collect(&self, inbox: &Inbox) -> Result<(), Fault> {
        let insert = "INSERT INTO collects (queue, cursor, host, is_open) VALUES (?, ?, ?, 1)
                      ON CONFLICT DO UPDATE SET is_open = 1, queue = ?1,
                          position = iif(queue = ?1, position, NULL)";
        self.write(|db| db.execute(insert, [&inbox.queue, &inbox.cursor, &inbox.host]).map(drop))
            .await
    }

    /// Keeps the results that are new, and gives them back, each with its row.
    pub async fn close_collect(&self, inbox: &Inbox, haul: Haul) -> Result<Vec<(i64, Run)>, Fault> {
        let Inbox { queue, cursor, host } = inbox;
        self.write(|db| {
            let mut insert = db.prepare(
                "INSERT OR IGNORE INTO collected (queue, cursor, host, key, run) VALUES (?, ?, ?, ?, ?)",
            )?;
            let mut new = Vec::with_capacity(haul.runs.len());
            for run in haul.runs {
                if insert.execute([queue, cursor, host, &run.intent.key(), &to_json(&run)])? > 0 {
                    new.push((db.last_insert_rowid(), run));
                }
            }
            for key in &haul.passed {
                insert.execute(params![queue, cursor, host, key, None::<&str>])?;
            }
            let mut delete = db.prepare(
                "DELETE FROM collected
                 WHERE queue = ? AND cursor = ? AND key = ? AND host = ? AND run IS NULL",
            )?;
            for key in &haul.gone {
                delete.execute([queue, cursor, key, host])?;
            }
            // By key, since the queues on the copies of a disk have one id and other results.
            let mut inherit = db.prepare(
                "UPDATE collected SET host = ? WHERE queue = ? AND cursor = ? AND key = ?",
            )?;
            for key in &haul.inherited {
                inherit.execute([host, queue, cursor, key])?;
            }
            db.execute(
                "UPDATE collects SET position = ?, is_open = ? WHERE cursor = ? AND host = ?",
                params![haul.position, haul.is_partial, cursor, host],
            )?;
            Ok(new)
        })
        .await
    }

    /// The host's results that the user has not had, each with its row, oldest first, up to but not
    /// including the row `before`.
    pub async fn undelivered(
        &self,
        host: &str,
        cursor: &str,
        before: Option<i64>,
    ) -> Result<Vec<(i64, Run)>, Fault> {
        let select = "SELECT seq, run FROM collected
                      WHERE host = ? AND cursor = ? AND seq < ? AND run IS NOT NULL ORDER BY seq";
        let params = (host, cursor, before.unwrap_or(i64::MAX));
        self.read(|db| {
            db.prepare(select)?
                .query_map(params, |row| Ok((row.get(0)?, from_json(row, "run")?)))?
                .collect()
        })
        .await
    }

    pub async fn mark_delivered(&self, rows: &[i64]) -> Result<(), Fault> {
        self.write(|db| {
            let mut update = db.prepare("UPDATE collected SET run = NULL WHERE seq = ?")?;
            rows.iter().try_for_each(|row| update.execute([row]).map(drop))
        })
        .await
    }

    /// Drops the keys of delivered results, once the host's own cursor has them.
    pub async fn forget_collected(&self, inbox: &Inbox, keys: &[String]) -> Result<(), Fault> {
        let delete =
            "DELETE FROM collected WHERE queue = ? AND cursor = ? AND key = ? AND run IS NULL";
        self.write_to_outlive(Outlives::Process, |db| {
            let mut delete = db.prepare(delete)?;
            keys.iter()
                .try_for_each(|key| delete.execute([&inbox.queue, &inbox.cursor, key]).map(drop))
        })
        .await
    }
}
