//! Wire types for both sides of a session, and for `--json`. No I/O.

mod fault;
mod launch;
mod options;
mod outcome;

pub use fault::{Code, Fault};
pub use launch::{Launch, ToyboxChoice, ToyboxKind};
pub use options::{ApprovalPolicy, Sandbox, TurnOptions};
pub use outcome::{Outcome, Status};
