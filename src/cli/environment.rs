//! Reads the environment variables that give defaults: the XDG folders, the inventory's path,
//! `persist`, and the variables of codex-toys. An empty variable counts as unset.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{CommandResult, usage_error};
use crate::inventory::HostSettings;
use crate::protocol::LaunchSettings;

/// The settings that variables give to SSH hosts.
pub fn remote_settings() -> CommandResult<HostSettings> {
    Ok(HostSettings {
        cwd: variable("CODEX_TOYS_REMOTE_CWD"),
        path_prepend: variable("CODEX_TOYS_REMOTE_PATH_PREPEND")
            .map(|list| list.split(':').map(str::to_owned).collect()),
        toybox_command: variable("CODEX_TOYS_TOYBOX_COMMAND"),
        codex_command: variable("CODEX_TOYS_REMOTE_CODEX_COMMAND"),
        codex_args: list_variable("CODEX_TOYS_REMOTE_CODEX_ARGS")?,
        persist: persist()?,
        ..HostSettings::default()
    })
}

/// The settings that variables give to this machine.
pub fn local_settings() -> CommandResult<HostSettings> {
    Ok(HostSettings {
        codex_command: variable("CODEX_TOYS_CODEX_COMMAND"),
        codex_args: list_variable("CODEX_TOYS_CODEX_ARGS")?,
        persist: persist()?,
        ..HostSettings::default()
    })
}

pub fn default_inventory(home: &Path) -> PathBuf {
    let in_config_folder = || xdg_folder("XDG_CONFIG_HOME", home, ".config").join("fleet.toml");
    variable("CODEX_FLEET_INVENTORY").map_or_else(in_config_folder, PathBuf::from)
}

pub fn state_folder(home: &Path) -> PathBuf {
    xdg_folder("XDG_STATE_HOME", home, ".local/state")
}

pub fn cache_folder(home: &Path) -> PathBuf {
    xdg_folder("XDG_CACHE_HOME", home, ".cache")
}

pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Every variable whose name and value are text.
pub fn variables() -> impl Iterator<Item = (String, String)> {
    std::env::vars_os()
        .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
}

fn xdg_folder(name: &str, home: &Path, default: &str) -> PathBuf {
    let base = variable(name).map(PathBuf::from).filter(|path| path.is_absolute());
    base.unwrap_or_else(|| home.join(default)).join("codex-fleet")
}

fn persist() -> CommandResult<Option<Duration>> {
    let persist = variable("CODEX_FLEET_PERSIST")
        .map(|text| LaunchSettings::parse_persist(&text))
        .transpose();
    persist.map_err(|wanted| usage_error(format!("CODEX_FLEET_PERSIST must be {wanted}")))
}

fn list_variable(name: &str) -> CommandResult<Option<Vec<String>>> {
    let list = variable(name).map(|text| serde_json::from_str(&text)).transpose();
    list.map_err(|error| usage_error(format!("{name} is not a JSON array of strings: {error}")))
}
