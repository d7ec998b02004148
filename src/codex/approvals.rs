//! Translates Codex's JSON-RPC requests into approvals, and answers into responses. No I/O.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::messages::{BlockingQuestion, ReviewedAction, ServerRequest};
use crate::protocol::{Approval, ApprovalAnswer, ApprovalKind};
use crate::text::quote_all;

pub struct CodexApproval {
    /// What a person is shown. It names everything that approving would grant.
    pub approval: Approval,
    /// Whether we can relay a person's answer. If not, the approval can only be declined.
    pub(super) is_answerable: bool,
    pub(super) rpc_id: Value,
    original: ServerRequest,
}

impl CodexApproval {
    /// `patches` has the files of each unfinished patch, by thread and item.
    pub(super) fn new(
        number: u64,
        rpc_id: Value,
        original: ServerRequest,
        patches: &HashMap<(String, String), Vec<String>>,
    ) -> Self {
        let mut is_answerable = true;
        let (approval, reason) = match &original {
            ServerRequest::Command {
                command,
                cwd,
                reason,
                network_approval_context,
                additional_permissions,
            } => {
                let subject = [
                    command.clone().unwrap_or_else(|| "a command".to_owned()),
                    in_brackets("in", cwd),
                    in_brackets("reaching", network_approval_context),
                    in_brackets("with", additional_permissions),
                ];
                (Approval::new(ApprovalKind::Command, subject.concat()), reason.clone())
            }
            ServerRequest::Edit { thread_id, item_id, reason, grant_root } => {
                let files = patches.get(&(thread_id.clone(), item_id.clone()));
                let files = files.filter(|files| !files.is_empty()).map(|files| files.join(", "));
                let subject = files.unwrap_or_else(|| "files that it has not named".to_owned())
                    + &in_brackets("and all under", grant_root);
                (Approval::new(ApprovalKind::Edit, subject), reason.clone())
            }
            ServerRequest::Permissions { permissions, cwd, reason } => {
                let subject = format!("{permissions}{}", in_brackets("in", cwd));
                (Approval::new(ApprovalKind::Permissions, subject), reason.clone())
            }
            ServerRequest::Questions { questions } => {
                let lines: Vec<_> = questions.iter().map(describe_question).collect();
                (Approval::new(ApprovalKind::Question, lines.join("\n")), None)
            }
            ServerRequest::Elicitation {
                server_name,
                mode,
                message,
                requested_schema,
                url,
                meta,
            } => {
                is_answerable = ["form", "url"].contains(&mode.as_str());
                let subject = format!("{server_name}: {}", message.as_deref().unwrap_or(mode));
                let arguments = meta.as_ref().and_then(|meta| meta.get("tool_params"));
                let form = requested_schema.as_ref().filter(|_| arguments.is_none());
                let consent = || {
                    let details = in_brackets("at", url) + &in_brackets("with", &arguments);
                    Approval::new(ApprovalKind::Tool, format!("{subject}{details}"))
                };
                let question = form.and_then(|schema| Approval::form(&subject, schema));
                (question.unwrap_or_else(consent), None)
            }
        };
        Self { approval: Approval { number, reason, ..approval }, is_answerable, rpc_id, original }
    }

    /// An approval is granted once, never for the whole session.
    pub(super) fn response(&self, answer: &ApprovalAnswer) -> Value {
        let is_approved = *answer == ApprovalAnswer::Approve;
        match (&self.original, answer) {
            (ServerRequest::Command { .. } | ServerRequest::Edit { .. }, _) => {
                json!({"decision": if is_approved { "accept" } else { "decline" }})
            }
            (ServerRequest::Permissions { permissions, .. }, ApprovalAnswer::Approve) => {
                json!({"permissions": permissions, "scope": "turn"})
            }
            (ServerRequest::Permissions { .. }, _) => json!({"permissions": {}}),
            (ServerRequest::Questions { questions }, ApprovalAnswer::Text(words)) => {
                let answer = json!({"answers": [words]});
                let answers = questions.iter().map(|asked| (asked.id.clone(), answer.clone()));
                json!({"answers": Map::from_iter(answers)})
            }
            (ServerRequest::Questions { .. }, _) => json!({"answers": {}}),
            (ServerRequest::Elicitation { .. }, answer) => {
                let content = match answer {
                    ApprovalAnswer::Approve => Some(json!({})),
                    ApprovalAnswer::Text(words) => self.approval.fill_in(words).ok(),
                    ApprovalAnswer::Deny => None,
                };
                json!({"action": if content.is_some() { "accept" } else { "decline" }, "content": content})
            }
        }
    }
}

/// What Codex's automatic reviewer was asked to allow.
pub(super) fn describe_action(action: ReviewedAction) -> Approval {
    use ApprovalKind::{Command, Edit, Permissions, Tool};
    let (kind, subject) = match action {
        ReviewedAction::Command { command: line, cwd }
        | ReviewedAction::WriteStdin { stdin: line, cwd } => {
            (Command, format!("{line} (in {cwd})"))
        }
        ReviewedAction::Execve { argv, cwd } => {
            (Command, format!("{} (in {cwd})", quote_all(argv)))
        }
        ReviewedAction::ApplyPatch { files } => (Edit, files.join(", ")),
        ReviewedAction::NetworkAccess { target } => (Permissions, format!("to reach {target}")),
        ReviewedAction::McpToolCall { server, tool_name } => {
            (Tool, format!("{server}: {tool_name}"))
        }
        ReviewedAction::RequestPermissions { permissions } => {
            (Permissions, permissions.to_string())
        }
        ReviewedAction::Unknown => (Permissions, "for an action of an unknown kind".to_owned()),
    };
    Approval::new(kind, subject)
}

fn in_brackets(label: &str, detail: &Option<impl std::fmt::Display>) -> String {
    detail.as_ref().map(|detail| format!(" ({label} {detail})")).unwrap_or_default()
}

fn describe_question(question: &BlockingQuestion) -> String {
    let labels: Vec<_> =
        question.options.iter().flatten().map(|option| option.label.as_str()).collect();
    match labels.is_empty() {
        true => question.question.clone(),
        false => format!("{} [{}]", question.question, labels.join(" / ")),
    }
}
