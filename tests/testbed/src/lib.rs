//! The test fleet: real OpenSSH on loopback.
//!
//! Everything here is synchronous, panics when it cannot do its job, and cleans up when dropped.
//!
//! ```no_run
//! let sshd = testbed::Sshd::builder().hosts(2).config("MaxSessions 1").start();
//! sshd.hosts[1].set_shell("fish");
//! let output = sshd.ssh("host2").arg("echo $FISH_VERSION").output().unwrap();
//! ```

mod host;
mod paths;
mod process;
mod sshd;
mod wait;

pub use host::{Host, Hosts};
pub use paths::scratch;
pub use process::{Process, Signal};
pub use sshd::{Sshd, SshdBuilder, keygen};
pub use wait::{PATIENCE, eventually};
