//! Which tasks work, or have worked, on a host, so that a change there can be traced to its task.

use rusqlite::Row;

use super::{Job, Journal, from_json};
use crate::inventory::HostName;
use crate::protocol::{Fault, TurnSpec};

/// What the journal knows of where one turn works.
pub struct WorkingTurn {
    pub job: Job,
    pub host: HostName,
    pub task: Option<String>,
    /// It has no prompt.
    pub spec: TurnSpec,
    pub is_live: bool,
    pub worktree: Option<String>,
    pub changed_files: Vec<String>,
}

impl Journal {
    /// The turns that are live, have a worktree or have changed files, the latest first.
    pub async fn working_turns(&self) -> Result<Vec<WorkingTurn>, Fault> {
        let query = "SELECT jobs.job AS job, plan -> 'host' AS host, plan ->> 'task' AS task,
                plan -> 'request' AS spec, status IN ('queued', 'running', 'needs_input') AS is_live,
                outcome ->> '$.result.worktree' AS worktree,
                (SELECT json_group_array(value ->> 'path')
                 FROM json_each(outcome, '$.result.changes.files')) AS files
            FROM turns JOIN jobs ON jobs.id = turns.job
            WHERE is_live OR files != '[]' OR worktree IS NOT NULL
            ORDER BY created_ms DESC, seq DESC";
        let read = |row: &Row| {
            Ok(WorkingTurn {
                job: from_json(row, "job")?,
                host: from_json(row, "host")?,
                task: row.get("task")?,
                spec: from_json(row, "spec")?,
                is_live: row.get("is_live")?,
                worktree: row.get("worktree")?,
                changed_files: from_json(row, "files")?,
            })
        };
        self.read(|db| db.prepare(query)?.query_map([], read)?.collect()).await
    }
}
