//! A job, and the current turn of each task that a command is about.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::{Rerun, Served};
use crate::fleet::board::Item;
use crate::fleet::run::Roster;
use crate::inventory::{self, Host, HostName};
use crate::journal::{Job, Owner, Turn};
use crate::protocol::{Code, Fault};

#[derive(Clone)]
pub struct View {
    pub job: Job,
    pub hosts: Vec<Host>,
    pub turns: Vec<Turn>,
    /// Hosts on which nothing new may start, and why.
    pub(super) unusable: HashMap<HostName, Fault>,
    /// A rerun is sent even into a plan's limit that the journal knows of.
    pub(super) rerun: Rerun,
    /// The turns that name this owner are ours to start.
    pub(super) owner: Option<Arc<Owner>>,
    pub(in crate::fleet) served: Option<Arc<Served>>,
}

impl View {
    /// Keeps the tasks that are on these hosts and, if any are named, have one of these names.
    pub fn narrow(&mut self, pattern: Option<&str>, tasks: &[String]) -> Result<(), Fault> {
        let usage = |message: String| Fault::new(Code::BadRequest, message);
        if let Some(pattern) = pattern {
            let names = inventory::narrow(pattern, &self.hosts).map_err(Fault::from);
            let names = names
                .map_err(|it| Fault { message: format!("job {}: {it}", self.job.id), ..it })?;
            self.keep_hosts(&names.into_iter().collect());
        }
        let known: HashSet<_> =
            self.turns.iter().filter_map(|turn| turn.plan.task.as_deref()).collect();
        if let Some(unknown) = tasks.iter().find(|task| !known.contains(task.as_str())) {
            return Err(usage(format!(
                "job {} has no task {unknown:?} on these hosts",
                self.job.id
            ))
            .hint(format!("`codex-fleet job show {}` lists its tasks", self.job.id)));
        }
        self.turns.retain(|turn| {
            tasks.is_empty() || turn.plan.task.as_ref().is_some_and(|it| tasks.contains(it))
        });
        if self.turns.is_empty() {
            return Err(usage(format!("job {} has no task on these hosts", self.job.id)));
        }
        Ok(())
    }

    pub fn keep_hosts(&mut self, names: &HashSet<HostName>) {
        self.hosts.retain(|host| names.contains(&host.name));
        self.turns.retain(|turn| names.contains(&turn.plan.host));
    }

    /// Takes those of `turns` that belong to the view's tasks and hosts.
    pub(super) fn replace_turns(&mut self, mut turns: Vec<Turn>) {
        let positions: HashSet<_> = self.turns.iter().map(|turn| turn.position).collect();
        let hosts: HashSet<_> = self.hosts.iter().map(|host| &host.name).collect();
        turns.retain(|turn| positions.contains(&turn.position) && hosts.contains(&turn.plan.host));
        self.turns = turns;
    }

    /// Whether its answers must fit a schema.
    pub fn is_structured(&self) -> bool {
        self.turns.iter().any(|turn| turn.plan.spec.checks.output_schema.is_some())
    }

    pub(in crate::fleet) fn is_ours_to_start(&self, turn: &Turn) -> bool {
        turn.awaits(self.owner.as_deref())
    }

    pub(super) fn roster(&self) -> Roster {
        let places: HashMap<_, _> =
            self.hosts.iter().enumerate().map(|(n, host)| (&host.name, n)).collect();
        let item = |turn: &Turn| Item {
            task: turn.plan.task.clone(),
            ..Item::pinned(places[&turn.plan.host])
        };
        let hosts = self.hosts.iter().cloned().map(Arc::new).collect();
        Roster {
            job: Some(self.job.id.clone()),
            ..Roster::new(hosts, self.turns.iter().map(item).collect())
        }
    }
}
