//! Polls the journal for the newest jobs on the server's hosts. It keeps a list of them for the
//! dashboard, and follows their live turns, whichever process started them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;
use tokio::time::Instant;

use super::JobMonitor;
use super::activity::JobActivity;
use crate::fleet::job::JobSelection;
use crate::inventory::{Host, fold_names};
use crate::journal::{Job, JournalRevision, JournalTurn};
use crate::protocol::{Fault, FaultCode, JobId, Status};

/// How many of the journal's jobs are read, newest first.
const JOB_LIMIT: usize = 200;

const JOURNAL_POLL_PERIOD: Duration = Duration::from_millis(200);

/// How often live jobs are read even if the journal is unchanged, since their command may have died.
const RECHECK_PERIOD: Duration = Duration::from_secs(10);

type StatusCounts = BTreeMap<Status, usize>;

#[derive(Clone, Default)]
pub struct JobList {
    /// The `Arc` is replaced only when the list changes.
    pub jobs: Arc<Vec<JobOverview>>,
    pub revision: Option<JournalRevision>,
}

/// The part of a job that is on the server's hosts.
#[derive(Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct JobOverview {
    pub id: JobId,
    pub title: String,
    pub created_at: Timestamp,
    hosts: String,
    statuses: StatusCounts,
    /// Only the monitor's list has it filled in.
    #[serde(skip)]
    pub activity: Arc<JobActivity>,
}

#[derive(Default)]
pub(super) struct JobListCache {
    /// The server's hosts at the time that `by_job` was filled.
    hosts: Arc<Vec<Host>>,
    /// The statuses of all of a job's tasks, its count of unshown turns, and the overview of that time.
    by_job: HashMap<JobId, (StatusCounts, u32, Option<JobOverview>)>,
}

impl JobMonitor {
    /// The list as of the last [`Self::refresh_job_list`].
    pub fn job_list(&self) -> JobList {
        self.job_list.lock().unwrap().clone()
    }

    /// Refreshes the list forever. An error leaves the list as it was, for the next call to report.
    pub async fn watch_journal(self: Arc<Self>) {
        let mut rechecked = Instant::now();
        loop {
            let began = Instant::now();
            if rechecked.elapsed() >= RECHECK_PERIOD {
                rechecked = began;
                self.job_list.lock().unwrap().revision = None;
            }
            let _ = self.refresh_job_list().await;
            pause_between_polls(began, JOURNAL_POLL_PERIOD).await;
        }
    }

    /// Reads the jobs again if the journal or the hosts have changed, and follows new turns.
    pub async fn refresh_job_list(self: &Arc<Self>) -> Result<(), Fault> {
        let mut cache = self.job_list_cache.lock().await;
        let hosts = self.scope.last_seen();
        if !Arc::ptr_eq(&cache.hosts, &hosts) {
            *cache = JobListCache { hosts, by_job: HashMap::new() };
        }
        let revision = Some(self.jobs.journal.revision().await?);
        if revision == self.job_list().revision && !cache.by_job.is_empty() {
            return Ok(());
        }
        let mut by_job = HashMap::new();
        let mut overviews = Vec::new();
        for summary in self.jobs.journal.jobs(JOB_LIMIT).await? {
            let is_live = summary.statuses.keys().any(|status| status.is_live());
            let overview = match cache.by_job.get(&summary.job.id) {
                Some((counts, unshown, cached))
                    if (counts, *unshown) == (&summary.statuses, summary.unshown_count)
                        && !is_live =>
                {
                    cached.clone()
                }
                _ => self.read_and_follow(&summary.job.id).await?,
            };
            overviews.extend(overview.clone());
            by_job.insert(summary.job.id, (summary.statuses, summary.unshown_count, overview));
        }
        cache.by_job = by_job;
        let mut list = self.job_list.lock().unwrap();
        list.revision = revision;
        if *list.jobs != overviews {
            list.jobs = Arc::new(overviews);
        }
        Ok(())
    }

    /// Returns `None` if the job has no task on the server's hosts.
    async fn read_and_follow(self: &Arc<Self>, job: &JobId) -> Result<Option<JobOverview>, Fault> {
        let mut selection = match self.open(job).await {
            Err(fault) if fault.code == FaultCode::NotFound => return Ok(None),
            selection => selection?,
        };
        let unshown = self.jobs.journal.unshown_tasks(job).await?;
        let activity = Arc::new(JobActivity::of(&selection.turns, &unshown));
        let overview = JobOverview { activity, ..JobOverview::of(&selection) };
        // A command that waits for the job does the moving and the stopping itself.
        let is_about_to_be_sent =
            |turn: &JournalTurn| turn.is_planned() && self.jobs.journal.has_live_owner(turn);
        let has_waiting_owner =
            selection.job.waited && selection.turns.iter().any(is_about_to_be_sent);
        if selection.is_followed_as_a_whole() && !has_waiting_owner {
            if selection.turns.iter().any(|turn| turn.outcome.status.is_live()) {
                self.follow_in_background(selection);
            }
            return Ok(Some(overview));
        }
        // Following a turn takes a session, so follow a queued turn only if it is next for a slot.
        let mut free_slots: HashMap<_, _> =
            selection.hosts.iter().map(|host| (host.name.clone(), host.slots)).collect();
        selection.turns.retain(|turn| {
            if !turn.outcome.status.is_live() || is_about_to_be_sent(turn) {
                return false;
            }
            let slots = free_slots.entry(turn.plan.host.clone()).or_default();
            std::mem::replace(slots, slots.saturating_sub(1)) > 0
                || turn.outcome.status != Status::Queued
        });
        self.follow_in_background(selection);
        Ok(Some(overview))
    }
}

impl JobOverview {
    pub fn of(JobSelection { job, hosts, turns, .. }: &JobSelection) -> Self {
        let mut statuses = StatusCounts::new();
        turns.iter().for_each(|turn| *statuses.entry(turn.outcome.status).or_default() += 1);
        let hosts = fold_names(hosts.iter().map(|host| host.name.as_str()));
        let Job { id, title, created_at, .. } = job.clone();
        Self { id, title, created_at, hosts, statuses, activity: Arc::default() }
    }
}

/// Sleeps for `period`, or for up to 2 s if the loop would otherwise be busy over a third of the time.
pub async fn pause_between_polls(poll_began: Instant, period: Duration) {
    tokio::time::sleep((poll_began.elapsed() * 2).clamp(period, Duration::from_secs(2))).await;
}
