//! What Codex's notifications add up to. No I/O.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::Value;

use crate::protocol::{Code, Fault, TurnEvent, TurnResult, Usage};
use crate::text::{head, mask_secrets};

/// How much of a command or a message goes into an event or an error.
const QUOTE_LIMIT: usize = 2000;

#[derive(Default)]
pub(super) struct Transcript {
    /// The `turn` of `turn/completed`.
    pub end: Option<Value>,
    /// The thread's tokens before this turn.
    baseline: Option<Usage>,
    /// The files of each edit under way, which a request for approval names only by its item.
    editing: HashMap<String, Vec<String>>,
    commands: Tally,
    edits: Tally,
    streamed: bool,
    /// Whether the turn may have started processes.
    pub ran_tools: bool,
    /// Whether git saw this turn change anything, if git was asked.
    pub changed_files: Option<bool>,
    last_error: Option<String>,
}

#[derive(Default)]
struct Tally {
    ended: usize,
    failed: usize,
    cause: String,
}

impl Transcript {
    pub fn take(
        &mut self,
        method: &str,
        mut params: Value,
        result: &mut TurnResult,
    ) -> Vec<TurnEvent> {
        if params["threadId"].as_str() != result.thread_id.as_deref() {
            return Vec::new();
        }
        let turn = params["turnId"].as_str().or(params["turn"]["id"].as_str());
        if method == "turn/started" && result.turn_id.is_none() {
            result.turn_id = turn.map(str::to_owned);
        }
        let ours = turn.is_some() && turn == result.turn_id.as_deref();
        let event = match method {
            "thread/tokenUsage/updated" => {
                let usage =
                    |key| Usage::deserialize(&params["tokenUsage"][key]).unwrap_or_default();
                let (total, last) = (usage("total"), usage("last"));
                if ours {
                    // The model is asked a second time only with a tool's output.
                    self.ran_tools |= result.usage.is_some();
                    result.usage =
                        Some(total.minus(*self.baseline.get_or_insert(total.minus(last))));
                } else {
                    self.baseline = Some(total);
                }
                None
            }
            _ if !ours => None,
            "item/agentMessage/delta" => {
                self.streamed = true;
                Some(TurnEvent::Delta { text: text(&params["delta"]).to_owned() })
            }
            "item/started" => self.started(&params["item"]),
            "item/completed" => return self.completed(&params["item"], result),
            "error" => {
                let message = describe(&params["error"]);
                self.last_error = Some(message.clone());
                (params["willRetry"] == true).then_some(TurnEvent::Retrying { message })
            }
            "turn/completed" => {
                self.end = params.get_mut("turn").map(Value::take);
                None
            }
            _ => None,
        };
        event.into_iter().collect()
    }

    /// Takes a turn as `thread/read` gives it.
    pub fn replay(&mut self, turn: &Value, result: &mut TurnResult) {
        for item in turn["items"].as_array().into_iter().flatten() {
            self.completed(item, result);
        }
        self.end = Some(turn.clone());
    }

    pub fn files_of(&self, item: &str) -> &[String] {
        self.editing.get(item).map_or(&[], Vec::as_slice)
    }

    /// Why a turn that is still going may be getting nowhere.
    pub fn last_error(&self) -> &str {
        self.last_error.as_deref().unwrap_or_default()
    }

    /// Whether Codex's part went well, once it has ended.
    pub fn verdict(&self) -> Result<(), Fault> {
        let end = self.end.as_ref().unwrap_or(&Value::Null);
        match text(&end["status"]) {
            "completed" if self.commands.all_failed() => {
                Err(Fault::new(Code::SandboxFailed, "no command ran: the sandbox did not start")
                    .quoting(&self.commands.cause)
                    .hint("`codex-fleet preflight` on these hosts names the cure"))
            }
            "completed" => Ok(()),
            "failed" => Err(failure(&end["error"])),
            other => {
                Err(Fault::new(Code::TurnFailed, format!("Codex ended the turn as {other:?}")))
            }
        }
    }

    /// Why every edit failed, if there were some, all did, and no command has done their work.
    pub fn failed_edits(&self) -> Option<&str> {
        let may_have_changed = self.changed_files.unwrap_or(self.commands.ended > 0);
        (self.edits.all_failed() && !may_have_changed).then_some(&self.edits.cause)
    }

    /// Counts an edit and a command that failed without a notification.
    pub fn add_failures(&mut self, edit: Option<&str>, command: Option<&str>) {
        edit.inspect(|cause| self.edits.count(Some(cause)));
        command.inspect(|cause| self.commands.count(Some(cause)));
    }

    fn started(&mut self, item: &Value) -> Option<TurnEvent> {
        let kind = text(&item["type"]);
        self.ran_tools |= !matches!(kind, "userMessage" | "agentMessage" | "reasoning" | "plan");
        Some(match kind {
            "commandExecution" => TurnEvent::Command { command: quoted(text(&item["command"])) },
            "fileChange" => {
                let changes = item["changes"].as_array().into_iter().flatten();
                let paths: Vec<_> =
                    changes.map(|change| text(&change["path"]).to_owned()).collect();
                self.editing.insert(text(&item["id"]).to_owned(), paths.clone());
                TurnEvent::Edit { paths }
            }
            "mcpToolCall" | "dynamicToolCall" => {
                TurnEvent::Tool { name: quoted(text(&item["tool"])) }
            }
            "webSearch" => TurnEvent::Tool { name: "web search".to_owned() },
            _ => return None,
        })
    }

    fn completed(&mut self, item: &Value, result: &mut TurnResult) -> Vec<TurnEvent> {
        match text(&item["type"]) {
            "agentMessage" => {
                let message = text(&item["text"]).to_owned();
                let unseen = !std::mem::take(&mut self.streamed);
                let whole = unseen.then(|| TurnEvent::Delta { text: message.clone() });
                result.final_message = Some(message);
                return whole.into_iter().chain([TurnEvent::MessageEnd]).collect();
            }
            "commandExecution" => {
                let output = text(&item["aggregatedOutput"]).trim_start();
                let signs = ["bwrap: ", "sandbox-exec: ", "error running landlock"];
                let broken = item["exitCode"] != 0 && signs.iter().any(|it| output.starts_with(it));
                self.commands.count(broken.then_some(output));
            }
            "fileChange" => {
                self.editing.remove(text(&item["id"]));
                self.edits.count((item["status"] == "failed").then_some(""));
            }
            _ => {}
        }
        Vec::new()
    }
}

impl Tally {
    fn count(&mut self, failure: Option<&str>) {
        self.ended += 1;
        if let Some(cause) = failure {
            self.failed += 1;
            self.cause = quoted(cause);
        }
    }

    fn all_failed(&self) -> bool {
        self.ended > 0 && self.failed == self.ended
    }
}

fn failure(error: &Value) -> Fault {
    // A name, or an object whose one key is the name.
    let info = &error["codexErrorInfo"];
    let detail = info.as_object().and_then(|object| object.iter().next());
    let name = detail.map_or(text(info), |(name, _)| name);
    let status = detail.and_then(|(_, detail)| detail["httpStatusCode"].as_u64());
    let message = describe(error);
    let says = |words: &str| message.contains(words);
    if status == Some(429) || name.ends_with("LimitExceeded") || says("429 Too Many Requests") {
        Fault::new(Code::RateLimited, message)
    } else if status == Some(401)
        || name == "unauthorized"
        || says("401 Unauthorized")
        || says("Missing environment variable")
    {
        Fault::new(Code::LoginRequired, message)
            .hint("`codex-fleet preflight` on these hosts says which login or key is wanted")
    } else {
        Fault::new(Code::TurnFailed, message)
    }
}

fn describe(error: &Value) -> String {
    let parts = [text(&error["message"]), text(&error["additionalDetails"])];
    quoted(parts.join(": ").trim_end_matches(": "))
}

fn quoted(words: &str) -> String {
    head(&mask_secrets(head(words, 4 * QUOTE_LIMIT)), QUOTE_LIMIT).to_owned()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn play(notifications: &[(&str, Value)]) -> (Transcript, TurnResult) {
        let mut transcript = Transcript::default();
        let mut result = TurnResult { thread_id: Some("t".into()), ..TurnResult::default() };
        for (method, params) in notifications {
            transcript.take(method, params.clone(), &mut result);
        }
        (transcript, result)
    }

    fn usage(turn: &str, total: u64, last: u64) -> (&'static str, Value) {
        let tokens = json!({"total": {"totalTokens": total}, "last": {"totalTokens": last}});
        (
            "thread/tokenUsage/updated",
            json!({"threadId": "t", "turnId": turn, "tokenUsage": tokens}),
        )
    }

    fn started() -> (&'static str, Value) {
        ("turn/started", json!({"threadId": "t", "turn": {"id": "new"}}))
    }

    #[test]
    fn a_resumed_turn_counts_only_its_own_tokens() {
        let replayed =
            [usage("old", 500, 100), started(), usage("new", 500, 100), usage("new", 530, 30)];
        assert_eq!(play(&replayed).1.usage.unwrap().total_tokens, 30);
        let unannounced = [started(), usage("new", 520, 20), usage("new", 530, 10)];
        assert_eq!(play(&unannounced).1.usage.unwrap().total_tokens, 30);
    }

    #[test]
    fn another_thread_is_not_ours() {
        let item = json!({"type": "agentMessage", "text": "a subagent's"});
        let (transcript, result) = play(&[
            started(),
            ("item/completed", json!({"threadId": "sub", "turnId": "new", "item": item})),
            ("turn/completed", json!({"threadId": "sub", "turn": {"id": "new"}})),
        ]);
        assert_eq!((transcript.end, result.final_message), (None, None));
    }

    #[test]
    fn an_error_is_classed_by_either_form_of_its_info() {
        for (info, code) in [
            (json!("usageLimitExceeded"), Code::RateLimited),
            (json!({"responseTooManyFailedAttempts": {"httpStatusCode": 429}}), Code::RateLimited),
            (json!("unauthorized"), Code::LoginRequired),
            (json!({"httpConnectionFailed": {"httpStatusCode": 500}}), Code::TurnFailed),
            (json!(null), Code::TurnFailed),
        ] {
            assert_eq!(failure(&json!({"message": "no", "codexErrorInfo": info})).code, code);
        }
    }
}
