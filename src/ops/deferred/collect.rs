//! Bringing a queue's new results into the journal.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use super::list::{Census, HORIZON};
use super::{Queue, explained};
use crate::journal::{Haul, History, Inbox, Journal};
use crate::protocol::deferred::{Batch, Intent, Run};
use crate::protocol::{Code, Fault};

/// What a collect has brought.
pub struct Taken {
    /// The results that are new to the journal, each with its row there.
    pub runs: Vec<(i64, Run)>,
    /// The other members of the toybox's reply.
    pub rest: Map<String, Value>,
    pub unreadable: Vec<Fault>,
    pub receipt: Option<Receipt>,
}

/// Moves the built-in toybox's cursor. Until then it keeps the session, and with it the cursor.
pub struct Receipt {
    queue: Queue,
    inbox: Inbox,
    keys: Vec<String>,
    last: Intent,
    /// The next collect too may ask for all results, so the journal must go on knowing these.
    keeps_keys: bool,
}

impl Receipt {
    pub async fn send(self, journal: &Journal) -> Result<(), Fault> {
        let params = json!({
            "cursor": self.inbox.cursor,
            "keys": self.keys,
            "lastUpdatedAt": self.last.updated_at,
            "lastIntentId": self.last.id,
        });
        self.queue.call::<Value>("acknowledge", params).await?;
        if self.keeps_keys {
            return Ok(());
        }
        journal.forget_collected(&self.inbox, &self.keys).await
    }
}

impl Queue {
    pub async fn collect(&self, journal: &Journal, inbox: Inbox) -> Result<Taken, Fault> {
        let history = journal.earlier_collects(&inbox).await?;
        let (mut batch, mut haul) = if self.is_builtin() {
            // codex-toys may have had the queue before, and moved the cursor past a lost reply.
            let params =
                json!({"cursor": inbox.cursor, "acknowledge": true, "all": history.is_broken});
            let mut batch: Batch<Run> = self.call("collect", params).await?;
            let rest = self.read_many(std::mem::take(&mut batch.more), true).await?;
            batch
                .intents
                .extend(rest.intents.into_iter().filter(|run| run.intent.status.is_final()));
            batch.unreadable.extend(rest.unreadable);
            let is_partial = history.is_broken && batch.rest.contains_key("busy");
            (batch, Haul { position: history.position.clone(), is_partial, ..Haul::default() })
        } else {
            let census = self.census().await?;
            journal.open_collect(&inbox).await?;
            self.collect_from_toys(&inbox.cursor, census, &history).await?
        };
        haul.runs = batch.intents.into_iter().map(explained).collect();
        batch.unreadable.extend(haul.runs.iter().flat_map(|run| self.damage(run)));
        let mut receipt = None;
        if let Some(last) = haul.runs.last().filter(|_| self.is_builtin()) {
            let keys: Vec<_> = haul.runs.iter().map(|run| run.intent.key()).collect();
            haul.inherited = history.undelivered(&keys);
            receipt = Some(Receipt {
                queue: self.clone(),
                inbox: inbox.clone(),
                keys,
                last: last.intent.clone(),
                keeps_keys: history.is_broken,
            });
        }
        let runs = journal.close_collect(&inbox, haul).await?;
        Ok(Taken { runs, rest: batch.rest, unreadable: batch.unreadable, receipt })
    }

    /// Its reply, and every other result that neither we nor anybody else has had.
    async fn collect_from_toys(
        &self,
        cursor: &str,
        census: Census,
        history: &History,
    ) -> Result<(Batch<Run>, Haul), Fault> {
        let mut batch: Batch<Run> =
            self.call("collect", json!({"cursor": cursor})).await.map_err(|fault| {
                match fault.code {
                    Code::CallFailed => fault.hint(format!(
                        "the cursor is .codex/{}/collect-cursors/{cursor}.json in the workspace",
                        self.folder()
                    )),
                    _ => fault.hint(
                        "nothing is lost: the next collect from here finds what this one missed",
                    ),
                }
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
                haul.passed.push(key);
            } else {
                missing.push(intent.id.clone());
            }
        }
        haul.inherited = history.undelivered(&present);
        let found = self.read_many(missing, true).await?;
        batch.intents.extend(found.intents.into_iter().filter(|run| run.intent.status.is_final()));
        batch.intents.sort_by(|a, b| a.intent.updated_at.cmp(&b.intent.updated_at));
        batch.unreadable = [census.unreadable, found.unreadable].concat();
        haul.is_partial = history.is_broken && !batch.unreadable.is_empty();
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
