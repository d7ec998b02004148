//! Tests of the deferred queue, and helpers that read and write a host's queue files.

mod builtin;
mod collect;
mod interop;
mod jobs;
mod lifecycle;
mod schedules;
mod service;
mod tasks;
mod toys;
mod verdicts;

use std::path::PathBuf;

use serde_json::{Value, json};
use testbed::{
    Dialect, FinishedCommand, FleetBuilder, InstalledToybox, Signal, TestFleet, TestHost,
    TransportKind, eventually,
};

use crate::common::processes;

const LONG_AGO: &str = "2020-01-01T00:00:00.000Z";

/// Makes a test of each `fn(Setup)` for the built-in toybox and each dialect of codex-toys.
macro_rules! with_every_queue {
    ($($test:ident),+ $(,)?) => {
        $(mod $test {
            testbed::matrix!(@case $test ssh_builtin Ssh Builtin);
            testbed::matrix!(@toys $test);
        })+
    };
}
use with_every_queue;

/// Hosts with the built-in toybox.
fn start(hosts: usize) -> TestFleet {
    FleetBuilder::new(TransportKind::Connect, InstalledToybox::Builtin).hosts(hosts).start()
}

fn kill(fleet: &TestFleet, words: &str) {
    eventually("they are dead", || {
        processes(fleet, words).iter().inspect(|process| process.signal(Signal::KILL)).count() == 0
    });
}

/// The counts of statuses of each job in the journal. No host is asked.
#[track_caller]
fn job_statuses(fleet: &TestFleet) -> Vec<Value> {
    let listed = FinishedCommand::of(fleet.bare_command().args(["job", "list", "--json"])).ok();
    listed.json()["jobs"].as_array().unwrap().iter().map(|job| job["statuses"].clone()).collect()
}

/// `deferred ARGS --json`.
#[track_caller]
fn deferred(fleet: &TestFleet, args: &[&str]) -> FinishedCommand {
    fleet.run([&["deferred"], args, &["--json"]].concat())
}

/// The ids in a host's reply to `list`, `collect`, `prune` or `run-due`.
#[track_caller]
fn ids(run: &FinishedCommand, host: &str) -> Vec<String> {
    let result = &run.host(host)["result"];
    let all = result.get("intents").or(result.get("executions")).and_then(Value::as_array);
    let id = |item: &Value| item.get("intent").unwrap_or(item)["id"].as_str().unwrap().to_owned();
    all.into_iter().flatten().map(id).collect()
}

/// Runs `deferred collect`, and returns the ids of the first host's results.
#[track_caller]
fn collect(fleet: &TestFleet, more: &[&str]) -> Vec<String> {
    ids(&deferred(fleet, &[&["collect"], more].concat()).ok(), "host1")
}

/// A host's queue, as files.
struct QueueFolder {
    host: TestHost,
    folder: PathBuf,
}

impl QueueFolder {
    fn of(fleet: &TestFleet, host: &str) -> Self {
        let dialect =
            if let InstalledToybox::Toys(dialect) = fleet.toybox { dialect } else { Dialect::V139 };
        let host = fleet.host(host).clone();
        Self { folder: dialect.queue(&host.workspace()), host }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.join(format!("{name}.json"))
    }

    fn read(&self, name: &str) -> Value {
        serde_json::from_str(&self.host.read(self.path(name))).unwrap()
    }

    fn write(&self, name: &str, record: &Value) {
        self.host.write(self.path(name), record.to_string());
    }

    fn edit(&self, name: &str, pointer: &str, value: impl Into<Value>) {
        let mut record = self.read(name);
        *record.pointer_mut(pointer).unwrap() = value.into();
        self.write(name, &record);
    }

    /// Writes a pending turn that is long overdue, with the members of `changes` replaced.
    fn write_pending(&self, id: &str, changes: Value) {
        let mut intent = json!({
            "id": id,
            "status": "pending",
            "mode": "local",
            "runAt": LONG_AGO,
            "target": {"kind": "turn", "prompt": id},
            "createdAt": LONG_AGO,
            "updatedAt": LONG_AGO,
            "attemptIds": [],
        });
        intent.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        self.write(&format!("intents/{id}"), &intent);
    }

    /// Writes a turn that was due and completed at `time`.
    fn write_finished(&self, id: &str, time: &str, answer: &str) {
        let output = format!("outputs/{id}");
        self.write(&output, &json!({"turn": {"status": "completed", "outputText": answer}}));
        let attempt = json!({
            "id": id,
            "intentId": id,
            "status": "completed",
            "mode": "local",
            "startedAt": time,
            "executorId": "test",
            "leaseExpiresAt": time,
            "outputPath": self.path(&output),
        });
        self.write(&format!("attempts/{id}"), &attempt);
        let ended =
            json!({"status": "completed", "runAt": time, "updatedAt": time, "attemptIds": [id]});
        self.write_pending(id, ended);
    }

    /// Writes a running turn whose lease expired long ago.
    fn write_lapsed(&self, id: &str) {
        let lease = json!({"attemptId": "a", "claimedAt": LONG_AGO, "expiresAt": LONG_AGO, "executorId": "1"});
        self.write_pending(id, json!({"status": "running", "lease": lease}));
        self.write(&format!("claims/{id}"), &json!({"attemptId": "a", "leaseExpiresAt": LONG_AGO}));
    }

    #[track_caller]
    fn wait_for(&self, id: &str, status: &str) {
        let has_status = || self.read(&format!("intents/{id}"))["status"] == status;
        eventually(&format!("{id} is {status}"), has_status);
    }
}

/// Noon of a day in January 2021.
fn day(number: u8) -> String {
    format!("2021-01-{number:02}T12:00:00.000Z")
}
