//! Reads a workspace's files, and gives safe access to the folders in which codex-toys 0.139 keeps
//! its queue, its delegations and the runs of its tasks.
//!
//! A sandboxed turn can write to these folders, and the toybox has no sandbox. So no link below
//! `.codex` is followed, and only regular files are read.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, Dir, OFlags, linkat, mkdirat, openat, renameat, unlinkat};
use rustix::io::Errno;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::AccountHome;
use crate::protocol::deferred::{QueueMode, format_time};
use crate::protocol::{Fault, FaultCode};

/// The largest file that is read, in bytes.
pub(super) const FILE_LIMIT: u64 = 32 << 20;

/// `.codex/workspace/MODE`, or a folder below it.
pub(super) struct NoFollowFolder(OwnedFd);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum IfMissing {
    Fail,
    /// Create the folder, and hide it from git.
    Create,
}

impl NoFollowFolder {
    pub fn open(
        workspace: &Path,
        mode: QueueMode,
        below: &[&str],
        missing: IfMissing,
    ) -> io::Result<Self> {
        // Where the workspace is the home, `.codex` is often a link into the user's dotfiles.
        let mut folder =
            Self(File::open(workspace)?.into()).enter(".codex", OFlags::empty(), missing)?;
        for name in ["workspace", &mode.to_string()] {
            folder = folder.enter(name, OFlags::NOFOLLOW, missing)?;
        }
        // The files of the mode `actions` are meant to be committed.
        if missing == IfMissing::Create
            && mode == QueueMode::Local
            && let Ok(mut ignore) = folder.make_file(".gitignore", OFlags::EXCL)
        {
            ignore.write_all(b"*\n").inspect_err(|_| drop(folder.remove(".gitignore")))?;
        }
        below.iter().try_fold(folder, |folder, name| {
            folder.enter(name, OFlags::NOFOLLOW, missing).inspect(Self::make_private)
        })
    }

    /// Closes the folder to other accounts, since it holds prompts and answers. This has no effect
    /// on a folder that another account owns and has opened to us.
    fn make_private(&self) {
        let mode = rustix::fs::fstat(&self.0).map_or(0, |metadata| metadata.st_mode);
        if mode & 0o077 != 0 {
            let _ = rustix::fs::fchmod(&self.0, rustix::fs::Mode::RWXU);
        }
    }

    pub fn names(&self) -> io::Result<Vec<String>> {
        let entries = Dir::read_from(&self.0)?;
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }

    pub fn has_name_ending(&self, ending: &str) -> io::Result<bool> {
        for entry in Dir::read_from(&self.0)? {
            if entry?.file_name().to_bytes().ends_with(ending.as_bytes()) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn read<T: DeserializeOwned>(&self, name: &str) -> io::Result<T> {
        let bytes = read_regular_file(&self.0, name.as_ref(), OFlags::NOFOLLOW)?;
        let damaged = |why: String| {
            io::Error::other(format!("the file is damaged, and was left untouched: {why}"))
        };
        let text = str::from_utf8(&bytes).map_err(|why| damaged(why.to_string()))?;
        serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|why| damaged(why.to_string()))
    }

    pub fn replace(&self, name: &str, record: &impl Serialize) -> io::Result<()> {
        self.put(record, |draft| renameat(&self.0, draft, &self.0, name))
    }

    /// Fails if the file exists.
    pub fn create(&self, name: &str, record: &impl Serialize) -> io::Result<()> {
        self.put(record, |draft| linkat(&self.0, draft, &self.0, name, AtFlags::empty()))
    }

    pub fn remove(&self, name: &str) -> io::Result<()> {
        Ok(unlinkat(&self.0, name, AtFlags::empty())?)
    }

    /// Waits for the lock on the file `name`. A file is used because NFS cannot lock a folder.
    pub fn lock(&self, name: &str) -> io::Result<File> {
        let file = self.make_file(name, OFlags::NOFOLLOW | OFlags::NONBLOCK)?;
        file.lock().map(|()| file)
    }

    fn put(
        &self,
        record: &impl Serialize,
        publish: impl FnOnce(&str) -> rustix::io::Result<()>,
    ) -> io::Result<()> {
        let draft = format!("{:016x}.tmp", fastrand::u64(..));
        let write = || {
            let mut file = self.make_file(&draft, OFlags::EXCL)?;
            file.write_all((serde_json::to_string_pretty(record)? + "\n").as_bytes())?;
            file.sync_all()?;
            Ok(publish(&draft)?)
        };
        let written = write();
        let _ = self.remove(&draft);
        // The file is in place, and some network file systems cannot sync a folder.
        let _ = rustix::fs::fsync(&self.0);
        written
    }

    fn enter(&self, name: &str, flags: OFlags, missing: IfMissing) -> io::Result<Self> {
        if missing == IfMissing::Create {
            mkdirat(&self.0, name, 0o777.into())
                .or_else(|error| if error == Errno::EXIST { Ok(()) } else { Err(error) })?;
        }
        Ok(Self(openat(&self.0, name, flags | OFlags::DIRECTORY | OFlags::CLOEXEC, 0.into())?))
    }

    fn make_file(&self, name: &str, flags: OFlags) -> io::Result<File> {
        let flags = flags | OFlags::WRONLY | OFlags::CREATE | OFlags::CLOEXEC;
        Ok(openat(&self.0, name, flags, 0o666.into())?.into())
    }
}

fn read_regular_file(folder: impl AsFd, path: &Path, flags: OFlags) -> io::Result<Vec<u8>> {
    let flags = flags | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(openat(folder, path, flags, 0.into())?);
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    } else if metadata.len() > FILE_LIMIT {
        return Err(io::Error::other(format!("it is over {} MiB", FILE_LIMIT >> 20)));
    }
    let mut bytes = Vec::with_capacity(metadata.len() as usize);
    file.take(metadata.len()).read_to_end(&mut bytes).map(|_| bytes)
}

/// Reads a file that a user has written, in any encoding that an editor saves. Links are followed.
pub(super) fn read_user_text(path: &Path) -> Result<String, Fault> {
    let bytes = read_regular_file(rustix::fs::CWD, path, OFlags::empty());
    let bytes = bytes.map_err(|error| invalid_file(path, error))?;
    crate::text::decode(&bytes)
        .map_err(|error| invalid_file(path, format!("line {}: {error}", error.line)))
}

pub(super) fn read_user_json<T: DeserializeOwned>(path: &Path) -> Result<T, Fault> {
    serde_json::from_str(&read_user_text(path)?).map_err(|error| invalid_file(path, error))
}

/// The fault for a file that a user has written.
pub(super) fn invalid_file(path: &Path, cause: impl std::fmt::Display) -> Fault {
    Fault { code: FaultCode::BadRequest, ..Fault::storage(path, cause) }
}

/// Joins the paths, and removes `.` and `..` without following links, as Node's `path.resolve` does.
pub(super) fn resolve_path(base: &Path, path: &str) -> PathBuf {
    let mut resolved = PathBuf::new();
    for part in base.join(path).components() {
        match part {
            Component::ParentDir => drop(resolved.pop()),
            part => resolved.push(part),
        }
    }
    resolved
}

/// A time as it is written in the name of a file.
pub(super) fn file_stamp(time: jiff::Timestamp) -> String {
    format_time(time).replace([':', '.'], "-")
}

/// This toybox's executor id in these files. It has both the hostname and the home, since machines
/// can share a home, accounts can share a workspace, and each can see only its own runners.
pub(super) fn executor(hostname: &str, home: &AccountHome) -> String {
    format!("codex-fleet@{hostname}:{}", home.0.display())
}

/// Turns "not found" into `None`, and any other error into a fault.
pub(super) fn none_if_missing<T>(path: &Path, result: io::Result<T>) -> Result<Option<T>, Fault> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some).map_err(|error| storage_fault(path, &error)),
    }
}

pub(super) fn storage_fault(path: &Path, error: &io::Error) -> Fault {
    let cause = "the path has a link, which is not followed, or a file in place of a folder";
    match Errno::from_io_error(error) {
        Some(Errno::LOOP | Errno::NOTDIR) => Fault::storage(path, cause),
        _ => Fault::storage(path, error),
    }
}
