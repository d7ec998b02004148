//! Keeps logins between commands, in a helper process of the user's.
//!
//! A command resolves a host's ssh_config itself, and asks the helper for a lease on a login with
//! those options. The helper finds one that it has kept and still trusts, or logs in with the same
//! connector that a command uses alone. Its questions and notices go to that command.
//!
//! `client`, `lease` and `failover` run in the command, and `server`, `logins` and `waiting` in the
//! helper. The other files serve both.
//!
//! A kept link may have died unnoticed, and yet we send on it without asking first. That is safe
//! because a waiting shell runs nothing until it has claimed a ticket on the host, which
//! can be claimed once. After a silence, a shell on a new login claims that ticket in its place.

mod client;
mod failover;
mod lease;
mod logins;
mod relay;
mod scope;
mod server;
mod socket;
mod waiting;
mod wire;

pub(super) use self::client::HelperClient;
pub use self::failover::KeptConnection;
pub use self::server::serve;
pub use self::socket::{HelperSettings, disconnect};
