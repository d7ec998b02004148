//! Real Codex as the client, using the table that `mcp install` wrote.

use serde_json::json;
use testbed::{
    CODEX, FinishedCommand, FleetBuilder, InstalledToybox, OLD_CODEX, TestFleet, TransportKind,
};

#[test]
fn a_local_turn_outlives_the_codex_that_started_it() {
    let fleet = FleetBuilder::new(TransportKind::Local, InstalledToybox::Builtin).start();
    let laptop = &fleet.controller;
    fleet.run(["mcp", "install"]).ok().prints("for local");
    let consent = "\n[mcp_servers.codex-fleet.tools.codex_job_start]\napproval_mode = 'approve'\n";
    laptop.write(".codex/config.toml", laptop.read(".codex/config.toml") + consent);
    laptop.sh("git clone -q repo other");

    let prompt = "gate: go\nrun: pwd\noutput:";
    let start = json!({"hosts": "local", "prompt": prompt, "requestId": "1", "worktree": false});
    let script = format!("call: mcp__codex_fleet/codex_job_start {start}\noutput:");
    let mut codex = laptop.command(testbed::codex(CODEX));
    codex.current_dir(laptop.home.join("other"));
    let required = "mcp_servers.codex-fleet.required=true";
    FinishedCommand::of(codex.args(["exec", "-c", required, &script]))
        .ok()
        .prints(r#""host":"local""#);
    fleet.model.release("go");
    fleet.run(["job", "wait", "1"]).ok().prints(&format!("{}/other", laptop.home.display()));
    fleet.wait_until_idle();
}

#[test]
fn codex_runs_a_job_through_the_installed_server() {
    let fleet = TestFleet::start(2, InstalledToybox::Builtin);
    let laptop = &fleet.controller;
    laptop.write(".codex/config.toml", fleet.model.codex_config("laptop"));
    fleet.run(["-H", "host2", "mcp", "install"]).ok();
    // Codex adds this table when the user chooses to always allow a tool.
    let consent = "\n[mcp_servers.codex-fleet.tools.codex_job_start]\napproval_mode = 'approve'\n";
    laptop.write(".codex/config.toml", laptop.read(".codex/config.toml") + consent);
    fleet.run(["-H", "host2", "mcp", "doctor"]).ok();

    for release in [CODEX, OLD_CODEX] {
        let codex = |tool: &str, arguments: serde_json::Value| {
            let script = format!("call: mcp__codex_fleet/{tool} {arguments}\noutput:");
            let mut command = laptop.command(testbed::codex(release));
            let required = "mcp_servers.codex-fleet.required=true";
            FinishedCommand::of(command.args([
                "exec",
                "--skip-git-repo-check",
                "-c",
                required,
                &script,
            ]))
            .ok()
        };
        let start = json!({"hosts": "all", "prompt": "say: from afar", "requestId": release});
        codex("codex_job_start", start).prints(r#""host":"host2""#);
        assert_eq!(fleet.run(["job", "wait", release, "--json"]).ok().statuses(), ["ok"]);
        codex("codex_job_wait", json!({"job": release})).prints(r#""finalMessage":"from afar""#);
    }
    assert_eq!(fleet.model.prompts("host2"), ["say: from afar"; 2]);
}

#[test]
fn the_default_model_reads_whole_pages_and_its_waits_end_before_codex_gives_up() {
    let fleet = TestFleet::start(1, InstalledToybox::Builtin);
    let laptop = &fleet.controller;
    laptop.write(".codex/config.toml", fleet.model.codex_config("laptop"));
    fleet.run(["mcp", "install", "--allow-functions"]).ok();
    fleet.run(["mcp", "doctor"]).ok();
    let config = laptop.read(".codex/config.toml");
    assert!(config.contains("--allow-functions"), "{config}");
    laptop.write(".codex/config.toml", config.replace("timeout_sec = 300", "timeout_sec = 18"));
    fleet.model.script("long", &format!("say: {}", "say \"я\" \\ plain words ".repeat(3000)));
    fleet.run(["turn", "run", "long", "--wait", "--request-id", "long"]).ok();
    fleet.run(["turn", "run", "gate: never", "--request-id", "slow"]).ok();

    // It prints all that the call gives, as a model does that does not know the result's shape.
    let source = "const slow = await tools.mcp__codex_fleet__codex_job_wait({job: 'slow', waitSeconds: 900}); \
        text(slow.structuredContent.notes); \
        text(await tools.mcp__codex_fleet__codex_job_status({job: 'long'}))";
    let mut codex = laptop.command(testbed::codex(CODEX));
    codex.args(["exec", "--skip-git-repo-check", "-c", "mcp_servers.codex-fleet.required=true"]);
    // The server reads the file, and Codex really waits for longer, so that load cannot fail the test.
    codex.args(["-c", "mcp_servers.codex-fleet.tool_timeout_sec=300"]);
    let run = FinishedCommand::of(codex.arg(format!("javascript: {source}\noutput:"))).ok();
    let run = run.prints("A wait ends after 8 s").prints("structuredContent");
    assert!(run.stdout.len() > 30_000 && !run.stdout.contains("truncated"), "{}", run.stdout.len());
    fleet.run(["job", "cancel", "slow"]).ok();
}
