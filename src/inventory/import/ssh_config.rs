//! The aliases on the `Host` lines of an ssh_config. What each means is left to ssh_config itself.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use wildmatch::WildMatch;

use super::{Import, Table};
use crate::inventory::Error;
use crate::inventory::source::{MAX_MIB, Source, local_path};

pub fn is_one(text: &str) -> bool {
    directives(text).any(|(keyword, _)| ["host", "match", "include"].contains(&keyword.as_str()))
}

/// `path` is where ssh can find `source` again.
pub fn read(
    source: &Source,
    path: Option<&Path>,
    home: &Path,
    import: &mut Import,
) -> Result<(), Error> {
    // The hosts of a file that the usual one includes need the rest of the usual one.
    let usual = home.join(".ssh/config");
    let mut by_default = Config::new(home);
    // If that cannot be read, it includes nothing that we could know of.
    let _ = by_default.read_file(&usual, &[]);
    let file = path.and_then(|path| path.canonicalize().ok()).filter(|path| path.is_file());
    let file = file.filter(|file| by_default.files.iter().all(|(seen, _)| seen != file));
    import.usual_ssh_config = Some(usual.display().to_string()).filter(|_| file.is_none());
    let ssh_config = file.map(|file| file.display().to_string());

    let mut config = Config::new(home);
    config.read(source, &[])?;
    let mut machines = HashSet::new();
    for (alias, blocks) in &config.aliases {
        let said = || blocks.iter().map(|index| &config.blocks[*index]);
        let user = said().find_map(|block| block.user.as_deref());
        let address = said().find_map(|block| block.host_name.as_deref());
        if blocks.is_empty() {
            import.note(alias, "left out, as ssh does not see it: its Include is in another Host");
        } else if user == Some("git") || FORGES.contains(&address.unwrap_or(alias)) {
            import.note(alias, "left out, as it is a git server");
        } else if address.is_some_and(|address| !address.contains('%')) && !machines.insert(blocks)
        {
            // It would run every prompt twice in one workspace.
            import.note(alias, "left out, as it is a second name for one machine");
        } else {
            import.add(alias, Table { ssh_config: ssh_config.clone(), ..Table::default() })?;
        }
    }
    Ok(())
}

/// As in OpenSSH.
const MAX_DEPTH: usize = 16;

const MAX_FILES: usize = 10_000;

const FORGES: [&str; 5] =
    ["github.com", "ssh.github.com", "gitlab.com", "bitbucket.org", "ssh.dev.azure.com"];

/// An ssh_config with all that it includes.
struct Config<'a> {
    home: &'a Path,
    blocks: Vec<Block>,
    /// The blocks that name each alias, and that ssh would apply to it.
    aliases: IndexMap<String, Vec<usize>>,
    /// Each file is read once within the same blocks, so that includes cannot multiply.
    files: HashSet<(PathBuf, Vec<usize>)>,
    bytes: u64,
}

/// A `Host` line and what follows it.
#[derive(Default)]
struct Block {
    patterns: Vec<String>,
    host_name: Option<String>,
    user: Option<String>,
}

impl<'a> Config<'a> {
    fn new(home: &'a Path) -> Self {
        Self { home, blocks: Vec::new(), aliases: IndexMap::new(), files: HashSet::new(), bytes: 0 }
    }

    /// `within` has, for each `Include` that led here, the block that it stood in.
    fn read(&mut self, source: &Source, within: &[Option<usize>]) -> Result<(), Error> {
        let mut current = None;
        for (keyword, words) in directives(&source.text) {
            let block = current.map(|index: usize| &mut self.blocks[index]);
            match (keyword.as_str(), block) {
                ("host", _) => current = Some(self.open_block(words, within)),
                ("match", _) => current = None,
                ("hostname", Some(block)) => drop(block.host_name.get_or_insert(words.concat())),
                ("user", Some(block)) => drop(block.user.get_or_insert(words.concat())),
                ("include", _) => {
                    let within = [within, &[current]].concat();
                    words.iter().try_for_each(|files| self.include(files, &within))?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn open_block(&mut self, patterns: Vec<String>, within: &[Option<usize>]) -> usize {
        let index = self.blocks.len();
        for alias in patterns.iter().filter(|pattern| !pattern.contains(['*', '?', '!'])) {
            let seen = within.iter().flatten().all(|outer| self.blocks[*outer].applies_to(alias));
            self.aliases.entry(alias.clone()).or_default().extend(seen.then_some(index));
        }
        self.blocks.push(Block { patterns, ..Block::default() });
        index
    }

    fn include(&mut self, files: &str, within: &[Option<usize>]) -> Result<(), Error> {
        let home = PathBuf::from(glob::Pattern::escape(&self.home.to_string_lossy()));
        let pattern = local_path(Path::new(files), &home.join(".ssh"), &home);
        let options =
            glob::MatchOptions { require_literal_leading_dot: true, ..Default::default() };
        // As for ssh, a pattern that is malformed or matches nothing includes nothing.
        let paths = glob::glob_with(&pattern.to_string_lossy(), options).into_iter().flatten();
        paths.flatten().try_for_each(|path| self.read_file(&path, within))
    }

    fn read_file(&mut self, path: &Path, within: &[Option<usize>]) -> Result<(), Error> {
        let Some(file) = path.canonicalize().ok().filter(|file| file.is_file()) else {
            return Ok(());
        };
        if within.len() > MAX_DEPTH || self.files.len() >= MAX_FILES {
            return Err(format!("too many includes lead to {}", path.display()).into());
        }
        if self.files.insert((file, within.iter().flatten().copied().collect())) {
            let source = Source::read(path)?;
            self.bytes += source.text.len() as u64;
            if self.bytes > MAX_MIB << 20 {
                let path = path.display();
                return Err(format!("with {path}, the included files pass {MAX_MIB} MiB").into());
            }
            self.read(&source, within)?;
        }
        Ok(())
    }
}

impl Block {
    fn applies_to(&self, alias: &str) -> bool {
        let matches = |pattern: &str| WildMatch::new(pattern).matches(alias);
        let patterns = || self.patterns.iter().map(String::as_str);
        patterns().any(matches) && !patterns().filter_map(|p| p.strip_prefix('!')).any(matches)
    }
}

/// Each line's keyword, in lower case, and its arguments, of which there is at least one.
fn directives(text: &str) -> impl Iterator<Item = (String, Vec<String>)> {
    let is_gap = |c: char| c.is_whitespace() || c == '=';
    text.lines().filter_map(move |line| {
        let (keyword, rest) = line.trim().split_once(is_gap)?;
        let words = shlex::split(rest.trim_start_matches(is_gap))?;
        (!words.is_empty()).then(|| (keyword.to_lowercase(), words))
    })
}
