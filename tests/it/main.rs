//! Tests of the whole program, against real sshd and real Codex. Each module is one area.

mod changes;
mod common;
mod inventory;
mod jobs;
mod ssh;
mod turns;
