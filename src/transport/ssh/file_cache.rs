//! Caches a parsed file for all hosts of a fleet, and parses it again when it changes.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use dashmap::DashMap;

pub struct FileCache<T>(DashMap<PathBuf, (FileStamp, Arc<T>)>);

/// Differs once a file has been written, replaced or given another mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileStamp {
    inode: u64,
    size: u64,
    changed: (i64, i64),
}

impl FileStamp {
    pub fn of(path: &Path) -> io::Result<Self> {
        let file = path.metadata()?;
        let changed = (file.ctime(), file.ctime_nsec());
        Ok(Self { inode: file.ino(), size: file.size(), changed })
    }
}

impl<T> Default for FileCache<T> {
    fn default() -> Self {
        Self(DashMap::new())
    }
}

impl<T> FileCache<T> {
    pub fn get(&self, path: &Path, parse: impl FnOnce(&str) -> T) -> io::Result<Arc<T>> {
        let stamp = FileStamp::of(path)?;
        let entry = self.0.entry(path.to_owned());
        if let dashmap::Entry::Occupied(known) = &entry
            && known.get().0 == stamp
        {
            return Ok(known.get().1.clone());
        }
        let parsed = Arc::new(parse(&read(path)?));
        entry.insert((stamp, parsed.clone()));
        Ok(parsed)
    }
}

/// Accepts any encoding, since OpenSSH reads bytes. It does not turn a lone CR into a line end,
/// because `ssh` would read what follows as part of the same line, perhaps a comment.
pub fn read(path: &Path) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&std::fs::read(path)?).into_owned())
}
