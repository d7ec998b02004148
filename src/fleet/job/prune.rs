//! Clears finished jobs from their hosts and from the journal.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{Jobs, View};
use crate::fleet::{CALL_TIMEOUT, Report, Visit};
use crate::journal::{Stage, Turn};
use crate::protocol::runner::Id;
use crate::protocol::{Code, Fault, Outcome, Status};
use crate::turn::checkout::{self, Removal};

impl Jobs {
    /// Removes the worktrees, snapshots and runner records of each task that has ended, and forgets
    /// the job once none of it is left. Forced, it also forgets tasks whose end or host is unknown.
    pub async fn prune(&self, mut view: View, removal: Removal) -> Result<Report, Fault> {
        self.refresh(&mut view).await?;
        let history = self.journal.history(&view.job.id).await?;
        let work = |visit: Visit| {
            let current = &view.turns[visit.index];
            let first = history.partition_point(|turn| turn.position < current.position);
            let turns =
                history[first..].iter().take_while(|turn| turn.position == current.position);
            let sent = turns.filter(|turn| {
                turn.plan.stage != Stage::Planned && turn.plan.host == visit.host.name
            });
            let (clearing, job) = (
                clear(visit.site.clone(), current.outcome.status, sent.cloned().collect(), removal),
                view.job.id.clone(),
            );
            async move {
                match clearing.await {
                    Ok(()) => Ok(Outcome::ok(json!({"job": job}))),
                    Err(fault) => Err(Fault { message: format!("job {job}: {fault}"), ..fault }),
                }
            }
        };
        let report = self.fleet.each_item(view.roster(), CALL_TIMEOUT, work).await;

        let is_gone = |(entry, turn): (&std::sync::Arc<crate::fleet::Entry>, &Turn)| {
            let is_out_of_reach =
                entry.outcome.status == Status::Unreachable && !turn.outcome.status.is_live();
            entry.outcome.status == Status::Ok || (removal == Removal::Forced && is_out_of_reach)
        };
        let tasks: BTreeSet<_> = history.iter().map(|turn| turn.position).collect();
        if view.turns.len() == tasks.len() && report.entries.iter().zip(&view.turns).all(is_gone) {
            self.journal.remove_job(&view.job.id).await?;
        }
        Ok(report)
    }
}

async fn clear(
    site: crate::session::Site,
    status: Status,
    turns: Vec<Turn>,
    removal: Removal,
) -> Result<(), Fault> {
    if status.is_live() || (status == Status::Unknown && removal != Removal::Forced) {
        return Err(Fault::new(Code::NotStarted, format!("kept: the task is {status}")));
    }
    for place in turns.iter().map(|turn| &turn.plan.request.place).collect::<BTreeSet<_>>() {
        checkout::remove(&site, place, removal).await?;
    }
    for turn in turns.iter().filter(|turn| turn.plan.stage != Stage::Supervised) {
        let id = Id { id: turn.plan.request.id.clone() };
        match site.session().await {
            // Its toybox has been uninstalled.
            Err(fault) if fault.code == Code::ToyboxMissing => {}
            session => drop(session?.call::<Value>("runner.prune", id).await?),
        }
    }
    Ok(())
}
