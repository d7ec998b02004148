//! The state that all routes share: the fleet's service, the latest preflights, and transcripts.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use axum::extract::State;
use jiff::Timestamp;
use serde::Serialize;

use super::transcript::TranscriptStore;
use crate::fleet::job::{JobManager, JobSelection};
use crate::fleet::service::{EventSink, FleetService};
use crate::fleet::{ReportEntry, ReportSubject};
use crate::inventory::{Host, HostName, HostSelection};
use crate::ops::preflight::PreflightResult;
use crate::protocol::{Fault, FaultCode, Outcome, Status};

/// The extractor with which a handler receives the state.
pub type SharedState = State<Arc<WebState>>;

pub struct WebState {
    pub service: FleetService,
    pub preflights: Mutex<HashMap<HostName, Arc<LatestPreflight>>>,
    pub transcripts: Arc<Mutex<TranscriptStore>>,
}

#[derive(Serialize)]
pub struct HostOverview {
    name: HostName,
    groups: Vec<String>,
    cwd: Option<String>,
    slots: usize,
}

/// While a new preflight runs, the status is `running` and the result is the previous one.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct LatestPreflight {
    #[serde(flatten)]
    entry: Arc<ReportEntry<PreflightResult>>,
    checked_at: Timestamp,
}

impl WebState {
    /// Starts to follow every live job on the selected hosts, whichever process started it.
    pub async fn start(jobs: JobManager, selection: &HostSelection) -> Result<Arc<Self>, Fault> {
        let transcripts = Arc::<Mutex<TranscriptStore>>::default();
        let store = transcripts.clone();
        let sink: EventSink = Box::new(move |key, event| store.lock().unwrap().record(key, event));
        let service = FleetService::new(jobs, selection, Some(sink))?;
        service.monitor.refresh_job_list().await?;
        let cancel = service.jobs.fleet.cancel.clone();
        tokio::spawn(cancel.run_until_cancelled_owned(service.monitor.clone().watch_journal()));
        Ok(Arc::new(Self { service, preflights: Mutex::default(), transcripts }))
    }

    /// The hosts that match any of these names or patterns.
    pub fn select_hosts(&self, patterns: &[String]) -> Result<Vec<Host>, Fault> {
        if patterns.is_empty() {
            return Err(Fault::new(FaultCode::BadRequest, "`hosts` names no host"));
        }
        self.service.scope.select(&patterns.join(","))
    }

    /// The host with this name. Without a name, the server must have exactly one host.
    pub fn host(&self, name: Option<&str>) -> Result<Host, Fault> {
        let mut hosts = self.service.scope.hosts()?;
        hosts.retain(|host| name.is_none_or(|name| host.name.as_str() == name));
        let not_found = |message| Err(Fault::new(FaultCode::NotFound, message));
        match (hosts.pop(), name) {
            (Some(host), _) if hosts.is_empty() => Ok(host),
            (Some(host), _) => {
                let hint = format!("name one, as in /api/hosts/{}/status", host.name);
                Err(Fault::new(FaultCode::BadRequest, "this server has several hosts").hint(hint))
            }
            (None, Some(name)) => not_found(format!("this server has no host {name:?}")),
            (None, None) => not_found("this server has no host left".to_owned()),
        }
    }

    /// The job's tasks at these positions, or all that are on the server's hosts.
    pub async fn open_tasks(
        &self,
        job: &str,
        positions: Option<HashSet<u32>>,
    ) -> Result<JobSelection, Fault> {
        let mut selection = self.service.monitor.open(job).await?;
        if let Some(positions) = positions {
            selection.turns.retain(|turn| positions.contains(&turn.position));
        }
        if selection.turns.is_empty() {
            return Err(Fault::new(FaultCode::NotFound, "the job has no task at these positions"));
        }
        Ok(selection)
    }

    pub fn mark_preflights_running(&self, hosts: &[Host]) {
        for Host { name, .. } in hosts {
            let previous = self.preflights.lock().unwrap().get(name).cloned();
            let result = previous.and_then(|previous| previous.entry.result().cloned());
            let outcome = Outcome { status: Status::Running, result, error: None };
            let subject = ReportSubject { host: name.clone(), task: None };
            self.save_preflight(Arc::new(ReportEntry { subject, outcome, duration_ms: None }));
        }
    }

    pub fn save_preflight(&self, entry: Arc<ReportEntry<PreflightResult>>) {
        let name = entry.subject.host.clone();
        let latest = LatestPreflight { entry, checked_at: Timestamp::now() };
        self.preflights.lock().unwrap().insert(name, Arc::new(latest));
    }
}

impl HostOverview {
    pub fn of(host: &Host) -> Self {
        Self {
            name: host.name.clone(),
            groups: host.groups.clone(),
            cwd: host.launch.cwd.clone(),
            slots: host.slots,
        }
    }
}
