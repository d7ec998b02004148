//! The job API for the long-running servers, MCP and the dashboard.
//!
//! It receives their starts and replies, confines each to the server's [`HostScope`], and returns
//! the job's state. The [`JobMonitor`] keeps the turns running between calls.

mod functions;
mod history;
mod monitor;
mod request;
mod review;
mod scope;
mod steer;

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use self::monitor::FollowerWork;
pub use self::monitor::activity::{JobNeeds, LiveTurnCounts};
pub use self::monitor::{
    EventSink, JobMonitor, JobOverview, JobState, TurnKey, entry_with_approval, pause_between_polls,
};
pub use self::request::JobRequest;
pub use self::scope::HostScope;
use super::job::{FollowUntil, JobManager, JobSelection, JobSpec};
use super::pool::{ConnectionKey, PoolClient};
use super::{Fleet, ResultAudience, TURN_TIMEOUT};
use crate::codex::fork_would_drop;
use crate::inventory::{Host, HostSelection};
use crate::ops::folders::SubfolderPath;
use crate::protocol::{
    ApprovalHandling, Fault, FaultCode, RequestId, SandboxMode, ThreadSpec, TurnOptions,
};
use crate::session::HostConnection;

const QUESTION_PREFACE: &str = "Another agent works in this repository, and has a question about your task. \
    You are a read-only copy, and the task itself goes on elsewhere. Answer from what you have done and \
    still mean to do, and do none of the work.";

#[derive(Clone)]
pub struct FleetService {
    /// For work that ends within one call. Pass it only hosts from `scope` and jobs from `monitor`.
    pub jobs: JobManager,
    pub scope: Arc<HostScope>,
    pub monitor: Arc<JobMonitor>,
    pool: Arc<PoolClient>,
}

impl FleetService {
    pub fn new(
        jobs: JobManager,
        selection: &HostSelection,
        sink: Option<EventSink>,
    ) -> Result<Self, Fault> {
        let cancel = jobs.fleet.cancel.child_token();
        let audience = jobs.fleet.audience;
        let fleet = Fleet { cancel: cancel.clone(), audience, ..jobs.fleet.without_reporting() };
        let jobs = JobManager { fleet, ..jobs };
        let scope = Arc::new(HostScope::new(selection)?);
        let monitor = Arc::new(JobMonitor::new(jobs.clone(), scope.clone(), sink));
        let pool = Arc::new(jobs.fleet.pool.new_client());
        let service = Self { jobs, scope, monitor, pool };

        let Self { scope, pool, .. } = service.clone();
        tokio::spawn(cancel.run_until_cancelled_owned(async move {
            scope.watch_inventory(|hosts| pool.retain_hosts(hosts)).await;
        }));
        Ok(service)
    }

    /// A connection that stays open until the host's settings change or the host leaves the scope.
    pub fn connection(&self, host: Host) -> HostConnection {
        self.pool.acquire(ConnectionKey::Name(host.name.clone()), &Arc::new(host))
    }

    pub fn queues(&self) -> super::deferred::FleetQueues {
        let inventory = self.scope.inventory_file().map(Path::to_owned);
        let queues = super::deferred::FleetQueues::new(self.jobs.fleet.clone());
        super::deferred::FleetQueues { inventory, ..queues }
    }

    /// Journals the job and starts it. Its turns take their rights only from the hosts' settings.
    pub async fn start(&self, mut job: JobSpec, hosts: &[Host]) -> Result<JobState, Fault> {
        let TurnOptions { model, effort, .. } = job.spec.options;
        job.spec.options = TurnOptions { model, effort, ..TurnOptions::default() };
        self.submit(job, hosts).await
    }

    /// Starts a job that puts a question to a read-only copy of one task's thread. The task, which may
    /// still be running, never sees it.
    pub async fn ask(
        &self,
        mut selection: JobSelection,
        question: &str,
        request_id: RequestId,
    ) -> Result<JobState, Fault> {
        self.check_workspace(&mut selection).await?;
        self.jobs.refresh(&mut selection).await?;
        let [turn] = &selection.turns[..] else {
            let message =
                format!("a question goes to one task, and this job has {}", selection.turns.len());
            return Err(Fault::new(FaultCode::BadRequest, message)
                .hint("choose one with `hosts` and `task`"));
        };
        let result = turn.result();
        let Some(of) = result.thread_id else {
            return Err(Fault::new(FaultCode::NotStarted, "the task has no thread yet")
                .hint("ask again once it has started"));
        };
        let host = self.scope.confine(&mut selection.clone())?[&turn.plan.host].clone();
        if let Some(profile) = result.permissions.as_ref().or(host.turn.permissions.as_ref()) {
            return Err(fork_would_drop(profile));
        }
        let prompt = format!("{QUESTION_PREFACE}\n\n{question}");
        let title = Some(format!("Question to {}: {question}", selection.job.id));
        let mut job = JobSpec { request_id: Some(request_id), title, ..JobSpec::of(prompt) };
        job.spec.thread = ThreadSpec::Fork { of };
        job.spec.options.sandbox = Some(SandboxMode::ReadOnly);
        self.submit(job, &[host]).await
    }

    async fn submit(&self, mut job: JobSpec, hosts: &[Host]) -> Result<JobState, Fault> {
        check_request_id(job.request_id.as_deref())?;
        let timeout = self.jobs.fleet.limits.timeout_or(TURN_TIMEOUT);
        job.spec.limits.approval_handling = ApprovalHandling::Hold;
        job.spec.limits.timeout_ms = timeout.map(|limit| limit.as_millis() as u64);
        job.waited = false;
        job.inventory = self.scope.inventory_file().map(Path::to_owned);
        let mut selection = self.jobs.submit(&job, hosts).await?;
        self.scope.confine(&mut selection)?;
        let (state, _) = self.monitor.run(FollowerWork::Run(selection)).await?;
        Ok(JobState { may_be_read_only: job.may_be_read_only(hosts), ..state })
    }

    /// Answers the question that each task waits on, or starts its next turn. That turn has only the
    /// permissions of its host's settings, even if the job was started with wider ones.
    pub async fn reply(
        &self,
        mut selection: JobSelection,
        prompt: Arc<str>,
        request_id: Option<RequestId>,
    ) -> Result<JobState, Fault> {
        check_request_id(request_id.as_deref())?;
        self.check_workspace(&mut selection).await?;
        self.monitor.follow(&mut selection).await?;
        self.check_answers(&selection).await?;
        let ids = selection.turns.iter().map(|turn| (turn.position, turn.plan.request_id.clone()));
        let earlier_ids: HashMap<_, _> =
            ids.filter(|(_, id)| Some(id) != request_id.as_ref()).collect();
        let reply = self.jobs.reply(selection, prompt, request_id, None, FollowUntil::End).await?;
        let (mut state, unheard) = self.monitor.run(FollowerWork::Reply(reply)).await?;
        // A task that is still on its earlier turn, and whose host is silent, may yet refuse the
        // reply. Without an error, that turn's answer would be taken for the answer to the reply.
        for (turn, entry) in state.selection.turns.iter().zip(&mut state.report.entries) {
            if unheard.contains(&turn.position)
                && earlier_ids.get(&turn.position) == Some(&turn.plan.request_id)
            {
                let fault = Fault::new(FaultCode::LinkLost, "the host has not taken the reply yet")
                    .hint("repeat the call with the same `requestId`, which sends nothing twice");
                Arc::make_mut(entry).outcome.error = Some(fault);
            }
        }
        Ok(state)
    }

    /// A person at the dashboard can approve any command, so some limits protect only against an agent.
    fn serves_agent(&self) -> bool {
        self.jobs.fleet.audience != ResultAudience::Person
    }

    /// Refuses a job that has another workspace than the server's, or a task in a forbidden folder.
    async fn check_workspace(&self, selection: &mut JobSelection) -> Result<(), Fault> {
        let current = self.scope.confine(selection)?;
        let job = &selection.job;
        let positions: HashSet<_> = selection.turns.iter().map(|turn| turn.position).collect();
        let history = self.jobs.journal.history(&job.id).await?;
        // Check first turns only: a reply's `cwd` is the absolute path that the first resolved to.
        let in_forbidden_folder = history.iter().filter(|turn| {
            let cwd = turn.plan.spec.workspace.cwd.as_ref();
            positions.contains(&turn.position)
                && turn.plan.request_id == job.request_id
                && cwd.is_some_and(|cwd| cwd.parse::<SubfolderPath>().is_err())
        });
        let has_moved = |host: &&Host| !host.launch.has_workspace_of(&current[&host.name].launch);
        let moved = selection.hosts.iter().filter(has_moved).map(|host| &host.name);
        let Some(name) = moved.chain(in_forbidden_folder.map(|turn| &turn.plan.host)).next() else {
            return Ok(());
        };
        let message = format!("job {} works outside this server's workspace on {name}", job.id);
        Err(Fault::new(FaultCode::BadRequest, message)
            .hint(format!("a person can reply with `codex-fleet job reply {}`", job.id)))
    }
}

fn check_request_id(id: Option<&str>) -> Result<(), Fault> {
    if id.is_some_and(|id| id.trim().is_empty() || id.len() > 200) {
        return Err(Fault::new(FaultCode::BadRequest, "`requestId` must have 1 to 200 bytes")
            .hint("give a new, unique name, such as a UUID"));
    }
    Ok(())
}
