//! Decides which logins may be kept, and which commands may share one.

use std::iter::successors;
use std::path::{Path, PathBuf};

use crate::protocol::digest;
use crate::transport::ssh::ControllerEnv;
use crate::transport::ssh::config::{HopOptions, HopProxy};
use crate::transport::ssh::connector::HopConnector;
use crate::transport::ssh::hop::HopConnection;
use crate::transport::ssh::proxy_command::FOLDER_VARIABLE;

/// Variables with these beginnings differ between one user's terminals, and choose no identity.
const INCIDENTAL_VARIABLES: &str = "PWD OLDPWD SHLVL _ TERM TMUX STY WINDOW COLUMNS LINES SSH_TTY \
    GPG_TTY ITERM_ KITTY_ WEZTERM_ VSCODE_ GNOME_TERMINAL_ KONSOLE_ WT_SESSION";

/// Why the command must log in by itself, if it must. `ssh` is the system's program.
pub fn reason_not_to_ask(options: &HopOptions, ssh: Option<&Path>) -> Option<&'static str> {
    let has_relative_path = |hop: &HopOptions| {
        let sockets = [&hop.agent, &hop.forward_agent, &hop.control_path].into_iter().flatten();
        hop.files().chain(sockets).map(PathBuf::as_path).chain(ssh).any(Path::is_relative)
    };
    let has_outside_trust = |hop: &HopOptions| {
        let mut keys = hop.ssh_only_settings.iter().map(|setting| &*setting.key);
        keys.any(|key| matches!(key, "KnownHostsCommand" | "RevokedHostKeys" | "VerifyHostKeyDNS"))
    };
    if route(options).any(has_relative_path) {
        Some("its settings have a relative path")
    } else if route(options).any(has_outside_trust) {
        Some("only a new login by `ssh` can tell whether its key is still trusted")
    } else {
        None
    }
}

/// False for the user's own ControlMaster, which could not exit while we had sessions on it, and for
/// an `ssh` of ours whose forwarded agent we cannot withdraw or whose listed keys we cannot read.
pub fn can_keep(login: &HopConnection, connector: &HopConnector) -> bool {
    hops(login).all(|hop| match &hop {
        HopConnection::Native(_) => true,
        HopConnection::System(master) => {
            let keys = connector.trust.listing(master.options()).keys();
            master.is_ours()
                && master.options().forward_agent.is_none()
                && keys.iter().all(|(_, key)| key.is_some())
        }
    })
}

/// What the login depends on besides its options. A command may use it only if this is unchanged.
///
/// A program on the route can take an identity or a destination from any variable, and a ProxyCommand
/// also from the folder that it runs in.
pub fn circumstances(login: &HopConnection, env: &ControllerEnv) -> String {
    let mut parts: Vec<_> = route(login.options()).map(HopOptions::credentials).collect();
    let has_proxy_command =
        route(login.options()).any(|hop| matches!(hop.proxy, Some(HopProxy::Command(_))));
    if has_proxy_command || login.fallback().is_some() {
        let matters = |name: &str| match name {
            FOLDER_VARIABLE => has_proxy_command,
            _ => !INCIDENTAL_VARIABLES.split(' ').any(|start| name.starts_with(start)),
        };
        let variables = env.iter().filter(|(name, _)| matters(name));
        parts.extend(variables.map(|(name, value)| format!("{name}={value}")));
    }
    digest(&Vec::from_iter(parts.iter().map(String::as_str)))
}

/// The login, and then those on its jump hosts, the nearest first.
pub fn hops(login: &HopConnection) -> impl Iterator<Item = HopConnection> + use<> {
    successors(Some(login.clone()), |hop| match hop {
        HopConnection::Native(connection) => connection.jump_host.clone(),
        HopConnection::System(master) => master.jump_host().map(HopConnection::System),
    })
}

fn route(options: &HopOptions) -> impl Iterator<Item = &HopOptions> {
    successors(Some(options), |hop| hop.jump_host().map(|jump| &**jump))
}
