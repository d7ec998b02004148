//! Keeps this machine from being blocked by an sshd's PerSourcePenalties.
//!
//! Since OpenSSH 9.8, each connection that ends without a login adds seconds to a penalty for the
//! client's address, and the penalty runs down in real time. Once it passes 15 s, sshd drops every
//! connection from that address, including the user's own `ssh`. We keep the same count, with
//! sshd's default costs, and wait before any step whose failure would take the count too high.
//!
//! An sshd is identified by its host key and port, since it may have many names and addresses.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use dashmap::DashMap;
use jiff::Timestamp;
use russh::keys::HashAlg;
use russh::keys::ssh_key::public::KeyData;
use serde::{Deserialize, Serialize};
use tokio::sync::OwnedMutexGuard;

use super::config::HopOptions;
use super::failure::{ConnectFailure, ConnectResult};
use super::hop::NativeConnection;
use super::state_store::{SshdStateStore, StateEntry};
use super::timer::ConnectTimer;
use crate::protocol::{Fault, FaultCode};

/// The cost of a connection that tries no key or password.
pub const NO_LOGIN: Duration = Duration::from_secs(1);
pub const FAILED_LOGIN: Duration = Duration::from_secs(5);
/// The cost of a connection that sshd's RefuseConnection ends.
pub const REFUSED_CONNECTION: Duration = Duration::from_secs(10);
/// The highest penalty that we allow. It leaves room for the failures of other programs.
const PENALTY_LIMIT: Duration = Duration::from_secs(12);
/// After this many failures in a row, the same login is not tried at the sshd's other addresses.
const FAILURES_IN_A_ROW: usize = 3;
/// How long the result of a login is used to predict the next one.
const RESULT_LIFETIME: Duration = Duration::from_secs(30);
const FIRST_RELEASE_WITH_PENALTIES: (u32, u32) = (9, 8);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ClientKind {
    Native,
    SystemSsh,
}

pub struct SshdRegistry {
    state_store: Arc<SshdStateStore>,
    known: DashMap<String, Arc<KnownSshd>>,
}

/// One sshd, as reached from one source address.
pub struct KnownSshd {
    pub id: String,
    pub has_penalties: bool,
    /// Whether a handshake has confirmed `has_penalties`, which is otherwise an assumption.
    is_release_known: AtomicBool,
    state_store: Arc<SshdStateStore>,
    /// Held by a login that may fail, so that such logins fail one at a time.
    login_lock: Arc<tokio::sync::Mutex<()>>,
    /// Held from before connecting by a login whose credentials have just failed.
    connect_lock: Arc<tokio::sync::Mutex<()>>,
    /// Keyed by [`credentials_id`].
    streaks: Mutex<HashMap<String, FailureStreak>>,
}

struct FailureStreak {
    /// Zero after a success.
    failures: usize,
    ended: Instant,
}

/// A login in progress. Unless it [succeeded](Self::succeeded), dropping it records its cost.
pub struct PendingLogin {
    pub cost: Duration,
    server: Arc<KnownSshd>,
    credentials: String,
    login_lock: Option<OwnedMutexGuard<()>>,
}

#[derive(Default, Serialize, Deserialize)]
struct SourcePenalty {
    ends: Timestamp,
    #[serde(rename = "last_price")]
    last_cost: Duration,
}

impl StateEntry for SourcePenalty {
    const KIND: &str = "penalty";
}

impl SourcePenalty {
    fn left(&self, now: Timestamp) -> Duration {
        let left = Duration::try_from(now.duration_until(self.ends)).ok();
        // A longer penalty means that the system clock was set back.
        left.filter(|left| *left <= Duration::from_secs(60)).unwrap_or_default()
    }

    /// How long to wait until adding `cost` would stay within [`PENALTY_LIMIT`].
    fn wait_for(&self, cost: Duration, now: Timestamp) -> Duration {
        (self.left(now) + cost).saturating_sub(PENALTY_LIMIT)
    }

    fn add(&mut self, cost: Duration, now: Timestamp) {
        self.ends = now + self.left(now) + cost;
        self.last_cost = cost;
    }
}

impl SshdRegistry {
    pub fn new(state_store: Arc<SshdStateStore>) -> Self {
        Self { state_store, known: DashMap::new() }
    }

    pub fn at(&self, connection: &NativeConnection) -> Arc<KnownSshd> {
        let has_penalties =
            connection.release.is_some_and(|release| release >= FIRST_RELEASE_WITH_PENALTIES);
        let key = connection.host_key().public_key();
        let server = self.with_key(key.key_data(), &connection.options, has_penalties);
        server.is_release_known.store(true, Ordering::Relaxed);
        server
    }

    pub fn with_key(
        &self,
        key: &KeyData,
        options: &HopOptions,
        has_penalties: bool,
    ) -> Arc<KnownSshd> {
        let key = key.fingerprint(HashAlg::Sha256);
        let id = format!("{key} {} {} {has_penalties}", options.port, options.source());
        let new = || KnownSshd {
            id: id.clone(),
            has_penalties,
            is_release_known: AtomicBool::new(false),
            state_store: self.state_store.clone(),
            login_lock: Arc::default(),
            connect_lock: Arc::default(),
            streaks: Mutex::default(),
        };
        self.known.entry(id.clone()).or_insert_with(|| Arc::new(new())).clone()
    }
}

impl KnownSshd {
    /// Waits until a connection that tried no login can be closed within the limit, and records its
    /// cost. sshd adds the penalty only when the connection ends.
    pub async fn record_no_login(&self, timer: &ConnectTimer) {
        if !self.has_penalties {
            return;
        }
        let record = |penalty: &mut SourcePenalty| {
            let now = Timestamp::now();
            let wait = penalty.wait_for(NO_LOGIN, now);
            if wait.is_zero() {
                penalty.add(NO_LOGIN, now);
            }
            wait
        };
        loop {
            match self.state_store.update(&self.id, record) {
                Duration::ZERO => break,
                wait => pause(wait, timer).await,
            }
        }
    }

    /// Makes the decision of [`begin_login`](Self::begin_login) before the native client connects,
    /// since a connection that tries no login is penalised too. While these credentials are
    /// failing, it returns a guard that keeps other hosts from connecting.
    pub async fn wait_to_connect(
        self: &Arc<Self>,
        options: &HopOptions,
        timer: &ConnectTimer,
    ) -> ConnectResult<Option<OwnedMutexGuard<()>>> {
        let failures = || self.failures(&credentials_id(ClientKind::Native, options));
        if !self.is_release_known.load(Ordering::Relaxed) || failures() == Some(0) {
            return Ok(None);
        }
        let guard = timer.paused(self.connect_lock.clone().lock_owned()).await;
        self.begin_login(ClientKind::Native, options, timer).await?.cost = Duration::ZERO;
        Ok(matches!(failures(), Some(1..)).then_some(guard))
    }

    /// Waits until a failure of this login would stay within the limit, unless the same login has
    /// just worked. A success with one `client` does not count for the other.
    pub async fn begin_login(
        self: &Arc<Self>,
        client: ClientKind,
        options: &HopOptions,
        timer: &ConnectTimer,
    ) -> ConnectResult<PendingLogin> {
        let credentials = credentials_id(client, options);
        let mut login_lock = None;
        if self.has_penalties && self.failures(&credentials) != Some(0) {
            login_lock = Some(timer.paused(self.login_lock.clone().lock_owned()).await);
            match self.failures(&credentials) {
                Some(0) => login_lock = None,
                Some(FAILURES_IN_A_ROW..) => return Err(not_tried(&options.user)),
                _ => {
                    let penalty: SourcePenalty = self.state_store.read(&self.id);
                    let cost = penalty.last_cost.clamp(FAILED_LOGIN, REFUSED_CONNECTION);
                    pause(penalty.wait_for(cost, Timestamp::now()), timer).await;
                }
            }
        }
        Ok(PendingLogin { cost: FAILED_LOGIN, server: self.clone(), credentials, login_lock })
    }

    /// The number of failures in a row, or `None` if these credentials have not been tried lately.
    fn failures(&self, credentials: &str) -> Option<usize> {
        let streaks = self.streaks.lock().expect("no holder panics");
        let streak = streaks.get(credentials)?;
        (streak.ended.elapsed() < RESULT_LIFETIME).then_some(streak.failures)
    }

    fn set_failures(&self, credentials: &str, failures: usize) {
        let streak = FailureStreak { failures, ended: Instant::now() };
        self.streaks.lock().expect("no holder panics").insert(credentials.to_owned(), streak);
    }
}

impl PendingLogin {
    /// Lets the next login begin, since this one may be at an address that is down.
    pub fn release_lock(&mut self) {
        self.login_lock = None;
    }

    pub fn succeeded(mut self) {
        self.cost = Duration::ZERO;
        self.server.set_failures(&self.credentials, 0);
    }
}

impl Drop for PendingLogin {
    fn drop(&mut self) {
        let Self { server, cost, credentials, .. } = self;
        if !server.has_penalties || cost.is_zero() {
            return;
        }
        let record = |penalty: &mut SourcePenalty| penalty.add(*cost, Timestamp::now());
        server.state_store.update(&server.id, record);
        match server.failures(credentials) {
            failures if *cost >= FAILED_LOGIN => {
                server.set_failures(credentials, failures.unwrap_or(0) + 1)
            }
            // The login was not refused, but we can no longer expect the next one to work.
            Some(0) => drop(server.streaks.lock().expect("no holder panics").remove(credentials)),
            _ => {}
        }
    }
}

/// The likely cost of a connection that the system's `ssh` ended with `code`.
pub fn likely_cost(code: FaultCode) -> Duration {
    match code {
        FaultCode::AuthFailed => FAILED_LOGIN,
        FaultCode::ConnectFailed => REFUSED_CONNECTION,
        _ => NO_LOGIN,
    }
}

fn credentials_id(client: ClientKind, options: &HopOptions) -> String {
    format!("{client:?} {}", options.credentials())
}

async fn pause(wait: Duration, timer: &ConnectTimer) {
    if !wait.is_zero() {
        tracing::info!(?wait, "waiting, so that sshd's PerSourcePenalties does not block us");
        timer.paused(tokio::time::sleep(wait)).await;
    }
}

fn not_tried(user: &str) -> ConnectFailure {
    let message = format!(
        "no login was tried, since an sshd with the same host key has just refused \
         {FAILURES_IN_A_ROW} logins as {user}, and more would make it block this machine \
         (PerSourcePenalties)"
    );
    let hint = "fix the login on the hosts that failed, or leave them out with -H";
    ConnectFailure::Refused(Fault::new(FaultCode::AuthFailed, message).hint(hint))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(128))]

        #[test]
        fn the_wait_is_the_shortest_that_keeps_the_penalty_within_the_limit(
            steps in prop::collection::vec(
                (prop::sample::select(&[NO_LOGIN, FAILED_LOGIN, REFUSED_CONNECTION][..]), 0..8000_u64),
                1..40,
            ),
        ) {
            let mut now = Timestamp::from_second(1_800_000_000).unwrap();
            let mut penalty = SourcePenalty::default();
            for (cost, idle_ms) in steps {
                now += Duration::from_millis(idle_ms);
                let wait = penalty.wait_for(cost, now);
                now += wait;
                penalty.add(cost, now);
                prop_assert!(penalty.left(now) <= PENALTY_LIMIT && penalty.left(now) >= cost);
                prop_assert!(wait.is_zero() || penalty.left(now) == PENALTY_LIMIT);
            }
        }
    }
}
