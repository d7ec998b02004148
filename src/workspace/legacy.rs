//! Reads the files that release 0.1.0 stores for a task into a [`TaskRecord`]. A host's toybox may
//! still be of that release and go on writing them, so they are removed only when a turn of this
//! release saves the record.
//!
//! | file | |
//! |---|---|
//! | `base` | HEAD when the task began |
//! | `start` | there once a snapshot has been taken |
//! | `from` | the tree that the changes are measured from, while they are measured live |
//! | `patch`, `undo` | the changes when the last turn ended, and their files as they were before |
//! | `objects` | what the snapshots hold beyond the repository's own objects |
//! | `untracked`, `unwatched` | the snapshots' untracked files, and what was too large for them |

use super::change::ObjectId;
use super::git_shell::GitShell;
use super::path::{PathSet, RepoPath};
use super::record::{StartSnapshot, TaskRecord};
use super::{merge, parse};
use crate::protocol::Fault;

#[derive(Clone)]
pub(super) struct LegacyTask {
    base: Option<ObjectId>,
    from: Option<ObjectId>,
    unwatched: PathSet,
    /// `None` if no turn has ended.
    pub is_patch_empty: Option<bool>,
}

impl LegacyTask {
    /// `base` alone does not mean an old task: it is kept after an import, because its modification
    /// time dates the snapshot in `from`.
    pub fn parse(files: &[u8], has_record: bool) -> Result<Option<Self>, Fault> {
        let [base, start, from, unwatched, patch] = parse::split(files);
        if base.is_empty() || (start.is_empty() && has_record) {
            return Ok(None);
        }
        let unwatched = unwatched.split(|byte| *byte == b'\n').filter(|line| !line.is_empty());
        Ok(Some(Self {
            base: ObjectId::parse_optional(base)?,
            from: ObjectId::parse_optional(from)?,
            unwatched: unwatched.map(RepoPath::new).collect(),
            is_patch_empty: (!patch.is_empty()).then_some(patch == b"empty"),
        }))
    }

    /// Fills the record in memory. It changes no stored file.
    pub async fn import(&self, shell: &GitShell, record: &mut TaskRecord) -> Result<(), Fault> {
        tracing::debug!(is_live = self.from.is_some(), "reading a task of release 0.1.0");
        shell.load(include_str!("sh/legacy.sh"));
        record.base_commit = self.base.clone();
        if let Some(tree) = self.from.clone() {
            let stored = parse::paths(&shell.run("read_legacy_untracked").await?);
            record.start = Some(StartSnapshot {
                folder: None,
                tree,
                head: self.base.clone(),
                own_ignored: PathSet::new(),
                skipped: self.unwatched.clone(),
                stored_own: stored,
                stored_others: PathSet::new(),
            });
        } else if self.is_patch_empty.is_some() {
            let trees = ObjectId::parse_all(&shell.run("read_legacy_patch").await?)?;
            let changes = shell.diff_trees(trees.first(), trees.get(1)).await?;
            merge::append(shell, &mut record.work.changes, &changes).await?;
            shell.record_filters(&mut record.work.changes).await?;
            record.work.unrecorded.extend(self.unwatched.iter().cloned());
        } else {
            record.unwatched_reason = Some("no snapshot was taken before the turn".to_owned());
        }
        Ok(())
    }
}
