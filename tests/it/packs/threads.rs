//! `threads`.

use serde_json::{Value, json};
use testbed::{
    CODEX, FleetBuilder, InstalledToybox, OLD_CODEX, RpcClient, TestFleet, TestHost, TransportKind,
};

use super::{run, tree};
use crate::common::{WRITE, answers, codes, result, spawn_turn, turn};

/// Two hosts, and a laptop that has Codex and a clone with an uncommitted file.
fn fleet_with_laptop(codex: &'static str) -> TestFleet {
    let builder = FleetBuilder::new(TransportKind::Ssh, InstalledToybox::Builtin);
    let builder = builder.hosts(2).codex(codex);
    let fleet = if codex == CODEX { builder } else { builder.direct_tools() }.start();
    let laptop = &fleet.controller;
    laptop.write(".codex/config.toml", fleet.hosts[0].read(".codex/config.toml"));
    std::os::unix::fs::symlink(testbed::codex(codex), laptop.home.join("bin/codex")).unwrap();
    laptop.sh(&format!("git clone -q '{}' repo", fleet.hosts[0].workspace().display()));
    laptop.write("repo/draft", "from the laptop");
    fleet
}

#[track_caller]
fn begin(fleet: &TestFleet, place: &[&str]) -> String {
    let begun = turn(fleet, "one", place).ok();
    wait_for_codex(fleet);
    result(&begun)["threadId"].as_str().unwrap().to_owned()
}

#[track_caller]
fn go_on(fleet: &TestFleet, host: &str, id: &str, prompt: &str) -> testbed::FinishedCommand {
    let ended = turn(fleet, prompt, &[&["-H", host, "--thread-id", id][..], &WRITE].concat()).ok();
    wait_for_codex(fleet);
    ended
}

/// The prompts that the host's own Codex shows for the thread, without resuming it.
#[track_caller]
fn prompts(host: &TestHost, id: &str) -> Vec<String> {
    let params = json!({"threadId": id, "includeTurns": true});
    let read = RpcClient::app_server(host, &host.home).call("thread/read", params);
    let turns = read["thread"]["turns"].as_array().unwrap().iter();
    let items = turns.flat_map(|turn| turn["items"].as_array().unwrap());
    let asked = items.filter(|item| item["type"] == "userMessage");
    asked.map(|item| item["content"][0]["text"].as_str().unwrap().to_owned()).collect()
}

/// Waits until every Codex has exited, and so has let go of its threads.
fn wait_for_codex(fleet: &TestFleet) {
    testbed::eventually("every Codex has exited", || {
        let mut processes = fleet.processes().into_iter().chain(fleet.controller.processes());
        !processes.any(|process| process.command.contains("app-server"))
    });
}

/// Makes the calls to the first host's Codex, and returns the last reply.
fn call_codex(fleet: &TestFleet, calls: &[(&str, Value)]) -> Value {
    let mut codex = RpcClient::app_server(&fleet.hosts[0], fleet.hosts[0].workspace());
    let reply =
        calls.iter().fold(Value::Null, |_, (method, params)| codex.call(method, params.clone()));
    drop(codex);
    wait_for_codex(fleet);
    reply
}

fn goes_to_a_host_with_its_code_and_comes_back(codex: &'static str) {
    let fleet = fleet_with_laptop(codex);
    let laptop = &fleet.controller;
    let id = &begin(&fleet, &["-H", "local", "--cwd", "repo"]);
    let at_home = tree(laptop, ".codex/sessions");

    let moved = fleet.run(["threads", "move", id, "--to", "host1", "--from", "repo"]).ok();
    moved.warns(&format!("-H host1 turn run --thread-id {id}"));
    assert_eq!(tree(laptop, ".codex/sessions"), at_home);
    assert_eq!(prompts(&fleet.hosts[0], id), ["one"]);
    let edit = "run: cat draft; echo edited >draft\noutput:";
    assert!(answers(&go_on(&fleet, "host1", id, edit))[0].contains("from the laptop"));
    assert_eq!(laptop.read("repo/draft"), "from the laptop");
    assert!(!fleet.hosts[0].read(".codex/config.toml").contains("trust"));

    let refused = run(&fleet, &format!("threads move {id} -H local --to host1 --replace")).exits(1);
    assert_eq!(codes(&refused.prints("is newer here")), ["copies_differ"]);

    let mut apply = fleet.bare_command();
    apply.args(["job", "apply", "last"]).current_dir(laptop.workspace());
    testbed::FinishedCommand::of(&mut apply).ok();
    let back = result(&run(&fleet, &format!("threads move {id} --to local --cwd repo")).ok());
    assert_eq!((&back["from"], &back["cwd"]), (&json!("host1"), &json!(laptop.workspace())));
    assert_eq!(prompts(laptop, id), ["one", edit]);
    let answer = &answers(&go_on(&fleet, "local", id, "run: cat $PWD/draft; pwd\noutput:"))[0];
    assert!(answer.contains("edited") && answer.contains("laptop/repo"), "{answer}");
}

#[test]
fn a_thread_goes_to_a_host_with_its_code_and_comes_back() {
    goes_to_a_host_with_its_code_and_comes_back(CODEX);
}

#[test]
fn a_thread_of_the_oldest_codex_does_too() {
    goes_to_a_host_with_its_code_and_comes_back(OLD_CODEX);
}

#[test]
fn forks_reverts_and_copies_that_have_gone_on_separately() {
    let fleet = TestFleet::start(2, InstalledToybox::Builtin);
    let second = &fleet.hosts[1];
    let id = &begin(&fleet, &["-H", "host1"]);
    let move_it =
        |id: &str, more: &str| run(&fleet, &format!("threads move {id} -H host1 --to host2{more}"));

    // Opening a copy does not make it newer.
    move_it(id, "").ok();
    assert_eq!(result(&move_it(id, "").ok())["installed"]["unchanged"], true);
    let mut running = spawn_turn(&fleet, "gate: hold", &["-H", "host1", "--thread-id", id]);
    fleet.model.wait_at("hold", 1);
    move_it(id, "").exits(1).prints("has a running turn");
    fleet.model.release("hold");
    let held = result(&running.finish().ok());
    let mut open = RpcClient::app_server(second, second.workspace());
    open.call("thread/resume", json!({"threadId": id}));
    assert_eq!(codes(&move_it(id, "")), ["thread_unavailable"]);
    drop(open);
    wait_for_codex(&fleet);
    move_it(id, "").ok();
    assert_eq!(prompts(second, id), ["one", "gate: hold"]);

    go_on(&fleet, "host2", id, "there");
    go_on(&fleet, "host1", id, "here");
    move_it(id, "").exits(1).prints("gone on separately");
    let backup = result(&move_it(id, " --replace").ok())["installed"]["backupPath"].take();
    assert!(second.read(backup.as_str().unwrap()).contains("echo: there"));
    assert_eq!(prompts(second, id), ["one", "gate: hold", "here"]);

    let revert = json!({"threadId": id, "beforeTurnId": held["turnId"]});
    call_codex(&fleet, &[("thread/resume", json!({"threadId": id})), ("thread/revert", revert)]);
    go_on(&fleet, "host1", id, "again");
    move_it(id, "").ok();
    assert_eq!(prompts(second, id), ["one", "again"]);

    // A fork needs both files of its parent, which are archived by now.
    let fork = call_codex(&fleet, &[("thread/fork", json!({"threadId": id}))])["thread"].take();
    let fork_id = fork["id"].as_str().unwrap();
    go_on(&fleet, "host1", fork_id, "forked");
    call_codex(&fleet, &[("thread/archive", json!({"threadId": id}))]);
    second.sh("cd .codex; rm -r sessions *.sqlite*");
    assert_eq!(codes(&run(&fleet, &format!("threads locate {id}"))), ["", "not_found"]);
    let alone = format!("threads install-rollout {} -H host2", fork["path"].as_str().unwrap());
    run(&fleet, &alone).exits(1).prints("its earlier turns are in");
    assert_eq!(result(&move_it(fork_id, "").ok())["ancestors"].as_array().unwrap().len(), 2);
    go_on(&fleet, "host2", fork_id, "last");
    assert_eq!(prompts(second, fork_id), ["one", "again", "forked", "last"]);
}

#[test]
fn a_saved_rollout_is_installed_under_any_name_unless_it_is_damaged() {
    let fleet = TestFleet::start(2, InstalledToybox::Builtin);
    let [first, second] = &fleet.hosts[..] else { unreachable!() };
    let id = &begin(&fleet, &["-H", "host1"]);
    let text = first.sh("cat .codex/sessions/*/*/*/*") + "\n";
    let install = |name: &str, text: &str| {
        fleet.controller.write(name, text);
        run(&fleet, &format!("threads install-rollout {name} -H host2"))
    };
    install("cut.jsonl", &text[..text.len() - 9]).exits(1).prints("laptop/cut.jsonl: line ");
    install("other.jsonl", "{}\n").exits(1).prints("it is not a rollout");
    assert!(!second.home.join(".codex/sessions").exists());

    install("saved.jsonl", &text).ok();
    assert_eq!(second.sh("cat .codex/sessions/*/*/*/*") + "\n", text);
    assert_eq!(prompts(second, id), ["one"]);
    let again = run(&fleet, "threads install-rollout saved.jsonl").exits(1);
    assert_eq!(codes(&again), ["copies_differ"; 2]);
    let copy = format!("threads transplant {id} --from-codex-home ~/.codex --to-codex-home other");
    run(&fleet, &copy).ok();
    assert_eq!(
        first.sh("ls -A repo/other; cat repo/other/*/*/*/*/*") + "\n",
        format!("sessions\n{text}")
    );
}
