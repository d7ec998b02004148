//! Removes one queue's old results, except those that a cursor has yet to collect.

use std::collections::HashSet;

use jiff::Timestamp;
use serde_json::json;

use super::collect::was_collected_by_another;
use super::list::TOYS_SCAN_LIMIT;
use super::{QueueClient, install_hint};
use crate::journal::{Journal, QueueCursor};
use crate::protocol::deferred::{CursorPosition, Intent, PruneParams, PruneReply, file_stem};
use crate::protocol::{Fault, FaultCode, ToyboxMethod};
use crate::text::pluralize;

impl QueueClient {
    /// `queue_cursor` identifies the queue in the journal; the name of its cursor is ignored.
    ///
    /// codex-toys prunes only by whole days, so it is given enough days to spare the oldest result
    /// that must stay. It looks at 500 intents at a time, so it is called until it has finished.
    pub async fn prune(
        &self,
        params: &PruneParams,
        journal: &Journal,
        queue_cursor: QueueCursor,
    ) -> Result<PruneReply, Fault> {
        if self.is_builtin() {
            return self.call(ToyboxMethod::DeferredPrune, params).await;
        }
        let ask = |days: i64, dry_run: bool| {
            let params = json!({"olderThanDays": days, "dryRun": dry_run});
            self.call::<PruneReply>(ToyboxMethod::DeferredPrune, params)
        };
        let mut days = i64::from(params.older_than_days.get());
        let cutoff = ask(days, true).await?.cutoff;
        let listing = self.list_toys_queue().await?;
        let is_old = |intent: &&Intent| intent.status.is_final() && intent.updated_at < cutoff;
        let uncollected = match params.force {
            true => Vec::new(),
            false => self.uncollected(&listing.intents, params, journal, queue_cursor).await?,
        };
        let oldest = uncollected.into_iter().filter(is_old).map(|intent| &intent.updated_at).min();
        if let Some(oldest) = oldest {
            let second = |text: &str| text.parse().map_or(0, Timestamp::as_second);
            // The extra hour allows for the time that passes during the prune.
            days += (second(&cutoff) - second(oldest) + 3600) / 86_400 + 1;
        }
        let safe_cutoff = ask(days, true).await?.cutoff;
        let old = listing.intents.iter().filter(is_old);
        let (removable, spared): (Vec<_>, Vec<_>) =
            old.partition(|intent| intent.updated_at < safe_cutoff);

        let mut reply = PruneReply {
            mode: self.mode,
            cutoff: cutoff.clone(),
            dry_run: params.dry_run,
            inspected: listing.intents.len(),
            spared: spared.iter().map(|intent| intent.id.clone()).collect(),
            unreadable: listing.unreadable.clone(),
            ..PruneReply::default()
        };
        if params.dry_run {
            let brief = |intent: &&Intent| {
                let Intent { id, status, updated_at, attempt_ids, .. } = intent;
                json!({"id": id, "status": status, "updatedAt": updated_at, "attemptIds": attempt_ids})
            };
            reply.intents = removable.iter().map(brief).collect();
        }
        while reply.intents.len() < removable.len() {
            let reply_part = ask(days, false).await?;
            if reply_part.intents.is_empty() {
                break;
            }
            reply.intents.extend(reply_part.intents);
        }
        reply.pruned = reply.intents.len();
        let left = removable.len().saturating_sub(reply.pruned);
        if left > 0 && listing.intents.len() - reply.pruned > TOYS_SCAN_LIMIT {
            let left = pluralize(left, "old result");
            let message = format!(
                "codex-toys sees only its {TOYS_SCAN_LIMIT} earliest intents, so {left} stayed"
            );
            reply.unreadable.push(Fault::new(FaultCode::TooLarge, message).hint(install_hint()));
        }
        Ok(reply)
    }

    /// The intents that some cursor has not collected, or all of them if there is no cursor.
    async fn uncollected<'a>(
        &self,
        intents: &'a [Intent],
        params: &PruneParams,
        journal: &Journal,
        queue_cursor: QueueCursor,
    ) -> Result<Vec<&'a Intent>, Fault> {
        let script = self.script(&["op_cursors"]);
        let text = self.run_checked(script, "cannot read the queue's cursors").await?;
        let mut fields = text.split('\0');
        let mut indexes = HashSet::new();
        let mut has_cursor = false;
        while let Some((name, text)) = fields.next().zip(fields.next()) {
            if params.cursor.as_ref().is_some_and(|only| file_stem(only) != name) {
                continue;
            }
            let damaged = |why| {
                self.damaged_file("collect-cursors", name, &format!("the file is damaged: {why}"))
            };
            let cursor: CursorPosition =
                serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(damaged)?;
            let journal_cursor = QueueCursor { cursor: name.to_owned(), ..queue_cursor.clone() };
            let history = journal.earlier_collects(&journal_cursor).await?;
            let position = cursor.last_updated_at.as_deref();
            let is_collected = |index: usize| match history.known.get(&intents[index].key()) {
                Some(is_delivered) => *is_delivered,
                None => was_collected_by_another(&history, position, index, &intents[index]),
            };
            indexes.extend((0..intents.len()).filter(|index| !is_collected(*index)));
            has_cursor = true;
        }
        let uncollected = (0..intents.len()).filter(|index| !has_cursor || indexes.contains(index));
        Ok(uncollected.map(|index| &intents[index]).collect())
    }
}
