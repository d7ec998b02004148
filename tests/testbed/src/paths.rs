//! Where the test fleet keeps its files and finds its programs.

use std::path::{Path, PathBuf};

use tempfile::TempDir;

/// A folder under Cargo's target folder, removed when dropped.
///
/// Not under `/tmp`, which Codex's sandbox lets every turn write to.
pub fn scratch() -> TempDir {
    let parent = target().join("tmp");
    std::fs::create_dir_all(&parent).unwrap();
    tempfile::Builder::new().prefix("bed").tempdir_in(parent).unwrap()
}

/// An installed program, by its full path.
pub(crate) fn system(name: &str) -> PathBuf {
    ["/usr/bin", "/bin", "/usr/sbin", "/usr/local/bin"]
        .iter()
        .map(|folder| Path::new(folder).join(name))
        .find(|path| path.exists())
        .unwrap_or_else(|| panic!("{name} is not installed; run `make setup`"))
}

/// Writes a file, making its folders.
pub(crate) fn write(path: &Path, contents: impl AsRef<[u8]>) {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, contents).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
}

/// One word for `sh`.
pub(crate) fn quote(word: impl AsRef<std::ffi::OsStr>) -> String {
    shlex::try_quote(word.as_ref().to_str().unwrap()).unwrap().into_owned()
}

/// `target/debug`, or its like.
fn profile() -> PathBuf {
    let program = std::env::current_exe().unwrap();
    let folder = program.parent().unwrap();
    if folder.ends_with("deps") { folder.parent().unwrap() } else { folder }.to_owned()
}

fn target() -> PathBuf {
    profile().parent().unwrap().to_owned()
}
