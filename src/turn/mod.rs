//! The pipeline of one turn. A controller runs it over SSH, and a runner over a child process.
//!
//! ```text
//! prepare the workspace → ( open the thread → prompt → check )* → collect
//! ```
//!
//! It receives a [`TurnSpec`] and the controls in its record's inbox. It writes each step's result to
//! the record as the step ends, and returns an [`Outcome`].
//!
//! This file has the state that the steps share, and the steps before a prompt. `rounds` has the loop.

mod attached;
mod attachments;
mod backoff;
mod checks;
mod collect;
mod conversation;
pub mod delegated;
mod limit_wait;
mod lost;
mod notices;
mod record;
mod rounds;
mod spare;
mod verdict;
mod workspace_steps;

pub use self::attached::attach;
pub use self::backoff::{HostBackoff, LONGEST_PAUSE, doubling_pause};
use self::limit_wait::LimitWaits;
use self::lost::agent_mark;
pub use self::lost::{kill_processes, recover};
pub use self::notices::{NoticeSubject, Notifier};
pub use self::record::{
    RecordDurability, RecordMarker, RecordStore, RecordWriter, TurnControl, TurnRecord,
    queued_poll_pause,
};
use self::rounds::FollowUp;
pub use self::spare::SpareAgent;
use self::workspace_steps::{CheckoutAccess, TurnWorkspace};
use crate::codex::{self, ActiveTurn, OpenThread, SandboxTrial, SpareCodex, ThreadOpening};
use crate::protocol::{
    Fault, FaultCode, Outcome, RecordId, SandboxMode, Status, ThreadSpec, TurnEvent, TurnPhase,
    TurnResult, TurnSpec,
};
use crate::session::{HostConnection, LaunchFolder, RpcSession, ShellScript};

/// Runs the turn until it ends, times out, or is canceled through its record.
pub async fn run(host: &HostConnection, spec: &TurnSpec, writer: &mut RecordWriter) -> Outcome {
    run_on(host, spec, writer, None).await
}

/// As [`run`], on the spare's Codex if that is as good as a new one. If the turn has started no process,
/// that Codex may be left running with no thread, and the caller must end it.
pub async fn run_on(
    host: &HostConnection,
    spec: &TurnSpec,
    writer: &mut RecordWriter,
    spare: Option<&SpareAgent>,
) -> Outcome {
    let cancellation = writer.inbox().canceled();
    let mark = spare.map_or(&spec.id, |spare| &spare.mark);
    let spare = spare.map(|spare| &spare.codex);
    let connection = host.for_turn(mark);
    let mut pipeline = TurnPipeline {
        host,
        workspace: TurnWorkspace::new(host, connection.clone(), spec),
        connection,
        agent_connection: spare
            .map_or_else(|| host.for_turn(&agent_mark(mark)), |spare| spare.connection.clone()),
        mark,
        spare,
        spec,
        writer,
        result: TurnResult::default(),
        access: CheckoutAccess::ReadOnly,
        codex: None,
        step: PipelineStep::Prepare,
        follow_up: None,
        is_round_open: false,
        limit_waits: LimitWaits::default(),
    };
    let ending = tokio::select! {
        biased;
        () = cancellation => Err(canceled()),
        ending = Box::pin(pipeline.run_rounds()) => ending,
    };
    let ending = pipeline.collect(ending).await;
    let has_changed = pipeline.has_changed();
    let TurnPipeline { mut result, workspace, codex, step, .. } = pipeline;
    result.unsent = step < PipelineStep::Prompt
        && !ending.as_ref().is_err_and(|fault| fault.code.status() == Status::Unknown);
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
    mark: &'a RecordId,
    /// While it runs, it is either unused so far or the turn's Codex.
    spare: Option<&'a SpareCodex>,
    spec: &'a TurnSpec,
    writer: &'a mut RecordWriter,
    result: TurnResult,
    workspace: TurnWorkspace<'a>,
    /// Whether the turn has been able to write so far.
    access: CheckoutAccess,
    codex: Option<ActiveTurn>,
    /// The furthest step that any round has reached.
    step: PipelineStep,
    /// `None` until the turn's own prompt has been sent.
    follow_up: Option<FollowUp>,
    /// Whether the changes of the result's last round are still to be measured.
    is_round_open: bool,
    limit_waits: LimitWaits,
}

impl TurnPipeline<'_> {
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
        let entered = self.connection.run(enter.at_once()).await?;
        if entered.facts.cwd != path {
            let message = format!("the task's folder {path} now leads to {}", entered.facts.cwd);
            return Err(Fault::new(FaultCode::FolderMissing, message)
                .hint("a confined task follows no link; put the folder back"));
        }
        Ok(LaunchFolder::Path(path))
    }

    /// Starts Codex and opens the thread, and takes the snapshot from before the prompt.
    async fn open_thread(&mut self, folder: LaunchFolder) -> Result<OpenThread, Fault> {
        self.step = self.step.max(PipelineStep::OpenThread);
        // Codex stores a new thread only once it has a name or a prompt.
        let is_stored = self.follow_up.is_some() || self.spec.thread != ThreadSpec::default();
        let reopening =
            (is_stored && self.result.thread_id.is_some()).then(|| self.follow_up_spec());
        let spare = self.spare.filter(|spare| self.codex.is_none() && spare.is_current_in(&folder));
        if spare.is_none() {
            self.close_spare();
        }
        tracing::debug!(is_spare = spare.is_some(), "chose the turn's Codex");
        let Self { agent_connection, spec, codex, result, .. } = self;
        let open = async {
            let delegate = spec.thread.delegate();
            // codex-toys keeps its delegations in the folder where it is started.
            let folder = if delegate.is_some() { &LaunchFolder::Workspace } else { &folder };
            let new_delegation = delegate.filter(|_| reopening.is_none());
            let wanted = reopening.as_ref().unwrap_or(*spec);
            let how = ThreadOpening {
                sets_effort: delegate.is_some(),
                has_sandbox_started: match spare {
                    Some(spare) => spare.has_sandbox_started,
                    None => agent_connection.has_sandbox_started(),
                },
            };
            let request_thread = |session: &RpcSession| {
                let request = || ActiveTurn::request_thread(session, wanted, how);
                new_delegation.is_none().then(request)
            };
            let (session, request) = match spare {
                Some(spare) => (spare.session.clone(), request_thread(&spare.session)),
                None => agent_connection.open_session_with(folder, &request_thread).await?,
            };
            result.pid = session.facts().pid;
            result.cwd.get_or_insert_with(|| session.facts().cwd.clone());
            let codex = match codex {
                Some(codex) => codex.move_to(session),
                None => codex.insert(ActiveTurn::new(session, spec.limits.approval_handling)),
            };
            let thread = match new_delegation {
                Some(delegate) => {
                    Box::pin(delegated::open(agent_connection, codex, spec, delegate)).await?
                }
                None => codex.await_thread(request.expect("the thread was requested")).await?,
            };
            if thread.sandbox_trial == SandboxTrial::Passed {
                agent_connection.remember_sandbox(true).await;
            }
            thread.report(result);
            thread.check_usage_limit(result)?;
            thread.sandbox.check_verify(&spec.checks)?;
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
        // An approval in an earlier round may have let the turn write.
        let can_write = thread.can_write || self.access == CheckoutAccess::Write;
        let access = CheckoutAccess::from(can_write || is_known_to_write);
        if !begins_early || access != early_access {
            let folder = self.folder();
            self.workspace.begin(Some(self.writer), folder, access).await?;
        }
        self.access = CheckoutAccess::from(can_write);
        tracing::debug!(thread.id, ?self.result.sandbox, ?self.access, "opened the thread");
        self.workspace.record_beginning(&mut self.result)?;
        Ok(thread)
    }

    /// Records the start of a step. Once the prompt is sent, a failed write does not stop the turn.
    fn enter(&mut self, step: PipelineStep, phase: TurnPhase) -> Result<(), Fault> {
        tracing::debug!(?step, %phase, "the turn enters a step");
        self.step = self.step.max(step);
        let written = self.write_status();
        self.writer.event(&TurnEvent::Phase { phase });
        if self.step < PipelineStep::Prompt { written } else { Ok(()) }
    }

    fn write_status(&mut self) -> Result<(), Fault> {
        let status =
            if self.result.approval.is_some() { Status::NeedsInput } else { Status::Running };
        // The status is read at every poll, so the texts, which can be large, are left out.
        let final_message = self.result.final_message.take();
        let messages = std::mem::take(&mut self.result.messages);
        let mut brief = self.result.clone();
        self.result.final_message = final_message;
        self.result.messages = messages;
        for round in &mut brief.rounds {
            round.final_message = None;
            round.verify.iter_mut().for_each(|verify| verify.output.clear());
        }
        self.codex.as_ref().inspect(|codex| codex.tracker.report_status(&mut brief));
        self.writer.write_status(status, &brief)
    }

    /// The folder in which the thread works. A stored thread has one of its own.
    fn folder(&self) -> LaunchFolder {
        LaunchFolder::from_workspace(self.result.cwd.as_deref())
    }

    fn close_spare(&self) {
        if let Some(spare) = self.spare {
            spare.close();
        }
    }

    fn codex(&mut self) -> &mut ActiveTurn {
        self.codex.as_mut().expect("the thread is opened before any later step")
    }
}

fn canceled() -> Fault {
    Fault::new(FaultCode::Canceled, "the turn was canceled")
}
