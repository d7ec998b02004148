//! One layer of settings, and the host that a stack of layers makes.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::source::local_path;
use super::{Host, HostName};
use crate::protocol::{ApprovalPolicy, Launch, Sandbox, ToyboxChoice, TurnOptions};
use crate::transport::Route;
use crate::transport::ssh::ConfigFile;

/// What flags, a table of the inventory or the environment say. Fields are named as inventory keys.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    pub ssh_config: Option<ConfigFile>,
    pub identity_file: Option<PathBuf>,
    pub cwd: Option<String>,
    pub toybox: Option<ToyboxChoice>,
    pub toybox_command: Option<String>,
    pub codex_command: Option<String>,
    pub codex_args: Option<Vec<String>>,
    pub path_prepend: Option<Vec<String>>,
    pub env: BTreeMap<String, String>,
    pub inherit_env: Option<Vec<String>>,
    pub model: Option<String>,
    pub effort: Option<String>,
    pub sandbox: Option<Sandbox>,
    pub approval_policy: Option<ApprovalPolicy>,
    pub permissions: Option<String>,
    pub slots: Option<usize>,
    pub vars: serde_json::Map<String, serde_json::Value>,
    pub disabled: Option<bool>,
}

impl Settings {
    /// With the controller's paths made absolute.
    pub(super) fn anchored(mut self, folder: &Path, home: &Path) -> Self {
        let config = match &mut self.ssh_config {
            Some(ConfigFile::Path(path)) => Some(path),
            _ => None,
        };
        for path in config.into_iter().chain(&mut self.identity_file) {
            *path = local_path(path, folder, home);
        }
        self
    }

    fn turn(&self) -> TurnOptions {
        TurnOptions {
            model: self.model.clone(),
            effort: self.effort.clone(),
            sandbox: self.sandbox,
            approval_policy: self.approval_policy,
            permissions: self.permissions.clone(),
        }
    }
}

/// Layers of settings, the weakest first.
pub(super) struct SettingsStack<'a>(pub Vec<&'a Settings>);

impl SettingsStack<'_> {
    pub fn host(&self, name: HostName, mut route: Route, groups: Vec<String>) -> Host {
        if let Route::Ssh(target) = &mut route {
            target.config = self.strongest(|layer| &layer.ssh_config).unwrap_or_default();
            target.identity_file = self.strongest(|layer| &layer.identity_file);
        }
        let (mut env, mut vars) = (BTreeMap::new(), serde_json::Map::new());
        let mut turn = TurnOptions::default();
        for layer in &self.0 {
            env.extend(layer.env.iter().map(|(name, value)| (name.clone(), value.clone())));
            vars.extend(layer.vars.iter().map(|(name, value)| (name.clone(), value.clone())));
            turn = layer.turn().or(&turn);
        }
        let launch = Launch {
            cwd: self.strongest(|layer| &layer.cwd),
            written_cwd: None,
            toybox: self.strongest(|layer| &layer.toybox).unwrap_or_default(),
            toybox_command: self.strongest(|layer| &layer.toybox_command),
            codex_command: self.strongest(|layer| &layer.codex_command),
            codex_args: self.strongest(|layer| &layer.codex_args).unwrap_or_default(),
            path_prepend: self.strongest(|layer| &layer.path_prepend).unwrap_or_default(),
            env,
            inherit_env: self.strongest(|layer| &layer.inherit_env).unwrap_or_default(),
        };
        Host {
            name,
            route,
            launch,
            turn,
            slots: self.strongest(|layer| &layer.slots).unwrap_or(DEFAULT_SLOTS),
            groups,
            vars,
            disabled: self.strongest(|layer| &layer.disabled).unwrap_or(false),
        }
    }

    fn strongest<T: Clone>(&self, field: impl Fn(&Settings) -> &Option<T>) -> Option<T> {
        self.0.iter().rev().find_map(|layer| field(layer).clone())
    }
}

const DEFAULT_SLOTS: usize = 4;
