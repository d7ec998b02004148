//! Resolves `-i`, `-H` and `--ssh` to the hosts that a command is for.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use indexmap::IndexSet;

use super::host::ssh_route;
use super::pattern::HostPattern;
use super::settings::SettingsStack;
use super::{
    ALL, Host, HostSettings, Inventory, InventoryError, LOCAL, MAX_HOSTS, fold_names, range,
};
use crate::transport::HostRoute;

/// A user's choice of hosts. Each use reads the inventory afresh.
#[derive(Clone, Debug, Default)]
pub struct HostSelection {
    /// `-i`. Without a pattern, it selects all its hosts.
    pub inventory: Option<PathBuf>,
    /// Read only when there is a pattern and no `inventory`.
    pub default_inventory: Option<PathBuf>,
    pub pattern: Option<String>,
    /// Destinations outside any inventory; ranges allowed.
    pub ssh: Vec<String>,
    /// These override the inventory's settings.
    pub flags: HostSettings,
    /// The inventory's settings override these.
    pub environment: HostSettings,
    /// Replaces `environment` for this machine.
    pub local_environment: HostSettings,
    /// Replaces `~` in paths on the controller.
    pub home: PathBuf,
    /// Is given a printable line whenever a source leaves out some of the hosts that it lists.
    pub on_note: Option<fn(String)>,
}

impl HostSelection {
    /// The enabled hosts in inventory order, then those of `--ssh`. Never empty.
    pub fn hosts(&self) -> Result<Vec<Host>, InventoryError> {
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
        let message = format!("{} {verb} disabled {}", fold_names(refused), self.location());
        let hint = "to use a host again, remove `disabled = true` from its settings";
        Err(InventoryError::new(message).with_hint(hint))
    }

    /// Like [`Self::hosts`], with the disabled ones too.
    pub fn all_hosts(&self) -> Result<Vec<Host>, InventoryError> {
        let selection = self.with_absolute_paths();
        let mut hosts = match (self.inventory_path(), self.pattern.as_deref()) {
            (Some(path), pattern) => selection.inventory_hosts(path, pattern.unwrap_or(ALL))?,
            (None, None) if !self.ssh.is_empty() => Vec::new(),
            (None, None | Some(LOCAL)) => vec![selection.unlisted_host(LOCAL, HostRoute::Local)?],
            (None, Some(_)) => {
                return Err(InventoryError::new("a pattern needs an inventory")
                    .with_hint("name one with -i, or name a host with --ssh"));
            }
        };
        hosts.extend(selection.ssh_hosts(&hosts)?);
        tracing::debug!(inventory = ?self.inventory_path(), pattern = ?self.pattern, hosts = hosts.len(), "selected hosts");
        Ok(hosts)
    }

    /// The current settings of those of `earlier` that the inventory still has. It runs no source; see
    /// [`Inventory::current`].
    pub fn reread<'a>(
        &self,
        earlier: impl IntoIterator<Item = &'a Host>,
    ) -> Result<Vec<Host>, InventoryError> {
        let Some(path) = self.inventory_path() else { return Ok(Vec::new()) };
        let selection = self.with_absolute_paths();
        let mut inventory = Inventory::load(path, &self.home)?;
        let current = |host: &Host| {
            inventory.recall(host);
            let index = inventory.hosts.get_index_of(&host.name)?;
            inventory.resolve(index, &selection.flags, |route| selection.environment(route))
        };
        Ok(earlier.into_iter().filter_map(current).collect())
    }

    pub fn inventory_path(&self) -> Option<&Path> {
        let needed = |path: &&Path| match self.pattern.as_deref() {
            Some(LOCAL) => path.exists(),
            pattern => pattern.is_some(),
        };
        self.inventory.as_deref().or_else(|| self.default_inventory.as_deref().filter(needed))
    }

    fn with_absolute_paths(&self) -> Self {
        let make_absolute = |settings: &HostSettings| {
            settings.clone().with_absolute_paths(Path::new(""), &self.home)
        };
        let [flags, environment] = [&self.flags, &self.environment].map(make_absolute);
        Self { flags, environment, ..self.clone() }
    }

    fn inventory_hosts(&self, path: &Path, pattern: &str) -> Result<Vec<Host>, InventoryError> {
        let parsed: HostPattern = pattern.parse()?;
        let mut inventory = Inventory::load(path, &self.home)?;
        let notes = inventory.read_sources(&parsed, path, &self.home)?;
        if let Some(show) = self.on_note {
            notes.into_iter().for_each(show);
        }
        if inventory.hosts.is_empty() && inventory.sources.is_empty() && pattern != LOCAL {
            let message = format!("there are no hosts {}", self.location());
            let hint = "add a [hosts.NAME] table, or run `codex-fleet hosts import ~/.ssh/config`";
            return Err(InventoryError::new(message).with_hint(hint));
        }
        let picked = parsed.pick(&inventory.scope(self.location()).with_unlisted(LOCAL))?;
        // The one index that is not in the inventory is that of the unlisted `local`.
        let resolve = |index| {
            let listed = inventory.resolve(index, &self.flags, |route| self.environment(route));
            listed.map_or_else(|| self.unlisted_host(LOCAL, HostRoute::Local), Ok)
        };
        picked.into_iter().map(resolve).collect()
    }

    fn ssh_hosts(&self, others: &[Host]) -> Result<Vec<Host>, InventoryError> {
        let mut destinations = IndexSet::new();
        for ssh in &self.ssh {
            destinations.extend(range::expand_destination(ssh)?);
            if destinations.len() > MAX_HOSTS {
                return Err(format!("--ssh names more than {MAX_HOSTS} hosts").into());
            }
        }
        if let Some(host) = others.iter().find(|host| destinations.contains(host.name.as_str())) {
            let message = format!("--ssh {} has the name of another selected host", host.name);
            return Err(InventoryError::new(message).with_hint("leave out one of the two"));
        }
        destinations.iter().map(|name| self.unlisted_host(name, ssh_route(name)?)).collect()
    }

    fn unlisted_host(&self, name: &str, route: HostRoute) -> Result<Host, InventoryError> {
        let layers = SettingsStack(vec![self.environment(&route), &self.flags]);
        Ok(layers.host(name.parse()?, route, Vec::new()))
    }

    fn environment(&self, route: &HostRoute) -> &HostSettings {
        if *route == HostRoute::Local { &self.local_environment } else { &self.environment }
    }

    fn location(&self) -> String {
        self.inventory_path().map_or_else(String::new, |path| format!("in {}", path.display()))
    }
}
