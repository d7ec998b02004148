//! The folder in which codex-toys 0.139 keeps a workspace's delegations.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use crate::protocol::Fault;

/// The path of a file in the folder. A checkout can hold links and we are not sandboxed, so none
/// below `.codex` is accepted.
pub(super) fn path(workspace: &Path, name: &str) -> Result<PathBuf, Fault> {
    let path = workspace.join(".codex/workspace/local").join(name);
    match path.ancestors().take(3).find(|it| it.is_symlink()) {
        Some(link) => Err(Fault::storage(link, "it is a link, and is not followed")),
        None => Ok(path),
    }
}

/// Makes the folder if it is missing, and hides all of it from git.
pub(super) fn make(workspace: &Path) -> Result<(), Fault> {
    let ignore = path(workspace, ".gitignore")?;
    let made = fs::create_dir_all(ignore.parent().expect("it lies in the folder"))
        .and_then(|()| File::create_new(&ignore))
        .and_then(|mut file| {
            file.write_all(b"*\n").inspect_err(|_| drop(fs::remove_file(&ignore)))
        });
    match made {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => {
            Err(Fault::storage(&ignore, error))
        }
        _ => Ok(()),
    }
}
