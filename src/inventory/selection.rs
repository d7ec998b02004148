//! Resolves `-i`, `-H` and `--ssh` to the hosts that a command is for.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use indexmap::IndexSet;

use super::host::ssh_route;
use super::pattern::HostPattern;
use super::settings::SettingsStack;
use super::{ALL, Error, Host, Inventory, LOCAL, MAX_HOSTS, Settings, fold, range};
use crate::transport::Route;

/// A user's choice of hosts. Each use reads the inventory afresh.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// `-i`. Without a pattern, it selects all its hosts.
    pub inventory: Option<PathBuf>,
    /// Read only when there is a pattern and no `inventory`.
    pub default_inventory: Option<PathBuf>,
    pub pattern: Option<String>,
    /// Destinations outside any inventory; ranges allowed.
    pub ssh: Vec<String>,
    /// These override the inventory's settings.
    pub flags: Settings,
    /// The inventory's settings override these.
    pub environment: Settings,
    /// Replaces `environment` for this machine.
    pub local_environment: Settings,
    /// Replaces `~` in paths on the controller.
    pub home: PathBuf,
}

impl Selection {
    /// The enabled hosts in inventory order, then those of `--ssh`. Never empty.
    pub fn hosts(&self) -> Result<Vec<Host>, Error> {
        let mut enabled = self.all_hosts()?;
        let disabled: Vec<_> = enabled.extract_if(.., |host| host.disabled).collect();
        let pattern: HostPattern = self.pattern.as_deref().unwrap_or(ALL).parse()?;
        let named: HashSet<_> = pattern.explicit_names().collect();
        let names = disabled.iter().map(|host| host.name.as_str());
        let refused: Vec<_> =
            names.filter(|name| enabled.is_empty() || named.contains(name)).collect();
        if refused.is_empty() {
            return Ok(enabled);
        }
        let verb = if refused.len() == 1 { "is" } else { "are" };
        Err(Error::new(format!("{} {verb} disabled {}", fold(refused), self.location()))
            .with_hint("to use a host again, remove `disabled = true` from its settings"))
    }

    /// Like [`Self::hosts`], with the disabled ones too.
    pub fn all_hosts(&self) -> Result<Vec<Host>, Error> {
        let make_absolute =
            |settings: &Settings| settings.clone().with_absolute_paths(Path::new(""), &self.home);
        let selection = Self {
            flags: make_absolute(&self.flags),
            environment: make_absolute(&self.environment),
            ..self.clone()
        };
        let mut hosts = match (self.file(), self.pattern.as_deref()) {
            (Some(path), pattern) => selection.inventory_hosts(path, pattern.unwrap_or(ALL))?,
            (None, None) if !self.ssh.is_empty() => Vec::new(),
            (None, None | Some(LOCAL)) => vec![selection.unlisted_host(LOCAL, Route::Local)?],
            (None, Some(_)) => {
                return Err(Error::new("a pattern needs an inventory")
                    .with_hint("name one with -i, or name a host with --ssh"));
            }
        };
        hosts.extend(selection.ssh_hosts(&hosts)?);
        tracing::debug!(inventory = ?self.file(), pattern = ?self.pattern, hosts = hosts.len(), "selected hosts");
        Ok(hosts)
    }

    /// The inventory in effect, if one is used.
    pub fn file(&self) -> Option<&Path> {
        let needed = |path: &&Path| match self.pattern.as_deref() {
            Some(LOCAL) => path.exists(),
            pattern => pattern.is_some(),
        };
        self.inventory.as_deref().or_else(|| self.default_inventory.as_deref().filter(needed))
    }

    fn inventory_hosts(&self, path: &Path, pattern: &str) -> Result<Vec<Host>, Error> {
        let parsed: HostPattern = pattern.parse()?;
        let inventory = Inventory::load(path, &self.home)?;
        let host_count = inventory.host_names().count();
        if host_count == 0 && pattern != LOCAL {
            return Err(Error::new(format!("there are no hosts {}", self.location())).with_hint(
                "add a [hosts.NAME] table, or run `codex-fleet hosts import ~/.ssh/config`",
            ));
        }
        let picked = parsed.pick(&inventory.scope(self.location()).with_unlisted(LOCAL))?;
        let mut hosts = inventory.resolve_picked(
            |index| picked[index],
            &self.flags,
            |route| self.environment(route),
        );
        if picked.get(host_count) == Some(&true) {
            hosts.push(self.unlisted_host(LOCAL, Route::Local)?);
        }
        Ok(hosts)
    }

    fn ssh_hosts(&self, others: &[Host]) -> Result<Vec<Host>, Error> {
        let mut destinations = IndexSet::new();
        for ssh in &self.ssh {
            destinations.extend(range::expand_destination(ssh)?);
            if destinations.len() > MAX_HOSTS {
                return Err(format!("--ssh names more than {MAX_HOSTS} hosts").into());
            }
        }
        if let Some(Host { name, .. }) =
            others.iter().find(|host| destinations.contains(host.name.as_str()))
        {
            return Err(Error::new(format!("--ssh {name} has the name of another selected host"))
                .with_hint("leave out one of the two"));
        }
        destinations.iter().map(|name| self.unlisted_host(name, ssh_route(name)?)).collect()
    }

    /// A host that no inventory describes.
    fn unlisted_host(&self, name: &str, route: Route) -> Result<Host, Error> {
        let layers = SettingsStack(vec![self.environment(&route), &self.flags]);
        Ok(layers.host(name.parse()?, route, Vec::new()))
    }

    fn environment(&self, route: &Route) -> &Settings {
        if *route == Route::Local { &self.local_environment } else { &self.environment }
    }

    fn location(&self) -> String {
        self.file().map_or_else(String::new, |path| format!("in {}", path.display()))
    }
}
