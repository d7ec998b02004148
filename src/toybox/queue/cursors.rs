//! Collecting results, and pruning those that have been collected.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::files::Shelf;
use super::{Detail, Page, Queue, output_name};
use crate::protocol::Fault;
use crate::protocol::deferred::{
    AcknowledgeParams, Batch, CollectParams, Cursor, DEFAULT_CURSOR, Intent, PruneParams, Pruned,
    Run, check_cursor, file_name, stamp,
};
use crate::protocol::rpc::{Raw, raw};

/// A cursor's file. codex-toys keeps only the time of the last result, and so misses one that is
/// written late or under a clock that was set back. We list the results as well. codex-toys drops
/// the list when it moves the cursor, and then the time decides.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Stored {
    #[serde(flatten)]
    place: Cursor,
    collected: Option<BTreeSet<String>>,
}

impl Stored {
    fn has_passed(&self, intent: &Intent) -> bool {
        match &self.collected {
            Some(keys) => keys.contains(&intent.key()),
            None => self.place.last_updated_at.is_some() && rank_of(intent) <= self.rank(),
        }
    }

    fn rank(&self) -> (&str, String) {
        let Cursor { last_updated_at: time, last_intent_id: id, .. } = &self.place;
        rank(time.as_deref().unwrap_or_default(), id.as_deref().unwrap_or_default())
    }
}

impl Queue {
    pub(super) fn collect(&self, collect: &CollectParams) -> Result<Batch<Raw>, Fault> {
        let name = collect.cursor.as_deref().unwrap_or(DEFAULT_CURSOR);
        // The scan restores a cursor that was deleted along with the queue.
        let Batch { mut intents, unreadable, .. } = self.scan()?;
        let previous = self.cursor(name)?;
        let has_passed =
            |intent: &Intent| previous.as_ref().is_some_and(|it| it.has_passed(intent));
        intents.retain(|intent| intent.status.is_final() && (collect.all || !has_passed(intent)));
        intents.sort_by_cached_key(|intent| (intent.updated_at.clone(), rank_of(intent).1));
        let mut page = Page::new(collect.page_bytes);
        let mut ack = AcknowledgeParams { cursor: name.to_owned(), ..AcknowledgeParams::default() };
        for mut intent in intents {
            if collect.acknowledge && collect.known.contains(&intent.key()) {
                intent.target = serde_json::Value::Null;
                page.batch.intents.push(raw(self.run(intent, Detail::Attempts)));
                continue;
            } else if !page.has_room_for(&intent.id) {
                continue;
            } else if !collect.acknowledge {
                ack.keys.push(intent.key());
                ack.last_updated_at.clone_from(&intent.updated_at);
                ack.last_intent_id.clone_from(&intent.id);
            }
            page.push(self.run(intent, Detail::Outputs));
        }
        let mut batch = Batch { unreadable, ..page.batch };

        let now = stamp(Timestamp::now());
        let previous = previous.map(|stored| stored.place);
        let unmoved =
            Cursor { cursor: name.to_owned(), updated_at: now.clone(), ..Cursor::default() };
        let state = match ack.keys.is_empty() {
            true => previous.clone().unwrap_or(unmoved),
            false => self.acknowledge(ack)?,
        };
        let members = [
            Some(("mode", json!(self.mode))),
            Some(("cursor", json!(name))),
            Some(("collectedAt", json!(now))),
            previous.map(|place| ("previousCursor", json!(place))),
            Some(("cursorState", json!(state))),
        ];
        batch.rest.extend(members.into_iter().flatten().map(|(key, it)| (key.to_owned(), it)));
        Ok(batch)
    }

    pub(super) fn acknowledge(&self, ack: AcknowledgeParams) -> Result<Cursor, Fault> {
        self.restore_backups()?;
        let _lock = self.orders.lock()?;
        let mut stored = self.cursor(&ack.cursor)?.unwrap_or_default();
        let has_no_list = stored.collected.is_none();
        let mut keys = stored.collected.take().unwrap_or_default();
        if has_no_list && stored.place.last_updated_at.is_some() {
            let intents = self.read_intents()?.intents;
            let passed = intents.iter().filter(|it| it.status.is_final() && stored.has_passed(it));
            keys.extend(passed.map(Intent::key));
        }
        keys.extend(ack.keys);
        if rank(&ack.last_updated_at, &ack.last_intent_id) > stored.rank() {
            stored.place.last_updated_at = Some(ack.last_updated_at);
            stored.place.last_intent_id = Some(ack.last_intent_id);
        }
        stored.place.cursor = ack.cursor;
        stored.place.updated_at = stamp(Timestamp::now());
        stored.collected = Some(keys);
        self.save_cursor(&file_name(&stored.place.cursor), &stored)?;
        Ok(stored.place)
    }

    pub(super) fn prune(&self, prune: &PruneParams) -> Result<Pruned, Fault> {
        let age = SignedDuration::from_hours(24 * i64::from(prune.older_than_days.get()));
        let Batch { intents, unreadable, .. } = self.scan()?;
        let mut reply = Pruned {
            mode: self.mode,
            cutoff: stamp(Timestamp::now() - age),
            dry_run: prune.dry_run,
            inspected: intents.len(),
            unreadable,
            ..Pruned::default()
        };
        let mut cursors = Vec::new();
        if !prune.force {
            let names = prune.cursor.clone().map(|name| Ok(vec![name]));
            for name in names.unwrap_or_else(|| self.files.names(Shelf::Cursors))? {
                cursors.extend(self.cursor(&name)?);
            }
        }
        let mut gone = BTreeSet::new();
        for intent in intents {
            if !intent.status.is_final() || intent.updated_at >= reply.cutoff {
                continue;
            }
            if prune.force
                || (!cursors.is_empty() && cursors.iter().all(|it| it.has_passed(&intent)))
            {
                gone.insert(intent.key());
                reply.intents.push(self.remove(intent, prune.dry_run)?);
            } else {
                reply.spared.push(intent.id);
            }
        }
        reply.pruned = reply.intents.len();
        if !prune.dry_run {
            self.drop_stale_backups()?;
            self.forget(&gone)?;
        }
        Ok(reply)
    }

    /// The intent goes last, so that a prune which is cut short leaves nothing that the next misses.
    fn remove(&self, intent: Intent, is_dry: bool) -> Result<serde_json::Value, Fault> {
        let Run { intent, attempts, .. } = self.run(intent, Detail::Attempts);
        let outputs: Vec<_> = attempts.iter().filter_map(output_name).collect();
        if !is_dry {
            outputs.iter().try_for_each(|name| self.files.remove(Shelf::Outputs, name))?;
            for id in &intent.attempt_ids {
                self.files.remove(Shelf::Attempts, &file_name(id))?;
                let record = self.config.home.runners().get(id).ok();
                let is_ours = |record: &crate::turn::Record| {
                    record.marker().is_ok_and(|marker| marker.launch.cwd == self.config.launch.cwd)
                };
                let _ = record
                    .filter(|it| id.starts_with("deferred-") && is_ours(it))
                    .map(|it| it.prune());
            }
            self.drop_backup(&intent.id)?;
            self.files.remove(Shelf::Claims, &file_name(&intent.id))?;
            self.files.remove(Shelf::Intents, &file_name(&intent.id))?;
        }
        let paths: Vec<_> = outputs.iter().map(|it| self.files.path(Shelf::Outputs, it)).collect();
        Ok(json!({
            "id": intent.id,
            "status": intent.status,
            "updatedAt": intent.updated_at,
            "attemptIds": intent.attempt_ids,
            "outputPaths": paths,
        }))
    }

    fn forget(&self, gone: &BTreeSet<String>) -> Result<(), Fault> {
        if gone.is_empty() {
            return Ok(());
        }
        let _lock = self.orders.lock()?;
        for name in self.files.names(Shelf::Cursors)? {
            if let Ok(Some(Stored { place, collected: Some(keys) })) = self.cursor(&name) {
                let stored = Stored { place, collected: Some(&keys - gone) };
                self.save_cursor(&name, &stored)?;
            }
        }
        Ok(())
    }

    /// A backup that is behind only makes results come twice, so its failure is not one of ours.
    fn save_cursor(&self, name: &str, stored: &Stored) -> Result<(), Fault> {
        self.files.replace(Shelf::Cursors, name, stored)?;
        if let Err(fault) = self.back_up_cursor(name, &json!(stored)) {
            tracing::warn!(%fault, "cannot back up the cursor");
        }
        Ok(())
    }

    fn cursor(&self, name: &str) -> Result<Option<Stored>, Fault> {
        check_cursor(name)?;
        self.files
            .read(Shelf::Cursors, &file_name(name))
            .map_err(|fault| fault.hint("without that file, the cursor gives every result again"))
    }
}

fn rank_of(intent: &Intent) -> (&str, String) {
    rank(&intent.updated_at, &intent.id)
}

/// The order in which codex-toys collects. It compares ids by locale, which ignores case and puts
/// `_` before other marks.
fn rank<'a>(updated_at: &'a str, id: &str) -> (&'a str, String) {
    (updated_at, id.to_lowercase().replace('_', "!"))
}
