//! Everything that is done with a task's git checkout on a host: making its worktree, measuring its
//! changes, and diffing, applying, committing or pruning them. Each function receives a connection
//! and the task's checkout id, and returns a typed result or a `Fault`.
//!
//! A *shared checkout* is the user's own, as opposed to a task's worktree. *Others* means the user
//! and every other task.
//!
//! The scripts in `sh` gather facts and carry out steps, so a host needs only `sh` and git. The
//! modules here decide. Together they keep six rules:
//!
//! 1. "We could not look" is never reported as "nothing changed".
//! 2. `job diff`, `apply`, `commit` and `push` give the same change. It holds all that the task did, and
//!    nothing that the user had ignored or that others did. What it cannot hold is named.
//! 3. A write to a user's checkout happens whole or not at all, and the message says which.
//! 4. We delete only what is provably elsewhere, and the host decides that, not one journal.
//! 5. A checkout has one writer at a time, across jobs, aliases and controllers.
//! 6. A turn that cannot write takes no snapshot. No snapshot's cost grows with untracked data.

mod apply;
mod budget;
mod change;
mod checkout;
mod commit;
mod diff;
mod diff_call;
mod git_shell;
mod history;
mod install;
mod left_out;
mod legacy;
mod local_branch;
mod lock;
mod merge;
mod objects;
mod pack;
mod package;
mod parse;
mod path;
mod prune;
mod push;
mod record;
mod remote;
mod snapshot;
mod source;
mod stored_task;
mod summary;
mod task;
mod url_check;
mod watch;
mod worktree;

pub use self::apply::{ChangeOrigin, apply, forget_applied};
use self::checkout::FolderKind;
pub use self::commit::{BranchSwitch, CommitOutcome, CommitSpec, GitIdentity, commit};
pub use self::diff::{PatchForm, diff};
pub use self::diff_call::{DiffRequest, diff_for_display};
use self::git_shell::GitShell;
pub use self::local_branch::{AddedCommits, LocalBranch, ReceivedChanges};
pub use self::pack::too_large;
pub use self::package::ChangePackage;
pub use self::prune::{PruneMode, PruneRequest};
pub use self::push::{PushSpec, push};
pub use self::remote::BaseChoice;
pub use self::source::*;
pub use self::summary::TaskDiff;
pub use self::task::TaskAddress;
pub use self::url_check::RemoteOrigin;
pub use self::watch::CheckoutWatch;
pub use self::worktree::{NewWorktree, add_worktree, list_missing_ignored};
use crate::protocol::{Fault, STATE_PATH};
use crate::session::{HostConnection, LaunchFolder, minify_shell};

/// Describes the workspace's repository for preflight. It fails with git's reason if git refuses the
/// repository.
pub async fn describe_repository(connection: &HostConnection) -> Result<String, Fault> {
    let shell = GitShell::start(connection, &LaunchFolder::Workspace).await?;
    let location = checkout::enter(&shell, ".").await?;
    if matches!(location, FolderKind::NoRepository) {
        return Ok("the workspace is not in a repository, so changes are not tracked".to_owned());
    }
    let checkout = location.require(shell.cwd())?;
    Ok(match &checkout.head {
        Some(head) => format!("{}, at {:.10}", checkout.top, head.to_string()),
        None => format!("{}, with no commit yet", checkout.top),
    })
}

/// Shell text that sets `worktrees` to the folder that holds the worktrees of this workspace.
pub fn worktrees_folder() -> String {
    format!(
        "worktrees=$(printf %s \"$CODEX_FLEET_WORKSPACE\" | cksum)\n\
         worktrees=\"$HOME/{STATE_PATH}/worktrees/${{worktrees%% *}}\"\n"
    )
}

/// Shell text that defines `enter`, which finds the checkout, and a `git` that runs no hook.
pub fn git_functions() -> String {
    minify_shell(include_str!("sh/git.sh"))
}
