//! Reads an ssh_config and the files that it includes, and splits each line as OpenSSH does.

use std::collections::BTreeSet;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::account::LocalAccount;
pub use super::resolved::SshConfigLine;
use crate::protocol::Fault;
use crate::transport::ssh::SshConfigSource;
use crate::transport::ssh::faults::bad_config;
use crate::transport::ssh::file_cache::{self, FileStamp};

const SYSTEM: &str = "/etc/ssh";
/// The depth limit is OpenSSH's. The next two are ours, and count all included files together.
const DEPTH_LIMIT: usize = 16;
const FILE_LIMIT: usize = 10_000;
const MIB_LIMIT: u64 = 8;

#[derive(Default)]
pub struct SshConfigTree {
    pub roots: Vec<SshConfigFile>,
    pub paths: BTreeSet<PathBuf>,
    /// Whether a file starts with a byte-order mark, which makes `ssh` fail.
    pub has_byte_order_mark: bool,
    /// Each glob that was followed, and what it found.
    searches: Vec<(String, Vec<(PathBuf, FileStamp)>)>,
    included_files: usize,
    included_bytes: u64,
}

pub struct SshConfigFile {
    pub path: PathBuf,
    pub statements: Vec<SshConfigStatement>,
}

pub struct SshConfigStatement {
    pub text: String,
    pub number: usize,
    pub line: SshConfigLine,
    pub included: Vec<SshConfigFile>,
}

/// The context in which the paths after `Include` are resolved.
#[derive(Clone, Copy)]
struct IncludeScope<'a> {
    account: &'a LocalAccount,
    folder: &'a str,
    depth: usize,
}

impl SshConfigTree {
    pub(super) fn read(config: &SshConfigSource, account: &LocalAccount) -> Result<Self, Fault> {
        let own = account.tilde("~/.ssh");
        let roots = match config {
            SshConfigSource::None => vec![],
            SshConfigSource::Usual => {
                vec![(format!("{own}/config"), &*own), (format!("{SYSTEM}/ssh_config"), SYSTEM)]
            }
            SshConfigSource::Path(path) => {
                path.metadata().map_err(|error| unreadable(path, &error))?;
                vec![(path.to_string_lossy().into_owned(), &*own)]
            }
        };
        let mut tree = Self::default();
        for (path, folder) in roots {
            for path in tree.find(glob::Pattern::escape(&path)) {
                if *config == SshConfigSource::Usual && folder != SYSTEM {
                    refuse_if_anyone_can_write(&path)?;
                }
                let file = tree.load(path, IncludeScope { account, folder, depth: 0 })?;
                tree.roots.push(file);
            }
        }
        Ok(tree)
    }

    /// Parses a user's file that the caller has read. `path` is used only to name it.
    pub fn of_text(path: &Path, text: &str, home: &Path) -> Result<Self, Fault> {
        let account =
            &LocalAccount { home: home.to_string_lossy().into_owned(), ..LocalAccount::default() };
        let folder = &account.tilde("~/.ssh");
        let mut tree = Self::default();
        tree.roots =
            vec![tree.parse(path.to_owned(), text, IncludeScope { account, folder, depth: 0 })?];
        Ok(tree)
    }

    pub fn is_current(&self) -> bool {
        self.searches.iter().all(|(pattern, found)| search(pattern) == *found)
    }

    fn find(&mut self, pattern: String) -> Vec<PathBuf> {
        let found = search(&pattern);
        let paths = found.iter().map(|(path, _)| path.clone()).collect();
        self.searches.push((pattern, found));
        paths
    }

    fn load(&mut self, path: PathBuf, scope: IncludeScope) -> Result<SshConfigFile, Fault> {
        let text = file_cache::read(&path).map_err(|error| unreadable(&path, &error))?;
        self.has_byte_order_mark |= text.starts_with('\u{feff}');
        self.paths.insert(path.clone());
        self.parse(path, text.trim_start_matches('\u{feff}'), scope)
    }

    fn parse(
        &mut self,
        path: PathBuf,
        text: &str,
        scope: IncludeScope,
    ) -> Result<SshConfigFile, Fault> {
        let mut statements = Vec::new();
        for (text, number) in text.lines().zip(1..) {
            let bad = |why| bad_config(format!("{}:{number}: {why}", path.display()));
            let Some(line) = parse_line(text).map_err(bad)? else { continue };
            let inner = IncludeScope { depth: scope.depth + 1, ..scope };
            let mut included = Vec::new();
            for pattern in line.args.iter().filter(|_| line.key == "include") {
                included.extend(self.include(pattern, inner)?);
            }
            statements.push(SshConfigStatement { text: text.to_owned(), number, line, included });
        }
        Ok(SshConfigFile { path, statements })
    }

    fn include(&mut self, pattern: &str, scope: IncludeScope) -> Result<Vec<SshConfigFile>, Fault> {
        let escape = glob::Pattern::escape;
        let account = LocalAccount { home: escape(&scope.account.home), ..scope.account.clone() };
        let pattern = Path::new(&escape(scope.folder)).join(account.tilde(pattern));
        let mut files = Vec::new();
        // To OpenSSH, `**` is only `*`.
        for path in self.find(pattern.to_string_lossy().replace("**", "*")) {
            // A device or a pipe may never end.
            let Some(file) = path.metadata().ok().filter(|file| file.is_file()) else { continue };
            self.included_files += 1;
            self.included_bytes += file.size();
            let name = path.display();
            if scope.depth > DEPTH_LIMIT || self.included_files > FILE_LIMIT {
                return Err(bad_config(format!("too many includes lead to {name}")));
            }
            if self.included_bytes > MIB_LIMIT << 20 {
                let message = format!("with {name}, the included files pass {MIB_LIMIT} MiB");
                return Err(bad_config(message));
            }
            refuse_if_anyone_can_write(&path)?;
            files.push(self.load(path, scope)?);
        }
        Ok(files)
    }
}

fn search(pattern: &str) -> Vec<(PathBuf, FileStamp)> {
    let options =
        glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let paths = glob::glob_with(pattern, options).into_iter().flatten().flatten();
    let files = paths.filter(|path| !path.is_dir());
    files.filter_map(|path| FileStamp::of(&path).ok().map(|stamp| (path, stamp))).collect()
}

/// `None` for a blank line or a comment.
pub fn parse_line(text: &str) -> Result<Option<SshConfigLine>, &'static str> {
    let text = text.trim_ascii();
    if text.contains('\0') {
        return Err("not UTF-8 text; save the file as UTF-8");
    }
    if text.is_empty() || text.starts_with('#') {
        return Ok(None);
    }
    let (key, rest) = text.split_at(text.find([' ', '\t', '\r', '=']).unwrap_or(text.len()));
    let key = key.trim_matches('"').to_ascii_lowercase();
    let rest = rest.trim_ascii_start();
    let rest = rest.strip_prefix('=').unwrap_or(rest).trim_ascii_start();
    if key.ends_with("command") {
        return Ok(Some(SshConfigLine::new(&key, rest)));
    }
    let mut args = Vec::new();
    let mut word = None::<String>;
    let mut quote = None;
    let mut chars = rest.chars().peekable();
    while let Some(c) = chars.next() {
        let escapes =
            |next: &char| matches!(next, '\'' | '"' | '\\') || (*next == ' ' && quote.is_none());
        match c {
            '#' if word.is_none() => break,
            '\\' => word.get_or_insert_default().push(chars.next_if(escapes).unwrap_or(c)),
            ' ' | '\t' if quote.is_none() => args.extend(word.take()),
            '"' | '\'' if quote.is_none() => {
                quote = Some(c);
                word.get_or_insert_default();
            }
            _ if quote == Some(c) => quote = None,
            _ => word.get_or_insert_default().push(c),
        }
    }
    if quote.is_some() {
        return Err("a quote is not closed");
    }
    args.extend(word);
    Ok(Some(SshConfigLine { key, args }))
}

/// Another account could put any command in such a file, and we would run it.
fn refuse_if_anyone_can_write(path: &Path) -> Result<(), Fault> {
    let file = path.metadata().map_err(|error| unreadable(path, &error))?;
    let owners = [0, rustix::process::getuid().as_raw()];
    if file.is_file() && (!owners.contains(&file.uid()) || file.mode() & 0o002 != 0) {
        let path = crate::text::quote(&path.to_string_lossy());
        return Err(bad_config(format!("other accounts can change {path}"))
            .hint(format!("make it your own, and run `chmod 600 {path}`")));
    }
    Ok(())
}

fn unreadable(path: &Path, error: &io::Error) -> Fault {
    bad_config(format!("cannot read {}: {error}", path.display()))
}
