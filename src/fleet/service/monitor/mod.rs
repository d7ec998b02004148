//! The job monitor of MCP and the dashboard. It follows turns in the background until they end, so
//! that the journal stays current between calls, and reports each job's state from the journal.

pub(super) mod activity;
mod follower;
mod job_list;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use dashmap::DashSet;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;

pub(super) use self::follower::FollowerWork;
use self::job_list::{JobList, JobListCache};
pub use self::job_list::{JobOverview, pause_between_polls};
use super::scope::HostScope;
use crate::fleet::job::{JobManager, JobSelection};
use crate::fleet::{FleetEvent, FleetReport, ReportEntry};
use crate::inventory::HostName;
use crate::journal::{JournalTurn, TaskPlacement, TurnScope};
use crate::protocol::{Fault, JobId, RecordId, RequestId, Status};

/// How often a wait reads the journal. It polls because other processes write the journal too.
const WAIT_POLL_PERIOD: Duration = Duration::from_millis(100);

/// Receives the `Started` and `Progress` events of every turn that is followed. It must not block.
pub type EventSink = Box<dyn Fn(&TurnKey, FleetEvent) + Send + Sync>;

/// A job id, a task's position and a request id. All tries of one prompt have the same key.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct TurnKey(pub JobId, pub u32, pub RequestId);

pub struct JobMonitor {
    jobs: JobManager,
    scope: Arc<HostScope>,
    sink: Option<EventSink>,
    tracker: TaskTracker,
    /// The number of followers of each task, by job id and position.
    follower_counts: Mutex<HashMap<(JobId, u32), usize>>,
    /// The turns that this server has sent, and so kept within their hosts' settings.
    confined_turns: Arc<DashSet<RecordId>>,
    job_list: Mutex<JobList>,
    job_list_cache: tokio::sync::Mutex<JobListCache>,
}

/// The state of a job at the end of a call.
pub struct JobState {
    /// Each entry is the task's current turn, or the reason that the task refused a reply.
    pub report: FleetReport,
    pub selection: JobSelection,
    /// Set by a start whose code Codex may be unable to edit. See `JobSpec::may_be_read_only`.
    pub may_be_read_only: bool,
}

impl JobMonitor {
    pub(super) fn new(jobs: JobManager, scope: Arc<HostScope>, sink: Option<EventSink>) -> Self {
        let (tracker, follower_counts, confined_turns, job_list, job_list_cache) =
            Default::default();
        Self {
            jobs,
            scope,
            sink,
            tracker,
            follower_counts,
            confined_turns,
            job_list,
            job_list_cache,
        }
    }

    /// Reads from the journal the part of a job that is on the server's hosts.
    pub async fn open(&self, job: &str) -> Result<JobSelection, Fault> {
        let mut selection = self.jobs.open(job).await?;
        self.scope.confine(&mut selection)?;
        Ok(selection)
    }

    /// Updates the selection, and follows its unfinished turns from now on. Connects only for turns
    /// that have no follower yet.
    pub async fn follow(self: &Arc<Self>, selection: &mut JobSelection) -> Result<(), Fault> {
        let mut followed = selection.clone();
        followed.turns.retain(|turn| !turn.has_ended());
        if followed.is_followed_as_a_whole() {
            // The turns that have ended tell the scheduler which hosts are fast, and which fail.
            followed = self.open(&selection.job.id).await?;
        }
        self.start_follower(FollowerWork::Run(followed)).first_status().await;
        self.reload(selection).await
    }

    /// Updates the selection from the journal. A task that one host has given up or could not start
    /// counts as queued while its follower looks for another.
    async fn reload(&self, selection: &mut JobSelection) -> Result<(), Fault> {
        // Read the followers first, since each journals its task's end before it leaves.
        let followed = self.followed_positions(selection);
        self.jobs.reload(selection).await?;
        for turn in &mut selection.turns {
            if turn.plan.placement != TaskPlacement::Pinned
                && turn.outcome.never_started()
                && followed.contains(&turn.position)
            {
                turn.outcome = Status::Queued.into();
            }
        }
        Ok(())
    }

    fn followed_positions(&self, selection: &JobSelection) -> HashSet<u32> {
        let counts = self.follower_counts.lock().unwrap();
        let positions = selection.turns.iter().map(|turn| turn.position);
        positions.filter(|at| counts.contains_key(&(selection.job.id.clone(), *at))).collect()
    }

    pub(super) fn has_confined(&self, turn: &JournalTurn) -> bool {
        self.confined_turns.contains(&turn.plan.spec.id)
    }

    /// The selection's state, in which each attempt of a contest that `--first` has decided says
    /// whether it has won.
    pub async fn state(&self, selection: JobSelection) -> Result<JobState, Fault> {
        let mut kept = selection.clone();
        let winners = self.jobs.keep_known_winners(&mut kept).await?;
        let kept: HashSet<_> = kept.turns.iter().map(|turn| turn.position).collect();
        let mut state = JobState::from(selection);
        for (turn, entry) in state.selection.turns.iter().zip(&mut state.report.entries) {
            let has_won = winners.contains(&turn.position);
            if has_won || !kept.contains(&turn.position) {
                Arc::make_mut(entry).outcome.result.get_or_insert_default().won = Some(has_won);
            }
        }
        Ok(state)
    }

    /// Like [`Self::follow`], without waiting for any status.
    pub fn follow_in_background(self: &Arc<Self>, selection: JobSelection) {
        self.start_follower(FollowerWork::Run(selection));
    }

    /// Follows the turns, and waits until none is queued or running, until one more needs input, or
    /// for `limit`. Returns whether it has waited that long.
    pub async fn wait(
        self: &Arc<Self>,
        selection: &mut JobSelection,
        limit: Duration,
    ) -> Result<bool, Fault> {
        let deadline = Instant::now() + limit;
        let needs_input = |turn: &&JournalTurn| turn.outcome.status == Status::NeedsInput;
        let known: HashSet<_> =
            selection.turns.iter().filter(needs_input).map(|turn| turn.position).collect();
        tokio::time::timeout_at(deadline, self.follow(selection)).await.unwrap_or(Ok(()))?;
        let is_busy =
            |turn: &JournalTurn| matches!(turn.outcome.status, Status::Queued | Status::Running);
        let mut last_read = None;
        loop {
            let began = Instant::now();
            let sources = (self.jobs.journal.revision().await?, self.followed_positions(selection));
            if last_read.as_ref() != Some(&sources) {
                last_read = Some(sources);
                self.reload(selection).await?;
            }
            let mut asking = selection.turns.iter().filter(needs_input);
            let has_news = asking.any(|turn| !known.contains(&turn.position))
                || !selection.turns.iter().any(is_busy);
            if has_news || Instant::now() >= deadline {
                return self.scope.confine(selection).map(|_| !has_news);
            }
            let _ = tokio::time::timeout_at(deadline, pause_between_polls(began, WAIT_POLL_PERIOD))
                .await;
        }
    }

    /// Records that a front end has shown the finished turns. Until then, `job prune` keeps them.
    pub async fn mark_shown(&self, selection: &JobSelection, turns: TurnScope) {
        let ended = selection.turns.iter().filter(|turn| turn.has_ended());
        let ended: Vec<_> = ended.map(|turn| turn.position).collect();
        if !ended.is_empty() {
            // If this fails, the job is only kept for longer.
            let _ = self.jobs.journal.mark_shown(&selection.job.id, &ended, turns).await;
        }
    }

    /// Stops the turns that the server supervises, and journals their outcomes. Runners continue.
    pub async fn shutdown(&self) {
        self.jobs.fleet.cancel.cancel();
        self.tracker.close();
        self.tracker.wait().await;
    }

    /// Starts the work and waits briefly for its first statuses. Also returns the positions of the
    /// tasks whose hosts have not answered yet.
    pub(super) async fn run(
        self: &Arc<Self>,
        mut work: FollowerWork,
    ) -> Result<(JobState, HashSet<u32>), Fault> {
        let mut selection = work.selection_mut().clone();
        let mut statuses = self.start_follower(work).first_status().await;
        self.reload(&mut selection).await?;
        let mut state = self.state(selection).await?;
        for (turn, entry) in state.selection.turns.iter().zip(&mut state.report.entries) {
            if let Some(final_entry) = statuses.ended.remove(&turn.position) {
                let won = entry.result().and_then(|result| result.won);
                *entry = final_entry;
                if won.is_some() {
                    Arc::make_mut(entry).outcome.result.get_or_insert_default().won = won;
                }
            }
        }
        Ok((state, statuses.unheard))
    }
}

impl From<JobSelection> for JobState {
    fn from(selection: JobSelection) -> Self {
        let entries = selection.turns.iter().map(entry_with_approval).map(Arc::new).collect();
        let report = FleetReport { job: Some(selection.job.id.clone()), entries };
        Self { report, selection, may_be_read_only: false }
    }
}

impl JobState {
    /// Both must be final, since a refused reply is a failed entry whose turn is still running.
    pub fn is_done(&self) -> bool {
        self.selection.turns.iter().all(|turn| turn.has_ended())
            && self.report.entries.iter().all(|entry| entry.outcome.status.is_final())
    }

    /// The hosts with a live turn that would end with the process that started it, because the host
    /// has no runners or has not been reached yet.
    pub fn hosts_without_runner(&self) -> Vec<&HostName> {
        let turns = self.selection.turns.iter().filter(|turn| turn.needs_controller());
        let names: HashSet<_> = turns.map(|turn| &turn.plan.host).collect();
        let hosts = self.selection.hosts.iter().map(|host| &host.name);
        hosts.filter(|name| names.contains(name)).collect()
    }
}

impl TurnKey {
    pub fn of(job: &JobId, turn: &JournalTurn) -> Self {
        Self(job.to_owned(), turn.position, turn.plan.request_id.clone())
    }
}

/// The turn's entry, including a waiting approval that no command has shown to a person yet.
pub fn entry_with_approval(turn: &JournalTurn) -> ReportEntry {
    let mut entry = ReportEntry::of(turn);
    if turn.outcome.status == Status::NeedsInput
        && let mut result = turn.result()
        && let Some(approval) = result.unshown_approval.take()
    {
        result.approval = Some(approval);
        entry.outcome = entry.outcome.with_result(result);
    }
    entry
}
