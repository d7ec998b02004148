//! Runs a queue command on many hosts, and returns one result for each host. If several hosts share
//! a queue, the command runs through one of them, and the others' results name that host.

mod collect;
mod create;
mod dedup;
mod planner;
mod save;
mod schedules;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use tokio_util::sync::CancellationToken;

pub use self::collect::PendingDelivery;
use self::dedup::{OpenQueue, QueueDedup, QueuePurpose};
pub use self::planner::RunPlanner;
use super::job::JobAdopter;
use super::{CALL_TIMEOUT, Fleet, FleetLimits, FleetReport, HostResult, TURN_TIMEOUT, WorkContext};
use crate::inventory::{Host, HostName};
use crate::journal::Journal;
use crate::ops::deferred::{
    CanceledIntent, QueueClient, RunDraft, RunDueProgress, TaskDraft, outcome,
};
use crate::protocol::deferred::{
    DEFAULT_CURSOR, DeferredRun, Intent, IntentBatch, IntentStatus, PruneParams, PruneReply,
    QueueMode, REQUEST_KEY, RunDueParams, RunDueReply, RunLimits,
};
use crate::protocol::{Fault, FaultCode, Outcome};

/// Long, because all hosts get their inputs through the controller's one uplink.
const STAGING_TIMEOUT: Duration = Duration::from_mins(30);

#[derive(Clone)]
pub struct FleetQueues {
    pub fleet: Fleet,
    pub mode: QueueMode,
    /// The inventory that the hosts came from, as an absolute path. The jobs of runs store it.
    pub inventory: Option<PathBuf>,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct QueueResult<T> {
    /// Another host has the same queue, and its result has the reply.
    pub shared_with: Option<HostName>,
    #[serde(flatten)]
    pub reply: Option<T>,
}

pub type QueueReport<T> = FleetReport<QueueResult<T>>;

impl<T: Clone + Serialize + Send + Sync + 'static> HostResult for QueueResult<T> {}

/// A number of intents or turns.
impl HostResult for usize {}

impl FleetQueues {
    pub fn new(fleet: Fleet) -> Self {
        Self { fleet, mode: QueueMode::Local, inventory: None }
    }

    pub async fn list(
        &self,
        hosts: &[Host],
        status: Option<IntentStatus>,
    ) -> QueueReport<IntentBatch<Intent>> {
        let list = move |open: OpenQueue, _| async move {
            let batch = open.queue.list(status).await?;
            Ok(outcome(batch.unreadable.clone(), batch))
        };
        self.each(hosts, QueuePurpose::Read, list).await
    }

    /// Reads one intent on each host, without moving any cursor.
    pub async fn read(
        &self,
        hosts: &[Host],
        id: &str,
        include_output: bool,
    ) -> QueueReport<DeferredRun> {
        let id = Arc::<str>::from(id);
        let read = move |OpenQueue { queue, .. }, _| async move {
            let run = queue.read(&id, include_output).await?;
            Ok(outcome(queue.unreadable_files(&run), run))
        };
        self.each(hosts, QueuePurpose::Read, read).await
    }

    /// Also journals the end of the intent's job.
    pub async fn cancel(
        &self,
        journal: &Journal,
        hosts: &[Host],
        id: &str,
    ) -> QueueReport<CanceledIntent> {
        let id = Arc::<str>::from(id);
        let adopter = self.adopter(journal, hosts);
        let cancel = move |OpenQueue { queue, host, .. }, _| async move {
            let canceled = queue.cancel(&id).await?;
            if let Some(request_id) = canceled.intent.source(REQUEST_KEY).and_then(|id| id.as_str())
            {
                // If this fails, the next command on the job learns of its end.
                let _ = adopter.refresh(queue.session(), &host.name, &request_id.into()).await;
            }
            Ok(Outcome::ok(canceled))
        };
        self.each(hosts, QueuePurpose::Read, cancel).await
    }

    /// Removes the schedules, cancels every intent that codex-fleet created, and counts those.
    pub async fn cancel_ours(&self, hosts: &[Host]) -> FleetReport<usize> {
        let cancel = async |context: WorkContext| {
            let mut canceled = 0;
            for mode in [QueueMode::Local, QueueMode::Actions] {
                match QueueClient::open(context.connection.clone(), mode).await {
                    Err(fault) if fault.code == FaultCode::Unsupported => break,
                    queue => canceled += queue?.cancel_ours().await?,
                }
            }
            Ok(Outcome::ok(canceled))
        };
        self.fleet.each_host(hosts, CALL_TIMEOUT, cancel).await
    }

    pub async fn prune(
        &self,
        journal: &Journal,
        hosts: &[Host],
        params: PruneParams,
    ) -> QueueReport<PruneReply> {
        let journal = journal.clone();
        let prune = move |open: OpenQueue, _| async move {
            let reply =
                open.queue.prune(&params, &journal, open.queue_cursor(DEFAULT_CURSOR)).await?;
            Ok(outcome(reply.unreadable.clone(), reply))
        };
        self.each(hosts, QueuePurpose::Prune, prune).await
    }

    /// Runs the due intents and waits. The fleet's time limit applies to each turn. Cancellation
    /// only stops the waiting, and a host whose turns go on is reported as `running`.
    pub async fn run_due(&self, hosts: &[Host], params: RunDueParams) -> QueueReport<RunDueReply> {
        let cancel = self.fleet.cancel.clone();
        let limit = self.fleet.limits.timeout_or(TURN_TIMEOUT);
        let dedup = QueueDedup::new(self.mode, hosts, QueuePurpose::Read);
        let op = move |context: WorkContext| async move {
            let params =
                RunDueParams { limits: RunLimits::new(context.host.slots, limit), ..params };
            let mut progress = RunDueProgress { params, so_far: RunDueReply::default() };
            let interrupted = || Fault::new(FaultCode::NotStarted, "interrupted before it started");
            let guard = dedup.open_queue(&context, context.connection.clone());
            let guard = cancel.run_until_cancelled(guard).await.ok_or_else(interrupted)??;
            let run = |mut open: OpenQueue| async move {
                let ending = cancel.run_until_cancelled(open.queue.run_due(&mut progress)).await;
                Ok(progress.conclude(ending))
            };
            guard.run_once(run).await
        };
        let unlimited = self.with_timeout(Some(Duration::ZERO)).fleet;
        let fleet = Fleet { cancel: CancellationToken::new(), ..unlimited };
        fleet.each_host(hosts, None, |context| op.clone()(context)).await
    }

    async fn each<T, F>(
        &self,
        hosts: &[Host],
        purpose: QueuePurpose,
        op: impl FnOnce(OpenQueue, WorkContext) -> F + Clone + Send + Sync + 'static,
    ) -> QueueReport<T>
    where
        T: Send,
        QueueResult<T>: HostResult,
        F: Future<Output = Result<Outcome<T>, Fault>> + Send + 'static,
    {
        let dedup = QueueDedup::new(self.mode, hosts, purpose);
        let op = move |context: WorkContext| async move {
            let guard = dedup.open_queue(&context, context.connection.clone()).await?;
            guard.run_once(|open| op(open, context)).await
        };
        self.fleet.each_host(hosts, CALL_TIMEOUT, |context| op.clone()(context)).await
    }

    fn with_timeout(&self, timeout: Option<Duration>) -> Self {
        let limits = FleetLimits { timeout, ..self.fleet.limits.clone() };
        Self { fleet: Fleet { limits, ..self.fleet.clone() }, ..self.clone() }
    }

    /// The fleet's time limit is that of the run, so storing it has a limit of its own.
    fn for_storing(&self, run: &RunDraft) -> Self {
        let is_slow = run.has_many_tasks() || run.all_tasks().any(TaskDraft::has_inputs);
        self.with_timeout(is_slow.then_some(STAGING_TIMEOUT))
    }

    fn adopter(&self, journal: &Journal, hosts: &[Host]) -> JobAdopter {
        JobAdopter::new(journal.clone(), hosts, self.inventory.clone())
    }
}
