//! The native SSH client. It reaches the hosts that the user's `ssh` reaches, and trusts no others.
//!
//! `config` says what ssh_config means for a target. `client` then opens a `stream`, runs the
//! handshake of a `wire` over it, has `trust` judge the host's key and `auth` log in. `channel`
//! turns a session on that wire into a process.

mod algorithms;
mod auth;
mod channel;
mod client;
mod clock;
mod config;
mod failure;
mod known_hosts;
mod pattern;
mod stream;
mod target;
mod trust;
mod watched;
mod wire;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use client::{Client, Connection};
pub use config::tree;
pub use target::{ConfigFile, Target, is_ipv6};
pub use trust::NewKey;

/// What the client needs from the process that it runs in.
#[derive(Clone, Default)]
pub struct Settings {
    /// The controller's environment: `SSH_AUTH_SOCK`, `PATH`, `CODEX_TOYS_SSH_COMMAND` and whatever
    /// ssh_config names.
    pub env: Env,
    /// `None` without a terminal.
    pub prompter: Option<Arc<dyn Prompter>>,
}

type Env = BTreeMap<String, String>;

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
