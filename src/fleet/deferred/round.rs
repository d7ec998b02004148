//! One command's round of the queues, in which hosts find out that they share one.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::json;
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::QueueResult;
use crate::fleet::Visit;
use crate::inventory::{Host, HostName};
use crate::journal::Inbox;
use crate::ops::deferred::{Identity, Queue, token_for};
use crate::protocol::deferred::Mode;
use crate::protocol::{Fault, Outcome, Status, digest};
use crate::session::Site;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Look,
    Create,
    Collect,
    Prune,
}

/// The host that has dealt with a queue, and how that ended.
type Verdict = Option<(HostName, Status, Option<Fault>)>;

pub(super) struct Round {
    mode: Mode,
    purpose: Purpose,
    /// `None` for a single host, which shares with nobody.
    token: Option<String>,
    /// No host is told this, so none can name another's ticket without sharing its queue.
    secret: String,
    /// By ticket. Each is locked while its host is at work on a queue that it came to first.
    verdicts: HashMap<String, Arc<Mutex<Verdict>>>,
}

/// A host's queue, open.
pub(super) struct Stop {
    pub queue: Queue,
    pub host: Arc<Host>,
    id: Option<String>,
    mode: Mode,
}

pub(super) struct Arrival {
    stop: Stop,
    verdict: OwnedMutexGuard<Verdict>,
}

impl Round {
    pub fn new(mode: Mode, hosts: &[Host], purpose: Purpose) -> Arc<Self> {
        let token = (hosts.len() > 1).then(|| token_for("round"));
        let mut secret = [0; 16];
        getrandom::fill(&mut secret).expect("the system has random numbers");
        let secret = data_encoding::HEXLOWER.encode(&secret);
        let verdicts = hosts.iter().map(|host| (ticket(&secret, host), Arc::default())).collect();
        Arc::new(Self { mode, purpose, token, secret, verdicts })
    }

    /// Opens the host's queue, and waits for any host that came to the same one first.
    pub async fn arrive(&self, visit: &Visit, site: Site) -> Result<Arrival, Fault> {
        if self.purpose == Purpose::Create {
            // codex-toys would not even start with such an argument, and would not name the cure.
            site.launch().check_codex_args()?;
        }
        let host = visit.host.clone();
        let queue = Queue::open(site, self.mode).await?;
        let ticket = ticket(&self.secret, &host);
        let mut verdict = self.verdicts[&ticket].clone().lock_owned().await;
        // codex-toys makes the folder when it collects, and the journal needs its id before that.
        let creates_folder = self.purpose == Purpose::Create
            || (self.purpose == Purpose::Collect && !queue.is_builtin());
        let Identity { id, first } = match (self.purpose, self.token.as_deref()) {
            (Purpose::Look, None) => Identity::default(),
            (_, token) => queue.identify(creates_folder, token, &ticket).await?,
        };
        let other = first.filter(|first| *first != ticket);
        if let Some(first) = other.and_then(|other| self.verdicts.get(&other)) {
            drop(verdict);
            verdict = first.clone().lock_owned().await;
        }
        Ok(Arrival { stop: Stop { queue, host, id, mode: self.mode }, verdict })
    }
}

impl Arrival {
    /// Runs `op`, unless another host has dealt with the queue. One that was cut off has not.
    pub async fn then<T, F>(
        mut self,
        op: impl FnOnce(Stop) -> F,
    ) -> Result<Outcome<QueueResult<T>>, Fault>
    where
        F: Future<Output = Result<Outcome<T>, Fault>>,
    {
        if let Some((first, status, error)) = self.verdict.clone() {
            tracing::debug!(host = %self.stop.host.name, %first, "the hosts share a queue");
            let result = Some(QueueResult { shared_with: Some(first), reply: None });
            return Ok(Outcome { status, error, result });
        }
        let name = self.stop.host.name.clone();
        let Outcome { status, result, error } = op(self.stop).await?;
        *self.verdict = Some((name, status, error.clone()));
        let result = result.map(|reply| QueueResult { shared_with: None, reply: Some(reply) });
        Ok(Outcome { status, result, error })
    }
}

impl Stop {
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
pub(super) fn host_key(host: &Host, mode: Mode) -> String {
    digest(&[&json!([host.name, host.launch.cwd, mode]).to_string()])
}
