//! The timer: one process for each workspace, `toybox wait`, that reads the schedule. It starts
//! each run when it is due, records the result, and exits when the schedule is empty.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::Stdio;
use std::time::{Duration, Instant, SystemTime};

use jiff::Timestamp;

use super::LocalQueue;
use super::attempt::RunStage;
use super::schedule::{RunSchedule, ScheduledRun};
use crate::protocol::{Fault, FaultCode};
use crate::session::HostConnection;
use crate::toybox::ToyboxConfig;
use crate::turn;
use crate::workspace::{self, PruneMode, TaskAddress};

/// How often the clock is read. One long sleep would not notice a suspend or a change of time.
const TICK: Duration = Duration::from_millis(200);

/// How often runs that are not due are checked against the queue, which others can change.
const RECHECK_INTERVAL: Duration = Duration::from_secs(30);

/// How long to wait before retrying a run that could not advance, as on a full disk.
const RETRY_DELAY: Duration = Duration::from_secs(2);

/// The active timer holds this file's lock. The file contains the pid of the newest timer.
const LOCK_FILE: &str = "waiter";

struct TimerEntry {
    due: Timestamp,
    slots: usize,
    is_running: bool,
    retry_at: Instant,
}

struct QueueTimer {
    config: ToyboxConfig,
    schedule: RunSchedule,
    entries: HashMap<String, TimerEntry>,
}

/// Runs the workspace's timer. An older one exits, so turns get the newest environment and program.
pub async fn wait(config: ToyboxConfig) -> Result<(), Fault> {
    // This fails only if we already lead a process group, which is detached enough.
    let _ = rustix::process::setsid();
    let schedule = RunSchedule::new(&config.home, config.workspace());
    let lock_file = schedule.file(LOCK_FILE)?;
    let own = std::process::id().to_be_bytes();
    let has_asked = lock_file.write_all_at(&own, 0).is_ok();
    let is_replaced = || {
        let mut newest = own;
        has_asked && lock_file.read_exact_at(&mut newest, 0).is_ok() && newest != own
    };
    let mut timer = QueueTimer { config, schedule, entries: HashMap::new() };
    // A run scheduled while we hold the lock starts no timer, so check again after each unlock.
    while !is_replaced() && !timer.schedule.runs.names()?.is_empty() {
        if lock_file.try_lock().is_err() {
            tokio::time::sleep(TICK / 8).await;
            continue;
        }
        timer.serve(is_replaced).await?;
        lock_file.unlock().map_err(|error| Fault::storage(&timer.schedule.runs.0, error))?;
    }
    Ok(())
}

/// How many intents, in any workspace, wait for this machine to start them or to record their results.
pub fn waiting_intents(config: &ToyboxConfig) -> Result<usize, Fault> {
    let mut count = 0;
    for schedule in RunSchedule::all(&config.home)? {
        let _lock = schedule.lock()?;
        for name in schedule.runs.names()? {
            let Some(scheduled) = schedule.get(&name)? else { continue };
            let stage =
                LocalQueue::of_scheduled_run(config, &scheduled).record_if_ended(&scheduled);
            count += usize::from(matches!(stage, Ok(RunStage::Waiting) | Err(_)));
        }
    }
    Ok(count)
}

/// Starts a timer if there are scheduled runs and no timer.
pub fn wake(config: &ToyboxConfig) -> Result<(), Fault> {
    let schedule = RunSchedule::new(&config.home, config.workspace());
    let is_free = |lock: File| lock.try_lock_shared().is_ok() && lock.unlock().is_ok();
    let has_no_timer = schedule.runs.0.exists() && is_free(schedule.file(LOCK_FILE)?);
    if has_no_timer && !schedule.runs.names()?.is_empty() { spawn(config) } else { Ok(()) }
}

pub(super) fn spawn(config: &ToyboxConfig) -> Result<(), Fault> {
    config.spawn(&["wait", "--cwd", config.workspace()], Stdio::null(), Stdio::null())
}

impl QueueTimer {
    async fn serve(&mut self, is_replaced: impl Fn() -> bool) -> Result<(), Fault> {
        let mut rechecked_at = None::<Instant>;
        let mut listed_mtime = None;
        while !is_replaced() {
            let is_recheck = rechecked_at.is_none_or(|at| at.elapsed() > RECHECK_INTERVAL);
            let mtime =
                self.schedule.runs.0.metadata().and_then(|metadata| metadata.modified()).ok();
            if is_recheck || listed_mtime.is_none() || mtime != listed_mtime {
                // Trust only an old mtime: a second change in the same tick would not alter it.
                listed_mtime =
                    mtime.filter(|at: &SystemTime| at.elapsed().is_ok_and(|age| age > RETRY_DELAY));
                self.list(is_recheck).await?;
            }
            if is_recheck {
                rechecked_at = Some(Instant::now());
            }
            self.advance().await;
            if self.entries.is_empty() {
                break;
            }
            tokio::time::sleep(TICK).await;
        }
        Ok(())
    }

    async fn list(&mut self, is_recheck: bool) -> Result<(), Fault> {
        let mut known = std::mem::take(&mut self.entries);
        for name in self.schedule.runs.names()? {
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
            .map(|(name, entry)| (!entry.is_running, entry.due, name.clone(), entry.slots))
            .collect();
        ready.sort_unstable();
        let mut running = 0;
        for (is_waiting, _, name, slots) in ready {
            if !is_waiting || running < slots {
                self.step(name.clone(), is_waiting).await;
                running +=
                    usize::from(self.entries.get(&name).is_some_and(|entry| entry.is_running));
            }
        }
    }

    /// Records the run's result or, if `may_start`, starts the run. Then updates its entry.
    async fn step(&mut self, name: String, may_start: bool) {
        let retry_at = Instant::now();
        let mut entry = TimerEntry { due: Timestamp::MAX, slots: 1, is_running: false, retry_at };
        let mut step = || {
            let _lock = self.schedule.lock()?;
            let Some(scheduled) = self.schedule.get(&name)? else { return Ok(None) };
            entry.due = scheduled.due;
            entry.slots = scheduled.limits.slots.max(1);
            let queue = LocalQueue::of_scheduled_run(&self.config, &scheduled);
            let stage = match queue.record_if_ended(&scheduled)? {
                RunStage::Waiting if may_start => queue.start(&scheduled).inspect_err(|fault| {
                    if scheduled.start_failure.as_ref() != Some(fault) {
                        let start_failure = Some(fault.clone());
                        let _ =
                            self.schedule.put(&ScheduledRun { start_failure, ..scheduled.clone() });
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
                return clean_up(&scheduled, code).await;
            }
            Ok(Some((_, RunStage::Running))) => entry.is_running = true,
            Ok(Some((_, RunStage::Waiting))) if !may_start => {}
            Ok(Some((_, RunStage::Waiting))) | Err(_) => entry.retry_at += RETRY_DELAY,
        }
        self.entries.insert(name, entry);
    }
}

/// Removes what a turn has left: its snapshots, and its processes if its runner died.
pub(super) async fn clean_up(scheduled: &ScheduledRun, code: Option<FaultCode>) {
    let connection = HostConnection::on_this_machine(scheduled.launch.clone());
    let id = scheduled.attempt();
    if code == Some(FaultCode::RunnerLost) {
        let _ = turn::kill_processes(&connection, &id.as_str().into()).await;
    }
    let address = TaskAddress { connection: &connection, checkout_id: &id.into(), folder: None };
    if let Ok(permit) = Box::pin(workspace::check_prune(address, PruneMode::Forced)).await {
        let _ = Box::pin(permit.remove()).await;
    }
}
