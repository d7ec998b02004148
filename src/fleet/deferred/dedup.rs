//! One command's round of the queues, in which hosts find out that they share one.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::json;
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::QueueResult;
use crate::fleet::Visit;
use crate::inventory::{Host, HostName};
use crate::journal::Inbox;
use crate::ops::deferred::{QueueClient, QueueIdentity, unique_name};
use crate::protocol::deferred::QueueMode;
use crate::protocol::{Fault, Outcome, Status, digest};
use crate::session::Site;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum QueuePurpose {
    Read,
    Create,
    Collect,
    Prune,
}

/// The host that has dealt with a queue, and how that ended.
type FirstOutcome = Option<(HostName, Status, Option<Fault>)>;

pub(super) struct QueueDedup {
    mode: QueueMode,
    purpose: QueuePurpose,
    /// `None` for a single host, which shares with nobody.
    token: Option<String>,
    /// No host is told this, so none can name another's ticket without sharing its queue.
    secret: String,
    /// By ticket. Each is locked while its host is at work on a queue that it came to first.
    first_outcomes: HashMap<String, Arc<Mutex<FirstOutcome>>>,
}

/// A host's queue, open.
pub(super) struct OpenQueue {
    pub queue: QueueClient,
    pub host: Arc<Host>,
    id: Option<String>,
    mode: QueueMode,
}

pub(super) struct QueueGuard {
    open: OpenQueue,
    first_outcome: OwnedMutexGuard<FirstOutcome>,
}

impl QueueDedup {
    pub fn new(mode: QueueMode, hosts: &[Host], purpose: QueuePurpose) -> Arc<Self> {
        let token = (hosts.len() > 1).then(|| unique_name("round"));
        let mut secret = [0; 16];
        getrandom::fill(&mut secret).expect("the system has random numbers");
        let secret = data_encoding::HEXLOWER.encode(&secret);
        let first_outcomes =
            hosts.iter().map(|host| (ticket(&secret, host), Arc::default())).collect();
        Arc::new(Self { mode, purpose, token, secret, first_outcomes })
    }

    /// Opens the host's queue, and waits for any host that came to the same one first.
    pub async fn open_queue(&self, visit: &Visit, site: Site) -> Result<QueueGuard, Fault> {
        if self.purpose == QueuePurpose::Create {
            // codex-toys would not even start with such an argument, and would not name the cure.
            site.launch().check_codex_args()?;
        }
        let host = visit.host.clone();
        let queue = QueueClient::open(site, self.mode).await?;
        let ticket = ticket(&self.secret, &host);
        let mut first_outcome = self.first_outcomes[&ticket].clone().lock_owned().await;
        // codex-toys makes the folder when it collects, and the journal needs its id before that.
        let creates_folder = self.purpose == QueuePurpose::Create
            || (self.purpose == QueuePurpose::Collect && !queue.is_builtin());
        let QueueIdentity { id, first } = match (self.purpose, self.token.as_deref()) {
            (QueuePurpose::Read, None) => QueueIdentity::default(),
            (_, token) => queue.identify(creates_folder, token, &ticket).await?,
        };
        let other = first.filter(|first| *first != ticket);
        if let Some(first) = other.and_then(|other| self.first_outcomes.get(&other)) {
            drop(first_outcome);
            first_outcome = first.clone().lock_owned().await;
        }
        Ok(QueueGuard { open: OpenQueue { queue, host, id, mode: self.mode }, first_outcome })
    }
}

impl QueueGuard {
    /// Runs `op`, unless another host has dealt with the queue. One that was cut off has not.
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
    pub fn inbox(&self, cursor: &str) -> Inbox {
        let host = host_key(&self.host, self.mode);
        let queue = self.id.as_ref().map_or_else(|| host.clone(), |id| digest(&[id]));
        Inbox { queue, cursor: cursor.to_owned(), host }
    }
}

/// What a host leaves in its queue's folder, for those that come after it.
fn ticket(secret: &str, host: &Host) -> String {
    digest(&[secret, host.name.as_str()])
}

/// A name alone will not do: `local` is another workspace in each folder.
pub(super) fn host_key(host: &Host, mode: QueueMode) -> String {
    digest(&[&json!([host.name, host.launch.cwd, mode]).to_string()])
}
