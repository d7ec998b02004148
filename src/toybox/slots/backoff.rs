//! Stores a [`HostBackoff`] in a file, so that runners can share it when no controller is attached.

use std::fs::{DirEntry, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;

use crate::protocol::{Fault, FaultCode, JobId, Outcome, digest, hint, rpc};
use crate::turn::HostBackoff;

/// After so many turns in a row with no model response, suspect the host rather than the prompts.
const UNANSWERED_LIMIT: u32 = 3;

/// How often a waiting turn asks again. Another turn's success can end a pause early, but not a limit.
const PAUSE_POLL: Duration = Duration::from_millis(500);
const LIMIT_POLL: Duration = Duration::from_secs(30);

pub(super) struct SharedBackoff {
    path: PathBuf,
}

/// A turn must wait before it asks again. `reason` is set if the wait is for a plan's limit.
pub(super) struct BackoffDelay {
    pub ask_again_in: Duration,
    pub reason: Option<String>,
}

impl SharedBackoff {
    /// The back-off of one command's turns on a host. The next starts anew: the cause may be fixed.
    pub fn of_batch(folder: &Path, job: &JobId, batch: &str) -> Self {
        Self { path: folder.join(format!("{}{}", job_prefix(job), digest(&[batch]))) }
    }

    pub fn of_deferred_turns(folder: &Path) -> Self {
        Self { path: folder.join("backoff-deferred") }
    }

    pub fn forget_job(folder: &Path, job: &JobId) {
        let prefix = job_prefix(job);
        let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
        let is_of_job = |entry: &DirEntry| entry.file_name().to_string_lossy().starts_with(&prefix);
        entries.filter(is_of_job).for_each(|entry| drop(std::fs::remove_file(entry.path())));
    }

    /// Why the waiting turns of a batch must not start at all.
    pub fn refusal(&self) -> Option<Fault> {
        self.edit(false, |backoff| {
            let failures = backoff.unanswered_turns();
            backoff.refusal().or_else(|| {
                let message = format!("not started, since {failures} turns in a row failed on this host with no response from the model");
                let hint = hint![JobRetry, " starts it again, on another host if it can"];
                (failures >= UNANSWERED_LIMIT).then(|| Fault::new(FaultCode::NotStarted, message).hint(hint))
            })
        })?
    }

    pub fn account_failure_since(&self, time: Timestamp) -> Option<Fault> {
        self.edit(false, |backoff| backoff.account_failure_since(time))?
    }

    pub fn admit(&self) -> Result<(), BackoffDelay> {
        let now = Timestamp::now();
        let admit = |backoff: &mut HostBackoff| {
            backoff.admit(now).map_err(|_| match backoff.limit_beyond(now) {
                None => BackoffDelay { ask_again_in: PAUSE_POLL, reason: None },
                Some((reset, reason)) => {
                    let left = now.duration_until(reset).unsigned_abs();
                    BackoffDelay { ask_again_in: left.min(LIMIT_POLL), reason: Some(reason) }
                }
            })
        };
        self.edit(false, admit).unwrap_or(Ok(()))
    }

    /// A turn that was never sent has cost nothing, so it counts only if it found the plan's limit used up.
    pub fn record_outcome(&self, outcome: &Outcome, started_at: Timestamp) {
        if !outcome.is_unsent() || outcome.code() == Some(FaultCode::RateLimited) {
            self.edit(outcome.error.is_some(), |backoff| {
                backoff.record_outcome(outcome, started_at, Timestamp::now())
            });
        }
    }

    /// Ends the back-off, since a turn that started at this time has succeeded.
    pub fn lift_if_older(&self, started_at: Timestamp) {
        self.edit(false, |backoff| backoff.lift_if_older(started_at));
    }

    /// Changes the stored back-off under a lock. `None`, holding no turn back, if it is unreadable.
    fn edit<T>(&self, create: bool, change: impl FnOnce(&mut HostBackoff) -> T) -> Option<T> {
        let file = File::options().read(true).write(true).create(create).open(&self.path).ok()?;
        file.lock().ok()?;
        let before = io::read_to_string(&file).ok()?;
        let mut backoff = serde_json::from_str(&before).unwrap_or_default();
        let answer = change(&mut backoff);
        let after = rpc::line(&backoff);
        if after != before.as_bytes() {
            let _ = file.write_all_at(&after, 0).and_then(|()| file.set_len(after.len() as u64));
        }
        Some(answer)
    }
}

fn job_prefix(job: &JobId) -> String {
    format!("backoff-{}-", digest(&[job]))
}
