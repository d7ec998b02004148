//! The hosts that a server may use: those that it was started with, as the inventory has them now.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use crate::inventory::{Host, Inventory, Selection};
use crate::protocol::Fault;

pub(super) struct Scope {
    /// Every host of the inventory, since the first pattern could name one that has gone.
    listing: Option<Selection>,
    members: Vec<Member>,
}

struct Member {
    host: Host,
    /// Not `local` or one of `--ssh`, which no file can take away.
    is_listed: bool,
}

impl Scope {
    pub fn new(selection: &Selection) -> Result<Self, Fault> {
        let hosts = selection.hosts()?;
        let listing = selection.file().map(|file| Selection {
            inventory: Some(std::path::absolute(file).unwrap_or_else(|_| file.to_owned())),
            pattern: None,
            ssh: Vec::new(),
            ..selection.clone()
        });
        let listed = listing.iter().flat_map(Selection::all_hosts).flatten();
        let listed: HashMap<_, _> = listed.map(|host| (host.name.clone(), host)).collect();
        let member = |host: Host| Member { is_listed: listed.get(&host.name) == Some(&host), host };
        Ok(Self { listing, members: hosts.into_iter().map(member).collect() })
    }

    pub fn inventory(&self) -> Option<PathBuf> {
        self.file().map(Path::to_owned)
    }

    pub fn file(&self) -> Option<&Path> {
        self.listing.as_ref()?.file()
    }

    pub fn at_start(&self) -> impl Iterator<Item = &Host> {
        self.members.iter().map(|member| &member.host)
    }

    /// Less those that are disabled, gone, or now the name of another machine.
    pub fn now(&self) -> Result<Vec<Host>, Fault> {
        let listed = match &self.listing {
            Some(listing) if self.members.iter().any(|it| it.is_listed) => all_hosts(listing)?,
            _ => Vec::new(),
        };
        let mut listed: HashMap<_, _> =
            listed.into_iter().map(|host| (host.name.clone(), host)).collect();
        let hosts = self.members.iter().filter_map(|Member { host, is_listed }| match is_listed {
            true => listed.remove(&host.name).filter(|now| now.is_same_machine(host)),
            false => Some(host.clone()),
        });
        Ok(hosts.filter(|host| !host.disabled).map(Host::anchored).collect())
    }
}

/// To a command, an inventory without hosts is a mistake. Here its last host has been removed.
fn all_hosts(listing: &Selection) -> Result<Vec<Host>, Fault> {
    let is_empty = |file| {
        Inventory::load(file, &listing.home).is_ok_and(|it| it.host_names().next().is_none())
    };
    match listing.all_hosts() {
        Err(_) if listing.file().is_some_and(is_empty) => Ok(Vec::new()),
        hosts => Ok(hosts?),
    }
}
