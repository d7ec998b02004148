//! Queues a deferred run on many hosts: an intent for each task, and one job for them all.

use std::sync::Arc;

use super::dedup::{OpenQueue, QueuePurpose};
use super::{FleetQueues, QueueReport, RunPlanner};
use crate::fleet::job::JobManager;
use crate::fleet::{Stager, TURN_TIMEOUT, WorkContext};
use crate::inventory::Host;
use crate::ops::deferred::IntentDraft;
use crate::protocol::deferred::{CreatedIntent, RunLimits};
use crate::protocol::{Fault, FaultCode, Outcome};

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
            for task in draft.run.tasks_on(&open.host) {
                let stage = async |holder| stager.stage(&context, &task.spec, &holder).await;
                match open.queue.create(&draft, &task, &open.host, limits, stage).await {
                    Ok(created) => intents.push(created),
                    Err(fault) => {
                        let is_last = stops_other_tasks(fault.code);
                        faults.push(task.name_in(fault));
                        if is_last {
                            break;
                        }
                    }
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
