//! Code that travels: puts a [`CodeSource`](crate::protocol::CodeSource) into a host's cache of git
//! objects, and makes a task's worktree from that cache.

mod holder;

pub use self::holder::CacheHolder;
use crate::protocol::{CodeSource, Fault, FaultCode};
use crate::session::HostConnection;

pub struct SourceSender;

impl SourceSender {
    pub fn new<'a>(_sources: impl Iterator<Item = &'a CodeSource>) -> Self {
        Self
    }

    pub async fn send(
        &self,
        _connection: &HostConnection,
        source: &CodeSource,
        _holder: &CacheHolder,
    ) -> Result<(), Fault> {
        Err(Fault::new(FaultCode::Unsupported, format!("cannot send {source}")))
    }
}
