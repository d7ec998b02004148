//! Turns that were started from another journal, and have been found on their hosts.

use std::collections::{HashMap, HashSet};

use super::jobs::insert_host;
use super::turns::{CURRENT, insert_turns, select, select_on};
use super::{Job, Journal, Turn};
use crate::inventory::Host;
use crate::protocol::Fault;

impl Journal {
    /// Adds the turns found on `host` that are news. Each goes to the end of its task; or, in a job
    /// that was itself found on its hosts, may begin a task.
    pub async fn adopt(&self, job: &Job, host: &Host, turns: &mut [Turn]) -> Result<(), Fault> {
        self.write(|db| {
            let known = select_on(db, &job.id, &host.name)?;
            let ids: HashSet<_> = known.iter().map(|turn| &turn.plan.spec.id).collect();
            let task = |turn: &Turn| (turn.plan.host.clone(), turn.plan.task.clone());
            let tries: HashMap<_, _> = known
                .iter()
                .map(|turn| ((task(turn), turn.plan.round.clone()), turn.plan.retry))
                .collect();
            let mut positions: HashMap<_, _> =
                known.iter().map(|turn| (task(turn), turn.position)).collect();
            let mut next = db.query_row(
                "SELECT coalesce(max(position) + 1, 0) FROM turns WHERE job = ?",
                [&job.id],
                |row| row.get(0),
            )?;
            for turn in turns {
                let is_old = tries
                    .get(&(task(turn), turn.plan.round.clone()))
                    .is_some_and(|retry| *retry > turn.plan.retry);
                let has_task = job.was_found() || positions.contains_key(&task(turn));
                if has_task && !is_old && !ids.contains(&turn.plan.spec.id) {
                    turn.position = *positions.entry(task(turn)).or_insert(next);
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
    pub async fn complete(
        &self,
        job: &str,
        hosts: &[Host],
        turns: &mut [Turn],
    ) -> Result<(), Fault> {
        self.write(|db| {
            hosts.iter().try_for_each(|host| insert_host(db, job, host))?;
            let known = select(db, job, CURRENT)?;
            let mut position = known.last().map_or(0, |turn| turn.position + 1);
            let known: HashSet<_> =
                known.into_iter().map(|turn| (turn.plan.host, turn.plan.task)).collect();
            for turn in turns
                .iter_mut()
                .filter(|turn| !known.contains(&(turn.plan.host.clone(), turn.plan.task.clone())))
            {
                (turn.position, position) = (position, position + 1);
                insert_turns(db, job, std::slice::from_mut(turn))?;
            }
            Ok(())
        })
        .await
    }
}
