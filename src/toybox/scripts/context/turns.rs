//! `context.turn`. A turn's status is read from its runner's record, which has no race with
//! Codex's first write of the thread.

use serde::{Deserialize, Serialize};

use super::{POLL, ScriptHost, StartArgument, WaitOptions};
use crate::codex::threads;
use crate::protocol::deferred::RunLimits;
use crate::protocol::scripts::AutomationVia;
use crate::protocol::{Fault, FaultCode, Outcome, Status, TurnResult, TurnSpec};
use crate::toybox::scripts::manifest::resolve_folder;
use crate::toybox::scripts::node::within;
use crate::toybox::scripts::turns::{ScriptTurn, find_skill};
use crate::turn::TurnRecord;

#[serde_with::skip_serializing_none]
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct TurnReference {
    /// The script's own name for the turn.
    id: Option<String>,
    thread_id: String,
    turn_id: String,
}

#[derive(Serialize)]
pub(super) struct TurnSnapshot {
    #[serde(flatten)]
    reference: TurnReference,
    via: &'static str,
    /// `turn.start` leaves this out.
    #[serde(flatten)]
    progress: Option<TurnProgress>,
    thread: ObjectWithId,
    turn: ObjectWithId,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct TurnProgress {
    status: &'static str,
    output_text: String,
    error: Option<Fault>,
}

#[derive(Serialize)]
struct ObjectWithId {
    id: String,
}

impl ScriptHost {
    /// Returns once Codex has given the turn an id, which can be after a wait for a slot.
    pub(super) async fn start_turn(&self, start: StartArgument) -> Result<TurnSnapshot, Fault> {
        let config = &self.server.config;
        let defaults = &self.defaults;
        let prompt = start.prompt.filter(|text| !text.is_empty()).or(defaults.prompt.clone());
        let mut prompt = prompt.ok_or_else(|| {
            Fault::new(FaultCode::BadRequest, "it needs a `prompt`, since the automation has none")
        })?;
        for name in start.skills.as_ref().unwrap_or(&defaults.skills) {
            // A plugin's skill is in none of the usual folders, and Codex finds it by its name.
            let skill = find_skill(config, name).unwrap_or_else(|_| format!("${name}"));
            prompt += &format!("\n\nUse the skill {skill}.");
        }
        let workspace = config.workspace().as_ref();
        let cwd = start.cwd.map(|cwd| resolve_folder(workspace, workspace, &cwd)).transpose()?;
        let turn = ScriptTurn {
            name: defaults.automation.clone(),
            prompt,
            thread_id: start.thread_id,
            cwd: Some(cwd.as_ref().unwrap_or(&defaults.cwd).to_string_lossy().into_owned()),
            service_tier: start.service_tier,
            output_schema: start.output_schema,
            options: start.options.or(&defaults.options),
            limits: RunLimits { slots: defaults.slots, ..RunLimits::default() },
        };
        let runner = turn.start(config).await?;
        self.started.borrow_mut().push(runner.clone());
        let accepted = async {
            loop {
                let Outcome { result, error, .. } = runner.outcome()?;
                let result = result.unwrap_or_default();
                match (result.thread_id.zip(result.turn_id), error) {
                    (Some((thread_id, turn_id)), _) => {
                        return Ok(TurnReference { id: start.id, thread_id, turn_id });
                    }
                    (None, Some(fault)) => return Err(fault),
                    (None, None) => tokio::time::sleep(POLL).await,
                }
            }
        };
        Ok(self.snapshot(within(0, &self.server.closing, accepted).await?, None))
    }

    pub(super) async fn read_turn(&self, turn: TurnReference) -> Result<TurnSnapshot, Fault> {
        let outcome = self.outcome(&turn, self.runner_of(&turn)?.as_ref()).await?;
        Ok(self.snapshot(turn, Some(outcome)))
    }

    pub(super) async fn wait_for_turn(
        &self,
        turn: TurnReference,
        options: WaitOptions,
    ) -> Result<TurnSnapshot, Fault> {
        let runner = self.runner_of(&turn)?;
        let ended = async || {
            let outcome = self.outcome(&turn, runner.as_ref()).await?;
            Ok(Some(outcome).filter(|outcome| !outcome.status.is_live()))
        };
        let outcome = self.wait(options, ended).await?;
        let failure = outcome.error.as_ref().filter(|_| outcome.status != Status::Canceled);
        options.check(format!("Turn {}", turn.turn_id), failure.map(|fault| &*fault.message))?;
        Ok(self.snapshot(turn, Some(outcome)))
    }

    /// The runner of a turn of this script's, or else of any earlier turn.
    fn runner_of(&self, turn: &TurnReference) -> Result<Option<TurnRecord>, Fault> {
        let has_turn = |runner: &TurnRecord| {
            let result = runner.outcome().ok().and_then(|outcome| outcome.result);
            result.is_some_and(|result| result.turn_id.as_ref() == Some(&turn.turn_id))
        };
        match self.started.borrow().iter().cloned().rfind(has_turn) {
            None => Ok(self.server.config.home.runners().all()?.into_iter().find(has_turn)),
            own => Ok(own),
        }
    }

    /// A turn that was started with `app.call` has no runner, and is read from its thread.
    async fn outcome(
        &self,
        turn: &TurnReference,
        runner: Option<&TurnRecord>,
    ) -> Result<Outcome, Fault> {
        if let Some(runner) = runner {
            return runner.outcome();
        }
        let app = &self.server.app;
        let known = TurnResult {
            thread_id: Some(turn.thread_id.clone()),
            turn_id: Some(turn.turn_id.clone()),
            ..TurnResult::default()
        };
        match threads::find_turn(&app.session().await?, &TurnSpec::default(), &known).await? {
            Some(stored) if stored.has_ended => stored.judge(&app.connection).await,
            _ => Ok(Status::Running.into()),
        }
    }

    fn snapshot(&self, reference: TurnReference, outcome: Option<Outcome>) -> TurnSnapshot {
        let progress = outcome.map(|Outcome { status, result, error }| {
            let result = result.unwrap_or_default();
            let status = match status {
                Status::Ok => "completed",
                Status::Canceled => "interrupted",
                _ if status.is_live() => "inProgress",
                _ => "failed",
            };
            let output_text = result.whole_answer(result.final_message.as_deref());
            TurnProgress { status, output_text, error }
        });
        TurnSnapshot {
            via: if self.via == AutomationVia::App { "app-server" } else { "workspace" },
            progress,
            thread: ObjectWithId { id: reference.thread_id.clone() },
            turn: ObjectWithId { id: reference.turn_id.clone() },
            reference,
        }
    }
}
