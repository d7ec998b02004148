//! The turns that the toybox starts itself: for delegations, the queue and automations.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::Dialect;
use super::app::AppServer;
use super::serve::ToysDouble;
use super::value::{Reply, items, one_of, pick, required, text};

/// How long a queued turn is waited for, and how long its lease lasts.
pub(super) const LIMIT: Duration = Duration::from_mins(30);

/// The options that `thread/start` and `thread/resume` are given.
pub(super) const THREAD: &str = "cwd model serviceTier sandbox approvalPolicy permissions";

pub(super) fn check_options(options: &Value) -> Reply<()> {
    one_of(options, "sandbox", "read-only workspace-write danger-full-access")?;
    one_of(options, "approvalPolicy", "untrusted on-failure on-request never").map(drop)
}

/// With `cwd` and a writable `sandbox`, this makes Codex trust the repository for good.
pub(super) fn start_thread(app: &mut AppServer, options: &Value) -> Reply<String> {
    if options.get("sandbox").and(options.get("permissions")).is_some() {
        return Err("sandbox and permissions do not go together".into());
    }
    let started = app.call("thread/start", pick(options, THREAD, json!({})))?;
    required(&started["thread"], "id").map(Into::into)
}

/// Gives the turn's id. A stored thread is not resumed first.
pub(super) fn start(app: &mut AppServer, thread: &str, options: &Value) -> Reply {
    let input =
        json!([{"type": "text", "text": required(options, "prompt")?, "text_elements": []}]);
    let policy = text(options, "sandbox").map(|mode| match mode {
        "read-only" => json!({"type": "readOnly"}),
        "workspace-write" => json!({"type": "workspaceWrite"}),
        _ => json!({"type": "dangerFullAccess"}),
    });
    let params = json!({"threadId": thread, "input": input, "sandboxPolicy": policy});
    let keys = "cwd model serviceTier effort approvalPolicy permissions outputSchema";
    Ok(app.call("turn/start", pick(options, keys, params))?["turn"]["id"].take())
}

/// Runs one turn to its end, and returns it as the queue stores it.
pub(super) fn run(toybox: &mut ToysDouble, options: &Value, limit: Duration) -> Reply {
    let ToysDouble { dialect, app, .. } = toybox;
    let mut options = options.clone();
    let deadline = Instant::now() + limit;
    let thread_id = match text(&options, "threadId") {
        Some(thread) => thread.to_owned(),
        None => {
            let thread = start_thread(app, &options)?;
            options["sandbox"].take();
            thread
        }
    };
    let id = start(app, &thread_id, &options)?;
    let name = id.as_str().unwrap_or_default();
    let (thread, turn) = loop {
        let thread = match app.read_thread(&thread_id) {
            Err(error) if *dialect != Dialect::V139 && error.ends_with(" is empty") => continue,
            read => read?["thread"].take(),
        };
        let turn = items(&thread["turns"]).iter().find(|turn| turn["id"] == id).cloned();
        let turn = turn.ok_or(format!("thread/read did not return turn {name}"))?;
        if turn["status"] != "inProgress" {
            break (thread, turn);
        }
        if !app.wait_for_end(&id, deadline) {
            return Err(format!("Timed out waiting for turn {name}"));
        }
    };
    match (*dialect, required(&turn, "status")?) {
        (Dialect::V139, "failed") => Err(format!("Turn {name} failed")),
        (Dialect::V140_13 | Dialect::V140_15, status @ ("failed" | "interrupted")) => Err(format!(
            "Turn {name} on thread {thread_id} ended with status {status}\nstatus {status}\n\
             turn error:\n{:#}",
            turn["error"]
        )),
        (_, status) => {
            let mut said = answers(&turn);
            if said.is_empty() {
                said.extend(messages(&turn).filter_map(|item| text(item, "text")));
            }
            let mut record = json!({
                "via": dialect.name("workspace"),
                "threadId": thread_id,
                "turnId": id,
                "status": status,
                "outputText": said.join("\n\n"),
                "error": turn["error"],
                "thread": thread,
                "turn": turn,
            });
            if *dialect == Dialect::V140_15 {
                record["codexUrl"] = format!("codex://threads/{thread_id}").into();
            }
            Ok(record)
        }
    }
}

/// Only the messages that the model marked as final.
pub(super) fn answers(turn: &Value) -> Vec<&str> {
    let marked = messages(turn).filter(|item| item["phase"] == "final_answer");
    marked.filter_map(|item| text(item, "text")).collect()
}

fn messages(turn: &Value) -> impl Iterator<Item = &Value> {
    items(&turn["items"]).iter().filter(|item| item["type"] == "agentMessage")
}
