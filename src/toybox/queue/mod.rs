//! The built-in toybox's deferred queue, stored in the workspace in the format of codex-toys 0.139.
//!
//! The workspace holds the intents and their results. The account's state holds the timer's store,
//! from which a timer process starts a runner for each due intent, and queues the runs of schedules.
//! The methods of [`LocalQueue`] block on the disk.

mod attempt;
mod attempt_index;
mod backup;
mod boot;
mod claims;
mod cursors;
mod files;
mod handle;
mod intents;
mod job;
mod methods;
mod owner;
mod schedules;
mod script;
mod state;
mod store;
mod timer;

use std::cell::RefCell;
use std::num::NonZeroUsize;

use serde::Serialize;
use serde_json::{Map, Value, json};

use self::attempt::RunStage;
pub use self::boot::{TimerEnvironment, wake_all};
use self::files::QueueFolder;
pub(super) use self::job::origin_of;
pub(super) use self::methods::QueueSessionState;
pub use self::script::run_attempt;
use self::store::{ScheduledRun, TimerStore};
pub(super) use self::timer::wake;
pub use self::timer::{WaitingWork, wait, waiting_work};
use super::ToyboxConfig;
use crate::protocol::deferred::{
    DeferredRun, Intent, IntentBatch, IntentStatus, QueueMode, file_stem,
};
use crate::protocol::rpc::{RawJson, raw};
use crate::protocol::{Fault, FaultCode};
use crate::turn::TurnRecord;

/// A reply ends with the record that takes it past this many bytes. The client may ask for fewer.
const PAGE_BYTES: usize = 16 << 20;

struct LocalQueue {
    config: ToyboxConfig,
    mode: QueueMode,
    intents: QueueFolder,
    attempts: QueueFolder,
    outputs: QueueFolder,
    claims: QueueFolder,
    cursors: QueueFolder,
    /// Marker files of our own, which codex-toys ignores.
    markers: QueueFolder,
    store: TimerStore,
    /// The runs whose results this operation has recorded. The caller cleans up after them.
    ended: RefCell<Vec<(ScheduledRun, Option<FaultCode>)>>,
}

/// A reply that is being filled. Its records are kept as text, so each is serialized once.
struct ReplyPage {
    batch: IntentBatch<RawJson>,
    bytes: usize,
    limit: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum RunDetail {
    Attempts,
    Outputs,
}

impl LocalQueue {
    fn new(config: ToyboxConfig, mode: QueueMode) -> Self {
        let folder = |kind| QueueFolder::new(config.workspace(), mode, kind);
        Self {
            intents: folder("intents"),
            attempts: folder("attempts"),
            outputs: folder("outputs"),
            claims: folder("claims"),
            cursors: folder("collect-cursors"),
            markers: folder(".fleet"),
            store: TimerStore::new(&config.home, config.workspace()),
            ended: RefCell::default(),
            config,
            mode,
        }
    }

    fn of_scheduled_run(config: &ToyboxConfig, scheduled: &ScheduledRun) -> Self {
        let config = ToyboxConfig { launch: scheduled.launch.clone(), ..config.clone() };
        Self::new(config, scheduled.intent.mode)
    }

    /// The record of the runner that has, or would have, this attempt.
    fn runner(&self, attempt: &str) -> Result<TurnRecord, Fault> {
        self.config.home.runners().get(&attempt.into())
    }

    fn find(&self, id: &str) -> Result<Option<Intent>, Fault> {
        self.load(&file_stem(id))
    }

    fn load(&self, name: &str) -> Result<Option<Intent>, Fault> {
        match self.intents.read::<Intent>(name)? {
            Some(intent) if file_stem(&intent.id) != name || intent.mode != self.mode => {
                let cause = "its `id` or `mode` is not that of its path";
                Err(Fault::storage(&self.intents.path(name), cause))
            }
            intent => Ok(intent),
        }
    }

    fn save(&self, intent: &Intent) -> Result<(), Fault> {
        self.intents.replace(&file_stem(&intent.id), intent)
    }

    /// Reads an intent, after restoring it and recording its result if either is needed.
    fn get(&self, id: &str) -> Result<Intent, Fault> {
        let unknown = || Fault::new(FaultCode::NotFound, format!("Unknown deferred run: {id}"));
        if self.find(id)?.is_none() {
            self.restore()?;
        }
        let mut intent = self.find(id)?.ok_or_else(unknown)?;
        self.refresh(&mut intent)?;
        Ok(intent)
    }

    /// As [`Self::get`] for every intent, earliest first.
    fn scan(&self) -> Result<IntentBatch<Intent>, Fault> {
        let restored = self.restore();
        let mut batch = self.read_intents()?;
        batch.unreadable.extend(restored.err());
        let faults = batch.intents.iter_mut().filter_map(|intent| self.refresh(intent).err());
        batch.unreadable.extend(faults);
        if let Err(fault) = self.back_up_earlier_results(&batch.intents) {
            tracing::warn!(%fault, "cannot back up earlier results");
        }
        self.store.record_owner(self.config.workspace());
        batch.intents.sort_by_cached_key(|intent| {
            [&intent.run_at, &intent.created_at, &intent.id].map(String::clone)
        });
        Ok(batch)
    }

    fn read_intents(&self) -> Result<IntentBatch<Intent>, Fault> {
        let mut batch = IntentBatch::default();
        for name in self.intents.names()? {
            match self.load(&name) {
                Ok(intent) => batch.intents.extend(intent),
                Err(fault) => batch.unreadable.push(fault),
            }
        }
        Ok(batch)
    }

    /// Puts the intents whose files have been deleted back in the queue, as running or ended.
    fn restore(&self) -> Result<(), Fault> {
        let backups = self.restore_backups();
        for name in self.store.runs.names()? {
            let _lock = self.store.lock()?;
            let Ok(Some(scheduled)) = self.store.get(&name) else { continue };
            if scheduled.intent.mode == self.mode
                && matches!(self.find(&scheduled.intent.id), Ok(None))
            {
                match self.record_if_ended(&scheduled)? {
                    RunStage::Running => self.mark_running(&scheduled)?,
                    RunStage::Ended(code) => self.ended.borrow_mut().push((scheduled, code)),
                    RunStage::Waiting | RunStage::Dropped => {}
                }
            }
        }
        backups
    }

    /// Records the result of an ended turn, in case the timer has not. For a pending intent, fails
    /// with the reason why the timer could not start it.
    fn refresh(&self, intent: &mut Intent) -> Result<(), Fault> {
        if intent.status == IntentStatus::Pending {
            let Some(scheduled) = self.store.get(&ScheduledRun::name_for(intent))? else {
                return Ok(());
            };
            // A pending run has a record if it was canceled as a job, or with its schedule.
            if self.runner(&scheduled.attempt())?.marker().is_err() {
                return scheduled.start_failure.map_or(Ok(()), Err);
            }
        } else if intent.status != IntentStatus::Running {
            return Ok(());
        }
        let _lock = self.store.lock()?;
        if let Some(scheduled) = self.store.get(&ScheduledRun::name_for(intent))?
            && let RunStage::Ended(code) = self.record_if_ended(&scheduled)?
        {
            self.ended.borrow_mut().push((scheduled, code));
        }
        if let Some(current) = self.find(&intent.id)? {
            *intent = current;
        }
        Ok(())
    }

    /// Adds the intent's attempts and, if asked, their outputs.
    fn run(&self, intent: Intent, detail: RunDetail) -> DeferredRun {
        let attempt = |id: &String| self.attempts.read(&file_stem(id)).ok()?;
        let attempts: Vec<Value> = intent.attempt_ids.iter().filter_map(attempt).collect();
        let output = |attempt: &Value| {
            let name = output_name(attempt)?;
            let path = self.outputs.path(name);
            let mut entry = json!({"attemptId": attempt["id"], "outputPath": path});
            let missing = || Fault::storage(&path, "the file is missing");
            let read = self.outputs.read(name);
            match read.and_then(|output| output.ok_or_else(missing)) {
                Ok(output) => entry["output"] = output,
                Err(fault) => entry["error"] = fault.message.into(),
            }
            Some(entry)
        };
        let outputs =
            (detail == RunDetail::Outputs).then(|| attempts.iter().filter_map(output).collect());
        DeferredRun { intent, attempts, outputs, hint: None }
    }
}

impl ReplyPage {
    fn new(asked_bytes: Option<NonZeroUsize>) -> Self {
        let limit = asked_bytes.map_or(PAGE_BYTES, |asked| asked.get().min(PAGE_BYTES));
        Self { batch: IntentBatch::default(), bytes: 0, limit }
    }

    /// If the page is full, adds `id` to those that the client must fetch with `deferred.readMany`.
    fn has_room_for(&mut self, id: &str) -> bool {
        let is_full = self.bytes >= self.limit;
        self.batch.more.extend(is_full.then(|| id.to_owned()));
        !is_full
    }

    fn push(&mut self, record: impl Serialize) {
        let record = raw(record);
        self.bytes += record.get().len();
        self.batch.intents.push(record);
    }
}

/// The members of a JSON object, without those that are null.
fn members<const N: usize>(pairs: [(&str, Value); N]) -> Map<String, Value> {
    let present = pairs.into_iter().filter(|(_, value)| !value.is_null());
    present.map(|(key, value)| (key.to_owned(), value)).collect()
}

/// The name of an attempt's output. The rest of its stored path is untrusted, and ignored.
fn output_name(attempt: &Value) -> Option<&str> {
    let name = attempt["outputPath"].as_str()?.rsplit('/').next()?;
    Some(name.strip_suffix(".json").unwrap_or(name))
}
