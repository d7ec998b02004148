//! Prepares the tasks of a new job that have a source: it gives a repository's task to a host that has
//! the repository cached, if that host is free.

use std::collections::{HashMap, HashSet};

use super::{JobManager, JobSelection};
use crate::fleet::TURN_TIMEOUT;
use crate::inventory::Host;
use crate::journal::{HostUse, TaskPlacement, TurnPlan};
use crate::protocol::{CodeSource, Fault, JobId};
use crate::workspace::{CacheHolder, hold_snapshot};

impl JobManager {
    pub(super) async fn prepare_sources(
        &self,
        job: &JobId,
        plans: &mut [TurnPlan],
        hosts: &[Host],
    ) -> Result<(), Fault> {
        let source = plans.iter().filter_map(|plan| plan.spec.workspace.source.as_deref());
        for source in source.collect::<HashSet<_>>() {
            if let CodeSource::Checkout(checkout) = source {
                hold_snapshot(&self.home, checkout, &CacheHolder::Job(job.clone()))?;
            }
        }
        if plans.iter().any(|plan| movable_repository(plan).is_some()) {
            // A turn that is older has probably ended, though no command has asked.
            let since = jiff::Timestamp::now() - TURN_TIMEOUT.unwrap_or_default();
            place(plans, hosts, &self.journal.host_use(since).await?);
        }
        Ok(())
    }
}

impl JobSelection {
    /// Whether each turn is to send its code as soon as its host is connected. A pooled turn is not,
    /// since it should go only to a host whose toybox has answered.
    pub(super) fn sends_code_at_once(&self) -> bool {
        self.turns.iter().all(|turn| {
            self.is_ours_to_send(turn)
                && turn.plan.placement != TaskPlacement::Pooled
                && turn.plan.spec.workspace.source_to_check_out().is_some()
        })
    }
}

/// The name of the cache, if the task has a repository and may run on any host.
fn movable_repository(plan: &TurnPlan) -> Option<String> {
    match plan.spec.workspace.source.as_deref()? {
        CodeSource::Repository(source) if plan.placement != TaskPlacement::Pinned => {
            Some(source.cache_name())
        }
        _ => None,
    }
}

/// A cache never wins a host more than its share of the job, or a task that would have to wait for
/// it. The remaining tasks stay in the pool, or go to the hosts with the least work for their slots.
fn place(plans: &mut [TurnPlan], hosts: &[Host], known: &HostUse) {
    let slots = |index: usize| hosts[index].slots.max(1);
    let all_slots: usize = (0..hosts.len()).map(slots).sum();
    let indexes: HashMap<_, _> = hosts.iter().zip(0..).map(|(host, at)| (&host.name, at)).collect();
    let busy = |index: usize| known.live_turns.get(&hosts[index].name).copied().unwrap_or(0);
    let mut given = vec![0; hosts.len()];
    let count = plans.len();
    let mut others = Vec::new();
    for plan in plans {
        let Some(cache) = movable_repository(plan) else {
            given[indexes[&plan.host]] += usize::from(plan.placement != TaskPlacement::Pooled);
            continue;
        };
        let has_room = |index: &usize| {
            let share = (count * slots(*index)).div_ceil(all_slots);
            let is_pooled = plan.placement == TaskPlacement::Pooled;
            let room = if is_pooled { slots(*index) } else { share.max(slots(*index)) };
            given[*index] < share && busy(*index) + given[*index] < room
        };
        let cached = known.caches.get(&cache).into_iter().flatten();
        let cached = cached.filter_map(|name| indexes.get(name).copied());
        match cached.filter(has_room).min_by_key(|index| (given[*index], *index)) {
            Some(index) => {
                given[index] += 1;
                plan.host = hosts[index].name.clone();
                plan.placement = TaskPlacement::Assigned;
            }
            None => others.push(plan),
        }
    }
    for plan in others.into_iter().filter(|plan| plan.placement == TaskPlacement::Assigned) {
        let load = |index: &usize| ((busy(*index) + given[*index]) * 1000 / slots(*index), *index);
        let index = (0..hosts.len()).min_by_key(load).expect("a job has a host");
        given[index] += 1;
        plan.host = hosts[index].name.clone();
    }
}
