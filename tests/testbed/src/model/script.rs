//! Reads a prompt as a script. The crate's front page lists the directives.

use std::time::Duration;

use serde_json::{Value, json};

pub(super) enum Step {
    Say(Speech),
    /// Ends the response. The script goes on in the request that brings the tool's output.
    Call(Value),
    Gate(String),
    Sleep(Duration),
    Fail {
        status: u16,
        times: usize,
    },
}

pub(super) enum Speech {
    Text(String),
    Unphased(String),
    Output,
    Stream { count: usize, pause: Duration },
}

/// The steps for one host. They always end with an answer.
pub(super) fn parse(prompt: &str, host: &str) -> Vec<Step> {
    let (mut steps, mut prose) = (Vec::new(), Vec::new());
    for line in prompt.split('\n') {
        let (only, rest) =
            line.strip_prefix('@').and_then(|it| it.split_once(' ')).unwrap_or((host, line));
        match directive(rest, host) {
            Some(step) if only == host => steps.push(step),
            Some(_) => {}
            None => prose.push(line),
        }
    }
    let last = steps.iter().rfind(|step| matches!(step, Step::Say(_) | Step::Call(_)));
    if !matches!(last, Some(Step::Say(_))) {
        let prose = prose.join("\n");
        let answer = if prose.trim().is_empty() { "done".into() } else { format!("echo: {prose}") };
        steps.push(Step::Say(Speech::Text(answer)));
    }
    steps
}

pub(super) fn call(name: &str, arguments: Value) -> Value {
    let mut item =
        json!({"type": "function_call", "name": name, "arguments": arguments.to_string()});
    if let Some((namespace, name)) = name.split_once('/') {
        item["namespace"] = namespace.into();
        item["name"] = name.into();
    }
    item
}

fn directive(line: &str, host: &str) -> Option<Step> {
    let (name, rest) = line.split_once(':')?;
    let rest = rest.trim().replace("{host}", host);
    let (first, second) = rest.split_once(' ').unwrap_or((&rest, ""));
    let second_or = |default| if second.is_empty() { Some(default) } else { second.parse().ok() };
    let millis = |count: usize| Duration::from_millis(count as u64);
    Some(match name {
        "say" => Step::Say(Speech::Text(text(&rest))),
        "unphased" => Step::Say(Speech::Unphased(text(&rest))),
        "output" => Step::Say(Speech::Output),
        "huge" => Step::Say(Speech::Text("x".repeat(rest.parse().ok()?))),
        "stream" => {
            Step::Say(Speech::Stream { count: first.parse().ok()?, pause: millis(second_or(0)?) })
        }
        "run" => Step::Call(call("exec_command", command(&text(&rest)))),
        "escalate" => {
            let mut arguments = command(&text(&rest));
            arguments["sandbox_permissions"] = "require_escalated".into();
            arguments["justification"] = "the script asks for it".into();
            Step::Call(call("exec_command", arguments))
        }
        "write" => {
            let lines: String = text(second).lines().map(|line| format!("\n+{line}")).collect();
            patch(&format!("*** Add File: {first}{lines}"))
        }
        "patch" => patch(&text(&rest)),
        "ask" => {
            let options = ["Yes", "No"].map(|label| json!({"label": label, "description": label}));
            let question = json!({"id": "q", "header": "Question", "question": text(&rest), "options": options});
            Step::Call(call("request_user_input", json!({"questions": [question]})))
        }
        "call" => Step::Call(call(first, serde_json::from_str(second).ok()?)),
        "gate" => Step::Gate(rest),
        "sleep" => Step::Sleep(millis(rest.parse().ok()?)),
        "fail" => Step::Fail { status: first.parse().ok()?, times: second_or(usize::MAX)? },
        _ => return None,
    })
}

/// A JSON string is decoded, which is how a line holds newlines and escapes.
fn text(argument: &str) -> String {
    serde_json::from_str(argument).unwrap_or_else(|_| argument.to_owned())
}

fn command(script: &str) -> Value {
    json!({"cmd": script, "shell": "/bin/bash", "login": false, "yield_time_ms": 30_000})
}

/// Codex takes this command for its own patch tool, and reports a `fileChange`.
fn patch(body: &str) -> Step {
    let script = format!("apply_patch <<'EOF'\n*** Begin Patch\n{body}\n*** End Patch\nEOF");
    Step::Call(call("exec_command", command(&script)))
}
