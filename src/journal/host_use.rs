//! What the journal knows of the hosts' caches and of how busy they are, for placing new tasks.

use std::collections::{HashMap, HashSet};

use jiff::Timestamp;
use rusqlite::Row;

use super::{Journal, from_json};
use crate::inventory::HostName;
use crate::protocol::{CodeSource, Fault};

#[derive(Default)]
pub struct HostUse {
    /// The hosts on which one of the 500 newest jobs has used each cache.
    pub caches: HashMap<String, HashSet<HostName>>,
    pub live_turns: HashMap<HostName, usize>,
}

impl Journal {
    /// It counts only the live turns of the jobs that were started after `since`.
    pub async fn host_use(&self, since: Timestamp) -> Result<HostUse, Fault> {
        let sources = "SELECT DISTINCT plan -> 'host' AS host, plan -> '$.request.source' AS source
            FROM turns WHERE job IN (SELECT id FROM jobs ORDER BY created_ms DESC LIMIT 500)
            AND source IS NOT NULL
            AND (status IN ('queued', 'running') OR outcome ->> '$.result.worktree' IS NOT NULL)";
        let live = "SELECT plan -> 'host' AS host, count(*) FROM turns
            WHERE job IN (SELECT id FROM jobs WHERE created_ms > ?)
            AND status IN ('queued', 'running', 'needs_input') GROUP BY host";
        self.read(|db| {
            let mut known = HostUse::default();
            let source = |row: &Row| Ok((from_json(row, "host")?, from_json(row, "source")?));
            for row in db.prepare(sources)?.query_map([], source)? {
                let (host, source): (HostName, CodeSource) = row?;
                known.caches.entry(source.cache_name()).or_default().insert(host);
            }
            let count = |row: &Row| Ok((from_json(row, "host")?, row.get::<_, u32>(1)? as usize));
            let mut live = db.prepare(live)?;
            known.live_turns =
                live.query_map([since.as_millisecond()], count)?.collect::<Result<_, _>>()?;
            Ok(known)
        })
        .await
    }
}
