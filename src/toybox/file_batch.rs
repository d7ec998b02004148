//! Puts several files and folders in place together, or leaves all as they were.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::workspace_files::{file_stamp, invalid_file};
use crate::protocol::Fault;

/// Nothing outside its temporary folder changes until [`Self::commit`].
pub(super) struct FileBatch {
    scratch: TempDir,
    steps: Vec<BatchStep>,
}

struct BatchStep {
    staged: PathBuf,
    destination: PathBuf,
    backup: Option<PathBuf>,
}

/// What a commit has done so far.
#[derive(Default)]
struct UndoLog {
    folders: Vec<PathBuf>,
    renames: Vec<(PathBuf, PathBuf)>,
}

impl FileBatch {
    /// `folder` must be on the disk of the destinations.
    pub fn new(folder: &Path) -> Result<Self, Fault> {
        let scratch = fs::create_dir_all(folder)
            .and_then(|()| tempfile::Builder::new().prefix(".codex-fleet-new.").tempdir_in(folder));
        Ok(Self { scratch: scratch.map_err(|error| Fault::storage(folder, error))?, steps: vec![] })
    }

    /// Returns the path at which the caller makes the new file or folder. If it makes none, the
    /// destination is only moved to `backup`.
    pub fn stage(&mut self, destination: &Path, backup: Option<PathBuf>) -> PathBuf {
        let staged = self.scratch.path().join(self.steps.len().to_string());
        let destination = destination.to_owned();
        self.steps.push(BatchStep { staged: staged.clone(), destination, backup });
        staged
    }

    /// Stages a file. One that exists keeps its mode and the links to it, and a new one gets `mode`.
    pub fn stage_file(
        &mut self,
        destination: &Path,
        backup: Option<PathBuf>,
        contents: impl Read,
        mode: u32,
    ) -> Result<PathBuf, Fault> {
        let real = destination.canonicalize().unwrap_or_else(|_| destination.to_owned());
        let staged = self.stage(&real, backup);
        let written = write_new(&staged, contents, mode).and_then(|file| {
            fs::metadata(&real).map_or(Ok(()), |old| file.set_permissions(old.permissions()))?;
            file.sync_all()
        });
        written.map(|()| staged).map_err(|error| Fault::storage(destination, error))
    }

    pub fn commit(self) -> Result<(), Fault> {
        let mut log = UndoLog::default();
        for step in &self.steps {
            let Err(error) = step.run(&mut log) else { continue };
            let state = match log.undo() {
                Ok(()) => "nothing was changed".to_owned(),
                Err(_) => format!("the earlier files are in {}", self.scratch.keep().display()),
            };
            return Err(Fault::storage(&step.destination, format!("{error}; {state}")));
        }
        Ok(())
    }
}

impl BatchStep {
    fn run(&self, log: &mut UndoLog) -> io::Result<()> {
        if self.destination.symlink_metadata().is_ok() {
            let aside = self.backup.clone().unwrap_or_else(|| self.staged.with_extension("old"));
            log.rename(&self.destination, &aside)?;
        }
        if self.staged.exists() { log.rename(&self.staged, &self.destination) } else { Ok(()) }
    }
}

impl UndoLog {
    fn rename(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        let missing: Vec<_> = to.ancestors().skip(1).take_while(|path| !path.exists()).collect();
        for folder in missing.into_iter().rev() {
            fs::create_dir(folder)?;
            self.folders.push(folder.to_owned());
        }
        fs::rename(from, to).map(|()| self.renames.push((from.to_owned(), to.to_owned())))
    }

    fn undo(&self) -> io::Result<()> {
        self.renames.iter().rev().try_for_each(|(from, to)| fs::rename(to, from))?;
        // A folder in which someone else has put a file stays.
        self.folders.iter().rev().for_each(|folder| drop(fs::remove_dir(folder)));
        Ok(())
    }
}

/// Makes a file and its folders. The umask narrows `mode`.
pub(super) fn write_new(path: &Path, mut contents: impl Read, mode: u32) -> io::Result<File> {
    fs::create_dir_all(path.parent().expect("a file is in a folder"))?;
    let mut file = File::options().write(true).create_new(true).mode(mode).open(path)?;
    io::copy(&mut contents, &mut file).map(|_| file)
}

/// `FILE.backup-STAMP`.
pub(super) fn backup_beside(file: &Path) -> PathBuf {
    file.with_added_extension(format!("backup-{}", file_stamp(jiff::Timestamp::now())))
}

/// Fails if a link leads `path` out of the folder `root`, whose own path has no links. A repository
/// or a sandboxed turn can put such a link there, and the toybox has no sandbox.
pub(super) fn require_inside(root: &Path, path: &Path) -> Result<(), Fault> {
    let existing = path.ancestors().find(|path| path.symlink_metadata().is_ok()).unwrap_or(path);
    match existing.canonicalize() {
        Ok(real) if real.starts_with(root) => Ok(()),
        Ok(real) => {
            let real = real.display();
            Err(invalid_file(existing, format!("a link leads out of the workspace, to {real}")))
        }
        Err(error) => Err(invalid_file(existing, format!("its link cannot be followed: {error}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_that_fails_undoes_the_earlier_ones() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name);
        for name in ["replaced", "backed-up", "file"] {
            fs::write(path(name), name).unwrap();
        }
        let mut batch = FileBatch::new(folder.path()).unwrap();
        for (name, backup) in [
            ("replaced", None),
            ("backed-up", Some(path("backups/one"))),
            ("new/deep/added", None),
            ("file/impossible", None),
        ] {
            batch.stage_file(&path(name), backup, &b"new"[..], 0o666).unwrap();
        }
        assert!(batch.commit().unwrap_err().message.ends_with("nothing was changed"));

        let entries: Vec<_> = folder.path().read_dir().unwrap().map(Result::unwrap).collect();
        assert_eq!(entries.len(), 3);
        for entry in entries {
            assert_eq!(entry.file_name(), *fs::read_to_string(entry.path()).unwrap());
        }
    }
}
