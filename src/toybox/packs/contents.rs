//! Lists and hashes the files of a pack's item exactly as codex-toys does, so that either program
//! accepts the other's lock file.

use std::cmp::Ordering;
use std::fs;
use std::path::{Path, PathBuf};

use data_encoding::HEXLOWER;
use sha2::{Digest, Sha256};
use walkdir::{DirEntry, WalkDir};

use crate::protocol::Fault;
use crate::toybox::workspace_files::invalid_file;

const FILE_COUNT_LIMIT: usize = 20_000;
const BYTE_LIMIT: u64 = 256 << 20;

/// ASCII's other characters, in the order of Unicode's default collation. Digits and letters follow.
const PUNCTUATION: &str = " _-,;:!?.'\"()[]{}@*/\\&#%`^+<=>|~$";

pub(super) struct ItemContents {
    /// Relative to the item's folder.
    pub files: Vec<PathBuf>,
    pub hash: String,
    pub bytes: u64,
}

#[derive(Clone, Copy)]
pub(super) enum ItemLinks<'a> {
    /// A link counts as what it leads to, which must be in this folder.
    CopiedFrom(&'a Path),
    /// A link does not count, but must lead somewhere.
    Ignored,
}

impl ItemContents {
    pub fn read(folder: &Path, links: ItemLinks) -> Result<Self, Fault> {
        let mut files = Vec::new();
        let mut hash = Sha256::new();
        let mut bytes = 0;
        let walk = WalkDir::new(folder).follow_links(matches!(links, ItemLinks::CopiedFrom(_)));
        for (count, entry) in in_order(walk).enumerate() {
            let entry = entry?;
            let path = entry.path();
            let unreadable = |error| invalid_file(path, error);
            if entry.path_is_symlink() && !path.exists() {
                return Err(invalid_file(path, "it is a link that leads nowhere"));
            } else if let ItemLinks::CopiedFrom(root) = links
                && entry.path_is_symlink()
            {
                require_in_pack(root, path)?;
            }
            if entry.file_type().is_file() {
                bytes += path.metadata().map_err(unreadable)?.len();
            }
            if count > FILE_COUNT_LIMIT || bytes > BYTE_LIMIT {
                let limits = format!("{FILE_COUNT_LIMIT} files or {} MiB", BYTE_LIMIT >> 20);
                return Err(invalid_file(folder, format!("it has over {limits}")));
            } else if entry.file_type().is_file() {
                let relative = path.strip_prefix(folder).expect("the walk stays below its start");
                let content = Sha256::digest(fs::read(path).map_err(unreadable)?);
                hash.update(format!("{}\0{}\0", relative.display(), HEXLOWER.encode(&content)));
                files.push(relative.to_owned());
            }
        }
        Ok(Self { files, hash: format!("sha256:{}", HEXLOWER.encode(&hash.finalize())), bytes })
    }
}

/// Walks depth first in [`collate`]'s order, and leaves out `.git`.
pub(super) fn in_order(walk: WalkDir) -> impl Iterator<Item = Result<DirEntry, Fault>> {
    let explain = |error: walkdir::Error| {
        let path = error.path().unwrap_or(Path::new(""));
        match error.io_error() {
            Some(cause) if !path.is_symlink() => invalid_file(path, cause),
            _ => invalid_file(path, "it is a link that leads nowhere, or in a circle"),
        }
    };
    walk.sort_by(|left, right| {
        collate(&left.file_name().to_string_lossy(), &right.file_name().to_string_lossy())
    })
    .into_iter()
    .filter_entry(|entry| entry.file_name() != ".git")
    .map(move |entry| entry.map_err(explain))
}

/// Otherwise a pack could have any file of this machine sent to the hosts. `root` has no links.
pub(super) fn require_in_pack(root: &Path, path: &Path) -> Result<(), Fault> {
    let real = path.canonicalize().map_err(|error| invalid_file(path, error))?;
    match real.strip_prefix(root) {
        Ok(inner) if !inner.iter().any(|name| name == ".git") => Ok(()),
        _ => Err(invalid_file(path, format!("it leads out of the pack, to {}", real.display()))),
    }
}

/// The order of JavaScript's `localeCompare`, for ASCII. Other characters sort by their numbers.
pub(super) fn collate(left: &str, right: &str) -> Ordering {
    let weight = |letter: char| match PUNCTUATION.find(letter) {
        Some(index) => index,
        None => PUNCTUATION.len() + letter as usize,
    };
    let by_letters =
        (left.to_lowercase().chars().map(weight)).cmp(right.to_lowercase().chars().map(weight));
    // Lower case comes first, and has the higher numbers.
    by_letters.then_with(|| right.cmp(left))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hash_is_the_one_that_codex_toys_records() {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("refs")).unwrap();
        for name in ["10", "9", "B", "_x", "a-b", "a", "a_b", "ab", "refs/z"] {
            fs::write(folder.path().join(format!("{name}.md")), format!("{name}.md\n")).unwrap();
        }
        let skill = "---\nname: tidy\ndescription: Tidy a folder.\n---\nTidy it.\n";
        fs::write(folder.path().join("SKILL.md"), skill).unwrap();
        assert_eq!(
            ItemContents::read(folder.path(), ItemLinks::Ignored).unwrap().hash,
            "sha256:55e8591bca0ff9c87cdc4697aef1f0a695f07f68ae0fa40220cf36dd6539efaf"
        );
    }
}
