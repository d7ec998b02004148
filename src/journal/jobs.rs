//! Stores jobs and their hosts, and finds a job by the name that a user gives.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;

use jiff::Timestamp;
use rusqlite::{OptionalExtension, Row, Transaction, params};
use serde::{Deserialize, Serialize};

use super::search::TextSearch;
use super::turns::{CURRENT, insert_turns};
use super::{Journal, JournalTurn, SyncLevel, from_json, to_json};
use crate::inventory::Host;
use crate::protocol::{Fault, FaultCode, JobId, RequestId, Status, digest, hint};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Job {
    pub id: JobId,
    pub request_id: RequestId,
    /// Whether the user chose the request id, so that another machine may repeat the request.
    pub repeatable: bool,
    /// A digest of all that was asked. Only a repeatable job that was started from this journal has one.
    pub fingerprint: Option<String>,
    pub title: String,
    pub created_at: Timestamp,
    /// Whether the job was started with `--wait`.
    pub waited: bool,
    /// The file from which later commands read the hosts' `env` and `disabled`.
    pub inventory: Option<PathBuf>,
}

pub struct JobHost {
    pub host: Host,
    /// Whether the host had `env` values, which are not stored.
    pub has_env: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct JobSummary {
    #[serde(flatten)]
    pub job: Job,
    pub hosts: Vec<String>,
    /// How many tasks were last seen with each status.
    pub statuses: BTreeMap<Status, usize>,
    /// Whether every turn has ended, and its result has been shown.
    pub shown: bool,
    /// How many turns are alive, or have a result that has not been shown.
    #[serde(skip)]
    pub unshown_count: u32,
}

impl Job {
    /// Whether the job was found on its hosts, and not started from this journal.
    pub fn was_found(&self) -> bool {
        self.repeatable && self.fingerprint.is_none()
    }

    /// Every machine derives the same job id, unless its journal has another job with that id.
    pub fn id_for(request_id: &RequestId) -> JobId {
        digest(&[request_id])[..6].into()
    }
}

impl Journal {
    /// Stores the job and returns it. If a stored job has the same request id, returns that one instead.
    pub async fn add_job(
        &self,
        mut job: Job,
        hosts: &[Host],
        turns: &mut [JournalTurn],
    ) -> Result<Job, Fault> {
        // A collect may find thousands of jobs, each of which can be found again.
        let sync = if job.was_found() { SyncLevel::Normal } else { SyncLevel::Full };
        self.write_with_sync(sync, |db| {
            if let Some(known) = job_where(db, "request_id", &job.request_id)? {
                return Ok(known);
            }
            if job_where(db, "id", &job.id)?.is_some() {
                job.id = digest(&[&job.request_id]).into();
            }
            let created_ms = job.created_at.as_millisecond();
            let row = params![job.id, &*job.request_id, created_ms, to_json(&job)];
            db.execute("INSERT INTO jobs VALUES (?, ?, ?, ?)", row)?;
            let rank = if job.was_found() { BELOW_ALL } else { ABOVE_ALL };
            set_rank(db, &job.id, rank)?;
            hosts.iter().try_for_each(|host| insert_host(db, &job.id, host))?;
            insert_turns(db, &job.id, turns)?;
            Ok(job)
        })
        .await
    }

    pub async fn make_last(&self, id: &JobId) -> Result<(), Fault> {
        self.write(|db| set_rank(db, id, ABOVE_ALL)).await
    }

    pub async fn job_of_request(&self, request_id: &RequestId) -> Result<Option<Job>, Fault> {
        self.read(|db| job_where(db, "request_id", request_id)).await
    }

    /// The job with this id, this request id, or an id that starts so. `last` is the job that was
    /// last started or attached to from this journal, or else the newest that was found on a host.
    /// The name of a schedule or the id of an intent means its newest job.
    pub async fn find_job(&self, name: &str) -> Result<Job, Fault> {
        const NAMED: &str = "instr(request_id, ?1 || '@') = 1 ORDER BY created_ms DESC LIMIT 1";
        let search = |db: &Transaction| {
            let named = format!("SELECT 1 FROM jobs WHERE {NAMED}");
            let condition = match name {
                "last" => "?1 = ?1 ORDER BY max(rowid, 0) DESC, created_ms DESC LIMIT 1",
                _ if job_where(db, "id", name)?.is_some() => "id = ?1",
                _ if job_where(db, "request_id", name)?.is_some() => "request_id = ?1",
                _ if db.prepare(&named)?.exists([name])? => NAMED,
                _ => "?1 != '' AND instr(id, ?1) = 1 LIMIT 6",
            };
            let query = format!("SELECT job FROM jobs WHERE {condition}");
            db.prepare(&query)?.query_map([name], |row| from_json(row, "job"))?.collect()
        };
        let mut found: Vec<Job> = self.read(search).await?;
        if found.len() > 1 {
            let ids = found.iter().map(|job| &*job.id).collect::<Vec<_>>().join(" or ");
            return Err(Fault::new(FaultCode::BadRequest, format!("{name:?} could be {ids}")));
        }
        found.pop().ok_or_else(|| {
            let hint =
                hint![JobList, " shows the jobs; with -H it also finds those begun elsewhere"];
            Fault::new(FaultCode::NotFound, format!("no job {name:?} in this journal")).hint(hint)
        })
    }

    /// The newest jobs whose ids start with `prefix`, newest first.
    pub async fn jobs_with_id_prefix(&self, prefix: &str, limit: u32) -> Result<Vec<Job>, Fault> {
        let query = "SELECT job FROM jobs WHERE instr(id, ?) = 1 ORDER BY created_ms DESC LIMIT ?";
        self.read(|db| {
            let values = params![prefix, limit];
            db.prepare(query)?.query_map(values, |row| from_json(row, "job"))?.collect()
        })
        .await
    }

    /// The newest jobs, newest first.
    pub async fn jobs(&self, limit: usize) -> Result<Vec<JobSummary>, Fault> {
        self.jobs_matching("", |_| true, limit).await
    }

    /// The newest of the jobs that are wanted and have `text`, as [`JobSearch`](super::JobSearch) finds it.
    pub async fn jobs_matching(
        &self,
        text: &str,
        is_wanted: impl Fn(&JobSummary) -> bool,
        limit: usize,
    ) -> Result<Vec<JobSummary>, Fault> {
        self.read(|db| {
            let mut jobs = db.prepare("SELECT job FROM jobs ORDER BY created_ms DESC")?;
            let mut texts = TextSearch::new(db, text)?;
            let mut hosts = db.prepare("SELECT name FROM hosts WHERE job = ? ORDER BY rowid")?;
            let counts = "SELECT json_quote(status) AS status, count(*),
                iif(status = 'queued', plan ->> 'stage', NULL) AS stage,
                iif(status = 'queued', plan ->> 'owner', NULL) AS owner FROM turns";
            let mut statuses = db.prepare(&format!("{counts} WHERE {CURRENT} GROUP BY 1, 3, 4"))?;
            let mut unshown =
                db.prepare("SELECT count(*) FROM turns WHERE job = ? AND NOT shown")?;
            let mut summarize = |job: Job| -> rusqlite::Result<_> {
                let id = [&job.id];
                let mut counts = BTreeMap::new();
                let mut rows = statuses.query(id)?;
                while let Some(row) = rows.next()? {
                    *counts.entry(self.listed_status(row)?).or_default() +=
                        row.get::<_, u32>(1)? as usize;
                }
                let unshown_count: u32 = unshown.query_row(id, |row| row.get(0))?;
                Ok(JobSummary {
                    shown: unshown_count == 0,
                    unshown_count,
                    hosts: hosts.query_map(id, |row| row.get(0))?.collect::<Result<_, _>>()?,
                    statuses: counts,
                    job,
                })
            };
            let mut found = Vec::new();
            let mut rows = jobs.query([])?;
            while found.len() < limit
                && let Some(row) = rows.next()?
            {
                let job: Job = from_json(row, "job")?;
                if texts.is_in(&job.id, |_| true)? {
                    found.extend(Some(summarize(job)?).filter(&is_wanted));
                }
            }
            Ok(found)
        })
        .await
    }

    /// A turn is not queued anywhere if its owner has died before a host took it.
    fn listed_status(&self, row: &Row) -> rusqlite::Result<Status> {
        let owner: Option<String> = row.get("owner")?;
        let is_orphan = !owner.is_some_and(|owner| self.is_alive(&owner));
        Ok(match row.get::<_, Option<String>>("stage")?.as_deref() {
            Some("planned") if is_orphan => Status::Skipped,
            Some("sent") if is_orphan => Status::Unknown,
            _ => from_json(row, "status")?,
        })
    }

    /// The job's hosts, in inventory order.
    pub async fn hosts(&self, job: &JobId) -> Result<Vec<JobHost>, Fault> {
        let query = "SELECT host, has_env FROM hosts WHERE job = ? ORDER BY rowid";
        let host = |row: &Row| Ok(JobHost { host: from_json(row, "host")?, has_env: row.get(1)? });
        self.read(|db| db.prepare(query)?.query_map([job], host)?.collect()).await
    }

    pub async fn remove_jobs(&self, jobs: &HashSet<JobId>) -> Result<(), Fault> {
        let delete = "DELETE FROM jobs WHERE id = ?";
        self.write(|db| jobs.iter().try_for_each(|job| db.execute(delete, [job]).map(drop))).await
    }
}

// Clocks can be wrong, so `last` means the job with the highest rowid. A job that was only found on
// its hosts gets a negative rowid.
const ABOVE_ALL: &str = "max(max(rowid), 0) + 1";
const BELOW_ALL: &str = "min(min(rowid), 0) - 1";

fn set_rank(db: &Transaction, id: &JobId, rank: &str) -> rusqlite::Result<()> {
    let update = format!("UPDATE jobs SET rowid = (SELECT {rank} FROM jobs) WHERE id = ?");
    db.execute(&update, [id]).map(drop)
}

pub(super) fn insert_host(db: &Transaction, job: &JobId, host: &Host) -> rusqlite::Result<()> {
    let row = params![job, host.name.as_str(), !host.launch.env.is_empty(), to_json(host)];
    db.prepare_cached("INSERT OR IGNORE INTO hosts VALUES (?, ?, ?, ?)")?.execute(row).map(drop)
}

fn job_where(db: &Transaction, column: &str, value: &str) -> rusqlite::Result<Option<Job>> {
    let query = format!("SELECT job FROM jobs WHERE {column} = ?");
    db.query_row(&query, [value], |row| from_json(row, "job")).optional()
}
