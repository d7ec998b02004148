//! The deferred queue, on the workspace files of codex-toys 0.139. All of it but `methods` and the
//! waiter's loop waits for the disk.

mod attempt;
mod backup;
mod cursors;
mod files;
mod intents;
mod methods;
mod orders;
mod owner;
mod state;
mod waiter;

use std::cell::RefCell;
use std::num::NonZeroUsize;

use serde::Serialize;
use serde_json::{Value, json};

use self::attempt::Stage;
use self::files::{Files, Shelf};
pub(super) use self::methods::Memory;
use self::orders::{Order, Orders};
pub(super) use self::waiter::wake;
pub use self::waiter::{wait, waiting_intents};
use super::Config;
use crate::protocol::deferred::{Batch, Intent, Mode, Run, State, file_name};
use crate::protocol::rpc::{Raw, raw};
use crate::protocol::{Code, Fault};

/// A reply ends with the record that takes it past this many bytes, or fewer if the client asks.
const PAGE_BYTES: usize = 16 << 20;

/// One queue, for one piece of work.
struct Queue {
    config: Config,
    mode: Mode,
    files: Files,
    orders: Orders,
    /// The orders whose results were recorded on the way, which are to be cleared up after.
    ended: RefCell<Vec<(Order, Option<Code>)>>,
}

/// A reply that is being filled. Its records are kept as text, so each is serialized once.
struct Page {
    batch: Batch<Raw>,
    bytes: usize,
    limit: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Detail {
    Attempts,
    Outputs,
}

impl Queue {
    fn new(config: Config, mode: Mode) -> Self {
        let files = Files::new(config.workspace(), mode);
        let orders = Orders::new(&config.home, config.workspace());
        Self { config, mode, files, orders, ended: RefCell::default() }
    }

    fn of_order(config: &Config, order: &Order) -> Self {
        Self::new(Config { launch: order.launch.clone(), ..config.clone() }, order.intent.mode)
    }

    fn find(&self, id: &str) -> Result<Option<Intent>, Fault> {
        self.load(&file_name(id))
    }

    fn load(&self, name: &str) -> Result<Option<Intent>, Fault> {
        match self.files.read::<Intent>(Shelf::Intents, name)? {
            Some(intent) if file_name(&intent.id) != name || intent.mode != self.mode => {
                let cause = "its `id` or `mode` is not that of its path";
                Err(Fault::storage(&self.files.path(Shelf::Intents, name), cause))
            }
            intent => Ok(intent),
        }
    }

    fn save(&self, intent: &Intent) -> Result<(), Fault> {
        self.files.replace(Shelf::Intents, &file_name(&intent.id), intent)
    }

    /// The intent as it truly stands.
    fn get(&self, id: &str) -> Result<Intent, Fault> {
        let unknown = || Fault::new(Code::NotFound, format!("Unknown deferred run: {id}"));
        if self.find(id)?.is_none() {
            self.restore()?;
        }
        let mut intent = self.find(id)?.ok_or_else(unknown)?;
        self.refresh(&mut intent)?;
        Ok(intent)
    }

    /// Every intent as it truly stands, earliest first.
    fn scan(&self) -> Result<Batch<Intent>, Fault> {
        let restored = self.restore();
        let mut batch = self.read_intents()?;
        batch.unreadable.extend(restored.err());
        let faults = batch.intents.iter_mut().filter_map(|intent| self.refresh(intent).err());
        batch.unreadable.extend(faults);
        if let Err(fault) = self.back_up_earlier_results(&batch.intents) {
            tracing::warn!(%fault, "cannot back up earlier results");
        }
        self.orders.record_owner(self.config.workspace());
        batch.intents.sort_by(|a, b| {
            (&a.run_at, &a.created_at, &a.id).cmp(&(&b.run_at, &b.created_at, &b.id))
        });
        Ok(batch)
    }

    fn read_intents(&self) -> Result<Batch<Intent>, Fault> {
        let mut batch = Batch::default();
        for name in self.files.names(Shelf::Intents)? {
            match self.load(&name) {
                Ok(intent) => batch.intents.extend(intent),
                Err(fault) => batch.unreadable.push(fault),
            }
        }
        Ok(batch)
    }

    /// As [`Self::restore`], but without a look at every order while the queue is plainly there.
    fn restore_if_deleted(&self) -> Result<(), Fault> {
        if self.files.names(Shelf::Intents)?.is_empty() {
            self.restore()
        } else {
            self.restore_backups()
        }
    }

    /// Puts the intents whose files have been deleted back in the queue, as running or ended.
    fn restore(&self) -> Result<(), Fault> {
        let backups = self.restore_backups();
        for name in self.orders.names()? {
            let _lock = self.orders.lock()?;
            let Ok(Some(order)) = self.orders.get(&name) else { continue };
            if order.intent.mode == self.mode && matches!(self.find(&order.intent.id), Ok(None)) {
                match self.settle(&order)? {
                    Stage::Running => self.mark_running(&order)?,
                    Stage::Ended(code) => self.ended.borrow_mut().push((order, code)),
                    Stage::Waiting | Stage::Dropped => {}
                }
            }
        }
        backups
    }

    /// Records the result of a turn that has ended, in case the waiter has not, or says why the
    /// intent cannot go on.
    fn refresh(&self, intent: &mut Intent) -> Result<(), Fault> {
        if intent.status == State::Pending {
            let order = self.orders.get(&Order::name_for(intent))?;
            return order.and_then(|order| order.trouble).map_or(Ok(()), Err);
        } else if intent.status != State::Running {
            return Ok(());
        }
        let _lock = self.orders.lock()?;
        if let Some(order) = self.orders.get(&Order::name_for(intent))?
            && let Stage::Ended(code) = self.settle(&order)?
        {
            self.ended.borrow_mut().push((order, code));
        }
        if let Some(current) = self.find(&intent.id)? {
            *intent = current;
        }
        Ok(())
    }

    fn run(&self, intent: Intent, detail: Detail) -> Run {
        let attempt = |id: &String| self.files.read(Shelf::Attempts, &file_name(id)).ok()?;
        let attempts: Vec<Value> = intent.attempt_ids.iter().filter_map(attempt).collect();
        let output = |attempt: &Value| {
            let name = output_name(attempt)?;
            let path = self.files.path(Shelf::Outputs, name);
            let mut entry = json!({"attemptId": attempt["id"], "outputPath": path});
            let missing = || Fault::storage(&path, "the file is missing");
            match self.files.read(Shelf::Outputs, name).and_then(|it| it.ok_or_else(missing)) {
                Ok(output) => entry["output"] = output,
                Err(fault) => entry["error"] = fault.message.into(),
            }
            Some(entry)
        };
        let outputs =
            (detail == Detail::Outputs).then(|| attempts.iter().filter_map(output).collect());
        Run { intent, attempts, outputs, hint: None }
    }
}

impl Page {
    fn new(asked_bytes: Option<NonZeroUsize>) -> Self {
        let limit = asked_bytes.map_or(PAGE_BYTES, |asked| asked.get().min(PAGE_BYTES));
        Self { batch: Batch::default(), bytes: 0, limit }
    }

    /// If it has none, the id goes among those that are left for `deferred.readMany`.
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

/// An attempt's output is looked for on our own shelf, wherever its path says that it is.
fn output_name(attempt: &Value) -> Option<&str> {
    let name = attempt["outputPath"].as_str()?.rsplit('/').next()?;
    Some(name.strip_suffix(".json").unwrap_or(name))
}
