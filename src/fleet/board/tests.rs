use proptest::prelude::*;

use super::*;
use crate::fleet::BatchSize;
use crate::protocol::{TurnResult, UsageLimit};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Health {
    Good,
    Dead,
    /// It connects, and then cannot start Codex.
    Broken,
    Limited,
    LoggedOut,
    /// Its plan's limit resets after so many seconds.
    UsedUp(i64),
    /// The same, and each turn finds that out before it sends its prompt.
    UsedUpAndAsked(i64),
    /// The same, and the journal knows of it.
    UsedUpAndKnown(i64),
    /// Its `--setup` fails.
    Unprepared,
    /// Its provider refuses every prompt, for a reason that we do not know.
    Refusing,
}

/// Plays a whole run on a pretend clock, checking the limits at each step. Gives each item's ending,
/// and how many times a prompt was sent for it.
fn play(
    items: &[Item],
    hosts: &[(Health, usize)],
    limits: &Limits,
    seed: u64,
) -> Vec<(Outcome, usize)> {
    let (mut now, mut random) = (Timestamp::UNIX_EPOCH, fastrand::Rng::with_seed(seed));
    let mut board = Board::new(items.to_vec(), hosts.iter().map(|host| host.1), limits, now);
    let (mut endings, mut sent) = (vec![None; items.len()], vec![0; items.len()]);
    let (mut pending, mut open) = (Vec::new(), BTreeSet::new());
    while !board.is_done() {
        let (steps, wake) = board.advance(now);
        for step in steps {
            match step {
                Step::Close(host) => assert!(open.remove(&host)),
                Step::Open { host, .. } => {
                    assert!(open.insert(host) && open.len() <= limits.parallel)
                }
                Step::Run { item, host, barred: None } if items[item].placement.is_some() => {
                    let here = |it: &&Step| matches!(it, Step::Run { host: other, barred: None, item } if *other == host && items[*item].placement.is_some());
                    assert!(
                        open.contains(&host) && pending.iter().filter(here).count() < hosts[host].1
                    );
                    assert!(
                        items[item].placement != Some(Placement::Pinned)
                            || items[item].host == host
                    );
                }
                Step::Run { .. } => {}
            }
            pending.extend(Some(step).filter(|step| !matches!(step, Step::Close(_))));
        }
        if pending.is_empty() {
            now = wake.expect("the board is stuck");
            continue;
        }
        now += SignedDuration::from_millis(random.i64(1..400));
        let fault = |code| Fault::new(code, "");
        match pending.swap_remove(random.usize(..pending.len())) {
            Step::Open { host, .. } if hosts[host].0 == Health::Dead => {
                board.opened(host, Err(fault(Code::ConnectFailed)))
            }
            Step::Open { host, .. } => board.opened(host, Ok(())),
            Step::Run { item, host, barred } => {
                let is_barred = barred.is_some();
                let outcome = barred.map(Outcome::from).unwrap_or_else(|| match hosts[host].0 {
                    Health::Good | Health::Dead => Status::Ok.into(),
                    Health::Broken => fault(Code::StartFailed).into(),
                    Health::Limited => fault(Code::RateLimited).into(),
                    Health::LoggedOut => fault(Code::LoginRequired).into(),
                    Health::UsedUp(reset)
                    | Health::UsedUpAndAsked(reset)
                    | Health::UsedUpAndKnown(reset)
                        if now.as_second() >= reset =>
                    {
                        Status::Ok.into()
                    }
                    Health::UsedUp(reset) => plan_limit(Code::RateLimited, reset, false),
                    Health::UsedUpAndAsked(reset) => plan_limit(Code::RateLimited, reset, true),
                    Health::UsedUpAndKnown(reset) => plan_limit(Code::NotStarted, reset, false),
                    Health::Unprepared => Outcome::unsent(fault(Code::SetupFailed)),
                    Health::Refusing => fault(Code::TurnFailed).into(),
                });
                sent[item] += usize::from(!is_barred && !outcome.is_unsent());
                if board.ended(item, &outcome, now) {
                    assert_eq!(endings[item].replace(outcome), None);
                }
            }
            Step::Close(_) => unreachable!(),
        }
    }
    endings.into_iter().map(Option::unwrap).zip(sent).collect()
}

fn plan_limit(code: Code, reset: i64, unsent: bool) -> Outcome {
    let usage_limit = Some(UsageLimit { resets_at: Timestamp::from_second(reset).ok() });
    let result = TurnResult { usage_limit, unsent, ..TurnResult::default() };
    Outcome::from(Fault::new(code, "")).with_result(result)
}

fn items(count: usize, hosts: usize, placement: Placement) -> Vec<Item> {
    (0..count).map(|n| Item { placement: Some(placement), ..Item::pinned(n % hosts) }).collect()
}

fn statuses(endings: &[(Outcome, usize)]) -> String {
    endings.iter().map(|(outcome, _)| outcome.status.to_string().remove(0)).collect()
}

proptest! {
    #![proptest_config(crate::seeded(512))]

    #[test]
    fn every_item_ends_once_and_no_prompt_goes_twice(
        hosts in prop::collection::vec((
            prop::sample::select(&[Health::Good, Health::Good, Health::Dead, Health::Broken, Health::Limited, Health::LoggedOut, Health::UsedUp(2), Health::UsedUp(900_000), Health::UsedUpAndAsked(900_000), Health::UsedUpAndKnown(2), Health::UsedUpAndKnown(900_000), Health::Unprepared, Health::Refusing][..]),
            1..4usize,
        ), 1..6),
        items in prop::collection::vec((
            any::<prop::sample::Index>(),
            prop::option::weighted(0.9, prop::sample::select(&[Placement::Pinned, Placement::Dealt, Placement::Pooled][..])),
        ), 0..24),
        parallel in 1..6usize,
        batch in prop::collection::vec((1..5usize).prop_map(BatchSize::Count), 0..3),
        max_failures in prop::option::of(0..30usize),
        seed: u64,
    ) {
        let items: Vec<_> =
            items.iter().map(|(host, placement)| Item { placement: *placement, ..Item::pinned(host.index(hosts.len())) }).collect();
        let limits = Limits { parallel, batch, max_failures, timeout: None };
        let has_good_host = hosts.iter().any(|host| host.0 == Health::Good)
            && hosts.iter().filter(|host| host.0 == Health::Unprepared).count() < HOSTS_TO_TRY;
        for (item, (outcome, sent)) in items.iter().zip(play(&items, &hosts, &limits, seed)) {
            prop_assert!(sent <= usize::from(!outcome.is_unsent()));
            let is_movable = matches!(item.placement, Some(Placement::Dealt | Placement::Pooled));
            prop_assert!(!(is_movable && has_good_host && !limits.is_rollout()) || sent == 1);
        }
    }
}

#[test]
fn a_failed_canary_stops_the_rest_whatever_is_tolerated() {
    let hosts = [(Health::Dead, 1), (Health::Good, 1), (Health::Good, 1)];
    let batch = vec![BatchSize::Count(1), BatchSize::Percent(100)];
    let limits = Limits { batch, max_failures: Some(5), ..Limits::default() };
    assert_eq!(statuses(&play(&items(3, 3, Placement::Pinned), &hosts, &limits, 1)), "uss");
}

#[test]
fn a_rollout_puts_up_with_max_failures_and_no_more() {
    let hosts =
        [Health::Good, Health::Dead, Health::Good, Health::Broken, Health::Good].map(|it| (it, 1));
    for (max_failures, expected) in [(None, "ousss"), (Some(1), "ouofs"), (Some(2), "ouofo")] {
        let limits = Limits { batch: vec![BatchSize::Count(1)], max_failures, ..Limits::default() };
        assert_eq!(statuses(&play(&items(5, 5, Placement::Pinned), &hosts, &limits, 1)), expected);
    }
}

#[test]
fn a_bad_account_on_one_host_does_not_burn_the_backlog() {
    for (health, most) in [
        (Health::LoggedOut, 2),
        (Health::Limited, 6),
        (Health::UsedUp(900_000), 2),
        (Health::Refusing, 3),
    ] {
        let hosts = [(health, 2), (Health::Good, 2)];
        let endings = play(&items(100, 2, Placement::Pooled), &hosts, &Limits::default(), 1);
        assert!(
            (1..=most).contains(&statuses(&endings).matches('f').count()),
            "{}",
            statuses(&endings)
        );
    }
}

#[test]
fn tasks_that_a_host_fails_before_their_prompt_all_succeed_elsewhere() {
    let hosts = [(Health::Unprepared, 4), (Health::Good, 1)];
    for placement in [Placement::Pooled, Placement::Dealt] {
        let limits = Limits { parallel: 1, ..Limits::default() };
        assert_eq!(statuses(&play(&items(30, 2, placement), &hosts, &limits, 1)), "o".repeat(30));
    }
}

#[test]
fn with_no_other_host_tasks_wait_for_a_near_reset_and_are_skipped_for_a_far_one() {
    for (reset, expected) in [(600, "fooo"), (900_000, "fsss")] {
        let endings = play(
            &items(4, 1, Placement::Pooled),
            &[(Health::UsedUp(reset), 1)],
            &Limits::default(),
            1,
        );
        assert_eq!(statuses(&endings), expected);
        assert!(
            endings[3]
                .0
                .error
                .as_ref()
                .is_none_or(|fault| fault.message.ends_with("resets at 1970-01-11 10:00 UTC"))
        );
    }
}

#[test]
fn a_host_takes_tasks_again_once_its_limit_has_reset() {
    let hosts = [(Health::UsedUp(1000), 1), (Health::Good, 1)];
    let mut board = Board::new(
        items(9, 2, Placement::Pooled),
        hosts.iter().map(|host| host.1),
        &Limits::default(),
        Timestamp::UNIX_EPOCH,
    );
    let at = |second| Timestamp::from_second(second).unwrap();
    board.advance(at(0));
    (0..2).for_each(|host| board.opened(host, Ok(())));
    assert_eq!(board.advance(at(0)).0[0], Step::Run { item: 0, host: 0, barred: None });
    board.ended(0, &plan_limit(Code::RateLimited, 1000, false), at(1));
    assert_eq!(board.advance(at(1)), (vec![Step::Close(0)], Some(at(1000))));
    assert_eq!(board.advance(at(1000)).0, [Step::Open { host: 0, first: None }]);
}
