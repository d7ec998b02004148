//! Stores turns that were started from another journal and have been found on their hosts.

use std::collections::{HashMap, HashSet};

use super::jobs::insert_host;
use super::turns::{CURRENT, ON_HOST, insert_turns, select};
use super::{Job, Journal, JournalTurn, SyncLevel};
use crate::inventory::{Host, HostName};
use crate::protocol::{Fault, JobId};

impl Journal {
    /// Appends each turn that the journal lacks to its task, unless the journal has a later try. A turn
    /// of an unknown task is added only if the whole job was found on its hosts.
    pub async fn add_found_turns(
        &self,
        job: &Job,
        host: &Host,
        turns: &mut [JournalTurn],
    ) -> Result<(), Fault> {
        self.write_with_sync(SyncLevel::Normal, |db| {
            let known = select(db, ON_HOST, &[&job.id, host.name.as_str()])?;
            let ids: HashSet<_> = known.iter().map(|turn| &turn.plan.spec.id).collect();
            let try_key = |turn: &JournalTurn| (task_key(turn), turn.plan.request_id.clone());
            let tries: HashMap<_, _> =
                known.iter().map(|turn| (try_key(turn), turn.plan.try_number)).collect();
            let mut positions: HashMap<_, _> =
                known.iter().map(|turn| (task_key(turn), turn.position)).collect();
            let first_free = "SELECT coalesce(max(position) + 1, 0) FROM turns WHERE job = ?";
            let mut next = db.query_row(first_free, [&job.id], |row| row.get(0))?;
            for turn in turns {
                let is_old = tries.get(&try_key(turn)) > Some(&turn.plan.try_number);
                let has_task = job.was_found() || positions.contains_key(&task_key(turn));
                if has_task && !is_old && !ids.contains(&turn.plan.spec.id) {
                    turn.position = *positions.entry(task_key(turn)).or_insert(next);
                    next = next.max(turn.position + 1);
                    insert_host(db, &job.id, host)?;
                    insert_turns(db, &job.id, std::slice::from_mut(turn))?;
                }
            }
            Ok(())
        })
        .await
    }

    /// Adds the hosts and the tasks that a job which was found on its hosts does not have yet.
    pub async fn add_missing_tasks(
        &self,
        job: &JobId,
        hosts: &[Host],
        turns: &mut [JournalTurn],
    ) -> Result<(), Fault> {
        self.write(|db| {
            hosts.iter().try_for_each(|host| insert_host(db, job, host))?;
            let known = select(db, CURRENT, &[job])?;
            let next = known.last().map_or(0, |turn| turn.position + 1);
            let known: HashSet<_> = known.iter().map(task_key).collect();
            let new = turns.iter_mut().filter(|turn| !known.contains(&task_key(turn)));
            for (position, turn) in (next..).zip(new) {
                turn.position = position;
                insert_turns(db, job, std::slice::from_mut(turn))?;
            }
            Ok(())
        })
        .await
    }
}

/// Identifies a task across journals, in which its position can differ.
fn task_key(turn: &JournalTurn) -> (HostName, Option<String>) {
    (turn.plan.host.clone(), turn.plan.task.clone())
}
