//! Takes the options of one hop, and returns a login on it or the result of a key scan. It uses the
//! user's live ControlMaster if there is one, and otherwise the native client. It falls back to the
//! system's `ssh` when the native client lacks what ssh_config or the server needs.

mod fallback;
mod jump_hosts;
mod native;

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use jiff::Timestamp;
use russh::keys::HashAlg;
use serde::{Deserialize, Serialize};

use self::jump_hosts::JumpHosts;
use super::auth::UserCredentials;
use super::config::{ConfigResolver, HopOptions};
use super::failure::{ConnectFailure, ConnectResult};
use super::gate::{AttemptGate, AttemptKind, on_delay};
use super::hop::{HopConnection, NativeConnection};
use super::penalties::SshdRegistry;
use super::questions::LoginQuestions;
use super::retry::HandshakeLimiter;
use super::state_store::{SshdStateStore, StateEntry};
use super::system;
use super::timer::ConnectTimer;
use super::trust::HostKeyStore;
use super::{ControllerEnv, SshClientSettings, SshTarget};
use crate::protocol::FaultCode;
use crate::transport::NoticeRegistry;

/// How long we remember that a server needs `ssh`. Finding that out costs a failed connection.
const FALLBACK_LIFETIME: Duration = Duration::from_secs(60 * 60);
/// How long the other addresses of one sshd wait for the first, which may be down.
const FIRST_HANDSHAKE_WAIT: Duration = Duration::from_secs(1);
/// How long a login that may fail keeps the other addresses of its sshd waiting.
const LOGIN_LOCK_LIMIT: Duration = Duration::from_secs(3);

/// The state that all connections of one client share.
pub struct HopConnector {
    pub(super) env: Arc<ControllerEnv>,
    pub(super) resolver: ConfigResolver,
    pub(super) trust: HostKeyStore,
    credentials: UserCredentials,
    pub(super) notice_registry: NoticeRegistry,
    gate: AttemptGate,
    handshakes: HandshakeLimiter,
    jump_hosts: JumpHosts,
    servers: SshdRegistry,
    state_store: Arc<SshdStateStore>,
}

/// A server on which the native client has failed.
#[derive(Default, Serialize, Deserialize)]
struct KnownFallback {
    reason: String,
    until: Timestamp,
}

impl StateEntry for KnownFallback {
    const KIND: &str = "fallback";
}

impl HopConnector {
    pub fn new(settings: SshClientSettings) -> Self {
        let env = Arc::new(settings.env);
        let state_store = Arc::new(SshdStateStore::new(settings.state_folder));
        Self {
            resolver: ConfigResolver::new(env.clone()),
            trust: HostKeyStore::default(),
            credentials: UserCredentials::new(settings.prompter, env.clone(), state_store.clone()),
            notice_registry: NoticeRegistry::new(settings.notices),
            gate: AttemptGate::default(),
            handshakes: HandshakeLimiter::default(),
            jump_hosts: JumpHosts::default(),
            servers: SshdRegistry::new(state_store.clone()),
            state_store,
            env,
        }
    }

    pub(super) fn questions(&self) -> &LoginQuestions {
        &self.credentials.questions
    }

    /// The time limit for one hop. It also shows the hop's notices while we wait.
    pub fn timer(&self, target: &SshTarget, limit: Duration) -> ConnectTimer {
        let mut timer = ConnectTimer::new(limit);
        timer.notices = self.notice_registry.start_wait(&target.to_string());
        timer
    }

    /// With `reason_for_ssh`, the native client is not tried. Boxed because it recurses through
    /// jump hosts, and so that a caller's future stays small.
    pub fn log_in<'a>(
        &'a self,
        options: &'a Arc<HopOptions>,
        timer: &'a ConnectTimer,
        reason_for_ssh: Option<&'a str>,
    ) -> BoxFuture<'a, ConnectResult<HopConnection>> {
        Box::pin(async move {
            if let Some(jump) = options.jump_host() {
                self.notice_registry.set_jump_host(&options.target, &jump.target);
            }
            if let Some(master) = self.users_master(options, timer).await {
                return Ok(HopConnection::System(Arc::new(master)));
            }
            self.log_in_anew(options, timer, reason_for_ssh).await
        })
    }

    /// Like [`log_in`](Self::log_in), but does not use the user's ControlMaster.
    pub async fn log_in_anew(
        &self,
        options: &Arc<HopOptions>,
        timer: &ConnectTimer,
        reason_for_ssh: Option<&str>,
    ) -> ConnectResult<HopConnection> {
        let kind = AttemptKind::Login(options.without_alias());
        let mut permit = self.gate.enter(kind, options, timer).await?;
        let by_ssh = |invocation| self.log_in_by_ssh(invocation, timer);
        let hop = match self.try_native_login(options, timer, reason_for_ssh).await {
            Ok(connection) => Ok(HopConnection::Native(connection)),
            Err(failure) => self.fall_back(failure, options, timer, by_ssh).await,
        };
        permit.report(hop.as_ref().map(drop).map_err(ConnectFailure::clone));
        if hop.is_ok() {
            timer.notices.clear();
        }
        hop
    }

    /// Fails with [`ConnectFailure::UnknownKey`] if known_hosts lacks a key on the route.
    pub async fn scan(&self, options: &Arc<HopOptions>, timer: &ConnectTimer) -> ConnectResult<()> {
        let kind = AttemptKind::Scan(options.without_alias());
        let mut permit = self.gate.enter(kind, options, timer).await?;
        if permit.follows_success {
            tracing::debug!(host = %options, "an equal scan has just found the key on file");
            return Ok(());
        }
        let scan_by_ssh =
            |invocation| self.share_proxy_refusal(system::scan(invocation, timer), options, timer);
        let mut verdict = match Box::pin(self.scan_natively(options, timer)).await {
            Ok(()) => Ok(()),
            Err(failure) => self.fall_back(failure, options, timer, scan_by_ssh).await,
        };
        // When `ssh` refuses the unknown key of a jump host, it does not tell us that key.
        if let Err(ConnectFailure::Final(fault)) = &verdict
            && let Some(jump) = options.jump_host()
            && fault.code == FaultCode::HostKeyUnknown
            && let Err(failure) = Box::pin(self.scan(jump, timer)).await
        {
            verdict = Err(failure.of_jump_host(&jump.target.host));
        }
        permit.report(verdict.clone());
        verdict
    }

    /// Checks before connecting whether `ssh` is needed, since sshd penalises a failed connection.
    /// Hosts with the same listed key share an sshd, so they wait for the first one's handshake.
    async fn try_native_login(
        &self,
        options: &Arc<HopOptions>,
        timer: &ConnectTimer,
        reason_for_ssh: Option<&str>,
    ) -> ConnectResult<Arc<NativeConnection>> {
        self.offer(options)?;
        if let Some(reason) = reason_for_ssh {
            return Err(ConnectFailure::unsupported(reason.to_owned()));
        }
        if self.resolver.program().is_none() {
            return self.log_in_natively(options, timer).await;
        }
        if let Some(reason) = self.credentials.reason_for_ssh(options, timer).await {
            return Err(ConnectFailure::unsupported(reason));
        }
        // Any change to the host's settings gives the native client another try.
        let host_id = format!("{:?}", options.without_alias());
        let listed_key = self.trust.listing(options).likely_key();
        let sshd_id = listed_key.as_ref().map(|key| {
            let any_address = HopOptions { hostname: String::new(), ..options.without_alias() };
            format!("{any_address:?} {}", key.fingerprint(HashAlg::Sha256))
        });
        let mut first_handshake = None;
        if let Some(id) = sshd_id.clone() {
            let kind = AttemptKind::FirstHandshake(id);
            first_handshake = Some(self.gate.enter(kind, options, timer).await?);
        }
        let mut known = sshd_id.iter().chain([&host_id]).map(|id| self.state_store.read(id));
        if let Some(known) = known.find(|known: &KnownFallback| Timestamp::now() < known.until) {
            return Err(ConnectFailure::unsupported(known.reason));
        }
        let login = async {
            let connection = Box::pin(self.log_in_natively(options, timer)).await;
            if let Err(ConnectFailure::NeedsSsh { reason, at_any_address, .. }) = &connection {
                let id = sshd_id.as_ref().filter(|_| *at_any_address).unwrap_or(&host_id);
                let until = Timestamp::now() + FALLBACK_LIFETIME;
                let found = KnownFallback { reason: reason.clone(), until };
                self.state_store.update(id, |known| *known = found);
            }
            connection
        };
        let (Some(key), Some(mut permit)) = (listed_key, first_handshake) else {
            return login.await;
        };
        let server = self.servers.with_key(&key, options, true);
        let guard = server.wait_to_connect(options, timer).await?;
        let login = on_delay(LOGIN_LOCK_LIMIT, login, || drop(guard));
        let connection = permit.lead_for(FIRST_HANDSHAKE_WAIT, login).await;
        permit.report(Ok(()));
        connection
    }
}
