//! `automation`, and the `context` of its scripts.

use serde_json::json;
use testbed::{Signal, TransportKind};

use super::{add_automation, as_on_windows, assert_fails, column, run, with_node};
use crate::common::{answers, job, result};

const CONVERSATION: &str = r#"export default async function ({ turn, delegate, workspace, app }: any) {
  const failing = turn.start({ id: "b", prompt: "fail: 400" });
  const started = [await turn.start({ id: "a" }), await failing];
  const [first, failed] = await turn.waitAll(started, { throwOnFailure: false });
  const thrown = await turn.wait(failed).catch((error: Error) => error.message);
  await delegate.start({ id: "mine", prompt: "unphased: delegated" });
  const delegated = await delegate.wait({ id: "mine" });
  return {
    threadId: first.threadId,
    turns: [first, failed].map(({ id, status, outputText }) => [id, status, outputText]),
    thrown: thrown.includes(failed.error.message),
    delegated: [delegated.status, delegated.outputText, delegated.delegation.workspaceKey],
    listed: (await delegate.list()).delegations.length,
    automations: (await workspace.call("automation.list")).automations.length,
    provider: (await app.call("config/read", {})).config.model_provider,
  };
}"#;

#[test]
fn a_script_has_the_whole_context() {
    let fleet = with_node(TransportKind::Ssh);
    let host = &fleet.hosts[0];
    host.write("repo/sub/keep", "");
    let manifest = json!({"cwd": "@/sub", "promptFile": "prompt.md"});
    add_automation(host, "talk", manifest, CONVERSATION);
    host.write("repo/.codex/automations/talk/prompt.md", as_on_windows("run: pwd\noutput:\n"));

    let mut returned = result(&run(&fleet, &["automation", "run", "talk"]).ok())["result"].take();
    let thread = returned["threadId"].take();
    let answer = returned["turns"][0][2].take();
    assert!(answer.as_str().unwrap().contains("/repo/sub"), "{answer}");
    let expected = json!({
        "threadId": null,
        "turns": [["a", "completed", null], ["b", "failed", ""]],
        "thrown": true,
        "delegated": ["complete", "delegated", "@/sub"],
        "listed": 1,
        "automations": 1,
        "provider": "scripted",
    });
    assert_eq!(returned, expected);
    let via_app = run(&fleet, &["automation", "run", "talk", "--via", "app", "--prompt", "hi"]);
    assert_fails(via_app, "call_failed", &["delegate.start", "--via app", "run.ts:6"]);

    // A deferred run goes on in the thread of the earlier one.
    let script = "export default async ({ turn, event }) =>
      ({ event, ...await turn.wait(await turn.start({ threadId: event.payload.thread })) });";
    add_automation(host, "again", json!({"prompt": "say: again"}), script);
    let event = json!({"payload": {"thread": thread}});
    let target = json!({"kind": "automation", "automation": "again", "event": event});
    let params = json!({"id": "later", "target": target}).to_string();
    run(&fleet, &["deferred", "create", "--params-json", &params]).ok();
    run(&fleet, &["deferred", "run-due"]).ok();
    let output =
        result(&run(&fleet, &["deferred", "pull", "later"]).ok())["outputs"][0]["output"].take();
    assert_eq!([&output["threadId"], &output["outputText"]], [&thread, &json!("again")]);
    assert_eq!(output["event"]["id"], "deferred:repo:later");
    assert_eq!(output["event"]["payload"]["deferredRunId"], "later");
    fleet.wait_until_idle();
}

#[test]
fn a_turn_outlives_its_script_and_is_a_job() {
    let fleet = with_node(TransportKind::Ssh);
    let host = &fleet.hosts[0];
    let script = "export default async ({ turn, event }) => {
      const started = turn.start();
      if (event) await turn.wait(await started);
      return {};
    };";
    add_automation(host, "start", json!({"prompt": "gate: g\nsay: finished"}), script);
    run(&fleet, &["automation", "run", "start"]).ok();
    fleet.model.wait_at("g", 1);

    let event = fleet.controller.write("event.json", "true");
    let mut waiting =
        fleet.spawn(["automation", "run", "start", "--event", event.to_str().unwrap()]);
    fleet.model.wait_at("g", 2);
    waiting.signal(Signal::INT);
    waiting.finish().exits(130);

    fleet.model.release("g");
    let jobs = run(&fleet, &["job", "list"]).ok().json()["jobs"].take();
    assert_eq!(column(&jobs, "title"), ["start: gate: g say: finished"; 2]);
    assert_eq!(answers(&job(&fleet, "wait", &[]).ok()), ["finished"]);
    fleet.wait_until_idle();
}

#[test]
fn a_broken_automation_is_reported_and_harms_no_other() {
    let fleet = with_node(TransportKind::Local);
    let host = &fleet.hosts[0];
    add_automation(host, "list", json!({}), "export default () => [];");
    add_automation(host, "away", json!({"cwd": "@/../.."}), "");
    add_automation(host, "spin", json!({}), "export default () => { for (;;); };");
    add_automation(host, "typo", json!({}), "export default () => {");
    host.write("repo/.codex/automations/broken/automation.json", "{\n\"script\": }");
    for name in ["broken", "good"] {
        let manifest = as_on_windows("{\n\"script\": \"run.mjs\"\n}\n");
        host.write(format!("repo/automations/{name}/automation.json"), manifest);
        let script = "export default () => (console.log('x'.repeat(3 << 20)), setTimeout(() => {}, 1e8), {});";
        host.write(format!("repo/automations/{name}/run.mjs"), script);
    }
    let automation = |name| run(&fleet, &["automation", "run", name]);

    let listed = result(&run(&fleet, &["automation", "list"]).exits(1));
    assert_eq!(column(&listed["automations"], "name"), ["good", "list", "spin", "typo"]);
    assert_eq!(listed["unreadable"].as_array().unwrap().len(), 2);
    let stdout = result(&automation("good").ok())["stdout"].take();
    assert!(stdout.as_str().unwrap().starts_with("[cut: the first 2097153 bytes]\nxxx"));
    assert_fails(automation("broken"), "bad_request", &["broken/automation.json", "line 2"]);
    assert_fails(automation("away"), "bad_request", &["@/../.. leaves the workspace"]);
    assert_fails(automation("list"), "invalid_output", &["must return a JSON object"]);
    assert_fails(automation("typo"), "call_failed", &["typo/run.ts"]);
    let limited = json!({"target": "spin", "timeoutMs": 300}).to_string();
    assert_fails(run(&fleet, &["workspace", "automation.run", &limited]), "timed_out", &["300ms"]);
    fleet.wait_until_idle();
}
