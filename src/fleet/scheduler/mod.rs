//! The scheduler: decides which work item runs on which host, and when. It does no I/O. It is told when
//! a host has connected or an item has ended, and returns the actions to take next.

mod balance;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use jiff::{SignedDuration, Timestamp};

use self::balance::LoadBalancer;
pub(super) use self::balance::TurnActivity;
use super::FleetLimits;
use crate::journal::TaskPlacement;
use crate::protocol::{Fault, FaultCode, Outcome, Status, hint};
use crate::turn::{HostBackoff, LONGEST_PAUSE, doubling_pause};

/// How long the pool waits for connecting hosts, so that the fastest does not take every item.
const HEAD_START: SignedDuration = SignedDuration::from_secs(1);

/// A host is suspect once this many turns in a row have failed on it before the model answered. It then
/// gets only its pinned tasks, for a time that doubles with each further failure.
const SUSPECT_AFTER: u32 = 2;
const FIRST_SUSPICION: SignedDuration = SignedDuration::from_mins(1);

/// The most hosts that try a task which fails before its prompt is sent, since the task may be at fault.
const HOSTS_TO_TRY: usize = 3;

/// How often to look again while turns wait that could move, or that a slow host is not given.
const BALANCE_PERIOD: SignedDuration = SignedDuration::from_millis(250);

#[derive(Clone, Debug)]
pub(super) struct WorkItem {
    pub host: usize,
    pub task: Option<String>,
    /// `None` for work that is on its host already, which needs no slot and is never refused.
    pub placement: Option<TaskPlacement>,
}

#[derive(Debug, PartialEq)]
pub(super) enum SchedulerAction {
    /// Connect to the host, and call [`Scheduler::host_opened`]. `first` is the first item that waits for it.
    Open { host: usize, first: Option<usize> },
    /// Run the item, and call [`Scheduler::item_ended`]. An item with a refusal must only end with that fault.
    Run { item: usize, host: usize, refusal: Option<Fault> },
    /// Ask the item's worker to withdraw its queued turn. Then call [`Scheduler::hand_over`] if it has,
    /// and otherwise [`Scheduler::note_activity`].
    Move { item: usize, to: usize },
    /// The host is idle or unusable, so its connection can close once its running items end.
    Close(usize),
}

#[derive(Default)]
pub(super) struct Scheduler {
    items: Vec<WorkItem>,
    hosts: Vec<HostState>,
    /// The items that wait for a slot on any host.
    pool: VecDeque<usize>,
    has_pool: bool,
    /// When each item that holds a slot took it.
    start_times: HashMap<usize, Timestamp>,
    /// The hosts that are connected or connecting.
    open: Vec<usize>,
    /// The closed hosts that have items in their queue.
    awaiting_connection: BTreeSet<usize>,
    /// The closed hosts that are usable.
    spare: BTreeSet<usize>,
    usable: BTreeSet<usize>,
    /// Until when each suspect host is passed over. At least one usable host is not suspect.
    suspects: BTreeMap<usize, Timestamp>,
    /// When each host whose plan's limit is used up becomes usable again.
    limited: BTreeMap<usize, Timestamp>,
    /// The hosts on which each item has failed before its prompt was sent.
    tried: HashMap<usize, Vec<usize>>,
    last_moved_to: usize,
    balancer: LoadBalancer,
    parallel: usize,
    rollout: RolloutProgress,
    /// Why nothing more may start.
    halt: Option<Fault>,
    created_at: Timestamp,
    actions: Vec<SchedulerAction>,
}

#[derive(Default)]
struct HostState {
    phase: HostPhase,
    slots: usize,
    running: usize,
    queue: VecDeque<usize>,
    backoff: HostBackoff,
}

#[derive(Default, PartialEq)]
enum HostPhase {
    #[default]
    Closed,
    Opening,
    Ready,
    Unusable(Fault),
}

#[derive(Default)]
struct RolloutProgress {
    batches: VecDeque<usize>,
    /// How many items belong to the batches that have begun.
    released: usize,
    ended: usize,
    failures: usize,
    tolerated: usize,
    /// The size of a first batch in which no failure is tolerated.
    canaries: usize,
}

impl WorkItem {
    pub fn pinned(host: usize) -> Self {
        Self { host, task: None, placement: Some(TaskPlacement::Pinned) }
    }
}

fn has_met_plan_limit(outcome: &Outcome) -> bool {
    outcome.result.as_ref().is_some_and(|result| result.usage_limit.is_some())
}

impl Scheduler {
    pub fn new(
        items: Vec<WorkItem>,
        slots: impl Iterator<Item = usize>,
        limits: &FleetLimits,
        now: Timestamp,
    ) -> Self {
        let new_host = |slots: usize| HostState { slots: slots.max(1), ..HostState::default() };
        let hosts: Vec<_> = slots.map(new_host).collect();
        let batches = VecDeque::from(limits.batches(items.len()));
        let tolerated_by_default = if limits.batch.is_empty() { usize::MAX } else { 0 };
        let rollout = RolloutProgress {
            canaries: batches.front().filter(|_| limits.batch.len() > 1).map_or(0, |size| *size),
            tolerated: limits.max_failures.unwrap_or(tolerated_by_default),
            batches,
            ..RolloutProgress::default()
        };
        Self {
            has_pool: items.iter().any(|item| item.placement == Some(TaskPlacement::Pooled)),
            spare: (0..hosts.len()).collect(),
            usable: (0..hosts.len()).collect(),
            balancer: LoadBalancer::new(hosts.iter().map(|state| state.slots)),
            items,
            hosts,
            parallel: limits.parallel.max(1),
            rollout,
            created_at: now,
            ..Self::default()
        }
    }

    pub fn is_done(&self) -> bool {
        self.rollout.ended == self.items.len()
    }

    /// What to do now, and when to ask again if nothing happens before.
    pub fn advance(&mut self, now: Timestamp) -> (Vec<SchedulerAction>, Option<Timestamp>) {
        while self.rollout.ended == self.rollout.released || self.halt.is_some() {
            let Some(size) = self.rollout.batches.pop_front() else { break };
            let first = self.rollout.released;
            self.rollout.released += size;
            (first..first + size).for_each(|item| self.enqueue(item));
        }
        let expiry = self.expire_pauses(now);
        let has_movable_items = self.balancer.has_movable_items();
        let mut late = BTreeSet::new();
        if has_movable_items || !self.pool.is_empty() {
            let is_ready =
                |host: usize| self.hosts[host].phase == HostPhase::Ready && self.takes_any(host);
            late = self.balancer.late_hosts(self.pool.len(), is_ready, now);
        }
        let next_look = (has_movable_items || !late.is_empty()).then(|| now + BALANCE_PERIOD);
        let wake = self.dispatch(&late, now).into_iter().chain(expiry).chain(next_look).min();
        if has_movable_items && self.halt.is_none() {
            self.move_queued(&late, now);
        }
        self.close_idle_hosts();
        self.open_hosts();
        (std::mem::take(&mut self.actions), wake)
    }

    pub fn host_opened(&mut self, host: usize, result: Result<(), Fault>) {
        match result {
            Ok(()) => self.hosts[host].phase = HostPhase::Ready,
            Err(fault) => self.mark_unusable(host, fault),
        }
    }

    /// Takes news of what the item's turn does on its host. It also ends a move that has not happened.
    pub fn note_activity(&mut self, item: usize, activity: TurnActivity, now: Timestamp) {
        self.balancer.place(item, self.items[item].host, activity, now);
    }

    /// Moves no more turns to a host that could not take one.
    pub fn pass_over(&mut self, host: usize) {
        self.balancer.pass_over(host);
    }

    /// Runs an item again, whose worker has found that its task goes on at `host`. With a placement, the
    /// task is now ours to send.
    pub fn hand_over(
        &mut self,
        item: usize,
        host: usize,
        placement: Option<TaskPlacement>,
        now: Timestamp,
    ) {
        let earlier = self.items[item].host;
        if self.start_times.remove(&item).is_some() {
            self.hosts[earlier].running -= 1;
        }
        let destination = self.balancer.remove_moved(item, earlier);
        self.items[item].host = host;
        self.items[item].placement = placement;
        self.has_pool |= placement == Some(TaskPlacement::Pooled);
        // A withdrawn turn is sent at once, so that it runs even if this command leaves.
        match placement.is_some() && destination == Some(host) && self.halt.is_none() {
            true => self.start(item, host, now),
            false => self.enqueue(item),
        }
    }

    /// Returns `false` if the item is not finished after all, and will be run again.
    pub fn item_ended(
        &mut self,
        item: usize,
        outcome: &Outcome,
        duration_ms: Option<u64>,
        now: Timestamp,
    ) -> bool {
        let WorkItem { host, placement, .. } = self.items[item];
        self.balancer.remove(item, host);
        self.balancer.record_outcome(host, outcome, duration_ms);
        if let Some(started_at) = self.start_times.remove(&item) {
            self.hosts[host].running -= 1;
            self.learn_from_outcome(host, outcome, started_at, now);
            if outcome.status == Status::Skipped && has_met_plan_limit(outcome) {
                // The limit was known from an earlier command, and the item is still planned.
                self.enqueue(item);
                return false;
            }
            if placement != Some(TaskPlacement::Pinned) && self.move_unsent(item, outcome) {
                return false;
            }
        }
        let rollout = &mut self.rollout;
        rollout.ended += 1;
        // An attempt that `--first` has canceled is no failure.
        let has_lost = outcome.result.as_ref().is_some_and(|result| result.won == Some(false));
        let is_harmless = has_lost || matches!(outcome.status, Status::Ok | Status::Skipped);
        if !(outcome.status.is_live() || is_harmless) {
            rollout.failures += 1;
            if item < rollout.canaries {
                self.halt("the canary failed");
            } else if rollout.failures > rollout.tolerated {
                let failures = crate::text::pluralize(rollout.failures, "failure");
                self.halt(&format!("the rollout stopped after {failures}"));
            }
        }
        true
    }

    /// Refuses every item that has not started.
    pub fn halt(&mut self, why: &str) {
        if self.halt.is_none() {
            self.halt = Some(Fault::new(FaultCode::NotStarted, format!("not started: {why}")));
            self.awaiting_connection.clear();
            let queued = self.hosts.iter_mut().flat_map(|state| state.queue.drain(..));
            let waiting: BTreeSet<_> = queued.chain(self.pool.drain(..)).collect();
            waiting.into_iter().for_each(|item| self.enqueue(item));
        }
    }

    /// The hosts that took no more work, and why.
    pub fn unusable_hosts(&self) -> impl Iterator<Item = (usize, &Fault)> {
        self.hosts.iter().enumerate().filter_map(|(host, state)| match &state.phase {
            HostPhase::Unusable(fault) => Some((host, fault)),
            _ => None,
        })
    }

    fn learn_from_outcome(
        &mut self,
        host: usize,
        outcome: &Outcome,
        started_at: Timestamp,
        now: Timestamp,
    ) {
        let backoff = &mut self.hosts[host].backoff;
        let earlier_failures = backoff.unanswered_turns();
        backoff.record_outcome(outcome, started_at, now);
        let failures = backoff.unanswered_turns();
        let is_usable = self.usable.contains(&host);
        let host_fault = outcome.error.clone().filter(|fault| fault.code.is_unfit_host());
        if let Some(fault) = host_fault.or_else(|| backoff.refusal()) {
            self.limited.remove(&host);
            self.mark_unusable(host, fault);
        } else if let Some((reset, reason)) = backoff.limit_beyond(now + LONGEST_PAUSE) {
            let fault = Fault::new(FaultCode::NotStarted, format!("not started: {reason}"));
            if is_usable {
                self.limited.insert(host, reset);
            }
            let hint = hint![JobRetry, " starts it after that; with --rerun it tries at once"];
            self.mark_unusable(host, fault.hint(hint));
        } else if failures > earlier_failures && failures >= SUSPECT_AFTER && is_usable {
            let pause = doubling_pause(FIRST_SUSPICION, failures - SUSPECT_AFTER);
            self.mark_suspect(host, now + pause);
        } else if failures == 0 {
            self.suspects.remove(&host);
        }
    }

    /// Moves an item whose prompt was never sent to another host. Returns whether it was moved.
    fn move_unsent(&mut self, item: usize, outcome: &Outcome) -> bool {
        let host = self.items[item].host;
        let is_host_at_fault = outcome.code().is_some_and(FaultCode::is_unfit_host)
            || (outcome.is_unsent() && has_met_plan_limit(outcome) && !self.usable.contains(&host));
        if is_host_at_fault && !self.usable.is_empty() {
            self.enqueue(item);
            return true;
        }
        if outcome.status != Status::Failed || !outcome.is_unsent() || self.halt.is_some() {
            return false;
        }
        let tried = self.tried.entry(item).or_default();
        tried.push(host);
        if tried.len() >= HOSTS_TO_TRY || !self.move_to_next_host(item) {
            return false;
        }
        // It leaves the pool, which could give it back to a host that has failed it.
        self.items[item].placement = Some(TaskPlacement::Assigned);
        self.enqueue(item);
        true
    }

    /// Assigns the item to the next host in rotation that is usable, is not suspect and has not failed it.
    fn move_to_next_host(&mut self, item: usize) -> bool {
        let tried = self.tried.get(&item).map_or(&[][..], Vec::as_slice);
        let mut hosts = self.usable.range(self.last_moved_to + 1..).chain(&self.usable);
        let next = hosts.find(|host| !self.suspects.contains_key(host) && !tried.contains(host));
        let Some(&next) = next else { return false };
        tracing::debug!(item, from = self.items[item].host, to = next, "the task moves");
        self.last_moved_to = next;
        self.items[item].host = next;
        true
    }

    fn mark_suspect(&mut self, host: usize, until: Timestamp) {
        self.suspects.insert(host, until);
        self.clear_suspects_if_all_fail();
        if self.suspects.contains_key(&host) {
            tracing::info!(host, %until, "turns fail on this host before the model answers, so others get its tasks");
            for item in std::mem::take(&mut self.hosts[host].queue) {
                if self.items[item].placement != Some(TaskPlacement::Pinned) {
                    self.move_to_next_host(item);
                }
                self.enqueue(item);
            }
        }
    }

    /// If every host fails, the tasks are at fault and not the hosts.
    fn clear_suspects_if_all_fail(&mut self) {
        if self.suspects.len() == self.usable.len() {
            for host in std::mem::take(&mut self.suspects).into_keys() {
                self.hosts[host].backoff.forget_unanswered_turns();
            }
        }
    }

    /// Ends the suspicions and plan limits that have expired, and returns when the next one expires.
    fn expire_pauses(&mut self, now: Timestamp) -> Option<Timestamp> {
        self.suspects.retain(|_, until| *until > now);
        for (host, _) in self.limited.extract_if(.., |_, reset| *reset <= now) {
            self.hosts[host].phase = HostPhase::Closed;
            self.usable.insert(host);
            self.spare.insert(host);
        }
        self.suspects.values().chain(self.limited.values()).min().copied()
    }

    /// Puts the item in a queue, or has it end at once if it may not start.
    fn enqueue(&mut self, item: usize) {
        let WorkItem { host, placement, .. } = self.items[item];
        let refusal = match (placement, &self.halt, &self.hosts[host].phase) {
            (None, ..) => None,
            (_, Some(halt), _) => Some(halt.clone()),
            (Some(TaskPlacement::Pinned), _, HostPhase::Unusable(fault)) => Some(fault.clone()),
            (_, _, HostPhase::Unusable(fault)) if self.usable.is_empty() => {
                let message = format!("no host could take it: {fault}");
                Some(match fault.code.status().is_unstarted() {
                    true => fault.clone(),
                    false => Fault { code: FaultCode::NotStarted, message, ..fault.clone() },
                })
            }
            (Some(TaskPlacement::Pooled), ..) => return self.pool.push_back(item),
            (_, _, HostPhase::Unusable(_)) => {
                if !self.move_to_next_host(item) {
                    // Every usable host is suspect or has failed the item, and the item must end on one.
                    self.items[item].host = *self.usable.first().expect("some host is usable");
                }
                return self.enqueue(item);
            }
            (_, _, phase) => {
                if *phase == HostPhase::Closed {
                    self.awaiting_connection.insert(host);
                }
                return self.hosts[host].queue.push_back(item);
            }
        };
        self.actions.push(SchedulerAction::Run { item, host, refusal });
    }

    fn mark_unusable(&mut self, host: usize, fault: Fault) {
        if !self.usable.remove(&host) {
            return;
        }
        tracing::info!(host, %fault, "the host takes no more tasks");
        self.suspects.remove(&host);
        self.clear_suspects_if_all_fail();
        self.hosts[host].phase = HostPhase::Unusable(fault);
        // A host whose limit has reset is closed, and may still have had a turn running.
        self.spare.remove(&host);
        self.awaiting_connection.remove(&host);
        self.actions
            .extend(self.open.extract_if(.., |open| *open == host).map(SchedulerAction::Close));
        let mut waiting = std::mem::take(&mut self.hosts[host].queue);
        if self.usable.is_empty() {
            waiting.append(&mut self.pool);
        }
        waiting.into_iter().for_each(|item| self.enqueue(item));
    }

    /// Fills free slots: from each host's own queue, then from the pool, the least busy host first.
    /// Returns when to call it again.
    fn dispatch(&mut self, late: &BTreeSet<usize>, now: Timestamp) -> Option<Timestamp> {
        let mut wakes = Vec::new();
        let has_room =
            |state: &HostState| state.phase == HostPhase::Ready && state.running < state.slots;
        let mut free: Vec<_> =
            self.open.iter().copied().filter(|host| has_room(&self.hosts[*host])).collect();
        let is_early = now < self.created_at + HEAD_START
            && self.has_pool
            && self.open.iter().any(|host| self.hosts[*host].phase == HostPhase::Opening);
        wakes.extend(is_early.then(|| self.created_at + HEAD_START));
        while !free.is_empty() {
            free.sort_by_key(|host| self.hosts[*host].running);
            free.retain(|&host| {
                let state = &mut self.hosts[host];
                // After a failure, one task at a time shows whether the host or that task was at fault.
                let is_being_tested = state.backoff.unanswered_turns() > 0
                    && state.running > 0
                    && self.usable.len() > 1;
                let draws_from_pool = !is_early
                    && !is_being_tested
                    && !self.suspects.contains_key(&host)
                    && !late.contains(&host)
                    && self.balancer.has_free_slot(host);
                if state.queue.is_empty() && (!draws_from_pool || self.pool.is_empty()) {
                    return false;
                }
                if let Err(until) = state.backoff.admit(now) {
                    wakes.push(until);
                    return false;
                }
                let item =
                    state.queue.pop_front().or_else(|| self.pool.pop_front()).expect("one waits");
                self.start(item, host, now);
                has_room(&self.hosts[host])
            });
        }
        wakes.into_iter().min()
    }

    fn start(&mut self, item: usize, host: usize, now: Timestamp) {
        self.hosts[host].running += 1;
        self.items[item].host = host;
        self.start_times.insert(item, now);
        self.balancer.place(item, host, TurnActivity::Running, now);
        self.actions.push(SchedulerAction::Run { item, host, refusal: None });
    }

    /// Whether the host may get a task that is not its own.
    fn takes_any(&self, host: usize) -> bool {
        self.usable.contains(&host) && !self.suspects.contains_key(&host)
    }

    /// Moves turns that are queued on their hosts, once no unsent item is left for a free slot.
    fn move_queued(&mut self, late: &BTreeSet<usize>, now: Timestamp) {
        let mut balancer = std::mem::take(&mut self.balancer);
        let is_usable = |host: usize| {
            self.takes_any(host) && self.pool.is_empty() && self.hosts[host].queue.is_empty()
        };
        let moves: Vec<_> =
            std::iter::from_fn(|| balancer.next_move(late, is_usable, now)).collect();
        self.actions.extend(moves.into_iter().map(|(item, to)| SchedulerAction::Move { item, to }));
        self.balancer = balancer;
    }

    fn close_idle_hosts(&mut self) {
        // Items can return to the pool, so idle hosts stay open unless another host waits to connect.
        let is_needed =
            !self.pool.is_empty() || (self.has_pool && self.awaiting_connection.is_empty());
        if is_needed && self.suspects.is_empty() {
            return;
        }
        self.open.retain(|&host| {
            let state = &mut self.hosts[host];
            let is_idle = state.phase == HostPhase::Ready
                && state.running == 0
                && state.queue.is_empty()
                && (!is_needed || self.suspects.contains_key(&host));
            if is_idle {
                state.phase = HostPhase::Closed;
                self.spare.insert(host);
                self.actions.push(SchedulerAction::Close(host));
            }
            !is_idle
        });
    }

    fn open_hosts(&mut self) {
        while self.open.len() < self.parallel {
            let spare = self.spare.iter().copied().find(|host| !self.suspects.contains_key(host));
            let for_pool = spare.filter(|_| !self.pool.is_empty());
            let Some(host) = self.awaiting_connection.pop_first().or(for_pool) else { return };
            self.spare.remove(&host);
            self.open.push(host);
            self.hosts[host].phase = HostPhase::Opening;
            let first = self.hosts[host].queue.front().copied();
            self.actions.push(SchedulerAction::Open { host, first });
        }
    }
}
