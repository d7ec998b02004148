//! Starts the timers again after a reboot: `toybox wake`, which the account's service runs.
//!
//! A service gets almost no environment, and values may be secrets, which are never stored. So a
//! timer stores its PATH and the names of its other variables, and the login shell gives the values.

use std::collections::BTreeMap;

use indexmap::IndexSet;
use serde::{Deserialize, Serialize};

use super::store::TimerStore;
use crate::protocol::{Fault, FaultCode, LaunchSettings, ToyboxChoice, ToyboxKind};
use crate::session::{HostConnection, ShellScript};
use crate::text::quote_all;
use crate::toybox::ToyboxConfig;
use crate::transport::HostRoute;

const ENVIRONMENT: &str = "environment";
const REQUIRED: &str = "required-variables";

#[derive(Default, Serialize, Deserialize)]
pub struct TimerEnvironment {
    path: IndexSet<String>,
    variables: Vec<String>,
}

impl TimerEnvironment {
    pub fn new(mut variables: BTreeMap<String, String>) -> Self {
        let path = variables.remove("PATH").unwrap_or_default();
        let is_plain = |name: &String| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        Self {
            path: path.split(':').filter(|folder| !folder.is_empty()).map(str::to_owned).collect(),
            variables: variables.into_keys().filter(is_plain).collect(),
        }
    }
}

impl TimerStore {
    pub(super) fn record_environment(&self, environment: &TimerEnvironment) -> Result<(), Fault> {
        self.subfolder("boot").put(ENVIRONMENT, environment)
    }

    /// Stores the names of the inventory's `env`, without which a service starts no timer.
    pub(super) fn require_variables(&self, names: Option<&[String]>) -> Result<(), Fault> {
        match names {
            None => Ok(()),
            Some([]) => self.subfolder("boot").remove(REQUIRED),
            Some(names) => self.subfolder("boot").put(REQUIRED, &names),
        }
    }
}

/// Starts the timer of each workspace that has work, and returns why any was not started.
pub async fn wake_all(config: &ToyboxConfig) -> Result<Vec<Fault>, Fault> {
    let mut faults = Vec::new();
    for store in TimerStore::all(&config.home)? {
        faults.extend(Box::pin(wake_workspace(config, &store)).await.err());
    }
    Ok(faults)
}

/// Reaches this machine as a controller would. A toybox starts its workspace's timer.
async fn wake_workspace(config: &ToyboxConfig, store: &TimerStore) -> Result<(), Fault> {
    let Some(launch) = store.launch()? else { return Ok(()) };
    let workspace = launch.cwd_as_written().to_owned();
    let boot = store.subfolder("boot");
    let TimerEnvironment { path, variables } = boot.get(ENVIRONMENT)?.unwrap_or_default();
    let required: Vec<String> = boot.get(REQUIRED)?.unwrap_or_default();
    let options = HostConnection::on_this_machine(launch.clone()).options().clone();
    let launch = LaunchSettings {
        toybox: ToyboxChoice::Only(ToyboxKind::Builtin),
        toybox_command: Some(config.program.to_string_lossy().into_owned()),
        path_prepend: path.into_iter().collect(),
        inherit_env: variables,
        ..launch
    };
    let connection = HostConnection::new(HostRoute::Command(vec!["env".into()]), launch, options);
    if !required.is_empty() {
        let names = quote_all(&required);
        let script =
            format!(r#"for name in {names}; do printenv "$name" >/dev/null || echo "$name"; done"#);
        let output = connection.run(ShellScript::raw_shell(script)).await?;
        if let Some(name) = output.text().lines().next() {
            let message = format!("{workspace}: the login shell does not export {name}");
            return Err(Fault::new(FaultCode::NotReady, message)
                .hint("the next codex-fleet command on this host starts the timer"));
        }
    }
    connection.shared_session().await.map(drop)
}
