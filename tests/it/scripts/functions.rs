//! `functions`, on the host's Node.

use serde_json::json;
use testbed::{RpcClient, Signal, TransportKind, codex_fleet, eventually};

use super::{assert_fails, column, run, with_node};
use crate::common::{processes, result};

const MODULE: &str = r#"import { defineFunctions } from "codex-toys/functions";
import { spawn } from "node:child_process";
import { writeFileSync } from "node:fs";
import { Unit } from "./units";

const number = { type: "number" };
export default defineFunctions({
  add: {
    inputSchema: { type: "object", required: ["a", "b"] },
    outputSchema: number,
    handler: ({ a, b }: { a: number; b: number }) => (writeFileSync("added", ""), a + b),
  },
  Echo: (params: unknown, context: unknown) => ({ type: typeof params, context, unit: Unit.Mile, __dirname }),
  noisy: () => (process.stdout.write('{"id": 1'), setInterval(() => {}, 1000), "a\u2028😀".slice(0, 3)),
  throws: () => { throw new Error("it broke"); },
  exits: () => process.exit(7),
  forgets: () => new Promise(() => {}),
  nothing: () => {},
  spins: { timeoutMs: 200, handler: () => { for (;;); } },
  waits: () => new Promise(() => spawn("sleep", ["9876"])),
  "no handler": {},
  typo: { sideEffects: "writes", handler: () => 1 },
});
"#;

#[test]
fn a_function_is_checked_limited_and_kept_apart_from_the_toybox() {
    let fleet = with_node(TransportKind::Ssh);
    let host = &fleet.hosts[0];
    assert_eq!(result(&run(&fleet, &["functions", "list"]).ok()), json!({"functions": []}));
    host.write("repo/package.json", r#"{"type": "commonjs"}"#);
    host.write("repo/.codex/units.ts", "export enum Unit { Meter, Mile }");
    host.write("repo/.codex/functions.ts", format!("\u{feff}{}", MODULE.replace('\n', "\r\n")));
    let call = |args: &[&str]| run(&fleet, &[&["functions", "call"], args].concat());

    let listed = run(&fleet, &["functions", "list"]);
    let names = ["add", "Echo", "exits", "forgets", "noisy", "nothing", "spins", "throws", "waits"];
    assert_eq!(column(&result(&listed)["functions"], "name"), names);
    assert_fails(listed, "bad_request", &["functions.ts", "\"no handler\"", "1 other"]);
    assert_fails(call(&["typo"]), "bad_request", &["unknown variant `writes`"]);

    assert_fails(call(&["add", r#"{"a": 1}"#]), "bad_request", &["inputSchema", "'b'"]);
    assert!(!host.workspace().join("added").exists());
    assert_fails(call(&["add", r#"{"a": 1, "b": "x"}"#]), "invalid_output", &["outputSchema"]);
    assert_eq!(result(&call(&["add", r#"{"a": 1, "b": 2}"#]).ok()), json!({"result": 3}));
    let context = json!({"cwd": host.workspace(), "name": "Echo"});
    let folder = host.workspace().join(".codex");
    assert_eq!(
        result(&call(&["Echo"]).ok())["result"],
        json!({"type": "undefined", "context": context, "unit": 1, "__dirname": folder})
    );
    assert_eq!(result(&call(&["noisy"]).ok())["result"], "a\u{2028}\u{fffd}");

    assert_fails(call(&["throws"]), "call_failed", &["it broke", "functions.ts:15"]);
    assert_fails(call(&["exits"]), "call_failed", &["status 7"]);
    assert_fails(call(&["forgets"]), "call_failed", &["nothing could settle"]);
    assert_fails(call(&["nothing"]), "invalid_output", &["undefined"]);
    assert_fails(call(&["spins"]), "timed_out", &["200ms"]);
    assert_fails(call(&["ad"]).prints("did you mean add?"), "not_found", &["ad"]);

    let mut waiting = fleet.spawn(["functions", "call", "waits"]);
    eventually("it has a child", || !processes(&fleet, "sleep 9876").is_empty());
    waiting.signal(Signal::INT);
    waiting.finish().exits(130);
    fleet.wait_until_idle();
}

#[test]
fn a_host_without_a_fitting_node_says_so() {
    let fleet = with_node(TransportKind::Local);
    let host = &fleet.hosts[0];
    host.write("repo/.codex/functions.js", "module.exports = { one: () => 1 };");
    let node = host.read("bin/node").replace("#!/bin/sh", "");
    host.script("bin/node", &format!("[ \"$1\" = --version ] && exec echo v20.20.2\n{node}"));
    assert_eq!(result(&run(&fleet, &["functions", "call", "one"]).ok())["result"], 1);

    host.write("repo/.codex/functions.ts", "export default {};");
    let too_old = ["functions.ts needs Node 22.18 or later", "has Node 20.20.2"];
    assert_fails(run(&fleet, &["functions", "list"]), "not_ready", &too_old);

    let mut serve = host.command("env");
    serve.arg("PATH=/nowhere").arg(codex_fleet()).args(["toybox", "serve", "--cwd", "repo"]);
    let error = RpcClient::start(&mut serve).try_call("functions.list", json!({})).unwrap_err();
    assert!(error["message"].as_str().unwrap().ends_with("no `node` on its PATH"), "{error}");
}
