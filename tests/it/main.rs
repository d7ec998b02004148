//! Tests of the whole program, against real sshd and real Codex. Each module is one area.

mod inventory;
mod ssh;
