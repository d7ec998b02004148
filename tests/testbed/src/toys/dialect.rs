//! The releases of codex-toys, and the method names, keys and folders that each one uses.

use std::path::{Path, PathBuf};

use clap::ValueEnum;
use serde_json::{Value, json};

/// A release of codex-toys whose protocol differs from the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Dialect {
    #[value(name = "0.139")]
    V139,
    #[value(name = "0.140.13")]
    V140_13,
    #[value(name = "0.140.15")]
    V140_15,
}

impl Dialect {
    /// The word before `serve`.
    pub fn subcommand(self) -> &'static str {
        if self == Self::V140_15 { "runtime" } else { "toybox" }
    }

    /// Turns a method, key or message in 0.139's words into this release's: `deferred.list` may
    /// become `dispatch.list`.
    pub fn name(self, text: &str) -> String {
        const RENAMED: [(&str, &str); 7] = [
            ("TURN_AUTOMATION", "WORKFLOW"),
            ("turn automation", "workflow"),
            ("automation", "workflow"),
            ("deferred", "dispatch"),
            ("Workspace", "Workbench"),
            ("workspaces", "workbenches"),
            ("workspace", "workbench"),
        ];
        let renamed = if self == Self::V139 { &[][..] } else { &RENAMED };
        renamed.iter().fold(text.to_owned(), |text, (old, new)| text.replace(old, new))
    }

    /// The folder of the local queue in a workspace. It holds `intents`, `claims` and the rest.
    pub fn queue(self, workspace: &Path) -> PathBuf {
        self.state(workspace, "local").join(self.name("deferred"))
    }

    pub(super) fn state(self, workspace: &Path, mode: &str) -> PathBuf {
        workspace.join(self.name(".codex/workspace")).join(mode)
    }

    /// What `toybox.initialize` says of each method, in order of name.
    pub(super) fn methods(self) -> Vec<Value> {
        let families = match self {
            Self::V139 => [COMMON, TOYBOX, &[]],
            Self::V140_13 => [COMMON, TOYBOX, LATER],
            Self::V140_15 => [COMMON, RUNTIME, LATER],
        };
        let mut methods = Vec::new();
        for (family, members) in families.concat() {
            let family = self.name(family);
            let category = family.replace("Handoff", "-handoff").replace("Queue", "-queue");
            for (effects, names) in EFFECTS.iter().zip(members) {
                methods.extend(names.split_whitespace().map(|name| {
                    json!({
                        "name": format!("{family}.{name}"),
                        "description": format!("The double's {name}."),
                        "sideEffects": effects,
                        "category": category,
                    })
                }));
            }
        }
        methods.sort_by_key(|method| method["name"].as_str().map(String::from));
        methods
    }
}

impl std::fmt::Display for Dialect {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.to_possible_value().unwrap().get_name())
    }
}

/// Families of methods, each with its members by effect.
type MethodFamilies = &'static [(&'static str, [&'static str; 3])];

const EFFECTS: [&str; 3] = ["read-only", "writes-local", "external-write"];

const COMMON: MethodFamilies = &[
    ("automation", ["list", "", "run"]),
    ("deferred", ["list read", "cancel collect create prune", "runDue"]),
    ("functions", ["describe list", "", "call"]),
];

const TOYBOX: MethodFamilies = &[
    ("delegation", ["list listGroups", "flushResults read resume send setPolicy start", ""]),
    ("toybox", ["status", "", ""]),
];

const RUNTIME: MethodFamilies = &[("runtime", ["status", "", ""])];

const LATER: MethodFamilies = &[
    ("dispatch", ["", "retry", ""]),
    ("feed", ["doctor item.list item.read source.list", "", ""]),
    ("feed", ["", "collect cursor.advance dispatch item.append poll prune", ""]),
    ("host", ["overview", "", ""]),
    ("localHandoff", ["list read", "cancel collect enqueue retry", "drain"]),
    ("promptQueue", ["list read", "cancel collect enqueue retry", "runDue"]),
    ("workbench", ["overview", "", ""]),
];
