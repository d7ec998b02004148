//! Tests of what a turn reports about the agent's edits, messages, sub-agents and goal.

use serde_json::{Value, json};
use testbed::{
    CODEX, FleetBuilder, InstalledToybox, OLD_CODEX, TestFleet, TransportKind, eventually,
};

use crate::common::*;

const MISFIT: &str = "*** Update File: README.md\n@@\n-no such line\n+new";

testbed::matrix!(codex:
    a_turn_whose_edits_all_failed_is_not_ok,
    a_sandbox_that_does_not_start_fails_before_the_prompt,
    a_denial_by_the_automatic_reviewer_blocks_the_turn,
    a_turn_lasts_as_long_as_its_sub_agents_and_counts_their_tokens,
    a_turn_lasts_as_long_as_its_goal_and_a_reply_does_not_revive_it,
);

fn a_turn_whose_edits_all_failed_is_not_ok(setup: FleetBuilder) {
    let fleet = setup.start();
    let refused = turn(&fleet, "write: a.txt one", &["--approval-policy", "never"]).exits(1);
    assert_eq!(codes(&refused), ["edits_failed"]);
    refused.prints("read-only sandbox").prints("--sandbox workspace-write");

    let misfit = format!("run: cat README.md\npatch: {}", json!(MISFIT));
    let run = turn(&fleet, &misfit, &WRITE).exits(1);
    assert_eq!(codes(&run), ["edits_failed"]);
    run.prints("Failed to find expected lines");

    turn(&fleet, &format!("{misfit}\nwrite: a.txt one"), &WRITE).ok();
    turn(&fleet, &format!("{misfit}\nrun: echo two >>a.txt"), &WRITE)
        .ok()
        .prints("every patch failed");
    turn(&fleet, "run: echo 'Script error:'; echo 'patch rejected: a line of a log'", &WRITE).ok();
}

#[test]
fn a_failed_edit_is_found_wherever_its_error_went() {
    let fleet = TestFleet::start(3, InstalledToybox::None);
    fleet.host("host2").sh("rm -rf repo/.git");
    fleet.host("host3").install(InstalledToybox::Toys(testbed::Dialect::V139));
    let patch = json!(format!("*** Begin Patch\n{MISFIT}\n*** End Patch"));
    let uncaught = format!("run: cat README.md\npatch: {}", json!(MISFIT));
    assert_eq!(codes(&turn(&fleet, &uncaught, &WRITE)), ["edits_failed"; 3]);

    let on_first = [WRITE[0], WRITE[1], "-H", "host1"];
    let caught = format!("javascript: try {{ await tools.apply_patch({patch}) }} catch {{}}");
    assert_eq!(codes(&turn(&fleet, &caught, &on_first)), ["edits_failed"]);
    let delegated = format!("spawn: {}", json!(uncaught));
    assert_eq!(codes(&turn(&fleet, &delegated, &on_first)), ["edits_failed"]);
    turn(&fleet, &format!("javascript: if (false) await tools.apply_patch({patch})"), &on_first)
        .ok();
}

#[test]
fn a_command_excuses_failed_edits_only_if_it_wrote_more_than_caches() {
    let fleet = TestFleet::start(2, InstalledToybox::None);
    fleet.host("host2").sh("rm -rf repo/.git");
    let after_misfit = |command: &str| {
        codes(&turn(&fleet, &format!("patch: {}\nrun: {command}", json!(MISFIT)), &WRITE))
    };
    assert_eq!(after_misfit("git status"), ["edits_failed"; 2]);
    assert_eq!(after_misfit("mkdir __pycache__; date >__pycache__/a.pyc"), ["edits_failed"; 2]);
    assert_eq!(after_misfit("date >__pycache__/b.pyc; echo new >README.md"), [""; 2]);
    assert_eq!(after_misfit("date >__pycache__/c.pyc; rm README.md"), [""; 2]);
}

#[test]
fn rust_log_on_the_host_hides_no_failed_edit_and_reaches_the_agent() {
    let fleet = TestFleet::start(2, InstalledToybox::None);
    fleet.host("host2").install(InstalledToybox::Builtin);
    fleet.configure("[defaults]\nenv = { RUST_LOG = 'my_app=debug' }");
    let patch = json!(format!("*** Begin Patch\n{MISFIT}\n*** End Patch"));
    let caught = format!("javascript: try {{ await tools.apply_patch({patch}) }} catch {{}}");
    let run = turn(&fleet, &format!("{caught}\nrun: echo $RUST_LOG\noutput:"), &WRITE);
    assert_eq!(codes(&run), ["edits_failed"; 2]);
    assert_eq!(answers(&run), ["my_app=debug"; 2]);
}

#[test]
fn the_text_of_a_stopped_turn_and_long_commentary_are_kept() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let prompt = "huge: 5000\nstream: 2 600000";
    let mut running = fleet.spawn(["turn", "run", prompt, "--wait", "--jsonl"]);
    running.event(|event| event["text"] == "1 ");
    running.signal(testbed::Signal::INT);
    let stopped = running.event(|event| event["type"] == "result")["result"].take();
    assert_eq!(stopped["finalMessage"], "1 ");
    assert_eq!(stopped["messages"][0]["text"], "x".repeat(5000));

    let commentary = result(&turn(&fleet, "huge: 5000\nsay: done", &[]).ok());
    assert_eq!(commentary["messages"], json!([{"kind": "commentary", "text": "x".repeat(5000)}]));
}

fn a_sandbox_that_does_not_start_fails_before_the_prompt(setup: FleetBuilder) {
    let fleet = setup.start();
    let bwrap = r#"case $1 in --help|--version) exec /usr/bin/bwrap "$@" ;; esac
        echo 'bwrap: setting up uid map: Permission denied' >&2; exit 1"#;
    fleet.hosts[0].script("bin/bwrap", bwrap);
    assert_eq!(
        codes(&fleet.run(["preflight", "--json"]).exits(1).prints("uid map")),
        ["sandbox_failed"]
    );
    assert_eq!(
        codes(&turn(&fleet, "run: true", &WRITE).exits(1).prints("uid map")),
        ["sandbox_failed"]
    );
    assert_eq!(fleet.model.turns(), []);
    turn(&fleet, "run: true", &["--sandbox", "danger-full-access"]).ok();
}

fn a_denial_by_the_automatic_reviewer_blocks_the_turn(setup: FleetBuilder) {
    let fleet = setup.start();
    let host = &fleet.hosts[0];
    configure_codex(host, "approvals_reviewer = 'auto_review'", "");
    fleet.model.script("review", r#"say: {"outcome": "deny", "rationale": "it is too risky"}"#);
    let denied = turn(&fleet, "escalate: touch made", &[]).exits(1).prints("it is too risky");
    assert_eq!(denied.statuses(), ["blocked"]);
    assert!(result(&denied)["declined"][0]["subject"].as_str().unwrap().contains("touch made"));

    fleet.model.script("review", r#"say: {"outcome": "allow"}"#);
    let allowed = result(&turn(&fleet, "escalate: touch made", &[]).ok());
    assert_eq!(allowed["changes"]["files"][0]["path"], "made");
    assert_eq!(allowed["warnings"], Value::Null);
    assert_eq!(allowed["usage"]["totalTokens"], 330, "two responses and one review");
}

fn a_turn_lasts_as_long_as_its_sub_agents_and_counts_their_tokens(setup: FleetBuilder) {
    let fleet = setup.start();
    let prompt = format!(
        "spawn: {}\nsay: the parent's answer",
        json!("gate: child\nwrite: late.txt x\nsay: the child's")
    );
    let mut running = fleet.spawn([
        "turn",
        "run",
        &prompt,
        "--wait",
        "--jsonl",
        WRITE[0],
        WRITE[1],
        "--verify",
        "test -f late.txt",
    ]);
    running.event(|event| event["type"] == "message_end");
    fleet.model.wait_at("child", 1);
    fleet.model.release("child");
    let result = running.event(|event| event["type"] == "result");
    assert_eq!(result["status"], "ok", "{result}");
    assert_eq!(result["result"]["finalMessage"], "the parent's answer");

    let spent: u64 = fleet.model.tokens().values().map(|tokens| tokens.total).sum();
    assert_eq!((spent, &result["result"]["usage"]["totalTokens"]), (440, &json!(440)));
    fleet.run(["usage"]).ok().prints("440");
}

fn a_turn_lasts_as_long_as_its_goal_and_a_reply_does_not_revive_it(setup: FleetBuilder) {
    let fleet = setup.start();
    let set_goal = "call: create_goal {\"objective\": \"finish it\"}\nsay: begun";
    fleet.model.script(
        "goal",
        "write: goal.txt x\ncall: update_goal {\"status\": \"complete\"}\nsay: finished",
    );
    let finished =
        turn(&fleet, set_goal, &[WRITE[0], WRITE[1], "--verify", "test -f goal.txt"]).ok();
    assert_eq!(answers(&finished), ["finished"]);
    assert_eq!(result(&finished)["messages"], json!([{"kind": "answer", "text": "begun"}]));

    // Codex is killed, so nothing pauses this goal, and it would never end by itself.
    fleet.model.script("goal", "gate: goal");
    let mut running = spawn_turn(&fleet, set_goal, &[]);
    fleet.model.wait_at("goal", 1);
    processes(&fleet, "app-server")
        .iter()
        .for_each(|process| process.signal(testbed::Signal::KILL));
    running.finish().exits(1);
    let reply =
        job(&fleet, "reply", &["say: replied", "--wait"]).ok().prints("goal was paused: finish it");
    assert_eq!(answers(&reply), ["replied"]);
    assert_eq!(fleet.model.count("goal"), 2);
}

#[test]
fn a_stopped_turn_stops_its_sub_agents() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    fleet.run(["turn", "run", "spawn: run: sleep 9876"]).ok();
    eventually("the sub-agent's command runs", || !processes(&fleet, "sleep 9876").is_empty());
    assert_eq!(job(&fleet, "cancel", &[]).ok().statuses(), ["canceled"]);
    fleet.wait_until_idle();
}

#[test]
fn all_that_the_agent_says_reaches_the_user() {
    let fleet = TestFleet::start(2, InstalledToybox::None);
    fleet.host("host2").install(InstalledToybox::Builtin);
    let prompt = "say: looking\nquestion: \"Drop the table?\\nWhich one?\"\nalert: The backups are empty.\npartial: First half.\nrun: true\nsay: Second half.";
    let run = fleet
        .run(["turn", "run", prompt, "--wait"])
        .ok()
        .prints("First half.")
        .prints("Second half.");
    run.warns("Codex asks: Drop the table?")
        .warns("Codex alerts you: The backups are empty.")
        .warns("4 questions unanswered (host[1-2])")
        .warns("job reply");

    let stored = result(&job(&fleet, "show", &[]));
    let mut kinds: Vec<_> = stored["messages"]
        .as_array()
        .unwrap()
        .iter()
        .map(|message| message["kind"].as_str().unwrap())
        .collect();
    kinds.sort_unstable();
    assert_eq!(kinds, ["alert", "answer", "commentary", "question"]);
    assert_eq!(stored["finalMessage"], "Second half.");
}

#[test]
fn warnings_reach_the_user() {
    for codex in [CODEX, OLD_CODEX] {
        let fleet =
            FleetBuilder::new(TransportKind::Ssh, InstalledToybox::Builtin).codex(codex).start();
        configure_codex(&fleet.hosts[0], "", "[mcp_servers.broken]\ncommand = '/no/such/program'");
        let run = fleet.run(["turn", "run", "hi", "--wait", "--model", "unheard-of"]).ok();
        run.warns("warning: Model metadata for `unheard-of` not found")
            .warns("`broken` failed to start");
    }
}

#[test]
fn an_untrusted_project_is_mentioned_only_if_it_has_settings() {
    for codex in [CODEX, OLD_CODEX] {
        let fleet =
            FleetBuilder::new(TransportKind::Ssh, InstalledToybox::None).codex(codex).start();
        fleet.hosts[0].sh("mkdir -p repo/.codex/workbench");
        assert_eq!(result(&turn(&fleet, "hi", &[]).ok())["warnings"], Value::Null);
        fleet.hosts[0].write("repo/.codex/config.toml", "model_verbosity = 'low'");
        turn(&fleet, "hi", &[]).ok().prints("until the project is trusted");
    }
}

#[test]
fn a_codex_without_the_programs_beside_it_fails_preflight_and_turns() {
    let fleet = TestFleet::start(3, InstalledToybox::None);
    fleet.host("host3").script("bin/codex-code-mode-host", "exit 1");
    for host in fleet.hosts.iter() {
        // Through a symbolic link Codex would find its package, and a copy would take seconds.
        let program = testbed::codex(CODEX);
        host.sh(&format!("rm bin/codex; ln {0:?} bin/codex || cp {0:?} bin/codex", program));
    }
    fleet.configure("[hosts.host2]\nmodel = 'gpt-5.5'");
    let preflight = fleet.run(["preflight", "--json"]).exits(1).prints("codex-code-mode-host");
    assert_eq!(codes(&preflight), ["codex_incomplete", "", "codex_incomplete"]);
    assert_eq!(
        codes(&turn(&fleet, "run: true", &[]).prints("whole package")),
        ["codex_incomplete", "", "codex_incomplete"]
    );
}

#[test]
fn a_sandbox_narrowed_by_managed_requirements_gives_a_warning() {
    let fleet = FleetBuilder::new(TransportKind::Connect, InstalledToybox::None).start();
    let host = &fleet.hosts[0];
    host.write("managed/codex/requirements.toml", "allowed_sandbox_modes = ['read-only']");
    host.sh("cp /etc/passwd /etc/group managed");
    let with_own_etc = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        r#"mount --bind "$0" /etc && exec "$@""#,
    ];
    let managed = host.home.join("managed").display().to_string();
    let connect: Vec<_> =
        with_own_etc.map(String::from).into_iter().chain([managed]).chain(host.connect()).collect();
    fleet.configure(&format!("[hosts.host1]\nconnect = {connect:?}"));
    let run = fleet.run(["turn", "run", "hi", "--wait", WRITE[0], WRITE[1]]).ok();
    let run = run
        .warns("narrowed the sandbox from workspace-write to read-only")
        .warns("requirements.toml");
    assert!(!run.stderr.contains("FileSystemSandboxEntry"), "{run:?}");
}

#[test]
fn an_option_that_codex_would_not_honour_is_refused_before_anything_starts() {
    let fleet = TestFleet::start(2, InstalledToybox::None);
    fleet.host("host2").install(InstalledToybox::Builtin);
    for (options, cure) in [
        (&["--approval-policy", "on-failure"][..], "on-request"),
        (&["--codex-arg=-a", "--codex-arg=on-failure"], "on-request"),
        (&["--codex-arg=--profile=work"], "-c KEY=VALUE"),
        (&["--codex-arg=--dangerously-bypass-approvals-and-sandbox"], "danger-full-access"),
    ] {
        let run =
            turn(&fleet, "hi", &[options, &["--worktree", "--setup", "touch ~/set-up"]].concat());
        assert_eq!(codes(&run.exits(1).prints(cure)), ["option_refused"; 2], "{options:?}");
    }
    for option in ["--approval-policy=on-failure", "--codex-arg=--profile=work"] {
        let detached = fleet.run(["turn", "run", "hi", "-H", "host2", "--json", option]);
        assert_eq!(codes(&detached.exits(1)), ["option_refused"], "{option}");
    }
    assert_eq!(
        codes(&fleet.run(["preflight", "--json", "--codex-arg=--oss"])),
        ["option_refused"; 2]
    );
    for host in fleet.hosts.iter() {
        assert_eq!(host.sh("git -C repo worktree list | wc -l"), "1");
        assert!(!host.home.join("set-up").exists());
    }

    let older =
        FleetBuilder::new(TransportKind::Ssh, InstalledToybox::None).codex(OLD_CODEX).start();
    turn(&older, "hi", &["--approval-policy", "on-failure"]).ok();
}
