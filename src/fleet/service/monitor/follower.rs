//! A follower is a background task that runs or follows some turns of one job until they end. It
//! sends their events to the monitor's sink, and their first statuses to whoever started it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, watch};

use super::{JobMonitor, TurnKey};
use crate::fleet::job::{FollowUntil, JobManager, JobSelection, PreparedReply, ServerPolicy};
use crate::fleet::{Fleet, FleetEvent, FleetLimits, ReportEntry, ResultAudience};
use crate::journal::JournalTurn;
use crate::protocol::JobId;

const FIRST_STATUS_TIMEOUT: Duration = Duration::from_secs(4);

pub(in crate::fleet::service) enum FollowerWork {
    Run(JobSelection),
    Reply(PreparedReply),
}

/// Dropping this handle does not stop the follower.
pub(super) struct JobFollower(watch::Receiver<TaskStatuses>);

/// What a follower has learned of its tasks, by their positions.
#[derive(Clone, Default)]
pub(super) struct TaskStatuses {
    pub unheard: HashSet<u32>,
    pub ended: HashMap<u32, Arc<ReportEntry>>,
}

struct FollowedTask {
    position: u32,
    /// `None` if the turn has ended, or if an earlier follower sends its events to the sink.
    sink_key: Option<TurnKey>,
}

impl FollowerWork {
    pub(super) fn selection_mut(&mut self) -> &mut JobSelection {
        let (Self::Run(selection) | Self::Reply(PreparedReply { selection, .. })) = self;
        selection
    }
}

impl JobFollower {
    /// Waits until every task has a status, or for [`FIRST_STATUS_TIMEOUT`].
    pub async fn first_status(mut self) -> TaskStatuses {
        let all_heard = async { self.0.wait_for(|tasks| tasks.unheard.is_empty()).await.map(drop) };
        let _ = tokio::time::timeout(FIRST_STATUS_TIMEOUT, all_heard).await;
        self.0.borrow().clone()
    }
}

impl JobMonitor {
    pub(super) fn start_follower(self: &Arc<Self>, mut work: FollowerWork) -> JobFollower {
        let tasks = self.register_tasks(&mut work);
        let unheard = tasks.iter().map(|task| task.position).collect();
        let (statuses, follower) = watch::channel(TaskStatuses { unheard, ended: HashMap::new() });
        if tasks.is_empty() {
            return JobFollower(follower);
        }
        let selection = work.selection_mut();
        tracing::debug!(job = %selection.job.id, tasks = tasks.len(), "following");
        let fleet = &self.jobs.fleet;
        let names = selection.hosts.iter().map(|host| &host.name);
        let leases = names.map(|name| (name.clone(), self.scope.lease(name, &fleet.cancel)));
        let (status_reads, heard_indexes) = mpsc::unbounded_channel();
        selection.server_policy = Some(Arc::new(ServerPolicy {
            host_cancellations: leases.collect(),
            status_reads,
            confined_turns: self.confined_turns.clone(),
        }));

        let (event_sender, events) = mpsc::channel(64);
        let fleet = Fleet {
            // Start on every host at once, as `turn run` does without `--wait`.
            limits: FleetLimits { parallel: usize::MAX, ..fleet.limits.clone() },
            // A follower runs while nobody is looking, so its results do not count as shown.
            audience: ResultAudience::Nobody,
            events: Some(event_sender),
            streaming: true,
            ..fleet.clone()
        };
        let jobs = JobManager { fleet, ..self.jobs.clone() };
        let job = selection.job.id.clone();
        self.tracker.spawn(self.clone().relay(job, tasks, events, heard_indexes, statuses));
        self.tracker.spawn(async move {
            match work {
                FollowerWork::Run(mut selection) => {
                    if selection.may_move_tasks_of_others() {
                        restore_own_settings(&jobs, &mut selection).await;
                    }
                    jobs.run(selection, FollowUntil::End).await
                }
                FollowerWork::Reply(reply) => jobs.run_reply(reply).await,
            }
        });
        JobFollower(follower)
    }

    /// Counts the work's tasks as followed. Removes from the work each task that has a follower
    /// already, unless there is a turn to start or a reply to send.
    fn register_tasks(&self, work: &mut FollowerWork) -> Vec<FollowedTask> {
        let is_reply = matches!(work, FollowerWork::Reply(_));
        let selection = work.selection_mut();
        let mut counts = self.follower_counts.lock().unwrap();
        let needs_follower = |turn: &JournalTurn| {
            let followers = counts.get(&(selection.job.id.clone(), turn.position));
            !turn.has_ended() && (followers.is_none() || selection.is_ours_to_send(turn))
        };
        let mut tasks = Vec::new();
        if !is_reply && !selection.turns.iter().any(needs_follower) {
            return tasks;
        }
        for turn in std::mem::take(&mut selection.turns) {
            let followers = counts.entry((selection.job.id.clone(), turn.position)).or_default();
            let is_new = selection.is_ours_to_send(&turn);
            if is_reply || is_new || *followers == 0 {
                let feeds_sink = is_new || (*followers == 0 && !turn.has_ended());
                let sink_key = feeds_sink.then(|| TurnKey::of(&selection.job.id, &turn));
                *followers += 1;
                tasks.push(FollowedTask { position: turn.position, sink_key });
                selection.turns.push(turn);
            }
        }
        tasks
    }

    async fn relay(
        self: Arc<Self>,
        job: JobId,
        tasks: Vec<FollowedTask>,
        mut events: mpsc::Receiver<FleetEvent>,
        mut heard_indexes: mpsc::UnboundedReceiver<usize>,
        statuses: watch::Sender<TaskStatuses>,
    ) {
        loop {
            let event = tokio::select! {
                Some(index) = heard_indexes.recv() => {
                    statuses.send_if_modified(|known| known.unheard.remove(&tasks[index].position));
                    continue;
                }
                event = events.recv() => event,
            };
            let Some(event) = event else { return };
            match event {
                FleetEvent::Finished { index, entry } => {
                    let position = tasks[index].position;
                    self.unregister_task((job.clone(), position));
                    statuses.send_modify(|known| {
                        known.unheard.remove(&position);
                        known.ended.insert(position, entry.typed());
                    });
                }
                FleetEvent::Started { index, .. } | FleetEvent::Progress { index, .. } => {
                    if let (Some(sink), Some(key)) = (&self.sink, &tasks[index].sink_key) {
                        sink(key, event);
                    }
                }
                _ => {}
            }
        }
    }

    fn unregister_task(&self, task: (JobId, u32)) {
        let mut counts = self.follower_counts.lock().unwrap();
        if let Some(followers) = counts.remove(&task).filter(|followers| *followers > 1) {
            counts.insert(task, followers - 1);
        }
    }
}

/// Gives the hosts the settings that the job began with, so that a task is the same wherever it moves.
async fn restore_own_settings(jobs: &JobManager, selection: &mut JobSelection) {
    // If the journal cannot be read, no task can move either.
    let Ok(mut stored) = jobs.open(&selection.job.id).await else { return };
    stored.keep_hosts(&selection.hosts.iter().map(|host| host.name.clone()).collect());
    selection.hosts = stored.hosts;
}
