//! Gathers from the monitor's list of jobs what needs a person, and what each host is busy with.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Value, json};

use crate::fleet::service::{JobNeeds, JobOverview, LiveTurnCounts};
use crate::protocol::JobId;

#[derive(Serialize)]
struct InboxEntry<'a> {
    #[serde(flatten)]
    job: &'a JobOverview,
    #[serde(flatten)]
    needs: &'a JobNeeds,
}

#[derive(Serialize)]
struct JobLoad<'a> {
    job: &'a JobId,
    #[serde(flatten)]
    load: &'a LiveTurnCounts,
}

/// The jobs that need a person, newest first.
pub fn inbox(jobs: &[JobOverview]) -> Value {
    let entries = jobs.iter().map(|job| InboxEntry { job, needs: &job.activity.needs });
    json!(entries.filter(|entry| !entry.needs.is_empty()).collect::<Vec<_>>())
}

/// The live jobs of each host that has any.
pub fn busy_hosts(jobs: &[JobOverview]) -> Value {
    let mut busy = BTreeMap::<_, Vec<_>>::new();
    for job in jobs {
        for (host, load) in &job.activity.loads {
            busy.entry(host.as_str()).or_default().push(JobLoad { job: &job.id, load });
        }
    }
    json!(busy)
}
