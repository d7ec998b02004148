//! One hop by the native client: it opens a stream, exchanges keys, judges the host's key and logs
//! in, and books the price of each connection that ends without a login.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use russh::Preferred;
use tokio::sync::{Mutex, OwnedSemaphorePermit};

use super::Connector;
use crate::transport::ssh::askpass::QuestionRelay;
use crate::transport::ssh::auth::{Login, LoginStep};
use crate::transport::ssh::config::{Options, Proxy};
use crate::transport::ssh::failure::Failure;
use crate::transport::ssh::gate::AttemptKind;
use crate::transport::ssh::hop::{Hop, Stream, Wire, excuse_stalls};
use crate::transport::ssh::penalties::ClientKind;
use crate::transport::ssh::proxy_command;
use crate::transport::ssh::timer::Clock;

/// How long hosts wait to learn whether the bastion in their ProxyCommand lets the first one in.
/// That one may be slow only because its own host is down.
const PROXY_LOGIN_WAIT: Duration = Duration::from_secs(3);

impl Connector {
    /// The algorithms to offer, if the native client can honour the route and the trust settings.
    pub(super) fn offer(&self, options: &Arc<Options>) -> Result<Preferred, Failure> {
        if let Some(setting) = options.foreign_settings.first() {
            return Err(Failure::unsupported(format!("ssh_config sets {}", setting.key)));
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
        options: &Arc<Options>,
        clock: &Clock,
    ) -> Result<(), Failure> {
        self.offer(options)?;
        let attempt = async || {
            let (wire, _slot) = self.open(options, clock).await?;
            let verdict = self.trust.listing(options).check(wire.host_key(), wire.address);
            self.servers.at(&wire).pay_for_no_login(clock).await;
            verdict
        };
        self.handshakes.retry_dropped(options, clock, attempt).await
    }

    pub(super) async fn log_in_natively(
        &self,
        options: &Arc<Options>,
        clock: &Clock,
    ) -> Result<Arc<Wire>, Failure> {
        let has_ssh = self.resolver.program().is_some();
        let login = Mutex::new(Login::new(&self.credentials, options, clock, has_ssh));
        let attempt = async || {
            loop {
                let (wire, _slot) = self.open(options, clock).await?;
                let jump = wire.through.as_ref().and_then(Hop::native);
                let mut login = login.lock().await;
                let logged_in = tokio::select! {
                    logged_in = self.authenticate(wire, &mut login, clock) => logged_in?,
                    never = excuse_stalls(jump, clock, |_| pending()) => never,
                };
                if let Some(wire) = logged_in {
                    return Ok(wire);
                }
            }
        };
        self.handshakes.retry_dropped(options, clock, attempt).await
    }

    /// `None` when the login can go on only over a new connection.
    async fn authenticate(
        &self,
        mut wire: Wire,
        login: &mut Login<'_>,
        clock: &Clock,
    ) -> Result<Option<Arc<Wire>>, Failure> {
        let options = wire.options.clone();
        let server = self.servers.at(&wire);
        let permission = async {
            self.trust.listing(&options).admit(wire.host_key(), wire.address)?;
            server.begin_login(ClientKind::Native, &options, clock).await.map_err(Failure::Refused)
        };
        let mut pending_login = match permission.await {
            Ok(pending_login) => pending_login,
            Err(failure) => {
                server.pay_for_no_login(clock).await;
                return Err(failure);
            }
        };
        clock.doing("logging in");
        match login.run(&mut wire, &server, &mut pending_login.price).await? {
            LoginStep::LoggedIn => {
                pending_login.succeeded();
                Ok(Some(wire.logged_in()))
            }
            LoginStep::Reconnect => Ok(None),
        }
    }

    /// A connection whose keys have been exchanged, and its place among the unfinished logins.
    async fn open(
        &self,
        options: &Arc<Options>,
        clock: &Clock,
    ) -> Result<(Wire, OwnedSemaphorePermit), Failure> {
        let shared = match &options.proxy {
            Some(Proxy::Jump(jump)) => Some(self.jump(jump, clock).await?),
            _ => None,
        };
        let slot = self.handshakes.slot(options, clock).await;
        let stallable = shared.as_ref().and_then(Hop::native);
        let detour = tokio::select! {
            wire = self.handshake(options, shared, clock) => return Ok((wire?, slot)),
            hop = excuse_stalls(stallable, clock, |jump| self.detour(jump, clock.limit)) => hop,
        };
        let wire = self.handshake(options, Some(detour.clone()), clock).await?;
        self.share(detour);
        Ok((wire, slot))
    }

    async fn handshake(
        &self,
        options: &Arc<Options>,
        jump: Option<Hop>,
        clock: &Clock,
    ) -> Result<Wire, Failure> {
        tracing::debug!(host = %options, "connecting");
        let offer = self.offer(options)?;
        clock.remarks.clear();
        clock.doing("connecting");
        let stream = match (&jump, &options.proxy) {
            (Some(Hop::Native(jump)), _) => jump.open_tunnel(options).await?,
            (Some(Hop::System(master)), _) => {
                let name = "the tunnel through the jump host";
                Stream::command(master.tunnel(options), name, options, clock)?
            }
            (None, Some(Proxy::Command(command))) => {
                let handshake = Box::pin(self.handshake_by_command(command, options, offer, clock));
                return self.share_proxy_refusal(handshake, options, clock).await;
            }
            (None, _) => Stream::socket(options).await?,
        };
        Wire::handshake(stream, jump, options.clone(), offer, clock).await
    }

    /// Where the command is an `ssh` to a bastion, the hosts behind that bastion share its refusal.
    pub(super) async fn share_proxy_refusal<T>(
        &self,
        handshake: impl Future<Output = Result<T, Failure>>,
        options: &Options,
        clock: &Clock,
    ) -> Result<T, Failure> {
        let Some(words) = options.proxy_login() else { return handshake.await };
        let mut pass = self.gate.enter(AttemptKind::ProxyLogin(words), options, clock).await?;
        let wire = pass.lead_for(PROXY_LOGIN_WAIT, handshake).await;
        pass.report(match &wire {
            Err(refusal @ Failure::ProxyRefused(_)) => Err(refusal.clone()),
            _ => Ok(()),
        });
        wire
    }

    /// The questions of an `ssh` in the command come to us.
    async fn handshake_by_command(
        &self,
        command_line: &str,
        options: &Arc<Options>,
        offer: Preferred,
        clock: &Clock,
    ) -> Result<Wire, Failure> {
        let prompts = &self.credentials.prompts;
        let mut command = proxy_command::in_shell(command_line, &self.env);
        let mut relay = None;
        if prompts.can_ask(options) {
            relay = Some(QuestionRelay::attach(&mut command).await?);
        }
        let questions = async {
            let Some(relay) = &mut relay else { return pending().await };
            relay.serve(prompts, options, clock).await
        };
        let stream = Stream::command(command, "ProxyCommand", options, clock)?;
        tokio::select! {
            wire = Wire::handshake(stream, None, options.clone(), offer, clock) => wire,
            fault = questions => Err(Failure::ProxyRefused(fault)),
        }
    }
}
