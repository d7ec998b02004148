use proptest::prelude::*;

use self::HostHealth::*;
use super::*;
use crate::fleet::BatchSize;
use crate::protocol::{TurnResult, UsageLimit};

#[derive(Clone, Copy, Debug, PartialEq)]
enum HostHealth {
    Good,
    Dead,
    /// It connects, and then cannot start Codex.
    Broken,
    Limited,
    LoggedOut,
    /// Its plan's limit resets after so many seconds.
    UsedUp(i64),
    /// As `UsedUp`, and each turn finds that out before it sends its prompt.
    UsedUpAndAsked(i64),
    /// As `UsedUp`, and the journal knows of the limit.
    UsedUpAndKnown(i64),
    /// Its `--setup` fails.
    Unprepared,
    /// Its provider refuses every prompt, for a reason that we do not know.
    Refusing,
}

/// Simulates a whole run, and checks the limits at each step. Returns each item's outcome, and how many
/// times its prompt was sent.
fn simulate(
    items: &[WorkItem],
    hosts: &[(HostHealth, usize)],
    limits: &FleetLimits,
    seed: u64,
) -> Vec<(Outcome, usize)> {
    let mut now = Timestamp::UNIX_EPOCH;
    let mut random = fastrand::Rng::with_seed(seed);
    let mut scheduler =
        Scheduler::new(items.to_vec(), hosts.iter().map(|host| host.1), limits, now);
    let mut results = vec![None; items.len()];
    let mut sent = vec![0; items.len()];
    let mut pending = Vec::new();
    let mut open = BTreeSet::new();
    while !scheduler.is_done() {
        let (steps, wake) = scheduler.advance(now);
        for step in steps {
            match step {
                SchedulerAction::Close(host) => assert!(open.remove(&host)),
                SchedulerAction::Open { host, .. } => {
                    assert!(open.insert(host) && open.len() <= limits.parallel)
                }
                SchedulerAction::Run { item, host, refusal: None }
                    if items[item].placement.is_some() =>
                {
                    let holds_slot = |action: &&SchedulerAction| match action {
                        SchedulerAction::Run { item, host: other, refusal: None } => {
                            *other == host && items[*item].placement.is_some()
                        }
                        _ => false,
                    };
                    assert!(open.contains(&host));
                    assert!(pending.iter().filter(holds_slot).count() < hosts[host].1);
                    let is_pinned = items[item].placement == Some(TaskPlacement::Pinned);
                    assert!(!is_pinned || items[item].host == host);
                }
                SchedulerAction::Run { .. } | SchedulerAction::Move { .. } => {}
            }
            pending.extend(Some(step).filter(|step| !matches!(step, SchedulerAction::Close(_))));
        }
        if pending.is_empty() {
            now = wake.expect("the scheduler is stuck");
            continue;
        }
        now += SignedDuration::from_millis(random.i64(1..400));
        let fault = |code| Fault::new(code, "");
        match pending.swap_remove(random.usize(..pending.len())) {
            SchedulerAction::Open { host, .. } if hosts[host].0 == Dead => {
                scheduler.host_opened(host, Err(fault(FaultCode::ConnectFailed)))
            }
            SchedulerAction::Open { host, .. } => scheduler.host_opened(host, Ok(())),
            SchedulerAction::Run { item, host, refusal } => {
                let is_barred = refusal.is_some();
                let outcome = refusal.map(Outcome::from).unwrap_or_else(|| match hosts[host].0 {
                    Good | Dead => Status::Ok.into(),
                    Broken => fault(FaultCode::StartFailed).into(),
                    Limited => fault(FaultCode::RateLimited).into(),
                    LoggedOut => fault(FaultCode::LoginRequired).into(),
                    UsedUp(reset) | UsedUpAndAsked(reset) | UsedUpAndKnown(reset)
                        if now.as_second() >= reset =>
                    {
                        Status::Ok.into()
                    }
                    UsedUp(reset) => plan_limit(FaultCode::RateLimited, reset, false),
                    UsedUpAndAsked(reset) => plan_limit(FaultCode::RateLimited, reset, true),
                    UsedUpAndKnown(reset) => plan_limit(FaultCode::NotStarted, reset, false),
                    Unprepared => Outcome::unsent(fault(FaultCode::SetupFailed)),
                    Refusing => fault(FaultCode::TurnFailed).into(),
                });
                sent[item] += usize::from(!is_barred && !outcome.is_unsent());
                if scheduler.item_ended(item, &outcome, None, now) {
                    assert_eq!(results[item].replace(outcome), None);
                }
            }
            SchedulerAction::Close(_) | SchedulerAction::Move { .. } => unreachable!(),
        }
    }
    results.into_iter().map(Option::unwrap).zip(sent).collect()
}

fn plan_limit(code: FaultCode, reset: i64, unsent: bool) -> Outcome {
    let usage_limit = Some(UsageLimit { resets_at: Timestamp::from_second(reset).ok() });
    let result = TurnResult { usage_limit, unsent, ..TurnResult::default() };
    Outcome::from(Fault::new(code, "")).with_result(result)
}

fn items(count: usize, hosts: usize, placement: TaskPlacement) -> Vec<WorkItem> {
    (0..count)
        .map(|n| WorkItem { placement: Some(placement), ..WorkItem::pinned(n % hosts) })
        .collect()
}

/// The first letter of each status.
fn statuses(results: &[(Outcome, usize)]) -> String {
    results.iter().map(|(outcome, _)| outcome.status.to_string().remove(0)).collect()
}

proptest! {
    #![proptest_config(crate::seeded(512))]

    #[test]
    fn every_item_ends_once_and_no_prompt_goes_twice(
        hosts in prop::collection::vec((
            prop::sample::select(&[Good, Good, Dead, Broken, Limited, LoggedOut, UsedUp(2), UsedUp(900_000), UsedUpAndAsked(900_000), UsedUpAndKnown(2), UsedUpAndKnown(900_000), Unprepared, Refusing][..]),
            1..4usize,
        ), 1..6),
        items in prop::collection::vec((
            any::<prop::sample::Index>(),
            prop::option::weighted(0.9, prop::sample::select(&[TaskPlacement::Pinned, TaskPlacement::Assigned, TaskPlacement::Pooled][..])),
        ), 0..24),
        parallel in 1..6usize,
        batch in prop::collection::vec((1..5usize).prop_map(BatchSize::Count), 0..3),
        max_failures in prop::option::of(0..30usize),
        seed: u64,
    ) {
        let items: Vec<_> =
            items.iter().map(|(host, placement)| WorkItem { placement: *placement, ..WorkItem::pinned(host.index(hosts.len())) }).collect();
        let limits = FleetLimits { parallel, batch, max_failures, timeout: None };
        let has_good_host = hosts.iter().any(|host| host.0 == Good)
            && hosts.iter().filter(|host| host.0 == Unprepared).count() < HOSTS_TO_TRY;
        for (item, (outcome, sent)) in items.iter().zip(simulate(&items, &hosts, &limits, seed)) {
            prop_assert!(sent <= usize::from(!outcome.is_unsent()));
            let is_movable = matches!(item.placement, Some(TaskPlacement::Assigned | TaskPlacement::Pooled));
            prop_assert!(!(is_movable && has_good_host && !limits.is_rollout()) || sent == 1);
        }
    }
}

#[test]
fn a_failed_canary_stops_the_rest_whatever_is_tolerated() {
    let hosts = [(Dead, 1), (Good, 1), (Good, 1)];
    let batch = vec![BatchSize::Count(1), BatchSize::Percent(100)];
    let limits = FleetLimits { batch, max_failures: Some(5), ..FleetLimits::default() };
    assert_eq!(statuses(&simulate(&items(3, 3, TaskPlacement::Pinned), &hosts, &limits, 1)), "uss");
}

#[test]
fn a_rollout_tolerates_max_failures_and_no_more() {
    let hosts = [Good, Dead, Good, Broken, Good].map(|health| (health, 1));
    for (max_failures, expected) in [(None, "ousss"), (Some(1), "ouofs"), (Some(2), "ouofo")] {
        let limits = FleetLimits {
            batch: vec![BatchSize::Count(1)],
            max_failures,
            ..FleetLimits::default()
        };
        assert_eq!(
            statuses(&simulate(&items(5, 5, TaskPlacement::Pinned), &hosts, &limits, 1)),
            expected
        );
    }
}

#[test]
fn a_bad_account_on_one_host_does_not_use_up_the_backlog() {
    for (health, most) in [(LoggedOut, 2), (Limited, 6), (UsedUp(900_000), 2), (Refusing, 3)] {
        let hosts = [(health, 2), (Good, 2)];
        let results =
            simulate(&items(100, 2, TaskPlacement::Pooled), &hosts, &FleetLimits::default(), 1);
        assert!(
            (1..=most).contains(&statuses(&results).matches('f').count()),
            "{}",
            statuses(&results)
        );
    }
}

#[test]
fn tasks_that_a_host_fails_before_their_prompt_all_succeed_elsewhere() {
    let hosts = [(Unprepared, 4), (Good, 1)];
    for placement in [TaskPlacement::Pooled, TaskPlacement::Assigned] {
        let limits = FleetLimits { parallel: 1, ..FleetLimits::default() };
        assert_eq!(
            statuses(&simulate(&items(30, 2, placement), &hosts, &limits, 1)),
            "o".repeat(30)
        );
    }
}

#[test]
fn with_no_other_host_tasks_wait_for_a_near_reset_and_are_skipped_for_a_far_one() {
    for (reset, expected) in [(600, "fooo"), (900_000, "fsss")] {
        let results = simulate(
            &items(4, 1, TaskPlacement::Pooled),
            &[(UsedUp(reset), 1)],
            &FleetLimits::default(),
            1,
        );
        assert_eq!(statuses(&results), expected);
        assert!(
            results[3]
                .0
                .error
                .as_ref()
                .is_none_or(|fault| fault.message.ends_with("resets at 1970-01-11 10:00 UTC"))
        );
    }
}

#[test]
fn a_host_takes_tasks_again_once_its_limit_has_reset() {
    let hosts = [(UsedUp(1000), 1), (Good, 1)];
    let mut scheduler = Scheduler::new(
        items(9, 2, TaskPlacement::Pooled),
        hosts.iter().map(|host| host.1),
        &FleetLimits::default(),
        Timestamp::UNIX_EPOCH,
    );
    let at = |second| Timestamp::from_second(second).unwrap();
    scheduler.advance(at(0));
    (0..2).for_each(|host| scheduler.host_opened(host, Ok(())));
    assert_eq!(
        scheduler.advance(at(0)).0[0],
        SchedulerAction::Run { item: 0, host: 0, refusal: None }
    );
    scheduler.item_ended(0, &plan_limit(FaultCode::RateLimited, 1000, false), None, at(1));
    assert_eq!(scheduler.advance(at(1)), (vec![SchedulerAction::Close(0)], Some(at(1000))));
    assert_eq!(scheduler.advance(at(1000)).0, [SchedulerAction::Open { host: 0, first: None }]);
}

#[test]
fn a_turn_that_outlasts_its_hosts_limit_does_not_close_the_host_twice() {
    let at = |second| Timestamp::from_second(second).unwrap();
    let items = items(2, 1, TaskPlacement::Pinned);
    let mut scheduler = Scheduler::new(items, [2].into_iter(), &FleetLimits::default(), at(0));
    scheduler.advance(at(0));
    scheduler.host_opened(0, Ok(()));
    scheduler.advance(at(0));
    scheduler.item_ended(0, &plan_limit(FaultCode::RateLimited, 1000, false), None, at(1));
    assert_eq!(scheduler.advance(at(1000)).0, [SchedulerAction::Close(0)]);
    scheduler.item_ended(1, &plan_limit(FaultCode::RateLimited, 9000, false), None, at(1001));
    assert_eq!(scheduler.advance(at(1001)).0, []);
}

/// Simulates 200 tasks of 4 to 20 s on 10 hosts with one slot, of which the first is ten times slower.
/// Without a placement, the tasks are queued on their hosts already. Returns the time against the ideal.
fn time_with_a_slow_host(placement: Option<TaskPlacement>, seed: u64) -> f64 {
    const HOSTS: usize = 10;
    let mut random = fastrand::Rng::with_seed(seed);
    let lengths: Vec<_> = (0..200).map(|_| random.i64(4000..=20_000)).collect();
    let items = (0..200).map(|n| WorkItem { placement, ..WorkItem::pinned(n % HOSTS) }).collect();
    let mut now = Timestamp::UNIX_EPOCH;
    let mut scheduler = Scheduler::new(items, [1; HOSTS].into_iter(), &FleetLimits::default(), now);
    let mut queues = vec![VecDeque::new(); HOSTS];
    let mut running = [None; HOSTS];
    while !scheduler.is_done() {
        let (actions, wake) = scheduler.advance(now);
        let is_settled = actions.is_empty();
        for action in actions {
            match action {
                SchedulerAction::Open { host, .. } => scheduler.host_opened(host, Ok(())),
                SchedulerAction::Run { item, host, .. } => {
                    queues[host].push_back(item);
                    scheduler.note_activity(item, TurnActivity::Movable, now);
                }
                SchedulerAction::Move { item, to } => {
                    queues.iter_mut().for_each(|queue| queue.retain(|queued| *queued != item));
                    scheduler.hand_over(item, to, Some(TaskPlacement::Assigned), now);
                }
                SchedulerAction::Close(_) => {}
            }
        }
        for (host, slot) in running.iter_mut().enumerate().filter(|(_, slot)| slot.is_none()) {
            *slot = queues[host].pop_front().map(|item| {
                scheduler.note_activity(item, TurnActivity::Running, now);
                let length = lengths[item] * if host == 0 { 10 } else { 1 };
                (now + SignedDuration::from_millis(length), item, length.cast_unsigned())
            });
        }
        if is_settled {
            let ends = running.iter().flatten().map(|(end, ..)| *end);
            now = ends.chain(wake).min().expect("the scheduler is stuck");
            for slot in &mut running {
                if let Some((_, item, length)) = slot.take_if(|(end, ..)| *end <= now) {
                    assert!(scheduler.item_ended(item, &Status::Ok.into(), Some(length), now));
                }
            }
        }
    }
    now.as_millisecond() as f64 / (lengths.iter().sum::<i64>() as f64 / 9.1)
}

#[test]
fn a_slow_host_does_not_hold_up_the_end_of_a_list() {
    for placement in [None, Some(TaskPlacement::Pooled)] {
        let ratios: Vec<_> = (0..20).map(|seed| time_with_a_slow_host(placement, seed)).collect();
        assert!(ratios.iter().all(|ratio| *ratio < 1.15), "{placement:?}: {ratios:.2?}");
    }
}

#[test]
fn a_queued_turn_moves_only_to_a_host_that_is_known_to_be_free_and_well() {
    let at = |second| Timestamp::from_second(second).unwrap();
    let items = [0, 1, 2].map(|host| WorkItem { placement: None, ..WorkItem::pinned(host) });
    let limits = FleetLimits::default();
    let mut scheduler = Scheduler::new(items.into(), [1; 3].into_iter(), &limits, at(0));
    scheduler.advance(at(0));
    scheduler.note_activity(0, TurnActivity::Movable, at(0));
    scheduler.note_activity(2, TurnActivity::Running, at(0));
    scheduler.item_ended(1, &Fault::new(FaultCode::TurnFailed, "").into(), None, at(0));
    assert_eq!(scheduler.advance(at(5)).0, []);

    scheduler.item_ended(2, &Status::Ok.into(), Some(5000), at(5));
    assert_eq!(scheduler.advance(at(5)).0, [SchedulerAction::Move { item: 0, to: 2 }]);
    scheduler.hand_over(0, 2, Some(TaskPlacement::Assigned), at(5));
    assert_eq!(
        scheduler.advance(at(5)).0,
        [SchedulerAction::Run { item: 0, host: 2, refusal: None }]
    );

    // Another job holds both hosts. The turn does not go back and forth between them.
    scheduler.note_activity(0, TurnActivity::Movable, at(5));
    assert_eq!(scheduler.advance(at(60)).0, []);
}
