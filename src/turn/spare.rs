//! A Codex that was started before its turn, and the mark that the turn's processes must then share.

use std::time::Duration;

use super::lost::agent_mark;
use crate::codex::{ProcessVariables, SpareCodex};
use crate::protocol::{Fault, RecordId};
use crate::session::HostConnection;

pub struct SpareAgent {
    /// Marks the turn's processes in place of the turn's id, which was not known when Codex started.
    pub mark: RecordId,
    pub codex: SpareCodex,
}

impl SpareAgent {
    /// `host` must be this machine, and `variables` this process's.
    pub async fn start(
        host: &HostConnection,
        mark: RecordId,
        variables: &ProcessVariables,
        lifetime: Duration,
    ) -> Result<Self, Fault> {
        let connection = host.for_turn(&agent_mark(&mark));
        Ok(Self {
            mark,
            codex: Box::pin(SpareCodex::start(connection, variables, lifetime)).await?,
        })
    }

    /// Tells Codex to exit, and waits for that.
    pub async fn end(&self) {
        self.codex.close();
        self.codex.connection.wait_for_exits().await;
    }
}
