//! The steps of a turn that concern its folder: the worktree, and the snapshots around the prompt.
//! Each step writes what it has learned into the turn's result.

use super::checkout::{self, Checkout, Since};
use crate::protocol::{Code, Fault, TurnResult, TurnSpec};
use crate::session::{Folder, Site};

/// Whether a turn can change its checkout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Access {
    ReadOnly,
    Write,
}

pub(super) struct TurnWorkspace<'a> {
    spec: &'a TurnSpec,
    /// `None` outside a repository, and before [`Self::begin`].
    checkout: Option<Checkout>,
}

impl<'a> TurnWorkspace<'a> {
    pub fn new(spec: &'a TurnSpec) -> Self {
        Self { spec, checkout: None }
    }

    /// The workspace of a turn that was lost before its changes were taken.
    pub fn resume(spec: &'a TurnSpec, known: &TurnResult) -> Self {
        Self { spec, checkout: Checkout::resume(&spec.workspace.checkout_id, known) }
    }

    /// Makes the worktree if one is wanted, and gives the folder in which the turn works.
    pub async fn prepare(&mut self, site: &Site, result: &mut TurnResult) -> Result<Folder, Fault> {
        let workspace = &self.spec.workspace;
        let folder = match Folder::from_workspace(workspace.cwd.as_deref()) {
            Folder::Path(path) if self.spec.limits.confined => Folder::Within(path),
            folder => folder,
        };
        let Some(worktree) = &workspace.worktree else { return Ok(folder) };
        let added = checkout::add_worktree(site, &workspace.checkout_id, &folder, worktree).await?;
        let Some(path) = added else { return Ok(folder) };
        result.worktree = Some(path.top);
        Ok(Folder::Path(path.folder))
    }

    /// Starts to watch the checkout, after `--setup` and before the prompt. It can run while Codex
    /// starts, so it leaves the result to [`Self::record_beginning`].
    ///
    /// After [`Access::ReadOnly`] it is called again with [`Access::Write`] if the host's sandbox
    /// turns out to be writable, or before the first approval is granted.
    pub async fn begin(
        &mut self,
        site: &Site,
        folder: Folder,
        _access: Access,
    ) -> Result<(), Fault> {
        if self.checkout.is_none() {
            self.checkout = Checkout::begin(site, &self.spec.workspace.checkout_id, folder).await?;
        }
        Ok(())
    }

    /// Notes the checkout in the result, and refuses a turn that could never pass.
    pub fn record_beginning(&self, result: &mut TurnResult) -> Result<(), Fault> {
        let checkout = self.checkout.as_ref();
        let require_changes = self.spec.checks.require_changes;
        result.changes = checkout.map(Checkout::unseen);
        result.worktree = checkout.and_then(Checkout::worktree).or(result.worktree.take());
        match checkout.map(Checkout::trouble) {
            Some(Some(fault)) if require_changes || result.worktree.is_some() => Err(fault),
            None if require_changes => Err(Fault::new(
                Code::NotARepository,
                "--require-changes needs a git repository, and the folder is not in one",
            )),
            _ => Ok(()),
        }
    }

    /// Takes the agent's changes, so that what `--verify` writes is not counted among them.
    pub async fn before_verify(
        &mut self,
        site: &Site,
        result: &mut TurnResult,
    ) -> Result<(), Fault> {
        self.take_changes(site, Since::Pause, result).await
    }

    /// Takes the task's changes once none of the turn's processes can write any more. It is called
    /// however the turn ended, and a fault of its own becomes a warning in the result.
    pub async fn finish(&mut self, site: &Site, result: &mut TurnResult) -> Result<(), Fault> {
        self.take_changes(site, Since::End, result).await
    }

    /// Whether this turn changed any file. `None` if that is not known.
    pub fn has_changed(&self) -> Option<bool> {
        self.checkout.as_ref()?.is_changed
    }

    /// Fails unless the task has changes, for `--require-changes`.
    pub fn require_changes(&self, result: &TurnResult) -> Result<(), Fault> {
        match &result.changes {
            Some(changes) if changes.is_unseen() => {
                let message = "--require-changes: cannot tell what the turn changed";
                Err(Fault::new(Code::GitFailed, message).hint("`codex-fleet job diff` looks again"))
            }
            Some(changes) if !changes.files.is_empty() => Ok(()),
            _ => Err(Fault::new(Code::NoChanges, "the turn changed no file")),
        }
    }

    /// The fault with which the turn ends, with whatever the workspace can add about its cause.
    pub fn explain(&self, fault: Fault) -> Fault {
        fault
    }

    async fn take_changes(
        &mut self,
        site: &Site,
        since: Since,
        result: &mut TurnResult,
    ) -> Result<(), Fault> {
        if let Some(checkout) = &mut self.checkout {
            result.changes = Some(checkout.changes(site, since).await?);
        }
        Ok(())
    }
}
