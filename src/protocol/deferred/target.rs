//! What an intent is to run, in the format of codex-toys 0.139, and how that maps to a turn's spec.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::protocol::{Fault, FaultCode, PROMPT_LIMIT, ThreadSpec, TurnOptions, TurnSpec};

/// A target of the kind `turn`.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename = "turn", rename_all = "camelCase")]
pub struct TurnTarget {
    pub prompt: String,
    pub thread_id: Option<String>,
    pub cwd: Option<String>,
    pub service_tier: Option<String>,
    pub output_schema: Option<Value>,
    #[serde(flatten)]
    pub options: TurnOptions,
}

impl TurnTarget {
    /// Moves out of `spec` all that codex-toys' format can hold.
    pub fn take_from(spec: &mut TurnSpec) -> Self {
        let thread_id = spec.thread.id().map(str::to_owned);
        if thread_id.is_some() {
            spec.thread = ThreadSpec::default();
        }
        Self {
            prompt: std::mem::take(&mut spec.prompt).to_string(),
            thread_id,
            cwd: spec.workspace.cwd.take(),
            service_tier: None,
            output_schema: spec.checks.output_schema.take(),
            options: std::mem::take(&mut spec.options),
        }
    }

    /// Reverses [`Self::take_from`].
    pub fn joined_with(self, mut spec: TurnSpec) -> TurnSpec {
        spec.workspace.cwd = self.cwd;
        spec.checks.output_schema = self.output_schema;
        let thread = self.thread_id.map_or(spec.thread, |id| ThreadSpec::Resume { id });
        TurnSpec { prompt: self.prompt.into(), options: self.options, thread, ..spec }
    }
}

/// The prompt, or else the kind of target and its name.
pub fn target_title(target: &Value) -> String {
    let text = |key: &str| target[key].as_str();
    match text("kind").unwrap_or_default() {
        "turn" => text("prompt").unwrap_or_default().to_owned(),
        kind => text(kind).or(text("taskId")).map_or(kind.into(), |name| format!("{kind} {name}")),
    }
}

/// Fails unless the built-in toybox knows how to run the target.
pub fn check_target(target: &Value) -> Result<(), Fault> {
    let has = |key| target[key].is_string();
    let message = match (turn_target(target)?, target["kind"].as_str().unwrap_or_default()) {
        (Some(turn), _) if turn.prompt.chars().count() > PROMPT_LIMIT => {
            format!("Codex takes a prompt of at most {PROMPT_LIMIT} characters")
        }
        (Some(_), _) | (_, "workspace-tick") => return Ok(()),
        (_, "automation") if has("automation") => return Ok(()),
        (_, "workspace-task") if has("taskId") => return Ok(()),
        _ => "the target must be a turn, an automation with its `automation`, a workspace-task \
              with its `taskId`, or a workspace-tick"
            .to_owned(),
    };
    Err(Fault::new(FaultCode::BadRequest, message))
}

/// Checks and parses a target of the kind `turn`. `None` if the target is of another kind.
pub fn turn_target(target: &Value) -> Result<Option<TurnTarget>, Fault> {
    let bad = |why: &str| Fault::new(FaultCode::BadRequest, format!("target: {why}"));
    match target["kind"].as_str() {
        None => return Err(bad("it needs a `kind`, such as \"turn\"")),
        Some("turn") => {}
        Some(_) => return Ok(None),
    }
    let turn = TurnTarget::deserialize(target).map_err(|error| bad(&error.to_string()))?;
    if turn.prompt.trim().is_empty() {
        Err(bad("the prompt is empty"))
    } else if turn.options.sandbox.is_some() && turn.options.permissions.is_some() {
        Err(bad("give `sandbox` or `permissions`, not both"))
    } else {
        Ok(Some(turn))
    }
}
