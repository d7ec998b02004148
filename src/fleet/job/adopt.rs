//! Takes up the jobs that hosts hold and this journal has never seen.

use std::collections::HashSet;
use std::path::PathBuf;

use indexmap::IndexMap;
use serde_json::json;

use super::Jobs;
use crate::fleet::{CALL_TIMEOUT, Report, Visit};
use crate::inventory::Host;
use crate::journal::{Job, Journal, Placement, Plan, Stage, Turn};
use crate::protocol::runner::{Listing, Summary};
use crate::protocol::{Fault, Outcome, Status};
use crate::text::one_line;

impl Jobs {
    /// Journals the turns that the hosts' runners have, and brings the known ones up to date. Each
    /// result lists the ids of the host's jobs.
    pub async fn adopt(&self, hosts: &[Host], inventory: Option<PathBuf>) -> Report {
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
                for fault in listing.unreadable {
                    visit.warn(fault).await;
                }
                // Two names for one workspace both see its turns. Each goes to the name that started it.
                listing.turns.retain(|it| {
                    it.origin.host == visit.host.name.as_str() || !names.contains(&it.origin.host)
                });
                let mut by_job = IndexMap::<_, Vec<_>>::new();
                for summary in listing.turns {
                    by_job.entry(summary.origin.request_id.clone()).or_default().push(summary);
                }
                let host = Host { launch: visit.site.settled_launch(), ..Host::clone(&visit.host) };
                let mut jobs = Vec::new();
                for summaries in by_job.into_values() {
                    jobs.push(adopt_job(&journal, &host, inventory.clone(), summaries).await?);
                }
                Ok(Outcome::ok(json!({"jobs": jobs})))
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
    let id = journal.add_job(job, &[], &mut []).await?.id;
    let turn = |Summary { origin, request, .. }: Summary| {
        let plan = Plan {
            task: origin.task.map(|task| one_line(&task, 200)),
            host: host.name.clone(),
            placement: Placement::Pinned,
            round: origin.round,
            retry: origin.retry,
            request,
            template: false,
            stage: Stage::Taken,
            owner: None,
        };
        // Its result is fetched like that of any turn whose end we have not seen.
        let mut turn = Turn::new(0, plan);
        turn.outcome = Status::Unknown.into();
        turn
    };
    journal.adopt(&id, host, &mut summaries.into_iter().map(turn).collect::<Vec<_>>()).await?;
    Ok(id)
}
