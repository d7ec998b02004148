//! Canceling a job, answering its requests, and steering it.

use std::path::PathBuf;
use std::sync::Arc;

use super::listed::Listed;
use super::task::Task;
use super::{Jobs, Until, View};
use crate::fleet::Report;
use crate::fleet::deferred::Queues;
use crate::fleet::run::Done;
use crate::inventory::Host;
use crate::journal::Placement;
use crate::protocol::{Answer, Code, Fault, Outcome, Status, TurnResult};

/// How many turns were stopped on a revoked host, and how many intents were canceled.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct ClearedHost {
    pub stopped: usize,
    pub canceled: usize,
}

impl crate::fleet::HostResult for ClearedHost {}

impl Jobs {
    /// Stops every task that is still alive. Each entry is how the task stands afterwards.
    pub async fn cancel(&self, mut view: View) -> Report {
        // Without the journal, the turns that are in hand can still be stopped.
        let _ = self.add_superseded(&mut view).await;
        self.show_each_task(view, Until::End, async |mut task| {
            let cancel = task.visit.fleet.cancel.clone();
            cancel.run_until_cancelled(Box::pin(task.stop())).await;
            task.done()
        })
        .await
    }

    /// Stops every turn on the host that this journal or the host's runners know of, and cancels
    /// the intents that we have queued there.
    pub async fn clear_host(
        &self,
        host: Host,
        inventory: Option<PathBuf>,
    ) -> Result<Report<ClearedHost>, Fault> {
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
        let cleared = Some(ClearedHost { stopped, canceled: queued.result.unwrap_or(0) });
        let report = found.map(|listed| match turns().find(|turn| !turn.status.is_final()) {
            Some(unstopped) => unstopped.replace_result(cleared),
            None if listed.error.is_some() => listed.replace_result(cleared),
            None => queued.replace_result(cleared),
        });
        Ok(self.fleet.replay(report).await)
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

    /// Gives the words to each task that is alive. An entry says how the task stood then.
    pub async fn steer(&self, mut view: View, text: Arc<str>) -> Result<Report, Fault> {
        self.refresh(&mut view).await?;
        view.turns.retain(|turn| !turn.outcome.status.is_final());
        if view.turns.is_empty() {
            let job = &view.job.id;
            return Err(Fault::new(Code::BadRequest, format!("job {job} has ended"))
                .hint(format!("`codex-fleet job reply {job} TEXT` goes on in its threads")));
        }
        let work = |task: Task| {
            let text = text.clone();
            async move {
                let steered = async {
                    if task.turn.is_planned() {
                        return Err(Fault::new(
                            Code::NotStarted,
                            "not steered: the task has not been sent yet",
                        ));
                    }
                    task.keeper()?.steer(&task.visit, task.id(), &text).await
                };
                // A task that was out of reach a moment ago has just taken the words, so it is alive.
                let status = Some(task.turn.outcome.status).filter(|status| status.is_live());
                Outcome::from(steered.await.map(|()| status.unwrap_or(Status::Running).into()))
                    .into()
            }
        };
        Ok(self.each_task(view, Until::Now, work).await)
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
        self.note(Outcome::from(Status::Running).with_result(result.clone()), None).await;
        Outcome::from(Status::Running).with_result(TurnResult { answered, ..result }).into()
    }
}
