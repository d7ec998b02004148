//! What an intent or a schedule is to run, and how that is adapted to one host.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{QueueClient, install_hint, unique_name};
use crate::inventory::Host;
use crate::protocol::deferred::{DeferredJob, RunLimits, RunSettings, TurnTarget, turn_target};
use crate::protocol::runner::ToyboxFeature;
use crate::protocol::tasks::TaskSettings;
use crate::protocol::{CodeSource, Refetch};
use crate::protocol::{Fault, FaultCode, TurnSpec, digest};
use crate::workspace::CacheHolder;

#[derive(Clone, Debug)]
pub struct RunDraft {
    /// In codex-toys' format.
    pub(super) target: Value,
    /// The options of a turn that the target cannot hold.
    pub spec: TurnSpec,
    /// The title of the job, in place of the start of the prompt.
    pub title: Option<String>,
}

/// A [`RunDraft`] with one host's defaults, which that host's toybox can run.
pub(super) struct PreparedRun {
    pub target: Value,
    pub settings: RunSettings,
    pub notes: Vec<String>,
}

impl RunDraft {
    pub fn of_turn(spec: TurnSpec) -> Result<Self, Fault> {
        Self::new(json!({"kind": "turn"}), spec)
    }

    pub fn of_target(target: Value) -> Result<Self, Fault> {
        Self::new(target, TurnSpec::default())
    }

    /// Whatever `spec` sets replaces the target's own value.
    pub fn new(mut target: Value, mut spec: TurnSpec) -> Result<Self, Fault> {
        let bad = |message| Fault::new(FaultCode::BadRequest, message);
        let members =
            target.as_object_mut().ok_or_else(|| bad("the params need a `target` object"))?;
        let Value::Object(mut given) = json!(TurnTarget::take_from(&mut spec)) else {
            unreachable!()
        };
        given.retain(|key, value| key != "kind" && value != "");
        members.extend(given);
        if turn_target(&target)?.is_none() && spec != TurnSpec::default() {
            return Err(bad(
                "options such as --worktree and --verify need a target that is a turn",
            ));
        }
        Ok(Self { target, spec, title: None })
    }

    pub fn target(&self) -> &Value {
        &self.target
    }

    /// Whether anything must be sent to a host before it can keep the run.
    pub fn has_inputs(&self) -> bool {
        self.spec.workspace.source.is_some() || !self.spec.attachments.is_empty()
    }

    /// Makes the turn of a `--repo` start from what the repository has when the turn is due.
    pub(super) fn set_refetch(&mut self, refetch: Refetch) {
        if let Some(CodeSource::Repository(repository)) =
            self.spec.workspace.source.as_mut().map(Arc::make_mut)
        {
            repository.refetch = refetch;
        }
    }

    /// A hash of all that the user asked for, with `when` it is to run.
    pub(super) fn key(&self, when: &Value) -> String {
        digest(&[&json!([self.target, self.spec, when]).to_string()])[..8].to_owned()
    }
}

impl QueueClient {
    /// Refuses what the toybox would not do as asked. `name` and `key` make the job's request id.
    /// `stage` sends the turn's inputs, if it has any.
    pub(super) async fn prepare(
        &self,
        draft: &RunDraft,
        (name, key): (&str, &str),
        host: &Host,
        limits: RunLimits,
        stage: impl AsyncFnOnce(CacheHolder) -> Result<(), Fault>,
    ) -> Result<PreparedRun, Fault> {
        let variables = Some(host.launch.env.keys().cloned().collect());
        let settings = RunSettings { limits, job: None, variables };
        let mut run = PreparedRun { target: draft.target.clone(), settings, notes: Vec::new() };
        let has_jobs = self.session.has_feature(ToyboxFeature::DeferredJobs);
        let Some(turn) = turn_target(&draft.target)? else {
            if has_jobs {
                TaskSettings { options: host.turn.clone(), limits }.complete(&mut run.target);
            }
            return Ok(run);
        };
        let mut spec = host.with_defaults(turn.joined_with(draft.spec.clone()));
        spec.notify.take_if(|command| command.is_empty());
        crate::codex::check_options(&self.connection, &spec.options).await?;
        if has_jobs {
            self.session.require_features(&spec)?;
        }
        let job = DeferredJob::new(name, key, draft.title.as_deref().unwrap_or(&spec.prompt));
        let Value::Object(options) = json!(TurnTarget::take_from(&mut spec).options) else {
            unreachable!()
        };
        options.into_iter().for_each(|(key, value)| run.target[key] = value);
        if has_jobs {
            let hold = draft.has_inputs().then(|| unique_name("deferred"));
            if let Some(hold) = &hold {
                stage(CacheHolder::Stored(hold.clone())).await?;
            }
            run.settings.job = Some(DeferredJob { host: host.name.to_string(), spec, hold, ..job });
        } else if spec != TurnSpec::default() {
            return Err(self.lacks_options(&spec));
        } else if !self.is_builtin() {
            run.notes.extend(self.adapt_to_toys(&mut run.target).await?);
        }
        Ok(run)
    }

    fn lacks_options(&self, spec: &TurnSpec) -> Fault {
        let plain = [
            (spec.workspace.setup.is_some(), "--setup"),
            (spec.checks.require_changes, "--require-changes"),
        ];
        let need = (ToyboxFeature::required_by(spec).map(|(_, need)| need))
            .chain(plain.into_iter().filter_map(|(is_given, need)| is_given.then_some(need)))
            .chain(spec.workspace.worktree.as_ref().map(|_| "a worktree"))
            .next();
        let toybox =
            if self.is_builtin() { "the host's toybox is too old" } else { "codex-toys is unable" };
        let message = format!("{toybox} to queue a turn with {}", need.unwrap_or("these options"));
        Fault::new(FaultCode::Unsupported, message).hint(install_hint())
    }

    /// Sets the approval policy for codex-toys, and returns a warning if the turn could still hang.
    ///
    /// codex-toys accepts no answer while it runs a turn, so an approval hangs for 30 minutes.
    /// `never` refuses exactly what `on-request` would ask about, so it can replace that policy. It
    /// would allow more than any other policy, so those get only the warning.
    async fn adapt_to_toys(&self, target: &mut Value) -> Result<Option<String>, Fault> {
        if target.get("effort").is_some() && !self.session.keeps_deferred_effort() {
            let message = "this codex-toys would drop the effort of a deferred turn";
            return Err(Fault::new(FaultCode::Unsupported, message).hint(install_hint()));
        }
        if target.get("approvalPolicy").is_none()
            && crate::codex::readiness::asks_only_on_request(&self.session).await?
        {
            target["approvalPolicy"] = "never".into();
        }
        let warning = "if the turn asks for approval, codex-toys hangs for 30 minutes; \
                       `--approval-policy never` prevents that";
        Ok((target.get("approvalPolicy") != Some(&json!("never"))).then(|| warning.to_owned()))
    }
}
