//! Runs the same commands on the same workspace through real codex-toys 0.139 and through us. The
//! members in which the replies and the state files differ must be exactly those that
//! `docs/codex-toys.md` lists.

use std::collections::{BTreeMap, BTreeSet};

use regex::Regex;
use serde_json::{Value, json};
use testbed::{Dialect, FinishedCommand, TestFleet, TestHost, TransportKind};

use super::{add_automation, add_skill, with_node};

const FUNCTIONS: &str = r#"export const functions = {
  area: {
    description: "The area of a rectangle.",
    inputSchema: { type: "object", required: ["width", "height"] },
    examples: [{ width: 2, height: 3 }],
    tags: ["shapes"],
    sideEffects: "none",
    handler: ({ width, height }: Record<string, number>) => width * height,
  },
  "Where.am-I": (params: unknown, context: unknown) => ({ params, context }),
  strict: { inputSchema: { required: ["key"] }, handler: () => 1 },
  late: { timeoutMs: 20, handler: () => new Promise((done) => setTimeout(done, 1500, 1)) },
  wrong: { outputSchema: { type: "string" }, handler: () => 1 },
  throws: () => { throw new Error("no"); },
};"#;

const DESCRIBE: &str = r#"export default (context: any) => {
  console.error("a note");
  const calls = ["app", "workspace", "turn", "delegate"].map((group) => Object.keys(context[group]));
  return { calls, folder: process.cwd(), event: context.event, prompt: context.prompt, cwd: context.cwd };
};"#;

/// codex-toys can read a thread before Codex has written it, so the script tries again.
const ASK: &str = r#"export default async ({ turn, delegate }: any) => {
  const patiently = (wait: any, left = 100): any => wait().catch(async (error: Error) => {
    if (left === 0) throw error;
    await new Promise((done) => setTimeout(done, 100));
    return patiently(wait, left - 1);
  });
  const started = await turn.start({ id: "one" });
  const ended = await patiently(async () => {
    const read = await turn.wait(started, { pollIntervalMs: 100 });
    if (read.status !== "completed") throw new Error(read.status);
    return read;
  });
  const handed = await delegate.start({ cwd: "@/docs", prompt: "unphased: there" });
  const { status, latestStatus, outputText } = await patiently(async () => {
    const read = await delegate.wait(handed, { pollIntervalMs: 100 });
    if (read.status !== "complete") throw new Error(read.status);
    return read;
  });
  return { started, ended, delegated: { status, latestStatus, outputText } };
};"#;

const TASKS: &str = r#"[workspace]
name = "twin"
surfaces = [{ key = "desk", home_channel_id = "7" }]
reactive = [{ id = "mend", task = "fails", consecutive_failures_gte = 5, kind = "skill", skill = "sweep" }]
tasks = [
  { id = "passes", kind = "command", command = ["sh", "-c", "echo $CODEX_WORKSPACE_MODE $CODEX_HOME"], schedule = "* * * * *" },
  { id = "fails", kind = "command", command = ["sh", "-c", "echo why >&2; exit 4"], schedule = "* * * * *" },
  { id = "off", enabled = false, kind = "command", command = ["true"], schedule = "* * * * *" },
  { id = "report", kind = "automation", automation = "describe", prompt = "mine", event = { type = "t", payload = { n = 1 } } },
  { id = "sweep", kind = "skill", skill = "sweep", var = "docs" },
]"#;

/// The commands, in order. Each is compared under the name of its first three words.
const COMMANDS: &[&str] = &[
    "functions list",
    "functions describe area",
    r#"functions call area --params-json {"width":2,"height":3}"#,
    "functions call strict",
    "functions call Where.am-I",
    "functions call late",
    "functions call wrong",
    "functions call throws",
    "functions call absent",
    "automation list",
    "automation run describe --event event.json",
    "automation run ask",
    "automation run absent",
    "workspace doctor",
    "workspace tick",
    "workspace run off",
    "workspace run report",
    "workspace run sweep",
    "workspace run fails",
    "workspace run absent",
    r#"workspace deferred create --params-json {"id":"a","target":{"kind":"automation","automation":"describe"}}"#,
    "workspace deferred run-due",
    "workspace deferred pull a",
    "workspace init actions --forgejo --github",
    "actions prepare-auth",
    "actions cleanup",
];

fn workspace() -> TestFleet {
    let fleet = with_node(TransportKind::Local);
    let host = &fleet.hosts[0];
    host.write("repo/.codex/functions.ts", FUNCTIONS);
    host.write("repo/.codex/workspace.toml", TASKS);
    host.write("repo/package.json", r#"{"type": "module"}"#);
    host.write("repo/event.json", r#"{"type": "push"}"#);
    host.write("repo/docs/prompt.md", "From a file.\n");
    host.write("repo/.gitignore", "a\n\nb\n");
    for name in ["state_5.sqlite", "state_5.sqlite-wal", "tmp/x", "automations/ask/cache.db"] {
        host.write(format!("repo/.codex/{name}"), "");
    }
    let manifest = json!({"description": "D.", "promptFile": "../../../docs/prompt.md", "cwd": "@/docs", "skills": ["sweep"], "config": {"n": 1}});
    add_automation(host, "describe", manifest, DESCRIBE);
    add_automation(host, "ask", json!({"prompt": "say: here", "cwd": "@"}), ASK);
    add_skill(host, ".codex/skills", "sweep", "Sweep.");
    host.set_env("CODEX_AUTH_JSON", r#"{"OPENAI_API_KEY": "sk-test"}"#);
    fleet
}

/// What each command and each file gives, by its name in the manual's table.
fn observe(
    fleet: &TestFleet,
    program: &std::path::Path,
    reply_of: impl Fn(&FinishedCommand) -> Value,
) -> BTreeMap<(String, String), Value> {
    let host = &fleet.hosts[0];
    let mut seen = BTreeMap::new();
    for line in COMMANDS {
        let words: Vec<_> = line.split(' ').chain(["--json"]).collect();
        let run =
            FinishedCommand::of(host.command(program).args(&words).current_dir(host.workspace()));
        let reply = reply_of(&run);
        let reply = match words[..] {
            // The queue has tests of its own, and only the automation's output is new here.
            [_, "deferred", "pull", ..] => reply["outputs"][0]["output"].clone(),
            [_, "deferred", ..] => Value::Null,
            _ => reply,
        };
        let observed = json!({"exit": run.code, "reply": reply});
        seen.insert(
            (line.split(' ').take(3).collect::<Vec<_>>().join(" "), line.to_string()),
            normalized(host, &observed.to_string()),
        );
    }
    let state = "repo/.codex/workspace/local";
    for task in ["passes", "fails", "off", "report"] {
        let text = host.sh(&format!("set -- {state}/outputs/*-{task}.json; cat \"$1\""));
        seen.insert(("outputs".to_owned(), task.to_owned()), normalized(host, &text));
    }
    let health = normalized(host, &host.read(format!("{state}/health/summary.json")));
    seen.insert(("health".to_owned(), String::new()), health);
    seen
}

/// Parses JSON, with fixed words in place of the home, of times and of random ids.
pub(super) fn normalized(host: &TestHost, json: &str) -> Value {
    let varying =
        r"\d{4}-\d\d-\d\dT[\d:.-]+Z(-[0-9a-f]{8})?|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}";
    let json = json.replace(host.home.to_str().unwrap(), "~");
    serde_json::from_str(&Regex::new(varying).unwrap().replace_all(&json, "_")).unwrap()
}

/// The paths of the members that differ. The elements of lists of one length share their paths.
fn differences(path: &str, theirs: &Value, ours: &Value, found: &mut Vec<(String, String)>) {
    match (theirs, ours) {
        (Value::Object(left), Value::Object(right)) => {
            for key in left.keys().chain(right.keys()).collect::<BTreeSet<_>>() {
                let path = format!("{path}.{key}").replace(".reply.", ".");
                differences(&path, &theirs[key], &ours[key], found);
            }
        }
        (Value::Array(left), Value::Array(right)) if left.len() == right.len() => {
            left.iter().zip(right).for_each(|(left, right)| differences(path, left, right, found));
        }
        _ if theirs != ours => {
            found.push((path.trim_start_matches('.').to_owned(), format!("{theirs} | {ours}")));
        }
        _ => {}
    }
}

/// The rows of the table under `heading`: what is compared, and a member that differs there.
fn listed(heading: &str) -> Vec<(String, String)> {
    let page = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/codex-toys.md");
    let page = std::fs::read_to_string(page).unwrap();
    let page = page.split_once(heading).unwrap().1;
    let table =
        page.split("| command or file | member |").nth(1).unwrap().split("\n\n").next().unwrap();
    let quoted =
        |cell: &str| -> Vec<_> { cell.split('`').skip(1).step_by(2).map(str::to_owned).collect() };
    let mut rows = Vec::new();
    for cells in table.lines().skip(2).map(|row| row.split('|').map(quoted).collect::<Vec<_>>()) {
        for name in &cells[1] {
            rows.extend(cells[2].iter().map(|member| (name.clone(), member.clone())));
        }
    }
    rows
}

#[test]
#[ignore = "needs real codex-toys 0.139 in CODEX_TOYS"]
fn we_differ_from_codex_toys_only_as_the_manual_says() {
    let toys = Dialect::V139.real().expect("CODEX_TOYS names no codex-toys 0.139");
    let with_toys = workspace();
    with_toys.hosts[0].script("bin/codex-toys", &format!("exec '{}' \"$@\"", toys.display()));
    let theirs =
        observe(&with_toys, toys, |run| serde_json::from_str(&run.stdout).unwrap_or_default());
    let ours = observe(&workspace(), &testbed::codex_fleet(), crate::common::result);
    assert_listed("## Scripts and tasks", &theirs, &ours);
}

/// Asserts that the observations differ in exactly the members that the manual lists under `heading`.
pub(super) fn assert_listed(
    heading: &str,
    theirs: &BTreeMap<(String, String), Value>,
    ours: &BTreeMap<(String, String), Value>,
) {
    let listed = listed(heading);
    let mut unseen: BTreeSet<_> = listed.iter().collect();
    let mut unlisted = Vec::new();
    for (key @ (name, case), reply) in theirs {
        let mut found = Vec::new();
        differences("", reply, &ours[key], &mut found);
        for (path, values) in found {
            let covers = |(listed_name, member): &&(String, String)| {
                listed_name == name && (path == *member || path.starts_with(&format!("{member}.")))
            };
            match listed.iter().find(covers) {
                Some(row) => drop(unseen.remove(row)),
                None => unlisted.push(format!("{name} ({case}): {path}: {values:.300}")),
            }
        }
    }
    assert!(
        unlisted.is_empty() && unseen.is_empty(),
        "not listed: {unlisted:#?}\nnot seen: {unseen:?}"
    );
}
