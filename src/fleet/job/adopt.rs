//! Takes up the jobs that hosts hold and this journal has never seen.

use std::collections::HashSet;
use std::path::PathBuf;

use indexmap::IndexMap;
use serde_json::json;

use super::Jobs;
use crate::fleet::{CALL_TIMEOUT, Report, Visit};
use crate::inventory::Host;
use crate::journal::{Job, Journal, Placement, Plan, Stage, Turn};
use crate::protocol::runner::{Events, Listing, Poll, Summary};
use crate::protocol::{Fault, Outcome, Status};
use crate::text::one_line;

/// The jobs that were found on one host.
#[derive(Clone, Debug, serde::Serialize)]
pub struct AdoptedJobs {
    pub jobs: Vec<String>,
    /// One fault for each record on the host that could not be read.
    pub unreadable: Vec<Fault>,
}

impl crate::fleet::HostResult for AdoptedJobs {}

impl Jobs {
    /// Journals the turns that the hosts' runners have, and brings the known ones up to date.
    pub async fn adopt(&self, hosts: &[Host], inventory: Option<PathBuf>) -> Report<AdoptedJobs> {
        let names: std::sync::Arc<HashSet<_>> =
            std::sync::Arc::new(hosts.iter().map(|host| host.name.to_string()).collect());
        let work = |visit: Visit| {
            let (journal, inventory, names) =
                (self.journal.clone(), inventory.clone(), names.clone());
            async move {
                let mut listing: Listing = match visit.site.builtin().await? {
                    Some(session) => session.call("runner.list", json!({})).await?,
                    None => Listing::default(),
                };
                // Two names for one workspace both see its turns. Each goes to the name that started it.
                listing.turns.retain(|it| {
                    it.origin.host == visit.host.name.as_str() || !names.contains(&it.origin.host)
                });
                let mut by_job = IndexMap::<_, Vec<_>>::new();
                let now = jiff::Timestamp::now();
                for mut summary in listing.turns {
                    // The host's clock may be wrong, so a turn is dated by its age.
                    let age = listing.now.unwrap_or(now).duration_since(summary.created_at);
                    summary.created_at = now.checked_sub(age).unwrap_or(now).min(now);
                    by_job.entry(summary.origin.request_id.clone()).or_default().push(summary);
                }
                let host = Host { launch: visit.site.settled_launch(), ..Host::clone(&visit.host) };
                let mut jobs = Vec::new();
                for summaries in by_job.into_values() {
                    let job = adopt_job(&journal, &host, inventory.clone(), summaries).await?;
                    catch_up(&journal, &visit, &job).await?;
                    jobs.push(job);
                }
                Ok(Outcome::ok(AdoptedJobs { jobs, unreadable: listing.unreadable }))
            }
        };
        self.fleet.each(hosts, CALL_TIMEOUT, work).await
    }
}

async fn adopt_job(
    journal: &Journal,
    host: &Host,
    inventory: Option<PathBuf>,
    summaries: Vec<Summary>,
) -> Result<String, Fault> {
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
    let turn = |Summary { origin, spec, .. }: Summary| {
        let plan = Plan {
            task: origin.task.map(|task| one_line(&task, 200)),
            host: host.name.clone(),
            placement: Placement::Pinned,
            round: origin.round,
            retry: origin.retry,
            spec,
            template: false,
            stage: Stage::Taken,
            owner: None,
        };
        // Its result is fetched like that of any turn whose end we have not seen.
        let mut turn = Turn::new(0, plan);
        turn.outcome = Status::Unknown.into();
        turn
    };
    journal.adopt(&job, host, &mut summaries.into_iter().map(turn).collect::<Vec<_>>()).await?;
    Ok(job.id)
}

/// Journals how the job's runners on this host stand, over the session that is open.
async fn catch_up(journal: &Journal, visit: &Visit, job: &str) -> Result<(), Fault> {
    let is_behind =
        |turn: &Turn| turn.plan.stage == Stage::Taken && !turn.outcome.status.is_final();
    for mut turn in journal.history_on(job, &visit.host.name).await?.into_iter().filter(is_behind) {
        let poll = Poll { id: turn.plan.spec.id.clone(), from: None, wait_ms: 0 };
        if let Ok(Events { outcome, duration_ms, .. }) =
            visit.site.session().await?.call("runner.events", poll).await
        {
            (turn.outcome, turn.duration_ms) = (outcome, duration_ms);
            journal.note_unshown(&turn).await?;
        }
    }
    Ok(())
}
