//! Has a host's built-in toybox run [`diff`] there. That costs one round trip, where the steps of a
//! worktree's diff cost six from the controller.

use serde::{Deserialize, Serialize};

use super::diff::{PatchForm, diff};
use super::summary::TaskDiff;
use super::task::TaskAddress;
use crate::protocol::{CheckoutId, Fault, FaultCode, ToyboxChoice, ToyboxKind, ToyboxMethod};
use crate::session::HostConnection;
use crate::transport::HostRoute;

/// The params of `runner.diff`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DiffRequest {
    checkout_id: CheckoutId,
    folder: Option<String>,
    /// The largest patch that is wanted, in bytes, if any is.
    patch_limit: Option<usize>,
}

#[derive(Serialize, Deserialize)]
pub struct DiffReply {
    diff: TaskDiff,
    patch: Option<String>,
}

/// As [`diff`], for a patch that is only shown, so bytes that are not UTF-8 may be replaced.
pub async fn diff_for_display(
    address: TaskAddress<'_>,
    patch_limit: Option<usize>,
) -> Result<TaskDiff, Fault> {
    let connection = address.connection;
    let request = DiffRequest {
        checkout_id: address.checkout_id.clone(),
        folder: address.folder.map(str::to_owned),
        patch_limit,
    };
    if connection.launch().toybox == ToyboxChoice::Only(ToyboxKind::Builtin)
        && *connection.route() != HostRoute::Local
    {
        match Box::pin(request.send(connection)).await {
            // The toybox may be old, or unable to start without the workspace or Codex. A diff needs none of them.
            Err(fault) if fault.code != FaultCode::NotFound => {
                tracing::debug!(%fault, "the toybox gave no diff, so its steps are run from here");
            }
            reply => return reply,
        }
    }
    Box::pin(diff(address, request.form())).await
}

impl DiffRequest {
    /// `connection` leads to this machine.
    pub async fn serve(self, connection: &HostConnection) -> Result<DiffReply, Fault> {
        let folder = self.folder.as_deref();
        let address = TaskAddress { connection, checkout_id: &self.checkout_id, folder };
        let diff = diff(address, self.form()).await?;
        let patch = diff.patch.as_deref().map(|patch| String::from_utf8_lossy(patch).into_owned());
        Ok(DiffReply { diff, patch })
    }

    async fn send(&self, connection: &HostConnection) -> Result<TaskDiff, Fault> {
        connection.assume_same_toybox().await?;
        let session = connection.shared_session().await?;
        let DiffReply { diff, patch } = session.call(ToyboxMethod::RunnerDiff, self).await?;
        Ok(TaskDiff { patch: patch.map(Into::into), ..diff })
    }

    fn form(&self) -> PatchForm {
        self.patch_limit.map_or(PatchForm::None, PatchForm::Stored)
    }
}
