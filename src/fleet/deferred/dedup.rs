//! Finds out which hosts of one command share a queue, so that the command runs once on each queue.
//!
//! Each host has a secret ticket. The first host to open a queue leaves its ticket in the queue's
//! folder. A host that finds another's ticket there waits for that host, and copies its status.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::json;
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::QueueResult;
use crate::fleet::WorkContext;
use crate::inventory::{Host, HostName};
use crate::journal::QueueCursor;
use crate::ops::deferred::{QueueClient, first_collect, unique_name};
use crate::protocol::deferred::{DeferredRun, IntentBatch, QueueIdentity, QueueMode, QueueVisit};
use crate::protocol::{Fault, Outcome, Status, digest};
use crate::session::HostConnection;

#[derive(PartialEq)]
pub(super) enum QueuePurpose {
    Read,
    Create,
    /// Each host has tasks of its own to create, even if it shares its queue.
    CreateShare,
    Collect {
        cursor: String,
    },
    Prune,
}

/// The host through which the command ran on a queue, with its status and error.
type FirstOutcome = Option<(HostName, Status, Option<Fault>)>;

pub(super) struct QueueDedup {
    pub mode: QueueMode,
    purpose: QueuePurpose,
    /// Names this command in the queues' folders. `None` if every host is to run the command.
    token: Option<String>,
    /// Tickets derive from this. No host receives it, so a host cannot forge another's ticket.
    secret: String,
    /// Keyed by ticket. An entry is locked while the command runs on that host's queue.
    first_outcomes: HashMap<String, Arc<Mutex<FirstOutcome>>>,
}

pub(super) struct OpenQueue {
    pub queue: QueueClient,
    pub host: Arc<Host>,
    /// The first page of a collect, if the toybox has sent it as the queue was opened.
    pub first_page: Option<IntentBatch<DeferredRun>>,
    id: Option<String>,
    mode: QueueMode,
}

/// An open queue that no other host of this command is using.
pub(super) struct QueueGuard {
    open: OpenQueue,
    first_outcome: OwnedMutexGuard<FirstOutcome>,
}

impl QueueDedup {
    pub fn new(mode: QueueMode, hosts: &[Host], purpose: QueuePurpose) -> Arc<Self> {
        let is_once_for_each = hosts.len() > 1 && purpose != QueuePurpose::CreateShare;
        let token = is_once_for_each.then(|| unique_name("round"));
        let mut secret = [0; 16];
        getrandom::fill(&mut secret).expect("the system has random numbers");
        let secret = data_encoding::HEXLOWER.encode(&secret);
        let first_outcomes =
            hosts.iter().map(|host| (ticket(&secret, host), Arc::default())).collect();
        Arc::new(Self { mode, purpose, token, secret, first_outcomes })
    }

    /// Opens the host's queue. If another host opened the same queue first, waits for that host.
    pub async fn open_queue(
        &self,
        context: &WorkContext,
        connection: HostConnection,
    ) -> Result<QueueGuard, Fault> {
        let creates = matches!(self.purpose, QueuePurpose::Create | QueuePurpose::CreateShare);
        if creates {
            // With a bad argument, codex-toys fails to start, and its error does not name the cure.
            connection.launch().check_codex_args()?;
        }
        let host = context.host.clone();
        let identifies = self.purpose != QueuePurpose::Read || self.token.is_some();
        let ticket = ticket(&self.secret, &host);
        let mut first_outcome = self.first_outcomes[&ticket].clone().lock_owned().await;
        let (queue, QueueIdentity { id, first }, first_page) = if identifies {
            let collect = match &self.purpose {
                QueuePurpose::Collect { cursor } => Some(first_collect(cursor)),
                _ => None,
            };
            let token = self.token.clone();
            let visit =
                QueueVisit { creates_folder: creates, token, ticket: ticket.clone(), collect };
            let (queue, reply) =
                Box::pin(QueueClient::open_and_visit(connection, self.mode, visit)).await?;
            (queue, reply.identity, reply.collected)
        } else {
            let queue = Box::pin(QueueClient::open(connection, self.mode)).await?;
            (queue, QueueIdentity::default(), None)
        };
        let other = first.filter(|first| *first != ticket);
        if let Some(first) = other.and_then(|other| self.first_outcomes.get(&other)) {
            drop(first_outcome);
            first_outcome = first.clone().lock_owned().await;
        }
        let open = OpenQueue { queue, host, first_page, id, mode: self.mode };
        Ok(QueueGuard { open, first_outcome })
    }
}

impl QueueGuard {
    /// Runs `op` once per queue. If another host's `op` failed or was dropped, it runs again.
    pub async fn run_once<T, F>(
        mut self,
        op: impl FnOnce(OpenQueue) -> F,
    ) -> Result<Outcome<QueueResult<T>>, Fault>
    where
        F: Future<Output = Result<Outcome<T>, Fault>>,
    {
        if let Some((first, status, error)) = self.first_outcome.clone() {
            tracing::debug!(host = %self.open.host.name, %first, "the hosts share a queue");
            let result = Some(QueueResult { shared_with: Some(first), reply: None });
            return Ok(Outcome { status, error, result });
        }
        let name = self.open.host.name.clone();
        let Outcome { status, result, error } = op(self.open).await?;
        *self.first_outcome = Some((name, status, error.clone()));
        let result = result.map(|reply| QueueResult { shared_with: None, reply: Some(reply) });
        Ok(Outcome { status, result, error })
    }
}

impl OpenQueue {
    pub fn queue_cursor(&self, cursor: &str) -> QueueCursor {
        let host = host_key(&self.host, self.mode);
        let queue = self.id.as_ref().map_or_else(|| host.clone(), |id| digest(&[id]));
        QueueCursor { queue, cursor: cursor.to_owned(), host }
    }
}

/// The value that a host leaves in its queue's folder, for hosts that open the queue later.
fn ticket(secret: &str, host: &Host) -> String {
    digest(&[secret, host.name.as_str()])
}

/// Identifies a host in the journal. The name is not enough: `local` differs in each folder.
pub(super) fn host_key(host: &Host, mode: QueueMode) -> String {
    digest(&[&json!([host.name, host.launch.cwd, mode]).to_string()])
}
