//! Handles sshd's MaxStartups: limits the handshakes in progress, and retries when a server drops a
//! connection before it has sent its version.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use dashmap::DashMap;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::config::{HopOptions, HopProxy};
use super::failure::{ConnectFailure, ConnectResult};
use super::timer::ConnectTimer;

/// Under the 10 unfinished logins at which a default sshd starts dropping connections.
const HANDSHAKES_PER_ENDPOINT: usize = 8;
/// Many addresses can lead to one sshd, so the retries of all hosts share this one limit.
const RETRIES_AT_ONCE: usize = 3;
/// A retry that takes longer than this stops counting toward that limit.
const RETRY_PERMIT_LIFETIME: Duration = Duration::from_secs(2);
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(25))
    .with_max_delay(Duration::from_millis(500))
    .with_max_times(6)
    .with_jitter();

type SshEndpoint = (Option<HopProxy>, String, u16);

pub struct HandshakeLimiter {
    endpoints: DashMap<SshEndpoint, Arc<Semaphore>>,
    retry_permits: Semaphore,
    /// How many hosts have finished connecting without being dropped.
    finished: AtomicUsize,
}

impl Default for HandshakeLimiter {
    fn default() -> Self {
        let retry_permits = Semaphore::new(RETRIES_AT_ONCE);
        Self { endpoints: DashMap::new(), retry_permits, finished: AtomicUsize::new(0) }
    }
}

impl HandshakeLimiter {
    /// Waits for a permit to have one unfinished login at the host's address and port.
    pub async fn slot(&self, options: &HopOptions, timer: &ConnectTimer) -> OwnedSemaphorePermit {
        let endpoint = (options.proxy.clone(), options.hostname.clone(), options.port);
        let new = || Arc::new(Semaphore::new(HANDSHAKES_PER_ENDPOINT));
        let slots = self.endpoints.entry(endpoint).or_insert_with(new).clone();
        timer.paused(slots.acquire_owned()).await.expect("it is never closed")
    }

    /// Repeats `attempt` while it ends in [`ConnectFailure::Dropped`].
    pub async fn retry_dropped<T, F: Future<Output = ConnectResult<T>>>(
        &self,
        options: &HopOptions,
        timer: &ConnectTimer,
        attempt: impl Fn() -> F,
    ) -> ConnectResult<T> {
        let mut delays = BACKOFF.build();
        let mut finished = self.finished.load(Ordering::Relaxed);
        let mut retry_permit = None;
        loop {
            let release_permit = async {
                tokio::time::sleep(RETRY_PERMIT_LIFETIME).await;
                drop(retry_permit);
                pending().await
            };
            let result = tokio::select! {
                result = attempt() => result,
                never = release_permit => never,
            };
            let Err(ConnectFailure::Dropped(fault)) = result else {
                if !matches!(result, Err(ConnectFailure::Final(_))) {
                    self.finished.fetch_add(1, Ordering::Relaxed);
                }
                return result;
            };
            // If other hosts are connecting, the server is probably only busy, so start over.
            let finished_now = self.finished.load(Ordering::Relaxed);
            if std::mem::replace(&mut finished, finished_now) != finished_now {
                delays = BACKOFF.build();
            }
            let Some(delay) = delays.next() else { return Err(fault.into()) };
            tracing::debug!(host = %options, ?delay, "trying again: {fault}");
            timer.notices.clear();
            timer.set_retrying(fault);
            tokio::time::sleep(delay).await;
            retry_permit = Some(timer.paused(self.retry_permits.acquire()).await);
        }
    }
}
