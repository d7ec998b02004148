//! How the releases of codex-toys differ. Callers use the method names of 0.139, which the built-in
//! toybox shares. codex-toys reports no version, so its release is inferred from its methods.

use std::fmt::Display;

use crate::protocol::{Fault, FaultCode, Hint, hint};

/// The folders in a workspace's `.codex` where toyboxes keep their state. The built-in toybox and
/// codex-toys 0.139 use the first, and later releases the second.
pub const STATE_FOLDERS: [&str; 2] = ["workspace", "workbench"];

/// Prefixes of method names, before and after codex-toys renamed them.
const RENAMED: [(&str, &str); 3] =
    [("deferred.", "dispatch."), ("automation.", "workflow."), ("toybox.status", "runtime.status")];

/// The methods that a toybox advertises. A bare app-server has none.
#[derive(Default)]
pub(super) struct ToyboxDialect(pub Vec<String>);

impl ToyboxDialect {
    /// The name under which the toybox advertises `method`, which may be an old or a new name.
    pub fn translate(&self, method: &str) -> Option<String> {
        let renamings = RENAMED.iter().flat_map(|&(old, new)| [(old, new), (new, old)]);
        let other_names =
            renamings.filter_map(|(from, to)| Some(format!("{to}{}", method.strip_prefix(from)?)));
        std::iter::once(method.to_owned()).chain(other_names).find(|name| self.advertises(name))
    }

    pub fn release(&self) -> &'static str {
        match (self.has_runtime_subcommand(), self.is_workbench()) {
            (true, _) => "0.140.15+",
            (false, true) => "0.140",
            (false, false) => "0.139",
        }
    }

    pub fn state_folder(&self) -> &'static str {
        STATE_FOLDERS[usize::from(self.is_workbench())]
    }

    pub fn queue_folder(&self, mode: impl Display) -> String {
        let queue = if self.is_workbench() { "dispatch" } else { "deferred" };
        format!("{}/{mode}/{queue}", self.state_folder())
    }

    /// Release 0.140 renamed `workspace` to `workbench`, and `deferred` to `dispatch`.
    pub fn is_workbench(&self) -> bool {
        self.advertises("dispatch.list")
    }

    /// Release 0.140.15 renamed the `toybox` subcommand to `runtime`.
    pub fn has_runtime_subcommand(&self) -> bool {
        self.advertises("runtime.status")
    }

    fn advertises(&self, name: &str) -> bool {
        self.0.iter().any(|method| method == name)
    }
}

/// One queue or delegation file from each of a workspace's [`STATE_FOLDERS`] that has any.
#[derive(Clone, Debug, Default, serde::Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StateFiles {
    workspace_file: Option<String>,
    workbench_file: Option<String>,
}

impl StateFiles {
    /// A file outside `state_folder`, and how to get a toybox that reads that file.
    pub fn outside(&self, state_folder: Option<&str>) -> Option<(&str, Hint)> {
        let [workspace, workbench] = STATE_FOLDERS;
        match (&self.workspace_file, &self.workbench_file) {
            (Some(file), _) if state_folder != Some(workspace) => {
                Some((file, hint!["run ", Install, "; the built-in toybox reads them"]))
            }
            (_, Some(file)) if state_folder != Some(workbench) => {
                let advice = "set `toybox = \"codex-toys\"`, with codex-toys 0.140, until they are collected";
                Some((file, advice.into()))
            }
            _ => None,
        }
    }

    pub fn unread_by_builtin(&self) -> Option<&str> {
        self.workbench_file.as_deref()
    }
}

/// Shell functions for the folders in which a toybox keeps its state.
pub const STATE_FUNCTIONS: &str = include_str!("state.sh");

/// The built-in toybox's name for a method. The clients of 0.140 call the queue `dispatch`.
pub fn builtin_method_name(method: &str) -> String {
    method.replacen("dispatch.", "deferred.", 1)
}

/// The folder of the built-in toybox's deferred queue, relative to the workspace's `.codex`.
pub fn builtin_queue_folder(mode: impl Display) -> String {
    ToyboxDialect::default().queue_folder(mode)
}

pub(super) fn subcommand(has_runtime_subcommand: bool) -> &'static str {
    if has_runtime_subcommand { "runtime" } else { "toybox" }
}

/// Whether the fault is how any release of codex-toys says that it has no such deferred run.
pub fn is_unknown_run(fault: &Fault) -> bool {
    let phrases = ["Unknown deferred run", "Unknown dispatch run"];
    fault.code == FaultCode::CallFailed
        && phrases.iter().any(|phrase| fault.message.starts_with(phrase))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_method_is_translated_to_its_advertised_name() {
        let advertised = ["dispatch.list", "automation.run", "runtime.status"].map(str::to_owned);
        for (method, name) in [
            ("deferred.list", Some("dispatch.list")),
            ("dispatch.list", Some("dispatch.list")),
            ("workflow.run", Some("automation.run")),
            ("toybox.status", Some("runtime.status")),
            ("delegation.list", None),
        ] {
            assert_eq!(ToyboxDialect(advertised.to_vec()).translate(method).as_deref(), name);
        }
    }
}
