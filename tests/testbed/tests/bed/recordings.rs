//! Plays exchanges that were recorded with real releases of codex-toys, and expects the same replies.
//!
//! In `fixtures/`, `out` was sent and `in` was received. They are trimmed: `…` stands for the rest
//! of a string or of an object, and most of Codex's notifications are left out.

use std::collections::HashMap;
use std::io::Write;
use std::sync::LazyLock;

use regex::Regex;
use serde_json::{Value, json};
use testbed::{FleetBuilder, Race};

use crate::toys::ToysHost;

testbed::matrix!(toys: session, edges);

fn session(setup: FleetBuilder) {
    let toys = ToysHost::start(setup);
    if toys.dialect.real().is_none() {
        // Past the capture of a test's output, so that it shows when the test passes.
        let note = format!("note: real codex-toys {} did not run; see CODEX_TOYS\n", toys.dialect);
        std::io::stderr().write_all(note.as_bytes()).unwrap();
    }
    toys.host().sh("mkdir -p repo/repos/a");
    toys.fleet.model.script("http:429", "fail: 429");
    for prompt in ["review", "more", "summarize"] {
        toys.fleet.model.script(prompt, &format!("unphased: echo: {prompt}"));
    }
    replay(&toys, "session");
}

fn edges(setup: FleetBuilder) {
    let toys = ToysHost::start(setup);
    toys.host().add_toys_scripts();
    replay(&toys, "edges");
}

fn replay(toys: &ToysHost, name: &str) {
    let folder = env!("CARGO_MANIFEST_DIR");
    let file = format!("{folder}/fixtures/codex-toys-{}-{name}.jsonl", toys.dialect);
    let text = std::fs::read_to_string(&file).unwrap();
    let text = text.replace("/home/dev", toys.host().home.to_str().unwrap());
    let entries: Vec<Value> =
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let mut rpc = toys.connect();
    let mut ids = HashMap::<String, String>::new();
    for (index, entry) in entries.iter().enumerate() {
        if let Some(request) = entry.get("out") {
            let reply = entries.iter().find(|entry| entry["in"]["id"] == request["id"]).unwrap();
            let lost = reply.to_string().contains("failed to read thread");
            toys.host().set_race(lost.then_some(Race::EmptyRollout));
            let mut request = request.clone();
            rename(&mut request, &ids);
            rpc.send(request);
            continue;
        }
        let recorded = &entry["in"];
        let recorded = recorded.pointer("/params/message").unwrap_or(recorded);
        let played = match (recorded["method"].as_str(), &recorded["id"]) {
            (Some(method), _) => rpc.next(method),
            (None, id) => match rpc.reply(id.as_u64().unwrap()) {
                Ok(result) => json!({"jsonrpc": "2.0", "id": id, "result": result}),
                Err(error) => json!({"jsonrpc": "2.0", "id": id, "error": error}),
            },
        };
        compare(recorded, &played, &format!("{file}:{} ", index + 1), &mut ids);
    }
    rpc.process.close_stdin().finish().ok();
    toys.fleet.wait_until_idle();
}

/// Only times, random ids and what Node says of itself may differ. `ids` learns the new ones.
fn compare(recorded: &Value, played: &Value, place: &str, ids: &mut HashMap<String, String>) {
    match (recorded, played) {
        (Value::Object(recorded), Value::Object(played)) => {
            let extra = played.keys().find(|key| !recorded.contains_key(*key));
            assert!(recorded.contains_key("…") || extra.is_none(), "{place} has {extra:?}");
            for (key, value) in recorded.iter().filter(|(key, _)| *key != "…") {
                let played = played.get(key).unwrap_or_else(|| panic!("{place} lacks {key}"));
                if key != "pid" && key != "node" {
                    compare(value, played, &format!("{place}.{key}"), ids);
                }
            }
        }
        (Value::Array(recorded), Value::Array(played)) if recorded.len() == played.len() => {
            for (index, (recorded, played)) in recorded.iter().zip(played).enumerate() {
                compare(recorded, played, &format!("{place}[{index}]"), ids);
            }
        }
        (Value::String(recorded), Value::String(played)) => {
            let [old, new] = [recorded, played].map(|text| mask(text));
            let same = old.strip_suffix('…').map_or(old == new, |start| new.starts_with(start));
            assert!(same, "{place}\nrecorded: {recorded:?}\n  played: {played:?}");
            if old != *recorded && !old.contains("TIME") {
                ids.insert(recorded.clone(), played.clone());
            }
        }
        _ => assert_eq!(recorded, played, "{place}"),
    }
}

fn mask(text: &str) -> String {
    static MASKS: LazyLock<[(Regex, &str); 3]> = LazyLock::new(|| {
        [
            (r"([0-9]+:)?[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "UUID"),
            (r"[0-9]{4}-[0-9]{2}-[0-9]{2}T([0-9]{2}[:.-]){3}[0-9]{3}Z", "TIME"),
            (r"-[0-9a-f]{8}(-|$)", "-HEX-"),
        ]
        .map(|(pattern, mask)| (Regex::new(pattern).unwrap(), mask))
    });
    MASKS.iter().fold(text.into(), |text, (pattern, mask)| pattern.replace_all(&text, *mask).into())
}

fn rename(value: &mut Value, ids: &HashMap<String, String>) {
    match value {
        Value::Object(members) => members.values_mut().for_each(|member| rename(member, ids)),
        Value::String(id) if ids.contains_key(id) => *id = ids[id].clone(),
        _ => {}
    }
}
