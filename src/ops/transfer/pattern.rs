//! The patterns that choose a host's files for a download.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use super::listing::parse_path;
use super::shell::path_word;
use crate::protocol::Fault;
use crate::text::quote;

/// A relative path, which may have the shell's `*`, `?` and `[…]`, and `**` for any depth of folders.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FilePattern {
    text: String,
    /// Set if the pattern has `**`, which `sh` lacks. The host then prints too much, and this chooses.
    deep: Option<glob::Pattern>,
}

impl FromStr for FilePattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.is_empty() || text.starts_with("~/") || parse_path(text.as_bytes()).is_err() {
            return Err("it must be a relative path that stays in the folder".to_owned());
        }
        let mut names: Vec<_> = text.split('/').filter(|name| !["", "."].contains(name)).collect();
        // A folder is copied with all that it holds.
        while names.pop_if(|name| *name == "**").is_some() {}
        let text = if names.is_empty() { ".".to_owned() } else { names.join("/") };
        let deep = names.contains(&"**").then(|| glob::Pattern::new(&text));
        Ok(Self { deep: deep.transpose().map_err(|error| error.msg)?, text })
    }
}

impl std::fmt::Display for FilePattern {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.text.fmt(f)
    }
}

impl FilePattern {
    /// Splits a path on a host into the folder that holds what it names, and a pattern below that.
    pub fn split(path: &str) -> Result<(String, Self), String> {
        let trimmed = path.trim_end_matches('/');
        if path.is_empty() {
            return Err("it is empty".to_owned());
        } else if trimmed == "~" || matches!(trimmed.rsplit('/').next(), Some("" | "..")) {
            return Ok((path.to_owned(), ".".parse()?));
        }
        let literal = &trimmed[..trimmed.find(['*', '?']).unwrap_or(trimmed.len())];
        let (folder, pattern) = trimmed.split_at(literal.rfind('/').map_or(0, |slash| slash + 1));
        Ok((folder.to_owned(), pattern.parse()?))
    }

    /// The command that prints the paths which may match.
    pub(super) fn command(&self) -> Vec<u8> {
        if self.deep.is_none() {
            return [&b"print_matches "[..], &path_word(&self.text)].concat();
        }
        let start: PathBuf = self.text.split('/').take_while(|name| *name != "**").collect();
        let name = quote(self.text.rsplit('/').next().unwrap_or_default());
        [b"print_deep_matches", &path_word(start)[..], name.as_bytes()].join(&b' ')
    }

    /// The matches among what that command has printed.
    pub(super) fn matches(&self, printed: &[u8]) -> Result<Vec<PathBuf>, Fault> {
        let as_in_a_shell = glob::MatchOptions {
            require_literal_separator: true,
            require_literal_leading_dot: true,
            case_sensitive: true,
        };
        let is_match = |path: &Path| {
            let deep = self.deep.as_ref();
            deep.is_none_or(|deep| deep.matches_with(&path.to_string_lossy(), as_in_a_shell))
        };
        // Some shells match `.*` with the folder itself and with its parent.
        let is_dots = |path: &[u8]| {
            let mut names = path.split(|byte| *byte == b'/').skip(1);
            self.text != "." && names.any(|name| matches!(name, b"." | b".."))
        };
        let printed = printed.split(|byte| *byte == 0).filter(|path| !path.is_empty());
        let paths = printed.filter(|path| !is_dots(path)).map(parse_path);
        paths.filter(|path| path.as_deref().map_or(true, is_match)).collect()
    }
}
