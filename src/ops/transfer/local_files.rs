//! The files on this machine that a transfer sends, or compares with a host's.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use futures::FutureExt;
use sha2::Digest;

use super::listing::{FileFingerprint, FileInfo, FileKind, FileListing, check_entry_count};
use crate::protocol::{Fault, FaultCode};

/// Files, folders and links, each under the relative path that its copy is to have. Only their names
/// and sizes are held. A file is hashed at most once, however many hosts it is compared with.
#[derive(Clone, Default)]
pub struct LocalFiles {
    pub(super) entries: BTreeMap<PathBuf, Arc<LocalFile>>,
}

pub(super) struct LocalFile {
    pub path: PathBuf,
    pub info: FileInfo,
    modified: Option<SystemTime>,
    fingerprint: OnceLock<Option<FileFingerprint>>,
}

impl LocalFiles {
    /// Each source under its own name. `.` and `folder/.` stand for what the folder holds.
    pub fn of(sources: &[PathBuf]) -> Result<Self, Fault> {
        let mut files = Self::default();
        for source in sources {
            files.add(source, Path::new(own_name(source).unwrap_or_default()))?;
        }
        Ok(files)
    }

    /// Adds `source` and all that it holds, as the relative path `name`. If `source` is a link, it
    /// is followed. Folders in `name` that have not been added are made private, if they are missing.
    pub fn add(&mut self, source: &Path, name: &Path) -> Result<(), Fault> {
        let top = fs::metadata(source).map_err(|error| Fault::storage(source, error))?;
        if !top.is_file() && !top.is_dir() {
            return Err(Fault::storage(source, "it is neither a file nor a folder"));
        }
        for entry in walkdir::WalkDir::new(source) {
            let unreadable = |error: walkdir::Error| {
                let cause = error.io_error().map(io::Error::to_string).unwrap_or_default();
                Fault::storage(error.path().unwrap_or(source), cause)
            };
            let entry = entry.map_err(unreadable)?;
            let below = entry.path().strip_prefix(source).expect("the walk stays below its start");
            let metadata = match entry.depth() {
                0 => top.clone(),
                _ => fs::symlink_metadata(entry.path())
                    .map_err(|error| Fault::storage(entry.path(), error))?,
            };
            let name: PathBuf = name.components().chain(below.components()).collect();
            let file = Arc::new(LocalFile::new(entry.into_path(), &metadata));
            if self.entries.insert(name.clone(), file).is_some() {
                let message = format!("two of the files would be copied to {}", name.display());
                return Err(Fault::new(FaultCode::BadRequest, message));
            }
            check_entry_count(self.entries.len())?;
        }
        self.entries.remove(Path::new(""));
        Ok(())
    }

    /// The one file `source`, to be copied as the program `name` whatever its own mode is.
    pub fn program(source: &Path, name: &str) -> Result<Self, Fault> {
        let metadata = fs::metadata(source).map_err(|error| Fault::storage(source, error))?;
        let mut file = LocalFile::new(source.to_owned(), &metadata);
        file.info.mode = 0o755;
        Ok(Self { entries: [(name.into(), Arc::new(file))].into() })
    }

    /// The size of all files together.
    pub fn bytes(&self) -> u64 {
        self.entries.values().map(|file| file.info.size).sum()
    }

    pub(super) fn listing(&self) -> FileListing {
        self.entries.iter().map(|(name, file)| (name.clone(), file.info)).collect()
    }

    /// The entries that may equal those of the other side.
    pub(super) fn comparable_with(&self, other: &FileListing) -> Self {
        let entries = self.entries.iter().filter(|(name, file)| {
            other.get(*name).is_some_and(|other| file.info.may_equal(other))
        });
        Self { entries: entries.map(|(name, file)| (name.clone(), file.clone())).collect() }
    }

    /// Hashes the files while `theirs` is awaited. Returns that, and the entries that equal it.
    pub(super) async fn find_equal(
        &self,
        theirs: impl Future<Output = Result<BTreeMap<PathBuf, FileFingerprint>, Fault>>,
    ) -> Result<(BTreeMap<PathBuf, FileFingerprint>, BTreeSet<PathBuf>), Fault> {
        let files: Vec<_> = self.entries.values().cloned().collect();
        let hash_all = move || files.iter().for_each(|file| _ = file.fingerprint());
        let (theirs, ()) = tokio::try_join!(theirs, super::blocking(hash_all).map(Ok))?;
        let is_equal = |(name, fingerprint): &(&PathBuf, &FileFingerprint)| {
            self.entries.get(*name).and_then(|file| file.fingerprint()) == Some(fingerprint)
        };
        let equal = theirs.iter().filter(is_equal).map(|(name, _)| name.clone()).collect();
        Ok((theirs, equal))
    }
}

impl LocalFile {
    pub fn new(path: PathBuf, metadata: &Metadata) -> Self {
        let info = FileInfo::new(metadata.mode(), metadata.len());
        Self { path, info, modified: metadata.modified().ok(), fingerprint: OnceLock::new() }
    }

    /// Fails if the file has been written since it was listed.
    pub fn check_unchanged(&self, file: &File) -> io::Result<()> {
        let now = file.metadata()?;
        match (now.len(), now.modified().ok()) == (self.info.size, self.modified) {
            true => Ok(()),
            false => Err(io::Error::other("it changed while it was being copied")),
        }
    }

    fn fingerprint(&self) -> Option<&FileFingerprint> {
        let read = || match self.info.kind {
            FileKind::Link => Ok(fs::read_link(&self.path)?.into_os_string().into_vec()),
            _ => sha256_of(File::open(&self.path)?).map(String::into_bytes),
        };
        self.fingerprint.get_or_init(|| read().ok()).as_ref()
    }
}

/// `None` for a path such as `.` or `folder/.`.
pub(super) fn own_name(source: &Path) -> Option<&OsStr> {
    source.file_name().filter(|_| !source.as_os_str().as_encoded_bytes().ends_with(b"/."))
}

/// The SHA-256 of all that `reader` gives, in hexadecimal.
pub fn sha256_of(mut reader: impl Read) -> io::Result<String> {
    let mut hash = sha2::Sha256::new();
    let mut buffer = vec![0; 64 << 10];
    loop {
        match reader.read(&mut buffer)? {
            0 => return Ok(data_encoding::HEXLOWER.encode(&hash.finalize())),
            length => hash.update(&buffer[..length]),
        }
    }
}
