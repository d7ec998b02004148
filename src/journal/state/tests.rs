use ExecutorKind::{Runner, Supervised};
use TaskEvent::*;
use TaskState::*;

use super::*;
use crate::journal::TaskPlacement;

fn turn_after(events: &[&TaskEvent]) -> JournalTurn {
    let plan = TurnPlan {
        task: None,
        host: serde_json::from_value("host".into()).unwrap(),
        placement: TaskPlacement::Pinned,
        request_id: "".into(),
        try_number: 0,
        spec: Default::default(),
        is_template: false,
        is_confined_reply: false,
        owner: None,
        contest: None,
        notes: Default::default(),
    };
    let mut turn = JournalTurn::new(0, plan);
    events.iter().for_each(|event| assert!(turn.apply((*event).clone())));
    turn
}

#[test]
fn every_state_takes_only_its_own_events() {
    let fault = Fault::new(FaultCode::LinkLost, "");
    let to_runner = Sent(Runner);
    let supervise = Sent(Supervised);
    let running = Reported { outcome: Status::Running.into(), duration_ms: None };
    let ok = Inferred(Status::Ok.into());
    let lost = ContactLost(fault.clone());
    let withdrawn = Withdrawn { is_id_spent: true };
    let events =
        [&to_runner, &withdrawn, &Dropped(fault), &running, &ok, &lost, &Replanned { owner: None }];

    let runs = Live(Runner);
    let supervised = Live(Supervised);
    let done = Ended(Status::Ok);
    let unreachable = Ended(Status::Unreachable);
    // Each row has the events that lead to a state, and then the state after each of `events`.
    let table = [
        (&[][..], [Starting, Planned, unreachable, Planned, Planned, Planned, Planned]),
        (&[&to_runner], [Starting, Planned, Starting, runs, done, Starting, Starting]),
        (&[&to_runner, &lost], [Starting, Planned, Starting, runs, done, Starting, Planned]),
        (&[&to_runner, &running], [runs, runs, runs, runs, done, Unknown(Runner), runs]),
        (
            &[&supervise],
            [supervised, Planned, supervised, supervised, done, Unknown(Supervised), supervised],
        ),
        (&[&supervise, &ok], [done, done, done, done, done, done, Planned]),
    ];
    for (history, expected) in table {
        for (event, expected) in events.into_iter().zip(expected) {
            let mut turn = turn_after(history);
            turn.apply(event.clone());
            assert_eq!(turn.state(), expected, "{event:?} after {history:?}");
        }
    }
}

#[test]
fn a_new_try_gets_a_new_id_only_if_the_host_may_know_the_old_one() {
    let refusal = Fault::new(FaultCode::NotStarted, "");
    let skipped = Inferred(refusal.clone().into());
    let lost = ContactLost(Fault::new(FaultCode::LinkLost, ""));
    let taken = Reported { outcome: Status::Running.into(), duration_ms: None };
    for (history, try_number) in [
        (&[&Dropped(refusal)][..], 0),
        (&[&Sent(Runner), &skipped], 0),
        (&[&Sent(Runner), &lost], 1),
        (&[&Sent(Runner), &taken, &skipped], 1),
        (&[&Sent(Runner), &taken, &lost], 1),
        (&[&Sent(Supervised), &skipped], 1),
        (&[&Sent(Supervised), &lost], 1),
    ] {
        let mut turn = turn_after(history);
        turn.apply(Replanned { owner: None });
        assert_eq!((turn.state(), turn.plan.try_number), (Planned, try_number), "{history:?}");
    }
}
