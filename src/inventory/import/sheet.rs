//! Imports a spreadsheet's table, which has a host or a range of hosts in each row.

use super::{HostImport, ImportedHost, ssh_config};
use crate::inventory::error::quoted;
use crate::inventory::host::ssh_route;
use crate::inventory::source::SourceFile;
use crate::inventory::{HostName, InventoryError, MAX_HOSTS, range};
use crate::text::sheet::{ColumnHeadings, SheetError, SheetRow, SheetTable};

const COLUMNS: [ColumnHeadings; 8] = [
    &["name", "alias"],
    &["host", "hosts", "server", "servers", "servername", "machine", "node", "instance"],
    &["hostname", "hostnames", "fqdn"],
    &["address", "ip", "ipaddress", "ssh"],
    &["user", "username", "sshuser"],
    &["port", "sshport"],
    &["groups", "group"],
    &["cwd"],
];

/// What people write in an address column when the cell is no address.
const PLACEHOLDERS: [&str; 8] = ["yes", "no", "true", "false", "tbd", "none", "unknown", "dhcp"];

type HostSheet<'a> = SheetTable<'a, { COLUMNS.len() }>;

pub fn find(source: &SourceFile) -> Option<HostSheet<'_>> {
    let sheet = SheetTable::find(&source.path.to_string_lossy(), &source.text, COLUMNS)?;
    // In an ssh_config, `Host<tab>devbox` reads as a header with one known column, and an indented
    // `HostName<tab>server` as a header with two.
    let mut lines = source.text.lines();
    let has_host_line_above =
        lines.by_ref().take(sheet.header_line - 1).any(ssh_config::is_ssh_config);
    let is_ssh_config = match sheet.known_columns() {
        1 => ssh_config::is_ssh_config(&source.text),
        _ => has_host_line_above && lines.next()?.starts_with([' ', '\t']),
    };
    (!is_ssh_config).then_some(sheet)
}

pub fn read(
    source: &SourceFile,
    sheet: &HostSheet,
    import: &mut HostImport,
) -> Result<(), InventoryError> {
    let at_line = |line: usize, error: InventoryError| {
        error.map_message(|message| format!("{}:{line}: {message}", source.path.display()))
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

/// Of the four columns that identify a host, the first that has a value gives the name, and the last
/// gives the address.
fn hosts_of_row(
    cells: [Option<String>; COLUMNS.len()],
) -> Result<Vec<(String, ImportedHost)>, InventoryError> {
    let [name, host, hostname, address, user, port, groups, cwd] = cells;
    let identifiers: Vec<_> = [name, host, hostname, address].into_iter().flatten().collect();
    let (Some(name), Some(address)) = (identifiers.first(), identifiers.last()) else {
        return Err(InventoryError::new("the row has no host").with_hint(
            "each row needs a cell in one of the columns `name`, `host`, `hostname` and `address`",
        ));
    };
    let names = range::expand_destination(name)?;
    let addresses = range::expand_destination(address)?;
    if names.len() != addresses.len() {
        return Err(format!("the ranges {name} and {address} differ in length").into());
    }
    // A data frame saves a column of whole numbers that has gaps as `22.0`.
    let port = port.as_deref().map(|port| port.trim_end_matches(".0"));
    let groups = groups.unwrap_or_default();
    let groups = groups.split([',', ';', '\n']).map(str::trim).filter(|group| !group.is_empty());
    let host = |(name, address): (String, String)| {
        name.parse::<HostName>()?;
        if address.parse::<HostName>().is_err() || PLACEHOLDERS.contains(&&*address.to_lowercase())
        {
            return Err(InventoryError::new(format!("{} is not an address", quoted(&address)))
                .with_hint("leave the cell empty to reach the host by its name"));
        }
        let user = user.as_ref().map(|user| format!("{user}@")).unwrap_or_default();
        let address = address.strip_prefix(&user).unwrap_or(&address);
        if !user.is_empty() && address.contains('@') {
            return Err(format!("{address} and the `user` column name different users").into());
        }
        let is_ipv6 = address.matches(':').count() > 1 && !address.contains('[');
        let destination = match port {
            Some(port) if is_ipv6 => format!("{user}[{address}]:{port}"),
            Some(port) => format!("{user}{address}:{port}"),
            None => format!("{user}{address}"),
        };
        ssh_route(&destination)?;
        let groups = groups.clone().map(str::to_owned).collect();
        let ssh = Some(destination);
        Ok((name, ImportedHost { ssh, groups, cwd: cwd.clone(), ..Default::default() }))
    };
    names.into_iter().zip(addresses).map(host).collect()
}

/// Merges the rows of one host, since a table may have a row for each of the host's groups.
fn add(import: &mut HostImport, name: &str, table: ImportedHost) -> Result<(), InventoryError> {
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
