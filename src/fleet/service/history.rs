//! Reads a server's earlier jobs from the journal, with a bound on the work of each call.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use jiff::Timestamp;
use serde::Serialize;

use super::{FleetService, JobOverview};
use crate::journal::{JobCursor, JobHost, JobSearch, JournalTurn};
use crate::protocol::{Fault, FaultCode, JobId};

const PAGE_SIZE: usize = 50;

/// The most jobs that one page looks through.
const READ_LIMIT: usize = 1000;

#[derive(Serialize)]
pub struct OlderJobs {
    jobs: Vec<JobOverview>,
    /// `None` once no older job is left. A page that has a `next` can be empty.
    next: Option<JobCursor>,
}

/// What a job has spent in folders that are outside the workspaces, and that `usage` does not count.
#[derive(Serialize)]
pub struct UncountedJob {
    id: JobId,
    title: String,
    tokens: u64,
}

impl FleetService {
    /// The next jobs on the server's hosts that have `text` in them, newest first.
    pub async fn search(&self, text: &str, before: Option<JobCursor>) -> Result<OlderJobs, Fault> {
        let hosts = self.scope.hosts()?;
        let names: HashSet<_> = hosts.iter().map(|host| host.name.as_str()).collect();
        let hosts = Some(&names);
        let search =
            JobSearch { text, hosts, before, found_limit: PAGE_SIZE, read_limit: READ_LIMIT };
        let (found, next) = self.jobs.journal.search_page(search).await?;
        let mut jobs = Vec::new();
        for id in found {
            match self.monitor.open(&id).await {
                Err(fault) if fault.code == FaultCode::NotFound => {}
                selection => jobs.push(JobOverview::of(&selection?)),
            }
        }
        Ok(OlderJobs { jobs, next })
    }

    /// Of the jobs that the monitor lists, those since `since` that were started with another `--cwd`.
    pub async fn uncounted_jobs(
        &self,
        since: Option<Timestamp>,
    ) -> Result<Vec<UncountedJob>, Fault> {
        let hosts = self.scope.hosts()?;
        let current: HashMap<_, _> = hosts.iter().map(|host| (&host.name, host)).collect();
        let listed = self.monitor.job_list().jobs;
        let mut uncounted = Vec::new();
        for job in listed.iter().filter(|job| Some(job.created_at) >= since) {
            // For each host with another workspace, whether that lies inside the server's.
            let mut is_inside = HashMap::new();
            for JobHost { host, .. } in self.jobs.journal.hosts(&job.id).await? {
                if let Some(ours) = current.get(&host.name)
                    && ours.is_same_machine(&host)
                    && !host.launch.has_workspace_of(&ours.launch)
                {
                    let folder = Path::new(host.launch.cwd_as_written());
                    let workspace = ours.launch.cwd_as_written();
                    let is_below = !workspace.is_empty() && folder.starts_with(workspace);
                    is_inside.insert(host.name.clone(), is_below);
                }
            }
            if is_inside.is_empty() {
                continue;
            }
            let spent_outside = |turn: &JournalTurn| {
                let result = turn.outcome.result.as_ref()?;
                // Each workspace has its own folder of worktrees.
                let is_counted = *is_inside.get(&turn.plan.host)? && result.worktree.is_none();
                Some(result.usage.filter(|_| !is_counted)?.total_tokens)
            };
            let history = self.jobs.journal.history(&job.id).await?;
            let tokens = history.iter().filter_map(spent_outside).fold(0, u64::saturating_add);
            if tokens > 0 {
                uncounted.push(UncountedJob {
                    id: job.id.clone(),
                    title: job.title.clone(),
                    tokens,
                });
            }
        }
        Ok(uncounted)
    }
}
