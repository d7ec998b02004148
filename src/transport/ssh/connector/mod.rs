//! Chooses how one hop is reached: over the user's live ControlMaster, by the native client, or by
//! the system's `ssh` when the native client cannot do what the configuration or the server needs.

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
use super::auth::Credentials;
use super::config::{Options, Proxy, Resolver};
use super::failure::Failure;
use super::gate::{AttemptGate, AttemptKind, on_delay};
use super::hop::{Hop, Wire};
use super::penalties::Servers;
use super::retry::Handshakes;
use super::state_store::{Remembered, ServerMemory};
use super::system;
use super::timer::Clock;
use super::trust::Trust;
use super::{Env, Settings, Target};
use crate::protocol::Code;
use crate::transport::Announcer;

/// Finding out that a server needs `ssh` costs a failed connection, so the finding is kept so long.
const FALLBACK_STANDS: Duration = Duration::from_secs(60 * 60);
/// How long the other addresses of one sshd wait for the first, which may be down.
const FIRST_HANDSHAKE_WAIT: Duration = Duration::from_secs(1);
/// How long a login that may fail keeps the other addresses of its sshd waiting.
const LOGIN_TURN: Duration = Duration::from_secs(3);

/// The state that all connections of one client share.
pub struct Connector {
    env: Arc<Env>,
    pub(super) resolver: Resolver,
    pub(super) trust: Trust,
    credentials: Credentials,
    pub(super) announcer: Announcer,
    gate: AttemptGate,
    handshakes: Handshakes,
    jump_hosts: JumpHosts,
    servers: Servers,
    memory: Arc<ServerMemory>,
}

/// A server on which the native client has failed.
#[derive(Default, Serialize, Deserialize)]
struct KnownFallback {
    reason: String,
    until: Timestamp,
}

impl Remembered for KnownFallback {
    const KIND: &str = "fallback";
}

impl Connector {
    pub fn new(settings: Settings) -> Self {
        let env = Arc::new(settings.env);
        let memory = Arc::new(ServerMemory::new(settings.state_folder));
        Self {
            resolver: Resolver::new(env.clone()),
            trust: Trust::default(),
            credentials: Credentials::new(settings.prompter, env.clone(), memory.clone()),
            announcer: Announcer::new(settings.notices),
            gate: AttemptGate::default(),
            handshakes: Handshakes::default(),
            jump_hosts: JumpHosts::default(),
            servers: Servers::new(memory.clone()),
            memory,
            env,
        }
    }

    /// The time limit for one hop, which also shows what the hop says meanwhile.
    pub fn clock(&self, target: &Target, limit: Duration) -> Clock {
        Clock::new(limit).hearing(self.announcer.listen_to(&target.to_string()))
    }

    /// With `reason_for_ssh`, the native client is not tried. Boxed because it recurses through
    /// jump hosts, and so that a caller's future stays small.
    pub fn log_in<'a>(
        &'a self,
        options: &'a Arc<Options>,
        clock: &'a Clock,
        reason_for_ssh: Option<&'a str>,
    ) -> BoxFuture<'a, Result<Hop, Failure>> {
        Box::pin(async move {
            if let Some(Proxy::Jump(jump)) = &options.proxy {
                self.announcer.set_jump_host(options.target.to_string(), jump.target.to_string());
            }
            if let Some(master) = self.users_master(options, clock).await {
                return Ok(Hop::System(Arc::new(master)));
            }
            self.log_in_anew(options, clock, reason_for_ssh).await
        })
    }

    /// Like [`log_in`](Self::log_in), but does not use the user's ControlMaster.
    pub async fn log_in_anew(
        &self,
        options: &Arc<Options>,
        clock: &Clock,
        reason_for_ssh: Option<&str>,
    ) -> Result<Hop, Failure> {
        let kind = AttemptKind::Login(options.without_alias());
        let mut pass = self.gate.enter(kind, options, clock).await?;
        let by_ssh = |invocation| self.log_in_by_ssh(invocation, clock);
        let hop = match self.try_native_login(options, clock, reason_for_ssh).await {
            Ok(wire) => Ok(Hop::Native(wire)),
            Err(failure) => self.fall_back(failure, options, clock, by_ssh).await,
        };
        pass.report(hop.as_ref().map(drop).map_err(Failure::clone));
        if hop.is_ok() {
            clock.remarks.clear();
        }
        hop
    }

    /// Fails with [`Failure::Unknown`] if a key on the way is not on file.
    pub async fn scan(&self, options: &Arc<Options>, clock: &Clock) -> Result<(), Failure> {
        let kind = AttemptKind::Scan(options.without_alias());
        let mut pass = self.gate.enter(kind, options, clock).await?;
        if pass.follows_success {
            tracing::debug!(host = %options, "an equal scan has just found the key on file");
            return Ok(());
        }
        let scan_by_ssh =
            |invocation| self.share_proxy_refusal(system::scan(invocation, clock), options, clock);
        let mut verdict = match Box::pin(self.scan_natively(options, clock)).await {
            Ok(()) => Ok(()),
            Err(failure) => self.fall_back(failure, options, clock, scan_by_ssh).await,
        };
        // When `ssh` refuses the unknown key of a jump host, it does not tell us that key.
        if let Err(Failure::Final(fault)) = &verdict
            && let Some(Proxy::Jump(jump)) = &options.proxy
            && fault.code == Code::HostKeyUnknown
            && let Err(failure) = Box::pin(self.scan(jump, clock)).await
        {
            verdict = Err(failure.of_jump_host(&jump.target.host));
        }
        pass.report(verdict.clone());
        verdict
    }

    /// Finds the need for `ssh` without a connection where it can, since a failed one has a price.
    async fn try_native_login(
        &self,
        options: &Arc<Options>,
        clock: &Clock,
        reason_for_ssh: Option<&str>,
    ) -> Result<Arc<Wire>, Failure> {
        self.offer(options)?;
        if let Some(reason) = reason_for_ssh {
            return Err(Failure::unsupported(reason.to_owned()));
        }
        if self.resolver.program().is_none() {
            return self.log_in_natively(options, clock).await;
        }
        if let Some(reason) = self.credentials.reason_for_ssh(options, clock).await {
            return Err(Failure::unsupported(reason));
        }
        // Any change to the host's settings gives the native client another try.
        let host_id = format!("{:?}", options.without_alias());
        let listed_key = self.trust.listing(options).first_key();
        let sshd_id = listed_key.as_ref().map(|key| {
            let any_address = Options { hostname: String::new(), ..options.without_alias() };
            format!("{any_address:?} {}", key.fingerprint(HashAlg::Sha256))
        });
        let mut first_handshake = None;
        if let Some(id) = sshd_id.clone() {
            let kind = AttemptKind::FirstHandshake(id);
            first_handshake = Some(self.gate.enter(kind, options, clock).await?);
        }
        let mut known = sshd_id.iter().chain([&host_id]).map(|id| self.memory.read(id));
        if let Some(known) = known.find(|known: &KnownFallback| Timestamp::now() < known.until) {
            return Err(Failure::unsupported(known.reason));
        }
        let login = async {
            let wire = Box::pin(self.log_in_natively(options, clock)).await;
            if let Err(Failure::NeedsSsh { reason, at_any_address, .. }) = &wire {
                let id = sshd_id.as_ref().filter(|_| *at_any_address).unwrap_or(&host_id);
                let until = Timestamp::now() + FALLBACK_STANDS;
                let found = KnownFallback { reason: reason.clone(), until };
                self.memory.update(id, |known| *known = found);
            }
            wire
        };
        let (Some(key), Some(mut pass)) = (listed_key, first_handshake) else { return login.await };
        let server = self.servers.with_key(&key, options, true);
        let turn = server.wait_to_connect(options, clock).await.map_err(Failure::Refused)?;
        let login = on_delay(LOGIN_TURN, login, || drop(turn));
        let wire = pass.lead_for(FIRST_HANDSHAKE_WAIT, login).await;
        pass.report(Ok(()));
        wire
    }
}
