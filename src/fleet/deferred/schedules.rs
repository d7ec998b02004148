//! Adds, lists and removes schedules on many hosts. Each machine keeps its own, so hosts that share
//! a queue are all asked. Their timers then run each time once between them.

use std::sync::Arc;

use super::FleetQueues;
use crate::fleet::{CALL_TIMEOUT, FleetReport, HostResult, Stager, TURN_TIMEOUT, WorkContext};
use crate::inventory::Host;
use crate::journal::Journal;
use crate::ops::deferred::{QueueClient, ScheduleDraft, outcome, unique_name};
use crate::protocol::Outcome;
use crate::protocol::deferred::{AddedSchedule, RunLimits, ScheduleListing, ScheduleName};

impl HostResult for AddedSchedule {}
impl HostResult for ScheduleListing {}
impl HostResult for ScheduleName {}

impl FleetQueues {
    /// A host that has no task keeps the schedule too, so that `replace` and `remove` work alike on
    /// all. The fleet's time limit applies to each turn.
    pub async fn add_schedule(
        &self,
        journal: &Journal,
        hosts: &[Host],
        draft: ScheduleDraft,
    ) -> FleetReport<AddedSchedule> {
        let draft = Arc::new(draft);
        let limit = self.fleet.limits.timeout_or(TURN_TIMEOUT);
        let adopter = self.adopter(journal, hosts);
        let mode = self.mode;
        let stager = Arc::new(Stager::new(draft.run.all_tasks().map(|task| &task.spec)));
        let fleet = self.for_storing(&draft.run).fleet;
        let add = move |context: WorkContext| async move {
            let host = &context.host;
            context.connection.launch().check_codex_args()?;
            let queue = QueueClient::open(context.connection.clone(), mode).await?;
            let limits = RunLimits::new(host.slots, limit);
            queue.require_schedules().await?;
            let hold = unique_name("schedule");
            let mut tasks = Vec::new();
            for task in draft.run.tasks_on(host) {
                let stage = async |holder| stager.stage(&context, &task.spec, &holder).await;
                let task = queue.prepare_schedule_task(&draft, &task, &hold, host, limits, stage);
                tasks.push(task.await?);
            }
            let mut added = queue.add_schedule(&draft, tasks, host, limits).await?;
            let turns = std::mem::take(&mut added.turns);
            if !turns.is_empty() {
                let journaled = adopter.add_queued(&context.resolved_host(), turns).await;
                added.warnings.extend(journaled.err());
            }
            Ok(Outcome::ok(added))
        };
        fleet.each_host(hosts, CALL_TIMEOUT, |context| add.clone()(context)).await
    }

    pub async fn list_schedules(&self, hosts: &[Host]) -> FleetReport<ScheduleListing> {
        let mode = self.mode;
        let list = move |context: WorkContext| async move {
            let listing =
                QueueClient::open(context.connection.clone(), mode).await?.list_schedules().await?;
            Ok(outcome(listing.unreadable.clone(), listing))
        };
        self.fleet.each_host(hosts, CALL_TIMEOUT, list).await
    }

    /// A run that has started goes on, and earlier runs keep their results.
    pub async fn remove_schedule(&self, hosts: &[Host], name: &str) -> FleetReport<ScheduleName> {
        let mode = self.mode;
        let remove = |context: WorkContext| {
            let name = name.to_owned();
            async move {
                let queue = QueueClient::open(context.connection.clone(), mode).await?;
                queue.remove_schedule(name).await.map(Outcome::ok)
            }
        };
        self.fleet.each_host(hosts, CALL_TIMEOUT, remove).await
    }
}
