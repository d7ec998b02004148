//! Canceling a job, answering its requests, and trying it again.

use std::path::PathBuf;
use std::sync::Arc;

use super::listed::Listed;
use super::task::Task;
use super::{Jobs, Until, View};
use crate::fleet::deferred::Queues;
use crate::fleet::run::Done;
use crate::fleet::{Entry, Report};
use crate::inventory::Host;
use crate::journal::{Placement, Stage, Turn};
use crate::protocol::{Answer, Code, Fault, Outcome, Status, TurnResult};

/// Whether prompts that may have reached the model are sent again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rerun {
    No,
    Yes,
}

impl Rerun {
    /// Whether a task that stands so is tried again.
    pub fn takes(self, status: Status) -> bool {
        status.is_unstarted() || (self == Self::Yes && status != Status::Ok && !status.is_live())
    }
}

impl Jobs {
    /// Stops every task that is still alive. Each entry is how the task stands afterwards.
    pub async fn cancel(&self, mut view: View) -> Report {
        // Without the journal, the turns that are in hand can still be stopped.
        let _ = self.add_superseded(&mut view).await;
        self.show_each_task(view, Until::End, async |mut task| {
            let cancel = task.visit.fleet.cancel.clone();
            cancel.run_until_cancelled(task.stop()).await;
            task.done()
        })
        .await
    }

    /// Stops every turn on the host that this journal or the host's runners know of, and cancels
    /// the intents that we have queued there. The one entry says how many were `stopped` and `canceled`.
    pub async fn clear_host(
        &self,
        host: Host,
        inventory: Option<PathBuf>,
    ) -> Result<Report, Fault> {
        let aside = Self { fleet: self.fleet.aside(), ..self.clone() };
        if let Some(inventory) = &inventory {
            Listed::new(inventory, &self.home, &self.journal).remember_revocation(&host);
        }
        let queued = Queues::new(self.fleet.aside()).cancel_ours(std::slice::from_ref(&host)).await;
        let queued = &queued.entries[0].outcome;
        let found = aside.adopt(std::slice::from_ref(&host), inventory).await;
        let mut views = Vec::new();
        for summary in self.journal.jobs(usize::MAX).await? {
            if summary.hosts.iter().any(|name| name == host.name.as_str())
                && summary.statuses.keys().any(|it| !it.is_final())
            {
                let mut view = self.open(&summary.job.id).await?;
                // A task that still waits in the pool is not the host's yet.
                view.turns.retain(|turn| {
                    let is_pooled = turn.is_planned() && turn.plan.placement == Placement::Pooled;
                    turn.plan.host == host.name && !turn.outcome.status.is_final() && !is_pooled
                });
                views.push(view);
            }
        }
        let reports =
            futures::future::join_all(views.into_iter().map(|view| aside.cancel(view))).await;
        let turns =
            || reports.iter().flat_map(|report| &report.entries).map(|entry| &entry.outcome);
        let stopped = turns().filter(|it| it.status == Status::Canceled).count();
        let listed = &found.entries[0].outcome;
        let rest = if listed.error.is_none() { queued } else { listed };
        let trouble = turns().find(|it| !it.status.is_final()).unwrap_or(rest);
        let canceled = queued.result.as_ref().map_or(0.into(), |it| it["canceled"].clone());
        let outcome = trouble
            .clone()
            .with_result(serde_json::json!({"stopped": stopped, "canceled": canceled}));
        let entry = Entry { outcome, ..Entry::clone(&found.entries[0]) };
        Ok(self.fleet.replay(Report { job: None, entries: vec![Arc::new(entry)] }).await)
    }

    /// Answers the request of each task that has one. Only a request that the journal has seen is
    /// approved: a newer one is reported as `needs_input`, to be looked at first.
    pub async fn answer(&self, mut view: View, answer: Answer) -> Result<Report, Fault> {
        view.turns.retain(|turn| !turn.outcome.status.is_final());
        if view.turns.is_empty() {
            return Err(Fault::new(
                Code::BadRequest,
                format!("job {} has ended, and waits for nothing", view.job.id),
            ));
        }
        let work = |mut task: Task| {
            let answer = answer.clone();
            async move {
                let seen = task.turn.result().request;
                task.follow(Until::Now).await;
                match task.turn.result().request {
                    Some(request)
                        if seen
                            .as_ref()
                            .map_or(answer == Answer::Deny, |seen| *seen == request) =>
                    {
                        task.deliver(request.id, answer).await
                    }
                    _ => task.done(),
                }
            }
        };
        Ok(self.each_task(view, Until::Now, work).await)
    }

    /// Plans the tasks that never started anew, or with `rerun` all that did not end well, and
    /// narrows the view to them. [`Jobs::run`] starts them. Gives how many that did not end well are left out.
    pub async fn retry(&self, view: &mut View, rerun: Rerun) -> Result<usize, Fault> {
        self.refresh(view).await?;
        self.replan(view, rerun).await?;
        let ours = view.clone();
        view.turns.retain(|turn| ours.is_ours_to_start(turn));
        Ok(ours.turns.iter().filter(|turn| Rerun::Yes.takes(turn.outcome.status)).count())
    }

    pub(super) async fn replan(&self, view: &mut View, rerun: Rerun) -> Result<(), Fault> {
        let owner = self.journal.new_owner()?;
        let is_orphan = |turn: &Turn| turn.is_planned() && !self.journal.has_live_owner(turn);
        let is_unstarted = |turn: &&Turn| turn.outcome.status.is_unstarted() || is_orphan(turn);
        let is_rerun = |turn: &&Turn| rerun.takes(turn.outcome.status) && !is_unstarted(turn);
        let again = |turn: &Turn| {
            let mut next = turn.clone();
            (next.outcome, next.duration_ms) = (Status::Queued.into(), None);
            // A runner's id is sealed or its claim is taken once it has been sent, so that one is spent.
            next.plan.retry +=
                u32::from(turn.plan.stage == Stage::Supervised || !is_unstarted(&turn));
            (next.plan.stage, next.plan.owner) = (Stage::Planned, Some(owner.name()));
            if turn.plan.round != view.job.request_id {
                next.plan.placement = Placement::Pinned;
            }
            // Its edits stay in a shared checkout, so the checkout's id must outlast the turn's.
            let result = turn.result();
            let is_shared = turn.plan.spec.workspace.worktree.is_none()
                || (result.changes.is_some() && result.worktree.is_none());
            if is_shared && !is_unstarted(&turn) {
                next.plan.spec.id.clear();
            }
            next
        };
        let mut unstarted: Vec<_> = view.turns.iter().filter(is_unstarted).map(again).collect();
        let mut reruns: Vec<_> =
            view.turns.iter().filter(is_rerun).map(|turn| (turn, again(turn))).collect();
        self.journal.swap(&mut unstarted).await?;
        self.journal.follow_up(&view.job.id, &mut reruns, None).await?;
        view.owner = Some(Arc::new(owner));
        self.reload(view).await
    }

    /// Brings the view's tasks up to date with the journal.
    pub async fn reload(&self, view: &mut View) -> Result<(), Fault> {
        let positions: std::collections::HashSet<_> =
            view.turns.iter().map(|turn| turn.position).collect();
        let hosts: std::collections::HashSet<_> =
            view.hosts.iter().map(|host| &host.name).collect();
        view.turns = self.journal.turns(&view.job.id).await?;
        view.turns
            .retain(|turn| positions.contains(&turn.position) && hosts.contains(&turn.plan.host));
        Ok(())
    }
}

impl Task {
    /// Gives the turn its answer. The entry names the request that was answered.
    pub async fn deliver(&mut self, request_id: u64, answer: Answer) -> Done {
        let delivered =
            async { self.keeper()?.answer(&self.visit, self.id(), request_id, answer).await };
        if let Err(fault) = delivered.await {
            return Outcome::from(fault).into();
        }
        self.answered = Some(request_id);
        let mut result = self.turn.result();
        let answered = result.request.take();
        self.note(Outcome::from(Status::Running).with_result(&result), None).await;
        Outcome::from(Status::Running).with_result(TurnResult { answered, ..result }).into()
    }
}
