//! Codex's requests in our words, and our answers in its own. No I/O.

use serde_json::{Map, Value, json};

use super::transcript::Transcript;
use crate::protocol::{Answer, Request, RequestKind};

/// A request that waits for an answer.
pub(super) struct Ask {
    pub request: Request,
    /// Codex's id for it.
    pub rpc_id: Value,
    params: Value,
}

impl Ask {
    /// `None` for a request that is not for a person.
    pub fn new(
        id: u64,
        rpc_id: Value,
        method: &str,
        params: Value,
        seen: &Transcript,
    ) -> Option<Self> {
        let text = |key: &str| params[key].as_str();
        // All that a yes would grant is shown.
        let also = |label: &str, key: &str| match &params[key] {
            Value::Null => String::new(),
            more => format!(" ({label} {more})"),
        };
        let (kind, subject) = match method {
            "item/commandExecution/requestApproval" => {
                let command = text("command").unwrap_or("a command").to_owned();
                let network = also("reaching", "networkApprovalContext");
                (RequestKind::Command, command + &network + &also("with", "additionalPermissions"))
            }
            "item/fileChange/requestApproval" => {
                let files = seen.files_of(text("itemId").unwrap_or_default()).join(", ");
                (RequestKind::Edit, files + &also("and all under", "grantRoot"))
            }
            "item/permissions/requestApproval" => {
                (RequestKind::Permissions, params["permissions"].to_string())
            }
            "mcpServer/elicitation/request" => {
                let [server, message] =
                    ["serverName", "message"].map(|key| text(key).unwrap_or("?"));
                (RequestKind::Tool, format!("{server}: {message}"))
            }
            "item/tool/requestUserInput" => (
                RequestKind::Question,
                list(&params["questions"]).map(question).collect::<Vec<_>>().join("\n"),
            ),
            _ => return None,
        };
        let request = Request { id, kind, subject, reason: text("reason").map(str::to_owned) };
        Some(Self { request, rpc_id, params })
    }

    /// A yes is for this once, never for the session.
    pub fn response(&self, answer: &Answer) -> Value {
        let approved = *answer == Answer::Approve;
        let verdict = if approved { "accept" } else { "decline" };
        match self.request.kind {
            RequestKind::Command | RequestKind::Edit => json!({"decision": verdict}),
            RequestKind::Tool => json!({"action": verdict, "content": approved.then(Map::new)}),
            RequestKind::Permissions if approved => {
                json!({"permissions": self.params["permissions"], "scope": "turn"})
            }
            RequestKind::Permissions => json!({"permissions": {}}),
            RequestKind::Question => {
                let words = if let Answer::Text(words) = answer { Some(words) } else { None };
                let answers = list(&self.params["questions"]).filter_map(|question| {
                    Some((question["id"].as_str()?.to_owned(), json!({"answers": [words?]})))
                });
                json!({"answers": answers.collect::<Map<_, _>>()})
            }
        }
    }
}

fn question(question: &Value) -> String {
    let words = question["question"].as_str().unwrap_or_default();
    let labels: Vec<_> = list(&question["options"]).filter_map(|it| it["label"].as_str()).collect();
    if labels.is_empty() { words.to_owned() } else { format!("{words} [{}]", labels.join(" / ")) }
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}
