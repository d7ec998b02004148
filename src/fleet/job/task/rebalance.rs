//! Gives a task of a list a new try when it has moved, or when its command has died before sending it.
//!
//! A move has two steps. First the host makes the queued turn's record a tombstone that names the
//! destination. Then any follower that reads the tombstone adds the next try to the journal, which only
//! one can do, and sends it. So it does not matter which follower dies, or when. A machine that has only
//! found the job sends nothing: it derives the next try's id, and follows that.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::sync::oneshot;

use super::{ActiveTask, CommandRole, runner};
use crate::fleet::WorkContext;
use crate::fleet::job::prompt::spec_for;
use crate::fleet::job::selection::{ListRole, ServerPolicy};
use crate::fleet::job::{CommandState, FollowUntil, JobSelection};
use crate::fleet::run::WorkerNote;
use crate::fleet::scheduler::TurnActivity;
use crate::inventory::HostName;
use crate::journal::{ExecutorKind, JournalTurn, TaskEvent, TaskPlacement, TurnPlan};
use crate::protocol::runner::RunnerWithdraw;
use crate::protocol::{Fault, FaultCode, Outcome, Status, ToyboxMethod, TurnResult, hint};
use crate::workspace::CacheHolder;

/// How long a follower that may not send a moved task waits for the one that does.
const MOVE_TIME: Duration = Duration::from_secs(10);

/// What one command's workers share in order to pass a task from one host's worker to another's.
pub(in crate::fleet::job) struct TaskHandovers {
    role: ListRole,
    hosts: HashSet<HostName>,
    /// By the item's index: the task's latest try, and whether this command has started an earlier one.
    carried: Mutex<HashMap<usize, (JournalTurn, bool)>>,
}

impl TaskHandovers {
    pub fn new(selection: &JobSelection) -> Self {
        let hosts = selection.hosts.iter().map(|host| host.name.clone()).collect();
        Self { role: selection.list_role, hosts, carried: Mutex::default() }
    }

    /// The turn and the role with which the item's worker begins, if an earlier worker has passed it on.
    pub(super) fn carried(&self, index: usize) -> Option<(JournalTurn, CommandRole)> {
        let (turn, was_started) =
            self.carried.lock().expect("no holder panics").get(&index)?.clone();
        Some((turn, if was_started { CommandRole::Starter } else { CommandRole::Observer }))
    }
}

impl ActiveTask {
    /// The note that has the scheduler run the task again, if it needs another host or a slot.
    pub(super) fn handover(&self) -> Option<WorkerNote> {
        let plan = &self.turn.plan;
        let placement = (self.has_taken_over && self.is_ours_to_send()).then_some(plan.placement);
        let has_left = plan.host != self.context.host.name && !self.is_ours_to_send();
        ((has_left || placement.is_some()) && self.command.handovers.hosts.contains(&plan.host))
            .then(|| WorkerNote::HandOver(plan.host.clone(), placement))
    }

    pub(super) fn hand_over_if_needed(&self) {
        if let Some(note) = self.handover() {
            let mut carried = self.command.handovers.carried.lock().expect("no holder panics");
            carried.insert(self.context.index, (self.turn.clone(), self.was_started_here()));
            self.context.note(note);
        }
    }

    /// Whether the command only follows the job, so that Ctrl-C must leave the job as it is.
    pub(super) fn is_follower(&self) -> bool {
        self.command.handovers.role == ListRole::Follower
    }

    /// The policy of the server, unless it only moves a task that another command has asked for.
    pub(super) fn confining_server(&self) -> Option<&ServerPolicy> {
        self.command.server.as_deref().filter(|_| self.command.handovers.role != ListRole::Mover)
    }

    fn may_rebalance(&self) -> bool {
        self.command.handovers.role != ListRole::Observer
    }

    /// The host to which the turn has been withdrawn. No host can send a pinned task elsewhere.
    fn destination(&self, turn: &JournalTurn) -> Option<HostName> {
        let may_move = turn.plan.placement != TaskPlacement::Pinned || self.command.job.was_found();
        let name = turn.outcome.result.as_ref()?.moved_to.as_ref().filter(|_| may_move)?;
        name.parse().ok().filter(|host| *host != turn.plan.host)
    }

    /// Whether the turn has ended without a prompt, and its task is still to run.
    fn needs_next_try(&self, turn: &JournalTurn) -> bool {
        let Outcome { status, result, .. } = &turn.outcome;
        let is_abandoned = match result {
            Some(result) => result.abandoned && !turn.was_sent(),
            // A follower has written a tombstone for a start that its command did not live to finish.
            None => turn.was_sent() && !self.command.journal.has_live_owner(turn),
        };
        (turn.has_ended() && self.destination(turn).is_some())
            || (*status == Status::Skipped && is_abandoned && turn.is_of_list())
    }

    fn switch_to(&mut self, turn: JournalTurn) {
        self.turn = turn;
        self.next_event = 0;
        self.answered_approval = None;
    }
}

/// Keeps the scheduler informed of what one turn does on its host, and offers it while it is queued.
pub(super) struct QueuePlace {
    since: Instant,
    reported: Option<TurnActivity>,
    /// The turn's host cannot withdraw it, because its toybox is old or its disk is full.
    is_stuck: bool,
    /// Ends once the scheduler has chosen a host, with that host if it can run the turn.
    offer: Option<BoxFuture<'static, Option<HostName>>>,
}

impl QueuePlace {
    pub fn new() -> Self {
        Self { since: Instant::now(), reported: None, is_stuck: false, offer: None }
    }

    pub fn report(&mut self, task: &ActiveTask) {
        let turn = &task.turn;
        let may_move = turn.has_runner() && turn.plan.placement != TaskPlacement::Pinned;
        let result = turn.outcome.result.as_ref();
        let waits_for_limit = result.is_some_and(|result| result.waiting_until.is_some());
        let activity = match turn.outcome.status {
            _ if !turn.was_sent() || !task.may_rebalance() => return,
            Status::Queued if may_move && !self.is_stuck => TurnActivity::Movable,
            Status::Queued => TurnActivity::Queued,
            _ if waits_for_limit => TurnActivity::Queued,
            _ => TurnActivity::Running,
        };
        if self.reported.replace(activity) != Some(activity) {
            let (offer, destination) = oneshot::channel();
            let vetted = || vet(task.command.clone(), turn.plan.clone(), destination).boxed();
            self.offer = (activity == TurnActivity::Movable).then(vetted);
            task.context.note(match activity {
                TurnActivity::Movable => WorkerNote::Offer(offer),
                _ => WorkerNote::Activity(activity),
            });
        }
    }

    /// Waits until a host has been chosen and checked. The turn is followed meanwhile, since that host
    /// may never answer. Safe to cancel.
    pub async fn destination(&mut self) -> Option<HostName> {
        let Some(offer) = &mut self.offer else { return std::future::pending().await };
        let destination = offer.await;
        self.offer = None;
        self.reported = None;
        destination
    }

    /// Asks the turn's host to give it up. The next poll shows the answer.
    pub async fn withdraw(&mut self, task: &ActiveTask, to: HostName) {
        let params = RunnerWithdraw { id: task.id().to_owned(), to: to.to_string() };
        if let Err(fault) = runner::send(task, ToyboxMethod::RunnerWithdraw, &params).await {
            tracing::info!(%fault, "the queued turn may not have been withdrawn");
            self.is_stuck = fault.code != FaultCode::LinkLost;
        }
    }

    /// Whether the turn is the next try of a moved task, which another machine should be about to send.
    pub fn awaits_another_machine(&self, task: &ActiveTask) -> bool {
        task.command.job.was_found()
            && task.turn.plan.try_number > 0
            && task.turn.outcome == Status::Unknown.into()
            && self.since.elapsed() < task.context.connection.options().connect_timeout
    }
}

/// The host that the scheduler chooses, unless it cannot run the plan. A withdrawal cannot be undone, so
/// the host gets the turn's inputs first: an attached file may have changed since the turn was queued.
async fn vet(
    command: Arc<CommandState>,
    plan: TurnPlan,
    chosen: oneshot::Receiver<WorkContext>,
) -> Option<HostName> {
    let destination = chosen.await.ok()?;
    let name = destination.host.name.clone();
    let Err(fault) = Box::pin(check_destination(&command, &plan, &destination)).await else {
        return Some(name);
    };
    destination.note(WorkerNote::UnfitDestination(name));
    destination
        .warn(Fault { message: format!("no queued task moves here: {fault}"), ..fault })
        .await;
    None
}

async fn check_destination(
    command: &CommandState,
    plan: &TurnPlan,
    destination: &WorkContext,
) -> Result<(), Fault> {
    command.host_refusal(&destination.host).map_or(Ok(()), Err)?;
    let toybox = destination.connection.builtin_session().await?.ok_or_else(super::needs_runner)?;
    toybox.require_features(&spec_for(plan, &destination.host)?)?;
    let reset = command.plan_limits.reset_time(&command.journal, &command.job.id, destination);
    if reset.await.is_some() {
        return Err(Fault::new(FaultCode::RateLimited, "its account has used up its limit"));
    }
    let holder = CacheHolder::Job(command.job.id.clone());
    command.stager.stage(destination, &plan.spec, &holder).await
}

/// Makes a withdrawn turn `skipped` in the journal that started it, where its task is still to run.
pub(super) fn explain_move(task: &ActiveTask, outcome: &mut Outcome) {
    let is_moved = outcome.result.as_ref().is_some_and(|result| result.moved_to.is_some());
    if let Some(fault) = outcome.error.as_mut().filter(|_| is_moved)
        && task.turn.plan.placement != TaskPlacement::Pinned
    {
        *fault = Fault::new(FaultCode::NotStarted, fault.message.clone());
        outcome.status = Status::Skipped;
    }
}

/// Ends a planned turn whose owner has died, unless another command has changed it first.
pub(super) async fn end_orphan(task: &mut ActiveTask) -> Result<(), Fault> {
    let fault = Fault::new(FaultCode::NotStarted, "the command ended before it started this");
    if !task.turn.is_of_list() {
        return task.drop_unsent(fault).await;
    }
    let mut ended = [task.turn.clone()];
    ended[0].apply(TaskEvent::Dropped(fault.hint(hint![JobWait, " starts it"])));
    ended[0].outcome.result = Some(TurnResult { abandoned: true, ..TurnResult::default() });
    task.command.journal.compare_and_swap(&mut ended).await?;
    task.reload().await
}

/// Goes on to the task's next try, which it plans if this command may. Returns whether there is one.
pub(super) async fn find_next_try(task: &mut ActiveTask) -> Result<bool, Fault> {
    let is_unselected = |host| !task.command.handovers.hosts.contains(&host);
    let is_found = task.command.job.was_found();
    let may_take = match task.command.handovers.role {
        ListRole::Mover => task.destination(&task.turn).is_some(),
        _ => task.may_rebalance(),
    };
    let may_plan =
        (may_take || is_found) && !task.destination(&task.turn).is_some_and(is_unselected);
    let owner = task.command.owner.as_ref().map(|owner| owner.name());
    let began = Instant::now();
    while task.needs_next_try(&task.turn) {
        if catch_up(task).await? {
            return Ok(true);
        } else if may_plan {
            task.has_taken_over = !is_found;
            return plan_next_try(task, owner).await;
        }
        let waits = task.command.until != FollowUntil::FirstStatus && !is_found;
        if !waits || task.destination(&task.turn).is_none() || began.elapsed() > MOVE_TIME {
            break;
        }
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
    Ok(false)
}

/// For a command that cancels the task: gives it the next try that a follower would otherwise send.
/// Returns whether there is one to cancel.
pub(super) async fn find_try_to_cancel(task: &mut ActiveTask) -> Result<bool, Fault> {
    if !task.needs_next_try(&task.turn) {
        return Ok(false);
    }
    Ok(catch_up(task).await? || plan_next_try(task, None).await?)
}

/// Switches to what the journal has, if another command has gone on with the task.
async fn catch_up(task: &mut ActiveTask) -> Result<bool, Fault> {
    let latest = task.command.journal.latest_turn(&task.command.job.id, &task.turn).await?;
    let has_changed = latest.plan != task.turn.plan;
    // Competing commands must decide by the same row, which no longer changes once it has ended.
    if has_changed || latest.has_ended() {
        task.switch_to(latest);
    }
    Ok(has_changed)
}

/// Journals the next try, unless another command is first, and switches to whichever try is stored.
async fn plan_next_try(task: &mut ActiveTask, owner: Option<String>) -> Result<bool, Fault> {
    let job = &task.command.job;
    let journal = &task.command.journal;
    if !task.needs_next_try(&task.turn) {
        return Ok(false);
    }
    let mut next = task.turn.clone();
    next.apply(TaskEvent::Replanned { owner });
    match task.destination(&task.turn).filter(|host| task.command.handovers.hosts.contains(host)) {
        Some(host) if job.was_found() => {
            next.plan.host = host;
            next.plan.assign_id(&job.request_id);
            next.apply(TaskEvent::Sent(ExecutorKind::Runner));
            next.apply(TaskEvent::Reported { outcome: Status::Unknown.into(), duration_ms: None });
        }
        None if job.was_found() => return Ok(false),
        Some(host) => {
            next.plan.host = host;
            next.plan.placement = TaskPlacement::Assigned;
        }
        None if next.plan.placement == TaskPlacement::Pinned => {}
        None => next.plan.placement = TaskPlacement::Pooled,
    }
    // `job retry` makes the same choice, so that one of the two fails if they compete.
    match task.turn.may_have_left_files() {
        true => journal.append_turns(&job.id, &mut [(&task.turn, next)], None).await?,
        false => journal.compare_and_swap(&mut [next]).await?,
    };
    let latest = journal.latest_turn(&job.id, &task.turn).await?;
    task.switch_to(latest);
    Ok(true)
}
