//! Goes through the jobs from the newest to the oldest, and finds those that have some words in them.

use std::collections::HashSet;
use std::fmt;

use rusqlite::{Connection, Statement, params};
use serde_with::{DeserializeFromStr, SerializeDisplay};

use super::Journal;
use crate::protocol::{Fault, JobId};

/// Each row is one of the texts of the job `?1`, and the host that it belongs to, if any.
const TEXTS: &str = "SELECT id, NULL FROM jobs WHERE id = ?1
    UNION ALL SELECT request_id, NULL FROM jobs WHERE id = ?1 AND job ->> 'repeatable'
    UNION ALL SELECT job ->> 'title', NULL FROM jobs WHERE id = ?1
    UNION ALL SELECT prompt, NULL FROM prompts WHERE job = ?1
    UNION ALL SELECT plan ->> 'task', plan ->> 'host' FROM turns WHERE job = ?1
    UNION ALL SELECT outcome ->> '$.result.finalMessage', plan ->> 'host' FROM turns WHERE job = ?1";

const OLDER_JOBS: &str = "SELECT created_ms, id FROM jobs WHERE (created_ms, id) < (?, ?)
    ORDER BY created_ms DESC, id DESC";

/// A place in the list of jobs. It stays valid when jobs are added or pruned.
#[derive(Clone, Debug, SerializeDisplay, DeserializeFromStr)]
pub struct JobCursor {
    created_ms: i64,
    id: String,
}

pub struct JobSearch<'a> {
    /// It is looked for, in any case, in the id, request id, title, prompts, task names and answers.
    pub text: &'a str,
    /// Only the jobs on these hosts count, and only these hosts' answers.
    pub hosts: Option<&'a HashSet<&'a str>>,
    pub before: Option<JobCursor>,
    /// The search stops once it has found this many jobs, or has read `read_limit` jobs.
    pub found_limit: usize,
    pub read_limit: usize,
}

/// Looks for one text in job after job. Every job has the empty text.
pub(super) struct TextSearch<'db> {
    texts: Statement<'db>,
    wanted: String,
}

impl<'db> TextSearch<'db> {
    pub fn new(db: &'db Connection, text: &str) -> rusqlite::Result<Self> {
        // SQLite's own comparisons know the case of ASCII letters only.
        Ok(Self { texts: db.prepare(TEXTS)?, wanted: text.to_lowercase() })
    }

    /// `is_ours` says whether a host's texts count.
    pub fn is_in(&mut self, job: &str, is_ours: impl Fn(&str) -> bool) -> rusqlite::Result<bool> {
        Ok(self.wanted.is_empty() || has_text(&mut self.texts, job, &self.wanted, is_ours)?)
    }
}

impl Journal {
    /// One page of the jobs, newest first, and where the next begins if there are older jobs.
    pub async fn search_page(
        &self,
        search: JobSearch<'_>,
    ) -> Result<(Vec<JobId>, Option<JobCursor>), Fault> {
        let is_ours = |host: &str| search.hosts.is_none_or(|hosts| hosts.contains(host));
        let newest = JobCursor { created_ms: i64::MAX, id: String::new() };
        let mut cursor = search.before.clone().unwrap_or(newest);
        self.read(|db| {
            let mut hosts = db.prepare("SELECT name, name FROM hosts WHERE job = ?1")?;
            let mut texts = TextSearch::new(db, search.text)?;
            let mut jobs = db.prepare(OLDER_JOBS)?;
            let mut rows = jobs.query(params![cursor.created_ms, cursor.id])?;
            let mut found = Vec::new();
            let mut read_count = 0;
            while let Some(row) = rows.next()? {
                if found.len() == search.found_limit || read_count == search.read_limit {
                    return Ok((found, Some(cursor)));
                }
                read_count += 1;
                cursor = JobCursor { created_ms: row.get(0)?, id: row.get(1)? };
                if has_text(&mut hosts, &cursor.id, "", is_ours)?
                    && texts.is_in(&cursor.id, is_ours)?
                {
                    found.push(JobId::from(cursor.id.clone()));
                }
            }
            Ok((found, None))
        })
        .await
    }
}

/// `query` gives rows of a text and its host.
fn has_text(
    query: &mut Statement,
    job: &str,
    wanted: &str,
    is_ours: impl Fn(&str) -> bool,
) -> rusqlite::Result<bool> {
    let mut rows = query.query([job])?;
    while let Some(row) = rows.next()? {
        let text = row.get_ref(0)?.as_str().unwrap_or_default();
        if row.get_ref(1)?.as_str().ok().is_none_or(&is_ours)
            && text.to_lowercase().contains(wanted)
        {
            return Ok(true);
        }
    }
    Ok(false)
}

impl fmt::Display for JobCursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.created_ms, self.id)
    }
}

impl std::str::FromStr for JobCursor {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = |(time, id): (&str, &str)| {
            Some(Self { created_ms: time.parse().ok()?, id: id.to_owned() })
        };
        text.split_once('.').and_then(parse).ok_or("it is not the `next` of an earlier page")
    }
}
