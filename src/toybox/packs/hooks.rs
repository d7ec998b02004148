//! Reads and edits a `hooks.json`. Codex ignores the whole file if one entry is invalid.

use std::path::Path;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::protocol::Fault;
use crate::toybox::workspace_files::{invalid_file, read_user_json};

/// The groups of handlers for each event.
pub(super) type HookGroups = IndexMap<String, Vec<Value>>;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct HooksFile {
    #[serde(flatten)]
    others: Map<String, Value>,
    #[serde(default)]
    pub hooks: HookGroups,
}

impl HooksFile {
    pub fn read(path: &Path) -> Result<Self, Fault> {
        let file: Self = read_user_json(path)?;
        for (event, groups) in &file.hooks {
            if let Some(why) = groups.iter().find_map(find_flaw) {
                return Err(invalid_file(path, format!("in a group of {event}, {why}")));
            }
        }
        Ok(file)
    }

    /// Fails if the file has a member at its top for which Codex would ignore it.
    pub fn check_members(&self, path: &Path) -> Result<(), Fault> {
        let Some(name) = self.others.keys().find(|name| *name != "description") else {
            return Ok(());
        };
        let cure = if name == "codexPack" { "; adding a hook's pack again removes it" } else { "" };
        Err(invalid_file(path, format!("Codex ignores the file for its member {name:?}{cure}")))
    }

    /// Removes codex-toys' record of the groups that each hook has added, and returns it.
    pub fn take_old_records(&mut self) -> Vec<(String, HookGroups)> {
        let records = self.others.shift_remove("codexPack").unwrap_or_default();
        let groups =
            |record: &Value| HookGroups::deserialize(&record["events"]).unwrap_or_default();
        let records = records["hooks"].as_object().into_iter().flatten();
        records.map(|(name, record)| (name.clone(), groups(record))).collect()
    }

    /// Removes the groups of `old` that are no longer `wanted`. The others keep their places, by which
    /// Codex remembers that the user trusts them.
    pub fn remove(&mut self, old: &HookGroups, wanted: &[&HookGroups]) {
        for (event, groups) in &mut self.hooks {
            groups.retain(|group| {
                !has_group(old, event, group) || wanted.iter().any(|it| has_group(it, event, group))
            });
        }
    }

    /// Returns whether the file lacked any of the groups.
    pub fn add(&mut self, new: &HookGroups) -> bool {
        let mut has_added = false;
        for (event, groups) in new {
            for group in groups {
                if !has_group(&self.hooks, event, group) {
                    self.hooks.entry(event.clone()).or_default().push(group.clone());
                    has_added = true;
                }
            }
        }
        has_added
    }
}

fn has_group(groups: &HookGroups, event: &str, group: &Value) -> bool {
    groups.get(event).is_some_and(|groups| groups.contains(group))
}

fn find_flaw(group: &Value) -> Option<&'static str> {
    let Some(handlers) = group["hooks"].as_array() else { return Some("`hooks` must be a list") };
    if !group["matcher"].is_null() && !group["matcher"].is_string() {
        return Some("`matcher` must be text");
    }
    handlers.iter().find_map(|handler| match handler["type"].as_str() {
        _ if !handler["timeout"].is_null() && !handler["timeout"].is_u64() => {
            Some("`timeout` must be a whole number of seconds")
        }
        Some("command") if !handler["command"].is_string() => Some("a handler lacks its `command`"),
        Some("command" | "mcp_tool" | "prompt" | "agent") => None,
        _ => Some("a handler's `type` must be command, mcp_tool, prompt or agent"),
    })
}
