//! Opens a task on its host for one turn or one command. It receives a [`TaskAddress`], and returns
//! an [`OpenTask`] with the task's record, its checkout and access to the checkout's lock.

use bytes::Bytes;

use super::checkout::{self, FolderKind, GitCheckout};
use super::git_shell::{GitShell, GitStep};
use super::lock::{self, LockClaim, LockOutcome, LockWriter};
use super::record::TaskWork;
use super::stored_task::{StoredTask, task_name};
use super::{snapshot, summary};
use crate::protocol::{CheckoutId, Fault, FaultCode, hint};
use crate::session::{HostConnection, LaunchFolder};

/// Where to find a task whose turn has run.
#[derive(Clone, Copy)]
pub struct TaskAddress<'a> {
    pub connection: &'a HostConnection,
    pub checkout_id: &'a CheckoutId,
    /// The task's working folder, for a host that has not recorded the task's checkout.
    pub folder: Option<&'a str>,
}

pub(super) struct OpenTask {
    pub shell: GitShell,
    pub stored: StoredTask,
    pub location: FolderKind,
    name: String,
    /// The folder that `location` describes.
    folder: String,
    is_locked: bool,
}

impl OpenTask {
    pub async fn open(address: TaskAddress<'_>) -> Result<Self, Fault> {
        let shell = GitShell::start(address.connection, &LaunchFolder::Any).await?;
        let name = task_name(address.checkout_id);
        shell.use_task(&name);
        // The working folder is nearly always in the recorded checkout: ask for both at once.
        let guess = checkout::enter(&shell, address.folder.unwrap_or_default());
        let (guess, stored) = tokio::try_join!(guess, StoredTask::read(&shell))?;
        let folder = stored.top().or(address.folder).unwrap_or_default().to_owned();
        let location = match (guess, stored.top()) {
            (guess, None) => guess,
            (FolderKind::Found(found), Some(top)) if found.top == top => FolderKind::Found(found),
            (_, Some(top)) => match checkout::enter(&shell, top).await? {
                // The task's repository is gone, and git has found one in a parent folder.
                FolderKind::Found(found) if found.top != top => FolderKind::NoRepository,
                location => location,
            },
        };
        Ok(Self { shell, stored, location, name, folder, is_locked: false })
    }

    /// Opens the task in the checkout of `folder`, which need not be the one on record.
    pub async fn open_in(
        connection: &HostConnection,
        checkout_id: &CheckoutId,
        folder: &LaunchFolder,
    ) -> Result<Self, Fault> {
        let shell = GitShell::start(connection, folder).await?;
        let name = task_name(checkout_id);
        shell.use_task(&name);
        let (mut location, stored) =
            tokio::try_join!(checkout::enter(&shell, "."), StoredTask::read(&shell))?;
        // A repository that the agent has made inside the task's checkout is not the task's checkout.
        if let (FolderKind::Found(found), Some(top)) = (&location, stored.top())
            && found.top.starts_with(&format!("{top}/"))
        {
            location = checkout::enter(&shell, top).await?;
        }
        let folder = shell.cwd().to_owned();
        Ok(Self { shell, stored, location, name, folder, is_locked: false })
    }

    pub fn checkout(&self) -> Result<&GitCheckout, Fault> {
        self.location.require(&self.folder)
    }

    pub fn is_worktree(&self) -> bool {
        self.stored.worktree.is_some()
    }

    /// All that the task has done by now. It fails if any of that is not known.
    pub async fn complete_work(&mut self) -> Result<TaskWork, Fault> {
        self.checkout()?;
        if !self.stored.has_begun {
            let message = "the host has no record of the task's changes";
            return Err(Fault::new(FaultCode::NotFound, message));
        }
        let work = snapshot::measure(&self.shell, &mut self.stored).await?;
        self.stored.record.require_complete()?;
        Ok(work)
    }

    /// Takes the checkout's lock and reads the record again, or returns the claim of the turn that
    /// holds the lock.
    pub async fn try_lock(&mut self, writer: LockWriter<'_>) -> Result<Option<LockClaim>, Fault> {
        if self.is_locked {
            return Ok(None);
        }
        let locked = lock_checkout(&self.shell, &self.location, &self.name, writer);
        let (outcome, stored) = tokio::join!(biased; locked, StoredTask::read(&self.shell));
        let is_read_current = match outcome? {
            LockOutcome::HeldByTurn(holder) => return Ok(Some(holder)),
            LockOutcome::Held { abandoned, has_waited } => abandoned.is_empty() && !has_waited,
        };
        self.is_locked = true;
        self.stored = if is_read_current { stored? } else { StoredTask::read(&self.shell).await? };
        Ok(None)
    }

    /// Takes the lock for a command, and says whether it did. It fails if the task's own turn runs.
    pub async fn lock_for_command(&mut self) -> Result<bool, Fault> {
        match self.try_lock(LockWriter::Command).await? {
            Some(holder) if holder.task == self.name => {
                let hint = hint!["another machine may have sent it; ", JobList, " finds it"];
                Err(Fault::new(FaultCode::NotStarted, "a turn of the task is running").hint(hint))
            }
            holder => Ok(holder.is_none()),
        }
    }

    /// Releases the lock and ends the shell, whether or not the result is awaited.
    pub fn close(self) -> impl Future<Output = ()> {
        if self.is_locked {
            lock::release(&self.shell);
        }
        self.shell.close()
    }

    /// Runs a last step and closes, in one round trip.
    pub async fn close_after(self, step: GitStep) -> Result<Bytes, Fault> {
        let reply = self.shell.run(step);
        tokio::join!(reply, self.close()).0
    }

    /// Makes [`Self::close`] leave our claim, so that the next writer records this turn's changes.
    pub fn abandon_lock(&mut self) {
        self.is_locked = false;
    }
}

/// Takes the lock unless a turn holds it. If a turn died while it held the lock, its changes are
/// recorded first, so that they include nothing that the next writer does.
pub(super) async fn lock_checkout(
    shell: &GitShell,
    location: &FolderKind,
    task: &str,
    writer: LockWriter<'_>,
) -> Result<LockOutcome, Fault> {
    let outcome = lock::try_lock(shell, task, writer).await?;
    let LockOutcome::Held { abandoned, .. } = &outcome else { return Ok(outcome) };
    for claim in abandoned {
        if claim.is_of_turn {
            tracing::info!(task = claim.task, "a turn has died in this checkout");
            shell.use_task(&claim.task);
            let ended = Box::pin(end_abandoned_turn(shell, location)).await;
            shell.use_task(task);
            ended?;
        }
        claim.remove(shell);
    }
    Ok(outcome)
}

async fn end_abandoned_turn(shell: &GitShell, location: &FolderKind) -> Result<(), Fault> {
    // An unreadable record is reported by that task's own commands, and must not block this writer.
    let Ok(mut stored) = StoredTask::read(shell).await else { return Ok(()) };
    if stored.worktree.is_some() || stored.record.start.is_none() {
        return Ok(());
    }
    let ended = match location.require("the checkout") {
        Ok(checkout) if stored.top() != Some(&checkout.top) => return Ok(()),
        Ok(_) => end_snapshot(shell, &mut stored).await,
        Err(fault) => Err(fault),
    };
    if let Err(fault) = ended {
        stored.record.unwatched_reason = Some(fault.message);
        stored.record.start = None;
        stored.save(shell).await?;
    }
    Ok(())
}

/// Measures the task's work and saves it. Later edits to the checkout do not count as the task's.
pub(super) async fn end_snapshot(shell: &GitShell, stored: &mut StoredTask) -> Result<(), Fault> {
    let mut ended = stored.clone();
    let work = snapshot::measure(shell, &mut ended).await?;
    ended.record.summary = Some(summary::summarize(shell, &ended.record, &work).await?);
    ended.record.work = work;
    if let Some(folder) = ended.record.start.take().and_then(|start| start.folder) {
        shell.remove_at_exit(&folder);
    }
    ended.save(shell).await?;
    *stored = ended;
    Ok(())
}
