//! Parses a prompt as a script. The crate's documentation lists the directives.

use std::time::Duration;

use serde_json::{Value, json};

use super::refusal::ProviderRefusal;
use super::tools::ToolCall;

pub(super) enum ScriptStep {
    Say(ScriptedMessage),
    /// Ends the response. The script continues in the request that brings the tool's output.
    Call(ToolCall),
    Gate(String),
    Sleep(Duration),
    Fail {
        refusal: ProviderRefusal,
        times: usize,
    },
}

pub(super) enum ScriptedMessage {
    Text(String),
    Unphased(String),
    Partial(String),
    Output,
    Stream { count: usize, pause: Duration },
}

/// The steps for one host. They always end with an answer.
pub(super) fn parse(prompt: &str, host: &str) -> Vec<ScriptStep> {
    let mut steps = Vec::new();
    let mut prose = Vec::new();
    for line in prompt.split('\n') {
        let (only, rest) = line
            .strip_prefix('@')
            .and_then(|addressed| addressed.split_once(' '))
            .unwrap_or((host, line));
        match directive(rest, host) {
            Some(step) if only == host => steps.push(step),
            Some(_) => {}
            None => prose.push(line),
        }
    }
    let last = steps.iter().rfind(|step| matches!(step, ScriptStep::Say(_) | ScriptStep::Call(_)));
    if !matches!(last, Some(ScriptStep::Say(_))) {
        let prose = prose.join("\n");
        let answer = if prose.trim().is_empty() { "done".into() } else { format!("echo: {prose}") };
        steps.push(ScriptStep::Say(ScriptedMessage::Text(answer)));
    }
    steps
}

fn directive(line: &str, host: &str) -> Option<ScriptStep> {
    let (name, rest) = line.split_once(':')?;
    let rest = rest.trim().replace("{host}", host);
    let (first, second) = rest.split_once(' ').unwrap_or((&rest, ""));
    let second_or = |default| if second.is_empty() { Some(default) } else { second.parse().ok() };
    let millis = |count: usize| Duration::from_millis(count as u64);
    Some(match name {
        "say" => ScriptStep::Say(ScriptedMessage::Text(text(&rest))),
        "unphased" => ScriptStep::Say(ScriptedMessage::Unphased(text(&rest))),
        "partial" => ScriptStep::Say(ScriptedMessage::Partial(text(&rest))),
        "output" => ScriptStep::Say(ScriptedMessage::Output),
        "huge" => ScriptStep::Say(ScriptedMessage::Text("x".repeat(rest.parse().ok()?))),
        "stream" => ScriptStep::Say(ScriptedMessage::Stream {
            count: first.parse().ok()?,
            pause: millis(second_or(0)?),
        }),
        "run" => ScriptStep::Call(ToolCall::Command(command(&text(&rest)))),
        "escalate" => {
            let mut arguments = command(&text(&rest));
            arguments["sandbox_permissions"] = "require_escalated".into();
            arguments["justification"] = "the script asks for it".into();
            ScriptStep::Call(ToolCall::Command(arguments))
        }
        "write" => {
            let lines: String = text(second).lines().map(|line| format!("\n+{line}")).collect();
            patch(&format!("*** Add File: {first}{lines}"))
        }
        "patch" => patch(&text(&rest)),
        "ask" => {
            let options = ["Yes", "No"].map(|label| json!({"label": label, "description": label}));
            let question = json!({"id": "q", "header": "Question", "question": text(&rest), "options": options});
            direct("request_user_input", json!({"questions": [question]}))
        }
        "question" => {
            let questions: Vec<_> =
                text(&rest).lines().map(|line| json!({"title": line})).collect();
            direct("request_user_input_async", json!({"questions": questions}))
        }
        "alert" => direct("send_message_to_user_async", json!({"message": text(&rest)})),
        "spawn" => ScriptStep::Call(ToolCall::Spawn(text(&rest))),
        "javascript" => ScriptStep::Call(ToolCall::Script(text(&rest))),
        "call" => {
            ScriptStep::Call(ToolCall::Nested(first.to_owned(), serde_json::from_str(second).ok()?))
        }
        "gate" => ScriptStep::Gate(rest),
        "sleep" => ScriptStep::Sleep(millis(rest.parse().ok()?)),
        "fail" => ScriptStep::Fail {
            refusal: ProviderRefusal::named(first)?,
            times: second_or(usize::MAX)?,
        },
        _ => return None,
    })
}

/// A JSON string is decoded, which is how a line holds newlines and escapes.
fn text(argument: &str) -> String {
    serde_json::from_str(argument).unwrap_or_else(|_| argument.to_owned())
}

pub(super) fn command(script: &str) -> Value {
    json!({"cmd": script, "shell": "/bin/bash", "login": false, "yield_time_ms": 30_000})
}

fn patch(body: &str) -> ScriptStep {
    ScriptStep::Call(ToolCall::Patch(format!("*** Begin Patch\n{body}\n*** End Patch")))
}

fn direct(name: &'static str, arguments: Value) -> ScriptStep {
    ScriptStep::Call(ToolCall::Direct(name, arguments))
}
