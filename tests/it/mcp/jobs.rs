//! Jobs through the tools, and the same jobs on the command line.

use serde_json::json;
use testbed::{Fleet, Run, Setup, Signal, Toybox, Transport, eventually};

use super::{Agent, bare_server, column, fit_a_door, has_note, needs_input};

/// `host1` has runners, and `host2` has none.
fn mixed() -> Fleet {
    let fleet = Fleet::start(2, Toybox::None);
    fleet.host("host1").install(Toybox::Builtin);
    fleet.configure("[defaults]\nsandbox = 'workspace-write'");
    fleet
}

#[test]
fn a_job_is_started_once_followed_reviewed_and_replied_to() {
    let fleet = mixed();
    let mut agent = Agent::start(&fleet, &[]);
    let prompt = "gate: go\nwrite: a.txt API_KEY=hunter2hunter2\nwrite: b.txt two\nsay: {host}";
    let started = agent.begin(prompt);
    let job = started["job"].as_str().unwrap().to_owned();
    assert_eq!(started["next"], json!({"tool": "codex_job_wait", "arguments": {"job": job}}));
    fleet.model.wait_at("go", 2);

    let again = agent.begin(prompt);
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
        column(&replied, "/result/finalMessage").iter().all(|it| it.to_string().contains("two"))
    );
    assert_eq!(column(&replied, "/result/threadId"), column(&ended, "/result/threadId"));
    assert_eq!(agent.call("codex_job_reply", reply)["done"], true);
    assert_eq!(fleet.model.turns().len(), 4);
}

testbed::matrix!(all: the_tools_work_on_every_kind_of_host);

fn the_tools_work_on_every_kind_of_host(setup: Setup) {
    let fleet = setup.start();
    let host = &fleet.hosts[0];
    let config = fleet.model.codex_config(&host.name);
    host.write(".codex/config.toml", format!("sandbox_mode = 'workspace-write'\n{config}"));
    host.sh("cd repo && mkdir app && touch app/old && git add app && git commit -qm app");
    let mut agent = Agent::start(&fleet, &[]);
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
fn an_answer_is_kept_until_the_agent_has_had_it() {
    let fleet = Fleet::start(1, Toybox::Builtin);
    let mut agent = Agent::start(&fleet, &[]);
    let started = agent.begin("gate: go");
    fleet.model.release("go");
    let would_prune = || {
        let plan = fleet.run(["job", "prune", "--older-than-days", "0", "--dry-run", "--json"]);
        !plan.results().is_empty()
    };
    // With no hosts selected this asks none, so it is the server that learns of the end.
    eventually("the end is journaled", || {
        let listed = Run::of(fleet.bare_command().args(["job", "list", "--json"])).json();
        listed["jobs"][0]["statuses"]["ok"] == 1
    });
    fleet.wait_until_idle();
    assert!(!would_prune());
    agent.finish(started);
    assert!(would_prune());
}

#[test]
fn a_reply_that_a_slow_host_has_not_taken_says_so() {
    let fleet = Setup::new(Transport::Connect, Toybox::Builtin).start();
    fit_a_door(&fleet);
    fleet.run(["turn", "run", "gate: never"]).ok();
    fleet.host("host1").write("shut", "");
    let mut agent = Agent::start(&fleet, &["--connect-timeout", "0"]);
    let reply = json!({"job": "last", "prompt": "hi", "requestId": "1"});
    assert_eq!(column(&agent.call("codex_job_reply", reply.clone()), "/error/code"), ["link_lost"]);
    fleet.host("host1").sh("rm shut");
    eventually("the reply is refused", || {
        column(&agent.call("codex_job_reply", reply.clone()), "/error/code") == ["bad_request"]
    });
}

#[test]
fn a_job_of_the_command_line_is_answered_and_canceled() {
    let fleet = Fleet::start(1, Toybox::Builtin);
    let prompt = "write: kept.txt yes\nask: Which?\ngate: never";
    let started = fleet.run(["turn", "run", prompt, "--sandbox", "workspace-write", "--json"]).ok();
    let job = started.json()["job"].clone();
    let mut agent = Agent::start_in("legacy", &fleet, &[]);
    let standing = agent.call("codex_job_status", json!({"job": job}));
    let asked = agent.follow(standing, needs_input);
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
fn permission_comes_only_from_a_person_who_has_seen_the_request() {
    let fleet = mixed();
    let mut agent = Agent::start(&fleet, &[]);
    let started = agent.begin("escalate: touch ~/outside");
    let job = started["job"].as_str().unwrap().to_owned();
    let held = agent.follow(started, needs_input);
    assert_eq!(column(&held, "/result/request/kind"), ["command"; 2]);
    assert!(has_note(&held, &format!("codex-fleet job approve {job}")));
    let reply =
        agent.call("codex_job_reply", json!({"job": job, "prompt": "yes", "requestId": "1"}));
    assert_eq!(column(&reply, "/error/code"), ["bad_request"; 2]);

    // The agent has seen it, and no person has: this shows it and allows nothing.
    assert_eq!(
        fleet.run(["job", "approve", &job, "--json"]).exits(4).statuses(),
        ["needs_input"; 2]
    );
    assert!(!fleet.hosts.iter().any(|host| host.home.join("outside").exists()));
    Agent::start(&fleet, &[]).call("codex_job_status", json!({"job": job}));
    fleet.run(["job", "approve", &job]).ok();
    assert_eq!(column(&agent.finish(held), "/status"), ["ok"; 2]);
    assert!(fleet.hosts.iter().all(|host| host.home.join("outside").exists()));
}

#[test]
fn at_its_end_the_server_stops_what_it_supervises_and_leaves_runners() {
    let fleet = mixed();
    for (gate, signal) in [("closed", None), ("signalled", Some(Signal::TERM))] {
        let mut server = bare_server(&fleet);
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
fn every_host_gets_its_turn_at_once_and_a_flood_is_cut() {
    let fleet = Fleet::start(2, Toybox::Builtin);
    let mut agent = Agent::start(&fleet, &["--parallel", "1"]);
    let started = agent.begin("gate: both\n@host1 huge: 500000\n@host2 say: short");
    fleet.model.wait_at("both", 2);
    fleet.model.release("both");
    let ended = agent.finish(started);
    assert!(ended.to_string().len() < 32_000);
    assert_eq!(column(&ended, "/clipped"), [json!(true), json!(null)]);
    assert_eq!(ended["results"][1]["result"]["finalMessage"], "short");
}
