//! Limits how many runners work at once in a workspace, and holds them back after the provider
//! refuses a turn. A slot is a lock on a file, so the slot of a runner that dies is freed.

mod backoff;

use std::fs::{DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;

use self::backoff::{BackoffDelay, SharedBackoff};
use super::AccountHome;
use crate::protocol::runner::{RunnerStart, TurnOrigin};
use crate::protocol::{Fault, FaultCode, Outcome, Status, digest, hint};
use crate::turn::RecordMarker;

/// The slots of one workspace on one machine, as one turn sees them.
pub(super) struct WorkspaceSlots {
    folder: PathBuf,
    count: usize,
    origin: Option<TurnOrigin>,
    is_deferred: bool,
}

impl WorkspaceSlots {
    pub fn new(home: &AccountHome, marker: &RecordMarker, start: &RunnerStart) -> Self {
        let workspace = marker.launch.cwd.as_deref().unwrap_or_default();
        let mut key = vec![&*marker.machine, workspace];
        // Questions have slots of their own, or one would wait for the very task that it is about.
        key.extend(
            matches!(start.spec.thread, crate::protocol::ThreadSpec::Fork { .. })
                .then_some("questions"),
        );
        Self {
            folder: home.state("slots").join(digest(&key)),
            count: start.slots.max(1),
            origin: start.origin.clone(),
            is_deferred: crate::protocol::deferred::is_deferred_run(&start.spec.id),
        }
    }

    /// Waits for a slot, which is held until the file is dropped. `explain` gets the reason for a long wait.
    pub async fn take(&self, mut explain: impl FnMut(&str)) -> Result<File, Fault> {
        loop {
            let slot =
                self.next_free().await.map_err(|error| Fault::storage(&self.folder, error))?;
            let Some(backoff) = self.batch_backoff() else { return Ok(slot) };
            backoff.refusal().map_or(Ok(()), Err)?;
            let Err(BackoffDelay { ask_again_in, reason }) = backoff.admit() else {
                return Ok(slot);
            };
            drop(slot);
            reason.inspect(|reason| explain(reason));
            tokio::time::sleep(ask_again_in).await;
        }
    }

    /// Whether a deferred turn may start. Ask before it has a runner: pending survives a reboot.
    ///
    /// Fails while a plan's limit is used up. It also fails if, since `requested_at`, the account has
    /// refused a deferred turn for a reason that waiting will not cure. A turn that the user asked
    /// for after that is tried, since the user may have mended the cause.
    pub fn admits_deferred_turn(&self, requested_at: Timestamp) -> Result<bool, Fault> {
        let backoff = SharedBackoff::of_deferred_turns(&self.folder);
        if let Some(cause) = backoff.account_failure_since(requested_at) {
            let message = format!("the intent waits, since an earlier one failed: {cause}");
            let others = " starts it, as does any turn that succeeds in this workspace";
            let hint = hint!["once the account works again, ", DeferredRunDue, others];
            return Err(Fault::new(cause.code, message).hint(hint));
        }
        let Err(delay) = backoff.admit() else { return Ok(true) };
        let Some(reason) = delay.reason else { return Ok(false) };
        let hint =
            "it starts by itself then, or as soon as another turn succeeds in this workspace";
        Err(Fault::new(FaultCode::RateLimited, format!("the intent waits: {reason}")).hint(hint))
    }

    pub fn record_outcome(&self, outcome: &Outcome, started_at: Timestamp) {
        let deferred = SharedBackoff::of_deferred_turns(&self.folder);
        if outcome.status == Status::Ok {
            deferred.lift_if_older(started_at);
        } else if self.is_deferred {
            deferred.record_outcome(outcome, started_at);
        }
        self.batch_backoff().inspect(|backoff| backoff.record_outcome(outcome, started_at));
    }

    pub fn forget_job(&self) {
        self.origin.as_ref().inspect(|origin| SharedBackoff::forget_job(&self.folder, &origin.job));
    }

    fn batch_backoff(&self) -> Option<SharedBackoff> {
        let origin = self.origin.as_ref()?;
        Some(SharedBackoff::of_batch(&self.folder, &origin.job, origin.batch.as_ref()?))
    }

    /// Only the runner that has locked the file `line` polls for a slot. Others sleep on it.
    async fn next_free(&self) -> io::Result<File> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        let queue = File::create(self.folder.join("line"))?;
        let _queue_lock =
            tokio::task::spawn_blocking(move || queue.lock().map(|()| queue)).await??;
        loop {
            for number in 0..self.count {
                let slot = File::create(self.folder.join(number.to_string()))?;
                match slot.try_lock() {
                    Ok(()) => return Ok(slot),
                    Err(TryLockError::WouldBlock) => {}
                    Err(TryLockError::Error(error)) => return Err(error),
                }
            }
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
    }
}
