//! What is done with a task's changes after its turn.

use bytes::Bytes;

use super::{UNSAVED, checked, listing, run, script};
use crate::protocol::{Code, Fault, FileChange};
use crate::session::{Folder, OUTPUT_LIMIT, Script, Site};

pub struct Diff {
    pub files: Vec<FileChange>,
    pub size: usize,
    /// `None` if it is over the limit.
    pub patch: Option<Bytes>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Removal {
    UnlessUnsaved,
    Forced,
}

/// Whether a commit leaves the checkout on its branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Branching {
    Switch,
    /// For a checkout that several tasks share, and that can be on only one of their branches.
    Stay,
}

/// The task's changes: in a worktree as they are now, and elsewhere as its last turn left them.
pub async fn diff(site: &Site, place: &str, folder: Folder, limit: usize) -> Result<Diff, Fault> {
    let script = Script::raw_shell(script(place, &["op_diff", &limit.to_string()]));
    let output = site.run(script.in_folder(folder).limit(limit + OUTPUT_LIMIT)).await?;
    let bytes = checked(output, "cannot read the task's changes")?.stdout;
    // No path is empty, but a rename's entry ends in a tab and a NUL, and never in two NULs.
    let end = bytes.windows(2).position(|pair| pair == b"\0\0");
    let garbled = || Fault::new(Code::BadReply, "the host's list of changes is not understood");
    let end = end.ok_or_else(garbled)?;
    let head = String::from_utf8_lossy(&bytes[..end]);
    let mut fields = head.split('\0');
    let size = fields.next().and_then(|size| size.parse().ok()).ok_or_else(garbled)?;
    let patch = (size <= limit).then(|| bytes.slice(end + 2..));
    Ok(Diff { files: listing::counts(&mut fields), size, patch })
}

/// Commits the task's changes and nothing else. `None` if it has none.
pub async fn commit(
    site: &Site,
    place: &str,
    folder: Folder,
    branch: &str,
    message: &str,
    branching: Branching,
) -> Result<Option<String>, Fault> {
    let how = if branching == Branching::Switch { "switch" } else { "stay" };
    let output = run(site, place, &folder, &["op_commit", branch, message, how]).await?;
    let commit = checked(output, "cannot commit")?.text().trim().to_owned();
    Ok(Some(commit).filter(|commit| !commit.is_empty()))
}

/// Removes the task's worktree and snapshots.
pub async fn remove(site: &Site, place: &str, removal: Removal) -> Result<(), Fault> {
    let how = if removal == Removal::Forced { "force" } else { "spare" };
    let output = run(site, place, &Folder::Any, &["op_remove", how]).await?;
    if output.code == UNSAVED {
        let why =
            "a worktree has changes that are on no branch, or files that we do not look into:";
        return output.checked(Code::UnsavedChanges, why).map(drop);
    }
    checked(output, "cannot remove the worktree").map(drop)
}
