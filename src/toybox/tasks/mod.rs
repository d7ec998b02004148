//! The tasks of `.codex/workspace.toml`: the `workspace.*` methods, and the deferred targets that
//! are not turns.
//!
//! Every run of a task is an intent in the deferred queue, so it runs at most once, in a detached
//! process, and its result outlives the connection. `triggers` decides what to queue, `target` runs
//! one intent, and `history` keeps the state files of codex-toys 0.139.

mod doctor;
mod file;
mod history;
mod methods;
mod queue;
mod run;
mod target;
mod triggers;

pub(super) use self::target::{check_tick, run_target};
