//! Reads a folder without git, so that the model can compare results with the expected folders.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// Each file and link by its path, as its kind and content. `.git` and empty folders do not count.
#[derive(Clone, PartialEq)]
pub struct FolderContents(BTreeMap<String, String>);

impl FolderContents {
    pub fn read(top: &Path) -> Self {
        let mut files = BTreeMap::new();
        let mut folders = vec![top.to_owned()];
        while let Some(folder) = folders.pop() {
            for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
                let metadata = path.symlink_metadata().unwrap();
                let name = path.strip_prefix(top).unwrap().to_str().unwrap().to_owned();
                if path.ends_with(".git") {
                    continue;
                } else if metadata.is_dir() {
                    folders.push(path);
                } else if metadata.is_symlink() {
                    files.insert(name, format!("link {}", path.read_link().unwrap().display()));
                } else {
                    let kind =
                        if metadata.permissions().mode() & 0o100 == 0 { "file" } else { "program" };
                    files.insert(
                        name,
                        format!("{kind} {}", std::fs::read(&path).unwrap().escape_ascii()),
                    );
                }
            }
        }
        Self(files)
    }

    pub fn differing_paths(&self, other: &Self) -> BTreeSet<String> {
        let paths = self.0.keys().chain(other.0.keys());
        paths.filter(|path| self.0.get(*path) != other.0.get(*path)).cloned().collect()
    }

    #[track_caller]
    pub fn assert_equals(&self, expected: &Self, what: &str) {
        let describe = |path: &String| {
            format!(
                "\n{path:?}\n  is        {:?}\n  should be {:?}",
                self.0.get(path),
                expected.0.get(path)
            )
        };
        let differences: String = self.differing_paths(expected).iter().map(describe).collect();
        assert!(differences.is_empty(), "{what}:{differences}");
    }
}
