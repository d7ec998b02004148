//! The files in which a workspace lists what packs have installed: the lock file, our own notes beside
//! it, and Codex's list of plugins.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::hooks::HookGroups;
use crate::protocol::packs::LockedItem;
use crate::protocol::{Fault, FaultCode};
use crate::toybox::file_batch::require_inside;
use crate::toybox::workspace_files::{invalid_file, none_if_missing, read_user_json};

pub(super) const LOCK_FILE: &str = ".codex/pack-lock.json";
pub(super) const ORIGINS_FILE: &str = ".codex/pack-origins.json";
pub(super) const HOOKS_FILE: &str = ".codex/hooks.json";
pub(super) const MARKETPLACE_FILE: &str = ".agents/plugins/marketplace.json";

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct PackLock {
    version: u32,
    pub items: Vec<LockedItem>,
}

/// By each item's key. These are not in the lock file, since codex-toys drops what it does not know.
pub(super) type ItemOrigins = BTreeMap<String, ItemOrigin>;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct ItemOrigin {
    /// The name of the pack that installed the item.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pack: Option<String>,
    /// What a hook has added to the workspace's `hooks.json`.
    #[serde(skip_serializing_if = "HookGroups::is_empty")]
    pub hooks: HookGroups,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct PluginMarketplace {
    #[serde(flatten)]
    others: Map<String, Value>,
    #[serde(default)]
    plugins: Vec<Value>,
}

/// Reads a file of the workspace with `read`, unless it is missing.
pub(super) fn read_record<T>(
    root: &Path,
    name: &str,
    read: impl FnOnce(&Path) -> Result<T, Fault>,
) -> Result<Option<T>, Fault> {
    let path = root.join(name);
    require_inside(root, &path)?;
    none_if_missing(&path, path.metadata())?.map(|_| read(&path)).transpose()
}

impl PackLock {
    pub fn read(root: &Path) -> Result<Self, Fault> {
        match read_record::<Self>(root, LOCK_FILE, read_user_json)? {
            None => Ok(Self { version: 1, items: Vec::new() }),
            Some(lock) if lock.version == 1 => Ok(lock),
            Some(lock) => {
                let cause = format!("its version is {}, and only 1 is known", lock.version);
                let fault = invalid_file(&root.join(LOCK_FILE), cause);
                Err(Fault { code: FaultCode::NewerFormat, ..fault })
            }
        }
    }
}

impl PluginMarketplace {
    /// `None` if no plugin has the name; otherwise whether that is the one in the pack's destination.
    pub fn lists_ours(&self, name: &str) -> Option<bool> {
        let entry = self.plugins.iter().find(|entry| entry["name"] == name)?;
        Some(entry["source"]["path"] == format!("./plugins/{name}"))
    }

    /// An entry that leads to the plugin already is left as the user has it.
    pub fn add(&mut self, name: &str) {
        if self.lists_ours(name) == Some(true) {
            return;
        }
        self.others.entry("name").or_insert_with(|| "workspace-packs".into());
        let interface = serde_json::json!({"displayName": "Workspace Packs"});
        self.others.entry("interface").or_insert(interface);
        self.plugins.retain(|entry| entry["name"] != name);
        self.plugins.push(serde_json::json!({
            "name": name,
            "source": {"source": "local", "path": format!("./plugins/{name}")},
            "policy": {"installation": "AVAILABLE", "authentication": "ON_INSTALL"},
            "category": "Productivity",
        }));
    }
}
