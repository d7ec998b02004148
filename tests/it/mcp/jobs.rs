//! Jobs through the tools, and the same jobs on the command line.

use serde_json::json;
use testbed::{
    FinishedCommand, FleetBuilder, InstalledToybox, Signal, TestFleet, TransportKind, eventually,
};

use super::{SdkClient, column, has_note, make_connect_blockable, needs_input, raw_client};

/// `host1` has runners, and `host2` has none.
fn mixed_fleet() -> TestFleet {
    let fleet = TestFleet::start(2, InstalledToybox::None);
    fleet.host("host1").install(InstalledToybox::Builtin);
    fleet.configure("[defaults]\nsandbox = 'workspace-write'");
    fleet
}

#[test]
fn a_job_is_started_once_followed_reviewed_and_replied_to() {
    let fleet = mixed_fleet();
    let mut agent = SdkClient::start(&fleet, &[]);
    let prompt = "gate: go\nwrite: a.txt API_KEY=hunter2hunter2\nwrite: b.txt two\nsay: {host}";
    let started = agent.start_job(prompt);
    let job = started["job"].as_str().unwrap().to_owned();
    assert_eq!(started["next"], json!({"tool": "codex_job_wait", "arguments": {"job": job}}));
    fleet.model.wait_at("go", 2);

    let again = agent.start_job(prompt);
    assert_eq!((&again["job"], &again["done"]), (&started["job"], &json!(false)));
    assert!(has_note(&again, "\"host2: no runner holds the turn"), "{again}");
    let other = json!({"hosts": "all", "prompt": "other", "requestId": prompt});
    assert!(agent.refusal("codex_job_start", other).contains("request_conflict"));
    let early = agent.call("codex_job_reply", json!({"job": job, "prompt": "x", "requestId": "0"}));
    assert_eq!(column(&early, "/error/code"), ["bad_request"; 2]);
    assert_eq!(early["done"], false, "{early}");
    let unfinished = agent.call("codex_job_wait", json!({"job": job, "hosts": ["host1"]}));
    assert_eq!(unfinished["next"]["arguments"], json!({"job": job, "hosts": ["host1"]}));

    fleet.model.release("go");
    let ended = agent.finish(started);
    assert_eq!(column(&ended, "/result/finalMessage"), ["host1", "host2"]);
    assert_eq!(fleet.model.count(prompt), 2);
    assert!(!fleet.host("host1").workspace().join("a.txt").exists());
    assert_eq!(fleet.run(["job", "show", &job, "--json"]).ok().statuses(), ["ok", "ok"]);

    let changes = agent.call("codex_job_changes", json!({"job": job, "file": "a.txt"}));
    assert_eq!(
        column(&changes, "/result/files"),
        [json!(["a.txt", "b.txt"]), json!(["a.txt", "b.txt"])]
    );
    let patch = changes["results"][0]["result"]["patch"].as_str().unwrap();
    assert!(patch.ends_with("+API_KEY=[masked]\n"), "{patch}");

    let reply = json!({"job": job, "prompt": "run: cat b.txt\noutput:", "requestId": "1"});
    let replied = agent.call("codex_job_reply", reply.clone());
    let replied = agent.finish(replied);
    assert!(
        column(&replied, "/result/finalMessage")
            .iter()
            .all(|message| message.to_string().contains("two"))
    );
    assert_eq!(column(&replied, "/result/threadId"), column(&ended, "/result/threadId"));
    assert_eq!(agent.call("codex_job_reply", reply)["done"], true);
    assert_eq!(fleet.model.turns().len(), 4);
}

testbed::matrix!(all: the_tools_work_on_every_kind_of_host);

fn the_tools_work_on_every_kind_of_host(setup: FleetBuilder) {
    let fleet = setup.start();
    let host = &fleet.hosts[0];
    let config = fleet.model.codex_config(&host.name);
    host.write(".codex/config.toml", format!("sandbox_mode = 'workspace-write'\n{config}"));
    host.sh("cd repo && mkdir app && touch app/old && git add app && git commit -qm app");
    let mut agent = SdkClient::start(&fleet, &[]);
    assert_eq!(agent.call("codex_folders", json!({}))["folders"], json!(["app"]));

    let start = json!({"hosts": "all", "prompt": "write: new yes", "requestId": "1", "cwd": "app"});
    let started = agent.call("codex_job_start", start);
    assert_eq!(agent.finish(started)["statuses"], json!({"ok": host.name}));
    let reply = json!({"job": "1", "prompt": "write: newer yes", "requestId": "2"});
    let replied = agent.call("codex_job_reply", reply);
    assert_eq!(agent.finish(replied)["statuses"], json!({"ok": host.name}));
    let changes = agent.call("codex_job_changes", json!({"job": "1"}));
    assert_eq!(column(&changes, "/result/files"), [json!(["app/new", "app/newer"])]);
    assert_eq!(host.sh("ls repo/app"), "old");
}

#[test]
fn prune_keeps_a_job_until_the_agent_has_seen_its_answer() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let mut agent = SdkClient::start(&fleet, &[]);
    let started = agent.start_job("gate: go");
    fleet.model.release("go");
    let would_prune = || {
        let plan = fleet.run(["job", "prune", "--older-than-days", "0", "--dry-run", "--json"]);
        !plan.results().is_empty()
    };
    // With no hosts selected, `job list` contacts none, so only the server can journal the end.
    eventually("the end is journaled", || {
        let listed =
            FinishedCommand::of(fleet.bare_command().args(["job", "list", "--json"])).json();
        listed["jobs"][0]["statuses"]["ok"] == 1
    });
    fleet.wait_until_idle();
    assert!(!would_prune());
    agent.finish(started);
    assert!(would_prune());
}

#[test]
fn a_reply_that_a_slow_host_has_not_accepted_reports_link_lost() {
    let fleet = FleetBuilder::new(TransportKind::Connect, InstalledToybox::Builtin).start();
    make_connect_blockable(&fleet);
    fleet.run(["turn", "run", "gate: never"]).ok();
    fleet.host("host1").write("blocked", "");
    let mut agent = SdkClient::start(&fleet, &["--connect-timeout", "0"]);
    let reply = json!({"job": "last", "prompt": "hi", "requestId": "1"});
    assert_eq!(column(&agent.call("codex_job_reply", reply.clone()), "/error/code"), ["link_lost"]);
    fleet.host("host1").sh("rm blocked");
    eventually("the reply is refused", || {
        column(&agent.call("codex_job_reply", reply.clone()), "/error/code") == ["bad_request"]
    });
}

#[test]
fn a_job_from_the_command_line_can_be_answered_and_canceled() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let prompt = "write: kept.txt yes\nask: Which?\ngate: never";
    let started = fleet.run(["turn", "run", prompt, "--sandbox", "workspace-write", "--json"]).ok();
    let job = started.json()["job"].clone();
    let mut agent = SdkClient::start_with_mode("legacy", &fleet, &[]);
    let status = agent.call("codex_job_status", json!({"job": job}));
    let asked = agent.follow(status, needs_input);
    assert_eq!(column(&asked, "/result/request/kind"), ["question"]);
    assert!(has_note(&asked, "codex_job_reply"));

    let answered =
        agent.call("codex_job_reply", json!({"job": job, "prompt": "Yes", "requestId": "1"}));
    assert_eq!(column(&answered, "/status"), ["running"]);
    fleet.model.wait_at("never", 1);
    let canceled = agent.call("codex_job_cancel", json!({"job": job}));
    assert_eq!(column(&canceled, "/status"), ["canceled"]);
    assert!(has_note(&canceled, "Finished edits stay"));
    assert_eq!(fleet.host("host1").read("repo/kept.txt"), "yes\n");
}

#[test]
fn only_a_person_who_has_seen_an_approval_can_grant_it() {
    let fleet = mixed_fleet();
    let mut agent = SdkClient::start(&fleet, &[]);
    let started = agent.start_job("escalate: touch ~/outside");
    let job = started["job"].as_str().unwrap().to_owned();
    let held = agent.follow(started, needs_input);
    assert_eq!(column(&held, "/result/request/kind"), ["command"; 2]);
    assert!(has_note(&held, &format!("codex-fleet job approve {job}")));
    let reply =
        agent.call("codex_job_reply", json!({"job": job, "prompt": "yes", "requestId": "1"}));
    assert_eq!(column(&reply, "/error/code"), ["bad_request"; 2]);

    // Only the agent has seen the approval, so the first `job approve` shows it and grants nothing.
    assert_eq!(
        fleet.run(["job", "approve", &job, "--json"]).exits(4).statuses(),
        ["needs_input"; 2]
    );
    assert!(!fleet.hosts.iter().any(|host| host.home.join("outside").exists()));
    SdkClient::start(&fleet, &[]).call("codex_job_status", json!({"job": job}));
    fleet.run(["job", "approve", &job]).ok();
    assert_eq!(column(&agent.finish(held), "/status"), ["ok"; 2]);
    assert!(fleet.hosts.iter().all(|host| host.home.join("outside").exists()));
}

#[test]
fn shutdown_stops_supervised_turns_and_leaves_runners() {
    let fleet = mixed_fleet();
    for (gate, signal) in [("closed", None), ("signalled", Some(Signal::TERM))] {
        let mut server = raw_client(&fleet);
        let arguments =
            json!({"hosts": "all", "prompt": format!("gate: {gate}"), "requestId": gate});
        server.call("tools/call", json!({"name": "codex_job_start", "arguments": arguments}));
        fleet.model.wait_at(gate, 2);
        match signal {
            None => drop(server.process.close_stdin()),
            Some(signal) => server.process.signal(signal),
        }
        server.process.finish().ok();
        fleet.model.release(gate);
        assert_eq!(fleet.run(["job", "wait", gate, "--json"]).statuses(), ["ok", "canceled"]);
    }
    fleet.wait_until_idle();
}

#[test]
fn all_hosts_start_despite_parallel_and_a_huge_answer_is_clipped() {
    let fleet = TestFleet::start(2, InstalledToybox::Builtin);
    let mut agent = SdkClient::start(&fleet, &["--parallel", "1"]);
    let started = agent.start_job("gate: both\n@host1 huge: 500000\n@host2 say: short");
    fleet.model.wait_at("both", 2);
    fleet.model.release("both");
    let ended = agent.finish(started);
    assert!(ended.to_string().len() < 19_000);
    assert_eq!(column(&ended, "/clipped"), [json!(true), json!(null)]);
    assert_eq!(ended["results"][1]["result"]["finalMessage"], "short");
    assert_eq!(agent.read_whole(&ended["results"][0], "result/finalMessage"), "x".repeat(500_000));
}
