//! Tells whether stored state was made by this machine, whatever its hostname is now.
//!
//! Machines that share a home over a network may not see each other's locks, so each must know its
//! own records. A hostname cannot say that alone: a laptop's changes with its network, and a
//! container gets a new one when it is recreated.

use std::path::Path;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use crate::protocol::digest;

/// What a machine stores about itself, beside its hostname.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MachineIdentity {
    /// A digest of `/etc/machine-id`, which macOS and most containers lack.
    id: Option<String>,
    /// Whether the state was on a disk of the machine's own, and not on a network file system.
    on_local_disk: bool,
}

/// The hostname as it was when this process first asked.
pub fn hostname() -> &'static str {
    static HOSTNAME: LazyLock<String> =
        LazyLock::new(|| rustix::system::uname().nodename().to_string_lossy().into_owned());
    &HOSTNAME
}

impl MachineIdentity {
    /// The identity of this machine, for state that is stored in `folder`. The folder need not exist yet.
    pub fn current(folder: &Path) -> Self {
        static ID: LazyLock<Option<String>> = LazyLock::new(|| {
            let id = std::fs::read_to_string("/etc/machine-id").ok()?;
            // An image that has never booted has an empty file, or the word `uninitialized`.
            (id.trim().len() == 32).then(|| digest(&["machine", id.trim()]))
        });
        let on_local_disk = folder.ancestors().find_map(is_on_local_disk).unwrap_or(false);
        Self { id: ID.clone(), on_local_disk }
    }

    /// Whether this machine is the one that stored `stored` under another hostname. Release 0.1.0
    /// stored no identity.
    pub fn is_renamed_from(&self, stored: Option<&Self>) -> bool {
        match stored {
            // Only one kernel at a time mounts a local disk, and it sees every lock there.
            Some(stored) => {
                (self.on_local_disk && stored.on_local_disk)
                    || (self.id.is_some() && self.id == stored.id)
            }
            None => self.on_local_disk && !is_nfs_server(),
        }
    }
}

/// On an NFS server, state on the local disk may have been written by its clients.
fn is_nfs_server() -> bool {
    ["/var/lib/nfs/etab", "/var/db/mountdtab"]
        .iter()
        .any(|exports| std::fs::metadata(exports).is_ok_and(|metadata| metadata.len() > 0))
}

/// `None` if there is no such path. A kind of file system that we do not know is not local.
#[cfg(target_os = "linux")]
fn is_on_local_disk(path: &Path) -> Option<bool> {
    const EXT4: u32 = 0xef53;
    const XFS: u32 = 0x5846_5342;
    const BTRFS: u32 = 0x9123_683e;
    const ZFS: u32 = 0x2fc1_2fc1;
    const F2FS: u32 = 0xf2f5_2010;
    const BCACHEFS: u32 = 0xca45_1a4e;
    const OVERLAY: u32 = 0x794c_7630;
    const TMPFS: u32 = 0x0102_1994;
    let kind = rustix::fs::statfs(path).ok()?.f_type as u32;
    Some([EXT4, XFS, BTRFS, ZFS, F2FS, BCACHEFS, OVERLAY, TMPFS].contains(&kind))
}

#[cfg(not(target_os = "linux"))]
fn is_on_local_disk(path: &Path) -> Option<bool> {
    const MNT_LOCAL: u64 = 0x1000;
    Some(u64::from(rustix::fs::statfs(path).ok()?.f_flags) & MNT_LOCAL != 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_renamed_machine_is_told_from_another_that_shares_its_home() {
        let machine = |id: Option<&str>, on_local_disk| MachineIdentity {
            id: id.map(str::to_owned),
            on_local_disk,
        };
        for (case, now, stored, is_same) in [
            ("a recreated container", machine(None, true), machine(None, true), true),
            ("a disk on a new VM", machine(Some("b"), true), machine(Some("a"), true), true),
            ("renamed, on NFS", machine(Some("a"), false), machine(Some("a"), false), true),
            ("two NFS clients", machine(Some("b"), false), machine(Some("a"), false), false),
            ("two pods on NFS", machine(None, false), machine(None, false), false),
            ("the NFS server", machine(Some("b"), true), machine(Some("a"), false), false),
            ("its client", machine(Some("a"), false), machine(Some("b"), true), false),
        ] {
            assert_eq!(now.is_renamed_from(Some(&stored)), is_same, "{case}");
        }
        assert!(!machine(Some("a"), false).is_renamed_from(None));
    }
}
