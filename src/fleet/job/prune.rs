//! Clears finished jobs from their hosts and from the journal.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use indexmap::IndexMap;
use serde_json::{Value, json};

use super::task::Task;
use super::{Jobs, Shared, Until, View};
use crate::fleet::board::Item;
use crate::fleet::run::Roster;
use crate::fleet::{CALL_TIMEOUT, Report, Visit};
use crate::inventory::Host;
use crate::journal::{Placement, Stage, Turn};
use crate::protocol::runner::Id;
use crate::protocol::{Code, Fault, Outcome, Status};
use crate::turn::checkout::{self, Removal};

impl Jobs {
    /// Removes the worktrees, snapshots and runner records of each task that has ended, and forgets
    /// each job of which nothing is left. Forced, it also forgets tasks whose end or host is unknown.
    pub async fn prune(&self, views: Vec<View>, removal: Removal) -> Result<Report, Fault> {
        // One roster for all the jobs, so that a dead host is waited for once.
        let (mut hosts, mut items, mut parts) = (IndexMap::new(), Vec::new(), Vec::new());
        let mut whole = HashSet::new();
        for view in views {
            let history = self.journal.history(&view.job.id).await?;
            let by_name: HashMap<_, _> = view.hosts.iter().map(|host| (&host.name, host)).collect();
            let positions: HashSet<_> = view.turns.iter().map(|turn| turn.position).collect();
            let is_chosen = |turn: &Turn| {
                positions.contains(&turn.position) && by_name.contains_key(&turn.plan.host)
            };
            whole.extend(history.iter().all(is_chosen).then(|| view.job.id.clone()));

            // A task that was run again may have been on several hosts.
            let mut tasks = IndexMap::<_, Vec<_>>::new();
            for turn in history.into_iter().filter(is_chosen) {
                tasks.entry((turn.position, turn.plan.host.clone())).or_default().push(turn);
            }
            let shared = self.shared(&view, Until::Now);
            for ((_, name), turns) in tasks {
                let host = by_name[&name];
                let entry = hosts.entry(json!([host.name, host.route, host.launch]).to_string());
                let index = entry.index();
                entry.or_insert_with(|| Arc::new(Host::clone(host)));
                let was_sent = turns.iter().any(|turn| turn.plan.stage != Stage::Planned);
                items.push(Item {
                    host: index,
                    task: turns[0].plan.task.clone(),
                    placement: was_sent.then_some(Placement::Pinned),
                });
                parts.push((shared.clone(), turns));
            }
        }

        let work = |visit: Visit| {
            let (shared, turns) = parts[visit.index].clone();
            async move {
                let job = shared.job.id.clone();
                match clear(shared, visit, turns, removal).await {
                    Ok(()) => Ok(Outcome::ok(json!({"job": job}))),
                    Err(fault) if fault.code.is_unfit_host() => Err(fault),
                    Err(fault) => Err(kept(&job, fault)),
                }
            }
        };
        let report = self
            .fleet
            .each_item(Roster::new(hosts.into_values().collect(), items), CALL_TIMEOUT, work)
            .await;

        for (entry, (shared, _)) in report.entries.iter().zip(&parts) {
            let is_given_up =
                removal == Removal::Forced && entry.outcome.status == Status::Unreachable;
            if entry.outcome.status != Status::Ok && !is_given_up {
                whole.remove(&shared.job.id);
            }
        }
        self.journal.remove_jobs(&whole).await?;
        Ok(report)
    }
}

fn kept(job: &str, fault: Fault) -> Fault {
    let fault = Fault { message: format!("job {job}: {fault}"), ..fault };
    match fault.code {
        Code::UnsavedChanges => fault.hint(format!(
            "keep them with `codex-fleet job commit {job} --branch NAME -m TEXT`, or drop them \
             with `codex-fleet job prune {job} --force`"
        )),
        _ => fault,
    }
}

async fn clear(
    shared: Arc<Shared>,
    mut visit: Visit,
    turns: Vec<Turn>,
    removal: Removal,
) -> Result<(), Fault> {
    let mut sent = Vec::new();
    for turn in turns {
        let mut task = Task::new(shared.clone(), turn, visit);
        task.reach_and_look().await?;
        let status = task.turn.outcome.status;
        if status.is_live() || (status == Status::Unknown && removal != Removal::Forced) {
            return Err(Fault::new(Code::NotStarted, format!("kept: a turn is {status}")));
        }
        sent.extend(Some(task.turn.plan).filter(|plan| plan.stage != Stage::Planned));
        visit = task.visit;
    }
    for place in sent.iter().map(|plan| &plan.spec.workspace.checkout_id).collect::<BTreeSet<_>>() {
        checkout::remove(&visit.site, place, removal).await?;
    }
    for plan in sent.into_iter().filter(|plan| plan.stage != Stage::Supervised) {
        match visit.site.session().await {
            // Its toybox has been uninstalled.
            Err(fault) if fault.code == Code::ToyboxMissing => {}
            session => drop(session?.call::<Value>("runner.prune", Id { id: plan.spec.id }).await?),
        }
    }
    Ok(())
}
