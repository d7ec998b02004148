//! An inventory file: its tables, and the hosts that they add up to.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;

use indexmap::{IndexMap, IndexSet};
use toml::Spanned;
use toml::de::DeTable;

use super::entry::{Entry, Field, Owner, Way, unquoted_name};
use super::error::quoted;
use super::host::check_name;
use super::pattern::Scope;
use super::settings::Stack;
use super::source::Source;
use super::{ALL, Error, Host, HostName, LOCAL, MAX_HOSTS, Settings, range};
use crate::text;
use crate::transport::Route;

/// A file that has been checked in full, so nothing asked of it can fail.
#[derive(Default)]
pub struct Inventory {
    defaults: Entry,
    /// The groups that have a table.
    groups: IndexMap<String, Spanned<Entry>>,
    /// The groups that a host is in, and where each is first named.
    mentions: IndexMap<String, Range<usize>>,
    /// The tables under `[hosts]`.
    entries: Vec<Entry>,
    members: IndexMap<HostName, Member>,
}

impl Inventory {
    /// `home` is what `~` means in the controller's own paths.
    pub fn load(path: &Path, home: &Path) -> Result<Self, Error> {
        if matches!(path.try_exists(), Ok(false)) {
            return Err(Error::new(format!("there is no inventory at {}", path.display()))
                .with_hint(
                    "`codex-fleet hosts import ~/.ssh/config` makes one; or use --ssh HOST",
                ));
        }
        Self::parse(&Source::read(path)?, home)
    }

    /// The host as the file alone describes it, disabled or not.
    pub fn host(&self, name: &str) -> Option<Host> {
        let (name, member) = self.members.get_key_value(name)?;
        Some(self.resolve(name, member, &Settings::default(), &Settings::default()))
    }

    pub fn host_names(&self) -> impl Iterator<Item = &HostName> {
        self.members.keys()
    }

    pub fn group_names(&self) -> impl Iterator<Item = &str> {
        let bare = self.mentions.keys().filter(|name| !self.groups.contains_key(*name));
        self.groups.keys().chain(bare).map(String::as_str)
    }

    pub(super) fn defaults(&self) -> &Settings {
        &self.defaults.settings
    }

    /// What a pattern can name here.
    pub(super) fn scope(&self, place: String) -> Scope<'_> {
        let members = self.members.iter().map(|(name, it)| (name.as_str(), self.groups_of(it)));
        Scope::new(members, place).with_groups(self.group_names())
    }

    /// The hosts whose positions are picked, with `flags` above the file's settings and the
    /// environment below them.
    pub(super) fn hosts<'a>(
        &self,
        is_picked: impl Fn(usize) -> bool,
        flags: &Settings,
        environment: impl Fn(&Route) -> &'a Settings,
    ) -> Vec<Host> {
        let resolve = |(_, (name, member)): (_, (_, &Member))| {
            self.resolve(name, member, flags, environment(member.route()))
        };
        self.members
            .iter()
            .enumerate()
            .filter(|(index, _)| is_picked(*index))
            .map(resolve)
            .collect()
    }

    pub(super) fn parse(source: &Source, home: &Path) -> Result<Self, Error> {
        let document = parse_toml(source)?;
        let folder = source.path.parent().unwrap_or(Path::new(""));
        let read = |table, owner| {
            let entry = Entry::read(table, owner)?;
            Ok::<_, Error>(Entry { settings: entry.settings.anchored(folder, home), ..entry })
        };

        let (mut inventory, mut tables) = (Self::default(), Vec::new());
        for section in Field::all(source, document.get_ref()) {
            match section.name() {
                "defaults" => inventory.defaults = read(section, Owner::Many)?,
                "groups" => {
                    for table in section.fields()? {
                        check_group_table(table)?;
                        let entry = Spanned::new(table.key_span(), read(table, Owner::Many)?);
                        inventory.groups.insert(table.name().to_owned(), entry);
                    }
                }
                "hosts" => {
                    tables.extend(section.fields()?);
                    inventory.entries.reserve(tables.len().min(MAX_HOSTS));
                    for table in &tables {
                        inventory.add_entry(read(*table, Owner::Host)?);
                    }
                }
                _ => return Err(section.unknown_section()),
            }
        }
        inventory.members = inventory.enrol(source, &tables)?;
        inventory.check_groups(source)?;
        Ok(inventory)
    }

    fn add_entry(&mut self, entry: Entry) {
        for group in &entry.groups {
            if !self.mentions.contains_key(group.get_ref()) {
                self.mentions.insert(group.get_ref().clone(), group.span());
            }
        }
        self.entries.push(entry);
    }

    /// Expands the tables under `[hosts]`, which may overlap, into hosts.
    fn enrol(
        &self,
        source: &Source,
        tables: &[Field],
    ) -> Result<IndexMap<HostName, Member>, Error> {
        let mut members: IndexMap<HostName, Member> = IndexMap::with_capacity(tables.len());
        let (mut count, mut weight) = (0, 0_usize);
        for (index, (table, entry)) in tables.iter().zip(&self.entries).enumerate() {
            let names = range::expand(table.name()).map_err(|error| table.at_key(error))?;
            count += names.len();
            weight = weight.saturating_add(names.len().saturating_mul(self.weight(entry)));
            if count > MAX_MENTIONS {
                let why = format!("the tables name hosts more than {MAX_MENTIONS} times");
                return Err(table.at_key(why.into()));
            }
            if weight > MAX_SETTINGS_MIB << 20 {
                let why = format!("the hosts' settings add up to over {MAX_SETTINGS_MIB} MiB");
                return Err(table.at_key(why.into()));
            }
            let routes = entry.way.as_ref().map(|way| {
                let range = (names[0] != table.name()).then_some(names.len());
                routes(way.get_ref(), range).map_err(|error| source.locate(way.span(), error))
            });
            let mut routes = routes.transpose()?.into_iter().flatten();
            for name in names {
                let own = name == table.name();
                let name = name.parse().map_err(|why: String| table.at_key(why.into()))?;
                members.entry(name).or_default().add(index, own, routes.next());
            }
            if members.len() > MAX_HOSTS {
                return Err(table.at_key(format!("more than {MAX_HOSTS} hosts").into()));
            }
        }

        for (name, member) in &mut members {
            if member.route.is_none() && name.as_str() != LOCAL {
                member.route = Some(ssh_route(name.as_str()).map_err(|error| {
                    let hint = "give this host a destination: ssh = \"user@host:port\"";
                    tables[member.entries().next().unwrap_or_default()]
                        .at_key(error.with_hint(hint))
                })?);
            }
        }
        Ok(members)
    }

    fn weight(&self, entry: &Entry) -> usize {
        let groups = entry.groups.iter().filter_map(|group| self.groups.get(group.get_ref()));
        let tables = groups.map(Spanned::get_ref).chain([entry, &self.defaults]);
        tables.map(|table| table.weight).sum()
    }

    /// A group needs no table, so a slip in its name would quietly cost a host its settings.
    fn check_groups(&self, source: &Source) -> Result<(), Error> {
        let tables = self.groups.iter().map(|(name, table)| (name.as_str(), table.span()));
        let mentions = self.mentions.iter().map(|(name, span)| (name.as_str(), span.clone()));
        let slip = |name: &str, span, other: &str| {
            let error = Error::new(format!("the group {name:?} looks like a slip for {other:?}"));
            let hint = format!("correct it, or add the table [groups.{name:?}] if it is meant");
            Err(source.locate(span, error.with_hint(hint)))
        };

        let (mut spellings, mut bare) = (HashMap::new(), IndexMap::new());
        for (name, span) in tables.chain(mentions) {
            if self.members.contains_key(name) {
                let error = Error::new(format!("{name:?} names both a host and a group"));
                return Err(source.locate(span, error.with_hint("rename one of them")));
            }
            let first = *spellings.entry(name.to_lowercase().replace('_', "-")).or_insert(name);
            if !self.groups.contains_key(name) {
                if first != name {
                    return slip(name, span, first);
                }
                bare.entry(name).or_insert(span);
            }
        }

        let idle = self.groups.keys().filter(|name| !self.mentions.contains_key(*name));
        let letters = |name: &str| name.replace(|c: char| c.is_ascii_digit(), "");
        for idle in idle.take(IDLE_CHECKED) {
            let near = text::nearest(idle, bare.keys().copied());
            if let Some(near) = near.filter(|near| letters(near) != letters(idle)) {
                return slip(near, bare[near].clone(), idle);
            }
        }
        Ok(())
    }

    fn groups_of<'a>(&'a self, member: &'a Member) -> impl Iterator<Item = &'a str> {
        let groups = member.entries().flat_map(|index| &self.entries[index].groups);
        groups.map(|group| group.get_ref().as_str())
    }

    fn resolve(&self, name: &HostName, member: &Member, over: &Settings, under: &Settings) -> Host {
        let entries = member.entries().map(|index| &self.entries[index]);
        let named = || self.groups_of(member);
        let groups = named().filter_map(|group| self.groups.get(group)).map(Spanned::get_ref);
        let tables = [&self.defaults].into_iter().chain(groups).chain(entries);
        let layers = [under].into_iter().chain(tables.map(|table| &table.settings)).chain([over]);
        let groups = named().collect::<IndexSet<_>>().into_iter().map(str::to_owned).collect();
        Stack(layers.collect()).host(name.clone(), member.route().clone(), groups)
    }
}

fn parse_toml(source: &Source) -> Result<Spanned<DeTable<'_>>, Error> {
    DeTable::parse(&source.text).map_err(|error| {
        let span = error.span().unwrap_or_default();
        let cause = unquoted_name(source.line_at(span.start));
        source.locate(span, cause.unwrap_or_else(|| Error::new(error.message())))
    })
}

pub(super) fn ssh_route(destination: &str) -> Result<Route, Error> {
    let bad = |why| Error::new(format!("bad SSH destination {}: {why}", quoted(destination)));
    destination.parse().map(Route::Ssh).map_err(bad)
}

/// Ranges may overlap, so a host can be named by several tables.
const MAX_MENTIONS: usize = 4 * MAX_HOSTS;

/// Every host holds its own copy of its settings, so a short file could otherwise fill memory.
const MAX_SETTINGS_MIB: usize = 256;

/// Each group table without hosts is compared with every other group.
const IDLE_CHECKED: usize = 32;

/// What the tables that name one host say of it.
#[derive(Default)]
struct Member {
    /// `None` for this machine.
    route: Option<Route>,
    /// Positions in `Inventory::entries`.
    ranges: Vec<usize>,
    own: Option<usize>,
    has_own_route: bool,
}

impl Member {
    fn add(&mut self, entry: usize, own: bool, route: Option<Route>) {
        if route.is_some() && !self.has_own_route {
            (self.route, self.has_own_route) = (route, own);
        }
        if own { self.own = Some(entry) } else { self.ranges.push(entry) }
    }

    /// The weakest first.
    fn entries(&self) -> impl Iterator<Item = usize> {
        self.ranges.iter().copied().chain(self.own)
    }

    fn route(&self) -> &Route {
        self.route.as_ref().unwrap_or(&Route::Local)
    }
}

fn check_group_table(table: Field) -> Result<(), Error> {
    check_name("group", table.name()).map_err(|why| {
        let error = Error::new(why);
        table.at_key(if table.name() == ALL { error.with_hint("use [defaults]") } else { error })
    })
}

/// A route for each host of a table. If its name is a `range` of so many, those in `way` keep step.
fn routes(way: &Way, range: Option<usize>) -> Result<Vec<Route>, Error> {
    let count = range.unwrap_or(1);
    let in_step = |word: &str, words: Vec<String>| match words.len() {
        n if n == 1 || n == count => Ok(words),
        n => Err(Error::new(format!(
            "{} stands for {n} names, but the table is for {}",
            quoted(word),
            text::count(count, "host"),
        ))),
    };
    match way {
        Way::Ssh(ssh) => {
            let destinations = in_step(ssh, range::expand(ssh)?)?;
            destinations.iter().cycle().take(count).map(|to| ssh_route(to)).collect()
        }
        Way::Connect(command) => {
            // Brackets have other uses in a command, so only a true range, under a range, is one.
            let column = |word: &String| match range.map(|_| range::expand(word)) {
                Some(Ok(words)) if words.len() > 1 || count == 1 => in_step(word, words),
                _ => Ok(vec![word.clone()]),
            };
            let columns = command.iter().map(column).collect::<Result<Vec<_>, _>>()?;
            let row =
                |n: usize| columns.iter().map(|words| words[n % words.len()].clone()).collect();
            Ok((0..count).map(row).map(Route::Command).collect())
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

    fn parse(text: &str) -> Result<Vec<Host>, Error> {
        let source = Source::decode(Path::new("/f"), text.as_bytes())?;
        let unset = Settings::default();
        Ok(Inventory::parse(&source, Path::new("/"))?.hosts(|_| true, &unset, |_| &unset))
    }

    #[test]
    fn the_undamaged_sample_loads() {
        assert_eq!(parse(SAMPLE).unwrap().len(), 3);
    }

    proptest! {
        #![proptest_config(crate::seeded(1024))]

        #[test]
        fn a_damaged_file_loads_or_gets_a_located_error(
            slips in prop::collection::vec(
                (any::<prop::sample::Index>(), 0..6_usize, "[\\[\\]{}.,=\"'#\\\\ \t\n\x1b0-9a語-]{0,2}"),
                1..4,
            ),
        ) {
            let mut text = SAMPLE.to_owned();
            for (at, length, typed) in slips {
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
