//! The timer: one process for each workspace, `toybox wait`, that reads its store. It queues the
//! runs of schedules, starts each run when it is due, records the result, and exits when the store
//! is empty.

use std::collections::HashMap;
use std::fs::File;
use std::num::NonZeroU16;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant, SystemTime};

use jiff::Timestamp;
use tokio_util::task::TaskTracker;

use super::LocalQueue;
use super::attempt::RunStage;
use super::boot::TimerEnvironment;
use super::cursors::PruneScope;
use super::handle::{QueueHandle, clean_up};
use super::state::StateFolder;
use super::store::{ScheduledRun, TimerStore};
use crate::protocol::Fault;
use crate::protocol::deferred::{PruneParams, QueueMode};
use crate::toybox::ToyboxConfig;

/// How often the clock is read. One long sleep would not notice a suspend or a change of time.
const TICK: Duration = Duration::from_millis(200);

/// How often runs that are not due are checked against the queue, which others can change.
const RECHECK_INTERVAL: Duration = Duration::from_secs(30);

/// How long to wait before retrying a run that could not advance, as on a full disk.
const RETRY_DELAY: Duration = Duration::from_secs(2);

/// The least delay of a retry for each run in the store.
const RETRY_SPACING: Duration = Duration::from_millis(3);

/// How often the old runs of schedules are pruned, and after how many days a run is old.
const PRUNE_INTERVAL: Duration = Duration::from_hours(1);
const DAYS_KEPT: NonZeroU16 = NonZeroU16::new(7).unwrap();

/// The active timer holds this file's lock. The file contains the pid of the newest timer.
const LOCK_FILE: &str = "waiter";

struct TimerEntry {
    due: Timestamp,
    /// Each kind of target has its own slots, since a script may wait for intents that it queues.
    kind: String,
    slots: usize,
    schedule: Option<String>,
    is_running: bool,
    retry_at: Instant,
}

struct QueueTimer {
    config: ToyboxConfig,
    store: TimerStore,
    entries: HashMap<String, TimerEntry>,
    /// The next time of each schedule.
    schedules: HashMap<String, Timestamp>,
    prunes: TaskTracker,
}

/// Tells from a folder's mtime whether it must be listed again.
#[derive(Default)]
struct FolderWatch(Option<SystemTime>);

/// What this machine's timers still have to do, in all workspaces.
#[derive(Default)]
pub struct WaitingWork {
    /// The intents that wait to be started, or to have their results recorded.
    pub intents: usize,
    pub schedules: usize,
}

/// Runs the workspace's timer. An older one exits, so turns get the newest environment and program.
pub async fn wait(config: ToyboxConfig, environment: TimerEnvironment) -> Result<(), Fault> {
    // This fails only if we already lead a process group, which is detached enough.
    let _ = rustix::process::setsid();
    let store = TimerStore::new(&config.home, config.workspace());
    let lock_file = store.file(LOCK_FILE)?;
    let own = std::process::id().to_be_bytes();
    let has_asked = lock_file.write_all_at(&own, 0).is_ok();
    let is_replaced = || {
        let mut newest = own;
        has_asked && lock_file.read_exact_at(&mut newest, 0).is_ok() && newest != own
    };
    // On a full disk the timer must still run. A service then uses what an earlier timer stored.
    let _ = store.record_environment(&environment);
    let mut timer = QueueTimer {
        config,
        store,
        entries: HashMap::new(),
        schedules: HashMap::new(),
        prunes: TaskTracker::new(),
    };
    // A run scheduled while we hold the lock starts no timer, so check again after each unlock.
    while !is_replaced() && timer.store.has_work()? {
        if lock_file.try_lock().is_err() {
            tokio::time::sleep(TICK / 8).await;
            continue;
        }
        timer.serve(is_replaced).await?;
        lock_file.unlock().map_err(|error| Fault::storage(&timer.store.runs.0, error))?;
    }
    // A prune removes the intents first, so no later one would find the worktrees that this one left.
    timer.prunes.close();
    timer.prunes.wait().await;
    Ok(())
}

pub fn waiting_work(config: &ToyboxConfig) -> Result<WaitingWork, Fault> {
    let mut work = WaitingWork::default();
    for store in TimerStore::all(&config.home)? {
        let _lock = store.lock()?;
        // No command can reach the schedules of a workspace that is gone.
        if store.launch()?.and_then(|launch| launch.cwd).is_some_and(|cwd| Path::new(&cwd).is_dir())
        {
            work.schedules += store.schedules.names()?.len();
        }
        for name in store.runs.names()? {
            let Some(scheduled) = store.get(&name)? else { continue };
            let stage =
                LocalQueue::of_scheduled_run(config, &scheduled).record_if_ended(&scheduled);
            work.intents += usize::from(matches!(stage, Ok(RunStage::Waiting) | Err(_)));
        }
    }
    Ok(work)
}

/// Starts a timer if there is work and no timer.
pub fn wake(config: &ToyboxConfig) -> Result<(), Fault> {
    let store = TimerStore::new(&config.home, config.workspace());
    let is_free = |lock: File| lock.try_lock_shared().is_ok() && lock.unlock().is_ok();
    let is_used = store.runs.0.exists() || store.schedules.0.exists();
    let has_no_timer = is_used && is_free(store.file(LOCK_FILE)?);
    if has_no_timer && store.has_work()? { spawn(config) } else { Ok(()) }
}

pub(super) fn spawn(config: &ToyboxConfig) -> Result<(), Fault> {
    config.spawn(&["wait", "--cwd", config.workspace()], Stdio::null(), Stdio::null())
}

impl FolderWatch {
    fn has_changed(&mut self, folder: &StateFolder) -> bool {
        let mtime = folder.0.metadata().and_then(|metadata| metadata.modified()).ok();
        // Trust only an old mtime: a second change in the same tick would not alter it.
        let trusted = mtime.filter(|at| at.elapsed().is_ok_and(|age| age > RETRY_DELAY));
        std::mem::replace(&mut self.0, trusted) != mtime
    }
}

impl QueueTimer {
    async fn serve(&mut self, is_replaced: impl Fn() -> bool) -> Result<(), Fault> {
        let mut rechecked_at = None::<Instant>;
        let mut pruned_at = None::<Instant>;
        let mut runs = FolderWatch::default();
        let mut schedules = FolderWatch::default();
        while !is_replaced() {
            let is_recheck = is_time_again(&mut rechecked_at, RECHECK_INTERVAL);
            if schedules.has_changed(&self.store.schedules) || is_recheck {
                let names = self.store.schedules.names()?;
                self.schedules = names.into_iter().map(|name| (name, Timestamp::MIN)).collect();
            }
            self.advance_schedules(is_recheck);
            if runs.has_changed(&self.store.runs) || is_recheck {
                self.list(is_recheck).await?;
            }
            self.advance().await;
            if self.entries.is_empty() && self.schedules.is_empty() {
                break;
            } else if !self.schedules.is_empty() && is_time_again(&mut pruned_at, PRUNE_INTERVAL) {
                self.prunes.spawn(prune_old_runs(self.config.clone()));
            }
            tokio::time::sleep(TICK).await;
        }
        Ok(())
    }

    /// A schedule whose last run has not ended is looked at only in a recheck.
    fn advance_schedules(&mut self, is_recheck: bool) {
        let now = Timestamp::now();
        for (name, next) in self.schedules.iter_mut().filter(|(_, next)| **next <= now) {
            let is_own_run = |entry: &TimerEntry| entry.schedule.as_ref() == Some(name);
            if is_recheck || !self.entries.values().any(is_own_run) {
                let queue = LocalQueue::new(self.config.clone(), QueueMode::Local);
                *next = queue.advance_schedule(name).unwrap_or(now + RETRY_DELAY);
            }
        }
    }

    async fn list(&mut self, is_recheck: bool) -> Result<(), Fault> {
        let mut known = std::mem::take(&mut self.entries);
        for name in self.store.runs.names()? {
            match known.remove(&name).filter(|_| !is_recheck) {
                Some(entry) => drop(self.entries.insert(name, entry)),
                None => self.step(name, false).await,
            }
        }
        Ok(())
    }

    /// Checks the running turns, and starts due ones up to the number of slots. The others stay
    /// pending, so they cost no process and survive a reboot.
    async fn advance(&mut self) {
        let now = Timestamp::now();
        let clock = Instant::now();
        let mut ready: Vec<_> = (self.entries.iter())
            .filter(|(_, entry)| entry.retry_at <= clock && (entry.is_running || entry.due <= now))
            .map(|(name, entry)| {
                (!entry.is_running, entry.due, name.clone(), entry.kind.clone(), entry.slots)
            })
            .collect();
        ready.sort_unstable();
        let mut running = HashMap::<_, usize>::new();
        for (is_waiting, _, name, kind, slots) in ready {
            let running = running.entry(kind).or_default();
            if !is_waiting || *running < slots {
                self.step(name.clone(), is_waiting).await;
                *running +=
                    usize::from(self.entries.get(&name).is_some_and(|entry| entry.is_running));
            }
        }
    }

    /// Records the run's result or, if `may_start`, starts the run. Then updates its entry.
    async fn step(&mut self, name: String, may_start: bool) {
        let retry_at = Instant::now();
        let mut entry = TimerEntry {
            due: Timestamp::MAX,
            kind: String::new(),
            slots: 1,
            schedule: None,
            is_running: false,
            retry_at,
        };
        let mut step = || {
            let _lock = self.store.lock()?;
            let Some(scheduled) = self.store.get(&name)? else { return Ok(None) };
            entry.due = scheduled.due;
            entry.kind = scheduled.intent.kind().to_owned();
            entry.schedule.clone_from(&scheduled.schedule);
            entry.slots = scheduled.limits.slots.max(1);
            let queue = LocalQueue::of_scheduled_run(&self.config, &scheduled);
            let stage = match queue.record_if_ended(&scheduled)? {
                RunStage::Waiting if may_start => queue.start(&scheduled).inspect_err(|fault| {
                    if scheduled.start_failure.as_ref() != Some(fault) {
                        let start_failure = Some(fault.clone());
                        let _ =
                            self.store.put(&ScheduledRun { start_failure, ..scheduled.clone() });
                    }
                })?,
                stage => stage,
            };
            Ok::<_, Fault>(Some((scheduled, stage)))
        };
        self.entries.remove(&name);
        match step() {
            Ok(None | Some((_, RunStage::Dropped))) => return,
            Ok(Some((scheduled, RunStage::Ended(code)))) => {
                tracing::debug!(id = scheduled.intent.id, ?code, "the intent has ended");
                return clean_up(&self.config, &scheduled, code).await;
            }
            Ok(Some((_, RunStage::Running))) => entry.is_running = true,
            Ok(Some((_, RunStage::Waiting))) if !may_start => {}
            Ok(Some((_, RunStage::Waiting))) | Err(_) => {
                // A plan's limit can hold up every run, and trying them all must not take a whole core.
                entry.retry_at += RETRY_DELAY.max(RETRY_SPACING * self.entries.len() as u32);
            }
        }
        self.entries.insert(name, entry);
    }
}

/// Whether `interval` has passed since this last returned true.
fn is_time_again(last: &mut Option<Instant>, interval: Duration) -> bool {
    let is_time = last.is_none_or(|at| at.elapsed() > interval);
    if is_time {
        *last = Some(Instant::now());
    }
    is_time
}

/// Prunes as `deferred prune` does, so it keeps what is uncollected or nowhere else.
async fn prune_old_runs(config: ToyboxConfig) {
    for mode in [QueueMode::Local, QueueMode::Actions] {
        let params =
            PruneParams { older_than_days: DAYS_KEPT, dry_run: false, force: false, cursor: None };
        let handle = QueueHandle { config: config.clone(), mode };
        if let Err(fault) = handle.prune(params, PruneScope::RunsOfSchedules).await {
            tracing::warn!(%fault, "cannot prune the old runs of schedules");
        }
    }
}
