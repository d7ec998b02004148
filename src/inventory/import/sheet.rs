//! A spreadsheet's table, with a host or a range of hosts in each row.

use super::{Import, Table, ssh_config};
use crate::inventory::file::ssh_route;
use crate::inventory::source::Source;
use crate::inventory::{Error, HostName, MAX_HOSTS, range};
use crate::text::sheet::{Headings, Sheet, SheetError, SheetRow};

const COLUMNS: [Headings; 8] = [
    &["name", "alias"],
    &["host", "hosts", "server", "servers", "servername", "machine", "node"],
    &["hostname", "hostnames", "fqdn"],
    &["address", "ip", "ipaddress", "ssh"],
    &["user", "username"],
    &["port"],
    &["groups", "group"],
    &["cwd"],
];

type HostSheet<'a> = Sheet<'a, { COLUMNS.len() }>;

pub fn find(source: &Source) -> Option<HostSheet<'_>> {
    let sheet = Sheet::find(&source.path.to_string_lossy(), &source.text, COLUMNS)?;
    // The line `Host<tab>devbox` of an ssh_config reads as a header with one known column.
    Some(sheet).filter(|sheet| sheet.known_columns() > 1 || !ssh_config::is_one(&source.text))
}

pub fn read(source: &Source, sheet: &HostSheet, import: &mut Import) -> Result<(), Error> {
    let at_line = |line: usize, error: Error| {
        error.reword(|message| format!("{}:{line}: {message}", source.path.display()))
    };
    let located = |error: SheetError| at_line(error.line, error.to_string().into());
    let mut count = 0;
    for row in sheet.rows().map_err(located)? {
        let SheetRow { line, cells } = row.map_err(located)?;
        let hosts = hosts_of_row(cells).map_err(|error| at_line(line, error))?;
        count += hosts.len();
        if count > MAX_HOSTS {
            return Err(at_line(line, format!("more than {MAX_HOSTS} hosts").into()));
        }
        for (name, table) in hosts {
            add(import, &name, table).map_err(|error| at_line(line, error))?;
        }
    }
    for heading in sheet.other_headings() {
        import.note(heading, "column left out, as it is not a setting that a table can give");
    }
    Ok(())
}

/// The first of the columns that identify a host gives its name, and the last its address.
fn hosts_of_row(cells: [Option<String>; COLUMNS.len()]) -> Result<Vec<(String, Table)>, Error> {
    let [name, host, hostname, address, user, port, groups, cwd] = cells;
    let identifiers: Vec<_> = [name, host, hostname, address].into_iter().flatten().collect();
    let (Some(name), Some(address)) = (identifiers.first(), identifiers.last()) else {
        return Err(Error::new("the row has no host").with_hint(
            "each row needs a cell in one of the columns `name`, `host`, `hostname` and `address`",
        ));
    };
    let names = range::expand_destination(name)?;
    let addresses = range::expand_destination(address)?;
    if names.len() != addresses.len() {
        return Err(format!("the ranges {name} and {address} differ in length").into());
    }
    let groups = groups.unwrap_or_default();
    let groups = groups.split([',', ';', '\n']).map(str::trim).filter(|group| !group.is_empty());
    let host = |(name, address): (String, String)| {
        let is_ipv6 = address.matches(':').count() > 1 && !address.contains('[');
        let address = match &port {
            Some(port) if is_ipv6 => format!("[{address}]:{port}"),
            Some(port) => format!("{address}:{port}"),
            None => address,
        };
        let destination = user.iter().map(|user| format!("{user}@")).collect::<String>() + &address;
        name.parse::<HostName>()?;
        ssh_route(&destination)?;
        let groups = groups.clone().map(str::to_owned).collect();
        Ok((name, Table { ssh: Some(destination), groups, cwd: cwd.clone(), ..Table::default() }))
    };
    names.into_iter().zip(addresses).map(host).collect()
}

/// A host may have a row for each of its groups.
fn add(import: &mut Import, name: &str, table: Table) -> Result<(), Error> {
    let Some(earlier) = import.hosts.get_mut(name) else { return import.add(name, table) };
    if table.ssh.as_deref() != earlier.ssh.as_deref().or(Some(name)) || table.cwd != earlier.cwd {
        return Err(format!("an earlier row gives {name} another address or cwd").into());
    }
    for group in table.groups {
        if !earlier.groups.contains(&group) {
            earlier.groups.push(group);
        }
    }
    Ok(())
}
