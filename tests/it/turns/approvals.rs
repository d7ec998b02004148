//! Tests of approvals during `turn run --wait`.

use serde_json::json;
use testbed::{FleetBuilder, InstalledToybox, TestFleet};

use crate::common::*;

testbed::matrix!(ssh: with_nobody_to_ask_an_approval_is_declined, on_a_terminal_each_approval_is_asked);

fn with_nobody_to_ask_an_approval_is_declined(setup: FleetBuilder) {
    let fleet = setup.start();
    let run = turn(&fleet, "escalate: touch made\nsay: went on", &[]).exits(1);
    assert_eq!((run.statuses(), answers(&run)), (vec!["blocked".into()], vec!["went on".into()]));
    assert!(each(&run, "/result/declined/0/subject")[0].ends_with("touch made'"), "{run:?}");
    assert!(!fleet.hosts[0].workspace().join("made").exists());
}

fn on_a_terminal_each_approval_is_asked(setup: FleetBuilder) {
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
    let fleet = TestFleet::start(3, InstalledToybox::Builtin);
    let mut terminal = fleet.terminal(["turn", "run", "escalate: touch {host}", "--wait"]);
    for _ in 0..3 {
        let question = terminal.expect("[y/N]");
        let is_second = question.rsplit("Codex wants").next().unwrap().contains("touch host2");
        terminal.send(if is_second { "y\n" } else { "n\n" });
    }
    terminal.finish().ok();
    let made = |host: &testbed::TestHost| host.workspace().join(&host.name).exists();
    assert_eq!(fleet.hosts.iter().map(made).collect::<Vec<_>>(), [false, true, false]);
}

#[test]
fn an_approval_cannot_hide_part_of_its_command() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let mut terminal =
        fleet.terminal(["turn", "run", r#"escalate: "rm x #\r\u001b[2Kls""#, "--wait"]);
    assert!(terminal.expect("[y/N]").contains(r"rm x #\r\u{1b}[2Kls"));
    terminal.send("\x03");
    terminal.finish().exits(130).prints("canceled");
    fleet.wait_until_idle();
}

testbed::matrix!(codex: an_approval_shows_all_that_it_grants, a_form_is_filled_in_or_declined);

fn an_approval_shows_all_that_it_grants(setup: FleetBuilder) {
    let fleet = setup.start();
    let elsewhere = fleet.hosts[0].home.join(".codex");
    let command = json!({"cmd": "git clean -fdx", "workdir": elsewhere, "sandbox_permissions": "require_escalated", "justification": "tidy"});
    let run = turn(&fleet, &format!("call: exec_command {command}"), &[]).exits(1);
    assert!(
        each(&run, "/result/declined/0/subject")[0]
            .ends_with(&format!("(in {})", elsewhere.display())),
        "{run:?}"
    );

    let rename =
        json!("*** Update File: README.md\n*** Move to: moved.md\n@@\n-# Example\n+# Moved");
    let run = turn(&fleet, &format!("spawn: {}", json!(format!("patch: {rename}"))), &[]).exits(1);
    let subject = &each(&run, "/result/declined/0/subject")[0];
    assert!(subject.contains("README.md") && subject.contains("moved.md"), "{run:?}");
}

fn a_form_is_filled_in_or_declined(setup: FleetBuilder) {
    let fleet = setup.start();
    let host = &fleet.hosts[0];
    let server = host.script("bin/forms", include_str!("form_server.sh"));
    configure_codex(
        host,
        "",
        &format!("[mcp_servers.forms]\ncommand = {server:?}\nrequired = true"),
    );
    let prompt = "call: mcp__forms/deploy {\"reason\": \"release\"}\noutput:";

    let mut terminal = fleet.terminal(["turn", "run", prompt, "--wait"]);
    assert!(terminal.expect("[y/N]").contains(r#"(with {"reason":"release"})"#));
    terminal.send("y\n");
    assert!(terminal.expect("Your answer:").contains(r#"place (one of "dev", "prod", required)"#));
    terminal.send("{\"place\": \"moon\"}\n");
    assert!(terminal.expect("Your answer:").contains("does not fit the form"));
    terminal.send("{\"place\": \"dev\", \"copies\": 2}\n");
    terminal.finish().ok().prints(r#""action":"accept""#).prints(r#""place":"dev""#);

    host.write(
        ".codex/config.toml",
        host.read(".codex/config.toml") + "default_tools_approval_mode = 'approve'\n",
    );
    let unattended = turn(&fleet, prompt, &[]).exits(1);
    assert_eq!(unattended.statuses(), ["blocked"]);
    assert!(answers(&unattended)[0].contains(r#""action":"decline""#), "{unattended:?}");
}

#[test]
fn a_turn_that_is_stopped_on_an_approval_shows_that_approval() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    fleet.run(["turn", "run", "escalate: touch made"]).ok();
    job(&fleet, "wait", &[]).exits(4);
    let stopped = job(&fleet, "cancel", &[]).ok();
    assert!(
        each(&stopped, "/error/message")[0]
            .contains("while it waited for an answer\nCodex wants to run"),
        "{stopped:?}"
    );
    assert!(each(&stopped, "/result/unanswered/subject")[0].contains("touch made"));
}
