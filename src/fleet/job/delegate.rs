//! Lists, reads and continues delegations across hosts. A delegation is started as a job, and the
//! job's id names it on every host.

use std::collections::{HashMap, HashSet};

use serde::Serialize;

use super::{FollowUntil, JobManager, JobPrompts, JobSelection, JobSpec};
use crate::fleet::{CALL_TIMEOUT, Fleet, FleetReport, HostResult, ReportEntry, WorkContext};
use crate::inventory::{Host, HostName};
use crate::ops::delegate as op;
use crate::protocol::delegation::{
    Delegation, DelegationListing, DelegationReading, DelegationStart, DelegationStep, TargetFolder,
};
use crate::protocol::{Fault, FaultCode, Outcome, Status, TurnOptions};

/// A delegation that the user has named, and where to look for it.
pub struct DelegationLookup {
    pub hosts: Vec<Host>,
    /// The name by which the hosts know the delegation.
    name: String,
    /// Its job, if this journal has it on any of these hosts.
    selection: Option<JobSelection>,
}

pub struct DelegationSendReport {
    pub report: FleetReport,
    /// The hosts that were left out, since they have no such delegation of their own.
    pub without: Vec<HostName>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub enum FoundDelegation {
    /// The host's own record, with the last answer.
    Here(Box<DelegationReading>),
    /// Only other hosts have it. Its JSON is `{"delegation": null}`.
    Elsewhere { delegation: () },
}

impl HostResult for FoundDelegation {}
impl HostResult for DelegationListing {}
impl HostResult for Delegation {}

impl JobSpec {
    /// The same job, as the start of a delegation on each host.
    pub fn delegated(mut self, start: DelegationStart) -> Result<Self, Fault> {
        TargetFolder::parse(&start.cwd)?;
        self.spec.thread = DelegationStep::Start(start.into()).into();
        Ok(self)
    }
}

impl Fleet {
    pub async fn list_delegations(
        &self,
        hosts: &[Host],
        group: Option<&str>,
    ) -> FleetReport<DelegationListing> {
        let list = |context: WorkContext| {
            let group = group.map(str::to_owned);
            async move { op::list(&context.connection, group.as_deref()).await.map(Outcome::ok) }
        };
        self.each_host(hosts, CALL_TIMEOUT, list).await
    }
}

impl JobManager {
    /// `name` is a job as [`JobManager::open`] takes it, a delegation's own id, or its thread's. Unless the
    /// user has chosen the `hosts`, the job's own hosts are used.
    pub async fn look_up_delegation(
        &self,
        name: &str,
        hosts: Vec<Host>,
        are_chosen: bool,
    ) -> Result<DelegationLookup, Fault> {
        let mut selection = match self.open(name).await {
            Err(fault) if fault.code == FaultCode::NotFound && name != "last" => {
                return Ok(DelegationLookup { hosts, name: name.to_owned(), selection: None });
            }
            selection => selection?,
        };
        let job = selection.job.id.clone();
        let first = self.journal.first_turn(&job).await?;
        let name = match first.plan.spec.thread.delegate().map(|delegate| &delegate.step) {
            Some(DelegationStep::Start(_)) => job.to_string(),
            Some(DelegationStep::Send { name, .. }) => name.clone(),
            None => {
                let message = format!("job {job} is not a delegation");
                let hint = format!("see `codex-fleet job show {job}` and `job reply {job}`");
                return Err(Fault::new(FaultCode::BadRequest, message).hint(hint));
            }
        };
        if !are_chosen {
            let hosts = selection.hosts.clone();
            return Ok(DelegationLookup { hosts, name, selection: Some(selection) });
        }
        selection.keep_hosts(&hosts.iter().map(|host| host.name.clone()).collect());
        let selection = Some(selection).filter(|selection| !selection.turns.is_empty());
        Ok(DelegationLookup { hosts, name, selection })
    }

    /// A host without the delegation is `ok`, provided that some host has it.
    pub async fn read_delegation(&self, lookup: DelegationLookup) -> FleetReport<FoundDelegation> {
        let read = |context: WorkContext| {
            let name = lookup.name.clone();
            async move {
                let reading = op::read(&context.connection, &name, context.host.name.as_str());
                Ok(Outcome::ok(FoundDelegation::Here(reading.await?.into())))
            }
        };
        let mut report =
            self.fleet.without_reporting().each_host(&lookup.hosts, CALL_TIMEOUT, read).await;
        if report.entries.iter().any(|entry| entry.outcome.status == Status::Ok) {
            for entry in report.entries.iter_mut().filter(|entry| lacks_delegation(entry)) {
                std::sync::Arc::make_mut(entry).outcome =
                    Outcome::ok(FoundDelegation::Elsewhere { delegation: () });
            }
        }
        self.fleet.replay(report).await
    }

    /// Sends one prompt as a reply in the delegation's job. If this journal lacks that job, or the
    /// prompt has options of its own, it is sent as a new job.
    pub async fn send_to_delegation(
        &self,
        DelegationLookup { hosts, name, selection }: DelegationLookup,
        mut job_spec: JobSpec,
        until: FollowUntil,
    ) -> Result<DelegationSendReport, Fault> {
        let left_out = |kept: &HashSet<HostName>| {
            hosts.iter().map(|host| host.name.clone()).filter(|name| !kept.contains(name)).collect()
        };
        let options = std::mem::take(&mut job_spec.spec.options);
        if let Some(selection) = &selection {
            job_spec.spec.limits.timeout_ms =
                self.reply_timeout_ms(&selection.job.id, until).await?;
        }
        if let (Some(mut selection), JobPrompts::One(prompt)) = (selection, &job_spec.prompts)
            && options == TurnOptions::default()
        {
            // A start that failed before it had a thread has left nothing to continue.
            let with_thread = selection.turns.iter().filter(|turn| {
                let is_continuation = turn.plan.spec.thread.may_have_earlier_turns();
                is_continuation || !turn.has_ended() || turn.result().thread_id.is_some()
            });
            let kept: HashSet<_> = with_thread.map(|turn| turn.plan.host.clone()).collect();
            if !kept.is_empty() {
                selection.keep_hosts(&kept);
                let reply = self.reply(selection, prompt.clone(), job_spec.request_id, None, until);
                let report = self.run_reply(reply.await?).await;
                return Ok(DelegationSendReport { report, without: left_out(&kept) });
            }
        }

        let find = |context: WorkContext| {
            let name = name.clone();
            let host = context.host.name.clone();
            async move { op::find(&context.connection, &name, host.as_str()).await.map(Outcome::ok) }
        };
        let found = self.fleet.without_reporting().each_host(&hosts, CALL_TIMEOUT, find).await;
        if !found.entries.iter().any(|entry| entry.outcome.status == Status::Ok) {
            let report = self.fleet.replay(found.map(|outcome| outcome.replace_result(None))).await;
            return Ok(DelegationSendReport { report, without: Vec::new() });
        }
        let kept = recipients(&found);
        let recipients: Vec<_> =
            hosts.iter().filter(|host| kept.contains(&host.name)).cloned().collect();
        job_spec.spec.thread = DelegationStep::Send { name, options }.into();
        let report = self.run(self.submit(&job_spec, &recipients).await?, until).await;
        Ok(DelegationSendReport { report, without: left_out(&kept) })
    }
}

/// The hosts that have the delegation or could not say. Hosts that share a workspace see the same
/// record, so only one of them is chosen, preferably the one that started the delegation.
fn recipients(found: &FleetReport<Delegation>) -> HashSet<HostName> {
    let mut unsure = Vec::new();
    let mut holders = HashMap::new();
    for entry in found.entries.iter().filter(|entry| !lacks_delegation(entry)) {
        let host = entry.subject.host.clone();
        let Some(record) = entry.result().cloned() else {
            unsure.push(host);
            continue;
        };
        let is_sender =
            record.metadata.ours.sender.is_some_and(|sender| sender.host == host.as_str());
        let holder = holders.entry((record.id, record.created_at)).or_insert(host.clone());
        if is_sender {
            *holder = host;
        }
    }
    holders.into_values().chain(unsure).collect()
}

fn lacks_delegation<T>(entry: &ReportEntry<T>) -> bool {
    matches!(entry.outcome.code(), Some(FaultCode::NotFound | FaultCode::Unsupported))
}
