//! `put`, `get`, `job get`, `--attach` and `install --codex`.

mod attach;
mod codex;
mod copies;
mod faults;

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use testbed::FinishedCommand;

/// The type, mode and contents of everything below a folder. A link's contents are its target.
type FolderContents = BTreeMap<PathBuf, (u32, Vec<u8>)>;

fn contents_of(folder: &Path) -> FolderContents {
    let describe = |entry: walkdir::DirEntry| {
        let metadata = entry.path().symlink_metadata().unwrap();
        let contents = match std::fs::read_link(entry.path()) {
            Ok(target) => target.into_os_string().into_encoded_bytes(),
            Err(_) if metadata.is_file() => std::fs::read(entry.path()).unwrap(),
            Err(_) => Vec::new(),
        };
        (entry.path().strip_prefix(folder).unwrap().to_owned(), (metadata.mode(), contents))
    };
    walkdir::WalkDir::new(folder).into_iter().map(Result::unwrap).map(describe).collect()
}

#[track_caller]
fn assert_same(actual: &FolderContents, expected: &FolderContents) {
    let paths = actual.keys().chain(expected.keys());
    let differing: Vec<_> = paths.filter(|path| actual.get(*path) != expected.get(*path)).collect();
    assert!(differing.is_empty(), "these differ: {differing:?}");
}

/// `copied`, `unchanged` and `bytes` of each entry.
#[track_caller]
fn counts(run: FinishedCommand) -> Vec<[u64; 3]> {
    let of = |entry: &serde_json::Value| {
        ["copied", "unchanged", "bytes"].map(|key| entry["result"][key].as_u64().unwrap())
    };
    run.ok().results().iter().map(of).collect()
}

fn random_bytes(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}
