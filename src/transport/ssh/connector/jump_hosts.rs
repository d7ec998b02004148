//! Shares one login on a jump host among the hosts behind it, and logs in again if that one stalls.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::HopConnector;
use crate::protocol::FaultCode;
use crate::transport::ssh::config::HopOptions;
use crate::transport::ssh::failure::{ConnectFailure, ConnectResult};
use crate::transport::ssh::hop::{HopConnection, NativeConnection};
use crate::transport::ssh::penalties::ClientKind;
use crate::transport::ssh::system::ControlMaster;
use crate::transport::ssh::timer::ConnectTimer;

/// Each tunnel takes a descriptor in one sshd process, whose limit is often 1,024.
const TUNNELS_PER_CONNECTION: usize = 500;
/// The system's `ssh` needs three descriptors for a tunnel, and may have only 256 on macOS.
const TUNNELS_PER_MASTER: usize = 64;
/// For this long after a jump host timed out, the hosts behind it fail without waiting for it.
const JUMP_TIMEOUT_LIFETIME: Duration = Duration::from_secs(5);
/// We log in again to a jump host that has been silent for this long.
const STALL_DELAY: Duration = Duration::from_secs(1);

/// The key is the jump host's options, which include its whole route, and the client for the next
/// hop, since the system's `ssh` cannot use a native login.
#[derive(Default)]
pub struct JumpHosts(DashMap<(Arc<HopOptions>, ClientKind), JumpSlot>);

type JumpSlot = Arc<Mutex<Option<JumpState>>>;

enum JumpState {
    Open(HopConnection),
    /// Callers that arrived before the instant get the same failure.
    Failed(ConnectFailure, Instant),
}

impl HopConnector {
    /// The shared login on a jump host. The waiting host's `timer` is paused meanwhile.
    pub(super) async fn jump(
        &self,
        options: &Arc<HopOptions>,
        next_client: ClientKind,
        timer: &ConnectTimer,
    ) -> ConnectResult<HopConnection> {
        timer.paused(self.shared_login(options, next_client, timer.limit)).await
    }

    /// The shared login on a jump host, for a next hop by the system's `ssh`.
    pub(super) async fn jump_master(
        &self,
        options: &Arc<HopOptions>,
        timer: &ConnectTimer,
    ) -> ConnectResult<Arc<ControlMaster>> {
        match self.jump(options, ClientKind::SystemSsh, timer).await? {
            HopConnection::System(master) => Ok(master),
            HopConnection::Native(_) => unreachable!("the login was told to use the system's ssh"),
        }
    }

    /// One caller logs in while the others wait.
    async fn shared_login(
        &self,
        options: &Arc<HopOptions>,
        next_client: ClientKind,
        limit: Duration,
    ) -> ConnectResult<HopConnection> {
        let asked = Instant::now();
        let slot = self.jump_hosts.0.entry((options.clone(), next_client)).or_default().clone();
        let mut slot = slot.lock().await;
        match &*slot {
            Some(JumpState::Open(hop))
                if !hop.is_closed() && has_room(hop) && self.still_trusts(hop) =>
            {
                return Ok(hop.clone());
            }
            Some(JumpState::Failed(failure, until)) if asked < *until => {
                return Err(failure.clone());
            }
            _ => {}
        }
        let timer = self.timer(&options.target, limit);
        let reason =
            (next_client == ClientKind::SystemSsh).then_some("a host behind it needs that");
        match timer.run(self.log_in(options, &timer, reason)).await {
            Ok(hop) => {
                if let HopConnection::System(master) = &hop {
                    master.note_listed_keys(&self.trust);
                }
                *slot = Some(JumpState::Open(hop.clone()));
                Ok(hop)
            }
            Err(failure) => {
                let lifetime = match &failure {
                    ConnectFailure::Final(fault) if fault.code == FaultCode::ConnectTimeout => {
                        JUMP_TIMEOUT_LIFETIME
                    }
                    _ => Duration::ZERO,
                };
                let failure = failure.of_jump_host(&options.target.host);
                *slot = Some(JumpState::Failed(failure.clone(), Instant::now() + lifetime));
                Err(failure)
            }
        }
    }

    /// Logs in again to a stalled jump host, for one host alone, since any waiting host may be the
    /// cause of the stall. Never returns if that login needs the user or fails, so that the host
    /// keeps waiting on the stalled connection.
    pub(super) async fn extra_login(
        &self,
        stalled: Arc<NativeConnection>,
        limit: Duration,
    ) -> HopConnection {
        if !stalled.needed_user {
            tokio::time::sleep(STALL_DELAY).await;
            tracing::debug!(host = %stalled.options, "the jump host is silent; logging in again");
            let timer = self.timer(&stalled.options.target, limit);
            if let Ok(hop) = timer.run(self.log_in(&stalled.options, &timer, None)).await {
                return hop;
            }
        }
        pending().await
    }

    /// Gives later hosts an extra login that has worked. Does nothing if the slot is locked.
    pub(super) fn share_login(&self, extra_login: HopConnection) {
        let key = (extra_login.options().clone(), ClientKind::Native);
        if let Some(slot) = self.jump_hosts.0.get(&key)
            && let Ok(mut slot) = slot.try_lock()
        {
            *slot = Some(JumpState::Open(extra_login));
        }
    }

    /// Whether the native client has, or has tried to get, a login on this jump host.
    pub fn has_tried_jump_host(&self, options: &Arc<HopOptions>) -> bool {
        self.jump_hosts.0.contains_key(&(options.clone(), ClientKind::Native))
    }

    /// Gives the hosts behind a jump host a login that was made for an earlier command.
    pub fn adopt_jump_host(&self, login: HopConnection) {
        let for_ssh = matches!(login, HopConnection::System(_)).then_some(ClientKind::SystemSsh);
        for client in for_ssh.into_iter().chain([ClientKind::Native]) {
            let open = || Arc::new(Mutex::new(Some(JumpState::Open(login.clone()))));
            self.jump_hosts.0.entry((login.options().clone(), client)).or_insert_with(open);
        }
    }

    /// Checks each key on the route again, since known_hosts can change while a connection is open.
    pub fn still_trusts(&self, hop: &HopConnection) -> bool {
        match hop {
            HopConnection::Native(connection) => {
                let listing = self.trust.listing(&connection.options);
                listing.require_readable().is_ok()
                    && listing.check_or_record(connection.host_key(), connection.address).is_ok()
                    && connection.jump_host.as_ref().is_none_or(|jump| self.still_trusts(jump))
            }
            HopConnection::System(master) => master.is_still_listed(&self.trust),
        }
    }
}

fn has_room(hop: &HopConnection) -> bool {
    match hop {
        HopConnection::Native(native) => Arc::strong_count(native) <= TUNNELS_PER_CONNECTION,
        HopConnection::System(master) => Arc::strong_count(master) <= TUNNELS_PER_MASTER,
    }
}
