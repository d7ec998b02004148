//! The `delegation.*` methods, with codex-toys 0.139's params and replies.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::turn_id;
use crate::codex::threads;
use crate::protocol::deferred::RunLimits;
use crate::protocol::delegation::{
    self, Delegation, DelegationListing, DelegationReading, DelegationStart, DelegationStatus,
    DelegationStep, ReturnMode, alias, find_index,
};
use crate::protocol::{
    Fault, FaultCode, Status, TurnLimits, TurnOptions, TurnSpec, WorkspaceSpec, runner,
};
use crate::session::LaunchFolder;
use crate::toybox::ToyboxServer;
use crate::turn::delegated::{self, DelegationFolders};

/// How long `start` and `send` wait for a free slot before they reply without a turn id.
const SLOT_WAIT: Duration = Duration::from_secs(2);

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct DelegationParams {
    delegation_id: Option<String>,
    id: Option<String>,
    thread_id: Option<String>,
    prompt: String,
    include_targets: Option<bool>,
    service_tier: Option<Value>,
    runtime_workspace_roots: Option<Value>,
    #[serde(flatten)]
    start: DelegationStart,
    #[serde(flatten)]
    options: TurnOptions,
}

impl ToyboxServer {
    pub async fn start_delegation(&self, params: DelegationParams) -> Result<Value, Fault> {
        let spec = params.spec(DelegationStep::Start(params.start.clone().into()))?;
        if !params.prompt.is_empty() {
            return self.delegate(&delegation::id_for(&spec.id), spec).await;
        }
        let connection = &self.app.connection;
        let DelegationFolders { workspace, cwd } =
            delegated::locate(connection, &params.start).await?;
        let mut record = params.start.record(&spec, &workspace, &cwd);
        let folder = LaunchFolder::Path(cwd);
        let name = record.thread_name();
        record.codex_thread_id = threads::create(connection, &spec.id, &folder, &name).await?;
        self.delegations.add(record.clone()).await?;
        Ok(json!({"delegation": record}))
    }

    pub async fn send_delegation(&self, params: DelegationParams) -> Result<Value, Fault> {
        if params.prompt.is_empty() {
            return Err(missing("prompt"));
        }
        let name = params.name().ok_or_else(|| missing("id"))?.to_owned();
        let step = DelegationStep::Send { name: name.clone(), options: params.options.clone() };
        let mut reply = self.delegate(&name, params.spec(step)?).await?;
        let relabel = move |all: &mut Vec<Delegation>| {
            let index = find_index(all, &name, None)?;
            relabel(&mut all[index], params.start);
            Ok(json!(all[index]))
        };
        reply["delegation"] = self.delegations.edit(relabel).await?;
        Ok(reply)
    }

    /// Stores an existing thread as a delegation. Each turn's runner loads the thread later.
    pub async fn resume_delegation(&self, params: DelegationParams) -> Result<Value, Fault> {
        let thread = params.thread_id.clone().ok_or_else(|| missing("threadId"))?;
        let cwd = threads::folder_of(&self.app.session().await?, &thread).await?;
        let cwd = cwd.as_deref().unwrap_or(self.config.workspace());
        if !params.start.cwd.is_empty()
            && delegated::locate(&self.app.connection, &params.start).await?.cwd != cwd
        {
            return Err(Fault::new(FaultCode::BadRequest, format!("the thread stays in {cwd}")));
        }
        let spec = params.spec(DelegationStep::Start(params.start.clone().into()))?;
        let mut new = params.start.record(&spec, self.config.workspace(), cwd);
        new.codex_thread_id = thread;
        new.return_mode = Some(ReturnMode::Manual);
        new.metadata.rest.retain(|key, value| key != "requestedCwd" || value != "");
        let upsert = move |all: &mut Vec<Delegation>| {
            let index = find_index(all, &new.codex_thread_id, None).unwrap_or_else(|_| {
                all.push(new);
                all.len() - 1
            });
            if let Some(id) = params.id.filter(|id| *id != all[index].id) {
                if all.iter().any(|other| other.id == id) {
                    let message = format!("another thread is {id:?}");
                    return Err(Fault::new(FaultCode::BadRequest, message));
                }
                all[index].id = id;
            }
            let notes = &mut all[index].metadata.ours;
            notes.options = params.options.or(&notes.options);
            relabel(&mut all[index], params.start);
            Ok(json!({"delegation": all[index]}))
        };
        self.delegations.edit(upsert).await
    }

    pub async fn read_delegation(
        &self,
        params: DelegationParams,
    ) -> Result<DelegationReading, Fault> {
        let record =
            self.delegations.find(params.name().ok_or_else(|| missing("id"))?, None).await?;
        let (record, turns) = self.sync_with_thread(record).await?;
        Ok(record.reading(&turns))
    }

    pub async fn list_delegations(
        &self,
        params: DelegationParams,
    ) -> Result<DelegationListing, Fault> {
        let delegations = self.current_delegations().await?;
        let targets = (params.include_targets != Some(false))
            .then(|| targets(self.config.workspace(), &delegations));
        Ok(DelegationListing { delegations, targets })
    }

    pub async fn list_groups(&self) -> Result<Value, Fault> {
        let mut groups = IndexMap::<_, [usize; 3]>::new();
        for record in self.current_delegations().await? {
            let Some(group) = &record.group_id else { continue };
            let [total, active, terminal] = groups.entry(group.clone()).or_default();
            *total += 1;
            *active += usize::from(record.status == DelegationStatus::Active);
            *terminal += usize::from(record.has_ended());
        }
        let describe = |(id, [total, active, terminal]): (String, [usize; 3])| json!({"groupId": id, "total": total, "active": active, "terminal": terminal, "pendingWake": false});
        Ok(json!({"groups": groups.into_iter().map(describe).collect::<Value>()}))
    }

    pub async fn set_policy(&self, params: DelegationParams) -> Result<Value, Fault> {
        let mode = params.start.return_mode.ok_or_else(|| missing("returnMode"))?;
        let set = move |all: &mut Vec<Delegation>| {
            let chosen = params.choose(all).ok_or_else(|| missing("id or groupId"))??;
            if chosen.is_empty() {
                return Err(Fault::new(FaultCode::NotFound, "the group has no delegations"));
            }
            let change = |index: usize| {
                all[index].return_mode = Some(mode);
                all[index].updated_at = delegation::now();
                json!(all[index])
            };
            Ok(json!({"delegations": chosen.into_iter().map(change).collect::<Value>()}))
        };
        self.delegations.edit(set).await
    }

    /// Returns the delegations that have ended. As in codex-toys, nothing is changed.
    pub async fn flush_results(&self, params: DelegationParams) -> Result<Value, Fault> {
        let all = self.current_delegations().await?;
        let chosen = params.choose(&all).unwrap_or_else(|| Ok((0..all.len()).collect()))?;
        let ended = chosen.into_iter().map(|index| &all[index]).filter(|record| record.has_ended());
        Ok(json!({"flushed": ended.collect::<Vec<_>>()}))
    }

    /// Starts a runner, and replies once its turn has an id. codex-toys' client waits for a turn
    /// only if it gets an id, so a turn that is waiting for a slot is given its runner's id.
    async fn delegate(&self, name: &str, spec: TurnSpec) -> Result<Value, Fault> {
        let record = self.record(&spec.id)?;
        let slots = RunLimits::default().slots;
        self.start_turn(runner::RunnerStart { spec, slots, origin: None, spare_ms: 0 }).await?;
        let since = Instant::now();
        let id = loop {
            let outcome = record.outcome()?;
            let is_in_line = outcome.status == Status::Queued && since.elapsed() > SLOT_WAIT;
            match (turn_id(&record), outcome.error) {
                (Some(id), _) => break id,
                (None, Some(fault)) => return Err(fault),
                _ if is_in_line || self.closing.is_cancelled() => break record.id().to_owned(),
                _ => tokio::time::sleep(Duration::from_millis(20)).await,
            }
        };
        let delegation = self.delegations.find(name, None).await?;
        Ok(json!({"delegation": delegation, "turnId": id}))
    }
}

impl DelegationParams {
    fn name(&self) -> Option<&str> {
        self.delegation_id.as_deref().or(self.id.as_deref()).or(self.thread_id.as_deref())
    }

    /// The indexes of the named group or else the named delegation. `None` if neither is named.
    fn choose(&self, all: &[Delegation]) -> Option<Result<Vec<usize>, Fault>> {
        match &self.start.group_id {
            None => Some(find_index(all, self.name()?, None).map(|index| vec![index])),
            group => {
                Some(Ok((0..all.len()).filter(|index| all[*index].group_id == *group).collect()))
            }
        }
    }

    /// The turn for this call. Its approvals are declined, since nobody is there to answer them.
    fn spec(&self, step: DelegationStep) -> Result<TurnSpec, Fault> {
        let refusal = |message| Err(Fault::new(FaultCode::BadRequest, message));
        if self.options.sandbox.is_some() && self.options.permissions.is_some() {
            return refusal("a delegation takes sandbox or permissions, not both");
        }
        if self.service_tier.is_some() || self.runtime_workspace_roots.is_some() {
            return refusal("set serviceTier and runtimeWorkspaceRoots in Codex's configuration");
        }
        let id = format!("{:032x}", fastrand::u128(..));
        let timeout_ms = Some(RunLimits::default().timeout_ms);
        Ok(TurnSpec {
            workspace: WorkspaceSpec { checkout_id: id.as_str().into(), ..Default::default() },
            id: id.into(),
            prompt: self.prompt.as_str().into(),
            options: self.options.clone(),
            thread: step.into(),
            limits: TurnLimits { timeout_ms, ..TurnLimits::default() },
            ..TurnSpec::default()
        })
    }
}

/// Sets the title, group, return mode and metadata that the call gives, and keeps the others.
fn relabel(record: &mut Delegation, mut labels: DelegationStart) {
    labels.metadata.remove("codexFleet");
    record.metadata.rest.extend(labels.metadata);
    record.title = labels.title.unwrap_or_else(|| record.title.clone());
    record.group_id = labels.group_id.or(record.group_id.take());
    record.return_mode = labels.return_mode.or(record.return_mode);
    record.updated_at = delegation::now();
}

/// The folders under `workspaces` and `repos`, and those that have been delegated to.
fn targets(workspace: &str, delegations: &[Delegation]) -> Vec<Value> {
    let mut targets = BTreeMap::new();
    let mut add = |cwd: &Path, kind: &str, source: &str| {
        let label = cwd.file_name().map(|name| name.to_string_lossy());
        let path = cwd.to_string_lossy();
        targets.entry(alias(workspace, &path)).or_insert_with_key(|id| {
            json!({"id": id, "cwd": path, "label": label, "kind": kind, "source": source, "exists": cwd.is_dir()})
        });
    };
    for (parent, kind) in [("workspaces", "workspace"), ("repos", "repo")] {
        for entry in Path::new(workspace).join(parent).read_dir().into_iter().flatten().flatten() {
            let is_hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
            if !is_hidden && entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                add(&entry.path(), kind, "discovered");
            }
        }
    }
    for cwd in delegations.iter().filter_map(|record| record.cwd.as_deref()) {
        add(Path::new(cwd), "recent", "recent");
    }
    targets.into_values().collect()
}

fn missing(name: &str) -> Fault {
    Fault::new(FaultCode::BadRequest, format!("invalid params: {name} is missing"))
}
