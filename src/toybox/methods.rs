//! The methods that the toybox has, and which code serves each.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::Toybox;
use crate::protocol::rpc::{Raw, raw};
use crate::protocol::runner::{Feature, Id};
use crate::protocol::{Code, Fault, PROTOCOL};

const READS: &str = "read-only";
const WRITES: &str = "writes-local";
const ACTS: &str = "external-write";

/// Name, side effects and description, as `toybox.initialize` lists them.
const METHODS: &[(&str, &str, &str)] = &[
    ("deferred.acknowledge", WRITES, "Move a cursor past results that have been delivered."),
    ("deferred.cancel", WRITES, "Cancel an intent, and stop its turn if it has begun."),
    ("deferred.collect", WRITES, "Give the results that a cursor has not passed."),
    ("deferred.create", ACTS, "Queue an intent, whose turn runs when it falls due."),
    ("deferred.list", READS, "List the intents, earliest first."),
    ("deferred.prune", WRITES, "Remove old results that have been collected."),
    ("deferred.read", READS, "Give an intent with its attempts."),
    ("deferred.readMany", READS, "Give the intents that did not fit in a reply."),
    ("deferred.runDue", ACTS, "Run the intents that are due, those found in the workspace too."),
    ("delegation.flushResults", READS, "Give the delegations that have ended."),
    ("delegation.list", READS, "List the delegations, and folders to delegate to."),
    ("delegation.listGroups", READS, "Count the delegations of each group."),
    ("delegation.read", READS, "Give a delegation's latest turn and its answer."),
    ("delegation.resume", WRITES, "Put a stored thread on record as a delegation."),
    ("delegation.send", ACTS, "Start a delegation's next turn in a detached runner."),
    ("delegation.setPolicy", WRITES, "Set the return mode of a delegation or a group."),
    ("delegation.start", ACTS, "Start a thread in a folder, and its turn in a detached runner."),
    ("runner.answer", ACTS, "Answer the request that a turn waits on."),
    ("runner.cancel", WRITES, "Stop a turn, or keep it from ever starting."),
    ("runner.events", READS, "Read a turn's events from a number on, and its outcome."),
    ("runner.list", READS, "List the turns of fleet jobs in this workspace."),
    ("runner.prune", WRITES, "Replace the record of a finished turn with a tombstone."),
    ("runner.read", READS, "Give the request that a turn was started with."),
    ("runner.seal", WRITES, "Give a turn's outcome, and if there is no such turn, bar its id."),
    ("runner.start", ACTS, "Start a turn in a detached runner, once for each id."),
    ("runner.steer", ACTS, "Add the user's words to a running turn."),
    ("toybox.status", READS, "Describe this toybox."),
];

impl Toybox {
    pub(super) async fn call(&self, method: &str, params: Value) -> Result<Raw, Fault> {
        let params = Params(params);
        match method {
            "toybox.initialize" => Ok(raw(greeting())),
            "toybox.status" => Ok(raw(self.status())),
            "app.call" => reply(self.app.call(params.read()?, &self.closing).await),
            "app.notify" => done(self.app.notify(params.read()?).await),
            "app.respond" => done(self.app.respond(params.read()?).await),
            "app.respondError" => done(self.app.respond_error(params.read()?).await),
            "delegation.flushResults" => reply(self.flush_results(params.read()?).await),
            "delegation.list" => reply(self.list_delegations(params.read()?).await),
            "delegation.listGroups" => reply(self.list_groups().await),
            "delegation.read" => reply(self.read_delegation(params.read()?).await),
            "delegation.resume" => reply(self.resume_delegation(params.read()?).await),
            "delegation.send" => reply(self.send_delegation(params.read()?).await),
            "delegation.setPolicy" => reply(self.set_policy(params.read()?).await),
            "delegation.start" => reply(self.start_delegation(params.read()?).await),
            "runner.answer" => done(self.answer_turn(params.read()?)),
            "runner.cancel" => done(self.cancel_turn(params.read()?).await),
            "runner.events" => reply(self.poll_turn(params.read()?).await),
            "runner.list" => reply(self.list_turns()),
            "runner.prune" => done(self.prune_turn(params.read()?).await),
            "runner.read" => reply(self.record(&params.read::<Id>()?.id)?.start()),
            "runner.seal" => reply(self.seal_turn(params.read()?).await),
            "runner.start" => reply(self.start_turn(params.read()?).await),
            "runner.steer" => done(self.steer_turn(params.read()?)),
            // The clients of codex-toys 0.140 use the second name.
            _ if let Some(("deferred" | "dispatch", verb)) = method.split_once('.') => {
                Box::pin(self.deferred(verb, params)).await
            }
            _ => Err(Fault::new(Code::Unsupported, format!("Unknown toybox method: {method}"))),
        }
    }

    fn status(&self) -> Value {
        let launch = &self.config.launch;
        json!({
            "ok": true,
            "cwd": launch.cwd,
            "pid": std::process::id(),
            "version": env!("CARGO_PKG_VERSION"),
            "codexCommand": launch.codex_command,
            "codexArgs": launch.codex_args,
        })
    }
}

pub(super) struct Params(pub Value);

impl Params {
    pub fn read<T: DeserializeOwned>(self) -> Result<T, Fault> {
        let params = if self.0.is_null() { json!({}) } else { self.0 };
        serde_json::from_value(params)
            .map_err(|error| Fault::new(Code::BadRequest, format!("invalid params: {error}")))
    }
}

fn greeting() -> Value {
    let describe = |(name, effects, description): &(&str, &str, &str)| {
        let category = name.split('.').next();
        json!({"name": name, "description": description, "sideEffects": effects, "category": category})
    };
    json!({
        "ok": true,
        "serverInfo": {"name": "codex-fleet", "version": env!("CARGO_PKG_VERSION"), "protocol": PROTOCOL},
        "capabilities": {
            "appPassThrough": true,
            "features": Feature::ALL,
            "toyboxMethods": METHODS.iter().map(|(name, ..)| name).collect::<Vec<_>>(),
            "toyboxMethodMetadata": METHODS.iter().map(describe).collect::<Vec<_>>(),
        },
    })
}

fn reply(result: Result<impl Serialize, Fault>) -> Result<Raw, Fault> {
    result.map(raw)
}

fn done(result: Result<(), Fault>) -> Result<Raw, Fault> {
    result.map(|()| raw(json!({"ok": true})))
}
