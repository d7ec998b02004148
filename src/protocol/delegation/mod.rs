//! Delegations: named Codex threads in the folders of a workspace.

mod record;
mod step;

pub use self::record::*;
pub use self::step::*;
