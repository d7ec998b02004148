//! How settings (environment, defaults, groups, host tables and flags) merge into a [`Host`].

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{AllowedInputs, Host, HostName, RepositoryPattern};
use crate::protocol::{ApprovalPolicy, LaunchSettings, SandboxMode, ToyboxChoice, TurnOptions};
use crate::transport::HostRoute;
use crate::transport::ssh::SshConfigSource;

/// One layer of settings. The fields have the names of the inventory's keys.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostSettings {
    pub ssh_config: Option<SshConfigSource>,
    pub identity_file: Option<PathBuf>,
    pub cwd: Option<String>,
    pub toybox: Option<ToyboxChoice>,
    pub toybox_command: Option<String>,
    pub codex_command: Option<String>,
    pub codex_args: Option<Vec<String>>,
    pub path_prepend: Option<Vec<String>>,
    pub env: BTreeMap<String, String>,
    pub inherit_env: Option<Vec<String>>,
    pub persist: Option<Duration>,
    pub model: Option<String>,
    pub effort: Option<String>,
    pub sandbox: Option<SandboxMode>,
    pub approval_policy: Option<ApprovalPolicy>,
    pub permissions: Option<String>,
    pub notify: Option<String>,
    pub allow_commands: Option<Vec<String>>,
    pub allow_repos: Option<Vec<RepositoryPattern>>,
    pub slots: Option<usize>,
    pub vars: serde_json::Map<String, serde_json::Value>,
    pub disabled: Option<bool>,
}

impl HostSettings {
    /// Makes the paths on the controller absolute: `~` is `home`, and a relative path starts at `folder`.
    pub(super) fn with_absolute_paths(mut self, folder: &Path, home: &Path) -> Self {
        let config = match &mut self.ssh_config {
            Some(SshConfigSource::Path(path)) => Some(path),
            _ => None,
        };
        for path in config.into_iter().chain(&mut self.identity_file) {
            let joined =
                path.strip_prefix("~").map_or_else(|_| folder.join(&path), |rest| home.join(rest));
            *path = std::path::absolute(&joined).unwrap_or(joined);
        }
        self
    }

    fn turn_options(&self) -> TurnOptions {
        TurnOptions {
            model: self.model.clone(),
            effort: self.effort.clone(),
            sandbox: self.sandbox,
            approval_policy: self.approval_policy,
            permissions: self.permissions.clone(),
        }
    }
}

/// Layers of settings. A later layer overrides an earlier one.
pub(super) struct SettingsStack<'a>(pub Vec<&'a HostSettings>);

impl SettingsStack<'_> {
    pub fn host(&self, name: HostName, mut route: HostRoute, groups: Vec<String>) -> Host {
        if let HostRoute::Ssh(target) = &mut route {
            target.config = self.strongest(|layer| &layer.ssh_config).unwrap_or_default();
            target.identity_file = self.strongest(|layer| &layer.identity_file);
        }
        let mut env = BTreeMap::new();
        let mut vars = serde_json::Map::new();
        let mut turn = TurnOptions::default();
        for layer in &self.0 {
            env.extend(layer.env.clone());
            vars.extend(layer.vars.clone());
            turn = layer.turn_options().or(&turn);
        }
        let launch = LaunchSettings {
            cwd: self.strongest(|layer| &layer.cwd),
            written_cwd: None,
            toybox: self.strongest(|layer| &layer.toybox).unwrap_or_default(),
            toybox_command: self.strongest(|layer| &layer.toybox_command),
            codex_command: self.strongest(|layer| &layer.codex_command),
            codex_args: self.strongest(|layer| &layer.codex_args).unwrap_or_default(),
            path_prepend: self.strongest(|layer| &layer.path_prepend).unwrap_or_default(),
            env,
            inherit_env: self.strongest(|layer| &layer.inherit_env).unwrap_or_default(),
            persist_ms: self.strongest(|layer| &layer.persist).map(|time| time.as_millis() as u64),
        };
        Host {
            name,
            route,
            launch,
            turn,
            notify: self.strongest(|layer| &layer.notify),
            allowed: AllowedInputs {
                commands: self.strongest(|layer| &layer.allow_commands).unwrap_or_default(),
                repos: self.strongest(|layer| &layer.allow_repos).unwrap_or_default(),
            },
            slots: self.strongest(|layer| &layer.slots).unwrap_or(DEFAULT_SLOTS),
            groups,
            vars,
            disabled: self.strongest(|layer| &layer.disabled).unwrap_or(false),
        }
    }

    fn strongest<T: Clone>(&self, field: impl Fn(&HostSettings) -> &Option<T>) -> Option<T> {
        self.0.iter().rev().find_map(|layer| field(layer).clone())
    }
}

const DEFAULT_SLOTS: usize = 4;
