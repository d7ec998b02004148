//! The SSH client. It reaches the hosts that the user's `ssh` reaches, and trusts no others.
//!
//! `config` applies ssh_config to a target, and `connector` logs in to each `hop` on its route.
//! With the native client, `trust` checks the host's key and `auth` sends the user's credentials.
//! `system` runs the system's `ssh` when the native client cannot log in. `gate`, `penalties` and
//! `retry` keep failed attempts from getting this machine blocked. `helper` keeps logins between
//! commands.

mod algorithms;
mod askpass;
mod auth;
mod client;
mod config;
mod connection;
mod connector;
mod failure;
mod faults;
mod file_cache;
mod gate;
mod helper;
mod hop;
mod known_hosts;
mod new_key;
mod pattern;
mod penalties;
mod proxy_command;
mod questions;
mod retry;
mod state_store;
mod system;
mod target;
mod timer;
mod trust;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

pub use client::SshClient;
pub use config::tree;
pub use connection::SshConnection;
pub use helper::{HelperSettings, KeptConnection, disconnect, serve as serve_as_helper};
pub use new_key::NewHostKey;
pub use system::THROUGH_SSH;
pub use target::{SshConfigSource, SshTarget, is_ipv6};

use super::NoticeSink;

/// What the client needs from the process that it runs in.
#[derive(Clone, Default)]
pub struct SshClientSettings {
    /// Our `SSH_AUTH_SOCK`, `PATH`, `CODEX_TOYS_SSH_COMMAND` and the variables in ssh_config.
    pub env: ControllerEnv,
    /// `None` without a terminal.
    pub prompter: Option<Arc<dyn QuestionAsker>>,
    /// Shows what a host or a proxy says while we wait for it.
    pub notices: Option<NoticeSink>,
    /// Where to save what failed connections showed about each sshd, for later commands.
    pub state_folder: Option<PathBuf>,
    /// Without it, no login outlasts this process.
    pub helper: Option<HelperSettings>,
}

type ControllerEnv = BTreeMap<String, String>;

/// Asks the user a question on the terminal. Calls block, and come one at a time.
pub trait QuestionAsker: Send + Sync {
    /// `question` is safe to print, and has no final newline. Returns `None` if the user declines.
    fn ask(&self, question: &str, echo: AnswerEcho) -> Option<String>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum AnswerEcho {
    Shown,
    Hidden,
}
