//! A tool call as either kind of model makes it. Codex's default model calls most tools from JavaScript,
//! through its one `exec` tool. Older models, and those that Codex does not know, call each directly.

use serde_json::{Value, json};

pub(super) enum ToolCall {
    /// The arguments of `exec_command`.
    Command(Value),
    Patch(String),
    /// Starts a sub-agent with this prompt.
    Spawn(String),
    /// `[NAMESPACE/]TOOL`, which the default model reaches through JavaScript.
    Nested(String, Value),
    /// A tool that every model calls directly.
    Direct(&'static str, Value),
    /// JavaScript, as it is.
    Script(String),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum ToolStyle {
    Direct,
    FromJavaScript,
}

impl ToolStyle {
    /// The kind of model that Codex has written this request for.
    pub fn of(request: &Value) -> Self {
        let tools = request["tools"].as_array().map_or(&[][..], Vec::as_slice);
        match tools.iter().any(|tool| tool["name"] == "exec_command") {
            true => Self::Direct,
            false => Self::FromJavaScript,
        }
    }
}

impl ToolCall {
    /// The output item that makes the call, without its id.
    pub fn item(self, tool_style: ToolStyle) -> Value {
        match (self, tool_style) {
            (Self::Command(arguments), ToolStyle::Direct) => function("exec_command", &arguments),
            (Self::Command(arguments), ToolStyle::FromJavaScript) => script(&format!(
                "let reply = await tools.exec_command({arguments}), output = reply.output;
                 while (reply.session_id !== undefined) {{
                   reply = await tools.write_stdin({{session_id: reply.session_id, yield_time_ms: 300000}});
                   output += reply.output;
                 }}
                 text(output)"
            )),
            // Codex takes this command for its own patch tool, and reports a `fileChange`.
            (Self::Patch(patch), ToolStyle::Direct) => {
                function("exec_command", &super::script::command(&format!("apply_patch <<'EOF'\n{patch}\nEOF")))
            }
            (Self::Patch(patch), ToolStyle::FromJavaScript) => script(&format!("text(await tools.apply_patch({}))", json!(patch))),
            (Self::Spawn(prompt), ToolStyle::Direct) => function("multi_agent_v1/spawn_agent", &json!({"message": prompt})),
            (Self::Spawn(prompt), ToolStyle::FromJavaScript) => {
                function("collaboration/spawn_agent", &json!({"task_name": "helper", "message": prompt}))
            }
            (Self::Nested(name, arguments), ToolStyle::Direct) => function(&name, &arguments),
            (Self::Nested(name, arguments), ToolStyle::FromJavaScript) => script(&format!(
                "const reply = await tools.{}({arguments});
                 text(reply.structuredContent ?? reply.content?.[0].text ?? reply)",
                name.replace('/', "__")
            )),
            (Self::Direct(name, arguments), _) => function(name, &arguments),
            (Self::Script(source), _) => script(&source),
        }
    }

    /// The call that goes on waiting, if the head of a tool's output says that it is still running.
    pub fn awaiting(head: &str) -> Option<Self> {
        let after = |lead: &str| head.lines().find_map(|line| line.strip_prefix(lead));
        if let Some(session) = after("Process running with session ID ") {
            let arguments =
                json!({"session_id": session.parse::<u64>().ok()?, "yield_time_ms": 300_000});
            return Some(Self::Direct("write_stdin", arguments));
        }
        let cell = after("Script running with cell ID ")?;
        Some(Self::Direct("wait", json!({"cell_id": cell, "yield_time_ms": 300_000})))
    }
}

fn function(name: &str, arguments: &Value) -> Value {
    let mut item =
        json!({"type": "function_call", "name": name, "arguments": arguments.to_string()});
    if let Some((namespace, name)) = name.split_once('/') {
        item["namespace"] = namespace.into();
        item["name"] = name.into();
    }
    item
}

/// Without the long yield time, Codex would ask for another response after ten seconds, which would
/// change the token counts that tests expect.
fn script(source: &str) -> Value {
    let input = format!("// @exec: {{\"yield_time_ms\": 300000}}\n{source}");
    json!({"type": "custom_tool_call", "name": "exec", "input": input})
}
