//! Finds, starts and reaches helpers. There is one for each state folder and each build of this
//! program, at a socket in a folder that only this account can enter.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use tokio::net::UnixStream;
use tokio::process::Command;

use super::wire::{self, FrameReader, FrameWriter, HelperRequest};
use crate::clock;
use crate::protocol::{Fault, FaultCode, digest};
use crate::transport::ssh::SshTarget;
use crate::transport::ssh::file_cache::FileStamp;

/// A helper that takes longer over a request that needs no host counts as frozen.
pub const ANSWER_LIMIT: Duration = Duration::from_secs(3);
/// A socket's path may have 103 bytes on macOS, and its name takes 18 of them.
const LONGEST_FOLDER: usize = 85;
const RETRY_PAUSE: Duration = Duration::from_millis(5);

#[derive(Clone)]
pub struct HelperSettings {
    /// This program, whose `helper` command serves the socket on its stdin.
    pub program: PathBuf,
    /// Where the sockets go, unless this path is too long for them.
    pub folder: PathBuf,
    /// A variable of ours that the helper must not inherit.
    pub withheld_variable: &'static str,
}

pub struct HelperSocket {
    settings: HelperSettings,
    path: PathBuf,
}

impl HelperSettings {
    /// The folder of the sockets, and how the names of ours begin there.
    fn location(&self) -> (PathBuf, String) {
        let prefix = format!("{}-", &digest(&[&self.folder.to_string_lossy()])[..8]);
        if self.folder.as_os_str().len() <= LONGEST_FOLDER {
            return (self.folder.clone(), prefix);
        }
        (format!("/tmp/codex-fleet-{}", rustix::process::getuid().as_raw()).into(), prefix)
    }
}

impl HelperSocket {
    pub fn locate(settings: &HelperSettings) -> io::Result<Self> {
        let (folder, prefix) = settings.location();
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        require_private(&folder)?;
        let program = settings.program.metadata()?;
        let build = (program.ino(), program.size(), program.mtime(), program.mtime_nsec());
        // Machines and containers can share a home, and each sees other files and another network.
        let namespaces =
            ["net", "mnt"].map(|kind| fs::read_link(format!("/proc/self/ns/{kind}")).ok());
        let machine = rustix::system::uname();
        let identity = format!("{build:?} {namespaces:?} {:?}", machine.nodename());
        let path = folder.join(prefix + &digest(&[&identity])[..8]);
        Ok(Self { settings: settings.clone(), path })
    }

    pub async fn request(&self, request: &HelperRequest) -> io::Result<(FrameReader, FrameWriter)> {
        send_request(&self.path, request).await
    }

    /// Identifies the socket that is there now, for [`Self::replace`].
    pub fn stamp(&self) -> Option<FileStamp> {
        FileStamp::of(&self.path).ok()
    }

    /// Starts a helper in place of the one whose socket had this stamp, unless another command has.
    /// The socket is made here, so it takes connections before the helper has started.
    pub async fn replace(&self, silent: Option<FileStamp>) -> io::Result<()> {
        let lock = File::open(self.path.with_file_name(""))?;
        let locking = async {
            while matches!(lock.try_lock(), Err(fs::TryLockError::WouldBlock)) {
                tokio::time::sleep(RETRY_PAUSE).await;
            }
        };
        // Without the lock, the worst outcome is a second helper, which ends on finding its socket gone.
        let _ = clock::timeout(ANSWER_LIMIT, locking).await;
        if self.stamp().is_some_and(|current| Some(current) != silent) {
            return Ok(());
        }
        let _ = fs::remove_file(&self.path);
        let listener = OwnedFd::from(UnixListener::bind(&self.path)?);
        let mut command = Command::new(&self.settings.program);
        command.arg("helper").current_dir("/").env_remove(self.settings.withheld_variable);
        command.stdin(listener).stdout(Stdio::null()).stderr(Stdio::null());
        tracing::debug!(socket = %self.path.display(), "starting the helper");
        command.spawn().map(drop)
    }
}

/// Has every helper close its logins on `targets`, or all of them. Returns the target of each. A login
/// that a command is using closes when that command is done with it. Each waiting shell first runs
/// `last_script`.
pub async fn disconnect(
    settings: &HelperSettings,
    targets: Option<Vec<SshTarget>>,
    last_script: String,
) -> Result<Vec<SshTarget>, Fault> {
    let (folder, prefix) = settings.location();
    let entries = require_private(&folder).and_then(|()| folder.read_dir());
    let entries = entries.into_iter().flatten().flatten();
    let request = HelperRequest::Disconnect { targets, last_script };
    let mut closed = Vec::new();
    let mut has_silent_helper = false;
    for entry in entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(&prefix)) {
        let ask = async {
            let (mut replies, _writer) = send_request(&entry.path(), &request).await.ok()?;
            replies.message::<Vec<SshTarget>>().await
        };
        match clock::timeout(2 * ANSWER_LIMIT, ask).await {
            Ok(targets) => closed.extend(targets.into_iter().flatten()),
            Err(_) => {
                has_silent_helper = true;
                let _ = fs::remove_file(entry.path());
            }
        }
    }
    if has_silent_helper {
        let message = "a helper does not answer, so its connections may be open; no new command will use them";
        let hint = "if `ps` shows a stopped `codex-fleet helper`, continue it or kill it";
        return Err(Fault::new(FaultCode::StopUnconfirmed, message).hint(hint));
    }
    Ok(closed)
}

async fn send_request(
    path: &Path,
    request: &HelperRequest,
) -> io::Result<(FrameReader, FrameWriter)> {
    let socket = loop {
        match UnixStream::connect(path).await {
            // The helper's queue of new connections is full.
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                tokio::time::sleep(RETRY_PAUSE).await;
            }
            connected => break connected?,
        }
    };
    let (reader, writer) = wire::split(socket);
    writer.message(request).await?;
    Ok((reader, writer))
}

/// Whoever can enter the folder could use our logins, or pose as the helper and be sent our passwords.
fn require_private(folder: &Path) -> io::Result<()> {
    let found = folder.symlink_metadata()?;
    let is_ours = found.is_dir() && found.uid() == rustix::process::geteuid().as_raw();
    if is_ours && found.mode() & 0o077 == 0 {
        return Ok(());
    }
    Err(io::Error::other(format!("{} is not private", folder.display())))
}
