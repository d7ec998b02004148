//! `job reply`: an answer to the question that a turn waits on, or the next turn of each thread.

use std::sync::Arc;

use clap::ValueEnum;

use super::start::no_runners;
use super::task::Task;
use super::{Jobs, Until, View, check_prompt, new_request_id};
use crate::fleet::Report;
use crate::fleet::run::Done;
use crate::inventory::Host;
use crate::journal::{Placement, Plan, Reply, Stage, Turn};
use crate::protocol::delegation::{Delegate, Step};
use crate::protocol::{
    Answer, Checks, Code, Fault, Handling, Outcome, RequestKind, Sandbox, Status, ThreadSpec,
    ToyboxChoice, ToyboxKind, TurnLimits, TurnSpec, WorkspaceSpec, digest,
};

/// A reply whose turns are journaled as far as they can be. [`Jobs::run_reply`] sends it.
pub struct FollowUp {
    pub view: View,
    words: Arc<Words>,
}

struct Words {
    prompt: Arc<str>,
    request_id: String,
    owner: String,
    timeout_ms: Option<u64>,
    until: Until,
    /// What an earlier call with this request id did, by position.
    earlier: std::collections::HashMap<u32, Reply>,
}

impl Jobs {
    pub async fn reply(
        &self,
        mut view: View,
        prompt: Arc<str>,
        request_id: Option<String>,
        until: Until,
    ) -> Result<FollowUp, Fault> {
        check_prompt(&prompt)?;
        let request_id = request_id.unwrap_or_else(new_request_id);
        let earlier = self.journal.replies(&view.job.id, &request_id).await?;
        if request_id == view.job.request_id
            || earlier.values().any(|it| it.fingerprint != digest(&[&prompt]))
        {
            return Err(Fault::request_conflict());
        }
        // A repeated reply takes up whatever of its own never started.
        let mut own = view.clone();
        self.load_latest(&mut own).await?;
        own.turns.retain(|turn| turn.plan.round == request_id);
        self.replan(&mut own, super::Rerun::No).await?;
        view.owner = own.owner;

        let owner = view.owner.as_ref().expect("a plan has an owner").name();
        let timeout_ms = self.reply_timeout_ms(&view.job.id, until).await?;
        let words = Words { prompt, request_id, owner, timeout_ms, until, earlier };
        let hosts: std::collections::HashMap<_, _> =
            view.hosts.iter().map(|host| (&host.name, host)).collect();
        let ready = view.turns.iter().filter(|turn| {
            turn.outcome.status.is_final() && !words.earlier.contains_key(&turn.position)
        });
        let mut pairs: Vec<_> = ready
            .filter_map(|turn| Some((turn, words.after(turn, hosts[&turn.plan.host]).ok()?)))
            .collect();
        self.journal.follow_up(&view.job.id, &mut pairs, Some(&words.record(None))).await?;
        self.reload(&mut view).await?;
        Ok(FollowUp { view, words: Arc::new(words) })
    }

    /// A reply has the `--timeout` of its job's start, unless its own command gives one. A server,
    /// which alone replies with [`Until::End`], can only shorten the start's.
    pub(super) async fn reply_timeout_ms(
        &self,
        job: &str,
        until: Until,
    ) -> Result<Option<u64>, Fault> {
        let limits = &self.fleet.limits;
        if limits.timeout.is_some() && until != Until::End {
            return Ok(limits.timeout_or(None).map(|limit| limit.as_millis() as u64));
        }
        Ok(self.journal.first_turn(job).await?.plan.spec.limits.timeout_ms)
    }

    /// An entry is the new turn's, or says why the task took no reply.
    pub async fn run_reply(&self, FollowUp { view, words }: FollowUp) -> Report {
        let work = |mut task: Task| {
            let words = words.clone();
            async move { task.reply(&words).await.unwrap_or_else(|fault| Outcome::from(fault).into()) }
        };
        self.show_each_task(view, words.until, work).await
    }
}

impl Task {
    async fn reply(&mut self, words: &Words) -> Result<Done, Fault> {
        let earlier = words.earlier.get(&self.turn.position);
        if self.turn.plan.round == words.request_id
            || earlier.is_some_and(|it| it.answered.is_none())
        {
            return Ok(self.start_or_follow().await);
        }
        self.look().await;
        let pending = self
            .turn
            .result()
            .request
            .map(|request| (request.kind, (self.id().to_owned(), request.id)));
        let (journal, job) = (self.shared.journal.clone(), self.shared.job.id.clone());
        match (pending, earlier.and_then(|it| it.answered.as_ref()), self.turn.outcome.status) {
            (Some((RequestKind::Question, question)), answered, _)
                if answered.is_none_or(|it| *it == question) =>
            {
                let number = question.1;
                journal
                    .add_reply(
                        &job,
                        &words.request_id,
                        self.turn.position,
                        &words.record(Some(question)),
                    )
                    .await?;
                let done = self.deliver(number, Answer::Text(words.prompt.to_string())).await;
                if words.until == Until::Now || done.outcome.status != Status::Running {
                    return Ok(done);
                }
            }
            (_, Some(_), _) => {}
            (Some(_), ..) => {
                return Err(Fault::new(
                    Code::BadRequest,
                    "the turn waits for permission, which a reply never grants",
                )
                .hint(format!("`codex-fleet job approve {job}` or `codex-fleet job deny {job}`")));
            }
            (None, _, Status::Unknown) => return Ok(self.done()),
            (None, _, status) if status.is_live() => {
                return Err(Fault::new(
                    Code::BadRequest,
                    "the reply was not sent: the turn is still running",
                )
                .hint(format!(
                    "`codex-fleet job wait {job}` first, or `codex-fleet job cancel {job}`"
                )));
            }
            (None, ..) => {
                let mut pair = [(&self.turn, words.after(&self.turn, &self.visit.host)?)];
                if journal.follow_up(&job, &mut pair, Some(&words.record(None))).await? == [false] {
                    return Err(Fault::new(
                        Code::BadRequest,
                        "the reply was not sent: another has just been",
                    ));
                }
                let [(_, next)] = pair;
                self.turn = next;
            }
        }
        Ok(self.start_or_follow().await)
    }
}

impl Words {
    /// The next turn in the same thread, folder and sandbox. What checked the last one checks this.
    fn after(&self, last: &Turn, host: &Host) -> Result<Turn, Fault> {
        let (result, asked) = (last.result(), &last.plan.spec);
        let Some(thread_id) = result.thread_id.or_else(|| asked.thread.id().map(str::to_owned))
        else {
            return Err(Fault::new(Code::NotStarted, "the task has no thread to reply in"));
        };
        if self.until == Until::Now
            && host.launch.toybox != ToyboxChoice::Only(ToyboxKind::Builtin)
            && last.plan.stage == Stage::Supervised
        {
            return Err(no_runners());
        }
        let mut options = asked.options.clone().or(&host.turn);
        // A sandbox in place of the host's profile would drop the rules that deny reading.
        if options.sandbox.is_none() {
            options.permissions = options.permissions.or(result.permissions);
        }
        if options.permissions.is_none() {
            options.sandbox = options
                .sandbox
                .or_else(|| Sandbox::from_str(result.sandbox.as_deref()?, false).ok());
        }
        let thread = match asked.thread {
            ThreadSpec::Delegated { .. } => {
                let step = Step::Send { name: thread_id.clone(), options: options.clone() };
                ThreadSpec::Delegated {
                    delegate: Delegate { step, sender: None },
                    id: Some(thread_id),
                }
            }
            _ => ThreadSpec::Resume { id: thread_id },
        };
        let mut limits = TurnLimits { timeout_ms: self.timeout_ms, ..asked.limits.clone() };
        if self.until == Until::EndAsking {
            limits.handling = Handling::Hold;
        }
        let spec = TurnSpec {
            id: String::new(),
            // The first turn has prepared the folder.
            workspace: WorkspaceSpec {
                checkout_id: asked.workspace.checkout_id.clone(),
                cwd: result.cwd.or_else(|| asked.workspace.cwd.clone()),
                worktree: None,
                setup: None,
            },
            thread,
            prompt: self.prompt.clone(),
            options,
            // A reply may be a question, so it need not change files or answer in the first format.
            checks: Checks {
                verify: asked.checks.verify.clone(),
                require_changes: false,
                output_schema: None,
            },
            limits,
        };
        let plan = Plan {
            placement: Placement::Pinned,
            round: self.request_id.clone(),
            retry: 0,
            spec,
            template: false,
            stage: Stage::Planned,
            owner: Some(self.owner.clone()),
            ..last.plan.clone()
        };
        Ok(Turn::new(last.position, plan))
    }

    fn record(&self, answered: Option<(String, u64)>) -> Reply {
        Reply { fingerprint: digest(&[&self.prompt]), answered }
    }
}
