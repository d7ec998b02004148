//! The pipeline of one turn. A controller runs it over SSH, and a runner over a child process.
//!
//! ```text
//! prepare the workspace → open the thread → prompt → check → collect
//! ```
//!
//! It receives a [`TurnSpec`] and the controls in its record's inbox. It writes each step's result to
//! the record as the step ends, and returns an [`Outcome`].

mod backoff;
mod checks;
mod conversation;
pub mod delegated;
mod lost;
mod record;
mod verdict;
mod workspace_steps;

use std::time::Duration;

pub use self::backoff::{HostBackoff, LONGEST_PAUSE, doubling_pause};
use self::lost::agent_mark;
pub use self::lost::{kill_processes, recover};
pub use self::record::{
    RecordDurability, RecordMarker, RecordStore, RecordWriter, TurnControl, TurnRecord,
};
use self::workspace_steps::{CheckoutAccess, TurnWorkspace};
use crate::clock::timeout;
use crate::codex::{self, ActiveTurn, OpenThread, turn_files};
use crate::protocol::{
    Fault, FaultCode, Outcome, SandboxMode, Status, ThreadSpec, ToyboxKind, TurnEvent, TurnPhase,
    TurnResult, TurnSpec,
};
use crate::session::{HostConnection, LaunchFolder, ShellScript};
use crate::text::format_duration;

/// How long Codex gets to confirm an interruption.
const INTERRUPT_TIMEOUT: Duration = Duration::from_secs(5);

/// How long the search for a turn's remaining processes may take.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);

/// The time limit of each action that collects results, which runs after the turn's timeout too.
const COLLECT_TIMEOUT: Duration = Duration::from_secs(300);

/// Runs the turn until it ends, times out, or is canceled through its record.
pub async fn run(host: &HostConnection, spec: &TurnSpec, writer: &mut RecordWriter) -> Outcome {
    let cancellation = writer.inbox().canceled();
    let limit = spec.limits.timeout_ms.map_or(Duration::MAX, Duration::from_millis);
    let connection = host.for_turn(&spec.id);
    let mut pipeline = TurnPipeline {
        host,
        workspace: TurnWorkspace::new(host, connection.clone(), spec),
        connection,
        agent_connection: host.for_turn(&agent_mark(&spec.id)),
        spec,
        writer,
        result: TurnResult::default(),
        access: CheckoutAccess::ReadOnly,
        codex: None,
        step: PipelineStep::Prepare,
    };
    let ending = tokio::select! {
        biased;
        () = cancellation => Err(canceled()),
        ending = timeout(limit, pipeline.run_steps()) => ending.unwrap_or_else(|_| {
            let limit = format_duration(limit);
            Err(Fault::new(FaultCode::TimedOut, format!("the turn was stopped after {limit}")))
        }),
    };
    let ending = pipeline.collect(ending).await;
    let TurnPipeline { mut result, workspace, codex, step, access, .. } = pipeline;
    result.unsent = step < PipelineStep::Prompt
        && !ending.as_ref().is_err_and(|fault| fault.code.status() == Status::Unknown);
    let has_changed = has_changed(&workspace, access);
    let tracker = codex.as_ref().map(|codex| &codex.tracker);
    verdict::conclude(spec, result, &workspace, tracker, has_changed, ending)
}

/// The steps of a turn, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum PipelineStep {
    Prepare,
    /// `--setup` keeps running if the connection is lost.
    Setup,
    OpenThread,
    /// From here on, the prompt may have reached the model.
    Prompt,
    Check,
}

struct TurnPipeline<'a> {
    host: &'a HostConnection,
    /// A connection that marks its processes as the turn's, so that they are killed at its end.
    connection: HostConnection,
    /// A connection that marks the processes of Codex and the agent. Those are killed before
    /// `--verify`, while a server that `--setup` started keeps running.
    agent_connection: HostConnection,
    spec: &'a TurnSpec,
    writer: &'a mut RecordWriter,
    result: TurnResult,
    workspace: TurnWorkspace<'a>,
    /// Whether the turn has been able to write so far.
    access: CheckoutAccess,
    codex: Option<ActiveTurn>,
    step: PipelineStep,
}

impl TurnPipeline<'_> {
    async fn run_steps(&mut self) -> Result<(), Fault> {
        let folder = self.prepare().await?;
        let thread = Box::pin(self.open_thread(folder)).await?;
        self.prompt().await?;
        if let Some(command) = &self.spec.checks.verify {
            Box::pin(self.verify(&thread, command)).await?;
        }
        Ok(())
    }

    async fn prepare(&mut self) -> Result<LaunchFolder, Fault> {
        self.enter(PipelineStep::Prepare, TurnPhase::Starting)?;
        codex::check_options(&self.agent_connection, &self.spec.options).await?;
        let folder = match self.workspace.prepare(self.writer, &mut self.result).await? {
            LaunchFolder::Within(path) if self.spec.is_reply() => self.confirm_folder(path).await?,
            folder => folder,
        };
        if let Some(command) = &self.spec.workspace.setup {
            self.enter(PipelineStep::Setup, TurnPhase::Setup)?;
            Box::pin(checks::setup(&self.connection, &folder, command)).await?;
        }
        Ok(folder)
    }

    /// Checks the folder of a reply to a confined task, which may be a worktree outside the
    /// workspace. Its path had no link in the first turn, and must still have none.
    async fn confirm_folder(&self, path: String) -> Result<LaunchFolder, Fault> {
        let enter = ShellScript::raw_shell(":").in_folder(LaunchFolder::Path(path.clone()));
        let entered = self.connection.run(enter).await?;
        if entered.facts.cwd != path {
            let message = format!("the task's folder {path} now leads to {}", entered.facts.cwd);
            return Err(Fault::new(FaultCode::FolderMissing, message)
                .hint("a confined task follows no link; put the folder back"));
        }
        Ok(LaunchFolder::Path(path))
    }

    /// Starts Codex and opens the thread, and takes the snapshot from before the prompt.
    async fn open_thread(&mut self, folder: LaunchFolder) -> Result<OpenThread, Fault> {
        self.step = PipelineStep::OpenThread;
        let Self { agent_connection, spec, codex, result, .. } = self;
        let open = async {
            let delegate = spec.thread.delegate();
            // codex-toys keeps its delegations in the folder where it is started.
            let folder = if delegate.is_some() { &LaunchFolder::Workspace } else { &folder };
            let session = agent_connection.open_session(folder).await?;
            result.pid = session.facts().pid;
            result.cwd = Some(session.facts().cwd.clone());
            let codex = codex.insert(ActiveTurn::new(session, spec.limits.approval_handling));
            let thread = match delegate {
                None => codex.open_thread(spec, false).await?,
                Some(delegate) => {
                    Box::pin(delegated::open(agent_connection, codex, spec, delegate)).await?
                }
            };
            thread.report(result);
            thread.check_usage_limit(result)?;
            Ok::<_, Fault>(thread)
        };
        // To save time, the snapshot is taken while Codex starts, if the folder is known and the turn
        // is certain to be able to write.
        let is_known_to_write = spec.options.sandbox > Some(SandboxMode::ReadOnly);
        let early_access = CheckoutAccess::from(is_known_to_write);
        let begins_early = matches!(spec.thread, ThreadSpec::New { .. });
        let thread = if begins_early {
            let begin = self.workspace.begin(Some(self.writer), folder.clone(), early_access);
            tokio::try_join!(open, begin)?.0
        } else {
            open.await?
        };
        let access = CheckoutAccess::from(thread.can_write || is_known_to_write);
        if !begins_early || access != early_access {
            let folder = self.folder();
            self.workspace.begin(Some(self.writer), folder, access).await?;
        }
        self.access = CheckoutAccess::from(thread.can_write);
        tracing::debug!(thread.id, ?self.result.sandbox, ?self.access, "opened the thread");
        self.workspace.record_beginning(&mut self.result)?;
        Ok(thread)
    }

    /// Sends the prompt, and follows the turn until the agent, its sub-agents and its goal stop.
    async fn prompt(&mut self) -> Result<(), Fault> {
        // The record must have the thread's id first, since a lost turn is found by that id.
        self.write_status()?;
        self.writer.mark_prompt_sent()?;
        self.enter(PipelineStep::Prompt, TurnPhase::Working)?;
        let spec = self.spec;
        let is_delegated = spec.thread.delegate().is_some();
        match is_delegated {
            true => delegated::send(self.codex(), spec).await?,
            false => self.codex().send_prompt(spec).await?,
        }
        self.follow_agent().await?;
        if is_delegated {
            delegated::refresh_delegation(self.codex()).await;
        }
        let reset = turn_files::find_limit_reset(self.host, &mut self.codex().tracker);
        if let Err(fault) = Box::pin(reset).await {
            tracing::debug!(%fault, "the limit's reset time stays unknown");
        }
        self.update_result();
        self.writer.save_answer(&self.result);
        self.codex().tracker.verdict()
    }

    /// Runs `--verify` once the agent's processes have ended, so that none edits the files under test.
    async fn verify(&mut self, thread: &OpenThread, command: &str) -> Result<(), Fault> {
        self.enter(PipelineStep::Check, TurnPhase::Verifying)?;
        self.codex().close();
        self.agent_connection.wait_for_exits().await;
        if self.codex().tracker.ran_tools {
            kill_processes(self.host, &agent_mark(&self.spec.id)).await?;
        }
        let folder = self.folder();
        let (taken, session) = tokio::join!(
            self.workspace.before_verify(&mut self.result),
            self.connection.open_session(&folder)
        );
        taken?;
        self.writer.save_answer(&self.result);
        let session = session.map_err(|fault| match fault.code.status() {
            Status::Unreachable => Fault { code: FaultCode::LinkLost, ..fault },
            _ => fault,
        })?;
        let verified = checks::verify(&self.connection, &session, &thread.sandbox, command).await?;
        tracing::debug!(verified.exit_code, "--verify has ended");
        self.result.verify = Some(verified);
        self.writer.save_answer(&self.result);
        Ok(())
    }

    /// Kills the turn's processes and measures its changes. Returns `ending`, or a fault with the
    /// status `unknown` if the turn may still be running.
    async fn collect(&mut self, mut ending: Result<(), Fault>) -> Result<(), Fault> {
        let code = ending.as_ref().err().map(|fault| fault.code);
        let was_stopped = matches!(code, Some(FaultCode::Canceled | FaultCode::TimedOut));
        if was_stopped {
            let _ = self.enter(self.step, TurnPhase::Stopping);
            ending = ending.map_err(|fault| self.explain_stop(fault));
        }
        self.stop_agent().await;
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
        let has_changed = has_changed(&self.workspace, self.access);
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

    /// Returns whether every process was seen to end.
    async fn end_processes_and_take_changes(&mut self, has_failed: bool) -> bool {
        let spec = self.spec;
        let may_have_children = has_failed
            || spec.workspace.setup.is_some()
            || spec.checks.verify.is_some()
            || self.codex.as_ref().is_some_and(|codex| codex.tracker.ran_tools);
        let end_processes = async {
            let exits =
                [&self.connection, &self.agent_connection].map(HostConnection::wait_for_exits);
            let have_exited = !futures::future::join_all(exits).await.contains(&false);
            if have_exited && !may_have_children {
                return true;
            }
            let killed = timeout(KILL_TIMEOUT, kill_processes(self.host, &spec.id)).await;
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
    fn explain_stop(&mut self, fault: Fault) -> Fault {
        self.result.unanswered = self.result.approval.take();
        let last_error = self.codex.as_ref().map_or("", |codex| &codex.tracker.last_error);
        let Some(approval) = &self.result.unanswered else { return fault.quoting(last_error) };
        let message = format!("{fault}, while it waited for an answer");
        Fault { message, ..fault }.quoting(&approval.to_string())
    }

    /// Records the start of a step. Once the prompt is sent, a failed write does not stop the turn.
    fn enter(&mut self, step: PipelineStep, phase: TurnPhase) -> Result<(), Fault> {
        tracing::debug!(?step, %phase, "the turn enters a step");
        self.step = step;
        let written = self.write_status();
        self.writer.event(&TurnEvent::Phase { phase });
        if step < PipelineStep::Prompt { written } else { Ok(()) }
    }

    fn write_status(&mut self) -> Result<(), Fault> {
        let status =
            if self.result.approval.is_some() { Status::NeedsInput } else { Status::Running };
        // The status is read at every poll, so the messages, which can be large, are left out.
        let final_message = self.result.final_message.take();
        let messages = std::mem::take(&mut self.result.messages);
        self.codex.as_ref().inspect(|codex| codex.tracker.report_status(&mut self.result));
        let written = self.writer.write_status(status, &self.result);
        self.result.final_message = final_message;
        self.result.messages = messages;
        written
    }

    /// Copies all that Codex has reported so far into the turn's result.
    fn update_result(&mut self) {
        self.codex.as_ref().inspect(|codex| codex.tracker.report(&mut self.result));
    }

    /// The folder in which the thread works. A stored thread has one of its own.
    fn folder(&self) -> LaunchFolder {
        LaunchFolder::from_workspace(self.result.cwd.as_deref())
    }

    fn codex(&mut self) -> &mut ActiveTurn {
        self.codex.as_mut().expect("the thread is opened before any later step")
    }
}

fn canceled() -> Fault {
    Fault::new(FaultCode::Canceled, "the turn was canceled")
}

/// Whether the turn changed any file, where that is known.
fn has_changed(workspace: &TurnWorkspace, access: CheckoutAccess) -> Option<bool> {
    if access == CheckoutAccess::ReadOnly { Some(false) } else { workspace.has_changed() }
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
