//! hop

mod channel;
mod native;
mod stream;

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

pub use self::native::Wire;
pub use self::stream::Stream;
use super::config::Options;
use super::faults::cannot_connect;
use super::system::{Master, THROUGH_SSH};
use super::timer::Clock;
use crate::protocol::Fault;
use crate::transport::Process;

/// How often a jump host is asked for a sign of life while a host behind it is on the clock.
const PING_INTERVAL: Duration = Duration::from_millis(500);

/// A login on one machine: the target, or a jump host on the way to it.
#[derive(Clone)]
pub enum Hop {
    Native(Arc<Wire>),
    System(Arc<Master>),
}

impl Hop {
    pub fn options(&self) -> &Arc<Options> {
        match self {
            Self::Native(wire) => &wire.options,
            Self::System(master) => master.options(),
        }
    }

    pub fn native(&self) -> Option<Arc<Wire>> {
        match self {
            Self::Native(wire) => Some(wire.clone()),
            Self::System(_) => None,
        }
    }

    pub fn is_closed(&self) -> bool {
        match self {
            Self::Native(wire) => wire.handle.is_closed(),
            Self::System(master) => master.is_closed(),
        }
    }

    /// Says why, if this login or one that carries it is held by the system's `ssh`.
    pub fn fallback(&self) -> Option<String> {
        match self {
            Self::System(master) => Some(format!("{THROUGH_SSH}{}", master.reason())),
            Self::Native(wire) => {
                let jump = wire.through.as_ref()?;
                Some(format!("jump host {} {}", jump.options().target.host, jump.fallback()?))
            }
        }
    }

    /// `None` if the host allows no more sessions on this login.
    pub async fn exec(&self, command: &str, clock: &Clock) -> Result<Option<Process>, Fault> {
        clock.doing("opening a session");
        let wire = match self {
            Self::Native(wire) => wire,
            Self::System(master) => return master.exec(command).await,
        };
        let jump = wire.through.as_ref().and_then(Self::native);
        let opened = tokio::select! {
            opened = wire.handle.channel_open_session() => opened,
            never = excuse_stalls(jump, clock, |_| pending()) => never,
        };
        match opened {
            Ok(channel) => Ok(Some(channel::start(wire.clone(), channel, command))),
            Err(russh::Error::ChannelOpenFailure(_)) => Ok(None),
            Err(_) => Err(cannot_connect(wire.end.reason().await)),
        }
    }
}

/// sshd serves none of a connection's tunnels while it looks up the name for one of them. That time is
/// not this host's, so its clock stands whenever the jump host owes us an answer. Ends only if
/// `meanwhile` does before that answer comes.
pub async fn excuse_stalls<F: Future>(
    jump: Option<Arc<Wire>>,
    clock: &Clock,
    meanwhile: impl Fn(Arc<Wire>) -> F,
) -> F::Output {
    let Some(jump) = jump else { return pending().await };
    loop {
        tokio::time::sleep(PING_INTERVAL).await;
        tokio::select! {
            _ = clock.paused(jump.handle.send_ping()) => {}
            done = meanwhile(jump.clone()) => return done,
        }
    }
}
