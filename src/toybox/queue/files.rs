//! The queue's folder in a workspace. A sandboxed turn can write there and we are not sandboxed, so
//! below `.codex` no link is followed, only plain files are read, and no stored path is believed.

use std::cell::OnceCell;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Dir, OFlags, linkat, mkdirat, openat, renameat, unlinkat};
use rustix::io::Errno;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::protocol::Fault;
use crate::protocol::deferred::Mode;

/// The largest file that is read, in bytes.
pub(super) const FILE_LIMIT: u64 = 32 << 20;

#[derive(Clone, Copy)]
pub(super) enum Shelf {
    Intents,
    Attempts,
    Outputs,
    Claims,
    Cursors,
}

/// Keeps the folders that it has opened, so make a new one for each piece of work.
pub(super) struct Files {
    workspace: PathBuf,
    mode: Mode,
    shelves: [OnceCell<OwnedFd>; 5],
}

#[derive(Clone, Copy, PartialEq)]
enum Missing {
    Fail,
    Make,
}

impl Files {
    pub fn new(workspace: &str, mode: Mode) -> Self {
        Self { workspace: workspace.into(), mode, shelves: Default::default() }
    }

    pub fn path(&self, shelf: Shelf, name: &str) -> PathBuf {
        self.folder(shelf).join(format!("{name}.json"))
    }

    /// The names of the records on a shelf.
    pub fn names(&self, shelf: Shelf) -> Result<Vec<String>, Fault> {
        let list = || {
            let mut names = Vec::new();
            for entry in Dir::read_from(self.open(shelf, Missing::Fail)?)? {
                let name = entry?.file_name().to_string_lossy().into_owned();
                names.extend(name.strip_suffix(".json").map(str::to_owned));
            }
            Ok(names)
        };
        Ok(found(&self.folder(shelf), list())?.unwrap_or_default())
    }

    pub fn read<T: DeserializeOwned>(&self, shelf: Shelf, name: &str) -> Result<Option<T>, Fault> {
        let read = || {
            let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
            let folder = self.open(shelf, Missing::Fail)?;
            let file = File::from(openat(folder, format!("{name}.json"), flags, 0.into())?);
            let about = file.metadata()?;
            if !about.is_file() {
                return Err(io::Error::other("it is not a regular file"));
            } else if about.len() > FILE_LIMIT {
                return Err(io::Error::other(format!("it is over {} MiB", FILE_LIMIT >> 20)));
            }
            let mut bytes = Vec::with_capacity(about.len() as usize);
            file.take(about.len()).read_to_end(&mut bytes)?;
            let damaged = |why: String| io::Error::other(format!("the file is damaged: {why}"));
            let text = crate::text::decode(&bytes).map_err(|why| damaged(why.to_string()))?;
            serde_json::from_str(&text).map_err(|why| damaged(why.to_string()))
        };
        read().map(Some).or_else(|error| found(&self.path(shelf, name), Err(error)))
    }

    pub fn replace(&self, shelf: Shelf, name: &str, record: &impl Serialize) -> Result<(), Fault> {
        self.put(shelf, name, record, |folder, draft, name| renameat(folder, draft, folder, name))
            .map_err(|error| explain(&self.path(shelf, name), &error))
    }

    /// False if the record exists.
    pub fn create(&self, shelf: Shelf, name: &str, record: &impl Serialize) -> Result<bool, Fault> {
        let link = |folder: &OwnedFd, draft: &str, name: &str| {
            linkat(folder, draft, folder, name, AtFlags::empty())
        };
        match self.put(shelf, name, record, link) {
            Ok(()) => Ok(true),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            Err(error) => Err(explain(&self.path(shelf, name), &error)),
        }
    }

    pub fn remove(&self, shelf: Shelf, name: &str) -> Result<(), Fault> {
        let removed = self
            .open(shelf, Missing::Fail)
            .and_then(|folder| Ok(unlinkat(folder, format!("{name}.json"), AtFlags::empty())?));
        found(&self.path(shelf, name), removed).map(drop)
    }

    fn put(
        &self,
        shelf: Shelf,
        name: &str,
        record: &impl Serialize,
        place: impl FnOnce(&OwnedFd, &str, &str) -> rustix::io::Result<()>,
    ) -> io::Result<()> {
        let folder = self.open(shelf, Missing::Make)?;
        let draft = format!("{:016x}.tmp", fastrand::u64(..));
        let write = || {
            let mut file = create_new(folder, &draft)?;
            file.write_all((serde_json::to_string_pretty(record)? + "\n").as_bytes())?;
            file.sync_all()?;
            Ok(place(folder, &draft, &format!("{name}.json"))?)
        };
        let written = write();
        let _ = unlinkat(folder, &draft, AtFlags::empty());
        // The change has been made, and some network file systems cannot sync a folder.
        let _ = rustix::fs::fsync(folder);
        written
    }

    fn folder(&self, shelf: Shelf) -> PathBuf {
        let mode = self.mode;
        self.workspace.join(format!(".codex/workspace/{mode}/deferred/{}", shelf.name()))
    }

    fn open(&self, shelf: Shelf, missing: Missing) -> io::Result<&OwnedFd> {
        let slot = &self.shelves[shelf as usize];
        if let Some(folder) = slot.get() {
            return Ok(folder);
        }
        let enter = |parent: &OwnedFd, name: &str, flags: OFlags| {
            if missing == Missing::Make {
                mkdirat(parent, name, 0o777.into())
                    .or_else(|error| if error == Errno::EXIST { Ok(()) } else { Err(error) })?;
            }
            openat(parent, name, flags | OFlags::DIRECTORY | OFlags::CLOEXEC, 0.into())
        };
        // Where the workspace is the home, `.codex` is often a link into the user's dotfiles.
        let mut folder = enter(&File::open(&self.workspace)?.into(), ".codex", OFlags::empty())?;
        for name in ["workspace", &self.mode.to_string(), "deferred"] {
            folder = enter(&folder, name, OFlags::NOFOLLOW)?;
        }
        // The other mode's files are meant to be committed.
        if missing == Missing::Make && self.mode == Mode::Local {
            let ignore = create_new(&folder, ".gitignore").map(|mut file| file.write_all(b"*\n"));
            if let Ok(Err(error)) = ignore {
                let _ = unlinkat(&folder, ".gitignore", AtFlags::empty());
                return Err(error);
            }
        }
        let folder = enter(&folder, shelf.name(), OFlags::NOFOLLOW)?;
        Ok(slot.get_or_init(|| folder))
    }
}

impl Shelf {
    fn name(self) -> &'static str {
        ["intents", "attempts", "outputs", "claims", "collect-cursors"][self as usize]
    }
}

fn create_new(folder: &OwnedFd, name: &str) -> io::Result<File> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    Ok(openat(folder, name, flags, 0o666.into())?.into())
}

fn found<T>(path: &Path, result: io::Result<T>) -> Result<Option<T>, Fault> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some).map_err(|error| explain(path, &error)),
    }
}

fn explain(path: &Path, error: &io::Error) -> Fault {
    match Errno::from_io_error(error) {
        Some(Errno::LOOP | Errno::NOTDIR) => {
            Fault::storage(path, "the path has a link or a file where the queue allows none")
        }
        _ => Fault::storage(path, error),
    }
}
