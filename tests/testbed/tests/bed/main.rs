//! Checks the test fleet itself, against real `ssh` and real Codex.

mod sshd;
