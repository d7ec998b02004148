//! Connects to one hop with the native client: opens a stream, exchanges keys, checks the host's
//! key and logs in. It records the penalty for each connection that ends without a login.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use russh::Preferred;
use tokio::sync::{Mutex, OwnedSemaphorePermit};

use super::HopConnector;
use crate::transport::ssh::askpass::QuestionRelay;
use crate::transport::ssh::auth::{LoginStep, NativeLogin};
use crate::transport::ssh::config::{HopOptions, HopProxy};
use crate::transport::ssh::failure::{ConnectFailure, ConnectResult};
use crate::transport::ssh::gate::AttemptKind;
use crate::transport::ssh::hop::{HopConnection, NativeConnection, SshStream, pause_during_stalls};
use crate::transport::ssh::penalties::ClientKind;
use crate::transport::ssh::proxy_command;
use crate::transport::ssh::timer::ConnectTimer;

/// How long hosts wait to learn whether the bastion in their ProxyCommand accepts the first host's
/// login. The wait is limited because that first host may be down.
const PROXY_LOGIN_WAIT: Duration = Duration::from_secs(3);

impl HopConnector {
    /// The algorithms to offer. Fails if the route or the trust settings need the system's `ssh`.
    pub(super) fn offer(&self, options: &Arc<HopOptions>) -> ConnectResult<Preferred> {
        if let Some(setting) = options.ssh_only_settings.first() {
            return Err(ConnectFailure::unsupported(format!("ssh_config sets {}", setting.key)));
        }
        let listing = self.trust.listing(options);
        listing.require_readable()?;
        if self.resolver.program().is_some() {
            listing.prefer_readable()?;
        }
        listing.offer()
    }

    pub(super) async fn scan_natively(
        &self,
        options: &Arc<HopOptions>,
        timer: &ConnectTimer,
    ) -> ConnectResult<()> {
        self.offer(options)?;
        let attempt = async || {
            let (connection, _slot) = self.open(options, timer).await?;
            let verdict =
                self.trust.listing(options).check(connection.host_key(), connection.address);
            self.servers.at(&connection).record_no_login(timer).await;
            verdict
        };
        self.handshakes.retry_dropped(options, timer, attempt).await
    }

    pub(super) async fn log_in_natively(
        &self,
        options: &Arc<HopOptions>,
        timer: &ConnectTimer,
    ) -> ConnectResult<Arc<NativeConnection>> {
        let has_ssh = self.resolver.program().is_some();
        let login = Mutex::new(NativeLogin::new(&self.credentials, options, timer, has_ssh));
        let attempt = async || {
            loop {
                let (connection, _slot) = self.open(options, timer).await?;
                let jump = connection.jump_host.as_ref().and_then(HopConnection::native);
                let mut login = login.lock().await;
                let logged_in = tokio::select! {
                    logged_in = self.authenticate(connection, &mut login, timer) => logged_in?,
                    never = pause_during_stalls(jump, timer, |_| pending()) => never,
                };
                if let Some(connection) = logged_in {
                    return Ok(connection);
                }
            }
        };
        self.handshakes.retry_dropped(options, timer, attempt).await
    }

    /// Returns `None` when the login must continue on a new connection.
    async fn authenticate(
        &self,
        mut connection: NativeConnection,
        login: &mut NativeLogin<'_>,
        timer: &ConnectTimer,
    ) -> ConnectResult<Option<Arc<NativeConnection>>> {
        let options = connection.options.clone();
        let server = self.servers.at(&connection);
        let permission = async {
            let listing = self.trust.listing(&options);
            listing.check_or_record(connection.host_key(), connection.address)?;
            server.begin_login(ClientKind::Native, &options, timer).await
        };
        let mut pending_login = match permission.await {
            Ok(pending_login) => pending_login,
            Err(failure) => {
                server.record_no_login(timer).await;
                return Err(failure);
            }
        };
        timer.set_step("logging in");
        match login.run(&mut connection, &server, &mut pending_login.cost).await? {
            LoginStep::LoggedIn => {
                pending_login.succeeded();
                Ok(Some(connection.logged_in()))
            }
            LoginStep::Reconnect => Ok(None),
        }
    }

    /// Connects and exchanges keys. The permit counts toward the endpoint's limit on handshakes.
    async fn open(
        &self,
        options: &Arc<HopOptions>,
        timer: &ConnectTimer,
    ) -> ConnectResult<(NativeConnection, OwnedSemaphorePermit)> {
        let shared = match options.jump_host() {
            Some(jump) => Some(self.jump(jump, ClientKind::Native, timer).await?),
            None => None,
        };
        let slot = self.handshakes.slot(options, timer).await;
        let stallable = shared.as_ref().and_then(HopConnection::native);
        let extra_login = tokio::select! {
            connection = self.handshake(options, shared, timer) => return Ok((connection?, slot)),
            hop = pause_during_stalls(stallable, timer, |jump| self.extra_login(jump, timer.limit)) => hop,
        };
        let connection = self.handshake(options, Some(extra_login.clone()), timer).await?;
        self.share_login(extra_login);
        Ok((connection, slot))
    }

    async fn handshake(
        &self,
        options: &Arc<HopOptions>,
        jump: Option<HopConnection>,
        timer: &ConnectTimer,
    ) -> ConnectResult<NativeConnection> {
        tracing::debug!(host = %options, "connecting");
        let offer = self.offer(options)?;
        timer.notices.clear();
        timer.set_step("connecting");
        let stream = match (&jump, &options.proxy) {
            (Some(HopConnection::Native(jump)), _) => jump.open_tunnel(options).await?,
            (Some(HopConnection::System(master)), _) => {
                let name = "the tunnel through the jump host";
                SshStream::command(master.tunnel(options), name, options, timer)?
            }
            (None, Some(HopProxy::Command(command))) => {
                let handshake = Box::pin(self.handshake_by_command(command, options, offer, timer));
                return self.share_proxy_refusal(handshake, options, timer).await;
            }
            (None, _) => SshStream::socket(options).await?,
        };
        NativeConnection::handshake(stream, jump, options.clone(), offer, timer).await
    }

    /// If ProxyCommand is an `ssh`, all hosts behind its bastion share one refusal by that bastion.
    pub(super) async fn share_proxy_refusal<T>(
        &self,
        handshake: impl Future<Output = ConnectResult<T>>,
        options: &HopOptions,
        timer: &ConnectTimer,
    ) -> ConnectResult<T> {
        let Some(words) = options.proxy_login() else { return handshake.await };
        let mut permit = self.gate.enter(AttemptKind::ProxyLogin(words), options, timer).await?;
        let connection = permit.lead_for(PROXY_LOGIN_WAIT, handshake).await;
        permit.report(match &connection {
            Err(refusal @ ConnectFailure::ProxyRefused(_)) => Err(refusal.clone()),
            _ => Ok(()),
        });
        connection
    }

    /// Runs the handshake over a ProxyCommand, and relays the questions of any `ssh` in it.
    async fn handshake_by_command(
        &self,
        command_line: &str,
        options: &Arc<HopOptions>,
        offer: Preferred,
        timer: &ConnectTimer,
    ) -> ConnectResult<NativeConnection> {
        let questions = &self.credentials.questions;
        let mut command = proxy_command::in_shell(command_line, &self.env);
        let mut relay = None;
        if questions.can_ask(options) {
            relay = Some(QuestionRelay::attach(&mut command).await?);
        }
        let questions = async {
            let Some(relay) = &mut relay else { return pending().await };
            relay.serve(questions, options, timer).await
        };
        let stream = SshStream::command(command, "ProxyCommand", options, timer)?;
        tokio::select! {
            connection = NativeConnection::handshake(stream, None, options.clone(), offer, timer) => connection,
            fault = questions => Err(ConnectFailure::ProxyRefused(fault)),
        }
    }
}
