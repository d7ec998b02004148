//! Chooses, from their sizes, the untracked files that a snapshot copies. The limits bound the
//! snapshot's cost whatever the checkout holds. No I/O.

use super::parse::SizeMap;
use super::path::PathSet;

/// An untracked folder that has more entries than this before a turn is not scanned.
pub(super) const FOLDER_ENTRY_LIMIT: usize = 10_000;

/// Limits on the files that were untracked before the turn. They are copied so that the turn's edits
/// to them can be diffed.
pub(super) const OTHERS_FILES: usize = 5_000;
const OTHERS_BYTES: u64 = 16 << 20;

/// Limits on the files that the task has made.
const OWN_FILES: usize = 20_000;
pub(super) const OWN_BYTES: u64 = 128 << 20;

/// If the task's files exceed `OWN_BYTES`, only those up to this size are copied, as likely sources.
const SOURCE_BYTES: u64 = 1 << 20;

pub(super) fn choose_others(sizes: &SizeMap) -> PathSet {
    smallest_first(sizes, OTHERS_BYTES, OTHERS_FILES, OTHERS_BYTES)
}

pub(super) fn choose_own(sizes: &SizeMap) -> PathSet {
    let fitting = sizes.values().flatten().filter(|size| **size <= OWN_BYTES);
    let total = fitting.fold(0, |total: u64, size| total.saturating_add(*size));
    let largest = if total <= OWN_BYTES { OWN_BYTES } else { SOURCE_BYTES };
    let chosen = smallest_first(sizes, largest, OWN_FILES, OWN_BYTES);
    if chosen.len() == sizes.len() {
        return chosen;
    }
    // Dependencies that nobody has ignored must not crowd out the task's own sources.
    let mut sources = sizes.clone();
    sources.retain(|path, _| !path.is_cache() && !path.folders().any(|folder| folder.is_cache()));
    if sources.len() < sizes.len() { choose_own(&sources) } else { chosen }
}

fn smallest_first(sizes: &SizeMap, largest: u64, files: usize, bytes: u64) -> PathSet {
    let readable = sizes.iter().filter_map(|(path, size)| Some(((*size)?, path)));
    let mut candidates: Vec<_> = readable.filter(|(size, _)| *size <= largest).collect();
    candidates.sort_unstable();
    let mut total = 0;
    let fitting = candidates.into_iter().take(files).take_while(|(size, _)| {
        total += size;
        total <= bytes
    });
    fitting.map(|(_, path)| path.clone()).collect()
}

#[cfg(test)]
mod tests {
    use super::super::path::RepoPath;
    use super::*;

    fn chosen(choose: fn(&SizeMap) -> PathSet, mebibytes: &[(&str, u64)]) -> Vec<String> {
        let entry = |(path, size): &(&str, u64)| (RepoPath::new(path.as_bytes()), Some(size << 20));
        choose(&mebibytes.iter().map(entry).collect()).iter().map(RepoPath::to_string).collect()
    }

    #[test]
    fn large_files_never_push_out_small_ones() {
        assert_eq!(chosen(choose_others, &[("a", 9), ("b", 8), ("c", 0), ("d", 50)]), ["b", "c"]);
        assert_eq!(chosen(choose_own, &[("image", 100), ("model", 200)]), ["image"]);
        assert_eq!(chosen(choose_own, &[("a", 70), ("b", 70), ("main.rs", 0)]), ["main.rs"]);
        let with_dependencies = [("node_modules/a", 100), ("node_modules/b", 1), ("image", 50)];
        assert_eq!(chosen(choose_own, &with_dependencies), ["image"]);
    }
}
