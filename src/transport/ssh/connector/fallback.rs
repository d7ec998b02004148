//! fallback

use std::sync::Arc;
use std::time::Duration;

use futures::TryFutureExt;

use super::Connector;
use super::LOGIN_TURN;
use crate::protocol::Code;
use crate::transport::ssh::config::{Options, Proxy};
use crate::transport::ssh::failure::Failure;
use crate::transport::ssh::gate::on_delay;
use crate::transport::ssh::hop::Hop;
use crate::transport::ssh::penalties::{self, ClientKind};
use crate::transport::ssh::system::{Master, SshInvocation, THROUGH_SSH};
use crate::transport::ssh::timer::Clock;

impl Connector {
    pub(super) async fn users_master(
        &self,
        options: &Arc<Options>,
        clock: &Clock,
    ) -> Option<Master> {
        let socket = options.control_path.as_ref()?;
        let invocation = SshInvocation {
            program: self.resolver.program()?,
            env: self.env.clone(),
            options: options.clone(),
            jump: None,
            reason: "a ControlMaster is logged in already".to_owned(),
        };
        let master = Master::of_user(invocation, socket, clock).await?;
        tracing::info!(host = %options, "going {THROUGH_SSH}{}", master.reason());
        Some(master)
    }

    /// `ssh` tells us neither the server's key nor its release. So the sshd is known by the key on
    /// file, and is taken to have penalties.
    pub(super) async fn log_in_by_ssh(
        &self,
        invocation: SshInvocation,
        clock: &Clock,
    ) -> Result<Hop, Failure> {
        let options = invocation.options.clone();
        let login = Master::log_in(invocation, &self.credentials.prompts, clock);
        let login = Box::pin(self.share_proxy_refusal(login, &options, clock));
        let login = login.map_ok(|master| Hop::System(Arc::new(master)));
        let Some(key) = self.trust.listing(&options).first_key() else { return login.await };
        let server = self.servers.with_key(&key, &options, true);
        let mut pending = server
            .begin_login(ClientKind::SystemSsh, &options, clock)
            .await
            .map_err(Failure::Refused)?;
        pending.price = Duration::ZERO;
        let master = on_delay(LOGIN_TURN, login, || pending.give_up_turn()).await;
        match &master {
            Ok(_) => pending.succeeded(),
            Err(Failure::Refused(fault)) => pending.price = penalties::price_of(fault.code),
            Err(_) => {}
        }
        master
    }

    /// Runs `attempt` with the system's `ssh` if `failure` says that it may succeed. Otherwise
    /// returns `failure`.
    pub(super) async fn fall_back<T, F: Future<Output = Result<T, Failure>>>(
        &self,
        failure: Failure,
        options: &Arc<Options>,
        clock: &Clock,
        attempt: impl Fn(SshInvocation) -> F,
    ) -> Result<T, Failure> {
        let (program, reason) = match (failure, self.resolver.program()) {
            (Failure::NeedsSsh { reason, .. }, Some(program)) => (program, reason),
            (Failure::NeedsSsh { otherwise, .. }, None) if otherwise.code == Code::AuthFailed => {
                return Err(Failure::Refused(otherwise));
            }
            (failure, _) => return Err(failure),
        };
        tracing::info!(host = %options, "going {THROUGH_SSH}{reason}");
        self.trust.listing(options).require_visible_to_ssh()?;
        let attempt = async || {
            clock.remarks.clear();
            let jump = match &options.proxy {
                Some(Proxy::Jump(jump)) => Some(self.jump_master(jump, clock).await?),
                _ => None,
            };
            let _slot = self.handshakes.slot(options, clock).await;
            attempt(SshInvocation {
                program: program.clone(),
                env: self.env.clone(),
                options: options.clone(),
                jump,
                reason: reason.clone(),
            })
            .await
        };
        Box::pin(self.handshakes.retry_dropped(options, clock, attempt)).await
    }
}
