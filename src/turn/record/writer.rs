//! Writes a record on behalf of the running turn: its events, its status and its result.

use std::fs::{self, File};
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::inbox::ControlInbox;
use super::{
    ANSWER, ENDING, EVENTS, RESERVE, RecordDurability, RecordedEnd, STATUS, TurnRecord, UNSENT,
    absent_as_none, log,
};
use crate::protocol::{Fault, Outcome, Status, TurnEvent, TurnResult, rpc};

/// How long a runner keeps a result that does not fit on the disk, and how often it tries again.
const SPACE_TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);
const SPACE_POLL: Duration = Duration::from_millis(500);

const ANSWER_SYNC_DELAY: Duration = Duration::from_millis(250);

/// Dropping it without [`RecordWriter::finish`] leaves a turn that reads as lost.
pub struct RecordWriter {
    record: TurnRecord,
    log: Option<log::EventLogWriter>,
    started_at: Option<Instant>,
    // The lock is dropped first, so that a reader whom the closing channel wakes finds it free.
    lock: File,
    changes: watch::Sender<()>,
}

impl RecordWriter {
    /// `lock` is the one that [`TurnRecord::create`] returned.
    pub fn new(record: TurnRecord, lock: File) -> Self {
        let (changes, listener) = watch::channel(());
        // Events are only displayed, so a turn can run without its log.
        let log = log::EventLogWriter::create(&record.folder.join(EVENTS)).ok();
        let record = TurnRecord { changes: Some(listener), ..record };
        Self { record, log, started_at: None, lock, changes }
    }

    pub fn record(&self) -> &TurnRecord {
        &self.record
    }

    pub fn inbox(&self) -> ControlInbox {
        ControlInbox { record: self.record.clone(), last_read: tokio::time::Instant::now() }
    }

    pub fn event(&mut self, event: &TurnEvent) {
        if let Some(log) = &mut self.log {
            log.append(event);
        }
        self.changes.send_replace(());
    }

    /// Stores the turn's status. Readers that poll see it with the next event.
    pub fn write_status(&mut self, status: Status, result: &TurnResult) -> Result<(), Fault> {
        if status != Status::Queued {
            self.started_at.get_or_insert_with(Instant::now);
        }
        let current = Outcome::from(status).with_result(result);
        self.record.replace(STATUS, &rpc::line(&current), RecordDurability::Cached)
    }

    /// Records that the prompt may have reached the model. It must succeed before the prompt is sent.
    pub fn mark_prompt_sent(&self) -> Result<(), Fault> {
        let folder = &self.record.folder;
        let path = folder.join(UNSENT);
        let remove = || {
            fs::remove_file(&path).and_then(|()| self.record.durability.sync(&File::open(folder)?))
        };
        absent_as_none(&path, remove()).map(drop)
    }

    /// Stores Codex's answer, so that it survives a crash in a later step. It is synced only if the
    /// result has not replaced it in a moment.
    pub fn save_answer(&self, result: &TurnResult) {
        let TurnRecord { folder, durability, .. } = self.record.clone();
        if durability == RecordDurability::Synced {
            tokio::spawn(async move {
                tokio::time::sleep(ANSWER_SYNC_DELAY).await;
                File::open(folder.join(ANSWER))?.sync_all()?;
                File::open(folder)?.sync_all()
            });
        }
        if let Err(fault) =
            self.record.replace(ANSWER, &rpc::line(result), RecordDurability::Cached)
        {
            // The answer is still in memory, and the turn's end writes it again.
            tracing::warn!(%fault, "the answer could not be saved early");
        }
    }

    /// Stores the outcome that the turn has if it dies before [`Self::finish`].
    pub fn save_ending(&self, outcome: &Outcome) {
        let ending = rpc::line(&self.ending(outcome.clone()));
        if let Err(fault) = self.record.replace(ENDING, &ending, self.record.durability) {
            tracing::warn!(%fault, "the turn's end could not be saved early");
        }
    }

    /// Records the turn's end. On a full disk, only that fault and the thread's id are recorded.
    pub fn finish(self, outcome: Outcome) {
        let ending = self.ending(outcome);
        if let Err(fault) = self.try_end(&ending) {
            self.end_without_result(ending, fault);
        }
    }

    /// As [`Self::finish`], but on a full disk the turn stays alive with its result until there is
    /// room, or until it is canceled.
    pub async fn finish_when_there_is_room(mut self, outcome: Outcome) {
        self.end_when_there_is_room(self.ending(outcome)).await;
        // A runner also has the lock as its stdin, and may live on for a moment.
        let _ = self.lock.unlock();
    }

    async fn end_when_there_is_room(&mut self, ending: RecordedEnd) {
        let began = Instant::now();
        let mut has_said_why = false;
        while let Err(fault) = self.try_end(&ending) {
            let gives_up = began.elapsed() > SPACE_TIMEOUT || self.inbox().is_canceled();
            if gives_up || !self.could_fit(&ending) {
                return self.end_without_result(ending, fault);
            }
            if !has_said_why {
                let mut result = TurnResult::default();
                let why = "the turn has ended, and waits for room to record its result";
                result.warn(&format!("{why}: {fault}"));
                has_said_why = self.write_status(Status::Running, &result).is_ok();
            }
            tokio::time::sleep(SPACE_POLL).await;
        }
    }

    fn ending(&self, outcome: Outcome) -> RecordedEnd {
        let duration_ms = self.started_at.map(|start| start.elapsed().as_millis() as u64);
        RecordedEnd { outcome, duration_ms }
    }

    fn try_end(&self, ending: &RecordedEnd) -> Result<(), Fault> {
        let remove = |name| drop(fs::remove_file(self.record.folder.join(name)));
        remove(RESERVE);
        self.record.end(ending).inspect(|()| [ANSWER, ENDING].into_iter().for_each(remove))
    }

    /// Whether the record still exists, and the result would fit on an otherwise empty disk.
    fn could_fit(&self, ending: &RecordedEnd) -> bool {
        let size = rpc::line(ending).len() as u64;
        rustix::fs::statvfs(&self.record.folder)
            .is_ok_and(|disk| size < disk.f_blocks.saturating_mul(disk.f_frsize))
    }

    /// Codex's thread still has the answer, so the thread's id is the part that must be kept.
    fn end_without_result(&self, ending: RecordedEnd, fault: Fault) {
        let TurnResult { thread_id, turn_id, unsent, .. } =
            ending.outcome.result.unwrap_or_default();
        let message = format!("the turn ended as {}, but {fault}", ending.outcome.status);
        let result = TurnResult { thread_id, turn_id, unsent, ..TurnResult::default() };
        let outcome = Outcome::failed(Fault { message, ..fault }, result);
        if let Err(fault) = self.record.end(&RecordedEnd { outcome, ..ending }) {
            tracing::error!(%fault, "the turn's end could not be recorded");
        }
    }
}
