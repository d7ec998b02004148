//! The entry points of the `deferred.*` and `schedule.*` methods. Each chooses a queue, does the file work on
//! another thread, and wakes the timer if needed.

use std::collections::HashSet;
use std::fs::File;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::attempt_index::AttemptIndex;
use super::cursors::PruneScope;
use super::handle::QueueHandle;
use super::intents::CreateParams;
use super::store::TimerStore;
use super::{LocalQueue, ReplyPage, RunDetail, timer};
use crate::protocol::deferred::{
    AcknowledgeParams, AddedSchedule, CollectParams, CreatedIntent, DEFAULT_CURSOR, Intent,
    IntentBatch, IntentStatus, PruneParams, QueueMode, QueueVisit, QueueVisitReply, ReadManyParams,
    ReadParams, RunDueParams, RunDueReply, ScheduleAddParams, ScheduleListing, ScheduleName,
    check_cursor, file_stem, is_deferred_run, turn_target,
};
use crate::protocol::rpc::{RawJson, raw};
use crate::protocol::runner::{RunnerEvents, RunnerFilter, RunnerListing, RunnerPoll};
use crate::protocol::{Fault, FaultCode, Outcome, Status, TurnResult};
use crate::session::{HostConnection, builtin_queue_folder, visit_queue};
use crate::text::format_utc;
use crate::toybox::{ToyboxServer, on_disk};
use crate::turn::queued_poll_pause;

const POLL: Duration = Duration::from_millis(50);
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// How long a cursor stays locked if its client neither acknowledges nor disconnects.
const CURSOR_LOCK_LIMIT: Duration = Duration::from_secs(120);

/// A collect's wait for a locked cursor. Short, as its holder may wait for us on another host.
const CURSOR_WAIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct QueueSessionState {
    has_started_timer: AtomicBool,
    /// The lock of the cursor whose results have not been acknowledged yet.
    cursor_lock: Arc<Mutex<Option<File>>>,
    attempts: AttemptIndex,
    /// Intents that are due at once start in the order in which their calls came.
    creating: tokio::sync::Mutex<()>,
}

/// The params of a `deferred.*` call: those that choose the queue, and the method's own.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct QueueCall<T> {
    #[serde(default)]
    mode: QueueMode,
    #[serde(alias = "workbenchRoot")]
    workspace_root: Option<String>,
    #[serde(flatten)]
    params: T,
}

#[derive(Deserialize)]
pub struct ListParams {
    status: Option<IntentStatus>,
    limit: Option<NonZeroUsize>,
}

impl ToyboxServer {
    pub async fn acknowledge_results(
        &self,
        call: QueueCall<AcknowledgeParams>,
    ) -> Result<Value, Fault> {
        let state = self.queue_for(&call)?.with(|queue| queue.acknowledge(call.params)).await;
        self.queue.cursor_lock.lock().expect("no holder panics").take();
        Ok(json!({"cursorState": state?}))
    }

    pub async fn create_intent(
        &self,
        call: QueueCall<CreateParams>,
    ) -> Result<CreatedIntent, Fault> {
        let handle = self.queue_for(&call)?;
        let _in_order = self.queue.creating.lock().await;
        self.check_options(&call.params.target).await?;
        let job = call.params.settings.job.clone();
        let reply = handle.store(job, |queue| queue.create(call.params)).await?;
        self.start_timer(&handle).map(|()| reply)
    }

    pub async fn add_schedule(&self, params: ScheduleAddParams) -> Result<AddedSchedule, Fault> {
        let handle = self.own_queue();
        // The tasks have the same options and the same hold.
        let mut job = None;
        if let Some(task) = params.tasks().pop() {
            self.check_options(&task.target).await?;
            job = task.job;
        }
        let reply = handle.store(job, |queue| queue.add_schedule(params)).await?;
        self.start_timer(&handle).map(|()| reply)
    }

    pub async fn list_schedules(&self) -> Result<ScheduleListing, Fault> {
        self.own_queue().with(LocalQueue::list_schedules).await
    }

    pub async fn remove_schedule(&self, params: ScheduleName) -> Result<ScheduleName, Fault> {
        self.own_queue().with(|queue| queue.remove_schedule(&params.name).map(|()| params)).await
    }

    /// Answers `runner.list`. It includes the tasks that are due and wait for a slot, since their
    /// job would otherwise seem to end with the tasks that have started.
    pub async fn list_turns_and_due_tasks(
        &self,
        wanted: RunnerFilter,
    ) -> Result<RunnerListing, Fault> {
        let find_due = |queue: &LocalQueue| {
            let now = jiff::Timestamp::now();
            let due = queue.store.readable_runs()?.filter(|run| run.due <= now);
            let due = due.filter_map(|run| run.summary());
            Ok(due.filter(|turn| turn.origin.task.is_some()).collect::<Vec<_>>())
        };
        // These are read first, so that a task which starts meanwhile is in one of the two lists.
        let mut due = self.own_queue().with(find_due).await?;
        let config = self.config.clone();
        let mut listing = on_disk(move || config.list_turns()).await?;
        let started: HashSet<_> = listing.turns.iter().map(|turn| &turn.spec.id).collect();
        due.retain(|turn| !started.contains(&turn.spec.id));
        listing.turns.extend(due);
        listing.turns.retain(|turn| wanted.takes(&turn.origin));
        Ok(listing)
    }

    /// Answers `runner.events` for a run that has no record yet, since the timer has not started
    /// it. Returns `None` for any other turn, and as soon as the run has a record.
    pub async fn poll_pending_run(&self, poll: &RunnerPoll) -> Result<Option<RunnerEvents>, Fault> {
        let record = self.record(&poll.id)?;
        if !is_deferred_run(&poll.id) || record.marker().is_ok() {
            return Ok(None);
        }
        let Some(scheduled) = self.queue.attempts.find(&self.own_queue(), &poll.id).await? else {
            return Ok(None);
        };
        let deadline = Instant::now() + Duration::from_millis(poll.wait_ms).min(LONGEST_WAIT);
        while record.marker().is_err() {
            if Instant::now() >= deadline || self.closing.is_cancelled() {
                let due = || format!("the run is due at {}", format_utc(scheduled.due));
                let warnings =
                    vec![scheduled.start_failure.clone().map_or_else(due, |fault| fault.message)];
                let result = TurnResult { warnings, ..TurnResult::default() };
                let outcome = Outcome::from(Status::Queued).with_result(result);
                let next = poll.from.unwrap_or(0);
                return Ok(Some(RunnerEvents {
                    events: Vec::new(),
                    next,
                    outcome,
                    duration_ms: None,
                }));
            }
            sleep(queued_poll_pause(scheduled.requested_at).max(2 * POLL)).await;
        }
        Ok(None)
    }

    pub async fn list_intents(&self, call: QueueCall<ListParams>) -> Result<RawJson, Fault> {
        self.queue_for(&call)?.reply(move |queue| queue.list(&call.params)).await
    }

    pub async fn prune_results(&self, call: QueueCall<PruneParams>) -> Result<RawJson, Fault> {
        self.queue_for(&call)?.prune(call.params, PruneScope::All).await.map(raw)
    }

    pub async fn read_intent(&self, call: QueueCall<ReadParams>) -> Result<RawJson, Fault> {
        let handle = self.queue_for(&call)?;
        let ReadParams { id, include_output, wait_ms } = call.params;
        let wait = Duration::from_millis(wait_ms.unwrap_or(0)).min(LONGEST_WAIT);
        self.closing.run_until_cancelled(handle.wait_for(&id, wait)).await.transpose()?;
        handle.reply(move |queue| Ok(queue.run(queue.get(&id)?, detail(include_output)))).await
    }

    pub async fn read_intents(&self, call: QueueCall<ReadManyParams>) -> Result<RawJson, Fault> {
        self.queue_for(&call)?.reply(move |queue| Ok(queue.read_many(call.params))).await
    }

    pub async fn cancel_intent(&self, call: QueueCall<ReadParams>) -> Result<Value, Fault> {
        let handle = self.queue_for(&call)?;
        let mut intent = handle.with(move |queue| queue.cancel(&call.params.id)).await?;
        let id = intent.id.clone();
        if !intent.status.is_final() {
            intent = handle.wait_for(&id, LONGEST_WAIT).await?;
        }
        match intent.status {
            IntentStatus::Canceled => Ok(json!({"intent": intent})),
            IntentStatus::Completed | IntentStatus::Failed => {
                let message = format!("cannot cancel {id}: it is {}", intent.status);
                Err(Fault::new(FaultCode::BadRequest, message))
            }
            _ => {
                let message = format!("{id} was told to stop, and has not yet");
                Err(Fault::new(FaultCode::StopUnconfirmed, message))
            }
        }
    }

    pub async fn visit_queue(
        &self,
        call: QueueCall<QueueVisit>,
    ) -> Result<QueueVisitReply<RawJson>, Fault> {
        let handle = self.queue_for(&call)?;
        let visit = call.params;
        let connection = HostConnection::on_this_machine(handle.config.launch.clone());
        let identity = visit_queue(&connection, &builtin_queue_folder(handle.mode), &visit).await?;
        let is_first = identity.first.as_ref().is_none_or(|first| *first == visit.ticket);
        let collected = match visit.collect.filter(|_| is_first) {
            Some(collect) => Some(self.collect_from(&handle, collect).await?),
            None => None,
        };
        Ok(QueueVisitReply { identity, collected })
    }

    pub async fn collect_results(&self, call: QueueCall<CollectParams>) -> Result<RawJson, Fault> {
        self.collect_from(&self.queue_for(&call)?, call.params).await
    }

    async fn collect_from(
        &self,
        handle: &QueueHandle,
        collect: CollectParams,
    ) -> Result<RawJson, Fault> {
        let name = collect.cursor.clone().unwrap_or_else(|| DEFAULT_CURSOR.to_owned());
        check_cursor(&name)?;
        if collect.acknowledge && !self.lock_cursor(handle, &name).await {
            let busy = json!({"mode": handle.mode, "cursor": name, "intents": [], "busy": true});
            return Ok(raw(busy));
        }
        handle.reply(move |queue| queue.collect(&collect)).await
    }

    /// Locks the cursor, or returns false if another session is delivering its results. The lock
    /// only prevents duplicates, so the collect goes on if the lock file cannot be created.
    async fn lock_cursor(&self, handle: &QueueHandle, cursor: &str) -> bool {
        let cursor_lock = self.queue.cursor_lock.clone();
        cursor_lock.lock().expect("no holder panics").take();
        let store = TimerStore::new(&handle.config.home, handle.config.workspace());
        let name = format!("cursor-{}-{}", handle.mode, file_stem(cursor));
        let Ok(file) = store.file(&name) else { return true };
        let deadline = Instant::now() + CURSOR_WAIT;
        while let Err(std::fs::TryLockError::WouldBlock) = file.try_lock() {
            if Instant::now() > deadline {
                tracing::debug!(cursor, "another session is delivering this cursor's results");
                return false;
            }
            sleep(POLL).await;
        }
        *cursor_lock.lock().expect("no holder panics") = Some(file);
        tokio::spawn(async move {
            sleep(CURSOR_LOCK_LIMIT).await;
            cursor_lock.lock().expect("no holder panics").take();
        });
        true
    }

    pub async fn run_due_intents(
        &self,
        call: QueueCall<RunDueParams>,
    ) -> Result<RunDueReply, Fault> {
        let handle = &self.queue_for(&call)?;
        let params = call.params;
        let mut reply = handle.with(move |queue| queue.schedule_due(&params)).await?;
        if !reply.started.is_empty() {
            self.start_timer(handle)?;
        }
        while !params.detach
            && let Some(id) = reply.started.first().cloned()
        {
            let intent = handle.wait_for(&id, LONGEST_WAIT).await?;
            if intent.status.is_final() {
                let run = handle.with(|queue| Ok(queue.run(intent, RunDetail::Outputs))).await?;
                reply.executions.push(run.into());
                reply.started.remove(0);
            } else if self.closing.is_cancelled() {
                break;
            }
        }
        Ok(reply)
    }

    /// The session's first scheduled run starts a new timer, so that turns get its environment.
    fn start_timer(&self, handle: &QueueHandle) -> Result<(), Fault> {
        match self.queue.has_started_timer.swap(true, Ordering::Relaxed) {
            false => timer::spawn(&handle.config),
            true => timer::wake(&handle.config),
        }
    }

    async fn check_options(&self, target: &Value) -> Result<(), Fault> {
        crate::toybox::tasks::check_tick(&self.config, target)?;
        let Some(turn) = turn_target(target)? else { return Ok(()) };
        crate::codex::check_options(&self.app.connection, &turn.options).await
    }

    fn own_queue(&self) -> QueueHandle {
        QueueHandle { config: self.config.clone(), mode: QueueMode::Local }
    }

    fn queue_for<T>(&self, call: &QueueCall<T>) -> Result<QueueHandle, Fault> {
        let config = self.config.in_workspace(call.workspace_root.as_deref())?;
        if call.workspace_root.is_some() {
            let _ = timer::wake(&config);
        }
        Ok(QueueHandle { config, mode: call.mode })
    }
}

impl QueueHandle {
    /// Returns the intent once it has ended, or in its current status after `limit`.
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
            timer::wake(&self.config)?;
        }
    }
}

impl LocalQueue {
    fn list(&self, list: &ListParams) -> Result<IntentBatch<RawJson>, Fault> {
        let IntentBatch { mut intents, unreadable, .. } = self.scan()?;
        intents.retain(|intent| list.status.is_none_or(|status| intent.status == status));
        intents.truncate(list.limit.map_or(usize::MAX, NonZeroUsize::get));
        let mut page = ReplyPage::new(None);
        for intent in intents {
            if page.has_room_for(&intent.id) {
                page.push(intent);
            }
        }
        Ok(IntentBatch { unreadable, ..page.batch })
    }

    /// Leaves out intents that have been pruned meanwhile.
    fn read_many(&self, many: ReadManyParams) -> IntentBatch<RawJson> {
        let mut page = ReplyPage::new(many.page_bytes);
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

fn detail(include_output: bool) -> RunDetail {
    if include_output { RunDetail::Outputs } else { RunDetail::Attempts }
}
