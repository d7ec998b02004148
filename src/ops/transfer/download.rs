//! Fetches files from a host. The host only lists files and prints their contents. Every name that it
//! lists is checked here, and every file is made here, so it cannot write outside the destination.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tempfile::TempDir;

use super::blocking;
use super::listing::{
    FileFingerprint, FileKind, FileListing, check_entry_count, host_fingerprints, parse_listing,
    parse_path,
};
use super::local_files::{LocalFile, LocalFiles};
use super::pattern::FilePattern;
use super::plan::{TransferPlan, TransferSummary};
use super::shell::{
    ShellText, TransferShell, batches, checked, host_path_word, launch_folder, path_words,
};
use crate::protocol::{Fault, FaultCode};
use crate::session::{HostConnection, TransferMeter};
use crate::text::format_bytes;

/// How much a file, such as a log, may grow between being listed and being read.
const GROWTH_LIMIT: u64 = 256 << 20;

pub struct Download<'a> {
    /// The folder on the host: absolute, under `~`, or relative to the workspace.
    pub folder: &'a str,
    /// A match keeps its path below that folder.
    pub patterns: &'a [FilePattern],
    pub named_links: NamedLinks,
    /// The files go to `to/subfolder`, which is made if need be. No link in `subfolder` is followed.
    pub to: &'a Path,
    pub subfolder: &'a Path,
    pub meter: &'a TransferMeter,
}

/// What happens to a link that a pattern itself matches. A link inside a matched folder is always kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NamedLinks {
    Followed,
    Kept,
}

impl Download<'_> {
    pub async fn fetch(self, connection: &HostConnection) -> Result<TransferSummary, Fault> {
        let mut shell = TransferShell::start(connection, launch_folder(self.folder));
        let (matches, unmatched) = self.find_matches(&mut shell).await?;
        let source = Arc::new(self.list(&mut shell, &matches).await?);

        let root = make_root(self.to, self.subfolder)?;
        let existing = blocking({
            let root = root.clone();
            let source = source.clone();
            move || existing_files(&root, &source)
        });
        let existing = existing.await?;
        let comparable = existing.comparable_with(&source);
        let wanted = source.iter().filter(|(path, info)| {
            info.kind == FileKind::Link || comparable.entries.contains_key(*path)
        });
        let wanted = wanted.map(|(path, info)| (&**path, info.kind)).collect();
        let fingerprints = host_fingerprints(&mut shell, wanted);
        let (fingerprints, equal) = comparable.find_equal(fingerprints).await?;
        let plan = TransferPlan::new(&source, &existing.listing(), &equal)?;

        let path = root.display().to_string();
        let mut summary = TransferSummary { path, unmatched, ..plan.summary.clone() };
        let scratch = make_scratch(&root, &source, summary.bytes)?;
        self.meter.expect(summary.bytes);
        summary.bytes = self.receive(&mut shell, &plan.staged, scratch.path()).await?;
        checked(shell.finish().await?)?;
        blocking(move || place(&plan, &fingerprints, &scratch, &root)).await?;
        Ok(summary)
    }

    /// Returns the matched paths, and the patterns that matched none.
    async fn find_matches(
        &self,
        shell: &mut TransferShell,
    ) -> Result<(BTreeSet<PathBuf>, Vec<String>), Fault> {
        let mut step = ShellText::default();
        step.line(format!("enter {}", host_path_word(self.folder)));
        for pattern in self.patterns {
            step.line(pattern.command()).end_record();
        }
        shell.send(step).await;
        let mut matches = BTreeSet::new();
        let mut unmatched = Vec::new();
        for pattern in self.patterns {
            let found = pattern.matches(&shell.record().await?)?;
            unmatched.extend(found.is_empty().then(|| pattern.to_string()));
            matches.extend(found);
            check_entry_count(matches.len())?;
        }
        if matches.is_empty() {
            checked(shell.finish().await?)?;
            let folder = if self.folder.is_empty() { "the workspace" } else { self.folder };
            let message = format!("nothing in {folder} matches {}", unmatched.join(" or "));
            return Err(Fault::new(FaultCode::NotFound, message));
        }
        Ok((matches, unmatched))
    }

    /// Lists the matches, all that they hold, and the folders above them.
    async fn list(
        &self,
        shell: &mut TransferShell,
        matches: &BTreeSet<PathBuf>,
    ) -> Result<FileListing, Fault> {
        let (trees, each) = match self.named_links {
            NamedLinks::Followed => ("describe_trees -H", "describe -L"),
            NamedLinks::Kept => ("describe_trees ''", "describe"),
        };
        let named: BTreeSet<_> = matches.iter().flat_map(|path| path.ancestors()).collect();
        let outermost = matches
            .iter()
            .filter(|path| !path.ancestors().skip(1).any(|folder| matches.contains(folder)));
        let mut step = ShellText::default();
        step.batched(trees, &path_words(outermost), b"");
        step.batched(each, &path_words(named), b"").end_record();
        shell.send(step).await;
        let listing = parse_listing(&shell.record().await?)?;
        check_folders(&listing).map(|()| listing)
    }

    /// Writes the contents of the staged files into `scratch`, and returns their size.
    async fn receive(
        &self,
        shell: &mut TransferShell,
        staged: &FileListing,
        scratch: &Path,
    ) -> Result<u64, Fault> {
        let files: Vec<_> = staged.iter().filter(|(_, info)| info.kind == FileKind::File).collect();
        let mut step = ShellText::default();
        // One file needs no separator, so it can be fetched from a host whose disk is full.
        step.line(if files.len() > 1 { "make_separator" } else { ":" });
        for batch in batches(&files, |(path, _)| path.as_os_str().len()) {
            let words = path_words(batch.iter().map(|(path, _)| path));
            let words = words.join(&b" \"$separator\" "[..]);
            step.line([b"cat", &words[..], b"|| exit 1"].join(&b' ')).end_record();
        }
        shell.send(step).await;

        let mut total = 0;
        for (name, info) in files {
            let path = scratch.join(name);
            let failed = |error| cannot_write(name, error);
            let mut file = File::create_new(&path).map_err(failed)?;
            let limit = info.size.saturating_add(GROWTH_LIMIT).saturating_add(total);
            loop {
                let piece = shell.record_piece().await?;
                total += piece.bytes.len() as u64;
                if total > limit {
                    return Err(cannot_write(name, "the host sent far more than it had listed"));
                }
                file.write_all(&piece.bytes).map_err(failed)?;
                self.meter.advance(piece.bytes.len() as u64);
                if piece.is_last {
                    break;
                }
            }
            file.set_permissions(Permissions::from_mode(info.mode)).map_err(failed)?;
        }
        Ok(total)
    }
}

/// Fails unless every entry lies in a folder of the listing, and so none lies behind a link.
fn check_folders(listing: &FileListing) -> Result<(), Fault> {
    for path in listing.keys() {
        let folder = path.parent().filter(|folder| *folder != Path::new(""));
        let kind = |folder: &Path| listing.get(folder).map(|info| info.kind);
        if let Some(folder) = folder.filter(|folder| kind(folder) != Some(FileKind::Folder)) {
            let message = format!("{} is not a folder, and no link is followed", folder.display());
            return Err(Fault::new(FaultCode::TransferFailed, message));
        }
    }
    Ok(())
}

fn make_root(to: &Path, subfolder: &Path) -> Result<PathBuf, Fault> {
    let made = fs::create_dir_all(to).and_then(|()| std::path::absolute(to));
    let mut root = made.map_err(|error| Fault::storage(to, error))?;
    for name in &parse_path(subfolder.as_os_str().as_bytes())? {
        root.push(name);
        let made = fs::create_dir(&root);
        match fs::symlink_metadata(&root) {
            Ok(metadata) if metadata.is_dir() => {}
            Ok(_) => return Err(Fault::storage(&root, "it is a file or a link, and not a folder")),
            Err(error) => return Err(Fault::storage(&root, made.err().unwrap_or(error))),
        }
    }
    Ok(root)
}

/// What `root` has at the paths of `source`. It does not look behind a link.
fn existing_files(root: &Path, source: &FileListing) -> Result<LocalFiles, Fault> {
    let mut existing = LocalFiles::default();
    for name in source.keys() {
        let folder = name.parent().filter(|folder| *folder != Path::new(""));
        let kind = |folder: &Path| existing.entries.get(folder).map(|file| file.info.kind);
        if folder.is_some_and(|folder| kind(folder) != Some(FileKind::Folder)) {
            continue;
        }
        let path = root.join(name);
        match fs::symlink_metadata(&path) {
            Ok(metadata) => {
                existing.entries.insert(name.clone(), Arc::new(LocalFile::new(path, &metadata)));
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(Fault::storage(&path, error)),
        }
    }
    Ok(existing)
}

/// Makes the temporary folder, with every folder of `source` in it. On a disk that ignores case, a
/// link can then not be staged under another spelling of a folder's name.
fn make_scratch(root: &Path, source: &FileListing, bytes: u64) -> Result<TempDir, Fault> {
    let disk = rustix::fs::statvfs(root).map_err(|error| Fault::storage(root, error))?;
    let free = disk.f_bavail.saturating_mul(disk.f_frsize);
    // Some network disks report no size at all.
    if bytes > free && disk.f_blocks > 0 {
        let why =
            format!("the files need {}, and {} is free", format_bytes(bytes), format_bytes(free));
        return Err(Fault::storage(root, why));
    }
    let scratch = tempfile::Builder::new()
        .prefix(".codex-fleet-transfer.")
        .permissions(Permissions::from_mode(0o700))
        .tempdir_in(root)
        .map_err(|error| Fault::storage(root, error))?;
    for (name, _) in source.iter().filter(|(_, info)| info.kind == FileKind::Folder) {
        fs::create_dir(scratch.path().join(name)).map_err(|error| cannot_write(name, error))?;
    }
    Ok(scratch)
}

/// Completes the temporary folder, and then moves what it has into `root`.
fn place(
    plan: &TransferPlan,
    link_targets: &BTreeMap<PathBuf, FileFingerprint>,
    scratch: &TempDir,
    root: &Path,
) -> Result<(), Fault> {
    let set_mode = |path: PathBuf, mode| fs::set_permissions(path, Permissions::from_mode(mode));
    for (name, info) in &plan.staged {
        let path = scratch.path().join(name);
        let made = match (info.kind, link_targets.get(name)) {
            (FileKind::Link, Some(target)) => symlink(OsStr::from_bytes(target), path),
            (FileKind::Link, None) => Err(io::Error::other("the host could not read the link")),
            (FileKind::Folder, _) => set_mode(path, info.mode),
            _ => Ok(()),
        };
        made.map_err(|error| cannot_write(name, error))?;
    }
    for folder in &plan.unlocked {
        set_mode(root.join(folder), 0o700).map_err(|error| cannot_write(folder, error))?;
    }
    for name in plan.moves.values().flatten() {
        let moved = fs::rename(scratch.path().join(name), root.join(name));
        moved.map_err(|error| cannot_write(name, error))?;
    }
    for (mode, names) in &plan.modes {
        for name in names {
            // Setting a mode follows a link. Where case is ignored, one may have replaced the file.
            let path = root.join(name);
            let set = if path.is_symlink() { Ok(()) } else { set_mode(path, *mode) };
            set.map_err(|error| cannot_write(name, error))?;
        }
    }
    Ok(())
}

fn cannot_write(name: &Path, cause: impl std::fmt::Display) -> Fault {
    Fault::new(FaultCode::TransferFailed, format!("cannot write {}: {cause}", name.display()))
}
