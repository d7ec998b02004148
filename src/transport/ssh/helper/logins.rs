//! The logins that the helper keeps: which one a command gets, its waiting shells, and when it closes.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant, SystemTime};

use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use tokio_util::task::AbortOnDropHandle;

use super::scope;
use super::waiting::WaitingShell;
use super::wire::LeaseRequest;
use crate::clock;
use crate::protocol::Fault;
use crate::transport::ssh::config::HopOptions;
use crate::transport::ssh::connector::HopConnector;
use crate::transport::ssh::hop::HopConnection;
use crate::transport::ssh::timer::ConnectTimer;

/// With two, one is ready for the next command of a loop while the other is being replaced.
const WAITING_SHELLS: usize = 2;
/// A link that is silent for this long counts as dead. A mistake costs only a new login.
const PROBE_LIMIT: Duration = Duration::from_millis(1500);
/// The same for a link whose new login would need the user.
const PATIENT_PROBE_LIMIT: Duration = Duration::from_secs(5);

type StartingShell = AbortOnDropHandle<Option<WaitingShell>>;

#[derive(Default)]
pub struct KeptLogins(Mutex<HashMap<Arc<HopOptions>, Vec<Arc<KeptLogin>>>>);

pub struct KeptLogin {
    pub hop: HopConnection,
    circumstances: String,
    state: Mutex<KeptLoginState>,
}

struct KeptLoginState {
    leases: usize,
    /// On the wall clock, so that a laptop's sleep counts.
    expires: SystemTime,
    /// False once no new lease may have the login. It then closes with its last one.
    is_kept: bool,
    /// What commands have learned about the host, each with the time until which it is believed.
    notes: BTreeMap<String, (String, Instant)>,
    shells: VecDeque<StartingShell>,
    has_pruned_tickets: bool,
}

/// One command's use of a login. The forwarded agent is served only while there is any.
pub struct LoginUse {
    pub login: Arc<KeptLogin>,
    pub is_reused: bool,
    persist: Duration,
}

impl KeptLogins {
    /// Commands never wait for each other's logins, since one may be stopped at a question.
    pub async fn acquire(
        &self,
        request: &LeaseRequest,
        connector: &HopConnector,
    ) -> Result<LoginUse, Fault> {
        let LeaseRequest { options, timeout, persist, .. } = request;
        if let Some(login) = self.find(options, connector) {
            tracing::debug!(host = %options, "using a kept connection");
            return Ok(LoginUse::new(login, true, *persist));
        }
        if let Some(jump) = self.find_jump_host(options, connector)
            && answers(&jump, *timeout).await
        {
            connector.adopt_jump_host(jump);
        }
        let timer = connector.timer(&options.target, *timeout);
        let hop = Box::pin(timer.run(connector.log_in(options, &timer, None))).await?;
        if let HopConnection::System(master) = &hop {
            master.note_listed_keys(&connector.trust);
        }
        let is_kept = scope::can_keep(&hop, connector);
        let login = Arc::new(KeptLogin {
            circumstances: scope::circumstances(&hop, &connector.env),
            hop,
            state: Mutex::new(KeptLoginState {
                leases: 0,
                expires: SystemTime::now(),
                is_kept,
                notes: BTreeMap::new(),
                shells: VecDeque::new(),
                has_pruned_tickets: false,
            }),
        });
        let login_use = LoginUse::new(login.clone(), false, *persist);
        if is_kept {
            self.table().entry(options.clone()).or_default().push(login);
        }
        Ok(login_use)
    }

    /// Takes out the logins that are `unwanted` or have ended. The future has their waiting shells run
    /// `last_script`, and closes them.
    pub fn remove(
        &self,
        last_script: &str,
        unwanted: impl Fn(&KeptLogin) -> bool,
    ) -> (Vec<Arc<HopOptions>>, BoxFuture<'static, ()>) {
        let mut removed = Vec::new();
        self.table().retain(|_, logins| {
            removed.extend(logins.extract_if(.., |login| !login.is_usable() || unwanted(login)));
            !logins.is_empty()
        });
        let options = removed.iter().map(|login| login.hop.options().clone()).collect();
        if !last_script.is_empty() {
            // A command that is still running may have taken all the shells.
            removed.iter().for_each(|login| login.start_shells(PROBE_LIMIT));
        }
        let shells: Vec<_> = removed.iter().flat_map(|login| login.stop_keeping()).collect();
        (
            options,
            join_all(shells.into_iter().map(|shell| dismiss(shell, last_script.to_owned())))
                .map(drop)
                .boxed(),
        )
    }

    /// Gives up a login whose link is dead, and the idle ones that took the same route.
    pub fn forsake(&self, dead: &KeptLogin) {
        let same_route = self.table().get(dead.hop.options()).cloned().unwrap_or_default();
        let idle = same_route.iter().filter(|login| login.state().leases == 0);
        let is_first_news = dead.state().is_kept;
        if is_first_news {
            idle.for_each(|login| drop(login.stop_keeping()));
        }
        dead.stop_keeping();
    }

    pub fn is_empty(&self) -> bool {
        self.table().is_empty()
    }

    fn find(&self, options: &Arc<HopOptions>, connector: &HopConnector) -> Option<Arc<KeptLogin>> {
        let mut logins = self.table().get(options)?.clone();
        logins.retain(|login| login.is_usable() && login.fits(connector));
        logins.into_iter().min_by_key(|login| login.state().leases)
    }

    /// The login on the host's jump host that another kept login goes through.
    fn find_jump_host(
        &self,
        options: &HopOptions,
        connector: &HopConnector,
    ) -> Option<HopConnection> {
        let jump = options.jump_host().filter(|jump| !connector.has_tried_jump_host(jump))?;
        let mut logins: Vec<_> = self.table().values().flatten().cloned().collect();
        logins.retain(|login| login.hop.options().jump_host() == Some(jump));
        let login = logins.iter().find(|login| login.is_usable() && login.fits(connector))?;
        scope::hops(&login.hop).nth(1)
    }

    fn table(&self) -> MutexGuard<'_, HashMap<Arc<HopOptions>, Vec<Arc<KeptLogin>>>> {
        self.0.lock().expect("no holder panics")
    }
}

impl KeptLogin {
    /// Removes the oldest waiting shell, once it is ready.
    pub async fn take_shell(&self) -> Option<WaitingShell> {
        loop {
            let starting = self.state().shells.pop_front()?;
            if let Ok(Some(shell)) = starting.await {
                return Some(shell);
            }
        }
    }

    /// Replaces the shells that were taken. Only a host on which a script has worked has notes.
    pub fn start_shells(&self, limit: Duration) {
        let mut state = self.state();
        while state.is_kept && !state.notes.is_empty() && state.shells.len() < WAITING_SHELLS {
            let prunes = !std::mem::replace(&mut state.has_pruned_tickets, true);
            let starting = tokio::spawn(WaitingShell::start(self.hop.clone(), limit, prunes));
            state.shells.push_back(AbortOnDropHandle::new(starting));
        }
    }

    pub fn notes(&self) -> BTreeMap<String, String> {
        let mut state = self.state();
        state.notes.retain(|_, (_, until)| Instant::now() < *until);
        state.notes.iter().map(|(key, (value, _))| (key.clone(), value.clone())).collect()
    }

    /// For a host whose environment has changed.
    pub fn expire_notes(&self) {
        self.state().notes.values_mut().for_each(|(_, until)| *until = Instant::now());
    }

    fn is_usable(&self) -> bool {
        let state = self.state();
        state.is_kept
            && (state.leases > 0 || SystemTime::now() < state.expires)
            && !self.hop.is_closed()
    }

    /// Whether this command could have made the login itself. One that known_hosts no longer allows is
    /// given up.
    fn fits(&self, connector: &HopConnector) -> bool {
        if self.circumstances != scope::circumstances(&self.hop, &connector.env) {
            return false;
        }
        let is_trusted = connector.still_trusts(&self.hop);
        self.state().is_kept &= is_trusted;
        is_trusted
    }

    fn stop_keeping(&self) -> VecDeque<StartingShell> {
        let mut state = self.state();
        state.is_kept = false;
        std::mem::take(&mut state.shells)
    }

    fn count_leases(&self, change: isize, persist: Duration) {
        let mut state = self.state();
        state.leases = state.leases.saturating_add_signed(change);
        state.expires = SystemTime::now() + persist;
        if let HopConnection::Native(connection) = &self.hop {
            connection.serve_agent(state.leases > 0);
        }
    }

    fn state(&self) -> MutexGuard<'_, KeptLoginState> {
        self.state.lock().expect("no holder panics")
    }
}

impl LoginUse {
    fn new(login: Arc<KeptLogin>, is_reused: bool, persist: Duration) -> Self {
        login.count_leases(1, persist);
        Self { login, is_reused, persist }
    }

    pub fn remember(&self, key: String, value: String) {
        self.login.state().notes.insert(key, (value, Instant::now() + self.persist));
    }
}

impl Drop for LoginUse {
    fn drop(&mut self) {
        self.login.count_leases(-1, self.persist);
    }
}

/// Whether the host replies soon. `timeout` is the command's limit on connecting, which leaves time for
/// a new login.
pub async fn answers(hop: &HopConnection, timeout: Duration) -> bool {
    let needs_user = scope::hops(hop).any(|hop| hop.native().is_none_or(|login| login.needed_user));
    let limit = if needs_user { PATIENT_PROBE_LIMIT } else { PROBE_LIMIT }.min(timeout / 2);
    let probe = async {
        match hop {
            HopConnection::Native(connection) => connection.handle.send_ping().await.is_ok(),
            // The master tells us of a session, or of its refusal, only once the host has.
            HopConnection::System(_) => hop.exec("true", &ConnectTimer::new(limit)).await.is_ok(),
        }
    };
    clock::timeout(limit, probe).await == Ok(true) && !hop.is_closed()
}

async fn dismiss(shell: StartingShell, last_script: String) {
    if let Ok(Ok(Some(shell))) = clock::timeout(PROBE_LIMIT, shell).await {
        shell.dismiss(&last_script).await;
    }
}
