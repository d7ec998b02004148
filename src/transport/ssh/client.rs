//! The public entry point of the SSH client: describes a target, connects to it, or scans its key.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use dashmap::DashMap;

use super::config::HopOptions;
use super::connection::SshConnection;
use super::connector::HopConnector;
use super::failure::ConnectFailure;
use super::helper::{HelperClient, KeptConnection};
use super::timer::ConnectTimer;
use super::{NewHostKey, SshClientSettings, SshTarget};
use crate::protocol::Fault;
use crate::transport::NoticeRegistry;

const DESCRIBE_LIMIT: Duration = Duration::from_secs(15);

/// All connections of one command share one client. Creating it does no I/O.
#[derive(Clone)]
pub struct SshClient {
    connector: Arc<HopConnector>,
    helper: Option<Arc<HelperClient>>,
    /// For each target whose latest connection used the system's `ssh`, the text that says why.
    fallbacks: Arc<DashMap<SshTarget, String>>,
    has_forwarded_agent: Arc<AtomicBool>,
}

impl SshClient {
    pub fn new(settings: SshClientSettings) -> Self {
        let notices = settings.notices.clone();
        let helper = settings.helper.clone();
        let connector = Arc::new(HopConnector::new(settings));
        let helper =
            helper.map(|helper| Arc::new(HelperClient::new(helper, connector.clone(), notices)));
        Self { connector, helper, fallbacks: Arc::default(), has_forwarded_agent: Arc::default() }
    }

    /// `user@address:port`, and `via …` for a jump or proxy, once ssh_config has been applied. After
    /// a connection, it also says whether that went through the system's `ssh`, and why.
    pub async fn describe(&self, target: &SshTarget) -> Result<String, Fault> {
        let timer = ConnectTimer::new(DESCRIBE_LIMIT);
        let options = timer.run(self.connector.resolver.resolve(target, &timer)).await?;
        Ok(match self.fallbacks.get(target) {
            Some(fallback) => format!("{options}, {}", *fallback),
            None => options.to_string(),
        })
    }

    /// Logs in from this process. `timeout` applies to each hop separately. Zero means no limit.
    pub async fn connect(
        &self,
        target: &SshTarget,
        timeout: Duration,
    ) -> Result<SshConnection, Fault> {
        let timer = self.connector.timer(target, timeout);
        let log_in = async {
            let options = self.connector.resolver.resolve(target, &timer).await?;
            self.connector.log_in(&options, &timer, None).await
        };
        let hop = Box::pin(timer.run(log_in)).await?;
        self.note_login(hop.options(), hop.fallback());
        Ok(SshConnection::new(self.connector.clone(), timeout, hop))
    }

    /// Gets a login from the helper, which then keeps it for `persist`. `None` if it cannot be kept.
    pub async fn connect_and_keep(
        &self,
        target: &SshTarget,
        timeout: Duration,
        persist: Duration,
    ) -> Result<Option<KeptConnection>, Fault> {
        let Some(helper) = self.helper.as_ref().filter(|_| !persist.is_zero()) else {
            return Ok(None);
        };
        let timer = ConnectTimer::new(timeout);
        let options = Box::pin(timer.run(self.connector.resolver.resolve(target, &timer))).await?;
        let kept = Box::pin(KeptConnection::open(helper, &options, timeout, persist)).await;
        let Some(connection) = kept.transpose()? else { return Ok(None) };
        self.note_login(&options, connection.fallback());
        Ok(Some(connection))
    }

    fn note_login(&self, options: &HopOptions, fallback: Option<String>) {
        match fallback {
            Some(fallback) => drop(self.fallbacks.insert(options.target.clone(), fallback)),
            None => drop(self.fallbacks.remove(&options.target)),
        }
        self.has_forwarded_agent.fetch_or(options.forward_agent.is_some(), Ordering::Relaxed);
    }

    /// Returns the first key on the route to `target` that known_hosts lacks, if there is one. It
    /// logs in to trusted jump hosts, but never to the target.
    pub async fn scan(
        &self,
        target: &SshTarget,
        timeout: Duration,
    ) -> Result<Option<NewHostKey>, Fault> {
        let timer = self.connector.timer(target, timeout);
        let scan = async {
            let options = self.connector.resolver.resolve(target, &timer).await?;
            self.connector.scan(&options, &timer).await
        };
        match Box::pin(timer.run(scan)).await {
            Ok(()) => Ok(None),
            Err(ConnectFailure::UnknownKey(key)) => Ok(Some(*key)),
            Err(failure) => Err(failure.into()),
        }
    }

    /// Adds a scanned key to known_hosts, unless another has been listed for the host since.
    pub fn trust(&self, key: &NewHostKey) -> Result<(), Fault> {
        self.connector.trust.record(key)
    }

    /// Whether any host has been given the user's agent, which it loses when we disconnect.
    pub fn has_forwarded_agent(&self) -> bool {
        self.has_forwarded_agent.load(Ordering::Relaxed)
    }

    /// Records that a `connect` command, such as `ssh -A`, has given a host the user's agent.
    pub fn note_forwarded_agent(&self) {
        self.has_forwarded_agent.store(true, Ordering::Relaxed);
    }

    pub fn notice_registry(&self) -> &NoticeRegistry {
        &self.connector.notice_registry
    }
}
