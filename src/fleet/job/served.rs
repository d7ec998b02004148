//! How the turns of a server differ from those of a command.

use std::collections::HashMap;
use std::sync::atomic::Ordering;

use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::task::Task;
use crate::inventory::HostName;
use crate::journal::Stage;

/// A view with this runs within its hosts' settings, whatever was asked, and holds its requests.
pub(in crate::fleet) struct Served {
    /// Each is canceled with the fleet, or alone when the server drops its host.
    pub leases: HashMap<HostName, CancellationToken>,
    /// Gets the index of a task whenever its keeper has said how it stands.
    pub heard: mpsc::UnboundedSender<usize>,
}

impl Task {
    /// What ends our stay with the turn.
    pub fn lease(&self) -> CancellationToken {
        let served = self.shared.served.as_ref();
        let lease = served.and_then(|served| served.leases.get(&self.visit.host.name));
        lease.unwrap_or(&self.visit.fleet.cancel).clone()
    }

    /// A server or a command that shuts down stops only what cannot go on without it.
    pub fn is_left_to_its_runner(&self) -> bool {
        let is_shutting_down = self.visit.fleet.is_shutting_down.load(Ordering::Relaxed);
        (self.shared.served.is_some() || is_shutting_down)
            && self.visit.fleet.cancel.is_cancelled()
            && self.turn.plan.stage != Stage::Supervised
    }

    pub fn mark_heard(&self) {
        if let Some(served) = &self.shared.served {
            let _ = served.heard.send(self.visit.index);
        }
    }
}
