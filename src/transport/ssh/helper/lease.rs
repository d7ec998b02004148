//! A command's lease on one of the helper's logins, and the shells that it asks for there.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::client::{HelperAttachment, HelperClient};
use super::wire::{
    FrameReader, FrameWriter, HelperRequest, LeaseEvent, LeaseRequest, ShellEvent, ShellSource,
};
use crate::clock;
use crate::protocol::Fault;
use crate::transport::ssh::config::HopOptions;
use crate::transport::ssh::faults::cannot_connect;

/// We ask whether a link is alive only once a reply is this late.
const PROBE_DELAY: Duration = Duration::from_millis(400);
pub const HELPER_LOST: &str = "the helper that kept the connection has ended, or does not answer";

/// Dropping it ends the lease, and abandons its shells.
pub struct LoginLease {
    pub helper: Arc<HelperAttachment>,
    pub is_reused: bool,
    pub fallback: Option<String>,
    pub notes: BTreeMap<String, String>,
    id: u64,
    timeout: Duration,
    writer: FrameWriter,
    has_closed: AtomicBool,
}

pub struct LeasedShell {
    pub lease: Arc<LoginLease>,
    pub reader: FrameReader,
    pub writer: FrameWriter,
    /// The ticket that the shell is claiming, before which it runs nothing.
    pub ticket: Option<String>,
}

impl LoginLease {
    /// `None` if this command must log in by itself.
    pub async fn take(
        client: &HelperClient,
        options: &Arc<HopOptions>,
        timeout: Duration,
        persist: Duration,
    ) -> Option<Result<Arc<Self>, Fault>> {
        // If the helper dies meanwhile, one more is tried.
        for _ in 0..2 {
            let helper = client.attachment(options).await?;
            let request =
                LeaseRequest { command: helper.id, options: options.clone(), timeout, persist };
            let taking = Box::pin(Self::ask(client, &helper, request));
            if let Some(taken) = helper.unless_lost(taking).await {
                return Some(taken.map(Arc::new));
            }
        }
        None
    }

    async fn ask(
        client: &HelperClient,
        helper: &Arc<HelperAttachment>,
        request: LeaseRequest,
    ) -> Option<Result<Self, Fault>> {
        let timeout = request.timeout;
        let notices =
            client.connector.notice_registry.start_wait(&request.options.target.to_string());
        let (mut reader, writer) = helper.request(&HelperRequest::Lease(Box::new(request))).await?;
        let grant = loop {
            match reader.message().await? {
                LeaseEvent::Log(line) => tracing::debug!("{line}"),
                LeaseEvent::Notices(text) => {
                    notices.clear();
                    notices.append(text.as_bytes());
                }
                LeaseEvent::Refused(fault) => return Some(Err(fault)),
                LeaseEvent::Granted(grant) => break grant,
            }
        };
        notices.clear();
        Some(Ok(Self {
            helper: helper.clone(),
            is_reused: grant.is_reused,
            fallback: grant.fallback,
            notes: grant.notes,
            id: grant.id,
            timeout,
            writer,
            has_closed: AtomicBool::new(false),
        }))
    }

    pub fn is_closed(&self) -> bool {
        self.has_closed.load(Ordering::Relaxed) || self.helper.is_gone()
    }

    pub fn note_closed(&self, is_closed: bool) {
        self.has_closed.fetch_or(is_closed, Ordering::Relaxed);
    }

    pub async fn remember(&self, key: &str, value: &str) {
        self.helper.unless_lost(async { self.writer.message(&(key, value)).await.ok() }).await;
    }

    /// After an error, nothing has started.
    pub async fn shell(self: &Arc<Self>, source: ShellSource) -> Result<LeasedShell, Fault> {
        let open = async {
            let request = HelperRequest::Shell { lease: self.id, source };
            let (mut reader, writer) = self.helper.request(&request).await?;
            match reader.message().await? {
                ShellEvent::Opened { ticket } => {
                    Some(Ok(LeasedShell { lease: self.clone(), reader, writer, ticket }))
                }
                ShellEvent::Refused { fault, is_login_closed } => {
                    self.note_closed(is_login_closed);
                    Some(Err(fault))
                }
                ShellEvent::Claim(_) | ShellEvent::Exited { .. } => None,
            }
        };
        tokio::select! {
            opened = self.helper.unless_lost(open) => {
                opened.unwrap_or_else(|| Err(cannot_connect(HELPER_LOST)))
            }
            () = self.silence(), if self.is_reused => {
                Err(cannot_connect("the kept connection stopped answering"))
            }
        }
    }

    /// Ends if the link turns out to be dead. The lease is then closed.
    pub async fn silence(&self) {
        let probe = async || {
            let (mut reader, _writer) =
                self.helper.request(&HelperRequest::Probe { lease: self.id }).await?;
            reader.message::<bool>().await
        };
        loop {
            clock::sleep(PROBE_DELAY.min(self.timeout / 4)).await;
            if self.helper.unless_lost(probe()).await != Some(true) {
                tracing::debug!("the kept connection does not answer");
                return self.note_closed(true);
            }
        }
    }
}
