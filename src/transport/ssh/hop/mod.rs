//! hop

mod channel;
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
use crate::transport::Process;

/// How often a jump host is asked for a sign of life while a host behind it is on the clock.
const PING_INTERVAL: Duration = Duration::from_millis(500);

/// A login on one machine: the target, or a jump host on the way to it.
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

    /// Says why, if this login or one that carries it is held by the system's `ssh`.
    pub fn fallback(&self) -> Option<String> {
        match self {
            Self::System(master) => Some(format!("{THROUGH_SSH}{}", master.reason())),
            Self::Native(connection) => {
                let jump = connection.jump_host.as_ref()?;
                Some(format!("jump host {} {}", jump.options().target.host, jump.fallback()?))
            }
        }
    }

    /// `None` if the host allows no more sessions on this login.
    pub async fn exec(
        &self,
        command: &str,
        timer: &ConnectTimer,
    ) -> Result<Option<Process>, Fault> {
        timer.set_step("opening a session");
        let connection = match self {
            Self::Native(connection) => connection,
            Self::System(master) => return master.exec(command).await,
        };
        let jump = connection.jump_host.as_ref().and_then(Self::native);
        let opened = tokio::select! {
            opened = connection.handle.channel_open_session() => opened,
            never = pause_during_stalls(jump, timer, |_| pending()) => never,
        };
        match opened {
            Ok(channel) => Ok(Some(channel::start(connection.clone(), channel, command))),
            Err(russh::Error::ChannelOpenFailure(_)) => Ok(None),
            Err(_) => Err(cannot_connect(connection.end.reason().await)),
        }
    }
}

/// sshd serves none of a connection's tunnels while it looks up the name for one of them. That time is
/// not this host's, so its clock stands whenever the jump host owes us an answer. Ends only if
/// `meanwhile` does before that answer comes.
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
