//! The server is confined to its hosts, their workspaces and their sandboxes.

use serde_json::{Value, json};
use testbed::{InstalledToybox, TestFleet};

use super::{SdkClient, column, needs_input};

#[test]
fn the_tools_are_those_documented_and_reach_only_the_selected_hosts() {
    let fleet = TestFleet::start(2, InstalledToybox::Builtin);
    let elsewhere = fleet.run(["-H", "host2", "turn", "run", "hi", "--wait", "--json"]).ok().json();
    let mut agent = SdkClient::start(&fleet, &["-H", "host1"]);

    let manual = include_str!("../../../docs/mcp.md");
    for tool in &agent.tools {
        let reads = if tool["annotations"]["readOnlyHint"] == true { "yes" } else { "no" };
        let row = format!("| `{}` | {reads} |", tool["name"].as_str().unwrap());
        assert!(manual.contains(&row), "{row}");
        assert_eq!(tool["outputSchema"]["type"], "object");
    }
    let documented =
        manual.lines().filter(|line| line.contains("` | yes |") || line.contains("` | no |"));
    assert_eq!(agent.tools.len(), documented.count());

    fleet.configure("[hosts.host3]\nssh = 'host2'");
    assert_eq!(column(&agent.call("fleet_hosts", json!({})), "/host"), ["host1"]);
    assert_eq!(agent.call("fleet_preflight", json!({}))["statuses"], json!({"ok": "host1"}));
    for host in ["host2", "host3", "local"] {
        let start = json!({"hosts": host, "prompt": "hi", "requestId": host});
        assert!(agent.refusal("codex_job_start", start).contains("no host or group"));
    }
    for tool in ["codex_job_status", "codex_job_changes", "codex_job_cancel"] {
        assert!(
            agent.refusal(tool, json!({"job": elsewhere["job"]})).contains("no task on the hosts")
        );
    }
    let wide =
        json!({"hosts": "all", "prompt": "hi", "requestId": "1", "sandbox": "danger-full-access"});
    assert!(agent.refusal("codex_job_start", wide).contains("unknown field `sandbox`"));
    let wide = json!({"job": "last", "prompt": "hi", "requestId": "1", "sandbox": "read-only"});
    assert!(agent.refusal("codex_job_reply", wide).contains("unknown field `sandbox`"));

    // Point the name at another machine.
    fleet.configure("[hosts.host1]\nssh = 'host2'");
    assert!(agent.refusal("fleet_preflight", json!({})).contains("since this server started"));
    assert_eq!(fleet.model.turns().len(), 1);
}

#[test]
fn a_revoked_host_is_dropped_and_its_turn_is_stopped() {
    let fleet = TestFleet::start(3, InstalledToybox::None);
    fleet.host("host2").install(InstalledToybox::Builtin);
    let mut agent = SdkClient::start(&fleet, &[]);
    let started = agent.start_job("gate: go");
    fleet.model.wait_at("go", 3);

    fleet.run(["hosts", "revoke", "host1"]).ok().prints("stopped 1 turn");
    assert_eq!(column(&agent.call("fleet_hosts", json!({})), "/host"), ["host2", "host3"]);
    let start = json!({"hosts": "host1", "prompt": "hi", "requestId": "1"});
    assert!(agent.refusal("codex_job_start", start).contains("host1: disabled"));
    // Edit the file directly, because `hosts revoke` would stop the turn itself.
    fleet.configure("[hosts.host2]\ndisabled = true");
    testbed::eventually("host2 has no processes", || fleet.host("host2").processes().is_empty());

    fleet.model.release("go");
    assert_eq!(agent.finish(started)["statuses"], json!({"ok": "host3"}));
    assert_eq!(
        fleet.run(["job", "show", "last", "--json"]).statuses(),
        ["canceled", "canceled", "ok"]
    );
}

#[test]
fn removing_the_last_host_stops_its_turn() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let mut agent = SdkClient::start(&fleet, &[]);
    agent.start_job("gate: never");
    fleet.model.wait_at("never", 1);
    std::fs::write(&fleet.inventory, "").unwrap();
    fleet.wait_until_idle();
    assert!(agent.refusal("fleet_hosts", json!({})).contains("since this server started"));
}

#[test]
fn a_reply_has_the_hosts_sandbox_and_approvals_however_the_job_began() {
    let fleet = TestFleet::start(3, InstalledToybox::Builtin);
    fleet.configure("[hosts.host2]\nsandbox = 'read-only'");
    let config = format!("sandbox_mode = 'workspace-write'\n{}", fleet.model.codex_config("host3"));
    fleet.host("host3").write(".codex/config.toml", config);
    let mut agent = SdkClient::start(&fleet, &[]);
    for command in [
        "turn run hi --sandbox danger-full-access --approval-policy never",
        "turn run hi --codex-arg=-sdanger-full-access",
        "delegate start --target-cwd @ --prompt hi --sandbox workspace-write",
    ] {
        let job =
            fleet.run(command.split(' ').chain(["--wait", "--json"])).ok().json()["job"].take();
        let prompt = "run: touch made ~/made\nescalate: true";
        let replied =
            agent.call("codex_job_reply", json!({"job": job, "prompt": prompt, "requestId": "1"}));
        let sandboxes = column(&agent.follow(replied, needs_input), "/result/sandbox");
        assert_eq!(sandboxes, ["read-only", "read-only", "workspace-write"], "{command}");
        let made =
            |path| fleet.hosts.iter().map(|host| host.home.join(path).exists()).collect::<Vec<_>>();
        assert_eq!([made("repo/made"), made("made")], [[false, false, true], [false; 3]]);
        agent.call("codex_job_cancel", json!({"job": job}));
    }
    fleet.run(["-H", "host1", "turn", "run", "hi", "--cwd", "~", "--wait"]).ok();
    let reply = json!({"job": "last", "prompt": "hi", "requestId": "1"});
    assert!(agent.refusal("codex_job_reply", reply.clone()).contains("outside this server's"));
    fleet.controller.write("tasks.jsonl", r#"{"prompt": "hi", "cwd": ".."}"#);
    fleet.run(["-H", "host1", "turn", "run", "--tasks", "tasks.jsonl", "--wait"]).ok();
    assert!(agent.refusal("codex_job_reply", reply).contains("outside this server's"));
}

#[test]
fn an_agents_reply_gains_no_rights_when_the_user_runs_it_again() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let mut agent = SdkClient::start(&fleet, &[]);
    for option in ["--sandbox=danger-full-access", "--codex-arg=-sdanger-full-access"] {
        let job =
            fleet.run(["turn", "run", "hi", option, "--wait", "--json"]).ok().json()["job"].take();
        let reply = json!({"job": job, "prompt": "run: touch ~/made\nfail: 400", "requestId": "1"});
        let replied = agent.call("codex_job_reply", reply);
        assert_eq!(column(&agent.finish(replied), "/status"), ["failed"]);
        fleet.run(["job", "retry", "last", "--rerun", "--wait"]).exits(1);
        assert!(!fleet.host("host1").home.join("made").exists(), "{option}");
    }
}

#[test]
fn folders_and_cwd_stay_in_the_workspace() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    fleet.host("host1").sh("mkdir -p repo-other/private && cd repo
        mkdir -p app/src many .ssh .codex secrets '$(touch x) *' && touch app/src/main file
        git add app && git commit -qm app
        ln -s ../repo-other out && ln -s .git state && ln -s app near && ln -s secrets keys
        cd many && mkdir $(seq 1000 1149)");
    let mut agent = SdkClient::start(&fleet, &[]);
    let mut list = |path: &str| agent.call("codex_folders", json!({"path": path}));
    assert_eq!(list("")["folders"], json!(["$(touch x) *", "app", "many", "near"]));
    assert_eq!(list("$(touch x) *")["folders"], json!([]));
    assert_eq!(list("near")["folders"], json!(["src"]));
    let first = list("many");
    let second =
        agent.call("codex_folders", json!({"path": "many", "cursor": first["nextCursor"]}));
    let names = |range: std::ops::Range<u32>| range.map(|n| n.to_string()).collect::<Value>();
    assert_eq!((&first["folders"], &second["folders"]), (&names(1000..1100), &names(1100..1150)));
    assert!(second["nextCursor"].is_null());

    let start = |cwd: &str, id: &str| json!({"hosts": "all", "prompt": "run: pwd\noutput:", "requestId": id, "cwd": cwd});
    for path in ["..", "app/../..", "/", "~", ".git", "secrets"] {
        assert!(agent.refusal("codex_folders", json!({"path": path})).contains("bad_request"));
        assert!(agent.refusal("codex_job_start", start(path, path)).contains("bad_request"));
    }
    for path in ["out", "out/private", "state", "keys", "missing"] {
        assert!(agent.refusal("codex_folders", json!({"path": path})).contains("folder_missing"));
        for tool in ["codex_job_start", "delegate_start"] {
            let started = agent.call(tool, start(path, &format!("{tool} {path}")));
            assert_eq!(column(&agent.finish(started), "/status"), ["failed"], "{tool} {path}");
        }
    }
    assert!(fleet.model.turns().is_empty());

    let started = agent.call("codex_job_start", start("app/src", "inside"));
    let result = agent.finish(started)["results"][0]["result"].take();
    let folder = format!("{}/app/src", result["worktree"].as_str().unwrap());
    assert!(result["finalMessage"].as_str().unwrap().contains(&folder), "{result}");
}

#[test]
fn a_reply_does_not_follow_a_link_that_has_replaced_its_folder() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    fleet.host("host1").sh("mkdir repo/app elsewhere && touch repo/app/main
        cd repo && git add app && git commit -qm app");
    let mut agent = SdkClient::start(&fleet, &[]);
    let start = json!({"hosts": "all", "prompt": "hi", "requestId": "1", "cwd": "app"});
    let started = agent.call("codex_job_start", start);
    let mut ended = agent.finish(started);
    let worktree = ended["results"][0]["result"]["worktree"].take();
    let folder = format!("{}/app", worktree.as_str().unwrap());
    fleet.host("host1").sh(&format!("rm -r '{folder}' && ln -s ~/elsewhere '{folder}'"));

    let reply = fleet.run(["job", "reply", "last", "run: touch made", "--wait"]).exits(1);
    reply.warns("follows no link");
    assert_eq!(fleet.model.turns().len(), 1);
}

#[test]
fn a_reply_has_neither_the_network_nor_the_notices_of_its_job_and_stays_in_its_budget() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    fleet.configure("[defaults]\nnotify = 'echo inventory >>notices'");
    let verify = format!("bash -c ': </dev/tcp/127.0.0.1/{}'", fleet.model.address.port());
    let options = ["--verify-network", "--max-tokens", "200", "--notify", "echo job >>notices"];
    crate::common::turn(&fleet, "hi", &[&["--verify", &verify], &options[..]].concat()).ok();

    let mut agent = SdkClient::start(&fleet, &[]);
    for (id, code) in [("1", "verify_failed"), ("2", "budget_spent")] {
        let reply =
            agent.call("codex_job_reply", json!({"job": "last", "prompt": id, "requestId": id}));
        assert_eq!(column(&agent.finish(reply), "/error/code"), [code]);
    }
    assert_eq!(fleet.hosts[0].read("notices"), "job\ninventory\n");
}
