//! The one step that sends a turn's inputs to a host, before the turn is marked as sent or is stored
//! there. It receives a spec and a host, and returns once the host needs nothing more from us.

use std::time::Duration;

use super::WorkContext;
use crate::clock;
use crate::protocol::{Fault, FaultCode, TurnSpec};
use crate::session::TransferMeter;
use crate::text::format_duration;
use crate::workspace::{CacheHolder, SourceDestination, SourceSender};

/// Stages the turns of one command, which share whatever is prepared for them on this machine.
pub struct Stager {
    sources: SourceSender,
    attachments: super::attachments::AttachmentSender,
}

impl Stager {
    pub fn new<'a>(specs: impl IntoIterator<Item = &'a TurnSpec>) -> Self {
        let sources = specs.into_iter().filter_map(|spec| spec.workspace.source_to_check_out());
        Self { sources: SourceSender::new(sources), attachments: Default::default() }
    }

    /// It is safe to repeat, and a failure leaves the turn unsent. The host keeps the code for `holder`.
    pub async fn stage(
        &self,
        context: &WorkContext,
        spec: &TurnSpec,
        holder: &CacheHolder,
    ) -> Result<(), Fault> {
        let meter = TransferMeter::default();
        let limit = spec.limits.timeout_ms.map_or(Duration::MAX, Duration::from_millis);
        let sending = clock::timeout(limit, self.send_inputs(context, spec, holder, &meter));
        let sent = context.showing_transfer(&meter, sending).await.map_err(|_| {
            let message = format!("the turn's inputs were not sent in {}", format_duration(limit));
            Fault::new(FaultCode::TimedOut, message).hint("--timeout sets the limit; 0 lifts it")
        })?;
        sent.map_err(|fault| match fault.code {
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
        meter: &TransferMeter,
    ) -> Result<(), Fault> {
        if let Some(source) = spec.workspace.source_to_check_out() {
            let host = context.host.name.as_str();
            let to = SourceDestination { host, connection: &context.connection, holder, meter };
            for warning in self.sources.send(source, to).await? {
                context.warn(Fault::new(FaultCode::GitFailed, warning)).await;
            }
        }
        self.attachments.send(context, &spec.attachments, holder).await
    }
}
