//! Paths relative to the top of a checkout, and sets of them. A path is bytes, since git allows any.
//! A folder's path ends in `/`.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

/// Folders and files that a tool can make again, so they do not count as a task's work. The two in
/// `.codex` hold the deferred queue, which a toybox writes during a turn.
pub(super) const CACHE_NAMES: &str = "node_modules bower_components .pnpm-store .yarn .npm .next \
    .nuxt .svelte-kit .turbo .parcel-cache .vite .angular .eslintcache *.tsbuildinfo .nyc_output \
    __pycache__ *.pyc *.egg-info .eggs .venv venv .tox .nox .pytest_cache .mypy_cache .ruff_cache \
    .hypothesis .ipynb_checkpoints .coverage .pixi vendor/bundle .bundle .gradle .m2 Pods .build \
    _build .dart_tool .terraform .stack-work dist-newstyle .zig-cache .direnv .ccache .cache \
    .DS_Store .codex/workspace .codex/workbench";

/// Cache names that source folders have too. Such a folder is a cache only if git lists it whole, so
/// an ignored `src/target/notes` counts as work.
pub(super) const AMBIGUOUS_CACHE_NAMES: &str = "target vendor deps";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub(super) struct RepoPath(Vec<u8>);

pub(super) type PathSet = BTreeSet<RepoPath>;

impl RepoPath {
    /// Takes a path as git or `find` prints it.
    pub fn new(bytes: &[u8]) -> Self {
        Self(bytes.strip_prefix(b"./").unwrap_or(bytes).to_vec())
    }

    pub fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.0))
    }

    pub fn is_folder(&self) -> bool {
        self.0.ends_with(b"/")
    }

    pub fn to_folder(&self) -> Self {
        Self([&self.0[..], b"/"].concat())
    }

    pub fn names(&self) -> impl DoubleEndedIterator<Item = &[u8]> {
        self.0.strip_suffix(b"/").unwrap_or(&self.0).split(|byte| *byte == b'/')
    }

    /// The path's ancestor folders, the outermost first.
    pub fn folders(&self) -> impl Iterator<Item = Self> {
        let inner = &self.0[..self.0.len().saturating_sub(1)];
        memchr::memchr_iter(b'/', inner).map(|slash| Self(self.0[..=slash].to_vec()))
    }

    /// Whether the set has this path or one of its ancestor folders.
    pub fn is_within(&self, set: &PathSet) -> bool {
        set.contains(self) || self.folders().any(|folder| set.contains(&folder))
    }

    /// Whether the set has this path or a path below it.
    pub fn holds_any(&self, set: &PathSet) -> bool {
        let next = set.range(self..).next();
        next.is_some_and(|next| next == self || (self.is_folder() && next.0.starts_with(&self.0)))
    }

    pub fn is_cache(&self) -> bool {
        let path = self.to_string();
        let path = path.trim_end_matches('/');
        // A match is a whole name, or with `*` the end of one.
        let ends_with = |path: &str, name: &str| match name.strip_prefix('*') {
            Some(ending) => path.ends_with(ending),
            None => {
                path.strip_suffix(name).is_some_and(|rest| rest.is_empty() || rest.ends_with('/'))
            }
        };
        let mut prefixes = path.match_indices('/').map(|(slash, _)| &path[..slash]).chain([path]);
        prefixes.any(|prefix| CACHE_NAMES.split(' ').any(|name| ends_with(prefix, name)))
            || AMBIGUOUS_CACHE_NAMES.split(' ').any(|name| ends_with(path, name))
    }

    /// Whether the path names a file inside a checkout, and outside `.git` on every file system.
    pub fn is_safe_to_write(&self) -> bool {
        // In a name, HFS+ ignores some invisible characters, and NTFS trailing dots and spaces.
        let is_git = |name: &[u8]| {
            let name = String::from_utf8_lossy(name).to_lowercase();
            let is_invisible =
                |letter: char| matches!(letter, '\u{200c}'..='\u{206f}' | '\u{feff}');
            let name = name.replace(is_invisible, "");
            matches!(name.trim_end_matches(['.', ' ']), ".git" | "git~1")
        };
        let is_plain = |name: &[u8]| !matches!(name, b"" | b"." | b"..") && !is_git(name);
        !self.is_folder() && !self.0.contains(&0) && self.names().all(is_plain)
    }

    /// A pathspec with git's magic words, such as `exclude,literal`.
    pub fn pathspec(&self, magic: &str) -> Vec<u8> {
        [b":(", magic.as_bytes(), b")", &self.0].concat()
    }
}

impl AsRef<[u8]> for RepoPath {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl std::fmt::Display for RepoPath {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&String::from_utf8_lossy(&self.0))
    }
}

/// In a record, `%` and each byte that is not UTF-8 are written as `%XX`.
impl From<RepoPath> for String {
    fn from(path: RepoPath) -> Self {
        let mut text = Self::new();
        for chunk in path.0.utf8_chunks() {
            text += &chunk.valid().replace('%', "%25");
            for byte in chunk.invalid() {
                write!(text, "%{byte:02X}").expect("a String takes any text");
            }
        }
        text
    }
}

impl From<String> for RepoPath {
    fn from(text: String) -> Self {
        let mut parts = text.split('%');
        let mut bytes = parts.next().unwrap_or_default().as_bytes().to_vec();
        for part in parts {
            let (hex, rest) = part.split_at_checked(2).unwrap_or(("", part));
            bytes.extend(u8::from_str_radix(hex, 16));
            bytes.extend(rest.as_bytes());
        }
        Self(bytes)
    }
}

/// The paths for display. If there are over 50, ancestor folders replace the paths in them.
pub(super) fn summarize<'a>(paths: impl IntoIterator<Item = &'a RepoPath>) -> Vec<String> {
    const LIMIT: usize = 50;
    let mut paths: PathSet = paths.into_iter().cloned().collect();
    for depth in (0..8).rev() {
        if paths.len() <= LIMIT {
            break;
        }
        let shorten = |path: &RepoPath| path.folders().nth(depth).unwrap_or_else(|| path.clone());
        paths = paths.iter().map(shorten).collect();
    }
    let is_outermost = |path: &&RepoPath| !path.folders().any(|folder| paths.contains(&folder));
    paths.iter().filter(is_outermost).map(RepoPath::to_string).collect()
}

/// At most ten of the paths, one a line, for a message.
pub(super) fn list<'a>(paths: impl IntoIterator<Item = &'a RepoPath>) -> String {
    let names: Vec<_> = paths.into_iter().map(RepoPath::to_string).collect();
    let mut lines: Vec<_> = names.iter().take(10).map(|name| name.replace('\n', "\\n")).collect();
    if names.len() > lines.len() {
        lines.push(format!("and {} more", names.len() - lines.len()));
    }
    lines.join("\n")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn path(text: &str) -> RepoPath {
        RepoPath::new(text.as_bytes())
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn any_bytes_survive_a_record(bytes in prop::collection::vec(prop_oneof![any::<u8>(), Just(b'%')], 0..12)) {
            let json = serde_json::to_string(&RepoPath(bytes.clone())).unwrap();
            prop_assert_eq!(serde_json::from_str::<RepoPath>(&json).unwrap().0, bytes);
        }
    }

    #[test]
    fn a_path_that_leaves_the_checkout_or_enters_git_is_not_written() {
        for bad in
            ["", "/a", "../a", "a/../b", "a//b", "a/", ".git/x", "a/.GIT/x", ".g\u{200c}it/x"]
        {
            assert!(!path(bad).is_safe_to_write(), "{bad}");
        }
        for good in ["a", ".gitignore", "a/.github/b", "-rf", "名/.git名"] {
            assert!(path(good).is_safe_to_write(), "{good}");
        }
    }

    #[test]
    fn a_folder_covers_its_files_and_no_neighbour() {
        let set = PathSet::from([path("out/"), path("a.log")]);
        assert!(path("out/a/b").is_within(&set) && path("a.log").is_within(&set));
        assert!(!path("output").is_within(&set) && !path("a.log2").is_within(&set));
        assert!(path("src/").holds_any(&[path("src-2"), path("src/a")].into()));
        assert!(!path("src").holds_any(&[path("src-2")].into()));
    }

    #[test]
    fn a_cache_is_known_by_whole_names() {
        for cache in
            ["a/node_modules/b", "a/b.pyc", ".codex/workspace/q", "app/target/", "vendor/bundle/"]
        {
            assert!(path(cache).is_cache(), "{cache}");
        }
        for work in ["my_node_modules/", ".codex/skills/", "src/target/notes", "retarget/"] {
            assert!(!path(work).is_cache(), "{work}");
        }
    }

    #[test]
    fn many_paths_are_summarized_by_their_folders() {
        let paths: Vec<_> =
            (0..200).map(|index| path(&format!("a/b/{index}"))).chain([path("c")]).collect();
        assert_eq!(summarize(&paths), ["a/b/", "c"]);
    }
}
