//! Removing old results, but none that a cursor has yet to collect.

use std::collections::HashSet;

use jiff::Timestamp;

use serde_json::json;

use super::collect::went_to_another;
use super::list::HORIZON;
use super::{Queue, install_hint, outcome};
use crate::journal::{Inbox, Journal};
use crate::protocol::deferred::{Cursor, Intent, PruneParams, Pruned, file_name};
use crate::protocol::{Code, Fault, Outcome, ToyboxMethod};
use crate::text::count;

impl Queue {
    /// The cursor of `inbox` does not matter.
    pub async fn prune(
        &self,
        pruning: &PruneParams,
        journal: &Journal,
        inbox: Inbox,
    ) -> Result<Outcome<Pruned>, Fault> {
        let reply: Pruned = match self.is_builtin() {
            true => self.call(ToyboxMethod::DeferredPrune, pruning).await?,
            false => self.prune_toys(pruning, journal, inbox).await?,
        };
        Ok(outcome(reply.unreadable.clone(), reply))
    }

    /// codex-toys prunes by whole days alone, so it is given enough days to stop short of the oldest
    /// result that must stay. It looks at 500 intents at a time, so it is asked until it is done.
    async fn prune_toys(
        &self,
        pruning: &PruneParams,
        journal: &Journal,
        inbox: Inbox,
    ) -> Result<Pruned, Fault> {
        let ask = |days: i64, dry_run: bool| {
            self.call::<Pruned>(
                ToyboxMethod::DeferredPrune,
                json!({"olderThanDays": days, "dryRun": dry_run}),
            )
        };
        let mut days = i64::from(pruning.older_than_days.get());
        let cutoff = ask(days, true).await?.cutoff;
        let census = self.census().await?;
        let is_old = |intent: &Intent| intent.status.is_final() && intent.updated_at < cutoff;
        let owed = match pruning.force {
            true => Vec::new(),
            false => self.uncollected(&census.intents, pruning, journal, inbox).await?,
        };
        let oldest = owed.iter().filter(|it| is_old(it)).map(|it| it.updated_at.as_str()).min();
        if let Some(oldest) = oldest {
            let second = |text: &str| text.parse().map_or(0, Timestamp::as_second);
            // The hour is for the time that passes while we prune.
            days += (second(&cutoff) - second(oldest) + 3600) / 86_400 + 1;
        }
        let nearer = ask(days, true).await?.cutoff;
        let (doomed, spared): (Vec<_>, Vec<_>) =
            census.intents.iter().filter(|it| is_old(it)).partition(|it| it.updated_at < nearer);

        let mut reply = Pruned {
            mode: self.mode,
            cutoff: cutoff.clone(),
            dry_run: pruning.dry_run,
            inspected: census.intents.len(),
            spared: spared.iter().map(|intent| intent.id.clone()).collect(),
            unreadable: census.unreadable.clone(),
            ..Pruned::default()
        };
        if pruning.dry_run {
            let brief = |intent: &&Intent| {
                let Intent { id, status, updated_at, attempt_ids, .. } = intent;
                json!({"id": id, "status": status, "updatedAt": updated_at, "attemptIds": attempt_ids})
            };
            reply.intents = doomed.iter().map(brief).collect();
        }
        while reply.intents.len() < doomed.len() {
            let round = ask(days, false).await?;
            if round.intents.is_empty() {
                break;
            }
            reply.intents.extend(round.intents);
        }
        reply.pruned = reply.intents.len();
        let left = doomed.len().saturating_sub(reply.pruned);
        if left > 0 && census.intents.len() - reply.pruned > HORIZON {
            let left = count(left, "old result");
            let message =
                format!("codex-toys sees only its {HORIZON} earliest intents, so {left} stayed");
            reply.unreadable.push(Fault::new(Code::TooLarge, message).hint(install_hint()));
        }
        Ok(reply)
    }

    async fn uncollected<'a>(
        &self,
        intents: &'a [Intent],
        pruning: &PruneParams,
        journal: &Journal,
        inbox: Inbox,
    ) -> Result<Vec<&'a Intent>, Fault> {
        let output = self.site.run(self.script(&["op_cursors"])).await?;
        let output = output.checked(Code::Storage, "cannot read the queue's cursors")?;
        let text = output.text();
        let mut fields = text.split('\0');
        let mut owed = HashSet::new();
        let mut has_cursor = false;
        while let Some((name, text)) = fields.next().zip(fields.next()) {
            if pruning.cursor.as_ref().is_some_and(|only| file_name(only) != name) {
                continue;
            }
            let cursor: Cursor = serde_json::from_str(text.trim_start_matches('\u{feff}'))
                .map_err(|why| {
                    self.damaged("collect-cursors", name, &format!("the file is damaged: {why}"))
                })?;
            let history = journal
                .earlier_collects(&Inbox { cursor: name.to_owned(), ..inbox.clone() })
                .await?;
            let position = cursor.last_updated_at.as_deref();
            let is_collected = |rank: usize| match history.known.get(&intents[rank].key()) {
                Some(is_delivered) => *is_delivered,
                None => went_to_another(&history, position, rank, &intents[rank]),
            };
            owed.extend((0..intents.len()).filter(|rank| !is_collected(*rank)));
            has_cursor = true;
        }
        let ranked = intents.iter().enumerate();
        Ok(ranked
            .filter(|(rank, _)| !has_cursor || owed.contains(rank))
            .map(|(_, it)| it)
            .collect())
    }
}
