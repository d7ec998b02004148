//! Decides what a transfer does, from the listings of its two sides. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::listing::{FileInfo, FileKind, FileListing};
use crate::protocol::{Fault, FaultCode};

/// The most skipped paths that a summary names.
const SKIPPED_LIMIT: usize = 100;

/// What a transfer did. Files and links are counted, and folders are not.
#[serde_with::apply(Vec => #[serde(skip_serializing_if = "Vec::is_empty")])]
#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TransferSummary {
    /// The absolute path of the copy, or of the folder that holds the copies.
    pub path: String,
    /// This includes files of which only the mode was set.
    pub copied: usize,
    pub unchanged: usize,
    /// The size of the files whose contents were sent.
    pub bytes: u64,
    /// Devices, sockets and pipes, which cannot be copied.
    pub skipped: Vec<String>,
    /// The patterns that matched nothing.
    pub unmatched: Vec<String>,
}

/// The steps of a transfer, in their order.
#[derive(Default)]
pub(super) struct TransferPlan {
    /// What is made in the temporary folder.
    pub staged: FileListing,
    /// The destination's folders that are made writable for the moves.
    pub unlocked: Vec<PathBuf>,
    /// What is renamed into each folder of the destination. A new folder moves with all that it holds.
    pub moves: BTreeMap<PathBuf, Vec<PathBuf>>,
    /// The modes that are set last, by mode.
    pub modes: BTreeMap<u32, Vec<PathBuf>>,
    pub summary: TransferSummary,
}

impl TransferPlan {
    /// `source` has every folder above each of its entries. `equal` has the files and links whose
    /// contents the destination has already.
    pub fn new(
        source: &FileListing,
        destination: &FileListing,
        equal: &BTreeSet<PathBuf>,
    ) -> Result<Self, Fault> {
        let mut plan = Self::default();
        for (path, info) in source {
            let existing = destination.get(path);
            let has_mode = existing.is_some_and(|existing| existing.mode == info.mode);
            let sets_mode = match (info.kind, existing.map(|existing| existing.kind)) {
                (FileKind::Special, _) => {
                    plan.summary.skipped.push(path.display().to_string());
                    false
                }
                (FileKind::Folder, Some(FileKind::Folder)) => !has_mode,
                (FileKind::Folder, Some(other))
                | (_, Some(other @ (FileKind::Folder | FileKind::Special))) => {
                    return Err(kind_conflict(path, info.kind, other));
                }
                (FileKind::Folder, None) => {
                    plan.stage(path, *info);
                    staged_mode(info) != info.mode
                }
                (kind, _) if equal.contains(path) && (has_mode || kind == FileKind::Link) => {
                    plan.summary.unchanged += 1;
                    false
                }
                _ => {
                    plan.summary.copied += 1;
                    if !equal.contains(path) {
                        plan.stage(path, *info);
                    }
                    equal.contains(path)
                }
            };
            if sets_mode {
                plan.modes.entry(info.mode).or_default().push(path.clone());
            }
        }
        for folder in plan.moves.keys() {
            if destination.get(folder).is_some_and(|existing| existing.mode & 0o200 == 0) {
                plan.unlocked.push(folder.clone());
                plan.modes.entry(source[folder].mode).or_default().push(folder.clone());
            }
        }
        plan.summary.skipped.truncate(SKIPPED_LIMIT);
        Ok(plan)
    }

    pub fn is_empty(&self) -> bool {
        self.staged.is_empty() && self.modes.is_empty()
    }

    fn stage(&mut self, path: &Path, info: FileInfo) {
        let folder = path.parent().expect("an entry has a name");
        if !self.staged.contains_key(folder) {
            self.moves.entry(folder.to_owned()).or_default().push(path.to_owned());
        }
        self.summary.bytes = self.summary.bytes.saturating_add(info.size);
        self.staged.insert(path.to_owned(), FileInfo { mode: staged_mode(&info), ..info });
    }
}

/// A folder must be writable to be filled and to be renamed.
fn staged_mode(info: &FileInfo) -> u32 {
    if info.kind == FileKind::Folder { info.mode | 0o700 } else { info.mode }
}

fn kind_conflict(path: &Path, source: FileKind, destination: FileKind) -> Fault {
    let path = path.display();
    let message = format!("{path} is a {source}, and the destination has a {destination} there");
    Fault::new(FaultCode::TransferFailed, message)
        .hint("nothing was copied; remove that one, or choose another destination")
}
