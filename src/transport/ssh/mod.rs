//! The SSH client. It reaches the hosts that the user's `ssh` reaches, and trusts no others.
//!
//! `config` says what ssh_config means for a target, and `connector` chooses a client for each hop.
//! The `native` one opens a `stream`, runs the handshake of a `wire` over it, has `trust` judge the
//! host's key and `auth` log in; `channel` turns a session on that wire into a process. What it
//! cannot do is left to the `system`'s `ssh`. `gate`, `penalties` and `retry` limit what failed
//! attempts cost.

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

pub use client::Client;
pub use config::tree;
pub use connection::Connection;
pub use new_key::NewKey;
pub use system::THROUGH_SSH;
pub use target::{ConfigFile, Target, is_ipv6};

use super::NoticeSink;

/// What the client needs from the process that it runs in.
#[derive(Clone, Default)]
pub struct Settings {
    /// The controller's environment: `SSH_AUTH_SOCK`, `PATH`, `CODEX_TOYS_SSH_COMMAND` and whatever
    /// ssh_config names.
    pub env: ControllerEnv,
    /// `None` without a terminal.
    pub prompter: Option<Arc<dyn Prompter>>,
    /// Shows what a host or a proxy says while we wait for it.
    pub notices: Option<NoticeSink>,
    /// Where to keep, for later commands, what failed connections have taught us.
    pub state_folder: Option<PathBuf>,
}

type ControllerEnv = BTreeMap<String, String>;

/// Asks the person at the terminal. Calls block, and come one at a time.
pub trait Prompter: Send + Sync {
    /// `question` is safe to print, and ends where the answer is typed. `None` when they decline.
    fn ask(&self, question: &str, echo: Echo) -> Option<String>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Echo {
    Shown,
    Hidden,
}
