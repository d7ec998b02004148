//! A request id that is repeated from several commands and machines runs each prompt once.

use testbed::{FinishedCommand, FleetBuilder, InstalledToybox, RunningCommand, Signal, TestFleet};

use crate::common::*;

testbed::matrix!(ssh: the_same_request_again_attaches);

fn the_same_request_again_attaches(setup: FleetBuilder) {
    let fleet = setup.start();
    let laptop = fleet.another_controller();
    let ask = |controller, prompt| {
        FinishedCommand::of(fleet.command_on(controller).args([
            "turn",
            "run",
            prompt,
            "--wait",
            "--json",
            "--request-id",
            "r1",
        ]))
    };
    let first = ask(&fleet.controller, "say: once").ok();
    for controller in [&fleet.controller, &laptop[0]] {
        let again = ask(controller, "say: once").ok();
        assert_eq!(
            (answers(&again), &again.json()["job"]),
            (answers(&first), &first.json()["job"])
        );
    }
    ask(&fleet.controller, "say: other").exits(2).warns("another request");
    assert_eq!(
        codes(&ask(&fleet.another_controller()[0], "say: other").exits(1)),
        ["request_conflict"]
    );
    assert_eq!(fleet.model.turns().len(), 1);
}

#[test]
fn ending_a_turn_spares_one_with_the_same_id_in_another_home() {
    let fleets = [(); 2].map(|()| TestFleet::start(1, InstalledToybox::None));
    let mut first = spawn_turn(&fleets[0], "gate: end", &["--request-id", "twin"]);
    fleets[0].model.wait_at("end", 1);
    turn(&fleets[1], "run: true", &["--request-id", "twin"]).ok();
    fleets[0].model.release("end");
    first.finish().ok();
}

#[test]
fn a_request_is_not_sent_again_after_the_toybox_has_changed() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    for (first, second) in [("none", "builtin"), ("builtin", "none")] {
        turn(&fleet, "hi", &["--request-id", first, "--toybox", first]).ok();
        job(&fleet, "prune", &[]).ok();
        assert_eq!(
            codes(&turn(&fleet, "hi", &["--request-id", first, "--toybox", second])),
            ["request_conflict"]
        );
    }
    assert_eq!(fleet.model.turns().len(), 2);
}

#[test]
fn controllers_that_race_send_each_prompt_once() {
    let fleet = TestFleet::start(3, InstalledToybox::Builtin);
    let laptop = fleet.another_controller();
    let args = ["turn", "run", "gate: end\nsay: {host}", "--wait", "--json", "--request-id", "r1"];
    let controllers =
        [&fleet.controller, &fleet.controller, &fleet.controller, &laptop[0], &laptop[0]];
    let racers = controllers
        .map(|controller| RunningCommand::start(fleet.command_on(controller).arg("-n").args(args)));
    fleet.model.wait_at("end", 3);

    // A command that has only attached does not cancel the work when it is interrupted.
    let third = fleet.another_controller();
    let mut late = RunningCommand::start(fleet.command_on(&third[0]).args(&args[..4]).args([
        "-n",
        "--jsonl",
        "--request-id",
        "r1",
    ]));
    for _ in 0..3 {
        late.event(|event| event["phase"] == "working");
    }
    late.signal(Signal::INT);
    late.finish().exits(130);

    fleet.model.release("end");
    for mut racer in racers {
        assert_eq!(answers(&racer.finish().ok()), ["host1", "host2", "host3"]);
    }
    assert_eq!(fleet.model.turns().len(), 3);
}

#[test]
fn another_machine_finds_a_job_and_continues_it() {
    let fleet = TestFleet::start(2, InstalledToybox::Builtin);
    let id =
        fleet.run(["turn", "run", "@host2 fail: 400 1\nsay: {host}", "--json"]).ok().json()["job"]
            .clone();
    fleet.wait_until_idle();
    let laptop = fleet.another_controller();
    let on_laptop =
        |args: &[&str]| FinishedCommand::of(fleet.command_on(&laptop[0]).arg("--json").args(args));

    for _ in 0..2 {
        let jobs = on_laptop(&["job", "list", "-H", "all"]).ok().json()["jobs"].clone();
        assert_eq!((jobs.as_array().unwrap().len(), &jobs[0]["id"]), (1, &id));
        assert_eq!(jobs[0]["statuses"], serde_json::json!({"ok": 1, "failed": 1}));
    }
    assert_eq!(answers(&on_laptop(&["job", "retry", "last", "--rerun", "--wait"]).ok()), ["host2"]);
    on_laptop(&["job", "reply", "last", "say: from afar", "--wait"]).ok();

    fleet.run(["job", "list", "-H", "all"]).ok();
    assert_eq!(answers(&job(&fleet, "wait", &[]).ok()), ["from afar"; 2]);
    assert_eq!(fleet.model.turns().len(), 5);
}

#[test]
fn two_hosts_that_share_a_home_keep_their_turns_apart() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    fleet.configure("[hosts.twin]\nssh = 'host1'");
    let run =
        turn(&fleet, "write: a {{ host }}", &[WRITE[0], WRITE[1], "--worktree", "--template"]).ok();
    let [one, other] = &each(&run, "/result/worktree")[..] else { panic!("{run:?}") };
    assert_eq!(
        [one, other].map(|top| std::fs::read_to_string(format!("{top}/a")).unwrap()),
        ["host1\n", "twin\n"]
    );

    let laptop = fleet.another_controller();
    let found = FinishedCommand::of(fleet.command_on(&laptop[0]).args(["job", "list", "--json"]))
        .ok()
        .json();
    assert_eq!(found["jobs"][0]["statuses"], serde_json::json!({"ok": 2}));
}

#[test]
fn a_task_list_runs_once_though_the_selection_changes() {
    let fleet = FleetBuilder::new(testbed::TransportKind::Ssh, InstalledToybox::Builtin)
        .hosts(3)
        .relays()
        .start();
    fleet.configure("[hosts.host3]\ntoybox = 'none'");
    let tasks = fleet.controller.write("tasks.txt", "say: a\nsay: b\nsay: c\n");
    let ask = |hosts: &str| {
        let laptop = fleet.another_controller();
        let args = ["turn", "run", "--wait", "--json", "--request-id", "r", "-H", hosts, "--tasks"];
        FinishedCommand::of(fleet.command_on(&laptop[0]).args(args).arg(&tasks))
    };
    let first = ask("host2,host3").ok();
    let grown = ask("all").ok();
    assert_eq!((answers(&grown), each(&grown, "/host")), (answers(&first), each(&first, "/host")));
    ask("host1,host3").exits(2).warns("first used with the hosts host[2-3]");

    fleet.link("host2").cut();
    assert_eq!(ask("all").statuses(), ["unreachable", "ok", "unreachable"]);
    fleet.link("host3").cut();
    ask("all").exits(1).warns("host[2-3] may have run these tasks");
    assert_eq!(fleet.model.turns().len(), 3);
}

#[test]
fn a_task_list_that_the_journal_has_found_is_not_sent_to_other_hosts() {
    let fleet = TestFleet::start(2, InstalledToybox::Builtin);
    let tasks = fleet.controller.write("tasks.txt", "say: a\n");
    let start = ["turn", "run", "--wait", "--request-id", "r", "--tasks", tasks.to_str().unwrap()];
    fleet.run([&start[..], &["-H", "host1"]].concat()).ok();
    let laptop = fleet.another_controller();
    FinishedCommand::of(fleet.command_on(&laptop[0]).args(["job", "list", "-H", "all"])).ok();
    let repeat =
        FinishedCommand::of(fleet.command_on(&laptop[0]).args(start).args(["-H", "host2"]));
    repeat.exits(2).warns("first used with the hosts host1");
    assert_eq!(fleet.model.turns().len(), 1);
}

#[test]
fn a_request_that_a_full_disk_kept_from_being_claimed_runs_once_on_retry() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let mut machine = testbed::IsolatedHost::of(&fleet.hosts[0]);
    let request_id = ["--request-id", "r"];
    machine.fill_disk();
    assert_eq!(codes(&turn(&fleet, "say: once", &request_id)), ["state_unwritable"]);
    machine.free_disk();
    assert_eq!(answers(&job(&fleet, "retry", &[]).ok()), ["once"]);

    let laptop = fleet.another_controller();
    let repeat = ["turn", "run", "say: once", "--wait"];
    FinishedCommand::of(fleet.command_on(&laptop[0]).args(repeat).args(request_id)).ok();
    assert_eq!(fleet.model.turns().len(), 1);
}
