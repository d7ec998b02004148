//! `context.delegate`, on top of the toybox's `delegation.*` methods.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{ScriptHost, StartArgument, WaitOptions};
use crate::protocol::delegation::{Delegation, DelegationReading, DelegationStatus, alias};
use crate::protocol::{Fault, ToyboxMethod};

/// Names a delegation: by an id, by its thread, or as an earlier call returned it.
#[serde_with::skip_serializing_none]
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct DelegationReference {
    id: Option<String>,
    delegation_id: Option<String>,
    #[serde(skip_serializing)]
    delegation: Option<Delegation>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[serde_with::skip_serializing_none]
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct StartedDelegation {
    /// The script's own name for the delegation.
    id: Option<String>,
    delegation: Delegation,
    turn_id: Option<String>,
}

#[serde_with::skip_serializing_none]
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct DelegationSnapshot {
    #[serde(flatten)]
    started: StartedDelegation,
    status: DelegationStatus,
    latest_turn_id: Option<String>,
    latest_status: Option<String>,
    output_text: String,
    error: Option<String>,
}

impl ScriptHost {
    pub(super) async fn start_delegation(
        &self,
        mut start: StartArgument,
    ) -> Result<StartedDelegation, Fault> {
        let id = start.id.take();
        let cwd = start.cwd.unwrap_or_else(|| self.defaults.cwd.to_string_lossy().into_owned());
        start.cwd = Some(alias(self.server.config.workspace(), &cwd));
        start.prompt = start.prompt.or_else(|| self.defaults.prompt.clone());
        start.options = start.options.or(&self.defaults.options);
        let started: StartedDelegation = self.toybox(ToyboxMethod::DelegationStart, start).await?;
        let names = id.clone().map(|id| (id, started.delegation.id.clone()));
        self.delegation_ids.borrow_mut().extend(names);
        Ok(StartedDelegation { id, ..started })
    }

    pub(super) async fn read_delegation(
        &self,
        reference: DelegationReference,
    ) -> Result<DelegationSnapshot, Fault> {
        let id = reference.id.clone();
        let reading = self.toybox(ToyboxMethod::DelegationRead, self.locate(reference)).await?;
        let DelegationReading { delegation, latest_turn_id, latest_status, last_final, .. } =
            reading;
        let cause = delegation.metadata.ours.error.as_ref().map(|fault| fault.message.clone());
        let has_failed = delegation.status == DelegationStatus::Failed;
        Ok(DelegationSnapshot {
            status: delegation.status,
            latest_turn_id,
            latest_status,
            output_text: last_final.map(|message| message.text).unwrap_or_default(),
            error: cause.or_else(|| delegation.last_status.clone()).filter(|_| has_failed),
            started: StartedDelegation { id, turn_id: delegation.last_turn_id.clone(), delegation },
        })
    }

    pub(super) async fn wait_for_delegation(
        &self,
        reference: DelegationReference,
        options: WaitOptions,
    ) -> Result<DelegationSnapshot, Fault> {
        let ended = async || {
            let snapshot = self.read_delegation(reference.clone()).await?;
            Ok(Some(snapshot).filter(|snapshot| snapshot.started.delegation.has_ended()))
        };
        let snapshot = self.wait(options, ended).await?;
        let what = format!("Delegation {}", snapshot.started.delegation.id);
        options.check(what, snapshot.error.as_deref()).map(|()| snapshot)
    }

    /// Adds the id under which the toybox knows the delegation.
    pub(super) fn locate(&self, mut reference: DelegationReference) -> DelegationReference {
        let returned = reference.delegation.take().map(|delegation| delegation.id);
        let named = || self.delegation_ids.borrow().get(reference.id.as_ref()?).cloned();
        reference.delegation_id = reference.delegation_id.or(returned).or_else(named);
        reference
    }
}
