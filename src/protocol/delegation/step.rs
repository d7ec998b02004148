//! What a turn asks of a delegation: to start one in a folder, or to continue one.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::protocol::{Fault, FaultCode, JobId, TurnOptions};

/// Lets a delegation name a folder by its absolute path, on the controller or on a host.
pub const ALLOW_ABSOLUTE_VARIABLE: &str = "CODEX_TOYS_DELEGATION_ALLOW_ABSOLUTE_CWD";

/// The part of a `TurnSpec` that ties the turn to a delegation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DelegatedTurn {
    pub step: DelegationStep,
    /// Filled in when a job sends the turn.
    pub sender: Option<DelegationSender>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum DelegationStep {
    /// Creates the delegation, with its first turn.
    Start(Box<DelegationStart>),
    /// These options override those that the delegation was started with.
    Send { name: String, options: TurnOptions },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct DelegationStart {
    /// The folder as the user wrote it: see [`TargetFolder`].
    pub cwd: String,
    pub allow_absolute_cwd: bool,
    /// Defaults to the start of the prompt.
    pub title: Option<String>,
    pub group_id: Option<String>,
    #[serde(alias = "returnPolicy")]
    pub return_mode: Option<ReturnMode>,
    pub metadata: Map<String, Value>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DelegationSender {
    pub job: JobId,
    /// The host's inventory name, which is needed because two hosts can share one workspace.
    pub host: String,
}

/// A label for whoever gathers the results. No toybox acts on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum ReturnMode {
    Detached,
    RecordOnly,
    #[serde(alias = "immediate")]
    WakeOnDone,
    #[serde(alias = "group_barrier")]
    WakeOnGroup,
    Manual,
}

/// A folder as a user names it.
#[derive(Debug, PartialEq, Eq)]
pub enum TargetFolder<'a> {
    /// `@`, `@/x` or `x`: relative to the workspace, which it may not leave.
    Inside(&'a str),
    /// `/x` or `~/x`.
    Absolute(&'a str),
}

impl<'a> TargetFolder<'a> {
    /// Refuses a path whose text leaves the workspace. Only the host can check where links lead.
    pub fn parse(text: &'a str) -> Result<Self, Fault> {
        if text.is_empty() {
            return Err(Fault::new(FaultCode::BadRequest, "the delegation names no folder")
                .hint("@/PATH is a folder in the workspace, and @ the workspace itself"));
        }
        if text.starts_with('/') || text == "~" || text.starts_with("~/") {
            return Ok(Self::Absolute(text));
        }
        let path = if text == "@" { "" } else { text.strip_prefix("@/").unwrap_or(text) };
        let depth = path.split('/').try_fold(0_usize, |depth, part| match part {
            "" | "." => Some(depth),
            ".." => depth.checked_sub(1),
            _ => Some(depth + 1),
        });
        depth.map(|_| Self::Inside(path)).ok_or_else(|| outside_workspace(text))
    }
}

impl DelegationStep {
    pub fn is_send(&self) -> bool {
        matches!(self, Self::Send { .. })
    }
}

pub fn outside_workspace(target: &str) -> Fault {
    Fault::new(FaultCode::BadRequest, format!("{target} leads out of the workspace"))
        .hint("name a folder outside it by its absolute path, with --allow-absolute-cwd")
}

/// Whether codex-toys takes this value of an environment variable as true.
pub fn is_yes(value: &str) -> bool {
    matches!(value, "1" | "true" | "yes" | "on")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_is_inside_absolute_or_refused() {
        for (text, target) in [
            ("@", Some(TargetFolder::Inside(""))),
            ("@/a/../b", Some(TargetFolder::Inside("a/../b"))),
            ("@/..a", Some(TargetFolder::Inside("..a"))),
            ("@/~", Some(TargetFolder::Inside("~"))),
            ("@scope/x", Some(TargetFolder::Inside("@scope/x"))),
            ("/srv", Some(TargetFolder::Absolute("/srv"))),
            ("~/x", Some(TargetFolder::Absolute("~/x"))),
            ("@/a/.//../..", None),
            ("../x", None),
            ("", None),
        ] {
            assert_eq!(TargetFolder::parse(text).ok(), target, "{text}");
        }
    }
}
