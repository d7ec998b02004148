//! The routes, against real hosts.

use std::collections::HashSet;

use serde_json::{Value, json};
use testbed::{Dialect, HostSet, InstalledToybox, Signal, TestFleet, eventually};

use super::ProxyProcess;

#[test]
fn codex_toys_routes_reach_every_kind_of_host() {
    let fleet = TestFleet::start(3, InstalledToybox::None);
    fleet.host("host1").install(InstalledToybox::Builtin);
    fleet.host("host2").install(InstalledToybox::Toys(Dialect::V139));
    let server = ProxyProcess::start(fleet.command(), &["--allow-rpc"]);
    server.get("/api/status").is(400).says("several hosts");
    server.get("/api/hosts/host*/status").is(404);
    for (reply, status, cause) in [
        (server.post("/api/events", ""), 405, "Method"),
        (server.get("/api/events?job=a&job=b"), 400, "duplicate field `job`"),
        (server.get("/api/jobs/%ff"), 400, "UTF-8"),
    ] {
        assert_eq!(reply.is(status).says(cause).json()["code"], "bad_request");
    }

    for host in ["host1", "host2", "host3"] {
        let api = format!("/api/hosts/{host}");
        let thread = server.post(&format!("{api}/app/thread/start"), "").is(200).json();
        // Only the session that started a thread has it loaded.
        let call =
            json!({"method": "app.call", "params": {"method": "thread/loaded/list", "params": {}}});
        let loaded = server.post(&format!("{api}/rpc"), call).is(200).json();
        assert_eq!(loaded["data"], json!([thread["thread"]["id"]]), "{host}");
        assert!(
            server.post(&format!("{api}/app/no%2Fsuch"), "").is(502).json()["error"].is_string()
        );
        assert_eq!(server.get(&format!("{api}/status")).is(200).json()["ok"], true);
    }
    server.get("/api/hosts/host3/schema").is(501).says("codex-fleet install");

    for host in ["host1", "host2"] {
        let mut one = fleet.command();
        one.args(["-H", host]);
        let server = ProxyProcess::start(one, &["--allow-rpc"]);
        let status = server.get("/api/status").json();
        let schema = server.get("/api/schema").json();
        let greeting =
            &fleet.run(["-H", host, "workspace", "methods", "--json"]).host(host)["result"];
        assert_eq!(&schema, greeting);
        let toybox = server.post("/api/workspace/toybox.status", "").is(200).json();
        assert_eq!(toybox["cwd"], json!(fleet.host(host).workspace()));
        let [info, capabilities] = [&schema["serverInfo"], &schema["capabilities"]];
        assert_eq!(
            status,
            json!({"ok": true, "serverInfo": info, "capabilities": capabilities, "toybox": toybox})
        );
        server.get("/api/hosts/host3/status").is(404);
    }
}

#[test]
fn an_answer_goes_only_to_the_approval_that_it_names() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let server = ProxyProcess::start(fleet.command(), &[]);
    let prompt = "escalate: touch ~/first\nescalate: touch ~/second";
    let start = json!({"prompt": prompt, "hosts": ["all"], "requestId": "once"});
    let job = server.post("/api/jobs", &start).is(200).json()["job"].as_str().unwrap().to_owned();
    assert_eq!(server.post("/api/jobs", &start).json()["job"], job);
    let asks = |what: &str| {
        server.task(&job, |task| task["result"]["request"]["subject"].to_string().contains(what))
    };
    let answer = |task: &Value, answer: &str| {
        let request = json!({"turn": task["id"], "id": task["result"]["request"]["id"]});
        server.post(
            &format!("/api/jobs/{job}/answer"),
            json!({"requests": [request], "answer": answer}),
        )
    };

    let first = asks("first");
    server.post(&format!("/api/jobs/{job}/answer"), json!({"answer": "approve"})).is(400);
    answer(&json!({"id": "another turn", "result": first["result"]}), "approve").is(409);
    answer(&first, "approve").is(200);
    let second = asks("second");
    answer(&first, "approve").is(409).says("no longer waits");
    answer(&second, "deny").is(200);
    server.task(&job, |task| task["status"] == "ok");
    assert_eq!(fleet.hosts[0].sh("ls -d first second 2>/dev/null || true"), "first");
    assert_eq!(fleet.model.count(prompt), 1);
}

#[test]
fn following_a_job_with_no_page_open_does_not_count_as_showing_it() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let server = ProxyProcess::start(fleet.command(), &[]);
    let reaches = |status: &str| {
        eventually(status, || server.get("/api/jobs").json()["jobs"][0]["statuses"][status] == 1)
    };
    fleet.run(["turn", "run", "gate: go\nescalate: touch ~/outside\ngate: end"]).ok();
    fleet.model.release("go");
    reaches("needs_input");
    fleet.run(["job", "approve", "last"]).exits(4).prints("touch ~/outside");
    fleet.run(["job", "approve", "last"]).ok();

    fleet.model.release("end");
    reaches("ok");
    fleet.wait_until_idle();
    let prune = || fleet.run(["job", "prune", "--older-than-days", "0", "--json"]).ok().results();
    assert!(prune().is_empty());
    server.get("/api/jobs/last").is(200);
    assert_eq!(prune().len(), 1);
}

#[test]
fn older_jobs_come_in_pages_that_a_new_job_does_not_shift() {
    let laptop = HostSet::new(1);
    let mut program = laptop[0].command(testbed::codex_fleet());
    program.arg("-i").arg(laptop[0].write("fleet.toml", "[hosts.dead]\nconnect = ['false']"));
    let server = ProxyProcess::start(program, &[]);
    let start = |number: usize| {
        let body = json!({"prompt": format!("Job {number}."), "hosts": ["dead"]});
        server.post("/api/jobs", body).is(200).json()["job"].take()
    };
    let started: HashSet<_> = (0..52).map(start).collect();
    let first = server.get("/api/jobs?search=").is(200).json();
    start(52);
    let second =
        server.get(&format!("/api/jobs?before={}", first["next"].as_str().unwrap())).json();
    let pages = [&first, &second].map(|page| page["jobs"].as_array().unwrap());
    assert_eq!((pages.map(Vec::len), &second["next"]), ([50, 2], &Value::Null));
    assert_eq!(started, pages.into_iter().flatten().map(|job| job["id"].clone()).collect());
    assert_eq!(server.get("/api/jobs?search=job+0.").json()["jobs"][0]["title"], "Job 0.");
    server.get("/api/jobs?before=yesterday").is(400).says("earlier page");

    let repos = ["acme/api", "acme/web"];
    let body = json!({"prompt": "Hi", "hosts": ["all"], "repos": repos, "attempts": 3});
    let plan = json!({"tasks": 6, "hosts": "dead", "mayBeReadOnly": true});
    assert_eq!(server.post("/api/plan", body).is(200).json(), plan);
}

#[test]
fn a_server_under_nohup_outlives_a_hangup() {
    let fleet = TestFleet::start(1, InstalledToybox::None);
    let mut program = fleet.controller.command("nohup");
    program.arg(testbed::codex_fleet()).arg("-i").arg(&fleet.inventory);
    let server = ProxyProcess::start(program, &[]);
    server.process.signal(Signal::HUP);
    assert_eq!(server.post("/api/preflight", "").is(200).json()["results"][0]["status"], "ok");
}

#[test]
fn a_server_is_confined_to_its_hosts_and_drops_a_revoked_one() {
    let fleet = TestFleet::start(2, InstalledToybox::Builtin);
    let job = |hosts| {
        let run = fleet.run(["-H", hosts, "turn", "run", "say: I am {host}", "--wait", "--json"]);
        run.ok().json()["job"].as_str().unwrap().to_owned()
    };
    let both = job("all");
    let foreign = job("host2");
    let mut program = fleet.command();
    program.args(["-H", "host1"]);
    let server = ProxyProcess::start(program, &["--allow-rpc"]);

    let jobs = server.get("/api/jobs").json()["jobs"].take();
    assert_eq!(jobs.as_array().unwrap().len(), 1);
    assert_eq!((&jobs[0]["hosts"], &jobs[0]["statuses"]), (&json!("host1"), &json!({"ok": 1})));
    assert!(!server.get(&format!("/api/jobs/{both}")).says("I am host1").body.contains("host2"));
    for route in ["", "/diff", "/log", "/prompts", "/prs"] {
        server.get(&format!("/api/jobs/{foreign}{route}")).is(404);
    }
    for route in ["retry", "push", "seen"] {
        server.post(&format!("/api/jobs/{foreign}/{route}"), "").is(404);
    }
    let found =
        |words: &str| server.get(&format!("/api/jobs?search={words}")).json()["jobs"].take();
    assert_eq!((found("AM+HOST1"), found("am+host2")), (jobs, json!([])));
    server.post(&format!("/api/jobs/{foreign}/reply"), json!({"prompt": "hi"})).is(404);
    server.post("/api/jobs", json!({"prompt": "hi", "hosts": ["host2"]})).is(400);

    server.get("/api/status").is(200);
    fleet.run(["hosts", "revoke", "host1"]).ok();
    server.get("/api/status").is(404);
    server.post("/api/jobs", json!({"prompt": "hi", "hosts": ["host1"]})).is(400).says("disabled");
    eventually("its jobs have gone", || server.get("/api/jobs").json() == json!({"jobs": []}));
    fleet.wait_until_idle();
}

#[test]
fn stopping_the_server_ends_only_the_turns_that_it_supervises() {
    let fleet = TestFleet::start(2, InstalledToybox::None);
    fleet.host("host1").install(InstalledToybox::Builtin);
    let mut server = ProxyProcess::start(fleet.command(), &[]);
    let started = server.post("/api/jobs", json!({"prompt": "gate: g", "hosts": ["all"]})).is(200);
    assert!(started.json()["endsWithServer"].as_array().unwrap().contains(&json!("host2")));
    fleet.model.wait_at("g", 2);
    server.process.signal(Signal::TERM);
    server.process.finish().ok();
    fleet.model.release("g");
    assert_eq!(fleet.run(["job", "wait", "last", "--json"]).statuses(), ["ok", "canceled"]);
}
