//! `[sources.NAME]`: decides which sources a pattern needs, and adds the hosts that their commands
//! name to the inventory.

use std::collections::HashSet;
use std::path::Path;

use toml::Spanned;

use super::edit::InventoryDraft;
use super::import::{HostImport, SourceHost};
use super::pattern::HostPattern;
use super::source::SourceFile;
use super::table::InventoryTable;
use super::{Host, HostSettings, Inventory, InventoryError, LOCAL, MAX_HOSTS, source_command};
use crate::transport::HostRoute;

/// Gives a host that only a source names a table in the file at `path`, so that it can be edited.
pub fn declare_host(path: &Path, host: &Host) -> Result<(), InventoryError> {
    let mut draft = InventoryDraft::open(path, Path::new("/"))?;
    let inventory = draft.parse()?;
    if inventory.host(host.name.as_str()).is_some() {
        return Ok(());
    }
    let sources = host.groups.iter().filter(|group| inventory.sources.contains_key(*group));
    let groups = toml_edit::Array::from_iter(sources);
    let name = toml_edit::Key::new(host.name.as_str());
    draft.append(&format!("[hosts.{name}]\ngroups = {groups}\n"));
    draft.parse()?;
    draft.save()
}

impl Inventory {
    /// Runs the sources whose hosts `pattern` could name, and adds those hosts. Returns a line for each
    /// reason why some were left out. `path` is the inventory's.
    pub(super) fn read_sources(
        &mut self,
        pattern: &HostPattern,
        path: &Path,
        home: &Path,
    ) -> Result<Vec<String>, InventoryError> {
        let folder = Path::new(".").join(path.parent().unwrap_or(path));
        let folder = &folder;
        let inventory = &*self;
        let listings = std::thread::scope(|threads| {
            let read = |name: String| {
                threads.spawn(move || {
                    let listing = inventory.read_source(&name, folder, home);
                    (name, listing)
                })
            };
            let readers = Vec::from_iter(inventory.needed_sources(pattern).into_iter().map(read));
            Vec::from_iter(
                readers.into_iter().map(|reader| reader.join().expect("no reader panics")),
            )
        });

        let mut all_notes = Vec::new();
        for (name, listing) in listings {
            let added = listing.and_then(|(hosts, notes)| {
                all_notes.extend(notes.iter().map(|note| format!("source {name}: {note}")));
                all_notes
                    .extend(hosts.is_empty().then(|| format!("source {name}: it names no host")));
                hosts.into_iter().try_for_each(|host| self.add_from_source(&name, host))
            });
            let place = format!("the source {name:?} in {}", path.display());
            added.map_err(|error| error.map_message(|why| format!("{place}: {why}")))?;
        }
        Ok(all_notes)
    }

    pub fn has_sources(&self) -> bool {
        !self.sources.is_empty()
    }

    /// The current settings of a host that was selected earlier. No source is run: a host stays one of
    /// its source's for as long as the file has that source, since a busy node may no longer be listed.
    pub fn current(&mut self, earlier: &Host) -> Option<Host> {
        self.recall(earlier);
        self.host(earlier.name.as_str())
    }

    /// Adds a host that a source named earlier.
    pub(super) fn recall(&mut self, earlier: &Host) {
        let is_known =
            self.hosts.get(&earlier.name).is_some_and(|host| !host.source_tables.is_empty());
        let mut sources = earlier.groups.iter().filter(|group| self.sources.contains_key(*group));
        let Some(source) = sources.next().filter(|_| !is_known) else { return };
        let identity_file = match &earlier.route {
            HostRoute::Ssh(target) => target.identity_file.clone(),
            _ => None,
        };
        let template_route =
            self.source_route(&earlier.name, earlier.groups.iter().map(|group| &**group));
        let route = template_route.ok().flatten().unwrap_or_else(|| earlier.route.clone());
        let host = SourceHost {
            name: earlier.name.clone(),
            route: Some(route),
            identity_file,
            groups: earlier.groups.clone(),
        };
        if let Err(error) = self.add_from_source(source, host) {
            tracing::debug!(%error, "the inventory no longer agrees with the host's source");
        }
    }

    /// A source is not needed if the pattern names only other sources, and hosts and groups of the file.
    fn needed_sources(&self, pattern: &HostPattern) -> Vec<String> {
        if self.sources.is_empty() {
            return Vec::new();
        }
        let scope = self.scope(String::new()).with_unlisted(LOCAL);
        let mut groups = HashSet::new();
        let mut needs_all = false;
        for word in pattern.words() {
            let members = scope.named(word);
            needs_all |= members.is_empty() && !self.sources.contains_key(word);
            let members = members.iter().filter_map(|index| self.hosts.get_index(*index));
            groups.extend(members.flat_map(|(_, host)| self.groups_of(host)).chain([word]));
        }
        let needed = self.sources.iter().filter(|(name, table)| {
            (needs_all || groups.contains(name.as_str())) && table.settings.disabled != Some(true)
        });
        needed.map(|(name, _)| name.clone()).collect()
    }

    fn read_source(
        &self,
        name: &str,
        folder: &Path,
        home: &Path,
    ) -> Result<(Vec<SourceHost>, Vec<String>), InventoryError> {
        let table = &self.sources[name];
        tracing::debug!(source = name, "running the source's command");
        let in_home = |word: &String| {
            word.strip_prefix("~/")
                .map_or(word.clone(), |rest| home.join(rest).display().to_string())
        };
        let words: Vec<_> = table.command.iter().map(in_home).collect();
        let output = source_command::run(&words, folder, table.time_limit())?;
        let printed = SourceFile::decode(Path::new("output"), &output.stdout)?;
        let (mut hosts, notes) = HostImport::from_source(&printed, self)?;
        for path in hosts.iter_mut().filter_map(|host| host.identity_file.as_mut()) {
            *path = path.strip_prefix("~").map_or_else(|_| path.clone(), |rest| home.join(rest));
        }
        // Ansible, and a pipeline whose first program fails, complain and still exit 0.
        if hosts.is_empty() && !output.stderr.is_empty() {
            return Err(format!("{} named no host\n{}", table.command[0], output.stderr).into());
        }
        Ok((hosts, notes))
    }

    fn add_from_source(&mut self, source: &str, found: SourceHost) -> Result<(), InventoryError> {
        let SourceHost { name, route, identity_file, groups } = found;
        if self.is_group(name.as_str()) {
            return Err(format!("\"{name}\" names both a host and a group").into());
        }
        let route = self.source_route(&name, [source].into_iter())?.or(route);
        let is_declared = self.hosts.get(&name).is_some_and(|host| host.is_in_file());
        let before = is_declared.then(|| self.host(name.as_str())).flatten();

        let host = self.hosts.entry(name.clone()).or_default();
        let has_own_route =
            host.table_indexes().any(|index| self.host_tables[index].route.is_some());
        if let Some(route) = route.filter(|_| !has_own_route)
            && host.route.replace(route.clone()).is_some_and(|other| other != route)
            && !is_declared
        {
            return Err(format!("another source reaches \"{name}\" in another way").into());
        }
        host.source_tables.push(self.host_tables.len());
        // Where the source is among the groups already, their order is kept.
        let own_group = Some(source.to_owned()).filter(|source| !groups.contains(source));
        self.host_tables.push(InventoryTable {
            groups: own_group
                .into_iter()
                .chain(groups)
                .map(|name| Spanned::new(0..0, name))
                .collect(),
            settings: HostSettings { identity_file, ..HostSettings::default() },
            ..InventoryTable::default()
        });
        if self.hosts.len() > MAX_HOSTS {
            return Err(format!("there are more than {MAX_HOSTS} hosts").into());
        }

        // Unless its table names the source, this host can be selected without running the source, and
        // must then be the same host.
        let before = before
            .filter(|host| !host.disabled && !host.groups.iter().any(|group| group == source));
        if let Some(before) = before
            && self
                .host(name.as_str())
                .is_some_and(|after| Host { groups: before.groups.clone(), ..after } != before)
        {
            let message = format!("it has other settings for \"{name}\" than the file's own table");
            let hint = format!("to combine the two, add `groups = [{source:?}]` to that table");
            return Err(InventoryError::new(message).with_hint(hint));
        }
        Ok(())
    }
}
