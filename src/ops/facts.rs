//! What a host has: its system, its programs and their versions.

use serde::{Deserialize, Serialize};

use crate::protocol::{Code, Fault, Outcome, ToyboxKind};
use crate::session::{Script, Site, minify};
use crate::text::{head, quote_path};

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
    pub toybox: Option<ToyboxKind>,
    pub toybox_path: String,
    pub toybox_version: Option<String>,
    pub node_path: Option<String>,
    pub node_version: Option<String>,
    pub git_version: Option<String>,
    /// codex-toys, whether or not it is the toybox in use.
    #[serde(skip_serializing)]
    pub toys_path: Option<String>,
    /// One of the queue's files as codex-toys 0.139 and we name them, and as later releases do.
    #[serde(skip_serializing)]
    pub workspace_file: Option<String>,
    #[serde(skip_serializing)]
    pub workbench_file: Option<String>,
    /// Whether logind ends the account's processes at logout; `none` without logind.
    #[serde(skip_serializing)]
    pub logout_kills: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    /// What bears on running a turn.
    Readiness,
    All,
}

/// Starts no toybox, so the toybox's version is left out.
pub async fn gather(site: &Site, detail: Detail) -> Result<HostFacts, Fault> {
    let codex = quote_path(site.launch().codex_command.as_deref().unwrap_or("codex"));
    let detail = if detail == Detail::All { "all" } else { "some" };
    let script = format!("set -- {codex} {detail}\n{}", minify(include_str!("facts.sh")));
    let output = site.run(Script::raw_shell(script)).await?;
    let text = output.text();
    let pairs =
        text.lines().filter_map(|line| line.split_once(' ')).filter(|(_, value)| !value.is_empty());
    let fields = pairs.map(|(key, value)| {
        // Each program says its own name before its version.
        let value = if key.ends_with("Version") {
            value.split(' ').find(|it| it.contains('.')).unwrap_or(value)
        } else {
            value
        };
        (key.to_owned(), head(value, 500).into())
    });
    let facts =
        HostFacts::deserialize(serde_json::Value::Object(fields.collect())).map_err(|error| {
            Fault::new(Code::BadReply, format!("the host's facts are not understood: {error}"))
        })?;
    Ok(HostFacts {
        cwd: output.facts.cwd,
        toybox: output.facts.kind,
        toybox_path: output.facts.toybox,
        ..facts
    })
}

/// All the facts. A toybox that does not start is for `preflight` to explain.
pub async fn fetch(site: &Site) -> Result<Outcome<HostFacts>, Fault> {
    let mut facts = gather(site, Detail::All).await?;
    if facts.toybox != Some(ToyboxKind::None)
        && let Ok(session) = site.session().await
    {
        facts.toybox = Some(session.kind());
        facts.toybox_version = session.toybox_version().map(str::to_owned);
    }
    Ok(Outcome::ok(facts))
}
