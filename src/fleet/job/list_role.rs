//! Decides what a command may do for the tasks of a list: move them, and send those left unsent.

use std::collections::HashMap;
use std::sync::Arc;

use super::selection::ListRole;
use super::{FollowUntil, JobManager, JobSelection};
use crate::journal::{JournalTurn, TaskPlacement};

impl JobManager {
    pub(super) fn choose_list_role(&self, selection: &mut JobSelection, until: FollowUntil) {
        if until == FollowUntil::FirstStatus || !selection.is_list() {
            return;
        }
        if selection.owner.is_some() {
            selection.list_role = ListRole::Owner;
        } else if let Ok(owner) = self.journal.new_list_owner() {
            // On a full disk there is no owner, and the command still follows the job.
            selection.owner = Some(Arc::new(owner));
            let is_server = selection.server_policy.is_some();
            selection.list_role = if is_server { ListRole::Mover } else { ListRole::Follower };
        }
    }
}

impl JobSelection {
    fn is_list(&self) -> bool {
        let is_of_list =
            |turn: &JournalTurn| turn.is_of_list() || turn.plan.placement != TaskPlacement::Pinned;
        self.turns.iter().any(is_of_list)
    }

    /// Whether one command must follow all of the tasks, in order to move them or to stop the losers.
    pub(in crate::fleet) fn is_followed_as_a_whole(&self) -> bool {
        self.is_list() || self.is_race()
    }

    /// Whether the command that runs this selection could send a moved task that it has not planned.
    pub(in crate::fleet) fn may_move_tasks_of_others(&self) -> bool {
        self.owner.is_none() && self.is_list()
    }

    /// How the scheduler places each turn, or `None` if it is not this command's to send. A server
    /// gives a host only as many assigned tasks as it has slots, and pools the rest. A later
    /// try is not pooled, since its host was chosen to avoid one that has failed.
    pub(super) fn placements(&self) -> Vec<Option<TaskPlacement>> {
        let mut free_slots: HashMap<_, _> =
            self.hosts.iter().map(|host| (&host.name, host.slots)).collect();
        let place = |turn: &JournalTurn| {
            let placement = self.is_ours_to_send(turn).then_some(turn.plan.placement)?;
            let slots = free_slots.get_mut(&turn.plan.host).expect("a turn's host is selected");
            let must_wait = placement != TaskPlacement::Pooled
                && std::mem::replace(slots, slots.saturating_sub(1)) == 0;
            let is_pooled = must_wait
                && placement == TaskPlacement::Assigned
                && turn.plan.try_number == 0
                && self.server_policy.is_some();
            Some(if is_pooled { TaskPlacement::Pooled } else { placement })
        };
        self.turns.iter().map(place).collect()
    }
}
