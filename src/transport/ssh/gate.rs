//! Shares one result among connection attempts that must end the same way, such as the logins of
//! many workspaces on one sshd. The first attempt runs alone. If it succeeds, the others then run
//! together. If it fails, they get its failure without connecting.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant};

use dashmap::DashMap;
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::config::HopOptions;
use super::failure::ConnectResult;
use super::file_cache::FileStamp;
use super::timer::ConnectTimer;

/// How long a success or a refusal is reused. It equals sshd's highest penalty for a refusal, so a
/// caller that keeps trying cannot make the penalty grow.
const RESULT_LIFETIME: Duration = Duration::from_secs(10);

/// Equal for attempts that must end the same way.
#[derive(Hash)]
pub enum AttemptKind {
    Login(HopOptions),
    Scan(HopOptions),
    /// The login of an `ssh` in a ProxyCommand, identified by its words without the destination.
    ProxyLogin(Vec<String>),
    /// The first handshake with any address of one sshd, which shows whether it needs `ssh`.
    FirstHandshake(String),
}

#[derive(Default)]
pub struct AttemptGate {
    /// Keyed by the hash of the kind, because a kind takes kilobytes for each host.
    slots: DashMap<u64, AttemptSlot>,
    hasher: RandomState,
}

type AttemptSlot = Arc<Mutex<Option<LastAttempt>>>;

struct LastAttempt {
    result: ConnectResult<()>,
    ended: Instant,
    /// The state of the key files and known_hosts files. If they change, we try again at once.
    files: Vec<Option<FileStamp>>,
}

/// Permission to make an attempt. If it is dropped after its timer ran out, it reports the timeout.
pub struct AttemptPermit<'a> {
    /// Whether an equal attempt has just worked.
    pub follows_success: bool,
    slot: AttemptSlot,
    /// Held only by the first attempt, which runs alone.
    lock: Option<OwnedMutexGuard<Option<LastAttempt>>>,
    files: Vec<Option<FileStamp>>,
    /// `None` if a timeout of this attempt says nothing about the other attempts.
    timer: Option<&'a ConnectTimer>,
}

impl AttemptGate {
    pub async fn enter<'a>(
        &self,
        kind: AttemptKind,
        options: &HopOptions,
        timer: &'a ConnectTimer,
    ) -> ConnectResult<AttemptPermit<'a>> {
        let asked = Instant::now();
        let shares_timeout = matches!(kind, AttemptKind::Login(_) | AttemptKind::Scan(_));
        let slot = self.slots.entry(self.hasher.hash_one(kind)).or_default().clone();
        let lock = timer.paused(slot.clone().lock_owned()).await;
        let files: Vec<_> = options.files().map(|path| FileStamp::of(path).ok()).collect();
        let mut follows_success = false;
        if let Some(last) = &*lock {
            let is_recent = asked < last.ended + RESULT_LIFETIME && last.files == files;
            match &last.result {
                Ok(()) => follows_success = is_recent,
                Err(failure) if asked < last.ended || (is_recent && failure.is_refusal()) => {
                    tracing::debug!(host = %options, "an equal attempt has just failed");
                    return Err(failure.clone());
                }
                Err(_) => {}
            }
        }
        let lock = (!follows_success).then_some(lock);
        let timer = shares_timeout.then_some(timer);
        Ok(AttemptPermit { follows_success, slot, lock, files, timer })
    }
}

impl AttemptPermit<'_> {
    /// Runs `work`, and lets the other attempts start if it takes longer than `limit`. It may be
    /// slow for a reason of its own, such as a host that is down.
    pub async fn lead_for<T>(&mut self, limit: Duration, work: impl Future<Output = T>) -> T {
        let let_others_follow = || {
            if self.lock.is_some() {
                self.report(Ok(()));
            }
        };
        on_delay(limit, work, let_others_follow).await
    }

    pub fn report(&mut self, result: ConnectResult<()>) {
        // If another attempt holds the slot, its result will be the newer one.
        let lock = self.lock.take().or_else(|| self.slot.clone().try_lock_owned().ok());
        if let Some(mut lock) = lock {
            *lock = Some(LastAttempt { result, ended: Instant::now(), files: self.files.clone() });
        }
    }
}

impl Drop for AttemptPermit<'_> {
    fn drop(&mut self) {
        let timeout = self.timer.and_then(|timer| timer.timeout.get());
        if let Some(timeout) = timeout.filter(|_| self.lock.is_some()) {
            self.report(Err(timeout.clone().into()));
        }
    }
}

/// Runs `work` to its end, and calls `action` if `work` is still running after `delay`.
pub async fn on_delay<F: Future>(delay: Duration, work: F, action: impl FnOnce()) -> F::Output {
    let mut work = std::pin::pin!(work);
    if let Ok(output) = tokio::time::timeout(delay, &mut work).await {
        return output;
    }
    action();
    work.await
}
