//! Reaches one hop through the system's `ssh`: over the user's ControlMaster, or by a new login.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::TryFutureExt;

use super::{HopConnector, LOGIN_LOCK_LIMIT};
use crate::protocol::FaultCode;
use crate::transport::ssh::config::HopOptions;
use crate::transport::ssh::failure::{ConnectFailure, ConnectResult};
use crate::transport::ssh::gate::on_delay;
use crate::transport::ssh::hop::HopConnection;
use crate::transport::ssh::penalties::{self, ClientKind};
use crate::transport::ssh::system::{ControlMaster, SshInvocation, THROUGH_SSH};
use crate::transport::ssh::timer::ConnectTimer;

impl HopConnector {
    fn invocation(&self, program: PathBuf, options: &Arc<HopOptions>, why: &str) -> SshInvocation {
        let env = self.env.clone();
        SshInvocation { program, env, options: options.clone(), jump: None, reason: why.to_owned() }
    }

    pub(super) async fn users_master(
        &self,
        options: &Arc<HopOptions>,
        timer: &ConnectTimer,
    ) -> Option<ControlMaster> {
        let socket = options.control_path.as_ref()?;
        let reason = "a ControlMaster is logged in already";
        let invocation = self.invocation(self.resolver.program()?, options, reason);
        let master = ControlMaster::of_user(invocation, socket, timer).await?;
        tracing::info!(host = %options, "going {THROUGH_SSH}{}", master.reason());
        Some(master)
    }

    /// `ssh` tells us neither the server's key nor its release. So we identify the sshd by its key
    /// in known_hosts, and assume that it has penalties.
    pub(super) async fn log_in_by_ssh(
        &self,
        invocation: SshInvocation,
        timer: &ConnectTimer,
    ) -> ConnectResult<HopConnection> {
        let options = invocation.options.clone();
        let login = ControlMaster::log_in(invocation, &self.credentials.questions, timer);
        let login = Box::pin(self.share_proxy_refusal(login, &options, timer));
        let login = login.map_ok(|master| HopConnection::System(Arc::new(master)));
        let Some(key) = self.trust.listing(&options).likely_key() else { return login.await };
        let server = self.servers.with_key(&key, &options, true);
        let mut pending = server.begin_login(ClientKind::SystemSsh, &options, timer).await?;
        pending.cost = Duration::ZERO;
        let master = on_delay(LOGIN_LOCK_LIMIT, login, || pending.release_lock()).await;
        match &master {
            Ok(_) => pending.succeeded(),
            Err(ConnectFailure::Refused(fault)) => {
                pending.cost = penalties::likely_cost(fault.code)
            }
            Err(_) => {}
        }
        master
    }

    /// Runs `attempt` if `failure` says that the system's `ssh` may succeed, or else returns it.
    pub(super) async fn fall_back<T, F: Future<Output = ConnectResult<T>>>(
        &self,
        failure: ConnectFailure,
        options: &Arc<HopOptions>,
        timer: &ConnectTimer,
        attempt: impl Fn(SshInvocation) -> F,
    ) -> ConnectResult<T> {
        let (program, reason) = match (failure, self.resolver.program()) {
            (ConnectFailure::NeedsSsh { reason, .. }, Some(program)) => (program, reason),
            (ConnectFailure::NeedsSsh { otherwise, .. }, None)
                if otherwise.code == FaultCode::AuthFailed =>
            {
                return Err(ConnectFailure::Refused(otherwise));
            }
            (failure, _) => return Err(failure),
        };
        tracing::info!(host = %options, "going {THROUGH_SSH}{reason}");
        self.trust.listing(options).require_visible_to_ssh()?;
        let attempt = async || {
            timer.notices.clear();
            let jump = match options.jump_host() {
                Some(jump) => Some(self.jump_master(jump, timer).await?),
                None => None,
            };
            let _slot = self.handshakes.slot(options, timer).await;
            attempt(SshInvocation { jump, ..self.invocation(program.clone(), options, &reason) })
                .await
        };
        Box::pin(self.handshakes.retry_dropped(options, timer, attempt)).await
    }
}
