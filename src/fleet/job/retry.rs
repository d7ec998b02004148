//! Plans a new try of a job's tasks: of those that never started, or of all that did not end well.

use std::collections::HashSet;
use std::sync::Arc;

use super::{JobManager, JobSelection};
use crate::journal::{JournalTurn, TaskEvent, TaskPlacement, TurnOwner};
use crate::protocol::{Fault, Outcome, RecordId, Status};

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum RetryMode {
    /// Only the tasks whose prompt was never sent.
    Unsent,
    /// Also the tasks that did not end well, though their prompt may have reached the model.
    Rerun,
}

impl RetryMode {
    pub fn takes(self, outcome: &Outcome) -> bool {
        outcome.never_started()
            || (self == Self::Rerun && outcome.status != Status::Ok && !outcome.status.is_live())
    }
}

impl JobManager {
    /// Plans the new tries and narrows the selection to them; [`JobManager::run`] then starts them. Returns
    /// how many tasks were left out that only a rerun would take.
    pub async fn retry(
        &self,
        selection: &mut JobSelection,
        mode: RetryMode,
    ) -> Result<usize, Fault> {
        self.load_latest(selection).await?;
        self.refresh(selection).await?;
        self.replan(selection, mode).await?;
        let all = selection.clone();
        selection.turns.retain(|turn| all.is_ours_to_send(turn));
        Ok(all.turns.iter().filter(|turn| RetryMode::Rerun.takes(&turn.outcome)).count())
    }

    pub(super) async fn replan(
        &self,
        selection: &mut JobSelection,
        mode: RetryMode,
    ) -> Result<(), Fault> {
        let is_list = selection.turns.iter().any(JournalTurn::is_of_list);
        let owner = self.new_owner(is_list)?;
        // The hosts that took a task of the job and then could not send its prompt.
        let has_failed = |turn: &&JournalTurn| turn.has_runner() && turn.outcome.never_started();
        let failed = selection.turns.iter().filter(has_failed);
        let failing: HashSet<_> = failed.map(|turn| &turn.plan.host).collect();
        let mut other_hosts =
            selection.hosts.iter().filter(|host| !failing.contains(&host.name)).cycle();
        let mut replaced = Vec::new();
        let mut appended = Vec::new();
        for turn in &selection.turns {
            let is_orphan = turn.is_planned() && !self.journal.has_live_owner(turn);
            if !is_orphan && !mode.takes(&turn.outcome) {
                continue;
            }
            let never_started = is_orphan || turn.outcome.never_started();
            let mut next = turn.clone();
            next.apply(TaskEvent::Replanned { owner: Some(owner.name()) });
            // A reply must stay on the host that has its thread.
            if turn.plan.request_id != selection.job.request_id {
                next.plan.placement = TaskPlacement::Pinned;
            }
            if !never_started && shares_its_checkout(turn) {
                // The edits stay in the checkout. With no turn id, the new try keeps the checkout id.
                next.plan.spec.id = RecordId::default();
            } else if never_started
                && next.plan.placement == TaskPlacement::Assigned
                && failing.contains(&turn.plan.host)
                && let Some(other) = other_hosts.next()
            {
                tracing::debug!(from = %turn.plan.host, to = %other.name, "the new try moves");
                next.plan.host = other.name.clone();
            }
            // The old turn keeps its row if `job prune` may have to remove its files from the host.
            match turn.may_have_left_files() {
                true => appended.push((turn, next)),
                false => replaced.push(next),
            }
        }
        self.journal.compare_and_swap(&mut replaced).await?;
        self.journal.append_turns(&selection.job.id, &mut appended, None).await?;
        selection.is_rerun = mode == RetryMode::Rerun;
        selection.owner = Some(Arc::new(owner));
        self.reload(selection).await
    }

    /// The owner of this command's turns. A follower may send what it leaves of a task list, unless it
    /// is a rollout, whose limits the follower would not know.
    pub(super) fn new_owner(&self, is_list: bool) -> Result<TurnOwner, Fault> {
        match is_list && !self.fleet.limits.is_rollout() {
            true => self.journal.new_list_owner(),
            false => self.journal.new_owner(),
        }
    }

    /// As [`Self::reload`], but a reply that never started counts as its task's current turn.
    pub(super) async fn load_latest(&self, selection: &mut JobSelection) -> Result<(), Fault> {
        selection.replace_turns(self.journal.latest_turns(&selection.job.id).await?);
        Ok(())
    }
}

fn shares_its_checkout(turn: &JournalTurn) -> bool {
    let result = turn.result();
    turn.plan.spec.workspace.worktree.is_none()
        || (result.changes.is_some() && result.worktree.is_none())
}
