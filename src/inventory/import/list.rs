//! Imports a plain list. Each line has destinations or ranges of them, joined by commas as Slurm joins
//! them, and may end in a `#` comment.

use super::{FORMATS_HINT, HostImport, ImportedHost};
use crate::inventory::host::ssh_route;
use crate::inventory::source::SourceFile;
use crate::inventory::{HostName, InventoryError, MAX_HOSTS, range};

pub fn read(source: &SourceFile, import: &mut HostImport) -> Result<(), InventoryError> {
    let mut offset = 0;
    let mut count = 0;
    for line in source.text.split_inclusive('\n') {
        let word = line.split('#').next().unwrap_or_default().trim();
        let start = offset + line.len() - line.trim_start().len();
        offset += line.len();
        if word.is_empty() || SINFO_HEADINGS.contains(&word) {
            continue;
        }
        let located = |error| source.locate(start..start + word.len(), error);
        let is_section = word.starts_with('[') && word.ends_with(']');
        let hint = if is_section { ANSIBLE_INI_HINT } else { FORMATS_HINT };
        let names = destinations(word).map_err(|error| located(error.with_hint(hint)))?;
        count += names.len();
        if count > MAX_HOSTS {
            return Err(located(format!("more than {MAX_HOSTS} hosts").into()));
        }
        names.iter().try_for_each(|name| import.add(name, ImportedHost::default()))?;
    }
    Ok(())
}

/// What `sinfo` prints above its names without `-h`.
const SINFO_HEADINGS: [&str; 2] = ["NODELIST", "HOSTNAMES"];

const ANSIBLE_INI_HINT: &str = "if this is an Ansible inventory, let Ansible read it: \
    `ansible-inventory -i FILE --list | codex-fleet hosts import -`";

/// A bad line is an error and not a note, because it usually means that the file has another format.
fn destinations(word: &str) -> Result<Vec<String>, InventoryError> {
    let mut names = Vec::new();
    for term in range::split_terms(word) {
        names.extend(range::expand_destination(term)?);
        if names.len() > MAX_HOSTS {
            break;
        }
    }
    for name in &names {
        name.parse::<HostName>()?;
        ssh_route(name)?;
    }
    Ok(names)
}
