//! Compares a thread's files with a Codex home's copies, and stages those that the home needs.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::PathBuf;

use super::rollout::Rollout;
use super::store::RolloutStore;
use crate::codex::CLOSE_ADVICE;
use crate::protocol::threads::{InstalledThread, PlacedRollout, ThreadInstallNotes};
use crate::protocol::{Fault, FaultCode};
use crate::toybox::file_batch::{FileBatch, backup_beside};

/// What happens if the home has the thread already.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ExistingThread {
    Refuse,
    Replace,
    /// An older copy is brought up to date.
    Update,
    /// As `Update`, and a copy that has gone on separately is replaced.
    UpdateOrReplace,
}

/// How a home's copy stands to the file that has come.
#[derive(Clone, Copy, PartialEq, Eq)]
enum CopyRelation {
    Sufficient,
    Older,
    Newer,
    Diverged,
}

pub(super) struct StagedThread {
    pub store: RolloutStore,
    /// The threads that Codex's database would describe wrongly once the batch is committed.
    pub outdated: BTreeSet<String>,
    pub batch: FileBatch,
    pub reply: InstalledThread,
    pub lock: File,
}

struct ThreadStaging {
    store: RolloutStore,
    thread_id: String,
    rule: ExistingThread,
    outdated: BTreeSet<String>,
    batch: FileBatch,
}

/// `history` ends with the thread's current file.
pub(super) fn stage_thread(
    history: &[Rollout],
    home: PathBuf,
    rule: ExistingThread,
) -> Result<StagedThread, Fault> {
    let current = history.last().expect("a thread has a file");
    history.iter().try_for_each(Rollout::require_meta)?;
    let sessions = home.join("sessions");
    let lock = crate::atomic::lock(&sessions.join("any"));
    let lock = lock.map_err(|error| Fault::storage(&sessions, error))?;
    let mut staging = ThreadStaging {
        store: RolloutStore::open(home.clone())?,
        thread_id: current.name.thread_id.clone(),
        rule,
        outdated: BTreeSet::new(),
        batch: FileBatch::new(&sessions)?,
    };
    staging.handle_other_files(history, current)?;

    let mut notes = ThreadInstallNotes::default();
    for rollout in history {
        let bases = history.iter().filter_map(|other| other.meta.history_base.as_ref());
        let uses = bases.filter(|base| base.rollout_id == rollout.name.rollout_id);
        let needed = uses.map(|base| base.end_byte_offset).max().unwrap_or(0);
        notes.ancestors.push(staging.stage(rollout, needed)?);
        notes.warnings.extend(rollout.body.damaged_line.map(|line| {
            format!("line {line} of {} is damaged", rollout.file.relative_path.display())
        }));
    }
    let installed = notes.ancestors.pop().expect("a thread has a file");
    let source = current.file.clone();
    let reply = InstalledThread { codex_home: home, source, installed, notes };
    let ThreadStaging { store, outdated, batch, .. } = staging;
    Ok(StagedThread { store, outdated, batch, reply, lock })
}

impl ThreadStaging {
    /// Deals with a revert on either side, after which the two have different sets of files.
    fn handle_other_files(&mut self, history: &[Rollout], current: &Rollout) -> Result<(), Fault> {
        let own = self.store.rollout_ids(&self.thread_id);
        if own.last().is_some_and(|id| *id != current.name.rollout_id) {
            self.require_closed(&self.thread_id)?;
            self.outdated.insert(self.thread_id.clone());
        }
        for id in own {
            let has_come = history.iter().any(|rollout| rollout.name.rollout_id == id);
            let Some(copy) = (if has_come { None } else { self.store.find(id)? }) else { continue };
            let is_later = *id > *current.name.rollout_id;
            self.permit(
                &copy,
                if is_later { CopyRelation::Newer } else { CopyRelation::Diverged },
            )?;
            if is_later {
                self.batch.stage(&copy.file.path, Some(backup_beside(&copy.file.path)));
            }
        }
        Ok(())
    }

    /// Later files rest on the first `needed` bytes of this one.
    fn stage(&mut self, rollout: &Rollout, needed: u64) -> Result<PlacedRollout, Fault> {
        let thread_id = &rollout.name.thread_id;
        let mut relative_path = rollout.name.usual_path.clone();
        let mut keeps_backup = false;
        if let Some(copy) = self.store.find(&rollout.name.rollout_id)? {
            let is_own = *thread_id == self.thread_id;
            let wanted = if is_own { needed.max(rollout.conversation_bytes()) } else { needed };
            let shared = copy.shared_bytes(rollout)?;
            let relation = match (shared >= wanted, shared < copy.conversation_bytes()) {
                (true, true) if is_own => CopyRelation::Newer,
                (true, _) => CopyRelation::Sufficient,
                (false, false) => CopyRelation::Older,
                (false, true) => CopyRelation::Diverged,
            };
            self.permit(&copy, relation)?;
            keeps_backup = (is_own && self.rule == ExistingThread::Replace)
                || relation == CopyRelation::Diverged;
            relative_path.clone_from(&copy.file.relative_path);
            if relation == CopyRelation::Sufficient && !keeps_backup {
                return Ok(PlacedRollout {
                    unchanged: true,
                    ..self.describe(&copy, relative_path)
                });
            }
            self.require_closed(thread_id)?;
            if shared < copy.file.bytes && copy.is_indexed() {
                self.outdated.insert(thread_id.clone());
            }
        }
        let mut placed = self.describe(rollout, relative_path);
        placed.backup_path = keeps_backup.then(|| backup_beside(&placed.path));
        let backup = placed.backup_path.clone();
        let staged = self.batch.stage_file(&placed.path, backup, rollout.contents(0)?, 0o600)?;
        if Rollout::read(&staged)?.file.sha256 != placed.sha256 {
            return Err(Fault::storage(&rollout.file.path, "it changed while it was being copied"));
        }
        Ok(placed)
    }

    fn describe(&self, rollout: &Rollout, relative_path: PathBuf) -> PlacedRollout {
        PlacedRollout {
            role: "rollout".to_owned(),
            path: self.store.home.join(&relative_path),
            relative_path,
            bytes: rollout.file.bytes,
            sha256: rollout.file.sha256.clone(),
            backup_path: None,
            unchanged: false,
        }
    }

    /// Fails unless the rule lets the thread be installed over this copy.
    fn permit(&self, copy: &Rollout, relation: CopyRelation) -> Result<(), Fault> {
        let id = &copy.name.thread_id;
        let (state, hint) = match (self.rule, relation) {
            (_, CopyRelation::Diverged) if *id != self.thread_id => (
                "has gone on separately here, and the fork needs its other version",
                "bring that thread first, with --replace",
            ),
            _ if *id != self.thread_id => return Ok(()),
            (ExistingThread::Refuse, _) => {
                ("is here already", "--replace replaces it, and keeps a backup")
            }
            (ExistingThread::Update | ExistingThread::UpdateOrReplace, CopyRelation::Newer) => {
                ("is newer here", "go on with it here, or move it the other way")
            }
            (ExistingThread::Update, CopyRelation::Diverged) => (
                "has gone on separately in both places",
                "--replace replaces this copy, and keeps a backup",
            ),
            _ => return Ok(()),
        };
        let path = copy.file.path.display();
        let message = format!("thread {id} {state}, so nothing was changed: {path}");
        Err(Fault::new(FaultCode::CopiesDiffer, message).hint(hint))
    }

    /// A Codex that has the thread open would go on writing to the file that was replaced.
    fn require_closed(&self, thread_id: &str) -> Result<(), Fault> {
        if !self.store.is_open(thread_id) {
            return Ok(());
        }
        let message = format!("thread {thread_id} is open in a Codex here, so nothing was changed");
        Err(Fault::new(FaultCode::ThreadUnavailable, message).hint(CLOSE_ADVICE))
    }
}
