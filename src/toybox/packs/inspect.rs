//! Reads and checks a pack in a folder. It runs on the controller, before any host is asked.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Map, Value};
use strum::IntoEnumIterator;
use walkdir::WalkDir;

use super::contents::{ItemContents, ItemLinks, collate, in_order, require_in_pack};
use super::hooks::HooksFile;
use crate::protocol::Fault;
use crate::protocol::packs::{PackInspection, PackItem, PackKind, PackMetadata, PackSource};
use crate::toybox::workspace_files::{invalid_file, read_user_json, read_user_text, resolve_path};

const MANIFEST: &str = "codex-pack.toml";

pub struct InspectedPack {
    pub inspection: PackInspection,
    /// The files of each item, by its key and relative to its folder.
    pub files: HashMap<String, Vec<PathBuf>>,
}

#[derive(Deserialize)]
struct PackManifest {
    pack: PackTable,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PackTable {
    name: Option<String>,
    version: Option<String>,
    description: Option<String>,
    items: Vec<DeclaredItem>,
}

#[derive(Deserialize)]
struct DeclaredItem {
    name: String,
    kind: PackKind,
    path: String,
}

/// Fails, with the file and the cause, if any item could not be installed or would not work.
pub fn inspect_pack(folder: &Path, source: PackSource) -> Result<InspectedPack, Fault> {
    let root = folder.canonicalize().map_err(|error| invalid_file(folder, error))?;
    let manifest_path = Some(root.join(MANIFEST)).filter(|path| path.symlink_metadata().is_ok());
    let mut table = match &manifest_path {
        Some(path) => {
            require_in_pack(&root, path)?;
            let manifest = toml::from_str::<PackManifest>(&read_user_text(path)?);
            manifest.map_err(|error| invalid_file(path, error.to_string().trim_end()))?.pack
        }
        None => PackTable { items: discover(&root)?, ..PackTable::default() },
    };
    let declarer = manifest_path.as_deref().unwrap_or(&root);
    if table.items.is_empty() {
        return Err(invalid_file(declarer, "the pack has no items").hint(format!(
            "list them in {MANIFEST}, or put each in a folder below skills, plugins, hooks or automations"
        )));
    }
    let order = |item: &DeclaredItem| format!("{}:{}:{}", item.kind, item.name, item.path);
    table.items.sort_by(|left, right| collate(&order(left), &order(right)));

    let mut items = Vec::new();
    let mut files = HashMap::new();
    let mut warnings = Vec::new();
    let mut destinations = HashSet::new();
    for DeclaredItem { name, kind, path } in table.items {
        let destination = kind.destination(&name).map_err(|why| invalid_file(declarer, why))?;
        // Some disks ignore case.
        if !destinations.insert(destination.to_lowercase()) {
            warnings.push(format!("{path} is left out, as a second {kind} named {name}"));
            continue;
        }
        let source_path = resolve_path(&root, &path);
        let inner = source_path.strip_prefix(&root).ok().filter(|_| !path.starts_with('/'));
        let outside = || invalid_file(declarer, format!("the path {path:?} leads out of the pack"));
        let source_relative_path = inner.ok_or_else(outside)?.to_string_lossy().into_owned();
        require_in_pack(&root, &source_path)?;
        let contents = ItemContents::read(&source_path, ItemLinks::CopiedFrom(&root))?;
        let item = PackItem {
            plugin_has_hooks: check_marker(kind, &source_path, &mut warnings)?,
            name,
            kind,
            source_path,
            source_relative_path,
            content_hash: contents.hash,
            bytes: contents.bytes,
        };
        files.insert(item.key(), contents.files);
        items.push(item);
    }
    let pack = PackMetadata {
        name: table.name.unwrap_or_else(|| folder_name(&root)),
        version: table.version,
        description: table.description,
        manifest_path,
    };
    let source = PackSource { root: Some(root), ..source };
    Ok(InspectedPack { inspection: PackInspection { source, pack, items, warnings }, files })
}

/// Finds the items of a pack that has no manifest, by their markers.
fn discover(root: &Path) -> Result<Vec<DeclaredItem>, Fault> {
    let mut items = Vec::new();
    for kind in PackKind::iter() {
        let top = root.join(format!("{kind}s"));
        if !top.is_dir() {
            continue;
        }
        require_in_pack(root, &top)?;
        for entry in in_order(WalkDir::new(&top).min_depth(1)) {
            let folder = entry?.into_path();
            let marker = folder.join(kind.marker());
            if marker.symlink_metadata().is_err() {
                continue;
            }
            require_in_pack(root, &marker)?;
            let own_name = match kind {
                PackKind::Plugin => {
                    read_user_json::<Value>(&marker)?["name"].as_str().map(Into::into)
                }
                _ => None,
            };
            let path = folder.strip_prefix(root).expect("the walk stays below its start");
            let name = own_name.unwrap_or_else(|| folder_name(&folder));
            items.push(DeclaredItem { name, kind, path: path.to_string_lossy().into_owned() });
        }
    }
    Ok(items)
}

/// Returns whether the item is a plugin that has hooks.
fn check_marker(kind: PackKind, folder: &Path, warnings: &mut Vec<String>) -> Result<bool, Fault> {
    let marker = folder.join(kind.marker());
    match kind {
        PackKind::Skill => {
            if !read_user_text(&marker)?.trim_start().starts_with("---") {
                warnings
                    .push(format!("Codex ignores {}: it has no front matter", marker.display()));
            }
        }
        PackKind::Hook => {
            if HooksFile::read(&marker)?.hooks.values().all(Vec::is_empty) {
                return Err(invalid_file(&marker, "it has no hook under `hooks`"));
            }
        }
        PackKind::Automation => {
            if !read_user_json::<Value>(&marker)?["script"].is_string() {
                return Err(invalid_file(&marker, "it has no `script`"));
            }
        }
        PackKind::Plugin => {
            let has = |path: &str| folder.join(path).exists();
            let manifest: Map<String, Value> = read_user_json(&marker)?;
            return Ok(manifest.contains_key("hooks")
                || has("hooks/hooks.json")
                || has("hooks.json"));
        }
    }
    Ok(false)
}

fn folder_name(folder: &Path) -> String {
    folder.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
