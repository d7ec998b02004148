//! The hosts that a user has, and which of them a command is for.

mod edit;
mod error;
mod file;
mod host;
pub mod import;
mod pattern;
mod range;
mod selection;
mod settings;
mod source;
mod table;

pub use edit::disable;
pub use error::Error;
pub use file::Inventory;
pub use host::{Host, HostName};
pub use pattern::narrow;
pub use range::fold;
pub use selection::Selection;
pub use settings::Settings;

/// The most names that one range, one inventory or all of `--ssh` may stand for.
const MAX_HOSTS: usize = 100_000;

/// The pattern for every host, and so the name of no host or group.
const ALL: &str = "all";

/// The name of this machine.
const LOCAL: &str = "local";
