//! Where and how a toybox is started on a host.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Fault, FaultCode};

const DEFAULT_PERSIST: Duration = Duration::from_mins(5);
const LONGEST_PERSIST: Duration = Duration::from_hours(24);

/// Flags of `codex` that its app-server rejects or ignores, each with what to do instead.
const REFUSED_FLAGS: [(&[&str], &str); 9] = [
    (
        &["--profile", "-p"],
        "pass the profile's settings with `-c KEY=VALUE`, or give the host its own CODEX_HOME in `env`",
    ),
    (
        &["--dangerously-bypass-approvals-and-sandbox", "--yolo"],
        "set `sandbox = \"danger-full-access\"` and `approval_policy = \"never\"`",
    ),
    (&["--full-auto"], "set `sandbox = \"workspace-write\"`"),
    (
        &["--approve-for-me"],
        "set `sandbox = \"workspace-write\"`, and pass `-c approvals_reviewer=auto_review`",
    ),
    (
        &["--oss", "--local-provider"],
        "pass `-c model_provider=ollama`, or `-c model_provider=lmstudio`",
    ),
    (&["--search"], "pass `-c web_search=live`"),
    (&["--add-dir"], "pass `-c sandbox_workspace_write.writable_roots=[\"DIR\"]`"),
    (&["--cd", "-C"], "set the host's `cwd`"),
    (&["--worktree"], "give `--worktree` to `codex-fleet turn run`"),
];

/// Paths are the host's; a leading `~` is the home of the account there.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct LaunchSettings {
    /// The workspace. `None` is wherever the shell starts.
    pub cwd: Option<String>,
    /// `cwd` as the user wrote it. It is set when `cwd` is replaced by the resolved path.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub written_cwd: Option<String>,
    pub toybox: ToyboxChoice,
    /// A program to use in place of `codex-toys` or `codex-fleet`.
    pub toybox_command: Option<String>,
    /// A program to use in place of `codex`.
    pub codex_command: Option<String>,
    pub codex_args: Vec<String>,
    pub path_prepend: Vec<String>,
    /// May hold secrets, so it is never stored or printed.
    #[serde(skip)]
    pub env: BTreeMap<String, String>,
    /// Variables to take from the account's interactive shell.
    pub inherit_env: Vec<String>,
    /// Read it through [`Self::persist`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub persist_ms: Option<u64>,
}

impl LaunchSettings {
    /// For how long what a command has started for this host is kept for the next. Zero keeps nothing.
    pub fn persist(&self) -> Duration {
        self.persist_ms.map_or(DEFAULT_PERSIST, Duration::from_millis)
    }

    /// The error completes "it must be".
    pub fn parse_persist(text: &str) -> Result<Duration, &'static str> {
        let persist = crate::text::parse_duration(text).ok();
        let persist = persist.filter(|persist| *persist <= LONGEST_PERSIST);
        persist.ok_or("a time of at most 24h, such as \"90s\" or \"5m\", or 0")
    }

    /// Refuses an argument that would stop `codex app-server` from starting, or have no effect on it.
    pub fn check_codex_args(&self) -> Result<(), Fault> {
        // Another program that wraps Codex may give a short flag a meaning of its own.
        let program = self.codex_command.as_deref().unwrap_or("codex");
        let is_codex = program.rsplit('/').next() == Some("codex");
        let flags = self.codex_args.iter().filter_map(|arg| arg.split('=').next());
        for flag in flags.filter(|flag| is_codex || flag.starts_with("--")) {
            if let Some((_, advice)) = REFUSED_FLAGS.iter().find(|(names, _)| names.contains(&flag))
            {
                let message =
                    format!("`codex_args` has {flag}, which `codex app-server` does not honour");
                return Err(Fault::new(FaultCode::OptionRefused, message)
                    .hint(format!("remove it, and {advice}")));
            }
        }
        Ok(())
    }

    pub fn cwd_as_written(&self) -> &str {
        self.written_cwd.as_ref().or(self.cwd.as_ref()).map_or("", String::as_str)
    }

    /// Whether both are known to have the same workspace, without asking the host.
    pub fn has_workspace_of(&self, settings: &Self) -> bool {
        self.cwd == settings.cwd || self.cwd_as_written() == settings.cwd_as_written()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ToyboxChoice {
    #[default]
    Auto,
    #[serde(untagged)]
    Only(ToyboxKind),
}

/// The program through which we reach Codex on a host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum ToyboxKind {
    CodexToys,
    Builtin,
    /// A bare `codex app-server`.
    None,
}
