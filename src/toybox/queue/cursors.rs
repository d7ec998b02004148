//! Serves `deferred.collect`, `acknowledge` and `prune`. A cursor records which results a client
//! has received, and a prune removes only those.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{LocalQueue, ReplyPage, RunDetail, members, output_name};
use crate::protocol::Fault;
use crate::protocol::deferred::{
    AcknowledgeParams, CollectParams, CursorPosition, DEFAULT_CURSOR, DeferredRun, Intent,
    IntentBatch, PruneParams, PruneReply, SCHEDULE_KEY, check_cursor, file_stem, format_time,
};
use crate::protocol::rpc::{RawJson, raw};

/// Which results a prune looks at.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum PruneScope {
    All,
    RunsOfSchedules,
}

/// A cursor's file. codex-toys stores only the time of the last result, and so misses a result that
/// is written late or after the clock was set back. We also store the keys of the collected
/// results. codex-toys drops those keys when it moves the cursor, and then the time decides.
#[derive(Clone, Default, Serialize, Deserialize)]
struct StoredCursor {
    #[serde(flatten)]
    position: CursorPosition,
    collected: Option<BTreeSet<String>>,
}

impl StoredCursor {
    fn has_passed(&self, intent: &Intent) -> bool {
        match &self.collected {
            Some(keys) => keys.contains(&intent.key()),
            None => {
                self.position.last_updated_at.is_some() && sort_key_of(intent) <= self.sort_key()
            }
        }
    }

    fn sort_key(&self) -> (&str, String) {
        let CursorPosition { last_updated_at: time, last_intent_id: id, .. } = &self.position;
        sort_key(time.as_deref().unwrap_or_default(), id.as_deref().unwrap_or_default())
    }
}

impl LocalQueue {
    pub(super) fn collect(&self, collect: &CollectParams) -> Result<IntentBatch<RawJson>, Fault> {
        let name = collect.cursor.as_deref().unwrap_or(DEFAULT_CURSOR);
        // The scan restores a cursor that was deleted along with the queue.
        let IntentBatch { mut intents, unreadable, .. } = self.scan()?;
        let previous = self.cursor(name)?;
        let has_passed =
            |intent: &Intent| previous.as_ref().is_some_and(|cursor| cursor.has_passed(intent));
        intents.retain(|intent| intent.status.is_final() && (collect.all || !has_passed(intent)));
        intents.sort_by_cached_key(|intent| (intent.updated_at.clone(), sort_key_of(intent).1));
        let mut page = ReplyPage::new(collect.page_bytes);
        let mut ack = AcknowledgeParams { cursor: name.to_owned(), ..AcknowledgeParams::default() };
        for mut intent in intents {
            if collect.acknowledge && collect.known.contains(&intent.key()) {
                intent.target = serde_json::Value::Null;
                page.batch.intents.push(raw(self.run(intent, RunDetail::Attempts)));
                continue;
            } else if !page.has_room_for(&intent.id) {
                continue;
            } else if !collect.acknowledge {
                ack.keys.push(intent.key());
                ack.last_updated_at.clone_from(&intent.updated_at);
                ack.last_intent_id.clone_from(&intent.id);
            }
            page.push(self.run(intent, RunDetail::Outputs));
        }
        let mut batch = IntentBatch { unreadable, ..page.batch };

        let now = format_time(Timestamp::now());
        let previous = previous.map(|stored| stored.position);
        let cursor = name.to_owned();
        let unmoved = CursorPosition { cursor, updated_at: now.clone(), ..Default::default() };
        let state = match ack.keys.is_empty() {
            true => previous.clone().unwrap_or(unmoved),
            false => self.acknowledge(ack)?,
        };
        batch.rest = members([
            ("mode", json!(self.mode)),
            ("cursor", json!(name)),
            ("collectedAt", json!(now)),
            ("previousCursor", json!(previous)),
            ("cursorState", json!(state)),
        ]);
        Ok(batch)
    }

    pub(super) fn acknowledge(&self, ack: AcknowledgeParams) -> Result<CursorPosition, Fault> {
        self.restore_backups()?;
        let _lock = self.store.lock()?;
        let mut stored = self.cursor(&ack.cursor)?.unwrap_or_default();
        let has_no_list = stored.collected.is_none();
        let mut keys = stored.collected.take().unwrap_or_default();
        if has_no_list && stored.position.last_updated_at.is_some() {
            let mut passed = self.read_intents()?.intents;
            passed.retain(|intent| intent.status.is_final() && stored.has_passed(intent));
            keys.extend(passed.iter().map(Intent::key));
        }
        keys.extend(ack.keys);
        if sort_key(&ack.last_updated_at, &ack.last_intent_id) > stored.sort_key() {
            stored.position.last_updated_at = Some(ack.last_updated_at);
            stored.position.last_intent_id = Some(ack.last_intent_id);
        }
        stored.position.cursor = ack.cursor;
        stored.position.updated_at = format_time(Timestamp::now());
        stored.collected = Some(keys);
        self.save_cursor(&file_stem(&stored.position.cursor), &stored)?;
        Ok(stored.position)
    }

    /// Also returns the ids of the attempts that it has removed.
    pub(super) fn prune(
        &self,
        prune: &PruneParams,
        scope: PruneScope,
    ) -> Result<(PruneReply, Vec<String>), Fault> {
        let age = SignedDuration::from_hours(24 * i64::from(prune.older_than_days.get()));
        let IntentBatch { mut intents, unreadable, .. } = self.scan()?;
        intents.retain(|intent| scope == PruneScope::All || intent.source(SCHEDULE_KEY).is_some());
        let mut reply = PruneReply {
            mode: self.mode,
            cutoff: format_time(Timestamp::now() - age),
            dry_run: prune.dry_run,
            inspected: intents.len(),
            unreadable,
            ..PruneReply::default()
        };
        let mut cursors = Vec::new();
        if !prune.force {
            let names = prune.cursor.clone().map(|name| Ok(vec![name]));
            for name in names.unwrap_or_else(|| self.cursors.names())? {
                cursors.extend(self.cursor(&name)?);
            }
        }
        let mut gone = BTreeSet::new();
        let mut attempts = Vec::new();
        for intent in intents {
            if !intent.status.is_final() || intent.updated_at >= reply.cutoff {
                continue;
            }
            let is_collected = cursors.iter().all(|cursor| cursor.has_passed(&intent));
            if prune.force || (is_collected && !cursors.is_empty()) {
                gone.insert(intent.key());
                attempts.extend(intent.attempt_ids.iter().filter(|_| !prune.dry_run).cloned());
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
        Ok((reply, attempts))
    }

    /// Removes the intent's own file last, so that the next prune finishes an interrupted one.
    fn remove(&self, intent: Intent, is_dry: bool) -> Result<serde_json::Value, Fault> {
        let DeferredRun { intent, attempts, .. } = self.run(intent, RunDetail::Attempts);
        let outputs: Vec<_> = attempts.iter().filter_map(output_name).collect();
        if !is_dry {
            outputs.iter().try_for_each(|name| self.outputs.remove(name))?;
            intent.attempt_ids.iter().try_for_each(|id| self.attempts.remove(&file_stem(id)))?;
            self.drop_backup(&intent.id)?;
            self.claims.remove(&file_stem(&intent.id))?;
            self.intents.remove(&file_stem(&intent.id))?;
        }
        let paths: Vec<_> = outputs.iter().map(|name| self.outputs.path(name)).collect();
        Ok(json!({
            "id": intent.id,
            "status": intent.status,
            "updatedAt": intent.updated_at,
            "attemptIds": intent.attempt_ids,
            "outputPaths": paths,
        }))
    }

    /// Removes the keys of pruned results from every cursor.
    fn forget(&self, gone: &BTreeSet<String>) -> Result<(), Fault> {
        if gone.is_empty() {
            return Ok(());
        }
        let _lock = self.store.lock()?;
        for name in self.cursors.names()? {
            if let Ok(Some(StoredCursor { position, collected: Some(keys) })) = self.cursor(&name) {
                let stored = StoredCursor { position, collected: Some(&keys - gone) };
                self.save_cursor(&name, &stored)?;
            }
        }
        Ok(())
    }

    /// A failed backup is only logged, since a stale cursor at worst delivers results twice.
    fn save_cursor(&self, name: &str, stored: &StoredCursor) -> Result<(), Fault> {
        self.cursors.replace(name, stored)?;
        if let Err(fault) = self.cursor_backups().put(name, stored) {
            tracing::warn!(%fault, "cannot back up the cursor");
        }
        Ok(())
    }

    fn cursor(&self, name: &str) -> Result<Option<StoredCursor>, Fault> {
        check_cursor(name)?;
        let hint = "without that file, the cursor gives every result again";
        self.cursors.read(&file_stem(name)).map_err(|fault| fault.hint(hint))
    }
}

fn sort_key_of(intent: &Intent) -> (&str, String) {
    sort_key(&intent.updated_at, &intent.id)
}

/// codex-toys' collect order. Ids compare by locale: no case, and `_` before other punctuation.
fn sort_key<'a>(updated_at: &'a str, id: &str) -> (&'a str, String) {
    (updated_at, id.to_lowercase().replace('_', "!"))
}
