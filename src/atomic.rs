//! Rewrites a user's file atomically, so that a reader sees either the old contents or the new.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, fchown};
use std::path::{Path, PathBuf};

/// Follows symlinks, keeps owner and mode, and syncs. A new file and its new folders are private.
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let path = follow_links(path)?;
    // Check these two cases here, because the rename would replace a device or a read-only file.
    let old = match fs::metadata(&path) {
        Ok(old) if !old.is_file() => return Err(io::Error::other("it is not a regular file")),
        Ok(old) if old.permissions().readonly() => {
            return Err(io::Error::new(ErrorKind::PermissionDenied, "it is read-only"));
        }
        Ok(old) => Some(old),
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        Err(error) => return Err(error),
    };

    let folder = create_parent(&path)?;
    let mut new = tempfile::NamedTempFile::new_in(folder)?;
    if let Some(old) = old {
        // Only root can set the owner. Other accounts can still set a group that they belong to.
        let _ = fchown(&new, Some(old.uid()), None);
        let _ = fchown(&new, None, Some(old.gid()));
        new.as_file().set_permissions(old.permissions())?;
    }
    new.write_all(bytes)?;
    new.as_file().sync_all()?;
    new.persist(&path)?;
    // Ignore a failure: the file is already replaced, and some network file systems cannot sync a folder.
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
    Ok(())
}

/// Makes other editors of `path` wait until the result is dropped. Take the lock before reading the file.
///
/// The lock is on the folder, because [`replace`] swaps the file for another. Hold one lock at a time:
/// a second one, for a file in the same folder, would deadlock.
pub fn lock(path: &Path) -> io::Result<File> {
    let folder = File::open(create_parent(&follow_links(path)?)?)?;
    // NFS cannot lock a folder. An edit there is still atomic, but concurrent edits are not serialized.
    let _ = folder.lock();
    Ok(folder)
}

fn create_parent(path: &Path) -> io::Result<&Path> {
    let folder = path.parent().unwrap_or(path);
    fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    Ok(folder)
}

/// The same limit as Linux has.
const MAX_SYMLINKS: usize = 40;

/// Unlike `canonicalize`, this also follows a link whose target does not exist yet.
fn follow_links(path: &Path) -> io::Result<PathBuf> {
    let mut path = std::path::absolute(path)?;
    for _ in 0..MAX_SYMLINKS {
        let Ok(target) = fs::read_link(&path) else { return Ok(path) };
        path.pop();
        path.push(target);
    }
    Err(rustix::io::Errno::LOOP.into())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};
    use std::os::unix::net::UnixListener;

    use super::*;

    fn mode(path: &Path) -> u32 {
        fs::metadata(path).unwrap().mode() & 0o7777
    }

    #[test]
    fn a_symlink_and_the_file_mode_are_kept() {
        let folder = tempfile::tempdir().unwrap();
        let [link, file] = ["link", "dotfiles/file"].map(|name| folder.path().join(name));
        symlink("dotfiles/file", &link).unwrap();

        replace(&link, b"one").unwrap();
        assert_eq!((mode(&file), mode(file.parent().unwrap())), (0o600, 0o700));

        fs::set_permissions(&file, PermissionsExt::from_mode(0o664)).unwrap();
        let reader = File::open(&file).unwrap();
        replace(&link, b"two").unwrap();
        assert!(link.is_symlink());
        assert_eq!((fs::read(&file).unwrap(), mode(&file)), (b"two".to_vec(), 0o664));
        assert_eq!(io::read_to_string(reader).unwrap(), "one");
        assert_eq!(fs::read_dir(file.parent().unwrap()).unwrap().count(), 1);
    }

    #[test]
    fn a_read_only_file_a_socket_and_a_link_loop_are_refused() {
        let folder = tempfile::tempdir().unwrap();
        let [read_only, socket, looping_link] =
            ["frozen", "socket", "circle"].map(|name| folder.path().join(name));
        fs::write(&read_only, "old").unwrap();
        fs::set_permissions(&read_only, PermissionsExt::from_mode(0o444)).unwrap();
        UnixListener::bind(&socket).unwrap();
        symlink("circle", &looping_link).unwrap();

        for (path, why) in [
            (&read_only, "read-only"),
            (&socket, "not a regular file"),
            (&looping_link, "symbolic links"),
        ] {
            let error = replace(path, b"new").unwrap_err().to_string();
            assert!(error.contains(why), "{error}");
        }
        assert_eq!(fs::read(&read_only).unwrap(), b"old");
    }

    #[test]
    fn concurrent_edits_under_the_lock_are_all_kept() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        std::thread::scope(|scope| {
            for _ in 0..16 {
                scope.spawn(|| {
                    let _lock = lock(&path).unwrap();
                    let old = fs::read_to_string(&path).unwrap_or_default();
                    replace(&path, (old + "x").as_bytes()).unwrap();
                });
            }
        });
        assert_eq!(fs::read(&path).unwrap().len(), 16);
    }
}
