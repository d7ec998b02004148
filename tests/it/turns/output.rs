//! How output behaves on a pipe, on a terminal and as events. `output/` has snapshots of its text.

use std::process::Stdio;

use testbed::{FinishedCommand, InstalledToybox, RunningCommand, TestFleet};

/// Runs a shell line on a terminal. In it, `fleet` is this program with the whole fleet selected.
fn shell_on_terminal(fleet: &TestFleet, line: &str) -> RunningCommand {
    let program = testbed::codex_fleet();
    let function = format!("fleet() {{ {program:?} -i {:?} \"$@\"; }}", fleet.inventory);
    let script = format!("stty rows 24 cols 100; {function}; {line}");
    let mut terminal = fleet.controller.command("env");
    terminal.args(["TERM=xterm-256color", "SHELL=/bin/sh", "script", "-qefc"]);
    RunningCommand::start(terminal.args([&script, "/dev/null"]))
}

#[test]
fn a_hosts_escape_sequences_reach_only_json() {
    let fleet = TestFleet::start(2, InstalledToybox::None);
    fleet.host("host1").write("repo/words", "one\ntwo\n");
    fleet.host("host2").write("repo/words", "other \x1b[31mred\u{202e}\n");
    let run = fleet.run(["exec", "cat", "words"]).ok();
    run.prints("host1: one\nhost1: two\n").prints("host2: other red\\u{202e}\n");
    let exact = fleet.run(["-H", "host2", "--json", "exec", "cat", "words"]).ok().prints("\\u202e");
    assert_eq!(exact.host("host2")["result"]["stdout"], "other \x1b[31mred\u{202e}\n");
}

#[test]
fn a_terminal_shows_what_each_host_is_doing_and_results_as_they_finish() {
    let fleet = TestFleet::start(3, InstalledToybox::Builtin);
    let prompt =
        "@host2 run: until [ -e ../go ]; do sleep 0.1; done\n@host3 gate: slow\nsay: from {host}";
    let mut terminal = fleet.terminal(["turn", "run", prompt, "--wait"]);
    terminal.expect("until [ -e ../go ]");
    testbed::eventually("host1's result is shown", || {
        terminal.so_far().stdout.contains("from host1\r\n")
    });
    terminal.expect("1/3 done");
    fleet.host("host2").write("go", "");
    fleet.model.release("slow");
    terminal.finish().ok().prints("\x1b[32m3 ok");

    fleet.controller.set_env("NO_COLOR", "1");
    let plain = fleet.terminal(["exec", "--", "false"]).finish().exits(1).prints("3 failed in");
    assert!(!plain.stdout.contains("\x1b[31m"), "{plain:?}");
}

#[test]
fn progress_does_not_erase_what_the_reader_of_a_pipe_prints() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    // Each line starts a process, so that the lines span several redraws.
    let script = "until [ -e go ]; do sleep 0.1; done; seq 300 | xargs -n 1 printf \"line%s\\n\"";
    let mut terminal = shell_on_terminal(&fleet, &format!("fleet exec -- '{script}' | cat"));
    terminal.expect("0/1 done");
    fleet.host("host1").write("repo/go", "");
    terminal.expect("line1\r\n");
    let rest = terminal.expect("line300\r\n");
    assert!(!rest.contains('\x1b'), "{rest:?}");
}

#[test]
fn an_approval_is_asked_on_the_terminal_when_stdin_is_a_pipe() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let line = "echo 'escalate: touch allowed' | fleet turn run --wait";
    let mut terminal = shell_on_terminal(&fleet, line);
    terminal.expect("Allow? [y/N] ");
    terminal.send("y\n").finish().ok();
    assert!(fleet.host("host1").workspace().join("allowed").exists());

    let line = "fleet turn run 'escalate: touch denied' --wait < /dev/null";
    shell_on_terminal(&fleet, line).finish().exits(1).prints("blocked");
}

#[test]
fn events_stream_in_order() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let events =
        fleet.run(["turn", "run", "run: true\nstream: 50", "--wait", "--jsonl"]).ok().jsonl();
    let mut types: Vec<_> = events.iter().map(|event| event["type"].as_str().unwrap()).collect();
    types.dedup();
    assert_eq!(
        types,
        ["begin", "phase", "started", "phase", "command", "delta", "message_end", "result", "end"]
    );
    let text: String = events.iter().filter_map(|event| event["text"].as_str()).collect();
    assert_eq!(events[events.len() - 2]["result"]["finalMessage"], text);
}

#[test]
fn a_closed_pipe_is_not_an_error_and_a_full_disk_is() {
    let fleet = TestFleet::start(2, InstalledToybox::None);
    for args in [
        &["exec", "--", "seq 100000; touch ran"][..],
        &["--json", "hosts"],
        &["completions", "bash"],
        &["--help"],
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output =
            fleet.command().args(args).stdin(Stdio::null()).stdout(writer).output().unwrap();
        assert_eq!(
            (output.status.code(), String::from_utf8_lossy(&output.stderr).as_ref()),
            (Some(0), ""),
            "{args:?}"
        );
    }
    assert!(fleet.hosts.iter().all(|host| host.workspace().join("ran").exists()));

    for args in ["exec echo hi", "job list --json", "completions bash", "hosts list"] {
        let full = std::fs::File::create("/dev/full").unwrap();
        let output = fleet.command().args(args.split(' ')).stdout(full).output().unwrap();
        assert_eq!(output.status.code(), Some(1), "{args}");
        assert!(String::from_utf8_lossy(&output.stderr).contains("No space left"), "{args}");
    }
}

#[test]
fn verbose_logs_name_the_host_and_keep_the_prompt_out() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let run = FinishedCommand::of(fleet.command().args([
        "-vv",
        "turn",
        "run",
        "secret plan\nsay: hi",
        "--wait",
    ]))
    .ok();
    assert_eq!(run.stdout, "hi\n");
    assert!(!run.warns("host1").warns("turn/start").stderr.contains("secret plan"));
}
