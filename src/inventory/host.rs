//! A resolved host, and the rules for the names of hosts and groups.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_with::DeserializeFromStr;

use super::error::quoted;
use super::{AllowedInputs, InventoryError, MAX_NAME_BYTES};
use crate::protocol::{LaunchSettings, TurnOptions, TurnSpec};
use crate::transport::HostRoute;
use crate::transport::ssh::is_ipv6;

/// How to reach a host and how to run turns there, with every layer of settings applied.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Host {
    pub name: HostName,
    pub route: HostRoute,
    pub launch: LaunchSettings,
    pub turn: TurnOptions,
    /// The command for notices, for turns that have no `--notify`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub notify: Option<String>,
    /// Only a server reads this, from the current inventory.
    #[serde(skip)]
    pub allowed: AllowedInputs,
    /// How many turns may run on the host at once.
    pub slots: usize,
    pub groups: Vec<String>,
    /// The values that `--template` can use.
    pub vars: serde_json::Map<String, serde_json::Value>,
    pub disabled: bool,
}

impl Host {
    /// `spec`, with this host's value for each option that it leaves out.
    pub fn with_defaults(&self, spec: TurnSpec) -> TurnSpec {
        let notify = spec.notify.or_else(|| self.notify.clone());
        TurnSpec { options: spec.options.or(&self.turn), notify, ..spec }
    }

    /// Whether both hosts have the same destination. The identity file is not compared.
    pub fn is_same_machine(&self, other: &Self) -> bool {
        match (&self.route, &other.route) {
            (HostRoute::Ssh(a), HostRoute::Ssh(b)) => {
                (&a.user, &a.host, a.port, &a.config) == (&b.user, &b.host, b.port, &b.config)
            }
            (a, b) => a == b,
        }
    }

    /// Makes a local host's `cwd` absolute, so that a job's later commands can run from any folder.
    #[must_use]
    pub fn with_absolute_cwd(mut self) -> Self {
        if self.route == HostRoute::Local {
            let cwd = self.launch.cwd.get_or_insert_with(|| ".".to_owned());
            if !cwd.starts_with('~')
                && let Ok(absolute) = std::path::absolute(&*cwd)
            {
                *cwd = absolute.to_string_lossy().into_owned();
            }
        }
        self
    }
}

/// A checked name. It is never empty, cannot be read as an option or a path, and is safe to print.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, DeserializeFromStr)]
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

pub(super) fn ssh_route(destination: &str) -> Result<HostRoute, InventoryError> {
    let bad =
        |why| InventoryError::new(format!("bad SSH destination {}: {why}", quoted(destination)));
    destination.parse().map(HostRoute::Ssh).map_err(bad)
}

/// Hosts and groups follow one rule, because a pattern may name either.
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
        format!("it contains {:?}", c.to_string())
    } else if !name.is_ascii() && !crate::text::is_visible(name) {
        "it contains a character that does not print".to_owned()
    } else if name == super::ALL {
        "it stands for every host".to_owned()
    } else {
        return Ok(());
    };
    Err(format!("{} cannot name a {kind}: {why}", quoted(name)))
}
