//! Lists the runners on each host, and adds to the journal the jobs and turns that it has never seen.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use indexmap::IndexMap;
use serde_json::json;

use super::JobManager;
use crate::fleet::{CALL_TIMEOUT, FleetReport, WorkContext};
use crate::inventory::Host;
use crate::journal::{ExecutorKind, Job, Journal, JournalTurn, TaskEvent, TaskPlacement, TurnPlan};
use crate::protocol::runner::{RunnerEvents, RunnerListing, RunnerPoll, RunnerSummary};
use crate::protocol::{Fault, JobId, Outcome, Status, ToyboxMethod};
use crate::text::one_line;

#[derive(Clone, Debug, serde::Serialize)]
pub struct AdoptedJobs {
    pub jobs: Vec<JobId>,
    /// One fault for each record on the host that could not be read.
    pub unreadable: Vec<Fault>,
}

impl crate::fleet::HostResult for AdoptedJobs {}

impl JobManager {
    /// Journals the turns that the hosts' runners have, and brings the known ones up to date.
    pub async fn adopt(
        &self,
        hosts: &[Host],
        inventory: Option<PathBuf>,
    ) -> FleetReport<AdoptedJobs> {
        let names: Arc<HashSet<_>> =
            Arc::new(hosts.iter().map(|host| host.name.to_string()).collect());
        let work = |context: WorkContext| {
            let journal = self.journal.clone();
            let inventory = inventory.clone();
            let names = names.clone();
            async move {
                let mut listing: RunnerListing = match context.connection.builtin_session().await? {
                    Some(session) => session.call(ToyboxMethod::RunnerList, json!({})).await?,
                    None => RunnerListing::default(),
                };
                // Two hosts that share a workspace list the same turns. Each goes to the host that started it.
                listing.turns.retain(|RunnerSummary { origin, .. }| {
                    origin.host == context.host.name.as_str() || !names.contains(&origin.host)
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
                    let job = adopt_job(&journal, &host, inventory.clone(), summaries).await?;
                    poll_runners(&journal, &context, &job).await?;
                    jobs.push(job);
                }
                Ok(Outcome::ok(AdoptedJobs { jobs, unreadable: listing.unreadable }))
            }
        };
        self.fleet.each_host(hosts, CALL_TIMEOUT, work).await
    }
}

async fn adopt_job(
    journal: &Journal,
    host: &Host,
    inventory: Option<PathBuf>,
    summaries: Vec<RunnerSummary>,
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
            owner: None,
            contest: origin.contest,
            notes: Default::default(),
        };
        let mut turn = JournalTurn::new(0, plan);
        turn.apply(TaskEvent::Sent(ExecutorKind::Runner));
        turn.apply(TaskEvent::Reported { outcome: Status::Unknown.into(), duration_ms: None });
        turn
    };
    let mut turns: Vec<_> = summaries.into_iter().map(turn).collect();
    journal.add_found_turns(&job, host, &mut turns).await?;
    Ok(job.id)
}

/// Journals how the job's runners on this host stand, over the session that is open.
async fn poll_runners(journal: &Journal, context: &WorkContext, job: &JobId) -> Result<(), Fault> {
    let is_open = |turn: &JournalTurn| turn.has_runner() && !turn.has_ended();
    for mut turn in journal.history_on(job, &context.host.name).await?.into_iter().filter(is_open) {
        let poll = RunnerPoll { id: turn.plan.spec.id.clone(), from: None, wait_ms: 0 };
        if let Ok(RunnerEvents { outcome, duration_ms, .. }) =
            context.connection.shared_session().await?.call(ToyboxMethod::RunnerEvents, poll).await
        {
            turn.apply(TaskEvent::Reported { outcome, duration_ms });
            journal.save_unshown_outcome(&turn).await?;
        }
    }
    Ok(())
}
