//! The last step of the pipeline, which runs however the others ended. It stops the turn's processes,
//! measures its changes, and says whether the turn is certain to be over.

use std::time::Duration;

use super::{PipelineStep, TurnPipeline, kill_processes, lost};
use crate::clock::timeout;
use crate::codex::{SpareCodex, turn_files};
use crate::protocol::{Fault, FaultCode, ToyboxKind, TurnPhase, TurnResult};
use crate::text::format_duration;

/// How long the search for a turn's remaining processes may take.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);

/// How long a spare gets to close its thread, before it is told to exit instead.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// The time limit of each action that collects results, which runs after the turn's timeout too.
const COLLECT_TIMEOUT: Duration = Duration::from_secs(300);

impl TurnPipeline<'_> {
    /// Kills the turn's processes and measures its changes. Returns `ending`, or a fault with the
    /// status `unknown` if the turn may still be running.
    pub(super) async fn collect(&mut self, mut ending: Result<(), Fault>) -> Result<(), Fault> {
        let code = ending.as_ref().err().map(|fault| fault.code);
        let was_stopped = matches!(
            code,
            Some(FaultCode::Canceled | FaultCode::TimedOut | FaultCode::BudgetSpent)
        );
        if was_stopped {
            let was_waiting = self.result.waiting_until.take().is_some();
            let _ = self.enter(self.step, TurnPhase::Stopping);
            ending = ending.map_err(|fault| self.explain_stop(fault, was_waiting));
        }
        let is_thread_closed = ending.is_ok() && self.close_thread_of_spare().await;
        self.stop_agent().await;
        if !is_thread_closed {
            self.close_spare();
        }
        let was_prompted = self.step >= PipelineStep::Prompt;
        let has_toybox =
            self.codex.as_ref().is_some_and(|codex| codex.session().kind() != ToyboxKind::None);
        let may_still_run = match code {
            Some(FaultCode::LinkLost) => was_prompted || self.step == PipelineStep::Setup,
            // Codex can outlive a toybox for a moment, and finish the turn in it.
            Some(FaultCode::ProcessEnded | FaultCode::TooLarge | FaultCode::BadReply) => {
                was_prompted && has_toybox
            }
            _ => false,
        };
        if may_still_run {
            return ending.map_err(lost::as_unknown_end);
        } else if code == Some(FaultCode::LinkLost) {
            return ending.map_err(|fault| Fault { code: FaultCode::ConnectFailed, ..fault });
        }

        let have_ended = self.end_processes_and_take_changes(ending.is_err()).await;
        let has_stopped =
            self.codex.as_ref().is_some_and(|codex| codex.tracker.activity.has_stopped());
        tracing::debug!(?code, have_ended, has_stopped, "ended the turn's processes");
        if was_stopped && was_prompted && !have_ended && !has_stopped {
            let message = "we told the turn to stop, and the host did not confirm it";
            return Err(lost::as_unknown_end(Fault::new(FaultCode::StopUnconfirmed, message)));
        }
        self.result.pid = None;
        self.end_round();
        let has_changed = self.has_changed();
        if let Some(codex) = &mut self.codex {
            let counted = turn_files::count_reviewer_tokens(self.host, &mut codex.tracker);
            let counted = timeout(COLLECT_TIMEOUT, counted).await;
            warn_of_failure(&mut self.result, "the reviewer's tokens are not counted", counted);
            if ending.is_ok() {
                let stderr = codex.session().stderr();
                let tracker = &mut codex.tracker;
                let found =
                    turn_files::find_failed_edits(self.host, tracker, Some(&stderr), has_changed);
                let found = timeout(COLLECT_TIMEOUT, found).await;
                let consequence = "cannot tell whether Codex refused an edit";
                warn_of_failure(&mut self.result, consequence, found);
            }
        }
        self.update_result();
        // A code for an unfit host would wrongly say that no prompt was sent.
        ending.map_err(|fault| match was_prompted && fault.code.is_unfit_host() {
            true => Fault { code: FaultCode::TurnFailed, ..fault },
            false => fault,
        })
    }

    fn has_run_commands(&self) -> bool {
        self.spec.workspace.setup.is_some()
            || self.spec.checks.verify.is_some()
            || self.codex.as_ref().is_some_and(|codex| codex.tracker.ran_tools)
    }

    /// If a spare has only answered, the result need not wait for its exit. Returns whether the thread
    /// is stored and free for another Codex.
    async fn close_thread_of_spare(&mut self) -> bool {
        self.spare.is_some_and(|spare| spare.is_running() && spare.can_close_thread)
            && !self.has_run_commands()
            && matches!(timeout(CLOSE_TIMEOUT, self.codex().close_thread()).await, Ok(Ok(())))
    }

    /// Returns whether every process was seen to end.
    async fn end_processes_and_take_changes(&mut self, has_failed: bool) -> bool {
        let may_have_children = has_failed || self.has_run_commands();
        self.host.expect_launches(may_have_children.into());
        let end_processes = async {
            // A Codex that has only answered has stored its thread. On a kept login nothing cuts its
            // exit short, so the result need not wait a round trip for that.
            let is_codex_left = self.spare.is_some_and(SpareCodex::is_running)
                || (!may_have_children && self.host.is_login_kept());
            let mut exits = vec![self.connection.wait_for_exits()];
            exits.extend((!is_codex_left).then(|| self.agent_connection.wait_for_exits()));
            let have_exited = !futures::future::join_all(exits).await.contains(&false);
            if have_exited && !may_have_children {
                return true;
            }
            let killed = timeout(KILL_TIMEOUT, kill_processes(self.host, self.mark)).await;
            killed.is_ok_and(|killed| killed.is_ok_and(|is_sure| is_sure || have_exited))
        };
        let take_changes = timeout(COLLECT_TIMEOUT, self.workspace.finish(&mut self.result));
        // Snapshot during shutdown only if the turn started no process that could still be writing.
        let (have_ended, taken) = if !may_have_children {
            tokio::join!(end_processes, take_changes)
        } else if end_processes.await {
            (true, take_changes.await)
        } else {
            return false;
        };
        warn_of_failure(&mut self.result, "the turn's changes are not known", taken);
        have_ended
    }

    /// Adds to `fault` what the turn was waiting for, since that is the likely cause of a timeout.
    fn explain_stop(&mut self, fault: Fault, was_waiting: bool) -> Fault {
        if was_waiting {
            let message = format!("{fault}, while it waited for the account's limit to reset");
            return Fault { message, ..fault };
        }
        self.result.unanswered = self.result.approval.take();
        let last_error = self.codex.as_ref().map_or("", |codex| &codex.tracker.last_error);
        let Some(approval) = &self.result.unanswered else { return fault.quoting(last_error) };
        let message = format!("{fault}, while it waited for an answer");
        Fault { message, ..fault }.quoting(&approval.to_string())
    }
}

fn warn_of_failure(
    result: &mut TurnResult,
    consequence: &str,
    ending: Result<Result<(), Fault>, crate::clock::TimeLimitPassed>,
) {
    let cause = match ending {
        Ok(Ok(())) => return,
        Ok(Err(fault)) => fault.message,
        Err(_) => format!("the host took over {}", format_duration(COLLECT_TIMEOUT)),
    };
    result.warn(&format!("{consequence}: {cause}"));
}
