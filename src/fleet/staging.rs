//! The one step that sends a turn's inputs to a host, before the turn is marked as sent or is stored
//! there. It receives a spec and a host, and returns once the host needs nothing more from us.

use super::WorkContext;
use crate::protocol::{Fault, FaultCode, TurnSpec};
use crate::workspace::{CacheHolder, SourceSender};

/// Stages the turns of one command, which share whatever is prepared for them on this machine.
pub struct Stager {
    sources: SourceSender,
}

impl Stager {
    pub fn new<'a>(specs: impl IntoIterator<Item = &'a TurnSpec>) -> Self {
        let sources = specs.into_iter().filter_map(|spec| spec.workspace.source_to_check_out());
        Self { sources: SourceSender::new(sources) }
    }

    /// It is safe to repeat, and a failure leaves the turn unsent. The host keeps the code for `holder`.
    pub async fn stage(
        &self,
        context: &WorkContext,
        spec: &TurnSpec,
        holder: &CacheHolder,
    ) -> Result<(), Fault> {
        self.send_inputs(context, spec, holder).await.map_err(|fault| match fault.code {
            // No work has started, so the turn's status is known.
            FaultCode::LinkLost => Fault { code: FaultCode::ConnectFailed, ..fault },
            _ => fault,
        })
    }

    async fn send_inputs(
        &self,
        context: &WorkContext,
        spec: &TurnSpec,
        holder: &CacheHolder,
    ) -> Result<(), Fault> {
        if let Some(source) = spec.workspace.source_to_check_out() {
            self.sources.send(&context.connection, source, holder).await?;
        }
        Ok(())
    }
}
