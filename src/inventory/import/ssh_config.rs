//! The aliases on the `Host` lines of an ssh_config. What each means is left to ssh_config itself.

use std::collections::HashSet;
use std::path::Path;

use indexmap::IndexMap;

use super::{Import, Table};
use crate::inventory::Error;
use crate::inventory::source::Source;
use crate::transport::ssh::tree::{File, Line, Statement, Tree, split};

pub fn is_one(text: &str) -> bool {
    let mut lines = text.lines().filter_map(|line| split(line).ok()?);
    lines.any(|line| ["host", "match", "include"].contains(&&*line.key) && !line.args.is_empty())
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
    // If that cannot be read, it includes nothing that we could know of.
    let by_default = Source::read(&usual).and_then(|usual| tree(&usual, home)).unwrap_or_default();
    let mut seen = by_default.paths.iter().chain([&usual]).flat_map(|path| path.canonicalize());
    let file = path.and_then(|path| path.canonicalize().ok()).filter(|path| path.is_file());
    let file = file.filter(|file| seen.all(|seen| seen != *file));
    import.usual_ssh_config = Some(usual.display().to_string()).filter(|_| file.is_none());
    let ssh_config = file.map(|file| file.display().to_string());

    let (tree, mut config) = (tree(source, home)?, Config::default());
    tree.roots.iter().for_each(|file| config.read(file, &[]));
    let mut machines = HashSet::new();
    for (alias, blocks) in &config.aliases {
        let said = || blocks.iter().map(|index| &config.blocks[*index]);
        let user = said().find_map(|block| block.user);
        let address = said().find_map(|block| block.host_name);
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

const FORGES: [&str; 5] =
    ["github.com", "ssh.github.com", "gitlab.com", "bitbucket.org", "ssh.dev.azure.com"];

#[derive(Default)]
struct Config<'a> {
    blocks: Vec<Block<'a>>,
    /// The blocks that name each alias, and that ssh would apply to it.
    aliases: IndexMap<&'a str, Vec<usize>>,
}

/// What follows a `Host` line.
#[derive(Default)]
struct Block<'a> {
    host_name: Option<&'a str>,
    user: Option<&'a str>,
}

impl<'a> Config<'a> {
    /// `within` has the `Host` lines under which the `Include`s that led here stood.
    fn read(&mut self, file: &'a File, within: &[&'a Line]) {
        let mut current = None;
        for Statement { line, included, .. } in &file.statements {
            let block = current.map(|(index, _): (usize, _)| &mut self.blocks[index]);
            match (&*line.key, block) {
                ("host", _) => current = Some((self.open_block(line, within), line)),
                ("match", _) => current = None,
                ("hostname", Some(block)) => _ = block.host_name.get_or_insert(line.value()),
                ("user", Some(block)) => _ = block.user.get_or_insert(line.value()),
                ("include", _) => {
                    let within = [within, current.map(|(_, host)| host).as_slice()].concat();
                    included.iter().for_each(|file| self.read(file, &within));
                }
                _ => {}
            }
        }
    }

    fn open_block(&mut self, host: &'a Line, within: &[&Line]) -> usize {
        let index = self.blocks.len();
        for alias in host.args.iter().filter(|pattern| !pattern.contains(['*', '?', '!'])) {
            let is_seen = within.iter().all(|outer| outer.matches(alias));
            self.aliases.entry(alias).or_default().extend(is_seen.then_some(index));
        }
        self.blocks.push(Block::default());
        index
    }
}

fn tree(source: &Source, home: &Path) -> Result<Tree, Error> {
    Tree::of_text(&source.path, &source.text, home).map_err(|fault| match fault.hint {
        Some(hint) => Error::new(fault.message).with_hint(hint),
        None => Error::new(fault.message),
    })
}
