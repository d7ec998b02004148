//! The folder in which codex-toys 0.139 keeps a workspace's delegations and its queue.

use std::fs;
use std::path::{Path, PathBuf};

use crate::protocol::Fault;

/// From the workspace.
pub(super) const PATH: &str = ".codex/workspace/local";

/// Makes the folder if it is missing, and hides all of it from git.
pub(super) fn make(workspace: &Path) -> Result<PathBuf, Fault> {
    let folder = workspace.join(PATH);
    let ignore = folder.join(".gitignore");
    if !ignore.exists() {
        fs::create_dir_all(&folder)
            .and_then(|()| fs::write(&ignore, "*\n"))
            .map_err(|error| Fault::storage(&ignore, error))?;
    }
    Ok(folder)
}
