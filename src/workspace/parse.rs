//! Parses the output of git and of our scripts into paths, versions and changes. No I/O.

use std::collections::BTreeMap;

use super::change::{ChangeSet, FileVersion, ObjectId, PathChange, VersionMap};
use super::path::{PathSet, RepoPath};
use crate::protocol::{Fault, FaultCode, FileChange};

/// Each file's size in bytes, or `None` if it cannot be read.
pub(super) type SizeMap = BTreeMap<RepoPath, Option<u64>>;

pub(super) fn bad_reply() -> Fault {
    Fault::new(FaultCode::BadReply, "cannot parse the output of git on the host")
}

pub(super) fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// The fields that NULs end or separate.
pub(super) fn fields(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.split_inclusive(|byte| *byte == 0).map(|field| field.strip_suffix(b"\0").unwrap_or(field))
}

/// Splits at the first NULs into `N` fields. The last field has the rest; missing fields are empty.
pub(super) fn split<const N: usize>(bytes: &[u8]) -> [&[u8]; N] {
    let mut fields = bytes.splitn(N, |byte| *byte == 0);
    std::array::from_fn(|_| fields.next().unwrap_or_default())
}

pub(super) fn paths(bytes: &[u8]) -> PathSet {
    fields(bytes).map(RepoPath::new).collect()
}

/// The two letters and the path of each entry of `git status --porcelain -z --no-renames`.
pub(super) fn status(bytes: &[u8]) -> impl Iterator<Item = (&[u8], RepoPath)> {
    fields(bytes).filter_map(|entry| Some((entry.get(..2)?, RepoPath::new(entry.get(3..)?))))
}

/// The identity and the path on each line that `print_inodes` prints.
pub(super) fn inodes(bytes: &[u8]) -> impl Iterator<Item = (&[u8], RepoPath)> {
    bytes.split(|byte| *byte == b'\n').filter_map(|line| {
        let mut words = line.splitn(2, |byte| *byte == b' ');
        Some((words.next()?, RepoPath::new(words.next()?)))
    })
}

/// The output of `print_sizes`.
pub(super) fn sizes(mut bytes: &[u8]) -> Result<SizeMap, Fault> {
    let mut sizes = SizeMap::new();
    while let Some(end) = memchr::memmem::find(bytes, b"//\n") {
        let space = memchr::memchr(b' ', &bytes[..end]).ok_or_else(bad_reply)?;
        let size = text(&bytes[..space]).parse().ok();
        let known = sizes.entry(RepoPath::new(&bytes[space + 1..end])).or_insert(size);
        *known = known.and(size);
        bytes = &bytes[end + 3..];
    }
    Ok(sizes)
}

/// The output of `git diff-tree -z --raw --no-renames`.
pub(super) fn raw_diff(bytes: &[u8]) -> Result<ChangeSet, Fault> {
    let mut fields = fields(bytes);
    let mut changes = ChangeSet::new();
    while let Some(header) = fields.next() {
        let words: Vec<_> = header.split(|byte| *byte == b' ').collect();
        let [old_mode, new_mode, old_id, new_id, _] = words[..] else { return Err(bad_reply()) };
        let old_mode = old_mode.strip_prefix(b":").ok_or_else(bad_reply)?;
        let change = PathChange::new(version(old_mode, old_id)?, version(new_mode, new_id)?);
        changes.insert(RepoPath::new(fields.next().ok_or_else(bad_reply)?), change);
    }
    Ok(changes)
}

/// An entry of `git ls-tree -z`, or of `git ls-files -z --stage` with or without `-v`.
pub(super) struct ListedEntry {
    pub path: RepoPath,
    pub version: FileVersion,
    /// The letter from `-v`: `S` for skip-worktree, and lower case for assume-unchanged.
    pub tag: Option<u8>,
}

/// Skips the entries of folders.
pub(super) fn entries<'a>(
    fields: impl Iterator<Item = &'a [u8]>,
) -> Result<Vec<ListedEntry>, Fault> {
    let mut entries = Vec::new();
    for field in fields {
        let tab = memchr::memchr(b'\t', field).ok_or_else(bad_reply)?;
        let words: Vec<_> = field[..tab].split(|byte| *byte == b' ').collect();
        let (tag, mode, id) = match words[..] {
            [&[tag], mode, id, _] => (Some(tag), mode, id),
            [mode, id, [_]] | [mode, _, id] => (None, mode, id),
            _ => return Err(bad_reply()),
        };
        let path = RepoPath::new(&field[tab + 1..]);
        entries.extend(version(mode, id)?.map(|version| ListedEntry { path, version, tag }));
    }
    Ok(entries)
}

pub(super) fn versions<'a>(fields: impl Iterator<Item = &'a [u8]>) -> Result<VersionMap, Fault> {
    Ok(entries(fields)?.into_iter().map(|entry| (entry.path, entry.version)).collect())
}

/// `None` for a folder, and for the mode of zeros that a missing path has.
fn version(mode: &[u8], id: &[u8]) -> Result<Option<FileVersion>, Fault> {
    let Ok(mode) = text(mode).parse() else { return Ok(None) };
    Ok(Some(FileVersion { mode, id: ObjectId::parse(id)? }))
}

/// The output of `git diff-tree -z -M --raw --numstat`.
pub(super) fn file_changes(bytes: &[u8]) -> Vec<FileChange> {
    let mut fields = fields(bytes).map(text).peekable();
    let mut files = Vec::new();
    while let Some(header) = fields.next_if(|field| field.starts_with(':')) {
        let letter = header.rsplit(' ').next().and_then(|word| word.get(..1));
        let (status, renamed_from) = match letter {
            Some("A") => ("added", None),
            Some("D") => ("deleted", None),
            Some("R") => ("renamed", fields.next()),
            _ => ("modified", None),
        };
        let path = fields.next().unwrap_or_default();
        let status = status.to_owned();
        files.push(FileChange { path, status, renamed_from, ..Default::default() });
    }
    for file in &mut files {
        let line = fields.next().unwrap_or_default();
        let mut counts = line.split('\t').map(|count| count.parse().ok());
        file.added = counts.next().flatten();
        file.removed = counts.next().flatten();
        if file.renamed_from.is_some() {
            fields.nth(1);
        }
    }
    files
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn odd_names_and_renames_are_read() {
        let listing = b":0 1 a b A\0:a\tb\n\0:1 1 a b R90\0old\0new\0:1 1 a b M\0bin\0\
                        2\t0\t:a\tb\n\x001\t1\t\0old\0new\0-\t-\tbin\0";
        let files = file_changes(listing);
        let files: Vec<_> = files
            .iter()
            .map(|file| (&*file.path, &*file.status, file.renamed_from.as_deref(), file.added))
            .collect();
        assert_eq!(
            files,
            [
                (":a\tb\n", "added", None, Some(2)),
                ("new", "renamed", Some("old"), Some(1)),
                ("bin", "modified", None, None)
            ]
        );
    }

    #[test]
    fn a_file_that_cannot_be_read_has_no_size() {
        let sizes =
            sizes(b"? ./secret//\n4 ./secret//\n7 ./a\n1 b//\n9 ./repository///\n").unwrap();
        let sizes: Vec<_> = sizes.iter().map(|(path, size)| (path.to_string(), *size)).collect();
        let expected = [("a\n1 b", Some(7)), ("repository/", Some(9)), ("secret", None)];
        assert_eq!(sizes, expected.map(|(path, size)| (path.to_owned(), size)));
    }
}
