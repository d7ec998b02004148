//! `toybox serve`, as any client of codex-toys' protocol sees it.

use serde_json::json;
use testbed::{
    FleetBuilder, InstalledToybox, RpcClient, RunningCommand, Signal, TestFleet, TransportKind,
    codex_fleet,
};

use crate::common::processes;

fn serve(fleet: &TestFleet) -> std::process::Command {
    let mut command = fleet.hosts[0].command(codex_fleet());
    command.args([
        "toybox",
        "serve",
        "--cwd",
        "repo",
        "--timeout-ms",
        "5",
        "--codex-command",
        "codex",
        "--codex-arg",
        "-s",
        "--codex-arg",
        "workspace-write",
    ]);
    command
}

#[test]
fn the_whole_pass_through_works_while_another_call_waits() {
    let fleet = FleetBuilder::new(TransportKind::Local, InstalledToybox::Builtin).start();
    let mut rpc = RpcClient::start(&mut serve(&fleet));
    let app = |method: &str, params| json!({"method": method, "params": params});
    assert_eq!(rpc.call("toybox.initialize", json!({}))["capabilities"]["appPassThrough"], true);
    let wait = json!({"command": ["sh", "-c", "until [ -e made ]; do sleep 0.1; done"], "disableTimeout": true});
    let slow = rpc.request("app.call", app("command/exec", wait));

    let thread = rpc.call("app.call", app("thread/start", json!({})));
    assert_eq!(thread["sandbox"]["type"], "workspaceWrite");
    let input = json!([{"type": "text", "text": "escalate: touch made"}]);
    rpc.call(
        "app.call",
        app("turn/start", json!({"threadId": thread["thread"]["id"], "input": input})),
    );
    let request = rpc.next("item/commandExecution/requestApproval");
    rpc.call("app.respond", json!({"id": request["id"], "result": {"decision": "accept"}}));
    assert_eq!(rpc.next("turn/completed")["params"]["turn"]["status"], "completed");
    assert_eq!(rpc.reply(slow).unwrap()["exitCode"], 0);

    assert_eq!(rpc.try_call("no.such", json!({})).unwrap_err()["code"], -32601);
    assert_eq!(rpc.try_call("app.call", app("no/such", json!({}))).unwrap_err()["code"], -32603);
    assert!(rpc.try_call("runner.events", json!({"id": "../x", "waitMs": 0})).is_err());
}

#[test]
fn bad_lines_and_a_dead_codex_do_not_end_the_toybox() {
    let fleet = FleetBuilder::new(TransportKind::Local, InstalledToybox::Builtin).start();
    let mut toybox = RunningCommand::start(&mut serve(&fleet));
    assert_eq!(toybox.event(|_| true)["method"], "toybox.event");
    toybox.send(b"\n\xff{\r\n");
    assert_eq!(toybox.event(|_| true)["error"]["code"], -32700);

    let call = "{\"id\": 1, \"method\": \"app.call\", \"params\": {\"method\": \"account/read\", \"params\": {}}}\r\n";
    toybox.send(call).event(|message| message["id"] == 1);
    processes(&fleet, "app-server")[0].signal(Signal::KILL);
    toybox.event(|message| message["params"]["event"]["type"] == "appServer.closed");
    assert!(
        toybox.send(call).close_stdin().event(|message| message["id"] == 1)["result"].is_object()
    );
    toybox.finish().ok();
    fleet.wait_until_idle();
}
