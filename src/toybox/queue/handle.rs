//! Does the queue's blocking file work for async code, and then the cleanup that needs a shell.

use std::collections::HashSet;

use serde::Serialize;

use super::LocalQueue;
use super::cursors::PruneScope;
use super::store::ScheduledRun;
use crate::protocol::deferred::{DeferredJob, PruneParams, PruneReply, QueueMode, is_deferred_run};
use crate::protocol::rpc::{RawJson, raw};
use crate::protocol::runner::RunnerStart;
use crate::protocol::{Fault, FaultCode};
use crate::session::HostConnection;
use crate::toybox::{ToyboxConfig, on_disk};
use crate::turn::TurnRecord;
use crate::workspace::{PruneMode, PruneRequest};

#[derive(Clone)]
pub(super) struct QueueHandle {
    pub config: ToyboxConfig,
    pub mode: QueueMode,
}

impl QueueHandle {
    /// Runs `work` on another thread, and then cleans up after any turns whose results it recorded.
    pub async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&LocalQueue) -> Result<T, Fault> + Send + 'static,
    ) -> Result<T, Fault> {
        let Self { config, mode } = self.clone();
        let (result, ended) = on_disk(move || {
            let queue = LocalQueue::new(config, mode);
            Ok((work(&queue), queue.ended.take()))
        })
        .await?;
        for (scheduled, code) in ended {
            clean_up(&self.config, &scheduled, code).await;
        }
        result
    }

    /// As [`Self::with`], for work that stores a run of `job`. A refusal releases the job's inputs.
    pub async fn store<T: Send + 'static>(
        &self,
        job: Option<DeferredJob>,
        work: impl FnOnce(&LocalQueue) -> Result<T, Fault> + Send + 'static,
    ) -> Result<T, Fault> {
        self.with(move |queue| work(queue).inspect_err(|_| queue.release_inputs(job.as_ref())))
            .await
    }

    pub async fn reply<T: Serialize>(
        &self,
        work: impl FnOnce(&LocalQueue) -> Result<T, Fault> + Send + 'static,
    ) -> Result<RawJson, Fault> {
        self.with(|queue| work(queue).map(raw)).await
    }

    /// Removes old results from the queue, and then their jobs. A job stays, for `job prune`, if
    /// it has a reply or work that is nowhere else.
    pub async fn prune(&self, params: PruneParams, scope: PruneScope) -> Result<PruneReply, Fault> {
        let (mut reply, attempts) = self.with(move |queue| queue.prune(&params, scope)).await?;
        if attempts.is_empty() {
            return Ok(reply);
        }
        let runners = self.config.home.runners();
        let start_of = |record: &TurnRecord| {
            let marker = record.marker().ok()?;
            marker.start.filter(|_| marker.launch.cwd == self.config.launch.cwd)
        };
        let mut others = runners.all()?;
        others.retain(|record| !is_deferred_run(record.id()));
        let with_replies: HashSet<_> = others
            .iter()
            .filter_map(start_of)
            .map(|start| start.spec.workspace.checkout_id)
            .collect();
        for id in attempts.iter().filter(|id| is_deferred_run(id)) {
            let Ok(record) = runners.get(&id.into()) else { continue };
            let Some(start) = start_of(&record) else { continue };
            if with_replies.contains(&start.spec.workspace.checkout_id)
                || Box::pin(self.prune_job(&record, &start)).await.is_err()
            {
                reply.kept_jobs.extend(start.origin.map(|origin| origin.job));
            }
        }
        Ok(reply)
    }

    async fn prune_job(&self, record: &TurnRecord, start: &RunnerStart) -> Result<(), Fault> {
        let connection = HostConnection::on_this_machine(self.config.launch.clone());
        let checkout_id = start.spec.workspace.checkout_id.clone();
        // A run of release 0.1.0 is not a job, so nothing else would remove its snapshots.
        let mode = start.origin.as_ref().map_or(PruneMode::Forced, |_| PruneMode::UnlessUnsaved);
        PruneRequest { checkout_id, folder: None, mode, dry_run: false }.run(&connection).await?;
        record.prune()
    }
}

/// Kills the processes of a run whose runner has died, and has its notice sent.
pub(super) async fn clean_up(config: &ToyboxConfig, run: &ScheduledRun, code: Option<FaultCode>) {
    if code == Some(FaultCode::RunnerLost) {
        config.clean_up_after_runner(&run.attempt().into()).await;
    }
}
