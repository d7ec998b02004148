//! Steering, and the rule for any text that an agent puts into a live turn. Such a turn keeps the
//! rights that it began with, which a person may have made wider than the host's settings.

use std::collections::HashMap;
use std::sync::Arc;

use super::FleetService;
use crate::fleet::FleetReport;
use crate::fleet::job::{JobSelection, check_prompt};
use crate::inventory::Host;
use crate::journal::JournalTurn;
use crate::protocol::{Fault, FaultCode, SandboxMode, TurnOptions};

impl FleetService {
    /// Sends the text to each live turn. Each entry has the turn's status at that time.
    pub async fn steer(
        &self,
        mut selection: JobSelection,
        text: Arc<str>,
    ) -> Result<FleetReport, Fault> {
        check_prompt(&text)?;
        self.check_workspace(&mut selection).await?;
        self.monitor.follow(&mut selection).await?;
        self.refuse_wide_turns(&selection, |_| true).await?;
        self.jobs.steer(selection, text).await
    }

    /// An agent may answer a turn's question, unless a person has taken that turn's sandbox away.
    pub(super) async fn check_answers(&self, selection: &JobSelection) -> Result<(), Fault> {
        self.refuse_wide_turns(selection, has_full_access).await
    }

    async fn refuse_wide_turns(
        &self,
        selection: &JobSelection,
        applies: fn(&JournalTurn) -> bool,
    ) -> Result<(), Fault> {
        let mut turns: Vec<_> = selection.turns.iter().collect();
        turns.retain(|turn| !turn.has_ended() && !self.monitor.has_confined(turn) && applies(turn));
        if turns.is_empty() || !self.serves_agent() {
            return Ok(());
        }
        let job = &selection.job.id;
        // The selection's hosts have the server's settings, and the journal has the job's own.
        let stored = self.jobs.open(job).await?.hosts;
        let [stored, current] = [&stored, &selection.hosts]
            .map(|hosts| hosts.iter().map(|host| (&host.name, host)).collect::<HashMap<_, _>>());
        for turn in turns {
            let host = current[&turn.plan.host];
            // Codex's arguments are not known for a job that another machine has started.
            let may_be_wide = selection.job.was_found()
                && has_full_access(turn)
                && host.turn.sandbox != Some(SandboxMode::DangerFullAccess);
            if may_be_wide || !has_rights_of(turn, stored[&host.name], host) {
                let message = format!(
                    "the turn of job {job} on {} has wider rights than the host's settings",
                    host.name
                );
                return Err(Fault::new(FaultCode::BadRequest, message)
                    .hint("reply once it has ended, which uses those settings; or tell the user"));
            }
        }
        Ok(())
    }
}

fn has_full_access(turn: &JournalTurn) -> bool {
    let full_access = SandboxMode::DangerFullAccess;
    turn.plan.spec.options.sandbox == Some(full_access)
        || turn.result().sandbox == Some(full_access.to_string())
}

/// Whether a server would have sent the turn with the same rights as it got on the `stored` host.
fn has_rights_of(turn: &JournalTurn, stored: &Host, current: &Host) -> bool {
    let rights = |options: TurnOptions| TurnOptions { model: None, effort: None, ..options };
    let spec = stored.with_defaults(turn.plan.spec.clone());
    rights(spec.options.clone().within(&current.turn)) == rights(spec.options)
        && !spec.checks.verify_network
        && (spec.notify == current.notify || spec.notify.is_none_or(|command| command.is_empty()))
        && stored.launch.codex_args == current.launch.codex_args
        && stored.launch.codex_command == current.launch.codex_command
}
