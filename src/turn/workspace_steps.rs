//! The steps of a turn that concern its folder: the worktree, the checkout's lock, and the snapshots
//! around the prompt. Each step writes what it has learned into the turn's result.

use super::RecordWriter;
use crate::protocol::{
    Fault, FaultCode, Status, TaskChanges, ThreadSpec, TurnEvent, TurnPhase, TurnResult, TurnSpec,
    hint,
};
use crate::session::{HostConnection, LaunchFolder};
use crate::workspace::{
    CheckoutWatch, TaskAddress, add_worktree, check_out_source, list_missing_ignored,
};

/// Whether a turn can change its checkout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CheckoutAccess {
    ReadOnly,
    Write,
}

impl From<bool> for CheckoutAccess {
    fn from(can_write: bool) -> Self {
        if can_write { Self::Write } else { Self::ReadOnly }
    }
}

pub(super) struct TurnWorkspace<'a> {
    /// For the steps after the prompt, which run once the turn's processes have been killed.
    host: &'a HostConnection,
    /// For the steps before the prompt. It marks its processes as the turn's.
    connection: HostConnection,
    spec: &'a TurnSpec,
    /// `None` outside a repository, and once the turn has finished with the checkout.
    watch: Option<CheckoutWatch>,
    stage: WatchStage,
    has_changed: Option<bool>,
    is_waiting_for_lock: bool,
    /// The checkout's ignored files that the worktree lacks, listed only after a command failed.
    absent_ignored_files: Vec<String>,
}

enum WatchStage {
    NotBegun,
    NoRepository,
    /// The turn cannot write, so these changes of the task stay as they are.
    Reading(TaskChanges),
    Writing,
    /// The turn can write, but this fault prevented the snapshot before it.
    Unwatched(Fault),
}

impl<'a> TurnWorkspace<'a> {
    pub fn new(host: &'a HostConnection, connection: HostConnection, spec: &'a TurnSpec) -> Self {
        Self {
            host,
            connection,
            spec,
            watch: None,
            stage: WatchStage::NotBegun,
            has_changed: None,
            is_waiting_for_lock: false,
            absent_ignored_files: Vec::new(),
        }
    }

    /// The workspace of a turn that was lost before its changes were taken.
    pub fn resume(host: &'a HostConnection, spec: &'a TurnSpec, known: &TurnResult) -> Self {
        let is_unseen = known.changes.as_ref().is_some_and(TaskChanges::is_unmeasured);
        let stage = if is_unseen { WatchStage::Writing } else { WatchStage::NotBegun };
        Self { stage, ..Self::new(host, host.clone(), spec) }
    }

    /// Creates the worktree if one is wanted, and returns the folder in which the turn works.
    /// `--setup` can write too, so a turn that has one waits here for the checkout's lock.
    pub async fn prepare(
        &mut self,
        writer: &mut RecordWriter,
        result: &mut TurnResult,
    ) -> Result<LaunchFolder, Fault> {
        let spec = &self.spec.workspace;
        let mut folder = match LaunchFolder::from_workspace(spec.cwd.as_deref()) {
            LaunchFolder::Path(path) if self.spec.limits.confined => LaunchFolder::Within(path),
            folder => folder,
        };
        let Self { connection, .. } = self;
        if spec.source_to_check_out().is_some() || spec.worktree.is_some() {
            // The worktree's shell, and then Codex and the shell that watches the checkout.
            connection.expect_launches(3);
        }
        let added = match (spec.source_to_check_out(), &spec.worktree) {
            (Some(source), _) => {
                let cwd = spec.cwd.as_deref();
                let adding = check_out_source(connection, &spec.checkout_id, source, cwd, result);
                Some(Box::pin(adding).await?)
            }
            (None, Some(worktree)) => {
                let includes = !self.spec.limits.omits_included_files;
                add_worktree(connection, &spec.checkout_id, &folder, worktree, includes).await?
            }
            (None, None) => None,
        };
        if let Some(added) = added {
            result.worktree = Some(added.top);
            folder = LaunchFolder::Path(added.folder);
        }
        if spec.setup.is_some() {
            self.open(&folder).await?;
            self.lock_checkout(Some(writer)).await?;
        }
        Ok(folder)
    }

    /// Starts to watch the checkout, after `--setup` and before the prompt. With write access it
    /// waits until no other turn writes to the checkout. Codex may be starting meanwhile, so the
    /// turn's result is updated later, by [`Self::record_beginning`].
    ///
    /// After a call with read-only access, call it again with write access if the host's sandbox
    /// turns out to be writable, or before the first approval is granted.
    ///
    /// With a `writer`, a wait for the checkout shows in the record as [`TurnPhase::Queued`].
    pub async fn begin(
        &mut self,
        writer: Option<&mut RecordWriter>,
        folder: LaunchFolder,
        access: CheckoutAccess,
    ) -> Result<(), Fault> {
        let is_new_thread = matches!(self.spec.thread, ThreadSpec::New { .. });
        match self.stage {
            WatchStage::NoRepository | WatchStage::Writing | WatchStage::Unwatched(_) => {
                return Ok(());
            }
            // A stored thread has a folder of its own, which need not be the one that was set up.
            WatchStage::NotBegun if !is_new_thread => self.close().await,
            WatchStage::NotBegun | WatchStage::Reading(_) => {}
        }
        if self.watch.as_ref().is_none_or(CheckoutWatch::is_disconnected) {
            self.open(&folder).await?;
        }
        if access == CheckoutAccess::Write {
            self.lock_checkout(writer).await?;
        }
        let Some(watch) = &mut self.watch else {
            self.stage = WatchStage::NoRepository;
            return Ok(());
        };
        let needs_changes = self.spec.checks.require_changes || watch.worktree().is_some();
        if let Some(refusal) = watch.git_refusal().filter(|_| needs_changes) {
            return Err(refusal);
        }
        self.stage = match access {
            CheckoutAccess::ReadOnly => {
                WatchStage::Reading(Box::pin(watch.changes_for_read_only_turn()).await?)
            }
            CheckoutAccess::Write => match Box::pin(watch.start()).await {
                Ok(()) => WatchStage::Writing,
                Err(reason) if reason.code == FaultCode::GitFailed && !needs_changes => {
                    tracing::warn!(%reason, "the turn runs unwatched");
                    watch.record_missing_snapshot(&reason).await?;
                    WatchStage::Unwatched(reason)
                }
                Err(fault) => return Err(fault),
            },
        };
        Ok(())
    }

    /// Adds the checkout to the result, and refuses `--require-changes` outside a repository.
    pub fn record_beginning(&mut self, result: &mut TurnResult) -> Result<(), Fault> {
        if matches!(self.stage, WatchStage::NoRepository) && self.spec.checks.require_changes {
            let message = "--require-changes needs a git repository, and the folder is not in one";
            return Err(Fault::new(FaultCode::NotARepository, message));
        }
        let Some(watch) = &self.watch else { return Ok(()) };
        result.worktree = watch.worktree().map(str::to_owned).or(result.worktree.take());
        result.changes = Some(watch.unknown_changes());
        match &self.stage {
            WatchStage::Reading(changes) => {
                result.changes = Some(changes.clone());
                if result.worktree.is_none() {
                    drop(self.watch.take().map(CheckoutWatch::close));
                }
            }
            WatchStage::Unwatched(reason) => warn_of_unknown_changes(result, reason),
            WatchStage::NotBegun | WatchStage::NoRepository | WatchStage::Writing => {}
        }
        Ok(())
    }

    /// Measures the agent's changes, so that what `--verify` writes is not counted among them.
    pub async fn before_verify(&mut self, result: &mut TurnResult) -> Result<(), Fault> {
        if matches!(self.stage, WatchStage::Writing) {
            let watch = self.reconnect(result).await?;
            result.changes = Some(watch.pause().await?);
            self.has_changed = watch.has_changed();
        }
        Ok(())
    }

    /// Takes a new snapshot for a repair, under the same lock. Later edits count as the task's again.
    pub async fn after_verify(&mut self, result: &mut TurnResult) -> Result<(), Fault> {
        if matches!(self.stage, WatchStage::Writing) {
            Box::pin(self.reconnect(result).await?.start()).await?;
            self.has_changed = None;
        }
        Ok(())
    }

    /// Measures the task's changes and releases the checkout's lock. Call it however the turn ended,
    /// once none of the turn's processes can write. It fails only if the host cannot be reached.
    pub async fn finish(&mut self, result: &mut TurnResult) -> Result<(), Fault> {
        if matches!(self.stage, WatchStage::Writing) {
            match self.take_changes(result).await {
                Ok(changes) => result.changes = Some(changes),
                Err(fault) if fault.code.status() != Status::Failed => return Err(fault),
                Err(reason) => warn_of_unknown_changes(result, &reason),
            }
        }
        self.close().await;

        let has_setup_failed =
            self.spec.workspace.setup.is_some() && matches!(self.stage, WatchStage::NotBegun);
        let has_verify_failed = result.verify.as_ref().is_some_and(|verify| verify.exit_code != 0);
        if result.worktree.is_some() && (has_setup_failed || has_verify_failed) {
            let listed = list_missing_ignored(self.host, &self.spec.workspace.checkout_id).await;
            self.absent_ignored_files =
                listed.inspect_err(|fault| tracing::info!(%fault)).unwrap_or_default();
        }
        Ok(())
    }

    /// Whether this turn changed any file. `None` if that is not known.
    pub fn has_changed(&self) -> Option<bool> {
        if matches!(self.stage, WatchStage::Reading(_)) { Some(false) } else { self.has_changed }
    }

    /// Fails unless the task has changes, for `--require-changes`.
    pub fn require_changes(&self, result: &TurnResult) -> Result<(), Fault> {
        let changes = result.changes.clone().unwrap_or_default();
        let unknown =
            |what: &str| Fault::new(FaultCode::GitFailed, format!("--require-changes: {what}"));
        if changes.is_unmeasured() {
            Err(unknown("cannot tell what the turn changed").hint(hint![JobDiff, " looks again"]))
        } else if !changes.files.is_empty() || !changes.left_out.nested.is_empty() {
            Ok(())
        } else if !changes.left_out.unwatched.is_empty() {
            let what = "no file was seen to change, and these are too large to watch";
            Err(unknown(&format!("{what}: {}", changes.left_out.unwatched.join(", "))))
        } else {
            Err(Fault::new(FaultCode::NoChanges, "the turn changed no file"))
        }
    }

    /// Adds to the turn's fault what the workspace knows about its cause.
    pub fn explain(&self, fault: Fault) -> Fault {
        let absent = self.absent_ignored_files.join(", ");
        let (cause, hint) = match fault.code {
            FaultCode::SetupFailed | FaultCode::VerifyFailed if !absent.is_empty() => (
                format!("\nThe worktree lacks these ignored files of the checkout: {absent}"),
                "to have any of them copied, name it in .worktreeinclude",
            ),
            FaultCode::TimedOut | FaultCode::Canceled if self.is_waiting_for_lock => (
                ", while it waited for another turn that writes to the checkout".to_owned(),
                "with --worktree, a turn has a checkout of its own",
            ),
            _ => return fault,
        };
        Fault { message: format!("{fault}{cause}"), ..fault }.hint(hint)
    }

    async fn open(&mut self, folder: &LaunchFolder) -> Result<(), Fault> {
        let checkout_id = &self.spec.workspace.checkout_id;
        self.watch =
            CheckoutWatch::open(&self.connection, checkout_id, &self.spec.id, folder).await?;
        Ok(())
    }

    async fn lock_checkout(&mut self, mut writer: Option<&mut RecordWriter>) -> Result<(), Fault> {
        let mut show =
            |phase| writer.as_mut().map(|writer| writer.event(&TurnEvent::Phase { phase }));
        if let Some(watch) = &mut self.watch
            && !watch.try_lock().await?
        {
            tracing::info!("waiting for another turn that writes to the checkout");
            self.is_waiting_for_lock = true;
            show(TurnPhase::Queued);
            watch.lock().await?;
            show(TurnPhase::Starting);
            self.is_waiting_for_lock = false;
        }
        Ok(())
    }

    async fn take_changes(&mut self, result: &TurnResult) -> Result<TaskChanges, Fault> {
        let watch = self.reconnect(result).await?;
        let changes = Box::pin(watch.finish()).await?;
        self.has_changed = watch.has_changed().or(self.has_changed);
        Ok(changes)
    }

    /// Returns the watch, which is started again if its shell has ended.
    async fn reconnect(&mut self, result: &TurnResult) -> Result<&mut CheckoutWatch, Fault> {
        if let Some(watch) = self.watch.take().filter(|watch| !watch.is_disconnected()) {
            return Ok(self.watch.insert(watch));
        }
        let checkout_id = &self.spec.workspace.checkout_id;
        let address =
            TaskAddress { connection: self.host, checkout_id, folder: result.cwd.as_deref() };
        Ok(self.watch.insert(CheckoutWatch::resume(address, &self.spec.id).await?))
    }

    async fn close(&mut self) {
        if let Some(watch) = self.watch.take() {
            watch.close().await;
        }
    }
}

fn warn_of_unknown_changes(result: &mut TurnResult, reason: &Fault) {
    match result.changes.as_ref().is_some_and(TaskChanges::is_unmeasured) {
        true => result.warn(&format!("the turn's changes are not known: {reason}")),
        false => result.warn(&reason.message),
    }
}
