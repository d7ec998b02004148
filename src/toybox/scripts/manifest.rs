//! Finds a workspace's automations, and reads their `automation.json`.

use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::protocol::delegation::TargetFolder;
use crate::protocol::{Fault, FaultCode};
use crate::text::closest_match;
use crate::toybox::workspace_files::{
    invalid_file, none_if_missing, read_user_json, read_user_text, resolve_path,
};

/// Where automations are, in a workspace. The first of a name hides the others.
const FOLDERS: [&str; 2] = [".codex/automations", "automations"];

#[serde_with::skip_serializing_none]
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AutomationManifest {
    name: Option<String>,
    description: Option<String>,
    script: String,
    prompt: Option<String>,
    prompt_file: Option<String>,
    cwd: Option<String>,
    skills: Option<Vec<String>>,
    pub config: Option<Map<String, Value>>,
}

/// A manifest with its paths resolved, and its prompt read.
#[serde_with::skip_serializing_none]
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Automation {
    pub name: String,
    /// The automation's own folder.
    pub root: PathBuf,
    workspace_root: PathBuf,
    pub manifest_path: PathBuf,
    pub manifest: AutomationManifest,
    pub script_path: PathBuf,
    pub prompt: Option<String>,
    pub cwd: Option<PathBuf>,
    pub skills: Option<Vec<String>>,
}

#[derive(Default, Serialize)]
pub struct AutomationListing {
    automations: Vec<Automation>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    unreadable: Vec<Fault>,
}

pub fn list_automations(workspace: &Path) -> Result<AutomationListing, Fault> {
    let mut listing = AutomationListing::default();
    for automation in read_all(workspace)?.into_values() {
        match automation {
            Ok(automation) => listing.automations.push(automation),
            Err(fault) => listing.unreadable.push(fault),
        }
    }
    listing.automations.sort_by_cached_key(|automation| automation.name.to_lowercase());
    Ok(listing)
}

pub fn find_automation(workspace: &Path, name: &str) -> Result<Automation, Fault> {
    let mut all = read_all(workspace)?;
    all.swap_remove(name).unwrap_or_else(|| {
        let message = format!("{} has no automation named {name:?}", workspace.display());
        let hint = match closest_match(name, all.keys().map(String::as_str)) {
            Some(near) => format!("did you mean {near}?"),
            None => format!("it would be {}/{name}/automation.json", FOLDERS[0]),
        };
        Err(Fault::new(FaultCode::NotFound, message).hint(hint))
    })
}

/// Resolves a `cwd`. `@` and `@/x` are in the workspace, and other paths start at `base`.
pub(super) fn resolve_folder(workspace: &Path, base: &Path, text: &str) -> Result<PathBuf, Fault> {
    if text != "@" && !text.starts_with("@/") {
        return Ok(resolve_path(base, text));
    }
    let outside = || Fault::new(FaultCode::BadRequest, format!("{text} leaves the workspace"));
    let Ok(TargetFolder::Inside(inner)) = TargetFolder::parse(text) else { return Err(outside()) };
    let folder = resolve_path(workspace, inner.trim_start_matches('/'));
    match folder.canonicalize() {
        Ok(real) if !real.starts_with(workspace) => Err(outside()),
        _ => Ok(folder),
    }
}

/// The automations by name. A broken one keeps its name, so that no other runs in its place.
fn read_all(workspace: &Path) -> Result<IndexMap<String, Result<Automation, Fault>>, Fault> {
    let mut all = IndexMap::new();
    for folder in FOLDERS.map(|name| workspace.join(name)).iter().filter(|path| !path.is_file()) {
        let entries = none_if_missing(folder, folder.read_dir())?.into_iter().flatten().flatten();
        let mut roots: Vec<_> = entries.map(|entry| entry.path()).collect();
        roots.sort();
        for root in roots {
            let path = root.join("automation.json");
            if path.symlink_metadata().is_err() {
                continue;
            }
            let members = read_user_json::<Map<String, Value>>(&path).map(|mut members| {
                members.retain(|_, value| value != "");
                members
            });
            let name = members.as_ref().ok().and_then(|members| members.get("name")?.as_str());
            let folder_name = root.file_name().unwrap_or_default().to_string_lossy();
            let name = name.unwrap_or(&folder_name).to_owned();
            all.entry(name).or_insert_with_key(|name| {
                load(workspace, &path, name, members?).map_err(|why| invalid_file(&path, why))
            });
        }
    }
    Ok(all)
}

fn load(
    workspace: &Path,
    path: &Path,
    name: &str,
    members: Map<String, Value>,
) -> Result<Automation, Box<dyn std::error::Error>> {
    let root = path.parent().expect("a manifest lies in a folder");
    let manifest = AutomationManifest::deserialize(members)?;
    let script_path = resolve_path(root, &manifest.script);
    if !script_path.is_file() {
        return Err(format!("its script {} is missing", script_path.display()).into());
    }
    let prompt_file = manifest.prompt_file.as_ref().map(|file| read_user_text(&root.join(file)));
    Ok(Automation {
        name: name.to_owned(),
        root: root.to_owned(),
        workspace_root: workspace.to_owned(),
        manifest_path: path.to_owned(),
        script_path,
        prompt: prompt_file.transpose()?.or_else(|| manifest.prompt.clone()),
        cwd: manifest.cwd.as_ref().map(|cwd| resolve_folder(workspace, root, cwd)).transpose()?,
        skills: manifest.skills.clone(),
        manifest: AutomationManifest { name: Some(name.to_owned()), ..manifest },
    })
}
