//! Runs the JavaScript of a workspace that was made for codex-toys: its functions and automations.
//!
//! A script runs in a child of the host's `node`, with the account's rights and no sandbox. The
//! turns that it starts run in runners, and so outlive it.

mod automation;
mod context;
mod functions;
mod manifest;
mod node;
mod process;
mod turns;

pub(super) use self::automation::run_automation;
pub(super) use self::manifest::find_automation;
pub(super) use self::node::within;
pub(super) use self::process::{ProcessOutput, ScriptProcess};
pub(super) use self::turns::{ScriptTurn, find_skill};
