//! Decides which queued turns move to another host, and which hosts are too slow for the rest of a list.
//! It is told where each turn is, what it does there, and how long turns have taken. No I/O.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use jiff::{SignedDuration, Timestamp};

use crate::protocol::{Outcome, Status};

/// How long a turn must have been queued before it moves. Every turn is queued for a moment.
const SETTLE_TIME: SignedDuration = SignedDuration::from_secs(1);

/// A host is slow if its turns take this many times the average. It gets no more once this many times
/// its longest turn would outlast the list, since its next turn may be far longer than those so far.
const SLOW_FACTOR: f64 = 3.0;

/// No host is slow until so many turns have ended, and one of its own has taken so many seconds.
const FEWEST_SAMPLES: u32 = 3;
const SHORTEST_SLOW_TURN: f64 = 5.0;

/// What a turn that has been sent does on its host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::fleet) enum TurnActivity {
    Queued,
    /// It is queued, and another host may have it.
    Movable,
    Running,
}

#[derive(Default)]
pub(super) struct LoadBalancer {
    hosts: Vec<HostLoad>,
    /// The destination of each item that is being moved.
    moves: HashMap<usize, usize>,
}

/// Each map holds items, with the time since which they have been in that state.
#[derive(Default)]
struct HostLoad {
    slots: usize,
    running: BTreeMap<usize, Timestamp>,
    queued: BTreeMap<usize, Timestamp>,
    movable: BTreeMap<usize, Timestamp>,
    arriving: usize,
    finished: u32,
    total_seconds: f64,
    longest_seconds: f64,
    /// The host takes no turns from others until the model has answered one of its own. A host that
    /// fails at once, or is busy with another job, would otherwise look idle.
    is_passed_over: bool,
}

impl HostLoad {
    fn waiting(&self) -> usize {
        self.queued.len() + self.movable.len()
    }

    fn load(&self) -> usize {
        self.running.len() + self.waiting() + self.arriving
    }

    /// How many turns each slot has before it.
    fn backlog(&self) -> f64 {
        self.load() as f64 / self.slots as f64
    }

    /// The last of the movable items, once it has settled.
    fn offer(&self, now: Timestamp) -> Option<usize> {
        let mut offers = self.movable.iter().rev();
        offers.find(|(_, since)| **since + SETTLE_TIME <= now).map(|(item, _)| *item)
    }

    /// The host's longest turn in seconds, if it is slow. A running turn counts for its time so far.
    fn slow_turn(&self, average: f64, now: Timestamp) -> Option<f64> {
        let elapsed =
            || self.running.values().map(|since| now.duration_since(*since).as_secs_f64());
        let count = f64::from(self.finished) + self.running.len() as f64;
        let with_running = (self.total_seconds + elapsed().sum::<f64>()) / count.max(1.0);
        let mean = with_running.max(self.total_seconds / f64::from(self.finished.max(1)));
        let longest = elapsed().fold(self.longest_seconds, f64::max);
        (mean > SLOW_FACTOR * average && longest > SHORTEST_SLOW_TURN).then_some(longest)
    }
}

impl LoadBalancer {
    pub fn new(slots: impl Iterator<Item = usize>) -> Self {
        let hosts = slots.map(|slots| HostLoad { slots, ..HostLoad::default() }).collect();
        Self { hosts, moves: HashMap::new() }
    }

    pub fn has_free_slot(&self, host: usize) -> bool {
        self.hosts[host].load() < self.hosts[host].slots
    }

    pub fn has_movable_items(&self) -> bool {
        self.hosts.iter().any(|host| !host.movable.is_empty())
    }

    pub fn place(&mut self, item: usize, host: usize, activity: TurnActivity, now: Timestamp) {
        self.remove(item, host);
        let load = &mut self.hosts[host];
        let items = match activity {
            TurnActivity::Queued => &mut load.queued,
            TurnActivity::Movable => &mut load.movable,
            TurnActivity::Running => &mut load.running,
        };
        items.insert(item, now);
    }

    /// Forgets the item, and returns the host to which it was being moved.
    pub fn remove(&mut self, item: usize, host: usize) -> Option<usize> {
        let HostLoad { running, queued, movable, .. } = &mut self.hosts[host];
        for items in [running, queued, movable] {
            items.remove(&item);
        }
        self.moves.remove(&item).inspect(|destination| self.hosts[*destination].arriving -= 1)
    }

    /// As [`Self::remove`], for an item that has gone to another host.
    pub fn remove_moved(&mut self, item: usize, host: usize) -> Option<usize> {
        let load = &mut self.hosts[host];
        load.is_passed_over |= load.queued.contains_key(&item) || load.movable.contains_key(&item);
        self.remove(item, host)
    }

    pub fn pass_over(&mut self, host: usize) {
        self.hosts[host].is_passed_over = true;
    }

    pub fn record_outcome(&mut self, host: usize, outcome: &Outcome, duration_ms: Option<u64>) {
        let load = &mut self.hosts[host];
        let was_answered = outcome.result.as_ref().is_some_and(|result| {
            result.usage_limit.is_none()
                && (result.usage.is_some() || result.final_message.is_some())
        });
        let has_worked =
            outcome.status == Status::Ok || (outcome.status.is_final() && was_answered);
        if outcome.status != Status::Canceled {
            load.is_passed_over = !has_worked;
        }
        if let Some(milliseconds) = duration_ms.filter(|_| has_worked) {
            let seconds = milliseconds as f64 / 1e3;
            load.finished += 1;
            load.total_seconds += seconds;
            load.longest_seconds = load.longest_seconds.max(seconds);
        }
    }

    /// The hosts whose next turn could end after the other hosts have done all that waits. `unsent`
    /// items wait on no host. `is_ready` says whether an idle host could start one now.
    pub fn late_hosts(
        &self,
        unsent: usize,
        is_ready: impl Fn(usize) -> bool,
        now: Timestamp,
    ) -> BTreeSet<usize> {
        let finished: u32 = self.hosts.iter().map(|load| load.finished).sum();
        if finished < FEWEST_SAMPLES {
            return BTreeSet::new();
        }
        let total: f64 = self.hosts.iter().map(|load| load.total_seconds).sum();
        let average = total / f64::from(finished);
        let mut slow = Vec::new();
        let mut fast_slots = 0;
        let mut waiting = unsent;
        for (host, load) in self.hosts.iter().enumerate() {
            waiting += load.waiting();
            let is_working = !load.running.is_empty() || (load.load() == 0 && is_ready(host));
            match load.slow_turn(average, now) {
                Some(longest) => slow.push((host, longest)),
                None if is_working && !load.is_passed_over => fast_slots += load.slots,
                None => {}
            }
        }
        let time_left = average * (1.0 + waiting as f64 / fast_slots.max(1) as f64);
        slow.retain(|(_, longest)| fast_slots > 0 && SLOW_FACTOR * longest > time_left);
        slow.into_iter().map(|(host, _)| host).collect()
    }

    /// Chooses an item and its destination, and reserves room there. An idle host takes from the longest
    /// queue. The queue of a `late` host goes to busy hosts too, before that host starts another turn.
    pub fn next_move(
        &mut self,
        late: &BTreeSet<usize>,
        is_usable: impl Fn(usize) -> bool,
        now: Timestamp,
    ) -> Option<(usize, usize)> {
        let by_backlog = |a: &usize, b: &usize| {
            let [a, b] = [a, b].map(|host| (late.contains(host), self.hosts[*host].backlog()));
            a.0.cmp(&b.0).then(a.1.total_cmp(&b.1))
        };
        let hosts = || 0..self.hosts.len();
        let takers = hosts().filter(|host| {
            let load = &self.hosts[*host];
            let is_stuck = load.waiting() > 0 && load.running.len() < load.slots;
            !load.is_passed_over && !is_stuck && !late.contains(host) && is_usable(*host)
        });
        let destination = takers.min_by(by_backlog)?;
        let may_give = |host: &usize| self.has_free_slot(destination) || late.contains(host);
        let sources = hosts().filter(may_give);
        let source =
            sources.filter(|host| self.hosts[*host].offer(now).is_some()).max_by(by_backlog)?;
        let item = self.hosts[source].offer(now)?;
        self.place(item, source, TurnActivity::Queued, now);
        self.moves.insert(item, destination);
        self.hosts[destination].arriving += 1;
        Some((item, destination))
    }
}
