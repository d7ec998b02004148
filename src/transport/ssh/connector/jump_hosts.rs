//! Shares one login on a jump host among all the hosts behind it, and goes round one that stalls.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::Connector;
use crate::protocol::Code;
use crate::transport::ssh::config::Options;
use crate::transport::ssh::failure::Failure;
use crate::transport::ssh::hop::{Hop, Wire};
use crate::transport::ssh::penalties::ClientKind;
use crate::transport::ssh::system::Master;
use crate::transport::ssh::timer::Clock;

/// Each tunnel takes a descriptor in one process on the jump host, which often may have 1,024.
const TUNNELS_A_CONNECTION: usize = 500;
/// The system's `ssh` needs three descriptors for a tunnel, and may have only 256 on macOS.
const TUNNELS_A_MASTER: usize = 64;
/// For so long after a jump host timed out, the hosts behind it fail without waiting for it again.
const JUMP_TIMEOUT_STANDS: Duration = Duration::from_secs(5);
/// A jump host that is silent for so long is worth another login.
const STALL: Duration = Duration::from_secs(1);

/// The options hold the jump host's own proxy, and so its whole route. The client is the one that
/// goes on from there, since the system's `ssh` cannot use a native login.
#[derive(Default)]
pub struct JumpHosts(DashMap<(Arc<Options>, ClientKind), JumpSlot>);

type JumpSlot = Arc<Mutex<Option<JumpState>>>;

enum JumpState {
    Open(Hop),
    /// Also the answer for all who asked before the instant.
    Failed(Failure, Instant),
}

impl Connector {
    /// The shared login on a jump host, for the native client to go on from.
    pub(super) async fn jump(&self, options: &Arc<Options>, clock: &Clock) -> Result<Hop, Failure> {
        clock.paused(self.shared_login(options, ClientKind::Native, clock.limit)).await
    }

    /// The shared login on a jump host, for the system's `ssh` to go on from.
    pub(super) async fn jump_master(
        &self,
        options: &Arc<Options>,
        clock: &Clock,
    ) -> Result<Arc<Master>, Failure> {
        match clock.paused(self.shared_login(options, ClientKind::SystemSsh, clock.limit)).await? {
            Hop::System(master) => Ok(master),
            Hop::Native(_) => unreachable!("the login was given a reason to use the system's ssh"),
        }
    }

    /// One caller logs in while the others wait.
    async fn shared_login(
        &self,
        options: &Arc<Options>,
        next_client: ClientKind,
        limit: Duration,
    ) -> Result<Hop, Failure> {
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
        let clock = self.clock(&options.target, limit);
        let reason =
            (next_client == ClientKind::SystemSsh).then_some("a host behind it needs that");
        match clock.run(self.log_in(options, &clock, reason)).await {
            Ok(hop) => {
                if let Hop::System(master) = &hop {
                    master.note_listed_keys(&self.trust);
                }
                *slot = Some(JumpState::Open(hop.clone()));
                Ok(hop)
            }
            Err(failure) => {
                let stands = match &failure {
                    Failure::Final(fault) if fault.code == Code::ConnectTimeout => {
                        JUMP_TIMEOUT_STANDS
                    }
                    _ => Duration::ZERO,
                };
                let failure = failure.of_jump_host(&options.target.host);
                *slot = Some(JumpState::Failed(failure.clone(), Instant::now() + stands));
                Err(failure)
            }
        }
    }

    /// A way round a stalled connection, for one host alone: any of those caught in the stall may be
    /// its cause. Never comes where a login would trouble the user or fails, so the host waits on.
    pub(super) async fn detour(&self, stalled: Arc<Wire>, limit: Duration) -> Hop {
        if !stalled.took_a_person {
            tokio::time::sleep(STALL).await;
            tracing::debug!(host = %stalled.options, "the jump host is silent; going round");
            let clock = self.clock(&stalled.options.target, limit);
            if let Ok(hop) = clock.run(self.log_in(&stalled.options, &clock, None)).await {
                return hop;
            }
        }
        pending().await
    }

    /// Sends later hosts through a detour that has worked. A busy slot is left to the next one.
    pub(super) fn share(&self, detour: Hop) {
        if let Some(slot) = self.jump_hosts.0.get(&(detour.options().clone(), ClientKind::Native))
            && let Ok(mut slot) = slot.try_lock()
        {
            *slot = Some(JumpState::Open(detour));
        }
    }

    /// known_hosts can change while a jump host's connection, or one that carries it, stays open.
    fn still_trusts(&self, hop: &Hop) -> bool {
        match hop {
            Hop::Native(wire) => {
                let listing = self.trust.listing(&wire.options);
                listing.require_readable().is_ok()
                    && listing.admit(wire.host_key(), wire.address).is_ok()
                    && wire.through.as_ref().is_none_or(|jump| self.still_trusts(jump))
            }
            Hop::System(master) => master.is_still_listed(&self.trust),
        }
    }
}

fn has_room(hop: &Hop) -> bool {
    match hop {
        Hop::Native(wire) => Arc::strong_count(wire) <= TUNNELS_A_CONNECTION,
        Hop::System(master) => Arc::strong_count(master) <= TUNNELS_A_MASTER,
    }
}
