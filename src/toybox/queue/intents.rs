//! Creating intents, canceling them, and taking up those that are due.

use std::path::Path;

use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::files::Shelf;
use super::orders::Order;
use super::{Detail, Queue};
use crate::protocol::deferred::{
    Batch, Executions, Held, Intent, RunDueParams, State, Terms, TurnTarget, file_name, instant,
    is_account_failure, stamp, turn_target,
};
use crate::protocol::{Code, Fault, PROMPT_LIMIT, Sandbox};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CreateParams {
    id: Option<String>,
    run_at: Option<String>,
    pub target: Value,
    created_by: Option<String>,
    reason: Option<String>,
    source: Option<Map<String, Value>>,
    #[serde(flatten)]
    terms: Terms,
}

impl Queue {
    pub(super) fn create(&self, create: CreateParams) -> Result<Value, Fault> {
        let bad = |message: String| Fault::new(Code::BadRequest, message);
        let now = Timestamp::now();
        let due = create.run_at.map_or(Ok(now), |text| {
            instant(&text, &TimeZone::system())
                .ok_or_else(|| bad(format!("runAt is not an ISO 8601 date: {text}")))
        })?;
        let turn = turn_target(&create.target)?;
        let has = |key| create.target[key].is_string();
        match (&turn, create.target["kind"].as_str().unwrap_or_default()) {
            (Some(turn), _) if turn.prompt.chars().count() > PROMPT_LIMIT => {
                return Err(bad(format!("Codex takes a prompt of {PROMPT_LIMIT} characters")));
            }
            (Some(_), _) => {}
            (_, "automation") if has("automation") => {}
            (_, "workspace-task") if has("taskId") => {}
            _ => {
                let kinds = "a turn, an automation with its `automation`, or a workspace-task with its `taskId`";
                return Err(bad(format!("a target is {kinds}")));
            }
        }
        let fresh = || {
            format!("deferred-{}-{:08x}", stamp(now).replace([':', '.'], "-"), fastrand::u32(..))
        };
        let notes = [
            ("createdBy", json!(create.created_by)),
            ("reason", json!(create.reason)),
            ("source", json!(create.source)),
        ];
        let notes = notes.into_iter().filter(|(_, note)| !note.is_null());
        let intent = Intent {
            id: create.id.filter(|id| !id.is_empty()).unwrap_or_else(fresh),
            status: State::Pending,
            mode: self.mode,
            run_at: stamp(due),
            target: create.target,
            created_at: stamp(now),
            updated_at: stamp(now),
            attempt_ids: Vec::new(),
            lease: None,
            error: None,
            rest: notes.map(|(key, note)| (key.to_owned(), note)).collect(),
        };

        let name = file_name(&intent.id);
        let taken = || {
            let path = self.files.path(Shelf::Intents, &name);
            Fault::new(Code::RequestConflict, format!("EEXIST: {} exists", path.display()))
        };
        // An id stays taken when its file has been deleted along with the queue.
        if self.find(&intent.id)?.is_none() {
            self.restore_if_deleted()?;
        }
        let _lock = self.orders.lock()?;
        self.orders.record_owner(self.config.workspace());
        if self.find(&intent.id)?.is_some() {
            return Err(taken());
        }
        // The order goes first: after a crash, an intent without one would wait for ever.
        if turn.is_some() {
            self.orders.put(&self.order(&intent, due, create.terms))?;
        }
        let created = self.files.create(Shelf::Intents, &name, &intent);
        if !matches!(created, Ok(true)) {
            self.orders.remove(&Order::name_for(&intent))?;
            return Err(created.err().unwrap_or_else(taken));
        }
        Ok(match turn {
            Some(_) => json!({"intent": intent}),
            None => json!({"intent": intent, "notes": [cannot_run(&intent)]}),
        })
    }

    /// An intent that comes back `running` has been told to stop.
    pub(super) fn cancel(&self, id: &str) -> Result<Intent, Fault> {
        let name = Order::name_for(&self.get_for_cancel(id)?);
        let _lock = self.orders.lock()?;
        let order = self.orders.get(&name).ok().flatten();
        let refusal =
            |why: String| Fault::new(Code::BadRequest, format!("cannot cancel {id}: {why}"));
        let find = || self.find(id)?.ok_or_else(|| refusal("it is gone".to_owned()));
        if let Some(record) = order.as_ref().map(|order| self.record(order)).transpose()?
            && record.marker().is_ok()
        {
            return record.cancel().and_then(|()| find());
        }

        let now = Timestamp::now();
        let check = |intent: Intent| match (intent.status, &intent.lease) {
            (State::Pending, _) => Ok(intent),
            (State::Running, _) if order.is_some() || self.is_abandoned(&intent, now) => Ok(intent),
            (State::Running, Some(lease)) => {
                Err(refusal(format!("it is being run by {}", lease.executor_id)))
            }
            (status, _) => Err(refusal(format!("it is {status}"))),
        };
        let holder = check(find()?)?.lease.map(|lease| lease.attempt_id);
        let holder = holder.or_else(|| order.as_ref().map(Order::attempt));
        let ours = format!("cancel-{}", self.executor());
        let until = now + SignedDuration::from_mins(1);
        if !self.claim(id, &ours, &stamp(until), holder.as_deref())? {
            return Err(refusal("another process has claimed it".to_owned()));
        }
        let canceled = find().and_then(check).and_then(|mut intent| {
            intent.end(State::Canceled, stamp(now));
            self.back_up(&self.run(intent.clone(), Detail::Outputs))?;
            self.save(&intent)?;
            self.orders.remove(&name).map(|()| intent)
        });
        self.release(id, &ours).and(canceled)
    }

    /// Makes an order for each intent that is due and has none. The waiter does the rest.
    pub(super) fn take_up(&self, wish: &RunDueParams) -> Result<Executions, Fault> {
        let Batch { intents, mut unreadable, .. } = self.scan()?;
        // The waiter is about to try these again, and reports anew whatever still holds them back.
        unreadable.retain(|fault| !is_account_failure(fault.code));
        let mut reply = Executions { mode: self.mode, unreadable, ..Executions::default() };
        let now = Timestamp::now();
        let zone = TimeZone::system();
        let _lock = self.orders.lock()?;
        for listed in intents.iter().filter(|intent| !intent.status.is_final()) {
            if wish.limit.is_some_and(|limit| reply.started.len() >= limit.get()) {
                break;
            }
            // The waiter may have been at it since the scan, which has told of any damage.
            let Ok(Some(mut intent)) = self.find(&listed.id) else { continue };
            let Ok(order) = self.orders.get(&Order::name_for(&intent)) else { continue };
            if let Some(order) = order {
                if order.due <= now {
                    self.orders.put(&Order { requested_at: now, trouble: None, ..order })?;
                    reply.started.push(intent.id);
                }
                continue;
            }
            let due = instant(&intent.run_at, &zone);
            let reason = match (intent.status, due) {
                (State::Pending, Some(due)) if due > now => continue,
                (State::Pending, None) => Some(format!("its runAt is no date: {}", intent.run_at)),
                (State::Pending, Some(_)) => self.objection(&intent, wish),
                _ if !self.is_abandoned(&intent, now) => continue,
                _ if wish.rerun => self.objection(&intent, wish),
                _ => Some(Held::lapsed(&intent.id).reason),
            };
            if let Some(reason) = reason {
                tracing::debug!(id = intent.id, reason, "not running a due intent");
                reply.held.push(Held { id: intent.id, reason });
                continue;
            }
            intent.lease = intent.lease.filter(|_| intent.status == State::Running);
            let order = self.order(&intent, due.unwrap_or(now).min(now), wish.terms);
            self.orders.put(&Order { is_confined: !wish.trust_found, ..order })?;
            reply.started.push(intent.id);
        }
        Ok(reply)
    }

    /// A damaged order must not keep its intent from being canceled.
    fn get_for_cancel(&self, id: &str) -> Result<Intent, Fault> {
        self.get(id).or_else(|fault| self.find(id)?.ok_or(fault))
    }

    /// For an intent without an order: whether it reads as running, though nothing runs it.
    fn is_abandoned(&self, intent: &Intent, now: Timestamp) -> bool {
        let is_dead = |attempt: &str| {
            let outcome = self.config.home.runners().get(attempt).and_then(|it| it.outcome());
            !outcome.is_ok_and(|outcome| outcome.status.is_live())
        };
        intent.has_lapsed(&stamp(now))
            || (intent.lease.as_ref())
                .is_some_and(|it| it.executor_id == self.executor() && is_dead(&it.attempt_id))
                && intent.status == State::Running
    }

    /// Why an intent that we have only found is not run.
    fn objection(&self, intent: &Intent, wish: &RunDueParams) -> Option<String> {
        match turn_target(&intent.target) {
            Err(fault) => Some(fault.message),
            Ok(None) => Some(cannot_run(intent)),
            Ok(Some(turn)) => self.reach(&turn).filter(|_| !wish.trust_found).map(|reach| {
                format!(
                    "it asks for {reach}, and any turn could have written it into the workspace; \
                     read it, and then use `deferred run-due --trust-found`"
                )
            }),
        }
    }

    /// What would let the turn write outside the workspace.
    fn reach(&self, turn: &TurnTarget) -> Option<&'static str> {
        let workspace = Path::new(self.config.workspace());
        // A turn that starts in `.git` can write a hook, which runs outside any sandbox.
        let is_plain =
            |inner: &Path| !inner.iter().any(|it| it.as_encoded_bytes().starts_with(b"."));
        let is_inside = |cwd: &String| {
            let path = workspace.join(cwd).canonicalize();
            !cwd.starts_with('~')
                && path.is_ok_and(|it| it.strip_prefix(workspace).is_ok_and(is_plain))
        };
        if turn.options.sandbox == Some(Sandbox::DangerFullAccess) {
            Some("no sandbox")
        } else if turn.options.permissions.is_some() {
            Some("a permission profile")
        } else if turn.thread_id.is_some() {
            Some("a stored thread, which has a folder of its own")
        } else if !turn.cwd.as_ref().is_none_or(is_inside) {
            Some("a folder that is hidden or not in the workspace")
        } else {
            None
        }
    }

    fn order(&self, intent: &Intent, due: Timestamp, terms: Terms) -> Order {
        Order {
            intent: intent.clone(),
            due,
            requested_at: Timestamp::now(),
            launch: self.config.launch.clone(),
            executor: self.executor(),
            is_confined: false,
            trouble: None,
            terms,
        }
    }
}

fn cannot_run(intent: &Intent) -> String {
    format!(
        "the built-in toybox runs only turns, so this {} stays pending until codex-toys runs it",
        intent.kind()
    )
}
