//! Bringing a queue's new results into the journal.

use std::collections::{HashSet, VecDeque};
use std::mem::{replace, take};
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use serde_json::{Map, Value, json};

use super::list::{Census, HORIZON};
use super::{Queue, explained};
use crate::journal::{Haul, History, Inbox, Journal};
use crate::protocol::deferred::{AcknowledgeParams, Batch, CollectParams, Intent, Run};
use crate::protocol::{Code, Fault, ToyboxMethod};

/// What a collect has brought so far.
#[derive(Default)]
pub struct Taken {
    /// The results that are new to the journal, each with its row there.
    pub runs: Vec<(i64, Run)>,
    /// The other members of the toybox's reply.
    pub rest: Map<String, Value>,
    pub unreadable: Vec<Fault>,
    /// How many results the host has named that have not come.
    pub remaining: usize,
    pub receipt: Option<Receipt>,
}

/// Moves the built-in toybox's cursor. Until then it keeps the session, and with it the cursor.
pub struct Receipt {
    queue: Queue,
    inbox: Inbox,
    params: AcknowledgeParams,
    /// The next collect too may ask for all results, so the journal must go on knowing these.
    keeps_keys: bool,
}

impl Receipt {
    pub async fn send(self, journal: &Journal) -> Result<(), Fault> {
        self.queue.call::<Value>(ToyboxMethod::DeferredAcknowledge, &self.params).await?;
        if self.keeps_keys {
            return Ok(());
        }
        journal.forget_collected(&self.inbox, &self.params.keys).await
    }
}

/// How much is asked for in one call. It starts small, so that even a slow link brings some
/// results within the time limit, and grows while the replies come quickly.
struct PageSize {
    scale: usize,
}

impl PageSize {
    const SMALLEST_BYTES: usize = 64 << 10;
    const LARGEST_SCALE: usize = 256;
    const QUICK_REPLY: Duration = Duration::from_secs(1);

    fn bytes(&self) -> usize {
        self.scale * Self::SMALLEST_BYTES
    }

    /// codex-toys cannot cut a reply short, so there the number of results is all that limits a page.
    fn ids(&self, is_builtin: bool) -> usize {
        if is_builtin { self.scale * 64 } else { self.scale }
    }

    fn adapt(&mut self, reply_took: Duration) {
        let scale = if reply_took < Self::QUICK_REPLY { self.scale * 2 } else { self.scale / 2 };
        self.scale = scale.clamp(1, Self::LARGEST_SCALE);
    }
}

impl Queue {
    /// Brings the new results in pages. Each is journaled and added to `taken` as it arrives, so
    /// what has come is kept if this fails or is dropped.
    pub async fn collect(
        &self,
        journal: &Journal,
        inbox: Inbox,
        taken: &mut Taken,
    ) -> Result<(), Fault> {
        let history = journal.earlier_collects(&inbox).await?;
        let mut size = PageSize { scale: 1 };
        let (mut page, mut haul) = if self.is_builtin() {
            self.collect_from_builtin(&inbox.cursor, &size, &history).await?
        } else {
            let census = self.census().await?;
            journal.open_collect(&inbox).await?;
            self.collect_from_toys(&inbox.cursor, census, &history).await?
        };
        taken.rest = take(&mut page.rest);
        let mut remaining = VecDeque::from(take(&mut page.more));
        let is_busy = taken.rest.contains_key("busy");
        let mut keys = Vec::new();
        let mut last: Option<Intent> = None;
        loop {
            page.intents.retain(|run| run.intent.status.is_final());
            for run in &mut page.intents {
                self.judge(run, Vec::new()).await?;
            }
            haul.runs = page.intents.into_iter().map(explained).collect();
            taken.unreadable.append(&mut page.unreadable);
            let may_lack_some = is_busy || (!self.is_builtin() && !taken.unreadable.is_empty());
            taken.unreadable.extend(haul.runs.iter().flat_map(|run| self.damage(run)));
            if self.is_builtin() {
                let page_keys: Vec<_> = haul.runs.iter().map(|run| run.intent.key()).collect();
                haul.inherited = history.undelivered(&page_keys);
                keys.extend(page_keys);
                let intents = haul.runs.iter().map(|run| &run.intent).chain(&last);
                last = intents.rev().max_by_key(|it| (&it.updated_at, &it.id)).cloned();
            }
            // The cursor of codex-toys has passed the remaining results, so they count as lost until they come.
            let is_cursor_ahead = history.is_broken || !self.is_builtin();
            haul.is_partial =
                (history.is_broken && may_lack_some) || (is_cursor_ahead && !remaining.is_empty());
            let next = Haul { position: haul.position.clone(), ..Haul::default() };
            taken.runs.extend(journal.close_collect(&inbox, replace(&mut haul, next)).await?);
            taken.remaining = remaining.len();
            if remaining.is_empty() {
                break;
            }
            page = self.next_page(&mut remaining, &mut size).await?;
        }
        let keeps_keys = history.is_broken;
        taken.receipt = last.map(|last| {
            let params = AcknowledgeParams {
                cursor: inbox.cursor.clone(),
                keys,
                last_updated_at: last.updated_at,
                last_intent_id: last.id,
            };
            Receipt { queue: self.clone(), inbox, params, keeps_keys }
        });
        Ok(())
    }

    /// Reads some of the `remaining` results, and takes their ids out of that list.
    async fn next_page(
        &self,
        remaining: &mut VecDeque<String>,
        size: &mut PageSize,
    ) -> Result<Batch<Run>, Fault> {
        let count = size.ids(self.is_builtin()).min(remaining.len());
        let ids: Vec<_> = remaining.drain(..count).collect();
        let asked_at = Instant::now();
        let mut page = match self.is_builtin() {
            true => self.read_page(&ids, true, NonZeroUsize::new(size.bytes())).await?,
            false => self.read_many(ids, true).await?,
        };
        size.adapt(asked_at.elapsed());
        page.more.drain(..).rev().for_each(|id| remaining.push_front(id));
        Ok(page)
    }

    /// The first page. The cursor stays until the receipt is sent.
    async fn collect_from_builtin(
        &self,
        cursor: &str,
        size: &PageSize,
        history: &History,
    ) -> Result<(Batch<Run>, Haul), Fault> {
        let params = CollectParams {
            cursor: Some(cursor.to_owned()),
            acknowledge: true,
            // codex-toys may have had the queue before, and moved the cursor past a lost reply.
            all: history.is_broken,
            known: history.known.keys().cloned().collect(),
            page_bytes: NonZeroUsize::new(size.bytes()),
        };
        let haul = Haul { position: history.position.clone(), ..Haul::default() };
        Ok((self.call(ToyboxMethod::DeferredCollect, params).await?, haul))
    }

    /// Its reply, with the ids of all other results that neither we nor anybody else has had.
    async fn collect_from_toys(
        &self,
        cursor: &str,
        census: Census,
        history: &History,
    ) -> Result<(Batch<Run>, Haul), Fault> {
        let mut batch: Batch<Run> = self
            .call(ToyboxMethod::DeferredCollect, json!({"cursor": cursor}))
            .await
            .map_err(|fault| match fault.code {
                Code::CallFailed => fault.hint(format!(
                    "the cursor is .codex/{}/collect-cursors/{cursor}.json in the workspace",
                    self.folder()
                )),
                _ => fault
                    .hint("nothing is lost: the next collect from here finds what this one missed"),
            })?;
        let time_of = |key| Some(batch.rest.get(key)?["lastUpdatedAt"].as_str()?.to_owned());
        let previous = time_of("previousCursor");
        let mut haul = Haul { position: time_of("cursorState"), ..Haul::default() };

        let given: HashSet<_> = batch.intents.iter().map(|run| run.intent.key()).collect();
        let mut present = given.clone();
        let mut missing = Vec::new();
        for (rank, intent) in census.intents.iter().enumerate() {
            let key = intent.key();
            present.insert(key.clone());
            if !intent.status.is_final() || given.contains(&key) || history.known.contains_key(&key)
            {
                continue;
            } else if went_to_another(history, previous.as_deref(), rank, intent) {
                tracing::debug!(id = intent.id, "another client has collected this result");
                haul.passed.push(key);
            } else {
                missing.push(intent.id.clone());
            }
        }
        haul.inherited = history.undelivered(&present);
        batch.more = missing;
        batch.unreadable = census.unreadable;
        if batch.unreadable.is_empty() {
            haul.gone =
                history.known.keys().filter(|key| !present.contains(*key)).cloned().collect();
        }
        Ok((batch, haul))
    }
}

/// Whether another client has collected this result of codex-toys, which is at `rank` in its list
/// and which we have not had: the cursor, now at `position`, went over it while we were away, and
/// it is one that codex-toys can see. In doubt it has not, since twice is better than never.
pub(super) fn went_to_another(
    history: &History,
    position: Option<&str>,
    rank: usize,
    intent: &Intent,
) -> bool {
    let time = Some(intent.updated_at.as_str());
    !history.is_broken && rank < HORIZON && history.position.as_deref() < time && time <= position
}
