//! Imports the aliases on the `Host` lines of an ssh_config. Their settings stay in that file.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use indexmap::IndexMap;

use super::{HostImport, ImportedHost};
use crate::inventory::InventoryError;
use crate::inventory::source::SourceFile;
use crate::transport::ssh::tree::{
    SshConfigFile, SshConfigLine, SshConfigStatement, SshConfigTree, parse_line,
};

pub fn is_ssh_config(text: &str) -> bool {
    let mut lines = text.lines().filter_map(|line| parse_line(line).ok()?);
    lines.any(|line| ["host", "match", "include"].contains(&&*line.key) && !line.args.is_empty())
}

/// `path` is the file that `source` came from, or `None` for stdin.
pub fn read(
    source: &SourceFile,
    path: Option<&Path>,
    home: &Path,
    import: &mut HostImport,
) -> Result<(), InventoryError> {
    // An alias from a file that `~/.ssh/config` includes may depend on the rest of that configuration,
    // so only an alias from another file gets an `ssh_config` of its own.
    let default_path = home.join(".ssh/config");
    let default_tree =
        SourceFile::read(&default_path).and_then(|source| tree(&source, home)).unwrap_or_default();
    let mut seen =
        default_tree.paths.iter().chain([&default_path]).flat_map(|path| path.canonicalize());
    let file = path.and_then(|path| path.canonicalize().ok()).filter(|path| path.is_file());
    let file = file.filter(|file| seen.all(|seen| seen != *file));
    import.default_ssh_config = Some(default_path.display().to_string()).filter(|_| file.is_none());
    let ssh_config = file.map(|file| file.display().to_string());

    let tree = tree(source, home)?;
    let mut alias_index = AliasIndex::default();
    tree.roots.iter().for_each(|file| alias_index.read(file, &[]));
    import.alias_groups = alias_index.alias_groups();
    for (alias, blocks) in &alias_index.aliases {
        let first_value = |key| {
            let mut lines = blocks.iter().flat_map(|index| &alias_index.blocks[*index].lines);
            lines.find(|line| line.key == key).map(|line| line.value())
        };
        let address = first_value("hostname").unwrap_or(alias);
        if blocks.is_empty() {
            import.note(alias, "left out, as ssh does not see it: its Include is in another Host");
        } else if first_value("user") == Some("git") || FORGES.contains(&address) {
            import.note(alias, "left out, as it is a git server");
        } else {
            let table = ImportedHost { ssh_config: ssh_config.clone(), ..ImportedHost::default() };
            import.add(alias, table)?;
        }
    }
    Ok(())
}

const FORGES: [&str; 5] =
    ["github.com", "ssh.github.com", "gitlab.com", "bitbucket.org", "ssh.dev.azure.com"];

const TUNNEL_OPTIONS: [&str; 5] =
    ["localforward", "remoteforward", "dynamicforward", "tunnel", "forwardx11"];
/// The options that people set beside a tunnel. None changes which account a login reaches.
const TUNNEL_COMPANIONS: &str = "clearallforwardings compression controlmaster controlpath \
    controlpersist exitonforwardfailure forkafterauthentication forwardx11trusted gatewayports \
    loglevel permitremoteopen requesttty serveralivecountmax serveraliveinterval sessiontype \
    stdinnull streamlocalbindmask streamlocalbindunlink tcpkeepalive tunneldevice";
/// The options for which ssh uses every line, and not only the first.
const CUMULATIVE: [&str; 3] = ["identityfile", "certificatefile", "sendenv"];

#[derive(Default)]
struct AliasIndex<'a> {
    blocks: Vec<HostBlock<'a>>,
    /// The blocks that name each alias, and that ssh would apply to it.
    aliases: IndexMap<&'a str, Vec<usize>>,
    /// The blocks that can apply to an alias without naming it.
    pattern_blocks: Vec<usize>,
}

/// A `Host` or `Match` line, and the lines that follow it.
struct HostBlock<'a> {
    header: &'a SshConfigLine,
    lines: Vec<&'a SshConfigLine>,
}

/// The options that decide where an alias connects, by keyword. Two aliases of one machine have equal ones.
type DestinationOptions<'a> = BTreeMap<&'a str, Vec<String>>;

impl<'a> AliasIndex<'a> {
    /// `including_blocks` are the blocks whose `Include` lines led to `file`, the outermost first.
    fn read(&mut self, file: &'a SshConfigFile, including_blocks: &[(usize, &'a SshConfigLine)]) {
        // The first lines of an included file belong to the block that includes it.
        let mut current = including_blocks.last().map(|(index, _)| *index);
        for SshConfigStatement { line, included, .. } in &file.statements {
            match &*line.key {
                "host" | "match" => current = Some(self.open_block(line, including_blocks)),
                "include" => {
                    let block = current.map(|index| (index, self.blocks[index].header));
                    let including_blocks = [including_blocks, block.as_slice()].concat();
                    included.iter().for_each(|file| self.read(file, &including_blocks));
                }
                _ => current.into_iter().for_each(|index| self.blocks[index].lines.push(line)),
            }
        }
    }

    fn open_block(
        &mut self,
        header: &'a SshConfigLine,
        including_blocks: &[(usize, &SshConfigLine)],
    ) -> usize {
        let index = self.blocks.len();
        let is_name = |word: &&String| header.key == "host" && !word.contains(['*', '?', '!']);
        for alias in header.args.iter().filter(is_name) {
            let mut outer = including_blocks.iter().map(|(_, header)| header);
            let is_seen = outer.all(|header| header.key != "host" || header.matches(alias));
            self.aliases.entry(alias).or_default().extend(is_seen.then_some(index));
        }
        if !header.args.iter().all(|word| is_name(&word)) {
            self.pattern_blocks.push(index);
        }
        self.blocks.push(HostBlock { header, lines: Vec::new() });
        index
    }

    /// The aliases of each destination that has several. Those that open no tunnel come first.
    fn alias_groups(&self) -> Vec<Vec<String>> {
        let mut machines = IndexMap::<DestinationOptions, Vec<(bool, &str)>>::new();
        for (alias, blocks) in &self.aliases {
            let (destination, has_tunnel) = self.destination(alias, blocks);
            machines.entry(destination).or_default().push((has_tunnel, alias));
        }
        let in_order = |mut aliases: Vec<(bool, &str)>| {
            aliases.sort_by_key(|(has_tunnel, _)| *has_tunnel);
            aliases.into_iter().map(|(_, alias)| alias.to_owned()).collect()
        };
        machines.into_values().filter(|aliases| aliases.len() > 1).map(in_order).collect()
    }

    /// Also says whether the alias opens a tunnel.
    fn destination(&self, alias: &str, named_in: &[usize]) -> (DestinationOptions<'a>, bool) {
        let applies = |index: &&usize| self.blocks[**index].may_apply_to(alias);
        let blocks: BTreeSet<_> =
            self.pattern_blocks.iter().filter(applies).chain(named_in).collect();
        let mut destination = DestinationOptions::new();
        let mut has_tunnel = false;
        for HostBlock { header, lines } in blocks.into_iter().map(|index| &self.blocks[*index]) {
            for line in lines {
                let key = line.key.as_str();
                let value = line.args.join(" ").replace("%n", alias);
                if TUNNEL_OPTIONS.contains(&key) {
                    has_tunnel |= value != "no";
                } else if TUNNEL_COMPANIONS.split(' ').any(|companion| companion == key) {
                    continue;
                } else if header.key == "match" {
                    // We cannot evaluate a `Match`, so it must fit both aliases or neither.
                    destination.entry("match").or_default().push(format!("{key} {value}"));
                } else if CUMULATIVE.contains(&key) || !destination.contains_key(key) {
                    destination.entry(key).or_default().push(value);
                }
            }
        }
        let address = &mut destination.entry("hostname").or_insert(vec!["%h".to_owned()])[0];
        *address = address.replace("%h", alias).to_lowercase();
        destination.entry("port").or_insert(vec!["22".to_owned()]);
        (destination, has_tunnel)
    }
}

impl HostBlock<'_> {
    /// A `Match` block is taken to apply if any word on its line matches the alias.
    fn may_apply_to(&self, alias: &str) -> bool {
        let fits = |word: &String| {
            let patterns = word.split(',').map(str::to_owned).collect();
            SshConfigLine { key: String::new(), args: patterns }.matches(alias)
        };
        match &*self.header.key {
            "host" => self.header.matches(alias),
            _ => self.header.args.iter().any(fits),
        }
    }
}

fn tree(source: &SourceFile, home: &Path) -> Result<SshConfigTree, InventoryError> {
    SshConfigTree::of_text(&source.path, &source.text, home).map_err(|fault| match fault.hint {
        Some(hint) => InventoryError::new(fault.message).with_hint(hint.to_string()),
        None => InventoryError::new(fault.message),
    })
}
