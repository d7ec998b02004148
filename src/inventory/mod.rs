//! The hosts that a user has, and which of them a command is for. A [`HostSelection`] receives the
//! command's flags, loads the [`Inventory`] file, and returns each selected [`Host`] with its settings
//! resolved. [`import`] and [`disable_host`] edit the file.

mod allowed;
mod edit;
mod error;
mod file;
mod host;
mod host_sources;
pub mod import;
mod pattern;
mod range;
mod selection;
mod settings;
mod source;
mod source_command;
mod table;

pub use allowed::{AllowedInputs, RepositoryPattern};
pub use edit::disable_host;
pub use error::InventoryError;
pub use file::Inventory;
pub use host::{Host, HostName};
pub use host_sources::declare_host;
pub use pattern::select_by_pattern;
pub use range::fold_names;
pub use selection::HostSelection;
pub use settings::HostSettings;

/// The most hosts that one range, one inventory or all `--ssh` flags together may name.
const MAX_HOSTS: usize = 100_000;

/// The longest name that DNS and file systems allow.
const MAX_NAME_BYTES: usize = 255;

/// The pattern that selects every host. No host or group may have this name.
const ALL: &str = "all";

const LOCAL: &str = "local";
