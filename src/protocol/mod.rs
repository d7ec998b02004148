//! Wire types for both sides of a session, and for `--json`. No I/O.

mod fault;
mod outcome;

pub use fault::{Code, Fault};
pub use outcome::{Outcome, Status};
