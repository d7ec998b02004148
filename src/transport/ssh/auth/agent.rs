//! Queues the calls to the user's SSH agent, and lists its keys. The agent may wait for a touch or
//! a click, so the connect timer is paused during each call.

use std::io;
use std::path::Path;
use std::time::Duration;

use russh::keys::agent::client::AgentClient;
use russh::keys::agent::{AgentIdentity, AgentSessionBinding};
use russh::keys::{Certificate, Error, PublicKey};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::Semaphore;

use crate::transport::ssh::timer::ConnectTimer;

/// An agent answers one call at a time, and its listen queue is short.
const REQUESTS_AT_ONCE: usize = 4;
const AGENT_TIMEOUT: Duration = Duration::from_secs(120);
const REQUEST_IDENTITIES: u8 = 11;
const IDENTITIES_ANSWER: u8 = 12;
/// OpenSSH's limit on the size of an agent message.
const MESSAGE_LIMIT: u32 = 256 * 1024;

#[derive(Default)]
pub struct HeldKeys {
    pub identities: Vec<AgentIdentity>,
    /// Whether the agent also holds a key or certificate that we cannot read.
    pub has_unreadable: bool,
}

pub struct AgentQueue(Semaphore);

pub type AgentConnection = AgentClient<UnixStream>;

impl Default for AgentQueue {
    fn default() -> Self {
        Self(Semaphore::new(REQUESTS_AT_ONCE))
    }
}

impl AgentQueue {
    pub async fn list(
        &self,
        socket: &Path,
        binding: Option<&AgentSessionBinding>,
        timer: &ConnectTimer,
    ) -> Result<(AgentConnection, HeldKeys), String> {
        let request = async {
            let mut stream = UnixStream::connect(socket).await?;
            // Keys from `ssh-add -h` need the binding. Some agents refuse it, and a few hang up.
            if let Some(binding) = binding {
                let bound = AgentClient::connect(&mut stream).bind_session(binding, false).await;
                if let Err(Error::IO(_)) = bound {
                    stream = UnixStream::connect(socket).await?;
                }
            }
            let held = request_keys(&mut stream).await?;
            Ok((AgentClient::connect(stream), held))
        };
        self.run_queued(request, timer).await
    }

    pub async fn run_queued<T>(
        &self,
        request: impl Future<Output = Result<T, Error>>,
        timer: &ConnectTimer,
    ) -> Result<T, String> {
        let request = async {
            let _permit = self.0.acquire().await;
            tokio::time::timeout(AGENT_TIMEOUT, request).await
        };
        match timer.paused(request).await {
            Ok(answer) => answer.map_err(|error| error.to_string()),
            Err(_) => Err(format!("no answer in {AGENT_TIMEOUT:?}")),
        }
    }
}

/// Replaces russh's call, which fails entirely over one unreadable key or non-UTF-8 comment.
async fn request_keys(agent: &mut UnixStream) -> io::Result<HeldKeys> {
    agent.write_all(&[0, 0, 0, 1, REQUEST_IDENTITIES]).await?;
    let message = read_string(agent).await?;
    let mut message = message.as_slice();
    let mut held = HeldKeys::default();
    if message.read_u8().await? != IDENTITIES_ANSWER {
        return Ok(held);
    }
    for _ in 0..message.read_u32().await? {
        let blob = read_string(&mut message).await?;
        let _comment = read_string(&mut message).await?;
        let certificate = Certificate::from_bytes(&blob).ok().map(AgentIdentity::from);
        let key = || {
            let key = PublicKey::from_bytes(&blob).ok()?;
            (!key.algorithm().as_str().contains("-cert-")).then(|| key.into())
        };
        match certificate.or_else(key) {
            Some(identity) => held.identities.push(identity),
            None => held.has_unreadable = true,
        }
    }
    Ok(held)
}

async fn read_string(stream: &mut (impl AsyncReadExt + Unpin)) -> io::Result<Vec<u8>> {
    let length = stream.read_u32().await?;
    if length > MESSAGE_LIMIT {
        return Err(io::Error::other("its answer is too long"));
    }
    let mut bytes = vec![0; length as usize];
    stream.read_exact(&mut bytes).await?;
    Ok(bytes)
}
