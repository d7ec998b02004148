//! The user's SSH agent. It may wait for a touch or a click, so its time is not the host's.

use std::path::Path;
use std::time::Duration;

use russh::keys::agent::client::AgentClient;
use russh::keys::agent::{AgentIdentity, AgentSessionBinding};
use russh::keys::{Error, HashAlg};
use tokio::net::UnixStream;
use tokio::sync::Semaphore;

use crate::transport::ssh::clock::Clock;

/// Agents answer in turn, and their listen queues are short.
const REQUESTS_AT_ONCE: usize = 4;
const PATIENCE: Duration = Duration::from_secs(120);

pub struct Agents(Semaphore);

/// One host's connection to the agent.
pub struct Agent(AgentClient<UnixStream>);

impl Default for Agents {
    fn default() -> Self {
        Self(Semaphore::new(REQUESTS_AT_ONCE))
    }
}

impl Agents {
    pub async fn list(
        &self,
        socket: &Path,
        binding: Option<&AgentSessionBinding>,
        clock: &Clock,
    ) -> Result<(Agent, Vec<AgentIdentity>), String> {
        let request = async {
            let mut agent = AgentClient::connect(UnixStream::connect(socket).await?);
            if let Some(binding) = binding {
                // Keys added with `ssh-add -h` need it. Other agents refuse, and a few hang up.
                if let Err(Error::IO(_)) = agent.bind_session(binding, false).await {
                    agent = AgentClient::connect(UnixStream::connect(socket).await?);
                }
            }
            let identities = agent.request_identities().await?;
            Ok((Agent(agent), identities))
        };
        self.in_turn(request, clock).await
    }

    /// `data` with its signature appended.
    pub async fn sign(
        &self,
        agent: &mut Agent,
        identity: &AgentIdentity,
        hash: Option<HashAlg>,
        data: Vec<u8>,
        clock: &Clock,
    ) -> Result<Vec<u8>, String> {
        self.in_turn(agent.0.sign_request(identity, hash, data), clock).await
    }

    async fn in_turn<T>(
        &self,
        request: impl Future<Output = Result<T, Error>>,
        clock: &Clock,
    ) -> Result<T, String> {
        let request = async {
            let _turn = self.0.acquire().await;
            tokio::time::timeout(PATIENCE, request).await
        };
        match clock.paused(request).await {
            Ok(answer) => answer.map_err(|error| error.to_string()),
            Err(_) => Err(format!("no answer in {PATIENCE:?}")),
        }
    }
}
