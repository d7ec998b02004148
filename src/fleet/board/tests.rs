use proptest::prelude::*;

use super::*;
use crate::fleet::BatchSize;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Health {
    Good,
    Dead,
    /// It connects, and then cannot start Codex.
    Broken,
    Limited,
    LoggedOut,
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
                let is_sent = barred.is_none() && hosts[host].0 != Health::Broken;
                sent[item] += usize::from(is_sent);
                let outcome = barred.map(Outcome::from).unwrap_or_else(|| match hosts[host].0 {
                    Health::Good | Health::Dead => Status::Ok.into(),
                    Health::Broken => fault(Code::StartFailed).into(),
                    Health::Limited => fault(Code::RateLimited).into(),
                    Health::LoggedOut => fault(Code::LoginRequired).into(),
                });
                if board.ended(item, &outcome, now) {
                    assert_eq!(endings[item].replace(outcome), None);
                }
            }
            Step::Close(_) => unreachable!(),
        }
    }
    endings.into_iter().map(Option::unwrap).zip(sent).collect()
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
            prop::sample::select(&[Health::Good, Health::Good, Health::Dead, Health::Broken, Health::Limited, Health::LoggedOut][..]),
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
        let has_good_host = hosts.iter().any(|host| host.0 == Health::Good);
        for (item, (outcome, sent)) in items.iter().zip(play(&items, &hosts, &limits, seed)) {
            prop_assert!(sent <= usize::from(!outcome.status.is_unstarted()));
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
    for (health, most) in [(Health::LoggedOut, 2), (Health::Limited, 6)] {
        let hosts = [(health, 2), (Health::Good, 2)];
        let endings = play(&items(100, 2, Placement::Pooled), &hosts, &Limits::default(), 1);
        assert!(
            (1..=most).contains(&statuses(&endings).matches('f').count()),
            "{}",
            statuses(&endings)
        );
    }
}
