//! Delegation: the commands, the built-in toybox's methods, and codex-toys on either side.

mod commands;
mod interop;
mod toybox;

use serde_json::Value;
use testbed::{FinishedCommand, FleetBuilder, RpcClient, TestFleet, TestHost};

use crate::common::result;

const FILE: &str = "repo/.codex/workspace/local/delegations.json";

/// A fleet whose workspaces have a folder `repos/api`.
fn start(setup: FleetBuilder) -> TestFleet {
    let fleet = setup.start();
    for host in fleet.hosts.iter() {
        std::fs::create_dir_all(host.workspace().join("repos/api")).unwrap();
    }
    fleet
}

/// The arguments of a `delegate start` in `@/repos/api`.
fn delegate<'a>(prompt: &'a str, more: &[&'a str]) -> Vec<&'a str> {
    [&["delegate", "start", "--target-cwd", "@/repos/api", "--json", "--prompt", prompt], more]
        .concat()
}

#[track_caller]
fn job_of(run: &FinishedCommand) -> String {
    run.json()["job"].as_str().unwrap().to_owned()
}

#[track_caller]
fn read(fleet: &TestFleet, id: &str) -> Value {
    result(&fleet.run(["delegate", "read", id, "--json"]).ok())
}

#[track_caller]
fn list(fleet: &TestFleet) -> Value {
    result(&fleet.run(["delegate", "list", "--json"]).ok())["delegations"].take()
}

#[track_caller]
fn assert_untrusted(host: &TestHost) {
    let config = host.read(".codex/config.toml");
    assert!(!config.contains("trust_level"), "{config}");
}

/// A session with this toybox in the host's workspace.
fn serve(host: &TestHost, program: impl AsRef<std::ffi::OsStr>) -> RpcClient {
    let mut command = host.command(program);
    command.args(["toybox", "serve", "--codex-command", "codex", "--cwd"]).arg(host.workspace());
    let mut rpc = RpcClient::start(&mut command);
    rpc.call("toybox.initialize", serde_json::json!({}));
    rpc
}
