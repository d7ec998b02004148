//! A path to the forwarded SSH agent that lasts as long as a turn.
//!
//! sshd's socket ends with its connection, and a runner outlives that. So a turn is given a symbolic
//! link, and each toybox through which the turn is followed points it at its own connection's socket.

use std::fs::DirBuilder;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::AccountHome;
use crate::protocol::RecordId;

pub struct AgentLink {
    path: PathBuf,
}

impl AgentLink {
    /// The link is in `/tmp`: the home may be shared by machines, or too long a path for a socket.
    pub fn of_turn(home: &AccountHome, id: &RecordId) -> Self {
        let digest = Sha256::new().chain_update(home.0.as_os_str().as_bytes()).chain_update([0]);
        let name = data_encoding::HEXLOWER.encode(&digest.chain_update(&**id).finalize()[..12]);
        let uid = rustix::process::getuid().as_raw();
        Self { path: format!("/tmp/codex-fleet-{uid}/agent-{name}").into() }
    }

    /// Creates the link and returns its path, or `None` if the turn must use `socket` directly.
    pub fn create(&self, socket: &Path) -> Option<String> {
        let _ = DirBuilder::new().mode(0o700).create(self.folder());
        self.point_at(socket)
            .inspect_err(|error| tracing::warn!(%error, "cannot link to the forwarded agent"))
            .ok()?;
        self.path()
    }

    pub fn path(&self) -> Option<String> {
        self.path.to_str().map(str::to_owned)
    }

    /// Points the link, if the turn has one, at this connection's agent. A client that follows the
    /// turn always takes over, since the old socket's connection may have frozen. A client that
    /// only reads the status will soon disconnect, so it replaces only a socket that is gone.
    pub fn offer(&self, socket: &Path, is_following: bool) {
        let Ok(current) = self.path.read_link() else { return };
        if current != socket && (is_following || !current.exists()) {
            tracing::debug!(socket = %socket.display(), "giving the turn this connection's agent");
            let _ = self.point_at(socket);
        }
    }

    pub fn remove(&self) {
        if self.check_folder().is_ok() {
            let _ = std::fs::remove_file(&self.path);
        }
    }

    /// Replaces the link in one step, so that the turn never finds it missing.
    fn point_at(&self, socket: &Path) -> io::Result<()> {
        self.check_folder()?;
        let link = tempfile::Builder::new().make_in(self.folder(), |path| symlink(socket, path))?;
        link.persist(&self.path).map(drop).map_err(|error| error.error)
    }

    fn folder(&self) -> &Path {
        self.path.parent().expect("the link is in a folder")
    }

    /// Another account could have created the folder first, to point the turn at its own agent.
    fn check_folder(&self) -> io::Result<()> {
        let folder = self.folder().symlink_metadata()?;
        let is_ours = folder.is_dir() && folder.uid() == rustix::process::getuid().as_raw();
        if is_ours && folder.mode() & 0o077 == 0 {
            return Ok(());
        }
        Err(io::Error::other(format!("{} is not private", self.folder().display())))
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn only_a_follower_displaces_a_live_agent_and_only_a_private_folder_is_used() {
        let folder = tempfile::tempdir().unwrap();
        let link = AgentLink { path: folder.path().join("links/agent") };
        let [first, second] = ["first", "second"].map(|name| folder.path().join(name));
        std::fs::write(&first, "").unwrap();
        link.offer(&first, true);
        assert!(link.path.read_link().is_err(), "the turn was started with no agent");

        link.create(&first).unwrap();
        for (socket, is_following, leads_to) in
            [(&second, false, &first), (&second, true, &second), (&first, false, &first)]
        {
            link.offer(socket, is_following);
            assert_eq!(link.path.read_link().unwrap(), *leads_to);
        }

        std::fs::set_permissions(link.folder(), PermissionsExt::from_mode(0o777)).unwrap();
        assert_eq!(link.create(&second), None);
    }
}
