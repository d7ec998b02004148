//! Keeps a task that has moved from being listed twice, in a job that was found on its hosts.

use super::Journal;
use crate::protocol::{Fault, JobId};

/// A task that is found on its new host gets a position of its own. This removes the earlier one.
const FORGET: &str = "WITH latest AS MATERIALIZED (
        SELECT plan ->> 'task' AS task, position, max(plan ->> 'retry') AS retry
        FROM turns WHERE job = ?1 GROUP BY 1)
    DELETE FROM turns WHERE job = ?1 AND position IN (
        SELECT turns.position FROM turns JOIN latest ON plan ->> 'task' = latest.task
        WHERE job = ?1 AND outcome ->> '$.result.movedTo' IS NOT NULL
          AND plan ->> 'retry' < latest.retry AND turns.position != latest.position)";

impl Journal {
    /// Removes each task that has moved and has since been found again on another host.
    pub async fn forget_moved(&self, job: &JobId) -> Result<(), Fault> {
        self.write(|db| db.execute(FORGET, [job]).map(drop)).await
    }
}
