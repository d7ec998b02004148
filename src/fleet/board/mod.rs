//! Decides what runs where and when. No I/O: it is told what has happened, and says what to do.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use jiff::{SignedDuration, Timestamp};

use super::Limits;
use crate::journal::Placement;
use crate::protocol::{Code, Fault, Outcome, Status, hint};
use crate::turn::{HostBackoff, LONGEST_PAUSE};

/// How long the pool waits for hosts that are still connecting, so that the quickest does not take all.
const HEAD_START: SignedDuration = SignedDuration::from_secs(1);

/// A host on which so many turns in a row failed before the model answered is suspect. It gets only its
/// own pinned tasks for a while, which doubles with each further failure.
const SUSPECT_AFTER: u32 = 2;
const FIRST_SUSPICION: SignedDuration = SignedDuration::from_mins(1);

/// On how many hosts a task may fail before its prompt is sent. The fault may be the task's own.
const HOSTS_TO_TRY: usize = 3;

#[derive(Clone, Debug)]
pub(super) struct Item {
    pub host: usize,
    pub task: Option<String>,
    /// `None` for work that is on its host already. It needs no slot, and is never barred.
    pub placement: Option<Placement>,
}

#[derive(Debug, PartialEq)]
pub(super) enum Step {
    /// Reach the host, and tell [`Board::opened`].
    Open {
        host: usize,
        first: Option<usize>,
    },
    /// Tell [`Board::ended`]. A barred item must not start: it is run only to end with that fault.
    Run {
        item: usize,
        host: usize,
        barred: Option<Fault>,
    },
    Close(usize),
}

pub(super) struct Board {
    items: Vec<Item>,
    seats: Vec<Seat>,
    pool: VecDeque<usize>,
    has_pool: bool,
    /// When each item that holds a slot took it.
    seated: HashMap<usize, Timestamp>,
    open: Vec<usize>,
    /// Closed seats: those with a queue, and all that are not unfit.
    wanting: BTreeSet<usize>,
    spare: BTreeSet<usize>,
    fit: BTreeSet<usize>,
    /// Until when each suspect host is passed over. Some fit host is always not among them.
    suspects: BTreeMap<usize, Timestamp>,
    /// When each host whose plan's limit is used up becomes fit again.
    limited: BTreeMap<usize, Timestamp>,
    /// The hosts on which each item has failed before its prompt was sent.
    tried: HashMap<usize, Vec<usize>>,
    last_moved_to: usize,
    parallel: usize,
    rollout: Rollout,
    halt: Option<Fault>,
    began: Timestamp,
    steps: Vec<Step>,
}

struct Seat {
    state: State,
    slots: usize,
    running: usize,
    queue: VecDeque<usize>,
    backoff: HostBackoff,
}

#[derive(PartialEq)]
enum State {
    Closed,
    Opening,
    Ready,
    Unfit(Fault),
}

struct Rollout {
    batches: VecDeque<usize>,
    released: usize,
    ended: usize,
    failures: usize,
    tolerated: usize,
    /// The size of a first batch that must be spotless.
    canaries: usize,
}

impl Item {
    pub fn pinned(host: usize) -> Self {
        Self { host, task: None, placement: Some(Placement::Pinned) }
    }
}

fn has_met_plan_limit(outcome: &Outcome) -> bool {
    outcome.result.as_ref().is_some_and(|result| result.usage_limit.is_some())
}

impl Board {
    pub fn new(
        items: Vec<Item>,
        slots: impl Iterator<Item = usize>,
        limits: &Limits,
        now: Timestamp,
    ) -> Self {
        let seat = |slots: usize| Seat {
            state: State::Closed,
            slots: slots.max(1),
            running: 0,
            queue: VecDeque::new(),
            backoff: HostBackoff::default(),
        };
        let seats: Vec<_> = slots.map(seat).collect();
        let batches = VecDeque::from(limits.batches(items.len()));
        let rollout = Rollout {
            canaries: batches.front().filter(|_| limits.batch.len() > 1).map_or(0, |size| *size),
            tolerated: limits.max_failures.unwrap_or(if limits.batch.is_empty() {
                usize::MAX
            } else {
                0
            }),
            batches,
            released: 0,
            ended: 0,
            failures: 0,
        };
        Self {
            has_pool: items.iter().any(|item| item.placement == Some(Placement::Pooled)),
            spare: (0..seats.len()).collect(),
            fit: (0..seats.len()).collect(),
            items,
            seats,
            pool: VecDeque::new(),
            seated: HashMap::new(),
            open: Vec::new(),
            wanting: BTreeSet::new(),
            suspects: BTreeMap::new(),
            limited: BTreeMap::new(),
            tried: HashMap::new(),
            last_moved_to: 0,
            parallel: limits.parallel.max(1),
            rollout,
            halt: None,
            began: now,
            steps: Vec::new(),
        }
    }

    pub fn is_done(&self) -> bool {
        self.rollout.ended == self.items.len()
    }

    /// What to do now, and when to ask again if nothing happens before.
    pub fn advance(&mut self, now: Timestamp) -> (Vec<Step>, Option<Timestamp>) {
        while self.rollout.ended == self.rollout.released || self.halt.is_some() {
            let Some(size) = self.rollout.batches.pop_front() else { break };
            let first = self.rollout.released;
            self.rollout.released += size;
            (first..first + size).for_each(|item| self.place(item));
        }
        let returns = self.take_back_hosts(now);
        let wake = self.deal(now).into_iter().chain(returns).min();
        self.close_idle_seats();
        self.open_seats();
        (std::mem::take(&mut self.steps), wake)
    }

    pub fn opened(&mut self, host: usize, result: Result<(), Fault>) {
        match result {
            Ok(()) => self.seats[host].state = State::Ready,
            Err(fault) => self.condemn(host, fault),
        }
    }

    /// Says whether this is the item's end. If not, it will be run again on another host.
    pub fn ended(&mut self, item: usize, outcome: &Outcome, now: Timestamp) -> bool {
        let Item { host, placement, .. } = self.items[item];
        if let Some(started_at) = self.seated.remove(&item) {
            self.seats[host].running -= 1;
            self.judge_host(host, outcome, started_at, now);
            if outcome.status == Status::Skipped && has_met_plan_limit(outcome) {
                // The limit was known from an earlier command, and the item is still planned.
                self.place(item);
                return false;
            }
            if placement != Some(Placement::Pinned) && self.move_unsent(item, outcome) {
                return false;
            }
        }
        let rollout = &mut self.rollout;
        rollout.ended += 1;
        if !(outcome.status.is_live() || matches!(outcome.status, Status::Ok | Status::Skipped)) {
            rollout.failures += 1;
            if item < rollout.canaries {
                self.halt("the canary failed");
            } else if rollout.failures > rollout.tolerated {
                let failures = crate::text::count(rollout.failures, "failure");
                self.halt(&format!("the rollout stopped after {failures}"));
            }
        }
        true
    }

    /// Nothing more starts.
    pub fn halt(&mut self, why: &str) {
        if self.halt.is_none() {
            self.halt = Some(Fault::new(Code::NotStarted, format!("not started: {why}")));
            self.wanting.clear();
            let queued = self.seats.iter_mut().flat_map(|seat| seat.queue.drain(..));
            let waiting: BTreeSet<_> = queued.chain(self.pool.drain(..)).collect();
            waiting.into_iter().for_each(|item| self.place(item));
        }
    }

    /// The hosts that took no more work, and why.
    pub fn unfit(&self) -> impl Iterator<Item = (usize, &Fault)> {
        self.seats.iter().enumerate().filter_map(|(host, seat)| match &seat.state {
            State::Unfit(fault) => Some((host, fault)),
            _ => None,
        })
    }

    fn judge_host(
        &mut self,
        host: usize,
        outcome: &Outcome,
        started_at: Timestamp,
        now: Timestamp,
    ) {
        let backoff = &mut self.seats[host].backoff;
        let earlier_failures = backoff.unanswered_turns();
        backoff.learn(outcome, started_at, now);
        let failures = backoff.unanswered_turns();
        let unfit = outcome.error.clone().filter(|fault| fault.code.is_unfit_host());
        if let Some(fault) = unfit.or_else(|| backoff.refusal()) {
            self.limited.remove(&host);
            self.condemn(host, fault);
        } else if let Some((reset, reason)) = backoff.limit_beyond(now + LONGEST_PAUSE) {
            let fault = Fault::new(Code::NotStarted, format!("not started: {reason}"));
            if self.fit.contains(&host) {
                self.limited.insert(host, reset);
            }
            self.condemn(
                host,
                fault.hint(hint![JobRetry, " starts it after that; with --rerun it tries at once"]),
            );
        } else if failures > earlier_failures
            && failures >= SUSPECT_AFTER
            && self.fit.contains(&host)
        {
            let doublings = (failures - SUSPECT_AFTER).min(8);
            self.suspect(host, now + (FIRST_SUSPICION * (1 << doublings)).min(LONGEST_PAUSE));
        } else if failures == 0 {
            self.suspects.remove(&host);
        }
    }

    /// Gives another host an item whose prompt was never sent, and says whether it has.
    fn move_unsent(&mut self, item: usize, outcome: &Outcome) -> bool {
        let is_host_at_fault = outcome.code().is_some_and(Code::is_unfit_host)
            || (outcome.is_unsent()
                && has_met_plan_limit(outcome)
                && !self.fit.contains(&self.items[item].host));
        if is_host_at_fault && !self.fit.is_empty() {
            self.place(item);
            return true;
        }
        if outcome.status != Status::Failed || !outcome.is_unsent() || self.halt.is_some() {
            return false;
        }
        let tried = self.tried.entry(item).or_default();
        tried.push(self.items[item].host);
        if tried.len() >= HOSTS_TO_TRY || !self.move_to_next_host(item) {
            return false;
        }
        // The pool could give it back to a host that has failed it.
        self.items[item].placement = Some(Placement::Dealt);
        self.place(item);
        true
    }

    /// Points the item at the next host in turn that is fit, is not suspect and has not failed it.
    fn move_to_next_host(&mut self, item: usize) -> bool {
        let tried = self.tried.get(&item).map_or(&[][..], Vec::as_slice);
        let mut hosts = self.fit.range(self.last_moved_to + 1..).chain(&self.fit);
        let next = hosts.find(|host| !self.suspects.contains_key(host) && !tried.contains(host));
        let Some(&next) = next else { return false };
        tracing::debug!(item, from = self.items[item].host, to = next, "the task moves");
        self.last_moved_to = next;
        self.items[item].host = next;
        true
    }

    fn suspect(&mut self, host: usize, until: Timestamp) {
        self.suspects.insert(host, until);
        self.acquit_if_all_are_suspect();
        if self.suspects.contains_key(&host) {
            tracing::info!(host, %until, "turns fail on this host before the model answers, so others get its tasks");
            for item in std::mem::take(&mut self.seats[host].queue) {
                if self.items[item].placement != Some(Placement::Pinned) {
                    self.move_to_next_host(item);
                }
                self.place(item);
            }
        }
    }

    /// Where every host fails, the fault lies with the tasks.
    fn acquit_if_all_are_suspect(&mut self) {
        if self.suspects.len() == self.fit.len() {
            for host in std::mem::take(&mut self.suspects).into_keys() {
                self.seats[host].backoff.forget_unanswered_turns();
            }
        }
    }

    /// Ends the suspicions and the limits whose time is up, and says when the next one is.
    fn take_back_hosts(&mut self, now: Timestamp) -> Option<Timestamp> {
        self.suspects.retain(|_, until| *until > now);
        for (host, _) in self.limited.extract_if(.., |_, reset| *reset <= now) {
            self.seats[host].state = State::Closed;
            self.fit.insert(host);
            self.spare.insert(host);
        }
        self.suspects.values().chain(self.limited.values()).min().copied()
    }

    fn place(&mut self, item: usize) {
        let Item { host, placement, .. } = self.items[item];
        let barred = match (placement, &self.halt, &self.seats[host].state) {
            (None, ..) => None,
            (_, Some(halt), _) => Some(halt.clone()),
            (Some(Placement::Pinned), _, State::Unfit(fault)) => Some(fault.clone()),
            (_, _, State::Unfit(fault)) if self.fit.is_empty() => Some(match fault.code.status() {
                status if status.is_unstarted() => fault.clone(),
                _ => Fault {
                    code: Code::NotStarted,
                    message: format!("no host could take it: {fault}"),
                    hint: fault.hint.clone(),
                },
            }),
            (Some(Placement::Pooled), ..) => return self.pool.push_back(item),
            (_, _, State::Unfit(_)) => {
                if !self.move_to_next_host(item) {
                    // Only hosts that have failed it are left, and it must end on one of them.
                    self.items[item].host = *self.fit.first().expect("some host is fit");
                }
                return self.place(item);
            }
            (_, _, state) => {
                if *state == State::Closed {
                    self.wanting.insert(host);
                }
                return self.seats[host].queue.push_back(item);
            }
        };
        self.steps.push(Step::Run { item, host, barred });
    }

    fn condemn(&mut self, host: usize, fault: Fault) {
        if !self.fit.remove(&host) {
            return;
        }
        tracing::info!(host, %fault, "the host takes no more tasks");
        self.suspects.remove(&host);
        self.acquit_if_all_are_suspect();
        self.seats[host].state = State::Unfit(fault);
        self.open.retain(|open| *open != host);
        self.steps.push(Step::Close(host));
        let mut waiting = std::mem::take(&mut self.seats[host].queue);
        if self.fit.is_empty() {
            waiting.append(&mut self.pool);
        }
        waiting.into_iter().for_each(|item| self.place(item));
    }

    /// Fills free slots: from each host's own queue, then from the pool, the least busy host first.
    fn deal(&mut self, now: Timestamp) -> Option<Timestamp> {
        let mut wakes = Vec::new();
        let has_room = |seat: &Seat| seat.state == State::Ready && seat.running < seat.slots;
        let mut free: Vec<_> =
            self.open.iter().copied().filter(|host| has_room(&self.seats[*host])).collect();
        let is_early = now < self.began + HEAD_START
            && self.has_pool
            && self.open.iter().any(|host| self.seats[*host].state == State::Opening);
        wakes.extend(is_early.then(|| self.began + HEAD_START));
        while !free.is_empty() {
            free.sort_by_key(|host| self.seats[*host].running);
            free.retain(|&host| {
                let seat = &mut self.seats[host];
                // After a failure, one task at a time shows whether the host or that task was at fault.
                let is_on_trial =
                    seat.backoff.unanswered_turns() > 0 && seat.running > 0 && self.fit.len() > 1;
                let draws_from_pool =
                    !is_early && !is_on_trial && !self.suspects.contains_key(&host);
                if seat.queue.is_empty() && (!draws_from_pool || self.pool.is_empty()) {
                    return false;
                }
                if let Err(until) = seat.backoff.admit(now) {
                    wakes.push(until);
                    return false;
                }
                let item =
                    seat.queue.pop_front().or_else(|| self.pool.pop_front()).expect("one waits");
                seat.running += 1;
                self.items[item].host = host;
                self.seated.insert(item, now);
                self.steps.push(Step::Run { item, host, barred: None });
                has_room(seat)
            });
        }
        wakes.into_iter().min()
    }

    fn close_idle_seats(&mut self) {
        // More can come to the pool, so its hosts stay unless another needs the room.
        let is_needed = !self.pool.is_empty() || (self.has_pool && self.wanting.is_empty());
        if is_needed && self.suspects.is_empty() {
            return;
        }
        self.open.retain(|&host| {
            let seat = &mut self.seats[host];
            let is_idle = seat.state == State::Ready
                && seat.running == 0
                && seat.queue.is_empty()
                && (!is_needed || self.suspects.contains_key(&host));
            if is_idle {
                seat.state = State::Closed;
                self.spare.insert(host);
                self.steps.push(Step::Close(host));
            }
            !is_idle
        });
    }

    fn open_seats(&mut self) {
        while self.open.len() < self.parallel {
            let for_pool =
                self.spare.iter().copied().find(|host| !self.suspects.contains_key(host));
            let for_pool = for_pool.filter(|_| !self.pool.is_empty());
            let Some(host) = self.wanting.pop_first().or(for_pool) else { return };
            self.spare.remove(&host);
            self.open.push(host);
            self.seats[host].state = State::Opening;
            self.steps.push(Step::Open { host, first: self.seats[host].queue.front().copied() });
        }
    }
}
