//! Lists the runners on each host, and adds to the journal the jobs and turns that it has never seen.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use futures::StreamExt;
use indexmap::IndexMap;

use super::JobManager;
use crate::fleet::{CALL_TIMEOUT, FleetReport, WorkContext};
use crate::inventory::{Host, HostName};
use crate::journal::{ExecutorKind, Job, Journal, JournalTurn, TaskEvent, TaskPlacement, TurnPlan};
use crate::protocol::runner::{
    RunnerEvents, RunnerFilter, RunnerListing, RunnerPoll, RunnerSummary,
};
use crate::protocol::{Fault, JobId, Outcome, RequestId, Status, ToyboxMethod};
use crate::session::RpcSession;
use crate::text::one_line;

/// How many turns of one host are asked about at once.
const POLLS_AT_ONCE: usize = 256;

#[derive(Clone, Debug, Default, serde::Serialize)]
pub struct AdoptedJobs {
    pub jobs: Vec<JobId>,
    /// One fault for each record on the host that could not be read.
    pub unreadable: Vec<Fault>,
}

impl crate::fleet::HostResult for AdoptedJobs {}

/// Journals the turns that one command finds on its hosts.
#[derive(Clone)]
pub(in crate::fleet) struct JobAdopter {
    journal: Journal,
    host_names: Arc<HashSet<String>>,
    inventory: Option<PathBuf>,
}

impl JobManager {
    /// Journals the turns that the hosts' runners have, and brings the known ones up to date.
    pub async fn adopt(
        &self,
        hosts: &[Host],
        inventory: Option<PathBuf>,
    ) -> FleetReport<AdoptedJobs> {
        let adopter = JobAdopter::new(self.journal.clone(), hosts, inventory);
        let work = |context: WorkContext| {
            let adopter = adopter.clone();
            async move { adopter.adopt(&context, RunnerFilter::default()).await.map(Outcome::ok) }
        };
        self.fleet.each_host(hosts, CALL_TIMEOUT, work).await
    }
}

impl JobAdopter {
    pub fn new(journal: Journal, hosts: &[Host], inventory: Option<PathBuf>) -> Self {
        let host_names = Arc::new(hosts.iter().map(|host| host.name.to_string()).collect());
        Self { journal, host_names, inventory }
    }

    /// Journals the host's turns of the jobs that are wanted, and how they stand.
    pub async fn adopt(
        &self,
        context: &WorkContext,
        wanted: RunnerFilter,
    ) -> Result<AdoptedJobs, Fault> {
        let Some(session) = context.connection.builtin_session().await? else {
            return Ok(AdoptedJobs::default());
        };
        let mut listing: RunnerListing = session.call(ToyboxMethod::RunnerList, &wanted).await?;
        // Two hosts that share a workspace list the same turns. Each goes to the host that started it.
        listing.turns.retain(|RunnerSummary { origin, .. }| {
            (origin.host == context.host.name.as_str() || !self.host_names.contains(&origin.host))
                && wanted.takes(origin)
        });
        let mut by_job = IndexMap::<_, Vec<_>>::new();
        let now = jiff::Timestamp::now();
        for mut summary in listing.turns {
            // The host's clock may be wrong, so a turn is dated by its age.
            let age = listing.now.unwrap_or(now).duration_since(summary.created_at);
            summary.created_at = now.checked_sub(age).unwrap_or(now).min(now);
            by_job.entry(summary.origin.request_id.clone()).or_default().push(summary);
        }
        let host = context.resolved_host();
        let mut jobs = Vec::new();
        for summaries in by_job.into_values() {
            let inventory = self.inventory.clone();
            jobs.push(
                adopt_job(&self.journal, &host, inventory, summaries, Status::Unknown).await?,
            );
        }
        poll_runners(&self.journal, &session, &host.name, &jobs).await?;
        Ok(AdoptedJobs { jobs, unreadable: listing.unreadable })
    }

    /// Journals the turns of a job that this command has left with the host's timer. There must be
    /// at least one. The job becomes `last`.
    pub async fn add_queued(
        &self,
        host: &Host,
        mut turns: Vec<RunnerSummary>,
    ) -> Result<JobId, Fault> {
        turns[0].created_at = jiff::Timestamp::now();
        let job =
            adopt_job(&self.journal, host, self.inventory.clone(), turns, Status::Queued).await?;
        self.journal.make_last(&job).await.map(|()| job)
    }

    /// Journals how a job stands on the host, if the journal has it.
    pub async fn refresh(
        &self,
        session: &RpcSession,
        host: &HostName,
        request_id: &RequestId,
    ) -> Result<(), Fault> {
        let Some(job) = self.journal.job_of_request(request_id).await? else { return Ok(()) };
        poll_runners(&self.journal, session, host, &[job.id]).await
    }
}

async fn adopt_job(
    journal: &Journal,
    host: &Host,
    inventory: Option<PathBuf>,
    summaries: Vec<RunnerSummary>,
    status: Status,
) -> Result<JobId, Fault> {
    let first = &summaries[0];
    let job = Job {
        id: Job::id_for(&first.origin.request_id),
        request_id: first.origin.request_id.clone(),
        repeatable: true,
        fingerprint: None,
        title: one_line(&first.origin.title, 100),
        created_at: first.created_at,
        waited: false,
        inventory,
    };
    let job = journal.add_job(job, &[], &mut []).await?;
    let turn = |RunnerSummary { origin, spec, .. }: RunnerSummary| {
        let plan = TurnPlan {
            task: origin.task.map(|task| one_line(&task, 200)),
            host: host.name.clone(),
            placement: TaskPlacement::Pinned,
            request_id: origin.turn_request_id,
            try_number: origin.retry,
            spec,
            is_template: false,
            is_confined_reply: false,
            owner: None,
            contest: origin.contest,
            notes: Default::default(),
        };
        let mut turn = JournalTurn::new(0, plan);
        turn.apply(TaskEvent::Sent(ExecutorKind::Runner));
        turn.apply(TaskEvent::Reported { outcome: status.into(), duration_ms: None });
        turn
    };
    let mut turns: Vec<_> = summaries.into_iter().map(turn).collect();
    journal.add_found_turns(&job, host, &mut turns).await?;
    Ok(job.id)
}

/// Journals how the jobs' runners on this host stand, over the session that is open.
async fn poll_runners(
    journal: &Journal,
    session: &RpcSession,
    host: &HostName,
    jobs: &[JobId],
) -> Result<(), Fault> {
    let is_open = |turn: &JournalTurn| turn.has_runner() && !turn.has_ended();
    let mut turns = Vec::new();
    for job in jobs {
        turns.extend(journal.history_on(job, host).await?.into_iter().filter(is_open));
    }
    let poll = |mut turn: JournalTurn| async move {
        let poll = RunnerPoll { id: turn.plan.spec.id.clone(), from: None, wait_ms: 0 };
        let RunnerEvents { outcome, duration_ms, .. } =
            session.call(ToyboxMethod::RunnerEvents, poll).await.ok()?;
        turn.apply(TaskEvent::Reported { outcome, duration_ms });
        Some(turn)
    };
    let polls = futures::stream::iter(turns).map(poll).buffer_unordered(POLLS_AT_ONCE);
    let mut batches = polls.ready_chunks(POLLS_AT_ONCE).boxed();
    while let Some(batch) = batches.next().await {
        journal.save_unshown_outcomes(&Vec::from_iter(batch.into_iter().flatten())).await?;
    }
    Ok(())
}
