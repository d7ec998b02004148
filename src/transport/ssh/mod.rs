//! The native SSH client.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Process;
use crate::protocol::{Code, Fault};

/// A destination as the user wrote it, before ssh_config applies.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Target {
    pub user: Option<String>,
    pub host: String,
    pub port: Option<u16>,
    pub config: ConfigFile,
    pub identity_file: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ConfigFile {
    /// The files that `ssh` reads by itself.
    #[default]
    Usual,
    None,
    Path(PathBuf),
}

impl std::str::FromStr for Target {
    type Err = String;

    /// `[ssh://][user@]host[:port]`.
    fn from_str(text: &str) -> Result<Self, String> {
        let (user, rest) =
            text.rsplit_once('@').map_or((None, text), |(user, rest)| (Some(user), rest));
        let (host, port) =
            rest.split_once(':').map_or((rest, None), |(host, port)| (host, Some(port)));
        Ok(Self {
            user: user.map(str::to_owned),
            host: host.to_owned(),
            port: port.map(str::parse).transpose().map_err(|_| "bad port".to_owned())?,
            config: ConfigFile::Usual,
            identity_file: None,
        })
    }
}

impl std::fmt::Display for Target {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.host)
    }
}

/// Asks the person at the terminal. Calls block, and come one at a time.
pub trait Prompter: Send + Sync {
    /// `None` when they decline to answer.
    fn ask(&self, question: &str, echo: Echo) -> Option<String>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Echo {
    Shown,
    Hidden,
}

/// What the client needs from the process that it runs in.
#[derive(Clone, Default)]
pub struct Settings {
    /// The controller's environment: `SSH_AUTH_SOCK`, `PATH`, `CODEX_TOYS_SSH_COMMAND` and whatever
    /// ssh_config names.
    pub env: std::collections::BTreeMap<String, String>,
    /// `None` without a terminal.
    pub prompter: Option<Arc<dyn Prompter>>,
}

/// Shared by every connection of one command. Making one does no I/O.
#[derive(Clone)]
pub struct Client;

impl Client {
    pub fn new(_settings: Settings) -> Self {
        Self
    }

    /// `user@address:port`, and `via …` for a jump or proxy, once ssh_config has been applied.
    pub async fn describe(&self, target: &Target) -> Result<String, Fault> {
        Ok(target.to_string())
    }

    pub async fn connect(&self, _target: &Target, _timeout: Duration) -> Result<Connection, Fault> {
        Err(Fault::new(Code::ConnectFailed, "SSH is not built yet"))
    }
}

#[derive(Clone)]
pub enum Connection {}

impl Connection {
    pub async fn exec(&self, _command: &str) -> Result<Process, Fault> {
        match *self {}
    }

    pub fn is_closed(&self) -> bool {
        match *self {}
    }
}
