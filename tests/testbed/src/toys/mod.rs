//! Hosts that have codex-toys: a double of its toybox, or a real release.
//!
//! The double fronts real Codex, keeps the real files, and has the faults that a client must live
//! with:
//!
//! - It answers one request at a time, so nothing gets through while the queue runs.
//! - Its turns die with the connection. An intent then stays `running` until its lease ends, and is
//!   run again.
//! - `collect` moves the cursor before it replies.
//! - `collect`, `runDue` and `prune` see only the 500 earliest intents.
//! - `runAt` is compared as text.
//! - A stored thread is "not found" until it is resumed.
//! - It may fail a turn by reading it too early. Real releases do so at random; here it happens
//!   only after [`TestHost::set_race`].
//!
//! It runs no JavaScript, so its only functions and automations are those of
//! [`TestHost::add_toys_scripts`]. It refuses workspace tasks, and the methods that came with 0.140.
//!
//! # Real releases
//!
//! `CODEX_TOYS` names one or more programs, separated as in `PATH`. Each takes the double's place in
//! every test of its dialect. Codex then runs behind [`steady`], which puts the race under the
//! test's control there too.

mod app;
mod delegation;
mod dialect;
mod queue;
mod real;
mod scripts;
mod serve;
mod store;
mod turn;
mod value;

pub use app::Race;
pub use dialect::Dialect;
pub use real::steady;
pub use serve::double;

use crate::host::TestHost;
use crate::paths::{self, quote};

pub(crate) fn install(host: &TestHost, dialect: Dialect) {
    host.script("bin/node", &format!("echo {}", serve::NODE));
    if let Some(program) = dialect.real() {
        return real::install(host, program);
    }
    let double = format!("{} codex-toys {dialect} --", quote(paths::testbed()));
    host.script("bin/codex-toys", &format!(r#"exec {double} "$@""#));
}
