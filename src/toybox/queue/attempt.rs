//! Takes an intent from its order, through a runner, to its result in the queue. Each step can be
//! repeated by any process, so whichever looks next goes on where a dead one left off. The caller
//! holds the orders' lock.

use std::path::Path;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::files::Shelf;
use super::orders::Order;
use super::{Detail, Queue};
use crate::protocol::deferred::{Intent, Lease, NEVER, State, file_name, stamp, turn_target};
use crate::protocol::runner::Start;
use crate::protocol::{
    Checks, Code, Fault, Handling, Outcome, Status, TurnLimits, TurnResult, TurnSpec, WorkspaceSpec,
};
use crate::toybox::local::{FILE_LIMIT, executor};
use crate::toybox::slots::Slots;
use crate::turn::{Marker, Record};

/// Where an order stands.
pub(super) enum Stage {
    Waiting,
    Running,
    /// Its result is in the queue, and the order is gone.
    Ended(Option<Code>),
    /// Its intent was canceled, replaced or run by another, and the order is gone.
    Dropped,
}

impl Queue {
    pub(super) fn executor(&self) -> String {
        executor(&self.orders.first_hostname(), &self.config.home)
    }

    /// Records the result of a turn that has ended. It starts nothing.
    pub(super) fn settle(&self, order: &Order) -> Result<Stage, Fault> {
        match self.record(order)?.outcome() {
            Ok(outcome) if outcome.status.is_live() => Ok(Stage::Running),
            Ok(outcome) => self.end(order, outcome),
            Err(fault) if fault.code != Code::NotFound => Err(fault),
            Err(_) => match self.find(&order.intent.id)? {
                Some(intent) if is_wanted(order, &intent) => Ok(Stage::Waiting),
                // It is not put back: before it went, another may have run or canceled it.
                None if Path::new(order.workspace()).is_dir() => self.end(order, deleted().into()),
                _ => self.close(order).map(|()| Stage::Dropped),
            },
        }
    }

    /// Claims the intent of a waiting order, and hands its turn to a runner.
    pub(super) fn start(&self, order: &Order) -> Result<Stage, Fault> {
        if !self.is_admitted(order)?
            || !self.claim(&order.intent.id, &order.attempt(), NEVER, order.replaces())?
        {
            tracing::debug!(
                id = order.intent.id,
                "the intent waits for a pause or another's claim"
            );
            return Ok(Stage::Waiting);
        } else if !self.find(&order.intent.id)?.is_some_and(|it| is_wanted(order, &it)) {
            return self.settle(order);
        }
        self.mark_running(order)?;
        let record = self.record(order)?;
        match marker(order) {
            Err(fault) => record.seal(fault.into())?,
            // A runner that cannot be started has that as its result.
            Ok(marker) => drop(record.create(marker)?.map(|it| self.config.detach(&record, it))),
        }
        Ok(Stage::Running)
    }

    /// An order that is not a valid turn is let through, to end with that as its result.
    fn is_admitted(&self, order: &Order) -> Result<bool, Fault> {
        let Ok(marker) = marker(order) else { return Ok(true) };
        let start = marker.start.as_ref().expect("an order's marker has a start");
        let slots = Slots::new(&self.config.home, &marker, start);
        slots.check_account(order.requested_at)?;
        slots.admits_deferred_turn()
    }

    pub(super) fn mark_running(&self, order: &Order) -> Result<(), Fault> {
        let attempt = order.attempt();
        let now = stamp(Timestamp::now());
        let mut intent = order.intent.clone();
        intent.status = State::Running;
        intent.updated_at.clone_from(&now);
        self.files.replace(Shelf::Attempts, &attempt, &attempt_record(order, &intent.id, &now))?;
        let executor_id = order.executor.clone();
        intent.lease = Some(Lease {
            attempt_id: attempt,
            claimed_at: now,
            expires_at: NEVER.into(),
            executor_id,
        });
        self.save(&intent)
    }

    /// Takes the intent's claim for `attempt`, unless another attempt than `replaces` has a live one.
    pub(super) fn claim(
        &self,
        id: &str,
        attempt: &str,
        until: &str,
        replaces: Option<&str>,
    ) -> Result<bool, Fault> {
        let name = file_name(id);
        let now = stamp(Timestamp::now());
        if let Some(held) = self.files.read::<Value>(Shelf::Claims, &name)? {
            let holder = held["attemptId"].as_str();
            let has_ended = held["leaseExpiresAt"].as_str().is_some_and(|end| *end <= *now);
            if holder == Some(attempt) {
                return Ok(true);
            } else if !has_ended && (replaces.is_none() || holder != replaces) {
                return Ok(false);
            }
            self.files.remove(Shelf::Claims, &name)?;
        }
        let claim = json!({
            "intentId": id,
            "attemptId": attempt,
            "claimedAt": now,
            "leaseExpiresAt": until,
            "executorId": self.executor(),
        });
        self.files.create(Shelf::Claims, &name, &claim)
    }

    pub(super) fn release(&self, id: &str, attempt: &str) -> Result<(), Fault> {
        let name = file_name(id);
        match self.files.read::<Value>(Shelf::Claims, &name) {
            Ok(Some(held)) if held["attemptId"] == attempt => {
                self.files.remove(Shelf::Claims, &name)
            }
            _ => Ok(()),
        }
    }

    pub(super) fn record(&self, order: &Order) -> Result<Record, Fault> {
        self.config.home.runners().get(&order.attempt())
    }

    fn end(&self, order: &Order, outcome: Outcome) -> Result<Stage, Fault> {
        let code = outcome.code();
        self.finish(order, outcome)?;
        self.close(order).map(|()| Stage::Ended(code))
    }

    fn close(&self, order: &Order) -> Result<(), Fault> {
        self.release(&order.intent.id, &order.attempt())?;
        self.orders.remove(&order.name())
    }

    /// The result is written whatever has become of the intent's file.
    fn finish(&self, order: &Order, outcome: Outcome) -> Result<(), Fault> {
        let attempt_id = order.attempt();
        let now = stamp(Timestamp::now());
        let mut intent = order.intent.clone();
        let mut current = self.find(&intent.id).ok().flatten();
        if current.as_ref().is_some_and(|it| Order::name_for(it) != order.name()) {
            intent.id = Order::displaced_id(&intent);
            current = self.find(&intent.id).ok().flatten();
        }
        let is_recorded =
            |it: &Intent| it.status.is_final() && it.attempt_ids.contains(&attempt_id);
        if current.as_ref().is_some_and(is_recorded) {
            return Ok(());
        }

        let status = match outcome.status {
            Status::Ok => State::Completed,
            Status::Canceled => State::Canceled,
            _ => State::Failed,
        };
        let started_at = current.and_then(|it| it.lease).map_or(now.clone(), |it| it.claimed_at);
        let mut attempt = attempt_record(order, &intent.id, &started_at);
        attempt["status"] = json!(if status == State::Completed { status } else { State::Failed });
        attempt["finishedAt"] = json!(now);
        attempt["outputPath"] = json!(self.files.path(Shelf::Outputs, &attempt_id));
        intent.error = outcome.error.as_ref().map(|fault| fault.message.clone());
        if let Some(error) = &intent.error {
            attempt["error"] = json!(error);
        }
        intent.end(status, now);

        let output = output(outcome);
        let mut run = self.run(intent, Detail::Outputs);
        run.intent.attempt_ids.push(attempt_id.clone());
        run.attempts.push(attempt.clone());
        run.outputs
            .get_or_insert_default()
            .push(json!({"attemptId": attempt_id, "output": output}));
        self.back_up(&run)?;
        self.files.replace(Shelf::Outputs, &attempt_id, &output)?;
        self.files.replace(Shelf::Attempts, &attempt_id, &attempt)?;
        self.save(&run.intent)
    }
}

/// Whether `intent` is still the order's, and nobody else has taken it up.
fn is_wanted(order: &Order, intent: &Intent) -> bool {
    let holder = intent.lease.as_ref().map(|lease| lease.attempt_id.as_str());
    let is_ours = holder == order.replaces() || holder == Some(&order.attempt());
    Order::name_for(intent) == order.name()
        && (intent.status == State::Pending || (intent.status == State::Running && is_ours))
}

fn deleted() -> Fault {
    Fault::new(Code::NotStarted, "not started: its file was deleted from the workspace").hint(
        "`git clean -x` does that, unless given `-e .codex`; create it again under another id",
    )
}

fn attempt_record(order: &Order, intent_id: &str, started_at: &str) -> Value {
    json!({
        "id": order.attempt(),
        "intentId": intent_id,
        "status": State::Running,
        "mode": order.intent.mode,
        "startedAt": started_at,
        "executorId": order.executor,
        "leaseExpiresAt": NEVER,
    })
}

fn marker(order: &Order) -> Result<Marker, Fault> {
    let turn = turn_target(&order.intent.target)?
        .ok_or_else(|| Fault::new(Code::Internal, "an order for something other than a turn"))?;
    let mut launch = order.launch.clone();
    if let Some(tier) = turn.service_tier {
        launch.codex_args.extend(["-c".to_owned(), format!("service_tier={}", json!(tier))]);
    }
    let spec = TurnSpec {
        id: order.attempt(),
        workspace: WorkspaceSpec {
            checkout_id: order.attempt(),
            cwd: turn.cwd,
            ..WorkspaceSpec::default()
        },
        thread: turn.thread_id.into(),
        prompt: turn.prompt.into(),
        options: turn.options,
        checks: Checks { output_schema: turn.output_schema, ..Checks::default() },
        limits: TurnLimits {
            timeout_ms: Some(order.terms.timeout_ms).filter(|limit| *limit > 0),
            handling: Handling::Decline,
            confined: order.is_confined,
            caps_delegation: false,
        },
    };
    Ok(Marker::new(Some(Start { spec, slots: order.terms.slots, origin: None }), launch))
}

/// `turn` and `error` are what codex-toys writes. `outcome` is ours, less the answer.
fn output(mut outcome: Outcome) -> Value {
    let mut result: TurnResult = outcome.result.take().unwrap_or_default();
    let mut answer = result.final_message.take().unwrap_or_default();
    // Escaping can make text six times as long, and a file past the limit would be unreadable.
    if json!(answer).to_string().len() as u64 > FILE_LIMIT / 4 * 3 {
        let head = crate::text::head(&answer, FILE_LIMIT as usize / 8);
        answer = format!("{head}\n[cut: the thread has the whole answer]");
    }
    if let Some(fault) = outcome.error.as_mut().filter(|it| it.code == Code::RunnerLost) {
        fault.hint = Some("finished edits stay; create the intent anew to run it again".into());
    }
    let mut output = json!({"turn": {
        "via": "workspace",
        "threadId": result.thread_id,
        "turnId": result.turn_id,
        "status": if outcome.status == Status::Ok { State::Completed } else { State::Failed },
        "outputText": answer,
        "error": outcome.error,
    }});
    if let Some(fault) = &outcome.error {
        output["error"] = json!(fault.message);
    }
    output["outcome"] = json!(outcome.with_result(result));
    output
}
