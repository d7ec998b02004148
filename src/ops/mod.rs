//! What is asked of one host. Nothing here knows of the others.

pub mod deferred;
pub mod delegate;
pub mod exec;
pub mod facts;
pub mod folders;
pub mod install;
pub mod overlap;
pub mod preflight;
pub mod usage;
