//! One host, with every layer of settings applied.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::error::quoted;
use crate::protocol::{Launch, TurnOptions};
use crate::transport::Route;
use crate::transport::ssh::is_ipv6;

/// A way to connect and a workspace.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Host {
    pub name: HostName,
    pub route: Route,
    pub launch: Launch,
    pub turn: TurnOptions,
    /// Turns at once on the host.
    pub slots: usize,
    pub groups: Vec<String>,
    /// For `--template`.
    pub vars: serde_json::Map<String, serde_json::Value>,
    pub disabled: bool,
}

impl Host {
    /// The key that logs in is no part of a destination.
    pub fn is_same_machine(&self, other: &Self) -> bool {
        match (&self.route, &other.route) {
            (Route::Ssh(a), Route::Ssh(b)) => {
                (&a.user, &a.host, a.port, &a.config) == (&b.user, &b.host, b.port, &b.config)
            }
            (a, b) => a == b,
        }
    }

    /// A job on this machine must mean the same folder when it is taken up from another one.
    #[must_use]
    pub fn anchored(mut self) -> Self {
        if self.route == Route::Local {
            let cwd = self.launch.cwd.get_or_insert_with(|| ".".to_owned());
            if let Some(absolute) =
                std::path::absolute(&*cwd).ok().filter(|_| !cwd.starts_with('~'))
            {
                *cwd = absolute.to_string_lossy().into_owned();
            }
        }
        self
    }
}

/// Never empty, never an option or a path, and safe to print as it is.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct HostName(Arc<str>);

impl HostName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl std::str::FromStr for HostName {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        check_name("host", name).map(|()| Self(name.into()))
    }
}

impl TryFrom<String> for HostName {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        name.parse()
    }
}

impl std::borrow::Borrow<str> for HostName {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl std::fmt::Display for HostName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&self.0)
    }
}

/// In bytes: what DNS and file systems allow.
pub(super) const MAX_NAME_BYTES: usize = 255;

/// Hosts and groups are named by one rule, as a pattern does not tell them apart.
pub(super) fn check_name(kind: &str, name: &str) -> Result<(), String> {
    let address = name.split_once('[').and_then(|(_, rest)| rest.split_once(']'));
    let bracketed =
        address.is_some_and(|(inside, _)| is_ipv6(inside)) && name.matches(['[', ']']).count() == 2;
    let allowed = |c: char| {
        !c.is_ascii()
            || c.is_ascii_alphanumeric()
            || "._-@:+%".contains(c)
            || (bracketed && "[]".contains(c))
    };
    let why = if name.is_empty() {
        "it is empty".to_owned()
    } else if name.len() > MAX_NAME_BYTES {
        format!("it is longer than {MAX_NAME_BYTES} bytes")
    } else if name.starts_with(['-', '.', '+', '%']) {
        format!("it starts with {:?}", &name[..1])
    } else if let Some(c) = name.chars().find(|c| !allowed(*c)) {
        format!("it holds {:?}", c.to_string())
    } else if !name.is_ascii() && !crate::text::is_visible(name) {
        "it holds a character that does not print".to_owned()
    } else if name == super::ALL {
        "it stands for every host".to_owned()
    } else {
        return Ok(());
    };
    Err(format!("{} cannot name a {kind}: {why}", quoted(name)))
}
