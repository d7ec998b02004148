//! Queues a deferred run on many hosts: an intent for each task, and one job for them all.

use std::iter::once;
use std::sync::Arc;

use futures::future::join_all;

use super::dedup::{OpenQueue, QueuePurpose};
use super::{FleetQueues, QueueReport, RunPlanner};
use crate::fleet::job::JobManager;
use crate::fleet::{Stager, TURN_TIMEOUT, WorkContext};
use crate::inventory::Host;
use crate::ops::deferred::{IntentDraft, TaskDraft};
use crate::protocol::deferred::{CreatedIntent, RunLimits};
use crate::protocol::{Fault, FaultCode, Outcome};

/// How many intents are sent to one host without waiting for a reply.
const CREATES_AT_ONCE: usize = 30;

impl FleetQueues {
    /// Reports on the hosts that get a task. The fleet's time limit applies to each turn.
    pub async fn create(
        &self,
        jobs: &JobManager,
        hosts: &[Host],
        mut draft: IntentDraft,
        planner: &RunPlanner,
    ) -> Result<QueueReport<CreatedIntent>, Fault> {
        let mut hosts = hosts.to_vec();
        let mut purpose = QueuePurpose::Create;
        if planner.divides_tasks() {
            // A repeat with other hosts would send a task to a second host.
            hosts = jobs.first_hosts(&draft.request_id(self.mode), &hosts).await?;
            purpose = QueuePurpose::CreateShare;
        }
        planner.plan(&mut draft.run, &hosts)?;
        hosts.retain(|host| !draft.run.tasks_on(host).is_empty());

        let draft = Arc::new(draft);
        let limit = self.fleet.limits.timeout_or(TURN_TIMEOUT);
        let adopter = self.adopter(&jobs.journal, &hosts);
        let stager = Arc::new(Stager::new(draft.run.all_tasks().map(|task| &task.spec)));
        let queues = self.for_storing(&draft.run);
        let create = move |open: OpenQueue, context: WorkContext| async move {
            if draft.run.has_many_tasks() {
                open.queue.check_id_of_tasks(&draft).await?;
            }
            let limits = RunLimits::new(open.host.slots, limit);
            let mut intents = Vec::new();
            let mut faults = Vec::new();
            let tasks = draft.run.tasks_on(&open.host);
            // The first task goes alone, so that it alone meets a refusal of the whole request.
            let can_overlap = open.queue.is_builtin() && !tasks.iter().any(TaskDraft::has_inputs);
            let (first, rest) = tasks.split_at(tasks.len().min(1));
            for batch in
                once(first).chain(rest.chunks(if can_overlap { CREATES_AT_ONCE } else { 1 }))
            {
                let mut creating = Vec::new();
                for task in batch {
                    let stage = async |holder| stager.stage(&context, &task.spec, &holder).await;
                    creating
                        .push(Box::pin(open.queue.create(&draft, task, &open.host, limits, stage)));
                }
                for (task, created) in batch.iter().zip(join_all(creating).await) {
                    match created {
                        Ok(created) => intents.push(created),
                        Err(fault) => faults.push(task.name_in(fault)),
                    }
                }
                if let Some(last) = faults.iter().position(|fault| stops_other_tasks(fault.code)) {
                    faults.truncate(last + 1);
                    break;
                }
            }
            let fault = faults.into_iter().reduce(|earlier, fault| Fault {
                message: format!("{}\n{}", earlier.message, fault.message),
                ..fault
            });
            if intents.is_empty() {
                return Err(fault.expect("the host has a task"));
            }
            let turns: Vec<_> = intents.iter_mut().filter_map(|made| made.turn.take()).collect();
            let mut created = intents.remove(0);
            created.others = intents;
            if !turns.is_empty() {
                match adopter.add_queued(&context.resolved_host(), turns).await {
                    Ok(job) => created.job = Some(job),
                    Err(fault) => {
                        created.notes.push(format!("its job is not in the journal: {fault}"))
                    }
                }
            }
            Ok(match fault {
                Some(fault) => Outcome::failed(fault, created),
                None => Outcome::ok(created),
            })
        };
        Ok(queues.each(&hosts, purpose, create).await)
    }
}

/// Whether the fault is the host's or the request's. A repository that cannot be fetched is neither.
fn stops_other_tasks(code: FaultCode) -> bool {
    use FaultCode::{ConnectFailed, LinkLost, RequestConflict, Unsupported};
    matches!(code, ConnectFailed | LinkLost | RequestConflict | Unsupported)
}
