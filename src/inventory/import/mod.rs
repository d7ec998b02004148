//! `hosts import`: reads hosts from a file in one of four formats, appends the new ones to an
//! inventory, and returns a report of what was added, kept and left out. It also reads what the
//! command of a `[sources.NAME]` table prints.

mod ansible;
mod list;
mod pods;
mod sheet;
mod ssh_config;

use std::io::Read;
use std::path::{Path, PathBuf};

use indexmap::{IndexMap, IndexSet};
use serde::Serialize;

use super::edit::InventoryDraft;
use super::host::{check_name, ssh_route};
use super::settings::SettingsStack;
use super::source::{MAX_JSON_MIB, MAX_MIB, SourceFile, open, read_up_to, too_large};
use super::{
    Host, HostName, Inventory, InventoryError, LOCAL, MAX_HOSTS, fold_names, select_by_pattern,
};
use crate::text;
use crate::transport::HostRoute;
use crate::transport::ssh::SshTarget;

/// The hosts of an ssh_config, a plain list, a spreadsheet, or `ansible-inventory --list` JSON.
#[derive(Default)]
pub struct HostImport {
    hosts: IndexMap<HostName, ImportedHost>,
    /// Maps each note to the hosts, groups or columns that it is about.
    notes: IndexMap<String, IndexSet<String>>,
    /// The path of `~/.ssh/config`, if the imported aliases come from it or from a file that it includes.
    default_ssh_config: Option<String>,
    /// Each entry lists the aliases of one machine, the preferred first. Only one of them is imported.
    alias_groups: Vec<Vec<String>>,
}

#[derive(Debug, Serialize)]
pub struct ImportReport {
    pub added: Vec<HostName>,
    /// In the inventory already, and left as they were.
    pub kept: Vec<HostName>,
    /// What was left out, and why. Safe to print.
    pub notes: Vec<String>,
    /// The text that goes at the end of the file.
    pub toml: String,
}

/// A host that the command of a source has named.
pub(super) struct SourceHost {
    pub name: HostName,
    /// `None` if the command gave only the name.
    pub route: Option<HostRoute>,
    pub identity_file: Option<PathBuf>,
    pub groups: Vec<String>,
}

impl HostImport {
    pub fn from_file(path: &Path, home: &Path) -> Result<Self, InventoryError> {
        Self::read(open(path)?, Some(path), home)
    }

    pub fn from_stdin(input: impl Read, home: &Path) -> Result<Self, InventoryError> {
        Self::read(input, None, home)
    }

    /// The hosts in a source's output, and notes on what was left out.
    pub(super) fn from_source(
        output: &SourceFile,
        inventory: &Inventory,
    ) -> Result<(Vec<SourceHost>, Vec<String>), InventoryError> {
        let mut import = Self::default();
        if pods::is_kubernetes(&output.text) {
            pods::read(output, &mut import)?;
        } else if output.text.trim_start().starts_with('{') {
            ansible::read(output, &mut import)?;
        } else {
            list::read(output, &mut import).map_err(|error| error.with_hint(SOURCE_HINT))?;
        }
        import.drop_invalid_groups(inventory);
        let notes = import.formatted_notes().collect();
        let host = |(name, table): (HostName, ImportedHost)| {
            let route = table.ssh.as_deref().map(ssh_route).transpose()?;
            let identity_file = table.identity_file.map(PathBuf::from);
            Ok(SourceHost { name, route, identity_file, groups: table.groups })
        };
        Ok((import.hosts.into_iter().map(host).collect::<Result<_, InventoryError>>()?, notes))
    }

    /// Keeps only the hosts that `pattern` selects.
    pub fn matching(mut self, pattern: &str) -> Result<Self, InventoryError> {
        let host = |(name, table): (&HostName, &ImportedHost)| {
            SettingsStack(Vec::new()).host(name.clone(), HostRoute::Local, table.groups.clone())
        };
        let hosts: Vec<_> = self.hosts.iter().map(host).collect();
        let picked: IndexSet<_> = select_by_pattern(pattern, &hosts)?.into_iter().collect();
        for names in self.notes.values_mut() {
            names.retain(|name| picked.contains(&**name) || !self.hosts.contains_key(&**name));
        }
        self.notes.retain(|_, names| !names.is_empty());
        self.hosts.retain(|name, _| picked.contains(name));
        Ok(self)
    }

    pub fn in_group(mut self, group: &str) -> Result<Self, InventoryError> {
        check_name("group", group)?;
        for table in self.hosts.values_mut() {
            table.groups.retain(|other| other != group);
            table.groups.push(group.to_owned());
        }
        Ok(self)
    }

    /// Adds the new hosts at the end of the inventory at `path`, which need not exist.
    pub fn write(self, path: &Path, home: &Path) -> Result<ImportReport, InventoryError> {
        let mut draft = InventoryDraft::open(path, home)?;
        let report = self.append_to(&mut draft)?;
        if !report.added.is_empty() {
            draft.save()?;
        }
        Ok(report)
    }

    /// Reports what [`Self::write`] would do, and writes nothing.
    pub fn preview(self, path: &Path, home: &Path) -> Result<ImportReport, InventoryError> {
        self.append_to(&mut InventoryDraft::preview(path, home)?)
    }

    fn read(input: impl Read, path: Option<&Path>, home: &Path) -> Result<Self, InventoryError> {
        let name = path.unwrap_or(Path::new("stdin"));
        let source = SourceFile::decode(name, &read_up_to(MAX_JSON_MIB, input, name)?)?;
        let mut import = Self::default();
        if pods::is_kubernetes(&source.text) {
            let hint = "pods come and go, so give the command in a [sources.NAME] table";
            return Err(InventoryError::new("pods cannot be imported").with_hint(hint));
        } else if source.text.trim_start().starts_with('{') {
            tracing::debug!("the source starts with a brace, so it is read as Ansible's JSON");
            ansible::read(&source, &mut import)?;
        } else if source.text.len() as u64 > MAX_MIB << 20 {
            return Err(too_large(name, MAX_MIB));
        } else if let Some(sheet) = sheet::find(&source) {
            tracing::debug!(line = sheet.header_line, "the source has a table's header");
            sheet::read(&source, &sheet, &mut import)?;
        } else if ssh_config::is_ssh_config(&source.text) {
            tracing::debug!("the source has a Host, Match or Include line, so it is an ssh_config");
            ssh_config::read(&source, path, home, &mut import)?;
        } else {
            list::read(&source, &mut import)?;
        }
        if import.hosts.is_empty() {
            let lines = [format!("found no host to import in {}", name.display())];
            let lines: Vec<_> = lines.into_iter().chain(import.formatted_notes()).collect();
            return Err(InventoryError::new(lines.join("\n  ")).with_hint(FORMATS_HINT));
        }
        Ok(import)
    }

    /// A host with an invalid name or destination is left out with a note, so that the others are imported.
    fn add(&mut self, name: &str, mut table: ImportedHost) -> Result<(), InventoryError> {
        let destination = table.ssh.take().unwrap_or_else(|| name.to_owned());
        match (name.parse(), ssh_route(&destination)) {
            (Ok(host), Ok(_)) => {
                // A host named `local` needs an explicit `ssh`, or it would mean this machine.
                table.ssh = Some(destination).filter(|to| to != name || name == LOCAL);
                self.hosts.entry(host).or_insert(table);
            }
            (Err(why), _) => self.note(name, &format!("left out, as {why}")),
            (_, Err(why)) => self.note(name, &format!("left out, as it has a {why}")),
        }
        if self.hosts.len() + self.notes.len() > MAX_HOSTS {
            return Err(format!("there are more than {MAX_HOSTS} hosts to import").into());
        }
        Ok(())
    }

    /// Two aliases of one machine would run every prompt twice in one workspace. Call this after `-H`
    /// is applied, because the pattern may exclude the preferred alias.
    fn drop_duplicate_aliases(&mut self) {
        let mut dropped = IndexSet::new();
        for aliases in std::mem::take(&mut self.alias_groups) {
            let chosen = aliases.into_iter().filter(|alias| self.hosts.contains_key(&**alias));
            dropped.extend(chosen.skip(1));
        }
        if !dropped.is_empty() {
            self.hosts.retain(|name, _| !dropped.contains(name.as_str()));
            let note = "left out, as it is a second name for one machine";
            self.notes.shift_insert(0, note.to_owned(), dropped);
        }
    }

    fn note(&mut self, name: &str, note: &str) {
        self.notes.entry(note.to_owned()).or_default().insert(name.to_owned());
    }

    fn formatted_notes(&self) -> impl Iterator<Item = String> {
        self.notes.iter().map(|(note, names)| {
            let names = text::one_line(&fold_names(names.iter().map(String::as_str)), 200);
            text::printable(&format!("{names}: {note}"))
        })
    }

    fn append_to(mut self, draft: &mut InventoryDraft) -> Result<ImportReport, InventoryError> {
        self.drop_duplicate_aliases();
        let inventory = draft.parse()?;
        let old_groups: IndexSet<_> = inventory.group_names().collect();
        self.drop_invalid_groups(&inventory);

        let mut new = NewTables::default();
        let mut kept = Vec::new();
        let is_overridden = inventory.defaults().ssh_config.is_some();
        let ssh_config = self.default_ssh_config.take().filter(|_| is_overridden);
        for (name, mut table) in std::mem::take(&mut self.hosts) {
            if let Some(host) = inventory.host(name.as_str()) {
                if !table.agrees_with(&host) {
                    self.note(name.as_str(), "kept as it was, though its address or groups differ");
                }
                kept.push(name);
            } else if old_groups.contains(name.as_str()) {
                self.note(name.as_str(), "left out, as a group has that name");
            } else {
                let groups = table.groups.iter().filter(|name| !old_groups.contains(name.as_str()));
                new.groups.extend(groups.map(|name| (name.clone(), toml::Table::new())));
                table.ssh_config = table.ssh_config.or_else(|| ssh_config.clone());
                new.hosts.insert(name, table);
            }
        }

        let toml = toml::to_string(&new).expect("tables of text are valid TOML");
        if !new.hosts.is_empty() {
            draft.append(&toml);
            draft.parse().map_err(|error| {
                error.map_message(|why| format!("the new hosts would break the inventory\n{why}"))
            })?;
        }
        let added = new.hosts.into_keys().collect();
        Ok(ImportReport { added, kept, notes: self.formatted_notes().collect(), toml })
    }

    fn drop_invalid_groups(&mut self, inventory: &Inventory) {
        let named: IndexSet<_> = self.hosts.values().flat_map(|table| &table.groups).collect();
        let reason_to_drop = |group: &String| {
            let taken = self.hosts.contains_key(group.as_str()) || inventory.host(group).is_some();
            let why = check_name("group", group).err();
            Some((group.clone(), why.or_else(|| taken.then(|| "a host has that name".into()))?))
        };
        let invalid: IndexMap<_, _> = named.into_iter().filter_map(reason_to_drop).collect();
        for table in self.hosts.values_mut() {
            table.groups.retain(|group| !invalid.contains_key(group));
        }
        for (group, why) in invalid {
            self.note(&group, &format!("group left out, as {why}"));
        }
    }
}

const FORMATS_HINT: &str = "give an ssh_config, a list with one host a line, CSV with a `host` column, or the JSON of \
     `ansible-inventory --list`";

const SOURCE_HINT: &str = "it must print one host or range a line, as `sinfo -h -N -o %N` does, or the JSON of \
     `ansible-inventory --list` or `kubectl get pods -o json`";

/// The `[hosts.NAME]` table that is written for one host.
#[derive(Default, Serialize)]
struct ImportedHost {
    ssh: Option<String>,
    ssh_config: Option<String>,
    identity_file: Option<String>,
    cwd: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    groups: Vec<String>,
}

impl ImportedHost {
    fn agrees_with(&self, host: &Host) -> bool {
        let destination = self.ssh.as_deref().unwrap_or(host.name.as_str());
        let (HostRoute::Ssh(old), Ok(new)) = (&host.route, destination.parse::<SshTarget>()) else {
            return false;
        };
        let groups: IndexSet<_> = host.groups.iter().collect();
        (&old.user, &old.host, old.port) == (&new.user, &new.host, new.port)
            && self.groups.iter().all(|group| groups.contains(group))
    }
}

/// The tables to append. Each new group gets an empty one, so that its name is not refused as a typo.
#[derive(Default, Serialize)]
struct NewTables {
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    groups: IndexMap<String, toml::Table>,
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    hosts: IndexMap<HostName, ImportedHost>,
}
