//! The interface of this module for a running turn: lock the checkout, take a snapshot before the
//! prompt, and return the task's [`TaskChanges`] afterwards.

use super::checkout::FolderKind;
use super::git_shell::with_context;
use super::lock::{self, LockWriter};
use super::record::TaskWork;
use super::task::{OpenTask, TaskAddress, end_snapshot};
use super::{merge, snapshot, summary};
use crate::protocol::{CheckoutId, Fault, FaultCode, RecordId, TaskChanges};
use crate::session::{HostConnection, LaunchFolder};

const CANNOT_MEASURE: &str = "cannot tell what the turn changed";

/// One turn's use of a checkout. If it is dropped without [`Self::close`], the checkout's next writer
/// records the turn's changes.
pub struct CheckoutWatch {
    task: OpenTask,
    record_id: RecordId,
    /// The task's work when this turn began to write, if that is known.
    work_at_start: Option<TaskWork>,
    has_changed: Option<bool>,
    /// Set while the host may have recorded a snapshot that `task` does not have yet.
    is_starting: bool,
}

impl CheckoutWatch {
    /// Finds the checkout of `folder`, and reads what the task has done so far. It writes nothing.
    /// `None` outside a repository.
    pub async fn open(
        connection: &HostConnection,
        checkout_id: &CheckoutId,
        record_id: &RecordId,
        folder: &LaunchFolder,
    ) -> Result<Option<Self>, Fault> {
        // The shell outlives the turn's processes, to hold the lock until the changes are measured.
        let task = OpenTask::open_in(&connection.outside_turn(), checkout_id, folder).await?;
        let is_in_repository =
            matches!(task.location, FolderKind::Found(_) | FolderKind::Refused(_));
        Ok(is_in_repository.then(|| Self::new(task, record_id)))
    }

    /// Reopens the watch of a turn whose shell was lost.
    pub async fn resume(address: TaskAddress<'_>, record_id: &RecordId) -> Result<Self, Fault> {
        let connection = address.connection.outside_turn();
        let mut task = OpenTask::open(TaskAddress { connection: &connection, ..address }).await?;
        task.checkout()?;
        let work_at_start = task.stored.record.start.is_some() && !task.is_worktree();
        let work_at_start = work_at_start.then(|| task.stored.record.work.clone());
        task.try_lock(LockWriter::Turn(record_id)).await?;
        Ok(Self { work_at_start, ..Self::new(task, record_id) })
    }

    fn new(task: OpenTask, record_id: &RecordId) -> Self {
        let record_id = record_id.to_owned();
        Self { task, record_id, work_at_start: None, has_changed: None, is_starting: false }
    }

    pub fn worktree(&self) -> Option<&str> {
        self.task.stored.worktree.as_deref()
    }

    /// git's reason, if it will not open the checkout.
    pub fn git_refusal(&self) -> Option<Fault> {
        self.task.checkout().err()
    }

    pub fn is_disconnected(&self) -> bool {
        self.task.shell.is_ended()
    }

    /// Whether this turn has changed anything. `None` if that is not known.
    pub fn has_changed(&self) -> Option<bool> {
        self.has_changed
    }

    /// The value for "changes unknown", which a result has while the turn may still write.
    pub fn unknown_changes(&self) -> TaskChanges {
        TaskChanges::unmeasured(self.base_commit())
    }

    /// For a turn that cannot write: the changes that the task's last turn reported.
    pub async fn changes_for_read_only_turn(&mut self) -> Result<TaskChanges, Fault> {
        if self.task.is_worktree() {
            // The lock tells `job prune` that the worktree is in use; the snapshot shows later edits.
            self.lock().await?;
            if !self.task.stored.has_begun {
                self.start().await?;
                return Ok(self.no_changes());
            }
        }
        let stored = &self.task.stored;
        match &stored.record.summary {
            _ if stored.record.unwatched_reason.is_some() => Ok(self.unknown_changes()),
            _ if !stored.has_begun => Ok(self.no_changes()),
            Some(summary) => Ok(summary.clone()),
            None => match self.measure_unsaved().await {
                Ok((changes, _)) => Ok(changes),
                Err(_) => Ok(self.unknown_changes()),
            },
        }
    }

    /// Takes the checkout's lock if it is free, and says whether this turn has it.
    pub async fn try_lock(&mut self) -> Result<bool, Fault> {
        let holder = self.task.try_lock(LockWriter::Turn(&self.record_id)).await;
        Ok(holder.map_err(with_context("cannot lock the checkout"))?.is_none())
    }

    /// Waits until no other turn writes to the checkout, and keeps them out from then on.
    pub async fn lock(&mut self) -> Result<(), Fault> {
        while !self.try_lock().await? {
            lock::pause().await;
        }
        Ok(())
    }

    /// Takes the lock and the snapshot. Edits from now on count as the task's.
    pub async fn start(&mut self) -> Result<(), Fault> {
        self.lock().await?;
        let top = self.task.checkout()?.top.clone();
        self.is_starting = true;
        let work = self.take_snapshot(top).await;
        self.is_starting = false;
        self.work_at_start =
            Some(work.map_err(with_context("cannot take a snapshot of the checkout"))?);
        Ok(())
    }

    /// Records on the host that a turn is about to write without a snapshot.
    pub async fn record_missing_snapshot(&mut self, reason: &Fault) -> Result<(), Fault> {
        let top = self.task.checkout().ok().map(|checkout| checkout.top.clone());
        let OpenTask { shell, stored, .. } = &mut self.task;
        stored.record.top = stored.record.top.take().or(top);
        stored.record.unwatched_reason = Some(reason.message.clone());
        stored.record.start = None;
        stored.save(shell).await.map_err(|fault| match fault.code {
            FaultCode::GitFailed => Fault { code: FaultCode::StateUnwritable, ..reason.clone() },
            _ => fault,
        })
    }

    /// Records the task's changes. Edits from now until [`Self::finish`] do not count as the task's.
    pub async fn pause(&mut self) -> Result<TaskChanges, Fault> {
        let OpenTask { shell, stored, .. } = &mut self.task;
        if stored.record.start.is_some() || stored.record.summary.is_none() {
            end_snapshot(shell, stored).await.map_err(with_context(CANNOT_MEASURE))?;
        }
        let work = stored.record.work.clone();
        self.compare(&work);
        let record = &self.task.stored.record;
        record.require_complete()?;
        Ok(record.summary.clone().unwrap_or_default())
    }

    /// Records and returns the task's changes at the end of the turn.
    pub async fn finish(&mut self) -> Result<TaskChanges, Fault> {
        self.task.stored.record.require_complete()?;
        if !self.try_lock().await? {
            return Ok(self.measure_unsaved().await?.0);
        }
        if !self.task.is_worktree() {
            return self.pause().await;
        }
        let mut stored = self.task.stored.clone();
        if let (None, Some(summary)) = (&stored.record.start, stored.record.summary.clone()) {
            // Resume after `pause`, since edits to a worktree between turns count as the task's.
            let restarted = async {
                snapshot::start(&self.task.shell, &mut stored).await?;
                stored.save(&self.task.shell).await
            };
            let consequence = "edits to the worktree are not seen until its next turn";
            restarted.await.map_err(with_context(consequence))?;
            return Ok(summary);
        }
        let (changes, work) = self.measure_unsaved().await?;
        self.compare(&work);
        let OpenTask { shell, stored, .. } = &mut self.task;
        stored.record.summary = Some(changes.clone());
        stored.record.work.ignored.made = work.ignored.made;
        if let Err(fault) = stored.save(shell).await {
            tracing::warn!(%fault, "the changes are measured again when they are next wanted");
        }
        Ok(changes)
    }

    /// Frees the checkout. If the turn's changes are not recorded yet, the next writer does that.
    pub fn close(mut self) -> impl Future<Output = ()> {
        let has_start = self.is_starting || self.task.stored.record.start.is_some();
        if has_start && !self.task.is_worktree() {
            self.task.abandon_lock();
        }
        self.task.close()
    }

    /// Saves a snapshot unless the worktree has one, and returns the task's work so far.
    async fn take_snapshot(&mut self, top: String) -> Result<TaskWork, Fault> {
        let shell = &self.task.shell;
        let mut stored = self.task.stored.clone();
        if stored.record.top.as_ref().is_some_and(|earlier| *earlier != top) {
            stored.record.start = None;
        }
        stored.record.top = Some(top);
        let is_worktree = stored.worktree.is_some();
        let mut work = stored.record.work.clone();
        if stored.record.start.is_some() || stored.legacy.is_some() {
            match is_worktree {
                true => work = snapshot::measure(shell, &mut stored).await?,
                false => end_snapshot(shell, &mut stored).await?,
            }
        }
        if stored.record.start.is_some() {
            // Ignored files that have appeared in a worktree between two turns are the user's.
            let known = &mut stored.record.work;
            known.protected.extend(work.ignored.made.difference(&known.ignored.made).cloned());
        } else {
            snapshot::start(shell, &mut stored).await?;
            let record = &mut stored.record;
            // Drop the changes that the user has undone. Not after `job commit`, though: switching to
            // another branch does not reject the commit.
            if !is_worktree && stored.commits.is_empty() {
                let tree = record.start.as_ref().map(|start| &start.tree);
                let paths = record.work.changes.keys().cloned().collect();
                let current = shell.versions_in(tree, &paths).await?;
                record.work.changes =
                    merge::keep_present(shell, &record.work.changes, &current).await?;
            }
            work = record.work.clone();
        }
        stored.record.summary = None;
        stored.save(shell).await?;
        self.task.stored = stored;
        Ok(work)
    }

    async fn measure_unsaved(&mut self) -> Result<(TaskChanges, TaskWork), Fault> {
        let work = self.task.complete_work().await.map_err(with_context(CANNOT_MEASURE))?;
        let changes = summary::summarize(&self.task.shell, &self.task.stored.record, &work).await;
        Ok((changes.map_err(with_context(CANNOT_MEASURE))?, work))
    }

    fn compare(&mut self, work: &TaskWork) {
        let Some(before) = &self.work_at_start else { return };
        let differs = before.changes != work.changes || before.left_out() != work.left_out();
        // If any path is left out, equal work proves nothing: a second write to it does not show.
        self.has_changed = (differs || work.left_out().is_empty()).then_some(differs);
    }

    fn no_changes(&self) -> TaskChanges {
        TaskChanges { base_commit: self.base_commit(), ..TaskChanges::default() }
    }

    fn base_commit(&self) -> Option<String> {
        let stored = &self.task.stored;
        let head = || self.task.checkout().ok()?.head.clone();
        let base = if stored.has_begun { stored.record.base_commit.clone() } else { head() };
        base.map(|commit| commit.to_string())
    }
}
