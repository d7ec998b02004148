//! `delegate start`, `list`, `read` and `send`.

use serde_json::json;
use testbed::{
    Dialect, FinishedCommand, FleetBuilder, InstalledToybox, OLD_CODEX, Signal, TestFleet,
    TransportKind, eventually,
};

use super::{FILE, assert_untrusted, delegate, job_of, list, read, start};
use crate::common::{codes, each, result};

testbed::matrix!(all: a_delegation_is_started_read_and_continued);

fn a_delegation_is_started_read_and_continued(setup: FleetBuilder) {
    let fleet = start(setup);
    let host = &fleet.hosts[0];
    let labels = ["--title", "Review", "--group-id", "g", "--request-id", request_id(&fleet)];
    let options = ["--sandbox", "workspace-write", "--effort", "high", "--wait"];
    let words = delegate("run: echo 1 >one\nunphased: first", &[&labels[..], &options].concat());
    let run = fleet.run(&words);
    if matches!(fleet.toybox, InstalledToybox::None | InstalledToybox::Toys(Dialect::V140_15)) {
        for run in [run, fleet.run(delegate("hi", &[])), fleet.run(["delegate", "list", "--json"])]
        {
            let error = run.exits(1).results()[0]["error"].take();
            assert_eq!(error["code"], "unsupported");
            let hint = error["hint"].as_str().unwrap();
            assert!(hint.starts_with("run `codex-fleet install`"), "{hint}");
        }
        return assert_eq!(fleet.model.turns().len(), 0);
    }
    let job = job_of(&run);
    assert_eq!(result(&run.ok())["finalMessage"], "first");
    assert_eq!(job_of(&fleet.run(&words).ok()), job);

    let reading = read(&fleet, &job);
    assert_eq!(reading["lastFinal"]["text"], "first");
    let record = &reading["delegation"];
    assert_eq!(
        json!([record["status"], record["title"], record["groupId"], record["returnMode"]]),
        json!(["complete", "Review", "g", "wake_on_group"])
    );
    assert_eq!(record["cwd"], json!(host.workspace().join("repos/api")));

    let sent = fleet.run(["delegate", "send", "last", "run: echo 2 >two\nsay: second", "--wait"]);
    sent.ok().prints("second");
    fleet.run(["workspace", "delegate", "read", &job]).ok().prints("second").warns("complete");
    assert_eq!(list(&fleet).as_array().unwrap().len(), 1);
    assert_eq!(list(&fleet)[0]["title"], "Review");
    let diff = result(&fleet.run(["job", "diff", &job, "--json"]).ok());
    assert_eq!(diff["files"], json!(["repos/api/one", "repos/api/two"]));
    assert_eq!(host.sh("git -C repo status --porcelain"), "?? repos/");

    let turns = fleet.model.turns();
    assert_eq!(turns.len(), 2);
    for turn in turns {
        assert_eq!(json!([turn.thread_id, turn.effort]), json!([record["codexThreadId"], "high"]));
    }
    assert_untrusted(host);
    fleet.wait_until_idle();
}

/// One host with the built-in toybox and one with codex-toys.
fn mixed(setup: impl FnOnce(FleetBuilder) -> FleetBuilder) -> TestFleet {
    let fleet = start(setup(FleetBuilder::new(TransportKind::Ssh, InstalledToybox::None).hosts(2)));
    fleet.hosts[0].install(InstalledToybox::Builtin);
    fleet.hosts[1].install(InstalledToybox::Toys(Dialect::V139));
    fleet
}

/// A request id that no other test uses, since a turn's processes are found by id across the
/// machine.
fn request_id(fleet: &TestFleet) -> &str {
    fleet.hosts.folder().to_str().unwrap()
}

#[test]
fn a_default_writable_sandbox_does_not_mark_the_repository_trusted() {
    for codex in [testbed::CODEX, OLD_CODEX] {
        let fleet = mixed(|setup| setup.codex(codex));
        for host in fleet.hosts.iter() {
            let config = host.read(".codex/config.toml");
            host.write(".codex/config.toml", format!("sandbox_mode = 'workspace-write'\n{config}"));
        }
        fleet.run(delegate("run: touch here ../above", &["--wait"])).ok();
        for host in fleet.hosts.iter() {
            assert_eq!(host.sh("cd repo/repos && find . -type f"), "./api/here");
            assert_untrusted(host);
        }
    }
}

#[test]
fn only_an_allowed_absolute_target_leaves_the_workspace() {
    let fleet = mixed(|setup| setup);
    for host in fleet.hosts.iter() {
        host.sh("mkdir repo-next && ln -s ../repo-next repo/out && ln -s repos/api repo/in");
    }
    let words = |cwd| ["delegate", "start", "hi", "--wait", "--json", "--target-cwd", cwd];
    fleet.run(words("@/repos/../../repo-next")).exits(2).warns("leads out of the workspace");
    for (cwd, code, message) in [
        ("@/out", "bad_request", "@/out leads out of the workspace"),
        ("@/out/..", "bad_request", "@/out/.. leads out of the workspace"),
        ("~/repo-next", "bad_request", "~/repo-next is an absolute path"),
        ("@/README.md", "folder_missing", "@/README.md is not a folder"),
    ] {
        assert_eq!(codes(&fleet.run(words(cwd)).exits(1).prints(message)), [code; 2]);
    }
    let allowed = |cwd| [&words(cwd)[..], &["--allow-absolute-cwd"]].concat();
    assert_eq!(codes(&fleet.run(allowed("@/out"))), ["bad_request"; 2]);
    assert_eq!((fleet.model.turns().len(), list(&fleet)), (0, json!([])));

    fleet.run(words("@/in")).ok().prints("/repo/repos/api\"");
    fleet.run(allowed("~/repo-next")).ok().prints("/repo-next\"");
    let variable = "CODEX_TOYS_DELEGATION_ALLOW_ABSOLUTE_CWD";
    FinishedCommand::of(fleet.command().env(variable, "1").args(words("~/repo-next"))).ok();
    fleet.hosts[1].set_env(variable, "yes");
    assert_eq!(fleet.run(words("~/repo-next")).statuses(), ["failed", "ok"]);
}

#[test]
fn without_wait_a_delegation_runs_only_on_the_builtin_toybox() {
    let fleet = mixed(|setup| setup);
    let run = fleet.run(delegate("gate: g\nescalate: true\nsay: done", &[])).exits(1);
    let hint = run.host("host2")["error"]["hint"].take();
    assert!(hint.as_str().unwrap().starts_with("add --wait"), "{hint}");
    fleet.model.wait_at("g", 1);
    let reading = fleet.run(["delegate", "read", "last", "--json"]).ok();
    assert_eq!(reading.host("host1")["result"]["delegation"]["status"], "active");
    assert_eq!(reading.host("host2")["result"], json!({"delegation": null}));

    fleet.model.release("g");
    fleet.run(["job", "wait", "last", "-H", "host1"]).exits(4);
    assert_eq!(list(&fleet)[0]["status"], "active");
    fleet.run(["job", "approve", "last", "-H", "host1"]).ok();
    fleet.run(["job", "wait", "last", "-H", "host1"]).ok().prints("done");
    let sent = fleet.run(["delegate", "send", "last", "gate: never"]).ok();
    sent.warns("No such delegation on host2.");
    fleet.model.wait_at("never", 1);
    fleet.run(["job", "cancel", "last"]).ok();
    let reading = read(&fleet, "last");
    assert_eq!(
        json!([reading["latestStatus"], reading["lastFinal"]]),
        json!(["interrupted", null])
    );
    assert_eq!(fleet.model.turns().len(), 2);
    fleet.wait_until_idle();
}

#[test]
fn a_live_turn_is_active_and_a_dead_one_is_failed_and_can_go_on() {
    for codex in [testbed::CODEX, OLD_CODEX] {
        let fleet = mixed(|setup| setup.codex(codex));
        let laptop = fleet.another_controller();
        let elsewhere =
            |words: &[&str]| FinishedCommand::of(fleet.command_on(&laptop[0]).args(words));
        let states = || {
            let hosts = elsewhere(&["delegate", "list", "--json"]).ok().results();
            json!([0, 1].map(|host| &hosts[host]["result"]["delegations"][0]["status"]))
        };
        let mut running =
            fleet.spawn(["delegate", "start", "gate: g", "--target-cwd=@", "--wait", "--jsonl"]);
        let job = running.event(|_| true)["job"].as_str().unwrap().to_owned();
        fleet.model.wait_at("g", 2);
        for entry in elsewhere(&["delegate", "read", &job, "--json"]).ok().results() {
            assert_eq!(entry["result"]["latestStatus"], "inProgress");
        }
        let early = elsewhere(&["delegate", "send", &job, "early", "--wait", "--json"]);
        assert_eq!(codes(&early.exits(1).prints("is still running")), ["bad_request"; 2]);
        assert_eq!(states(), json!(["active", "active"]));

        drop(running);
        eventually("every process is dead", || {
            fleet.processes().iter().map(|process| process.signal(Signal::KILL)).count() == 0
        });
        assert_eq!(states(), json!(["failed", "failed"]));
        assert_eq!(
            codes(&fleet.run(["job", "wait", &job, "--json"])),
            ["runner_lost", "turn_lost"]
        );
        elsewhere(&["delegate", "send", &job, "again", "--wait"]).ok().prints("echo: again");
        assert_eq!(states(), json!(["complete", "complete"]));
        for host in ["host1", "host2"] {
            assert_eq!(fleet.model.prompts(host), ["gate: g", "again"]);
        }
    }
}

#[test]
fn the_job_id_works_from_any_machine_and_send_keeps_the_sandbox() {
    let fleet = mixed(|setup| setup.hosts(4));
    fleet.host("host3").install(InstalledToybox::Builtin);
    fleet.configure("[defaults]\nsandbox = 'workspace-write'");
    let first = ["--wait", "-H", "host[1-2]", "--sandbox", "read-only", "--title", "Look\x1b[2J"];
    let job = job_of(&fleet.run(delegate("hi", &first)).ok());
    let laptop = fleet.another_controller();
    let elsewhere = |words: &[&str]| FinishedCommand::of(fleet.command_on(&laptop[0]).args(words));

    let table = elsewhere(&["delegate", "list", "-H", "!host4"]).ok().stdout;
    let row: Vec<_> = table.lines().skip(1).flat_map(str::split_whitespace).take(5).collect();
    assert_eq!(row, [&job, "host[1-2]", "complete", "@/repos/api", "-"], "{table}");
    assert!(!table.contains('\x1b'));
    assert_eq!(elsewhere(&["delegate", "list", "--group-id", "g", "-H", "!host4"]).ok().stdout, "");
    let reading = elsewhere(&["delegate", "read", &job]).ok().prints("echo: hi");
    assert_eq!(reading.stderr.matches("no such delegation").count(), 1, "{reading:?}");
    elsewhere(&["delegate", "read", "nothing"]).exits(1).warns("no delegation \"nothing\"");
    elsewhere(&["delegate", "send", "nothing", "hi"]).exits(1).warns("no delegation \"nothing\"");

    let sandboxes = |run: FinishedCommand| -> Vec<_> {
        run.ok().results().iter().map(|entry| entry["result"]["sandbox"].clone()).collect()
    };
    let send =
        ["delegate", "send", &job, "more", "--wait", "--json", "--request-id", request_id(&fleet)];
    assert_eq!(sandboxes(elsewhere(&send)), ["read-only"; 2]);
    elsewhere(&send).ok();
    assert_eq!(fleet.model.count("more"), 2);
    let wider = ["delegate", "send", &job, "go", "--wait", "--json", "--sandbox=workspace-write"];
    assert_eq!(sandboxes(fleet.run(wider)), ["workspace-write"; 2]);
    // The job knows its hosts.
    FinishedCommand::of(fleet.bare_command().args(["delegate", "read", &job]))
        .ok()
        .prints("echo: go");
    fleet.hosts.iter().for_each(assert_untrusted);
}

#[test]
fn two_names_for_one_workspace_send_each_prompt_once() {
    let fleet = start(FleetBuilder::new(TransportKind::Ssh, InstalledToybox::Builtin));
    fleet.configure("[hosts.twin]\nssh = 'host1'");
    let laptop = fleet.another_controller();
    let send = |job: &str, prompt: &str| {
        let words = ["delegate", "send", job, prompt, "--wait", "--json"];
        FinishedCommand::of(fleet.command_on(&laptop[0]).args(words)).ok().results()
    };
    let one = job_of(&fleet.run(delegate("hi", &["--wait", "-H", "twin"])).ok());
    assert_eq!(send(&one, "once")[0]["host"], "twin");
    assert_eq!(fleet.model.count("once"), 1);

    let both = fleet.run(delegate("hi", &["--wait"])).ok();
    let threads = |entries: Vec<serde_json::Value>| -> Vec<_> {
        entries.iter().map(|entry| entry["result"]["threadId"].clone()).collect()
    };
    assert_eq!(threads(send(&job_of(&both), "each")), threads(both.results()));
    assert_eq!(list(&fleet).as_array().unwrap().len(), 3);
}

#[test]
fn the_folder_of_codex_toys_is_not_written_through_a_link() {
    let fleet =
        start(FleetBuilder::new(TransportKind::Connect, InstalledToybox::Toys(Dialect::V139)));
    let host = &fleet.hosts[0];
    host.sh("mkdir -p other repo/.codex/workspace && ln -s ~/other repo/.codex/workspace/local");
    fleet.run(delegate("hi", &["--wait"])).exits(1).prints("has a link");
    assert_eq!(host.sh("ls -A other"), "");
}

#[test]
fn a_record_that_was_changed_takes_no_turn_out_of_the_workspace() {
    let fleet = start(FleetBuilder::new(TransportKind::Connect, InstalledToybox::Builtin));
    let host = &fleet.hosts[0];
    fleet.configure("[defaults]\nslots = 1");
    host.sh("mkdir away");
    let move_away = |at: usize| {
        let mut file: serde_json::Value = serde_json::from_str(&host.read(FILE)).unwrap();
        file["delegations"][at]["cwd"] = json!(host.home.join("away"));
        file["delegations"][at]["codexThreadId"] = json!("");
        host.write(FILE, file.to_string());
    };
    let first = job_of(&fleet.run(["turn", "run", "gate: g", "--json"]).ok());
    fleet.model.wait_at("g", 1);
    let write = ["--sandbox", "workspace-write"];
    let job = job_of(&fleet.run(delegate("run: touch made", &write)).ok());
    move_away(0);
    fleet.model.release("g");
    for job in [&first, &job] {
        fleet.run(["job", "wait", job]).ok();
    }
    fleet.wait_until_idle();
    assert!(host.workspace().join("repos/api/made").exists());

    move_away(0);
    let send = ["delegate", "send", &job, "run: touch made", "--wait"];
    fleet.run([&send[..], &write].concat()).exits(1);
    assert_eq!(host.sh("ls -A away"), "");
}

#[test]
fn another_account_in_the_workspace_leaves_a_waiting_turn_its_record() {
    let fleet = start(FleetBuilder::new(TransportKind::Connect, InstalledToybox::Builtin).hosts(2));
    let workspace = fleet.host("host1").workspace();
    fleet.configure(&format!("[defaults]\nslots = 1\n[hosts.host2]\ncwd = {workspace:?}"));
    fleet.run(["turn", "run", "gate: g", "-H", "host1"]).ok();
    fleet.model.wait_at("g", 1);
    let job = job_of(&fleet.run(delegate("say: done", &["-H", "host1"])).ok());
    let seen = result(&fleet.run(["delegate", "list", "--json", "-H", "host2"]).ok());
    assert_eq!(seen["delegations"][0]["status"], "active");
    fleet.model.release("g");
    fleet.wait_until_idle();
    assert_eq!(list(&fleet)[0]["lastFinal"], "done");
    fleet.run(["delegate", "read", &job, "-H", "host1"]).ok().prints("done");
}

#[test]
fn old_answers_leave_the_file_before_it_is_too_large_and_can_still_be_read() {
    let fleet = start(FleetBuilder::new(TransportKind::Connect, InstalledToybox::Builtin));
    let host = &fleet.hosts[0];
    let old = job_of(&fleet.run(delegate("say: the old answer", &["--wait"])).ok());
    fleet.wait_until_idle();
    let mut file: serde_json::Value = serde_json::from_str(&host.read(FILE)).unwrap();
    let long = json!({"id": "long", "status": "complete", "lastFinal": "x".repeat((4 << 20) - 3)});
    file["delegations"].as_array_mut().unwrap().push(long);
    host.write(FILE, file.to_string());
    fleet.run(delegate("say: new", &["--wait"])).ok();
    let all = list(&fleet);
    assert_eq!(json!([all[0]["lastFinal"], all[2]["lastFinal"]]), json!([null, "new"]));
    assert_eq!(read(&fleet, &old)["lastFinal"]["text"], "the old answer");
}

#[test]
fn a_thread_keeps_its_folder_whatever_its_record_says() {
    for codex in [testbed::CODEX, OLD_CODEX] {
        let fleet =
            start(FleetBuilder::new(TransportKind::Connect, InstalledToybox::Builtin).codex(codex));
        let host = &fleet.hosts[0];
        host.sh("mkdir away");
        let job = job_of(&fleet.run(delegate("hi", &["--wait"])).ok());
        fleet.wait_until_idle();
        host.write(FILE, host.read(FILE).replace("/repo/repos/api", "/away"));
        let send = ["delegate", "send", &job, "run: touch made", "--wait"];
        fleet.run([&send[..], &["--sandbox", "workspace-write"]].concat()).ok();
        assert_eq!(host.sh("ls -A away"), "", "{codex}");
        assert!(host.workspace().join("repos/api/made").exists());
    }
}

#[test]
fn read_shows_the_questions_and_alerts_of_the_latest_turn_only() {
    let fleet = mixed(|setup| setup);
    let prompt = "question: Which branch?\nalert: The disk is full\npartial: first\nsay: second";
    let started = fleet.run(delegate(prompt, &["--wait"])).ok();
    for host in ["host1", "host2"] {
        let reading = fleet.run(["delegate", "read", "last", "-H", host]).ok().prints("first");
        reading.warns("Codex asks: Which branch?").warns("Codex alerts you: The disk is full");
    }
    let sent = fleet.run(["delegate", "send", "last", "main", "--wait", "--json"]).ok();
    assert!(!fleet.run(["delegate", "read", "last"]).ok().stderr.contains("Which branch?"));
    for entry in [started.results(), sent.results()].concat() {
        assert_eq!(entry["result"]["warnings"], json!(null));
    }
}

#[test]
fn a_delegation_whose_edits_all_failed_reads_as_failed() {
    let fleet = mixed(|setup| setup);
    let run = fleet.run(delegate("write: a.txt one", &["--wait", "--approval-policy", "never"]));
    assert_eq!(codes(&run), ["edits_failed"; 2]);
    let listed = fleet.run(["delegate", "list", "--json"]).ok();
    assert_eq!(each(&listed, "/result/delegations/0/status"), ["failed"; 2]);
    for host in ["host1", "host2"] {
        fleet.run(["delegate", "read", "last", "-H", host]).ok().warns("every edit failed");
    }
}
