//! Opens session channels ahead of need, so that only a connection's first commands wait a round trip
//! for one. A channel that has no command yet starts no process on the host.

use std::collections::VecDeque;
use std::sync::Mutex;

use futures::FutureExt;
use russh::client::Msg;
use russh::{Channel, ChannelMsg};
use tokio::task::JoinHandle;

/// A turn starts Codex and a shell for git at the same time.
const IDLE_CHANNELS: usize = 2;

pub type OpenedChannel = Result<Channel<Msg>, russh::Error>;

#[derive(Default)]
pub struct IdleChannels(Mutex<IdleChannelState>);

#[derive(Default)]
struct IdleChannelState {
    requested: VecDeque<JoinHandle<OpenedChannel>>,
    /// Set once the host has refused a channel. We then ask for no more than we need.
    is_limited: bool,
}

impl IdleChannels {
    /// Takes a channel, and requests its replacement with `open`. `None` if all idle ones were refused
    /// or have closed, so that an idle one never keeps a command from a session.
    pub async fn take(&self, open: impl Fn() -> JoinHandle<OpenedChannel>) -> Option<Channel<Msg>> {
        let state = || self.0.lock().expect("no holder panics");
        {
            let mut state = state();
            while !state.is_limited && state.requested.len() <= IDLE_CHANNELS {
                state.requested.push_back(open());
            }
        }
        loop {
            let requested = state().requested.pop_front()?;
            match requested.await {
                Ok(Ok(mut channel)) => {
                    if is_open(&mut channel) {
                        return Some(channel);
                    }
                }
                _ => state().is_limited = true,
            }
        }
    }
}

/// sshd's ChannelTimeout closes an idle channel.
fn is_open(channel: &mut Channel<Msg>) -> bool {
    while let Some(message) = channel.wait().now_or_never() {
        if matches!(message, None | Some(ChannelMsg::Eof | ChannelMsg::Close)) {
            return false;
        }
    }
    true
}
