//! Work that finishes by itself: repairs, waits for a limit, budgets of tokens, and notices.

mod limits;
mod notices;
mod repair;

use serde_json::Value;
use testbed::{Signal, TestFleet};

use crate::common::processes;

/// The value at a JSON pointer in each element of a list.
fn pluck(list: &Value, pointer: &str) -> Value {
    let elements = list.as_array().into_iter().flatten();
    elements.map(|element| element.pointer(pointer).cloned().unwrap_or_default()).collect()
}

fn changed_paths(result: &Value) -> Value {
    pluck(&result["changes"]["files"], "/path")
}

fn kill_runners(fleet: &TestFleet) {
    processes(fleet, "toybox run").iter().for_each(|runner| runner.signal(Signal::KILL));
}
