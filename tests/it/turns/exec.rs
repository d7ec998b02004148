//! `exec`: its input, its output as it comes, and its choice of a job's tasks.

use std::fs::File;
use std::process::Stdio;

use testbed::{
    FinishedCommand, FleetBuilder, InstalledToybox, RunningCommand, Signal, TestFleet,
    TransportKind, eventually,
};

use crate::common::*;

/// Every byte value, and more than a pipe or an SSH window holds.
fn binary_data() -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(1);
    std::iter::repeat_with(|| random.u8(..)).take(3 << 20).collect()
}

#[test]
fn stdin_reaches_every_host_and_one_hosts_bytes_come_back_exactly() {
    let data = binary_data();
    for transport in [TransportKind::Ssh, TransportKind::Connect] {
        let fleet = FleetBuilder::new(transport, InstalledToybox::None).hosts(3).start();
        let copies = || fleet.hosts.iter().map(|host| std::fs::read(host.workspace().join("copy")));

        // The third host starts only after the pipe has ended.
        let args = ["--parallel", "2", "exec", "--", "cat > copy"];
        RunningCommand::start(fleet.command().args(args)).send(&data).close_stdin().finish().ok();
        assert!(copies().all(|copy| copy.unwrap() == data));

        // The file on stdin is the one that the first host overwrites.
        let stdin = File::open(fleet.hosts[0].workspace().join("copy")).unwrap();
        assert!(fleet.command().args(args).stdin(stdin).output().unwrap().status.success());
        assert!(copies().all(|copy| copy.unwrap() == data));

        let mut cat = fleet.command();
        cat.args(["-H", "host2", "exec", "--", "cat copy copy copy copy copy copy"]);
        assert!(cat.stdin(Stdio::null()).output().unwrap().stdout == data.repeat(6));
    }
}

#[test]
fn output_comes_while_the_command_runs() {
    let fleet = TestFleet::start(2, InstalledToybox::None);
    let script = "echo password=hunter22 >&2; while read -r line; do echo \"got $line\"; done";
    let start =
        |args: &[&str]| RunningCommand::start(fleet.command().args(args).args(["exec", script]));

    let mut one = start(&["-H", "host1"]);
    assert_eq!(one.send("a\n").line(), "got a");
    one.expect_stderr("password=[masked]");
    one.close_stdin().finish().ok();

    let mut both = start(&[]);
    both.expect_stderr("Waiting for input on stdin");
    both.send("a\n");
    let mut lines = [both.line(), both.line()];
    lines.sort();
    assert_eq!(lines, ["host1: got a", "host2: got a"]);
    let run = both.close_stdin().finish().ok();
    assert_eq!(run.stdout.lines().count(), 2);
    assert_eq!(run.stderr.matches("Waiting for input").count(), 1);

    let mut events = start(&["-H", "host1", "--jsonl"]);
    let event = events.send("a\n").event(|event| event["stream"] == "stdout");
    assert_eq!([&event["type"], &event["host"], &event["text"]], ["output", "host1", "got a\n"]);
    let result = events.close_stdin().event(|event| event["type"] == "result");
    assert_eq!(result["result"]["stdout"], "got a\n");
}

#[test]
fn a_stopped_command_does_not_see_its_input_end() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let script = "trap '' TERM; sleep 9876 & cat > part; mv part whole";
    let mut running = RunningCommand::start(fleet.command().args(["--json", "exec", "--", script]));
    running.send("half");
    let workspace = fleet.hosts[0].workspace();
    eventually("it reads", || std::fs::read(workspace.join("part")).is_ok_and(|it| it == b"half"));
    running.signal(Signal::INT);
    assert_eq!(running.finish().exits(130).statuses(), ["canceled"]);
    fleet.wait_until_idle();
    assert!(!workspace.join("whole").exists());
}

#[test]
fn an_endless_input_or_output_stops_when_its_reader_exits() {
    let fleet = TestFleet::start(2, InstalledToybox::None);
    let script =
        r#"yes | "$0" -i "$1" exec -- head -n 1; "$0" -i "$1" -H host1 exec yes | head -n 1"#;
    let mut shell = fleet.controller.command("sh");
    shell.args(["-c", script]).args([&testbed::codex_fleet(), &fleet.inventory]);
    assert!(FinishedCommand::of(&mut shell).ok().stdout.ends_with(": y\ny\n"));
    fleet.wait_until_idle();
}

#[test]
fn exec_in_a_job_takes_only_the_ok_tasks_by_default() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let tasks = fleet.controller.write("t.csv", "id,prompt\nit's good,hi\nbad,fail: 400\n");
    let id = fleet.run(["turn", "run", "--tasks", tasks.to_str().unwrap(), "--json"]).ok().json();
    let id = id["job"].as_str().unwrap();
    // The tasks end without the journal knowing, so `exec` has to ask the host.
    fleet.wait_until_idle();

    let echo = r#"echo "$CODEX_FLEET_JOB $CODEX_FLEET_HOST $CODEX_FLEET_TASK""#;
    let exec = |more: &[&str]| {
        FinishedCommand::of(
            fleet.bare_command().args(["exec", "--job", "last"]).args(more).args(["--", echo]),
        )
    };
    let run = exec(&[]).ok().warns("Skipping 1 failed task (host1/bad)");
    assert_eq!(run.stdout, format!("{id} host1 it's good\n"));
    exec(&["--task", "bad"]).exits(2).warns("no task that is ok").warns("--status");
    assert_eq!(exec(&["--status", "failed,blocked"]).ok().stdout, format!("{id} host1 bad\n"));
    assert_eq!(each(&exec(&["--status", "any", "--json"]).ok(), "/task"), ["it's good", "bad"]);
}
