//! The hosts that a user has, and which of them a command is for.

mod host;

pub use host::{Host, HostName};
