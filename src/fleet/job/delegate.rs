//! Delegations across a fleet. Starting one is a job, and the job's id names it on every host.

use std::collections::{HashMap, HashSet};

use serde::Serialize;

use super::{Jobs, Order, Prompts, Until, View};
use crate::fleet::{CALL_TIMEOUT, Entry, Fleet, HostResult, Report, Visit};
use crate::inventory::{Host, HostName};
use crate::ops::delegate as op;
use crate::protocol::delegation::{Delegation, Listing, Reading, Start, Step, Target};
use crate::protocol::{Code, Fault, Outcome, Status, TurnOptions};

/// A delegation that the user has named, and where to look for it.
pub struct Sought {
    pub hosts: Vec<Host>,
    /// As the hosts know it.
    name: String,
    /// Its job, if this journal has it on any of these hosts.
    view: Option<View>,
}

/// What came of [`Jobs::send_to_delegation`].
pub struct Sent {
    pub report: Report,
    /// The hosts that were left out, since they have no such delegation of their own.
    pub without: Vec<HostName>,
}

/// What one host has of a delegation.
#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub enum FoundDelegation {
    Here(Box<Reading>),
    /// Only other hosts have it. Its JSON is `{"delegation": null}`.
    Elsewhere {
        delegation: (),
    },
}

impl HostResult for FoundDelegation {}
impl HostResult for Listing {}
impl HostResult for Delegation {}

impl Order {
    /// The same order, as the start of a delegation on each host.
    pub fn delegated(mut self, start: Start) -> Result<Self, Fault> {
        Target::parse(&start.cwd)?;
        self.spec.thread = Step::Start(start.into()).into();
        Ok(self)
    }
}

impl Fleet {
    pub async fn list_delegations(&self, hosts: &[Host], group: Option<&str>) -> Report<Listing> {
        let list = |visit: Visit| {
            let group = group.map(str::to_owned);
            async move { op::list(&visit.site, group.as_deref()).await.map(Outcome::ok) }
        };
        self.each(hosts, CALL_TIMEOUT, list).await
    }
}

impl Jobs {
    /// `name` is a job as [`Jobs::open`] takes it, a delegation's own id, or its thread's. Unless the
    /// user has chosen the `hosts`, a job's own take their place.
    pub async fn seek_delegation(
        &self,
        name: &str,
        hosts: Vec<Host>,
        are_chosen: bool,
    ) -> Result<Sought, Fault> {
        let mut view = match self.open(name).await {
            Err(fault) if fault.code == Code::NotFound && name != "last" => {
                return Ok(Sought { hosts, name: name.to_owned(), view: None });
            }
            view => view?,
        };
        let job = view.job.id.clone();
        let history = self.journal.history(&job).await?;
        let name = match history.first().and_then(|turn| turn.plan.spec.thread.delegate()) {
            None => {
                return Err(Fault::new(Code::BadRequest, format!("job {job} is not a delegation"))
                    .hint(format!("see `codex-fleet job show {job}` and `job reply {job}`")));
            }
            Some(delegate) => match &delegate.step {
                Step::Start(_) => job,
                Step::Send { name, .. } => name.clone(),
            },
        };
        if !are_chosen {
            return Ok(Sought { hosts: view.hosts.clone(), name, view: Some(view) });
        }
        view.keep_hosts(&hosts.iter().map(|host| host.name.clone()).collect());
        Ok(Sought { view: Some(view).filter(|view| !view.turns.is_empty()), hosts, name })
    }

    /// As long as one host has the delegation, a host without it is `ok`.
    pub async fn read_delegation(
        &self,
        Sought { hosts, name, .. }: Sought,
    ) -> Report<FoundDelegation> {
        let read = |visit: Visit| {
            let name = name.clone();
            async move {
                let reading = op::read(&visit.site, &name, visit.host.name.as_str()).await?;
                Ok(Outcome::ok(FoundDelegation::Here(reading.into())))
            }
        };
        let mut report = self.fleet.aside().each(&hosts, CALL_TIMEOUT, read).await;
        if report.entries.iter().any(|entry| entry.outcome.status == Status::Ok) {
            for entry in report.entries.iter_mut().filter(|entry| lacks_it(entry)) {
                std::sync::Arc::make_mut(entry).outcome =
                    Outcome::ok(FoundDelegation::Elsewhere { delegation: () });
            }
        }
        self.fleet.replay(report).await
    }

    /// Sends the order's one prompt: as a reply in the delegation's job, or as a job of its own if
    /// this journal lacks that one or the order has options.
    pub async fn send_to_delegation(
        &self,
        Sought { hosts, name, view }: Sought,
        mut order: Order,
        until: Until,
    ) -> Result<Sent, Fault> {
        let others = |kept: &HashSet<HostName>| {
            hosts.iter().map(|host| host.name.clone()).filter(|it| !kept.contains(it)).collect()
        };
        let options = std::mem::take(&mut order.spec.options);
        if let Some(view) = &view {
            order.spec.limits.timeout_ms = self.reply_timeout_ms(&view.job.id, until).await?;
        }
        if let (Some(mut view), Prompts::One(prompt)) = (view, &order.prompts)
            && options == TurnOptions::default()
        {
            // Where the start failed before it had a thread, there is nothing to go on with.
            let has_it = view.turns.iter().filter(|turn| {
                let goes_on = turn.plan.spec.thread.may_have_earlier_turns();
                goes_on || !turn.outcome.status.is_final() || turn.result().thread_id.is_some()
            });
            let kept: HashSet<_> = has_it.map(|turn| turn.plan.host.clone()).collect();
            if !kept.is_empty() {
                view.keep_hosts(&kept);
                let follow_up = self.reply(view, prompt.clone(), order.request_id, until).await?;
                return Ok(Sent {
                    report: self.run_reply(follow_up).await,
                    without: others(&kept),
                });
            }
        }

        let find = |visit: Visit| {
            let name = name.clone();
            async move { op::find(&visit.site, &name, visit.host.name.as_str()).await.map(Outcome::ok) }
        };
        let found = self.fleet.aside().each(&hosts, CALL_TIMEOUT, find).await;
        if !found.entries.iter().any(|entry| entry.outcome.status == Status::Ok) {
            let failures = found.map(|outcome| outcome.replace_result(None));
            return Ok(Sent { report: self.fleet.replay(failures).await, without: Vec::new() });
        }
        let kept = recipients(&found);
        let recipients: Vec<_> =
            hosts.iter().filter(|it| kept.contains(&it.name)).cloned().collect();
        order.spec.thread = Step::Send { name, options }.into();
        let report = self.run(self.submit(&order, &recipients).await?, until).await;
        Ok(Sent { report, without: others(&kept) })
    }
}

/// The hosts that have the delegation or could not say. Of those that see one record in a workspace
/// that they share, only one: the one that started it, if it is among them.
fn recipients(found: &Report<Delegation>) -> HashSet<HostName> {
    let (mut unsure, mut holders) = (Vec::new(), HashMap::new());
    for entry in found.entries.iter().filter(|entry| !lacks_it(entry)) {
        let host = entry.subject.host.clone();
        let Some(record) = entry.result().cloned() else {
            unsure.push(host);
            continue;
        };
        let began_it = record.metadata.ours.sender.is_some_and(|it| it.host == host.as_str());
        let holder = holders.entry((record.id, record.created_at)).or_insert(host.clone());
        if began_it {
            *holder = host;
        }
    }
    holders.into_values().chain(unsure).collect()
}

fn lacks_it<T>(entry: &Entry<T>) -> bool {
    matches!(entry.outcome.code(), Some(Code::NotFound | Code::Unsupported))
}
