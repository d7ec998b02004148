//! Plans a job's tasks again: those that never started, and on request those that did not end well.

use std::collections::HashSet;
use std::sync::Arc;

use super::{Jobs, View};
use crate::inventory::HostName;
use crate::journal::{Placement, Stage, Turn};
use crate::protocol::{Fault, Outcome, Status};

/// Whether prompts that may have reached the model are sent again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rerun {
    No,
    Yes,
}

impl Rerun {
    /// Whether a task that stands so is tried again.
    pub fn takes(self, outcome: &Outcome) -> bool {
        outcome.never_started()
            || (self == Self::Yes && outcome.status != Status::Ok && !outcome.status.is_live())
    }
}

impl Jobs {
    /// Plans the tasks that never started anew, or with `rerun` all that did not end well, and
    /// narrows the view to them. [`Jobs::run`] starts them. Gives how many that did not end well are left out.
    pub async fn retry(&self, view: &mut View, rerun: Rerun) -> Result<usize, Fault> {
        self.load_latest(view).await?;
        self.refresh(view).await?;
        self.replan(view, rerun).await?;
        let ours = view.clone();
        view.turns.retain(|turn| ours.is_ours_to_start(turn));
        Ok(ours.turns.iter().filter(|turn| Rerun::Yes.takes(&turn.outcome)).count())
    }

    pub(super) async fn replan(&self, view: &mut View, rerun: Rerun) -> Result<(), Fault> {
        let owner = self.journal.new_owner()?;
        let troubled = troubled_hosts(view);
        let mut others = view.hosts.iter().filter(|host| !troubled.contains(&host.name)).cycle();
        let mut replaced = Vec::new();
        let mut followed = Vec::new();
        for turn in &view.turns {
            let is_orphan = turn.is_planned() && !self.journal.has_live_owner(turn);
            if !is_orphan && !rerun.takes(&turn.outcome) {
                continue;
            }
            let never_started = is_orphan || turn.outcome.never_started();
            // A turn that its host has had keeps its row, so that `job prune` finds what it left there.
            let has_left_nothing = turn.plan.stage == Stage::Planned
                || (turn.outcome.status.is_unstarted() && turn.plan.stage != Stage::Taken);
            let mut next = turn.clone();
            next.outcome = Status::Queued.into();
            next.duration_ms = None;
            next.plan.stage = Stage::Planned;
            next.plan.owner = Some(owner.name());
            // A claim or a runner has spent the turn's id.
            next.plan.retry += u32::from(turn.plan.stage == Stage::Supervised || !has_left_nothing);
            if turn.plan.round != view.job.request_id {
                next.plan.placement = Placement::Pinned;
            }
            if !never_started && shares_its_checkout(turn) {
                // Its edits stay in that checkout, so the checkout's id must outlast the turn's.
                next.plan.spec.id.clear();
            } else if never_started
                && next.plan.placement == Placement::Dealt
                && troubled.contains(&turn.plan.host)
                && let Some(other) = others.next()
            {
                next.plan.host = other.name.clone();
            }
            if has_left_nothing { replaced.push(next) } else { followed.push((turn, next)) }
        }
        self.journal.swap(&mut replaced).await?;
        self.journal.follow_up(&view.job.id, &mut followed, None).await?;
        view.rerun = rerun;
        view.owner = Some(Arc::new(owner));
        self.reload(view).await
    }

    /// Brings the view's tasks up to date with the journal.
    pub async fn reload(&self, view: &mut View) -> Result<(), Fault> {
        view.replace_turns(self.journal.turns(&view.job.id).await?);
        Ok(())
    }

    /// As [`Self::reload`], with each reply that never started in place of the turn before it.
    pub(super) async fn load_latest(&self, view: &mut View) -> Result<(), Fault> {
        view.replace_turns(self.journal.latest_turns(&view.job.id).await?);
        Ok(())
    }
}

/// The hosts that took a task of the job and then could not send its prompt.
fn troubled_hosts(view: &View) -> HashSet<&HostName> {
    let failed = view
        .turns
        .iter()
        .filter(|turn| turn.plan.stage == Stage::Taken && turn.outcome.never_started());
    failed.map(|turn| &turn.plan.host).collect()
}

fn shares_its_checkout(turn: &Turn) -> bool {
    let result = turn.result();
    turn.plan.spec.workspace.worktree.is_none()
        || (result.changes.is_some() && result.worktree.is_none())
}
