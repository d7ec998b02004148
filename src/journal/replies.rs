//! Stores what each `job reply` did, so that a repeat with the same request id does nothing twice.

use std::collections::HashMap;

use rusqlite::{Row, Transaction, params};
use serde::{Deserialize, Serialize};

use super::{Journal, from_json, to_json};
use crate::protocol::{Fault, JobId, RecordId, RequestId};

/// What one `job reply` did for one task.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReplyRecord {
    /// The digest of the prompt.
    pub fingerprint: String,
    /// The turn's id and the approval number, if the reply answered a question and began no turn.
    pub answered: Option<(RecordId, u64)>,
}

impl Journal {
    /// What the reply `request_id` has done so far, by the task's position.
    pub async fn replies(
        &self,
        job: &JobId,
        request_id: &RequestId,
    ) -> Result<HashMap<u32, ReplyRecord>, Fault> {
        let query = "SELECT position, reply FROM replies WHERE job = ? AND request_id = ?";
        let reply = |row: &Row| Ok((row.get(0)?, from_json(row, "reply")?));
        self.read(|db| db.prepare(query)?.query_map([&**job, request_id], reply)?.collect()).await
    }

    pub async fn add_reply(
        &self,
        job: &JobId,
        request_id: &RequestId,
        position: u32,
        reply: &ReplyRecord,
    ) -> Result<(), Fault> {
        self.write(|db| insert_reply(db, job, request_id, position, reply)).await
    }
}

pub(super) fn insert_reply(
    db: &Transaction,
    job: &JobId,
    request_id: &RequestId,
    position: u32,
    reply: &ReplyRecord,
) -> rusqlite::Result<()> {
    let row = params![job, &**request_id, position, to_json(reply)];
    db.prepare_cached("INSERT OR IGNORE INTO replies VALUES (?, ?, ?, ?)")?.execute(row).map(drop)
}
