//! Tests of the whole program, against real sshd and real Codex. Each module is one area.

mod changes;
mod common;
mod deferred;
mod delegate;
mod docker;
mod engines;
mod files;
mod first_steps;
mod hosts;
mod inventory;
mod jobs;
mod limits;
mod login;
mod manual;
mod mcp;
mod output;
mod overlap;
mod packs;
mod scripts;
mod ssh;
mod structure;
mod turns;
mod unattended;
mod usage;
mod web;
