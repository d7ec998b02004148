//! A record as the turn itself has it.

use std::fs::File;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::{CANCEL, Durability, EVENTS, Ending, RESERVE, Record, STANDING, answer_file, log};
use crate::protocol::{Answer, Fault, Outcome, Status, TurnEvent, TurnResult, rpc};

/// Dropping it without [`Holder::finish`] leaves a turn that reads as lost.
pub struct Holder {
    record: Record,
    log: Option<log::Writer>,
    since: Option<Instant>,
    // Dropped in this order, so that whoever hears the last news finds the lock free.
    _lock: File,
    news: watch::Sender<()>,
}

impl Holder {
    /// `lock` is what [`Record::create`] gave.
    pub fn new(record: Record, lock: File) -> Self {
        let (news, listener) = watch::channel(());
        // Events are for show: a turn goes on without them.
        let log = log::Writer::create(&record.folder.join(EVENTS)).ok();
        let record = Record { news: Some(listener), ..record };
        Self { record, log, since: None, _lock: lock, news }
    }

    pub fn record(&self) -> &Record {
        &self.record
    }

    pub fn event(&mut self, event: &TurnEvent) {
        if let Some(log) = &mut self.log {
            log.append(event);
        }
        self.news.send_replace(());
    }

    /// Says where the turn stands. Those who poll learn of it with the next event.
    pub fn stand(&mut self, status: Status, result: &TurnResult) -> Result<(), Fault> {
        self.since.get_or_insert_with(Instant::now);
        let standing = Outcome::from(status).with_result(result);
        self.record.replace(STANDING, &rpc::line(&standing), Durability::Cached)
    }

    pub fn answer(&self, id: u64) -> Option<Answer> {
        self.record.read(&answer_file(id)).ok().flatten()
    }

    /// Ends once somebody has canceled the turn.
    pub fn canceled(&self) -> impl Future<Output = ()> + use<> {
        let path = self.record.folder.join(CANCEL);
        async move {
            while !path.exists() {
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
        }
    }

    pub fn finish(self, outcome: Outcome) {
        let duration_ms = self.since.map(|since| since.elapsed().as_millis() as u64);
        let _ = std::fs::remove_file(self.record.folder.join(RESERVE));
        let ending = Ending { outcome, duration_ms };
        if let Err(fault) = self.record.end(&ending) {
            // The thread still has the answer, so its id is what must be kept.
            let whole = ending.outcome.result_as::<TurnResult>().unwrap_or_default();
            let (thread_id, turn_id) = (whole.thread_id, whole.turn_id);
            let message = format!("the turn ended as {}, but {fault}", ending.outcome.status);
            let outcome = Outcome::from(Fault { message, ..fault }).with_result(TurnResult {
                thread_id,
                turn_id,
                ..TurnResult::default()
            });
            let _ = self.record.end(&Ending { outcome, duration_ms });
        }
    }
}
