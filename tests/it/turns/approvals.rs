//! Requests from Codex during a waited turn.

use testbed::{Fleet, Setup, Toybox};

use crate::common::*;

testbed::matrix!(ssh: with_nobody_to_ask_a_request_is_declined, on_a_terminal_each_request_is_asked);

fn with_nobody_to_ask_a_request_is_declined(setup: Setup) {
    let fleet = setup.start();
    let run = turn(&fleet, "escalate: touch made\nsay: went on", &[]).exits(1);
    assert_eq!((run.statuses(), answers(&run)), (vec!["blocked".into()], vec!["went on".into()]));
    assert!(result(&run)["declined"][0]["subject"].as_str().unwrap().contains("touch made"));
    assert!(!fleet.hosts[0].workspace().join("made").exists());
}

fn on_a_terminal_each_request_is_asked(setup: Setup) {
    let fleet = setup.start();
    let prompt =
        "escalate: touch yes\nescalate: touch no\nwrite: edited x\nask: Which colour?\noutput:";
    let mut terminal = fleet.terminal(["turn", "run", prompt, "--wait"]);
    for (shown, ask, typed) in [
        ("touch yes", "[y/N]", "y\n"),
        ("touch no", "[y/N]", "\n"),
        ("edited", "[y/N]", "yes\n"),
        ("Which colour?", "Your answer:", "teal\n"),
    ] {
        let question = terminal.expect(ask);
        assert!(question.contains("host1") && question.contains(shown), "{question}");
        terminal.send(typed);
    }
    terminal.expect("teal\"]");
    terminal.finish().ok();
    assert_eq!(fleet.hosts[0].sh("ls repo"), "README.md\nedited\nyes");
}

#[test]
fn an_answer_goes_to_the_host_that_was_named() {
    let fleet = Fleet::start(3, Toybox::Builtin);
    let mut terminal = fleet.terminal(["turn", "run", "escalate: touch {host}", "--wait"]);
    for _ in 0..3 {
        let question = terminal.expect("[y/N]");
        let is_second = question.rsplit("Codex wants").next().unwrap().contains("touch host2");
        terminal.send(if is_second { "y\n" } else { "n\n" });
    }
    terminal.finish().ok();
    let made = |host: &testbed::Host| host.workspace().join(&host.name).exists();
    assert_eq!(fleet.hosts.iter().map(made).collect::<Vec<_>>(), [false, true, false]);
}

#[test]
fn a_request_cannot_hide_part_of_its_command() {
    let fleet = Fleet::start(1, Toybox::None);
    let mut terminal =
        fleet.terminal(["turn", "run", r#"escalate: "rm x #\r\u001b[2Kls""#, "--wait"]);
    assert!(terminal.expect("[y/N]").contains(r"rm x #\r\u{1b}[2Kls"));
    terminal.send("\x03");
    terminal.finish().exits(130).prints("canceled");
    fleet.wait_until_idle();
}
