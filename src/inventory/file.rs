//! Loads an inventory file. It receives the file's text, checks every table, expands the ranges, and
//! returns an [`Inventory`] from which hosts are resolved on demand.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;

use indexmap::{IndexMap, IndexSet};
use toml::Spanned;
use toml::de::DeTable;

use super::error::quoted;
use super::host::{check_name, ssh_route};
use super::pattern::PatternScope;
use super::settings::SettingsStack;
use super::source::SourceFile;
use super::table::{InventoryTable, RouteTemplate, TableKind, TomlField, unquoted_name_error};
use super::{ALL, Host, HostName, HostSettings, InventoryError, LOCAL, MAX_HOSTS, range};
use crate::text;
use crate::transport::HostRoute;

/// A parsed inventory. Loading checks the whole file, so the queries on it cannot fail.
#[derive(Default)]
pub struct Inventory {
    defaults: InventoryTable,
    /// The groups that have a table.
    groups: IndexMap<String, Spanned<InventoryTable>>,
    /// The groups that hosts are in, and the position at which each is first named.
    group_mentions: IndexMap<String, Range<usize>>,
    /// Each is also in `groups` and `group_mentions`.
    pub(super) sources: IndexMap<String, InventoryTable>,
    pub(super) host_tables: Vec<InventoryTable>,
    /// Those of the file, and then those of the sources that have been read.
    pub(super) hosts: IndexMap<HostName, DeclaredHost>,
}

impl Inventory {
    /// `home` replaces `~` in paths on the controller.
    pub fn load(path: &Path, home: &Path) -> Result<Self, InventoryError> {
        if matches!(path.try_exists(), Ok(false)) {
            let message = format!("there is no inventory at {}", path.display());
            let hint = "`codex-fleet hosts import ~/.ssh/config` makes one; or use --ssh HOST";
            return Err(InventoryError::new(message).with_hint(hint));
        }
        Self::parse(&SourceFile::read(path)?, home)
    }

    /// The host with the file's settings only, and no flags or environment. It may be disabled.
    pub fn host(&self, name: &str) -> Option<Host> {
        let unset = HostSettings::default();
        self.resolve(self.hosts.get_index_of(name)?, &unset, |_| &unset)
    }

    pub fn host_names(&self) -> impl Iterator<Item = &HostName> {
        self.hosts.keys()
    }

    pub fn group_names(&self) -> impl Iterator<Item = &str> {
        let names: IndexSet<_> = self.groups.keys().chain(self.group_mentions.keys()).collect();
        names.into_iter().map(String::as_str)
    }

    pub(super) fn is_group(&self, name: &str) -> bool {
        self.groups.contains_key(name) || self.group_mentions.contains_key(name)
    }

    /// The route that the first source among `groups` to have `ssh` or `connect` gives the host.
    pub(super) fn source_route<'a>(
        &self,
        name: &HostName,
        mut groups: impl Iterator<Item = &'a str>,
    ) -> Result<Option<HostRoute>, InventoryError> {
        let template = groups.find_map(|group| self.sources.get(group)?.route.as_ref());
        template.map(|template| template.get_ref().filled(name)).transpose()
    }

    pub(super) fn defaults(&self) -> &HostSettings {
        &self.defaults.settings
    }

    pub(super) fn scope(&self, location: String) -> PatternScope<'_> {
        let hosts = self.hosts.iter().map(|(name, host)| (name.as_str(), self.groups_of(host)));
        PatternScope::new(hosts, location).with_groups(self.group_names())
    }

    /// Resolves the host at `index`. `flags` override the file, which overrides `environment`.
    pub(super) fn resolve<'a>(
        &self,
        index: usize,
        flags: &HostSettings,
        environment: impl Fn(&HostRoute) -> &'a HostSettings,
    ) -> Option<Host> {
        let (name, host) = self.hosts.get_index(index)?;
        let own = host.table_indexes().map(|index| &self.host_tables[index]);
        let named = || self.groups_of(host);
        let groups = named().filter_map(|group| self.groups.get(group)).map(Spanned::get_ref);
        let sources = named().filter_map(|group| self.sources.get(group));
        let tables = [&self.defaults].into_iter().chain(groups).chain(sources).chain(own);
        let route = host.route.clone().or_else(|| default_route(name).ok())?;
        let mut layers = vec![environment(&route)];
        layers.extend(tables.map(|table| &table.settings).chain([flags]));
        let groups = named().collect::<IndexSet<_>>().into_iter().map(str::to_owned).collect();
        Some(SettingsStack(layers).host(name.clone(), route, groups))
    }

    pub(super) fn parse(source: &SourceFile, home: &Path) -> Result<Self, InventoryError> {
        let document = parse_toml(source)?;
        let folder = source.path.parent().unwrap_or(Path::new(""));
        let read = |field, kind| {
            let mut table = InventoryTable::read(field, kind)?;
            table.settings = table.settings.with_absolute_paths(folder, home);
            Ok::<_, InventoryError>(table)
        };

        let mut inventory = Self::default();
        let mut host_fields = Vec::new();
        let mut source_fields = Vec::new();
        for section in TomlField::all(source, document.get_ref()) {
            match section.name() {
                "defaults" => inventory.defaults = read(section, TableKind::Shared)?,
                "groups" => {
                    for field in section.fields()? {
                        check_group_table(field)?;
                        let table = Spanned::new(field.key_span(), read(field, TableKind::Shared)?);
                        inventory.groups.insert(field.name().to_owned(), table);
                    }
                }
                "hosts" => {
                    host_fields.extend(section.fields()?);
                    inventory.host_tables.reserve(host_fields.len().min(MAX_HOSTS));
                    for field in &host_fields {
                        let table = read(*field, TableKind::Host)?;
                        for group in &table.groups {
                            let mention = inventory.group_mentions.entry(group.get_ref().clone());
                            mention.or_insert(group.span());
                        }
                        inventory.host_tables.push(table);
                    }
                }
                "sources" => source_fields.extend(section.fields()?),
                _ => return Err(section.unknown_section()),
            }
        }
        for field in source_fields {
            check_group_table(field)?;
            let name = field.name().to_owned();
            let empty = Spanned::new(field.key_span(), InventoryTable::default());
            inventory.groups.entry(name.clone()).or_insert(empty);
            inventory.group_mentions.entry(name.clone()).or_insert(field.key_span());
            inventory.sources.insert(name, read(field, TableKind::Source)?);
        }
        inventory.hosts = inventory.expand_hosts(source, &host_fields)?;
        inventory.check_groups(source)?;
        Ok(inventory)
    }

    /// Expands the tables under `[hosts]`, which may overlap, into hosts.
    fn expand_hosts(
        &self,
        source: &SourceFile,
        fields: &[TomlField],
    ) -> Result<IndexMap<HostName, DeclaredHost>, InventoryError> {
        let mut hosts: IndexMap<HostName, DeclaredHost> = IndexMap::with_capacity(fields.len());
        let mut count = 0;
        let mut bytes = 0_usize;
        for (index, (field, table)) in fields.iter().zip(&self.host_tables).enumerate() {
            let names = range::expand(field.name()).map_err(|error| field.at_key(error))?;
            count += names.len();
            bytes = bytes.saturating_add(names.len().saturating_mul(self.bytes_per_host(table)));
            if count > MAX_HOST_MENTIONS {
                let why = format!("the tables name hosts more than {MAX_HOST_MENTIONS} times");
                return Err(field.at_key(why));
            }
            if bytes > MAX_SETTINGS_MIB << 20 {
                let why = format!("the hosts' settings add up to over {MAX_SETTINGS_MIB} MiB");
                return Err(field.at_key(why));
            }
            let routes = table.route.as_ref().map(|route| {
                let range = (names[0] != field.name()).then_some(names.len());
                expand_routes(route.get_ref(), range)
                    .map_err(|error| source.locate(route.span(), error))
            });
            let mut routes = routes.transpose()?.into_iter().flatten();
            for name in names {
                let is_own = name == field.name();
                let name = name.parse().map_err(|why: String| field.at_key(why))?;
                hosts.entry(name).or_default().add(index, is_own, routes.next());
            }
            if hosts.len() > MAX_HOSTS {
                return Err(field.at_key(format!("more than {MAX_HOSTS} hosts")));
            }
        }

        for (name, host) in &mut hosts {
            if host.route.is_none() {
                let field = fields[host.table_indexes().next().unwrap_or_default()];
                let hint = "give this host a destination: ssh = \"user@host:port\"";
                let located = |error: InventoryError| field.at_key(error.with_hint(hint));
                host.route = self.source_route(name, self.groups_of(host)).map_err(located)?;
                if host.route.is_none() {
                    default_route(name).map_err(located)?;
                }
            }
        }
        Ok(hosts)
    }

    fn bytes_per_host(&self, table: &InventoryTable) -> usize {
        let groups = table.groups.iter().filter_map(|group| self.groups.get(group.get_ref()));
        let tables = groups.map(Spanned::get_ref).chain([table, &self.defaults]);
        tables.map(|table| table.size_bytes).sum()
    }

    /// Refuses a group name that looks like a typo. A group needs no table, so a misspelled one would
    /// be valid, and its host would silently miss the settings of the intended group.
    fn check_groups(&self, source: &SourceFile) -> Result<(), InventoryError> {
        let tables = self.groups.iter().map(|(name, table)| (name.as_str(), table.span()));
        let mentions = self.group_mentions.iter().map(|(name, span)| (name.as_str(), span.clone()));
        let typo = |name: &str, span, other: &str| {
            let message = format!("the group {name:?} looks like a typo of {other:?}");
            let hint = format!("correct it, or add the table [groups.{name:?}] if it is meant");
            Err(source.locate(span, InventoryError::new(message).with_hint(hint)))
        };

        let mut spellings = HashMap::new();
        let mut without_table = IndexMap::new();
        for (name, span) in tables.chain(mentions) {
            if self.hosts.contains_key(name) {
                let error = InventoryError::new(format!("{name:?} names both a host and a group"));
                return Err(source.locate(span, error.with_hint("rename one of them")));
            }
            let first = *spellings.entry(name.to_lowercase().replace('_', "-")).or_insert(name);
            if !self.groups.contains_key(name) {
                if first != name {
                    return typo(name, span, first);
                }
                without_table.entry(name).or_insert(span);
            }
        }

        let unused = self.groups.keys().filter(|name| !self.group_mentions.contains_key(*name));
        let without_digits = |name: &str| name.replace(|c: char| c.is_ascii_digit(), "");
        for unused in unused.take(MAX_UNUSED_GROUPS_CHECKED) {
            let near = text::closest_match(unused, without_table.keys().copied());
            if let Some(near) = near.filter(|near| without_digits(near) != without_digits(unused)) {
                return typo(near, without_table[near].clone(), unused);
            }
        }
        Ok(())
    }

    pub(super) fn groups_of<'a>(&'a self, host: &'a DeclaredHost) -> impl Iterator<Item = &'a str> {
        let groups = host.table_indexes().flat_map(|index| &self.host_tables[index].groups);
        groups.map(|group| group.get_ref().as_str())
    }
}

fn parse_toml(source: &SourceFile) -> Result<Spanned<DeTable<'_>>, InventoryError> {
    DeTable::parse(&source.text).map_err(|error| {
        let span = error.span().unwrap_or_default();
        let cause = unquoted_name_error(source.line_at(span.start));
        source.locate(span, cause.unwrap_or_else(|| InventoryError::new(error.message())))
    })
}

/// Greater than `MAX_HOSTS`, because ranges may overlap and name one host several times.
const MAX_HOST_MENTIONS: usize = 4 * MAX_HOSTS;

/// Every host holds its own copy of its settings, so a short file could otherwise fill memory.
const MAX_SETTINGS_MIB: usize = 256;

/// Each group table that no host uses is compared with every group name, which is quadratic.
const MAX_UNUSED_GROUPS_CHECKED: usize = 32;

#[derive(Default)]
pub(super) struct DeclaredHost {
    /// `None` if the name is the destination.
    pub route: Option<HostRoute>,
    /// What each source has said of the host. Indexes into `Inventory::host_tables`, as are the next two.
    pub source_tables: Vec<usize>,
    range_tables: Vec<usize>,
    own_table: Option<usize>,
    has_own_route: bool,
}

impl DeclaredHost {
    fn add(&mut self, table: usize, is_own: bool, route: Option<HostRoute>) {
        if route.is_some() && !self.has_own_route {
            self.route = route;
            self.has_own_route = is_own;
        }
        if is_own { self.own_table = Some(table) } else { self.range_tables.push(table) }
    }

    /// In order of precedence, the lowest first.
    pub fn table_indexes(&self) -> impl Iterator<Item = usize> {
        self.source_tables.iter().chain(&self.range_tables).copied().chain(self.own_table)
    }

    pub fn is_in_file(&self) -> bool {
        self.own_table.is_some() || !self.range_tables.is_empty()
    }
}

fn default_route(name: &HostName) -> Result<HostRoute, InventoryError> {
    if name.as_str() == LOCAL { Ok(HostRoute::Local) } else { ssh_route(name.as_str()) }
}

fn check_group_table(table: TomlField) -> Result<(), InventoryError> {
    check_name("group", table.name()).map_err(|why| {
        let error = InventoryError::new(why);
        table.at_key(if table.name() == ALL { error.with_hint("use [defaults]") } else { error })
    })
}

/// Returns a route for each host of a table. `range` is the number of hosts if the table's name is a
/// range. A range in `route` must then have as many values, which are paired with the hosts in order.
fn expand_routes(
    route: &RouteTemplate,
    range: Option<usize>,
) -> Result<Vec<HostRoute>, InventoryError> {
    let count = range.unwrap_or(1);
    let check_count = |word: &str, words: Vec<String>| match words.len() {
        n if n == 1 || n == count => Ok(words),
        n => {
            let hosts = text::pluralize(count, "host");
            Err(format!("{} stands for {n} names, but the table is for {hosts}", quoted(word)))
        }
    };
    match route {
        RouteTemplate::Ssh(ssh) => {
            let destinations = check_count(ssh, range::expand(ssh)?)?;
            destinations.iter().cycle().take(count).map(|to| ssh_route(to)).collect()
        }
        RouteTemplate::Connect(command) => {
            // Brackets have other uses in a command, so a word is expanded only if it is a valid range
            // and the table's name is a range too.
            let column = |word: &String| match range.map(|_| range::expand(word)) {
                Some(Ok(words)) if words.len() > 1 || count == 1 => check_count(word, words),
                _ => Ok(vec![word.clone()]),
            };
            let columns = command.iter().map(column).collect::<Result<Vec<_>, _>>()?;
            let row =
                |n: usize| columns.iter().map(|words| words[n % words.len()].clone()).collect();
            Ok((0..count).map(row).map(HostRoute::Command).collect())
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SAMPLE: &str = r#"defaults = { cwd = "~/é", slots = 0x2, sandbox = "read-only" }
[groups.gpu] # 語
vars = { a = [1.5, 1979-05-27, { b = true }] }
[hosts."n[08-10]"]
ssh = "ci@10.0.0.[1-3]:22"
groups = ["gpu"]
[hosts.n09]
connect = ["x", '''y''']
env.A = "\u001b"
"#;

    fn parse(text: &str) -> Result<Vec<Host>, InventoryError> {
        let source = SourceFile::decode(Path::new("/f"), text.as_bytes())?;
        let inventory = Inventory::parse(&source, Path::new("/"))?;
        Ok(inventory.host_names().filter_map(|name| inventory.host(name.as_str())).collect())
    }

    #[test]
    fn the_undamaged_sample_loads() {
        assert_eq!(parse(SAMPLE).unwrap().len(), 3);
    }

    proptest! {
        #![proptest_config(crate::seeded(1024))]

        #[test]
        fn a_damaged_file_loads_or_gets_a_located_error(
            typos in prop::collection::vec(
                (any::<prop::sample::Index>(), 0..6_usize, "[\\[\\]{}.,=\"'#\\\\ \t\n\x1b0-9a語-]{0,2}"),
                1..4,
            ),
        ) {
            let mut text = SAMPLE.to_owned();
            for (at, length, typed) in typos {
                let start = text.floor_char_boundary(at.index(text.len()));
                text.replace_range(start..text.floor_char_boundary(start + length), &typed);
            }
            let loaded = parse(&text);
            prop_assert_eq!(&parse(&format!("\u{feff}{}", text.replace('\n', "\r\n"))), &loaded);
            if let Err(error) = loaded {
                let message = error.to_string();
                prop_assert!(message.starts_with("/f:") && !message.contains('\x1b'), "{}", message);
            }
        }
    }
}
