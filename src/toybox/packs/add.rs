//! `pack.add`: plans what a pack changes in a workspace, and makes all of those changes or none.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::Serialize;

use super::contents::{ItemContents, ItemLinks, collate};
use super::hooks::{HookGroups, HooksFile};
use super::records::{
    HOOKS_FILE, ItemOrigin, ItemOrigins, LOCK_FILE, MARKETPLACE_FILE, ORIGINS_FILE, PackLock,
    PluginMarketplace, read_record,
};
use crate::protocol::deferred::format_time;
use crate::protocol::packs::{
    LockedItem, PackAction, PackAddCall, PackItem, PackKind, PackPlan, PackSource, PlannedPackItem,
};
use crate::protocol::{Fault, FaultCode};
use crate::toybox::file_batch::{FileBatch, require_inside, write_new};
use crate::toybox::workspace_files::{file_stamp, none_if_missing, read_user_json};

const BACKUPS_FOLDER: &str = ".codex/pack-backups";

const HOOKS_WARNING: &str = "Codex runs a hook only in a project that it trusts, and once you have approved it in its /hooks";

/// A workspace's files about packs. One that the pack has no reason to change is not read.
#[derive(Clone)]
struct PackRecords {
    lock: PackLock,
    origins: ItemOrigins,
    hooks: HooksFile,
    marketplace: PluginMarketplace,
}

/// Nothing is written if any item is in conflict.
pub(super) fn add_pack(
    root: &Path,
    call: &PackAddCall,
    incoming: Option<&Path>,
) -> Result<PackPlan, Fault> {
    let lock_path = root.join(LOCK_FILE);
    require_inside(root, &lock_path)?;
    let take_lock =
        || fs::create_dir_all(root.join(".codex")).and_then(|()| crate::atomic::lock(&lock_path));
    let _lock = (call.options.apply.then(take_lock).transpose())
        .map_err(|error| Fault::storage(&lock_path, error))?;

    let old = PackRecords::read(root, call)?;
    let mut new = old.clone();
    for (name, hooks) in new.hooks.take_old_records() {
        new.origins.entry(format!("hook:{name}")).or_default().hooks = hooks;
    }
    new.hooks.check_members(&root.join(HOOKS_FILE))?;
    let mut plan = plan(root, call, &old)?;
    if !call.options.apply || plan.conflicts().next().is_some() {
        return Ok(plan);
    }

    let mut batch = FileBatch::new(&root.join(".codex"))?;
    for planned in plan.items.iter().filter(|planned| planned.action != PackAction::Skip) {
        let mut folder = planned.destination_path.clone();
        if planned.action.writes() {
            folder = batch.stage(&folder, planned.backup_path.clone());
            copy_item(incoming, planned, &folder)?;
        }
        new.add(&plan, planned, &folder)?;
    }
    let backup = plan.marketplace_backup_path.clone();
    stage_json(
        &mut batch,
        root.join(MARKETPLACE_FILE),
        backup,
        [old.marketplace, new.marketplace],
    )?;
    stage_json(&mut batch, root.join(HOOKS_FILE), None, [old.hooks, new.hooks])?;
    stage_json(&mut batch, root.join(ORIGINS_FILE), None, [old.origins, new.origins])?;
    stage_json(&mut batch, lock_path, None, [old.lock, new.lock])?;
    batch.commit()?;
    plan.apply = true;
    Ok(plan)
}

fn plan(root: &Path, call: &PackAddCall, records: &PackRecords) -> Result<PackPlan, Fault> {
    let PackAddCall { inspection, options, .. } = call;
    let backups = root.join(BACKUPS_FOLDER).join(file_stamp(Timestamp::now()));
    let mut plan = PackPlan {
        apply: false,
        workspace_root: root.to_owned(),
        source: inspection.source.clone(),
        pack: inspection.pack.clone(),
        items: Vec::new(),
        warnings: inspection.warnings.clone(),
        lock_path: root.join(LOCK_FILE),
        backup_root: None,
        marketplace_backup_path: None,
    };
    for item in &inspection.items {
        let relative = item.kind.destination(&item.name);
        let relative = relative.map_err(|why| Fault::new(FaultCode::BadRequest, why))?;
        let path = root.join(&relative);
        let is_listed_otherwise = item.kind == PackKind::Plugin
            && records.marketplace.lists_ours(&item.name) == Some(false);
        let (action, reason) = match reason_to_skip(call, item) {
            Some(reason) => (PackAction::Skip, Some(reason.to_owned())),
            None if is_listed_otherwise && !options.overwrite => {
                conflict(&format!("marketplace already has another plugin {}", item.name))
            }
            None => {
                require_inside(root, path.parent().expect("an item is in a folder"))?;
                if is_listed_otherwise {
                    plan.marketplace_backup_path = Some(backups.join(MARKETPLACE_FILE));
                }
                let has_hooks = item.kind == PackKind::Hook || item.plugin_has_hooks;
                if has_hooks && !plan.warnings.iter().any(|text| text == HOOKS_WARNING) {
                    plan.warnings.push(HOOKS_WARNING.to_owned());
                }
                choose_action(call, item, &path, records)?
            }
        };
        let backup_path = (action == PackAction::Overwrite).then(|| backups.join(&relative));
        if backup_path.is_some() || plan.marketplace_backup_path.is_some() {
            require_inside(root, &backups)?;
            plan.backup_root = Some(backups.clone());
        }
        plan.items.push(PlannedPackItem {
            item: item.clone(),
            destination_path: path,
            destination_relative_path: relative,
            action,
            reason,
            backup_path,
        });
    }
    Ok(plan)
}

fn reason_to_skip(call: &PackAddCall, item: &PackItem) -> Option<&'static str> {
    let is_among = |names: &[String]| names.iter().any(|name| item.is_named(name));
    if !call.options.include.is_empty() && !is_among(&call.options.include) {
        return Some("not included");
    }
    is_among(&call.options.exclude).then_some("excluded")
}

fn choose_action(
    call: &PackAddCall,
    item: &PackItem,
    path: &Path,
    records: &PackRecords,
) -> Result<(PackAction, Option<String>), Fault> {
    let difference = match none_if_missing(path, path.symlink_metadata())? {
        None => return Ok((PackAction::Add, None)),
        Some(metadata) if metadata.is_symlink() => "destination is a link".to_owned(),
        Some(metadata) if !metadata.is_dir() => "destination is a file".to_owned(),
        Some(_) => match ItemContents::read(path, ItemLinks::Ignored) {
            Ok(found) if found.hash == item.content_hash => {
                return Ok((PackAction::Unchanged, None));
            }
            Ok(found) if records.has_installed(call, item, &found.hash) => {
                return Ok((
                    PackAction::Overwrite,
                    Some("the pack has another version".to_owned()),
                ));
            }
            Ok(_) => "destination differs".to_owned(),
            Err(fault) => fault.message,
        },
    };
    Ok(if call.options.overwrite { (PackAction::Overwrite, None) } else { conflict(&difference) })
}

fn conflict(difference: &str) -> (PackAction, Option<String>) {
    (PackAction::Conflict, Some(format!("{difference}; rerun with --overwrite to replace it")))
}

/// Copies the item that was sent to `to`, with the modes that this account gives new files.
fn copy_item(incoming: Option<&Path>, planned: &PlannedPackItem, to: &Path) -> Result<(), Fault> {
    let changed = || {
        let message = format!("{} changed while it was being installed", planned.item.key());
        Fault::new(FaultCode::TransferFailed, message).hint("nothing was installed; try again")
    };
    let sent = incoming.map(|folder| folder.join(&planned.destination_relative_path));
    let sent = sent.filter(|folder| folder.is_dir()).ok_or_else(changed)?;
    let contents = ItemContents::read(&sent, ItemLinks::Ignored)?;
    if contents.hash != planned.item.content_hash {
        return Err(changed());
    }
    for name in &contents.files {
        let copied = File::open(sent.join(name)).and_then(|file| {
            let is_program = file.metadata()?.permissions().mode() & 0o100 != 0;
            write_new(&to.join(name), file, if is_program { 0o777 } else { 0o666 })
        });
        copied.map_err(|error| Fault::storage(&planned.destination_path.join(name), error))?;
    }
    Ok(())
}

/// A file whose value stays the same is not written.
fn stage_json(
    batch: &mut FileBatch,
    path: PathBuf,
    backup: Option<PathBuf>,
    versions: [impl Serialize; 2],
) -> Result<(), Fault> {
    let [old, new] = versions.map(|version| format!("{:#}\n", serde_json::json!(version)));
    if old == new {
        Ok(())
    } else {
        batch.stage_file(&path, backup, new.as_bytes(), 0o666).map(drop)
    }
}

impl PackRecords {
    fn read(root: &Path, call: &PackAddCall) -> Result<Self, Fault> {
        let chosen =
            call.inspection.items.iter().filter(|item| reason_to_skip(call, item).is_none());
        let has = |kind| chosen.clone().any(|item| item.kind == kind);
        let mut records = Self {
            lock: PackLock::read(root)?,
            origins: read_record(root, ORIGINS_FILE, read_user_json)?.unwrap_or_default(),
            hooks: HooksFile::default(),
            marketplace: PluginMarketplace::default(),
        };
        if has(PackKind::Hook) {
            records.hooks = read_record(root, HOOKS_FILE, HooksFile::read)?.unwrap_or_default();
        }
        if has(PackKind::Plugin) {
            records.marketplace =
                read_record(root, MARKETPLACE_FILE, read_user_json)?.unwrap_or_default();
        }
        Ok(records)
    }

    /// Whether the files with this hash are what the same pack installed earlier.
    fn has_installed(&self, call: &PackAddCall, item: &PackItem, hash: &str) -> bool {
        let Some(locked) = self.lock.items.iter().find(|locked| locked.key() == item.key()) else {
            return false;
        };
        let is_same_pack = match self.origins.get(&item.key()).and_then(|it| it.pack.as_ref()) {
            Some(pack) => *pack == call.inspection.pack.name,
            None => locked.source.input == call.inspection.source.input,
        };
        is_same_pack && locked.content_hash == hash
    }

    /// Records the item, whose files are in `folder`.
    fn add(
        &mut self,
        plan: &PackPlan,
        planned: &PlannedPackItem,
        folder: &Path,
    ) -> Result<(), Fault> {
        let item = &planned.item;
        let mut hooks = HookGroups::new();
        match item.kind {
            PackKind::Hook => hooks = HooksFile::read(&folder.join(item.kind.marker()))?.hooks,
            PackKind::Plugin => self.marketplace.add(&item.name),
            PackKind::Skill | PackKind::Automation => {}
        }
        self.hooks.add(&hooks);
        let origin = ItemOrigin { pack: Some(plan.pack.name.clone()), hooks };
        if let Some(earlier) = self.origins.insert(item.key(), origin) {
            let wanted: Vec<_> = self.origins.values().map(|origin| &origin.hooks).collect();
            self.hooks.remove(&earlier.hooks, &wanted);
        }

        let items = &mut self.lock.items;
        let earlier = items.extract_if(.., |locked| locked.key() == item.key()).last();
        let is_untouched = |locked: &LockedItem| {
            planned.action == PackAction::Unchanged && locked.content_hash == item.content_hash
        };
        let installed_at = earlier.filter(is_untouched).map(|locked| locked.installed_at);
        items.push(LockedItem {
            name: item.name.clone(),
            kind: item.kind,
            source: PackSource { root: None, ..plan.source.clone() },
            source_path: item.source_relative_path.clone(),
            destination_path: planned.destination_relative_path.clone(),
            content_hash: item.content_hash.clone(),
            installed_at: installed_at.unwrap_or_else(|| format_time(Timestamp::now())),
        });
        items.sort_by(|left, right| collate(&left.key(), &right.key()));
        Ok(())
    }
}
