//! Checks the test fleet itself, against real `ssh` and real Codex.

mod fleet;
mod model;
mod program;
mod recordings;
mod sshd;
mod toys;
