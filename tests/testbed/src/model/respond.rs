//! Answers one request of the Responses API by playing the next part of the prompt's script.

use std::convert::Infallible;

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use futures::{SinkExt, StreamExt, channel::mpsc};
use serde_json::{Value, json};

use super::refusal::ProviderRefusal;
use super::script::{self, ScriptStep, ScriptedMessage};
use super::tools::{ToolCall, ToolStyle};
use super::{SharedState, Tokens, Turn};

pub(super) async fn respond(
    State(shared): State<SharedState>,
    Path(host): Path<String>,
    headers: HeaderMap,
    Json(body): Json<Value>,
) -> Response {
    let input = body["input"].as_array().map_or(&[][..], Vec::as_slice);
    let Some(position) = input.iter().rposition(is_prompt) else {
        return ProviderRefusal::status(400).into_response();
    };
    let ids = headers.get("x-codex-turn-metadata").map(|value| value.as_bytes());
    let ids: Value = serde_json::from_slice(ids.unwrap_or_default()).unwrap_or_default();
    let turn = Turn {
        host,
        prompt: prompt_of(&input[position], &headers),
        thread_id: text(&ids["thread_id"]),
        turn_id: text(&ids["turn_id"]),
        model: text(&body["model"]),
        effort: body["reasoning"]["effort"].as_str().map(Into::into),
        schema: body.pointer("/text/format/schema").cloned(),
        images: (input[position]["content"].as_array().into_iter().flatten())
            .filter(|part| part["type"] == "input_image")
            .count(),
    };
    let mut id = 0;
    let mut steps = Vec::new();
    shared.send_modify(|state| {
        state.requests += 1;
        id = state.requests;
        // A prompt sent again into a live turn has that turn's id, and a later position.
        if state.seen.insert((turn.turn_id.clone(), position)) {
            state.turns.push(turn.clone());
        }
        steps = script::parse(state.scripts.get(&turn.prompt).unwrap_or(&turn.prompt), &turn.host);
    });

    let (sender, mut receiver) = mpsc::channel(16);
    let mut player =
        ScriptPlayer { shared, turn, id, sender, begun: false, tool_style: ToolStyle::of(&body) };
    let progress = ScriptProgress::of(&input[position..]);
    let mut playing = Box::pin(async move { player.play(steps, progress).await });
    // The HTTP status is not known until the script produces its first event. The request owns the
    // future, so a client that disconnects stops counting as waiting at its gate.
    let first = tokio::select! {
        biased;
        result = &mut playing => match result {
            Err(refusal) => return refusal.into_response(),
            Ok(()) => {
                drop(playing);
                return events(receiver);
            }
        },
        first = receiver.next() => first,
    };
    let driver = futures::stream::once(playing).filter_map(async |_| None);
    events(futures::stream::iter(first).chain(futures::stream::select(receiver, driver)))
}

/// How far the script has got, read from the tool calls since the prompt.
#[derive(Default)]
struct ScriptProgress {
    /// The step that last called a tool.
    step: Option<usize>,
    output: String,
    /// The call that waits for that step's tool, if it is still running.
    waiting: Option<ToolCall>,
}

impl ScriptProgress {
    fn of(items: &[Value]) -> Self {
        let mut progress = Self::default();
        for item in items.iter().filter(|item| text(&item["type"]).ends_with("_call_output")) {
            let step =
                text(&item["call_id"]).rsplit('_').next().and_then(|digits| digits.parse().ok());
            if step != progress.step {
                progress = Self { step, ..Self::default() };
            }
            let whole = text(&item["output"]);
            let (head, output) = whole.split_once("\nOutput:\n").unwrap_or(("", &whole));
            progress.output += output;
            progress.waiting = ToolCall::awaiting(head);
        }
        progress
    }
}

struct ScriptPlayer {
    shared: SharedState,
    turn: Turn,
    id: usize,
    sender: mpsc::Sender<String>,
    begun: bool,
    tool_style: ToolStyle,
}

impl ScriptPlayer {
    /// Fails with a refusal only if nothing has been sent.
    async fn play(
        &mut self,
        steps: Vec<ScriptStep>,
        progress: ScriptProgress,
    ) -> Result<(), ProviderRefusal> {
        if let (Some(index), Some(wait)) = (progress.step, progress.waiting) {
            self.call(index, wait).await;
            self.complete().await;
            return Ok(());
        }
        let answer = steps.iter().rposition(|step| matches!(step, ScriptStep::Say(_)));
        let next = progress.step.map_or(0, |index| index + 1);
        for (index, step) in steps.into_iter().enumerate().skip(next) {
            match step {
                ScriptStep::Say(message) => {
                    let phase = if Some(index) == answer { "final_answer" } else { "commentary" };
                    self.say(index, message, phase, &progress.output).await;
                }
                ScriptStep::Call(item) => {
                    self.call(index, item).await;
                    break;
                }
                ScriptStep::Gate(name) => super::hold(&self.shared, name).await,
                ScriptStep::Sleep(time) => tokio::time::sleep(time).await,
                ScriptStep::Fail { times, .. } if self.visits(index) > times => {}
                ScriptStep::Fail { refusal, .. } if !self.begun => return Err(refusal),
                ScriptStep::Fail { refusal, .. } => {
                    self.send("response.failed", json!({"response": {"error": refusal.error}}))
                        .await;
                    return Ok(());
                }
            }
        }
        self.complete().await;
        Ok(())
    }

    async fn say(&mut self, index: usize, message: ScriptedMessage, phase: &str, output: &str) {
        let (deltas, pause, phase) = match message {
            ScriptedMessage::Text(text) => (vec![text], None, Some(phase)),
            ScriptedMessage::Unphased(text) => (vec![text], None, None),
            ScriptedMessage::Partial(text) => (vec![text], None, Some("partial_answer")),
            ScriptedMessage::Output => (vec![output.trim_end().to_owned()], None, Some(phase)),
            ScriptedMessage::Stream { count, pause } => {
                let deltas = (1..=count).map(|number| format!("{number} ")).collect();
                (deltas, Some(pause).filter(|pause| !pause.is_zero()), Some(phase))
            }
        };
        let id = format!("msg_{}_{index}", self.id);
        let item = |text: &str| {
            let content = json!([{"type": "output_text", "text": text}]);
            json!({"item": {"type": "message", "role": "assistant", "id": id, "phase": phase, "content": content}})
        };
        self.send("response.output_item.added", item("")).await;
        for delta in &deltas {
            self.send("response.output_text.delta", json!({"delta": delta})).await;
            if let Some(pause) = pause {
                tokio::time::sleep(pause).await;
            }
        }
        self.send("response.output_item.done", item(&deltas.concat())).await;
    }

    async fn call(&mut self, index: usize, call: ToolCall) {
        let mut item = call.item(self.tool_style);
        item["call_id"] = format!("call_{}_{index}", self.id).into();
        self.send("response.output_item.done", json!({"item": item})).await;
    }

    async fn complete(&mut self) {
        let key = (self.turn.host.clone(), self.turn.model.clone());
        self.shared.send_modify(|state| *state.responses.entry(key).or_default() += 1);
        let tokens = Tokens::of_responses(1);
        let usage = json!({
            "input_tokens": tokens.input,
            "input_tokens_details": {"cached_tokens": tokens.cached},
            "output_tokens": tokens.output,
            "output_tokens_details": {"reasoning_tokens": tokens.reasoning},
            "total_tokens": tokens.total,
        });
        let response = json!({"id": format!("resp_{}", self.id), "usage": usage});
        self.send("response.completed", json!({"response": response})).await;
    }

    async fn send(&mut self, name: &str, mut data: Value) {
        let mut chunk = String::new();
        if !std::mem::replace(&mut self.begun, true) {
            let response = json!({"id": format!("resp_{}", self.id)});
            let created = json!({"type": "response.created", "response": response});
            chunk = format!("event: response.created\ndata: {created}\n\n");
        }
        data["type"] = name.into();
        let _ = self.sender.send(format!("{chunk}event: {name}\ndata: {data}\n\n")).await;
    }

    /// How often this host has reached this step of this prompt, now included.
    fn visits(&self, index: usize) -> usize {
        let key = (self.turn.host.clone(), self.turn.prompt.clone(), index);
        let mut visits = 0;
        self.shared.send_modify(|state| {
            visits = *state.visits.entry(key).and_modify(|count| *count += 1).or_insert(1);
        });
        visits
    }
}

fn events(chunks: impl futures::Stream<Item = String> + Send + 'static) -> Response {
    let body = Body::from_stream(chunks.map(Ok::<_, Infallible>));
    ([("content-type", "text/event-stream")], body).into_response()
}

/// Whether the item is a prompt. Codex also writes context in the user's role, and gives a sub-agent
/// its prompt in an item of another type.
fn is_prompt(item: &Value) -> bool {
    let own = [
        "<environment_context>",
        "<turn_aborted>",
        "<subagent_notification>",
        "Warning: apply_patch",
    ];
    let start = item["content"][0]["text"].as_str().unwrap_or_default();
    (item["role"] == "user" && !own.iter().any(|prefix| start.starts_with(prefix)))
        || (item["type"] == "agent_message" && start.starts_with("Message Type: NEW_TASK"))
}

/// The prompts that Codex writes itself are long, so each is replaced by a short name.
fn prompt_of(item: &Value, headers: &HeaderMap) -> String {
    let prompt = text(&item["content"]);
    if headers.get("x-openai-subagent").is_some_and(|kind| kind == "guardian") {
        "review".to_owned()
    } else if prompt.starts_with('<')
        && prompt.contains("Continue working toward the active thread goal")
    {
        "goal".to_owned()
    } else if item["type"] == "agent_message" {
        text(&item["content"][1]["encrypted_content"])
    } else {
        prompt
    }
}

/// A string, or the text of a list of parts.
fn text(value: &Value) -> String {
    match value {
        Value::Array(parts) => parts.iter().filter_map(|part| part["text"].as_str()).collect(),
        other => other.as_str().unwrap_or_default().to_owned(),
    }
}
