//! Imports the JSON of `ansible-inventory --list`: each host's groups and SSH connection variables.

use std::fmt::{self, Formatter};

use indexmap::{IndexMap, IndexSet};
use serde::Deserialize;
use serde::de::{self, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::{HostImport, ImportedHost};
use crate::inventory::source::SourceFile;
use crate::inventory::{ALL, InventoryError, MAX_HOSTS};

pub fn read(source: &SourceFile, import: &mut HostImport) -> Result<(), InventoryError> {
    let bad = |why: String| {
        InventoryError::new(format!("{}: {why}", source.path.display()))
            .with_hint("give the output of `ansible-inventory --list`, without --export")
    };
    let listing: AnsibleListing =
        serde_json::from_str(&source.text).map_err(|error| bad(error.to_string()))?;
    let unset = ConnectionVars::default();
    // Group variables appear only with `--export`. Without it Ansible has applied its own rules of
    // inheritance, which we do not reimplement.
    if let Some((name, _)) = listing.groups.iter().find(|(_, group)| group.vars != unset) {
        return Err(bad(format!("the group {name:?} has connection variables of its own")));
    }

    for (name, groups) in listing.memberships()? {
        let vars = listing.meta.hostvars.0.get(name).unwrap_or(&unset);
        match vars.table(name) {
            Ok(table) => import.add(name, ImportedHost { groups, ..table })?,
            Err(why) => {
                import.note(name, &format!("left out, as {why}"));
                continue;
            }
        }
        if vars.ansible_ssh_common_args.is_some() || vars.ansible_ssh_extra_args.is_some() {
            let note = "Ansible's ssh arguments are not carried over: put them in ssh_config";
            import.note(name, note);
        }
    }
    Ok(())
}

/// Limits nested groups, in which a host counts once for every group above it.
const MAX_MEMBERSHIPS: usize = 2_000_000;

#[derive(Default)]
struct AnsibleListing {
    meta: AnsibleMeta,
    groups: IndexMap<String, AnsibleGroup>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AnsibleMeta {
    hostvars: VarsByHost,
}

#[derive(Default)]
struct VarsByHost(IndexMap<String, ConnectionVars>);

#[derive(Default)]
struct NameList(Vec<String>);

#[derive(Default, Deserialize)]
#[serde(default, expecting = "a group")]
struct AnsibleGroup {
    hosts: NameList,
    children: NameList,
    vars: ConnectionVars,
}

/// As in Ansible's ssh plugin, the older `ansible_ssh_*` name of each pair wins.
#[derive(Default, Deserialize, PartialEq)]
struct ConnectionVars {
    ansible_connection: Option<AnsibleValue>,
    ansible_host: Option<AnsibleValue>,
    ansible_ssh_host: Option<AnsibleValue>,
    ansible_user: Option<AnsibleValue>,
    ansible_ssh_user: Option<AnsibleValue>,
    ansible_port: Option<AnsibleValue>,
    ansible_ssh_port: Option<AnsibleValue>,
    ansible_private_key_file: Option<AnsibleValue>,
    ansible_ssh_private_key_file: Option<AnsibleValue>,
    ansible_ssh_common_args: Option<IgnoredAny>,
    ansible_ssh_extra_args: Option<IgnoredAny>,
}

#[derive(Deserialize, PartialEq)]
#[serde(untagged)]
enum AnsibleValue {
    Text(String),
    Number(f64),
    /// Text from a cloud source, which Ansible marks so that it is not evaluated as a template.
    Unsafe {
        #[serde(rename = "__ansible_unsafe")]
        text: String,
    },
    Other(IgnoredAny),
}

impl AnsibleGroup {
    fn member_count(&self) -> usize {
        self.hosts.0.len() + self.children.0.len()
    }
}

impl AnsibleListing {
    /// Each host's groups, a parent before its children so that a child's settings win.
    fn memberships(&self) -> Result<IndexMap<&str, Vec<String>>, InventoryError> {
        let mut steps = 0;
        let mut count_steps = |more: usize| {
            steps += more;
            let too_many = || format!("groups hold over {MAX_MEMBERSHIPS} members in all");
            (steps <= MAX_MEMBERSHIPS).then_some(()).ok_or_else(too_many)
        };

        let mut subtrees: Vec<(usize, IndexSet<usize>)> = Vec::new();
        let mut ancestors = vec![0; self.groups.len()];
        for root in 0..self.groups.len() {
            let mut subtree = IndexSet::from([root]);
            let mut next = 0;
            while let Some(&member) = subtree.get_index(next) {
                let group = &self.groups[member];
                count_steps(1 + group.member_count())?;
                let children = group.children.0.iter();
                subtree.extend(children.filter_map(|child| self.groups.get_index_of(child)));
                ancestors[member] += 1;
                next += 1;
            }
            subtrees.push((root, subtree));
        }
        subtrees.sort_by_key(|(root, _)| ancestors[*root]);

        let group_names: Vec<_> = self.groups.keys().collect();
        let mut hosts: IndexMap<&str, Vec<String>> = IndexMap::new();
        for (root, subtree) in subtrees {
            let group = group_names[root];
            for host in subtree.iter().flat_map(|member| &self.groups[*member].hosts.0) {
                let groups = hosts.entry(host).or_default();
                if group != ALL && group != "ungrouped" && groups.last() != Some(group) {
                    // Each host stores a copy of the name, so a long name counts more.
                    count_steps(group.len() / 32)?;
                    groups.push(group.clone());
                }
            }
        }
        for host in self.meta.hostvars.0.keys() {
            hosts.entry(host).or_default();
        }
        Ok(hosts)
    }
}

/// These types have their own visitors, to stop reading at a limit and keep an error's position.
macro_rules! deserialize_by_visiting {
    ($($type:ty),*) => {$(
        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_any(Self::default())
            }
        }
    )*};
}

deserialize_by_visiting!(AnsibleListing, VarsByHost, NameList);

impl<'de> Visitor<'de> for AnsibleListing {
    type Value = Self;

    fn expecting(&self, f: &mut Formatter) -> fmt::Result {
        f.write_str("Ansible's groups")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        let mut members = 0;
        while let Some(key) = map.next_key::<String>()? {
            if key == "_meta" {
                self.meta = map.next_value()?;
            } else {
                let group: AnsibleGroup = map.next_value()?;
                members += group.member_count();
                self.groups.insert(key, group);
                check_limit(members, MAX_MEMBERSHIPS, "members of groups")?;
                check_limit(self.groups.len(), MAX_HOSTS, "groups")?;
            }
        }
        Ok(self)
    }
}

impl<'de> Visitor<'de> for VarsByHost {
    type Value = Self;

    fn expecting(&self, f: &mut Formatter) -> fmt::Result {
        f.write_str("the variables of each host")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((host, vars)) = map.next_entry()? {
            self.0.insert(host, vars);
            check_limit(self.0.len(), MAX_HOSTS, "hosts")?;
        }
        Ok(self)
    }
}

impl<'de> Visitor<'de> for NameList {
    type Value = Self;

    fn expecting(&self, f: &mut Formatter) -> fmt::Result {
        f.write_str("a list of names")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut names: A) -> Result<Self, A::Error> {
        while let Some(name) = names.next_element()? {
            let (AnsibleValue::Text(text) | AnsibleValue::Unsafe { text }) = name else {
                return Err(de::Error::custom("a name is not text"));
            };
            self.0.push(text);
            check_limit(self.0.len(), MAX_HOSTS, "names in a list")?;
        }
        Ok(self)
    }
}

fn check_limit<E: de::Error>(count: usize, limit: usize, what: &str) -> Result<(), E> {
    if count <= limit { Ok(()) } else { Err(E::custom(format!("more than {limit} {what}"))) }
}

impl ConnectionVars {
    fn table(&self, name: &str) -> Result<ImportedHost, String> {
        let connection = text(&self.ansible_connection, &None)?;
        let plugin = connection.as_deref().and_then(|name| name.rsplit('.').next());
        let ssh_plugins = ["ssh", "smart", "paramiko", "paramiko_ssh"];
        if let Some(other) = plugin.filter(|plugin| !ssh_plugins.contains(plugin)) {
            return Err(format!("Ansible reaches it by {other:?} and not by SSH"));
        }

        let host = text(&self.ansible_ssh_host, &self.ansible_host)?.unwrap_or_else(|| name.into());
        let user = text(&self.ansible_ssh_user, &self.ansible_user)?.map(|user| user + "@");
        let address = match text(&self.ansible_ssh_port, &self.ansible_port)? {
            Some(port) if host.contains(':') => format!("[{host}]:{port}"),
            Some(port) => format!("{host}:{port}"),
            None if host.contains(':') => format!("[{host}]"),
            None => host,
        };

        // Ansible resolves a relative key path from the current folder, but an inventory from its own folder.
        let key = text(&self.ansible_ssh_private_key_file, &self.ansible_private_key_file)?;
        let make_absolute = |key: String| {
            let path = std::path::absolute(&key).ok().filter(|_| !key.starts_with('~'));
            path.map_or(key, |path| path.display().to_string())
        };
        let ssh = Some(user.unwrap_or_default() + &address);
        Ok(ImportedHost { ssh, identity_file: key.map(make_absolute), ..ImportedHost::default() })
    }
}

fn text(
    value: &Option<AnsibleValue>,
    fallback: &Option<AnsibleValue>,
) -> Result<Option<String>, String> {
    let is_template = |text: &str| text.contains("{{") || text.contains("{%");
    match value.as_ref().or(fallback.as_ref()) {
        None => Ok(None),
        Some(AnsibleValue::Number(number)) => Ok(Some(number.to_string())),
        Some(AnsibleValue::Text(text) | AnsibleValue::Unsafe { text }) if !is_template(text) => {
            Ok(Some(text.clone()).filter(|text| !text.is_empty()))
        }
        Some(_) => Err("a connection variable is a template or is encrypted".to_owned()),
    }
}
