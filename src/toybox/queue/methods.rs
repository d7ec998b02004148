//! The `deferred.*` methods.

use std::fs::File;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::intents::CreateParams;
use super::orders::Orders;
use super::{Detail, Page, Queue, waiter};
use crate::protocol::deferred::{
    AcknowledgeParams, Batch, CollectParams, DEFAULT_CURSOR, Executions, Intent, Mode, PruneParams,
    ReadManyParams, ReadParams, RunDueParams, State, check_cursor, file_name, turn_target,
};
use crate::protocol::rpc::{Raw, raw};
use crate::protocol::{Code, Fault};

use crate::toybox::{Config, Toybox, on_disk};

const POLL: Duration = Duration::from_millis(50);
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// How long a collect keeps others from its cursor, if its controller neither acknowledges nor leaves.
const LONGEST_HOLD: Duration = Duration::from_secs(120);

/// How long a collect waits for another on its cursor. It is short, since that one may in turn be
/// waiting for this one on another host.
const PATIENCE: Duration = Duration::from_secs(1);

/// What a session remembers between calls.
#[derive(Default)]
pub struct Memory {
    has_started_waiter: AtomicBool,
    /// The lock of the cursor whose results have not been acknowledged yet.
    hold: Arc<Mutex<Option<File>>>,
}

#[derive(Clone)]
struct Place {
    config: Config,
    mode: Mode,
}

/// The params of a `deferred.*` call: those that choose the queue, and the method's own.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct QueueCall<T> {
    #[serde(default)]
    mode: Mode,
    #[serde(alias = "workbenchRoot")]
    workspace_root: Option<String>,
    #[serde(flatten)]
    params: T,
}

#[derive(Deserialize)]
pub struct ListParams {
    status: Option<State>,
    limit: Option<NonZeroUsize>,
}

impl Toybox {
    pub async fn acknowledge_results(
        &self,
        call: QueueCall<AcknowledgeParams>,
    ) -> Result<Value, Fault> {
        let state = self.place(&call)?.with(|queue| queue.acknowledge(call.params)).await;
        self.queue.hold.lock().expect("no holder panics").take();
        Ok(json!({"cursorState": state?}))
    }

    pub async fn create_intent(&self, call: QueueCall<CreateParams>) -> Result<Value, Fault> {
        let place = self.place(&call)?;
        if let Some(turn) = turn_target(&call.params.target)? {
            crate::codex::check_options(self.app.site(), &turn.options).await?;
        }
        let reply = place.with(|queue| queue.create(call.params)).await?;
        self.start_waiter(&place).map(|()| reply)
    }

    pub async fn list_intents(&self, call: QueueCall<ListParams>) -> Result<Raw, Fault> {
        self.place(&call)?.reply(move |queue| queue.list(&call.params)).await
    }

    pub async fn prune_results(&self, call: QueueCall<PruneParams>) -> Result<Raw, Fault> {
        self.place(&call)?.reply(move |queue| queue.prune(&call.params)).await
    }

    pub async fn read_intent(&self, call: QueueCall<ReadParams>) -> Result<Raw, Fault> {
        let place = self.place(&call)?;
        let ReadParams { id, include_output, wait_ms } = call.params;
        let wait = Duration::from_millis(wait_ms.unwrap_or(0)).min(LONGEST_WAIT);
        self.closing.run_until_cancelled(place.wait_for(&id, wait)).await.transpose()?;
        place.reply(move |queue| Ok(queue.run(queue.get(&id)?, detail(include_output)))).await
    }

    pub async fn read_intents(&self, call: QueueCall<ReadManyParams>) -> Result<Raw, Fault> {
        self.place(&call)?.reply(move |queue| Ok(queue.read_many(call.params))).await
    }

    pub async fn cancel_intent(&self, call: QueueCall<ReadParams>) -> Result<Value, Fault> {
        let place = self.place(&call)?;
        let intent = place.with(move |queue| queue.cancel(&call.params.id)).await?;
        let id = intent.id.clone();
        let intent = match intent.status.is_final() {
            true => intent,
            false => place.wait_for(&id, LONGEST_WAIT).await?,
        };
        match intent.status {
            State::Canceled => Ok(json!({"intent": intent})),
            State::Completed | State::Failed => {
                let message = format!("cannot cancel {id}: it is {}", intent.status);
                Err(Fault::new(Code::BadRequest, message))
            }
            _ => Err(Fault::new(
                Code::StopUnconfirmed,
                format!("{id} was told to stop, and has not yet"),
            )),
        }
    }

    pub async fn collect_results(&self, call: QueueCall<CollectParams>) -> Result<Raw, Fault> {
        let place = &self.place(&call)?;
        let collect = call.params;
        let name = collect.cursor.clone().unwrap_or_else(|| DEFAULT_CURSOR.to_owned());
        check_cursor(&name)?;
        if collect.acknowledge && !self.hold(place, &name).await {
            return Ok(raw(
                json!({"mode": place.mode, "cursor": name, "intents": [], "busy": true}),
            ));
        }
        place.reply(move |queue| queue.collect(&collect)).await
    }

    /// False if another session is delivering this cursor's results. The hold only spares
    /// duplicates, so a collect goes on where none can be had.
    async fn hold(&self, place: &Place, cursor: &str) -> bool {
        let hold = self.queue.hold.clone();
        hold.lock().expect("no holder panics").take();
        let orders = Orders::new(&place.config.home, place.config.workspace());
        let name = format!("cursor-{}-{}", place.mode, file_name(cursor));
        let Ok(file) = orders.file(&name) else { return true };
        let deadline = Instant::now() + PATIENCE;
        while let Err(std::fs::TryLockError::WouldBlock) = file.try_lock() {
            if Instant::now() > deadline {
                tracing::debug!(cursor, "another session is delivering this cursor's results");
                return false;
            }
            sleep(POLL).await;
        }
        *hold.lock().expect("no holder panics") = Some(file);
        tokio::spawn(async move {
            sleep(LONGEST_HOLD).await;
            hold.lock().expect("no holder panics").take();
        });
        true
    }

    pub async fn run_due_intents(
        &self,
        call: QueueCall<RunDueParams>,
    ) -> Result<Executions, Fault> {
        let place = &self.place(&call)?;
        let params = call.params;
        let mut reply = place.with(move |queue| queue.take_up(&params)).await?;
        if !reply.started.is_empty() {
            self.start_waiter(place)?;
        }
        while !params.detach
            && let Some(id) = reply.started.first().cloned()
        {
            let intent = place.wait_for(&id, LONGEST_WAIT).await?;
            if intent.status.is_final() {
                let run = place.with(|queue| Ok(queue.run(intent, Detail::Outputs))).await?;
                reply.executions.push(run.into());
                reply.started.remove(0);
            } else if self.closing.is_cancelled() {
                break;
            }
        }
        Ok(reply)
    }

    /// The first order of a session brings a new waiter, which has this session's environment.
    fn start_waiter(&self, place: &Place) -> Result<(), Fault> {
        match self.queue.has_started_waiter.swap(true, Ordering::Relaxed) {
            false => waiter::spawn(&place.config),
            true => waiter::wake(&place.config),
        }
    }

    fn place<T>(&self, call: &QueueCall<T>) -> Result<Place, Fault> {
        let mut config = self.config.clone();
        if let Some(root) = &call.workspace_root {
            let path = std::path::Path::new(config.workspace()).join(root).canonicalize();
            let missing = |error| Fault::new(Code::FolderMissing, format!("{root}: {error}"));
            config.launch.cwd = Some(path.map_err(missing)?.to_string_lossy().into_owned());
            let _ = waiter::wake(&config);
        }
        Ok(Place { config, mode: call.mode })
    }
}

impl Place {
    /// Work on the queue, done where it holds up no other request.
    async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Queue) -> Result<T, Fault> + Send + 'static,
    ) -> Result<T, Fault> {
        let Self { config, mode } = self.clone();
        let (result, ended) = on_disk(move || {
            let queue = Queue::new(config, mode);
            Ok((work(&queue), queue.ended.take()))
        })
        .await?;
        for (order, code) in ended {
            waiter::clear_up(&order, code).await;
        }
        result
    }

    async fn reply<T: Serialize>(
        &self,
        work: impl FnOnce(&Queue) -> Result<T, Fault> + Send + 'static,
    ) -> Result<Raw, Fault> {
        self.with(|queue| work(queue).map(raw)).await
    }

    /// The intent once it has ended, or as it stands after `limit`.
    async fn wait_for(&self, id: &str, limit: Duration) -> Result<Intent, Fault> {
        let deadline = Instant::now() + limit;
        let mut pause = POLL;
        loop {
            let id = id.to_owned();
            let intent = self.with(move |queue| queue.get(&id)).await?;
            if intent.status.is_final() || Instant::now() >= deadline {
                return Ok(intent);
            }
            sleep(pause).await;
            pause = pause.mul_f32(1.2).min(10 * POLL);
            waiter::wake(&self.config)?;
        }
    }
}

impl Queue {
    fn list(&self, list: &ListParams) -> Result<Batch<Raw>, Fault> {
        let Batch { mut intents, unreadable, .. } = self.scan()?;
        intents.retain(|intent| list.status.is_none_or(|status| intent.status == status));
        intents.truncate(list.limit.map_or(usize::MAX, NonZeroUsize::get));
        let mut page = Page::new(None);
        for intent in intents {
            if page.has_room_for(&intent.id) {
                page.push(intent);
            }
        }
        Ok(Batch { unreadable, ..page.batch })
    }

    /// Those that have been pruned meanwhile are left out.
    fn read_many(&self, many: ReadManyParams) -> Batch<Raw> {
        let mut page = Page::new(many.page_bytes);
        for id in many.ids {
            if page.has_room_for(&id) {
                match self.find(&id) {
                    Ok(Some(intent)) => page.push(self.run(intent, detail(many.include_output))),
                    Ok(None) => {}
                    Err(fault) => page.batch.unreadable.push(fault),
                }
            }
        }
        page.batch
    }
}

fn detail(include_output: bool) -> Detail {
    if include_output { Detail::Outputs } else { Detail::Attempts }
}
