//! The operations on a single host. Each receives a connection and returns a typed result. None knows
//! about other hosts: `fleet` runs them in parallel and combines the results.

pub mod attachments;
pub mod codex_package;
pub mod deferred;
pub mod delegate;
pub mod exec;
pub mod facts;
pub mod fetch;
pub mod folders;
pub mod install;
pub mod install_codex;
pub mod login;
pub mod overlap;
pub mod preflight;
pub mod service;
mod storage;
pub mod transfer;
pub mod usage;
