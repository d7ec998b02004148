//! Moves staged files into a checkout on this machine: all of them, or after a failure none.
//!
//! Each file is replaced by a rename, so a killed process leaves every file in either its old or its
//! new state, and a second run completes the rest.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::change::{ChangeSet, FileMode, PathChange};
use super::path::{PathSet, RepoPath};
use crate::protocol::{Fault, FaultCode};

pub(super) struct FileInstaller {
    top: PathBuf,
    /// The folder that the user is in, which stays even if it becomes empty.
    cwd: PathBuf,
    /// What was at each path before it was read for the merge, to detect edits made since.
    found: BTreeMap<RepoPath, Metadata>,
    /// The staging folder is inside the checkout, since a rename cannot cross file systems.
    staging: Option<TempDir>,
    done: Vec<UndoStep>,
}

enum UndoStep {
    Restore { backup: PathBuf, path: PathBuf },
    RemoveFile(PathBuf),
    RemoveFolder(PathBuf),
    MakeFolder(PathBuf, fs::Permissions),
}

impl FileInstaller {
    /// Records what is at each path. A name must match exactly, even where the file system ignores
    /// case, and a path behind a link counts as missing.
    pub fn inspect(top: &Path, cwd: &Path, paths: &PathSet) -> Result<Self, Fault> {
        let mut listings = HashMap::new();
        let mut found = BTreeMap::new();
        for path in paths {
            let metadata = find_exactly(top, path.as_path(), &mut listings);
            let metadata = metadata.map_err(|error| Fault::storage(path.as_path(), error))?;
            found.extend(metadata.map(|metadata| (path.clone(), metadata)));
        }
        Ok(Self { top: top.into(), cwd: cwd.into(), found, staging: None, done: Vec::new() })
    }

    pub fn existing(&self) -> PathSet {
        self.found.keys().cloned().collect()
    }

    /// Makes the folder for the new files, and returns its path from the checkout's top.
    pub fn make_staging(&mut self) -> Result<String, Fault> {
        let mut make = || {
            let staging =
                tempfile::Builder::new().prefix(".codex-fleet-apply.").tempdir_in(&self.top)?;
            fs::write(staging.path().join(".gitignore"), "*\n")?;
            fs::create_dir(staging.path().join("new"))?;
            let name =
                staging.path().file_name().unwrap_or_default().to_string_lossy().into_owned();
            self.staging = Some(staging);
            Ok::<_, io::Error>(format!("{name}/new"))
        };
        make().map_err(|error| Fault::storage(&self.top, error))
    }

    /// The fault has the code `conflict` only if some of the edits could not be undone.
    pub fn install(&mut self, edits: &ChangeSet) -> Result<(), Fault> {
        // Removals come first, so that a file can take the place of a folder or of another spelling.
        let (removals, writes): (Vec<_>, Vec<_>) =
            edits.iter().partition(|(_, edit)| edit.after.is_none());
        for (path, edit) in removals.into_iter().chain(writes) {
            if let Err(error) = self.edit(path, edit) {
                return Err(self.undo(Fault::storage(path.as_path(), error)));
            }
        }
        Ok(())
    }

    fn edit(&mut self, path: &RepoPath, edit: &PathChange) -> io::Result<()> {
        let staging = self.staging.as_ref().expect("files are staged first").path();
        let backup = staging.join(format!("old-{}", self.done.len()));
        let staged = staging.join("new").join(path.as_path());
        let target = self.top.join(path.as_path());
        self.make_folders(path)?;
        let Some(found) = self.found.get(path).filter(|_| edit.before.is_some()) else {
            self.remove_empty_tree(&target)?;
            fs::rename(&staged, &target)?;
            self.done.push(UndoStep::RemoveFile(target));
            return Ok(());
        };
        if !is_same_file(found, &target.symlink_metadata()?) {
            return Err(io::Error::other("another program changed the file meanwhile"));
        }
        if edit.after.is_none() {
            fs::rename(&target, &backup)?;
            self.done.push(UndoStep::Restore { backup, path: target.clone() });
            self.remove_empty_folders(&target);
            return Ok(());
        }
        if found.is_file() && staged.symlink_metadata()?.is_file() {
            // The file may hold edits that are nowhere else, so a power cut must not leave it empty.
            let file = File::open(&staged)?;
            file.set_permissions(carry_permissions(found, edit))?;
            file.sync_data()?;
        }
        // A hard link keeps the file in its place until the rename. Not every file system has them.
        fs::hard_link(&target, &backup).or_else(|_| fs::rename(&target, &backup))?;
        self.done.push(UndoStep::Restore { backup, path: target.clone() });
        fs::rename(&staged, &target)
    }

    /// Makes the folders that are to hold the path. It fails where one is a file or a link.
    fn make_folders(&mut self, path: &RepoPath) -> io::Result<()> {
        let mut folder = self.top.clone();
        for name in path.as_path().parent().into_iter().flat_map(Path::components) {
            folder.push(name);
            match folder.symlink_metadata() {
                Ok(metadata) if metadata.is_dir() && !folder.join(".git").exists() => {}
                Ok(_) => {
                    let problem = format!("{} is a file, a link or a repository", folder.display());
                    return Err(io::Error::other(problem));
                }
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    fs::create_dir(&folder)?;
                    self.done.push(UndoStep::RemoveFolder(folder.clone()));
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Makes room for a new file. It removes only empty folders, and fails on anything else.
    fn remove_empty_tree(&mut self, target: &Path) -> io::Result<()> {
        match target.symlink_metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            Err(error) => Err(error),
            Ok(metadata) if metadata.is_dir() => {
                for entry in target.read_dir()? {
                    self.remove_empty_tree(&entry?.path())?;
                }
                self.remove_folder(target)
            }
            Ok(_) => Err(io::Error::other(format!("{} is in the way", target.display()))),
        }
    }

    fn remove_empty_folders(&mut self, removed: &Path) {
        for folder in removed.ancestors().skip(1) {
            if self.cwd.starts_with(folder) || self.remove_folder(folder).is_err() {
                break;
            }
        }
    }

    fn remove_folder(&mut self, folder: &Path) -> io::Result<()> {
        let permissions = folder.symlink_metadata()?.permissions();
        fs::remove_dir(folder)?;
        self.done.push(UndoStep::MakeFolder(folder.to_owned(), permissions));
        Ok(())
    }

    /// Reverts every step so far, and returns the fault to report.
    fn undo(&mut self, cause: Fault) -> Fault {
        let mut failures = Vec::new();
        for step in self.done.drain(..).rev() {
            let (undone, path) = match step {
                UndoStep::Restore { backup, path } => (fs::rename(backup, &path), path),
                UndoStep::RemoveFile(path) => (fs::remove_file(&path), path),
                UndoStep::RemoveFolder(path) => (fs::remove_dir(&path), path),
                UndoStep::MakeFolder(path, mode) => {
                    (fs::create_dir(&path).and_then(|()| fs::set_permissions(&path, mode)), path)
                }
            };
            failures.extend(undone.err().map(|error| format!("{}: {error}", path.display())));
        }
        let Some(staging) = self.staging.take().filter(|_| !failures.is_empty()) else {
            return cause;
        };
        let message = format!("applied in part, after {cause}. These could not be put back:");
        Fault::new(FaultCode::Conflict, message)
            .quoting(&failures.join("\n"))
            .hint(format!("your versions are in {}", staging.keep().display()))
    }
}

fn find_exactly(
    top: &Path,
    path: &Path,
    listings: &mut HashMap<PathBuf, HashSet<OsString>>,
) -> io::Result<Option<Metadata>> {
    let mut current = top.to_owned();
    let mut metadata = top.metadata()?;
    for name in path {
        if !metadata.is_dir() {
            return Ok(None);
        }
        if !listings.contains_key(&current) {
            let names = current.read_dir()?.map(|entry| Ok(entry?.file_name()));
            listings.insert(current.clone(), names.collect::<io::Result<_>>()?);
        }
        if !listings[&current].contains(name) {
            return Ok(None);
        }
        current.push(name);
        metadata = current.symlink_metadata()?;
    }
    Ok(Some(metadata))
}

fn is_same_file(then: &Metadata, now: &Metadata) -> bool {
    let identity = |file: &Metadata| (file.ino(), file.len(), file.mtime(), file.mtime_nsec());
    identity(then) == identity(now)
}

/// The user's permissions, with only the task's change to whether the file is executable.
fn carry_permissions(found: &Metadata, edit: &PathChange) -> fs::Permissions {
    let bits = found.permissions().mode();
    let modes: Vec<_> = edit.versions().map(|version| version.mode).collect();
    fs::Permissions::from_mode(match modes[..] {
        [FileMode::File, FileMode::Executable] => bits | ((bits & 0o444) >> 2),
        [FileMode::Executable, FileMode::File] => bits & !0o111,
        _ => bits,
    })
}
