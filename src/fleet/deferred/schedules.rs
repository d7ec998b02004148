//! Adds, lists and removes schedules on many hosts. Each machine keeps its own, so hosts that share
//! a queue are all asked. Their timers then run each time once between them.

use std::sync::Arc;

use super::FleetQueues;
use crate::fleet::{CALL_TIMEOUT, FleetReport, HostResult, Stager, TURN_TIMEOUT, WorkContext};
use crate::inventory::Host;
use crate::journal::Journal;
use crate::ops::deferred::{QueueClient, ScheduleDraft, outcome};
use crate::protocol::Outcome;
use crate::protocol::deferred::{AddedSchedule, RunLimits, ScheduleListing, ScheduleName};

impl HostResult for AddedSchedule {}
impl HostResult for ScheduleListing {}
impl HostResult for ScheduleName {}

impl FleetQueues {
    /// The fleet's time limit applies to each run.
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
        let stager = Arc::new(Stager::new([&draft.run.spec]));
        let fleet = self.for_storing(&draft.run).fleet;
        let add = move |context: WorkContext| async move {
            let host = &context.host;
            context.connection.launch().check_codex_args()?;
            let queue = QueueClient::open(context.connection.clone(), mode).await?;
            let limits = RunLimits::new(host.slots, limit);
            let stage = async |holder| stager.stage(&context, &draft.run.spec, &holder).await;
            let mut added = queue.add_schedule(&draft, host, limits, stage).await?;
            if let Some(turn) = added.turn.take() {
                added
                    .warnings
                    .extend(adopter.add_queued(&context.resolved_host(), turn).await.err());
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
