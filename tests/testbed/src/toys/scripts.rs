//! The double's `functions.*` and `automation.*` methods (`workflow.*` from 0.140). A real release
//! runs the JavaScript in this file; the double imitates each script by its name.

use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};

use super::serve::ToysDouble;
use super::value::{Reply, now, pick, required, text, update, without_nulls};
use super::{Dialect, store, turn};
use crate::host::TestHost;
use crate::paths;

/// Each is a name, a description and a handler.
const FUNCTIONS: [[&str; 3]; 2] = [
    ["echo", "Returns its params.", "(params) => ({ params })"],
    ["fail", "Throws.", "() => { throw new Error('scripted failure'); }"],
];

const AUTOMATIONS: [[&str; 3]; 3] = [
    ["echo", "Returns its event and prompt.", "({ event, prompt }) => ({ event, prompt })"],
    FUNCTIONS[1],
    [
        "turn",
        "Runs its prompt.",
        "async ({ turn }) => ({ answer: (await turn.wait(await turn.start({}))).outputText })",
    ],
];

const MODULE: &str = ".codex/functions.mjs";

impl TestHost {
    /// Puts Node 24 first on the PATH, for the built-in toybox's functions and automations.
    pub fn add_node(&self) {
        let node = paths::quote(paths::tool("nodejs/bin/node"));
        self.script("bin/node", &format!(r#"exec {node} "$@""#));
    }

    /// Adds functions and automations to `~/repo`, for every dialect.
    ///
    /// | name | as a function | as an automation |
    /// |---|---|---|
    /// | `echo` | returns `{params}` | returns `{event, prompt}` |
    /// | `fail` | throws `scripted failure` | the same |
    /// | `turn` | | runs its prompt, and returns `{answer}` |
    pub fn add_toys_scripts(&self) {
        let functions = FUNCTIONS.map(|[name, description, handler]| {
            format!("{name}: {{ description: {description:?}, handler: {handler} }}")
        });
        let module = format!("export default {{ {} }};\n", functions.join(", "));
        self.write(self.workspace().join(MODULE), module);
        for kind in ["automation", "workflow"] {
            for [name, description, handler] in AUTOMATIONS {
                let folder = self.workspace().join(format!(".codex/{kind}s/{name}"));
                let manifest = json!({"description": description, "script": "main.mjs"});
                self.write(folder.join(format!("{kind}.json")), manifest.to_string());
                self.write(folder.join("main.mjs"), format!("export default {handler};\n"));
            }
        }
    }
}

pub(super) fn functions(toybox: &ToysDouble, verb: &str, params: &Value) -> Reply {
    let present = if toybox.workspace.join(MODULE).exists() { &FUNCTIONS[..] } else { &[] };
    let mut described = present.iter().map(|[name, description, _]| {
        json!({"name": name, "description": description, "sideEffects": "read-only"})
    });
    if verb == "list" {
        return Ok(json!({"functions": described.collect::<Value>()}));
    }
    let name = required(params, "name")?;
    let function = described.find(|function| function["name"] == name);
    let function = function.ok_or(toybox.dialect.name("Workspace function not found: ") + name)?;
    match (verb, name) {
        ("describe", _) => Ok(json!({"function": function})),
        (_, "echo") => Ok(json!({"result": pick(params, "params", json!({}))})),
        _ => Err("scripted failure".into()),
    }
}

pub(super) fn automations(toybox: &mut ToysDouble, verb: &str, params: &Value) -> Reply {
    // The turn's `cwd` is also where automations are looked for.
    let root = text(params, "cwd").map_or(toybox.workspace.clone(), Into::into);
    if verb == "list" {
        return Ok(json!({toybox.dialect.name("automations"): list(toybox.dialect, &root)?}));
    }
    let limit = params["timeoutMs"].as_u64().map_or(toybox.app.timeout, Duration::from_millis);
    run(toybox, &root, required(params, "target")?, params, limit)
}

/// The result of an intent whose target is an automation.
pub(super) fn run_queued(toybox: &mut ToysDouble, intent: &Value) -> Reply {
    let dialect = toybox.dialect;
    let root = toybox.workspace.clone();
    let name = required(&intent["target"], &dialect.name("automation"))?;
    let id = required(intent, "id")?;
    let source = root.file_name().unwrap().to_string_lossy();
    let mut event = json!({
        "id": format!("{}:{source}:{id}", dialect.name("deferred")),
        "type": name,
        "source": source,
        "occurredAt": intent["runAt"],
        "receivedAt": now(),
    });
    let mut options = intent["target"].clone();
    let members = |value: &Value| json!(value.as_object().cloned().unwrap_or_default());
    update(&mut event, members(&options["event"]));
    let mut payload = json!({dialect.name("deferredRunId"): id});
    update(&mut payload, members(&event["payload"]));
    event["payload"] = payload;
    options["event"] = event;
    Ok(run(toybox, &root, name, &options, Duration::from_secs(90))?["result"].take())
}

fn run(toybox: &mut ToysDouble, root: &Path, name: &str, params: &Value, limit: Duration) -> Reply {
    let dialect = toybox.dialect;
    let found = list(dialect, root)?.into_iter().find(|automation| automation["name"] == name);
    let missing = || format!("{} {name:?} was found", dialect.name("No turn automation named"));
    let automation = found.ok_or_else(missing)?;
    turn::check_options(params)?;

    let kind = json!({"sourceKind": (dialect != Dialect::V139).then_some("saved")});
    let context = json!({
        dialect.name("automation"): pick(&automation, "scriptPath name manifestPath", kind),
        "runtime": {"startedAt": now()},
        "event": params["event"],
        "prompt": text(params, "prompt").or(text(&automation, "prompt")),
        "cwd": text(params, "cwd").map_or(toybox.workspace.as_path(), Path::new),
        dialect.name("workspaceRoot"): root,
    });
    let result = match name {
        "echo" => Ok(pick(&context, "event prompt", json!({}))),
        "fail" => Err("scripted failure".into()),
        "turn" => {
            let options = pick(params, "model sandbox approvalPolicy permissions", json!({}));
            let turn = turn::run(toybox, &pick(&context, "prompt cwd", options), limit);
            turn.map(|turn| json!({"answer": turn["outputText"]}))
        }
        _ => Err("the double runs no JavaScript".into()),
    };
    let failed = match dialect {
        Dialect::V139 => "Turn automation script failed:",
        _ => "Workflow script failed:\nexit code 1\nstderr:",
    };
    let result = result.map_err(|error| format!("{failed}\nError: {error}"))?;
    let stdout = format!("{} {result}\n", dialect.name("TURN_AUTOMATION_MODULE_RESULT"));
    Ok(json!({"context": without_nulls(context), "result": result, "stdout": stdout, "stderr": ""}))
}

fn list(dialect: Dialect, root: &Path) -> Reply<Vec<Value>> {
    let mut automations = Vec::new();
    for folder in store::entries(&root.join(dialect.name(".codex/automations"))) {
        let file = folder.join(dialect.name("automation.json"));
        let Some(manifest) = store::read(&file)? else { continue };
        let name = text(&manifest, "name").or(folder.file_name().unwrap().to_str());
        automations.push(without_nulls(json!({
            "name": name,
            "root": folder,
            dialect.name("workspaceRoot"): root,
            "manifestPath": file,
            "manifest": pick(&manifest, "description script prompt", json!({"name": name})),
            "scriptPath": folder.join(required(&manifest, "script")?),
            "prompt": manifest["prompt"],
        })));
    }
    Ok(automations)
}
