//! Code that travels: puts a [`CodeSource`](crate::protocol::CodeSource) into a host's cache of git
//! objects, and makes a task's worktree from that cache. [`sh/cache.sh`](sh/cache.sh) describes a cache.
//!
//! ```text
//! --from   snapshot on this machine ──────────────────────┐
//! --repo   the host fetches; or else this machine does ───┴─▶ transfer ─▶ check out, in the turn
//! ```

mod check_out;
mod export;
mod fetch;
mod holder;
mod lfs_archive;
mod local_checkout;
mod prune;
mod script;
mod sender;
mod transfer;

pub use self::check_out::check_out_source;
pub use self::export::{export_repository, local_head};
pub use self::holder::CacheHolder;
pub use self::local_checkout::{hold_snapshot, snapshot_checkout};
pub use self::prune::prune_caches;
pub use self::sender::{SourceDestination, SourceSender};
