//! Our own reading of ssh_config, as far as `Host` and `Include` go. It shows which hosts must get
//! the same answer from `ssh -G`, and stands in where there is no `ssh`.

use std::collections::BTreeSet;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::answer::Line;
use super::tokens::Account;
use crate::protocol::Fault;
use crate::transport::ssh::failure::bad_config;
use crate::transport::ssh::watched::{self, Stamp};
use crate::transport::ssh::{ConfigFile, Target, pattern};

const SYSTEM: &str = "/etc/ssh";
/// OpenSSH's limit, and ours on the files of all levels together.
const DEPTH_LIMIT: usize = 16;
const FILE_LIMIT: usize = 20_000;

#[derive(Default)]
pub struct Files {
    roots: Vec<File>,
    /// The first line that only `ssh` can apply, and where it is.
    pub beyond_us: Option<String>,
    /// Whether one host's answer can change while the files do not.
    pub volatile: bool,
    /// Whether `ssh` would misread a file as it was saved.
    pub mended: bool,
    pub paths: BTreeSet<PathBuf>,
    /// Every HostKeyAlgorithms, since `ssh -G` does not say whether its list is the default.
    pub host_key_settings: Vec<String>,
    /// Whether `Match final` asks for a second pass, under the host's real name.
    has_final: bool,
    /// Each glob that was followed, and what it found.
    searches: Vec<(String, Vec<(PathBuf, Stamp)>)>,
}

struct File(Vec<Statement>);

struct Statement {
    text: String,
    line: Option<Line>,
    included: Vec<File>,
}

impl Files {
    pub fn read(config: &ConfigFile, account: &Account) -> Result<Self, Fault> {
        let own = account.tilde("~/.ssh");
        let roots = match config {
            ConfigFile::None => vec![],
            ConfigFile::Usual => {
                vec![(format!("{own}/config"), &*own), (format!("{SYSTEM}/ssh_config"), SYSTEM)]
            }
            ConfigFile::Path(path) => {
                path.metadata().map_err(|error| unreadable(path, &error))?;
                vec![(path.to_string_lossy().into_owned(), &*own)]
            }
        };
        let mut files = Self::default();
        for (path, folder) in roots {
            let exempt = *config != ConfigFile::Usual || folder == SYSTEM;
            let found = files.search(glob::Pattern::escape(&path), folder, account, 0, exempt)?;
            files.roots.extend(found);
        }
        Ok(files)
    }

    pub fn are_current(&self) -> bool {
        self.searches.iter().all(|(pattern, found)| search(pattern) == *found)
    }

    /// The lines that apply to `target`, led by its `hostname`. Right only if nothing is `beyond_us`.
    pub fn apply(&self, target: &Target) -> Vec<Line> {
        let mut lines = Vec::new();
        lines.extend(target.user.iter().map(|user| Line::new("user", user)));
        lines.extend(target.port.iter().map(|port| Line::new("port", port)));
        lines.extend(target.identity_file.iter().map(|it| Line::new("identityfile", it.display())));
        self.roots.iter().for_each(|file| file.apply(&target.host, Pass::First, &mut lines));
        let hostname = match lines.iter().find(|line| line.key == "hostname") {
            Some(line) => {
                let parts = line.value().split("%%").map(|part| part.replace("%h", &target.host));
                parts.collect::<Vec<_>>().join("%")
            }
            None => target.host.clone(),
        };
        // An IPv6 zone keeps its case.
        let hostname =
            if hostname.contains(':') { hostname } else { hostname.to_ascii_lowercase() };
        if self.has_final {
            self.roots.iter().for_each(|file| file.apply(&hostname, Pass::Final, &mut lines));
        }
        lines.retain(|line| line.key != "hostname");
        lines.insert(0, Line::new("hostname", hostname));
        lines
    }

    /// Copies the files, mended, into `folder`, and gives the one to pass with `-F`.
    pub fn copy_clean(&self, folder: &Path) -> io::Result<PathBuf> {
        let mut copies = 0;
        let top = folder.join("ssh_config");
        std::fs::write(&top, include_copies(&self.roots, folder, &mut copies)?)?;
        Ok(top)
    }

    fn search(
        &mut self,
        pattern: String,
        folder: &str,
        account: &Account,
        depth: usize,
        exempt: bool,
    ) -> Result<Vec<File>, Fault> {
        let found = search(&pattern);
        self.searches.push((pattern, found.clone()));
        let mut files = Vec::new();
        for (path, _) in found {
            if depth > DEPTH_LIMIT || self.searches.len() > FILE_LIMIT {
                return Err(bad_config(format!("{} is included without end", path.display())));
            }
            if !exempt {
                refuse_if_anyone_can_write(&path)?;
            }
            let (text, mended) = watched::read(&path).map_err(|error| unreadable(&path, &error))?;
            self.mended |= mended;
            let mut statements = Vec::new();
            for (text, number) in text.lines().zip(1..) {
                let place = || format!("{}:{number}", path.display());
                let line = split(text).map_err(|why| bad_config(format!("{}: {why}", place())))?;
                let mut included = Vec::new();
                if let Some(line) = &line {
                    if line.key == "hostkeyalgorithms" {
                        self.host_key_settings.push(line.value().to_owned());
                    }
                    if !self.understands(line) {
                        self.beyond_us
                            .get_or_insert_with(|| format!("`{}` at {}", text.trim(), place()));
                    }
                    for pattern in line.args.iter().filter(|_| line.key == "include") {
                        let pattern = Path::new(folder).join(account.tilde(pattern));
                        // To OpenSSH, `**` is only `*`.
                        let pattern = pattern.to_string_lossy().replace("**", "*");
                        included.extend(self.search(pattern, folder, account, depth + 1, false)?);
                    }
                }
                statements.push(Statement { text: text.to_owned(), line, included });
            }
            self.paths.insert(path);
            files.push(File(statements));
        }
        Ok(files)
    }

    fn understands(&mut self, line: &Line) -> bool {
        let words: Vec<_> = line.args.iter().map(|word| word.to_lowercase()).collect();
        let volatile = match &*line.key {
            "match" if words == ["all"] => return true,
            "match" if words == ["final", "all"] => {
                self.has_final = true;
                return true;
            }
            "match" => {
                words.iter().any(|word| word.contains("exec") || word.contains("localnetwork"))
            }
            "canonicalizehostname" if words != ["no"] && words != ["false"] => true,
            "include" if words.iter().any(|word| word.contains(['%', '$'])) => true,
            _ => return true,
        };
        self.volatile |= volatile;
        false
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    First,
    Final,
}

impl File {
    fn apply(&self, name: &str, pass: Pass, lines: &mut Vec<Line>) {
        let mut active = true;
        for Statement { line, included, .. } in &self.0 {
            let Some(line) = line else { continue };
            match &*line.key {
                "host" => {
                    active = pattern::list_matches(line.args.iter().map(String::as_str), name)
                }
                "match" => active = line.args.len() == 1 || pass == Pass::Final,
                "include" if active => {
                    included.iter().for_each(|file| file.apply(name, pass, lines))
                }
                _ if active => lines.push(line.clone()),
                _ => {}
            }
        }
    }
}

/// Writes a copy of each file, and gives the lines that include them.
fn include_copies(files: &[File], folder: &Path, copies: &mut usize) -> io::Result<String> {
    let mut includes = String::new();
    for File(statements) in files {
        let mut text = String::new();
        for statement in statements {
            match &statement.line {
                Some(line) if line.key == "include" && !line.value().contains(['%', '$']) => {
                    text += &include_copies(&statement.included, folder, copies)?;
                }
                _ => text += &format!("{}\n", statement.text),
            }
        }
        *copies += 1;
        let path = folder.join(copies.to_string());
        std::fs::write(&path, text)?;
        std::fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o600))?;
        includes += &format!("Include \"{}\"\n", path.display());
    }
    Ok(includes)
}

fn search(pattern: &str) -> Vec<(PathBuf, Stamp)> {
    let options =
        glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let paths = glob::glob_with(pattern, options).into_iter().flatten().flatten();
    paths
        .filter(|path| !path.is_dir())
        .filter_map(|path| Some((path.clone(), Stamp::of(&path).ok()?)))
        .collect()
}

/// `None` for a blank line or a comment.
fn split(text: &str) -> Result<Option<Line>, &'static str> {
    let text = text.trim_ascii();
    if text.contains('\0') {
        return Err("not UTF-8 text; save the file as UTF-8");
    }
    if text.is_empty() || text.starts_with('#') {
        return Ok(None);
    }
    let (key, rest) = text.split_at(text.find([' ', '\t', '=']).unwrap_or(text.len()));
    let key = key.trim_matches('"').to_ascii_lowercase();
    let rest = rest.trim_ascii_start();
    let rest = rest.strip_prefix('=').unwrap_or(rest).trim_ascii_start();
    if key.ends_with("command") {
        return Ok(Some(Line::new(&key, rest)));
    }
    let (mut args, mut word, mut quote) = (Vec::new(), None::<String>, None);
    let mut chars = rest.chars().peekable();
    while let Some(c) = chars.next() {
        let escapes =
            |next: &char| matches!(next, '\'' | '"' | '\\') || (*next == ' ' && quote.is_none());
        match c {
            '#' if word.is_none() => break,
            '\\' => word.get_or_insert_default().push(chars.next_if(escapes).unwrap_or(c)),
            ' ' | '\t' if quote.is_none() => args.extend(word.take()),
            '"' | '\'' if quote.is_none() => (quote, _) = (Some(c), word.get_or_insert_default()),
            _ if quote == Some(c) => quote = None,
            _ => word.get_or_insert_default().push(c),
        }
    }
    args.extend(word);
    if quote.is_some() { Err("a quote is not closed") } else { Ok(Some(Line { key, args })) }
}

/// Such a file could name any command for us to run.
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
