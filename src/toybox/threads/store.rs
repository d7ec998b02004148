//! Finds a thread's rollout files in a Codex home, archived or not.

use std::fs::File;
use std::io::ErrorKind;
use std::path::PathBuf;

use walkdir::WalkDir;

use super::rollout::{Rollout, RolloutName};
use crate::protocol::threads::parse_thread_id;
use crate::protocol::{Fault, FaultCode};
use crate::toybox::workspace_files::invalid_file;

pub(super) struct RolloutStore {
    pub home: PathBuf,
    /// Every rollout file, oldest first.
    pub files: Vec<(RolloutName, PathBuf)>,
}

impl RolloutStore {
    pub fn open(home: PathBuf) -> Result<Self, Fault> {
        let mut files = Vec::new();
        let folders = ["sessions", "archived_sessions"].map(|name| home.join(name));
        for entry in folders.iter().flat_map(|folder| WalkDir::new(folder).follow_links(true)) {
            match entry {
                Ok(entry) => {
                    files.extend(
                        RolloutName::of(entry.path()).map(|name| (name, entry.into_path())),
                    );
                }
                Err(error)
                    if error.io_error().is_none_or(|it| it.kind() == ErrorKind::NotFound) => {}
                Err(error) => return Err(Fault::storage(&home, error)),
            }
        }
        files.sort_by(|(left, _), (right, _)| left.rollout_id.cmp(&right.rollout_id));
        Ok(Self { home, files })
    }

    pub fn find(&self, rollout_id: &str) -> Result<Option<Rollout>, Fault> {
        let mut found: Vec<_> =
            self.files.iter().filter(|(name, _)| name.rollout_id == rollout_id).collect();
        // Codex prefers a plain file to its compressed copy.
        if found.iter().any(|(name, _)| !name.is_compressed) {
            found.retain(|(name, _)| !name.is_compressed);
        }
        let (name, path) = match found[..] {
            [] => return Ok(None),
            [only] => only,
            [(_, first), (_, second), ..] => {
                let cause = format!("{} is a second file of the same thread", second.display());
                return Err(invalid_file(first, cause).hint("move one of the two elsewhere"));
            }
        };
        let mut rollout = Rollout::read(path)?;
        if rollout.name.thread_id != name.thread_id {
            return Err(invalid_file(path, format!("it holds thread {}", rollout.name.thread_id)));
        }
        rollout.file.relative_path = path.strip_prefix(&self.home).unwrap_or(path).to_owned();
        rollout.file.codex_home = Some(self.home.clone());
        Ok(Some(rollout))
    }

    /// The ids of a thread's own files. Codex writes to the last.
    pub fn rollout_ids(&self, thread_id: &str) -> Vec<&str> {
        let own = self.files.iter().filter(|(name, _)| name.thread_id == thread_id);
        let mut ids: Vec<_> = own.map(|(name, _)| name.rollout_id.as_str()).collect();
        ids.dedup();
        ids
    }

    /// The file to which Codex writes when it resumes the thread.
    pub fn current(&self, thread_id: &str) -> Result<Rollout, Fault> {
        let id =
            parse_thread_id(thread_id).map_err(|why| Fault::new(FaultCode::BadRequest, why))?;
        let found = self.rollout_ids(&id).last().map(|rollout_id| self.find(rollout_id));
        found.transpose()?.flatten().ok_or_else(|| {
            Fault::new(FaultCode::NotFound, format!("thread {id} is not in this Codex home"))
        })
    }

    /// The thread's own files and all that they rest on. The current one is last.
    pub fn history(&self, thread_id: &str) -> Result<Vec<Rollout>, Fault> {
        let mut history = vec![self.current(thread_id)?];
        for id in self.rollout_ids(&history[0].name.thread_id).into_iter().rev().skip(1) {
            history.extend(self.find(id)?);
        }
        let mut next = 0;
        while let Some(rollout) = history.get(next) {
            next += 1;
            if let Some(base) = &rollout.meta.history_base
                && !history.iter().any(|known| known.name.rollout_id == base.rollout_id)
            {
                history.extend(self.base_of(rollout)?);
            }
        }
        history.reverse();
        Ok(history)
    }

    /// The file with the earlier records of `rollout`, if it has any. Fails if the home lacks them.
    pub fn base_of(&self, rollout: &Rollout) -> Result<Option<Rollout>, Fault> {
        let Some(base) = &rollout.meta.history_base else { return Ok(None) };
        match self.find(&base.rollout_id)? {
            Some(found)
                if found.file.bytes >= base.end_byte_offset
                    && base.rollout_id != rollout.name.rollout_id =>
            {
                Ok(Some(found))
            }
            _ => {
                let cause = format!(
                    "its earlier turns are in the rollout {}, which is missing or too short in {}",
                    base.rollout_id,
                    self.home.display()
                );
                Err(invalid_file(&rollout.file.path, cause))
            }
        }
    }

    /// Whether a Codex holds the thread's lock. Codex 0.136 takes none.
    pub fn is_open(&self, thread_id: &str) -> bool {
        let lock = File::open(self.home.join(format!("thread-writer-locks/{thread_id}.lock")));
        lock.is_ok_and(|lock| {
            matches!(lock.try_lock_shared(), Err(std::fs::TryLockError::WouldBlock))
        })
    }
}
