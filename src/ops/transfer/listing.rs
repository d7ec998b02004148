//! What is known of the files on one side of a transfer, and the steps that ask a host for it.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use super::shell::{ShellText, TransferShell, batches, path_word, path_words};
use crate::protocol::{Fault, FaultCode};

/// The most files, folders and links in one transfer.
const ENTRY_LIMIT: usize = 200_000;

/// By relative path, so a folder comes before what it holds.
pub(super) type FileListing = BTreeMap<PathBuf, FileInfo>;

/// A file's SHA-256 in hexadecimal, or a link's target.
pub(super) type FileFingerprint = Vec<u8>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct FileInfo {
    pub kind: FileKind,
    /// The permissions, without the set-id and sticky bits.
    pub mode: u32,
    pub size: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub(super) enum FileKind {
    File,
    Folder,
    Link,
    #[strum(to_string = "device, socket or pipe")]
    Special,
}

impl FileInfo {
    /// `mode` is the whole of `st_mode`, whose values are the same on every Unix.
    pub fn new(mode: u32, size: u64) -> Self {
        let (kind, size) = match mode & 0o170_000 {
            0o100_000 => (FileKind::File, size),
            0o040_000 => (FileKind::Folder, 0),
            0o120_000 => (FileKind::Link, 0),
            _ => (FileKind::Special, 0),
        };
        Self { kind, mode: mode & 0o777, size }
    }

    /// Whether only their fingerprints can tell the two apart.
    pub fn may_equal(&self, other: &Self) -> bool {
        matches!(self.kind, FileKind::File | FileKind::Link)
            && (self.kind, self.size) == (other.kind, other.size)
    }
}

pub(super) fn check_entry_count(count: usize) -> Result<(), Fault> {
    if count <= ENTRY_LIMIT {
        return Ok(());
    }
    let message = format!("there are over {ENTRY_LIMIT} files and folders to copy");
    Err(Fault::new(FaultCode::TooLarge, message).hint("copy them in parts, or as one archive"))
}

/// A path that a host has printed. It is refused unless it lies below the current folder.
pub(super) fn parse_path(bytes: &[u8]) -> Result<PathBuf, Fault> {
    let path = Path::new(OsStr::from_bytes(bytes));
    let names = path.components().filter(|part| *part != Component::CurDir);
    if bytes.contains(&0) || !names.clone().all(|part| matches!(part, Component::Normal(_))) {
        let message = format!("the host named {path:?}, which is outside the folder");
        return Err(Fault::new(FaultCode::BadReply, message));
    }
    Ok(names.collect())
}

/// Parses what `describe` prints. Of two lines for one path, the later counts.
pub(super) fn parse_listing(mut text: &[u8]) -> Result<FileListing, Fault> {
    let mut listing = FileListing::new();
    while !text.is_empty() {
        let (info, path, rest) = parse_line(text).ok_or_else(|| {
            Fault::new(FaultCode::BadReply, "the host's `stat` printed other text")
        })?;
        listing.insert(parse_path(path)?, info);
        check_entry_count(listing.len())?;
        text = rest;
    }
    listing.remove(Path::new(""));
    Ok(listing)
}

fn parse_line(text: &[u8]) -> Option<(FileInfo, &[u8], &[u8])> {
    let end = memchr::memmem::find(text, b"//\n")?;
    let mut fields = text[..end].splitn(3, |byte| *byte == b' ');
    let mut number = |radix| u64::from_str_radix(str::from_utf8(fields.next()?).ok()?, radix).ok();
    let info = FileInfo::new(number(16)?.try_into().ok()?, number(10)?);
    Some((info, fields.next()?, &text[end + 3..]))
}

/// The fingerprints of these files and links on the host. One that cannot be read is left out.
pub(super) async fn host_fingerprints(
    shell: &mut TransferShell,
    entries: Vec<(&Path, FileKind)>,
) -> Result<BTreeMap<PathBuf, FileFingerprint>, Fault> {
    let of_kind = |kind| entries.iter().filter(move |entry| entry.1 == kind).map(|entry| entry.0);
    let links: Vec<_> = of_kind(FileKind::Link).collect();
    // Hashes are matched to files by their order, so a name that takes several lines goes alone.
    let (alone, together): (Vec<_>, Vec<_>) =
        of_kind(FileKind::File).partition(|path| path.as_os_str().as_bytes().contains(&b'\n'));
    let groups: Vec<_> =
        batches(&together, |path| path.as_os_str().len()).chain(alone.chunks(1)).collect();

    let mut step = ShellText::default();
    for group in &groups {
        step.line([&b"print_hashes "[..], &path_words(*group).join(&b' ')].concat()).end_record();
    }
    for link in &links {
        step.line([&b"readlink "[..], &path_word(link)].concat()).end_record();
    }
    if !entries.is_empty() {
        shell.send(step).await;
    }

    let mut fingerprints = BTreeMap::new();
    for group in groups {
        let record = shell.record().await?;
        let lines: Vec<_> = record.split_inclusive(|byte| *byte == b'\n').collect();
        if lines.len() < group.len() {
            continue;
        }
        for (path, line) in group.iter().zip(lines) {
            // A backslash starts the line if the tool has escaped the name.
            let hash = line.strip_prefix(b"\\").unwrap_or(line).get(..64);
            fingerprints.extend(hash.map(|hash| (path.to_path_buf(), hash.to_vec())));
        }
    }
    for link in links {
        let record = shell.record().await?;
        let target = record.strip_suffix(b"\n").filter(|target| target.len() <= 4096);
        fingerprints.extend(target.map(|target| (link.to_owned(), target.to_vec())));
    }
    Ok(fingerprints)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(512))]

        #[test]
        fn every_path_of_a_listing_lies_below_the_folder(
            paths in prop::collection::vec("(\\.|\\.\\.|/|a|\n|\0| ){0,8}", 1..3),
        ) {
            let text: String = paths.iter().map(|path| format!("81a4 3 {path}//\n")).collect();
            for path in parse_listing(text.as_bytes()).unwrap_or_default().keys() {
                let names: Vec<_> = path.to_str().unwrap().split('/').collect();
                prop_assert!(names.iter().all(|name| !["", ".", ".."].contains(name)), "{path:?}");
            }
        }
    }

    #[test]
    fn a_listing_keeps_odd_names_and_drops_set_id_bits() {
        let listing =
            parse_listing(b"41ed 4096 .//\n89ed 12 ./a b\n\xff//\na1ff 3 .//l//\n").unwrap();
        let file = FileInfo { kind: FileKind::File, mode: 0o755, size: 12 };
        assert_eq!(listing[Path::new(OsStr::from_bytes(b"a b\n\xff"))], file);
        assert_eq!((listing.len(), listing[Path::new("l")].kind), (2, FileKind::Link));
    }
}
