//! `pack.doctor`: compares a workspace with its record of what packs have installed.

use std::path::Path;

use super::contents::{ItemContents, ItemLinks};
use super::hooks::HooksFile;
use super::records::{
    HOOKS_FILE, ItemOrigins, LOCK_FILE, MARKETPLACE_FILE, ORIGINS_FILE, PackLock,
    PluginMarketplace, read_record,
};
use crate::protocol::Fault;
use crate::protocol::packs::{ChangedPackItem, JsonFileCheck, PackDiagnosis, PackKind};
use crate::toybox::workspace_files::read_user_json;

pub(super) fn diagnose(root: &Path) -> PackDiagnosis {
    let lock = PackLock::read(root);
    let origins = read_record::<ItemOrigins>(root, ORIGINS_FILE, read_user_json);
    let marketplace = read_record::<PluginMarketplace>(root, MARKETPLACE_FILE, read_user_json);
    let hooks = read_record(root, HOOKS_FILE, |path| {
        HooksFile::read(path).and_then(|file| file.check_members(path).map(|()| file))
    });
    let unreadable = [lock.as_ref().err(), origins.as_ref().err()].into_iter().flatten();
    let lock_path = root.join(LOCK_FILE);
    let mut diagnosis = PackDiagnosis {
        workspace_root: root.to_owned(),
        lock_exists: lock_path.exists(),
        lock_path,
        installed_items: lock.as_ref().map_or(0, |lock| lock.items.len()),
        missing_destinations: Vec::new(),
        changed_destinations: Vec::new(),
        marketplace: describe_file(root, MARKETPLACE_FILE, &marketplace),
        hooks: describe_file(root, HOOKS_FILE, &hooks),
        errors: unreadable.map(Fault::to_string).collect(),
        drift: Vec::new(),
    };
    let origins = origins.ok().flatten().unwrap_or_default();
    let marketplace = marketplace.map(Option::unwrap_or_default).ok();
    let hooks = hooks.map(Option::unwrap_or_default).ok();

    for item in lock.map(|lock| lock.items).unwrap_or_default() {
        let key = item.key();
        if let Some(marketplace) = &marketplace
            && item.kind == PackKind::Plugin
            && marketplace.lists_ours(&item.name) != Some(true)
        {
            diagnosis.errors.push(format!("{MARKETPLACE_FILE} does not list {key}"));
        } else if let Some((hooks, origin)) = hooks.as_ref().zip(origins.get(&key))
            && hooks.clone().add(&origin.hooks)
        {
            diagnosis.errors.push(format!("{HOOKS_FILE} lacks a group of {key}"));
        }

        let folder = root.join(&item.destination_path);
        let (actual_hash, reason) = match ItemContents::read(&folder, ItemLinks::Ignored) {
            _ if !folder.exists() => {
                diagnosis.missing_destinations.push(item);
                continue;
            }
            _ if !folder.is_dir() => (None, "destination is a file".to_owned()),
            Ok(found) if found.hash == item.content_hash => continue,
            Ok(found) => (Some(found.hash), "content hash differs".to_owned()),
            Err(fault) => (None, fault.message),
        };
        diagnosis.changed_destinations.push(ChangedPackItem { item, actual_hash, reason });
    }
    diagnosis
}

fn describe_file<T>(root: &Path, name: &str, read: &Result<Option<T>, Fault>) -> JsonFileCheck {
    JsonFileCheck {
        path: root.join(name),
        exists: !matches!(read, Ok(None)),
        valid: matches!(read, Ok(Some(_))),
        error: read.as_ref().err().map(Fault::to_string),
    }
}
