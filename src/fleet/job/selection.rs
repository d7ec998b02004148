//! The part of a job that a command acts on: some of its hosts, and the current turn of each task.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use dashmap::DashSet;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::fleet::run::WorkList;
use crate::fleet::scheduler::WorkItem;
use crate::inventory::{self, Host, HostName};
use crate::journal::{Job, JournalTurn, TurnOwner};
use crate::protocol::{Fault, FaultCode, RecordId};

/// What a command may do for the tasks of a list, beside sending those that it has planned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ListRole {
    /// Nothing.
    Observer,
    /// It waits for turns that it has planned. It moves queued tasks, and takes over unsent ones.
    Owner,
    /// As `Owner`, but it has planned nothing, so Ctrl-C cancels nothing.
    Follower,
    /// A server that has planned nothing. It moves queued tasks as they were asked for. It takes over no
    /// unsent one, since a look at a job must not start work.
    Mover,
}

#[derive(Clone)]
pub struct JobSelection {
    pub job: Job,
    pub hosts: Vec<Host>,
    pub turns: Vec<JournalTurn>,
    /// Hosts on which nothing new may start, and why.
    pub(super) unusable: HashMap<HostName, Fault>,
    /// A rerun is sent even into a plan's limit that the journal knows of.
    pub(super) is_rerun: bool,
    /// This command sends the planned turns that name this owner.
    pub(super) owner: Option<Arc<TurnOwner>>,
    pub(super) list_role: ListRole,
    pub(in crate::fleet) server_policy: Option<Arc<ServerPolicy>>,
}

/// Set by the MCP server and the dashboard. Their turns run within the hosts' settings, whatever was
/// asked, and hold their approvals for a person. A task that they only move stays as it is.
pub(in crate::fleet) struct ServerPolicy {
    /// Each token is canceled with the fleet, or alone when the server drops its host.
    pub host_cancellations: HashMap<HostName, CancellationToken>,
    /// Gets the index of a task each time that its status has been read.
    pub status_reads: mpsc::UnboundedSender<usize>,
    /// Gets the id of each turn that the server has sent within the hosts' settings.
    pub confined_turns: Arc<DashSet<RecordId>>,
}

impl JobSelection {
    pub(super) fn new(job: Job, hosts: Vec<Host>, turns: Vec<JournalTurn>) -> Self {
        Self {
            job,
            hosts,
            turns,
            unusable: HashMap::new(),
            is_rerun: false,
            owner: None,
            list_role: ListRole::Observer,
            server_policy: None,
        }
    }

    /// Keeps the tasks that are on these hosts and, if any are named, have one of these names.
    pub fn narrow(&mut self, pattern: Option<&str>, tasks: &[String]) -> Result<(), Fault> {
        let job = self.job.id.clone();
        if let Some(pattern) = pattern {
            let in_job = |fault: Fault| Fault { message: format!("job {job}: {fault}"), ..fault };
            let names = inventory::select_by_pattern(pattern, &self.hosts).map_err(Fault::from);
            self.keep_hosts(&names.map_err(in_job)?.into_iter().collect());
        }
        let known: HashSet<_> =
            self.turns.iter().filter_map(|turn| turn.plan.task.as_deref()).collect();
        if let Some(unknown) = tasks.iter().find(|task| !known.contains(task.as_str())) {
            let message = format!("job {job} has no task {unknown:?} on these hosts");
            return Err(Fault::new(FaultCode::BadRequest, message)
                .hint(format!("`codex-fleet job show {job}` lists its tasks")));
        }
        self.turns.retain(|turn| {
            tasks.is_empty() || turn.plan.task.as_ref().is_some_and(|name| tasks.contains(name))
        });
        if self.turns.is_empty() {
            let message = format!("job {job} has no task on these hosts");
            return Err(Fault::new(FaultCode::BadRequest, message));
        }
        Ok(())
    }

    pub fn keep_hosts(&mut self, names: &HashSet<HostName>) {
        self.hosts.retain(|host| names.contains(&host.name));
        self.turns.retain(|turn| names.contains(&turn.plan.host));
    }

    /// Replaces the turns with those of `turns` that belong to the selected tasks and hosts.
    pub(super) fn replace_turns(&mut self, mut turns: Vec<JournalTurn>) {
        let positions: HashSet<_> = self.turns.iter().map(|turn| turn.position).collect();
        let hosts: HashSet<_> = self.hosts.iter().map(|host| &host.name).collect();
        turns.retain(|turn| positions.contains(&turn.position) && hosts.contains(&turn.plan.host));
        self.turns = turns;
    }

    /// Whether the answers must fit a schema.
    pub fn is_structured(&self) -> bool {
        self.turns.iter().any(|turn| turn.plan.spec.checks.output_schema.is_some())
    }

    pub(in crate::fleet) fn is_ours_to_send(&self, turn: &JournalTurn) -> bool {
        self.owner.as_ref().is_some_and(|owner| owner.is_to_send(turn))
    }

    pub(super) fn work_list(&self) -> WorkList {
        let indexes: HashMap<_, _> =
            self.hosts.iter().enumerate().map(|(index, host)| (&host.name, index)).collect();
        let item = |turn: &JournalTurn| WorkItem {
            task: turn.plan.task.clone(),
            ..WorkItem::pinned(indexes[&turn.plan.host])
        };
        let hosts = self.hosts.iter().cloned().map(Arc::new).collect();
        let items = self.turns.iter().map(item).collect();
        WorkList { job: Some(self.job.id.clone()), ..WorkList::new(hosts, items) }
    }
}
