//! codex-toys and codex-fleet continue each other's delegations. With `CODEX_TOYS` set, these and
//! all other tests of codex-toys hosts run against real releases.

use serde_json::json;
use testbed::{
    Dialect, FinishedCommand, FleetBuilder, InstalledToybox, TransportKind, codex_fleet, eventually,
};

use super::toybox::ending;
use super::{assert_untrusted, delegate, list, read, serve, start};

#[test]
fn either_toybox_takes_over_the_others_file() {
    let fleet = start(FleetBuilder::new(TransportKind::Connect, InstalledToybox::Builtin));
    let host = &fleet.hosts[0];
    host.install(InstalledToybox::Toys(Dialect::V139));
    let mut toys = serve(host, "codex-toys");
    let params = json!({"cwd": "@/repos/api", "prompt": "gate: g\nunphased: theirs"});
    let theirs = toys.call("delegation.start", params)["delegation"]["id"].take();
    let id = theirs.as_str().unwrap();
    fleet.model.wait_at("g", 1);
    assert_eq!(read(&fleet, id)["delegation"]["status"], "active");
    fleet.run(["delegate", "send", id, "early"]).exits(1).warns("is still running");
    fleet.model.release("g");
    toys.next("turn/completed");
    toys.process.close_stdin().finish();
    fleet.wait_until_idle();
    assert_eq!(list(&fleet)[0]["lastFinal"], "theirs");
    fleet.run(["delegate", "send", id, "say: more", "--wait"]).ok().prints("more");

    fleet.run(delegate("say: ours", &["--wait"])).ok();
    fleet.wait_until_idle();
    let mut toys = serve(host, "codex-toys");
    let all = toys.call("delegation.list", json!({}))["delegations"].take();
    assert_eq!([&all[0]["lastFinal"], &all[1]["lastFinal"]], ["more", "ours"]);
    let ours = &all[1]["id"];
    toys.call("delegation.resume", json!({"id": ours, "threadId": all[1]["codexThreadId"]}));
    toys.call("delegation.send", json!({"id": ours, "prompt": "say: last"}));
    toys.next("turn/completed");
    assert_eq!(ending(&mut toys, ours)["lastFinal"]["text"], "last");
    assert_eq!(read(&fleet, ours.as_str().unwrap())["lastFinal"]["text"], "last");
}

/// 0.140.15 has no `delegate` command.
#[test]
#[ignore = "needs CODEX_TOYS"]
fn real_toys_client_delegates_to_the_builtin_toybox() {
    let releases = Dialect::real_releases().iter().map(|(dialect, _)| *dialect);
    let dialects: Vec<_> = releases.filter(|dialect| *dialect != Dialect::V140_15).collect();
    assert!(!dialects.is_empty(), "CODEX_TOYS names no release that can delegate");
    for dialect in dialects {
        let fleet = start(FleetBuilder::new(TransportKind::Ssh, InstalledToybox::Builtin));
        let host = &fleet.hosts[0];
        fleet.controller.install(InstalledToybox::Toys(dialect));
        let client = |words: &[&str]| {
            let mut command = fleet.controller.command("codex-toys");
            command.env_clear().args(["--ssh", "host1", "--cwd"]).arg(host.workspace());
            command.arg("--toybox-command").arg(codex_fleet());
            FinishedCommand::of(command.args([&dialect.name("workspace"), "delegate"]).args(words))
                .ok()
        };
        let start = ["start", "--target-cwd", "@/repos/api", "--sandbox", "workspace-write"];
        let waited =
            client(&[&start[..], &["--prompt", "say: hello", "--wait", "--json"]].concat());
        assert_eq!(waited.json()["wait"]["lastFinal"]["text"], "hello");
        client(&[&start[..], &["--prompt", "gate: g", "--title", "Left"]].concat());
        fleet.model.wait_at("g", 1);
        client(&["list"]).prints("@/repos/api").prints("active").prints("Left");
        fleet.model.release("g");
        eventually("it ends", || list(&fleet)[1]["status"] == "complete");
        assert_untrusted(host);
    }
}
