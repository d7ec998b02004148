//! `memories transplant`: has each host copy memories between its Codex home and its workspace.

use super::scripts::{for_files_only, with_own_toybox};
use super::{CALL_TIMEOUT, Fleet, FleetReport, HostResult, TURN_TIMEOUT, WorkContext};
use crate::inventory::Host;
use crate::protocol::deferred::RunLimits;
use crate::protocol::memories::{MemoryAction, MemoryPlan, MemoryTransplantCall};
use crate::protocol::{Fault, FaultCode, Outcome, ToyboxMethod};
use crate::text::pluralize;

impl HostResult for MemoryPlan {}

impl Fleet {
    /// A host fails if it keeps its own version of a file. Its other files are still copied.
    pub async fn transplant_memories(
        &self,
        hosts: &[Host],
        mut call: MemoryTransplantCall,
    ) -> FleetReport<MemoryPlan> {
        let runs_turns = call.merge && call.apply;
        let timeout = if runs_turns { TURN_TIMEOUT } else { CALL_TIMEOUT };
        let limit = self.limits.timeout_or(timeout);
        let transplant = async move |WorkContext { host, connection, .. }: WorkContext| {
            call.settings.limits = RunLimits::new(host.slots, limit);
            call.settings.options = host.turn.clone();
            let session = connection.shared_session().await?;
            let plan: MemoryPlan = session.call(ToyboxMethod::MemoriesTransplant, call).await?;
            let kept = plan.conflicts.iter().filter(|file| file.action == MemoryAction::Keep);
            let count @ 1.. = kept.count() else { return Ok(Outcome::ok(plan)) };
            let message =
                format!("the destination keeps its own version of {}", pluralize(count, "file"));
            let hint = "--overwrite replaces such files; --merge codex merges MEMORY.md and memory_summary.md";
            Ok(Outcome::failed(Fault::new(FaultCode::CopiesDiffer, message).hint(hint), plan))
        };
        let prepare = if runs_turns { with_own_toybox } else { for_files_only };
        let hosts: Vec<_> = hosts.iter().map(prepare).collect();
        self.each_host(&hosts, timeout, |context| transplant.clone()(context)).await
    }
}
