//! A finished login on one hop, held by the native client or by the system's `ssh`.

mod channel;
mod idle_channels;
mod native;
mod stream;

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

pub use self::native::NativeConnection;
pub use self::stream::SshStream;
use super::config::HopOptions;
use super::faults::cannot_connect;
use super::system::{ControlMaster, THROUGH_SSH};
use super::timer::ConnectTimer;
use crate::protocol::Fault;
use crate::transport::HostProcess;

/// How often we ping a jump host while the timer of a host behind it is running.
const PING_INTERVAL: Duration = Duration::from_millis(500);

/// A hop is the target, or a jump host on the route to it.
#[derive(Clone)]
pub enum HopConnection {
    Native(Arc<NativeConnection>),
    System(Arc<ControlMaster>),
}

impl HopConnection {
    pub fn options(&self) -> &Arc<HopOptions> {
        match self {
            Self::Native(connection) => &connection.options,
            Self::System(master) => master.options(),
        }
    }

    pub fn native(&self) -> Option<Arc<NativeConnection>> {
        match self {
            Self::Native(connection) => Some(connection.clone()),
            Self::System(_) => None,
        }
    }

    pub fn is_closed(&self) -> bool {
        match self {
            Self::Native(connection) => connection.handle.is_closed(),
            Self::System(master) => master.is_closed(),
        }
    }

    /// If this hop or one of its jump hosts uses the system's `ssh`, says why.
    pub fn fallback(&self) -> Option<String> {
        match self {
            Self::System(master) => Some(format!("{THROUGH_SSH}{}", master.reason())),
            Self::Native(connection) => {
                let jump = connection.jump_host.as_ref()?;
                Some(format!("jump host {} {}", jump.options().target.host, jump.fallback()?))
            }
        }
    }

    /// Returns `None` if the host allows no more sessions on this login.
    pub async fn exec(
        &self,
        command: &str,
        timer: &ConnectTimer,
    ) -> Result<Option<HostProcess>, Fault> {
        timer.set_step("opening a session");
        let connection = match self {
            Self::Native(connection) => connection,
            Self::System(master) => return master.exec(command).await,
        };
        let jump = connection.jump_host.as_ref().and_then(Self::native);
        let opened = tokio::select! {
            opened = connection.open_session() => opened,
            never = pause_during_stalls(jump, timer, |_| pending()) => never,
        };
        match opened {
            Ok(channel) => Ok(Some(channel::start(connection.clone(), channel, command))),
            Err(russh::Error::ChannelOpenFailure(_)) => Ok(None),
            Err(_) => Err(cannot_connect(connection.end.reason().await)),
        }
    }
}

/// Pauses `timer` whenever the jump host has not answered a ping. While sshd looks up the name for
/// one tunnel it serves no others, and that delay is not this host's fault. Returns only if
/// `meanwhile` finishes before the ping is answered.
pub async fn pause_during_stalls<F: Future>(
    jump: Option<Arc<NativeConnection>>,
    timer: &ConnectTimer,
    meanwhile: impl Fn(Arc<NativeConnection>) -> F,
) -> F::Output {
    let Some(jump) = jump else { return pending().await };
    loop {
        tokio::time::sleep(PING_INTERVAL).await;
        tokio::select! {
            _ = timer.paused(jump.handle.send_ping()) => {}
            done = meanwhile(jump.clone()) => return done,
        }
    }
}
