//! Runs `facts.sh` on a host, and returns its system, its checkout, and its programs with their versions.

use serde::{Deserialize, Serialize};

use crate::protocol::{Fault, FaultCode, ToyboxKind};
use crate::session::{HostConnection, STATE_FOLDERS, ShellScript, StateFiles, minify_shell};
use crate::text::{quote_path, truncate};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct HostFacts {
    pub hostname: Option<String>,
    pub user: Option<String>,
    /// As `uname -sm` prints it.
    pub system: Option<String>,
    pub cpus: Option<String>,
    pub cwd: String,
    pub branch: Option<String>,
    pub commit: Option<String>,
    pub codex_path: Option<String>,
    pub codex_version: Option<String>,
    #[serde(skip_serializing)]
    pub toybox: Option<ToyboxKind>,
    pub toybox_path: String,
    pub toybox_version: Option<String>,
    pub node_path: Option<String>,
    pub node_version: Option<String>,
    pub git_version: Option<String>,
    #[serde(flatten, skip_serializing)]
    pub state_files: StateFiles,
    /// Whether logind ends the account's processes at logout; `none` without logind.
    #[serde(skip_serializing)]
    pub logout_kills: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FactScope {
    /// Only the facts that affect whether a turn can run.
    Readiness,
    All,
}

/// Gathers the facts without starting a toybox, so `toybox_version` is `None`.
pub async fn gather(connection: &HostConnection, scope: FactScope) -> Result<HostFacts, Fault> {
    let codex = quote_path(connection.launch().codex_command.as_deref().unwrap_or("codex"));
    let scope = if scope == FactScope::All { "all" } else { "some" };
    let body = minify_shell(include_str!("facts.sh"));
    let script = format!("set -- {codex} {scope} '{}'\n{body}", STATE_FOLDERS.join(" "));
    let output = connection.run(ShellScript::raw_shell(script).at_once()).await?;
    let text = output.text();
    let pairs =
        text.lines().filter_map(|line| line.split_once(' ')).filter(|(_, value)| !value.is_empty());
    let fields = pairs.map(|(key, value)| {
        // A program prints its name before its version, so take the first word that has a dot.
        let is_version = |word: &&str| key.ends_with("Version") && word.contains('.');
        let value = value.split(' ').find(is_version).unwrap_or(value);
        (key.to_owned(), truncate(value, 500).into())
    });
    let facts =
        HostFacts::deserialize(serde_json::Value::Object(fields.collect())).map_err(|error| {
            Fault::new(FaultCode::BadReply, format!("the host's facts are not understood: {error}"))
        })?;
    let launch = output.facts;
    Ok(HostFacts { cwd: launch.cwd, toybox: launch.kind, toybox_path: launch.toybox, ..facts })
}
