//! A plain list: on each line a destination or a range of them, and perhaps a `#` comment.

use super::{FORMATS_HINT, Import, ImportedHost};
use crate::inventory::file::ssh_route;
use crate::inventory::source::SourceFile;
use crate::inventory::{Error, HostName, MAX_HOSTS, range};

pub fn read(source: &SourceFile, import: &mut Import) -> Result<(), Error> {
    let (mut offset, mut count) = (0, 0);
    for line in source.text.split_inclusive('\n') {
        let word = line.split('#').next().unwrap_or_default().trim();
        let start = offset + line.len() - line.trim_start().len();
        offset += line.len();
        if word.is_empty() {
            continue;
        }
        let here = |error| source.locate(start..start + word.len(), error);
        let is_section = word.starts_with('[') && word.ends_with(']');
        let hint = if is_section { ANSIBLE_INI_HINT } else { FORMATS_HINT };
        let names = destinations(word).map_err(|error| here(error.with_hint(hint)))?;
        count += names.len();
        if count > MAX_HOSTS {
            return Err(here(format!("more than {MAX_HOSTS} hosts").into()));
        }
        names.iter().try_for_each(|name| import.add(name, ImportedHost::default()))?;
    }
    Ok(())
}

const ANSIBLE_INI_HINT: &str = "if this is Ansible's, let Ansible read it: \
    `ansible-inventory -i FILE --list | codex-fleet hosts import -`";

/// A bad line is an error and not a note: it most often means that the file is no list.
fn destinations(word: &str) -> Result<Vec<String>, Error> {
    let names = range::expand_destination(word)?;
    for name in &names {
        name.parse::<HostName>()?;
        ssh_route(name)?;
    }
    Ok(names)
}
