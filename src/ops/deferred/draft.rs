//! What an intent or a schedule is to run, and how that is adapted to one host.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::{QueueClient, install_hint};
use crate::inventory::{Host, HostName};
use crate::protocol::deferred::{DeferredJob, RunLimits, RunSettings, TurnTarget, turn_target};
use crate::protocol::runner::{Contest, ToyboxFeature};
use crate::protocol::tasks::TaskSettings;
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
    /// The options by which the turn was divided into tasks.
    pub division: Value,
    /// Each host's share of a turn. A target that is not a turn runs once on every host.
    pub tasks: HashMap<HostName, Vec<TaskDraft>>,
}

/// One task of a run. It becomes one intent.
#[derive(Clone, Debug, Default)]
pub struct TaskDraft {
    pub name: Option<String>,
    pub contest: Option<Contest>,
    /// The whole turn, without the host's defaults.
    pub spec: TurnSpec,
}

/// A task with one host's defaults, which that host's toybox can run.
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
        Ok(Self { target, spec, title: None, division: Value::Null, tasks: HashMap::new() })
    }

    pub fn target(&self) -> &Value {
        &self.target
    }

    /// The whole turn. `None` if the target is of another kind.
    pub fn turn_spec(&self) -> Result<Option<TurnSpec>, Fault> {
        Ok(turn_target(&self.target)?.map(|turn| turn.joined_with(self.spec.clone())))
    }

    pub fn tasks_on(&self, host: &Host) -> Vec<TaskDraft> {
        match self.target["kind"] == "turn" {
            true => self.tasks.get(&host.name).cloned().unwrap_or_default(),
            false => vec![TaskDraft::default()],
        }
    }

    pub fn all_tasks(&self) -> impl Iterator<Item = &TaskDraft> {
        self.tasks.values().flatten()
    }

    /// Whether the tasks have different names, so that one id cannot serve for all their intents.
    pub fn has_many_tasks(&self) -> bool {
        let first = self.all_tasks().next().map(|task| &task.name);
        self.all_tasks().any(|task| Some(&task.name) != first)
    }

    /// The target of the task's intent, without the host's defaults.
    pub fn target_of(&self, task: &TaskDraft) -> Value {
        let mut target = self.target.clone();
        if target["kind"] == "turn" {
            target["prompt"] = json!(task.spec.prompt);
        }
        target
    }

    /// A hash of all that the user asked for, with `when` it is to run.
    pub(super) fn key(&self, when: &Value) -> String {
        digest(&[&json!([self.target, self.spec, self.division, when]).to_string()])[..8].to_owned()
    }
}

impl TaskDraft {
    /// Whether anything must be sent to a host before it can keep the task.
    pub fn has_inputs(&self) -> bool {
        self.spec.workspace.source.is_some() || !self.spec.attachments.is_empty()
    }

    /// Says in the fault's message which task it is about.
    pub fn name_in(&self, fault: Fault) -> Fault {
        match &self.name {
            Some(name) => Fault { message: format!("task {name}: {}", fault.message), ..fault },
            None => fault,
        }
    }
}

/// The settings of a run that is part of no job.
pub(super) fn run_settings(host: &Host, limits: RunLimits) -> RunSettings {
    RunSettings { limits, job: None, variables: Some(host.launch.env.keys().cloned().collect()) }
}

impl QueueClient {
    /// Refuses what the toybox would not do as asked. `name` and `key` make the job's request id.
    /// `stage` sends the turn's inputs, if it has any, and the host keeps them under `hold`.
    pub(super) async fn prepare(
        &self,
        (draft, task): (&RunDraft, &TaskDraft),
        (name, key): (&str, &str),
        hold: &str,
        host: &Host,
        limits: RunLimits,
        stage: impl AsyncFnOnce(CacheHolder) -> Result<(), Fault>,
    ) -> Result<PreparedRun, Fault> {
        let settings = run_settings(host, limits);
        let mut run = PreparedRun { target: draft.target_of(task), settings, notes: Vec::new() };
        let has_jobs = self.session.has_feature(ToyboxFeature::DeferredJobs);
        if run.target["kind"] != "turn" {
            if has_jobs {
                TaskSettings { options: host.turn.clone(), limits }.complete(&mut run.target);
            }
            return Ok(run);
        }
        let mut spec = host.with_defaults(task.spec.clone());
        spec.notify.take_if(|command| command.is_empty());
        crate::codex::check_options(&self.connection, &spec.options).await?;
        if has_jobs {
            self.session.require_features(&spec)?;
        }
        let prompt = draft.target["prompt"].as_str().unwrap_or_default();
        let job = DeferredJob {
            host: host.name.to_string(),
            task: task.name.clone(),
            contest: task.contest,
            ..DeferredJob::new(name, key, draft.title.as_deref().unwrap_or(prompt))
        };
        let Value::Object(options) = json!(TurnTarget::take_from(&mut spec).options) else {
            unreachable!()
        };
        options.into_iter().for_each(|(key, value)| run.target[key] = value);
        if has_jobs {
            let hold = task.has_inputs().then(|| hold.to_owned());
            if let Some(hold) = &hold {
                stage(CacheHolder::Stored(hold.clone())).await?;
            }
            run.settings.job = Some(DeferredJob { spec, hold, ..job });
        } else if spec != TurnSpec::default() || task.contest.is_some() {
            return Err(self.lacks_options(&spec, task));
        } else if !self.is_builtin() {
            run.notes.extend(self.adapt_to_toys(&mut run.target).await?);
        }
        Ok(run)
    }

    fn lacks_options(&self, spec: &TurnSpec, task: &TaskDraft) -> Fault {
        let plain = [
            (task.contest.is_some(), "--attempts or --first"),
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
