//! Fetches one queue's new results, page by page, and stores them in the journal.
//!
//! The built-in toybox moves its cursor only when the results are acknowledged. codex-toys moves it
//! before it replies, so the journal's history is used to find results whose reply was lost.

use std::collections::{HashSet, VecDeque};
use std::mem::{replace, take};
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use serde_json::{Map, Value, json};

use super::list::{QueueListing, TOYS_SCAN_LIMIT};
use super::{QueueClient, with_hint};
use crate::journal::{CollectBatch, CollectHistory, Journal, QueueCursor};
use crate::protocol::deferred::{
    AcknowledgeParams, CollectParams, DeferredRun, Intent, IntentBatch, PackedRun,
};
use crate::protocol::{Fault, FaultCode, ToyboxMethod};

/// The journal gets a copy of about this many results of a collect, if the host keeps the others until they
/// are delivered and they are all delivered at once. Storing and erasing a copy is half the cost of a result.
const COPIED_RESULTS: usize = 500;

#[derive(Default)]
pub struct CollectProgress {
    /// Whether the caller may deliver only some of the results, and take the others from the journal later.
    pub is_paged: bool,
    /// The results that are new to the journal, each with its row there.
    pub runs: Vec<(i64, PackedRun)>,
    /// The other members of the toybox's reply.
    pub rest: Map<String, Value>,
    pub unreadable: Vec<Fault>,
    /// How many results the host has listed but not yet sent.
    pub remaining: usize,
    pub acknowledgement: Option<CursorAcknowledgement>,
}

/// The call that moves the built-in toybox's cursor. It keeps the session open, and so the cursor
/// locked, until it is sent.
pub struct CursorAcknowledgement {
    queue: QueueClient,
    queue_cursor: QueueCursor,
    params: AcknowledgeParams,
    /// Whether the journal must keep these keys, because the next collect may ask for all results.
    keeps_keys: bool,
}

impl CursorAcknowledgement {
    pub async fn send(&self) -> Result<(), Fault> {
        self.queue.call::<Value>(ToyboxMethod::DeferredAcknowledge, &self.params).await.map(drop)
    }

    /// Call it once the acknowledgement is sent, and the journal has the results as delivered.
    pub async fn forget_keys(&self, journal: &Journal) -> Result<(), Fault> {
        if self.keeps_keys {
            return Ok(());
        }
        journal.forget_collected(&self.queue_cursor, &self.params.keys).await
    }
}

/// How much one call asks for. It starts small, so that even a slow link brings some results within
/// the time limit, and grows while the replies arrive quickly.
struct PageSize {
    scale: usize,
}

impl PageSize {
    const SMALLEST: Self = Self { scale: 1 };
    const SMALLEST_BYTES: usize = 64 << 10;
    /// A page takes about ten times its size while it is parsed.
    const LARGEST_SCALE: usize = 16;
    const QUICK_REPLY: Duration = Duration::from_secs(1);

    fn bytes(&self) -> Option<NonZeroUsize> {
        NonZeroUsize::new(self.scale * Self::SMALLEST_BYTES)
    }

    /// codex-toys has no limit in bytes, so only the number of results limits its pages.
    fn ids(&self, is_builtin: bool) -> usize {
        if is_builtin { self.scale * 64 } else { self.scale }
    }

    fn adapt(&mut self, reply_took: Duration) {
        let scale = if reply_took < Self::QUICK_REPLY { self.scale * 2 } else { self.scale / 2 };
        self.scale = scale.clamp(1, Self::LARGEST_SCALE);
    }
}

/// The first call of a collect from the built-in toybox, if the last one left nothing unfinished.
pub fn first_collect(cursor: &str) -> CollectParams {
    let page_bytes = PageSize::SMALLEST.bytes();
    let cursor = Some(cursor.to_owned());
    CollectParams { cursor, acknowledge: true, page_bytes, ..CollectParams::default() }
}

impl QueueClient {
    /// Fetches the new results in pages. Each page is journaled and added to `progress` as it
    /// arrives, so it is kept even if this future later fails or is dropped. `first_page` is the reply
    /// to [`first_collect`], if that has been sent.
    pub async fn collect(
        &self,
        journal: &Journal,
        queue_cursor: QueueCursor,
        first_page: Option<IntentBatch<DeferredRun>>,
        progress: &mut CollectProgress,
    ) -> Result<(), Fault> {
        let history = journal.earlier_collects(&queue_cursor).await?;
        let mut size = PageSize::SMALLEST;
        let (mut page, mut collected) = if self.is_builtin() {
            let usual = first_collect(&queue_cursor.cursor);
            let params = CollectParams {
                // codex-toys may have had the queue before, and moved the cursor past a lost reply.
                all: history.has_lost_reply,
                known: history.known.keys().cloned().collect(),
                ..usual.clone()
            };
            let page = match first_page.filter(|_| params == usual) {
                Some(page) => page,
                None => self.call(ToyboxMethod::DeferredCollect, params).await?,
            };
            (page, CollectBatch { position: history.position.clone(), ..CollectBatch::default() })
        } else {
            let listing = self.list_toys_queue().await?;
            journal.open_collect(&queue_cursor).await?;
            self.collect_from_toys(&queue_cursor.cursor, listing, &history).await?
        };
        progress.rest = take(&mut page.rest);
        let mut remaining = VecDeque::from(take(&mut page.more));
        let is_busy = progress.rest.contains_key("busy");
        let mut keys = Vec::new();
        let mut last: Option<Intent> = None;
        loop {
            page.intents.retain(|run| run.intent.status.is_final());
            if !history.uncopied.is_empty() {
                page.intents.retain(|run| !history.uncopied.contains(&run.intent.key()));
            }
            for run in &mut page.intents {
                self.judge(run, Vec::new()).await?;
            }
            collected.runs = page.intents.into_iter().map(with_hint).collect();
            progress.unreadable.append(&mut page.unreadable);
            let may_lack_some = is_busy || (!self.is_builtin() && !progress.unreadable.is_empty());
            let unreadable = collected.runs.iter().flat_map(|run| self.unreadable_files(run));
            progress.unreadable.extend(unreadable);
            if self.is_builtin() {
                let page_keys: Vec<_> = collected.runs.iter().map(|run| run.intent.key()).collect();
                collected.inherited = history.undelivered(&page_keys);
                keys.extend(page_keys);
                let intents = collected.runs.iter().map(|run| &run.intent).chain(&last);
                last = intents.rev().max_by_key(|intent| (&intent.updated_at, &intent.id)).cloned();
            }
            // codex-toys' cursor is past the remaining results, so they are lost until they arrive.
            collected.is_cursor_ahead = history.has_lost_reply || !self.is_builtin();
            collected.is_partial = (history.has_lost_reply && may_lack_some)
                || (collected.is_cursor_ahead && !remaining.is_empty());
            collected.omits_copies = !collected.is_cursor_ahead
                && !progress.is_paged
                && progress.runs.len() >= COPIED_RESULTS;
            let next =
                CollectBatch { position: collected.position.clone(), ..CollectBatch::default() };
            let left = remaining.len();
            let batch = replace(&mut collected, next);
            let store = async {
                progress.runs.extend(journal.close_collect(&queue_cursor, batch).await?);
                progress.remaining = left;
                Ok::<_, Fault>(())
            };
            if left == 0 {
                store.await?;
                break;
            }
            // The host reads the next page while this one is stored.
            let (next_page, stored) =
                tokio::join!(biased; self.next_page(&mut remaining, &mut size), store);
            page = stored.and(next_page)?;
        }
        let keeps_keys = history.has_lost_reply;
        progress.acknowledgement = last.map(|last| {
            let params = AcknowledgeParams {
                cursor: queue_cursor.cursor.clone(),
                keys,
                last_updated_at: last.updated_at,
                last_intent_id: last.id,
            };
            CursorAcknowledgement { queue: self.clone(), queue_cursor, params, keeps_keys }
        });
        Ok(())
    }

    /// Reads some of the `remaining` results, and takes their ids out of that list.
    async fn next_page(
        &self,
        remaining: &mut VecDeque<String>,
        size: &mut PageSize,
    ) -> Result<IntentBatch<DeferredRun>, Fault> {
        let count = size.ids(self.is_builtin()).min(remaining.len());
        let ids: Vec<_> = remaining.drain(..count).collect();
        let asked_at = Instant::now();
        let mut page = match self.is_builtin() {
            true => self.read_page(&ids, true, size.bytes()).await?,
            false => self.read_many(ids, true).await?,
        };
        size.adapt(asked_at.elapsed());
        page.more.drain(..).rev().for_each(|id| remaining.push_front(id));
        Ok(page)
    }

    /// Calls codex-toys' `collect`. The reply's `more` gets the ids of finished intents that the
    /// reply lacks and that no client has collected.
    async fn collect_from_toys(
        &self,
        cursor: &str,
        listing: QueueListing,
        history: &CollectHistory,
    ) -> Result<(IntentBatch<DeferredRun>, CollectBatch), Fault> {
        let reply = self.call(ToyboxMethod::DeferredCollect, json!({"cursor": cursor})).await;
        let mut batch: IntentBatch<DeferredRun> = reply.map_err(|fault| match fault.code {
            FaultCode::CallFailed => fault.hint(format!(
                "the cursor is .codex/{}/collect-cursors/{cursor}.json in the workspace",
                self.folder()
            )),
            _ => {
                fault.hint("nothing is lost: the next collect from here finds what this one missed")
            }
        })?;
        let time_of = |key| Some(batch.rest.get(key)?["lastUpdatedAt"].as_str()?.to_owned());
        let previous = time_of("previousCursor");
        let mut collected =
            CollectBatch { position: time_of("cursorState"), ..CollectBatch::default() };

        let given: HashSet<_> = batch.intents.iter().map(|run| run.intent.key()).collect();
        let mut present = given.clone();
        batch.more.clear();
        for (index, intent) in listing.intents.iter().enumerate() {
            let key = intent.key();
            present.insert(key.clone());
            let is_known = given.contains(&key) || history.known.contains_key(&key);
            if is_known || !intent.status.is_final() {
                continue;
            } else if was_collected_by_another(history, previous.as_deref(), index, intent) {
                tracing::debug!(id = intent.id, "another client has collected this result");
                collected.passed.push(key);
            } else {
                batch.more.push(intent.id.clone());
            }
        }
        collected.inherited = history.undelivered(&present);
        batch.unreadable = listing.unreadable;
        if batch.unreadable.is_empty() {
            collected.gone =
                history.known.keys().filter(|key| !present.contains(*key)).cloned().collect();
        }
        Ok((batch, collected))
    }
}

/// Whether another client has collected this result of codex-toys: the cursor, now at `position`,
/// passed it since our last collect, and codex-toys can see as far as its `index`. In doubt the
/// answer is no, since a duplicate is better than a loss.
pub(super) fn was_collected_by_another(
    history: &CollectHistory,
    position: Option<&str>,
    index: usize,
    intent: &Intent,
) -> bool {
    let time = Some(intent.updated_at.as_str());
    !history.has_lost_reply
        && index < TOYS_SCAN_LIMIT
        && history.position.as_deref() < time
        && time <= position
}
