//! Tests of `--spread` and `--first`, and of the commands that take the winner.

use super::*;

fn winners(run: &FinishedCommand) -> Vec<Value> {
    run.results().iter().map(|entry| entry["result"]["won"].clone()).collect()
}

#[test]
fn the_first_attempt_to_succeed_cancels_the_others_and_stands_for_the_job() {
    // host1 is supervised, and the others have runners.
    let fleet = TestFleet::start(3, InstalledToybox::None);
    fleet.hosts[1..].iter().for_each(|host| host.install(InstalledToybox::Builtin));
    fleet.configure("[defaults]\nslots = 1");
    let laptop = clone(&fleet);
    let prompt =
        "@host1 gate: never\n@host2 gate: go\n@host2 write: fix {host}\n@host3 write: wrong x";
    let options = ["--attempts", "3", "--spread", "--first", "--verify", "test -f fix"];
    let command = [&["turn", "run", prompt, "--wait", "--jsonl"], &WRITE[..], &options].concat();
    let mut running = fleet.spawn(command);
    running.event(|event| event["type"] == "result" && event["host"] == "host3");
    fleet.model.wait_at("never", 1);
    fleet.model.release("go");
    running.finish().ok();

    let shown = job(&fleet, "wait", &[]).ok();
    assert_eq!(each(&shown, "/host"), ["host1", "host2", "host3"]);
    assert_eq!(shown.statuses(), ["canceled", "ok", "failed"]);
    assert_eq!(winners(&shown), [false, true, false]);
    job(&fleet, "wait", &["--task", "3"]).exits(1);
    fleet.run(["job", "wait", "last"]).ok().warns("host2/2 has won");

    let stat = laptop(&["job", "diff", "last", "--stat"]);
    assert!(
        stat.stdout.starts_with("host2/2: 1 file changed, +1 -0 · verified · won\n"),
        "{stat:?}"
    );
    let reply = job(&fleet, "reply", &["write: more x", "--wait"]).ok();
    assert_eq!(each(&reply, "/task"), ["2"]);
    laptop(&["job", "apply", "last"]).ok().prints("2 files changed");
    assert_eq!(fleet.controller.read("repo/fix"), "host2\n");
    assert_eq!(each(&job(&fleet, "commit", &COMMIT).ok(), "/result/branch"), ["result"]);

    // A loser that is named can still be continued.
    job(&fleet, "reply", &["write: fix late", "--wait", "--task", "3"]).ok();
    assert_eq!(winners(&job(&fleet, "show", &[]))[1], true);

    // The attempts that wait for a slot are never sent.
    let queued = turn(&fleet, "hi", &["-H", "host2", "--attempts", "3", "--first"]).ok();
    assert_eq!(queued.statuses(), ["ok", "canceled", "canceled"]);
    assert_eq!(fleet.model.count("hi"), 1);
    assert_eq!(each(&job(&fleet, "diff", &["--stat"]).ok(), "/task"), ["1"]);
}

#[test]
fn each_task_of_a_list_has_a_winner_though_no_command_was_there_when_it_won() {
    let fleet = TestFleet::start(2, InstalledToybox::Builtin);
    let line = |id, slow| json!({"id": id, "prompt": format!("@{slow} gate: never\nsay: done")});
    let tasks = format!("{}\n{}\n", line("a", "host1"), line("b", "host2"));
    let tasks = fleet.controller.write("tasks.jsonl", tasks);
    let command = ["turn", "run", "--attempts", "2", "--first", "--tasks", tasks.to_str().unwrap()];
    fleet.run(command).ok().warns("canceled only once a command");
    fleet.model.wait_at("never", 2);

    // Another machine finds the job, and learns of --first from the hosts.
    let other = fleet.another_controller();
    let run = |args: &[&str]| FinishedCommand::of(fleet.command_on(&other[0]).args(args)).ok();
    run(&["job", "list"]);
    let waited = run(&["job", "wait", "last", "--json"]);
    let mut ended: Vec<_> = each(&waited, "/task").into_iter().zip(waited.statuses()).collect();
    ended.sort();
    let expected = [("a.1", "canceled"), ("a.2", "ok"), ("b.1", "ok"), ("b.2", "canceled")];
    assert_eq!(ended, expected.map(|(task, status)| (task.to_owned(), status.to_owned())));
    assert_eq!(winners(&job(&fleet, "wait", &[]).ok()), [false, true, true, false]);
}

#[test]
fn without_first_the_only_attempt_that_succeeds_is_the_one_to_apply() {
    let fleet = TestFleet::start(2, InstalledToybox::None);
    let laptop = clone(&fleet);
    let options = ["--attempts", "2", "--spread", "--verify", "grep -q host2 fix"];
    turn(&fleet, "write: fix {host}", &[&WRITE[..], &options].concat()).exits(1);
    assert_eq!(each(&job(&fleet, "diff", &["--stat"]), "/task"), ["2", "1"]);
    laptop(&["job", "apply", "last"]).ok();
    assert_eq!(fleet.controller.read("repo/fix"), "host2\n");

    job(&fleet, "reply", &["write: fix host2 too", "--wait", "--task", "1"]).ok();
    laptop(&["job", "apply", "last"]).exits(2).warns("differ");
}
