//! The two files by which a workspace's spare is found: its claim, whose lock keeps out a second
//! spare, and its socket. Removing them drops the spare.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;

use tokio::net::{UnixListener, UnixStream};

use crate::protocol::runner::SPARES_FOLDER;
use crate::protocol::{LaunchSettings, digest};
use crate::toybox::AccountHome;

pub(super) struct SparePlace {
    folder: PathBuf,
    name: String,
}

impl SparePlace {
    pub fn new(home: &AccountHome, launch: &LaunchSettings) -> Self {
        let workspace = launch.cwd.as_deref().unwrap_or_default();
        Self {
            folder: home.state(SPARES_FOLDER),
            name: digest(&[crate::machine::hostname(), workspace]),
        }
    }

    pub fn claim_path(&self) -> PathBuf {
        self.folder.join(&self.name)
    }

    /// Returns the claim with its lock held. Fails if the workspace has a spare.
    pub fn claim(&self) -> io::Result<File> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        let claim = File::options().create(true).append(true).open(self.claim_path())?;
        claim.try_lock()?;
        claim.set_len(0)?;
        Ok(claim)
    }

    pub fn is_claimed_by(&self, claim: &File) -> bool {
        let files = self.claim_path().metadata().and_then(|named| Ok((named, claim.metadata()?)));
        files.is_ok_and(|(named, held)| (named.dev(), named.ino()) == (held.dev(), held.ino()))
    }

    pub fn listen(&self) -> io::Result<UnixListener> {
        self.remove_socket();
        UnixListener::bind(self.short_socket_path(&File::open(&self.folder)?))
    }

    pub async fn connect(&self) -> io::Result<UnixStream> {
        let folder = File::open(&self.folder)?;
        UnixStream::connect(self.short_socket_path(&folder)).await
    }

    pub fn remove_socket(&self) {
        let _ = fs::remove_file(self.claim_path().with_extension("socket"));
    }

    /// The home's own path may be too long for a socket's address.
    fn short_socket_path(&self, folder: &File) -> String {
        format!("/proc/self/fd/{}/{}.socket", folder.as_raw_fd(), self.name)
    }
}
