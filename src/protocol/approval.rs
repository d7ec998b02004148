//! Approvals and their answers. An approval is anything that Codex waits for a person to answer
//! during a turn, so a question is one too.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Fault, FaultCode, compile_schema, hint};

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Approval {
    /// The approval number, which counts from 0 within the turn.
    #[serde(rename = "id")]
    pub number: u64,
    pub kind: ApprovalKind,
    /// The command, the files, the permissions or the question.
    pub subject: String,
    pub reason: Option<String>,
    /// For a question that is an MCP server's form: the JSON Schema that the answer must fit.
    pub form: Option<Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ApprovalKind {
    Command,
    Edit,
    Permissions,
    Question,
    /// A tool of an MCP server wants consent. A kind from a later release is treated as this one.
    #[serde(other)]
    Tool,
}

impl Approval {
    pub fn new(kind: ApprovalKind, subject: String) -> Self {
        Self { number: 0, kind, subject, reason: None, form: None }
    }

    /// A question that lists the form's fields. `None` for a form with no fields, which only wants consent.
    pub fn form(message: &str, schema: &Value) -> Option<Self> {
        let fields = schema["properties"].as_object().filter(|fields| !fields.is_empty())?;
        let is_required = |name: &str| {
            schema["required"].as_array().is_some_and(|names| names.contains(&json!(name)))
        };
        let mut lines = vec![message.to_owned()];
        for (name, field) in fields {
            lines.push(describe_field(name, field, is_required(name)));
        }
        if fields.len() > 1 {
            lines.push("Answer with a JSON object of these fields.".to_owned());
        }
        let question = Self::new(ApprovalKind::Question, lines.join("\n"));
        Some(Self { form: Some(schema.clone()), ..question })
    }

    /// Fails unless the answer suits the approval: text for a question, which must fit its form if it
    /// has one, and `Approve` for anything else. `Deny` suits all.
    pub fn check(&self, answer: &ApprovalAnswer) -> Result<(), Fault> {
        match (answer, self.kind == ApprovalKind::Question) {
            (ApprovalAnswer::Text(words), true) if self.form.is_some() => {
                self.fill_in(words).map(drop)
            }
            (ApprovalAnswer::Deny, _)
            | (ApprovalAnswer::Approve, false)
            | (ApprovalAnswer::Text(_), true) => Ok(()),
            _ => Err(Fault::new(FaultCode::BadRequest, format!("that is no answer; {self}"))
                .hint("`job reply` answers a question; `job approve` and `job deny`, the rest")),
        }
    }

    /// Parses `words` as the form's content: a JSON object, or the value of the form's only field.
    pub fn fill_in(&self, words: &str) -> Result<Value, Fault> {
        let schema = self.form.as_ref().unwrap_or(&Value::Null);
        let misfit = |why: String| {
            Fault::new(FaultCode::BadRequest, format!("the answer does not fit the form: {why}"))
                .hint(hint!["answer again, or decline it with ", JobDeny])
        };
        let parsed = serde_json::from_str::<Value>(words);
        let fields = schema["properties"].as_object().filter(|fields| fields.len() == 1);
        let only_field = fields.and_then(|fields| fields.iter().next());
        let content = match (parsed, only_field) {
            (Ok(object @ Value::Object(_)), _) => object,
            (Ok(value), Some((name, field))) if field["type"] != "string" => json!({name: value}),
            (_, Some((name, _))) => json!({name: words}),
            (_, None) => {
                let why = r#"it is not a JSON object, such as {"name": "value"}"#;
                return Err(misfit(why.to_owned()));
            }
        };
        let validate = compile_schema(schema).map_err(misfit)?;
        validate(&content).map_err(misfit)?;
        Ok(content)
    }
}

/// Returns a line such as `env (one of "dev", "prod", required): Where to deploy`.
fn describe_field(name: &str, field: &Value, is_required: bool) -> String {
    let in_enum = field["enum"].as_array().into_iter().flatten();
    let in_one_of = field["oneOf"].as_array().into_iter().flatten().map(|choice| &choice["const"]);
    let choices: Vec<_> = in_enum.chain(in_one_of).map(Value::to_string).collect();
    let kind = match choices.is_empty() {
        true => field["type"].as_str().unwrap_or("any value").to_owned(),
        false => format!("one of {}", choices.join(", ")),
    };
    let about = field["description"].as_str().or(field["title"].as_str());
    let about = about.map(|about| format!(": {about}")).unwrap_or_default();
    format!("  {name} ({kind}{}){about}", if is_required { ", required" } else { "" })
}

impl std::fmt::Display for Approval {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let action = match self.kind {
            ApprovalKind::Command => "wants to run",
            ApprovalKind::Edit => "wants to edit",
            ApprovalKind::Permissions => "wants permissions",
            ApprovalKind::Tool => "wants to use a tool",
            ApprovalKind::Question => "asks",
        };
        write!(f, "Codex {action}: {}", self.subject)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ApprovalAnswer {
    Approve,
    Deny,
    Text(String),
}

/// What a turn does with an approval.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ApprovalHandling {
    /// Nobody can answer: decline, and end `blocked`.
    #[default]
    Decline,
    /// Wait in `needs_input` for an answer.
    Hold,
}
