//! Finds the folder in which this machine keeps its own state for a workspace's queue.
//!
//! The folder is `queues/HOSTNAME/WORKSPACE`, both as digests, since machines can share a home.
//! After a hostname change, link the new path to the old folder, which a timer may be using.

use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::machine::{MachineIdentity, hostname};
use crate::protocol::{Fault, digest, rpc};
use crate::toybox::AccountHome;

const FILE: &str = "owner.json";

/// The machine and workspace that own a folder. Release 0.1.0 did not write this.
#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct QueueOwner {
    /// The machine's hostname when it first used the queue. The ids of attempts derive from it.
    pub first_hostname: String,
    machine: MachineIdentity,
    workspace: PathBuf,
    /// Containers can share a home, and each have another folder at the workspace's path.
    workspace_inode: Option<(u64, Option<SystemTime>)>,
}

impl QueueOwner {
    pub fn read(folder: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(folder.join(FILE)).ok()?).ok()
    }

    /// Stores that `folder` is this machine's for `workspace`, unless it says so already.
    pub fn record(folder: &Path, workspace: &Path) -> io::Result<()> {
        let stored = Self::read(folder);
        let first_hostname = stored.as_ref().map_or(hostname(), |owner| &owner.first_hostname);
        let current = Self {
            first_hostname: first_hostname.to_owned(),
            machine: MachineIdentity::current(folder),
            workspace: workspace.to_owned(),
            workspace_inode: inode(workspace),
        };
        match stored.as_ref() == Some(&current) {
            true => Ok(()),
            false => crate::atomic::replace(&folder.join(FILE), &rpc::line(&current)),
        }
    }
}

/// This machine's folder for `workspace`. It may not exist yet.
pub(super) fn folder_for(home: &AccountHome, workspace: &str) -> PathBuf {
    let name = digest(&[workspace]);
    let own = under_current_hostname(home).join(&name);
    if let Ok(resolved) = own.canonicalize() {
        return resolved;
    }
    let machines = entries(&home.state("queues")).unwrap_or_default();
    let mut folders = machines.iter().filter_map(|machine| machine.join(&name).canonicalize().ok());
    let Some(earlier) = folders.find(|folder| is_from_earlier_hostname(folder)) else { return own };
    tracing::info!(folder = %earlier.display(), "using the queue state of an earlier hostname");
    // Without the link, the next process searches again.
    let parent = DirBuilder::new().recursive(true).mode(0o700).create(under_current_hostname(home));
    let _ = parent.and_then(|()| symlink(&earlier, &own));
    earlier
}

pub(super) fn all_folders(home: &AccountHome) -> Result<Vec<PathBuf>, Fault> {
    let mut folders = Vec::new();
    for machine in entries(&home.state("queues"))? {
        let is_current = machine == under_current_hostname(home);
        let mut own = entries(&machine)?;
        own.retain(|folder| is_current || is_from_earlier_hostname(folder));
        folders.extend(own.iter().filter_map(|folder| folder.canonicalize().ok()));
    }
    folders.sort();
    folders.dedup();
    Ok(folders)
}

/// The paths in a folder, which need not exist.
pub(super) fn entries(folder: &Path) -> Result<Vec<PathBuf>, Fault> {
    match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        Err(error) => Err(Fault::storage(folder, error)),
        Ok(entries) => Ok(entries.flatten().map(|entry| entry.path()).collect()),
    }
}

fn under_current_hostname(home: &AccountHome) -> PathBuf {
    home.state("queues").join(digest(&[hostname()]))
}

fn is_from_earlier_hostname(folder: &Path) -> bool {
    let owner = QueueOwner::read(folder);
    let has_same_workspace = |owner: &QueueOwner| owner.workspace_inode == inode(&owner.workspace);
    MachineIdentity::current(folder).is_renamed_from(owner.as_ref().map(|owner| &owner.machine))
        && owner.as_ref().is_none_or(has_same_workspace)
}

/// Inode numbers are reused, so the time of creation is added where the file system has one.
fn inode(path: &Path) -> Option<(u64, Option<SystemTime>)> {
    path.metadata().ok().map(|about| (about.ino(), about.created().ok()))
}
