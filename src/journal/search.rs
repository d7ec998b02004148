//! Finds jobs by the words in them.

use std::collections::HashSet;

use super::Journal;
use crate::protocol::{Fault, JobId};

/// Each row is a job's id and one of its texts.
const TEXTS: &str = "SELECT id, id FROM jobs
    UNION ALL SELECT id, request_id FROM jobs WHERE job ->> 'repeatable'
    UNION ALL SELECT id, job ->> 'title' FROM jobs
    UNION ALL SELECT job, prompt FROM prompts
    UNION ALL SELECT job, plan ->> 'task' FROM turns
    UNION ALL SELECT job, outcome ->> '$.result.finalMessage' FROM turns";

impl Journal {
    /// The jobs that have `text`, in any case, in their id, request id, title, prompts, task names
    /// or answers. SQLite's own comparisons know the case of ASCII letters only.
    pub async fn search_jobs(&self, text: &str) -> Result<HashSet<JobId>, Fault> {
        let wanted = text.to_lowercase();
        self.read(|db| {
            let mut found = HashSet::new();
            let mut query = db.prepare(TEXTS)?;
            let mut rows = query.query([])?;
            while let Some(row) = rows.next()? {
                let text = row.get_ref(1)?.as_str().unwrap_or_default();
                if text.to_lowercase().contains(&wanted) {
                    found.insert(row.get::<_, String>(0)?.into());
                }
            }
            Ok(found)
        })
        .await
    }
}
